"""The Mosaic GPU kernels as the ops list them: what they take, their configs, and how those rank."""

import functools
import math
from collections.abc import Callable
from typing import Any

from jax import Array

from pallas_spec.descriptors.scatter import Chunks
from pallas_spec.kernels.indexing.mosaic_sm80 import copy, segment_sum
from pallas_spec.kernels.indexing.mosaic_sm80.spans import Columns
from pallas_spec.kernels.indexing.segments import Writer, atomics_are_faster
from pallas_spec.kernels.rows.mosaic_sm80.layout import THREADS
from pallas_spec.op import Config, Kernel, Problem

_DTYPES = ("bfloat16", "float16", "float32", "int8", "uint8", "int16", "uint16", "int32", "uint32")
_LATENCY = 1.2e-6  # Seconds for an offset and then the chunk that it names.
_BLOCKS_PER_SM = 16
_DATA_REGISTERS = 96  # Per thread, for the loads in flight.
_OTHER_REGISTERS = 24

type Work = Callable[[Problem], tuple[Chunks, int]]  # The chunks of a problem, and its number of lanes.


def kernel(run: Callable[..., Array], work: Work, adds: bool = False) -> Kernel:
    """The record for a `run` that moves or `adds` chunks of its first operand's dtype."""

    def columns(problem: Problem) -> Columns:
        return Columns(work(problem)[0], problem.operands[0].dtype.itemsize)

    def space(problem: Problem) -> dict[str, tuple[int, ...]]:
        if adds:
            return {"tile": (32, 64, 128, 256), "lanes": (2, 4, 8, 16)}
        return {"lanes": (1, 2, 4, 8, 16, 32)}

    def registers(problem: Problem, config: Config) -> int:
        cut = columns(problem)
        per_lane = max(cut.accesses, math.ceil(cut.span * cut.itemsize / THREADS / 4))
        return config.lanes * (2 * per_lane + 2 if adds else per_lane + 1)

    def illegal(problem: Problem, config: Config) -> str | None:
        if registers(problem, config) > _DATA_REGISTERS:
            return f"the loads of {config.lanes} lanes do not fit in registers"
        return None

    def cost(problem: Problem, config: Config) -> float:
        cut, count, device = columns(problem), work(problem)[1], problem.device
        tile = config.get("tile", config.lanes)
        blocks = math.ceil(count / tile) * cut.spans
        resident = device.registers // THREADS // (registers(problem, config) + _OTHER_REGISTERS)
        waves = math.ceil(blocks / (device.sms * min(resident, _BLOCKS_PER_SM)))
        waiting = waves * tile / config.lanes * _LATENCY
        traffic = 2 * count * cut.chunks.chunk * cut.itemsize + adds * blocks * 16 * cut.span
        return math.hypot(traffic / device.bandwidth, waiting) + config.lanes**2 * 4e-9

    def unsupported(problem: Problem) -> str | None:
        dtype = problem.operands[0].dtype
        return None if dtype.name in _DTYPES else f"it does not move {dtype.name}"

    def slower(problem: Problem) -> str | None:
        chunks, count = work(problem)
        if chunks.chunk < (THREADS // 4 if adds else THREADS):
            return f"{chunks.chunk} adjacent elements leave most of a warpgroup idle"
        unordered = adds and not problem.options["deterministic"]
        if unordered and atomics_are_faster(chunks, count, problem.operands[0].dtype):
            return f"sorting {count} offsets takes longer than XLA's atomic additions"
        return None

    return Kernel(
        backend="mosaic",
        name="segment_sum" if adds else "copy",
        run=run,
        space=space,
        illegal=illegal,
        cost=cost,
        unsupported=unsupported,
        slower=slower,
        poisons=True,
    )


def writer(mode: str, config: Config, **options: Any) -> Writer:
    return functools.partial(copy.set_runs if mode == "set" else segment_sum.add_runs, **config, **options)
