"""Attention's two products in plain JAX, with gradients that keep NaN from crossing a mask's zeros.

Heads come first: Q is [B, N, T, H], K and V are [B, K, S, _], and S and P are [B, N, T, S]. XLA then uses one
copy of each operand in both directions, and the guards against NaN fuse into making it.
"""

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


def precisions(dtype: DTypeLike) -> tuple[Any, Any]:
    """Those of the two products, as they are now: JAX traces the rules below after the caller's contexts end.

    As in `jax.nn`, the gradient of the first rounds dS for a GPU's bfloat16 tensor cores.
    """
    now = settings.current()
    given = now.precision or lax.Precision.DEFAULT
    narrow = dtype == jnp.bfloat16 and (now.device is None or now.device.capability[0] >= 8)
    return lax.DotAlgorithmPreset.BF16_BF16_F32 if narrow else given, given


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def scores(precision: Any, masked: bool, q: Array, k: Array) -> Array:
    """Q Kᵀ in float32 or wider. Both may be widened, so that their gradients are not rounded."""
    return _pinned(_product(q, k, 3, precision, dtypes.wide(q.dtype)), k)


@scores.defjvp
def _(precision: Any, masked: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (q, k), (dq, dk) = map(finite_part, primals) if masked else primals, tangents
    product = lambda q, k: _product(q, k, 3, precision, dtypes.wide(q.dtype))
    tangent = product(dq, k) + product(q, dk)
    if k.dtype == jnp.float16 or precision == lax.DotAlgorithmPreset.BF16_BF16_F32:
        narrow = jnp.float16 if k.dtype == jnp.float16 else jnp.bfloat16
        tangent = _guard_p.bind(tangent, forward=None, backward=_ROUNDED[narrow])
    else:
        tangent = _pinned(tangent, k)
    return scores(precision, masked, *primals), tangent


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2, 3))
def weighted(
    precision: Any, dtype: DTypeLike, masked: bool, v_factor: float, probs: Array, v: Array
) -> Array:
    """P V as [B, T, N, V], with P rounded to the dtype of V. If `masked`, V is finite.

    V has been multiplied by `v_factor`, and its derivative is that of V before.
    """
    return _product(_pinned(probs.astype(v.dtype), v), v, 2, precision, dtype).swapaxes(1, 2)


@weighted.defjvp
def _(precision: Any, dtype: DTypeLike, masked: bool, v_factor: float, primals: Any, tangents: Any) -> Any:
    (probs, v), (dprobs, dv) = primals, tangents
    product = lambda p, v, dtype: _product(_pinned(p, v), v, 2, precision, dtype).swapaxes(1, 2)
    if v.dtype == jnp.float16:  # Under a loss scale, dP would overflow.
        of_probs = product(dprobs, v, dprobs.dtype).astype(dtype)
    else:
        of_probs = product(dprobs.astype(v.dtype), v, dtype)
    weights = probs if v_factor == 1 else probs * v_factor
    # The barrier has the product write dV in the layout of V. XLA would transpose it in a pass of its own.
    of_values = product(weights.astype(v.dtype), lax.optimization_barrier(dv), dtype)
    of_values = _guard_p.bind(of_values, forward=None, backward=finite_part) if masked else of_values
    return weighted(precision, dtype, masked, v_factor, probs, v), of_probs + of_values


def _pinned(x: Array, kv: Array) -> Array:
    """Keeps the reshapes of GQA out of the softmax, which XLA would then not fuse."""
    return x if x.shape[1] == kv.shape[1] else lax.optimization_barrier(x)


def _product(x: Array, kv: Array, axis: int, precision: Any, dtype: DTypeLike) -> Array:
    """Contracts x [B, N, T, _] with an axis of K or V. A GQA group's heads are rows of one matrix."""
    rows = x.reshape(*kv.shape[:2], x.shape[1] // kv.shape[1] * x.shape[2], x.shape[3])
    product = lax.dot_general(rows, kv, (([3], [axis]), ([0, 1], [0, 1])), precision, dtype)
    return product.reshape(*x.shape[:3], product.shape[3])


def moving_nan(k: Array, v: Array) -> tuple[Array, Array]:
    """Moves what is not finite in V to K as NaN, since the mask selects among the scores.

    In the gradient, dV leaves out a cotangent that is not finite, and takes its NaN from dK.
    Where the heads have one size this is elementwise, and so takes no pass of its own.
    """
    nans = 0 * v if v.shape == k.shape else jnp.broadcast_to((0 * v).sum(axis=3, keepdims=True), k.shape)
    nans = _guard_p.bind(nans, forward=None, backward=_nan_part)
    return k + nans, _guard_p.bind(v, forward=finite_part, backward=None)


def _nan_part(x: Array) -> Array:
    return jnp.where(jnp.isnan(x), x, 0)


def _rounded(dtype: DTypeLike, ds: Array) -> Array:
    """On a GPU, dS is stored in 16 bits. The kernels and `jax.nn` round it for the tensor cores too."""
    stored = lambda x: lax.optimization_barrier(x.astype(dtype)).astype(x.dtype)
    return lax.platform_dependent(ds, cuda=stored, default=lambda x: x)


_ROUNDED = {x: functools.partial(_rounded, x) for x in (jnp.bfloat16, jnp.float16)}


def _guarded(x: Array, forward: Any, backward: Any) -> Array:
    return forward(x) if forward else x


# JAX takes it for an identity, but it applies `forward` to values and tangents, and `backward` to cotangents.
_guard_p = Primitive("guard")
_guard_p.def_impl(_guarded)
_guard_p.def_abstract_eval(lambda x, **_: x)
ad.deflinear2(_guard_p, lambda x, _, forward, backward: [_guarded(x, backward, forward)])
batching.defvectorized(_guard_p)
mlir.register_lowering(_guard_p, mlir.lower_fun(_guarded, multiple_results=False))
