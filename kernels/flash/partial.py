"""The plain-JAX forms of the ops with the option `partial`, whose keys are only some of each query's.

As the kernels do, the gradients take the softmax and delta from the forward's results for all the keys.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_spec.kernels.common.wide_gradient import through
from pallas_spec.kernels.flash import chunks, dropout, products, reference
from pallas_spec.kernels.flash.masks import Block
from pallas_spec.kernels.flash.operands import Operands


def choosing(whole: Callable[..., Any], partial: Callable[..., Any]) -> Callable[..., Any]:
    """An op's reference from its two forms."""

    def chosen(*operands: Any, **options: Any) -> Any:
        if not options.get("partial"):
            return whole(*operands, **options)
        # float32 has no remainder, so the rounding of P to tf32 would reach delta.
        exact = operands[0].dtype == jnp.float32
        with jax.default_matmul_precision("highest") if exact else contextlib.nullcontext():
            return partial(*operands, **options)

    return chosen


def gradients(*operands: Array | None, **options: Any) -> tuple[Array, Array, Array]:
    """Returns these keys' term of dQ, and these queries' terms of dK and dV."""
    x = Operands(*operands)
    delta = x.delta()
    dtype, sums = x.gradient_dtype(options), lambda *qkv: _sums(x, qkv, delta, options)
    (rows, _), pullback = jax.vjp(sums, *(y.astype(dtype) for y in x[:3]))
    return pullback((jnp.ones_like(rows), x.dout.astype(dtype)))


def exact_delta(*operands: Array | None, **options: Any) -> Array:
    """Returns these keys' term of sum(P * dP): [B, N, T]."""
    x = Operands(*operands)
    return _sums(x, x[:3], jnp.zeros_like(x.lse[:, :, 0]), options)[0].swapaxes(1, 2)


def _sums(x: Operands, qkv: Sequence[Array], delta: Array, options: Mapping[str, Any]) -> tuple[Array, Array]:
    """sum(P * (dP - delta)) as [B, T, N], in which only P has a gradient, and P V, in which only V has.

    `qkv` are those of `x`, perhaps widened.
    """
    narrow = lambda y: lax.stop_gradient(y).astype(x.q.dtype)
    mask, scaling, plan = x.full_mask(), x.scaling(options), chunks.plan(x, options)
    masked = mask.hides_anything
    precisions = products.precisions(x.k.dtype)
    drops = dropout.Dropout.of(options)
    lse = reference.usable_logsumexp(x.lse, delta[:, :, None])
    words = dropout.words(x.seeds, mask.rows, mask.columns) if drops else ()

    def chunk(block: Block, q: Array, k: Array, v: Array) -> tuple[Array, Array]:
        visible = reference.visible_in(mask, options.get("diagonals") if plan.is_one_chunk else None, block)
        top, rest, own = (block.rows(y, 2)[..., None] for y in (*jnp.unstack(lse, axis=2), delta))
        # Large scores must have the very bits that they had in the forward.
        scores = (products.scores(precisions[0], masked, *pair) for pair in (map(narrow, (q, k)), (q, k)))
        logits = reference.logits_of(through(*scores), scaling)
        probs = jnp.where(
            visible, jnp.exp((jnp.where(visible, logits, -jnp.inf) - top) * scaling.unit - rest), 0
        )
        gain = jnp.where(drops.keeps_in(block, *words), drops.gain, 0) if drops else 1
        dout = block.rows(x.dout).swapaxes(1, 2)
        dprobs = products.scores(precisions[0], masked, dout, narrow(v)) * gain
        weights, v_factor = lax.stop_gradient(probs * gain), drops.v_factor if drops else 1
        rows = (probs * jnp.where(visible, dprobs - own, 0)).sum(axis=3).swapaxes(1, 2)
        return rows, products.weighted(precisions[1], v.dtype, masked, v_factor, weights, v)

    return chunks.over(plan, chunk, qkv[0], *(y.swapaxes(1, 2) for y in qkv[1:]))
