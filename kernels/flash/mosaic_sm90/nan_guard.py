"""Keeps masked NaN out of the tensor cores, where a weight of 0 would not stop it.

A pass before the kernel marks the streamed blocks that may hold NaN or infinity as dirty. The producer cleans
those in shared memory before it hands them on, so the consumers have no slow path at all. A resident tile is
loaded just once, so it takes less to clean it always than to look at it first.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.descriptors.tensor import TILE_ROWS, Blocks, TensorDesc
from pallas_spec.descriptors.view import View
from pallas_spec.kernels.common.layouts import TILE, WARPGROUP_ROWS, along_rows, load, strip_layout
from pallas_spec.kernels.common.pipeline import Pipeline
from pallas_spec.kernels.common.types import Ref
from pallas_spec.kernels.flash.masks import Mask, blocked
from pallas_spec.kernels.flash.mosaic_sm90.tiles import Position
from pallas_spec.kernels.flash.reference import non_finite_rows


def is_needed(mask: Mask, *descs: TensorDesc) -> bool:
    """Whether blocks can hold rows that must not count: masked ones, or those of a view's base."""
    return mask.hides_anything or any(desc.overhangs(1) for desc in descs)


def non_finite(x: View, rows: int) -> Array:
    """For each `rows` tokens of [B, T, heads, H], whether any element is not finite: int32 [B, heads, *]."""
    return blocked(non_finite_rows(x.materialize()), 2, rows).any(axis=3).astype(jnp.int32)


def dirty_blocks(mask: Mask, *descs: TensorDesc, found: Array | None = None) -> Array | None:
    """int32 [B, heads, blocks, parts], or None if no block needs cleaning.

    It looks at the first descriptor's operand, unless it is given what `non_finite` `found` in 64 rows.
    """
    (batch, blocks, heads, _), rows = descs[0].grid, descs[0].tile_shape[0]
    if not is_needed(mask, *descs):
        return None
    if not mask.hides_anything:
        dirty = jnp.zeros((batch, heads, blocks, 1), jnp.int32)
    elif found is None:
        dirty = non_finite(descs[0].view, rows)[..., None]
    else:
        dirty = blocked(found, 2, rows // WARPGROUP_ROWS)
    return dirty.at[:, :, blocks - 1].set(1) if any(desc.overhangs(1) for desc in descs) else dirty


def is_dirty(table: Array | Ref | None, *block: Array | None) -> Array | None:
    """Inside a kernel, whether `dirty_blocks` marks any part of a block."""
    if table is None:
        return None
    return functools.reduce(jnp.bitwise_or, (table[*block, i] for i in range(table.shape[3])))


def guarded_pipeline(descs: Sequence[TensorDesc], stages: int, consumers: int, pieces: int = 1) -> Pipeline:
    """Scratch for `load_clean`. Team 0 is the consumers, and team 1 the producer itself."""
    return Pipeline.scratch(descs, stages, readers=consumers, teams=2, pieces=pieces)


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
    if dirty is not None:
        hand_on_clean([pipeline for pipeline, _ in loads], step, dirty, lambda: clean(*tiles))


def hand_on_clean(
    pipelines: Sequence[Pipeline], step: Array, dirty: Array, clean: Callable[[], None]
) -> None:
    """The rest of `load_clean`, for a producer that has issued the copies itself, to team `dirty`."""

    @pl.when(dirty == 1)
    def _() -> None:
        for pipeline in pipelines:
            pipeline.wait(step, team=1)
        clean()
        plgpu.commit_smem()
        for pipeline in pipelines:
            pipeline.publish(step)


def zero_non_finite(tile: Ref, width: int, marked: Ref | None = None, rows: int = TILE_ROWS) -> None:
    """Zeroes whatever is not finite in `tile`, and turns the same rows of `marked` to NaN.

    `marked` only enters scores, where the mask selects, so just the queries that see such a row get NaN.
    `width` is the swizzle's. It takes `rows` at a time: by default few, as a producer has few registers.
    """
    layout = TILE if rows == WARPGROUP_ROWS else strip_layout(width)

    @pl.loop(0, tile.shape[0] // rows)
    def _(i: Array) -> None:
        these = pl.ds(i * rows, rows)
        marks = []
        for start in range(0, tile.shape[1], width):
            part = tile.at[these, pl.ds(start, width)]
            x = load(part, layout).astype(jnp.float32)
            part[...] = jnp.where(jnp.abs(x) < math.inf, x, 0.0).astype(tile.dtype)
            marks.append((x * 0.0).sum(axis=1))  # NaN, unless the row is finite.
        if marked is not None:
            part = marked.at[these, pl.ds(0, width)]
            x = load(part, layout).astype(jnp.float32)
            part[...] = (x + along_rows(sum(marks[1:], marks[0]), x.shape)).astype(marked.dtype)
