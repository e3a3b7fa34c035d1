"""How a config divides rows into chunks, and where on chip each chunk lives.

Mosaic has no masked loads or stores, so every access is whole and in bounds. Where a width or a row count
does not divide, the last tile moves back and overlaps the one before; sums mask what they have already
seen, and stores write it twice. Rows that start at odd addresses are read in aligned vectors from their
first aligned element, and their two ends one element at a time.
"""

import bisect
import dataclasses
import functools
import math
from typing import Literal, NamedTuple

from jax.experimental import pallas as pl

from pallas_spec import Config, Device
from pallas_spec.kernels.common.simt import ACCESS_BYTES, THREADS
from pallas_spec.kernels.common.types import Index
from pallas_spec.kernels.rows.mosaic_sm80.layout import Tile
from pallas_spec.kernels.rows.mosaic_sm80.problem import RowProblem
from pallas_spec.sizes import floor_power_of_two

RESIDENT = 0  # The `chunk` of a config that holds whole rows in registers.
GPC_SMS = 16  # Most GPCs have this many SMs or two more.


class Span(NamedTuple):
    """`chunks` chunks of `columns` each, side by side.

    Attributes:
      start: Counted from the row's first aligned element, except in a head or an end.
      kind: A "tail" overlaps what precedes it. A "head" and an "end" hold what lies outside the vectors.
      stashed: Whether the first pass leaves it in the stash, in shared memory, for the others.
    """

    start: int
    columns: int
    chunks: int = 1
    kind: Literal["whole", "tail", "head", "end"] = "whole"
    stashed: bool = False

    def at(self, index: Index = 0) -> pl.Slice:
        """Returns the columns of one of its chunks."""
        return pl.Slice(self.start + index * self.columns, self.columns)


class RowTiling:
    """All that follows from a problem and a config.

    Attributes:
      cluster: The thread blocks that share a row, which more than a warpgroup of `lanes` asks for.
      width: The columns of a row that one block takes. All spans lie in that part.
      shifted: Whether some row starts or ends inside a vector, so that each has its own first aligned column.
      interior: The columns that are accessed in vectors.
      covered: The part of the interior that whole tiles cover.
      grid: The clusters, or single blocks. With column sums they are persistent, and leave partial sums.
      prefetches_tiles: Whether `prefetch` loads a persistent block's next tile, and not just the next chunk.
    """

    def __init__(self, problem: RowProblem, config: Config, device: Device) -> None:
        self.problem, self.config, self.device = problem, config, device
        lanes, self.cluster = min(config.lanes, THREADS), pl.cdiv(config.lanes, THREADS)
        self.width = width = problem.width // self.cluster
        vector, persistent = config.vector, bool(problem.column_sums)
        rows = min(config.depth * THREADS // lanes, floor_power_of_two(problem.leading[-1]))
        self.tile = Tile(rows, lanes, vector)
        self.shifted = any(math.gcd(width, *steps) % vector for steps in problem.addressings)
        self.interior = (width - (vector - 1) if self.shifted else width) // vector * vector
        self.covered = self.interior - self.interior % self.tile.columns
        self.tiles = self.tile.count(problem.leading)
        self.grid = min(pl.cdiv(self.tiles, 2), self.resident(config.blocks)) if persistent else self.tiles
        self.prefetches_tiles = config.prefetch and persistent

    def resident(self, blocks: int) -> int:
        """Returns how many clusters, or single blocks, run at once if `blocks` fit on an SM.

        A cluster lies within a GPC, which has an even number of SMs, and so may leave places there empty.
        """
        empty = max(self.cluster - 2, 0) * pl.cdiv(self.device.sms, GPC_SMS)
        return max((blocks * self.device.sms - empty) // self.cluster, 1)

    @functools.cached_property
    def held(self) -> list[Span]:
        """The spans that stay in registers."""
        spans = [Span(0, self.covered)] if self.config.chunk == RESIDENT else []
        if self.covered < self.interior:
            spans.append(Span(self.interior - self.tile.columns, self.tile.columns, kind="tail"))
        if self.shifted:
            spans += [Span(0, THREADS, kind="head"), Span(self.problem.width - THREADS, THREADS, kind="end")]
        return spans

    @functools.cached_property
    def streamed(self) -> list[Span]:
        """The spans that each pass loops over, with as many chunks stashed as fit, from the left."""
        if self.config.chunk == RESIDENT:
            return []
        across = self.covered // self.tile.columns
        steps = pl.cdiv(across, self.config.chunk // self.config.vector)
        columns = pl.cdiv(across, steps) * self.tile.columns
        chunks, rest = divmod(self.covered, columns)
        fits = lambda stash: bool(self.problem.kept) and self._fits(stash, self.sum_columns, 0)
        stashed = bisect.bisect(range(1, chunks + 1), False, key=lambda n: not fits(n * columns))
        spans = [
            Span(0, columns, stashed, stashed=True),
            Span(stashed * columns, columns, chunks - stashed),
            Span(chunks * columns, rest, stashed=fits(self.covered)),
        ]
        return [span for span in spans if span.columns and span.chunks]

    def _fits(self, *columns: int) -> bool:
        return self.config.blocks * self.problem.smem_bytes(*columns) <= self.device.smem_bytes

    @functools.cached_property
    def sum_columns(self) -> int:
        """The streamed column sums in shared memory: all, or if they do not fit, none."""
        wanted = self.problem.column_sums and self.config.chunk != RESIDENT
        return self.covered if wanted and self._fits(0, self.covered, 0) else 0

    @functools.cached_property
    def sum_tile(self) -> Tile:
        """That of the streamed sums. In shared memory, vectors over 16 bytes have bank conflicts."""
        vector = min(self.tile.vector, ACCESS_BYTES // 4) if self.sum_columns else self.tile.vector
        return dataclasses.replace(self.tile, vector=vector)

    @property
    def stash_columns(self) -> int:
        return sum(span.columns * span.chunks for span in self.streamed if span.stashed)

    @property
    def scratch_columns(self) -> tuple[int, int, int]:
        """The arguments of `RowProblem.scratch`. The sums get room first, and the parameters last.

        A persistent block keeps its parameters there: global loads would queue behind its prefetches.
        """
        parameters = self.covered + (self.tile.columns if self.covered < self.interior else 0)
        fits = self.problem.column_sums and self._fits(self.stash_columns, self.sum_columns, parameters)
        return self.stash_columns, self.sum_columns, parameters if fits else 0

    def slot(self, span: Span, index: Index = 0) -> pl.Slice:
        """Returns where a chunk lies in shared memory: at a multiple of a tile, as ldmatrix needs."""
        return pl.Slice(self.covered, span.columns) if span.kind == "tail" else span.at(index)
