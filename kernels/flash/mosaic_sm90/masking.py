"""The mask, the bias and the dropout of one warpgroup's scores, inside a kernel."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.descriptors.tensor import round_up
from pallas_spec.descriptors.view import View
from pallas_spec.kernels.common import layouts
from pallas_spec.kernels.common.indices import broadcast_index
from pallas_spec.kernels.common.layouts import COLUMN, ROW, TILE, WARPGROUP_ROWS, load
from pallas_spec.kernels.common.types import Index, Ref
from pallas_spec.kernels.flash import dropout
from pallas_spec.kernels.flash.masks import WORD_BITS, Mask, pad_to
from pallas_spec.kernels.flash.mosaic_sm90.scheduler import WorkTile
from pallas_spec.kernels.flash.operands import Operands, is_matrix

OCTET = 8  # The columns after which a wgmma's layout repeats.


class Rows(NamedTuple):
    """The rows of a work tile that one warpgroup computes."""

    work: WorkTile
    start: Array
    offset: Index  # Within the tile.
    limits: tuple[Array, ...] = ()  # Each row sees no column outside [lo, hi).
    words: Array | None = None  # For dropout.

    @property
    def within_tile(self) -> pl.Slice:
        return pl.Slice(self.offset, WARPGROUP_ROWS)

    def values(self, vector: Ref) -> Array:
        """Loads these rows' part of a vector."""
        return load(vector.at[pl.ds(self.start, WARPGROUP_ROWS)], ROW)


