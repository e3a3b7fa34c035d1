"""What an op asks of the main loop, and the `Kernel` that follows: descriptors, configs and launch."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from pallas_spec import Config, Device, Kernel, Problem, TensorDesc, View, view
from pallas_spec.caches import cached
from pallas_spec.descriptors.tensor import TILE_ROWS, round_up
from pallas_spec.kernels.common.cost import TF32_PRECISIONS
from pallas_spec.kernels.gemm.mosaic_sm90 import heuristics as model
from pallas_spec.kernels.gemm.mosaic_sm90.epilogue import Epilogue
from pallas_spec.kernels.gemm.mosaic_sm90.heuristics import SWIZZLE, Gemm, Tiling
from pallas_spec.kernels.gemm.mosaic_sm90.kernel import Term, launch
from pallas_spec.kernels.gemm.mosaic_sm90.scheduler import Dense, RaggedDepth, RaggedRows, Schedule
from pallas_spec.kernels.gemm.operands import checked_sizes, is_transposed
from pallas_spec.notes import after_kernel, copied

_COPY_SECONDS = 2e-6  # For any launch.
_MISALIGNED_LOSS = (
    1.5  # Of our kernel's time. XLA takes about three times that on rows that TMA cannot address.
)


@dataclasses.dataclass(frozen=True)
class Product:
    """`epilogue` of the sum over `terms` of left @ right, for each right operand of a term.

    Leading dimensions broadcast. With `sizes`, groups divide the `ragged` dimension of the left operand.
    """

    terms: tuple[tuple[View, ...], ...]
    epilogue: Epilogue
    sizes: View | None = None
    ragged: Literal["rows", "depth"] | None = None

    @property
    def instructions(self) -> int:
        return self.epilogue.instructions

    @property
    def batch(self) -> tuple[int, ...]:
        return jnp.broadcast_shapes(*(x.shape[:-2] for x in (*self.terms[0], *self.epilogue.inputs)))

    @property
    def gemm(self) -> Gemm:
        left, *rights = self.terms[0]
        (m, k), n, batch = left.shape[-2:], rights[0].shape[-1], math.prod(self.batch)
        if self.sizes is not None:
            batch = self.sizes.size
            m, k = (-(-m // batch), k) if self.ragged == "rows" else (m, k // batch + 32)
        return Gemm(
            batch=batch,
            m=m,
            k=k,
            n=n,
            itemsize=left.dtype.itemsize,
            out_itemsizes=tuple(jnp.dtype(dtype).itemsize for dtype in self.epilogue.dtypes),
            in_itemsizes=tuple(x.dtype.itemsize for x in self.epilogue.inputs),
            weights=len(rights),
            terms=len(self.terms),
            instructions=self.instructions + (self.epilogue.bias is not None),
            splittable=self.ragged is None,
            ragged_rows=self.ragged == "rows",
        )


def mosaic_kernel(describe: Callable[..., Product]) -> Kernel:
    """The kernel of an op, given `describe(*views, **options)`, which must also take abstract views."""

    @cached(maxsize=256)
    def gemm(problem: Problem) -> Gemm:
        return describe(*problem.operands, **problem.options).gemm

    def run(problem: Problem, config: Config, *views: View | None) -> Any:
        results = _run(problem, Tiling(**config), describe(*views, **problem.options), views)
        return results[0] if len(results) == 1 else tuple(results)

    def slower(problem: Problem) -> str | None:
        seconds = kernel.cost(problem, kernel.ranked(problem)[0])
        return _slower(describe(*problem.operands, **problem.options), seconds, problem)

    kernel = Kernel(
        backend="mosaic",
        name="gemm_sm90",
        run=run,
        space=lambda problem: model.space(gemm(problem), problem.device),
        illegal=lambda problem, config: model.illegal(gemm(problem), Tiling(**config), problem.device),
        cost=lambda problem, config: model.cost(gemm(problem), Tiling(**config), problem.device),
        unsupported=_unsupported,
        slower=slower,
        architectures=(9,),
        poisons=True,
    )
    return kernel


def _unsupported(problem: Problem) -> str | None:
    if (precision := problem.options["precision"]) not in (None, *TF32_PRECISIONS):
        return f"the tensor cores multiply float32 as tf32, and the precision is {precision!r}"
    return None


def _slower(product: Product, seconds: float, problem: Problem) -> str | None:
    """Against cuBLAS and one more pass for the epilogue. XLA's ragged products cost a dense one per group."""
    gemm, device = product.gemm, problem.device
    if product.sizes is not None and gemm.batch > 1:
        return None
    if gemm.itemsize == 4:
        return "cuBLAS rounds float32 to tf32 as it loads, which takes us a copy of each operand"
    if min(gemm.k, gemm.n) < 64:
        return f"a contraction of {gemm.k} into {gemm.n} columns would leave most of a tile empty"
    views = [x for term in product.terms for x in term]
    descs = [_describe(x, index, 64, 64) for term in product.terms for index, x in enumerate(term)]
    if any(desc.obstacle is None and desc.swizzle == 32 for desc in descs):
        return "an operand's rows allow only the narrowest swizzle"

    # What XLA would take longer, and our copies, both in bytes moved.
    misaligned = gemm.n % 8 or any(x.shape[-1 - is_transposed(x)] % 8 for x in views)
    spare = (_MISALIGNED_LOSS if misaligned else 0.03) * (seconds - _COPY_SECONDS) * device.bandwidth
    spare += 2 * gemm.result_bytes * bool(gemm.instructions)
    spare += sum(x.nbytes for x in views if x.picks)  # XLA may copy a layer out of its stack.
    blocked = [d for d in (*descs, *map(product.epilogue.chunked, product.epilogue.inputs)) if d.obstacle]
    copies = [desc.view.nbytes for desc in blocked] + [gemm.result_bytes] * bool(gemm.n % 8)
    if copies and sum(2 * size + _COPY_SECONDS * device.bandwidth for size in copies) > spare:
        if blocked:
            return f"it would copy an operand of shape {blocked[0].shape}, because {blocked[0].obstacle}"
        return f"it would pad and copy the result, whose {gemm.n} columns are no multiple of 8"

    fused = gemm.instructions or gemm.in_itemsizes or len(views) > 2 or product.epilogue.add_to is not None
    if misaligned or fused or any(x.size < x.base.size for x in views) or _beats_cublas(gemm, device):
        return None
    return "there is nothing to fuse, and at such a shape cuBLAS is as fast"


