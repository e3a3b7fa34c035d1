"""Paged attention and the append to a KV cache in plain JAX. `Paged` lists attention's operands."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_spec.descriptors.quantized import Quantized, saturated, spread
from pallas_spec.descriptors.scatter import ScatterDesc
from pallas_spec.descriptors.slicing import BaseSlice
from pallas_spec.descriptors.view import DynamicIndex, Operand, View, contiguous_strides, materialize
from pallas_spec.dtypes import wide
from pallas_spec.kernels.flash import reference as dense
from pallas_spec.kernels.flash.operands import Operands, scaled_sinks
from pallas_spec.kernels.flash.split_kv import causal_bounds
from pallas_spec.kernels.indexing.reference import scatter
from pallas_spec.kernels.paged.flat import in_strips
from pallas_spec.kernels.paged.operands import Paged, Rotating, Slots
from pallas_spec.sizes import index_arithmetic


def attend_flat(*operands: Any, **options: Any) -> tuple[Array, Array]:
    """Strips as high as the mean sequence at most double both the queries and the gathered pages."""
    x = Paged(*operands)
    (tokens, heads, _), sequences = x.q.shape, x.table.shape[0]
    if sequences == 0 or tokens == 0:
        width = x.with_values(options).v.shape[3]
        return jnp.zeros((tokens, heads, width), x.q.dtype), jnp.full(
            (tokens, heads), -jnp.inf, wide(x.q.dtype)
        )
    return in_strips(functools.partial(attend, **options), x, -(-tokens // sequences))


def attend(*operands: Any, **options: Any) -> tuple[Array, Array]:
    """Gathers each sequence's pages, and attends to them."""
    given = Paged(*operands)
    q, _, _, table, lengths, counts, window, sinks = given[:8]
    bounds, valid = causal_bounds(lengths, counts, window, max_queries=q.shape[1], capacity=given.capacity)
    k = _gathered(given.k, given.k_scale, table, q.dtype)
    v = (
        k[..., : options["value_size"]]
        if given.v is None
        else _gathered(given.v, given.v_scale, table, q.dtype)
    )
    x = Operands(q, k, v, bounds=jnp.stack(bounds[:4], axis=1))
    x = _with_hidden_slots_zeroed(x) if q.shape[1] == 1 else x
    scaling = x.scaling(options)
    out, lse = dense.forward(*x._replace(sinks=scaled_sinks(sinks, q, scaling)), **options)
    valid, lse = valid[:, None, None], scaling.logsumexp(lse, sinks)
    return jnp.where(valid[..., None], out, jnp.nan), jnp.where(valid, lse, jnp.nan)


def _with_hidden_slots_zeroed(x: Operands) -> Operands:
    """Turns the mask of a lone query into a bias. The zeros fuse with the gather, and hide any NaN."""
    visible = x.full_mask().dense()
    k, v = (jnp.where(visible[:, 0, 0, :, None, None], y, 0) for y in (x.k, x.v))
    q = jnp.where(visible.any(axis=3, keepdims=True), x.q, 0)
    return Operands(q, k, v, bias=jnp.where(visible, 0, -jnp.inf).astype(wide(x.q.dtype)))


