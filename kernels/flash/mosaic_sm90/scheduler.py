"""How a Mosaic GPU kernel follows a plan: which tile comes next, which block, and what to hide in it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.kernels.flash.masks import WORD_BITS, Mask, pad_to
from pallas_spec.kernels.flash.mosaic_sm90 import tile_order
from pallas_spec.kernels.flash.mosaic_sm90.softmax import COLUMN, ROW, TILE, along_columns, along_rows

WARPGROUP_ROWS = 64
LANE_AXIS = "lane"


class WorkTile(NamedTuple):
    """One tile of rows for one head. The rest is as in `plan.Tiles`, but `steps` is never 0."""

    batch: Array
    head: Array
    tile: Array
    first: Array
    steps: Array
    clear_lo: Array
    clear_hi: Array
    mixed: Array


class Rows(NamedTuple):
    """The rows of an item that one warpgroup computes."""

    item: WorkTile
    start: Array
    offset: Any  # Within the tile.
    limits: tuple[Array, ...]

    @property
    def slice(self) -> Any:
        return pl.ds(pl.multiple_of(self.start, WARPGROUP_ROWS), WARPGROUP_ROWS)

    @property
    def within_tile(self) -> Any:
        return pl.ds(self.offset, WARPGROUP_ROWS)


def static() -> Any:
    return dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TileScheduler:
    """Built outside a kernel and passed to it. Its methods are for the body, where the arrays are refs."""

    items: Any
    intervals: Any  # None where nothing is ever hidden.
    row_ids: Any
    column_ids: Any
    entries: Any
    words: Any
    tile_rows: int = static()
    block_columns: int = static()
    lanes: int = static()

    @classmethod
    def plan(
        cls,
        visibility: Mask,
        tile_rows: int,
        block_columns: int,
        order: Callable[[Array], tuple[tile_order.Order, int]],
        fan: int = 1,
    ) -> "TileScheduler":
        """`order` takes the steps of each tile, [batch, tiles]. An item spans `fan` heads of a mask."""
        xp, tiles = visibility.xp, visibility.tiles(tile_rows, block_columns)
        steps, entries, words = tiles.steps[:, None], None, None
        if visibility.lists_blocks:
            steps, entries = visibility.block_lists(tile_rows, block_columns, fan)
        if visibility.mask is not None:
            words = visibility.mask_words(tile_rows, block_columns)
        (batch, head, tile), lanes = order(steps.sum(axis=1))
        first, _, clear_lo, clear_hi, mixed = (x[batch, tile] for x in tiles)
        # A tile that sees nothing takes one step and hides all of it, which spares the kernels a branch.
        steps = xp.maximum(steps[batch, head % steps.shape[1], tile], 1)
        item = WorkTile(batch, head, tile, first, steps, clear_lo, clear_hi, mixed)
        items = xp.stack(item, axis=1, dtype=xp.int32)

        intervals = row_ids = column_ids = None
        if visibility.hides_anything or visibility.columns % block_columns or visibility.rows % tile_rows:
            intervals = pad_to(xp.stack(visibility.intervals()[:2], axis=1), 2, tile_rows)
        if visibility.row_ids is not None and visibility.column_ids is not None:
            row_ids = pad_to(visibility.row_ids, 1, tile_rows)
            column_ids = pad_to(visibility.column_ids, 1, block_columns)
        return cls(items, intervals, row_ids, column_ids, entries, words, tile_rows, block_columns, lanes)

    def run(self, body: Callable[[WorkTile, Array, Array], Array]) -> tuple[Array, Array]:
        """Calls `body(item, items_done, steps_done)`, which returns its steps. Returns both totals."""
        lane = lax.axis_index(LANE_AXIS)

        def one(turn: Array, steps_done: Array) -> Array:
            item = WorkTile(*(self.items[turn * self.lanes + lane, i] for i in range(len(WorkTile._fields))))
            return steps_done + body(item, turn, steps_done)

        zero = jnp.int32(0)
        if self.lanes == self.items.shape[0]:
            return jnp.int32(1), one(zero, zero)
        turns = lax.div(self.items.shape[0] - lane + self.lanes - 1, jnp.int32(self.lanes))
        return turns, lax.fori_loop(zero, turns, one, zero)

    def block(self, item: WorkTile, step: Array) -> tuple[Array, Array]:
        """The block that an item visits at `step`, and whether it needs masking."""
        if self.entries is None:
            block = item.first + step
            return block, (block < item.clear_lo) | (block >= item.clear_hi)
        entry = self.entries[*broadcast_index(self.entries, item.batch, item.head), item.tile, step]
        return entry >> 1, (entry & 1) == 1

    def rows(self, item: WorkTile, offset: Array | int) -> Rows:
        rows = Rows(item, item.tile * self.tile_rows + offset, offset, ())
        if self.intervals is None:
            return rows
        limits = (load(self.intervals.at[item.batch, i, rows.slice], ROW) for i in range(2))
        return rows._replace(limits=tuple(limits))

    def columns(self, block: Array) -> Any:
        return pl.ds(pl.multiple_of(block * self.block_columns, self.block_columns), self.block_columns)

    def hide(
        self, rows: Rows, head: Array, block: Array, needed: Array, fill: float, compute: Callable[..., Any]
    ) -> Any:
        """Returns the tiles of `compute(keep)`, with `fill` wherever a row does not see a column.

        `compute` must pass each through `keep`, and may narrow it afterwards. It is traced with and
        without a mask, so that no tile of intermediate values has to stay in registers across a branch.
        """
        unmasked = functools.partial(compute, lambda tile: tile)
        if self.intervals is None:
            return unmasked()
        batch, shape = rows.item.batch, (WARPGROUP_ROWS, self.block_columns)

        def by_segment(tiles: Any) -> Any:
            mine = along_rows(load(self.row_ids.at[batch, rows.slice], ROW), shape)
            theirs = along_columns(load(self.column_ids.at[batch, self.columns(block)], COLUMN), shape)
            return jax.tree.map(lambda tile: jnp.where(mine == theirs, tile, fill), tiles)

        def masked() -> Any:
            visible = self._in_interval(rows, block)
            if self.words is not None:
                visible &= self._in_mask(rows, head, block)
            # The barrier stops LLVM from selecting after the narrowing, which takes twice as long.
            tiles = compute(lambda tile: lax.optimization_barrier(jnp.where(visible, tile, fill)))
            if self.row_ids is None:
                return tiles
            return lax.cond(rows.item.mixed == 1, by_segment, lambda tiles: tiles, tiles)

        return lax.cond(needed, masked, unmasked)

    def _column_parts(self) -> tuple[Array, Array]:
        """Each element's column as 8 * octet + place. The octet is a constant of its register.

        A thread holds two places of two rows, so what depends on no octet is computed just four times.
        """
        column = plgpu.broadcasted_iota(jnp.int32, (WARPGROUP_ROWS, self.block_columns), 1, layout=TILE)
        return column >> 3, column & 7

    def _in_interval(self, rows: Rows, block: Array) -> Array:
        octet, place = self._column_parts()

        def first_octet_from(limit: Array) -> Array:
            limit = jnp.clip(limit - block * self.block_columns, 0, self.block_columns)
            return (along_rows(limit + 7, place.shape) - place) >> 3

        lo, hi = map(first_octet_from, rows.limits)
        return ((1 << hi) - (1 << lo)) & (1 << octet) != 0

    def _in_mask(self, rows: Rows, head: Array, block: Array) -> Array:
        octet, place = self._column_parts()
        count, bits = self.block_columns // WORD_BITS, jnp.zeros_like(place)
        for i in range(count):
            ref = self.words.at[broadcast_index(self.words, rows.item.batch, head, block * count + i)]
            word = ref[0] if ref.shape[0] == 1 else along_rows(load(ref.at[rows.slice], ROW), place.shape)
            bits = jnp.where(octet >> 2 == i, word, bits)
        return (bits >> place) & (1 << 8 * (octet & 3)) != 0


def balanced(heads: int, share: int, band: int, lanes: int | None) -> Callable[[Array], Any]:
    """The usual order of tiles. With no `lanes` each item has a thread block, as SMs fall free."""
    return functools.partial(_balanced, heads, share, band, lanes)


def _balanced(heads: int, share: int, band: int, lanes: int | None, steps: Array) -> Any:
    lanes = min(lanes or steps.size * heads, steps.size * heads)
    return tile_order.longest_first(steps, heads, share, band, lanes), lanes


def broadcast_index(array: Any, *indices: Any) -> tuple[Any, ...]:
    """Leading indices into an array whose dimensions of size 1 are broadcast."""
    return tuple(0 if size == 1 else index for size, index in zip(array.shape, indices, strict=False))


def load(ref: Any, layout: Any) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)
