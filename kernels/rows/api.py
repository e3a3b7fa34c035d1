"""The public row ops, and the checks of their arguments."""

import dataclasses
import math
import operator
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_spec import Op, View, entry, view
from pallas_spec.descriptors.view import Operand
from pallas_spec.dtypes import require_floats, wide
from pallas_spec.kernels.rows.ops import LAYER_NORM, RMS_NORM, ROPE, ROPE_QKV, SOFTMAX, leading_dims


@entry("eps", "config")
def rms_norm(
    x: Operand,
    scale: Operand | None,
    *,
    eps: float = 1e-6,
    residual: Operand | None = None,
    config: Mapping[str, Any] | None = None,
) -> Any:
    """Returns `x * rsqrt(mean(x ** 2) + eps) * scale` over the last dimension, in float32, rounded once.

    Args:
      x: [..., width], an array or a view.
      scale: [width] of any float dtype, or None.
      eps: Added to the mean square.
      residual: Of the shape of `x`. The sum `x + residual` is normed, and `(normed, sum)` returned.
      config: Fields of the kernel's config, in place of the tuned or the modelled choice.
    """
    return _norm(RMS_NORM, x, residual, eps, config, scale=scale, offset=None)


@entry("eps", "config")
def layer_norm(
    x: Operand,
    scale: Operand | None,
    offset: Operand | None,
    *,
    eps: float = 1e-6,
    residual: Operand | None = None,
    config: Mapping[str, Any] | None = None,
) -> Any:
    """Returns `rms_norm` of `x - mean(x)`, plus `offset`, which is [width] or None."""
    return _norm(LAYER_NORM, x, residual, eps, config, scale=scale, offset=offset)


def _norm(
    op: Op, x: Operand, residual: Operand | None, eps: float, config: Any, **parameters: Operand | None
) -> Any:
    require_floats(op.name, x=x, residual=residual, **parameters)
    if x.ndim == 0:
        raise ValueError(f"{op.name} works over the last dimension, but `x` is a scalar. Pass x[None].")
    for name, parameter in parameters.items():
        if parameter is not None and parameter.shape != x.shape[-1:]:
            raise ValueError(
                f"{op.name}: `{name}` has one value for each of the {x.shape[-1]} columns, but got shape "
                f"{parameter.shape}. Reshape it, or use vmap for one {name} per group."
            )
    if residual is not None and residual.shape != x.shape:
        raise ValueError(
            f"{op.name}: `residual` has the shape of `x`, {x.shape}, but got {residual.shape}. "
            f"Use broadcast_to."
        )
    if not 0 <= eps < math.inf:
        raise ValueError(f"{op.name}: `eps` is finite and not negative, but got {eps}. The default is 1e-6.")
    leading = leading_dims(x, residual)
    normed, total = op(x, residual, *parameters.values(), eps=float(eps), leading=leading, config=config)
    return normed if residual is None else (normed, total)


@entry("axis", "config")
def softmax(x: Operand, axis: int = -1, *, config: Mapping[str, Any] | None = None) -> jax.Array:
    """Returns `jax.nn.softmax` along one axis of an array or a view, in float32, rounded to x's dtype."""
    require_floats("softmax", x=x)
    if not hasattr(axis, "__index__"):
        raise TypeError(f"softmax: `axis` is one integer, but got {axis!r}. Reshape to merge several axes.")
    if not -x.ndim <= axis < x.ndim:
        raise IndexError(f"softmax: `axis` names a dimension of shape {x.shape}, but got {axis}.")
    axis = operator.index(axis) % x.ndim
    moved = view(x).transpose(*(d for d in range(x.ndim) if d != axis), axis)
    return jnp.moveaxis(SOFTMAX(moved, leading=leading_dims(moved), config=config), -1, axis)


