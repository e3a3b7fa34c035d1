"""Register layouts of wgmma tiles, and loads and stores between registers and memory in any layout."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.descriptors.quantized import FLOAT8
from pallas_spec.descriptors.tensor import TILE_ROWS
from pallas_spec.kernels.common.types import Ref

WARPGROUP_ROWS = 64  # The height of one wgmma.
TILE = plgpu.Layout.WGMMA
ROW = TILE.reduce(1)  # One value for each row of a tile.
COLUMN = TILE.reduce(0)


def along_rows(vector: Array, shape: tuple[int, ...]) -> Array:
    """Repeats one value per row across a tile."""
    return lax.broadcast_in_dim(vector, shape, [0])


def along_columns(vector: Array, shape: tuple[int, ...]) -> Array:
    """Repeats one value per column across a tile."""
    return lax.broadcast_in_dim(vector, shape, [1])


def strip_layout(width: int, rows: int = TILE_ROWS) -> Any:
    """Spreads a strip of 8 or 16 rows by one swizzle's `width` over a warpgroup, one vector to a thread."""
    tiling = plgpu.Tiling(((rows, width), (rows // 4, width), (width * rows // 128,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


def widen(x: Array, dtype: Any) -> Array:
    """Converts quantized values. Hopper takes float8 to nothing but float16."""
    if x.dtype in FLOAT8 and dtype != jnp.float16:
        x = x.astype(jnp.float16).astype(jnp.float32)
    return x.astype(dtype)


def load(ref: Ref, layout: Any) -> Array:
    """Reads `ref` into registers in `layout`, even one that Mosaic has no conflict-free transfer for."""
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Ref, value: Array) -> None:
    """`ref[...] = value`, which from jax 0.12 on refuses a layout that writes parts of cache lines."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value
