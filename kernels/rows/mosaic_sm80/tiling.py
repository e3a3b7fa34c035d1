"""How a config cuts a job's rows into spans, and where on chip each one lives.

Mosaic has no masked loads or stores, so every access is whole and in bounds. Where a width or a row count
does not divide, the last tile moves back and overlaps the one before; sums mask what they have already
seen, and stores write it twice. Rows that start at odd addresses are read in aligned vectors from their
first aligned element, and their two ends one element at a time.
"""

import dataclasses
import functools
import math
from typing import Any, Literal

from jax.experimental import pallas as pl

from pallas_spec import Config, Device
from pallas_spec.kernels.rows.mosaic_sm80.layout import THREADS, Tile
from pallas_spec.kernels.rows.problem import RowProblem

RESIDENT = 0  # The `chunk` of a config that holds whole rows in registers.
SMEM_OVERHEAD = 8 * 1024  # The driver's 1 KiB, the scratch of reductions, and the alignment of buffers.


@dataclasses.dataclass(frozen=True)
class Span:
    """`count` pieces of `columns` each, side by side.

    Attributes:
      start: Counted from the row's first aligned element, except in a head or an end.
      kind: A "tail" overlaps what precedes it. A "head" and an "end" hold what lies outside the vectors.
      stashed: Whether the first sweep leaves it in shared memory for the others.
    """

    start: int
    columns: int
    count: int = 1
    kind: Literal["whole", "tail", "head", "end"] = "whole"
    stashed: bool = False


def floor_power_of_two(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


@dataclasses.dataclass(frozen=True)
class RowTiling:
    job: RowProblem
    config: Config
    device: Device

    @functools.cached_property
    def tile(self) -> Tile:
        wanted = self.config.depth * THREADS // self.config.lanes
        return Tile(
            min(wanted, floor_power_of_two(self.job.shape[-2])), self.config.lanes, self.config.vector
        )

    @functools.cached_property
    def shifted(self) -> bool:
        """Whether each row's vectors start at a column of its own."""
        return not self.job.is_aligned(self.config.vector)

    @property
    def interior(self) -> int:
        """The columns that are accessed in vectors."""
        vector = self.config.vector
        return (self.job.width - (vector - 1) * self.shifted) // vector * vector

    @property
    def covered(self) -> int:
        """The part of the interior that whole tiles cover."""
        return self.interior - self.interior % self.tile.columns

    @property
    def tiles(self) -> int:
        return math.prod(self.job.shape[:-2]) * (self.job.shape[-2] // self.tile.rows)

    @property
    def grid(self) -> int:
        """With column sums, blocks persist and take two steps or more, as each leaves a partial sum."""
        if not self.job.column_sums:
            return self.tiles
        return min(pl.cdiv(self.tiles, 2), self.config.blocks * self.device.sms)

    @functools.cached_property
    def held(self) -> list[Span]:
        """The spans that stay in registers."""
        spans = [Span(0, self.covered)] if self.config.chunk == RESIDENT else []
        if self.covered < self.interior:
            spans.append(Span(self.interior - self.tile.columns, self.tile.columns, kind="tail"))
        if self.shifted:
            spans += [Span(0, THREADS, kind="head"), Span(self.job.width - THREADS, THREADS, kind="end")]
        return spans

    @property
    def smem_share(self) -> int:
        return max(self.device.smem_bytes // self.config.blocks - SMEM_OVERHEAD, 0)

    @property
    def sums_in_smem(self) -> int:
        """The bytes that streamed column sums take there. If they do not fit, they stay in global memory."""
        needed = 4 * len(self.job.column_sums) * self.covered
        return needed if self.config.chunk != RESIDENT and needed <= self.smem_share else 0

    @functools.cached_property
    def streamed(self) -> list[Span]:
        """The spans that each sweep loops over, with as many stashed as fit, from the left."""
        if self.config.chunk == RESIDENT:
            return []
        across = self.covered // self.tile.columns
        steps = pl.cdiv(across, self.config.chunk // self.config.vector)
        columns = pl.cdiv(across, steps) * self.tile.columns
        count, rest = divmod(self.covered, columns)
        room = (self.smem_share - self.sums_in_smem) // self.job.kept_bytes if self.job.kept else 0
        stashed = min(count, room // columns)
        spans = [
            Span(0, columns, stashed, stashed=True),
            Span(stashed * columns, columns, count - stashed),
            Span(count * columns, rest, stashed=self.covered <= room),
        ]
        return [span for span in spans if span.columns and span.count]

    @property
    def stash_columns(self) -> int:
        return sum(span.columns * span.count for span in self.streamed if span.stashed)

    def slot(self, span: Span, index: Any = 0) -> Any:
        """Where a piece lies in shared memory: at a multiple of a tile, as ldmatrix needs."""
        return pl.ds(self.covered if span.kind == "tail" else span.start + index * span.columns, span.columns)

    @property
    def rows_ahead(self) -> bool:
        """Whether `prefetch` loads a persistent block's next tile, and not just the next chunk."""
        return self.config.prefetch and bool(self.job.column_sums)

    @property
    def parameter_columns(self) -> int:
        """Room for the parameters in shared memory, with the tail's after the rest, or 0 if there is none.

        A persistent block keeps them there: loads from global memory would queue behind its prefetches.
        """
        columns = self.covered + self.tile.columns * (self.covered < self.interior)
        fits = self._row_bytes + columns * self.job.parameter_bytes <= self.smem_share
        return columns if self.job.column_sums and fits else 0

    @property
    def _row_bytes(self) -> int:
        return self.sums_in_smem + self.stash_columns * self.job.kept_bytes

    @property
    def smem_bytes(self) -> int:
        return SMEM_OVERHEAD + self._row_bytes + self.parameter_columns * self.job.parameter_bytes
