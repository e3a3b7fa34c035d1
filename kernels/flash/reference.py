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
from pallas_spec.kernels.flash.masks import Block
from pallas_spec.kernels.flash.operands import Operands, Scaling


def forward(*operands: Array | None, **options: Any) -> tuple[Array, ...]:
    """Returns `out`, then `lse` unless `out_only`, then with `keep_remainder` the remainder and its scale."""
    x = Operands(*operands)
    dtype, wide, keeps = x.q.dtype, dtypes.wide(x.q.dtype), options.get("keep_remainder")
    mask, scaling, plan = x.full_mask(), x.scaling(options), chunks.plan(x, options)
    masked = mask.hides_anything
    k, v = products.moving_nan(x.k, x.v) if masked else (x.k, x.v)
    multiply = products.masked_scores if masked else products.scores
    precisions = products.precisions(dtype)
    keys, values = (chunks.reader(plan, y) for y in (k, v))
    bias = x.bias if x.bias is None or x.bias.shape[2] > 1 else x.bias.astype(wide)
    grouped = functools.partial(products.grouped, kv_heads=x.k.shape[2])
    sinks = None if x.sinks is None else grouped(x.sinks.astype(wide)[None, :, None, None])
    drops = dropout.Dropout.of(options)
    if drops:
        query_words, key_words = map(grouped, dropout.words(x.seeds, x.q.shape[1], x.k.shape[1]))

    def chunk(block: Block) -> list[Array]:
        visible = grouped(mask.dense(block))
        if masked:  # Fused into the softmax, its arithmetic takes XLA seconds to tile.
            visible = lax.optimization_barrier(visible)
        logits = _logits(multiply(precisions[0], block.rows(x.q), keys(block)), scaling)
        if bias is not None:
            logits += grouped(block.of(bias)).astype(wide)
            visible &= logits != -jnp.inf
        # JAX would hoist the broadcast of a constant out of the loop over chunks, and hold it in memory.
        zero = jnp.asarray(0 * block.start, wide)
        select = lambda y, fill: jnp.where(visible, y, fill) if masked or bias is not None else y
        probs, lse = _softmax(select(logits, zero - jnp.inf), sinks, scaling.unit)
        probs = select(probs, zero)
        if drops:
            kept = drops.keeps(
                block.rows(query_words, 3)[..., None], block.columns(key_words, 3)[..., None, :]
            )
            probs *= jnp.where(kept, drops.gain, zero)
        out = products.weighted(precisions[1], wide if keeps else dtype, masked, probs, values(block))
        results = [out.astype(dtype), products.by_token(lse)]
        if keeps:  # The rounding of a probability near 1 would show as well.
            rounded = lax.reduce_precision(probs, 8, jnp.finfo(dtype).nmant).sum(axis=4)
            exact = out * products.by_token(jnp.where(rounded > 0, probs.sum(axis=4) / rounded, 1)[..., None])
            words, scale = remainder.pack(exact.astype(jnp.float32), results[0])
            results += [words, scale.swapaxes(1, 2)]
        return results

    out, lse, *kept = chunks.over(plan, chunk)
    if options.get("out_only"):
        return (out,)
    return out, lse.transpose(0, 2, 3, 1), *([kept[0], kept[1].swapaxes(1, 2)] if kept else [])


def _logits(scores: Array, scaling: Scaling) -> Array:
    """In the units of `scaling`, without the bias. An infinite score gives NaN."""
    capped = scores
    if scaling.soft_cap is not None:
        capped = jnp.tanh(products.finite_part(scores) * (scaling.scale / scaling.soft_cap))
    return capped * scaling.factor + 0 * lax.stop_gradient(scores)


def _softmax(logits: Array, sinks: Array | None, unit: float) -> tuple[Array, Array]:
    """Returns P, and the logsumexp's two parts in the place of the keys.

    Without sinks P is a bare softmax, which XLA runs in one pass, and so is NaN in an empty row.
    """
    top = lax.stop_gradient(logits).max(axis=4, keepdims=True, initial=-jnp.inf)
    sink = jnp.full((), -jnp.inf, top.dtype) if sinks is None else sinks
    weights_from = lambda x, shift: jnp.exp((x - shift) * unit)
    bare = weights_from(logits, top)
    top = jnp.maximum(top, lax.stop_gradient(sink))
    shift = jnp.where(top == -jnp.inf, 0, top)
    weights = weights_from(logits, shift)
    total = weights.sum(axis=4, keepdims=True) + weights_from(sink, shift)
    total = jnp.where(total == 0, 1, total)
    probs = bare / bare.sum(axis=4, keepdims=True) if sinks is None else weights / total
    return probs, jnp.concatenate([top, jnp.log(total)], axis=4)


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
