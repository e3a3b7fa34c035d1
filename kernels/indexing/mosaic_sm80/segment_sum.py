"""Scatter-add as a segment sum, whose time and bits do not depend on how the offsets collide.

The sorted lanes are split into equal tiles. A thread block takes one tile, sums each segment in registers and
writes it once. A tile's first and last segments may go on in its neighbours, so those two sums become lanes
of a much shorter list, which is still sorted and is summed in the same way, until one tile is left.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_spec.descriptors.scatter import ScatterDesc
from pallas_spec.descriptors.tensor import TensorDesc, round_up
from pallas_spec.kernels.common.in_place import updated
from pallas_spec.kernels.common.types import Ref
from pallas_spec.kernels.indexing.mosaic_sm80.spans import Fragment, Spans, dense_rows, load, select, store
from pallas_spec.kernels.indexing.segments import Segments
from pallas_spec.kernels.rows.mosaic_sm80.layout import THREADS

UPPER_TILE = 32  # Lanes in a tile of partial sums. There are few, so short loops beat long ones.
LAST_TILE = 64  # One block sums this many lanes sooner than another kernel is launched.


def scatter_add(segments: Segments, values: Array, *, tile: int, lanes: int, zeros: bool = False) -> Array:
    """Adds into the array's own buffer, where XLA may reuse that. If it holds `zeros`, it is not read.

    `tile` lanes go to a thread block, which loads `lanes` of them at a time.
    """
    desc, order = segments
    return updated(lambda x: _add(desc.replace(x=x), order, dense_rows(values), tile, lanes, zeros), desc.x)


def _add(
    desc: ScatterDesc, order: Array | None, rows: TensorDesc, tile: int, lanes: int, zeros: bool
) -> None:
    """Launches one level, and then those that sum its partial sums."""
    last = desc.offsets.size <= LAST_TILE
    if last:  # With a dead lane at its end, every live segment ends inside the tile.
        tile = round_up(desc.offsets.size + 1, lanes)
    padding = (0, -desc.offsets.size % tile)
    keys = jnp.pad(desc.offsets, padding, constant_values=desc.limit).reshape(-1, tile)
    order = None if order is None else jnp.pad(order, padding)
    # Threads share the elements of a fragment narrower than a warpgroup. One must not add to another's store.
    barriers = desc.chunk_size % THREADS != 0 and not zeros
    body = functools.partial(_sum_tile, zeros, tile, lanes)
    results = [] if last else [partial_sums(desc, len(keys))]
    kernel = Spans(desc).kernel("scatter_add", body, len(keys), *results, barriers=barriers)
    sums = kernel(desc.replace(offsets=keys.ravel()), order, rows)
    if not last:
        edges = desc.replace(offsets=keys[:, :: tile - 1].ravel())
        _add(edges, None, sums[0], UPPER_TILE, min(lanes, 8), zeros)


def partial_sums(desc: ScatterDesc, tiles: int) -> TensorDesc:
    """Describes the sums of each tile's first and last segments."""
    return dense_rows(jax.ShapeDtypeStruct((2 * tiles, desc.chunk_size), _sum_dtype(desc)))


def _sum_dtype(desc: ScatterDesc) -> type:
    """Returns the type of a sum. Narrow integers wrap when stored, just as if they had at each step."""
    return jnp.float32 if jnp.issubdtype(desc.dtype, jnp.floating) else jnp.int32


def _sum_tile(
    zeros: bool,
    tile: int,
    lanes: int,
    index: Array,
    span: list[Fragment],
    target: ScatterDesc,
    order: Ref | None,
    rows: TensorDesc,
    edges: TensorDesc | None = None,
) -> None:
    keys, dtype, begin = target.offsets, _sum_dtype(target), index * tile
    first_key = keys[begin]
    nothing = lambda: [fragment.full(0, dtype) for fragment in span]

    def read(lane: Array, key: Array) -> tuple[list[Array], list[Array] | None]:
        source = jnp.minimum(lane, rows.shape[0] - 1) if order is None else order[lane]
        added = load(rows.at(source, 0), span)
        if zeros:
            return added, None
        # Loaded now, to be there when the segment ends. No other block writes this tile's keys meanwhile.
        return added, load(target.chunk_at(jnp.where(key < target.limit, key, first_key)), span)

    def finish(key: Array, sums: Sequence[Array], old: Sequence[Array] | None) -> None:
        def write() -> None:
            totals = sums if old is None else [before.astype(dtype) + part for before, part in zip(old, sums)]
            store(target.chunk_at(key), span, totals)

        if edges is None:
            write()
        else:
            lax.cond(key == first_key, lambda: store(edges.at(2 * index, 0), span, sums), write)

    def step(i: Array, sums: list[Array]) -> list[Array]:
        # Start the loads of `lanes` lanes.
        at = begin + i * lanes
        mine = [keys[at + j] for j in range(lanes)]
        following = [*mine[1:], keys[jnp.minimum(at + lanes, begin + tile - 1)]]
        loaded = [read(at + j, key) for j, key in enumerate(mine)]
        # Add each. Where a segment ends, store its sum and start again from zero.
        for key, after, (added, old) in zip(mine, following, loaded):
            sums = [total + part.astype(dtype) for total, part in zip(sums, added)]
            pl.when(key != after)(functools.partial(finish, key, sums, old))
            sums = [select(key != after, zero, total) for zero, total in zip(nothing(), sums)]
        return sums

    @pl.when(first_key < target.limit)
    def _() -> None:
        sums = lax.fori_loop(jnp.int32(0), jnp.int32(tile // lanes), step, nothing())
        # Hand the last segment to the next level. If it is also the first, that one's row gets zeros.
        if edges is not None:
            store(edges.at(2 * index + 1, 0), span, sums)
            pl.when(keys[begin + tile - 1] == first_key)(
                lambda: store(edges.at(2 * index, 0), span, nothing())
            )
