"""The row ops in plain JAX. With the option `over`, a row is split over those mesh axes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_spec.dispatch.across import Entry
from pallas_spec.dtypes import wide

LOWEST = float(jnp.finfo(jnp.float32).min)  # A running maximum starts here, so that -inf gives 0 and not NaN.
PEAK = 0.75  # Only one probability of a row can be above this, however they are rounded.

type NormResults = tuple[Array, *tuple[Array | None, ...]]


def row_sum(x: Array, over: Entry) -> Array:
    return lax.psum(x.sum(-1, keepdims=True), over)


def _row_mean(x: Array, over: Entry = (), **_: object) -> Array:
    return row_sum(x, over) / (x.shape[-1] * lax.axis_size(over)) if over else x.mean(-1, keepdims=True)


def norm(
    x: Array, residual: Array | None, scale: Array | None, offset: Array | None, **options: Any
) -> NormResults:
    """Returns the normed rows, and `x + residual` if there is a residual."""
    total = x if residual is None else x + residual
    values = total.astype(wide(total.dtype))
    if residual is not None:  # XLA may otherwise norm the sum before it is rounded.
        values = lax.reduce_precision(values, jnp.finfo(values.dtype).nexp, jnp.finfo(total.dtype).nmant)
    if options["centred"]:
        values -= _row_mean(values, **options)
    values *= lax.rsqrt(_row_mean(jnp.square(values), **options) + options["eps"])
    values = values if scale is None else values * jnp.broadcast_to(scale.astype(values.dtype), x.shape)
    values = values if offset is None else values + jnp.broadcast_to(offset.astype(values.dtype), x.shape)
    return values.astype(x.dtype), None if residual is None else total


def norm_backward(
    x: Array, scale: Array | None, d_normed: Array, d_total: Array | None, sums: Sequence[str], **options: Any
) -> NormResults:
    """Returns dx, and those of d_scale and d_offset that `sums` names."""
    values = x.astype(wide(x.dtype))
    ones = jnp.ones_like(values, shape=x.shape[-1:])
    normed = lambda x, scale, offset: norm(x, None, scale, offset, **options)[0]
    pullback = jax.vjp(normed, values, ones if scale is None else scale.astype(ones.dtype), ones)[1]
    dx, d_scale, d_offset = pullback(d_normed.astype(values.dtype))
    dx = (dx if d_total is None else dx + d_total).astype(x.dtype)
    return dx, d_scale if "d_scale" in sums else None, d_offset if "d_offset" in sums else None


def softmax(x: Array, over: Entry = (), **_: object) -> Array:
    values = x.astype(wide(x.dtype))
    top = lax.pmax(lax.stop_gradient(values).max(-1, keepdims=True, initial=-jnp.inf), over)
    terms = jnp.exp(values - top)
    return (terms / row_sum(terms, over)).astype(x.dtype)


def terms_about_peak(y: Array, dy: Array) -> list[Array]:
    """Splits off a probability near 1. The first term then sums to its `dy` exactly, or to 0 without one."""
    peak = jnp.where(y > PEAK, 1.0, 0.0).astype(y.dtype)
    return [peak * dy, (y - peak) * dy, y - peak]


def mean_beyond_peak(at_peak: Array, weighted: Array, mass: Array) -> Array:
    """Returns the mean of `dy` less `at_peak`, from those terms' sums. A rounded `y` does not sum to 1."""
    return (weighted - at_peak * mass) / jnp.where(mass < 0.5, 1 + mass, mass)


def softmax_backward(y: Array, dy: Array, *, from_logits: bool, over: Entry = (), **_: object) -> Array:
    """Returns dx. With `from_logits`, `y` is softmax's input and not its result."""
    if from_logits:
        return jax.vjp(lambda x: softmax(x, over), y)[1](dy)[0]
    p, dp = y.astype(wide(y.dtype)), dy.astype(wide(y.dtype))
    if over:  # Keeping a peak apart would send three sums between devices, in place of one.
        return (p * (dp - row_sum(p * dp, over))).astype(y.dtype)
    at_peak, *others = (term.sum(-1, keepdims=True) for term in terms_about_peak(p, dp))
    return (p * (dp - at_peak - mean_beyond_peak(at_peak, *others))).astype(y.dtype)


def rope(x: Array, positions: Array, frequencies: Array, *, interleaved: bool, **_: object) -> Array:
    dtype, pairs = wide(x.dtype), len(frequencies)
    frequencies = frequencies.astype(dtype).reshape(*[1] * (x.ndim - 1), pairs)
    angles = positions.astype(dtype)[..., None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    split, axis = ((pairs, 2), -1) if interleaved else ((2, pairs), -2)
    rotary = x[..., : 2 * pairs].astype(dtype)
    a, b = jnp.unstack(rotary.reshape(*x.shape[:-1], *split), axis=axis)
    rotated = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis).reshape(rotary.shape)
    return jnp.concatenate([rotated.astype(x.dtype), x[..., 2 * pairs :]], -1)


def rope_qkv(x: Array, *factors: Array, kv_heads: int, **options: Any) -> tuple[Array, Array, Array]:
    """Splits a fused projection, and rotates its queries and keys."""
    q, k, v = lax.split(x, (x.shape[-2] - 2 * kv_heads, kv_heads, kv_heads), x.ndim - 2)
    return rope(q, *factors, **options), rope(k, *factors, **options), v


def rope_joined(q: Array, k: Array, v: Array, *factors: Array, **options: Any) -> Array:
    """Rotates `q` and `k`, and joins all three. With negated frequencies, that undoes `rope_qkv`."""
    return jnp.concatenate([rope(q, *factors, **options), rope(k, *factors, **options), v], -2)
