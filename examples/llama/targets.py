"""For `pallas-tune --target=examples.llama.targets:NAME` and `pallas-bench`, on random weights."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import pallas_spec as ps
from pallas_spec import kernels
from pallas_spec.workload import normal

from .config import LLAMA3_1B, SMOLLM2_135M, Config
from .generate import PAGE_SIZE, next_logits
from .model import Llama, Sequences
from .plain import PlainLlama
from .quantize import FORMATS, quantized
from .text import pack


def train_135m() -> ps.Workload:
    return training("SmolLM2-135M", SMOLLM2_135M, rows=8, length=4096)


def train_1b() -> ps.Workload:
    return training("Llama-3.2-1B", LLAMA3_1B, rows=4, length=4096)


def decode_1b() -> ps.Workload:
    return decoding("Llama-3.2-1B", LLAMA3_1B, sequences=32, capacity=8192)


def decode_1b_quantized() -> ps.Workload:
    return decoding("Llama-3.2-1B", LLAMA3_1B, sequences=32, capacity=8192, weights="int4", float8_cache=True)


def training(name: str, config: Config, rows: int, length: int, remat: bool = False) -> ps.Workload:
    """The loss and its gradients, for Zipf-distributed tokens in documents that average 512."""
    rng = np.random.default_rng(0)
    tokens = (rng.zipf(1.2, 2 * rows * length) - 1) % config.vocab_size
    documents = np.split(tokens, np.flatnonzero(rng.random(len(tokens)) < 1 / 512))
    batch = jax.tree.map(lambda x: x[:rows], pack(documents, length))  # type: ignore[arg-type]
    loss = lambda model_of: lambda weights, batch: model_of(weights).loss(batch, remat)
    ours, plain = _Models(config, Llama), _Models(config, PlainLlama)
    pairs = int((batch.positions + 1).sum(dtype=np.int64))
    attention = 2 * pairs * config.num_attention_heads * config.head_dim * config.num_hidden_layers
    return ps.Workload(
        name=f"{name} training, {rows} x {length}",
        fn=jax.value_and_grad(loss(ours)),
        args=lambda: (ours.weights(), jax.tree.map(jnp.asarray, batch)),
        forms={"accelerated": jax.value_and_grad(kernels.accelerate(loss(plain)))},
        peers={"cudnn": jax.value_and_grad(loss(plain))},
        flops=6 * (ours.size * rows * length + attention),
        target="2x plain JAX for the 135M shape and 1.35x for the 1B shape, in half the temporary memory",
    )


def decoding(
    name: str,
    config: Config,
    sequences: int,
    capacity: int,
    weights: str | None = None,
    float8_cache: bool = False,
) -> ps.Workload:
    """One token for each sequence. Lengths are from an eighth of `capacity` to all of it."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(capacity // 8, capacity + 1, sequences, np.int32)
    tokens = rng.integers(config.vocab_size, size=sequences, dtype=np.int32)
    each = -(-capacity // PAGE_SIZE)
    table = np.arange(sequences * each, dtype=np.int32).reshape(sequences, each)  # Also a dense cache.
    token = (config.num_key_value_heads, config.head_dim)
    dtype = jnp.dtype(FORMATS["float8"] if float8_cache else jnp.bfloat16)
    pages = lambda seed: normal(seed, (table.size, PAGE_SIZE, *token)).astype(dtype)
    cache = lambda: [(pages(2 * i), pages(2 * i + 1)) for i in range(config.num_hidden_layers)]
    step: Callable[..., Any] = lambda model_of: (
        lambda weights, cache, tokens, *rest: next_logits(model_of(weights), cache, tokens, Sequences(*rest))
    )
    ours, plain = _Models(config, Llama, weights), _Models(config, PlainLlama, weights)
    narrow = ", ".join([f"{weights} weights"] * bool(weights) + ["float8 cache"] * float8_cache)
    return ps.Workload(
        name=f"{name} decoding, {sequences} x {capacity}" + (narrow and f", {narrow}"),
        fn=step(ours),
        args=lambda: (ours.weights(), cache(), *map(jnp.asarray, (tokens, table, lengths))),
        peers={"cudnn": step(plain)},
        donate=(1,),
        bytes=ours.bytes_read
        + 2 * dtype.itemsize * config.num_hidden_layers * int(lengths.sum()) * int(np.prod(token)),
        target="2.5x plain JAX in bfloat16"
        if narrow
        else "80% of the copy bandwidth over weights and live cache; 1.5x plain JAX",
    )


class _Models:
    """Makes a model of one class from a list of arrays, which is the same list for either class."""

    def __init__(self, config: Config, cls: type[Llama], weights: str | None = None) -> None:
        self.dense = nnx.eval_shape(lambda: cls(config, nnx.Rngs(0)).astype(jnp.bfloat16))
        self.finish = lambda model: quantized(model, weights) if weights else model
        model = jax.eval_shape(self.finish, self.dense)
        self.tree, self.size = jax.tree.structure(model), sum(x.size for x in jax.tree.leaves(self.dense))
        read = model.layers, model.lm_head or model.embed_tokens
        self.bytes_read = sum(x.size * jax.dtypes.itemsize_bits(x.dtype) // 8 for x in jax.tree.leaves(read))

    def __call__(self, weights: list[jax.Array]) -> Llama:
        return jax.tree.unflatten(self.tree, weights)

    def weights(self) -> list[jax.Array]:
        shapes, tree = jax.tree.flatten(self.dense)
        make = lambda i, x: (
            normal(1000 + i, x.shape, scale=0.02) if x.ndim > 1 else jnp.ones(x.shape, x.dtype)
        )
        return jax.tree.leaves(
            self.finish(jax.tree.unflatten(tree, itertools.starmap(make, enumerate(shapes))))
        )
