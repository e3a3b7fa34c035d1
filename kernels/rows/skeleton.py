"""The one kernel under every row op. An op is a program that sweeps over the pieces of a block of rows.

One warpgroup runs each block, with plain loads and stores, so the source serves sm_80 and later. More
warpgroups would share the one scratch buffer of Mosaic's reductions, and race on it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec import Config, Kernel, Problem, TensorDesc, View
from pallas_spec.kernels.rows.cut import Cut, Span, space
from pallas_spec.kernels.rows.job import Job, addressing, copy_first, direct
from pallas_spec.kernels.rows.tile import THREADS, Tile, compiler_params, store

type Arrays = dict[str, jax.Array]

FEW_WIDE_ROWS = 32768  # Past this width, one block takes longer over a row than the launches that XLA adds.


@dataclasses.dataclass(frozen=True)
class Buffers:
    """A kernel's memory by name. `sums` are the running column sums of the streamed spans."""

    operands: Mapping[str, TensorDesc]
    results: Mapping[str, Any]
    stash: Mapping[str, Any]
    sums: Mapping[str, Any]


def poisoner(operands: Sequence[TensorDesc]) -> Callable[[jax.Array], jax.Array]:
    """Inside a kernel: a function that makes a result NaN if a view's traced index was out of range."""
    checks = [valid for x in operands if (valid := x.valid) is not None]
    if not checks:
        return lambda value: value
    factor = jnp.where(functools.reduce(jnp.logical_and, checks), jnp.float32(1), jnp.float32(jnp.nan))
    return lambda value: value * factor


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a tile's rows begin, and how many of them the tile before it had as well (None for none)."""

    outer: Sequence[Any]
    first: Any
    repeated: Any = None


def visit_tile[T](
    index: Any, leading: Sequence[int], rows: int, visit: Callable[[Place, T], T], state: T
) -> T:
    """Visits whole tile number `index`, and after the last one a tile moved back over the rows left over.

    One block does both, so that the rows that they share are written in a fixed order.
    """
    whole, left = divmod(leading[-1], rows)
    outer = [lax.div(index, jnp.int32(whole))] if len(leading) > 1 else []
    index = lax.rem(index, jnp.int32(whole)) if outer else index
    if not left:
        return visit(Place(outer, index * rows), state)
    step = lambda i, state: visit(Place(outer, index * rows + i * left, i * (rows - left)), state)
    return lax.fori_loop(0, jnp.where(index == whole - 1, jnp.int32(2), jnp.int32(1)), step, state)


class Piece:
    """Some columns of a block of rows. `piece[name]` is an input or a parameter there, in float32."""

    def __init__(self, rows: "Rows", span: Span, index: Any = 0) -> None:
        self._rows, self._span = rows, span
        edge = span.kind in ("head", "end")
        self.tile = Tile(1, THREADS, 1) if edge else rows.cut.tile
        position = span.start + index * span.columns
        self._start = position if edge else position + rows.shift
        self.at, self.slot = pl.ds(self._start, span.columns), pl.ds(position, span.columns)
        self.loaded: Arrays = {}

    def load(self, name: str) -> jax.Array:
        if name not in self.loaded:
            self.loaded[name] = self.tile.load(self._rows.window(name).at[:, self.at])
        return self.loaded[name]

    def __getitem__(self, name: str) -> jax.Array:
        if name in self._rows.cut.job.inputs:
            return self.load(name).astype(jnp.float32)
        values = self.tile.load(self._rows.buffers.operands[name].starting_at(0).at[self.at], axis=1)
        return self.tile.spread(values.astype(jnp.float32), 1, self._span.columns)

    def spread(self, values: jax.Array) -> jax.Array:
        """One value for each row, in every column."""
        return self.tile.spread(values, 0, self._span.columns)

    def _iota(self) -> jax.Array:
        return self.tile.spread(self.tile.iota(1, self._span.columns), 1, self._span.columns)

    def is_column(self, columns: jax.Array) -> jax.Array:
        """True in the one given column of each row."""
        return self._iota() == self.spread(columns - self._start)

    def is_before(self, column: int) -> jax.Array:
        return self._iota() < column - self._start

    def _own(self, values: jax.Array, fill: float) -> jax.Array:
        """`values`, with `fill` in the columns that another piece accounts for."""
        span, cut, shift = self._span, self._rows.cut, self._rows.shift
        match span.kind:
            case "whole":
                return values
            case "tail":
                own = self._iota() >= cut.covered - span.start
            case "head":
                own = self._iota() < shift
            case "end":
                own = self._iota() >= shift + (cut.interior - span.start)
        return jnp.where(own, values, fill)

    def sum(self, values: jax.Array) -> jax.Array:
        return jnp.sum(self._own(values, 0.0), axis=1)

    def max(self, values: jax.Array) -> jax.Array:
        return jnp.max(self._own(values, -jnp.inf), axis=1)


