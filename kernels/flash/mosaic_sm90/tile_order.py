"""The order in which thread blocks take tiles: longest first, with tiles that read the same data together."""

from typing import Any

import jax
import numpy as np

from pallas_spec.kernels.flash.masks import blocked

Order = tuple[jax.Array, jax.Array, jax.Array]  # The batch, head and tile of each item of work.


def longest_first(steps: jax.Array, heads: int, share: int, band: int, lanes: int) -> Order:
    """Thread block i of `lanes` takes items i, i + lanes and so on.

    Sorting single tiles would balance best, but then no two running blocks would stream the same data,
    and every step would come from DRAM. So bands of adjacent tiles are sorted, and stay together.

    Args:
        steps: [batch, tiles], the length of each tile's work.
        heads: How many items each tile makes.
        share: How many consecutive heads stream the same data.
        band: Tiles in a band.
        lanes: Thread blocks.
    """
    xp: Any = steps.__array_namespace__()
    tiles, count = steps.shape[1], steps.size
    index = xp.arange(count, dtype=xp.int32)
    band_steps = xp.repeat(blocked(steps, 1, band).max(axis=2), band, axis=1)[:, :tiles]
    band_start = index - index % tiles % band
    ranked = xp.lexsort((-steps.ravel(), band_start, -band_steps.ravel())).astype(xp.int32)

    # Every other round runs backwards, so that a lane's long items are offset by short ones.
    turn, lane = xp.divmod(xp.arange(count * heads, dtype=xp.int32), lanes)
    backwards = ((count * heads - 1) // lanes - turn) % 2 == 1
    position = turn * lanes + xp.where(backwards, lanes - 1 - lane, lane)

    which_band, within = xp.divmod(position, band * heads)
    within, member = xp.divmod(within, share)
    group, rank = xp.divmod(within, xp.minimum(band, count - which_band * band))
    batch, tile = xp.divmod(ranked[which_band * band + rank], tiles)
    return batch, group * share + member, tile


def by_owner(shape: tuple[int, int, int], shared: tuple[bool, bool]) -> tuple[Order, int]:
    """An order and a number of lanes under which one lane takes all items that add into one tile.

    `shape` is (batch, heads, tiles), and `shared` tells whether the batch and the heads are summed over.
    """
    summed = [axis for axis in range(2) if shared[axis]]
    kept = [axis for axis in range(3) if axis not in summed]
    indices = [index.transpose(*summed, *kept) for index in np.indices(shape, np.int32)]
    batch, head, tile = (index.ravel() for index in indices)
    return (batch, head, tile), indices[0][(0,) * len(summed)].size
