"""`rope_and_append`: `rope` on queries and keys and `append_pages`, as one kernel.

Angles and slots depend on the lengths and the page table alone, so XLA computes them once for all layers.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AxisType

from pallas_spec import settings
from pallas_spec.descriptors.scatter import ScatterDesc
from pallas_spec.descriptors.view import Operand, View, view
from pallas_spec.dispatch.deferred import deferred
from pallas_spec.dispatch.entry import entry
from pallas_spec.dispatch.sharding import mesh_with
from pallas_spec.dtypes import require_floats, wide
from pallas_spec.kernels.indexing.segments import last_lanes
from pallas_spec.kernels.paged.append import (
    Shared,
    append,
    checked_new_tokens,
    has_fixed_scales,
    like_pages,
    shared_bases,
    token_slots,
    writable_slice,
)
from pallas_spec.kernels.paged.arguments import Cached, Pages, Sequences, checked_pages, is_latent
from pallas_spec.kernels.paged.operands import Slots
from pallas_spec.kernels.paged.ops import rope_append_op
from pallas_spec.kernels.rows.api import checked_frequencies, checked_positions, rope
from pallas_spec.notes import reshaped
from pallas_spec.sizes import is_symbolic, needs_int64

_NAME = "rope_and_append"


def rope_and_append(
    query: Operand,
    key: Operand,
    value: Operand,
    key_pages: Cached,
    value_pages: Cached,
    page_table: Any,
    lengths: Any,
    *,
    query_lengths: Any = None,
    query_starts: Any = None,
    positions: Operand | None = None,
    theta: float = 10000.0,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    frequencies: Operand | None = None,
) -> tuple[Array, Any, Any]:
    """Rotates the new tokens' queries and keys, and writes the keys and values into the cache.

    The arguments are as in `append_pages` and `rope`. `query`, `key` and `value` may be views of one joint
    projection. `positions` are by default the tokens' places in their sequences, which `lengths` gives.

    Returns:
      The rotated queries, and what `append_pages` does.
    """
    if value is None or value_pages is None or is_latent(key_pages, value_pages):
        raise ValueError(
            f"{_NAME} takes no latent cache, which rotates only its last columns. Call rope on those, and "
            f"then append_pages."
        )
    sequences = Sequences.of(_NAME, page_table, lengths, query_lengths, query_starts, key)
    operands = (query, key, value), (key_pages, value_pages), sequences, positions, frequencies
    options: Any = {"theta": theta, "interleaved": interleaved, "rotary_dim": rotary_dim}
    return _rope_and_append(*operands, shared=shared_bases(key_pages, value_pages), **options)


@entry("shared", "theta", "interleaved", "rotary_dim")
def _rope_and_append(
    new: Sequence[Operand],
    pages: tuple[Cached, Cached],
    sequences: Sequences,
    positions: Operand | None,
    frequencies: Operand | None,
    *,
    shared: Shared,
    theta: float,
    interleaved: bool,
    rotary_dim: int | None,
) -> tuple[Array, Any, Any]:
    (query, key, value), caches = new, checked_pages(_NAME, *pages)
    require_floats(_NAME, query=query, key=key, value=value, frequencies=frequencies)
    checked = checked_new_tokens(_NAME, caches, key, value, sequences.starts is not None)[0]
    if query.ndim != key.ndim or (query.shape[:-2], query.shape[-1]) != (key.shape[:-2], key.shape[-1]):
        raise ValueError(
            f"{_NAME}: `query` and `key` need the same tokens and head size, but got shapes {query.shape} "
            f"and {key.shape}. Heads are the last dimension but one."
        )
    page_size = caches[0].values.shape[1]
    sequences = sequences.checked(_NAME, checked.shape[0], page_size)
    if positions is None:
        positions = _positions(sequences, checked.shape[:-2], page_size).reshape(key.shape[:-2])
    positions = checked_positions(key, view(positions))
    operands = new, pages, sequences, positions, checked_frequencies(key, theta, rotary_dim, frequencies)

    @settings.current().restored()
    def apart(new: Any, pages: Any, sequences: Any, positions: View, frequencies: Operand) -> Any:
        q, k = (rope(x, positions, frequencies=frequencies, interleaved=interleaved) for x in new[:2])
        return q, *append(pages, k, new[2], sequences, shared=shared, config=None)

    if not _can_fuse(operands, caches):
        return apart(*operands)
    # Gradients, vmap and programs for several devices take the two ops, which have rules for them.
    flat = lambda *leaves: apart(*jax.tree.unflatten(jax.tree.structure(operands), leaves))
    mapped = lambda _, leaves, mapped, __: jax.vmap(flat, tuple(0 if x else None for x in mapped))(*leaves)
    fused = settings.current().restored()(functools.partial(_fused, shared[0], bool(interleaved)))
    return deferred(fused, operands, mapped, lambda *_: lambda _, *xs: apart(*xs), lambda _: flat)


def _positions(sequences: Sequences, tokens: tuple[int, ...], page_size: int) -> Array:
    """A padded batch needs no table for them, and so stays split on a mesh."""
    if sequences.starts is not None:
        return token_slots(sequences, tokens, page_size)[0]
    first = sequences.lengths - (tokens[1] if sequences.counts is None else sequences.counts)
    return first[:, None] + jnp.arange(tokens[1], dtype=jnp.int32)


def _can_fuse(operands: Any, caches: Sequence[Pages]) -> bool:
    now, leaves = settings.current(), jax.tree.leaves(operands)
    if now.device is None or now.backend == "xla" or any(is_symbolic(x.size) or not x.size for x in leaves):
        return False
    if any(mesh_with(kind, leaves) for kind in (AxisType.Explicit, AxisType.Auto)):
        return False
    whole_heads = all(x.values.strides[3] == 1 and has_fixed_scales(x) for x in caches)
    if not whole_heads or caches[0].values.dtype != caches[1].values.dtype:
        return False
    # Two writes to one element would race. That is so where the keys are a part of the values.
    k, v = (x.values for x in caches)
    overlap = k.offset == v.offset and k.shape != v.shape and k.base_size == v.base_size
    return not overlap and not any(needs_int64(x.base.size // _slots(x).unit) for x in (k, v))


def _slots(pages: View) -> Slots:
    writable_slice(pages)
    strides = (s for s, n in zip(pages.strides[:3], pages.shape) if n > 1)
    unit = math.gcd(
        pages.shape[3], pages.offset, pages.base.size, *strides, *(x.stride for x in pages.traced)
    )
    return Slots(unit, pages.offset // unit, pages.strides[2] // unit)


def _fused(
    shared: bool,
    interleaved: bool,
    new: Sequence[Operand],
    pages: tuple[Cached, Cached],
    sequences: Sequences,
    positions: View,
    frequencies: Operand,
) -> tuple[Array, Any, Any]:
    caches, tokens = [*map(Pages.of, pages)], new[1].shape[:-2]
    (count, size), layouts = caches[0].values.shape[:2], tuple(_slots(x.values) for x in caches)
    tokens = tokens if sequences.starts is not None else (*tokens, 1)[:2]
    position, page = map(jnp.ravel, token_slots(sequences, tokens, size))
    slot = jnp.where((page >= 0) & (page < count), page * size + position % size, -1)
    live = last_lanes(ScatterDesc.unchecked(jax.ShapeDtypeStruct((count * size,), bool), slot, None, 1, 1))

    def offsets(x: View, unit: int) -> Array:
        at = page * (x.strides[0] // unit) + position % size * (x.strides[1] // unit)
        at += sum(idx.clamped * (idx.stride // unit) for idx in x.traced)
        return jnp.where(live if x.valid is None else live & x.valid, at, -1)

    dtype = wide(new[0].dtype)
    angles = jnp.outer(positions.materialize().astype(dtype), view(frequencies).materialize().astype(dtype))
    both = lambda first, second: jnp.stack([first, second], 2 if interleaved else 1).reshape(len(angles), -1)
    operands = (
        *(reshaped(y, (slot.size, *y.shape[-2:])) for y in new),
        both(jnp.cos(angles), jnp.cos(angles)),
        both(-jnp.sin(angles), jnp.sin(angles)),
        caches[0].values.base.ravel(),
        None if shared else caches[1].values.base.ravel(),
        *(offsets(y.values, at.unit) for y, at in zip(caches, layouts)),
        *(y.scale and y.scale[0, 0, :, 0] for y in caches),
    )
    q, k_base, v_base = rope_append_op(*operands, layouts=layouts, interleaved=interleaved)
    bases = (
        base.reshape(y.values.base.shape) for base, y in zip((k_base, k_base if shared else v_base), caches)
    )
    k, v = map(like_pages, pages, bases, (None if y.scale is None else y.scale.base for y in caches))
    return q.reshape(new[0].shape), k, v
