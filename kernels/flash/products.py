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


def precisions(dtype: DTypeLike) -> tuple[Any, Any]:
    """Those of the two products, as they are now: JAX traces the rules below after the caller's contexts end.

    As in `jax.nn`, the gradient of the first rounds dS for a GPU's bfloat16 tensor cores.
    """
    now = settings.current()
    given = now.precision or lax.Precision.DEFAULT
    narrow = dtype == jnp.bfloat16 and (now.device is None or now.device.capability[0] >= 8)
    return lax.DotAlgorithmPreset.BF16_BF16_F32 if narrow else given, given


def scores(precision: Any, q: Array, k: Array) -> Array:
    """Q Kᵀ as [B, K, G, T, S]."""
    return _product(grouped(q.swapaxes(1, 2), k.shape[2]), k, 3, precision, dtypes.wide(q.dtype))


def weighted(precision: Any, dtype: DTypeLike, probs: Array, v: Array) -> Array:
    """P V as [B, T, N, V]."""
    return by_token(_product(probs, v, 1, precision, dtype))


def _product(x: Array, kv: Array, axis: int, precision: Any, dtype: DTypeLike) -> Array:
    """Contracts x [B, K, G, T, _] with an axis of K or V. A GQA group's heads are rows of one matrix."""
    product = lax.dot_general(lax.collapse(x, 2, 4), kv, (([3], [axis]), ([0, 1], [0, 2])), precision, dtype)
    return product.reshape(*x.shape[:4], product.shape[3])


masked_scores = jax.custom_jvp(scores, nondiff_argnums=(0,))
masked_weighted = jax.custom_jvp(weighted, nondiff_argnums=(0, 1))


@masked_scores.defjvp
def _(precision: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (q, k), (dq, dk) = primals, tangents
    tangent = scores(precision, dq, finite_part(k)) + scores(precision, finite_part(q), dk)
    return masked_scores(precision, q, k), tangent


@masked_weighted.defjvp
def _(precision: Any, dtype: DTypeLike, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """V is finite. Only the finite part of the cotangent reaches dV."""
    (probs, v), (dprobs, dv), product = primals, tangents, functools.partial(weighted, precision, dtype)
    tangent = product(dprobs, v) + _finite_cotangent_p.bind(product(probs, dv))
    return masked_weighted(precision, dtype, probs, v), tangent


_finite_cotangent_p = Primitive("finite_cotangent")
_finite_cotangent_p.def_impl(lambda x: x)
_finite_cotangent_p.def_abstract_eval(lambda x: x)
ad.deflinear2(_finite_cotangent_p, lambda cotangent, _: [finite_part(cotangent)])
batching.defvectorized(_finite_cotangent_p)
mlir.register_lowering(_finite_cotangent_p, lambda _, x: [x])
