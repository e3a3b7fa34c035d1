"""Split-KV decoding, for every backend: the keys of each query and of each split, and how splits are joined.

The query heads of a group, for all of a sequence's queries, are the *rows* of one matrix, so that keys
and values are read once. Row r is head `r % group` of query `r // group`. Each *split* attends to a range
of key blocks, and `combine` weighs the results by their logsumexps.

`Bounds` and `share` are elementwise: they run on scalars inside a kernel, or on arrays before one.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_spec.descriptors.view import View
from pallas_spec.kernels.common.indices import divide
from pallas_spec.kernels.common.types import Index
from pallas_spec.notes import reshaped

LEAST_KEYS = 256  # In a split. With fewer, starting and joining it would cost more than its work.
_JOINED_AT_ONCE = 32  # XLA cuts up a longer expression, and is slow to compile it.


class Bounds(NamedTuple):
    """Query i < `queries` sees each key j in [`first_key`, `keys`) with `lowest` <= j - i <= `highest`."""

    queries: Any
    keys: Any
    lowest: Any
    highest: Any
    first_key: Index = 0

    def interval(self, query: Index) -> tuple[Array, Array]:
        """The keys [lo, hi) that a query sees: none if hi <= lo."""
        hi = jnp.minimum(query + self.highest + 1, self.keys)
        return jnp.maximum(query + self.lowest, self.first_key), jnp.where(query < self.queries, hi, 0)


def causal_bounds(
    length: Array, queries: Array | None, window: Array | None, *, max_queries: int, capacity: int
) -> tuple[Bounds, Array]:
    """The bounds of queries that are the last tokens of a sequence, and whether these int32 are in range.

    If they are not, no key is seen.
    """
    queries = jnp.full_like(length, max_queries) if queries is None else queries
    valid = (length >= 0) & (length <= capacity) & (queries >= 0) & (queries <= max_queries)
    valid = valid if window is None else valid & (window >= 0)
    length, queries = jnp.where(valid, length, 0), jnp.where(valid, queries, 0)
    position = length - queries
    return Bounds(queries, length, position - (capacity if window is None else window), position), valid


class KeyRange(NamedTuple):
    """The keys of one split, for a tile of rows."""

    first: Array  # It visits the blocks [first, last), perhaps none.
    last: Array
    start: Array  # Some row of the tile sees the keys [start, stop).
    stop: Array
    clear_start: Array  # Every row that is a query sees the keys [clear_start, clear_stop).
    clear_stop: Array


def share(
    bounds: Bounds, first_query: Index, last_query: Index, *, block: int, splits: int, split: Index
) -> KeyRange:
    """Deals out the blocks that the tile's queries see. No sequence's result depends on another's length."""
    last_query = jnp.maximum(jnp.minimum(last_query, bounds.queries - 1), first_query)
    (start, clear_stop), (clear_start, stop) = bounds.interval(first_query), bounds.interval(last_query)
    first = divide(start, block)[0]
    blocks = jnp.where(start < stop, divide(stop + (block - 1), block)[0] - first, 0)
    each = jnp.maximum(divide(blocks + (splits - 1), splits)[0], max(LEAST_KEYS // block, 1))
    ends = (first + jnp.minimum(each * s, blocks) for s in (split, split + 1))
    return KeyRange(*ends, start, stop, clear_start, clear_stop)  # type: ignore[call-arg]


def useful_splits(capacity: int) -> tuple[int, ...]:
    return tuple(n for n in (1, 2, 4, 8, 16, 32, 64, 128) if n == 1 or n // 2 * LEAST_KEYS < capacity)


def grouped_rows(q: View, kv_heads: int) -> View:
    """[B, T, N, H] as [B, K, rows, H]. Several queries with several heads in a group take a small copy."""
    batch, length, heads, size = q.shape
    by_group = reshaped(q, (batch, length, kv_heads, heads // kv_heads, size)).transpose(0, 2, 1, 3, 4)
    return reshaped(by_group, (batch, kv_heads, length * heads // kv_heads, size))


class Partial(NamedTuple):
    """Attention over some of the keys: its normalized output, and the two parts of its logsumexp.

    Where `top` is -inf, `out` may hold anything. NaN in any of the three spreads to the joined row.
    """

    out: Array  # float32 [..., V]
    top: Array  # [..., 1]
    rest: Array


def combine(splits: Partial, sinks: Array | None, queries: int, unit: float) -> tuple[Array, Array]:
    """Joins [B, K, splits, rows, _] into the float32 output [B, T, N, V] and its `lse` [B, N, 2, T]."""
    batch, kv_heads, count, rows, _ = splits.out.shape
    if count > _JOINED_AT_ONCE:
        splits = _join(list(map(Partial, *(jnp.split(x, math.gcd(count, 8), axis=2) for x in splits))), unit)
    if sinks is not None:
        sinks = jnp.tile(sinks.reshape(1, kv_heads, -1, 1), (1, 1, queries, 1))
    out, top, rest = _join(list(map(Partial, *(jnp.unstack(x, axis=2) for x in splits))), unit, sinks)

    def by_query(x: Array) -> Array:
        x = x.reshape(batch, kv_heads, queries, rows // queries, *x.shape[3:])
        return lax.collapse(x.swapaxes(1, 2), 2, 4)

    return by_query(out), by_query(jnp.stack([top[..., 0], rest[..., 0]], axis=3)).transpose(0, 2, 3, 1)


def _join(parts: Sequence[Partial], unit: float, sink: Array | None = None) -> Partial:
    """Term by term, and with a logit for each element, as XLA then makes it one kernel and not three."""
    outs = [jnp.where(part.top == -jnp.inf, 0, part.out) for part in parts]
    tops = [jnp.where(jnp.isnan(out), jnp.nan, part.top) for out, part in zip(outs, parts)]
    top = functools.reduce(jnp.maximum, tops if sink is None else [*tops, sink])
    shift = jnp.where(top == -jnp.inf, 0, top)
    weights = [jnp.exp((own - shift) * unit + part.rest) for own, part in zip(tops, parts)]
    total = functools.reduce(jnp.add, weights if sink is None else [*weights, jnp.exp((sink - shift) * unit)])
    total = jnp.where(total == 0, 1, total)
    return Partial(functools.reduce(jnp.add, map(jnp.multiply, outs, weights)) / total, top, jnp.log(total))
