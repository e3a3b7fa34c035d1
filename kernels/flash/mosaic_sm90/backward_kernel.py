"""The kernel for one pass of attention's backward on Hopper.

A pass keeps a tile of two operands resident in shared memory, and streams blocks of the other two past it.
A pass by key works on the transpose of what a pass by query does:

               resident   streamed   S, dP           from dS       from P
    by query   Q, dO      K, V       Q Kᵀ, dO Vᵀ     dQ += dS K
    by key     K, V       Q, dO      K Qᵀ, V dOᵀ     dK += dSᵀ Q   dV += Pᵀ dO

with P = exp(S - lse) and dS = P (dP - delta). A pass by key can also add dQ into global memory.
"""

import dataclasses
import enum
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.descriptors.tensor import TensorDesc, round_up
from pallas_spec.kernels.common import layouts, tma_store, warp_specialized
from pallas_spec.kernels.common.indices import broadcast_index
from pallas_spec.kernels.common.layouts import COLUMN, ROW, WARPGROUP_ROWS, along_columns, along_rows, load
from pallas_spec.kernels.common.pipeline import Pipeline
from pallas_spec.kernels.common.types import Accumulator, Barrier, Index, Ref
from pallas_spec.kernels.common.warp_specialized import Progress, accumulator, wait_for
from pallas_spec.kernels.flash.mosaic_sm90 import nan_guard, softmax, tiles
from pallas_spec.kernels.flash.mosaic_sm90.masking import (
    Bias,
    Columns,
    Rows,
    TileDropout,
    TileMask,
    where,
)
from pallas_spec.kernels.flash.mosaic_sm90.scheduler import TileScheduler, WorkTile
from pallas_spec.kernels.flash.mosaic_sm90.tiles import REGISTERS, Position
from pallas_spec.kernels.flash.operands import LOG2E, Scaling

STAGING_BYTES, DQ_STAGING_BYTES = 8192, 16384  # For each warpgroup.


class Output(enum.Flag):
    DQ_OR_DK = enum.auto()  # That of the resident operand.
    DV = enum.auto()
    DQ_ATOMIC = enum.auto()  # In a pass by key, added into global memory.
    DBIAS = enum.auto()  # dS before the soft cap's slope, stored or added into global memory.
    ROW_SUMS = enum.auto()  # The same, summed over each row.


@dataclasses.dataclass(frozen=True)
class BackwardPass:
    """What a pass computes, and in which blocks.

    Attributes:
        by_key: Whether the rows are keys.
        roles: The outputs of the consumers. With several roles, each has one warpgroup and they share
            64 rows, for heads whose dK and dV do not both fit in one's registers.
        fan: The query heads that one work tile sums over, under GQA.
        ordered: Whether a thread block's additions to global memory must land in order.
        cleans_keys: Whether the resident K may hold masked NaN, which `DQ_ATOMIC` would sum over.
        unrounded: Whether it stores dQ, or dK and dV, in float32, as terms of a further sum.
    """

    by_key: bool
    roles: tuple[Output, ...]
    tile_rows: int
    block_columns: int
    stages: int
    fan: int = 1
    ordered: bool = False
    cleans_keys: bool = False
    unrounded: bool = False

    @property
    def queries(self) -> int:
        """How many it takes at a time."""
        return self.block_columns if self.by_key else self.tile_rows

    @property
    def outputs(self) -> Output:
        return functools.reduce(Output.__or__, self.roles)

    @property
    def consumers(self) -> int:
        return len(self.roles) * self.tile_rows // WARPGROUP_ROWS


class Inputs(NamedTuple):
    resident: Sequence[TensorDesc]
    streamed: Sequence[TensorDesc]
    bias: Sequence[TensorDesc]  # One if it is a matrix.
    statistics: TensorDesc  # [B, N, 3, T]: the largest logit, the rest of the logsumexp in base 2, and delta.
    words: Sequence[TensorDesc]  # One with dropout: [B, N, 1, columns].


class Results(NamedTuple):
    """One for each `Output`, or None."""

    dq_or_dk: Any = None  # [B, rows, work tiles of a tile, H]
    dv: Any = None
    dq_atomic: Any = None
    dbias: Any = None
    row_sums: Any = None  # [B, N, rows]