@entry("theta", "interleaved", "rotary_dim", "kv_heads", "config")
def rope(
    x: Operand,
    positions: Operand,
    *,
    theta: float = 10000.0,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    frequencies: Operand | None = None,
    kv_heads: int | None = None,
    config: Mapping[str, Any] | None = None,
) -> Any:
    """Rotates pair `i` of each head by the float32 angle `position * frequencies[i]`.

    Args:
      x: [..., heads, head_dim], an array or a view.
      positions: Integers or float32, which broadcast to `x.shape[:-2]`.
      theta: Gives the frequencies `theta ** (-2 * i / rotary_dim)`.
      interleaved: Pairs are columns `2i` and `2i + 1`, and otherwise `i` and `i + rotary_dim / 2`.
      rotary_dim: The leading columns that rotate; the rest are copied. By default all, or two per frequency.
      frequencies: float32 [rotary_dim / 2], in radians per position, in place of `theta`.
      kv_heads: `x` is a fused projection: the query heads, then so many key heads and as many value heads.
        Returns `(q, k, v)`, of which the first two are rotated.
      config: Fields of the kernel's config, in place of the tuned or the modelled choice.
    """
    require_floats("rope", x=x, frequencies=frequencies)
    if x.ndim < 3:
        raise ValueError(
            f"rope: `x` is [..., tokens, heads, head_dim], but got shape {x.shape}. "
            f"For one head, pass x[..., None, :]."
        )
    frequencies = checked_frequencies(x, theta, rotary_dim, frequencies)
    positions = checked_positions(x, view(positions))
    leading = max(leading_dims(x, trailing=2), leading_dims(positions, trailing=0))
    options = {"interleaved": bool(interleaved), "leading": leading}
    if kv_heads is None:
        return ROPE(x, positions, frequencies, config=config, **options)
    return ROPE_QKV(x, positions, frequencies, config=config, kv_heads=_kv_heads(x, kv_heads), **options)


def _kv_heads(x: Operand, kv_heads: int) -> int:
    if isinstance(kv_heads, bool) or not hasattr(kv_heads, "__index__"):
        raise TypeError(f"rope: `kv_heads` counts the key heads, but got {kv_heads!r}. Pass an integer.")
    kv_heads, heads = operator.index(kv_heads), x.shape[-2]
    if not 0 < 3 * kv_heads <= heads or heads % kv_heads:
        raise ValueError(
            f"rope: a fused projection has `kv_heads` key heads, as many value heads, and before them a "
            f"multiple of that many query heads, but got kv_heads={kv_heads} for {heads} heads in all. "
            f"Reshape `x` to [..., query_heads + 2 * kv_heads, head_dim]."
        )
    return kv_heads


def _require_precision(name: str, x: Operand) -> None:
    if x.dtype == jnp.bool_ or (jnp.issubdtype(x.dtype, jnp.inexact) and wide(x.dtype) != x.dtype):
        raise TypeError(
            f"rope: angles need `{name}` in float32, but got {x.dtype}, whose rounding error grows with "
            f"the position. Compute them in float32."
        )


def checked_frequencies(x: Operand, theta: float, rotary_dim: int | None, given: Operand | None) -> Operand:
    if rotary_dim is None:
        rotary_dim = x.shape[-1] if given is None else 2 * given.size
    if not isinstance(rotary_dim, int) or rotary_dim % 2 or not 0 <= rotary_dim <= x.shape[-1]:
        raise ValueError(
            f"rope rotates an even number of columns, at most the head's {x.shape[-1]}, but got "
            f"{rotary_dim!r}. Set `rotary_dim`, or give one frequency for each pair."
        )
    if given is None:
        if not 0 < theta < math.inf:
            raise ValueError(f"rope: `theta` is positive and finite, but got {theta}. The default is 10000.")
        return jnp.asarray(float(theta) ** -(np.arange(0, rotary_dim, 2) / max(rotary_dim, 1)), wide(x.dtype))
    _require_precision("frequencies", given)
    if given.shape != (rotary_dim // 2,):
        raise ValueError(
            f"rope: `frequencies` has one value for each of the {rotary_dim // 2} pairs, but got shape "
            f"{given.shape}. Pass a vector, and leave `rotary_dim` out."
        )
    return given


def checked_positions(x: Operand, positions: View) -> View:
    _require_precision("positions", positions)
    tokens = x.shape[:-2]
    extents = zip(positions.shape[::-1], tokens[::-1], strict=False)
    if positions.ndim > len(tokens) or any(have not in (1, want) for have, want in extents):
        raise ValueError(
            f"rope: `positions` must broadcast to the tokens of `x`, {tokens}, but got {positions.shape}. "
            f"Heads come after tokens: transpose `x` if they do not."
        )
    if positions.dtype.itemsize != 4:
        positions = dataclasses.replace(positions, base=positions.base.astype(wide(x.dtype)))
    return positions.broadcast_to(tokens)
