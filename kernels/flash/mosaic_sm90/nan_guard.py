"""Keeps masked NaN out of the tensor cores, where a weight of 0 would not stop it.

A pass before the kernel marks the blocks that may hold NaN or infinity as dirty. The producer cleans those
in shared memory before it hands them on, so the consumers have no slow path at all.
"""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.descriptors.tensor import TILE_ROWS, Blocks, TensorDesc
from pallas_spec.kernels.common.layouts import along_rows, load, strip_layout
from pallas_spec.kernels.common.pipeline import Pipeline
from pallas_spec.kernels.common.types import Ref
from pallas_spec.kernels.flash.masks import Mask, blocked
from pallas_spec.kernels.flash.mosaic_sm90.tiles import Position


def dirty_blocks(mask: Mask, suspects: Callable[[], Array], *descs: TensorDesc) -> Array | None:
    """int32 [B, heads, blocks], or None if no block needs cleaning. `suspects()` is bool [B, heads, T]."""
    batch, blocks, heads, _ = descs[0].grid
    overhangs = any(desc.overhangs(1) for desc in descs)  # Then the last block holds part of a view's base.
    if not (mask.hides_anything or overhangs):
        return None
    dirty = jnp.broadcast_to((jnp.arange(blocks) == blocks - 1) & overhangs, (batch, heads, blocks))
    if mask.hides_anything:
        dirty |= blocked(suspects(), 2, descs[0].tile_shape[0]).any(axis=3)
    return dirty.astype(jnp.int32)


def is_dirty(table: Array | Ref | None, *index: Array | None) -> Array | None:
    """Inside a kernel, one entry of `dirty_blocks`."""
    return None if table is None else table[index]


def guarded_pipeline(descs: Sequence[TensorDesc], stages: int, consumers: int) -> Pipeline:
    """Scratch for `load_clean`. Team 0 is the consumers, and team 1 the producer itself."""
    return Pipeline.scratch(descs, stages, readers=consumers, teams=2)


def load_clean(
    loads: Sequence[tuple[Pipeline, Sequence[Blocks]]],
    step: Array,
    at: Position,
    dirty: Array | None,
    clean: Callable[..., None],
) -> None:
    """Loads a stage of each pipeline. If `dirty` is 1, `clean(*tiles)` runs before the consumers get them."""
    team = 0 if dirty is None else dirty
    tiles = [tile for pipeline, sources in loads for tile in pipeline.load(step, sources, at, team=team)]
    if dirty is None:
        return

    @pl.when(dirty == 1)
    def _() -> None:
        for pipeline, _ in loads:
            pipeline.wait(step, team=1)
        clean(*tiles)
        plgpu.commit_smem()
        for pipeline, _ in loads:
            pipeline.publish(step)


def zero_non_finite(tile: Ref, width: int, marked: Ref | None = None, rows: int = TILE_ROWS) -> None:
    """Zeroes whatever is not finite in `tile`, and turns the same rows of `marked` to NaN.

    `marked` only enters scores, where the mask selects, so just the queries that see such a row get NaN.
    `width` is the swizzle's. It takes `rows` at a time: by default few, as a producer has few registers.
    """
    layout = strip_layout(width)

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
        if marked is not None:
            part = marked.at[these, pl.ds(0, width)]
            x = load(part, layout).astype(jnp.float32)
            part[...] = (x + along_rows(sum(marks[1:], marks[0]), x.shape)).astype(marked.dtype)
