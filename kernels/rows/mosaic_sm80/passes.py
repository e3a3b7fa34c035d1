"""What an op's program sees: a tile of rows, and passes over its chunks.

The program does not know whether a chunk comes from registers, shared memory or global memory.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec import TensorDesc
from pallas_spec.kernels.common.simt import THREADS
from pallas_spec.kernels.common.types import Index, Ref
from pallas_spec.kernels.rows.mosaic_sm80 import cluster
from pallas_spec.kernels.rows.mosaic_sm80.layout import PART, Tile, TileOrigin, poisoner, store
from pallas_spec.kernels.rows.mosaic_sm80.tiling import RowTiling, Span

type Arrays = dict[str, Array]
type Sums = Sequence[Arrays]  # The column sums of each span that is held in registers.
type Fetched = tuple[list[Arrays], Arrays]  # The inputs of each held chunk, and those for the stash.


class RowRefs(NamedTuple):
    """A kernel's memory by name. All but the first are scratch; `sums` are those of the streamed spans."""

    descs: Mapping[str, TensorDesc]  # Operands and results.
    stash: Mapping[str, Ref]
    sums: Mapping[str, Ref]
    parameters: Mapping[str, Ref]
    slots: Ref | None = None  # For the exchanges of a cluster.


def first_column(tiling: RowTiling) -> Index:
    """Returns where this block's part of each row begins."""
    return lax.axis_index(PART) * tiling.width if tiling.cluster > 1 else 0


def added(first: Sequence[Array], second: Sequence[Array]) -> list[Array]:
    return [a + b for a, b in zip(first, second, strict=True)]


def repeat[T](count: int, step: Callable[[Index, T], T], state: T) -> T:
    if count > 1:
        return lax.fori_loop(jnp.int32(0), jnp.int32(count), step, state)
    return step(0, state) if count else state


class Chunk:
    """Some columns of a tile of rows. `chunk[name]` is an input or a parameter there, in float32."""

    def __init__(self, rows: "RowPasses", span: Span, index: Index = 0) -> None:
        self.rows, self.span = rows, span
        edge = span.kind in ("head", "end")
        self.tile = Tile(1, THREADS, 1) if edge else rows.tiling.tile
        position = span.at(index).start
        self.at = pl.Slice(position if edge else position + rows.shift, span.columns)
        self.slot = rows.tiling.slot(span, index)
        self.loaded: Arrays = {}

    def load(self, name: str) -> Array:
        """Loads an input in its own dtype."""
        if name not in self.loaded:
            self.loaded[name] = self.tile.load(self.rows.block(name).at[:, self.at])
        return self.loaded[name]

    def load_all(self) -> Arrays:
        """Issues the loads together, before anything waits. The compiler drops those that go unused."""
        return {name: self.load(name) for name in self.rows.problem.inputs}

    def __getitem__(self, name: str) -> Array:
        if name in self.rows.problem.inputs:
            return self.load(name).astype(jnp.float32)
        refs = self.rows.refs
        ref = refs.parameters[name].at[self.slot] if refs.parameters else refs.descs[name].at(0).at[self.at]
        return self.tile.spread(self.tile.load(ref, axis=1).astype(jnp.float32), 1, self.span.columns)

    def spread(self, values: Array) -> Array:
        """Repeats one value for each row in every column."""
        return self.tile.spread(values, 0, self.span.columns)

    def _compare(self, compare: Callable[[Array, Array], Array], column: Index) -> Array:
        """Compares each element's column with `column`.

        The thread's part of the index moves to the other side, which leaves a constant for each element.
        Whole indices would be hoisted out of the loop, and take a register each.
        """
        iota = self.tile.spread(self.tile.iota(1, self.span.columns), 1, self.span.columns)
        thread = self.tile.columns - self.tile.vector
        return compare(iota & ~thread, column - self.at.start - (iota & thread))

    def is_column(self, columns: Array) -> Array:
        """Returns True in the one given column of each row."""
        return self._compare(operator.eq, self.spread(columns))

    def is_before(self, column: Index) -> Array:
        return self._compare(operator.lt, column)

    def without[T](self, columns: Array, use: Callable[[Callable[[Array], Array]], T]) -> T:
        """Returns `use(mask)`, where `mask` zeroes one given column of each row.

        A row that is streamed pays for that only in the chunk that has the column.
        """
        masked = lambda: use(lambda values: jnp.where(self.is_column(columns), 0.0, values))
        if self.span not in self.rows.tiling.streamed:
            return masked()
        at = jnp.sum(columns, axis=0) - self.at.start
        return lax.cond((at >= 0) & (at < self.span.columns), masked, lambda: use(lambda values: values))

    def _own(self, values: Array, fill: float) -> Array:
        """Returns `values`, with `fill` in the columns that another chunk accounts for."""
        if self.span.kind == "whole":
            return values
        if self.span.kind == "head":
            return jnp.where(self.is_before(self.rows.shift), values, fill)
        seen = self.rows.tiling.covered if self.span.kind == "tail" else self.rows.tiling.interior
        return jnp.where(self.is_before(self.rows.shift + seen), fill, values)

    def sum(self, values: Array) -> Array:
        return jnp.sum(self._own(values, 0.0), axis=1)

    def count(self) -> Array | int:
        """Returns the number of columns that `sum` takes from each row."""
        return self.span.columns if self.span.kind == "whole" else self.sum(self.spread(self.rows.full(1)))

    def max(self, values: Array) -> Array:
        """Returns each row's maximum. Give it 16-bit values as loaded: they compare two at a time."""
        return jnp.max(self._own(values, -jnp.inf), axis=1).astype(jnp.float32)


