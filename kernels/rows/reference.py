"""The row ops in plain JAX."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_spec.dtypes import wide


def norm_reference(x: Any, residual: Any, scale: Any, offset: Any, *, eps: float, centred: bool) -> Any:
    total = x if residual is None else x + residual
    values = total.astype(wide(total.dtype))
    if residual is not None:  # XLA may otherwise norm the sum before it is rounded.
        values = lax.reduce_precision(values, jnp.finfo(values.dtype).nexp, jnp.finfo(total.dtype).nmant)
    if centred:
        values -= values.mean(-1, keepdims=True)
    values *= lax.rsqrt(jnp.square(values).mean(-1, keepdims=True) + eps)
    values = values if scale is None else values * jnp.broadcast_to(scale.astype(values.dtype), x.shape)
    values = values if offset is None else values + jnp.broadcast_to(offset.astype(values.dtype), x.shape)
    return values.astype(x.dtype), None if residual is None else total


def norm_gradient_reference(
    x: Any, scale: Any, d_normed: Any, d_total: Any, *, eps: float, centred: bool, sums: Sequence[str]
) -> Any:
    values = x.astype(wide(x.dtype))
    ones = jnp.ones_like(values, shape=x.shape[-1:])
    norm = lambda x, scale, offset: norm_reference(x, None, scale, offset, eps=eps, centred=centred)[0]
    pullback = jax.vjp(norm, values, ones if scale is None else scale.astype(ones.dtype), ones)[1]
    dx, d_scale, d_offset = pullback(d_normed.astype(values.dtype))
    dx = dx if d_total is None else dx + d_total
    return (
        dx.astype(x.dtype),
        d_scale if "d_scale" in sums else None,
        d_offset if "d_offset" in sums else None,
    )


def softmax_reference(x: jax.Array, **_: Any) -> jax.Array:
    return jax.nn.softmax(x.astype(wide(x.dtype))).astype(x.dtype)


def softmax_gradient_reference(y: jax.Array, dy: jax.Array, **_: Any) -> jax.Array:
    p, slope = y.astype(wide(y.dtype)), dy.astype(wide(y.dtype))
    mean = (p * slope).sum(-1, keepdims=True) / p.sum(-1, keepdims=True)
    return (p * (slope - mean)).astype(y.dtype)


def rope_reference(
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
