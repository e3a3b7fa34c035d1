"""The kernels that copy chunks unchanged: gather, and scatter in "set" mode.

A thread takes a tile of a few lanes, and starts all their loads before its first store.
"""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.descriptors.scatter import ScatterDesc
from pallas_spec.descriptors.view import poison
from pallas_spec.kernels.common import layouts
from pallas_spec.kernels.common.in_place import updated
from pallas_spec.kernels.common.simt import ACCESS_BYTES, THREADS, Rows, full, select
from pallas_spec.kernels.common.types import Ref
from pallas_spec.kernels.indexing.mosaic_sm80.threads import Thread, Threads
from pallas_spec.kernels.indexing.segments import Segments
from pallas_spec.sizes import index_arithmetic

_LEAST_FILL = 2**22  # For fewer elements, a kernel saves less than 2 µs.


def gather(desc: ScatterDesc, fill: float, *, lanes: int) -> Array:
    """Returns each lane's chunk: `fill` if it is masked, and NaN if it is out of range."""
    count, dtype = desc.offsets.size, desc.dtype
    lanes = min(lanes, count)

    def body(thread: Thread, source: ScatterDesc, out: Ref) -> None:
        # Load the offsets, and then the chunks that they name.
        mine, exist = _lanes_of(thread, lanes, count)
        offsets = [*map(Rows(source.offsets).load, mine, exist)]
        masks = [
            None if source.mask is None else Rows(source.mask).load(lane, exists).astype(jnp.int32) != 0
            for lane, exists in zip(mine, exist)
        ]
        live = [source.replace(offsets=offset, mask=mask).live for offset, mask in zip(offsets, masks)]
        loaded = [*map(thread.chunks(source).load, offsets, live)]
        # Store them, or what stands for them.
        bad, filled = (full(thread.size, value, dtype) for value in (poison(dtype).item(), fill))
        for lane, exists, mask, is_live, values in zip(mine, exist, masks, live, loaded):
            instead = bad if mask is None else select(mask, bad, filled)
            thread.dense(out).store(lane, select(is_live, values, instead), exists)

    out = jax.ShapeDtypeStruct(desc.shape, dtype)
    desc = desc if desc.mask is None else desc.replace(mask=desc.mask.astype(jnp.int8))
    with index_arithmetic(desc.x.size):
        return Threads(desc).kernel("gather", body, pl.cdiv(count, lanes), [out])(desc)[0]


def scatter_set(segments: Segments, values: Array, *, lanes: int) -> Array:
    """Writes the last lane of each segment, in the array's own buffer where XLA may reuse that."""
    count = segments.order.size
    lanes = min(lanes, count)

    def body(thread: Thread, target: ScatterDesc, order: Ref, rows: Ref) -> None:
        # Past the last lane, a key is that of a dead lane.
        mine, exist = _lanes_of(thread, lanes, count, extra=1)
        keys = [*map(Rows(target.offsets).load, mine, exist)]
        sources = [*map(Rows(order).load, mine[:-1], exist)]
        keys = [jnp.where(exists, key, target.limit) for exists, key in zip(exist, keys)]
        # Only the lanes that win are read.
        wins = [key != following for key, following in itertools.pairwise(keys)]
        loaded = [*map(thread.dense(rows).load, sources, wins)]
        for key, chunk, is_last in zip(keys, loaded, wins):
            thread.chunks(target).store(key, chunk, is_last)

    def update(x: Ref) -> None:
        kernel = Threads(segments.desc).kernel("scatter_set", body, pl.cdiv(count, lanes))
        kernel(segments.desc.replace(x=x), segments.order, values)

    return updated(update, segments.desc.x)


def _lanes_of(thread: Thread, lanes: int, count: int, extra: int = 0) -> tuple[list[Array], list[Array]]:
    """Returns the lanes of a thread's tile and `extra` that follow, and whether each is one of `count`."""
    first = thread.tile * lanes
    mine = [first + i for i in range(lanes + extra)]
    return mine, [lane < count for lane in mine]


def zeros(size: int, dtype: np.dtype) -> Array:
    """Returns zeros. For 16-bit elements, `jnp.zeros` reaches little more than half of the bandwidth."""
    if dtype.itemsize != 2 or not _LEAST_FILL <= size < 2**31:
        return jnp.zeros(size, dtype)
    width, vector = THREADS * 32, math.gcd(size, ACCESS_BYTES // dtype.itemsize)

    def body(out: Ref) -> None:  # The last block moves back to fit.
        start = jnp.minimum(lax.axis_index("block") * width, size - width)
        layout = plgpu.Layout.WG_STRIDED((width,), vec_size=vector)
        layouts.store(out.at[pl.ds(start, width)], plgpu.layout_cast(jnp.zeros(width, dtype), layout))

    out_type, grid = jax.ShapeDtypeStruct((size,), dtype), (pl.cdiv(size, width),)
    return plgpu.kernel(body, out_type=out_type, grid=grid, grid_names=("block",), kernel_name="zeros")()
