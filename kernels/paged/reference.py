"""Paged attention in plain JAX: gather each sequence's pages, and attend to them.

The op's operands, in order (P pages of S tokens, at most M for a sequence):

    q [B, T, N, H], k [P, S, K, H], v [P, S, K, V]
    table int32 [B, M], lengths int32 [B]
    query_lengths int32 [B], window int32 [1] (the earlier keys that a query sees), sinks [N]: or None

It returns out [B, T, N, V] and lse [B, T, N].
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_spec.descriptors.scatter import Chunks, ScatterDesc
from pallas_spec.descriptors.slicing import BaseSlice
from pallas_spec.descriptors.view import DynamicIndex, View, contiguous_strides
from pallas_spec.dtypes import wide
from pallas_spec.kernels.flash import reference as dense
from pallas_spec.kernels.flash.checks import scaled_sinks
from pallas_spec.kernels.flash.operands import Operands, Scaling
from pallas_spec.kernels.flash.split_kv import causal_bounds
from pallas_spec.kernels.indexing.reference import set_runs
from pallas_spec.kernels.indexing.segments import write_runs


def attend(
    q: Array,
    k: Array,
    v: Array,
    table: Array,
    lengths: Array,
    query_lengths: Array | None,
    window: Array | None,
    sinks: Array | None,
    **options: Any,
) -> tuple[Array, Array]:
    capacity = table.shape[1] * k.shape[1]
    bounds, valid = causal_bounds(lengths, query_lengths, window, max_queries=q.shape[1], capacity=capacity)
    k, v = _gathered(k, table), _gathered(v, table)
    scaling = Scaling.of(options)
    operands = Operands(q, k, v, bounds=jnp.stack(bounds[:4], axis=1), sinks=scaled_sinks(sinks, q, scaling))
    out, lse = dense.forward(*operands, **options)
    valid = valid[:, None, None]
    return jnp.where(valid[..., None], out, jnp.nan), jnp.where(valid, scaling.logsumexp(lse), jnp.nan)


def _gathered(pages: Array, table: Array) -> Array:
    """A page that does not exist reads NaN. The casts fuse away, and make the gradient sum wide."""
    if pages.shape[0] == 0:
        pages = jnp.full((1, *pages.shape[1:]), jnp.nan, pages.dtype)
    found = pages.astype(wide(pages.dtype)).at[table].get(mode="fill", wrap_negative_indices=False)
    return lax.collapse(found.astype(pages.dtype), 1, 3)


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where pages [P, S, K, H] lie in their base, whatever part of the heads a shard has."""

    window: BaseSlice
    pages: int
    page_size: int
    pick_extents: tuple[int, ...]

    def view(self, base: Array, picks: Array | None, heads: tuple[int, ...]) -> View:
        strides = contiguous_strides(base.shape)
        steps = [0 if axis is None else strides[axis] for axis in self.window.axes]
        offset = sum(start * stride for start, stride in zip(self.window.starts, strides))
        indices = () if picks is None else jnp.unstack(picks)
        chosen = tuple(map(DynamicIndex, indices, self.pick_extents, steps[4:]))
        return View(base, (self.pages, self.page_size, *heads), tuple(steps[:4]), offset, chosen)

    def __str__(self) -> str:
        return f"{self.pages}x{self.page_size}@" + ",".join(map(str, self.window.axes))


def _lanes(
    placement: Placement,
    base: Array,
    picks: Array | None,
    new: Array,
    table: Array,
    lengths: Array,
    counts: Array | None,
) -> ScatterDesc:
    """A lane for each new token. It is masked where a length or its table entry is out of range."""
    size, token = placement.page_size, lax.iota(jnp.int32, new.shape[1])[None]
    bounds, _ = causal_bounds(lengths, counts, None, max_queries=new.shape[1], capacity=table.shape[1] * size)
    position = bounds.highest[:, None] + token
    page = jnp.take_along_axis(table, position // size, axis=1, mode="fill", fill_value=-1)
    live = (token < bounds.queries[:, None]) & (position >= 0) & (page >= 0) & (page < placement.pages)
    width = new.shape[2] * new.shape[3]
    pages = placement.view(base, picks, new.shape[2:])
    return ScatterDesc(pages, page * size + position % size, width, live, width).on_base()


def _append(
    write: Callable[..., Array], base: Array, *operands: Any, placement: Placement, **_: Any
) -> Array:
    with Chunks(base.size, 1, 1).arithmetic():
        lanes = _lanes(placement, base, *operands)
        flat, offsets, mask = jax.tree.map(jnp.ravel, (base, lanes.offsets, lanes.mask))
        flat = write_runs(write, flat, lanes.chunks, offsets, mask, operands[1].reshape(-1, lanes.chunk_size))
    return flat.reshape(base.shape)


_reference = functools.partial(_append, set_runs)
