"""A multi-stage pipeline: slots in shared memory that a producer fills by TMA and consumers read.

Unlike `emit_pipeline`, it does not end with a tile. Both sides count the steps since the kernel began, so the
producer loads the next tile while the consumers still store the last one.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.descriptors.tensor import Blocks, TensorDesc
from pallas_spec.kernels.common.types import Barrier, Index, Ref


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Pass `Pipeline.scratch(...)` among a kernel's scratch, and the body receives it with refs inside.

    A warpgroup that waits on a barrier must see its every phase. So consumers that take different steps
    form different `teams`, and each team has its own `full` barriers.
    """

    buffers: tuple[Ref, ...]
    full: Barrier
    empty: Barrier
    stages: int = dataclasses.field(metadata={"static": True})
    copies: int = dataclasses.field(metadata={"static": True})  # That fill a stage.

    @classmethod
    def scratch(
        cls,
        descs: Sequence[TensorDesc],
        stages: int,
        *,
        readers: int,
        teams: int = 1,
        cluster: str | None = None,
        pieces: int = 1,
    ) -> "Pipeline":
        """A stage holds one block of each descriptor, and is free when `readers` warpgroups have released it.

        Name the `cluster` axis if a copy is multicast: every thread block of it must then release the stage.
        A block may come in several `pieces`.
        """
        full: Any = plgpu.Barrier(num_arrivals=pieces * len(descs), num_barriers=teams * stages)
        empty: Any = plgpu.Barrier(num_arrivals=readers, num_barriers=stages)
        if cluster is not None:
            empty = plgpu.ClusterBarrier(
                collective_axes=(cluster,), num_arrivals=readers, num_barriers=stages
            )
        return cls(tuple(desc.smem(stages) for desc in descs), full, empty, stages, pieces * len(descs))

    def load(
        self,
        step: Array,
        sources: Sequence[Blocks],
        *grid: Any,
        team: Index = 0,
        multicast: Sequence[str | None] | None = None,
    ) -> list[Ref]:
        """Producer: waits until the step's stage is free, and starts copying each source's block into it.

        `grid` goes to the sources' index maps. `multicast` names, for each, the cluster axis that shares it.
        """
        tiles, full = self.acquire(step, team)
        for source, tile, axis in zip(sources, tiles, multicast or [None] * len(tiles), strict=True):
            plgpu.copy_gmem_to_smem(source.at(*grid), tile, full, collective_axes=axis)
        return tiles

    def acquire(self, step: Array, team: Index = 0) -> tuple[list[Ref], Barrier]:
        """Producer: waits until the step's stage is free. Returns its tiles, and their copies' barrier."""
        slot = self._slot(step)
        pl.when(step >= self.stages)(lambda: plgpu.barrier_wait(self.empty.at[slot]))
        return self.tiles(step), self.full.at[team * self.stages + slot]

    def publish(self, step: Array) -> None:
        """Producer: hands team 0 a stage that was loaded for another, by standing in for its copies."""
        for _ in range(self.copies):
            plgpu.barrier_arrive(self.full.at[self._slot(step)])

    def drain(self, steps: Array) -> None:
        """Producer: waits for the last releases, so that no block exits while its cluster signals it."""

        @pl.loop(jnp.maximum(steps - self.stages, 0), steps)
        def _(step: Array) -> None:
            plgpu.barrier_wait(self.empty.at[self._slot(step)])

    def wait(self, step: Array, team: Index = 0) -> list[Ref]:
        """Consumer: waits for the step's copies and returns its tiles."""
        plgpu.barrier_wait(self.full.at[team * self.stages + self._slot(step)])
        return self.tiles(step)

    def tiles(self, step: Array) -> list[Ref]:
        """The step's tiles, without waiting."""
        slot = self._slot(step)
        return [buffer.at[slot] for buffer in self.buffers]

    def release(self, step: Array, predicate: Array | None = None) -> None:
        """Consumer: hands the stage back, once every `wgmma` that reads it has been waited for.

        In a cluster one thread arrives for its warpgroup, so without a `wgmma` call `commit_smem` first.
        """
        plgpu.barrier_arrive(self.empty.at[self._slot(step)], predicate=predicate)

    def skip(self, step: Array) -> None:
        """Consumer: hands back a stage that it has no use for. It must still see the stage fill."""
        self.wait(step)
        self.release(step)

    def _slot(self, step: Array) -> Array:
        """Unsigned, which spares the correction of a sign.

        Without the barrier, LLVM rewrites the stage's address as a 64-bit division of the loop counter.
        """
        if self.stages & self.stages - 1 == 0:
            return step & self.stages - 1
        slot = lax.rem(step.astype(jnp.uint32), jnp.uint32(self.stages))
        return lax.optimization_barrier(slot.astype(jnp.int32))
