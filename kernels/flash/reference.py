"""Attention in plain JAX: the definition that the kernels are held to, and the xla backend.

The functions take the arrays of `Operands`, in order.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_spec import dtypes
from pallas_spec.kernels.flash import chunks, dropout, products, remainder
from pallas_spec.kernels.flash.masks import Block, Mask
from pallas_spec.kernels.flash.operands import Operands, Scaling


def forward(*operands: Array | None, **options: Any) -> tuple[Array, ...]:
    """Returns `out`, then `lse` unless `out_only`, then with `keep_remainder` the remainder and its scale."""
    x = Operands(*operands)
    dtype, wide, keeps = x.q.dtype, dtypes.wide(x.q.dtype), options.get("keep_remainder")
    mask, scaling, plan = x.full_mask(), x.scaling(options), chunks.plan(x, options)
    masked = mask.hides_anything
    k, v = (y.swapaxes(1, 2) for y in (x.k, x.v))
    k, v = products.moving_nan(k, v) if masked else (k, v)
    precisions = products.precisions(dtype)
    bias = x.bias if x.bias is None or x.bias.shape[2] > 1 else x.bias.astype(wide)
    sinks = None if x.sinks is None else x.sinks.astype(wide)[None, :, None, None]
    drops = dropout.Dropout.of(options)
    v_factor = drops.v_factor if drops else 1
    if drops:
        query_words, key_words = dropout.words(x.seeds, x.q.shape[1], x.k.shape[1])

    def chunk(block: Block, q: Array, k: Array, v: Array) -> list[Array]:
        visible = visible_in(mask, options.get("diagonals") if plan.is_one_chunk else None, block)
        logits = logits_of(products.scores(precisions[0], masked, q, k), scaling)
        if bias is not None:
            logits += block.of(bias).astype(wide)
            visible &= logits != -jnp.inf
        # JAX would hoist the broadcast of a constant out of the loop over chunks, and hold it in memory.
        zero = jnp.asarray(0 * block.start, wide)
        select = lambda y, fill: jnp.where(visible, y, fill) if masked or bias is not None else y
        probs, lse = _softmax(select(logits, zero - jnp.inf), sinks, scaling.unit)
        probs = select(probs, zero)
        if drops:
            probs *= jnp.where(drops.keeps_in(block, query_words, key_words), drops.gain, zero)
        out = products.weighted(precisions[1], wide if keeps else dtype, masked, v_factor, probs, v)
        results = [out.astype(dtype), lse.swapaxes(1, 2)]
        if keeps:  # The rounding of a probability near 1 would show as well.
            rounded = lax.reduce_precision(probs, 8, jnp.finfo(dtype).nmant).sum(axis=3)
            exact = out * jnp.where(rounded > 0, probs.sum(axis=3) / rounded, 1).swapaxes(1, 2)[..., None]
            if options.get("partial"):  # A ring adds the remainder back, and it holds only half an ulp.
                results[0] = exact.astype(dtype)
            words, scale = remainder.pack(exact.astype(jnp.float32), results[0])
            results += [words, scale.swapaxes(1, 2)]
        return results

    out, lse, *kept = chunks.over(plan, chunk, x.q, k, v)
    if options.get("out_only"):
        return (out,)
    return out, lse.transpose(0, 2, 3, 1), *([kept[0], kept[1].swapaxes(1, 2)] if kept else [])


def visible_in(mask: Mask, diagonals: tuple[int, int] | None, block: Block) -> Array:
    """A chunk's mask. It is stored, or XLA takes seconds to tile the softmax, unless `diagonals` give it."""
    if diagonals is None:
        return lax.optimization_barrier(mask.dense(block)) if mask.hides_anything else mask.dense(block)
    query, key = (lax.broadcasted_iota(jnp.int32, (1, 1, block.height, block.width), d) for d in (2, 3))
    distance, (lowest, highest) = key - query + (block.first - block.start), diagonals
    return (distance <= highest) & (distance >= lowest)


