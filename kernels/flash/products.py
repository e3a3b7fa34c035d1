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


def _product(x: Array, kv: Array, axis: int, precision: Any, dtype: DTypeLike) -> Array:
    """Contracts x [B, K, G, T, _] with an axis of K or V. A GQA group's heads are rows of one matrix."""
    product = lax.dot_general(lax.collapse(x, 2, 4), kv, (([3], [axis]), ([0, 1], [0, 2])), precision, dtype)
    return product.reshape(*x.shape[:4], product.shape[3])


masked_scores = jax.custom_jvp(scores, nondiff_argnums=(0,))


@masked_scores.defjvp
def _(precision: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (q, k), (dq, dk) = primals, tangents
    tangent = scores(precision, dq, finite_part(k)) + scores(precision, finite_part(q), dk)
    return masked_scores(precision, q, k), tangent


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def weighted(precision: Any, dtype: DTypeLike, masked: bool, probs: Array, v: Array) -> Array:
    """P V as [B, T, N, V], with P rounded to the dtype of V. If `masked`, V is finite."""
    return by_token(_product(probs.astype(v.dtype), v, 1, precision, dtype))


@weighted.defjvp
def _(precision: Any, dtype: DTypeLike, masked: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (probs, v), (dprobs, dv) = primals, tangents
    product = lambda p, v, dtype: by_token(_product(p, v, 1, precision, dtype))
    if v.dtype == jnp.float16:  # Under a loss scale, dP would overflow.
        of_probs = product(dprobs, v, dprobs.dtype).astype(dtype)
    else:
        of_probs = product(dprobs.astype(v.dtype), v, dtype)
    of_values = product(probs.astype(v.dtype), dv, dtype)
    of_values = _of_cotangent_p.bind(of_values, part=finite_part) if masked else of_values
    return weighted(precision, dtype, masked, probs, v), of_probs + of_values


def moving_nan(k: Array, v: Array) -> tuple[Array, Array]:
    """Moves what is not finite in V to K as NaN, since the mask selects among the scores.

    In the gradient, dV leaves out a cotangent that is not finite, and takes its NaN from dK.
    """
    rows = jnp.broadcast_to((0 * v).sum(axis=3, keepdims=True), k.shape)
    return k + _of_cotangent_p.bind(rows, part=_nan_part), finite_part(v)


def _nan_part(x: Array) -> Array:
    return jnp.where(jnp.isnan(x), x, 0)


# An identity, whose transpose keeps a `part` of the cotangent.
_of_cotangent_p = Primitive("part_of_cotangent")
_of_cotangent_p.def_impl(lambda x, part: x)
_of_cotangent_p.def_abstract_eval(lambda x, part: x)
ad.deflinear2(_of_cotangent_p, lambda cotangent, _, part: [part(cotangent)])
batching.defvectorized(_of_cotangent_p)
mlir.register_lowering(_of_cotangent_p, lambda _, x, part: [x])
