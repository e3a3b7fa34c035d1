"""Scatter-add as a segmented sum, whose time and bits do not depend on how the offsets collide.

The sorted lanes are cut into equal tiles. A thread block walks one tile, sums each run in registers and
writes it once. A tile's first and last runs may go on in its neighbours, so those two sums become lanes
of a much shorter list, which is still sorted and is summed in the same way, until one tile is left.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_spec.descriptors.tensor import round_up
from pallas_spec.kernels.common.in_place import updated
from pallas_spec.kernels.common.layouts import store
from pallas_spec.kernels.indexing.mosaic_sm80.spans import Columns, Piece
from pallas_spec.kernels.indexing.segments import Runs

UPPER_TILE = 32  # Lanes in a tile of partial sums. There are few, so short walks beat long ones.
LAST_TILE = 64  # So many lanes are walked sooner than another kernel is launched.


def add_runs(flat: Array, runs: Runs, values: Array, *, tile: int, lanes: int, zeros: bool = False) -> Array:
    """Adds into the buffer of `flat`, where XLA may reuse it. If it holds `zeros`, it is not read.

    `tile` lanes go to a thread block, which loads `lanes` of them at a time.
    """
    return updated(lambda target: _add_levels(target, runs, values, tile, lanes, zeros), flat)


def _add_levels(target: Any, runs: Runs, values: Array, tile: int, lanes: int, zeros: bool) -> None:
    keys, dropped, columns = runs.keys, runs.chunks.count, Columns(runs.chunks, target.dtype.itemsize)
    order: Array | None = runs.order
    while True:
        last = keys.size <= LAST_TILE
        if last:  # With a dropped lane at its end, every run that writes ends inside the tile.
            tile = round_up(keys.size + 1, lanes)
        padding = (0, -keys.size % tile)
        keys = jnp.pad(keys, padding, constant_values=dropped)
        order = None if order is None else jnp.pad(order, padding)
        tiles = keys.size // tile
        partial_sums = jax.ShapeDtypeStruct((2 * tiles, runs.chunks.chunk), _sum_dtype(target.dtype))
        sums = columns.launch(
            "scatter_add",
            functools.partial(_walk, columns, target, zeros, tile, lanes),
            tiles,
            () if last else partial_sums,
            barriers=columns.replicated and not zeros,  # Or a thread could add to what its twin has stored.
        )(keys, order, values)
        if last:
            return
        keys = keys.reshape(tiles, tile)[:, :: tile - 1].ravel()
        values, order, tile, lanes = sums, None, UPPER_TILE, min(lanes, 8)


def _sum_dtype(dtype: Any) -> Any:
    """Narrow integers wrap when they are stored, to the same value as if they had at each step."""
    return jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32


def _walk(
    columns: Columns,
    target: Any,
    zeros: bool,
    tile: int,
    lanes: int,
    index: Array,
    pieces: Sequence[Piece],
    keys: Any,
    order: Any,
    values: Any,
    partial_sums: Any = None,
) -> None:
    chunks, dtype, begin = columns.chunks, _sum_dtype(target.dtype), index * tile
    first_key = keys[begin]
    nothing = lambda: [piece.full(0, dtype) for piece in pieces]

    def read(lane: Array, key: Array) -> tuple[list[Array], list[Array] | None]:
        source = jnp.minimum(lane, values.shape[0] - 1) if order is None else order[lane]
        added = [p.load(values.at[source, p.at()]) for p in pieces]
        if zeros:
            return added, None
        # Loaded now, to be there when the run ends. No other block writes this tile's keys meanwhile.
        start = chunks.start(jnp.where(key < chunks.count, key, first_key))
        return added, [p.load(target.at[p.at(start)]) for p in pieces]

    def hand_on(row: Array, sums: Sequence[Array]) -> None:
        for piece, part in zip(pieces, sums):
            store(partial_sums.at[row, piece.at()], part)

    def finish(key: Array, sums: Sequence[Array], old: Sequence[Array] | None) -> None:
        def write() -> None:
            for i, (piece, part) in enumerate(zip(pieces, sums)):
                total = part if old is None else old[i].astype(dtype) + part
                store(target.at[piece.at(chunks.start(key))], total.astype(target.dtype))

        if partial_sums is None:
            write()
        else:
            lax.cond(key == first_key, lambda: hand_on(2 * index, sums), write)

    def step(i: Array, sums: list[Array]) -> list[Array]:
        at = begin + i * lanes
        mine = [keys[at + j] for j in range(lanes)]
        following = [*mine[1:], keys[jnp.minimum(at + lanes, begin + tile - 1)]]
        loaded = [read(at + j, key) for j, key in enumerate(mine)]
        for key, after, (added, old) in zip(mine, following, loaded):
            sums = [total + part.astype(dtype) for total, part in zip(sums, added)]
            pl.when(key != after)(functools.partial(finish, key, sums, old))
            sums = [p.select(key != after, zero, total) for p, zero, total in zip(pieces, nothing(), sums)]
        return sums

    @pl.when(first_key < chunks.count)
    def _() -> None:
        sums = lax.fori_loop(jnp.int32(0), jnp.int32(tile // lanes), step, nothing())
        if partial_sums is not None:
            hand_on(2 * index + 1, sums)
            pl.when(keys[begin + tile - 1] == first_key)(lambda: hand_on(2 * index, nothing()))
