"""One pass of attention's backward for Hopper. `backward` combines passes into whole gradients.

A pass keeps a tile of two operands in shared memory, and streams blocks of the other two past it:

                 kept     streamed
    by key       k, v     q, dout
    by query     q, dout  k, v

Either way a step computes the same things, the one being the transpose of the other:

    probs   = exp(kept[0] @ streamed[0].T - lse)
    dscores = probs * (kept[1] @ streamed[1].T - delta)
    FIRST  += dscores @ streamed[0]      dk, or dq
    SECOND += probs @ streamed[1]        dv
    CROSS  += dscores.T @ kept[0]        dq, added into global memory
"""

import dataclasses
import enum
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.descriptor import TensorDesc, round_up
from pallas_spec.kernels.flash import scrub, softmax, tiles
from pallas_spec.kernels.flash.launch import launch, product
from pallas_spec.kernels.flash.softmax import COLUMN, LOG2E, ROW, along_columns, along_rows
from pallas_spec.kernels.flash.walk import WARPGROUP_ROWS, Item, Rows, Walk, broadcast_index, load
from pallas_spec.kernels.ring import Ring

STAGING_BYTES = 8192  # For each warpgroup's results.
CROSS_STAGING_BYTES = 16384


class Want(enum.Flag):
    FIRST = enum.auto()
    SECOND = enum.auto()
    CROSS = enum.auto()
    BIAS = enum.auto()  # The logits' gradient, added into global memory.
    ROW_SUMS = enum.auto()  # The same, summed over each row.


@dataclasses.dataclass(frozen=True)
class Sweep:
    """What a pass computes.

    Attributes:
        by_key: Whether the rows are keys.
        roles: The results of the warpgroups. With several roles, each has one warpgroup and they share
            64 rows, for heads whose dk and dv do not both fit in one's registers.
        group: Query heads for each key head.
        fan: Query heads that one item sums over.
        ordered: Whether a thread block's additions to global memory must land in order.
    """

    by_key: bool
    roles: tuple[Want, ...]
    group: int
    fan: int
    stages: int
    scale: float
    soft_cap: float | None
    ordered: bool = False

    @property
    def wants(self) -> Want:
        return functools.reduce(Want.__or__, self.roles)


class Operands(NamedTuple):
    walk: Walk
    kept: tuple[TensorDesc, TensorDesc]
    streamed: tuple[TensorDesc, TensorDesc]
    statistics: Any  # [B, N, parts + 1, T]: the logsumexp (in base 2 if it has one part), then delta.
    bias: tiles.Bias
    kept_dirty: Any
    streamed_dirty: Any


class Results(NamedTuple):
    first: Any = None  # [B, rows, items of a tile, H]
    second: Any = None
    row_sums: Any = None  # [B, N, rows]
    total: Any = None  # What CROSS or BIAS adds into.


class Scratch(NamedTuple):
    kept: Ring
    streamed: Ring  # Then the bias, then the statistics if they go by column.
    staging: Any
    dscores: Any  # These three serve CROSS.
    dscores_ready: Any
    cross_staging: Any


def run(sweep: Sweep, x: Operands, shapes: Results) -> Results:
    if shapes.total is None:
        return _launch(sweep, x, shapes, None)

    def in_place(refs: Any) -> None:
        total, others = refs
        results = _launch(sweep, x, shapes._replace(total=None), total)
        jax.tree.map(lambda ref, result: ref.set(result), others, results)

    zeros = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes)
    total, results = pl.run_state(in_place)((zeros.total, zeros._replace(total=None)))
    return results._replace(total=total)


