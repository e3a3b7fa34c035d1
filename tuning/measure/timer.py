"""The two clocks. A timer takes a `Run` and returns the seconds that one call takes."""

import functools
import math
import time
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import profiler

from pallas_spec.device import Device
from pallas_spec.tuning.measure import hlo

WALL_SECONDS = 0.02  # Calls are queued back to back for about this long.


class Run(Protocol):
    """A compiled program with its inputs. Calling it queues one execution and returns the results."""

    case: str
    label: Hashable
    device: Device
    memcpy_bytes: int

    def __call__(self) -> Any: ...


type Timer = Callable[[Run], float]


def wall_time(run: Run) -> float:
    """Includes dispatch, and the gaps between kernels."""

    def mean(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            run()
        jax.block_until_ready(run())
        return (time.perf_counter() - start) / calls

    return mean(min(math.ceil(WALL_SECONDS / mean(1)), 100))


def device_time(run: Run) -> float:
    """The sum of a call's kernels, by CUPTI, starting with nothing of its own in the L2 cache."""
    evict, evict_kernels = _evictor(run.device.l2_bytes)
    kernels = _kernels(lambda: (evict(), run()))
    for name in evict_kernels:
        kernels.remove(next(kernel for kernel in kernels if kernel[0] == name))
    # JAX's profiler subscribes to kernels only, so memcpys are charged at the data sheet's bandwidth.
    seconds = sum(ms for _, ms in kernels) / 1e3 + 2 * run.memcpy_bytes / run.device.bandwidth
    if not seconds:
        raise RuntimeError("CUPTI recorded no kernel of this call")
    return seconds


@functools.cache
def _evictor(l2_bytes: int) -> tuple[Callable[[], Any], list[str]]:
    """Reads four times the cache's size. Writing would leave dirty lines for the timed call to flush."""
    filler = jnp.ones((l2_bytes // 1024, 1024), jnp.float32)
    evict = functools.partial(jax.jit(lambda x: x.max(axis=1)), filler)
    names = [name for name, _ in _kernels(evict)]
    if not names:
        raise RuntimeError("CUPTI records no kernels here. Use --timer=wall")
    return evict, names


class _Unjitted:
    """The profiler jits its function unless that has these three methods of `jax.stages.Wrapped`."""

    trace = lower = NotImplemented

    def __init__(self, work: Callable[[], Any]) -> None:
        self.work = work

    def __call__(self) -> None:
        jax.block_until_ready(self.work())


def _kernels(work: Callable[[], Any]) -> list[tuple[str, float]]:
    """Names and milliseconds. The profiler calls `work` twice, and records the second call."""
    _, kernels = profiler.Cupti(finalize=False).measure(_Unjitted(work), aggregate=False)()
    return list(kernels or ())


def memcpy_bytes(module: str) -> int:
    """What an optimized GPU module moves in unfused copies, which run as memcpys and not as kernels."""
    return sum(x.times * x.instruction.bytes for x in hlo.steps(module) if x.instruction.opcode == "copy")
