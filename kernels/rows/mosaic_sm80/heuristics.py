"""The configs of a row kernel: which are legal, and a model that ranks them.

The register counts are fitted to what ptxas reports. The times are fitted to timings on an H100.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from jax.experimental import pallas as pl

from pallas_spec import Config
from pallas_spec.descriptors.tensor import round_up
from pallas_spec.kernels.rows.mosaic_sm80.layout import THREADS, WARP
from pallas_spec.kernels.rows.mosaic_sm80.tiling import RESIDENT, RowTiling
from pallas_spec.kernels.rows.problem import RowProblem

MAX_REGISTERS = 255
BASE_REGISTERS = 32
BLOCKS_PER_SM = 16
LATENCY = 0.7e-6  # Seconds for a load from busy memory.
SM_BANDWIDTH = 60e9  # Bytes per second into one SM.
CLOCK = 1.2e-9  # Seconds for a warpgroup's instruction, stalls included, or 128 bytes of shared memory.
PIECE = 0.07e-6  # Seconds for the shuffles of one piece.
BARRIERS = 0.13e-6  # More, where several warps share a row.
TILE_START = 0.07e-6
ACCESS_LOSS, ROW_LOSS = 0.26, 1.3  # Bytes that each access, and each row of a tile, cost beyond their own.
ACCESS_WORK = 6.4  # Instructions for each access.
REREAD = 0.5  # The cost of a byte that is read again from the cache.


def powers_of_two(limit: int) -> tuple[int, ...]:
    return tuple(1 << i for i in range(limit.bit_length()))


def space(job: RowProblem) -> Mapping[str, Sequence[int]]:
    """The fields are described in docs/rows.md."""
    wide = job.width > 16 * THREADS
    return {
        "vector": powers_of_two(job.widest_vector)[::-1],
        "lanes": powers_of_two(min(THREADS, job.width))[-3 if wide else -6 :],
        "depth": (1, 2) if wide else (1, 2, 4),
        "chunk": (RESIDENT, 16, 32, 64, 128) if wide else (RESIDENT,),
        "blocks": (1, 2, 3, 4, 6, 8) if job.column_sums or (job.kept and wide) else (1,),
        "prefetch": (False, True),
    }


def _per_thread(cut: RowTiling, columns: int) -> int:
    return columns // cut.tile.lanes * max(cut.tile.rows * cut.tile.lanes // THREADS, 1)


def registers(cut: RowTiling) -> int:
    job, config = cut.job, cut.config
    held = _per_thread(cut, sum(span.columns for span in cut.held))
    chunk = _per_thread(cut, sum(span.columns for span in cut.streamed[:1]))
    # An element that is loaded alone takes a whole register, whatever its size.
    loaded = len(job.inputs) if config.vector == 1 else job.read_bytes / 4
    ahead = (held + _per_thread(cut, cut.stash_columns) if cut.rows_ahead else chunk) * config.prefetch
    working = (held + chunk) * (loaded + job.live)
    return BASE_REGISTERS + math.ceil(working + ahead * loaded + held * len(job.column_sums))


def occupancy(cut: RowTiling) -> int:
    """Blocks on one SM."""
    # A persistent block that does not fit after all would run alone at the end, so those leave a margin.
    count = min(math.ceil(registers(cut) * (1.12 if cut.job.column_sums else 1)), MAX_REGISTERS)
    by_registers = cut.device.registers // (THREADS * round_up(count, 8))
    return min(BLOCKS_PER_SM, by_registers, cut.device.smem_bytes // cut.smem_bytes)


def objection(cut: RowTiling) -> str | None:
    return _misfit(cut) or _redundancy(cut) or _shortage(cut)


def _misfit(cut: RowTiling) -> str | None:
    job, config = cut.job, cut.config
    alone = config.lanes == THREADS and config.depth == 1
    if config.chunk != RESIDENT and not alone:
        return f"a row that is read in chunks takes {THREADS} lanes and a depth of 1"
    if cut.shifted and not (alone and job.is_in_phase(config.vector)):
        return f"the rows are not aligned to vectors of {config.vector}"
    if cut.tile.columns > cut.interior:
        return f"{config.lanes} lanes with vectors of {config.vector} are wider than a row"
    if cut.rows_ahead and job.shape[-2] % cut.tile.rows:
        return f"prefetching rows needs whole tiles of {cut.tile.rows}"
    if cut.rows_ahead and cut.streamed and cut.stash_columns < cut.covered:
        return "prefetching rows needs all of a row in shared memory"
    return cut.tile.overreach(max(steps[-1] for steps in job.addressings))


def _redundancy(cut: RowTiling) -> str | None:
    """Configs that give the same kernel as another, and would waste a tuner's trials."""
    job, config = cut.job, cut.config
    if config.depth > 1 and cut.tile.rows < config.depth * THREADS // config.lanes:
        return f"there are too few rows for a depth of {config.depth}"
    if config.chunk * THREADS >= cut.covered:
        return f"one chunk holds the row, which is chunk={RESIDENT}"
    if config.prefetch and not (job.column_sums or cut.streamed):
        return "there is nothing to prefetch"
    roomiest = dataclasses.replace(cut, config=Config(config, blocks=1))
    if config.blocks > 1 and not job.column_sums and cut.stash_columns == roomiest.stash_columns:
        return "it is the same kernel as with blocks=1"
    return None


