"""The one kernel under every row op. An op is a program that sweeps over the pieces of a tile of rows.

One warpgroup runs each block, with plain loads and stores, so the source serves sm_80 and later. More
warpgroups would share the one scratch buffer of Mosaic's reductions, and race on it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec import Config, Kernel, Problem, View
from pallas_spec.caches import cached
from pallas_spec.kernels.rows.mosaic_sm80.heuristics import objection, seconds, space
from pallas_spec.kernels.rows.mosaic_sm80.layout import Place, compiler_params, store, visit_tile
from pallas_spec.kernels.rows.mosaic_sm80.passes import Arrays, Buffers, Rows, repeat
from pallas_spec.kernels.rows.mosaic_sm80.tiling import RowTiling, Span
from pallas_spec.kernels.rows.problem import RowProblem, copy_first, direct, obstacle

type Program = Callable[[Rows], Any]

FEW_WIDE_ROWS = 32768  # Past this width, one block takes longer over a row than the launches that XLA adds.


def _run_tile(
    cut: RowTiling, program: Program, buffers: Buffers, index: Any, sums: list[Arrays]
) -> list[Arrays]:
    def visit(place: Place, sums: list[Arrays]) -> list[Arrays]:
        rows = Rows(cut, buffers, place, sums)
        program(rows.receive(rows.fetch()))
        return rows.held_sums

    return visit_tile(index, cut.job.shape[:-1], cut.tile.rows, visit, sums)


def _run_tiles(
    cut: RowTiling, program: Program, buffers: Buffers, block: Any, sums: list[Arrays]
) -> list[Arrays]:
    """Runs every `grid`-th tile, from number `block` on."""
    steps = lax.div(cut.tiles + cut.grid - 1 - block, jnp.int32(cut.grid))
    if not cut.rows_ahead:
        step = lambda i, sums: _run_tile(cut, program, buffers, block + i * cut.grid, sums)
        return lax.fori_loop(jnp.int32(0), steps, step, sums)

    def at(i: Any, sums: Sequence[Arrays] = ()) -> Rows:
        return Rows(cut, buffers, Place.of(block + i * cut.grid, cut.job.shape[:-1], cut.tile.rows), sums)

    def overlapped(i: Any, carry: Any) -> Any:
        sums, fetched = carry
        rows = at(i, sums).receive(fetched)
        following = at(jnp.minimum(i + 1, steps - 1)).fetch()
        program(rows)
        return rows.held_sums, following

    return lax.fori_loop(jnp.int32(0), steps, overlapped, (sums, at(0).fetch()))[0]


def _each_piece(spans: Sequence[Span], visit: Callable[[Span, Any], None]) -> None:
    for span in spans:
        repeat(span.count, lambda index, _, span=span: visit(span, index), None)  # type: ignore[misc]


def _persist(cut: RowTiling, program: Program, buffers: Buffers) -> None:
    """Runs this block's tiles, and leaves its part of each column sum."""
    block, tile = lax.axis_index("block"), cut.tile
    partials = {name: buffers.results[name].at[block] for name in cut.job.column_sums}
    buffers = dataclasses.replace(buffers, sums=buffers.sums or partials)

    def columns(span: Span, index: Any = 0) -> Any:
        return pl.ds(span.start + index * span.columns, span.columns)

    def keep_parameters(span: Span, index: Any) -> None:
        for name, ref in buffers.parameters.items():
            source = buffers.operands[name].starting_at(0).at[columns(span, index)]
            store(ref.at[cut.slot(span, index)], tile.load(source, axis=1))

    def clear(span: Span, index: Any) -> None:
        for ref in buffers.sums.values():
            store(ref.at[:, cut.slot(span, index)], tile.zeros(span.columns))

    def publish(span: Span, index: Any) -> None:
        for name, ref in buffers.sums.items():
            store(partials[name].at[:, columns(span, index)], tile.load(ref.at[:, cut.slot(span, index)]))

    _each_piece([*cut.streamed, *cut.held], keep_parameters)
    _each_piece(cut.streamed, clear)
    zeros = [{name: tile.zeros(span.columns) for name in partials} for span in cut.held]
    held_sums = _run_tiles(cut, program, buffers, block, zeros)
    _each_piece(cut.streamed if cut.sums_in_smem else [], publish)
    for span, sums in zip(cut.held, held_sums):  # A tail holds the same sums as the columns it overlaps.
        for name, total in sums.items():
            store(partials[name].at[:, columns(span)], total)


