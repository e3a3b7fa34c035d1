"""`quantize`: symmetric quantization, from the largest magnitude in each block."""

import operator
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_spec.descriptors.quantized import Quantized, require_format, saturated, spread
from pallas_spec.descriptors.view import Operand, keeping_sharding, materialize
from pallas_spec.dispatch.autodiff import refusing_gradient
from pallas_spec.dispatch.entry import entry
from pallas_spec.dtypes import require_floats, wide

_NO_GRADIENT = (
    "quantize has no gradient, as rounded values cannot carry one. Quantize frozen weights outside the "
    "differentiated function or under lax.stop_gradient, and pass activations that need a gradient as they "
    "are."
)


@entry("dtype", "block")
def quantize(x: Operand, dtype: DTypeLike, block: Sequence[int | None] | None = None) -> Quantized:
    """Rounds `x` to the nearest values of a narrow format, with each block's largest at the format's end.

    A block that holds NaN or an infinity becomes NaN. Scales are bfloat16 for a bfloat16 `x`, and else
    float32.

    Args:
      x: Floats: an array or a view.
      dtype: int8, int4, float8_e4m3fn or float8_e5m2.
      block: The extents that share one scale, with None for a whole dimension. For a weight [k, n], (None, 1)
        gives a scale for each channel, and (128, 1) one for each group of 128. By default one serves all.
    """
    require_floats("quantize", x=x)
    require_format("quantize", "dtype", dtype)
    extents, values = _checked_block(x.shape, block), materialize(x).astype(wide(x.dtype))
    split = [n for extent, size in zip(x.shape, extents) for n in (extent // size, size)]
    largest = jnp.abs(keeping_sharding(values, split)).max(tuple(range(1, len(split), 2)), initial=0)
    limits = jnp.finfo(dtype) if jnp.issubdtype(dtype, jnp.floating) else jnp.iinfo(dtype)
    stored = jnp.finfo(jnp.bfloat16 if x.dtype == jnp.bfloat16 else largest.dtype)
    room = float(stored.max) * (1 - float(stored.eps))  # A scale that is rounded up must not overflow.
    scale = jnp.maximum(jnp.minimum(largest, room) / float(limits.max), jnp.finfo(jnp.float32).tiny)
    scale = jnp.where(jnp.isfinite(largest), jnp.where(largest == 0, 1, scale), jnp.nan)
    if stored.dtype != scale.dtype:  # XLA would drop a conversion there and back.
        scale = lax.reduce_precision(scale, 8, 7)
    values = saturated(lax.stop_gradient(values / spread(scale, values)), dtype)
    scale = refusing_gradient(lax.stop_gradient(scale), largest.sum(), _NO_GRADIENT)
    return Quantized(values, scale.astype(stored.dtype), None if stored.dtype == x.dtype else x.dtype)


def _checked_block(shape: Sequence[int], block: Sequence[int | None] | None) -> list[int]:
    block = [None] * len(shape) if block is None else block
    if isinstance(block, Sequence) and len(block) == len(shape):
        extents = [max(n, 1) if size is None else operator.index(size) for n, size in zip(shape, block)]
        if all(size > 0 and n % size == 0 for n, size in zip(shape, extents)):
            return extents
    raise ValueError(
        f"quantize: `block` has an extent for each dimension of {tuple(shape)}, which divides it, but got "
        f"{block}. Pass None where a whole dimension shares a scale."
    )
