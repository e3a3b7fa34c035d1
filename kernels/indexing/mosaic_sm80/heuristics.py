"""The configs of the copy and segment sum kernels: which are legal, and how they rank.

The cost model only ranks configs. Its factors are fitted to timings on an H100.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import jax
from jax import Array
from jax.experimental import pallas as pl

from pallas_spec.descriptors.quantized import FLOAT8
from pallas_spec.descriptors.scatter import ScatterDesc
from pallas_spec.descriptors.tensor import TensorDesc
from pallas_spec.descriptors.view import View
from pallas_spec.kernels.common.simt import THREADS
from pallas_spec.kernels.indexing.mosaic_sm80.segment_sum import partial_sums
from pallas_spec.kernels.indexing.mosaic_sm80.threads import Threads
from pallas_spec.kernels.indexing.segments import atomics_beat_the_kernel
from pallas_spec.kernels.rows.ties import copy_tie
from pallas_spec.op import Config, Heuristics, Kernel, Problem

_DTYPES = ("bfloat16", "float16", "float32", "int8", "uint8", "int16", "uint16", "int32", "uint32")
_STEP_LOADS = 1.715  # In load latencies: an offset, and then the chunk that it names.
_UNROLL_LOADS = 0.005716  # Likewise, for each square of the lanes in flight.
_BLOCKS_PER_SM = 16
_DATA_REGISTERS, _OTHER_REGISTERS = 96, 24  # Per thread: for the loads in flight, and for all else.

type Describe = Callable[..., ScatterDesc]  # From an op's operands and options, its flat descriptor.


def _tile(config: Config) -> int:
    """Returns the lanes that one thread takes."""
    return config.get("tile", config.lanes)


@dataclasses.dataclass(frozen=True)
class CopyHeuristics(Heuristics):
    describe: Describe
    name: ClassVar = "copy"
    mode: ClassVar = "set"  # The scatters that it serves.
    least_chunk: ClassVar = THREADS

    @classmethod
    def kernel(cls, describe: Describe, launch: Callable[..., Array]) -> Kernel:
        """Returns an op's record of this kernel, which runs `launch(problem, config, desc, operands)`."""

        def run(problem: Problem, config: Config, *views: View | None) -> Array:
            return launch(problem, config, describe(*views, **problem.options), problem.named(views))

        heuristics = functools.partial(cls, describe=describe)
        return Kernel.of(heuristics, backend="mosaic", name=cls.name, run=run, poisons=True)

    @functools.cached_property
    def desc(self) -> ScatterDesc:
        with jax.enable_x64(True):  # The offsets into a large array may be int64.
            return jax.eval_shape(lambda x: self.describe(*x, **self.problem.options), self.problem.operands)

    def space(self) -> Mapping[str, Sequence[int]]:
        return {"lanes": (1, 2, 4, 8, 16, 32)}

    def blocks(self, config: Config) -> Mapping[str, TensorDesc]:
        """Returns the part of the values that one thread block reads or writes, in whole tiles."""
        threads = Threads(self.desc)
        block = (
            _tile(config) * max(THREADS // threads.columns, 1),
            min(threads.columns, THREADS) * threads.size,
        )
        return {"values": TensorDesc(jax.ShapeDtypeStruct(self.desc.shape, self.desc.dtype), block, "direct")}

    def _tiles(self, config: Config) -> int:
        return pl.cdiv(self.desc.offsets.size, _tile(config))

    def _registers(self, config: Config) -> int:
        """Returns a thread's registers for the lanes in flight: each has a vector and an offset."""
        return config.lanes * (pl.cdiv(Threads(self.desc).size * self.desc.dtype.itemsize, 4) + 1)

    def _traffic(self, config: Config) -> int:
        return 2 * math.prod(self.desc.shape) * self.desc.dtype.itemsize

    def illegal(self, config: Config) -> str | None:
        if Threads(self.desc).blocks(self._tiles(config)) * THREADS >= 2**31:
            return f"tiles of {_tile(config)} lanes would take 2**31 threads"
        return None

    def cost(self, config: Config) -> float:
        if self._registers(config) > _DATA_REGISTERS:  # The factors were not fitted to so many.
            return math.inf
        blocks, device = Threads(self.desc).blocks(self._tiles(config)), self.problem.device
        resident = device.registers // THREADS // (self._registers(config) + _OTHER_REGISTERS)
        waves = pl.cdiv(blocks, device.sms * min(resident, _BLOCKS_PER_SM))
        waiting = waves * _tile(config) / config.lanes * _STEP_LOADS * device.load_seconds
        unrolling = config.lanes**2 * _UNROLL_LOADS * device.load_seconds
        return math.hypot(self._traffic(config) / device.bandwidth, waiting) + unrolling

    def unsupported(self) -> str | None:
        if self.problem.options.get("mode", self.mode) != self.mode:
            return f"it is for mode={self.mode}"
        moves = self.desc.dtype.name in _DTYPES or (self.desc.dtype in FLOAT8 and self.mode == "set")
        return None if moves else f"it does not move {self.desc.dtype.name}"

    def slower(self) -> str | None:
        if self.desc.chunk_size < self.least_chunk:
            return f"the kernel has not been timed on fewer than {self.least_chunk} adjacent elements"
        return self._why_xla_is_as_fast()

    def _why_xla_is_as_fast(self) -> str | None:
        return copy_tie(self.problem.device, math.prod(self.desc.shape) * self.desc.dtype.itemsize)


class SegmentSumHeuristics(CopyHeuristics):
    name, mode, least_chunk = "segment_sum", "add", THREADS // 4

    def space(self) -> Mapping[str, Sequence[int]]:
        return {"tile": (32, 64, 128, 256), "lanes": (2, 4, 8, 16)}

    def _registers(self, config: Config) -> int:
        return 2 * super()._registers(config)  # A lane loads the old values too.

    def _traffic(self, config: Config) -> int:
        """Adds the partial sums, which are written and read again."""
        sums = partial_sums(self.desc, self._tiles(config))
        return super()._traffic(config) + 2 * sums.size * sums.dtype.itemsize

    def _why_xla_is_as_fast(self) -> str | None:
        if not self.problem.options["deterministic"] and atomics_beat_the_kernel(self.desc):
            return f"sorting {self.desc.offsets.size} offsets takes longer than XLA's atomic additions"
        return None
