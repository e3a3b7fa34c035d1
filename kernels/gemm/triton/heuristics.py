"""The Triton products' configs: which are legal, how they rank, and when reading in place beats a copy."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax.experimental.pallas import cdiv

from pallas_spec.descriptors.tensor import TensorDesc
from pallas_spec.descriptors.view import DynamicStride, View
from pallas_spec.kernels.common.cost import (
    dot_precision,
    flops_per_cycle,
    memoized,
    reads_smem,
    resident,
    smooth_max,
)
from pallas_spec.kernels.gemm.problem import Gemm, Product
from pallas_spec.kernels.gemm.triton import launch
from pallas_spec.op import Config, Heuristics, Kernel
from pallas_spec.triton_bridge import missing

VECTOR_BYTES, SECTOR_BYTES = 16, 32
LOAD_RATE = 16  # Loads that an SM's threads make in a cycle.
STEP_CYCLES = 40
FMA_FLOPS = 256  # Of an SM in a cycle, without the tensor cores.
# These two are fitted to the times of Tokamax's Triton kernel. docs/matmul.md gives the method and the error.
L2_SHARE = 0.89  # Of the peak rate.
INTERFERENCE = 0.12  # The part of a step's loads that its products do not hide.
LATENCY_FACTOR, LAUNCH_FACTOR = 1.094, 1.58  # Of the device's load latency and launch time.
OUR_SHARE, LIBRARY_SHARE = 0.85, 0.8  # Of the tensor cores' peak.


def strided_kernel(describe: Callable[..., Product]) -> Kernel:
    """Makes the kernel of an op that is one product, from the same `describe` as its Mosaic kernel."""
    return _kernel("gemm_triton", StridedHeuristics, launch.run_dense, describe)


def ragged_kernel(describe: Callable[..., Product]) -> Kernel:
    """The same for a product whose rows or contraction are ragged."""
    return _kernel("ragged_triton", RaggedHeuristics, launch.run_ragged, describe)


def _kernel(
    name: str,
    heuristics: type["StridedHeuristics"],
    run: Callable[..., Any],
    describe: Callable[..., Product],
) -> Kernel:
    kernel: Kernel = Kernel.of(
        lambda problem: heuristics(problem, describe(*problem.operands, **problem.options), kernel),
        backend="triton",
        name=name,
        run=lambda problem, config, *views: run(problem, config, describe(*views, **problem.options)),
        missing=missing,
        poisons=True,
    )
    return kernel


@dataclasses.dataclass(frozen=True)
class _Access:
    """How the threads read a matrix."""

    vector: int  # Bytes in one load.
    waste: float  # Bytes fetched for each that is used.

    @classmethod
    def of(cls, x: View, ragged: int | None = None) -> "_Access":
        """Along the dimension `ragged`, a block starts and ends anywhere."""
        itemsize, steps = x.dtype.itemsize, [s for s, n in zip(x.strides[-2:], x.shape[-2:]) if n > 1]
        if 1 not in steps:  # Nothing is known of a run-time stride. Half the time it runs across the threads.
            nearest = min((abs(s) for s in steps if isinstance(s, int)), default=SECTOR_BYTES // itemsize / 2)
            return cls(itemsize, min(max(nearest, 1), SECTOR_BYTES / itemsize))
        moves = [n if s == 1 else s for s, n in zip(x.strides, x.shape) if n > 1]
        moves += [
            x.offset,
            *(idx.stride for idx in x.traced),
            *([] if ragged is None else [x.strides[ragged]]),
        ]
        aligned = math.gcd(*(s.multiple_of if isinstance(s, DynamicStride) else s for s in moves))
        return cls(math.gcd(aligned * itemsize, VECTOR_BYTES), 1)

    @property
    def asynchronous(self) -> bool:
        """Whether its loads are pipelined. Narrower ones pass through registers."""
        return self.vector >= 4


@dataclasses.dataclass(frozen=True, eq=False)
class StridedHeuristics(Heuristics):
    product: Product
    kernel: Kernel

    def space(self) -> Mapping[str, Sequence[int]]:
        blocks = {"block_m": (16, 32, 64, 128), "block_n": (32, 64, 128, 256), "block_k": (32, 64, 128)}
        return {**blocks, "num_warps": (4, 8), "num_stages": (2, 3, 4)}

    @memoized
    def _operand(self, side: int, *block: int) -> tuple[_Access, TensorDesc]:
        x = self.product.terms[0][side]
        ragged = {("rows", 0): 0, ("k", 0): 1, ("k", 1): 0}.get((self.product.ragged or "", side))
        return _Access.of(launch.operands(self.product)[0][side], ragged), launch.describe(
            self.product, x, *block
        )

    def _operands(self, config: Config) -> tuple[tuple[_Access, TensorDesc], ...]:
        """Returns how A and each B are read, and their descriptors."""
        m, k, n = config.block_m, config.block_k, config.block_n
        return self._operand(0, m, k), *(self._operand(1 + i, k, n) for i in range(self.gemm.weights))

    def blocks(self, config: Config) -> Mapping[str, TensorDesc]:
        return {name: desc for name, (_, desc) in zip("AB", self._operands(config))}

    @functools.cached_property
    def gemm(self) -> Gemm:
        return self.product.gemm

    @property
    def ieee(self) -> bool:
        """Whether the precision rules out the tensor cores."""
        return dot_precision(self.product.terms[0][0].dtype, self.problem.options["precision"]) == "ieee"

    def _smem_bytes(self, config: Config) -> int:
        """Estimates what Triton allocates: the pipeline, or the epilogue's change of layout."""
        stages, staged = config.num_stages - 1, 1
        if reads_smem(self.problem.device, config.block_m):  # Rounded float32 goes back to shared memory.
            stages, staged = stages + self.gemm.itemsize // 2, 2
        loop = sum(
            x.block_bytes * (stages if how.asynchronous else staged) for how, x in self._operands(config)
        )
        return max(loop, 2 * config.block_m * config.block_n) + 1024

    def _registers(self, config: Config) -> int:
        threads, gemm, epilogue = 32 * config.num_warps, self.gemm, self.product.epilogue
        sums = config.block_m * config.block_n * gemm.weights // threads
        # A load has an address of its own, and if it is not asynchronous also a place to land.
        loads = sum(
            x.block_bytes // how.vector * (2 if how.asynchronous else 3) for how, x in self._operands(config)
        )
        operands = 0
        if gemm.itemsize == 4 or not reads_smem(self.problem.device, config.block_m):
            operands = math.isqrt(sums) * config.block_k * gemm.itemsize // 22
            operands += operands // 2 * (gemm.weights - 1)  # A second right operand has its own fragments.
        inputs = len(epilogue.inputs) if epilogue.add_to is None else 1
        finishing = sums // 2 * (inputs + len(epilogue.dtypes) - (0 if epilogue.instructions else 1))
        return sums + max(loads // threads + operands, finishing // gemm.weights) + 24

    def illegal(self, config: Config) -> str | None:
        if (needed := self._smem_bytes(config)) > self.problem.device.smem_bytes:
            return f"it needs {needed} bytes of shared memory"
        if (needed := self._registers(config)) > 255:
            return f"it needs {needed} registers in each thread"
        return None

    def _tiles_and_steps(self, config: Config) -> tuple[int, float]:
        (_, a), (_, b), *_ = self._operands(config)
        return math.prod(a.grid[:-1]) * b.grid[-1], a.grid[-1]

    def cost(self, config: Config) -> float:
        """Estimates seconds: waves of tiles against the traffic to DRAM."""
        device, operands = self.problem.device, self._operands(config)
        tiles, steps = self._tiles_and_steps(config)
        waves = cdiv(tiles, device.sms)
        occupancy = resident(device, self._smem_bytes(config), config.num_warps, self._registers(config))
        occupancy, latency = min(occupancy, waves), LATENCY_FACTOR * device.load_cycles

        rate = FMA_FLOPS if self.ieee else flops_per_cycle(device, config.block_m, operands[0][1].dtype)
        tensor = 2 * config.block_m * config.block_n * config.block_k * self.gemm.weights / (OUR_SHARE * rate)
        issuing = sum(x.block_bytes / how.vector for how, x in operands) / LOAD_RATE
        fetching = sum(x.block_bytes * how.waste for how, x in operands) / (L2_SHARE * device.l2_rate)
        if all(how.asynchronous for how, _ in operands):
            step = max(tensor, issuing, fetching) + INTERFERENCE * fetching + STEP_CYCLES
            waiting = (step + latency) / (config.num_stages - 1)
        else:
            step = tensor + max(issuing, fetching)
            waiting = step + latency
        cycles = waves * (steps * smooth_max(step, waiting / occupancy, power=3) + latency / occupancy)
        compute, memory = cycles / device.clock, self._dram_seconds(True)
        return max(compute, memory) + min(compute, memory) / 20 + LAUNCH_FACTOR * device.launch_seconds

    @memoized
    def _dram_seconds(self, in_place: bool) -> float:
        read = sum(
            _distinct_bytes(x) * (_Access.of(x).waste if in_place else 1) for x in self.product.terms[0]
        )
        return (read + self.gemm.result_bytes) / self.problem.device.bandwidth

    def slower(self) -> str | None:
        """Compares with copying the operands that cuBLAS and TMA cannot read."""
        device = self.problem.device
        gemm = self.gemm
        copies = list(filter(_needs_copy, self.product.terms[0]))
        if not copies or self.product.epilogue.add_to is not None or self.ieee:
            return ""
        copying = sum(_distinct_bytes(x) * _Access.of(x).waste + x.nbytes for x in copies) / device.bandwidth
        launches = (len(copies) + 1) * LAUNCH_FACTOR * device.launch_seconds
        arithmetic = gemm.batch * gemm.m * gemm.k * gemm.n * gemm.itemsize / (LIBRARY_SHARE * device.flops)
        library = copying + max(arithmetic, self._dram_seconds(False)) + launches
        if self.cost(self.kernel.ranked(self.problem)[0]) < library:
            return None
        shape = copies[0].shape
        return f"by its model, copying the operand of shape {shape} costs less than reading it in place"


@dataclasses.dataclass(frozen=True, eq=False)
class RaggedHeuristics(StridedHeuristics):
    def _registers(self, config: Config) -> int:
        """float32 spills sooner here. Without the tensor cores, a thread holds whole rows of the operands."""
        sums = config.block_m * config.block_n * self.gemm.weights // (32 * config.num_warps)
        return (
            super()._registers(config) + (16 if self.gemm.itemsize == 4 else 0) + (sums if self.ieee else 0)
        )

    def _tiles_and_steps(self, config: Config) -> tuple[int, float]:
        """On average, a group leaves half of its last block empty."""
        (_, a), (_, b), *_ = self._operands(config)
        groups, extent = self.gemm.batch, self.product.ragged_extent
        used = min(groups, extent)
        blocks = lambda size: max(extent / size + used / 2, used)
        if self.product.ragged == "rows":
            return math.ceil(blocks(config.block_m)) * b.grid[-1], a.grid[-1] * self.gemm.terms
        return groups * a.grid[0] * b.grid[-1], blocks(config.block_k) / groups

    def slower(self) -> str | None:
        return None if self.gemm.batch > 1 else "one group is a plain product, which cuBLAS does as fast"


def _distinct_bytes(x: View) -> int:
    return min(x.size, x.base.size) * x.dtype.itemsize


def _needs_copy(x: View) -> bool:
    """Whether both cuBLAS, which takes whole arrays and their transposes, and TMA fail to read `x`."""
    if x.is_whole or x.mT.is_whole:
        return False
    return TensorDesc(x, (*[None] * (x.ndim - 2), 64, 64), "wgmma", masked=(-2, -1)).obstacle is not None
