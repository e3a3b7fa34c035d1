"""Attention's tile scheduler: the tiles of each thread block, and the blocks of columns of each tile."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_spec.kernels.common import warp_specialized
from pallas_spec.kernels.common.indices import broadcast_index
from pallas_spec.kernels.common.layouts import WARPGROUP_ROWS
from pallas_spec.kernels.common.types import Index, Ref
from pallas_spec.kernels.common.warp_specialized import Progress
from pallas_spec.kernels.flash.masks import Mask, Tiles, blocked, pad_to

# From the steps of each tile, [batch, tiles], to the batch, head and tile of each work tile, and the grid.
type Order = Callable[[Array], tuple[tuple[Array, Array, Array], int]]


class WorkTile(NamedTuple):
    """One tile of rows for one head. The rest is as in `masks.Tiles`, but `steps` is never 0."""

    batch: Array
    head: Array
    tile: Array
    first: Array
    steps: Array
    clear_lo: Array
    clear_hi: Array
    mixed: Array


class Share(NamedTuple):
    """A work tile as one warpgroup masks it, and the blocks at each end in which its rows see nothing."""

    work: WorkTile
    before: Index
    after: Index


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TileScheduler:
    """Built outside a kernel and passed to it. Its methods are for the body, where the arrays are refs."""

    work: Array | Ref  # int32 [work tiles, fields]
    entries: Array | Ref | None  # See `masks.BlockLists`.
    warpgroups: Array | Ref | None  # int32 [B, rows / 64, fields]: `masks.Tiles`, if each skips on its own.
    grid: int = dataclasses.field(metadata={"static": True})
    count: Array | Ref | None = None  # int32 [1], if only the first so many work tiles are needed.

    @classmethod
    def plan(
        cls, mask: Mask, tile_rows: int, block_columns: int, order: Order, fan: int = 1, narrow: bool = False
    ) -> "TileScheduler":
        """Lists the work tiles in `order`. Each spans `fan` heads of the mask. See `share` for `narrow`."""
        xp, tiles = mask.xp, mask.tiles(tile_rows, block_columns)
        steps, entries = tiles.steps[:, None], None
        if mask.lists_blocks:
            steps, entries = mask.block_lists(tile_rows, block_columns, fan)
        (batch, head, tile), grid = order(steps.sum(axis=1))
        first, _, clear_lo, clear_hi, mixed = (x[batch, tile] for x in tiles)
        # A tile that sees nothing takes one step and masks all of it, which spares the kernels a branch.
        steps = xp.maximum(steps[batch, head % steps.shape[1], tile], 1)
        work = WorkTile(batch, head, tile, first, steps, clear_lo, clear_hi, mixed)
        warpgroups = None
        if narrow and mask.hides_anything and entries is None and tile_rows > WARPGROUP_ROWS:
            warpgroups = xp.stack(mask.tiles(WARPGROUP_ROWS, block_columns), axis=2, dtype=xp.int32)
            warpgroups = pad_to(warpgroups, 1, tile_rows // WARPGROUP_ROWS)
        return cls(xp.stack(work, axis=1, dtype=xp.int32), entries, warpgroups, grid)

    def for_each(self, visit: Callable[[WorkTile, Progress], Array]) -> Progress:
        """Calls `visit`, which returns its pipeline steps, on each work tile of this thread block."""
        read = lambda index: WorkTile(*(self.work[index, i] for i in range(len(WorkTile._fields))))
        one = lambda index, done: visit(read(index), done)
        count = self.work.shape[0] if self.count is None else self.count[0]
        return warp_specialized.for_each_tile(count, self.grid, one)

    def share(self, work: WorkTile, first_row: Array) -> Share:
        """What the warpgroup with that first row needs of a work tile: all, unless the plan is `narrow`."""
        if self.warpgroups is None:
            return Share(work, 0, 0)
        index = work.batch, lax.div(first_row, jnp.int32(WARPGROUP_ROWS))
        own = Tiles(*(self.warpgroups[*index, i] for i in range(len(Tiles._fields))))
        before = jnp.maximum(own.first - work.first, 0)
        work = work._replace(clear_lo=own.clear_lo, clear_hi=own.clear_hi, mixed=own.mixed)
        return Share(work, before, work.steps - own.steps - before)

    def block(self, work: WorkTile, step: Array) -> tuple[Array, Array]:
        """The block that a work tile visits at `step`, and whether it needs masking."""
        if self.entries is None:
            block = work.first + step
            return block, (block < work.clear_lo) | (block >= work.clear_hi)
        entry = self.entries[*broadcast_index(self.entries, work.batch, work.head), work.tile, step]
        return entry >> 1, (entry & 1) == 1


def longest_first(heads: int, share: int, band: int, sms: int | None) -> Order:
    """The usual order: the longest tiles first, with those that stream the same data together.

    Sorting single tiles would balance best, but then no two running thread blocks would stream the same data,
    and every step would come from DRAM. So bands of adjacent tiles are sorted, and stay together.

    Args:
        heads: How many work tiles each tile makes.
        share: How many consecutive heads stream the same data.
        band: Tiles in a band.
        sms: The most persistent thread blocks. With None each work tile has its own, as SMs fall free.
    """

    def order(steps: Array) -> Any:
        xp: Any = steps.__array_namespace__()
        tiles, count = steps.shape[1], steps.size
        grid = min(sms or count * heads, count * heads)
        # Bands go by their longest tile, and a band's tiles by their own length. Written as two reductions
        # over a tile's neighbours, the keys take one launch.
        bands = blocked(steps, 1, band)
        own, neighbours = bands[..., None], bands[..., None, :]
        number = xp.arange(bands.size // band, dtype=xp.int32).reshape(len(bands), -1, 1, 1)
        place = (number + (neighbours > own)).sum(axis=3, dtype=xp.int32)
        keys = place, xp.minimum(-own, -neighbours).min(axis=3)
        ranked = xp.lexsort([key.reshape(len(key), -1)[:, :tiles].ravel() for key in keys]).astype(xp.int32)

        # Every other wave runs backwards, so that a thread block's long tiles are offset by short ones.
        wave, block = xp.divmod(xp.arange(count * heads, dtype=xp.int32), grid)
        backwards = ((count * heads - 1) // grid - wave) % 2 == 1
        position = wave * grid + xp.where(backwards, grid - 1 - block, block)

        which_band, within = xp.divmod(position, band * heads)
        within, member = xp.divmod(within, share)
        group, rank = xp.divmod(within, xp.minimum(band, count - which_band * band))
        batch, tile = xp.divmod(ranked[which_band * band + rank], tiles)
        return (batch, group * share + member, tile), grid

    return order


def by_owner(heads: int, shared: tuple[bool, bool]) -> Order:
    """An order under which one thread block takes all work tiles that add into one tile of a result.

    `shared` tells whether the batch and the heads are summed over.
    """

    def order(steps: Array) -> Any:
        summed = [axis for axis in range(2) if shared[axis]]
        kept = [axis for axis in range(3) if axis not in summed]
        shape = (steps.shape[0], heads, steps.shape[1])
        indices = [index.transpose(*summed, *kept) for index in np.indices(shape, np.int32)]
        return tuple(index.ravel() for index in indices), indices[0][(0,) * len(summed)].size

    return order
