"""The kernels that move chunks unchanged: gather, and scatter in "set" mode.

A thread block takes a few lanes and starts all their loads before its first store.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.descriptors.scatter import Chunks
from pallas_spec.descriptors.view import poison
from pallas_spec.kernels.common.in_place import updated
from pallas_spec.kernels.common.layouts import store
from pallas_spec.kernels.indexing.mosaic_sm80.spans import Columns, Piece
from pallas_spec.kernels.indexing.segments import Runs
from pallas_spec.kernels.rows.mosaic_sm80.layout import ACCESS_BYTES, THREADS

_LEAST_FILL = 2**22  # For fewer elements, a kernel saves less than 2 µs.


def gather(
    chunks: Chunks, flat: Array, offsets: Array, mask: Array | None, fill: Any, *, lanes: int
) -> Array:
    count, dtype = offsets.size, flat.dtype

    def body(tile: Array, pieces: Sequence[Piece], source: Any, offsets: Any, mask: Any, out: Any) -> None:
        def read(lane: Array) -> list[Array]:
            offset, instead = offsets[lane], jnp.asarray(poison(dtype).item(), dtype)
            live = chunks.inside(offset)
            if mask is not None:
                wanted = mask[lane] != 0
                live, instead = live & wanted, jnp.where(wanted, instead, jnp.asarray(fill, dtype))
            start = chunks.start(jnp.where(live, offset, jnp.zeros_like(offset)))
            return [p.select(live, p.load(source.at[p.at(start)]), p.full(instead, dtype)) for p in pieces]

        def write(lane: Array, parts: Sequence[Array]) -> None:
            for piece, part in zip(pieces, parts):
                store(out.at[lane, piece.at()], part)

        _move(tile, lanes, count, read, write)

    out_type = jax.ShapeDtypeStruct((count, chunks.chunk), dtype)
    kernel = Columns(chunks, dtype.itemsize).launch("gather", body, pl.cdiv(count, lanes), out_type)
    with chunks.arithmetic():
        return kernel(flat, offsets, None if mask is None else mask.astype(jnp.int8))


def set_runs(flat: Array, runs: Runs, values: Array, *, lanes: int) -> Array:
    """Writes the last lane of each run, in the buffer of `flat` where XLA may reuse that."""
    chunks, count = runs.chunks, runs.keys.size

    def body(target: Any, tile: Array, pieces: Sequence[Piece], keys: Any, order: Any, values: Any) -> None:
        def read(lane: Array) -> tuple[Array, Array, list[Array]]:
            following = jnp.where(lane + 1 < count, keys[jnp.minimum(lane + 1, count - 1)], chunks.count)
            source = order[lane]
            return keys[lane], following, [p.load(values.at[source, p.at()]) for p in pieces]

        def write(lane: Array, loaded: tuple[Array, Array, list[Array]]) -> None:
            key, following, parts = loaded

            @pl.when(key != following)
            def _() -> None:
                for piece, part in zip(pieces, parts):
                    store(target.at[piece.at(chunks.start(key))], part)

        _move(tile, lanes, count, read, write)

    def update(target: Any) -> None:
        columns, tiles = Columns(chunks, flat.dtype.itemsize), pl.cdiv(count, lanes)
        columns.launch("scatter_set", functools.partial(body, target), tiles)(runs.keys, runs.order, values)

    return updated(update, flat)


def zeros(size: int, dtype: Any) -> Array:
    """`jnp.zeros`, which for 16-bit elements reaches little more than half of the bandwidth."""
    if dtype.itemsize != 2 or not _LEAST_FILL <= size < 2**31:
        return jnp.zeros(size, dtype)
    vector = math.gcd(size, ACCESS_BYTES // dtype.itemsize)
    piece = Piece(0, THREADS * 32, vector)

    def body(out: Any) -> None:  # The last block moves back to fit.
        start = jnp.minimum(lax.axis_index("block") * piece.size, size - piece.size)
        store(out.at[piece.at(start)], piece.full(0, dtype))

    out_type, grid = jax.ShapeDtypeStruct((size,), dtype), (pl.cdiv(size, piece.size),)
    return plgpu.kernel(body, out_type=out_type, grid=grid, grid_names=("block",), kernel_name="zeros")()


def _move(tile: Array, lanes: int, count: int, read: Callable[..., Any], write: Callable[..., None]) -> None:
    mine = [tile * lanes + i for i in range(min(lanes, count))]
    always = count % lanes or lanes  # The lanes that even the last tile has.
    loaded = [read(lane if i < always else jnp.minimum(lane, count - 1)) for i, lane in enumerate(mine)]
    for i, (lane, data) in enumerate(zip(mine, loaded)):
        pl.when(i < always or lane < count)(functools.partial(write, lane, data))
