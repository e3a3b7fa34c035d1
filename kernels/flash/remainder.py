"""A byte for each element of attention's output that holds what rounding it to 16 bits lost.

The backward subtracts delta = sum(out * dout) from each dout @ v. Where one key takes nearly all the weight,
the two nearly cancel, and the output's rounding would be most of what is left. The output then rounds to that
key's value, and the remainder shrinks with the other keys' weight. So a byte counts 127ths of the smaller of
two bounds: its row's largest remainder, and half a bfloat16 ulp of its own output.

Column `32 g + 8 b + c` is byte b of the int32 word `8 g + c`, so that a thread of a wgmma packs its own
registers, and four threads store a whole sector.
"""

import jax.numpy as jnp
from jax import Array, lax

from pallas_spec import dtypes

GROUP, WORDS = 32, 8  # Columns, and the words that they take.
LEVELS = 127
EXPONENT = 0x7F800000  # Of a float32.
# Less a value's exponent bits, these are the bits of the levels in half its ulp: 127 * 2**8 for a value of 1.
PER_HALF_ULP = 0x46FE0000 + 0x3F800000 - 2**32
NEGLIGIBLE = 1e-30  # A row whose remainders are smaller keeps none, as dividing by them could overflow.
ROUNDER = 1.5 * 2.0**23  # Adding it leaves the nearest integer in the low bits.


def words(width: int) -> int:
    """The number of words for a head of this size."""
    return -(-width // GROUP) * WORDS


def scale_of(largest: Array) -> tuple[Array, Array]:
    """The scale for a row's largest remainder, which is 0 if that is NaN, and its reciprocal."""
    kept = largest > NEGLIGIBLE
    return jnp.where(kept, largest * (1 / LEVELS), 0.0), jnp.where(kept, LEVELS / largest, 0.0)


def encode(lost: Array, rounded: Array, reciprocal: Array) -> Array:
    """Signed bytes, each in an int32, from float32 remainders, their outputs and their rows' reciprocal."""
    own = lax.bitcast_convert_type(PER_HALF_ULP - (_bits(rounded) & EXPONENT), jnp.float32)
    return _bits(lost * jnp.maximum(own, reciprocal) + ROUNDER) & 0xFF


def decode(packed: Array, place: Array | int, rounded: Array, scale: Array) -> Array:
    """The remainders in the bytes at bit `place`, given their float32 outputs and their rows' scale."""
    own = lax.bitcast_convert_type(_bits(rounded) & EXPONENT, jnp.float32) * (2.0**-8 / LEVELS)
    return (packed << (24 - place) >> 24).astype(jnp.float32) * jnp.minimum(own, scale)


def pack(wide: Array, out: Array) -> tuple[Array, Array]:
    """The words [B, T, N, words] and the scales [B, N, T] in plain JAX."""
    rounded = _widened(out)
    lost = wide - rounded
    scale, reciprocal = scale_of(jnp.abs(lost).max(axis=3, initial=0))
    groups = _grouped(encode(lost, rounded, reciprocal[..., None])) << _places()
    return lax.collapse(groups.sum(axis=-2, dtype=jnp.int32), 3), scale.swapaxes(1, 2)


def delta(out: Array, packed: Array | None, scale: Array | None, dout: Array) -> Array:
    """sum(out * dout) as [B, N, T], with any remainder. In the shape of the groups, XLA makes it one pass."""
    wide = dtypes.wide(out.dtype)
    if packed is None or scale is None:
        return (out.astype(wide) * dout.astype(wide)).sum(axis=3).swapaxes(1, 2)
    rounded = _widened(_grouped(out))
    packed, scale = packed.reshape(*rounded.shape[:-2], 1, WORDS), scale.swapaxes(1, 2)[..., None, None, None]
    exact = rounded.astype(wide) + decode(packed, _places(), rounded, scale)
    return (exact * _grouped(dout).astype(wide)).sum(axis=(3, 4, 5)).swapaxes(1, 2)


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _grouped(x: Array) -> Array:
    """[..., width] as [..., g, b, c]."""
    *leading, width = x.shape
    padded = jnp.pad(x, [(0, 0)] * len(leading) + [(0, -width % GROUP)])
    return padded.reshape(*leading, words(width) // WORDS, 4, WORDS)


def _widened(out: Array) -> Array:
    """Casts to float32. XLA would drop a plain cast to 16 bits and back."""
    return lax.reduce_precision(out.astype(jnp.float32), 8, min(jnp.finfo(out.dtype).nmant, 23))


def _places() -> Array:
    return 8 * lax.broadcasted_iota(jnp.int32, (4, 1), 0)
