"""The shared memory that a Mosaic GPU kernel takes, summed from the scratch that it allocates."""

import math
from typing import Any

import jax

from pallas_spec.descriptors.tensor import round_up
from pallas_spec.device import Device

BUFFER_ALIGNMENT = 1024  # Bytes.
BARRIER_BYTES = 8


def smem_bytes(scratch: Any) -> int:
    """The bytes for a pytree of `plgpu.SMEM` buffers and barriers, as given to `scratch_types`."""
    total = 0
    for x in jax.tree.leaves(scratch):
        if hasattr(x, "num_barriers"):
            total += BARRIER_BYTES * math.prod(jax.tree.leaves(x.num_barriers))
        else:
            bits = math.prod(x.shape) * jax.dtypes.itemsize_bits(x.dtype)
            total += round_up(bits, 8 * BUFFER_ALIGNMENT) // 8
    return total


def smem_overflow(scratch: Any, device: Device) -> str | None:
    """Why `scratch` does not fit on the device, or None. It suits `Kernel.illegal`."""
    if (needed := smem_bytes(scratch)) > device.smem_bytes:
        return f"it needs {needed} bytes of shared memory, and the GPU has {device.smem_bytes}"
    return None
