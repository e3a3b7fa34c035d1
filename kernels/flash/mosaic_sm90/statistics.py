"""The kernel that runs before attention's backward, in one pass over the output and its cotangent.

Each thread block takes 64 queries of one head. It computes their delta, writes the statistics that the
backward streams, notes whether they may hold NaN, and zeroes its share of dQ's float32 buffer.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.descriptors.tensor import TensorDesc, round_up
from pallas_spec.descriptors.view import materialize
from pallas_spec.kernels.common import layouts
from pallas_spec.kernels.common.layouts import ROW, TILE, WARPGROUP_ROWS, along_rows, load
from pallas_spec.kernels.common.types import Barrier, Ref
from pallas_spec.kernels.flash import remainder
from pallas_spec.kernels.flash.masks import pad_to
from pallas_spec.kernels.flash.mosaic_sm90 import tiles
from pallas_spec.kernels.flash.operands import LOG2E, Operands
from pallas_spec.kernels.flash.reference import usable_logsumexp

REDUCTION_BYTES = 2048  # Shared memory in which the warps join their NaN flags.


class Prepared(NamedTuple):
    """What the backward's passes start from."""

    statistics: (
        Any  # float32 [B, N, 3, T]: the largest logit, the rest of the logsumexp in base 2, and delta.
    )
    dirty: Any = None  # int32 [B, N, T / 64]: whether a query or its cotangent may not be finite.
    dq: Any = None  # Zeros.


class _Vectors(NamedTuple):
    """One value for each query, padded to whole tiles."""

    lse: Array | Ref
    remainder_scale: Array | Ref | None
    offset: Array | Ref | None  # What delta has besides sum(out * dout).


def _parts(top: Array, rest: Array, delta: Array) -> list[Array]:
    return [usable_logsumexp(top, delta), usable_logsumexp(rest, delta) * LOG2E, delta]


def from_delta(x: Operands, delta: Array, block: int) -> Prepared:
    """In XLA, for the passes that sum over no queries, with T padded to whole blocks."""
    top, rest = jnp.unstack(x.lse.materialize(), axis=2)
    return Prepared(pad_to(jnp.stack(_parts(top, rest, delta), axis=2), 3, block))


def prepare(x: Operands, block: int, dq: jax.ShapeDtypeStruct | None) -> Prepared:
    """Launches the kernel. T is padded to whole blocks, as it is in `dq`."""
    batch, length, heads, size = x.out.shape
    rows = round_up(length, block)
    grid = (batch, rows // WARPGROUP_ROWS, heads)
    count = batch * grid[1] * heads

    group = remainder.Format.of(x.out.dtype).group
    operands = (x.out, group), (x.dout, group), (x.remainder, remainder.WORDS)
    descs = [
        tiles.row_major(operand, (None, WARPGROUP_ROWS, None, columns), masked=(1,), access="swizzled")
        for operand, columns in operands
        if operand is not None
    ]
    groups = -(-size // group)
    vectors = _Vectors(x.lse.materialize(), materialize(x.remainder_scale), _offset(x))
    shapes = Prepared(
        jax.ShapeDtypeStruct((batch, heads, 3, rows), jnp.float32),
        jax.ShapeDtypeStruct((batch, heads, grid[1]), jnp.int32),
        dq and jax.ShapeDtypeStruct((count, dq.size // count), dq.dtype),
    )
    (results,) = plgpu.kernel(
        functools.partial(_body, grid),
        out_type=(shapes,),
        scratch_types=[
            [desc.smem(groups) for desc in descs],
            plgpu.Barrier(num_arrivals=groups * len(descs)),
        ],
        grid=(count,),
        grid_names=("block",),
        kernel_name="attention_statistics",
        compiler_params=plgpu.CompilerParams(reduction_scratch_bytes=REDUCTION_BYTES),
    )(descs, jax.tree.map(lambda vector: pad_to(vector, vector.ndim - 1, block), vectors))
    return results._replace(dq=dq and results.dq.reshape(dq.shape))


def _offset(x: Operands) -> Array | None:
    if x.correction is None and x.dlse is None:
        return None
    correction = jnp.float32(0) if x.correction is None else x.correction.materialize()
    return x.less_dlse(correction.astype(jnp.float32))


def _body(
    grid: tuple[int, int, int],
    descs: list[TensorDesc],
    vectors: _Vectors,
    results: Prepared,
    buffers: list[Ref],
    loaded: Barrier,
) -> None:
    # Heads go fastest, as they do in memory.
    index, (tile_count, heads) = lax.axis_index("block"), map(jnp.int32, grid[1:])
    outer, head = lax.div(index, heads), lax.rem(index, heads)
    batch, tile = lax.div(outer, tile_count), lax.rem(outer, tile_count)

    @pl.loop(0, buffers[0].shape[0])
    def _(group: Array) -> None:
        for desc, buffer in zip(descs, buffers):
            plgpu.copy_gmem_to_smem(desc.at(batch, tile, head, group), buffer.at[group], loaded)

    # While TMA runs, load the vectors and store the zeros.
    mine = pl.ds(tile * WARPGROUP_ROWS, WARPGROUP_ROWS)
    read = lambda ref, *part: load(ref.at[batch, head, *part, mine], ROW)
    top, rest = read(vectors.lse, 0), read(vectors.lse, 1)
    scale, offset = (None if ref is None else read(ref) for ref in (vectors.remainder_scale, vectors.offset))
    if results.dq is not None:
        shape = results.dq.shape[1:]
        layout = plgpu.Layout.WG_STRIDED(shape, vec_size=4)
        results.dq[index] = plgpu.layout_cast(jnp.zeros(shape, results.dq.dtype), layout)

    plgpu.barrier_wait(loaded)
    delta = _delta(scale, *buffers)
    delta = delta if offset is None else delta + offset
    for i, part in enumerate(_parts(top, rest, delta)):
        layouts.store(results.statistics.at[batch, head, i, mine], part)
    finite = [jnp.abs(part) < jnp.inf for part in (top, rest, delta)]
    dirty = jnp.where(finite[0] & finite[1] & finite[2], jnp.int32(0), jnp.int32(1))
    results.dirty[batch, head, tile] = dirty.max()


def _delta(scale: Array | None, *buffers: Ref) -> Array:
    """sum(out * dout) for each row, from the groups of columns of both and of any remainder."""
    fields = remainder.Format.of(buffers[0].dtype)

    def add_group(group: Array, total: Array) -> Array:
        out, dout, *words = (load(buffer.at[group], TILE) for buffer in buffers)
        for i, start in enumerate(range(0, fields.group, remainder.WORDS)):
            exact, weight = (x[:, start : start + remainder.WORDS].astype(jnp.float32) for x in (out, dout))
            if scale is not None:
                exact += fields.decode(words[0], fields.bits * i, exact, along_rows(scale, exact.shape))
            total += exact * weight
        return total

    zeros = plgpu.layout_cast(jnp.zeros((WARPGROUP_ROWS, remainder.WORDS), jnp.float32), TILE)
    return lax.fori_loop(0, buffers[0].shape[0], add_group, zeros).sum(axis=1)
