"""The any-strides matmul as a `Kernel`: its configs, and whether reading in place beats copying first.

The model's constants come from data sheets, not from measurements. A tuning run overrules it.
"""

import dataclasses
import math
from collections.abc import Callable

import jax

from pallas_spec import Config, Kernel, Problem, Result, TensorDesc, View, triton_call
from pallas_spec.caches import cached
from pallas_spec.descriptors.view import DynamicStride
from pallas_spec.kernels.common.cost import (
    CLOCK,
    L2_RATE,
    dot_precision,
    flops_per_cycle,
    reads_smem,
    resident,
)
from pallas_spec.kernels.gemm.problem import Product
from pallas_spec.kernels.gemm.triton.epilogue import NotTranslatable, source_of
from pallas_spec.triton_bridge import on_triton
from pallas_spec.triton_bridge.codegen import jit_source

SPACE = {
    "block_m": (16, 32, 64, 128),
    "block_n": (32, 64, 128, 256),
    "block_k": (32, 64, 128),
    "num_warps": (4, 8),
    "num_stages": (2, 3, 4),
}
VECTOR_BYTES, SECTOR_BYTES = 16, 32
LOAD_RATE = 16  # Loads that an SM's threads make in a cycle.
STEP_CYCLES, LATENCY_CYCLES, LAUNCH_SECONDS = 40, 1400, 3e-6
OUR_SHARE, LIBRARY_SHARE = 0.85, 0.8  # Of the tensor cores' peak.


