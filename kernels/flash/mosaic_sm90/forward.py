"""The attention forward kernel for Hopper, after FlashAttention-3.

Persistent thread blocks take tiles of queries, 64 to a consumer warpgroup. Each step starts two wgmmas, this
block's S = Q Kᵀ and the previous block's O += P V, and computes the softmax while the second runs.
With ping-pong (`take_turns`), one warpgroup's softmax also overlaps another's wgmmas.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.descriptors.tensor import TensorDesc, round_up, with_common_swizzle
from pallas_spec.descriptors.view import View, materialize
from pallas_spec.kernels.common import layouts, tma_store, warp_specialized
from pallas_spec.kernels.common.layouts import WARPGROUP_ROWS, along_rows
from pallas_spec.kernels.common.pipeline import Pipeline
from pallas_spec.kernels.common.types import Accumulator, Barrier, Ref
from pallas_spec.kernels.common.warp_specialized import Progress, accumulator, wait_for
from pallas_spec.kernels.flash import remainder
from pallas_spec.kernels.flash.mosaic_sm90 import nan_guard, softmax, tiles
from pallas_spec.kernels.flash.mosaic_sm90.masking import Bias, Columns, Rows, TileDropout, TileMask, where
from pallas_spec.kernels.flash.mosaic_sm90.scheduler import TileScheduler, WorkTile, longest_first
from pallas_spec.kernels.flash.mosaic_sm90.tiles import REGISTERS, Position
from pallas_spec.kernels.flash.operands import Operands, Scaling
from pallas_spec.op import Config, Problem

STAGING_BYTES = 16384  # For each warpgroup's output.

type Softmax = tuple[softmax.State, Array]  # The state, and the last block's P.


class Inputs(NamedTuple):
    q: TensorDesc
    k: TensorDesc
    v: TensorDesc
    bias: list[TensorDesc]  # One if it is a matrix.

    @classmethod
    def describe(cls, x: Operands, block_q: int, block_k: int) -> "Inputs":
        q, k, v = with_common_swizzle(*map(tiles.head_tiles, x[:3], (block_q, block_k, block_k)))
        return cls(q, k, v, tiles.bias_tiles(x.bias, block_q, block_k))


class Results(NamedTuple):
    out: TensorDesc
    lse: TensorDesc
    remainder: TensorDesc | None = None
    remainder_scale: TensorDesc | None = None

    @classmethod
    def describe(cls, x: Operands, block_q: int, keep_remainder: bool = False) -> "Results":
        (batch, length, heads, _), width = x.q.shape, tiles.width_of(x.v)
        chunk = tma_store.chunk_width([width], x.q.dtype)
        out = tiles.result_tiles((batch, length, heads, width), x.q.dtype, chunk)
        rows = round_up(length, block_q)
        lse, scale = (jax.ShapeDtypeStruct((batch, heads, *parts, rows), jnp.float32) for parts in ([2], []))
        if not keep_remainder:
            return cls(out, tiles.row_values(lse))
        count = remainder.Format.of(x.q.dtype).words(x.v.shape[3])
        shape = (batch, round_up(length, WARPGROUP_ROWS), heads, count)
        words = jax.ShapeDtypeStruct(shape, jnp.int32)
        block = (None, WARPGROUP_ROWS, None, remainder.WORDS)
        return cls(out, tiles.row_values(lse), TensorDesc(words, block, "direct"), tiles.row_values(scale))


class Scratch(NamedTuple):
    q: Pipeline
    k: Pipeline  # And the bias.
    v: Pipeline
    staging: Ref
    turns: Barrier | None

    @classmethod
    def of(
        cls, x: Inputs, results: Results, stages: int, q_stages: int, take_turns: bool, pieces: int = 1
    ) -> "Scratch":
        consumers = x.q.tile_shape[0] // WARPGROUP_ROWS
        return cls(
            Pipeline.scratch([x.q], q_stages, readers=consumers),
            nan_guard.guarded_pipeline([x.k, *x.bias], stages, consumers, pieces),
            nan_guard.guarded_pipeline([x.v], stages, consumers, pieces),
            tma_store.staging(results.out, consumers, results.out.shape[3], STAGING_BYTES),
            plgpu.Barrier(num_barriers=consumers) if take_turns else None,  # type: ignore[arg-type]
        )


class Params(NamedTuple):
    """All that the kernel reads."""

    scheduler: TileScheduler
    mask: TileMask
    inputs: Inputs
    bias: Bias | None
    dropout: TileDropout | None
    sinks: Array | Ref | None
    dirty: Array | Ref | None  # Of the blocks of v.


def run(problem: Problem, config: Config, *views: View | None) -> tuple[Array, ...]:
    """Plans the tiles on the host or in XLA, and launches the kernel."""
    x, blocks = Operands(*views), (config.block_q, config.block_k)
    length, heads = x.q.shape[1:3]
    mask = x.full_mask().on_host(problem.options["diagonals"])
    order = longest_first(heads, x.group, config.band, problem.device.sms if config.persistent else None)
    inputs = Inputs.describe(x, *blocks)
    results = Results.describe(x, config.block_q, problem.options.get("keep_remainder", False))
    params = Params(
        TileScheduler.plan(mask, *blocks, order),
        TileMask.plan(mask, *blocks),
        inputs,
        Bias.of(x.bias, length, *blocks),
        TileDropout.of(x, problem.options, *blocks),
        materialize(x.sinks),
        nan_guard.dirty_blocks(mask, inputs.v),
    )
    consumers = config.block_q // WARPGROUP_ROWS
    out, lse, words, scale = warp_specialized.launch(
        "attention_forward",
        functools.partial(_produce, x.group),
        lambda warpgroup, p, results, smem: consume(
            x.scaling(problem.options), warpgroup, p, smem, functools.partial(_epilogue, results)
        ),
        params,
        results,
        Scratch.of(inputs, results, config.stages, config.q_stages, config.take_turns),
        consumers=consumers,
        registers=REGISTERS[consumers],
        grid=params.scheduler.grid,
    )
    kept = [] if words is None or scale is None else [words.array[:, :length], scale.array[..., :length]]
    return out.array[..., : x.v.shape[3]], lse.array[..., :length], *kept


def _produce(group: int, p: Params, smem: Scratch) -> None:
    x = p.inputs
    q = x.q.blocks(lambda at: (at.batch, at.tile, at.head, 0))
    k, v = (desc.blocks(lambda at: (at.batch, at.block, at.kv_head, 0)) for desc in (x.k, x.v))
    bias = [tiles.bias_blocks(desc) for desc in x.bias]

    def clean(k: Ref, *rest: Ref) -> None:
        nan_guard.zero_non_finite(rest[-1], x.v.swizzle_width, marked=k)

    def load_tile(work: WorkTile, done: Progress) -> Array:
        at = Position(work.batch, work.head, lax.div(work.head, jnp.int32(group)), work.tile)
        smem.q.load(done.tiles, [q], at)

        @pl.loop(0, work.steps)
        def _(step: Array) -> None:
            block, _ = p.scheduler.block(work, step)
            dirty = nan_guard.is_dirty(p.dirty, at.batch, at.kv_head, block)
            loads = [(smem.k, [k, *bias]), (smem.v, [v])]
            nan_guard.load_clean(loads, done.steps + step, at._replace(block=block), dirty, clean)

        return work.steps

    done = p.scheduler.for_each(load_tile)
    for pipeline, count in ((smem.q, done.tiles), (smem.k, done.steps), (smem.v, done.steps)):
        pipeline.drain(count)


def consume(scaling: Scaling, warpgroup: Array, p: Any, smem: Scratch, epilogue: Callable[..., None]) -> None:
    """`p` has the scheduler, mask, bias, dropout and sinks of `Params`. `epilogue` is like `_epilogue`."""
    consumers, dtype, (_, block_k, width) = smem.staging.shape[0], smem.staging.dtype, smem.v.buffers[0].shape
    # Where the logits are the scores themselves, one multiply-add scales them and subtracts their maximum.
    fused = p.bias is None and abs(scaling.factor) == 1

    def await_turn() -> None:
        if smem.turns is not None:
            plgpu.barrier_wait(smem.turns.at[warpgroup])

    def pass_turn() -> None:
        if smem.turns is not None:
            plgpu.barrier_arrive(smem.turns.at[lax.rem(warpgroup + 1, jnp.int32(consumers))])

    def compute_tile(work: WorkTile, done: Progress) -> Array:
        rows = p.mask.rows(work, warpgroup * WARPGROUP_ROWS)
        rows = rows if p.dropout is None else p.dropout.with_words(rows, work.head)
        (q,) = smem.q.wait(done.tiles)

        def start_scores(s: Accumulator, k: Ref) -> None:
            # Without the barrier, the address of each slice of q is kept in registers for the whole loop.
            mine = pl.ds(lax.optimization_barrier(warpgroup) * WARPGROUP_ROWS, WARPGROUP_ROWS)
            plgpu.wgmma(s, q.at[mine], k.transpose((1, 0)))

        def softmax_step(step: Array, state: softmax.State, s: Array, bias: list[Ref]) -> Any:
            """Caps, biases and masks S, releases K, and returns what `softmax.advance` does."""
            block, needs_masking = p.scheduler.block(work, step)
            columns = Columns(work.head, block, block_k, needs_masking)
            logits = softmax.times(softmax.capped(s, scaling), scaling.factor)
            if p.bias is not None:
                logits += p.bias.read(rows, columns, *bias)
            if bias:
                plgpu.commit_smem()  # Orders the reads above before the next copy into that stage.
            smem.k.release(done.steps + step)
            smem.q.release(done.tiles, predicate=step == work.steps - 1)
            hide = lambda visible: logits if visible is None else jnp.where(visible, logits, -jnp.inf)
            masked = p.mask.apply(rows, columns, hide)
            if p.dropout is None:
                return softmax.advance(state, masked, scaling.unit, fused)
            kept = p.dropout.keeps(rows, columns)  # First, so that the exponentials hide its loads.
            state, probs, decay = softmax.advance(state, masked, scaling.unit, fused)
            return state, where(kept, probs, 0.0), decay

        def first_step(s: Accumulator) -> Softmax:
            # S = Q Kᵀ and P = softmax(S), with nothing to overlap yet.
            k, *bias = smem.k.wait(done.steps)
            start_scores(s, k)
            state, probs, _ = softmax_step(jnp.int32(0), softmax.start(WARPGROUP_ROWS), wait_for(s), bias)
            smem.v.wait(done.steps)
            return state, probs.astype(dtype)

        def next_step(o: Accumulator, step: Array, carry: Softmax, s: Accumulator) -> Softmax:
            state, probs = carry
            # Wait for K. Start S = Q Kᵀ, and the previous block's O += P V.
            k, *bias = smem.k.wait(done.steps + step)
            await_turn()
            start_scores(s, k)
            plgpu.wgmma(o, probs, *smem.v.tiles(done.steps + step - 1))
            pass_turn()
            # P = softmax(S), while P V runs.
            state, probs, decay = lax.optimization_barrier(softmax_step(step, state, wait_for(s, 1), bias))
            # Wait for V. That is a branch, and without one here ptxas waits for P V before the softmax.
            smem.v.wait(done.steps + step)
            # Rescale O to the new maximum.
            so_far = wait_for(o)
            smem.v.release(done.steps + step - 1)
            o[...] = so_far * along_rows(decay, o.shape)
            return state, probs.astype(dtype)

        def mainloop(o: Accumulator) -> tuple[Array, Array, Array]:
            s_type = accumulator(block_k)
            body = lambda step, carry: pl.run_scoped(functools.partial(next_step, o, step, carry), s_type)
            state, probs = lax.fori_loop(1, work.steps, body, pl.run_scoped(first_step, s_type))
            # The last block's O += P V, and the normalization.
            plgpu.wgmma(o, probs, *smem.v.tiles(done.steps + work.steps - 1))
            sink = None if p.sinks is None else jnp.full_like(state.top, p.sinks[work.head])
            normalizer, top, rest = softmax.finish(state, scaling.unit, fused, dtype, sink)
            normalizer = softmax.times(normalizer, 1 if p.dropout is None else p.dropout.rate.gain)
            weighted = wait_for(o)
            smem.v.release(done.steps + work.steps - 1)
            return weighted * along_rows(normalizer, o.shape), top, rest

        out, *lse = pl.run_scoped(mainloop, accumulator(width))
        epilogue(smem.staging.at[warpgroup], rows, out, lse)
        return work.steps

    pl.when(warpgroup == consumers - 1)(pass_turn)
    p.scheduler.for_each(compute_tile)
    pl.when(warpgroup == 0)(await_turn)


def _epilogue(results: Results, staging: Ref, rows: Rows, out: Array, lse: list[Array]) -> None:
    """Stores O by TMA, and its remainder and the logsumexp straight from registers."""
    batch, head = rows.work.batch, rows.work.head
    from_column = lambda desc: desc.blocks(lambda column: (batch, rows.start, head, column), elements=True)
    tma_store.store(out, staging, from_column(results.out))
    for i, part in enumerate(lse):
        layouts.store(results.lse.starting_at(batch, head, i, rows.start), part)
    if (words := results.remainder) is None or results.remainder_scale is None:
        return
    fields, rounded = remainder.Format.of(staging.dtype), out.astype(staging.dtype).astype(jnp.float32)
    lost = out - rounded
    scale, reciprocal = fields.scale_of(jnp.abs(lost).max(axis=1))
    layouts.store(results.remainder_scale.starting_at(batch, head, rows.start), scale)

    @pl.when(rows.start < words.shape[1])
    def _() -> None:
        levels = fields.encode(lost, rounded, along_rows(reciprocal, lost.shape))
        for first in range(0, out.shape[1], fields.group):
            starts = range(first, min(first + fields.group, out.shape[1]), remainder.WORDS)
            placed = (levels[:, at : at + remainder.WORDS] << fields.bits * i for i, at in enumerate(starts))
            layouts.store(
                from_column(words).at(fields.words(first)), functools.reduce(jnp.bitwise_or, placed)
            )
