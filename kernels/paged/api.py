"""`paged_attention`: the public function, and from its arguments to those of its ops."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array

from pallas_spec.descriptors.scatter import as_array
from pallas_spec.descriptors.view import Operand
from pallas_spec.dispatch.entry import entry
from pallas_spec.dtypes import require_floats
from pallas_spec.kernels.flash.api import logit_options
from pallas_spec.kernels.paged.arguments import (
    FAR,
    Cached,
    Sequences,
    as_int32,
    checked_pages,
    checked_tokens,
    is_latent,
    require_dtype,
)
from pallas_spec.kernels.paged.operands import Paged
from pallas_spec.kernels.paged.ops import flat_attention_op, paged_attention_op


def paged_attention(
    query: Operand,
    key_pages: Cached,
    value_pages: Cached,
    page_table: Any,
    lengths: Any,
    *,
    scale: float | None = None,
    query_lengths: Any = None,
    query_starts: Any = None,
    local_window_size: Any = None,
    soft_cap: float | None = None,
    sinks: Operand | None = None,
    return_residual: bool = False,
    config: Mapping[str, Any] | None = None,
) -> Any:
    """Causal attention of each sequence's last tokens to its keys and values in a paged KV cache.

    Slots and table entries past a length, or before a window, may hold anything. A query that sees no key
    gives zeros. One that sees a page that does not exist gives NaN, as do all of a sequence whose length,
    query length or traced window is out of range.

    Args:
      query: [B, N, H], or [B, T, N, H] for several tokens of each sequence.
      key_pages: [pages, page_size, K, H], where K divides N (GQA). They have the query's dtype, or are
        float8, or `Quantized` with one scale for all of a head's elements.
      value_pages: [pages, page_size, K, V]. For a latent cache, a view of the keys' first columns.
      page_table: Integers [B, max_pages]. Token j is in page `page_table[b, j // page_size]`.
      lengths: Integers [B]. The cached tokens of each sequence, the queries' own included.
      scale: Multiplies the scores. The default is 1 / sqrt(H).
      query_lengths: Integers [B]. The number of valid queries in each sequence. The rest are padding.
      query_starts: Integers [B + 1], in order, for a flat batch. `query` is then [tokens, N, H], of which
        sequence b has those from `query_starts[b]` to `query_starts[b + 1]`. The other rows give zeros.
      local_window_size: How many keys before its own a query sees. Of a pair, as `attention` takes it,
        the second number has no effect.
      soft_cap: Turns each scaled score x into `soft_cap * tanh(x / soft_cap)`.
      sinks: [N]. One more logit for each head, whose share of the softmax is dropped.
      return_residual: Also return the float32 logsumexp, in the query's shape without H.
      config: Values for the kernel's config, in place of the tuned ones.

    Returns:
      The query's shape and dtype with V for H, and the logsumexp if it is asked for.
    """
    name = "paged_attention"
    if value_pages is None:
        raise ValueError(
            f"{name}: `value_pages` is None. For a latent cache, pass the keys' first columns, as in "
            f"ps.view(key_pages)[..., :512]."
        )
    sequences = Sequences.of(name, page_table, lengths, query_lengths, query_starts, query)
    options: Any = {"sinks": sinks, "scale": scale, "soft_cap": soft_cap, "config": config}
    pages, latent = (key_pages, value_pages), is_latent(key_pages, value_pages)
    out, lse = _paged_attention(
        query, pages, sequences, _keys_before(local_window_size), latent=latent, **options
    )
    return (out, lse) if return_residual else out


@entry("latent", "scale", "soft_cap", "config")
def _paged_attention(
    query: Operand,
    pages: tuple[Cached, Cached],
    sequences: Sequences,
    window: Any,
    sinks: Any,
    *,
    latent: bool,
    config: Any,
    **logits: Any,
) -> tuple[Array, Array]:
    name, flat = "paged_attention", sequences.starts is not None
    require_floats(name, query=query)
    keys, values = checked_pages(name, *pages)
    for what, cache in (("key_pages", keys), ("value_pages", values)):
        require_floats(name, **{what: None if cache.narrow else cache.values})
    q, k, v = checked_tokens(name, "query", query, keys, flat), keys.values, values.values
    require_dtype(name, "value_pages", v, k)
    table, lengths, counts, starts = sequences.checked(name, q.shape[0], k.shape[1])
    window = None if window is None else as_int32(name, "local_window_size", window, ()).clip(-1, FAR)[None]
    options = logit_options(name, q[None] if flat else q, k, sinks=sinks, **logits)
    x = Paged(q, k, v, table, lengths, starts if flat else counts, window, sinks, keys.scale, values.scale)
    if latent:
        x, options = x._replace(v=None, v_scale=None), options | {"value_size": v.shape[3]}
    out, lse = (flat_attention_op if flat else paged_attention_op)(*x, **options, config=config)
    return (out, lse) if query.ndim == q.ndim else (out[:, 0], lse[:, 0])


def _keys_before(window: Any) -> Array | None:
    """Returns the left side of a window."""
    if (isinstance(window, Sequence) or np.ndim(window) == 1) and len(window) == 2:
        window = window[0]
    if isinstance(window, int | np.integer) and window < 0:
        raise ValueError(
            f"paged_attention: `local_window_size` must be at least 0, but got {window}. "
            f"For no window, pass None."
        )
    return None if window is None else as_array(min(window, FAR) if type(window) is int else window)
