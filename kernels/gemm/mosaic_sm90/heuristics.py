"""The GEMM kernel's configs: which are legal, how they rank, and when cuBLAS serves better."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax import Array
from jax.experimental.pallas import cdiv

from pallas_spec.caches import cached
from pallas_spec.descriptors.shared_memory import smem_bytes
from pallas_spec.descriptors.tensor import TensorDesc
from pallas_spec.descriptors.view import View
from pallas_spec.kernels.common.cost import TF32_PRECISIONS, memoized, smooth_max
from pallas_spec.kernels.gemm.groups import GatheredProduct
from pallas_spec.kernels.gemm.mosaic_sm90 import gather, launch
from pallas_spec.kernels.gemm.mosaic_sm90.epilogue import EpilogueDescs, Staging, chunked, result_descs
from pallas_spec.kernels.gemm.mosaic_sm90.kernel import Mainloop, Term
from pallas_spec.kernels.gemm.mosaic_sm90.scheduler import Tiling, cluster_splits, resident_clusters
from pallas_spec.kernels.gemm.mosaic_sm90.split_k import exchange_seconds
from pallas_spec.kernels.gemm.problem import Gemm, Product
from pallas_spec.op import Config, Heuristics, Kernel, Problem

MAX_ACCUMULATORS = 192  # Per thread, out of 232 registers.
SKINNY_ROWS = 64  # With more, a cluster's partial sums would not fit one block's shared memory.
_CHUNK_REGISTERS = 32  # Fewer, for each input of the epilogue after the first.

# The model's own factors, fitted to timings on an H100. Times are in SM cycles.
_NARROW_WGMMA = {64: 1.3, 128: 1.02, 192: 1.0, 256: 1.0}  # A narrow wgmma waits for shared memory.
_L2_SHARE, _DRAM_SHARE = 0.89, 0.88  # Of their peak rates.
_MULTICAST_SAVING = 0.13  # Of a load that a cluster shares.
_LATENCY_SHARE = 0.52  # Of a load from DRAM, as most tiles come from the L2 cache.
_CLUSTER_LATENCY = 350  # More, as a stage is free only when both blocks have released it.
_CLUSTER_LAUNCH = 1.29  # Of a launch without one.
_CHUNK_CYCLES = 467
_LOAD_STALL, _STORE_STALL = 1870, 95  # For each time that the epilogue's staging buffers run out.
_PING_PONG_ISSUE, _JOINT_ISSUE = 1.06, 2.21  # Cycles an instruction. Consumers that finish together compete.
_NARROW_STORES = 32  # Columns that each row of a tile's results costs beyond its own.
_PARTIAL_SUMS_RATE = 2.7  # Over the memory's bandwidth, as they come from the cache.
_LONE_MASKING = 1.07  # In ping-pong, one consumer masks the ends of a ragged k by itself.
_INTERFERENCE = 0.12


@dataclasses.dataclass(frozen=True, eq=False)
class ProductHeuristics(Heuristics):
    """What the Hopper kernels for a `Product` have in common."""

    product: Product  # Of abstract views.

    @abc.abstractmethod
    def run(self, config: Config, product: Product, checks: list[Array]) -> list[Array]:
        """`product` has the real operands. Its results are NaN unless all `checks` hold."""

    @classmethod
    def kernel(cls, name: str, describe: Callable[..., Product]) -> Kernel:
        """The kernel of an op, given `describe(*views, **options)`, which must also take abstract views."""
        heuristics = cached(maxsize=256)(lambda x: cls(x, describe(*x.operands, **x.options)))

        def run(problem: Problem, config: Config, *views: View | None) -> Any:
            checks = [x.valid for x in views if x is not None and x.valid is not None]
            results = heuristics(problem).run(config, describe(*views, **problem.options), checks)
            return results[0] if len(results) == 1 else tuple(results)

        return Kernel.of(heuristics, backend="mosaic", name=name, run=run, architectures=(9,), poisons=True)


def mosaic_kernel(describe: Callable[..., Product]) -> Kernel:
    return GemmHeuristics.kernel("gemm_sm90", describe)


class GemmHeuristics(ProductHeuristics):
    def run(self, config: Config, product: Product, checks: list[Array]) -> list[Array]:
        tiling = Tiling(**config)
        return launch.run(self.problem, tiling, self.staging_depth(tiling), product, checks)

    @functools.cached_property
    def gemm(self) -> Gemm:
        return self.product.gemm

    @property
    def _cluster_splits(self) -> int:
        """More than one for a few rows whose narrowest tiles would leave half of the SMs idle."""
        gemm = self.gemm
        if gemm.m > SKINNY_ROWS or not gemm.splittable:
            return 1
        return cluster_splits(gemm.batch * cdiv(gemm.n, 64), gemm.steps // 4, self.problem.device.sms)

    def space(self) -> dict[str, tuple[Any, ...]]:
        """Leaves out sizes beyond the first that covers the result, and splits that nothing calls for."""
        gemm, device, sizes = self.gemm, self.problem.device, (64, 128, 192, 256)
        splits = {1}
        if gemm.splittable:
            for rows, columns in ((128, 256), (192, 256), (256, 192), (128, 128), (64, 128), (64, 64)):
                tiles = gemm.batch * cdiv(gemm.m, rows) * cdiv(gemm.n * gemm.weights, columns)
                splits.add(max(1, min(device.sms // tiles, gemm.steps // 4)))
            # These may fill several waves, where whole tiles leave much of one empty.
            few = min(splits - {1}, default=2) <= 3
            if gemm.steps >= 128 and few and gemm.result_bytes < device.l2_bytes / 4:
                splits |= {2, 3, 4}
        splits.add(self._cluster_splits)
        return {
            "block_m": tuple(n for n in sizes if n < gemm.m + 64 or (n == 128 and gemm.ragged_rows)),
            "block_n": tuple(n for n in sizes if n < gemm.n + 64),
            "consumers": ("rows", "columns", "tiles"),
            "stages": (3, 4, 5, 6, 8) if gemm.m > 64 else (4, 6, 8, 12),
            "cluster": ("none", "rows", "columns", *["splits"] * (self._cluster_splits > 1)),
            "splits": tuple(sorted(splits)),
            "band": (2048, 1024) if min(gemm.m, gemm.n) > 2048 else (2048,),
        }

    @memoized
    def _term(self, block_m: int, block_n: int) -> Term:
        return launch.term_descs(self.product, block_m, block_n)[0]

    @memoized
    def _epilogue(self, width: int, split_k: bool) -> tuple[EpilogueDescs, Sequence[TensorDesc]]:
        epilogue = launch.fused_epilogue(self.product, split_k, self.product.epilogue)
        shape, rows = (self.gemm.m, self.gemm.n), launch.chunk_rows(self.product)
        descs = EpilogueDescs.of(epilogue, (*self.product.batch, *shape), width, rows)
        return descs, result_descs(epilogue, (self.gemm.batch, *shape), rows)

    def blocks(self, config: Config) -> Mapping[str, TensorDesc]:
        tiling = Tiling(**config)
        a, b, *_ = self._term(tiling.block_m, tiling.block_n)
        return {"A": a, "B": b, "C": self._epilogue(tiling.consumer_tile[1], tiling.partial_sums > 1)[1][0]}

    @memoized
    def _mainloop_bytes(self, tiling: Tiling) -> int:
        return smem_bytes(Mainloop.scratch(self._term(tiling.block_m, tiling.block_n), tiling))

    @memoized
    def _staging_bytes(self, width: int, split_k: bool, depth: int) -> int:
        return smem_bytes(Staging.scratch(*self._epilogue(width, split_k), depth))

    def _chunks(self, tiling: Tiling) -> int:
        """The epilogue's chunks in one consumer's tile."""
        chunk = self._epilogue(tiling.consumer_tile[1], tiling.partial_sums > 1)[1][0]
        return math.prod(tiling.consumer_tile) // math.prod(chunk.tile_shape)

    def staging_depth(self, tiling: Tiling) -> int:
        """How many of the epilogue's chunks fit beside the pipeline, per consumer, up to a whole tile."""
        alike = (
            tiling if tiling.cluster == "splits" else dataclasses.replace(tiling, cluster="none", splits=1)
        )
        mainloop = self._mainloop_bytes(alike)
        one, two = (self._staging_bytes(tiling.consumer_tile[1], tiling.partial_sums > 1, n) for n in (1, 2))
        return min(1 + (self.problem.device.smem_bytes - mainloop - one) // (two - one), self._chunks(tiling))

    def illegal(self, config: Config) -> str | None:
        tiling, device = Tiling(**config), self.problem.device
        rows, columns = tiling.consumer_tile
        if rows % 64 or columns % 64:
            return f"a consumer's tile is a multiple of 64x64, not {rows}x{columns}"
        free = MAX_ACCUMULATORS - _CHUNK_REGISTERS * max(len(self.gemm.in_itemsizes) - 1, 0)
        if (registers := rows * columns * self.gemm.weights // 128) > free:
            return f"the accumulators take {registers} registers a thread, and {free} are free"
        if why := tiling.illegal_cluster(device.sms):
            return why
        product = self.product
        if isinstance(product, GatheredProduct) and tiling.cluster == ("columns", "rows")[product.position]:
            return "gathered rows cannot be multicast"
        if self.staging_depth(tiling) < 1:
            return (
                f"{tiling.stages} stages and the epilogue exceed {device.smem_bytes} bytes of shared memory"
            )
        return None

    def cost(self, config: Config) -> float:
        """Estimated seconds: waves of tiles against the traffic to DRAM, plus split-K's reduction."""
        gemm, tiling, device = self.gemm, Tiling(**config), self.problem.device
        fixed = device.launch_seconds * (_CLUSTER_LAUNCH if tiling.cluster_size > 1 else 1)
        if tiling.partial_sums > 1:
            moved = gemm.result_bytes + tiling.splits * gemm.partial_sums().result_bytes
            fixed += device.launch_seconds + moved / (_PARTIAL_SUMS_RATE * device.bandwidth)
            gemm = gemm.partial_sums()
        fixed += exchange_seconds(tiling, gemm.weights, device)
        height, width = tiling.cluster_tile
        if gemm.ragged_rows:  # A few rows leave most groups empty.
            gemm = dataclasses.replace(gemm, batch=min(gemm.batch, self.product.ragged_extent))
        tile_rows = max(gemm.m / height + 0.5, 1) if gemm.ragged_rows else cdiv(gemm.m, height)
        tiles = math.ceil(gemm.batch * tile_rows) * cdiv(gemm.n, width) * tiling.partial_sums
        waves = cdiv(tiles, resident_clusters(tiling.cluster_size, device.sms))

        blocks = tiling.block_m, tiling.block_n, tiling.consumer_tile[1]
        step = self._step_cycles(*blocks, tiling.cluster if tiling.multicasts else "none", tiling.stages)
        mainloop = gemm.terms * cdiv(gemm.steps, tiling.splits) * step
        epilogue = self._epilogue_cycles(gemm, tiling)
        if tiling.ping_pong:
            mainloop *= _LONE_MASKING if self.product.ragged == "k" else 1
            cycles = (waves - 1) * max(mainloop, (mainloop + epilogue) / 2) + mainloop + epilogue
        else:
            cycles = waves * (mainloop + epilogue)
        compute = (cycles + _LATENCY_SHARE * device.load_cycles) / device.clock
        return fixed + _overlapped(compute, self._dram_bytes(gemm, tiling) / (_DRAM_SHARE * device.bandwidth))

    @memoized
    def _step_cycles(self, block_m: int, block_n: int, wgmma_width: int, cluster: str, stages: int) -> float:
        device, (a, *bs) = self.problem.device, self._term(block_m, block_n)
        multiply = block_n * len(bs) * a.block_bytes / device.tensor_rate * _NARROW_WGMMA[wgmma_width]
        left = a.block_bytes * (1 if self.gemm.ragged_rows else min(self.gemm.m / block_m, 1))
        right = sum(b.block_bytes for b in bs)
        multicast = {"none": 0, "rows": right, "columns": left}[cluster]
        load = (left + right - _MULTICAST_SAVING * multicast) / (_L2_SHARE * device.l2_rate)
        latency = _LATENCY_SHARE * device.load_cycles + (0 if cluster == "none" else _CLUSTER_LATENCY)
        # One stage is being multiplied and another is only released a step late. The rest are in flight.
        return _overlapped(multiply, load, latency / (stages - 1.75))

    def _epilogue_cycles(self, gemm: Gemm, tiling: Tiling) -> float:
        instructions = gemm.instructions + len(gemm.out_itemsizes + gemm.in_itemsizes)
        issue = _PING_PONG_ISSUE if tiling.ping_pong else _JOINT_ISSUE
        arithmetic = math.prod(tiling.consumer_tile) / 128 * instructions * issue
        chunks = self._chunks(tiling)
        refills = cdiv(chunks, self.staging_depth(tiling)) - 1
        stalls = refills * (_LOAD_STALL if gemm.in_itemsizes else _STORE_STALL)
        return max(arithmetic, stalls) + chunks * _CHUNK_CYCLES

    def _dram_bytes(self, gemm: Gemm, tiling: Tiling) -> float:
        """An operand is read again for each pass over it, unless it stays in half of the L2 cache."""
        device, band, columns = self.problem.device, min(tiling.band, gemm.m), gemm.n * gemm.weights
        row_bytes = gemm.terms * gemm.k * self._term(tiling.block_m, tiling.block_n)[0].bits / 8
        wave_columns = device.sms * tiling.block_m * tiling.block_n * gemm.weights / band
        left = gemm.m * (1 if band * row_bytes < device.l2_bytes / 2 else max(1, columns / wave_columns))
        right = columns * (1 if columns * row_bytes < device.l2_bytes / 2 else gemm.m / band)
        results = gemm.result_bytes * tiling.partial_sums * (1 + _NARROW_STORES / tiling.block_n)
        return gemm.batch * (left + right) * row_bytes + results

    def unsupported(self) -> str | None:
        if (precision := self.problem.options["precision"]) not in (None, *TF32_PRECISIONS):
            return f"the tensor cores multiply float32 as tf32, and the precision is {precision!r}"
        return gather.obstacle(self.product) if isinstance(self.product, GatheredProduct) else None

    def slower(self) -> str | None:
        """Compares with cuBLAS and one more pass for the epilogue. A tie goes to cuBLAS."""
        product, gemm = self.product, self.gemm
        if product.sizes is not None and gemm.batch > 1:  # XLA gathers the groups' rows, and pads them.
            return None
        views = [x for term in product.terms for x in term]
        xla_splits = gemm.m > 1 and self._cluster_splits > 1  # It then sums the splits in a second launch.
        one_launch = product.epilogue.xla_fuses and len(views) == 2 and not xla_splits
        if one_launch and not any(map(_is_copied_for_cublas, views)):
            return "the kernel would save no pass and no copy, so cuBLAS is as fast"
        if gemm.itemsize == 4:
            return "cuBLAS rounds float32 to tf32 as it loads, which takes us a copy of each operand"
        if min(gemm.k, gemm.n) < 64:
            return f"a contraction of {gemm.k} into {gemm.n} columns would leave most of a tile empty"
        descs = [launch.operand_desc(x, i > 0, 64, 64) for term in product.terms for i, x in enumerate(term)]
        if any(desc.obstacle is None and desc.swizzle == 32 for desc in descs):
            return "an operand's rows allow only the narrowest swizzle"
        return self._costly_copy(descs)

    def _costly_copy(self, descs: Sequence[TensorDesc]) -> str | None:
        """Why our copies would move more bytes than the passes that XLA takes, or None."""
        gemm, device, epilogue = self.gemm, self.problem.device, self.product.epilogue
        blocked = [d for d in (*descs, *(chunked(epilogue, x) for x in epilogue.inputs)) if d.obstacle]
        copies = [desc.view.nbytes for desc in blocked] + ([gemm.result_bytes] if gemm.n % 8 else [])
        saved = 0 if epilogue.xla_fuses else 2 * gemm.result_bytes
        saved += sum(2 * desc.view.nbytes for desc in descs if _is_copied_for_cublas(desc.view))
        if not copies or sum(2 * size + device.launch_seconds * device.bandwidth for size in copies) < saved:
            return None
        if blocked:
            return f"it would copy an operand of shape {blocked[0].shape}, because {blocked[0].obstacle}"
        return f"it would pad and copy the result, whose {gemm.n} columns are no multiple of 8"


def _is_copied_for_cublas(x: View) -> bool:
    """XLA hands cuBLAS one contiguous range at a static offset in place, in any order of its dimensions."""
    if x.traced or not x.is_static or min(x.strides) < 0:
        return True
    dims = [(stride, n) for stride, n in zip(x.strides, x.shape) if stride]
    return 1 + sum(stride * (n - 1) for stride, n in dims) != math.prod(n for _, n in dims)


def _overlapped(*times: float) -> float:
    return (1 - _INTERFERENCE) * smooth_max(*times, power=8) + _INTERFERENCE * sum(times)
