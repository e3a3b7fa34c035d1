"""A small integer for each element of attention's output that holds what rounding it to 16 bits lost.

The backward subtracts delta = sum(out * dout) from each dout @ v. Where one key takes nearly all the weight,
the two nearly cancel, and the output's rounding would be most of what is left. The output then rounds to that
key's value, and the remainder shrinks with the other keys' weight. So the integer counts levels of the
smaller of two bounds: its row's largest remainder, and half a bfloat16 ulp of its own output.

Columns go in groups of 8 int32 words. Column `8 f + c` of a group is field f of its word c, so that a thread
of a wgmma packs its own registers, and four threads store a whole sector.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_spec import dtypes

WORDS = 8  # In a group.
EXPONENT = 0x7F800000  # Of a float32.
NEGLIGIBLE = 1e-30  # A row whose remainders are smaller keeps none, as dividing by them could overflow.
ROUNDER = 1.5 * 2.0**23  # Adding it leaves the nearest integer in the low bits.


class Format(NamedTuple):
    """The fields for one dtype of the output. They must be as precise as its gradients are.

    Attributes:
      group: The columns in a group.
      per_half_ulp: Less a value's exponent bits, these are the bits of `levels` over half its bfloat16 ulp.
    """

    bits: int
    group: int
    levels: int
    per_half_ulp: int

    @classmethod
    def of(cls, dtype: DTypeLike) -> "Format":
        bits = 16 if dtype == jnp.float16 else 8
        levels = 2 ** (bits - 1) - 1
        per_half_ulp = int(np.float32([levels * 2**8, 1]).view(np.int32).sum(dtype=np.int64)) - 2**32
        return cls(bits, 32 // bits * WORDS, levels, per_half_ulp)

    def words(self, width: int) -> int:
        """The number of words for a head of this size."""
        return -(-width // self.group) * WORDS

    def scale_of(self, largest: Array) -> tuple[Array, Array]:
        """The scale for a row's largest remainder, which is 0 if that is NaN, and its reciprocal."""
        kept = largest > NEGLIGIBLE
        return jnp.where(kept, largest * (1 / self.levels), 0.0), jnp.where(kept, self.levels / largest, 0.0)

    def encode(self, lost: Array, rounded: Array, reciprocal: Array) -> Array:
        """Signed fields, each in an int32, from float32 remainders, their outputs and `scale_of`."""
        own = lax.bitcast_convert_type(self.per_half_ulp - (_bits(rounded) & EXPONENT), jnp.float32)
        return _bits(lost * jnp.maximum(own, reciprocal) + ROUNDER) & (2**self.bits - 1)

    def decode(self, packed: Array, place: Array | int, rounded: Array, scale: Array) -> Array:
        """The remainders in the fields at bit `place`, given their float32 outputs and their rows' scale."""
        own = lax.bitcast_convert_type(_bits(rounded) & EXPONENT, jnp.float32) * (2.0**-8 / self.levels)
        top = 32 - self.bits
        return (packed << (top - place) >> top).astype(jnp.float32) * jnp.minimum(own, scale)

    def grouped(self, x: Array) -> Array:
        """[..., width] as [..., group, field, word]."""
        *leading, width = x.shape
        padded = jnp.pad(x, [(0, 0)] * len(leading) + [(0, -width % self.group)])
        return padded.reshape(*leading, self.words(width) // WORDS, self.group // WORDS, WORDS)

    def places(self) -> Array:
        return self.bits * lax.broadcasted_iota(jnp.int32, (self.group // WORDS, 1), 0)


def pack(wide: Array, out: Array) -> tuple[Array, Array]:
    """The words [B, T, N, words] and the scales [B, N, T] in plain JAX."""
    fields, rounded = Format.of(out.dtype), _widened(out)
    lost = wide - rounded
    scale, reciprocal = fields.scale_of(jnp.abs(lost).max(axis=3, initial=0))
    groups = fields.grouped(fields.encode(lost, rounded, reciprocal[..., None])) << fields.places()
    return lax.collapse(groups.sum(axis=-2, dtype=jnp.int32), 3), scale.swapaxes(1, 2)


def delta(out: Array, packed: Array | None, scale: Array | None, dout: Array) -> Array:
    """sum(out * dout) as [B, N, T], with any remainder. In the shape of the groups, XLA makes it one pass."""
    fields, wide = Format.of(out.dtype), dtypes.wide(out.dtype)
    if packed is None or scale is None:
        return (out.astype(wide) * dout.astype(wide)).sum(axis=3).swapaxes(1, 2)
    exact = _exact_groups(out, packed, scale)
    return (exact * fields.grouped(dout).astype(wide)).sum(axis=(3, 4, 5)).swapaxes(1, 2)


def unpack(out: Array, packed: Array, scale: Array) -> Array:
    """Undoes `pack`: the output with its remainder, in float32."""
    return lax.collapse(_exact_groups(out, packed, scale), 3)[..., : out.shape[3]]


def _exact_groups(out: Array, packed: Array, scale: Array) -> Array:
    fields = Format.of(out.dtype)
    rounded = _widened(fields.grouped(out))
    packed, scale = packed.reshape(*rounded.shape[:-2], 1, WORDS), scale.swapaxes(1, 2)[..., None, None, None]
    return rounded.astype(dtypes.wide(out.dtype)) + fields.decode(packed, fields.places(), rounded, scale)


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _widened(out: Array) -> Array:
    """Casts to float32. XLA would drop a plain cast to 16 bits and back."""
    return lax.reduce_precision(out.astype(jnp.float32), 8, min(jnp.finfo(out.dtype).nmant, 23))
