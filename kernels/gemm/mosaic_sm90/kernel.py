"""The persistent, warp-specialized GEMM kernel under every product of this family.

Each thread block has a producer warpgroup, which loads tiles of both operands by TMA, and two consumers,
which multiply them with `wgmma` and run the epilogue. The producer may gather one operand's rows instead.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.descriptors.tensor import TILE_ROWS, Blocks, TensorDesc
from pallas_spec.kernels.common import warp_specialized
from pallas_spec.kernels.common.in_place import updated
from pallas_spec.kernels.common.indices import divide, unravel
from pallas_spec.kernels.common.layouts import load, strip_layout
from pallas_spec.kernels.common.pipeline import Pipeline
from pallas_spec.kernels.common.types import Accumulator, Barrier, Index, Ref
from pallas_spec.kernels.common.warp_specialized import CLUSTER_AXIS, Progress, Registers
from pallas_spec.kernels.gemm.mosaic_sm90 import gather
from pallas_spec.kernels.gemm.mosaic_sm90.epilogue import EpilogueDescs, EpilogueTile, Staging
from pallas_spec.kernels.gemm.mosaic_sm90.gather import Gather
from pallas_spec.kernels.gemm.mosaic_sm90.scheduler import TileScheduler, Tiling, WorkTile, for_each_tile
from pallas_spec.kernels.gemm.mosaic_sm90.split_k import Inbox, complete_tile
from pallas_spec.kernels.gemm.problem import Epilogue

CONSUMERS, REGISTERS = 2, Registers(consumer=232, producer=40)

type Term = tuple[TensorDesc, ...]  # A left operand, then the right operands that it multiplies.


class Params(NamedTuple):
    scheduler: TileScheduler
    terms: Sequence[Term]
    epilogue: EpilogueDescs
    gather: Gather | None = None  # Its operand's descriptor in `terms` then holds no array.


class Mainloop(NamedTuple):
    """The scratch of the main loop. The epilogue's is `Staging`."""

    pipeline: Pipeline
    handshake: Barrier  # Ping-pong consumers pass the tensor cores on with it. Others meet after masking.
    inbox: Inbox | None

    @classmethod
    def scratch(cls, term: Term, tiling: Tiling) -> "Mainloop":
        readers, teams = (1, CONSUMERS) if tiling.ping_pong else (CONSUMERS, 1)
        cluster = CLUSTER_AXIS if tiling.multicasts else None
        pipeline = Pipeline.scratch(term, tiling.stages, readers=readers, teams=teams, cluster=cluster)
        handshake = plgpu.Barrier(num_arrivals=readers, num_barriers=teams)
        return cls._make([pipeline, handshake, Inbox.scratch(tiling, tiling.consumer_tile, len(term) - 1)])


type Scratch = tuple[Mainloop, Staging]


def launch(
    name: str, x: Params, epilogue: Epilogue, results: Sequence[TensorDesc], staging: Staging, sms: int
) -> list[Array]:
    """Runs `epilogue` on the sum over the terms of left @ right, with one such sum for each right operand."""
    tiling = x.scheduler.tiling
    grid, mainloop = tiling.grid(x.scheduler.limit, sms), Mainloop.scratch(x.terms[0], tiling)

    def call(results: Sequence[TensorDesc], in_place: Sequence[TensorDesc] = ()) -> Sequence[TensorDesc]:
        def consume(warpgroup: Array, x: Params, results: Sequence[TensorDesc], smem: Scratch) -> None:
            targets = results or in_place
            tile = functools.partial(EpilogueTile, epilogue, x.epilogue, targets, smem[1], warpgroup)
            _consume(grid, warpgroup, x, smem[0], tile)

        return warp_specialized.launch(
            name,
            lambda x, smem: _produce(grid, x, smem[0].pipeline),
            consume,
            *(x, results, (mainloop, staging)),
            consumers=CONSUMERS,
            registers=REGISTERS,
            grid=grid,
            cluster=tiling.cluster_size,
        )

    if epilogue.add_to is None:
        return [result.array[..., : x.scheduler.shape[2]] for result in call(results)]

    def accumulate(total: Ref) -> None:
        call((), [results[0].holding(total)])

    return [updated(accumulate, epilogue.add_to.materialize().reshape(results[0].shape))]


