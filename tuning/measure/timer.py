"""The two clocks. A timer takes a `Runnable` and returns the seconds that one call takes."""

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


class Runnable(Protocol):
    """A compiled program with its inputs. Calling it queues one execution and returns the results."""

    case: str
    label: Hashable
    device: Device
    memcpy_bytes: int

    def __call__(self) -> Any: ...


type Timer = Callable[[Runnable], float]


def wall_time(run: Runnable) -> float:
    """Times queued calls by the wall clock, which includes dispatch and the gaps between kernels."""

    def mean(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            run()
        jax.block_until_ready(run())
        return (time.perf_counter() - start) / calls

    return mean(min(math.ceil(WALL_SECONDS / mean(1)), 100))


def device_time(run: Runnable) -> float:
    """Sums the times of a call's kernels, from CUPTI, after evicting the L2 cache."""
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
    """Returns a function that reads four times the cache's size, and its kernels' names."""
    # Writing would leave dirty lines for the timed call to flush.
    filler = jnp.ones((l2_bytes // 1024, 1024), jnp.float32)
    evict = functools.partial(jax.jit(lambda x: x.max(axis=1)), filler)
    names = [name for name, _ in _kernels(evict)]
    if not names:
        raise RuntimeError("CUPTI records no kernels here. Use --timer=wall")
    return evict, names


class _Unjitted:
    """Keeps the profiler from jitting `work`, by having the three methods of `jax.stages.Wrapped`."""

    trace = lower = NotImplemented

    def __init__(self, work: Callable[[], Any]) -> None:
        self.work = work

    def __call__(self) -> None:
        jax.block_until_ready(self.work())


def _kernels(work: Callable[[], Any]) -> list[tuple[str, float]]:
    """Returns each kernel's name and milliseconds, from the second of the profiler's two calls of `work`."""
    _, kernels = profiler.Cupti(finalize=False).measure(_Unjitted(work), aggregate=False)()
    return list(kernels or ())


def memcpy_bytes(module: str) -> int:
    """Counts the bytes of an optimized GPU module's unfused copies, which run as memcpys."""
    return sum(x.times * x.instruction.bytes for x in hlo.steps(module) if x.instruction.opcode == "copy")