class Rows:
    """One block of rows, as a program sees it. `rows[name]` is a row input or a constant."""

    def __init__(self, cut: Cut, buffers: Buffers, place: Place, held_sums: Sequence[Arrays]) -> None:
        self.cut, self.buffers, self.held_sums = cut, buffers, list(held_sums)
        self.width = cut.job.width
        self._outer, self._first, self._repeated = place.outer, place.first, place.repeated
        self._poison = poisoner(list(buffers.operands.values()))
        self._sweeps = 0
        self.shift = self._shift() if cut.shifted else 0
        # These loads are issued before anything waits, so that they are all in flight together.
        self._values = {name: self._row_input(name) for name in cut.job.row_inputs}
        self._values |= {name: buffers.operands[name].starting_at(0)[0] for name in cut.job.constants}
        self._held = [Piece(self, span) for span in cut.held]
        for piece in self._held:
            for name in cut.job.inputs:
                piece.load(name)

    def _shift(self) -> jax.Array:
        """The column of the row's first aligned element."""
        mask = self.cut.tile.vector - 1
        offset, _, *strides = addressing(next(iter(self.cut.job.inputs.values())))
        steps = ((i & mask) * (-stride & mask) for i, stride in zip((*self._outer, self._first), strides))
        return (sum(steps) + (-offset & mask)) & mask

    def _row_input(self, name: str) -> jax.Array:
        return self.cut.tile.load(self.buffers.operands[name].starting_at(*self._outer, self._first), axis=0)

    def _result(self, name: str) -> Any:
        return self.buffers.results[name].at[(*self._outer, pl.ds(self._first, self.cut.tile.rows))]

    def window(self, name: str) -> Any:
        return self.buffers.operands[name].starting_at(*self._outer, self._first, 0)

    def __getitem__(self, name: str) -> jax.Array:
        return self._values[name]

    def full(self, value: float) -> jax.Array:
        """One float32 value for each row."""
        return plgpu.layout_cast(jnp.full(self.cut.tile.rows, value, jnp.float32), self.cut.tile.along(0))

    def _stream[T](self, visit: Callable[[T, Piece], T], state: T) -> T:
        """Later sweeps run backwards, to begin with what the cache has seen last."""
        again, self._sweeps = self._sweeps > 0, self._sweeps + 1

        def step(span: Span, index: Any, state: T) -> T:
            piece = Piece(self, span, span.count - 1 - index if again else index)
            stash = self.buffers.stash if span.stashed else {}
            if again:
                piece.loaded = {name: piece.tile.load(ref.at[:, piece.slot]) for name, ref in stash.items()}
            for name in self.cut.job.inputs:  # The compiler drops the loads that go unused.
                piece.load(name)
            for name, ref in {} if again else stash.items():
                ref[:, piece.slot] = piece.load(name)
            return visit(state, piece)

        for span in reversed(self.cut.streamed) if again else self.cut.streamed:
            body = functools.partial(step, span)
            state = lax.fori_loop(0, span.count, body, state) if span.count > 1 else body(0, state)
        return state

    def fold[T](self, step: Callable[[T, Piece], T], state: T) -> T:
        """A sweep that carries values of each row from piece to piece."""
        return functools.reduce(step, self._held, self._stream(step, state))

    def means(self, terms: Callable[[Piece], Sequence[jax.Array]], count: int) -> list[jax.Array]:
        """A sweep that averages `count` terms over each row."""

        def step(sums: list[jax.Array], piece: Piece) -> list[jax.Array]:
            return [total + piece.sum(term) for total, term in zip(sums, terms(piece), strict=True)]

        return [total / self.width for total in self.fold(step, [self.full(0)] * count)]

    def write(self, results: Callable[[Piece], Arrays]) -> None:
        """A sweep that stores the job's outputs and adds to its column sums. Other names are ignored."""
        job = self.cut.job

        def terms_after_storing(piece: Piece) -> Arrays:
            values = results(piece)
            for name in job.outputs:
                store(self._result(name).at[:, piece.at], self._poison(values[name]))
            return {name: self._once(piece, self._poison(values[name])) for name in job.column_sums}

        def step(_: None, piece: Piece) -> None:
            terms = terms_after_storing(piece)
            refs = {name: self.buffers.sums[name].at[:, piece.slot] for name in terms}
            for name, total in {
                name: piece.tile.load(ref) + terms[name] for name, ref in refs.items()
            }.items():
                store(refs[name], total)

        self._stream(step, None)
        for i, piece in enumerate(self._held):
            terms = terms_after_storing(piece)
            self.held_sums[i] = {name: self.held_sums[i][name] + terms[name] for name in terms}

    def _once(self, piece: Piece, values: jax.Array) -> jax.Array:
        """`values`, with zeros in the rows that the tile before has accounted for."""
        if self._repeated is None:
            return values
        return jnp.where(piece.spread(piece.tile.iota(0, piece.tile.rows)) >= self._repeated, values, 0.0)

    def put(self, name: str, values: jax.Array) -> None:
        """Stores a row output."""
        store(self._result(name), self._poison(values))


