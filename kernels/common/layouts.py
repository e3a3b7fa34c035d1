"""Stores from registers straight to global memory, in any layout."""

from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu


def store(ref: Any, value: jax.Array) -> None:
    """`ref[...] = value`, which from jax 0.12 on refuses a layout that writes parts of cache lines."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value