def _beats_cublas(gemm: Gemm, device: Device) -> bool:
    """Many tiles of a short contraction, whose stores ping-pong hides, or few tiles of a long one, split."""
    tiles = gemm.batch * gemm.m * gemm.n / (128 * 192)
    short, long = gemm.k <= 1024 and tiles >= 2 * device.sms, gemm.k >= 8192 and tiles <= device.sms / 3
    return min(gemm.m, gemm.n) >= 192 and (short or long)


def _run(problem: Problem, tiling: Tiling, product: Product, views: Sequence[View | None]) -> list[jax.Array]:
    (m, k), n = product.terms[0][0].shape[-2:], product.terms[0][1].shape[-1]
    checks: list[Any] = [x.valid for x in views if x is not None and x.picks]
    terms, gemm, batch = _descriptors(product, tiling), product.gemm, product.batch
    left, right = terms[0][:2]
    block_k = left.tile_shape[1]

    overhang = any(desc.overhangs(-2 if i else -1) for term in terms for i, desc in enumerate(term))
    owned_depth = (0, k) if overhang else None

    schedule: Schedule
    if product.sizes is None:
        schedule = Dense(math.prod(batch), m, k, n, block_k, tiling, owned_depth)
    else:
        sizes, valid = checked_sizes(product.sizes.materialize(), m if product.ragged == "rows" else k)
        checks.append(valid)
        # A copy starts on a tile's edge, which is coarser along an operand's contiguous dimension.
        if product.ragged == "rows":
            alignment = block_k if left.transposed else TILE_ROWS
            schedule, batch = RaggedRows.of(sizes, m, gemm.steps, n, alignment, tiling, owned_depth), ()
        else:
            alignment = TILE_ROWS if left.transposed and not right.transposed else block_k
            schedule, batch = RaggedDepth.of(sizes, m, n, block_k, alignment, tiling), sizes.shape

    given = product.epilogue
    epilogue = dataclasses.replace(
        given,
        inputs=tuple(x.broadcast_to((*batch, m, n)) for x in given.inputs),
        bias=given.bias and given.bias.broadcast_to((*batch, n)),
        valid=functools.reduce(jnp.logical_and, checks) if checks else None,
    )

    def start(gemm: Gemm, epilogue: Epilogue) -> list[jax.Array]:
        depth = model.staging_depth(gemm, tiling, problem.device.smem_bytes)
        return launch(problem.op.name, terms, schedule, epilogue, sms=problem.device.sms, staging_depth=depth)

    if tiling.splits == 1:
        return [result.reshape(*batch, m, n) for result in start(gemm, epilogue)]
    parts = start(gemm.partial_sums(), Epilogue.plain(*[jnp.float32] * gemm.weights))

    def combine(*parts: jax.Array) -> list[jax.Array]:
        stacks = (part.reshape(tiling.splits, *batch, m, n) for part in parts)
        return epilogue.unfused([functools.reduce(jnp.add, stack) for stack in stacks])

    return after_kernel(f"the sum of {tiling.splits} splits of the contraction", combine)(*parts)


