"""The kernels that copy chunks unchanged: gather, and scatter in "set" mode.

A thread block takes a few lanes and starts all their loads before its first store.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.descriptors.scatter import ScatterDesc
from pallas_spec.descriptors.tensor import TensorDesc
from pallas_spec.descriptors.view import poison
from pallas_spec.kernels.common.in_place import updated
from pallas_spec.kernels.common.types import Ref
from pallas_spec.kernels.indexing.mosaic_sm80.spans import Fragment, Spans, dense_rows, load, select, store
from pallas_spec.kernels.indexing.segments import Segments
from pallas_spec.kernels.rows.mosaic_sm80.layout import ACCESS_BYTES, THREADS
from pallas_spec.sizes import index_arithmetic

_LEAST_FILL = 2**22  # For fewer elements, a kernel saves less than 2 µs.


def gather(desc: ScatterDesc, fill: float, *, lanes: int) -> Array:
    """Returns each lane's chunk: `fill` if it is masked, and NaN if it is out of range."""
    count, dtype = desc.offsets.size, desc.dtype

    def body(tile: Array, span: list[Fragment], source: ScatterDesc, out: TensorDesc) -> None:
        def read(lane: Array) -> list[Array]:
            (chunk, live), instead = source.chunk(lane), jnp.asarray(poison(dtype).item(), dtype)
            if source.mask is not None:
                instead = jnp.where(source.mask[lane] != 0, instead, jnp.asarray(fill, dtype))
            return [select(live, part, f.full(instead, dtype)) for f, part in zip(span, load(chunk, span))]

        _copy_tile(tile, lanes, count, read, lambda lane, parts: store(out.at(lane, 0), span, parts))

    out = dense_rows(jax.ShapeDtypeStruct(desc.shape, dtype))
    desc = desc if desc.mask is None else desc.replace(mask=desc.mask.astype(jnp.int8))
    with index_arithmetic(desc.x.size):
        return Spans(desc).kernel("gather", body, pl.cdiv(count, lanes), out)(desc)[0].array


def scatter_set(segments: Segments, values: Array, *, lanes: int) -> Array:
    """Writes the last lane of each segment, in the array's own buffer where XLA may reuse that."""
    count = segments.order.size

    def body(tile: Array, span: list[Fragment], target: ScatterDesc, order: Ref, rows: TensorDesc) -> None:
        def read(lane: Array) -> tuple[Array, Array, list[Array]]:
            keys = target.offsets
            following = jnp.where(lane + 1 < count, keys[jnp.minimum(lane + 1, count - 1)], target.limit)
            source = rows.at(order[lane], 0)
            return keys[lane], following, load(source, span)

        def write(_: Array, loaded: tuple[Array, Array, list[Array]]) -> None:
            key, following, parts = loaded
            pl.when(key != following)(lambda: store(target.chunk_at(key), span, parts))

        _copy_tile(tile, lanes, count, read, write)

    def update(x: Ref) -> None:
        kernel = Spans(segments.desc).kernel("scatter_set", body, pl.cdiv(count, lanes))
        kernel(segments.desc.replace(x=x), segments.order, dense_rows(values))

    return updated(update, segments.desc.x)


def zeros(size: int, dtype: np.dtype) -> Array:
    """Returns zeros. For 16-bit elements, `jnp.zeros` reaches little more than half of the bandwidth."""
    if dtype.itemsize != 2 or not _LEAST_FILL <= size < 2**31:
        return jnp.zeros(size, dtype)
    width, vector = THREADS * 32, math.gcd(size, ACCESS_BYTES // dtype.itemsize)

    def body(out: Ref) -> None:  # The last block moves back to fit.
        fragment = Fragment(jnp.minimum(lax.axis_index("block") * width, size - width), width, vector)
        store(out, [fragment], [fragment.full(0, dtype)])

    out_type, grid = jax.ShapeDtypeStruct((size,), dtype), (pl.cdiv(size, width),)
    return plgpu.kernel(body, out_type=out_type, grid=grid, grid_names=("block",), kernel_name="zeros")()


def _copy_tile[T](
    tile: Array, lanes: int, count: int, read: Callable[[Array], T], write: Callable[[Array, T], None]
) -> None:
    mine = [tile * lanes + i for i in range(min(lanes, count))]
    always = count % lanes or lanes  # The lanes that even the last tile has.
    # Start all loads. A lane past the end repeats the last one.
    loaded = [read(lane if i < always else jnp.minimum(lane, count - 1)) for i, lane in enumerate(mine)]
    # Store the lanes that exist.
    for i, (lane, data) in enumerate(zip(mine, loaded)):
        pl.when(i < always or lane < count)(functools.partial(write, lane, data))
