"""A flat batch on Hopper: split-KV for the sequences with few queries, and the prefill kernel for the rest.

Which are which is known only at run time. One pass then picks each token's result, and joins its splits.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_spec.descriptors.shared_memory import smem_overflow
from pallas_spec.descriptors.tensor import TILE_ROWS, TensorDesc, round_up
from pallas_spec.descriptors.view import View, materialize, view
from pallas_spec.dispatch.launch import poisoned
from pallas_spec.kernels.common.cost import memoized
from pallas_spec.kernels.flash.masks import Mask
from pallas_spec.kernels.flash.mosaic_sm90.heuristics import SPARE_REGISTERS
from pallas_spec.kernels.flash.mosaic_sm90.tiles import width_of
from pallas_spec.kernels.flash.operands import MAX_HEAD_SIZE, Scaling, scaled_sinks
from pallas_spec.kernels.flash.split_kv import Partial, causal_bounds, combine
from pallas_spec.kernels.gemm.operands import sums_before
from pallas_spec.kernels.paged import flat
from pallas_spec.kernels.paged.flat import Strips, Tokens, take
from pallas_spec.kernels.paged.mosaic_sm90 import prefill
from pallas_spec.kernels.paged.mosaic_sm90.decode import PagedDecoding, attend_in_splits, cache_of
from pallas_spec.kernels.paged.mosaic_sm90.prefill import BLOCK_Q
from pallas_spec.kernels.paged.operands import Paged
from pallas_spec.notes import before_kernel
from pallas_spec.op import Config, Heuristics, Kernel, Problem


def _prefill_extents(x: Paged) -> tuple[int, int]:
    """Returns the most strips that the long sequences take, and the rows that hold them."""
    tokens = x.q.shape[0]
    sequences = min(x.table.shape[0], tokens // (flat.strip_height(x) + 1))
    rows = round_up(tokens + (TILE_ROWS - 1) * sequences, TILE_ROWS)
    return flat.most_strips(tokens, sequences, BLOCK_Q), rows


def _run(problem: Problem, config: Config, *views: View | None) -> tuple[Array, Array]:
    x, scaling = Paged(*views), Scaling.of(problem.options)
    tokens = Tokens.of(materialize(x.counts), materialize(x.lengths), x.q.shape[0], x.capacity)
    sinks, long = scaled_sinks(x.sinks, x.q, scaling), tokens.counts > flat.strip_height(x)
    decoded, decoded_lse = _decoded(problem, config, x, tokens, ~long, sinks)
    read, read_lse, found = _prefilled(problem, config, x, tokens, long, sinks)
    is_long = take(long, tokens.sequence)
    out = jnp.where(is_long[:, None, None], read, decoded.astype(read.dtype))
    lse = scaling.logsumexp(jnp.where(is_long[:, None, None], read_lse, decoded_lse)[..., None], x.sinks)
    return poisoned(tokens.finished(out, lse[:, 0], found | ~is_long | ~tokens.live), views)


def _decoded(
    problem: Problem, config: Config, x: Paged, tokens: Tokens, chosen: Array, sinks: Array | None
) -> tuple[Array, Array]:
    """Returns out [T, N, V] and `lse` [T, N, 2], for the tokens of the chosen sequences."""
    height = flat.strip_height(x)
    strips = Strips.of_sequences(tokens, chosen, height)

    def of_tokens(part: Array) -> Array:
        part = part.reshape(*part.shape[:3], height, -1, part.shape[4])
        return part.at[strips.strip, :, :, strips.row].get(mode="promise_in_bounds")

    splits = Partial(
        *map(
            of_tokens,
            attend_in_splits(strips.padded(x, height)._replace(table=x.table), config, problem.options),
        )
    )
    out, lse = combine(splits, sinks, 1, Scaling.of(problem.options).unit)
    return out[:, 0], lse[..., 0]


def _prefilled(
    problem: Problem, config: Config, x: Paged, tokens: Tokens, chosen: Array, sinks: Array | None
) -> tuple[Array, Array, Array]:
    """Returns what `_decoded` does, and for each token whether its window and all its pages are in range."""
    (count, rows), window = _prefill_extents(x), materialize(x.window)
    strips = Strips.of(tokens, chosen, BLOCK_Q, count)
    bounds, valid = causal_bounds(
        strips.lengths, strips.rows, window, max_queries=BLOCK_Q, capacity=x.capacity
    )
    offsets = sums_before(jnp.where(chosen, -(-tokens.counts // TILE_ROWS) * TILE_ROWS, 0), len(chosen) + 1)
    moved = offsets[:-1] - tokens.starts  # From a sequence's tokens to its rows.
    source = jnp.arange(rows, dtype=jnp.int32) - take(moved, flat.owners(offsets[1:], rows))
    reason = (
        f"copy of {x.q.dtype.name}{list(x.q.shape)}, because TMA reads a sequence from a multiple of 8 rows"
    )
    q = before_kernel(reason, lambda q, source: take(q.materialize(), source)[None])(x.q, source)

    start = bounds.interval(0)[0]
    places = prefill.Place(
        strips.sequence,
        strips.first + take(moved, strips.sequence),
        strips.rows,
        start,
        jnp.maximum(bounds.keys, start + 1),
    )
    mask = Mask(count, BLOCK_Q, x.capacity, jnp.stack(bounds[:4], axis=1))
    scaling = Scaling.of(problem.options)
    cache, sms = cache_of(x, problem.options), problem.device.sms
    out, lse = prefill.attend(
        view(q), cache, mask, places, strips.used, sinks, config.prefill_block_k, scaling, sms
    )

    lo, hi = map(strips.of_tokens, mask.intervals()[:2])
    missing = x.sees_missing_page(take(x.table.materialize(), tokens.sequence), lo, hi)
    lse = lse.at[strips.strip, :, :, strips.row].get(mode="promise_in_bounds")
    return (
        take(out, jnp.arange(len(lo), dtype=jnp.int32) + take(moved, tokens.sequence)),
        lse,
        take(valid, strips.strip) & ~missing,
    )


class Mixed(Heuristics):
    """The split-KV kernel's config, and the prefill kernel's `prefill_block_k`."""

    def __init__(self, problem: Problem, padded_op: Any) -> None:
        super().__init__(problem)
        self.x = Paged(*problem.operands)
        self.decoding = PagedDecoding(flat.padded_problem(problem, padded_op, self.x.table.shape[0]))

    def space(self) -> Mapping[str, Sequence[Any]]:
        return {**self.decoding.space(), "prefill_block_k": (64, 128)}

    def unsupported(self) -> str | None:
        if max(map(width_of, self.decoding.cache[:2])) > MAX_HEAD_SIZE:
            return f"its heads have at most {MAX_HEAD_SIZE} elements"
        if self.x.q.shape[0] <= flat.strip_height(self.x):
            return "so few tokens need no prefill kernel"
        return self.decoding.unsupported()

    def slower(self) -> str | None:
        return self.decoding.slower()

    @memoized
    def _descs(self, block_k: int) -> prefill.Descs:
        strips, rows = _prefill_extents(self.x)
        q = view(jax.ShapeDtypeStruct((1, rows, *self.x.q.shape[1:]), self.x.q.dtype))
        return prefill.Descs.of(q, self.decoding.cache, strips, block_k)

    def blocks(self, config: Config) -> Mapping[str, TensorDesc]:
        return self.decoding.blocks(config)

    def illegal(self, config: Config) -> str | None:
        return self._prefill_illegal(config.prefill_block_k) or self.decoding.illegal(config)

    @memoized
    def _prefill_illegal(self, block_k: int) -> str | None:
        descs = self._descs(block_k)
        registers = (width_of(self.decoding.cache.v) + 1.5 * block_k) / 2 + SPARE_REGISTERS
        if registers > prefill.REGISTERS[descs.buffers.narrow].consumer:
            return "the prefill's scores and output do not fit in registers"
        return smem_overflow(descs.scratch(), self.problem.device)

    def cost(self, config: Config) -> float:
        """The last pass reads each split for every token. Long steps suit a prefill, as in `attention`."""
        joining = 4 * config.splits * self.x.q.size / (self.problem.device.l2_rate * self.problem.device.sms)
        return (self.decoding.cost(config) + joining / self.problem.device.clock) * (
            1 + 8 / config.prefill_block_k
        )


def kernel(padded_op: Any) -> Kernel:
    heuristics = functools.partial(Mixed, padded_op=padded_op)
    return Kernel.of(
        heuristics, backend="mosaic", name="mixed_sm90", run=_run, architectures=(9,), poisons=True
    )