def _describe(x: View, index: int, block_m: int, block_n: int, max_swizzle: int = SWIZZLE) -> TensorDesc:
    """Operand `index` of a term. The kernel masks the contraction, and stores nothing past the other ends."""
    block_k = SWIZZLE // x.dtype.itemsize
    block = (*[None] * (x.ndim - 2), *((block_k, block_n) if index else (block_m, block_k)))
    return TensorDesc(x, block, "wgmma", masked=(-2, -1), max_swizzle=max_swizzle)


def _descriptors(product: Product, tiling: Tiling) -> list[Term]:
    """All get one swizzle, as wgmma needs, and all terms one orientation, as they share the ring."""

    def describe(x: View, index: int, max_swizzle: int = SWIZZLE) -> TensorDesc:
        x = x if product.ragged else x.broadcast_to((*product.batch, *x.shape[-2:]))
        return _describe(x, index, tiling.block_m, tiling.block_n, max_swizzle).addressable()

    terms = [[describe(_for_tensor_cores(x, i), i) for i, x in enumerate(term)] for term in product.terms]
    for index, alike in enumerate(zip(*terms, strict=True)):
        if len({desc.transposed for desc in alike}) > 1:
            for term in (term for term in terms if term[index].transposed):
                term[index] = describe(copied(term[index].view, "its partner is not transposed"), index)
    swizzle = min(desc.swizzle or SWIZZLE for term in terms for desc in term)
    return [tuple(describe(desc.view, i, swizzle) for i, desc in enumerate(term)) for term in terms]


def _for_tensor_cores(x: View, index: int) -> View:
    """wgmma cannot transpose float32, and truncates it to tf32, which would bias every sum toward zero."""
    if x.dtype != jnp.float32:
        return x
    x = x.mT if index else x
    padded = (*x.shape[:-2], round_up(x.shape[-2], TILE_ROWS), round_up(x.shape[-1], SWIZZLE // 4))
    copy = copied(x, "float32 is rounded to tf32, with the contraction contiguous", padded).materialize()
    x = view(lax.reduce_precision(copy, exponent_bits=8, mantissa_bits=10))
    return x.mT if index else x
