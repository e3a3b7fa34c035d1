"""How a config cuts a job's rows into spans, what that takes on chip, and a model of its time.

Mosaic has no masked loads or stores, so every access is whole and in bounds. Where a width or a row count
does not divide, the last tile moves back and overlaps the one before; sums mask what they have already
seen, and stores write it twice. Rows that start at odd addresses are read in aligned vectors from their
first aligned element, and their two ends one element at a time.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Literal

from jax.experimental import pallas as pl

from pallas_spec import Config, Device
from pallas_spec.kernels.rows.job import Job
from pallas_spec.kernels.rows.tile import THREADS, Tile

RESIDENT = 0  # The `chunk` of a config that holds whole rows in registers.
MAX_REGISTERS = 255
BASE_REGISTERS = 30
SMEM_OVERHEAD = 6 * 1024  # The driver's 1 KiB, the scratch of reductions, and the alignment of buffers.
LATENCY = 0.8e-6  # Seconds for a load from busy memory.
BLOCKS_PER_SM = 16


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


def powers_of_two(limit: int) -> tuple[int, ...]:
    return tuple(1 << i for i in range(limit.bit_length()))


def space(job: Job) -> Mapping[str, Sequence[int]]:
    """The fields are described in docs/rows.md."""
    lanes = powers_of_two(min(THREADS, job.width))
    return {
        "vector": powers_of_two(job.widest_vector)[::-1],
        "lanes": lanes[-6:],
        "depth": (1, 2, 4),
        "chunk": (RESIDENT, 16, 32, 64, 128),
        "blocks": (1, 2, 3, 4, 6, 8),
    }


@dataclasses.dataclass(frozen=True)
class Cut:
    job: Job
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
    def row_blocks(self) -> int:
        return math.prod(self.job.shape[:-2]) * (self.job.shape[-2] // self.tile.rows)

    @property
    def grid(self) -> int:
        """With column sums, blocks persist and take two steps or more, as each leaves a partial sum."""
        if not self.job.column_sums:
            return self.row_blocks
        return min(pl.cdiv(self.row_blocks, 2), self.config.blocks * self.device.sms)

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
        return self.device.smem_bytes // self.config.blocks - SMEM_OVERHEAD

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
        tiles = self.covered // self.tile.columns
        steps = pl.cdiv(tiles, self.config.chunk // self.config.vector)
        columns = pl.cdiv(tiles, steps) * self.tile.columns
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

    @property
    def elements(self) -> int:
        """How many one thread holds at once."""
        columns = sum(span.columns for span in self.held) + sum(span.columns for span in self.streamed[:1])
        return columns // self.config.lanes * max(self.tile.rows * self.config.lanes // THREADS, 1)

    @property
    def registers(self) -> int:
        """An estimate. An element that is loaded alone takes a whole register, whatever its size."""
        unpacked = 0.5 * len(self.job.inputs) if self.config.vector == 1 else 0
        return BASE_REGISTERS + math.ceil(self.elements * (self.job.live + unpacked))

    @property
    def occupancy(self) -> int:
        """Blocks on one SM."""
        smem = SMEM_OVERHEAD + self.sums_in_smem + self.stash_columns * self.job.kept_bytes
        by_registers = self.device.registers // (THREADS * pl.cdiv(self.registers, 8) * 8)
        return min(BLOCKS_PER_SM, by_registers, self.device.smem_bytes // smem)

    def objection(self) -> str | None:
        job, config = self.job, self.config
        alone = config.lanes == THREADS and config.depth == 1
        if self.shifted and not (alone and job.is_in_phase(config.vector)):
            return f"the rows are not aligned to vectors of {config.vector}"
        if self.tile.columns > self.interior:
            return f"{config.lanes} lanes with vectors of {config.vector} are wider than a row"
        if config.depth > 1 and self.tile.rows < config.depth * THREADS // config.lanes:
            return f"there are too few rows for a depth of {config.depth}"
        if config.chunk != RESIDENT and not alone:
            return f"a row that is read in chunks takes {THREADS} lanes and a depth of 1"
        if config.chunk * THREADS >= self.covered:
            return f"one chunk holds the row, which is chunk={RESIDENT}"
        if config.blocks > 1 and not (job.column_sums or (job.kept and config.chunk != RESIDENT)):
            return "`blocks` has no effect on this kernel, and is 1"
        if self.registers > MAX_REGISTERS:
            return f"it needs about {self.registers} registers"
        if config.blocks > self.occupancy:
            return f"only {self.occupancy} blocks fit on an SM"
        return None

    def seconds(self) -> float:
        """Memory time, stretched where too few loads are in flight or accesses are narrow, plus latency."""
        job, config, device = self.job, self.config, self.device
        resident = min(self.grid, self.occupancy * device.sms)
        columns = sum(span.columns * span.count for span in (*self.held, *self.streamed))
        reread = (self.covered - self.stash_columns) * job.kept_bytes * bool(self.streamed)
        missed = min(1.0, 3 * reread * resident / device.l2_bytes)
        sums = 8 * len(job.column_sums) * job.width
        per_row = job.width * (job.read_bytes + job.written_bytes) + reread * (0.1 + missed)
        per_row += sums * bool(self.streamed and not self.sums_in_smem)
        traffic = math.prod(job.shape[:-1]) * per_row + self.grid * self.tile.rows * sums

        access = config.vector * job.read_bytes / len(job.inputs)
        waste = 0.3 / access + 4 / (access * config.lanes) + 0.1 * (columns / job.width - 1)
        if self.sums_in_smem and config.vector > 4:  # 32 bytes for each thread meet in the same banks.
            waste += 0.03 * len(job.column_sums)
        memory = traffic / device.bandwidth * (1 + waste)

        steps = max(sum(span.count for span in self.streamed), 1) * (1 + bool(reread))
        step = LATENCY + self.elements * (3e-9 + 3e-8 / config.vector)
        latency = (pl.cdiv(self.row_blocks, resident) + (job.shape[-2] % self.tile.rows > 0)) * steps * step
        return math.hypot(memory, latency)
