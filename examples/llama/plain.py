"""The same model, with the same parameters, in plain JAX with cuDNN's attention."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

import pallas_spec as ps

from .model import Llama, Pages, Sequences
from .text import IGNORED


def implementation(dtype: Any) -> Any:
    """cuDNN needs a GPU and 16 bits."""
    return "cudnn" if jax.default_backend() == "gpu" and dtype != jnp.float32 else "xla"


def dense(weight: Any) -> Array:
    return weight.dequantize() if isinstance(weight, ps.Quantized) else weight


class PlainLlama(Llama):
    paged = False  # Equal runs of pages, in order, are a dense cache, which cuDNN reads with no gather.
    recomputes_norms = False
    view = staticmethod(jnp.asarray)  # type: ignore[assignment]

    def embed(self, tokens: Array) -> Array:
        return self.embed_tokens.embedding[...][tokens]

    def add_and_norm(self, norm: nnx.RMSNorm, x: Array, stream: Array | None) -> tuple[Array, Array]:
        stream = x if stream is None else x + stream
        return nnx.RMSNorm.__call__(norm, stream), stream

    def linear(self, linear: nnx.Linear, x: Array) -> Array:
        return x @ dense(linear.kernel[...])

    def mlp(self, mlp: Any, x: Array) -> Array:
        hidden = jax.nn.silu(self.linear(mlp.gate_proj, x)) * self.linear(mlp.up_proj, x)
        return self.linear(mlp.down_proj, hidden)

    def rope(self, qkv: Array, positions: Array) -> tuple[Array, Array, Array]:
        def rotated(x: Array) -> Array:
            angles = positions[..., None, None] * np.float32(self.config.frequencies)
            (a, b), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)

        q, k, v = self.split_heads(qkv)
        return rotated(q), rotated(k), v

    def attention(self, q: Array, k: Array, v: Array, segments: Array) -> Array:
        mask = segments[:, None, :, None] == segments[:, None, None, :]
        return jax.nn.dot_product_attention(
            q, k, v, mask=mask, is_causal=True, implementation=implementation(q.dtype)
        )

    def cached_attention(self, sequences: Sequences, qkv: Array, pages: Pages) -> tuple[Array, Pages]:
        (table, lengths, starts), token = jax.tree.map(jnp.asarray, sequences), jnp.arange(len(qkv))
        if starts is None:
            owner, positions = token, lengths - 1
        else:
            owner = jnp.searchsorted(starts[1:-1], token, side="right")
            positions = jnp.where(token < starts[-1], token + (lengths - starts[1:])[owner], -1)
        q, *new = self.rope(qkv, positions)
        count, size = pages[0].shape[:2]
        limit = float(jnp.finfo(pages[0].dtype).max)
        slots = jnp.where(positions < 0, count, table[owner, positions // size]), positions % size
        new = [x if x.dtype == pages[0].dtype else x.clip(-limit, limit).astype(pages[0].dtype) for x in new]
        keys, values = (old.at[slots].set(x, mode="drop") for old, x in zip(pages, new))
        k, v = (x.reshape(len(table), -1, *x.shape[2:]).astype(q.dtype) for x in (keys, values))
        attend = functools.partial(jax.nn.dot_product_attention, implementation=implementation(q.dtype))
        if starts is None:
            return attend(q[:, None], k, v, key_value_seq_lengths=lengths)[:, 0], (keys, values)
        # Each sequence attends with all the queries, of which its own are kept.
        mask = jnp.arange(k.shape[1]) <= positions.clip(0)[None, None, :, None]
        return attend(jnp.broadcast_to(q, (len(k), *q.shape)), k, v, mask=mask)[owner, token], (keys, values)

    def logits(self, x: Array) -> Array:
        return (x @ dense(self.head())).astype(jnp.float32)

    def cross_entropy(self, x: Array, labels: Array) -> Array:
        losses = optax.softmax_cross_entropy_with_integer_labels(self.logits(x), jnp.maximum(labels, 0))
        return jnp.where(labels == IGNORED, 0, losses).sum() / jnp.maximum((labels != IGNORED).sum(), 1)
