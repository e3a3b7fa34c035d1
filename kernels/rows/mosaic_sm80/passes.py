"""What an op's program sees: a tile of rows, and sweeps over its pieces.

The program does not know whether a piece comes from registers, shared memory or global memory.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec import TensorDesc
from pallas_spec.kernels.rows.mosaic_sm80.layout import THREADS, Place, Tile, poisoner, store
from pallas_spec.kernels.rows.mosaic_sm80.tiling import RowTiling, Span
from pallas_spec.kernels.rows.problem import addressing

type Arrays = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Buffers:
    """A kernel's memory by name. The last three are scratch; `sums` are those of the streamed spans."""

    operands: Mapping[str, TensorDesc]
    results: Mapping[str, Any]
    stash: Mapping[str, Any]
    sums: Mapping[str, Any]
    parameters: Mapping[str, Any]


def repeat[T](count: int, step: Callable[[Any, T], T], state: T) -> T:
    if count > 1:
        return lax.fori_loop(jnp.int32(0), jnp.int32(count), step, state)
    return step(0, state) if count else state


class Chunk:
    """Some columns of a tile of rows. `piece[name]` is an input or a parameter there, in float32."""

    def __init__(self, rows: "Rows", span: Span, index: Any = 0) -> None:
        self._rows, self._span = rows, span
        edge = span.kind in ("head", "end")
        self.tile = Tile(1, THREADS, 1) if edge else rows.cut.tile
        position = span.start + index * span.columns
        self._start = position if edge else position + rows.shift
        self.at, self.slot = pl.ds(self._start, span.columns), rows.cut.slot(span, index)
        self.loaded: Arrays = {}

    def load(self, name: str) -> jax.Array:
        """An input in its own dtype."""
        if name not in self.loaded:
            self.loaded[name] = self.tile.load(self._rows.window(name).at[:, self.at])
        return self.loaded[name]

    def load_all(self) -> Arrays:
        """Issues the loads together, before anything waits. The compiler drops those that go unused."""
        return {name: self.load(name) for name in self._rows.cut.job.inputs}

    def __getitem__(self, name: str) -> jax.Array:
        if name in self._rows.cut.job.inputs:
            return self.load(name).astype(jnp.float32)
        buffers = self._rows.buffers
        if name in buffers.parameters:
            ref = buffers.parameters[name].at[self.slot]
        else:
            ref = buffers.operands[name].starting_at(0).at[self.at]
        return self.tile.spread(self.tile.load(ref, axis=1).astype(jnp.float32), 1, self._span.columns)

    def spread(self, values: jax.Array) -> jax.Array:
        """One value for each row, in every column."""
        return self.tile.spread(values, 0, self._span.columns)

    def _compare(self, compare: Callable[[Any, Any], jax.Array], column: Any) -> jax.Array:
        """Compares each element's column with `column`.

        The thread's part of the index moves to the other side, which leaves a constant for each element.
        Whole indices would be hoisted out of the loop, and take a register each.
        """
        iota = self.tile.spread(self.tile.iota(1, self._span.columns), 1, self._span.columns)
        thread = self.tile.columns - self.tile.vector
        return compare(iota & ~thread, column - self._start - (iota & thread))

    def is_column(self, columns: jax.Array) -> jax.Array:
        """True in the one given column of each row."""
        return self._compare(operator.eq, self.spread(columns))

    def is_before(self, column: Any) -> jax.Array:
        return self._compare(operator.lt, column)

    def without[T](self, columns: jax.Array, use: Callable[[Callable[[jax.Array], jax.Array]], T]) -> T:
        """`use(hide)`, where `hide` zeroes one given column of each row.

        A row that is streamed pays for that only in the piece that has the column.
        """
        hidden = lambda: use(lambda values: jnp.where(self.is_column(columns), 0.0, values))
        if self._span not in self._rows.cut.streamed:
            return hidden()
        at = jnp.sum(columns, axis=0) - self._start
        return lax.cond((at >= 0) & (at < self._span.columns), hidden, lambda: use(lambda values: values))

    def _own(self, values: jax.Array, fill: float) -> jax.Array:
        """`values`, with `fill` in the columns that another piece accounts for."""
        cut, shift = self._rows.cut, self._rows.shift
        match self._span.kind:
            case "whole":
                return values
            case "tail":
                return jnp.where(self.is_before(shift + cut.covered), fill, values)
            case "head":
                return jnp.where(self.is_before(shift), values, fill)
            case "end":
                return jnp.where(self.is_before(shift + cut.interior), fill, values)

    def sum(self, values: jax.Array) -> jax.Array:
        return jnp.sum(self._own(values, 0.0), axis=1)

    def max(self, values: jax.Array) -> jax.Array:
        """Give it 16-bit values as they are loaded: they compare two at a time, in half the registers."""
        return jnp.max(self._own(values, -jnp.inf), axis=1).astype(jnp.float32)


