"""Attention's gradients on Hopper, as passes of `sweep`.

Usually one pass by key gives all three: it computes each score once and adds dq into a float32 buffer.
For a fixed order of summation, or for wide heads, dq takes a pass of its own by query.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_spec.descriptors.tensor import round_up
from pallas_spec.descriptors.view import View
from pallas_spec.kernels.flash.masks import pad_to
from pallas_spec.kernels.flash.mosaic_sm90 import backward_kernel, nan_guard, tile_order, tiles
from pallas_spec.kernels.flash.mosaic_sm90.backward_kernel import Results
from pallas_spec.kernels.flash.mosaic_sm90.backward_step import BackwardPass, Want
from pallas_spec.kernels.flash.mosaic_sm90.scheduler import TileScheduler, balanced
from pallas_spec.kernels.flash.mosaic_sm90.softmax import LOG2E
from pallas_spec.kernels.flash.operands import Operands
from pallas_spec.kernels.flash.reference import non_finite_rows, sum_to, usable_logsumexp
from pallas_spec.op import Config, Problem

WIDEST_PAIR = 256  # dk and dv together, that one warpgroup's registers hold.


def is_wide(q: View, v: View) -> bool:
    return tiles.width_of(q) + tiles.width_of(v) > WIDEST_PAIR


def gradients(problem: Problem, config: Config, *operands: Any) -> tuple[Array, Array, Array]:
    x = Operands(*operands)
    call, (q, k, v) = _Call(problem, x, x.delta()), x[:3]
    batch, length, heads, _ = q.shape
    fan = call.group // config.splits

    def shaped(x: View, heads: int, dtype: Any) -> Any:
        return jax.ShapeDtypeStruct((batch, x.shape[1], heads, tiles.width_of(x)), dtype)

    roles: tuple[Want, ...] = (Want.SECOND, Want.FIRST) if is_wide(q, v) else (Want.FIRST | Want.SECOND,)
    dq_total = None
    if config.one_pass:
        roles = (roles[0] | Want.CROSS,)
        shape = (batch, round_up(length, config.block_q), heads, tiles.width_of(q))
        dq_total = jax.ShapeDtypeStruct(shape, jnp.float32)
    dtype = q.dtype if config.splits == 1 else jnp.float32
    lanes = problem.device.sms if config.persistent else None
    dk, dv, _, dq_total = call.run(
        call.sweep(True, roles, config.stages, fan),
        (config.block_k, config.block_q),
        balanced(heads // fan, 1, config.band, lanes),
        Results(shaped(k, heads // fan, dtype), shaped(v, heads // fan, dtype), total=dq_total),
    )
    if config.splits > 1:
        dk, dv = (x.reshape(*k.shape[:3], config.splits, -1).sum(axis=3) for x in (dk, dv))

    if dq_total is not None:
        dq = dq_total[:, :length] * problem.options["scale"]
    else:
        dq = call.run(
            call.sweep(False, (Want.FIRST,), config.stages),
            (config.dq_block_q, config.dq_block_k),
            balanced(heads, call.group, -(-config.band // call.group), problem.device.sms),
            Results(shaped(q, heads, q.dtype)),
        ).first
    dq, dk, dv = (dx[..., : x.shape[3]].astype(x.dtype) for dx, x in ((dq, q), (dk, k), (dv, v)))
    return dq, dk, dv


def row_sums(problem: Problem, config: Config, x: Operands, delta: Array, by_key: bool = False) -> Array:
    """The logits' gradient, summed for each query or for each key: float32 [B, N, rows]."""
    call, q, k = _Call(problem, x, delta), x.q, x.k
    batch, heads, rows = q.shape[0], q.shape[2], (k if by_key else q).shape[1]
    vector = jax.ShapeDtypeStruct((batch, heads, round_up(rows, config.block_rows)), jnp.float32)
    return call.run(
        call.sweep(by_key, (Want.ROW_SUMS,), config.stages),
        (config.block_rows, config.block_columns),
        balanced(heads, call.group, 1, problem.device.sms),
        Results(row_sums=vector),
    ).row_sums[..., :rows]