class Columns(NamedTuple):
    """One block of columns of one query head."""

    head: Array
    block: Array
    width: int
    needs_masking: Array

    @property
    def shape(self) -> tuple[int, int]:
        """Of a warpgroup's scores."""
        return WARPGROUP_ROWS, self.width

    def spread(self, vector: Ref) -> Array:
        """Loads this block's part of a vector, repeated for each row."""
        part = pl.ds(pl.multiple_of(self.block * self.width, self.width), self.width)
        return layouts.along_columns(load(vector.at[part], COLUMN), self.shape)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TileMask:
    """A `Mask` as tables, padded to whole tiles and blocks. Parts that a call does not use are None."""

    intervals: list[Ref] | None  # Joined, they are [B, 2, rows].
    row_ids: Ref | None
    column_ids: Ref | None
    words: Ref | None  # See `Mask.mask_words`.
    tile_rows: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def plan(cls, mask: Mask, tile_rows: int, block_columns: int) -> "TileMask":
        tables: list[Any] = [None] * 4
        if mask.hides_anything or mask.columns % block_columns or mask.rows % tile_rows:
            # Joining them takes XLA a launch, and so does a constant whose elements are all equal.
            limits = [pad_to(limit, 1, tile_rows)[:, None] for limit in mask.intervals()[:2]]
            tables[0] = [np.concatenate(limits, axis=1)] if mask.xp is np else limits
        if mask.row_ids is not None and mask.column_ids is not None:
            tables[1:3] = pad_to(mask.row_ids, 1, tile_rows), pad_to(mask.column_ids, 1, block_columns)
        if mask.mask is not None:
            tables[3] = mask.mask_words(tile_rows, block_columns)
        intervals, row_ids, column_ids, words = tables
        return cls(intervals, row_ids, column_ids, words, tile_rows)

    def rows(self, work: WorkTile, offset: Index) -> Rows:
        """The 64 rows from `offset` in the work tile, with their limits loaded."""
        rows = Rows(work, pl.multiple_of(work.tile * self.tile_rows + offset, WARPGROUP_ROWS), offset)
        if self.intervals is None:
            return rows
        limits = (table.at[work.batch, i] for table in self.intervals for i in range(table.shape[1]))
        return rows._replace(limits=tuple(map(rows.values, limits)))

    def apply[T](self, rows: Rows, columns: Columns, compute: Callable[[Array | None], T]) -> T:
        """Returns `compute(visible)`, which gets None in a block that needs no masking.

        It is traced both ways, so that the mask never has to stay in registers across a branch.
        """
        if self.intervals is None:
            return compute(None)
        masked = lambda: compute(self._visible(rows, columns))
        return lax.cond(columns.needs_masking, masked, lambda: compute(None))

    def _visible(self, rows: Rows, columns: Columns) -> Array:
        """Which of a warpgroup's scores are seen.

        `bits` is a tile of 8 columns, whose bit i in column `place` stands for column `8 * i + place` of the
        block. A thread has the same places in every octet, so it works out just four such integers.
        """
        place = plgpu.broadcasted_iota(jnp.int32, (WARPGROUP_ROWS, OCTET), 1, layout=TILE)
        bits = _in_interval(rows, columns, place)
        if self.row_ids is not None:
            by_segment = functools.partial(self._in_segment, rows, columns)
            bits = lax.cond(rows.work.mixed == 1, by_segment, lambda bits: bits, bits)
        visible = [bits & (1 << octet) != 0 for octet in range(columns.width // OCTET)]
        if self.words is not None:
            visible = [*map(jnp.logical_and, visible, _in_words(self.words, rows, columns, place))]
        return jnp.concatenate(visible, axis=1)

    def _in_segment(self, rows: Rows, columns: Columns, bits: Array) -> Array:
        assert self.row_ids is not None and self.column_ids is not None
        mine = layouts.along_rows(rows.values(self.row_ids.at[rows.work.batch]), bits.shape)
        ids, count = self.column_ids.at[rows.work.batch], columns.width // OCTET

        def compare(octet: Array, bits: Array) -> Array:
            theirs = columns._replace(block=columns.block * count + octet, width=OCTET).spread(ids)
            return jnp.where(mine == theirs, bits, bits & ~(1 << octet))

        return lax.fori_loop(jnp.int32(0), jnp.int32(count), compare, bits)


def _in_interval(rows: Rows, columns: Columns, place: Array) -> Array:
    def first_octet_from(limit: Array) -> Array:
        limit = jnp.clip(limit - columns.block * columns.width, 0, columns.width)
        return (layouts.along_rows(limit + 7, place.shape) - place) >> 3

    lo, hi = map(first_octet_from, rows.limits)
    return (1 << hi) - (1 << lo)


def _in_words(words: Ref, rows: Rows, columns: Columns, place: Array) -> Iterator[Array]:
    """What a dense mask shows of each octet."""
    count = columns.width // WORD_BITS
    for i in range(count):
        ref = words.at[broadcast_index(words, rows.work.batch, columns.head, columns.block * count + i)]
        word = ref[0] if ref.shape[0] == 1 else layouts.along_rows(rows.values(ref), place.shape)
        bits = word >> place
        yield from (bits & (1 << first) != 0 for first in range(0, WORD_BITS, OCTET))


class Bias(NamedTuple):
    """A bias. A vector is read from global memory, and a matrix from the tile that the pipeline loaded."""

    by_row: Ref | None = None  # float32 [B, N, rows]
    by_column: Ref | None = None

    @classmethod
    def of(cls, bias: View | None, rows: int, tile_rows: int, block_columns: int) -> "Bias | None":
        if bias is None or is_matrix(bias):
            return None if bias is None else cls()
        vector = bias.materialize().astype(jnp.float32)
        if bias.shape[3] > 1:
            return cls._make([None, pad_to(vector[:, :, 0], 2, block_columns)])
        by_row = jnp.broadcast_to(vector[..., 0], (*bias.shape[:2], rows))
        return cls._make([pad_to(by_row, 2, tile_rows), None])

    def read(self, rows: Rows, columns: Columns, *tile: Ref) -> Array:
        """A warpgroup's part of a block, in float32."""
        of_head = lambda vector: vector.at[broadcast_index(vector, rows.work.batch, columns.head)]
        if self.by_row is not None:
            return layouts.along_rows(rows.values(of_head(self.by_row)), columns.shape)
        if self.by_column is not None:
            return columns.spread(of_head(self.by_column))
        return load(tile[0].at[rows.within_tile], TILE).astype(jnp.float32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TileDropout:
    """The random words of `dropout` for the rows and the columns, padded to whole tiles and blocks."""

    by_row: Any  # uint32 [B, N, rows]
    by_column: Any  # None where a pipeline streams them.
    rate: dropout.Dropout = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, x: Operands, options: Mapping[str, Any], tile_rows: int, block_columns: int, by_key: bool = False
    ) -> "TileDropout | None":
        if (rate := dropout.Dropout.of(options)) is None:
            return None
        turn = -1 if by_key else 1
        counts = map(round_up, (x.q.shape[1], x.k.shape[1]), (tile_rows, block_columns)[::turn])
        words: Any = dropout.words(x.seeds.materialize(), *counts)[::turn]
        return cls(words[0], words[1], rate)

    def with_words(self, rows: Rows, head: Array) -> Rows:
        """Loads the rows' words. Those of keys are the same for all heads."""
        return rows._replace(words=rows.values(self.by_row.at[rows.work.batch, head]))

    def keeps(self, rows: Rows, columns: Columns, streamed: Ref | None = None) -> Array:
        """Which of a warpgroup's weights are kept. `streamed` is [1, columns] in shared memory."""
        assert rows.words is not None
        if streamed is None:
            theirs = columns.spread(self.by_column.at[rows.work.batch, columns.head])
        else:
            theirs = layouts.along_columns(load(streamed.at[0], COLUMN), columns.shape)
        return self.rate.keeps(layouts.along_rows(rows.words, columns.shape), theirs)


def where(condition: Array, tile: Array, fill: Array | float) -> Array:
    """The barrier stops LLVM from selecting after a later narrowing, which takes twice as long."""
    return lax.optimization_barrier(jnp.where(condition, tile, fill))
