"""Which blocks of the score matrix an attention kernel must visit.

A kernel keeps a tile of *rows* and streams blocks of *columns*. Rows are queries and columns are keys,
except in the pass that computes key gradients, which works on the transpose.

Planning takes about 9 launches in JAX. For a mask that is known while tracing, the same code runs in NumPy.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

WORD_BITS = 32
MAX_HOST_TOKENS = 2**18  # Past this, a plan's tables would be megabytes of constants, to save under 1%.
MAX_LISTED_SCORES = 2**32  # Past this, lists of blocks would dwarf a mask that is only a vector.


def pad_to(x: jax.Array, axis: int, multiple: int, fill: float = 0) -> jax.Array:
    """Pads the end of `axis` to a multiple of `multiple`."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return x.__array_namespace__().pad(x, widths, constant_values=fill)


def blocked(x: jax.Array, axis: int, block: int, fill: float = 0) -> jax.Array:
    """Splits `axis` (not negative) into whole blocks and the position within a block."""
    x = pad_to(x, axis, block, fill)
    return x.reshape(*x.shape[:axis], x.shape[axis] // block, block, *x.shape[axis + 1 :])


class Block(NamedTuple):
    """`height` rows from `start`, by `width` columns from `first`. The two positions may be traced."""

    start: Any
    height: int
    first: Any
    width: int

    def rows(self, x: jax.Array, axis: int = 1) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, self.start, self.height, axis)

    def columns(self, x: jax.Array, axis: int = 1) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, self.first, self.width, axis)

    def of(self, x: jax.Array) -> jax.Array:
        """Its part of a mask or bias, whose rows and columns may be broadcast."""
        x = x if x.shape[2] == 1 else self.rows(x, 2)
        return x if x.shape[3] == 1 else self.columns(x, 3)


class Intervals(NamedTuple):
    """Row i sees no column outside [lo[i], hi[i]). All [batch, rows]; an empty interval is [0, 0)."""

    lo: jax.Array
    hi: jax.Array
    mixed: jax.Array  # The interval may hold columns of other segments, so ids must be compared too.


class Tiles(NamedTuple):
    """What each tile of rows visits, ignoring any listed mask. All [batch, tiles], in blocks of columns."""

    first: jax.Array
    steps: jax.Array  # Blocks first to first + steps - 1 are visited. May be 0.
    clear_lo: jax.Array  # Blocks clear_lo to clear_hi - 1 are wholly visible and need no masking.
    clear_hi: jax.Array
    mixed: jax.Array  # Some row's interval is mixed.


class BlockLists(NamedTuple):
    """What each tile of rows visits under a dense mask."""

    steps: jax.Array  # [batch, mask heads, tiles]
    entries: jax.Array  # [batch, mask heads, tiles, blocks]: 2 * block + needs_masking, live blocks first.


