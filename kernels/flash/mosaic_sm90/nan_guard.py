"""Keeps hidden NaN out of the tensor cores, where a weight of 0 would not stop it.

A pass before the kernel marks the blocks that may hold NaN or infinity. The warpgroup that loads tiles
cleans those in shared memory before it hands them on, so the other warpgroups have no slow path at all.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.descriptors.tensor import TILE_ROWS, TensorDesc
from pallas_spec.kernels.common.pipeline import Pipeline
from pallas_spec.kernels.flash.masks import Mask, blocked
from pallas_spec.kernels.flash.mosaic_sm90.scheduler import load
from pallas_spec.kernels.flash.mosaic_sm90.softmax import along_rows

TEAMS = 2  # Of a ring that `fill` loads: its readers, and the loading warpgroup itself.


def dirty_blocks(visibility: Mask, suspects: Callable[[], Array], *descs: TensorDesc) -> Array | None:
    """int32 [B, heads, blocks], or None if no block needs cleaning. `suspects()` is bool [B, heads, T]."""
    batch, blocks, heads, _ = descs[0].grid
    overhangs = any(desc.overhangs(1) for desc in descs)  # Then the last block holds part of a view's base.
    if not (visibility.hides_anything or overhangs):
        return None
    dirty = jnp.broadcast_to((jnp.arange(blocks) == blocks - 1) & overhangs, (batch, heads, blocks))
    if visibility.hides_anything:
        dirty |= blocked(suspects(), 2, descs[0].tile_shape[0]).any(axis=3)
    return dirty.astype(jnp.int32)


def fill(
    loads: Sequence[tuple[Pipeline, Sequence[Any]]],
    step: Array,
    dirty: Array | None,
    repair: Callable[..., None],
) -> None:
    """Copies sources into rings. If `dirty` is 1, `repair(*tiles)` runs before the readers get them."""
    tiles = []
    for ring, sources in loads:
        slots, barrier = ring.acquire(step, 0 if dirty is None else dirty)
        for source, slot in zip(sources, slots, strict=True):
            plgpu.copy_gmem_to_smem(source, slot, barrier)
        tiles += slots
    if dirty is None:
        return

    @pl.when(dirty == 1)
    def _() -> None:
        for ring, _ in loads:
            ring.wait(step, team=1)
        repair(*tiles)
        plgpu.commit_smem()
        for ring, sources in loads:
            for _ in sources:  # Stands in for each copy's arrival.
                plgpu.barrier_arrive(ring.full.at[step % ring.stages])


def scrub(tile: Any, swizzle: int, witness: Any = None, rows: int = TILE_ROWS) -> None:
    """Zeroes whatever is not finite in `tile`, and turns the same rows of `witness` to NaN.

    The witness only enters scores, where the mask selects, so just those who see such a row get NaN.
    It takes `rows` at a time: by default few, as a loading warpgroup has few registers.
    """
    width = swizzle // tile.dtype.itemsize
    tiling = plgpu.Tiling(((TILE_ROWS, width), (2, width), (width // 16,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)

    @pl.loop(0, tile.shape[0] // rows)
    def _(i: Array) -> None:
        these = pl.ds(i * rows, rows)
        marks = []
        for start in range(0, tile.shape[1], width):
            part = tile.at[these, pl.ds(start, width)]
            x = load(part, layout).astype(jnp.float32)
            finite = jnp.abs(x) < math.inf
            part[...] = jnp.where(finite, x, 0.0).astype(tile.dtype)
            marks.append(jnp.where(finite, 0.0, jnp.float32(math.nan)).sum(axis=1))
        if witness is not None:
            part = witness.at[these, pl.ds(0, width)]
            x = load(part, layout).astype(jnp.float32)
            part[...] = (x + along_rows(sum(marks[1:], marks[0]), x.shape)).astype(witness.dtype)
