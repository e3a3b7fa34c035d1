"""Attention's dropout mask, which every backend computes from two seeds and never stores.

Each query and each key gets a random odd 32-bit *word*, a hash of its position. A weight is kept where the
product of the two words, modulo 2³², exceeds a threshold. That is one multiply and one compare for each
score, in any layout. Odd words form a group under this product, so with random words any three weights are
independent. Four on the corners of a rectangle are related only through low bits, which the compare ignores.

The ops take `seeds`, uint32 [B, N, 2]: one for a head's queries, and one for its keys. The heads of a batch
entry share the second, so that a tile may mix the heads of a GQA group.

With M the mask, and the softmax and its logsumexp as without dropout:

    O = gain * (M * P) V        dV = gain * (M * P)ᵀ dO        dS = P * (gain * M * (dO Vᵀ) - delta)

With `scaled_values`, V already holds a part of the gain, and leaves a power of two. Where one key takes
nearly all the weight, O then rounds to an exact multiple of its value, as `remainder` needs. dV is still the
gradient of the unscaled V.

delta is still sum(O * dO). A kernel may hash words itself, or load them from the result of `words`. Loading
is cheaper for a tile's columns, since a thread uses each column's word for only two rows.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_spec.kernels.flash.masks import Block

# 2³² over the golden ratio. Its first n multiples stay over 2³⁰ / n apart, so no two heads share a counter.
_GOLDEN = np.uint32(0x9E3779B9)


class Dropout(NamedTuple):
    """A dropout rate as the kernels use it."""

    threshold: int
    gain: float  # For O and dS: the whole gain, or with the option `scaled_values` the power of two above it.
    value_gain: float  # For dV: 1 / (1 - rate), or 0 if everything is dropped.

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Dropout | None":
        if not (rate := options.get("dropout_rate")):
            return None
        whole = 1 / (1 - rate) if rate < 1 else 0.0
        gain = 2.0 ** math.ceil(math.log2(whole)) if whole and options.get("scaled_values") else whole
        return cls(min(round(rate * 2**31) * 2, 2**32 - 1), gain, whole)

    @property
    def v_factor(self) -> float:
        """The part of the gain that V already holds."""
        return self.value_gain / self.gain if self.gain else 1

    def keeps(self, query_words: Array, key_words: Array) -> Array:
        """The mask, from words that broadcast against each other."""
        return query_words * key_words > np.uint32(self.threshold)

    def keeps_in(self, block: Block, query_words: Array, key_words: Array) -> Array:
        """A block of the mask, [B, N, rows, columns], from the results of `words`."""
        return self.keeps(block.rows(query_words, 2)[..., None], block.columns(key_words, 2)[:, :, None])


def seeds_of(key: Array, batch: int, heads: int, shared: bool) -> Array:
    """The `seeds` operand. No seed depends on the sizes. If `shared`, all heads and entries get one mask."""
    index = lambda d: jnp.uint32(0) if shared else lax.broadcasted_iota(jnp.uint32, (batch, heads, 2), d)
    of_entry = _hash(jax.random.bits(key, (2,), jnp.uint32) + index(0) * _GOLDEN)
    return jnp.broadcast_to(of_entry + index(1) * np.array([_GOLDEN, 0], np.uint32), (batch, heads, 2))


def from_position(seeds: Array, query: Array | int, key: Array | int) -> Array:
    """The seeds with which query 0 and key 0 get the words of that query and that key."""
    return seeds + jnp.stack([query, key]).astype(jnp.uint32) * np.array([1, _GOLDEN], np.uint32)


def query_words(seed: Array, position: Array) -> Array:
    """Elementwise, for `seed = seeds[b, n, 0]`."""
    return _hash(seed + position.astype(jnp.uint32)) | np.uint32(1)


def key_words(seed: Array, position: Array) -> Array:
    """Elementwise, for `seed = seeds[b, n, 1]`. Its counter has another step than the queries'."""
    return _hash(seed + position.astype(jnp.uint32) * _GOLDEN) | np.uint32(1)


def words(seeds: Array, queries: int, keys: int) -> tuple[Array, Array]:
    """The words of so many queries and keys: uint32 [B, N, queries] and [B, N, keys]."""
    positions = lambda count: lax.broadcasted_iota(jnp.uint32, (1, 1, count), 2)
    return query_words(seeds[..., :1], positions(queries)), key_words(seeds[..., 1:], positions(keys))


def _hash(x: Array) -> Array:
    """A permutation of uint32: Chris Wellons' lowbias32."""
    x = (x ^ (x >> np.uint32(16))) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> np.uint32(15))) * np.uint32(0x846CA68B)
    return x ^ (x >> np.uint32(16))
