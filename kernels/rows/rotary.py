"""`rope`: rotary position embeddings."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_spec import Context, Op, View, entry, view
from pallas_spec.descriptors.view import Operand, materialize
from pallas_spec.dtypes import require_floats, wide
from pallas_spec.kernels.rows.mosaic_sm80 import rope as rotary_kernel
from pallas_spec.kernels.rows.problem import leading_dims, row_axes


@entry("theta", "interleaved", "rotary_dim", "config")
def rope(
    x: Operand,
    positions: Operand,
    *,
    theta: float = 10000.0,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    frequencies: Operand | None = None,
    config: Mapping[str, Any] | None = None,
) -> jax.Array:
    """Rotates pair `i` of each head by the float32 angle `position * frequencies[i]`.

    Args:
      x: [..., heads, head_dim], an array or a view.
      positions: Integers or float32, which broadcast to `x.shape[:-2]`.
      theta: Gives the frequencies `theta ** (-2 * i / rotary_dim)`.
      interleaved: Pairs are columns `2i` and `2i + 1`, and otherwise `i` and `i + rotary_dim / 2`.
      rotary_dim: The leading columns that rotate; the rest are copied. By default all, or two per frequency.
      frequencies: float32 [rotary_dim / 2], in radians per position, in place of `theta`.
      config: Fields of the kernel's config, in place of the tuned or the modelled choice.
    """
    require_floats("rope", x=x, frequencies=frequencies)
    if x.ndim < 3:
        raise ValueError(
            f"rope: `x` is [..., tokens, heads, head_dim], but got shape {x.shape}. "
            f"For one head, pass x[..., None, :]."
        )
    frequencies = _frequencies(x, theta, rotary_dim, frequencies)
    positions = _positions(x, view(positions))
    leading = max(leading_dims(x, trailing=2), leading_dims(positions, trailing=0))
    options = {"interleaved": bool(interleaved), "inverse": False, "leading": leading}
    return ROPE(x, positions, frequencies, config=config, **options)


def _require_fine(name: str, x: Operand) -> None:
    if x.dtype == jnp.bool_ or (jnp.issubdtype(x.dtype, jnp.inexact) and wide(x.dtype) != x.dtype):
        raise TypeError(
            f"rope: angles need `{name}` in float32, but got {x.dtype}, whose rounding error grows with "
            f"the position. Compute them in float32."
        )


def _frequencies(x: Operand, theta: float, rotary_dim: int | None, given: Operand | None) -> Operand:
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
    _require_fine("frequencies", given)
    if given.shape != (rotary_dim // 2,):
        raise ValueError(
            f"rope: `frequencies` has one value for each of the {rotary_dim // 2} pairs, but got shape "
            f"{given.shape}. Pass a vector, and leave `rotary_dim` out."
        )
    return given


def _positions(x: Operand, positions: View) -> View:
    _require_fine("positions", positions)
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


def _reference(
    x: jax.Array, positions: jax.Array, frequencies: jax.Array, *, interleaved: bool, inverse: bool, **_: Any
) -> jax.Array:
    dtype, pairs = wide(x.dtype), len(frequencies)
    angles = positions.astype(dtype)[..., None, None] * frequencies.astype(dtype).reshape(
        *[1] * (x.ndim - 1), pairs
    )
    cos, sin = jnp.cos(angles), -jnp.sin(angles) if inverse else jnp.sin(angles)
    turning, axis = x[..., : 2 * pairs].astype(dtype), -1 if interleaved else -2
    a, b = jnp.unstack(
        turning.reshape(*x.shape[:-1], *((pairs, 2) if interleaved else (2, pairs))), axis=axis
    )
    turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis).reshape(turning.shape)
    return jnp.concatenate([turned.astype(x.dtype), x[..., 2 * pairs :]], -1)


def _forward(context: Context, x: View, positions: View, frequencies: View) -> tuple[Any, Any]:
    return context.launch(x, positions, frequencies), (
        x if context.wanted.positions or context.wanted.frequencies else None,
        positions,
        frequencies,
    )


def _backward(context: Context, saved: Any, dy: jax.Array) -> Sequence[Any]:
    """Rotates back. XLA finds the gradients of learned frequencies or positions."""
    x, *factors = saved
    dx = ROPE(dy, *factors, **{**context.options, "inverse": not context.options["inverse"]})
    if x is None:
        return dx, None, None
    of_factors = lambda *factors: _reference(x.materialize(), *factors, **context.options)
    return dx, *jax.vjp(of_factors, *map(materialize, factors))[1](dy)


ROPE = Op(
    name="rope",
    reference=_reference,
    axes=row_axes("x: ... heads _width, positions: ..., frequencies: _pairs -> ... heads _width"),
    bucketed=("rows",),
    untuned=("leading", "inverse"),
    kernels=[rotary_kernel.KERNEL],
    forward=_forward,
    backward=_backward,
)
