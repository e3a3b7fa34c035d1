"""Attention in plain JAX: the definition that the kernels are held to, and the xla backend.

Long sequences are taken a few queries at a time, so memory stays linear in their length.
The functions take the arrays of `Operands`, in order.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_spec import dtypes
from pallas_spec.kernels.flash import remainder
from pallas_spec.kernels.flash.masks import slice_rows
from pallas_spec.kernels.flash.operands import Operands, Scaling
from pallas_spec.sizes import floor_power_of_two, is_symbolic

MAX_SCORES = 2**26  # Held at once.


def forward(*operands: Array | None, keep_remainder: bool = False, **options: Any) -> tuple[Array, ...]:
    """Returns `out` and `lse`, and with `keep_remainder` also `remainder` and `remainder_scale`."""
    x = Operands(*operands)
    q, k, v, bias, sinks = x.q, x.k, x.v, x.bias, x.sinks
    dtype, wide = q.dtype, dtypes.wide(q.dtype)
    mask, scaling = x.full_mask(), x.scaling(options)
    (q, bad_q), (k, bad_k), (v, bad_v) = map(_finite_part, (q, k, v))
    bad_keys = jnp.repeat(bad_k | bad_v, q.shape[2] // k.shape[2], axis=1)
    # Widened here and narrowed again per chunk, so that their gradients are summed wide.
    k, v = k.astype(wide), v.astype(wide)
    bias = None if bias is None else bias.astype(wide)

    def chunk(start: Array | int, count: int) -> tuple[tuple[Array, ...], tuple[()]]:
        visible = mask.dense(start, count)
        logits = _capped(_scores(_rows(q, start, count), k.astype(dtype)), scaling) * scaling.factor
        if bias is not None:
            logits += slice_rows(bias, start, count)
        bad = _rows(bad_q, start, count, axis=2)[..., None] | bad_keys[:, :, None]
        logits = jnp.where(visible, logits * jnp.where(bad & visible, jnp.nan, 1).astype(wide), -jnp.inf)
        sink = jnp.full((), -jnp.inf, wide) if sinks is None else sinks.astype(wide)[None, :, None]
        top = lax.stop_gradient(jnp.maximum(logits.max(axis=3, initial=-jnp.inf), sink))
        shift = jnp.where(top == -jnp.inf, 0, top)
        weights = jnp.exp((logits - shift[..., None]) * scaling.unit)
        total = weights.sum(axis=3) + jnp.exp((sink - shift) * scaling.unit)
        total = jnp.where(total == 0, 1, total)
        probs = jnp.where(visible, weights / total[..., None], 0)
        out = _over_keys(probs.astype(dtype), v.astype(dtype))
        # Empty and NaN rows take their value from here, which keeps their cotangents out of the matmul.
        mass = probs.sum(axis=3).swapaxes(1, 2)[..., None]
        out = jnp.where(mass > 0, out, jnp.where(mass == 0, 0, mass))
        lse = jnp.stack([top, jnp.log(total)], axis=3)
        by_token = [out.astype(dtype)]
        if keep_remainder:  # The rounding of a probability near 1 would show as well.
            narrow = lax.reduce_precision(probs, 8, jnp.finfo(dtype).nmant)
            rounded = narrow.sum(axis=3).swapaxes(1, 2)[..., None]
            exact = out * jnp.where(rounded > 0, mass / rounded, 1)
            words, scale = remainder.pack(exact.astype(jnp.float32), by_token[0])
            by_token += [words, scale.swapaxes(1, 2)]
        return (jnp.moveaxis(lse, 2, 0), *(x.swapaxes(0, 1) for x in by_token)), ()

    (lse, out, *kept), _sums = _over_chunks(chunk, q, k)
    kept = [kept[0].swapaxes(0, 1), jnp.moveaxis(kept[1], 0, 2)] if kept else []
    return out.swapaxes(0, 1), jnp.moveaxis(lse, 0, 3), *kept


def gradients(*operands: Array | None, **options: Any) -> tuple[Array, Array, Array, Array | None, Array]:
    """Returns the gradients of q, k, v and the bias, and sum(P * dP) for each query.

    It holds whole rows of P, so it sums them itself, and reads the output only to find rows that are NaN.
    """
    x = Operands(*operands)
    bias, dtype, kv_heads = x.bias, x.q.dtype, x.k.shape[2]
    mask, scaling = x.full_mask(), x.scaling(options)
    q, k, v, dout = (_finite_part(array)[0] for array in (x.q, x.k, x.v, x.dout))
    lse = usable_logsumexp(x.lse, x._replace(remainder=None, correction=None).delta())

    def chunk(start: Array | int, count: int) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
        visible = mask.dense(start, count)
        my_q, my_dout = _rows(q, start, count), _rows(dout, start, count)
        capped = _capped(_scores(my_q, k), scaling)
        logits = capped * scaling.factor
        if bias is not None:
            logits += slice_rows(bias, start, count).astype(capped.dtype)
        top, rest = jnp.unstack(_rows(lse, start, count, axis=3)[..., None], axis=2)
        probs = jnp.where(visible, jnp.exp((logits - top) * scaling.unit - rest), 0)
        dprobs = _scores(my_dout, v)
        delta = jnp.where(visible, probs * dprobs, 0).sum(axis=3)
        shifted = dprobs - (delta - _rows(x.dlse, start, count, axis=2))[..., None]
        dlogits = jnp.where(visible, probs * shifted, 0)
        # Kept wide: each row sums to zero, which cancels whatever the keys have in common.
        dscores = dlogits if scaling.soft_cap is None else dlogits * (1 - capped * capped)
        dq = (_over_keys(dscores, k) * scaling.scale).astype(dtype)
        rows = [dq.swapaxes(0, 1), jnp.moveaxis(delta, 2, 0)]
        sums = [_over_queries(dscores, my_q, kv_heads), _over_queries(probs.astype(dtype), my_dout, kv_heads)]
        if bias is not None and bias.shape[2] == 1:
            sums.append(sum_to(dlogits, bias.shape))
        elif bias is not None:
            rows.append(jnp.moveaxis(sum_to(dlogits, bias.shape).astype(bias.dtype), 2, 0))
        return tuple(rows), tuple(sums)

    (dq, delta, *dbias_rows), (dk, dv, *dbias_sum) = _over_chunks(chunk, q, k)
    dbias = None
    if bias is not None:
        dbias = jnp.moveaxis(dbias_rows[0], 0, 2) if dbias_rows else dbias_sum[0].astype(bias.dtype)
    dq, dk, dv = dq.swapaxes(0, 1), (dk * scaling.scale).astype(dtype), dv.astype(dtype)
    return dq, dk, dv, dbias, jnp.moveaxis(delta, 0, 2)


def usable_logsumexp(lse: Array, delta: Array) -> Array:
    """Makes exp(logit - lse) 0 in empty rows, and NaN in those whose cotangent is not finite."""
    return jnp.where(lse == -jnp.inf, jnp.inf, jnp.where(jnp.isfinite(delta)[:, :, None], lse, jnp.nan))


def non_finite_rows(x: Array) -> Array:
    """[B, T, N, H] to bool [B, N, T]."""
    return ~jnp.isfinite(x).all(axis=3).swapaxes(1, 2)


def sum_to(x: Array, shape: tuple[int, ...]) -> Array:
    """Sums over the dimensions that `shape` broadcasts."""
    return x.sum(axis=tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)


def _finite_part(x: Array) -> tuple[Array, Array]:
    """Zeroes what is not finite, and marks its rows. A matmul would spread NaN through a mask's zeros."""
    return jnp.where(jnp.isfinite(x), x, 0), non_finite_rows(x)


