"""A ring of shared-memory slots that one warpgroup fills by TMA and others read.

Unlike `emit_pipeline`, the ring does not end with a tile. Both sides count the steps since the kernel
began, so the producer loads the next tile while the consumers still store the last one.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Pass `Pipeline.scratch(...)` among a kernel's `scratch_types`; the body receives it with refs inside.

    A warpgroup that waits on a barrier must see its every phase. So consumers that take different steps
    form different `teams`, and each team has its own `full` barriers.
    """

    buffers: tuple[Any, ...]
    full: Any
    empty: Any
    stages: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def scratch(
        cls,
        buffers: Sequence[Any],
        stages: int,
        *,
        readers: int,
        teams: int = 1,
        cluster: str | None = None,
    ) -> "Pipeline":
        """Each buffer leads with `stages` and takes one copy a step, which `readers` warpgroups release.

        Name the `cluster` axis if a copy is multicast: a slot is then free once every block released it.
        """
        full = plgpu.Barrier(num_arrivals=len(buffers), num_barriers=teams * stages)
        if cluster is None:
            return cls(
                tuple(buffers),
                full,
                plgpu.Barrier(num_arrivals=readers, num_barriers=stages),
                stages,
            )
        empty = plgpu.ClusterBarrier(collective_axes=(cluster,), num_arrivals=readers, num_barriers=stages)
        return cls(tuple(buffers), full, empty, stages)

    def acquire(self, step: jax.Array, team: Any = 0) -> tuple[list[Any], Any]:
        """Producer: waits until the step's slot is free. Returns its tiles and the barrier for the copies."""
        slot = self._slot(step)
        pl.when(step >= self.stages)(lambda: plgpu.barrier_wait(self.empty.at[slot]))
        return [buffer.at[slot] for buffer in self.buffers], self.full.at[team * self.stages + slot]

    def drain(self, steps: jax.Array) -> None:
        """Producer: waits for the last releases, so that no block exits while its cluster signals it."""

        @pl.loop(jnp.maximum(steps - self.stages, 0), steps)
        def _(step: jax.Array) -> None:
            plgpu.barrier_wait(self.empty.at[self._slot(step)])

    def wait(self, step: jax.Array, team: Any = 0) -> list[Any]:
        """Consumer: waits for the step's copies and returns its tiles."""
        slot = self._slot(step)
        plgpu.barrier_wait(self.full.at[team * self.stages + slot])
        return [buffer.at[slot] for buffer in self.buffers]

    def release(self, step: jax.Array, predicate: jax.Array | None = None) -> None:
        """Consumer: hands the slot back, once every `wgmma` that reads it has been waited for.

        In a cluster one thread arrives for its warpgroup, so without a `wgmma` call `commit_smem` first.
        """
        plgpu.barrier_arrive(self.empty.at[self._slot(step)], predicate=predicate)

    def _slot(self, step: jax.Array) -> jax.Array:
        return lax.rem(step, jnp.int32(self.stages))
