"""Llama on the kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

import pallas_spec as ps
from pallas_spec import kernels
from pallas_spec.kernels import flash, layers, rows

from .config import Config
from .text import Batch

type Pages = tuple[Array, Array]  # One layer's keys and values, each [pages, page_size, heads, head_dim].
type Attend = Callable[[Array, Any], tuple[Array, Any]]  # (qkv, cache) -> (output, cache)

Linear = functools.partial(
    nnx.Linear, use_bias=False, dot_general=layers.dot_general, promote_dtype=layers.promote_dtype
)
POLICIES = jax.checkpoint_policies
ALL_BUT_NORMS = POLICIES.save_from_both_policies(
    POLICIES.dots_saveable, POLICIES.save_only_these_names(*rows.RESIDUAL_NAMES)
)


class Sequences(NamedTuple):
    """Those of a step. Without `starts`, each has one new token."""

    table: Any  # [sequences, pages]
    lengths: Any  # With the new tokens.
    starts: Any = None  # [sequences + 1]: where each one's new tokens start in the flat batch.


class Block(nnx.Module):
    def __init__(self, config: Config, index: int, rngs: nnx.Rngs) -> None:
        width, heads, size = config.hidden_size, config.num_attention_heads, config.head_dim
        # The backward pass may compute the MLP's input again, to save memory. Beside narrow products that
        # pass costs more, so only every second layer takes it.
        self.recomputes_norm = width >= 1024 or index % 2 == 0
        self.input_layernorm = layers.RMSNorm(width, epsilon=config.rms_norm_eps, rngs=rngs)
        self.qkv_proj = Linear(width, (heads + 2 * config.num_key_value_heads) * size, rngs=rngs)
        self.o_proj = Linear(heads * size, width, rngs=rngs)
        self.post_attention_layernorm = layers.RMSNorm(width, epsilon=config.rms_norm_eps, rngs=rngs)
        self.mlp = layers.GatedMLP(width, config.intermediate_size, rngs=rngs)


class Llama(nnx.Module):
    """It computes in the dtype of its parameters."""

    paged = True  # Whether a sequence's pages may lie anywhere in the cache.
    recomputes_norms = True

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        width, vocabulary = config.hidden_size, config.vocab_size
        self.config = config
        self.embed_tokens = layers.Embed(vocabulary, width, rngs=rngs)
        self.layers = nnx.List(Block(config, i, rngs) for i in range(config.num_hidden_layers))
        self.norm = layers.RMSNorm(width, epsilon=config.rms_norm_eps, rngs=rngs)
        self.lm_head = None if config.tie_word_embeddings else Linear(width, vocabulary, rngs=rngs)

    def astype(self, dtype: Any) -> "Llama":
        return jax.tree.map(lambda x: x.astype(dtype), self, is_leaf=lambda x: isinstance(x, ps.Quantized))

    def hidden(
        self, tokens: Array, attend: Attend, caches: Sequence[Any] = (), remat: bool = False
    ) -> tuple[Array, list[Any]]:
        """The last hidden state of each token, and what `attend` made of each layer's cache."""
        block = lambda *args: self.block(attend, *args)
        if remat:
            block = jax.checkpoint(block, policy=POLICIES.save_only_these_names(*flash.RESIDUAL_NAMES))
        x, stream, kept = self.embed(tokens), None, []
        for layer, cache in zip(self.layers, caches or [None] * len(self.layers)):
            x, stream, cache = block(layer, x, stream, cache)
            kept.append(cache)
        return self.add_and_norm(self.norm, x, stream)[0], kept

    def block(self, attend: Attend, layer: Block, x: Array, stream: Any, cache: Any) -> Any:
        """Each output joins the residual stream inside the next norm, which spares a pass over both."""
        x, stream = self.add_and_norm(layer.input_layernorm, x, stream)
        qkv = self.linear(layer.qkv_proj, x).reshape(*x.shape[:-1], -1, self.config.head_dim)
        out, cache = attend(qkv, cache)
        x = self.linear(layer.o_proj, out.reshape(*x.shape[:-1], -1))

        def normed_mlp(layer: Block, x: Array, stream: Array) -> tuple[Array, Array]:
            x, stream = self.add_and_norm(layer.post_attention_layernorm, x, stream)
            return self.mlp(layer.mlp, x), stream

        recomputes = self.recomputes_norms and layer.recomputes_norm
        call = jax.checkpoint(normed_mlp, policy=ALL_BUT_NORMS) if recomputes else normed_mlp
        return *call(layer, x, stream), cache

    def head(self) -> Any:
        """[width, vocabulary]."""
        return (
            self.view(self.embed_tokens.embedding[...]).T
            if self.lm_head is None
            else self.lm_head.kernel[...]
        )

    def loss(self, batch: Batch, remat: bool = False) -> Array:
        """The mean cross entropy of packed documents, none of which sees another."""
        attend = lambda qkv, _: (self.attention(*self.rope(qkv, batch.positions), batch.segments), None)
        x, _ = self.hidden(batch.tokens, attend, remat=remat)
        return self.cross_entropy(x, batch.labels)

    def read(self, cache: list[Pages], tokens: Array, sequences: Sequences) -> tuple[Array, list[Pages]]:
        """Adds a flat batch of tokens to the cache, and returns their last hidden states."""
        return self.hidden(tokens, functools.partial(self.cached_attention, sequences), cache)

    def split_heads(self, qkv: Array) -> tuple[Any, Any, Any]:
        x, heads, kv = self.view(qkv), self.config.num_attention_heads, self.config.num_key_value_heads
        return x[..., :heads, :], x[..., heads : heads + kv, :], x[..., heads + kv :, :]

    # The rest is all that calls a kernel, and all that `PlainLlama` replaces.

    view = staticmethod(ps.view)  # Slices and transposes of a view move into the next kernel's addressing.

    def embed(self, tokens: Array) -> Array:
        return kernels.embedding(self.embed_tokens.embedding[...], tokens)

    def add_and_norm(self, norm: layers.RMSNorm, x: Array, stream: Array | None) -> tuple[Array, Array]:
        return (norm(x), x) if stream is None else norm(x, residual=stream)

    def linear(self, linear: nnx.Linear, x: Array) -> Array:
        return linear(x)

    def mlp(self, mlp: layers.GatedMLP, x: Array) -> Array:
        return mlp(x)

    def rope(self, qkv: Array, positions: Array) -> tuple[Array, Array, Array]:
        """Splits the heads of the joint projection, and rotates those of q and k."""
        frequencies, kv_heads = np.float32(self.config.frequencies), self.config.num_key_value_heads
        return kernels.rope(qkv, positions, frequencies=frequencies, kv_heads=kv_heads)

    def attention(self, q: Any, k: Any, v: Any, segments: Array) -> Array:
        return kernels.attention(q, k, v, is_causal=True, segment_ids=segments)

    def cached_attention(self, sequences: Sequences, qkv: Array, pages: Pages) -> tuple[Array, Pages]:
        (table, lengths, starts), frequencies = sequences, np.float32(self.config.frequencies)
        q, keys, values = kernels.rope_and_append(
            *self.split_heads(qkv), *pages, table, lengths, query_starts=starts, frequencies=frequencies
        )
        return kernels.paged_attention(q, keys, values, table, lengths, query_starts=starts), (keys, values)

    def logits(self, x: Array) -> Array:
        return kernels.matmul(x, self.head(), out_dtype=jnp.float32)

    def cross_entropy(self, x: Array, labels: Array) -> Array:
        return kernels.linear_cross_entropy(x, self.head(), labels)
