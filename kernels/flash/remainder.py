"""A byte for each element of attention's output that holds what rounding it to 16 bits lost.

The backward subtracts delta = sum(out * dout) from each dout @ v. Where one key takes nearly all the weight,
the two nearly cancel, and the output's rounding would be most of what is left. The output then rounds to that
key's value, and the remainder shrinks with the other keys' weight, so it is stored in block floating point.

An int32 word holds four remainders as signed 7-bit steps, and above them a shared 4-bit range. A *level* is a
float32's exponent and first mantissa bit, so two make an octave. The range counts the levels down from half a
bfloat16 ulp of the largest of the four outputs. At the lowest, a step is about a float32 ulp.
Column `32 g + 8 b + c` is field b of word `8 g + c`, so that a thread of a wgmma packs its own registers,
and four threads store a whole sector.
"""

import functools
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
from jax import Array, lax

GROUP, WORDS = 32, 8  # Columns, and the words that they take.
FIELD_BITS, STEPS, LEVELS = 7, 63, 15
LEVEL_SHIFT = 22
HALF_ULP = 16  # In levels below a bfloat16.
LEAST_LEVEL = 64  # Smaller outputs count as this large, so that a step never underflows.
ROUNDER = 1.5 * 2.0**23  # Adding it leaves the nearest integer in the low bits.


def words(width: int) -> int:
    """The number of words for a head of this size."""
    return -(-width // GROUP) * WORDS


def encode(wide: Sequence[Array], rounded: Sequence[Array]) -> Array:
    """Packs up to four float32 arrays, given before and after their rounding, into one of words."""
    lost = [x - y for x, y in zip(wide, rounded)]
    ceiling, largest = _ceiling(rounded), _largest(lost)
    below = jnp.minimum(jnp.maximum(ceiling - 1 - _level(largest), 0), LEVELS)
    per_step, word = STEPS / _value(ceiling - below), below << 4 * FIELD_BITS
    for field, x in enumerate(lost):
        word |= (_bits(x * per_step + ROUNDER) & (1 << FIELD_BITS) - 1) << field * FIELD_BITS
    return jnp.where(largest <= _value(ceiling), word, 0)  # Subnormal float16 can lose more.


def pack(wide: Array, out: Array) -> Array:
    """The words of [..., width] in plain JAX."""
    return lax.collapse(encode(_fields(wide), _fields(_widened(out))), wide.ndim - 1)


def delta(out: Array, packed: Array | None, dout: Array) -> Array:
    """sum(out * dout) over the last dimension, in float32 or wider, with the remainder if there is one."""
    wide = jnp.promote_types(out.dtype, jnp.float32)
    if packed is None:
        return (out.astype(wide) * dout.astype(wide)).sum(axis=-1)
    rounded = [_widened(x) for x in _fields(out)]
    packed = packed.reshape(rounded[0].shape)
    step = _value(_ceiling(rounded) - (packed >> 4 * FIELD_BITS & LEVELS)) * (1 / STEPS)
    terms = []
    for field, (x, cotangent) in enumerate(zip(rounded, _fields(dout))):
        steps = packed << 32 - (field + 1) * FIELD_BITS >> 32 - FIELD_BITS
        terms.append((x.astype(wide) + steps * step) * cotangent.astype(wide))
    return functools.reduce(jnp.add, terms).sum(axis=(-2, -1))


def _ceiling(rounded: Iterable[Array]) -> Array:
    """A level that none of these outputs lost more than."""
    return jnp.maximum(_level(_largest(rounded)) & ~1, LEAST_LEVEL) - HALF_ULP


def _largest(xs: Iterable[Array]) -> Array:
    return functools.reduce(jnp.maximum, map(jnp.abs, xs))


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _level(x: Array) -> Array:
    return _bits(x) >> LEVEL_SHIFT & 0x1FF


def _value(level: Array) -> Array:
    return lax.bitcast_convert_type(level << LEVEL_SHIFT, jnp.float32)


def _fields(x: Array) -> Sequence[Array]:
    """[..., width] as four arrays [..., g, c]."""
    *leading, width = x.shape
    padded = jnp.pad(x, [(0, 0)] * len(leading) + [(0, -width % GROUP)])
    return jnp.unstack(padded.reshape(*leading, words(width) // WORDS, 4, WORDS), axis=-2)


def _widened(out: Array) -> Array:
    """As float32. XLA would drop a plain cast to 16 bits and back."""
    return lax.reduce_precision(out.astype(jnp.float32), 8, min(jnp.finfo(out.dtype).nmant, 23))
