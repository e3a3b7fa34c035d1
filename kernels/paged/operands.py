"""The operands of the ops on a paged KV cache: P pages of S tokens, at most M for a sequence."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array


class Paged(NamedTuple):
    """Views or arrays, in the ops' order. The results are out [B, T, N, V] and lse [B, T, N].

    In a flat batch, `q` and the results lack B, and `counts` holds the queries' starts, int32 [B + 1].
    """

    q: Any  # [B, T, N, H]
    k: Any  # [P, S, K, H]
    v: Any  # [P, S, K, V], or None with the option `value_size`: the values are then the keys' first columns.
    table: Any  # int32 [B, M]
    lengths: Any  # int32 [B]
    counts: Any = None  # int32 [B]: the valid queries.
    window: Any = None  # int32 [1]: the earlier keys that a query sees.
    sinks: Any = None  # [N]
    k_scale: Any = None  # Of a quantized cache: [_, _, _, 1], whose extents divide the pages'.
    v_scale: Any = None

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        return self.table.shape[1] * self.k.shape[1]

    def with_values(self, options: Mapping[str, Any]) -> "Paged":
        """Returns operands whose `v` is not None."""
        if self.v is not None:
            return self
        return self._replace(v=self.k[..., : options["value_size"]], v_scale=self.k_scale)

    def sees_missing_page(self, table: Array, lo: Array, hi: Array) -> Array:
        """Whether a query with these rows of the table [..., M] finds no page for a key in [lo, hi)."""
        pages, size = self.k.shape[:2]
        start = size * jnp.arange(table.shape[-1], dtype=jnp.int32)
        seen = (start < hi[..., None]) & (start + size > lo[..., None]) & (lo < hi)[..., None]
        return (seen & ((table < 0) | (table >= pages))).any(axis=-1)


class Slots(NamedTuple):
    """Head `h` of a token at `offset` starts at `unit * (start + offset + h * head_stride)` in its base."""

    unit: int
    start: int
    head_stride: int


class Rotating(NamedTuple):
    """The operands of `rope_and_append`'s op. It returns the rotated q, and the two bases."""

    q: Any  # [T, N, H]
    k: Any  # [T, K, H]
    v: Any  # [T, K, V]
    cos: Any  # [T, rotated columns]
    sin: Any  # The same, with the sign that the column's partner gets.
    k_base: Any  # Flat.
    v_base: Any  # None if the values lie in `k_base` too.
    k_offsets: Any  # int32 [T]: distinct, or -1 for a token that is not written. See `Slots`.
    v_offsets: Any
    k_scale: Any  # Of a quantized cache: one for each head, or for each of fewer groups.
    v_scale: Any
