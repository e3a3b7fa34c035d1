"""Paged attention and the append to a KV cache in plain JAX.

For P pages of S tokens, at most M for a sequence, attention's operands are:

    q [B, T, N, H], k [P, S, K, H], v [P, S, K, V]
    table int32 [B, M], lengths int32 [B]
    counts int32 [B] (the valid queries), window int32 [1] (the earlier keys that a query sees), sinks [N]

The last three may be None. It returns out [B, T, N, V] and lse [B, T, N].
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_spec.descriptors.scatter import ScatterDesc
from pallas_spec.descriptors.slicing import BaseSlice
from pallas_spec.descriptors.view import DynamicIndex, Operand, View, contiguous_strides, materialize
from pallas_spec.dtypes import wide
from pallas_spec.kernels.flash import reference as dense
from pallas_spec.kernels.flash.operands import Operands, scaled_sinks
from pallas_spec.kernels.flash.split_kv import causal_bounds
from pallas_spec.kernels.indexing.reference import scatter
from pallas_spec.sizes import index_arithmetic


def attend(q: Array, k: Array, v: Array, table: Array, *rest: Any, **options: Any) -> tuple[Array, Array]:
    """Gathers each sequence's pages, and attends to them."""
    lengths, counts, window, sinks = rest
    capacity = table.shape[1] * k.shape[1]
    bounds, valid = causal_bounds(lengths, counts, window, max_queries=q.shape[1], capacity=capacity)
    x = Operands(q, _gathered(k, table), _gathered(v, table), bounds=jnp.stack(bounds[:4], axis=1))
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


def _gathered(pages: Array, table: Array) -> Array:
    """Reads pages, and NaN for those that do not exist. The casts fuse away, and widen the gradient's sum."""
    if pages.shape[0] == 0:
        pages = jnp.full((1, *pages.shape[1:]), jnp.nan, pages.dtype)
    of_head = lambda pages: pages.at[table].get(mode="fill", wrap_negative_indices=False)
    # Heads first, as the products want them. After a transpose, the search for NaN would be one more pass.
    found = jax.vmap(of_head, 2, 1)(pages.astype(wide(pages.dtype)))
    return lax.collapse(found.astype(pages.dtype), 2, 4).swapaxes(1, 2)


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