def _scratch(cut: RowTiling) -> list[dict[str, Any]]:
    job = cut.job
    kinds = [
        ({name: job.inputs[name].dtype for name in job.kept}, (1, cut.stash_columns)),
        (dict.fromkeys(job.column_sums, jnp.float32), (1, cut.covered if cut.sums_in_smem else 0)),
        ({name: x.dtype for name, x in job.parameters.items()}, (cut.parameter_columns,)),
    ]
    return [
        {name: plgpu.SMEM(shape, t) for name, t in dtypes.items() if shape[-1]} for dtypes, shape in kinds
    ]


def launch(cut: RowTiling, program: Program, name: str) -> Arrays:
    job, rows = cut.job, cut.tile.rows
    blocks = [
        (job.inputs, (rows, job.width)),
        (job.parameters, (job.width,)),
        (job.row_inputs, (rows,)),
        (job.constants, (1,)),
    ]
    operands = {name: direct(x, *block).addressable() for views, block in blocks for name, x in views.items()}
    results = {name: jax.ShapeDtypeStruct(job.shape, dtype) for name, dtype in job.outputs.items()}
    results |= dict.fromkeys(job.row_outputs, jax.ShapeDtypeStruct(job.shape[:-1], jnp.float32))
    results |= dict.fromkeys(job.column_sums, jax.ShapeDtypeStruct((cut.grid, rows, job.width), jnp.float32))

    def body(*memory: Any) -> None:
        if job.column_sums:
            _persist(cut, program, Buffers(*memory))
        else:
            _run_tile(cut, program, Buffers(*memory), lax.axis_index("block"), [{} for _ in cut.held])

    (arrays,) = plgpu.kernel(
        body,
        out_type=(results,),
        scratch_types=_scratch(cut),
        grid=(cut.grid,),
        grid_names=("block",),
        kernel_name=name,
        compiler_params=compiler_params(approx_math=job.approx_math),
    )(operands)
    return arrays | {name: arrays[name].sum((0, 1)) for name in job.column_sums}


def row_kernel(
    describe: Callable[..., RowProblem], program: Callable[..., Any], results: str | Sequence[str]
) -> Kernel:
    """The kernel of an op.

    Args:
      describe: `describe(*views, **options)` is the job.
      program: `program(rows, **options)` sweeps over one tile of rows.
      results: The name of the op's result, or of each. A name that the job lacks gives None.
    """

    @cached(maxsize=256)
    def job_of(problem: Problem) -> RowProblem:
        return describe(*problem.operands, **problem.options).merged()

    def run(problem: Problem, config: Config, *views: View | None) -> Any:
        job = describe(*views, **problem.options)
        cut = RowTiling(job.merged(), config, problem.device)
        arrays = launch(cut, functools.partial(program, **problem.options), problem.op.name)
        arrays |= {name: arrays[name].reshape(job.shape) for name in job.outputs}
        arrays |= {name: arrays[name].reshape(job.shape[:-1]) for name in job.row_outputs}
        return arrays[results] if isinstance(results, str) else tuple(map(arrays.get, results))

    def slower(problem: Problem) -> str | None:
        job = job_of(problem)
        rows = math.prod(job.shape[:-1])
        if why := copy_first(*map(obstacle, job.inputs.values())):
            return why
        if rows < problem.device.sms // 2 and job.width > FEW_WIDE_ROWS:
            return f"one block takes a whole row, so {rows} rows of {job.width} leave most of the GPU idle"
        return None

    return Kernel(
        backend="mosaic",
        name="rows",
        run=run,
        space=lambda problem: space(job_of(problem)),
        illegal=lambda problem, config: objection(RowTiling(job_of(problem), config, problem.device)),
        cost=lambda problem, config: seconds(RowTiling(job_of(problem), config, problem.device)),
        slower=slower,
        poisons=True,
    )
