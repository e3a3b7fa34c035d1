"""The attention forward kernel for Hopper, after FlashAttention-3.

Persistent thread blocks take tiles of queries, 64 to a warpgroup. Each step starts two matmuls, this
block's scores and the previous block's weights times its values, and computes the softmax while the
second runs. Warpgroups also take turns to start their matmuls, so one's softmax covers another's.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.descriptors.tensor import TensorDesc, round_up
from pallas_spec.descriptors.view import View, materialize
from pallas_spec.kernels.common import layouts
from pallas_spec.kernels.common.pipeline import Pipeline
from pallas_spec.kernels.common.warp_specialized import accumulator, launch, product
from pallas_spec.kernels.flash import operands as op
from pallas_spec.kernels.flash import remainder
from pallas_spec.kernels.flash.mosaic_sm90 import nan_guard, softmax, tiles
from pallas_spec.kernels.flash.mosaic_sm90.scheduler import WARPGROUP_ROWS, TileScheduler, WorkTile, balanced
from pallas_spec.kernels.flash.reference import non_finite_rows
from pallas_spec.op import Config, Problem

STAGING_BYTES = 16384  # For each warpgroup's output.


class Operands(NamedTuple):
    walk: TileScheduler
    q: TensorDesc
    k: TensorDesc
    v: TensorDesc
    bias: tiles.Bias
    sinks: Any
    dirty: Any


class Scratch(NamedTuple):
    queries: Pipeline
    keys: Pipeline  # And the bias.
    values: Pipeline
    staging: Any
    turns: Any


def run(problem: Problem, config: Config, *views: View | None) -> Any:
    x = op.Operands(*views)
    q, k, v = x[:3]
    batch, length, heads, _ = q.shape
    group, warpgroups = heads // k.shape[2], config.block_q // WARPGROUP_ROWS
    visibility = x.visibility().on_host(problem.options["diagonals"])
    order = balanced(heads, group, config.band, problem.device.sms if config.persistent else None)
    v_tiles = tiles.head_tiles(v, config.block_k)
    operands = Operands(
        TileScheduler.plan(visibility, config.block_q, config.block_k, order),
        tiles.head_tiles(q, config.block_q),
        tiles.head_tiles(k, config.block_k),
        v_tiles,
        tiles.Bias.of(x.bias, length, config.block_q, config.block_k),
        materialize(x.sinks),
        nan_guard.dirty_blocks(visibility, lambda: non_finite_rows(v.materialize()), v_tiles),
    )
    swizzle = tiles.shared_swizzle(operands.q, operands.k, operands.v)

    def ring(desc: TensorDesc, stages: int, *more: Any) -> Pipeline:
        buffer = tiles.wgmma_smem((stages, *desc.tile_shape), desc.dtype, swizzle)
        return Pipeline.scratch([buffer, *more], stages, readers=warpgroups, teams=nan_guard.TEAMS)

    scratch = Scratch(
        ring(operands.q, config.q_stages),
        ring(operands.k, config.stages, *operands.bias.buffers(config.stages)),
        ring(operands.v, config.stages),
        tiles.staging_smem(warpgroups, [tiles.width_of(v)], q.dtype, STAGING_BYTES),
        plgpu.Barrier(num_barriers=warpgroups) if config.take_turns else None,
    )
    results = [
        jax.ShapeDtypeStruct((batch, length, heads, tiles.width_of(v)), q.dtype),
        jax.ShapeDtypeStruct((batch, heads, 2, round_up(length, config.block_q)), jnp.float32),
    ]
    if problem.options.get("keep_remainder"):
        shape = (batch, round_up(length, WARPGROUP_ROWS), heads, remainder.words(v.shape[3]))
        results.append(jax.ShapeDtypeStruct(shape, jnp.int32))
    out, lse, *words = launch(
        "attention_forward",
        functools.partial(_produce, group, swizzle),
        functools.partial(_consume, x.scaling(problem.options)),
        operands,
        results,
        scratch,
        warpgroups=warpgroups,
        lanes=operands.walk.lanes,
    )
    return out[..., : v.shape[3]], lse[..., :length], *(x[:, :length] for x in words)


def _produce(group: int, swizzle: int, x: Operands, smem: Scratch) -> None:
    def repair(k: Any, *rest: Any) -> None:
        nan_guard.scrub(rest[-1], swizzle, witness=k)

    def tile(item: WorkTile, items_done: Array, steps_done: Array) -> Array:
        kv_head = lax.div(item.head, jnp.int32(group))
        nan_guard.fill(
            [(smem.queries, [x.q.at(item.batch, item.tile, item.head, 0)])], items_done, None, repair
        )

        @pl.loop(0, item.steps)
        def _(step: Array) -> None:
            block, _ = x.walk.block(item, step)
            k, v = (desc.at(item.batch, block, kv_head, 0) for desc in (x.k, x.v))
            bias = x.bias.sources(item.batch, item.head, item.tile, block)
            dirty = None if x.dirty is None else x.dirty[item.batch, kv_head, block]
            nan_guard.fill([(smem.keys, [k, *bias]), (smem.values, [v])], steps_done + step, dirty, repair)

        return item.steps

    items, steps = x.walk.run(tile)
    for ring, count in ((smem.queries, items), (smem.keys, steps), (smem.values, steps)):
        ring.drain(count)


def _consume(scaling: op.Scaling, warpgroup: Array, x: Operands, results: Any, smem: Scratch) -> None:
    out_ref, lse_ref, *words_refs = results
    warpgroups, dtype = x.walk.tile_rows // WARPGROUP_ROWS, out_ref.dtype
    scores_type, out_type = accumulator(x.walk.block_columns), accumulator(out_ref.shape[3])
    fused = not x.bias.present and abs(scaling.factor) == 1

    def await_turn() -> None:
        if smem.turns is not None:
            plgpu.barrier_wait(smem.turns.at[warpgroup])

    def pass_turn() -> None:
        if smem.turns is not None:
            plgpu.barrier_arrive(smem.turns.at[lax.rem(warpgroup + 1, jnp.int32(warpgroups))])

    def tile(item: WorkTile, items_done: Array, steps_done: Array) -> Array:
        rows = x.walk.rows(item, warpgroup * WARPGROUP_ROWS)
        (queries,) = smem.queries.wait(items_done)

        def start_scores(scores: Any, k: Any) -> None:
            # Without the barrier, the address of each slice of q is kept in registers for the whole loop.
            mine = pl.ds(lax.optimization_barrier(warpgroup) * WARPGROUP_ROWS, WARPGROUP_ROWS)
            plgpu.wgmma(scores, queries.at[mine], k.transpose((1, 0)))

        def weigh(step: Array, state: softmax.State, scores: Array, bias: Any) -> Any:
            block, needs_masking = x.walk.block(item, step)
            scores = softmax.times(softmax.capped(scores, scaling), scaling.factor)
            if x.bias.present:
                scores += x.bias.read(x.walk, rows, item.head, block, bias)
            if bias:
                plgpu.commit_smem()  # Orders the reads above before the next copy into that slot.
            smem.keys.release(steps_done + step)
            smem.queries.release(items_done, predicate=step == item.steps - 1)
            scores = x.walk.hide(rows, item.head, block, needs_masking, -jnp.inf, lambda keep: keep(scores))
            return softmax.advance(state, scores, scaling.unit, fused)

        def first_step(scores: Any) -> Any:
            k, *bias = smem.keys.wait(steps_done)
            start_scores(scores, k)
            state, weights, _ = weigh(jnp.int32(0), softmax.start(WARPGROUP_ROWS), product(scores, 0), bias)
            smem.values.wait(steps_done)
            return state, weights.astype(dtype)

        def values(step: Array) -> Any:
            return smem.values.buffers[0].at[lax.rem(steps_done + step, jnp.int32(smem.values.stages))]

        def all_steps(out: Any) -> Any:
            def next_step(step: Array, carry: Any, scores: Any) -> Any:
                state, weights = carry
                k, *bias = smem.keys.wait(steps_done + step)
                await_turn()
                start_scores(scores, k)
                plgpu.wgmma(out, weights, values(step - 1))
                pass_turn()
                state, weights, decay = lax.optimization_barrier(weigh(step, state, product(scores, 1), bias))
                # This wait is a branch. Without one here, ptxas waits for the matmul before the softmax.
                smem.values.wait(steps_done + step)
                so_far = product(out, 0)
                smem.values.release(steps_done + step - 1)
                out[...] = so_far * softmax.along_rows(decay, out.shape)
                return state, weights.astype(dtype)

            state, weights = lax.fori_loop(
                1,
                item.steps,
                lambda step, carry: pl.run_scoped(functools.partial(next_step, step, carry), scores_type),
                pl.run_scoped(first_step, scores_type),
            )
            plgpu.wgmma(out, weights, values(item.steps - 1))
            sink = None if x.sinks is None else jnp.full_like(state.top, x.sinks[item.head])
            factor, top, log_total = softmax.finish(state, scaling.unit, fused, dtype, sink)
            total = product(out, 0)
            smem.values.release(steps_done + item.steps - 1)
            return total * softmax.along_rows(factor, out.shape), top, log_total

        out, top, log_total = pl.run_scoped(all_steps, out_type)
        tiles.store(out, smem.staging.at[warpgroup], out_ref.at[item.batch, rows.slice, item.head])
        for ref in words_refs:
            store = functools.partial(_store_remainder, out, dtype, ref.at[item.batch, rows.slice, item.head])
            pl.when(rows.start < ref.shape[1])(store)
        for i, part in enumerate((top, log_total)):
            layouts.store(lse_ref.at[item.batch, item.head, i, rows.slice], part)
        return item.steps

    pl.when(warpgroup == warpgroups - 1)(pass_turn)
    x.walk.run(tile)
    pl.when(warpgroup == 0)(await_turn)


def _store_remainder(out: Array, dtype: Any, target: Any) -> None:
    """Straight from registers, so that it takes no shared memory."""
    size = remainder.WORDS
    for first in range(0, out.shape[1], remainder.GROUP):
        last = min(first + remainder.GROUP, out.shape[1])
        fields = [out[:, at : at + size] for at in range(first, last, size)]
        word = remainder.encode(fields, [x.astype(dtype).astype(jnp.float32) for x in fields])
        layouts.store(target.at[:, pl.ds(first // 4, size)], word)