def _launch(sweep: Sweep, x: Operands, results: Results, total: Any) -> Results:
    warpgroups = len(sweep.roles) * x.walk.tile_rows // WARPGROUP_ROWS
    swizzle = tiles.shared_swizzle(*x.kept, *x.streamed)
    dtype, block = x.kept[0].dtype, x.walk.block_columns

    def ring(descs: tuple[TensorDesc, ...], stages: int, *more: Any) -> Ring:
        buffers = [tiles.wgmma_smem((stages, *desc.tile_shape), dtype, swizzle) for desc in descs]
        return Ring.scratch([*buffers, *more], stages, readers=warpgroups, teams=scrub.TEAMS)

    extras = x.bias.buffers(sweep.stages)
    if sweep.by_key:
        extras.append(plgpu.SMEM((sweep.stages, x.statistics.shape[2], block), jnp.float32))
    stored = [(r.shape[3], r.dtype) for r in results[:2] if r is not None]
    if Want.BIAS in sweep.wants:
        stored = [(block, total.dtype)]
    staging = None
    if stored:
        staging = tiles.staging_smem(warpgroups, [w for w, _ in stored], stored[0][1], STAGING_BYTES)
    cross: tuple[Any, ...] = (None, None, None)
    if Want.CROSS in sweep.wants:
        width = x.kept[0].tile_shape[1]
        share = cross_share(block, width, warpgroups, swizzle // dtype.itemsize)
        cross = (
            tiles.wgmma_smem((2, x.walk.tile_rows, block), dtype, swizzle),
            plgpu.Barrier(num_arrivals=warpgroups),
            tiles.staging_smem(warpgroups, [share], jnp.float32, CROSS_STAGING_BYTES, divisor=width),
        )

    def consume(warpgroup: Array, x: Operands, results: Results, smem: Scratch) -> None:
        offset = warpgroup * WARPGROUP_ROWS if len(sweep.roles) == 1 else 0
        roles = [_Consumer(sweep, role, x, results, total, smem, warpgroup, swizzle) for role in sweep.roles]
        work = [functools.partial(x.walk.run, functools.partial(role.tile, offset)) for role in roles]
        lax.switch(warpgroup, work)

    return launch(
        f"attention_backward_by_{'key' if sweep.by_key else 'query'}",
        functools.partial(_produce, sweep, swizzle),
        consume,
        x,
        results,
        Scratch(ring(x.kept, 1), ring(x.streamed, sweep.stages, *extras), staging, *cross),
        warpgroups=warpgroups,
        lanes=x.walk.lanes,
    )


def cross_share(block: int, width: int, warpgroups: int, unit: int) -> int:
    """The columns of a block's dq that one warpgroup computes. They split its rows if they can."""
    return width if block == warpgroups * WARPGROUP_ROWS else round_up(width // warpgroups, unit)


def _visit(sweep: Sweep, walk: Walk, item: Item, step: Array) -> tuple[Array, Array, Array]:
    """The query head and block of a step, and whether it needs masking.

    Keys go through their queries from the last, which is where neighbouring tiles have them in common.
    """
    position, member = lax.div(step, jnp.int32(sweep.fan)), lax.rem(step, jnp.int32(sweep.fan))
    position = item.steps - 1 - position if sweep.by_key else position
    return item.head * sweep.fan + member, *walk.block(item, position)


def _produce(sweep: Sweep, swizzle: int, x: Operands, smem: Scratch) -> None:
    def repair_keys(k: Any, v: Any, *_: Any) -> None:
        scrub.scrub(k, swizzle, witness=v)

    def repair_queries(q: Any, dout: Any, *_: Any) -> None:  # The statistics are their witness.
        scrub.scrub(q, swizzle)
        scrub.scrub(dout, swizzle)

    def tile(item: Item, items_done: Array, steps_done: Array) -> Array:
        kv_head = lax.div(item.head * sweep.fan, jnp.int32(sweep.group))
        head = kv_head if sweep.by_key else item.head
        sources = [desc.at(item.batch, item.tile, head, 0) for desc in x.kept]
        dirty = None if x.kept_dirty is None else x.kept_dirty[item.batch, head, item.tile]
        scrub.fill([(smem.kept, sources)], items_done, dirty, repair_keys)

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
            scrub.fill([(smem.streamed, sources)], steps_done + step, dirty, repair)

        return item.steps * sweep.fan

    items, steps = x.walk.run(tile)
    smem.kept.drain(items)
    smem.streamed.drain(steps)


@dataclasses.dataclass(frozen=True)
class _Consumer:
    """The work of one computing warpgroup."""

    sweep: Sweep
    wants: Want
    x: Operands
    results: Results
    total: Any
    smem: Scratch
    warpgroup: Array
    swizzle: int

    def tile(self, offset: Any, item: Item, items_done: Array, steps_done: Array) -> Array:
        x, steps = self.x, item.steps * self.sweep.fan
        rows = x.walk.rows(item, offset)
        by_row = []
        if not self.sweep.by_key:
            mine = x.statistics.at[item.batch, item.head]
            by_row = [load(mine.at[i, rows.slice], ROW) for i in range(mine.shape[0])]
        kept = self.smem.kept.wait(items_done)
        wanted = [want for want in (Want.FIRST, Want.SECOND) if want in self.wants]
        refs = {Want.FIRST: self.results.first, Want.SECOND: self.results.second}

        def all_steps(*accumulators: Any) -> Any:
            def step(i: Array, row_sums: Any) -> Any:
                visit = _visit(self.sweep, x.walk, item, i)
                return self._step(
                    rows, steps_done + i, *visit, kept, by_row, dict(zip(wanted, accumulators)), row_sums
                )

            zeros = softmax.start(WARPGROUP_ROWS).total if Want.ROW_SUMS in self.wants else None
            row_sums = lax.fori_loop(0, steps, step, zeros)
            self.smem.kept.release(items_done)
            for want, acc in zip(wanted, accumulators):
                value = product(acc, 0)
                value = value * self.sweep.scale if want is Want.FIRST else value
                tiles.store(value, self._staging, refs[want].at[item.batch, rows.slice, item.head])
            if row_sums is not None:
                self.results.row_sums[item.batch, item.head, rows.slice] = row_sums

        pl.run_scoped(all_steps, *(_accumulator(refs[want].shape[3]) for want in wanted))
        if self.sweep.ordered:
            plgpu.wait_smem_to_gmem(0)
        return steps

    @property
    def _staging(self) -> Any:
        return self.smem.staging.at[self.warpgroup]

    def _step(
        self,
        rows: Rows,
        count: Array,
        head: Array,
        block: Array,
        needs_masking: Array,
        kept: Any,
        by_row: list[Array],
        accumulators: dict[Want, Any],
        row_sums: Any,
    ) -> Any:
        walk, dtype = self.x.walk, kept[0].dtype
        streamed = self.smem.streamed.wait(count)
        values = self._probs_and_dscores(rows, head, block, kept, streamed, by_row)
        values = dict(zip(values, walk.hide(rows, head, block, needs_masking, 0.0, *values.values())))

        if Want.BIAS in self.wants:
            target = self.total.at[*broadcast_index(self.total, rows.item.batch, head), rows.slice]
            add = self.total.dtype == jnp.float32  # A narrower total has one term.
            tiles.store(values[Want.FIRST], self._staging, target, block * walk.block_columns, add=add)
        if Want.ROW_SUMS in self.wants:
            row_sums += values[Want.FIRST].sum(axis=1)
        narrow = {want: values[want].astype(dtype) for want in accumulators}

        def accumulate(want: Want) -> None:
            if want in accumulators:
                plgpu.wgmma(accumulators[want], narrow[want], streamed[want is Want.SECOND])

        if Want.CROSS in self.wants:
            self._cross(rows, count, head, block, kept[0], narrow[Want.FIRST], accumulate)
        else:
            accumulate(Want.SECOND)
            accumulate(Want.FIRST)
            if len(streamed) > 2:
                plgpu.commit_smem()  # Orders our reads of the slot before the next copy into it.
            plgpu.wgmma_wait(0)
            self.smem.streamed.release(count)
        return row_sums

    def _probs_and_dscores(
        self, rows: Rows, head: Array, block: Array, kept: Any, streamed: Any, by_row: list[Array]
    ) -> dict[Want, Array]:
        """The left operands of the products that are wanted, before masking."""
        x, scale, soft_cap = self.x, self.sweep.scale, self.sweep.soft_cap
        shape, parts = (WARPGROUP_ROWS, x.walk.block_columns), x.statistics.shape[2] - 1

        def statistic(i: int) -> Array:
            return (
                along_rows(by_row[i], shape)
                if by_row
                else along_columns(load(streamed[-1].at[i], COLUMN), shape)
            )

        def compute(*products: Any) -> list[Array]:
            for acc, left, right in zip(products, kept, streamed):
                plgpu.wgmma(acc, left.at[rows.within_tile], right.transpose((1, 0)))
            scores = product(products[0], len(products) - 1)
            if soft_cap:
                scores = softmax.tanh(scores, scale / soft_cap)
            if x.bias.present:
                logits = scores * (soft_cap or scale) + x.bias.read(x.walk, rows, head, block, streamed[2:])
                probs = jnp.exp2((logits - statistic(0) - statistic(1)) * LOG2E)
            else:
                probs = jnp.exp2(scores * ((soft_cap or scale) * LOG2E) - statistic(0))
            if len(products) == 1:
                return [probs]
            dscores = probs * (product(products[1], 0) - statistic(parts))
            return [
                probs,
                dscores * (1.0 - scores * scores) if soft_cap and Want.FIRST in self.wants else dscores,
            ]

        count = 1 if self.wants == Want.SECOND else 2
        values = dict(
            zip((Want.SECOND, Want.FIRST), pl.run_scoped(compute, *[_accumulator(shape[1])] * count))
        )
        if Want.SECOND not in self.wants:
            del values[Want.SECOND]
        return values

    def _cross(
        self, rows: Rows, count: Array, head: Array, block: Array, k: Any, dscores: Array, accumulate: Any
    ) -> None:
        """The warpgroups pool their dscores, and each computes a part of the block's dq over all keys."""
        smem, size, width = self.smem, self.x.walk.block_columns, k.shape[1]
        warpgroups, unit = k.shape[0] // WARPGROUP_ROWS, self.swizzle // k.dtype.itemsize
        share = cross_share(size, width, warpgroups, unit)
        # Two buffers suffice: whoever has passed a step's barrier knows that all finished the step before.
        pooled = smem.dscores.at[count & 1]
        pooled[rows.within_tile] = dscores
        plgpu.commit_smem()
        plgpu.barrier_arrive(smem.dscores_ready)

        query: Any = self.warpgroup * WARPGROUP_ROWS
        column: Any = 0
        skip = None
        if size != warpgroups * WARPGROUP_ROWS:
            query, column = 0, self.warpgroup * (width - share)
            if share * warpgroups > width:  # The two parts overlap.
                skip = self.warpgroup * (2 * share - width)

        def compute(dq: Any) -> Array:
            accumulate(Want.SECOND)
            plgpu.barrier_wait(smem.dscores_ready)
            mine = pooled.at[:, pl.ds(query, WARPGROUP_ROWS)].transpose((1, 0))
            plgpu.wgmma(dq, mine, k.at[:, pl.ds(column, share)])
            accumulate(Want.FIRST)
            return product(dq, 1)

        dq = pl.run_scoped(compute, _accumulator(share))
        target = self.total.at[rows.item.batch, pl.ds(block * size + query, WARPGROUP_ROWS), head]
        tiles.store(dq, smem.cross_staging.at[self.warpgroup], target, column, add=True, skip=skip)
        plgpu.wgmma_wait(0)
        smem.streamed.release(count)


def _accumulator(width: int) -> Any:
    return plgpu.ACC((WARPGROUP_ROWS, width), jnp.float32)
