"""How a product is cut into tiles: the config, which ones are legal, and a model that ranks them."""

import dataclasses
import math
from typing import Any

from jax.experimental.pallas import cdiv

SWIZZLE = 128  # Bytes in a row of every shared-memory tile, and so the depth of one step.
CHUNK_ROWS = 64  # The epilogue works on pieces of one wgmma's height.
MAX_ACCUMULATORS = 192  # Per thread, out of 232 registers.

# The model's constants, in SM cycles and bytes. They are fitted to timings on an H100.
_FLOPS_PER_CYCLE = 4096
_NARROW_WGMMA = {64: 1.3, 128: 1.02, 192: 1.0, 256: 1.0}  # A narrow wgmma waits for shared memory.
_L2_BYTES_PER_CYCLE = 57
_MULTICAST_SAVING = 0.13  # Of a load that a cluster shares.
_LOAD_LATENCY = 665
_CLUSTER_LATENCY = 350  # More, as a slot is free only when both blocks have released it.
_CHUNK_CYCLES = 467
_LOAD_STALL, _STORE_STALL = 1870, 95  # For each time that the epilogue's staging buffers run out.
_PING_PONG_ISSUE, _JOINT_ISSUE = 1.06, 2.21  # Cycles an instruction. Consumers that finish together compete.
_LAUNCH_SECONDS = 1.9e-6
_CLUSTER_SECONDS = 0.55e-6
_STREAMING = 0.88  # Of the peak bandwidth.
_NARROW_STORES = 32  # Columns that each row of a tile's results costs beyond its own.
_PARTIAL_SUMS_RATE = 2.7  # Over the memory's bandwidth, as they come from the cache.
_LONE_MASKING = 1.07  # In ping-pong, one consumer masks the ends of a ragged contraction by itself.
_INTERFERENCE = 0.12


