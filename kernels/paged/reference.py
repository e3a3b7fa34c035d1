"""Paged attention in plain JAX: gather each sequence's pages, and attend to them.

The op's operands, in order (P pages of S tokens, at most M for a sequence):

    q [B, T, N, H], k [P, S, K, H], v [P, S, K, V]
    table int32 [B, M], lengths int32 [B]
    query_lengths int32 [B], window int32 [1] (the earlier keys that a query sees), sinks [N]: or None

It returns out [B, T, N, V] and lse [B, T, N].
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_spec.dtypes import wide
from pallas_spec.kernels.flash import reference as dense
from pallas_spec.kernels.flash.checks import scaled_sinks
from pallas_spec.kernels.flash.operands import Operands, Scaling
from pallas_spec.kernels.flash.split_kv import causal_bounds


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
