"""The one kernel under the norms, softmax and the losses. An op is a program of passes over a tile of rows.

One warpgroup runs each block, with plain loads and stores, so the source serves sm_80 and later. More
warpgroups would share the one scratch buffer of Mosaic's reductions, and race on it. From sm_90 on, a row
that would crowd an SM's shared memory is split over a cluster of blocks.
"""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_spec import Config, Kernel, Problem, View
from pallas_spec.kernels.common.types import Index
from pallas_spec.kernels.rows.mosaic_sm80 import cluster
from pallas_spec.kernels.rows.mosaic_sm80.heuristics import RowHeuristics
from pallas_spec.kernels.rows.mosaic_sm80.layout import TileOrigin, make_kernel, store, visit_tile
from pallas_spec.kernels.rows.mosaic_sm80.passes import (
    Fetched,
    RowPasses,
    RowRefs,
    Sums,
    first_column,
    repeat,
)
from pallas_spec.kernels.rows.mosaic_sm80.problem import RowProblem
from pallas_spec.kernels.rows.mosaic_sm80.tiling import RowTiling, Span

type Program = Callable[[RowPasses], None]


def row_kernel(
    describe: Callable[..., RowProblem], program: Callable[..., None], *results: str, **fixed: object
) -> Kernel:
    """Makes the kernel of an op.

    Args:
      describe: Takes the op's operands and options by name, and says what is read and written.
      program: `program(rows, **options, **fixed)` makes the passes over one tile of rows.
      results: The names of the op's results. One that `describe` leaves out is None.
    """

    def run(problem: Problem, config: Config, *views: View | None) -> Array | tuple[Array | None, ...]:
        given = describe(**problem.named(views)._asdict(), **problem.options)
        tiling = RowTiling(given.merged(), config, problem.device)
        bound = functools.partial(program, **problem.options, **fixed)
        body = lambda block, read, written, *smem: _body(tiling, bound, RowRefs(read | written, *smem), block)
        operands, descs = tiling.problem.descs(tiling.tile.rows, tiling.grid)
        scratch = [*given.scratch(*tiling.scratch_columns), *[cluster.SCRATCH] * (tiling.cluster > 1)]
        kernel = make_kernel(
            problem.op.name, body, tiling.grid, descs, given.approx_math, scratch, tiling.cluster
        )
        (out,) = kernel(operands)
        arrays = {name: out[name].array.sum((0, 1)) for name in given.column_sums}
        arrays |= {name: out[name].array.reshape(given.first_input.shape) for name in given.outputs}
        arrays |= {name: out[name].array.reshape(given.leading) for name in given.row_outputs}
        return arrays[results[0]] if len(results) == 1 else tuple(map(arrays.get, results))

    heuristics = functools.partial(RowHeuristics, describe=describe)
    return Kernel.of(heuristics, backend="mosaic", name="rows", run=run, poisons=True)


def _body(tiling: RowTiling, program: Program, refs: RowRefs, block: Array) -> None:
    if refs.slots is not None:
        cluster.start(refs.slots)
    if not tiling.problem.column_sums:  # One tile for each block.
        _run_tile(tiling, program, refs, block, [{} for _ in tiling.held], turn=0)
        return
    # A persistent block leaves one partial sum. What does not fit on chip adds up there directly.
    part = pl.ds(first_column(tiling), tiling.width)
    partials = {name: refs.descs[name].at(block, 0, 0).at[:, part] for name in tiling.problem.column_sums}
    tile, refs = tiling.tile, refs._replace(sums=refs.sums or partials)

    # Copy the parameters to shared memory, and clear the sums.
    @_for_each_chunk([*tiling.streamed, *tiling.held])
    def _(span: Span, index: Index) -> None:
        for name, ref in refs.parameters.items():
            source = refs.descs[name].at(0).at[part].at[span.at(index)]
            store(ref.at[tiling.slot(span, index)], tile.load(source, axis=1))

    @_for_each_chunk(tiling.streamed)
    def _(span: Span, index: Index) -> None:
        for ref in refs.sums.values():
            store(ref.at[:, span.at(index)], tiling.sum_tile.zeros(span.columns))

    # Main loop.
    zeros = [{name: tile.zeros(span.columns) for name in partials} for span in tiling.held]
    held_sums = _run_tiles(tiling, program, refs, block, zeros)

    # Store the sums, from shared memory and from registers.
    @_for_each_chunk(tiling.streamed if tiling.sum_columns else [])
    def _(span: Span, index: Index) -> None:
        for name, ref in refs.sums.items():
            total = tiling.sum_tile.regrouped(tiling.sum_tile.load(ref.at[:, span.at(index)]), tile)
            store(partials[name].at[:, span.at(index)], total)

    for span, sums in zip(tiling.held, held_sums):  # A tail holds the same sums as the columns it overlaps.
        for name, total in sums.items():
            store(partials[name].at[:, span.at()], total)


def _for_each_chunk(spans: Sequence[Span]) -> Callable[[Callable[[Span, Index], None]], None]:
    def loop(visit: Callable[[Span, Index], None]) -> None:
        for span in spans:
            repeat(span.chunks, lambda index, _, span=span: visit(span, index), None)  # type: ignore[misc]

    return loop


def _run_tile(
    tiling: RowTiling, program: Program, refs: RowRefs, index: Index, sums: Sums, turn: Index
) -> Sums:
    def visit(origin: TileOrigin, sums: Sums) -> Sums:
        rows = RowPasses(tiling, refs, origin, sums, turn)
        program(rows.receive(rows.fetch()))
        return rows.held_sums

    return visit_tile(index, tiling.problem.leading, tiling.tile.rows, visit, sums)


def _run_tiles(tiling: RowTiling, program: Program, refs: RowRefs, block: Array, sums: Sums) -> Sums:
    """Runs every `grid`-th tile, from number `block` on."""
    steps = lax.div(tiling.tiles + tiling.grid - 1 - block, jnp.int32(tiling.grid))
    if not tiling.prefetches_tiles:
        step = lambda i, sums: _run_tile(tiling, program, refs, block + i * tiling.grid, sums, i)
        return lax.fori_loop(jnp.int32(0), steps, step, sums)

    def at(i: Index, sums: Sums = ()) -> RowPasses:
        origin = TileOrigin.of(block + i * tiling.grid, tiling.problem.leading, tiling.tile.rows)
        return RowPasses(tiling, refs, origin, sums, i)

    def overlapped(i: Array, carry: tuple[Sums, Fetched]) -> tuple[Sums, Fetched]:
        sums, fetched = carry
        rows = at(i, sums).receive(fetched)
        following = at(jnp.minimum(i + 1, steps - 1)).fetch()  # In flight during the work on this tile.
        program(rows)
        return rows.held_sums, following

    return lax.fori_loop(jnp.int32(0), steps, overlapped, (sums, at(0).fetch()))[0]
