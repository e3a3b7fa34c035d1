"""The same model, with the same parameters, in plain JAX with cuDNN's attention."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from .model import Llama, Pages
from .text import IGNORED


def implementation(dtype: Any) -> Any:
    """cuDNN needs a GPU and 16 bits."""
    return "cudnn" if jax.default_backend() == "gpu" and dtype != jnp.float32 else "xla"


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
        return x @ linear.kernel[...]

    def mlp(self, mlp: Any, x: Array) -> Array:
        hidden = jax.nn.silu(self.linear(mlp.gate_proj, x)) * self.linear(mlp.up_proj, x)
        return self.linear(mlp.down_proj, hidden)

    def rope(self, qkv: Array, positions: Array) -> tuple[Array, Array, Array]:
        def rotated(x: Array) -> Array:
            angles = positions[..., None, None] * np.float32(self.config.frequencies)
            (a, b), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)

        heads, kv = self.config.num_attention_heads, self.config.num_key_value_heads
        return rotated(qkv[:, :, :heads]), rotated(qkv[:, :, heads : heads + kv]), qkv[:, :, heads + kv :]

    def attention(self, q: Array, k: Array, v: Array, segments: Array | None = None) -> Array:
        mask = None if segments is None else segments[:, None, :, None] == segments[:, None, None, :]
        return jax.nn.dot_product_attention(
            q, k, v, mask=mask, is_causal=True, implementation=implementation(q.dtype)
        )

    def append(
        self, pages: Pages, k: Array, v: Array, table: Array, lengths: Array, new: Any = None
    ) -> Pages:
        count, size = pages[0].shape[:2]
        at = (lengths - (k.shape[1] if new is None else new))[:, None] + jnp.arange(k.shape[1])
        page = jnp.where(at < lengths[:, None], jnp.take_along_axis(table, at // size, axis=1), count)
        keys, values = (old.at[page, at % size].set(x, mode="drop") for old, x in zip(pages, (k, v)))
        return keys, values

    def cached_attention(self, q: Array, pages: Pages, table: Array, lengths: Array) -> Array:
        k, v = (x.reshape(len(q), -1, *x.shape[2:]) for x in pages)
        return jax.nn.dot_product_attention(
            q, k, v, key_value_seq_lengths=lengths, implementation=implementation(q.dtype)
        )

    def logits(self, x: Array) -> Array:
        return (x @ self.head()).astype(jnp.float32)

    def cross_entropy(self, x: Array, labels: Array) -> Array:
        losses = optax.softmax_cross_entropy_with_integer_labels(self.logits(x), jnp.maximum(labels, 0))
        return jnp.where(labels == IGNORED, 0, losses).sum() / jnp.maximum((labels != IGNORED).sum(), 1)