class RowPasses:
    """One tile of rows, as a program sees it. `values` holds its row inputs and the constants.

    `turn` counts the tiles that this block has finished.
    """

    def __init__(
        self, tiling: RowTiling, refs: RowRefs, origin: TileOrigin, sums: Sums = (), turn: Index = 0
    ) -> None:
        self.tiling, self.problem, self.refs, self.origin = tiling, tiling.problem, refs, origin
        self.tile = tiling.tile
        self.is_float32 = self.problem.first_input.dtype == jnp.float32  # Shows roundings that 16 bits hide.
        self.held_sums = list(sums) or [{} for _ in tiling.held]
        self._poison = poisoner(refs.descs.values())
        self.shift = self._shift() if tiling.shifted else first_column(tiling)
        self.values = {name: tiling.tile.load(self.block(name), axis=0) for name in self.problem.row_inputs}
        self.values |= {name: refs.descs[name].starting_at(0)[0] for name in tiling.problem.constants}
        self._held = [Chunk(self, span) for span in tiling.held]
        self._started = False
        self._turn, self._exchanges = turn, itertools.count()

    def fetch(self) -> Fetched:
        """Loads the held chunks, and if tiles are prefetched, all that will be stashed."""
        stashed = self.refs.stash if self.tiling.prefetches_tiles else {}
        whole = Chunk(self, Span(0, self.tiling.covered))
        return [chunk.load_all() for chunk in self._held], {name: whole.load(name) for name in stashed}

    def receive(self, fetched: Fetched) -> "RowPasses":
        """Takes what `fetch` has loaded, and returns this tile."""
        held, stashed = fetched
        for chunk, loaded in zip(self._held, held):
            chunk.loaded = loaded
        for name, values in stashed.items():
            store(self.refs.stash[name], values)
        self._started = bool(stashed)
        return self

    def _shift(self) -> Index:
        """Returns the column of the row's first aligned element."""
        mask = self.tile.vector - 1
        offset, _, *strides = self.problem.addressings[0]
        steps = ((i & mask) * (-stride & mask) for i, stride in zip(self.origin.indices, strides))
        return (sum(steps) + (-offset & mask)) & mask

    def block(self, name: str) -> Ref:
        """Returns this tile's block of an input, an output, a row input or a row output."""
        desc = self.refs.descs[name]
        return desc.starting_at(*(*self.origin.indices, 0)[: len(desc.shape)])

    def full(self, value: float) -> Array:
        """Returns that float32 value for each row."""
        return plgpu.layout_cast(jnp.full(self.tile.rows, value, jnp.float32), self.tile.along(0))

    def element(self, name: str, column: Array) -> Array:
        """Loads one column of an input, or 0 if there is no such column. The tile must be one row."""
        at = jnp.clip(jnp.sum(column, axis=0), 0, self.problem.width - 1)
        return jnp.where(column == at, self.block(name)[0, at].astype(jnp.float32), self.full(0))

    def _stream[T](self, visit: Callable[[T, Chunk], T], state: T) -> T:
        """Visits the streamed chunks.

        The first pass fills the stash, and with `prefetch` issues a chunk's loads before it works on the one
        before. Later passes run backwards, to begin with what the cache has seen last.
        """
        first, spans, self._started = not self._started, self.tiling.streamed, True

        def step(span: Span, index: Index, state: T, loaded: Arrays | None = None) -> T:
            chunk = Chunk(self, span, index if first else span.chunks - 1 - index)
            slots = {name: ref.at[:, chunk.slot] for name, ref in self.refs.stash.items() if span.stashed}
            chunk.loaded = loaded or {name: chunk.tile.load(ref) for name, ref in slots.items() if not first}
            chunk.load_all()
            for name, ref in slots.items() if first else ():
                store(ref, chunk.load(name))
            return visit(state, chunk)

        def overlapped(span: Span, index: Index, carry: tuple[T, Arrays]) -> tuple[T, Arrays]:
            following = Chunk(self, span, index + 1).load_all()
            return step(span, index, *carry), following

        if not (first and spans and self.tiling.config.prefetch):
            for span in spans if first else reversed(spans):
                state = repeat(span.chunks, functools.partial(step, span), state)
            return state
        loaded = Chunk(self, spans[0]).load_all()
        for span, after in itertools.zip_longest(spans, spans[1:]):
            state, last = repeat(span.chunks - 1, functools.partial(overlapped, span), (state, loaded))
            loaded = Chunk(self, after).load_all() if after else {}
            state = step(span, span.chunks - 1, state, last)
        return state

    def fold[T](self, step: Callable[[T, Chunk], T], state: T, merge: Callable[[T, T], T] | None = None) -> T:
        """Makes a pass that carries values of each row from chunk to chunk.

        In a cluster each block starts from `state`, and `merge` joins the results of two parts of a row.
        """
        return self._merged(merge, functools.reduce(step, self._held, self._stream(step, state)))

    def _merged[T](self, merge: Callable[[T, T], T] | None, state: T) -> T:
        """Returns the whole row's state from this block's. All blocks merge in one order, and so agree."""
        if (slots := self.refs.slots) is None:
            return state
        assert merge is not None, "a splittable problem's folds need a merge"
        (values, tree), number = jax.tree.flatten(state), next(self._exchanges)
        parts = cluster.all_gather(slots, self.tiling.cluster, self._turn, number, values, self.tile.along(0))
        return functools.reduce(merge, (jax.tree.unflatten(tree, part) for part in parts))

    def means(self, terms: Callable[[Chunk], Sequence[Array]], count: int) -> list[Array]:
        return [total / self.problem.width for total in self.sums(terms, count)]

    def sums(self, terms: Callable[[Chunk], Sequence[Array]], count: int) -> list[Array]:
        """Sums `count` terms over each row, with one reduction across threads for all streamed chunks."""
        width = self.tile.columns

        def add_tiles(sums: list[Array], chunk: Chunk) -> list[Array]:
            tiles = lambda x: (x[:, at : at + width] for at in range(0, x.shape[1], width))
            return [sum(tiles(term), total) for total, term in zip(sums, terms(chunk), strict=True)]

        parts = []
        if self.tiling.streamed:
            totals = self._stream(add_tiles, [self.tile.zeros(width)] * count)
            parts.append([jnp.sum(total, axis=1) for total in totals])
        parts += [[chunk.sum(term) for term in terms(chunk)] for chunk in self._held]
        return self._merged(added, functools.reduce(added, parts))

    def write(self, results: Callable[[Chunk], Arrays]) -> None:
        """Makes a pass that stores the outputs and adds to the column sums. Other names are ignored."""

        def terms_after_storing(chunk: Chunk) -> Arrays:
            values = results(chunk)
            for name in self.problem.outputs:
                store(self.block(name).at[:, chunk.at], self._poison(values[name]))
            return {name: self._once(chunk, self._poison(values[name])) for name in self.problem.column_sums}

        def step(_: None, chunk: Chunk) -> None:
            terms = terms_after_storing(chunk)
            refs = {name: self.refs.sums[name].at[:, chunk.slot] for name in terms}
            tile = self.tiling.sum_tile
            totals = {
                name: tile.load(ref) + self.tile.regrouped(terms[name], tile) for name, ref in refs.items()
            }
            for name, total in totals.items():
                store(refs[name], total)

        self._stream(step, None)
        for i, chunk in enumerate(self._held):
            terms = terms_after_storing(chunk)
            self.held_sums[i] = {name: self.held_sums[i][name] + terms[name] for name in terms}

    def _once(self, chunk: Chunk, values: Array) -> Array:
        """Returns `values`, with zeros in the rows that the tile before has accounted for."""
        if self.origin.repeated is None:
            return values
        return jnp.where(chunk.spread(self.tile.iota(0, self.tile.rows)) >= self.origin.repeated, values, 0.0)

    def put(self, name: str, values: Array) -> None:
        """Stores a row output."""
        is_first = self.tiling.cluster == 1 or lax.axis_index(PART) == 0
        pl.when(is_first)(lambda: store(self.block(name), self._poison(values)))