def _gathered(pages: Array, scale: Array | None, table: Array, dtype: Any) -> Array:
    """Reads pages, and NaN for those that do not exist. The casts fuse away, and widen the gradient's sum."""
    pages = (
        pages.astype(wide(dtype))
        if scale is None
        else Quantized.unchecked(pages, scale, wide(dtype)).dequantize()
    )
    if pages.shape[0] == 0:
        pages = jnp.full((1, *pages.shape[1:]), jnp.nan, pages.dtype)
    of_head = lambda pages: pages.at[table].get(mode="fill", wrap_negative_indices=False)
    # Heads first, as the products want them. After a transpose, the search for NaN would be one more pass.
    return lax.collapse(jax.vmap(of_head, 2, 1)(pages).astype(dtype), 2, 4).swapaxes(1, 2)


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where pages [P, S, K, H] lie in their base, whatever part of the heads a shard has.

    An append updates the base. Its view travels as this and its traced indices, so heads can be sharded.
    """

    base_slice: BaseSlice
    pages: int
    page_size: int
    index_extents: tuple[int, ...]

    def view(self, base: Array, traced: Array | None, heads: tuple[int, ...]) -> View:
        strides = contiguous_strides(base.shape)
        steps = [0 if axis is None else strides[axis] for axis in self.base_slice.axes]
        offset = sum(start * stride for start, stride in zip(self.base_slice.starts, strides))
        indices = () if traced is None else jnp.unstack(traced)
        chosen = tuple(map(DynamicIndex, indices, self.index_extents, steps[4:]))
        return View(base, (self.pages, self.page_size, *heads), tuple(steps[:4]), offset, chosen)

    def __str__(self) -> str:
        return f"{self.pages}x{self.page_size}@" + ",".join(map(str, self.base_slice.axes))


def slots(*operands: Operand | None, placement: Placement, **_: Any) -> ScatterDesc:
    """Describes the new tokens' slots. One is masked where a length or its table entry is out of range."""
    base, traced, new, table, lengths, counts = map(materialize, operands)
    size, token = placement.page_size, lax.iota(jnp.int32, new.shape[1])[None]
    bounds = causal_bounds(lengths, counts, None, max_queries=new.shape[1], capacity=table.shape[1] * size)[0]
    position = bounds.highest[:, None] + token
    page = jnp.take_along_axis(table, position // size, axis=1, mode="fill", fill_value=-1)
    live = (token < bounds.queries[:, None]) & (position >= 0) & (page >= 0) & (page < placement.pages)
    pages, width = placement.view(base, traced, new.shape[2:]), new.shape[2] * new.shape[3]
    return ScatterDesc(pages, page * size + position % size, width, live, width).flattened()


def append(base: Array, traced: Array | None, new: Array, *sequences: Array | None, **options: Any) -> Array:
    """Returns the base of the pages, with the new tokens in their slots."""
    with index_arithmetic(base.size):
        desc = slots(base, traced, new, *sequences, **options)
        return scatter(desc, new.reshape(desc.shape), "set").reshape(base.shape)


def rope_append(*operands: Any, layouts: Sequence[Slots], interleaved: bool) -> tuple[Any, ...]:
    x, width = Rotating(*operands), Rotating(*operands).cos.shape[1]

    def rotated(y: Array) -> Array:
        own = y[..., :width].astype(x.cos.dtype)
        pairs = own.reshape(*y.shape[:2], *((-1, 2) if interleaved else (2, -1)))
        partner = jnp.flip(pairs, 3 if interleaved else 2).reshape(own.shape)
        turned = own * x.cos[:, None] + partner * x.sin[:, None]
        return jnp.concatenate([turned.astype(y.dtype), y[..., width:]], 2)

    def written(base: Array, new: Array, offsets: Array, scale: Array | None, at: Slots) -> Array:
        if base.dtype.itemsize == 1:
            new = narrowed_to(base.dtype, new, None if scale is None else scale[None, :, None])
        shape = (*new.shape[:2], new.shape[2] // at.unit)
        heads, units = (lax.broadcasted_iota(jnp.int32, shape, d) for d in (1, 2))
        rows = jnp.where(
            offsets[:, None, None] < 0, -1, offsets[:, None, None] + at.start + heads * at.head_stride + units
        )
        slots = base.reshape(-1, at.unit).at[rows]
        return slots.set(
            new.reshape(*rows.shape, -1).astype(base.dtype), mode="drop", wrap_negative_indices=False
        ).ravel()

    keys = written(x.k_base, rotated(x.k), x.k_offsets, x.k_scale, layouts[0])
    values = written(keys if x.v_base is None else x.v_base, x.v, x.v_offsets, x.v_scale, layouts[1])
    return rotated(x.q), *((values, None) if x.v_base is None else (keys, values))


def narrowed_to(dtype: Any, new: Array, scale: Array | None) -> Array:
    """Returns new tokens as a quantized cache with fixed scales holds them."""
    new = new.astype(wide(new.dtype))
    return saturated(new if scale is None else new / spread(scale.astype(new.dtype), new), dtype)
