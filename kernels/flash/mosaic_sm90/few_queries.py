"""`attention` with few queries, on the split decoding kernel: each sequence's cache is one long page."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_spec.descriptors.view import View, materialize
from pallas_spec.kernels.common.indices import broadcast_index
from pallas_spec.kernels.common.layouts import WARPGROUP_ROWS
from pallas_spec.kernels.flash import masks
from pallas_spec.kernels.flash.masks import Mask, pad_to
from pallas_spec.kernels.flash.mosaic_sm90 import decode, decode_heuristics
from pallas_spec.kernels.flash.mosaic_sm90.pages import Cache
from pallas_spec.kernels.flash.operands import Scaling
from pallas_spec.kernels.flash.split_kv import Bounds, combine
from pallas_spec.op import Config, Problem

MAX_QUERIES = 16


class _Heuristics(decode_heuristics.Decoding):
    def unsupported(self) -> str | None:
        if self.problem.operands.q.shape[1] > MAX_QUERIES:
            return f"it is for at most {MAX_QUERIES} queries"
        if self.problem.operands.seeds is not None:
            return "it has no dropout"
        if self.problem.options.get("keep_remainder"):
            return "it keeps nothing for the gradients"
        return super().unsupported() if self.problem.operands.bias is None else "it takes no bias"


def _run(problem: Problem, config: Config, q: View, k: View, v: View, _: None, *rest: View | None) -> Any:
    mask, bounds, q_ids, kv_ids, sinks = map(materialize, rest[:5])
    (batch, queries), keys = q.shape[:2], k.shape[1]
    words = hull = None
    if mask is not None or q_ids is not None:
        visible = Mask(batch, queries, keys, None, q_ids, kv_ids, mask).dense()
        visible = jnp.broadcast_to(visible, (*visible.shape[:2], queries, keys))
        words, hull = _words(visible, q.shape[2], k.shape[2], config.block_k), _hull(visible)

    def mask_of(sequence: Array, refs: Any) -> decode.SequenceMask:
        bounds, hull = refs
        seen = Bounds(queries, keys, -queries, keys)
        if bounds is not None:
            query_limit, key_limit, lowest, highest = (bounds[sequence, i] for i in range(4))
            seen = Bounds(jnp.minimum(query_limit, queries), jnp.minimum(key_limit, keys), lowest, highest)
        if hull is None:
            return decode.SequenceMask(seen)
        first, end, holes = (hull[*broadcast_index(hull, sequence), i] for i in range(3))
        seen = seen._replace(first_key=first, keys=jnp.minimum(seen.keys, end))
        return decode.SequenceMask(seen, holes=holes != 0)

    scaling = Scaling.of(problem.options)
    splits = decode.attend(q, Cache(k, v), mask_of, (bounds, hull), config, scaling, words)
    out, lse = combine(splits, sinks, queries, scaling.unit)
    return out.astype(q.dtype), lse


def _hull(visible: Array) -> Array:
    """int32 [B, 3]: the start and the end of the keys that are seen, and whether any between is hidden.

    So a cache that comes whole, with a mask for its live part, is read only there and needs no masking.
    """
    return jnp.stack(masks.hull(visible.any(axis=(1, 2)), visible.all(axis=(1, 2))), axis=1)


def _words(visible: Array, heads: int, kv_heads: int, block: int) -> Array:
    """[B, N, T, S] as bits for the kernel's rows. A mask that all heads share is stored once."""
    batch, mask_heads, queries, keys = visible.shape
    words = Mask(batch, queries, keys, mask=visible).mask_words(1, block)
    words = words.reshape(batch, min(mask_heads, kv_heads), -1, *words.shape[2:]).transpose(0, 1, 3, 4, 2)
    words = lax.collapse(jnp.broadcast_to(words, (*words.shape[:4], heads // kv_heads)), 3, 5)
    return pad_to(words, 3, WARPGROUP_ROWS)


KERNEL = decode_heuristics.kernel(_Heuristics, run=_run)