def _shortage(cut: RowTiling) -> str | None:
    if registers(cut) > MAX_REGISTERS:
        return f"it needs about {registers(cut)} registers"
    if cut.config.blocks > occupancy(cut):
        return f"only {occupancy(cut)} blocks fit on an SM"
    return None


def _memory_seconds(cut: RowTiling, resident: int) -> float:
    job, config, device = cut.job, cut.config, cut.device
    reread = (cut.covered - cut.stash_columns) * job.kept_bytes * bool(cut.streamed)
    missed = max(0, reread - device.l2_bytes / (4 * resident))
    sums = 8 * len(job.column_sums) * job.width
    per_row = job.width * (job.read_bytes + job.written_bytes) + REREAD * reread + missed
    per_row += sums * bool(cut.streamed and not cut.sums_in_smem)
    # Past 16 bytes of sums for each thread, each store fills only a part of its sectors.
    partial_sums = cut.grid * cut.tile.rows * sums * max(config.vector / 4, 1)
    traffic = math.prod(job.shape[:-1]) * per_row + partial_sums
    access = config.vector * job.read_bytes / len(job.inputs)
    return traffic / device.bandwidth * (1 + ACCESS_LOSS / access + ROW_LOSS / (access * config.lanes))


def _tile_seconds(cut: RowTiling) -> tuple[float, float]:
    """The time for which one tile keeps an SM issuing, and the time that it takes alone."""
    job, config = cut.job, cut.config
    spans = (*cut.held, *cut.streamed)
    columns = sum(span.columns * span.count for span in spans)
    issuing = _per_thread(cut, columns) * (job.work + ACCESS_WORK / config.vector) * CLOCK + TILE_START
    # Column sums are read and written, and 32 bytes for each thread meet in the same banks.
    issuing = max(issuing, 2 * cut.sums_in_smem * max(config.vector // 4, 1) / 128 * CLOCK)
    computing = issuing + (PIECE + BARRIERS * (config.lanes > WARP)) * sum(span.count for span in spans)
    chunks = sum(span.count for span in cut.streamed)
    again = sum(span.count for span in cut.streamed if job.kept and not span.stashed)
    transfer = columns * cut.tile.rows * job.read_bytes / SM_BANDWIDTH
    waiting = transfer + LATENCY * (1 if cut.rows_ahead else max(chunks, 1))
    hidden = computing if cut.rows_ahead else computing * config.prefetch * (1 - 1 / max(chunks, 1))
    hidden /= 2 if job.kept and not cut.rows_ahead else 1
    return issuing, computing + max(waiting - hidden, 0) + again * LATENCY / 2


def seconds(cut: RowTiling) -> float:
    """A smooth maximum of the times that memory, instruction issue and one block's latency would allow."""
    resident = min(cut.grid, occupancy(cut) * cut.device.sms)
    issuing, alone = _tile_seconds(cut)
    waves = pl.cdiv(cut.tiles, resident) + (cut.job.shape[-2] % cut.tile.rows > 0)
    limits = _memory_seconds(cut, resident), pl.cdiv(cut.tiles, cut.device.sms) * issuing, waves * alone
    return sum(limit**4 for limit in limits) ** 0.25