@dataclasses.dataclass(frozen=True)
class Mask:
    """Row i sees column j where every part that is not None allows it.

    Attributes:
        bounds: int32 [batch, 4], holding (row_limit, column_limit, lowest, highest). Allows
            i < row_limit, j < column_limit and lowest <= j - i <= highest.
        row_ids: int32 [batch, rows]. Allows row_ids[i] == column_ids[j].
        column_ids: int32 [batch, columns].
        mask: bool [batch, heads, rows, columns], where any dimension may be 1.
        xp: The array module that `intervals` and `tiles` compute with.
    """

    batch: int
    rows: int
    columns: int
    bounds: jax.Array | None = None
    row_ids: jax.Array | None = None
    column_ids: jax.Array | None = None
    mask: jax.Array | None = None
    xp: Any = jnp

    def on_host(self, diagonals: tuple[int, int] | None) -> "Mask":
        """In NumPy, if nothing depends on run-time values. `diagonals`, if given, stands for `bounds`."""
        known = self.row_ids is None and self.mask is None and (self.bounds is None or diagonals)
        if not known or self.batch * max(self.rows, self.columns) > MAX_HOST_TOKENS:
            return self
        bounds: Any = diagonals and np.array([[self.rows, self.columns, *diagonals]] * self.batch, np.int32)
        return dataclasses.replace(self, bounds=bounds, xp=np)

    @property
    def hides_anything(self) -> bool:
        return not (self.bounds is None and self.row_ids is None and self.mask is None)

    @property
    def lists_blocks(self) -> bool:
        """Whether the mask's live blocks are listed. If not, the mask only narrows the intervals."""
        if self.mask is None:
            return False
        return min(self.mask.shape[2:]) > 1 or self.rows * self.columns <= MAX_LISTED_SCORES

    def _vector_mask(self) -> tuple[jax.Array, jax.Array, jax.Array] | None:
        """Of a mask that is not listed: the span [lo, hi) of each row, and whether it hides any of that."""
        if self.mask is None or self.lists_blocks:
            return None
        some, every = self.mask.any(axis=1), self.mask.all(axis=1)
        if some.shape[2] == 1:
            return jnp.int32(0), jnp.where(some[..., 0], self.columns, 0), (some & ~every)[..., 0]
        return hull(some, every)

    def transposed(self) -> "Mask":
        bounds = self.bounds
        if bounds is not None:
            bounds = self.xp.stack([bounds[:, 1], bounds[:, 0], -bounds[:, 3], -bounds[:, 2]], axis=1)
        mask = None if self.mask is None else self.mask.swapaxes(2, 3)
        ids = self.column_ids, self.row_ids
        return Mask(self.batch, self.columns, self.rows, bounds, *ids, mask, self.xp)

    def dense(self, block: Block | None = None) -> jax.Array:
        """The definition, for a block or for all: bool, broadcastable to [B, N, rows, columns]."""
        block, visible = block or Block(0, self.rows, 0, self.columns), jnp.ones((1, 1, 1, 1), bool)
        if self.bounds is not None:
            i = block.start + lax.broadcasted_iota(jnp.int32, (1, 1, block.height, 1), 2)
            j = block.first + lax.broadcasted_iota(jnp.int32, (1, 1, 1, block.width), 3)
            row_limit, column_limit, lowest, highest = self.bounds.T[:, :, None, None, None]
            visible &= (i < row_limit) & (j < column_limit) & (j - i >= lowest) & (j - i <= highest)
        if self.row_ids is not None and self.column_ids is not None:
            row_ids, column_ids = block.rows(self.row_ids), block.columns(self.column_ids)
            visible &= row_ids[:, None, :, None] == column_ids[:, None, None]
        if self.mask is not None:
            visible &= block.of(self.mask)
        return visible

    def intervals(self) -> Intervals:
        xp, shape = self.xp, (self.batch, self.rows)
        lo, hi = xp.zeros(shape, xp.int32), xp.full(shape, self.columns, xp.int32)
        mixed = xp.zeros(shape, bool)
        if self.bounds is not None:
            i = xp.arange(self.rows, dtype=xp.int32)[None]
            row_limit, column_limit, lowest, highest = self.bounds.T[:, :, None]
            lo = xp.maximum(lo, i + lowest)
            hi = xp.minimum(hi, xp.where(i < row_limit, xp.minimum(i + highest + 1, column_limit), 0))
        if self.row_ids is not None and self.column_ids is not None:
            first, end, mixed = jax.vmap(_segment_spans)(self.row_ids, self.column_ids)
            lo, hi = xp.maximum(lo, first), xp.minimum(hi, end)
        if span := self._vector_mask():
            lo, hi = xp.maximum(lo, span[0]), xp.minimum(hi, span[1]).astype(xp.int32)
        live = lo < hi
        return Intervals(xp.where(live, lo, 0), xp.where(live, hi, 0), mixed & live)

    def tiles(self, tile_rows: int, block_columns: int) -> Tiles:
        xp = self.xp
        lo, hi, mixed = (blocked(x, 1, tile_rows) for x in self.intervals())
        end = -(-hi.max(axis=2) // block_columns)
        first = xp.where(end > 0, xp.where(hi > 0, lo, self.columns).min(axis=2) // block_columns, 0)
        mixed = mixed.any(axis=2)
        clear_hi = xp.where(mixed, 0, hi.min(axis=2) // block_columns)
        if span := self._vector_mask():
            holes = blocked(xp.broadcast_to(span[2], (self.batch, self.rows)), 1, tile_rows).any(axis=2)
            clear_hi = xp.where(holes, 0, clear_hi)
        return Tiles(first, end - first, -(-lo.max(axis=2) // block_columns), clear_hi, mixed)

    def block_lists(self, tile_rows: int, block_columns: int, fan: int = 1) -> BlockLists:
        """Lists the live blocks of the dense mask. Each `fan` consecutive heads share a list."""
        assert self.mask is not None

        def over_blocks(marked: jax.Array) -> jax.Array:
            for axis, block in ((3, block_columns), (2, tile_rows), (1, fan)):
                if marked.shape[axis] > 1:
                    marked = blocked(marked, axis, block).any(axis=axis + 1)
            return marked

        first, steps, clear_lo, clear_hi, _ = (
            x[:, None, :, None] for x in self.tiles(tile_rows, block_columns)
        )
        block = lax.iota(jnp.int32, -(-self.columns // block_columns))[None, None, None]
        live = over_blocks(self.mask) & (block >= first) & (block < first + steps)
        needs_masking = over_blocks(~self.mask) | (block < clear_lo) | (block >= clear_hi) | ~live
        entries = 2 * block + needs_masking.astype(jnp.int32)
        _, entries = lax.sort((~live, entries), is_stable=True, num_keys=1)
        return BlockLists(live.sum(axis=3, dtype=jnp.int32), entries)

    def mask_words(self, tile_rows: int, block_columns: int) -> jax.Array:
        """The dense mask as int32 [batch, heads, words, rows]: bit c of word w is column 32 w + c.

        Padded to whole tiles and blocks. Dimensions of size 1 stay so, and still broadcast.
        """
        assert self.mask is not None
        if self.mask.shape[3] == 1:
            words = -self.mask.astype(jnp.int32)
        else:
            bits = blocked(pad_to(self.mask, 3, block_columns), 3, WORD_BITS).astype(jnp.int32)
            words = (bits << lax.broadcasted_iota(jnp.int32, bits.shape, 4)).sum(axis=4, dtype=jnp.int32)
        words = words.swapaxes(2, 3)
        return words if words.shape[3] == 1 else pad_to(words, 3, tile_rows)


def hull(some: jax.Array, every: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The span [lo, hi) of the columns that `some` row sees, and whether not `every` row sees all of it."""
    columns = some.shape[-1]
    column = lax.broadcasted_iota(jnp.int32, some.shape, some.ndim - 1)
    lo, hi = jnp.where(some, column, columns).min(axis=-1), jnp.where(some, column + 1, 0).max(axis=-1)
    return lo, hi, every.sum(axis=-1, dtype=jnp.int32) < hi - lo


def _segment_spans(row_ids: jax.Array, column_ids: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each row, a span of columns that holds all of its segment, and whether it may hold more.

    Runs of equal ids are entered in a hash table, which takes linear time and no sort. A bucket that
    one run entered gives that run exactly. Any other gives the hull of its runs, marked as mixed.
    """
    size = column_ids.shape[0]
    j = lax.iota(jnp.int32, size)
    starts = (j == 0) | (column_ids != jnp.roll(column_ids, 1))
    ends = jnp.roll(starts, -1)
    entries = jnp.stack([size - j, jnp.where(starts, j, 0), j + 1, column_ids], axis=1)
    bucket = jnp.where(starts | ends, column_ids % size, size)
    empty = jnp.array([0, 0, 0, jnp.iinfo(jnp.int32).min], jnp.int32)
    table = jnp.broadcast_to(empty, (size, 4)).at[bucket].max(entries, mode="drop")
    from_end, last_start, end, owner = (table[row_ids % size, i] for i in range(4))
    first = size - from_end
    mixed = first != last_start
    return first, jnp.where(mixed | (owner == row_ids), end, 0), mixed
