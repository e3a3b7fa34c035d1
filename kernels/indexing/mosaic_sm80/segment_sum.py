"""Scatter-add as a segment sum, whose time and bits do not depend on how the offsets collide.

The sorted lanes are split into equal tiles. A thread takes some columns of one tile, sums each segment in
registers and writes it once. A tile's first and last segments may go on in its neighbours, so those two sums
become lanes of a much shorter list, which is still sorted and is summed likewise, until one tile is left.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_spec.descriptors.scatter import ScatterDesc
from pallas_spec.descriptors.tensor import round_up
from pallas_spec.kernels.common.in_place import updated
from pallas_spec.kernels.common.simt import Rows, adjacent, full, select
from pallas_spec.kernels.common.types import Ref
from pallas_spec.kernels.indexing.mosaic_sm80.threads import Thread, Threads
from pallas_spec.kernels.indexing.segments import Segments

UPPER_TILE = 32  # Lanes in a tile of partial sums. There are few, so short loops beat long ones.
LAST_TILE = 64  # One thread sums this many lanes sooner than another kernel is launched.


def scatter_add(segments: Segments, values: Array, *, tile: int, lanes: int, zeros: bool = False) -> Array:
    """Adds into the array's own buffer, where XLA may reuse that. If it holds `zeros`, it is not read.

    `tile` lanes go to a thread, which loads `lanes` of them at a time.
    """
    desc, order = segments
    return updated(lambda x: _add(desc.replace(x=x), order, values, tile, lanes, zeros), desc.x)


def _add(desc: ScatterDesc, order: Array | None, rows: Array, tile: int, lanes: int, zeros: bool) -> None:
    """Launches one level, and then those that sum its partial sums."""
    last = desc.offsets.size <= LAST_TILE
    if last:  # With a dead lane at its end, every live segment ends inside the tile.
        tile = round_up(desc.offsets.size + 1, lanes)
    padding = (0, -desc.offsets.size % tile)
    keys = jnp.pad(desc.offsets, padding, constant_values=desc.limit).reshape(-1, tile)
    order = None if order is None else jnp.pad(order, padding)
    body = functools.partial(_sum_tile, zeros, tile, lanes)
    results = [] if last else [partial_sums(desc, len(keys))]
    kernel = Threads(desc).kernel("scatter_add", body, len(keys), results)
    sums = kernel(desc.replace(offsets=keys.ravel()), order, rows)
    if not last:
        edges = desc.replace(offsets=keys[:, :: tile - 1].ravel())
        _add(edges, None, sums[0], UPPER_TILE, min(lanes, 8), zeros)


def partial_sums(desc: ScatterDesc, tiles: int) -> jax.ShapeDtypeStruct:
    """Describes the sums of each tile's first and last segments."""
    return jax.ShapeDtypeStruct((2 * tiles, desc.chunk_size), _sum_dtype(desc))


def _sum_dtype(desc: ScatterDesc) -> type:
    """Returns the type of a sum. Narrow integers wrap when stored, just as if they had at each step."""
    return jnp.float32 if jnp.issubdtype(desc.dtype, jnp.floating) else jnp.int32


def _sum_tile(
    zeros: bool,
    tile: int,
    lanes: int,
    thread: Thread,
    target: ScatterDesc,
    order: Ref | None,
    rows: Ref,
    edges: Ref | None = None,
) -> None:
    dtype, chunks, keys = _sum_dtype(target), thread.chunks(target), Rows(target.offsets)
    nothing, begin, edge = full(thread.size, 0, dtype), thread.tile * tile, 2 * thread.tile
    # A thread past the last tile loads keys of 0, so no segment ends, and it counts no lane as live.
    exists = begin < target.offsets.size
    limit = jnp.where(exists, jnp.asarray(target.limit, target.offsets.dtype), 0)
    first_key, last = keys.load(begin, exists), begin + (tile - 1)

    def step(i: Array, sums: Array) -> Array:
        # Start the loads of `lanes` lanes, and of the old values where a segment ends.
        at = begin + i * lanes
        offsets = adjacent(target.offsets, at, lanes, exists)
        offsets.append(keys.load(jnp.minimum(at + lanes, last), exists))
        sources = [at + j for j in range(lanes)] if order is None else adjacent(order, at, lanes, exists)
        ends = [key != following for key, following in itertools.pairwise(offsets)]
        done = ends if edges is None else [end & (key != first_key) for end, key in zip(ends, offsets)]
        added = [thread.dense(rows).load(source, key < limit) for source, key in zip(sources, offsets)]
        old = [] if zeros else [*map(chunks.load, offsets, done)]
        # Add each. Where a segment ends, store its sum and start again from zero.
        for j in range(lanes):
            sums += added[j].astype(dtype)
            chunks.store(offsets[j], sums if zeros else old[j].astype(dtype) + sums, done[j])
            if edges is not None:
                thread.dense(edges).store(edge, sums, ends[j] ^ done[j])
            sums = select(ends[j], nothing, sums)
        return sums

    sums = lax.fori_loop(jnp.int32(0), jnp.int32(tile // lanes), step, nothing)
    # Hand the last segment to the next level. If it is also the first, that one's row gets zeros.
    if edges is not None:
        last_key = keys.load(last, exists)
        is_live = last_key < limit
        thread.dense(edges).store(edge + 1, sums, is_live)
        thread.dense(edges).store(edge, nothing, is_live & (last_key == first_key))