def bias_gradient(problem: Problem, config: Config, *operands: Any) -> Array:
    x = Operands(*operands)
    q, k, bias = x.q, x.k, x.bias
    if not tiles.is_matrix(bias):  # The dimension that the bias has becomes the rows.
        by_key = bias.shape[3] > 1
        sums = row_sums(problem, config, x, x.delta(), by_key)
        return sum_to(jnp.expand_dims(sums, 2 if by_key else 3), bias.shape).astype(bias.dtype)

    call = _Call(problem, x, x.delta())
    batch, length, heads, _ = q.shape
    blocks = (config.block_rows, config.block_columns)
    order = balanced(heads, call.group, 1, problem.device.sms)
    shared = (bias.shape[0] < batch, bias.shape[1] < heads)
    ordered = problem.options["deterministic"] and any(shared)
    if ordered:
        order = lambda steps: tile_order.by_owner((batch, heads, steps.shape[1]), shared)
    shape = (*bias.shape[:2], *map(round_up, bias.shape[2:], blocks))
    total = jax.ShapeDtypeStruct(shape, jnp.float32 if any(shared) else bias.dtype)
    how = dataclasses.replace(call.sweep(False, (Want.BIAS,), config.stages), ordered=ordered)
    return (
        call.run(how, blocks, order, Results(total=total))
        .total[..., :length, : k.shape[1]]
        .astype(bias.dtype)
    )


class _Call:
    """The operands of a gradient op, and what every pass derives from them."""

    def __init__(self, problem: Problem, x: Operands, delta: Array) -> None:
        self.queries, self.keys, self.bias, self.sinks = (x.q, x.dout), (x.k, x.v), x.bias, x.sinks
        self.lse, self.delta = x.lse.materialize(), delta
        self.visibility = x.visibility().on_host(problem.options["diagonals"])
        self.group = x.q.shape[2] // x.k.shape[2]
        self.scaling = x.scaling(problem.options)

    def sweep(self, by_key: bool, roles: tuple[Want, ...], stages: int, fan: int = 1) -> BackwardPass:
        return BackwardPass(by_key, roles, self.group, fan, stages, self.scaling)

    def run(
        self, how: BackwardPass, blocks: tuple[int, int], order: Callable[..., Any], results: Results
    ) -> Results:
        rows, columns = blocks
        visibility, bias, kept, streamed = self.visibility, self.bias, self.queries, self.keys
        if how.by_key:
            visibility, bias, kept, streamed = visibility.transposed(), bias and bias.mT, streamed, kept
        kept_tiles = (tiles.head_tiles(kept[0], rows), tiles.head_tiles(kept[1], rows))
        streamed_tiles = (tiles.head_tiles(streamed[0], columns), tiles.head_tiles(streamed[1], columns))

        # Only what a matmul sums over needs cleaning.
        kept_dirty = streamed_dirty = None
        if Want.CROSS in how.wants:
            kept_dirty = nan_guard.dirty_blocks(visibility, self._suspect_keys, kept_tiles[0])
        if Want.FIRST in how.wants:
            suspects = self._suspect_queries if how.by_key else self._suspect_keys
            streamed_dirty = nan_guard.dirty_blocks(visibility, suspects, *streamed_tiles)
        operands = backward_kernel.Operands(
            TileScheduler.plan(visibility, rows, columns, order, how.fan),
            kept_tiles,
            streamed_tiles,
            pad_to(self._statistics, 3, columns if how.by_key else rows),
            tiles.Bias.of(bias, visibility.rows, rows, columns),
            kept_dirty,
            streamed_dirty,
        )
        return backward_kernel.run(how, operands, results)

    @functools.cached_property
    def _statistics(self) -> Array:
        top, rest = jnp.unstack(usable_logsumexp(self.lse, self.delta), axis=2)
        return jnp.stack([top, rest * LOG2E, self.delta], axis=2)

    def _suspect_keys(self) -> Array:
        return non_finite_rows(self.keys[0].materialize())

    def _suspect_queries(self) -> Array:
        """A query that is not finite shows in its logsumexp, unless a sink or a soft cap covers for it."""
        suspects = ~(jnp.isfinite(self.lse).all(axis=2) & jnp.isfinite(self.delta))
        if self.sinks is not None or self.scaling.soft_cap:
            suspects |= non_finite_rows(self.queries[0].materialize())
        return suspects