class Params(NamedTuple):
    """All that the kernel reads."""

    scheduler: TileScheduler
    mask: TileMask
    inputs: Inputs
    bias: Bias | None
    dropout: TileDropout | None
    dirty: Array | Ref | None  # Of the streamed blocks.

    @property
    def gain(self) -> float:
        """Of the weights that dropout keeps."""
        return 1 if self.dropout is None else self.dropout.rate.gain

    @property
    def value_gain(self) -> float:
        return 1 if self.dropout is None else self.dropout.rate.value_gain


class SharedDq(NamedTuple):
    """For `DQ_ATOMIC`: two warpgroups share their dS, and each computes a part of dQ over all their keys."""

    ds: Ref
    ready: Barrier
    staging: Ref


def dq_width(k: TensorDesc, block_q: int) -> int:
    """The columns of a block's dQ that each of two warpgroups computes. They split its rows if they can."""
    width = k.tile_shape[1]
    return width if block_q == 2 * WARPGROUP_ROWS else round_up(width // 2, k.swizzle_width)


class Scratch(NamedTuple):
    resident: Pipeline
    streamed: Pipeline  # Then any bias, any words, and the statistics if they go by column.
    staging: Ref | None
    shared_dq: SharedDq | None

    @classmethod
    def of(cls, plan: BackwardPass, x: Inputs, results: Results) -> "Scratch":
        streamed = [*x.streamed, *x.bias, *x.words, *([x.statistics] if plan.by_key else [])]
        staging = shared_dq = None
        if stored := [desc for desc in (results.dq_or_dk, results.dv, results.dbias) if desc is not None]:
            width = max(desc.shape[3] for desc in stored) if results.dbias is None else plan.block_columns
            staging = tma_store.staging(stored[0], plan.consumers, width, STAGING_BYTES)
        if results.dq_atomic is not None:
            k, shape = x.resident[0], (plan.tile_rows, plan.block_columns)
            ds = TensorDesc(jax.ShapeDtypeStruct(shape, k.dtype), shape, "wgmma", max_swizzle=k.swizzle or 0)
            dq = tma_store.staging(results.dq_atomic, 2, dq_width(k, plan.block_columns), DQ_STAGING_BYTES)
            shared_dq = SharedDq._make([ds.smem(2), plgpu.Barrier(num_arrivals=2), dq])
        return cls(
            Pipeline.scratch(x.resident, 1, readers=plan.consumers),
            nan_guard.guarded_pipeline(streamed, plan.stages, plan.consumers),
            staging,
            shared_dq,
        )


def launch(
    plan: BackwardPass, group: int, scaling: Scaling, p: Params, fresh: Results, totals: Results
) -> Results:
    """Returns the `fresh` results. `totals` hold refs, which it adds into."""
    merged = lambda fresh: Results(*(x if x is not None else y for x, y in zip(fresh, totals)))

    def consume(warpgroup: Array, p: Params, fresh: Results, smem: Scratch) -> None:
        tile = functools.partial(_consume, plan, scaling, warpgroup, p, merged(fresh), smem)
        in_role = lambda role: lambda: p.scheduler.for_each(functools.partial(tile, role))
        lax.switch(warpgroup, [in_role(role) for role in plan.roles])

    return warp_specialized.launch(
        f"attention_backward_by_{'key' if plan.by_key else 'query'}",
        functools.partial(_produce, plan, group),
        consume,
        p,
        fresh,
        Scratch.of(plan, p.inputs, merged(fresh)),
        consumers=plan.consumers,
        registers=REGISTERS[plan.consumers],
        grid=p.scheduler.grid,
    )


def _columns(plan: BackwardPass, scheduler: TileScheduler, work: WorkTile, step: Array) -> Columns:
    """What a step visits. Keys take their queries from the last, which neighbouring tiles have in common."""
    position, member = lax.div(step, jnp.int32(plan.fan)), lax.rem(step, jnp.int32(plan.fan))
    block, needs_masking = scheduler.block(work, work.steps - 1 - position if plan.by_key else position)
    return Columns(work.head * plan.fan + member, block, plan.block_columns, needs_masking)


def _produce(plan: BackwardPass, group: int, p: Params, smem: Scratch) -> None:
    x, width = p.inputs, p.inputs.resident[0].swizzle_width
    resident_head = lambda at: at.kv_head if plan.by_key else at.head
    streamed_head = lambda at: at.head if plan.by_key else at.kv_head
    resident = [desc.blocks(lambda at: (at.batch, at.tile, resident_head(at), 0)) for desc in x.resident]
    streamed = [desc.blocks(lambda at: (at.batch, at.block, streamed_head(at), 0)) for desc in x.streamed]
    streamed += map(tiles.bias_blocks, x.bias)
    vectors = [*x.words, *([x.statistics] if plan.by_key else [])]
    streamed += [desc.blocks(lambda at: (at.batch, at.head, 0, at.block)) for desc in vectors]

    def clean_keys(k: Ref, v: Ref, *_: Ref) -> None:
        nan_guard.zero_non_finite(k, width, marked=v)

    def clean_queries(q: Ref, dout: Ref, *_: Ref) -> None:
        """A NaN in Q or dO already shows in the logsumexp and delta, so zeroing it loses nothing."""
        nan_guard.zero_non_finite(q, width)
        nan_guard.zero_non_finite(dout, width)

    def load_tile(work: WorkTile, done: Progress) -> Array:
        tile = Position(work.batch, work.head, lax.div(work.head * plan.fan, jnp.int32(group)), work.tile)
        smem.resident.load(done.tiles, resident, tile)

        @pl.loop(0, work.steps * plan.fan)
        def _(step: Array) -> None:
            columns = _columns(plan, p.scheduler, work, step)
            at = tile._replace(head=columns.head, block=columns.block)
            dirty = nan_guard.is_dirty(p.dirty, at.batch, streamed_head(at), at.block)
            clean = clean_queries if plan.by_key else clean_keys
            nan_guard.load_clean([(smem.streamed, streamed)], done.steps + step, at, dirty, clean)

        return work.steps * plan.fan

    done = p.scheduler.for_each(load_tile)
    smem.resident.drain(done.tiles)
    smem.streamed.drain(done.steps)


def _consume(
    plan: BackwardPass,
    scaling: Scaling,
    warpgroup: Array,
    p: Params,
    results: Results,
    smem: Scratch,
    role: Output,
    work: WorkTile,
    done: Progress,
) -> Array:
    offset = lambda warpgroup: lax.div(warpgroup, jnp.int32(len(plan.roles))) * WARPGROUP_ROWS
    rows, by_row = p.mask.rows(work, offset(warpgroup)), []
    work, *unseen = p.scheduler.share(work, rows.start)
    leading, trailing = (blocks * plan.fan for blocks in unseen[:: -1 if plan.by_key else 1])
    rows, steps = rows._replace(work=work), work.steps * plan.fan
    rows = rows if p.dropout is None else p.dropout.with_words(rows, work.head * plan.fan)
    if not plan.by_key:
        parts = p.inputs.statistics.blocks(lambda i: (work.batch, work.head, i, rows.start), elements=True)
        by_row = [load(parts.at(i), ROW) for i in range(3)]
    resident = smem.resident.wait(done.tiles)
    if plan.cleans_keys:  # The other warpgroup reads these rows only after the first step's barrier.
        k, v = (ref.at[rows.within_tile] for ref in resident)
        nan_guard.zero_non_finite(k, p.inputs.resident[0].swizzle_width, marked=v, rows=WARPGROUP_ROWS)
        plgpu.commit_smem()
    summed = {output: desc for output, desc in zip((Output.DQ_OR_DK, Output.DV), results) if output in role}

    def store(value: Array, warpgroup: Array, desc: TensorDesc, index_map: Any, add: bool = False) -> None:
        assert smem.staging is not None
        tma_store.store(value, smem.staging.at[warpgroup], desc.blocks(index_map, elements=True), add=add)

    def one_step(accumulators: dict[Output, Accumulator], i: Array, row_sums: Any) -> Any:
        # Addresses that were worked out before the loop would take registers that the tiles need.
        me, batch = (lax.optimization_barrier(n) for n in (warpgroup, work.batch))
        mine = rows._replace(work=work._replace(batch=batch), offset=offset(me))
        columns = _columns(plan, p.scheduler, work, i)
        # Wait for the streamed block.
        streamed = smem.streamed.wait(done.steps + i)
        step = _Step(p, scaling, role, mine, columns, resident, streamed, by_row)
        if smem.shared_dq is not None:
            _step_with_dq(step, smem.shared_dq, me, done.steps + i, accumulators, results.dq_atomic)
        else:
            left = step.p_and_ds()
            for output in accumulators:
                step.accumulate(accumulators, left, output)
            if Output.DBIAS in role:
                corner = (*broadcast_index(results.dbias, batch, columns.head), rows.start)
                index_map = lambda column: (*corner, columns.block * columns.width + column)
                add = results.dbias.dtype == jnp.float32  # A narrower total has just this term.
                store(left[Output.DQ_OR_DK], me, results.dbias, index_map, add)
            if Output.ROW_SUMS in role:
                row_sums += left[Output.DQ_OR_DK].sum(axis=1)
            if len(streamed) > 2:
                plgpu.commit_smem()  # Orders our reads of the stage before the next copy into it.
        plgpu.wgmma_wait(0)
        smem.streamed.release(done.steps + i)
        return row_sums

    def skip(first: Index, end: Index) -> None:
        if p.scheduler.warpgroups is not None:
            pl.loop(done.steps + first, done.steps + end)(smem.streamed.skip)

    def mainloop(*refs: Accumulator) -> None:
        accumulators = dict(zip(summed, refs))
        zeros = softmax.start(WARPGROUP_ROWS).total if Output.ROW_SUMS in role else None
        skip(0, leading)
        row_sums = lax.fori_loop(leading, steps - trailing, functools.partial(one_step, accumulators), zeros)
        skip(steps - trailing, steps)
        smem.resident.release(done.tiles)
        # The epilogue.
        for output, desc in summed.items():
            value = softmax.times(
                wait_for(accumulators[output]), p.value_gain if output is Output.DV else scaling.scale
            )
            store(value, warpgroup, desc, lambda column: (work.batch, rows.start, work.head, column))
        if row_sums is not None:
            layouts.store(results.row_sums.starting_at(work.batch, work.head, rows.start), row_sums)

    if summed:
        pl.run_scoped(mainloop, *(accumulator(desc.shape[3]) for desc in summed.values()))
    else:
        mainloop()
    if plan.ordered:
        plgpu.wait_smem_to_gmem(0)
    return steps


@dataclasses.dataclass(frozen=True)
class _Step:
    """One warpgroup's rows against one block of columns."""

    p: Params
    scaling: Scaling
    role: Output
    rows: Rows
    columns: Columns
    resident: list[Ref]
    streamed: list[Ref]  # As in `Scratch`.
    by_row: list[Array]  # The statistics otherwise.

    def p_and_ds(self) -> dict[Output, Array]:
        """Computes P and dS as far as the role needs them: the left operands for `DV` and `DQ_OR_DK`."""
        scaling, needs_p, needs_ds = self.scaling, Output.DV in self.role, self.role != Output.DV
        for_wgmma = bool(self.role & (Output.DQ_OR_DK | Output.DV))

        def weights(s: Array) -> tuple[Array, Array]:
            """P = exp(S - lse), and the capped scores."""
            capped = softmax.capped(s, scaling)
            logits = softmax.times(capped, scaling.factor)
            if self.p.bias is not None:
                logits += self.p.bias.read(self.rows, self.columns, *self.streamed[2:])
            return jnp.exp2(
                (logits - self._statistic(0)) * (scaling.unit * LOG2E) - self._statistic(1)
            ), capped

        def multiply(*products: Accumulator) -> list[Array]:
            # Start S and dP, and take the exponential while dP runs. A soft cap's slope would then need the
            # registers of a third tile, so it waits for both.
            for acc, left, right in zip(products, self.resident, self.streamed):
                plgpu.wgmma(acc, left.at[self.rows.within_tile], right.transpose((1, 0)))
            s = wait_for(products[0], len(products) - 1)
            early = None if scaling.soft_cap else lax.optimization_barrier(weights(s)[0])

            def compute(visible: Array | None) -> list[Array]:
                probs, capped = weights(s) if early is None else (early, None)
                dp, kept = [wait_for(acc) for acc in products[1:]], self._kept()
                values = [probs if kept is None else where(kept, probs, 0.0)] if needs_p else []
                # dS = P (dP - delta), where dropout scales dP or zeroes it.
                if needs_ds:
                    delta = self._statistic(2)
                    difference = softmax.times(dp[0], self.p.gain) - delta
                    ds = probs * (difference if kept is None else where(kept, difference, -delta))
                    values.append(ds * (1.0 - capped * capped) if capped is not None and for_wgmma else ds)
                values = values if visible is None else [where(visible, x, 0.0) for x in values]
                return [x.astype(self.resident[0].dtype if for_wgmma else jnp.float32) for x in values]

            return self.p.mask.apply(self.rows, self.columns, compute)

        outputs = [x for x, needed in ((Output.DV, needs_p), (Output.DQ_OR_DK, needs_ds)) if needed]
        products = [accumulator(self.columns.width)] * (2 if needs_ds else 1)
        return dict(zip(outputs, pl.run_scoped(multiply, *products)))

    def accumulate(
        self, sums: Mapping[Output, Accumulator], left: Mapping[Output, Array], output: Output
    ) -> None:
        """Starts dV += Pᵀ dO, or dK += dSᵀ Q, or dQ += dS K."""
        plgpu.wgmma(sums[output], left[output], self.streamed[1 if output is Output.DV else 0])

    def squares(self) -> Iterator["_Step"]:
        """The same work in blocks of 64 columns, whose tiles take fewer registers."""
        count = self.columns.width // WARPGROUP_ROWS
        for i in range(count):
            part = pl.ds(i * WARPGROUP_ROWS, WARPGROUP_ROWS)
            streamed = [ref.at[part] if j < 2 else ref.at[:, part] for j, ref in enumerate(self.streamed)]
            columns = self.columns._replace(block=self.columns.block * count + i, width=WARPGROUP_ROWS)
            yield dataclasses.replace(self, columns=columns, streamed=streamed)

    def _kept(self) -> Array | None:
        if self.p.dropout is None:
            return None
        return self.p.dropout.keeps(self.rows, self.columns, self.streamed[2 + len(self.p.inputs.bias)])

    def _statistic(self, i: int) -> Array:
        if self.by_row:
            return along_rows(self.by_row[i], self.columns.shape)
        return along_columns(load(self.streamed[-1].at[i], COLUMN), self.columns.shape)


def _step_with_dq(
    step: _Step,
    smem: SharedDq,
    warpgroup: Array,
    count: Array,
    sums: Mapping[Output, Accumulator],
    dq: TensorDesc,
) -> None:
    """A whole step with `DQ_ATOMIC`, the `count`th of this thread block. Returns with a wgmma in flight."""
    k, block_q = step.resident[0], step.columns.width
    width = dq_width(step.p.inputs.resident[0], block_q)
    # Share dS. Two buffers suffice: past a step's barrier, both have finished the step before.
    ds = smem.ds.at[count & 1]
    for i, square in enumerate(step.squares()):
        left = square.p_and_ds()
        ds[step.rows.within_tile, pl.ds(i * WARPGROUP_ROWS, WARPGROUP_ROWS)] = left[Output.DQ_OR_DK]
        if (i + 1) * WARPGROUP_ROWS < block_q:
            square.accumulate(sums, left, Output.DV)
            square.accumulate(sums, left, Output.DQ_OR_DK)
    plgpu.commit_smem()
    plgpu.barrier_arrive(smem.ready)

    by_rows, overlap = block_q > WARPGROUP_ROWS, 2 * width - k.shape[1]
    query = warpgroup * WARPGROUP_ROWS if by_rows else 0
    first = 0 if by_rows else warpgroup * (k.shape[1] - width)

    def multiply(acc: Accumulator) -> Array:
        # dV, then dQ = dS K over both warpgroups' keys, then dK.
        square.accumulate(sums, left, Output.DV)
        plgpu.barrier_wait(smem.ready)
        mine = ds.at[:, pl.ds(query, WARPGROUP_ROWS)]
        plgpu.wgmma(acc, mine.transpose((1, 0)), k.at[:, pl.ds(first, width)])
        square.accumulate(sums, left, Output.DQ_OR_DK)
        return wait_for(acc, 1)

    # Add dQ into global memory while dK runs.
    value = pl.run_scoped(multiply, accumulator(width))
    corner = step.rows.work.batch, step.columns.block * block_q + query, step.columns.head
    target = dq.blocks(lambda column: (*corner, first + column), elements=True)
    skip = warpgroup * overlap if overlap and not by_rows else None
    tma_store.store(value, smem.staging.at[warpgroup], target, add=True, skip=skip)