@dataclasses.dataclass(frozen=True)
class _Access:
    """How the threads read a matrix."""

    vector: int  # Bytes in one load.
    waste: float  # Bytes fetched for each that is used.

    @classmethod
    def of(cls, x: View) -> "_Access":
        itemsize, steps = x.dtype.itemsize, [s for s, n in zip(x.strides[-2:], x.shape[-2:]) if n > 1]
        if 1 not in steps:  # Nothing is known of a run-time stride. Half the time it runs across the threads.
            nearest = min((abs(s) for s in steps if isinstance(s, int)), default=SECTOR_BYTES // itemsize / 2)
            return cls(itemsize, min(max(nearest, 1), SECTOR_BYTES / itemsize))
        moves = [n if s == 1 else s for s, n in zip(x.strides, x.shape) if n > 1]
        moves += [x.offset, *(pick.stride for pick in x.picks)]
        aligned = math.gcd(*(s.multiple_of if isinstance(s, DynamicStride) else s for s in moves))
        return cls(math.gcd(aligned * itemsize, VECTOR_BYTES), 1)

    @property
    def asynchronous(self) -> bool:
        """Narrower loads pass through registers, with no pipeline."""
        return self.vector >= 4


def strided_kernel(describe: Callable[..., Product]) -> Kernel:
    """The kernel of an op that is one product, given the `describe` of its Mosaic kernel."""

    @cached(maxsize=256)
    def abstract(problem: Problem) -> Product:
        return describe(*problem.operands, **problem.options)

    def slower(problem: Problem) -> str | None:
        return _slower(abstract(problem), problem, lambda: kernel.cost(problem, kernel.ranked(problem)[0]))

    def unsupported(problem: Problem) -> str | None:
        try:
            _epilogue_source(abstract(problem))
        except NotTranslatable as reason:
            return str(reason)
        return None

    kernel = on_triton(
        name="gemm_triton",
        run=lambda problem, config, *views: _run(problem, config, describe(*views, **problem.options)),
        space=lambda problem: SPACE,
        illegal=lambda problem, config: _illegal(abstract(problem), problem, config),
        cost=lambda problem, config: _cost(abstract(problem), problem, config),
        unsupported=unsupported,
        slower=slower,
        poisons=True,
    )
    return kernel


def _inputs(product: Product) -> tuple[View, ...]:
    return (product.epilogue.add_to,) if product.epilogue.add_to else product.epilogue.inputs


def _epilogue_source(product: Product) -> tuple[tuple[str, ...], tuple[str, ...]]:
    results = (lambda x, total: [x + total]) if product.epilogue.add_to else product.epilogue.results
    return source_of(results, 1 + len(_inputs(product)))


def _run(problem: Problem, config: Config, product: Product) -> jax.Array | tuple[jax.Array, ...]:
    from pallas_spec.kernels.gemm.triton.kernel import strided_matmul

    ((a, b),), epilogue, batch = product.terms, product.epilogue, product.batch
    m, k, n = (a.shape[-2], config.block_m), (a.shape[-1], config.block_k), (b.shape[-1], config.block_n)

    def cut(x: View, *dims: tuple[int, int]) -> TensorDesc:
        extents, block = zip(*dims)
        return TensorDesc(x.broadcast_to((*batch, *extents)), (*[None] * len(batch), *block), "direct")

    results = tuple(Result((*batch, m[0], n[0]), dtype) for dtype in epilogue.dtypes)
    outputs = [cut(x.view, m, n) for x in results]
    arrays = triton_call(
        strided_matmul,
        *(cut(a, m, k), cut(b, k, n), epilogue.bias and cut(epilogue.bias, n)),
        *([cut(x, m, n) for x in _inputs(product)], outputs),
        epilogue=jit_source("epilogue", *_epilogue_source(product), ()),
        precision=dot_precision(a.dtype, problem.options["precision"]),
        results=results,
        grid=math.prod(outputs[0].grid),
        device=problem.device,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
    )
    return arrays if len(arrays) > 1 else arrays[0]


def _blocks(product: Product, config: Config) -> list[tuple[_Access, int]]:
    """For each operand, how it is read, and the bytes of one block."""
    sides = zip(product.terms[0], (config.block_m, config.block_n))
    return [(_Access.of(x), side * config.block_k * x.dtype.itemsize) for x, side in sides]


def _smem_bytes(product: Product, problem: Problem, config: Config) -> int:
    direct = reads_smem(problem.device, config.block_m)
    # Rounded float32 goes back to shared memory for the tensor cores.
    buffers = config.num_stages - 1 + direct * product.terms[0][0].dtype.itemsize // 2
    loop = sum(
        size * (buffers if access.asynchronous else 1 + direct) for access, size in _blocks(product, config)
    )
    return max(loop, 4 * config.block_m * config.block_n // 2) + 1024


def _registers(product: Product, problem: Problem, config: Config) -> int:
    threads, itemsize = 32 * config.num_warps, product.terms[0][0].dtype.itemsize
    sums = config.block_m * config.block_n // threads
    # A load has an address of its own, and if it is not asynchronous also a place to land.
    loads = sum(
        size // access.vector * (2 if access.asynchronous else 3) for access, size in _blocks(product, config)
    )
    operands = 0
    if itemsize == 4 or not reads_smem(problem.device, config.block_m):
        operands = math.isqrt(sums) * config.block_k * itemsize // 22
    finishing = (
        sums // 2 * (len(_inputs(product)) + len(product.epilogue.dtypes) - 1 + bool(product.instructions))
    )
    return sums + max(loads // threads + operands, finishing) + 24


def _illegal(product: Product, problem: Problem, config: Config) -> str | None:
    if (needed := _smem_bytes(product, problem, config)) > problem.device.smem_bytes:
        return f"it needs {needed} bytes of shared memory"
    if (needed := _registers(product, problem, config)) > 255:
        return f"it needs {needed} registers in each thread"
    return None


def _cost(product: Product, problem: Problem, config: Config) -> float:
    ((a, b),), device, blocks = product.terms, problem.device, _blocks(product, config)
    (m, k), n = a.shape[-2:], b.shape[-1]
    programs = math.prod(product.batch) * math.ceil(m / config.block_m) * math.ceil(n / config.block_n)
    at_most = resident(
        device, _smem_bytes(product, problem, config), config.num_warps, _registers(product, problem, config)
    )
    each = math.ceil(programs / device.sms)

    rate = OUR_SHARE * flops_per_cycle(device, config.block_m, a.dtype)
    tensor = 2 * config.block_m * config.block_n * config.block_k / rate
    issuing = sum(size / access.vector for access, size in blocks) / LOAD_RATE
    fetching = sum(size * access.waste for access, size in blocks) / L2_RATE
    if all(access.asynchronous for access, _ in blocks):
        step = max(tensor, issuing, fetching) + fetching / 4 + STEP_CYCLES
        waiting = (step + LATENCY_CYCLES) / (config.num_stages - 1)
    else:
        step = tensor + max(issuing, fetching)
        waiting = step + LATENCY_CYCLES
    step = (step**3 + (waiting / min(at_most, each)) ** 3) ** (1 / 3)  # Either may hold up the other.
    cycles = each * (math.ceil(k / config.block_k) * step + LATENCY_CYCLES / min(at_most, each))
    memory = _traffic(product, in_place=True) / device.bandwidth
    return max(cycles / CLOCK, memory) + min(cycles / CLOCK, memory) / 20 + LAUNCH_SECONDS


def _traffic(product: Product, in_place: bool) -> float:
    operands = sum(_distinct_bytes(x) * (_Access.of(x).waste if in_place else 1) for x in product.terms[0])
    return operands + product.gemm.result_bytes


def _distinct_bytes(x: View) -> int:
    return min(x.size, x.base.size) * x.dtype.itemsize


def _needs_copy(x: View) -> bool:
    """cuBLAS takes any whole array or its transpose, and TMA takes most slices."""
    if x.is_whole or x.mT.is_whole:
        return False
    return TensorDesc(x, (*[None] * (x.ndim - 2), 64, 64), "wgmma", masked=(-2, -1)).obstacle is not None


def _slower(product: Product, problem: Problem, seconds: Callable[[], float]) -> str | None:
    awkward, device, gemm = [x for x in product.terms[0] if _needs_copy(x)], problem.device, product.gemm
    if (
        not awkward
        or product.epilogue.add_to
        or dot_precision(awkward[0].dtype, problem.options["precision"]) == "ieee"
    ):
        return ""
    copying = sum(
        (_distinct_bytes(x) * _Access.of(x).waste + x.nbytes) / device.bandwidth + LAUNCH_SECONDS
        for x in awkward
    )
    arithmetic = gemm.batch * gemm.m * gemm.k * gemm.n * gemm.itemsize / (LIBRARY_SHARE * device.flops)
    if (
        seconds()
        < copying + max(arithmetic, _traffic(product, in_place=False) / device.bandwidth) + LAUNCH_SECONDS
    ):
        return None
    return (
        f"by its model, copying the operand of shape {awkward[0].shape} costs less than reading it in place"
    )
