"""What the cost models share: occupancy, overlap, and what Triton makes of a `tl.dot` on each GPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_spec.device import Device

TRITON_L2_SHARE = 0.625  # Of the peak rate, for loads without TMA.
TF32_PRECISIONS = ("default", "bfloat16", "fastest", "high", "tensorfloat32", "bfloat16_3x", "TF32_TF32_F32")


def padded_width(n: int) -> int:
    """The smallest extent that `tl.dot` takes and that holds `n` elements."""
    return max(16, pl.next_power_of_2(n))


def dot_precision(dtype: DTypeLike, precision: str | None) -> str:
    """The `input_precision` of `tl.dot` that honours a setting of `jax.default_matmul_precision`."""
    return "ieee" if dtype == jnp.float32 and precision not in (None, *TF32_PRECISIONS) else "tf32"


def reads_smem(device: Device, rows: int) -> bool:
    """Whether the tensor cores read shared memory (wgmma, tcgen05), and not registers (mma.sync)."""
    return device.capability[0] in (9, 10) and rows >= 64


def flops_per_cycle(device: Device, rows: int, dtype: DTypeLike) -> float:
    """The tensor cores' flops in one SM and cycle. mma.sync reaches only a part of the newer GPUs' peak."""
    share = 1.0 if reads_smem(device, rows) else {9: 0.6, 10: 0.25}.get(device.capability[0], 1.0)
    return share * device.tensor_rate * 2 / jnp.dtype(dtype).itemsize


def resident(device: Device, smem_bytes: int, warps: int, registers: int) -> int:
    """How many programs an SM runs at once."""
    by_registers = device.registers // (32 * warps * min(registers, 256))
    return max(min((device.smem_bytes + 1024) // (smem_bytes + 1024), by_registers), 1)


def smooth_max(*times: float, power: float = 4) -> float:
    """The longest of concurrent activities, lengthened by those that come close to it."""
    return sum(time**power for time in times) ** (1 / power)


def memoized[**P, T](method: Callable[P, T]) -> Callable[P, T]:
    """Caches a method of a `Heuristics`. Ranking visits every config, and many share their blocks."""

    @functools.wraps(method)
    def cached(self: Any, *args: Any) -> Any:
        results = vars(self).setdefault(f"{method.__name__}_results", {})
        if args not in results:
            results[args] = method(self, *args)  # type: ignore[call-arg]
        return results[args]

    return cached  # type: ignore[return-value]
