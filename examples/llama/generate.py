"""Generation with a paged cache. Prompts are read one by one, and then continued together."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import pallas_spec as ps

from .model import Llama, Pages

PAGE_SIZE = 64
BUCKETS = [PAGE_SIZE << n for n in range(12)]


def read_prompt(model: Llama, tokens: Array) -> tuple[Array, list[Any]]:
    """The last hidden states of a prompt [1, length], and each layer's keys and values."""
    attend = lambda q, k, v, _: (model.attention(q, k, v), (k, ps.view(v).materialize()))
    return model.hidden(tokens, jnp.arange(tokens.shape[1])[None], attend)


@ps.specialize(buckets={"tokens": {1: BUCKETS}}, max_variants=len(BUCKETS))
def prefill(model: Llama, tokens: Array, tokens_length: Array) -> tuple[Array, list[Any]]:
    """The logits after a prompt, and each layer's keys and values. It compiles once a bucket."""
    x, kept = read_prompt(model, tokens)
    return model.logits(x[:, tokens_length - 1]), kept


@functools.partial(jax.jit, donate_argnums=1)
def store(model: Llama, cache: list[Pages], kept: list[Any], table: Array, lengths: Array) -> list[Pages]:
    return [model.append(pages, k, v, table, lengths, lengths) for pages, (k, v) in zip(cache, kept)]


def decode_step(
    model: Llama, cache: list[Pages], tokens: Array, table: Array, lengths: Array
) -> tuple[Array, list[Pages]]:
    """The logits after one more token of each sequence, which `lengths` already counts."""

    def attend(q: Any, k: Any, v: Any, pages: Pages) -> tuple[Array, Pages]:
        pages = model.append(pages, k, v, table, lengths)
        return model.cached_attention(q, pages, table, lengths), pages

    x, cache = model.hidden(tokens[:, None], lengths[:, None] - 1, attend, cache)
    return model.logits(x[:, 0]), cache


@functools.partial(jax.jit, static_argnames=("count", "temperature"), donate_argnames="cache")
def decode(
    model: Llama,
    cache: list[Pages],
    logits: Array,
    table: Array,
    lengths: Array,
    key: Array,
    *,
    count: int,
    temperature: float,
) -> tuple[Array, list[Pages]]:
    """Up to `count` more tokens of each sequence, in one loop on the device, which ends when all have."""

    def choose(step: Any, logits: Array) -> Array:
        if temperature == 0:
            return logits.argmax(-1)
        return jax.random.categorical(jax.random.fold_in(key, step), logits / temperature)

    def unfinished(state: Any) -> Array:
        step, tokens, _ = state
        return (step < count) & ~jnp.isin(tokens, np.int32(model.config.eos_token_ids)).any(1).all()

    def advance(state: Any) -> Any:
        step, tokens, cache = state
        logits, cache = decode_step(model, cache, tokens[:, step - 1], table, lengths + step)
        return step + 1, tokens.at[:, step].set(choose(step, logits)), cache

    tokens = jnp.full((len(lengths), count), -1).at[:, 0].set(choose(0, logits))
    return jax.lax.while_loop(unfinished, advance, (1, tokens, cache))[1:]


def page_table(capacities: np.ndarray, paged: bool) -> np.ndarray:
    """Gives each sequence the pages for so many tokens, or, for a dense cache, those for the longest."""
    counts = -(-capacities // PAGE_SIZE)
    counts = counts if paged else np.full_like(counts, counts.max())
    columns = np.arange(counts.max())
    return np.int32(np.where(columns < counts[:, None], (counts.cumsum() - counts)[:, None] + columns, -1))


def empty_cache(model: Llama, table: np.ndarray) -> list[Pages]:
    """Each layer's pages, as many as the table names."""
    shape = (table.max() + 1, PAGE_SIZE, model.config.num_key_value_heads, model.config.head_dim)
    zeros = lambda: jnp.zeros(shape, model.embed_tokens.embedding.dtype)
    return [(zeros(), zeros()) for _ in model.layers]


def generate(
    model: Llama, prompts: Sequence[Sequence[int]], count: int, temperature: float = 0, seed: int = 0
) -> list[list[int]]:
    """Up to `count` tokens after each prompt, less the token that ends it."""
    config, lengths = model.config, np.int32([len(prompt) for prompt in prompts])
    table = page_table(lengths + count, model.paged)
    cache, logits = empty_cache(model, table), []
    for i, prompt in enumerate(prompts):
        last, kept = prefill(model, np.int32([prompt]))
        cache = store(model, cache, kept, table[i : i + 1], lengths[i : i + 1])
        logits.append(last)
    tokens, _ = decode(
        model,
        cache,
        jnp.concatenate(logits),
        table,
        lengths,
        jax.random.key(seed),
        count=count,
        temperature=temperature,
    )
    return [
        list(itertools.takewhile(lambda t: t not in config.eos_token_ids, row)) for row in tokens.tolist()
    ]
