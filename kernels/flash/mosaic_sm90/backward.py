"""Attention's gradients on Hopper: which passes of `backward_kernel` a config makes, and their descriptors.

Usually one pass by key gives all three: it computes each score once and adds dQ into a float32 buffer.
For a fixed order of summation, or for wide heads, dQ takes a pass of its own by query.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_spec.descriptors.tensor import TensorDesc, round_up, with_common_swizzle
from pallas_spec.descriptors.view import View
from pallas_spec.kernels.common.in_place import from_zeros
from pallas_spec.kernels.common.layouts import WARPGROUP_ROWS
from pallas_spec.kernels.common.tma_store import chunk_width
from pallas_spec.kernels.flash.masks import pad_to
from pallas_spec.kernels.flash.mosaic_sm90 import backward_kernel, nan_guard, statistics, tiles
from pallas_spec.kernels.flash.mosaic_sm90.backward_kernel import BackwardPass, Inputs, Output, Results
from pallas_spec.kernels.flash.mosaic_sm90.masking import Bias, TileDropout, TileMask
from pallas_spec.kernels.flash.mosaic_sm90.scheduler import Order, TileScheduler, by_owner, longest_first
from pallas_spec.kernels.flash.mosaic_sm90.statistics import Prepared
from pallas_spec.kernels.flash.operands import Operands, is_matrix
from pallas_spec.kernels.flash.reference import sum_to
from pallas_spec.op import Config, Problem

WIDEST_PAIR = 256  # dK and dV together, that one warpgroup's registers hold.


def is_wide(x: Operands) -> bool:
    return tiles.width_of(x.q) + tiles.width_of(x.v) > WIDEST_PAIR


def gradient_passes(x: Operands, config: Config, dtype: Any) -> list[BackwardPass]:
    """The pass by key, and unless that gives dQ too, the pass by query."""
    roles = (Output.DV, Output.DQ_OR_DK) if is_wide(x) else (Output.DQ_OR_DK | Output.DV,)
    if config.one_pass:
        roles = (roles[0] | Output.DQ_ATOMIC,)
    fan, wider = x.group // config.splits, dtype != x.q.dtype
    by_key = BackwardPass(
        True, roles, config.block_k, config.block_q, config.stages, fan, unrounded=wider or fan < x.group
    )
    by_query = BackwardPass(False, (Output.DQ_OR_DK,), config.dq_block_q, config.dq_block_k, config.stages)
    by_query = dataclasses.replace(by_query, unrounded=wider)
    return [by_key] if config.one_pass else [by_key, by_query]


def row_sums_pass(config: Config, by_key: bool = False) -> BackwardPass:
    return BackwardPass(by_key, (Output.ROW_SUMS,), config.block_rows, config.block_columns, config.stages)


def bias_pass(x: Operands, config: Config, ordered: bool = False) -> BackwardPass:
    """The gradient of a bias that is a vector over the keys is the row sums of a pass by key."""
    if not is_matrix(x.bias):
        return row_sums_pass(config, by_key=True)
    return dataclasses.replace(row_sums_pass(config), roles=(Output.DBIAS,), ordered=ordered)


def describe(
    x: Operands, plan: BackwardPass, per_query: Array | None = None, words: Array | None = None
) -> tuple[Inputs, Results]:
    """The descriptors of a pass. Its statistics and its columns' dropout `words` are abstract by default."""
    (batch, length, heads, _), rows, columns = x.q.shape, plan.tile_rows, plan.block_columns
    views = (x.k, x.v, x.q, x.dout) if plan.by_key else (x.q, x.dout, x.k, x.v)
    descs = with_common_swizzle(*map(tiles.head_tiles, views, (rows, rows, columns, columns)))
    shape = (batch, heads, 3, round_up(length, plan.queries))
    given: Any = jax.ShapeDtypeStruct(shape, jnp.float32) if per_query is None else per_query
    shape = (batch, heads, 1, round_up(views[2].shape[1], columns))
    by_column: Any = jax.ShapeDtypeStruct(shape, jnp.uint32) if words is None else words.reshape(shape)
    inputs = Inputs(
        descs[:2],
        descs[2:],
        tiles.bias_tiles(_oriented_bias(x, plan), rows, columns),
        TensorDesc(given, (None, None, 3, columns), "tma") if plan.by_key else tiles.row_values(given),
        [] if x.seeds is None else [TensorDesc(by_column, (None, None, 1, columns), "tma")],
    )

    results: dict[str, TensorDesc] = {}
    summed = {name: v for name, v in zip(("dq_or_dk", "dv"), views) if Output[name.upper()] in plan.outputs}
    dtype = jnp.float32 if plan.unrounded else x.q.dtype
    for name, operand in summed.items():
        shape = (batch, operand.shape[1], heads // plan.fan, tiles.width_of(operand))
        chunk = chunk_width([tiles.width_of(y) for y in summed.values()], dtype)
        results[name] = tiles.result_tiles(shape, dtype, chunk)
    if Output.DQ_ATOMIC in plan.outputs:
        shape = (batch, round_up(length, columns), heads, tiles.width_of(x.q))
        chunk = chunk_width([shape[3], backward_kernel.dq_width(descs[0], columns)], jnp.float32)
        results["dq_atomic"] = tiles.result_tiles(shape, jnp.float32, chunk)
    if Output.DBIAS in plan.outputs:
        dtype = jnp.float32 if any(_shared(x)) else x.bias.dtype
        padded = (*x.bias.shape[:2], *map(round_up, x.bias.shape[2:], (rows, columns)))
        block = (None, None, WARPGROUP_ROWS, chunk_width([columns], dtype))
        results["dbias"] = TensorDesc(jax.ShapeDtypeStruct(padded, dtype), block, "swizzled")
    if Output.ROW_SUMS in plan.outputs:
        vector = jax.ShapeDtypeStruct((batch, heads, round_up(views[0].shape[1], rows)), jnp.float32)
        results["row_sums"] = tiles.row_values(vector)
    return inputs, Results(**results)


def gradients(problem: Problem, config: Config, *operands: View | None) -> tuple[Array, Array, Array]:
    """Returns dQ, dK and dV."""
    x = Operands(*operands)
    (length, heads), sms = x.q.shape[1:3], problem.device.sms
    dtype = x.gradient_dtype(problem.options)
    by_key, *by_query = gradient_passes(x, config, dtype)
    total = describe(x, by_key)[1].dq_atomic
    block = max(plan.queries for plan in (by_key, *by_query))
    prepared = statistics.prepare(x, block, None if total is None else total.ref)
    order = longest_first(heads // by_key.fan, 1, config.band, sms if config.persistent else None)
    dk, dv, dq, *_ = _run(problem, x, prepared, by_key, order)
    if config.splits > 1:
        dk, dv = (part.reshape(*x.k.shape[:3], config.splits, -1).sum(axis=3) for part in (dk, dv))
    if by_query:
        order = longest_first(heads, x.group, -(-config.band // x.group), sms)
        dq = _run(problem, x, prepared, by_query[0], order).dq_or_dk
    else:
        dq = dq[:, :length] * problem.options["scale"]
    dq, dk, dv = (dx[..., : of.shape[3]].astype(dtype) for dx, of in zip((dq, dk, dv), x))
    return dq, dk, dv


def row_sums(problem: Problem, config: Config, x: Operands, delta: Array, by_key: bool = False) -> Array:
    """The logits' gradient, summed for each query or for each key: float32 [B, N, rows]."""
    order = longest_first(x.q.shape[2], x.group, 1, problem.device.sms)
    plan = row_sums_pass(config, by_key)
    sums = _run(problem, x, statistics.from_delta(x, delta, plan.queries), plan, order).row_sums
    return sums[..., : (x.k if by_key else x.q).shape[1]]


def bias_gradient(problem: Problem, config: Config, *operands: View | None) -> Array:
    x = Operands(*operands)
    (length, heads), shared = x.q.shape[1:3], _shared(x)
    plan = bias_pass(x, config, problem.options["deterministic"] and any(shared))
    if Output.ROW_SUMS in plan.outputs:
        sums = row_sums(problem, config, x, x.delta(), by_key=True)
        return sum_to(sums[:, :, None], x.bias.shape).astype(x.bias.dtype)
    order = by_owner(heads, shared) if plan.ordered else longest_first(heads, x.group, 1, problem.device.sms)
    dbias = _run(problem, x, statistics.from_delta(x, x.delta(), plan.queries), plan, order).dbias
    return dbias[..., :length, : x.k.shape[1]].astype(x.bias.dtype)


def _shared(x: Operands) -> tuple[bool, bool]:
    """Whether the bias is shared by the batch, and by the heads."""
    return x.bias.shape[0] < x.q.shape[0], x.bias.shape[1] < x.q.shape[2]


def _oriented_bias(x: Operands, plan: BackwardPass) -> View | None:
    return x.bias.mT if plan.by_key and x.bias is not None else x.bias


def _run(problem: Problem, x: Operands, prepared: Prepared, plan: BackwardPass, order: Order) -> Results:
    """Launches a pass, and returns its results as arrays."""
    blocks = (plan.tile_rows, plan.block_columns)
    scaling = x.scaling(problem.options)
    mask = x.full_mask().on_host(problem.options["diagonals"])
    mask = mask.transposed() if plan.by_key else mask
    dropout = TileDropout.of(x, problem.options, *blocks, plan.by_key)
    inputs, results = describe(x, plan, prepared.statistics, dropout.by_column if dropout else None)

    # Only what a wgmma sums over needs cleaning.
    dirty = None
    if Output.DQ_OR_DK in plan.outputs:
        found = prepared.dirty if plan.by_key else None
        # A query that is not finite shows in its logsumexp, unless a sink or a soft cap covers for it.
        if plan.by_key and mask.hides_anything and (x.sinks or scaling.soft_cap):
            found = prepared.dirty | pad_to(
                nan_guard.non_finite(x.q, WARPGROUP_ROWS), 2, prepared.dirty.shape[2]
            )
        dirty = nan_guard.dirty_blocks(mask, *inputs.streamed, found=found)
    if Output.DQ_ATOMIC in plan.outputs:
        plan = dataclasses.replace(plan, cleans_keys=nan_guard.is_needed(mask, inputs.resident[0]))
    # Warpgroups that share their dS must take the same steps. A narrow plan takes three more launches unless
    # it is made on the host, which pays only where documents are short.
    narrow = Output.DQ_ATOMIC not in plan.outputs and (mask.xp is np or x.q_ids is not None)
    scheduler = TileScheduler.plan(mask, *blocks, order, plan.fan, narrow)
    params = backward_kernel.Params(
        scheduler,
        TileMask.plan(mask, *blocks),
        inputs,
        Bias.of(_oriented_bias(x, plan), mask.rows, *blocks),
        dropout and dataclasses.replace(dropout, by_column=None),
        dirty,
    )

    def launch(totals: Results) -> Results:
        fresh = results._replace(dq_atomic=None, dbias=None)
        written = backward_kernel.launch(plan, x.group, scaling, params, fresh, totals)
        return Results(*(None if desc is None else desc.array for desc in written))

    def in_place(refs: Results) -> None:
        if refs.dq_atomic is not None:  # XLA would fill every layer's at once, and keep them all.
            refs.dq_atomic.set(prepared.dq)
        held = Results(*(None if desc is None else desc.holding(ref) for desc, ref in zip(results, refs)))
        for ref, array in zip(refs, launch(Results(dq_atomic=held.dq_atomic, dbias=held.dbias))):
            if array is not None:
                ref.set(array)

    if results.dq_atomic is None and results.dbias is None:
        return launch(Results())
    return from_zeros(in_place, Results(*(None if desc is None else desc.ref for desc in results)))
