"""The configs of a row kernel: which are legal, and a model that ranks them.

The register counts are fitted to what ptxas reports, and the other factors to timings on an H100.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_spec.descriptors.tensor import round_up
from pallas_spec.kernels.common.cost import smooth_max
from pallas_spec.kernels.common.simt import ACCESS_BYTES, THREADS
from pallas_spec.kernels.rows.mosaic_sm80.cluster import MAX_BLOCKS
from pallas_spec.kernels.rows.mosaic_sm80.layout import WARP, powers_of_two
from pallas_spec.kernels.rows.mosaic_sm80.problem import Descs, RowProblem, copy_first, obstacle
from pallas_spec.kernels.rows.mosaic_sm80.tiling import RESIDENT, RowTiling
from pallas_spec.kernels.rows.ties import untimed_tie
from pallas_spec.op import Config, Heuristics

MAX_REGISTERS, BASE_REGISTERS = 255, 32
BLOCKS_PER_SM = 16
FEW_WIDE_ROWS = 32768  # Past this width, one block takes longer over a row than the launches that XLA adds.
L2_SHARE = 0.5126  # Of its peak rate.
STALLS = 2.195  # Cycles for a warpgroup's instruction, or for a cycle's worth of shared memory.
TILE_CYCLES, SHUFFLE_CYCLES = 128, 128  # To start a tile, and to reduce a chunk.
BARRIER_CYCLES = 237.8  # More for a chunk, where several warps share a row.
ACCESS_LOSS, ROW_LOSS = 0.26, 1.3  # Bytes that each access, and each row of a tile, cost beyond their own.
ACCESS_WORK = 6.4  # Instructions for each access.
REREAD = 0.5  # The cost of a byte that is read again from the cache.
EXCHANGE_CYCLES = 600  # Not fitted: a store to another SM and the wait for the cluster's slowest block.
SECTOR_ELEMENTS = 16  # A block's part of a row is a multiple of this, so that no sector has two owners.


@dataclasses.dataclass(frozen=True)
class RowHeuristics(Heuristics):
    describe: Callable[..., RowProblem]

    @functools.cached_property
    def rows(self) -> RowProblem:
        return self.describe(**self.problem.operands._asdict(), **self.problem.options).merged()

    @functools.cached_property
    def clusters(self) -> Sequence[int]:
        """The sizes of the clusters that may share a row, if it would leave only one block on an SM."""
        rows, device = self.rows, self.problem.device
        is_crowded = 2 * rows.smem_bytes(rows.width, rows.width, 0) > device.smem_bytes
        if not (rows.splittable and is_crowded and device.capability[0] >= 9):
            return ()
        return [n for n in powers_of_two(MAX_BLOCKS)[1:] if rows.width % (n * SECTOR_ELEMENTS) == 0]

    def space(self) -> Mapping[str, Sequence[int]]:
        """Returns the fields that docs/rows.md describes."""
        rows, wide = self.rows, self.rows.width > 16 * THREADS
        dtypes = (*(x.dtype for x in rows.inputs.values()), *map(jnp.dtype, rows.outputs.values()))
        return {
            "vector": powers_of_two(ACCESS_BYTES // max(dtype.itemsize for dtype in dtypes))[::-1],
            "lanes": (
                *powers_of_two(min(THREADS, rows.width))[-3 if wide else -6 :],
                *(n * THREADS for n in self.clusters),
            ),
            "depth": (1, 2) if wide else (1, 2, 4),
            "chunk": (RESIDENT, 16, 32, 64, 128) if wide else (RESIDENT,),
            "blocks": (1, 2, 3, 4, 6, 8) if rows.column_sums or (rows.kept and wide) else (1,),
            "prefetch": (False, True),
        }

    def blocks(self, config: Config) -> Descs:
        tiling = RowTiling(self.rows, config, self.problem.device)
        operands, results = self.rows.descs(tiling.tile.rows, tiling.grid)
        return operands | results

    def slower(self) -> str | None:
        is_tie = self.rows.width <= self.rows.tie_width
        return self.unsuited() or (untimed_tie(self.problem.device) if is_tie else None)

    def unsuited(self) -> str | None:
        """Says why the kernel would lose on any GPU, or returns None."""
        rows, width = math.prod(self.rows.leading), self.rows.width
        if why := copy_first(*map(obstacle, self.rows.inputs.values())):
            return why
        blocks = rows * max(self.clusters, default=1)
        if blocks < self.problem.device.sms // 2 and width > FEW_WIDE_ROWS:
            return f"{rows} rows of {width} make {blocks} thread blocks, which leave most of the GPU idle"
        return None

    def illegal(self, config: Config) -> str | None:
        rows, tiling = self.rows, RowTiling(self.rows, config, self.problem.device)
        # The tile must suit the rows.
        one_row = config.lanes >= THREADS and config.depth == 1
        if (config.chunk != RESIDENT or tiling.cluster > 1) and not one_row:
            return f"a row that is read in chunks or split takes {THREADS} lanes or more, and a depth of 1"
        if tiling.shifted and not (one_row and tiling.cluster == 1 and _is_in_phase(rows, config.vector)):
            return f"the rows are not aligned to vectors of {config.vector}"
        if tiling.tile.columns > tiling.interior:
            return f"{config.lanes} lanes with vectors of {config.vector} are wider than a row"
        if tiling.prefetches_tiles and rows.leading[-1] % tiling.tile.rows:
            return f"prefetching rows needs whole tiles of {tiling.tile.rows}"
        if tiling.prefetches_tiles and tiling.streamed and tiling.stash_columns < tiling.covered:
            return "prefetching rows needs all of a row in shared memory"
        if why := tiling.tile.offset_overflow(max(steps[-1] for steps in rows.addressings)):
            return why
        # The same kernel under another config would waste a tuner's trials.
        if config.depth > 1 and tiling.tile.rows < config.depth * THREADS // config.lanes:
            return f"there are too few rows for a depth of {config.depth}"
        if config.chunk * THREADS >= tiling.covered:
            return f"one chunk holds the row, which is chunk={RESIDENT}"
        if config.prefetch and not (rows.column_sums or tiling.streamed):
            return "there is nothing to prefetch"
        stash_alone = lambda: RowTiling(rows, Config(config, blocks=1), tiling.device).stash_columns
        if config.blocks > 1 and not rows.column_sums and tiling.stash_columns == stash_alone():
            return "it is the same kernel as with blocks=1"
        # It must fit on an SM.
        if _registers(tiling) > MAX_REGISTERS:
            return f"it needs about {_registers(tiling)} registers"
        if config.blocks > _occupancy(tiling):
            return f"only {_occupancy(tiling)} blocks fit on an SM"
        return None

    def cost(self, config: Config) -> float:
        """Returns a smooth maximum of the times that memory, instruction issue and latency would allow."""
        tiling, device = RowTiling(self.rows, config, self.problem.device), self.problem.device
        resident = min(tiling.grid, tiling.resident(_occupancy(tiling)))
        issuing, alone = _tile_cycles(tiling)
        waves = pl.cdiv(tiling.tiles, resident) + (1 if self.rows.leading[-1] % tiling.tile.rows else 0)
        cycles = smooth_max(pl.cdiv(tiling.tiles * tiling.cluster, device.sms) * issuing, waves * alone)
        return smooth_max(_memory_seconds(tiling, resident), cycles / device.clock)


def _is_in_phase(rows: RowProblem, vector: int) -> bool:
    """Returns whether each row, though not aligned, is off by as much in every array."""
    phases = {tuple(step % vector for step in steps) for steps in rows.addressings}
    return len(phases) == 1 and phases.pop()[1] == 0 and not rows.column_sums


def _per_thread(tiling: RowTiling, columns: int) -> int:
    return columns // tiling.tile.lanes * max(tiling.tile.rows * tiling.tile.lanes // THREADS, 1)


def _registers(tiling: RowTiling) -> int:
    rows, config = tiling.problem, tiling.config
    held = _per_thread(tiling, sum(span.columns for span in tiling.held))
    # A cluster's part may be so short that no span loops, and ptxas then works on all of them at once.
    unrolled = tiling.cluster > 1 and all(span.chunks == 1 for span in tiling.streamed)
    chunk = _per_thread(tiling, sum(span.columns for span in tiling.streamed[: None if unrolled else 1]))
    # An element that is loaded alone takes a whole register, whatever its size.
    loaded = len(rows.inputs) if config.vector == 1 else rows.element_bytes(*rows.inputs) / 4
    ahead = held + _per_thread(tiling, tiling.stash_columns) if tiling.prefetches_tiles else chunk
    working = (held + chunk) * (loaded + rows.live) + (ahead * loaded if config.prefetch else 0)
    return BASE_REGISTERS + math.ceil(working + held * len(rows.column_sums))


def _occupancy(tiling: RowTiling) -> int:
    """Returns the blocks on one SM."""
    # A persistent block that does not fit after all would run alone at the end, so those leave a margin.
    count = min(math.ceil(_registers(tiling) * (1.12 if tiling.problem.column_sums else 1)), MAX_REGISTERS)
    by_smem = tiling.device.smem_bytes // tiling.problem.smem_bytes(*tiling.scratch_columns)
    return min(BLOCKS_PER_SM, tiling.device.registers // (THREADS * round_up(count, 8)), by_smem)


def _memory_seconds(tiling: RowTiling, resident: int) -> float:
    rows, config, device = tiling.problem, tiling.config, tiling.device
    read, sums = rows.element_bytes(*rows.inputs), 2 * rows.width * rows.element_bytes(*rows.column_sums)
    per_row = rows.width * (read + rows.element_bytes(*rows.outputs))
    if tiling.streamed:  # What does not fit in shared memory comes from the L2 cache, or misses that too.
        reread = tiling.cluster * (tiling.covered - tiling.stash_columns) * rows.element_bytes(*rows.kept)
        per_row += REREAD * reread + max(0, reread - device.l2_bytes / (4 * resident))
        per_row += 0 if tiling.sum_columns else sums
    # Past 16 bytes of sums for each thread, each store fills only a part of its sectors.
    partial_sums = tiling.grid * tiling.tile.rows * sums * max(config.vector / 4, 1)
    traffic = math.prod(rows.leading) * per_row + partial_sums
    access = config.vector * read / len(rows.inputs)
    return traffic / device.bandwidth * (1 + ACCESS_LOSS / access + ROW_LOSS / (access * tiling.tile.lanes))


def _tile_cycles(tiling: RowTiling) -> tuple[float, float]:
    """Returns the cycles for which one tile keeps an SM issuing, and those that it takes alone."""
    rows, config, device = tiling.problem, tiling.config, tiling.device
    spans = (*tiling.held, *tiling.streamed)
    columns = sum(span.columns * span.chunks for span in spans)
    issuing = _per_thread(tiling, columns) * (rows.work + ACCESS_WORK / config.vector) * STALLS + TILE_CYCLES
    sums = 2 * tiling.sum_columns * rows.element_bytes(*rows.column_sums)  # They are read and written.
    issuing = max(issuing, sums / device.smem_rate * STALLS)
    reduction = SHUFFLE_CYCLES + (BARRIER_CYCLES if config.lanes > WARP else 0)
    computing = issuing + reduction * sum(span.chunks for span in spans)
    computing += EXCHANGE_CYCLES if tiling.cluster > 1 else 0
    loads = 1 if tiling.prefetches_tiles else max(sum(span.chunks for span in tiling.streamed), 1)
    transfer = columns * tiling.tile.rows * rows.element_bytes(*rows.inputs) / (L2_SHARE * device.l2_rate)
    hidden = computing if config.prefetch else 0
    if not tiling.prefetches_tiles:  # A prefetched chunk hides behind the first pass alone.
        hidden *= (1 - 1 / loads) / (2 if rows.kept else 1)
    again = sum(span.chunks for span in tiling.streamed if rows.kept and not span.stashed)
    waiting = max(transfer + loads * device.load_cycles - hidden, 0) + again * device.load_cycles / 2
    return issuing, computing + waiting