@dataclasses.dataclass(frozen=True)
class Gemm:
    """What the model needs to know of a kernel call. Ragged products give their average group."""

    batch: int
    m: int
    k: int
    n: int
    itemsize: int
    out_itemsizes: tuple[int, ...]
    in_itemsizes: tuple[int, ...] = ()  # Of the [m, n] operands that the epilogue reads.
    weights: int = 1  # Right operands that share the left one.
    terms: int = 1  # Products that are added up.
    instructions: int = 0  # Per result element, beyond converting and storing it.
    splittable: bool = False
    ragged_rows: bool = False

    @property
    def steps(self) -> int:
        return cdiv(self.k * self.itemsize, SWIZZLE)

    @property
    def result_bytes(self) -> int:
        return self.batch * self.m * self.n * sum(self.out_itemsizes + self.in_itemsizes)

    def partial_sums(self) -> "Gemm":
        """The kernel's share of a split product: float32 results and no epilogue."""
        return dataclasses.replace(self, out_itemsizes=(4,) * self.weights, in_itemsizes=(), instructions=0)


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The config of every kernel in this family.

    `consumers` is what the two multiplying warpgroups divide between them: a tile's "rows", its "columns",
    or whole "tiles" in turn, so that one's epilogue hides behind the other's products. `cluster` pairs
    blocks along "rows" or "columns" to share the other operand's loads. Tiles are visited in bands of
    `band` rows, and `splits` cuts the contraction into parts that are added in a fixed order.
    """

    block_m: int
    block_n: int
    consumers: str
    stages: int
    cluster: str
    splits: int
    band: int

    @property
    def ping_pong(self) -> bool:
        return self.consumers == "tiles"

    @property
    def share(self) -> tuple[int, int]:
        """The part of a tile that one consumer computes."""
        return self.block_m // (1 + (self.consumers == "rows")), self.block_n // (
            1 + (self.consumers == "columns")
        )

    @property
    def cluster_shape(self) -> tuple[int, int]:
        return 1 + (self.cluster == "rows"), 1 + (self.cluster == "columns")

    @property
    def cluster_size(self) -> int:
        return math.prod(self.cluster_shape)

    @property
    def span(self) -> tuple[int, int]:
        """The part of the result that one cluster computes at a time."""
        return self.block_m * self.cluster_shape[0], self.block_n * self.cluster_shape[1]


def chunk_columns(itemsizes: tuple[int, ...]) -> int:
    """One swizzle wide, and half that where many buffers would crowd out the ring."""
    return 64 if max(itemsizes) == 2 and len(itemsizes) <= 2 else 32


def staging_depth(gemm: Gemm, tiling: Tiling, smem_bytes: int) -> int:
    """How many epilogue chunks fit beside the ring, per consumer, up to all of a tile's."""
    itemsizes = gemm.out_itemsizes + gemm.in_itemsizes
    columns = chunk_columns(itemsizes)
    ring = tiling.stages * (tiling.block_m + tiling.block_n * gemm.weights) * SWIZZLE
    bias_and_barriers = 3072
    fitting = (smem_bytes - ring - bias_and_barriers) // (2 * CHUNK_ROWS * columns * sum(itemsizes))
    return min(fitting, math.prod(tiling.share) // (CHUNK_ROWS * columns))


def space(gemm: Gemm, device: Any) -> dict[str, tuple[Any, ...]]:
    """Sizes beyond the first that covers the result are left out, as are splits that nothing calls for."""
    sizes = (64, 128, 192, 256)
    block_m = tuple(size for size in sizes if size < gemm.m + 64 or (size == 128 and gemm.ragged_rows))
    block_n = tuple(size for size in sizes if size < gemm.n + 64)
    splits = {1}
    if gemm.splittable:
        for rows, columns in ((128, 256), (192, 256), (256, 192), (128, 128), (64, 128), (64, 64)):
            tiles = gemm.batch * cdiv(gemm.m, rows) * cdiv(gemm.n * gemm.weights, columns)
            splits.add(max(1, min(device.sms // tiles, gemm.steps // 4)))
        if (
            gemm.steps >= 128
            and min(splits - {1}, default=2) <= 3
            and gemm.result_bytes < device.l2_bytes / 4
        ):
            splits |= {2, 3, 4}  # These may fill several waves, where whole tiles leave much of one empty.
    return {
        "block_m": block_m,
        "block_n": block_n,
        "consumers": ("rows", "columns", "tiles"),
        "stages": (3, 4, 5, 6, 8) if gemm.m > 64 else (4, 6, 8, 12),
        "cluster": ("none", "rows", "columns"),
        "splits": tuple(sorted(splits)),
        "band": (2048, 1024) if min(gemm.m, gemm.n) > 2048 else (2048,),
    }


def illegal(gemm: Gemm, tiling: Tiling, device: Any) -> str | None:
    rows, columns = tiling.share
    if tiling.consumers not in ("rows", "columns", "tiles") or tiling.cluster not in (
        "none",
        "rows",
        "columns",
    ):
        return "consumers must be 'rows', 'columns' or 'tiles', and cluster 'none', 'rows' or 'columns'"
    if rows % 64 or columns % 64 or min(rows, columns) < 64 or max(tiling.block_m, tiling.block_n) > 256:
        return f"a tile is at most 256x256 and a consumer's share a multiple of 64x64, not {rows}x{columns}"
    if (registers := rows * columns * gemm.weights // 128) > MAX_ACCUMULATORS:
        return f"the accumulators take {registers} registers a thread, and {MAX_ACCUMULATORS} are free"
    if not 2 <= tiling.stages <= 16 or tiling.band < 1:
        return f"stages must be 2 to 16 and band positive, not {tiling.stages} and {tiling.band}"
    if tiling.cluster_size > device.sms:
        return "a cluster needs two SMs"
    if tiling.splits != 1 and not gemm.splittable:
        return "this product cannot be split"
    if not 1 <= tiling.splits <= gemm.steps:
        return f"splits must be 1 to {gemm.steps}, the steps in the contraction, not {tiling.splits}"
    if staging_depth(gemm.partial_sums() if tiling.splits > 1 else gemm, tiling, device.smem_bytes) < 1:
        return f"{tiling.stages} stages and the epilogue exceed {device.smem_bytes} bytes of shared memory"
    return None


def cost(gemm: Gemm, tiling: Tiling, device: Any) -> float:
    """Estimated seconds: waves of tiles against the traffic to memory, plus the pass that adds splits."""
    extra = 0.0
    if tiling.splits > 1:
        partial = gemm.partial_sums()
        moved = gemm.result_bytes + tiling.splits * partial.result_bytes
        extra = _LAUNCH_SECONDS + moved / (_PARTIAL_SUMS_RATE * device.bandwidth)
        gemm = partial
    span_m, span_n = tiling.span
    tile_rows = gemm.m / span_m + 0.5 if gemm.ragged_rows else cdiv(gemm.m, span_m)
    tiles = math.ceil(gemm.batch * tile_rows) * cdiv(gemm.n, span_n) * tiling.splits
    clusters = min(tiles, device.sms // tiling.cluster_size)
    waves = cdiv(tiles, clusters)

    products = gemm.terms * cdiv(gemm.steps, tiling.splits) * _step_cycles(gemm, tiling)
    epilogue = _epilogue_cycles(gemm, tiling, device)
    if tiling.ping_pong:
        products *= _LONE_MASKING if not (gemm.splittable or gemm.ragged_rows) else 1
        cycles = (waves - 1) * max(products, (products + epilogue) / 2) + products + epilogue
    else:
        cycles = waves * (products + epilogue)
    compute = (cycles + _LOAD_LATENCY) * device.sms * _FLOPS_PER_CYCLE / device.flops
    memory = _memory_bytes(gemm, tiling, device) / (_STREAMING * device.bandwidth)
    return (
        _LAUNCH_SECONDS + _CLUSTER_SECONDS * (tiling.cluster_size > 1) + _overlapped(compute, memory) + extra
    )


def _overlapped(*times: float) -> float:
    """The longest of concurrent activities, which the others disturb more the closer they come to it."""
    return (1 - _INTERFERENCE) * sum(time**8 for time in times) ** (1 / 8) + _INTERFERENCE * sum(times)


def _step_cycles(gemm: Gemm, tiling: Tiling) -> float:
    columns = tiling.block_n * gemm.weights
    multiply = tiling.block_m * columns * SWIZZLE / _FLOPS_PER_CYCLE * _NARROW_WGMMA[tiling.share[1]]
    rows = tiling.block_m if gemm.ragged_rows else min(tiling.block_m, gemm.m)
    shared = {"none": 0, "rows": columns, "columns": rows}[tiling.cluster]
    load = (rows + columns - _MULTICAST_SAVING * shared) * SWIZZLE / _L2_BYTES_PER_CYCLE
    latency = _LOAD_LATENCY + _CLUSTER_LATENCY * (tiling.cluster_size > 1)
    # One slot is being multiplied and another is only released a step late; the rest are in flight.
    return _overlapped(multiply, load, latency / (tiling.stages - 1.75))


def _epilogue_cycles(gemm: Gemm, tiling: Tiling, device: Any) -> float:
    itemsizes = gemm.out_itemsizes + gemm.in_itemsizes
    elements = math.prod(tiling.share)
    chunks = elements // (CHUNK_ROWS * chunk_columns(itemsizes))
    issue = _PING_PONG_ISSUE if tiling.ping_pong else _JOINT_ISSUE
    arithmetic = elements / 128 * (gemm.instructions + len(itemsizes)) * issue
    refills = cdiv(chunks, staging_depth(gemm, tiling, device.smem_bytes)) - 1
    stalls = refills * (_LOAD_STALL if gemm.in_itemsizes else _STORE_STALL)
    return max(arithmetic, stalls) + chunks * _CHUNK_CYCLES


def _memory_bytes(gemm: Gemm, tiling: Tiling, device: Any) -> float:
    """An operand is read again for each pass over it, unless it stays in half of the L2 cache."""
    band = min(tiling.band, gemm.m)
    row_bytes = gemm.terms * gemm.k * gemm.itemsize
    columns = gemm.n * gemm.weights
    wave_columns = device.sms * tiling.block_m * tiling.block_n * gemm.weights / band
    left = gemm.m * (1 if band * row_bytes < device.l2_bytes / 2 else max(1, columns / wave_columns))
    right = columns * (1 if columns * row_bytes < device.l2_bytes / 2 else gemm.m / band)
    results = gemm.result_bytes * tiling.splits * (1 + _NARROW_STORES / tiling.block_n)
    return gemm.batch * (left + right) * row_bytes + results
