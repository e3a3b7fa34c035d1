"""Serves a queue of prompts from a paged cache, with continuous batching and chunked prefill.

Two programs are compiled, whatever the prompts' lengths. One reads a flat batch of a fixed size, in which
sequences that decode have a token each and prompts fill the rest. The other only decodes, in a loop on the
device.
"""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .model import Llama, Pages, Sequences

PAGE_SIZE = 64
COLDEST = 1e-30  # At a lower temperature, logits could overflow.


def empty_cache(model: Llama, pages: int, dtype: Any = None) -> list[Pages]:
    shape = (pages, PAGE_SIZE, model.config.num_key_value_heads, model.config.head_dim)
    zeros = lambda: jnp.zeros(shape, dtype or model.embed_tokens.embedding.dtype)
    return [(zeros(), zeros()) for _ in model.layers]


def next_logits(
    model: Llama, cache: list[Pages], tokens: Array, sequences: Sequences
) -> tuple[Array, list[Pages]]:
    """The logits after each sequence's last token."""
    x, cache = model.read(cache, tokens, sequences)
    return model.logits(x if sequences.starts is None else x[sequences.starts[1:] - 1]), cache


class Sampler(NamedTuple):
    """A draw depends on the prompt's number and the token's position, and so not on the schedule."""

    key: Array
    numbers: Any  # [sequences]
    temperature: Any  # None is greedy.

    def __call__(self, logits: Array, lengths: Array) -> Array:
        if self.temperature is None:
            return logits.argmax(-1)
        key = lambda number, length: jax.random.fold_in(jax.random.fold_in(self.key, number), length)
        return jax.vmap(jax.random.categorical)(
            jax.vmap(key)(self.numbers, lengths), logits / self.temperature
        )


@functools.partial(jax.jit, donate_argnames="cache")
def mixed_step(
    model: Llama, cache: list[Pages], tokens: Array, sequences: Sequences, sample: Sampler
) -> tuple[Array, list[Pages]]:
    logits, cache = next_logits(model, cache, tokens, sequences)
    return sample(logits, sequences.lengths), cache


@functools.partial(jax.jit, static_argnames="count", donate_argnames="cache")
def decode(
    model: Llama,
    cache: list[Pages],
    tokens: Array,
    sequences: Sequences,
    sample: Sampler,
    limits: Array,
    enough: Array,
    count: int,
) -> tuple[Array, list[Pages]]:
    """Decodes while `enough` sequences run. Returns their tokens [sequences, count], padded with -1."""

    def advance(state: Any) -> Any:
        step, tokens, lengths, made, cache = state  # A sequence that has ended has a length of 0.
        logits, cache = next_logits(model, cache, tokens, sequences._replace(lengths=lengths))
        tokens = jnp.where(lengths > 0, sample(logits, lengths), 0)
        goes_on = (
            (lengths > 0) & (lengths + 1 < limits) & ~jnp.isin(tokens, np.int32(model.config.eos_token_ids))
        )
        made = made.at[:, step].set(jnp.where(lengths > 0, tokens, -1))
        return step + 1, tokens, jnp.where(goes_on, lengths + 1, 0), made, cache

    start = 0, tokens, sequences.lengths, jnp.full((len(tokens), count), -1), cache
    return jax.lax.while_loop(lambda state: (state[2] > 0).sum() >= enough, advance, start)[3:]


@dataclasses.dataclass
class Request:
    number: int
    tokens: list[int]  # The prompt, and then what is generated.
    limit: int  # The most there may be of them.
    pages: int
    cached: int = 0
    done: bool = False

    @property
    def unread(self) -> list[int]:
        return [] if self.done else self.tokens[self.cached :]


class Server:
    """Holds `batch` requests at a time. One that is done gives its pages to the next in the queue."""

    def __init__(self, model: Llama, requests: Sequence[Request], batch: int, cache_dtype: Any) -> None:
        needs = sorted(x.pages for x in requests)[-batch:]
        self.model, self.queue = model, collections.deque(requests)
        self.running = [Request(0, [], 0, 0, done=True)] * len(needs)
        self.free, self.table = list(range(sum(needs))), np.full((len(needs), needs[-1]), -1, np.int32)
        self.cache = empty_cache(model, sum(needs), cache_dtype)

    def admit(self) -> bool:
        """Returns whether there is work left."""
        for slot, old in enumerate(self.running):
            if old.done and self.queue:
                self.running[slot] = new = self.queue.popleft()
                free = self.table[slot, : old.pages].tolist() + self.free
                self.table[slot, : new.pages], self.free = free[: new.pages], free[new.pages :]
        return not all(x.done for x in self.running)

    def record(self, request: Request, tokens: Sequence[int]) -> None:
        request.cached = len(request.tokens) + len(tokens) - 1
        ends = tokens[-1] in self.model.config.eos_token_ids
        request.tokens += tokens[: len(tokens) - ends]
        request.done = ends or len(request.tokens) == request.limit

    def read(self, chunk: int, sample: Sampler) -> None:
        """Takes a step of `chunk` tokens. The fewest unread go first, so no prompt stalls a decode."""
        parts: list[list[int]] = [[] for _ in self.running]
        for slot, request in sorted(enumerate(self.running), key=lambda x: len(x[1].unread)):
            parts[slot] = request.unread[: chunk - sum(map(len, parts))]
            request.cached += len(parts[slot])
        starts, tokens = np.int32(np.cumsum([0, *map(len, parts)])), np.zeros(chunk, np.int32)
        tokens[: starts[-1]] = np.concatenate(parts)
        sequences = Sequences(self.table, np.int32([x.cached for x in self.running]), starts)
        chosen, self.cache = mixed_step(self.model, self.cache, tokens, sequences, sample)
        for request, part, token in zip(self.running, parts, chosen.tolist()):
            if part and not request.unread:
                self.record(request, [token])

    def decode(self, count: int, sample: Sampler) -> None:
        """Decodes until a place is free for the queue, or else to the end."""
        rows = [(0, 0, 0) if x.done else (x.tokens[-1], len(x.tokens), x.limit) for x in self.running]
        tokens, lengths, limits = np.array(rows, np.int32).T
        enough = len(rows) if self.queue else 1
        made, self.cache = decode(
            self.model, self.cache, tokens, Sequences(self.table, lengths), sample, limits, enough, count
        )
        for request, row in zip(self.running, np.asarray(made)):
            if not request.done:
                self.record(request, row[row >= 0].tolist())


def generate(
    model: Llama,
    prompts: Sequence[Sequence[int]],
    count: int,
    temperature: float = 0,
    seed: int = 0,
    batch: int = 8,
    chunk: int = 256,
    cache_dtype: Any = None,
) -> list[list[int]]:
    """Up to `count` tokens after each prompt, less the token that ends it."""
    pages = lambda prompt: -(-(len(prompt if model.paged else max(prompts, key=len)) + count) // PAGE_SIZE)
    requests = [Request(i, list(x), len(x) + count, pages(x)) for i, x in enumerate(prompts)]
    server = Server(model, requests, batch, cache_dtype)
    while server.admit():
        numbers = np.int32([x.number for x in server.running])
        sample = Sampler(jax.random.key(seed), numbers, temperature if temperature > COLDEST else None)
        if any(len(x.unread) > 1 for x in server.running):
            server.read(chunk, sample)
        else:
            server.decode(count, sample)
    return [request.tokens[len(prompt) :] for request, prompt in zip(requests, prompts)]