class Rows:
    """One tile of rows, as a program sees it. `rows[name]` is a row input or a constant."""

    def __init__(
        self, cut: RowTiling, buffers: Buffers, place: Place, held_sums: Sequence[Arrays] = ()
    ) -> None:
        self.cut, self.buffers, self.width = cut, buffers, cut.job.width
        self.held_sums = list(held_sums) or [{} for _ in cut.held]
        self._outer, self._first, self._repeated = place.outer, place.first, place.repeated
        self._poison = poisoner(list(buffers.operands.values()))
        self.shift = self._shift() if cut.shifted else 0
        self._values = {name: self._row_input(name) for name in cut.job.row_inputs}
        self._values |= {name: buffers.operands[name].starting_at(0)[0] for name in cut.job.constants}
        self._held = [Chunk(self, span) for span in cut.held]
        self._swept = False

    def fetch(self) -> tuple[list[Arrays], Arrays]:
        """Loads the held pieces, and if rows are fetched ahead, all that will be stashed."""
        stashed = self.buffers.stash if self.cut.rows_ahead else {}
        whole = Chunk(self, Span(0, self.cut.covered))
        return [piece.load_all() for piece in self._held], {name: whole.load(name) for name in stashed}

    def receive(self, fetched: tuple[list[Arrays], Arrays]) -> "Rows":
        held, stashed = fetched
        for piece, loaded in zip(self._held, held):
            piece.loaded = loaded
        for name, values in stashed.items():
            store(self.buffers.stash[name], values)
        self._swept = bool(stashed)
        return self

    def _shift(self) -> Any:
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

    def element(self, name: str, column: jax.Array) -> jax.Array:
        """For a tile of one row, an input at that column, or 0 if there is no such column."""
        at = jnp.clip(jnp.sum(column, axis=0), 0, self.width - 1)
        return jnp.where(column == at, self.window(name)[0, at].astype(jnp.float32), self.full(0))

    def _first_sweep[T](self, visit: Callable[[T, Chunk], T], state: T) -> T:
        """Fills the stash. With `prefetch`, a piece's loads are issued before the work on the last."""

        def step(span: Span, index: Any, state: T, loaded: Arrays | None = None) -> T:
            piece = Chunk(self, span, index)
            piece.loaded = loaded or piece.load_all()
            for name, ref in self.buffers.stash.items() if span.stashed else ():
                store(ref.at[:, piece.slot], piece.load(name))
            return visit(state, piece)

        def overlapped(span: Span, index: Any, carry: tuple[T, Arrays]) -> tuple[T, Arrays]:
            following = Chunk(self, span, index + 1).load_all()
            return step(span, index, *carry), following

        spans = self.cut.streamed
        if not (spans and self.cut.config.prefetch):
            for span in spans:
                state = repeat(span.count, functools.partial(step, span), state)
            return state
        loaded = Chunk(self, spans[0]).load_all()
        for span, after in itertools.zip_longest(spans, spans[1:]):
            state, last = repeat(span.count - 1, functools.partial(overlapped, span), (state, loaded))
            loaded = Chunk(self, after).load_all() if after else {}
            state = step(span, span.count - 1, state, last)
        return state

    def _later_sweep[T](self, visit: Callable[[T, Chunk], T], state: T) -> T:
        """Runs backwards, to begin with what the cache has seen last."""

        def step(span: Span, index: Any, state: T) -> T:
            piece = Chunk(self, span, span.count - 1 - index)
            for name, ref in self.buffers.stash.items() if span.stashed else ():
                piece.loaded[name] = piece.tile.load(ref.at[:, piece.slot])
            piece.load_all()
            return visit(state, piece)

        for span in reversed(self.cut.streamed):
            state = repeat(span.count, functools.partial(step, span), state)
        return state

    def _stream[T](self, visit: Callable[[T, Chunk], T], state: T) -> T:
        sweep, self._swept = self._later_sweep if self._swept else self._first_sweep, True
        return sweep(visit, state)

    def fold[T](self, step: Callable[[T, Chunk], T], state: T) -> T:
        """A sweep that carries values of each row from piece to piece."""
        return functools.reduce(step, self._held, self._stream(step, state))

    def means(self, terms: Callable[[Chunk], Sequence[jax.Array]], count: int) -> list[jax.Array]:
        """A sweep that averages `count` terms over each row. Threads meet once for all streamed pieces."""
        tile = self.cut.tile

        def add_tiles(sums: list[jax.Array], piece: Chunk) -> list[jax.Array]:
            tiles = lambda term: (
                term[:, at : at + tile.columns] for at in range(0, term.shape[1], tile.columns)
            )
            return [sum(tiles(term), total) for total, term in zip(sums, terms(piece), strict=True)]

        parts = []
        if self.cut.streamed:
            parts.append(
                [jnp.sum(x, axis=1) for x in self._stream(add_tiles, [tile.zeros(tile.columns)] * count)]
            )
        parts += [[piece.sum(term) for term in terms(piece)] for piece in self._held]
        return [functools.reduce(operator.add, sums) / self.width for sums in zip(*parts)]

    def write(self, results: Callable[[Chunk], Arrays]) -> None:
        """A sweep that stores the job's outputs and adds to its column sums. Other names are ignored."""
        job = self.cut.job

        def terms_after_storing(piece: Chunk) -> Arrays:
            values = results(piece)
            for name in job.outputs:
                store(self._result(name).at[:, piece.at], self._poison(values[name]))
            return {name: self._once(piece, self._poison(values[name])) for name in job.column_sums}

        def step(_: None, piece: Chunk) -> None:
            terms = terms_after_storing(piece)
            refs = {name: self.buffers.sums[name].at[:, piece.slot] for name in terms}
            totals = {name: piece.tile.load(ref) + terms[name] for name, ref in refs.items()}
            for name, total in totals.items():
                store(refs[name], total)

        self._stream(step, None)
        for i, piece in enumerate(self._held):
            terms = terms_after_storing(piece)
            self.held_sums[i] = {name: self.held_sums[i][name] + terms[name] for name in terms}

    def _once(self, piece: Chunk, values: jax.Array) -> jax.Array:
        """`values`, with zeros in the rows that the tile before has accounted for."""
        if self._repeated is None:
            return values
        return jnp.where(piece.spread(piece.tile.iota(0, piece.tile.rows)) >= self._repeated, values, 0.0)

    def put(self, name: str, values: jax.Array) -> None:
        """Stores a row output."""
        store(self._result(name), self._poison(values))
