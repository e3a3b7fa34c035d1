"""A byte for each element of attention's output that holds what rounding it to 16 bits lost.

The backward subtracts delta = sum(out * dout) from each dout @ v. Where one key takes nearly all the weight,
the two nearly cancel, and the output's rounding would be most of what is left.

A byte counts 128ths of the output's last place. Column `32 g + 8 b + c` is byte b of the int32 word
`8 g + c`, so that a thread of a wgmma packs its own registers, and four threads store a whole sector.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

GROUP, WORDS = 32, 8  # Columns, and the words that they take.
LARGEST = 127


def shift(dtype: Any) -> int:
    """The bits of a float32 below a byte's unit."""
    return max(jnp.finfo(jnp.float32).nmant - jnp.finfo(dtype).nmant - 7, 1)


def words(width: int) -> int:
    return -(-width // GROUP) * WORDS


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def lost(wide: Array, rounded: Array, dtype: Any) -> Array:
    """The bytes, each in an int32, for float32 values before and after they were rounded to `dtype`."""
    steps = (_bits(wide) - _bits(rounded) + (1 << shift(dtype) - 1)) >> shift(dtype)
    return jnp.minimum(jnp.maximum(steps, -LARGEST), LARGEST) & 0xFF


def pack(wide: Array, out: Array) -> Array:
    """The words of [..., width] in plain JAX."""
    groups = _grouped(lost(wide, _widened(out), out.dtype)) << _places()
    return lax.collapse(groups.sum(axis=-2, dtype=jnp.int32), wide.ndim - 1)


def delta(out: Array, packed: Array, dout: Array) -> Array:
    """sum(out * dout) in float32, with the remainder. In the shape of the groups, XLA makes it one pass."""
    rounded, dout = _widened(_grouped(out)), _grouped(dout).astype(jnp.float32)
    steps = packed.reshape(*rounded.shape[:-2], 1, WORDS) << (24 - _places()) >> 24
    exact = lax.bitcast_convert_type(_bits(rounded) + (steps << shift(out.dtype)), jnp.float32)
    return (jnp.where(jnp.isfinite(rounded) & (rounded != 0), exact, rounded) * dout).sum(axis=(-3, -2, -1))


def _grouped(x: Array) -> Array:
    """[..., width] as [..., g, b, c]."""
    *leading, width = x.shape
    padded = jnp.pad(x, [(0, 0)] * len(leading) + [(0, -width % GROUP)])
    return padded.reshape(*leading, words(width) // WORDS, 4, WORDS)


def _widened(out: Array) -> Array:
    """XLA would drop a plain cast to 16 bits and back."""
    return lax.reduce_precision(out.astype(jnp.float32), 8, jnp.finfo(out.dtype).nmant)


def _places() -> Array:
    return 8 * lax.broadcasted_iota(jnp.int32, (4, 1), 0)