def logits_of(scores: Array, scaling: Scaling) -> Array:
    """In the units of `scaling`, without the bias. An infinite score gives NaN."""
    capped = scores
    if scaling.soft_cap is not None:
        capped = jnp.tanh(products.finite_part(scores) * (scaling.scale / scaling.soft_cap))
    return capped * scaling.factor + 0 * lax.stop_gradient(scores)


def _softmax(logits: Array, sinks: Array | None, unit: float) -> tuple[Array, Array]:
    """Returns P, and the logsumexp's two parts in the place of the keys.

    Without sinks P is a bare softmax, which XLA runs in one pass, and so is NaN in an empty row.
    """
    top = lax.stop_gradient(logits).max(axis=3, keepdims=True, initial=-jnp.inf)
    sink = jnp.full((), -jnp.inf, top.dtype) if sinks is None else sinks
    weights_from = lambda x, shift: jnp.exp((x - shift) * unit)
    top = jnp.maximum(top, lax.stop_gradient(sink))
    shift = jnp.where(top == -jnp.inf, 0, top)
    weights = weights_from(logits, shift)
    total = weights.sum(axis=3, keepdims=True) + weights_from(sink, shift)
    total = jnp.where(total == 0, 1, total)
    probs = _bare_softmax(unit, logits) if sinks is None else weights / total
    return probs, jnp.concatenate([top, jnp.log(total)], axis=3)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _bare_softmax(unit: float, logits: Array) -> Array:
    """Its own derivative has fewer operations than JAX's, and XLA searches for tiles again for each."""
    weights = jnp.exp((logits - logits.max(axis=3, keepdims=True, initial=-jnp.inf)) * unit)
    return weights / weights.sum(axis=3, keepdims=True)


@_bare_softmax.defjvp
def _(unit: float, primals: Any, tangents: Any) -> tuple[Array, Array]:
    probs = _bare_softmax(unit, *primals)
    weighted = probs * (tangents[0] * unit)
    return probs, weighted - probs * weighted.sum(axis=3, keepdims=True)


def gradients(*operands: Array | None, **options: Any) -> tuple[Array, Array, Array, Array | None]:
    """Returns the gradients of q, k, v and the bias. It takes nothing from the forward's results."""
    x = Operands(*operands)
    if chunks.plan(x, options).recomputes:  # Or XLA would keep the forward's chunks for it.
        x = x._replace(**lax.optimization_barrier({"q": x.q, "dout": x.dout}))
    attend = functools.partial(forward, **{**options, "out_only": x.dlse is None})
    _, pullback = jax.vjp(lambda *wanted: attend(*wanted, *x.inputs[4:]), *x[:4])
    return pullback((x.dout,) if x.dlse is None else (x.dout, jnp.stack([x.dlse] * 2, axis=2)))


def exact_delta(*operands: Array | None, **options: Any) -> Array:
    """Returns sum(P * dP) for each query, with P not rounded: [B, N, T]."""
    x = Operands(*operands)
    widened = [y.astype(dtypes.wide(y.dtype)) for y in x[:3]]
    with jax.default_matmul_precision("highest"):
        (out,) = forward(*widened, *x.inputs[3:], **{**options, "out_only": True})
    return remainder.delta(out, None, None, x.dout)


def usable_logsumexp(lse: Array, delta: Array) -> Array:
    """Makes exp(logit - lse) 0 in empty rows, and NaN in those whose cotangent is not finite. Elementwise."""
    poisoned = jnp.where(jnp.abs(delta) < math.inf, lse, jnp.full_like(lse, math.nan))
    return jnp.where(lse == -math.inf, jnp.full_like(lse, math.inf), poisoned)


def non_finite_rows(x: Array) -> Array:
    """[B, T, N, H] to bool [B, N, T]."""
    return ~jnp.isfinite(x).all(axis=3).swapaxes(1, 2)


def sum_to(x: Array, shape: tuple[int, ...]) -> Array:
    """Sums over the dimensions that `shape` broadcasts."""
    return x.sum(axis=tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)
