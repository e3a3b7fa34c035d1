"""The kernel for one pass of attention's backward. `step` says what a pass computes."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.descriptors.tensor import TensorDesc
from pallas_spec.kernels.common import layouts
from pallas_spec.kernels.common.in_place import from_zeros
from pallas_spec.kernels.common.pipeline import Pipeline
from pallas_spec.kernels.common.warp_specialized import accumulator, launch, product
from pallas_spec.kernels.flash.mosaic_sm90 import nan_guard, softmax, tiles
from pallas_spec.kernels.flash.mosaic_sm90.backward_step import BackwardPass, SharedDq, Step, Want
from pallas_spec.kernels.flash.mosaic_sm90.scheduler import (
    WARPGROUP_ROWS,
    TileScheduler,
    WorkTile,
    broadcast_index,
    load,
)

STAGING_BYTES = 8192  # For each warpgroup's results.


class Operands(NamedTuple):
    walk: TileScheduler
    kept: tuple[TensorDesc, TensorDesc]
    streamed: tuple[TensorDesc, TensorDesc]
    statistics: Any  # [B, N, 3, T]: the largest logit, the rest of the logsumexp in base 2, and delta.
    bias: tiles.Bias
    kept_dirty: Any
    streamed_dirty: Any


class Results(NamedTuple):
    first: Any = None  # [B, rows, items of a tile, H]
    second: Any = None
    row_sums: Any = None  # [B, N, rows]
    total: Any = None  # What CROSS or BIAS adds into.


class Scratch(NamedTuple):
    kept: Pipeline
    streamed: Pipeline  # Then the bias, then the statistics if they go by column.
    staging: Any
    pool: SharedDq | None


def run(sweep: BackwardPass, x: Operands, shapes: Results) -> Results:
    if shapes.total is None:
        return _launch(sweep, x, shapes, None)

    def in_place(refs: Any) -> None:
        total, others = refs
        results = _launch(sweep, x, shapes._replace(total=None), total)
        jax.tree.map(lambda ref, result: ref.set(result), others, results)

    total, results = from_zeros(in_place, (shapes.total, shapes._replace(total=None)))
    return results._replace(total=total)


def _launch(sweep: BackwardPass, x: Operands, results: Results, total: Any) -> Results:
    warpgroups = len(sweep.roles) * x.walk.tile_rows // WARPGROUP_ROWS
    swizzle = tiles.shared_swizzle(*x.kept, *x.streamed)
    dtype, block = x.kept[0].dtype, x.walk.block_columns

    def ring(descs: tuple[TensorDesc, ...], stages: int, *more: Any) -> Pipeline:
        buffers = [tiles.wgmma_smem((stages, *desc.tile_shape), dtype, swizzle) for desc in descs]
        return Pipeline.scratch([*buffers, *more], stages, readers=warpgroups, teams=nan_guard.TEAMS)

    extras = x.bias.buffers(sweep.stages)
    if sweep.by_key:
        extras.append(plgpu.SMEM((sweep.stages, x.statistics.shape[2], block), jnp.float32))
    stored = [(r.shape[3], r.dtype) for r in results[:2] if r is not None]
    if Want.BIAS in sweep.wants:
        stored = [(block, total.dtype)]
    staging = None
    if stored:
        staging = tiles.staging_smem(warpgroups, [w for w, _ in stored], stored[0][1], STAGING_BYTES)
    pool = None
    if Want.CROSS in sweep.wants:
        pool = SharedDq.scratch(x.kept[0].tile_shape, block, dtype, swizzle)

    def consume(warpgroup: Array, x: Operands, results: Results, smem: Scratch) -> None:
        tile = functools.partial(_consume, sweep, warpgroup, x, results._replace(total=total), smem)
        roles = [functools.partial(x.walk.run, functools.partial(tile, role)) for role in sweep.roles]
        lax.switch(warpgroup, roles)

    return launch(
        f"attention_backward_by_{'key' if sweep.by_key else 'query'}",
        functools.partial(_produce, sweep, swizzle),
        consume,
        x,
        results,
        Scratch(ring(x.kept, 1), ring(x.streamed, sweep.stages, *extras), staging, pool),
        warpgroups=warpgroups,
        lanes=x.walk.lanes,
    )


def _visit(
    sweep: BackwardPass, walk: TileScheduler, item: WorkTile, step: Array
) -> tuple[Array, Array, Array]:
    """The query head and block of a step, and whether it needs masking.

    Keys go through their queries from the last, which is where neighbouring tiles have them in common.
    """
    position, member = lax.div(step, jnp.int32(sweep.fan)), lax.rem(step, jnp.int32(sweep.fan))
    position = item.steps - 1 - position if sweep.by_key else position
    return item.head * sweep.fan + member, *walk.block(item, position)


def _produce(sweep: BackwardPass, swizzle: int, x: Operands, smem: Scratch) -> None:
    def repair_keys(k: Any, v: Any, *_: Any) -> None:
        nan_guard.scrub(k, swizzle, witness=v)

    def repair_queries(q: Any, dout: Any, *_: Any) -> None:  # The statistics are their witness.
        nan_guard.scrub(q, swizzle)
        nan_guard.scrub(dout, swizzle)

    def tile(item: WorkTile, items_done: Array, steps_done: Array) -> Array:
        kv_head = lax.div(item.head * sweep.fan, jnp.int32(sweep.group))
        head = kv_head if sweep.by_key else item.head
        sources = [desc.at(item.batch, item.tile, head, 0) for desc in x.kept]
        dirty = None if x.kept_dirty is None else x.kept_dirty[item.batch, head, item.tile]
        nan_guard.fill([(smem.kept, sources)], items_done, dirty, repair_keys)

        @pl.loop(0, item.steps * sweep.fan)
        def _(step: Array) -> None:
            q_head, block, _ = _visit(sweep, x.walk, item, step)
            head = q_head if sweep.by_key else kv_head
            sources = [desc.at(item.batch, block, head, 0) for desc in x.streamed]
            sources += x.bias.sources(item.batch, q_head, item.tile, block)
            if sweep.by_key:
                sources.append(x.statistics.at[item.batch, head, :, x.walk.columns(block)])
            dirty = None if x.streamed_dirty is None else x.streamed_dirty[item.batch, head, block]
            repair = repair_queries if sweep.by_key else repair_keys
            nan_guard.fill([(smem.streamed, sources)], steps_done + step, dirty, repair)

        return item.steps * sweep.fan

    items, steps = x.walk.run(tile)
    smem.kept.drain(items)
    smem.streamed.drain(steps)


def _consume(
    sweep: BackwardPass,
    warpgroup: Array,
    x: Operands,
    results: Results,
    smem: Scratch,
    wants: Want,
    item: WorkTile,
    items_done: Array,
    steps_done: Array,
) -> Array:
    offset = lambda warpgroup: lax.div(warpgroup, jnp.int32(len(sweep.roles))) * WARPGROUP_ROWS
    rows = x.walk.rows(item, offset(warpgroup))
    by_row = []
    if not sweep.by_key:
        statistics = x.statistics.at[item.batch, item.head]
        by_row = [load(statistics.at[i, rows.slice], softmax.ROW) for i in range(statistics.shape[0])]
    kept = smem.kept.wait(items_done)
    summed = {want: ref for want, ref in zip((Want.FIRST, Want.SECOND), results) if want in wants}

    def one_step(accumulators: dict[Want, Any], i: Array, row_sums: Any) -> Any:
        # Addresses that were worked out before the loop would take registers that the tiles need.
        me, batch = (lax.optimization_barrier(n) for n in (warpgroup, item.batch))
        mine = rows._replace(item=item._replace(batch=batch), offset=offset(me))
        head, block, needs_masking = _visit(sweep, x.walk, item, i)
        streamed = smem.streamed.wait(steps_done + i)
        step = Step(sweep, wants, x.walk, x.bias, mine, head, block, needs_masking, kept, streamed, by_row)
        if smem.pool is not None:
            smem.pool.run(step, me, steps_done + i, accumulators, results.total)
        else:
            left = step.left_operands()
            for want in accumulators:
                step.accumulate(accumulators, left, want)
            if Want.BIAS in wants:
                target = results.total.at[*broadcast_index(results.total, batch, head), rows.slice]
                add = target.dtype == jnp.float32  # A narrower total has just this term.
                tiles.store(
                    left[Want.FIRST], smem.staging.at[me], target, block * x.walk.block_columns, add=add
                )
            if Want.ROW_SUMS in wants:
                row_sums += left[Want.FIRST].sum(axis=1)
            if len(streamed) > 2:
                plgpu.commit_smem()  # Orders our reads of the slot before the next copy into it.
        plgpu.wgmma_wait(0)
        smem.streamed.release(steps_done + i)
        return row_sums

    def all_steps(*refs: Any) -> None:
        accumulators = dict(zip(summed, refs))
        zeros = softmax.start(WARPGROUP_ROWS).total if Want.ROW_SUMS in wants else None
        row_sums = lax.fori_loop(0, item.steps * sweep.fan, functools.partial(one_step, accumulators), zeros)
        smem.kept.release(items_done)
        for want, ref in summed.items():
            value = product(accumulators[want], 0)
            value = value * sweep.scaling.scale if want is Want.FIRST else value
            tiles.store(value, smem.staging.at[warpgroup], ref.at[item.batch, rows.slice, item.head])
        if row_sums is not None:
            layouts.store(results.row_sums.at[item.batch, item.head, rows.slice], row_sums)

    if summed:
        pl.run_scoped(all_steps, *(accumulator(ref.shape[3]) for ref in summed.values()))
    else:
        all_steps()
    if sweep.ordered:
        plgpu.wait_smem_to_gmem(0)
    return item.steps * sweep.fan