def _team(tiling: Tiling, done: Progress) -> Index:
    """Who reads a tile's stages: in ping-pong the consumers take turns, and otherwise they are one team."""
    return done.tiles & 1 if tiling.ping_pong else 0


def _produce(grid: int, x: Params, pipeline: Pipeline) -> None:
    tiling, block_k = x.scheduler.tiling, x.terms[0][0].tile_shape[1]

    def left(a: TensorDesc) -> Blocks:
        return a.blocks(lambda tile, k: (*unravel(tile.batch, a.shape[:-2]), tile.row, k), elements=True)

    def right(b: TensorDesc) -> Blocks:
        return b.blocks(lambda tile, k: (*unravel(tile.batch, b.shape[:-2]), k, tile.column), elements=True)

    terms = [[left(a), *map(right, bs)] for a, *bs in x.terms]
    # A cluster along the columns shares the left operand, and one along the rows the right ones.
    sharers = ["columns", *["rows"] * (len(terms[0]) - 1)]
    multicast = [CLUSTER_AXIS if tiling.cluster == axis else None for axis in sharers]

    def load_tile(tile: WorkTile, done: Progress) -> None:
        @pl.loop(jnp.int32(0), tile.steps)
        def _(step: Array) -> None:
            k, first = tile.k + step * block_k, done.steps + step * len(terms)
            for i, term in enumerate(terms):
                pipeline.load(first + i, term, tile, k, team=_team(tiling, done), multicast=multicast)

    def gather_tile(tile: WorkTile, done: Progress) -> None:
        assert x.gather is not None
        (term,), team = terms, _team(tiling, done)
        others = lambda parts: tuple(part for i, part in enumerate(parts) if i != x.gather.position)
        by_tma = dataclasses.replace(pipeline, buffers=others(pipeline.buffers))
        load = lambda step, k: by_tma.load(
            step, others(term), tile, k, team=team, multicast=others(multicast)
        )
        _gather_tile(x.gather, x.terms[0][x.gather.position], block_k, pipeline, load, tile, done.steps, team)

    visit = load_tile if x.gather is None else gather_tile
    pipeline.drain(for_each_tile(x.scheduler, grid, visit, len(terms)).steps)


def _gather_tile(
    source: Gather,
    desc: TensorDesc,
    block_k: int,
    pipeline: Pipeline,
    load_others: Callable[[Array, Array], object],
    tile: WorkTile,
    first: Array,
    team: Index,
) -> None:
    """Loads a tile's steps. No barrier counts cp.async, so the producer waits for it some steps later.

    It must have arrived for a step before it waits for the stage that consumers release in that step.
    """
    lag = pipeline.stages - 2
    fixed = None if tile.owned_rows is None else source.offsets(desc, tile.row, *tile.owned_rows)

    def arrive(step: Array) -> None:
        plgpu.barrier_arrive(pipeline.full.at[team * pipeline.stages + divide(step, pipeline.stages)[1]])

    @pl.loop(jnp.int32(0), tile.steps)
    def _(step: Array) -> None:
        k = tile.k + step * block_k
        if fixed is None:  # The gathered rows run along k. Their offsets load while the stage is awaited.
            assert tile.owned_k is not None
            offsets, column = source.offsets(desc, k, *tile.owned_k), (tile.row, tile.column)[source.position]
        else:
            offsets, column = fixed, k
        load_others(first + step, k)
        source.copy(desc, pipeline.tiles(first + step)[source.position], offsets, column)
        gather.wait(lag)
        pl.when(step >= lag)(lambda: arrive(first + step - lag))

    gather.wait(0)
    pl.loop(first + jnp.maximum(tile.steps - lag, 0), first + tile.steps)(arrive)