def _rows(x: Array, start: Array | int, count: int, axis: int = 1) -> Array:
    return lax.dynamic_slice_in_dim(x, start, count, axis)


def _capped(scores: Array, scaling: Scaling) -> Array:
    return scores if scaling.soft_cap is None else jnp.tanh(scores * (scaling.scale / scaling.soft_cap))


def _grouped(x: Array, axis: int, kv_heads: int) -> Array:
    return x.reshape(*x.shape[:axis], kv_heads, x.shape[axis] // kv_heads, *x.shape[axis + 1 :])


def _dot(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, preferred_element_type=dtypes.wide(a.dtype))


def _scores(q: Array, k: Array) -> Array:
    return lax.collapse(_dot("btkgh,bskh->bkgts", _grouped(q, 2, k.shape[2]), k), 1, 3)


def _over_keys(weights: Array, v: Array) -> Array:
    return lax.collapse(_dot("bkgts,bskh->btkgh", _grouped(weights, 1, v.shape[2]), v), 2, 4)


def _over_queries(weights: Array, q: Array, kv_heads: int) -> Array:
    return _dot("bkgts,btkgh->bskh", _grouped(weights, 1, kv_heads), _grouped(q, 2, kv_heads))


def _over_chunks(chunk: Callable[[Array | int, int], tuple[Any, Any]], q: Array, k: Array) -> tuple[Any, Any]:
    """Calls `chunk(start, count)` over all queries. Joins its first results on axis 0 and sums its second."""
    batch, length, heads, _ = q.shape
    sizes = (batch, heads, k.shape[1], length)
    if is_symbolic(*sizes) or math.prod(sizes) <= MAX_SCORES:
        return chunk(0, length)
    count = floor_power_of_two(MAX_SCORES // math.prod(sizes[:3]))
    whole, rest = divmod(length, count)
    chunk = jax.checkpoint(chunk, static_argnums=(1,))

    def step(sums: Any, start: Array) -> tuple[Any, Any]:
        rows, terms = chunk(start, count)
        return jax.tree.map(jnp.add, sums, terms), rows

    last_rows, sums = chunk(whole * count, rest)  # Perhaps of no rows, which starts the sums at zero.
    sums, rows = lax.scan(step, sums, count * lax.iota(jnp.int32, whole))
    return jax.tree.map(lambda x, y: jnp.concatenate([lax.collapse(x, 0, 2), y]), rows, last_rows), sums
