"""The code that a user would write for each op without this library, with the op's own signature.

It keeps what the contract promises of dtypes: arithmetic and sums in float32, rounded once.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_spec.kernels.experts.cases import sorted_block

F32 = jnp.float32


def matmul(a, b, bias=None, activation=None, residual=None):
    y = a @ b if bias is None else a @ b + bias
    y = y if activation is None else activation(y)
    return y if residual is None else y + residual


def gated_linear_unit(x, w_gate, w_up, activation=jax.nn.silu):
    return activation(x @ w_gate) * (x @ w_up)


def gated_mlp(x, w_gate, w_up, w_down, activation=jax.nn.silu, residual=None):
    return matmul(gated_linear_unit(x, w_gate, w_up, activation), w_down, residual=residual)


ragged_dot = lax.ragged_dot
moe = functools.partial(sorted_block, lax.ragged_dot)
attention = jax.nn.dot_product_attention


def paged_attention(query, key_pages, value_pages, page_table, lengths, local_window_size=None):
    k, v = (lax.collapse(embedding(pages, page_table), 1, 3) for pages in (key_pages, value_pages))
    position = lengths[:, None] - query.shape[1] + jnp.arange(query.shape[1])
    back = position[:, None, :, None] - jnp.arange(k.shape[1])
    seen = back >= 0 if local_window_size is None else (back >= 0) & (back <= local_window_size)
    return attention(query, k, v, mask=seen)


def append_pages(key_pages, value_pages, key, value, page_table, lengths):
    position = lengths[:, None] - key.shape[1] + jnp.arange(key.shape[1])
    page, slot = jnp.divmod(position, key_pages.shape[1])
    page = jnp.take_along_axis(page_table, page, axis=1)
    return key_pages.at[page, slot].set(key), value_pages.at[page, slot].set(value)


def rope_and_append(query, key, value, *cache):
    query, key = (rope(x[:, None], cache[-1][:, None] - 1) for x in (query, key))
    return query[:, 0], *append_pages(*cache[:2], key, value[:, None], *cache[2:])


def _norm(x, scale, offset, residual, centred):
    total = x if residual is None else x + residual
    y = total.astype(F32)
    y = y - y.mean(-1, keepdims=True) if centred else y
    y = y * lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + 1e-6) * scale
    y = (y if offset is None else y + offset).astype(x.dtype)
    return y if residual is None else (y, total)


def rms_norm(x, scale, residual=None):
    return _norm(x, scale, None, residual, centred=False)


def layer_norm(x, scale, offset, residual=None):
    return _norm(x, scale, offset, residual, centred=True)


def softmax(x, axis=-1):
    return jax.nn.softmax(x.astype(F32), axis).astype(x.dtype)


def rope(x, positions, interleaved=False, rotary_dim=None):
    size = rotary_dim or x.shape[-1]
    angles = positions[..., None, None] * 10000.0 ** -(jnp.arange(0, size, 2) / size)
    cos, sin, rotary = jnp.cos(angles), jnp.sin(angles), x[..., :size].astype(F32)
    a, b = (rotary[..., 0::2], rotary[..., 1::2]) if interleaved else jnp.split(rotary, 2, -1)
    parts = a * cos - b * sin, b * cos + a * sin
    turned = jnp.stack(parts, -1).reshape(rotary.shape) if interleaved else jnp.concatenate(parts, -1)
    return jnp.concatenate([turned.astype(x.dtype), x[..., size:]], -1)


def cross_entropy(logits, labels, label_smoothing=0.0, z_loss=0.0, soft_cap=None):
    logits = logits.astype(F32)
    logits = logits if soft_cap is None else soft_cap * jnp.tanh(logits / soft_cap)
    target, log_total = jnp.take_along_axis(logits, labels[:, None], -1)[:, 0], jax.nn.logsumexp(logits, -1)
    if label_smoothing:
        target = (1 - label_smoothing) * target + label_smoothing * logits.mean(-1)
    return log_total - target + z_loss * log_total**2


def linear_cross_entropy(x, w, labels, reduction="mean", **options):
    losses = cross_entropy(x @ w, labels, **options)
    return {"mean": losses.mean(), "sum": losses.sum(), "none": losses}[reduction]


def linear_log_probs(x, w, labels, bias=None, temperature=1.0, soft_cap=None):
    logits = (x @ w if bias is None else x @ w + bias).astype(F32)
    logits = logits if soft_cap is None else soft_cap * jnp.tanh(logits / soft_cap)
    log_p = jax.nn.log_softmax(logits / temperature)
    return jnp.take_along_axis(log_p, labels[..., None], -1)[..., 0], -(jnp.exp(log_p) * log_p).sum(-1)


def embedding(table, ids):
    return table.astype(F32)[ids].astype(table.dtype)


def gather(table, ids, mask=None):
    rows = embedding(table, ids)
    return rows if mask is None else jnp.where(mask[:, None], rows, 0)


def scatter(table, ids, values, mode="set", mask=None):
    ids = ids if mask is None else jnp.where(mask, ids, len(table))
    if mode == "set":
        return table.at[ids].set(values, mode="drop")
    return table.astype(F32).at[ids].add(values.astype(F32), mode="drop").astype(table.dtype)