def _consume(
    grid: int, warpgroup: Array, x: Params, smem: Mainloop, epilogue_tile: Callable[..., EpilogueTile]
) -> None:
    tiling, (pipeline, handshake, inbox) = x.scheduler.tiling, smem
    rows, columns = tiling.consumer_tile
    top = warpgroup * rows if tiling.consumers == "rows" else 0
    left = warpgroup * columns if tiling.consumers == "columns" else 0

    def visit(tile: WorkTile, done: Progress) -> None:
        corner = tile.out, tile.row + top, tile.column + left
        epilogue = epilogue_tile(corner, (rows, columns), tile.owned_rows, tile.batch)
        first, steps = done.steps, jnp.int32(tile.steps * len(x.terms))

        def mainloop(*accumulators: Accumulator) -> list[Array]:
            @pl.loop(jnp.int32(0), steps)
            def _(step: Array) -> None:
                # Wait for A and B.
                tiles = pipeline.wait(first + step, _team(tiling, done))
                if tile.owned_k is not None:
                    _mask_k(x, handshake, tiles, tile, step, warpgroup)
                # C += A B.
                a, *bs = map(TensorDesc.oriented, x.terms[0], tiles)
                for accumulator, b in zip(accumulators, bs, strict=True):
                    plgpu.wgmma(accumulator, a.at[pl.ds(top, rows)], b.at[:, pl.ds(left, columns)])
                # Leave this step's wgmmas in flight, and release the stage of the step before.
                plgpu.wgmma_wait(len(accumulators))
                pipeline.release(first + step - 1, step > 0)

            if tiling.ping_pong:  # Pass the tensor cores on.
                plgpu.barrier_arrive(handshake.at[1 - warpgroup], predicate=done.tiles + 1 < done.total)
            products = [accumulator[...] for accumulator in accumulators]
            pipeline.release(first + steps - 1, steps > 0)
            return products

        def multiply() -> list[Array]:
            if tiling.ping_pong:  # Wait for the tensor cores.
                pl.when(done.tiles > 0)(lambda: plgpu.barrier_wait(handshake.at[warpgroup]))
            return pl.run_scoped(mainloop, *(plgpu.ACC((rows, columns), jnp.float32) for _ in x.terms[0][1:]))

        compute = lambda: complete_tile(inbox, epilogue, multiply)

        def skip() -> None:
            @pl.loop(first, first + steps)
            def _(step: Array) -> None:
                pipeline.wait(step)
                # In a cluster one thread releases for all, so first every warp must have seen the phase.
                plgpu.commit_smem()
                pipeline.release(step)

        if tiling.ping_pong:
            pl.when(_team(tiling, done) == warpgroup)(compute)
        elif tile.owned_rows is not None and tile.owned_k is None:
            # Past its group's end, a consumer leaves the tensor cores to the other.
            lax.cond(tile.row + top < tile.owned_rows[1], compute, skip)
        else:
            compute()

    for_each_tile(x.scheduler, grid, visit, len(x.terms))


def _mask_k(
    x: Params, handshake: Barrier, tiles: Sequence[Ref], tile: WorkTile, step: Array, warpgroup: Array
) -> None:
    """Zeroes what a step holds from outside the tile's range of k, in both operands: it may be NaN."""
    assert tile.owned_k is not None
    block_k = x.terms[0][0].tile_shape[1]
    k = tile.k + lax.div(step, jnp.int32(len(x.terms))) * block_k
    start, stop = (edge - k for edge in tile.owned_k)
    part, parts = (0, 1) if x.scheduler.tiling.ping_pong else (warpgroup, CONSUMERS)

    @pl.when((start > 0) | (stop < block_k))
    def _() -> None:
        for i, (desc, buffer) in enumerate(zip(x.terms[0], tiles, strict=True)):
            _zero_outside(desc, buffer, int((i == 0) != desc.transposed), start, stop, part, parts)
        plgpu.commit_smem()
        if parts > 1:
            plgpu.barrier_arrive(handshake)
            plgpu.barrier_wait(handshake)


def _zero_outside(
    desc: TensorDesc, buffer: Ref, axis: int, start: Array, stop: Array, part: Index, parts: int
) -> None:
    """Zeroes `buffer` outside [start, stop) along `axis`, in every `parts`-th strip of 8 rows."""
    layout = strip_layout(desc.swizzle_width)

    @pl.loop(jnp.int32(0), jnp.int32(buffer.shape[0] // TILE_ROWS // parts))
    def _(index: Array) -> None:
        row = pl.multiple_of((index * parts + part) * TILE_ROWS, TILE_ROWS)

        @pl.when(axis == 1 or (row < start) | (row + TILE_ROWS > stop))
        def _() -> None:
            strip = buffer.at[pl.ds(row, TILE_ROWS)]
            position = plgpu.broadcasted_iota(jnp.int32, strip.shape, axis, layout=layout)
            position += 0 if axis else row
            strip[...] = jnp.where((position >= start) & (position < stop), load(strip, layout), 0)