type Program = Callable[[Rows], None]


def _run_tile(cut: Cut, program: Program, buffers: Buffers, index: Any, sums: list[Arrays]) -> list[Arrays]:
    def visit(place: Place, sums: list[Arrays]) -> list[Arrays]:
        rows = Rows(cut, buffers, place, sums)
        program(rows)
        return rows.held_sums

    return visit_tile(index, cut.job.shape[:-1], cut.tile.rows, visit, sums)


def _each_streamed(cut: Cut, visit: Callable[[Any, int], None]) -> None:
    for span in cut.streamed:
        pl.loop(0, span.count)(
            lambda i, span=span: visit(pl.ds(span.start + i * span.columns, span.columns), span.columns)
        )


def _persist(cut: Cut, program: Program, buffers: Buffers) -> None:
    """Runs every `grid`-th block of rows, and leaves this block's part of each column sum."""
    block, tile = lax.axis_index("block"), cut.tile
    partials = {name: buffers.results[name].at[block] for name in cut.job.column_sums}
    buffers = dataclasses.replace(buffers, sums=buffers.sums or partials)

    def clear(at: Any, columns: int) -> None:
        for ref in buffers.sums.values():
            store(ref.at[:, at], tile.zeros(columns))

    def step(i: Any, held_sums: list[Arrays]) -> list[Arrays]:
        return _run_tile(cut, program, buffers, block + i * cut.grid, held_sums)

    def publish(at: Any, _: int) -> None:
        for name, ref in buffers.sums.items():
            store(partials[name].at[:, at], tile.load(ref.at[:, at]))

    _each_streamed(cut, clear)
    steps = lax.div(cut.row_blocks + cut.grid - 1 - block, jnp.int32(cut.grid))
    zeros = [{name: tile.zeros(span.columns) for name in partials} for span in cut.held]
    held_sums = lax.fori_loop(0, steps, step, zeros)
    if cut.sums_in_smem:
        _each_streamed(cut, publish)
    for span, sums in zip(cut.held, held_sums):  # A tail holds the same sums as the columns it overlaps.
        for name, total in sums.items():
            store(partials[name].at[:, pl.ds(span.start, span.columns)], total)


def launch(cut: Cut, program: Program, name: str) -> Arrays:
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
    stashed, summed = job.kept if cut.stash_columns else (), job.column_sums if cut.sums_in_smem else ()
    stash = {name: plgpu.SMEM((1, cut.stash_columns), job.inputs[name].dtype) for name in stashed}
    sums = {name: plgpu.SMEM((1, cut.covered), jnp.float32) for name in summed}

    def body(*memory: Any) -> None:
        if job.column_sums:
            _persist(cut, program, Buffers(*memory))
        else:
            _run_tile(cut, program, Buffers(*memory), lax.axis_index("block"), [{}] * len(cut.held))

    (arrays,) = plgpu.kernel(
        body,
        out_type=(results,),
        scratch_types=(stash, sums),
        grid=(cut.grid,),
        grid_names=("block",),
        kernel_name=name,
        compiler_params=compiler_params(approx_math=job.approx_math),
    )(operands)
    return arrays | {name: arrays[name].sum((0, 1)) for name in job.column_sums}


def row_kernel(
    describe: Callable[..., Job], program: Callable[..., None], results: str | Sequence[str]
) -> Kernel:
    """The kernel of an op.

    Args:
      describe: `describe(*views, **options)` is the job.
      program: `program(rows, **options)` sweeps over one block of rows.
      results: The name of the op's result, or of each. A name that the job lacks gives None.
    """

    @functools.lru_cache(maxsize=256)
    def job_of(problem: Problem) -> Job:
        return describe(*problem.operands, **problem.options)

    def run(problem: Problem, config: Config, *views: View | None) -> Any:
        cut = Cut(describe(*views, **problem.options), config, problem.device)
        arrays = launch(cut, functools.partial(program, **problem.options), problem.op.name)
        return arrays[results] if isinstance(results, str) else tuple(map(arrays.get, results))

    def slower(problem: Problem) -> str | None:
        job = job_of(problem)
        rows = math.prod(job.shape[:-1])
        if why := copy_first(*job.inputs.values()):
            return why
        if rows < problem.device.sms // 2 and job.width > FEW_WIDE_ROWS:
            return f"one block takes a whole row, so {rows} rows of {job.width} leave most of the GPU idle"
        return None

    return Kernel(
        backend="mosaic",
        run=run,
        space=lambda problem: space(job_of(problem)),
        illegal=lambda problem, config: Cut(job_of(problem), config, problem.device).objection(),
        cost=lambda problem, config: Cut(job_of(problem), config, problem.device).seconds(),
        slower=slower,
        poisons=True,
    )
