"""Attention's two products in plain JAX, with gradients that keep NaN from crossing a mask's zeros."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike

from pallas_spec import dtypes, settings


def finite_part(x: Array) -> Array:
    """Zeroes what is not finite. A matmul would spread NaN through a weight of 0."""
    return jnp.where(jnp.isfinite(x), x, 0)


def grouped(x: Array, kv_heads: int) -> Array:
    """[B, N, ...] as [B, K, G, ...], where N may be 1. With the two merged, XLA would not fuse a softmax."""
    heads = (1, 1) if x.shape[1] == 1 else (kv_heads, x.shape[1] // kv_heads)
    return x.reshape(x.shape[0], *heads, *x.shape[2:])


def by_token(x: Array) -> Array:
    """[B, K, G, T, _] as [B, T, N, _]."""
    return lax.collapse(x, 1, 3).swapaxes(1, 2)


def scores(q: Array, k: Array) -> Array:
    """Q Kᵀ as [B, K, G, T, S]. As in `jax.nn`, its gradient rounds dS for a GPU's bfloat16 tensor cores."""
    device = settings.current().device
    narrow = q.dtype == jnp.bfloat16 and (device is None or device.capability[0] >= 8)
    precision = lax.DotAlgorithmPreset.BF16_BF16_F32 if narrow else None
    return _product(grouped(q.swapaxes(1, 2), k.shape[2]), k, 3, precision, dtypes.wide(q.dtype))


def weighted(dtype: DTypeLike, probs: Array, v: Array) -> Array:
    """P V as [B, T, N, V]."""
    return by_token(_product(probs, v, 1, None, dtype))


def _product(x: Array, kv: Array, axis: int, precision: Any, dtype: DTypeLike) -> Array:
    """Contracts x [B, K, G, T, _] with an axis of K or V. A GQA group's heads are rows of one matrix."""
    product = lax.dot_general(lax.collapse(x, 2, 4), kv, (([3], [axis]), ([0, 1], [0, 2])), precision, dtype)
    return product.reshape(*x.shape[:4], product.shape[3])


masked_scores = jax.custom_jvp(scores)
masked_scores.defjvps(
    lambda dq, _, q, k: scores(dq, finite_part(k)), lambda dk, _, q, k: scores(finite_part(q), dk)
)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def masked_weighted(dtype: DTypeLike, probs: Array, v: Array) -> Array:
    """`weighted` for a finite V. Only the finite part of the cotangent reaches dV."""
    return weighted(dtype, probs, v)


@masked_weighted.defjvp
def _(dtype: DTypeLike, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (probs, v), (dprobs, dv) = primals, tangents
    tangent = weighted(dtype, dprobs, v) + _finite_cotangent_p.bind(weighted(dtype, probs, dv))
    return masked_weighted(dtype, probs, v), tangent


_finite_cotangent_p = Primitive("finite_cotangent")
_finite_cotangent_p.def_impl(lambda x: x)
_finite_cotangent_p.def_abstract_eval(lambda x: x)
ad.deflinear2(_finite_cotangent_p, lambda cotangent, _: [finite_part(cotangent)])
batching.defvectorized(_finite_cotangent_p)
mlir.register_lowering(_finite_cotangent_p, lambda _, x: [x])
