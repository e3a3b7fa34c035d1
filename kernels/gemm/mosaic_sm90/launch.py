"""From a `Product` and a config to a launch of the GEMM kernel: descriptors, tile scheduler and split-K."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_spec.descriptors.tensor import TILE_ROWS, TensorDesc, round_up, with_common_swizzle
from pallas_spec.descriptors.view import View, view
from pallas_spec.kernels.gemm.groups import GatheredProduct
from pallas_spec.kernels.gemm.mosaic_sm90 import kernel
from pallas_spec.kernels.gemm.mosaic_sm90.epilogue import CHUNK_ROWS, EpilogueDescs, Staging, result_descs
from pallas_spec.kernels.gemm.mosaic_sm90.gather import Gather
from pallas_spec.kernels.gemm.mosaic_sm90.kernel import Term
from pallas_spec.kernels.gemm.mosaic_sm90.scheduler import Dense, RaggedK, RaggedRows, TileScheduler, Tiling
from pallas_spec.kernels.gemm.operands import checked_sizes
from pallas_spec.kernels.gemm.problem import SWIZZLE, Epilogue, Product
from pallas_spec.notes import after_kernel, copied
from pallas_spec.op import Problem


def run(problem: Problem, tiling: Tiling, depth: int, product: Product, checks: list[Array]) -> list[Array]:
    """Returns the product's results, which are NaN unless all `checks` hold. `depth` is the epilogue's."""
    terms = term_descs(product, tiling.block_m, tiling.block_n)

    def launch(sizes: Array | None, epilogue: Epilogue) -> list[Array]:
        scheduler, rows = _scheduler(product, tiling, terms, sizes), chunk_rows(product)
        descs = EpilogueDescs.of(epilogue, product.result_shape, tiling.consumer_tile[1], rows)
        results = result_descs(epilogue, scheduler.shape, rows)
        x, staging = kernel.Params(scheduler, terms, descs), Staging.scratch(descs, results, depth)
        if isinstance(product, GatheredProduct):
            term = tuple(y.holding(None) if i == product.position else y for i, y in enumerate(terms[0]))
            x = x._replace(terms=[term], gather=Gather(product.lanes.flattened(), product.position))
        return kernel.launch(problem.op.name, x, epilogue, results, staging, problem.device.sms)

    return completed(product, tiling, checks, launch)


def completed(
    product: Product,
    tiling: Tiling,
    checks: list[Array],
    launch: Callable[[Array | None, Epilogue], list[Array]],
) -> list[Array]:
    """Checks the groups' sizes for `launch(sizes, epilogue)`, and adds up what partial sums it returns."""
    sizes, shape, count = None, product.result_shape, tiling.partial_sums
    if product.sizes is not None:
        sizes, valid = checked_sizes(product.sizes.materialize(), product.ragged_extent)
        checks = [*checks, valid]
    all_valid = functools.reduce(jnp.logical_and, checks) if checks else None
    epilogue = dataclasses.replace(product.epilogue, valid=all_valid)
    parts = launch(sizes, fused_epilogue(product, count > 1, epilogue))
    if count == 1:
        return [part.reshape(shape) for part in parts]

    def reduce(*parts: Array) -> list[Array]:
        return epilogue.unfused([functools.reduce(jnp.add, part.reshape(count, *shape)) for part in parts])

    return after_kernel(f"the sum of {count} splits of the contraction", reduce)(*parts)


def chunk_rows(product: Product) -> int | None:
    """Asks for wide chunks where 16-bit rows are ragged: a store from any row must start at 128 bytes."""
    halves = all(jnp.dtype(dtype).itemsize == 2 for dtype in product.epilogue.dtypes)
    return CHUNK_ROWS if product.ragged == "rows" and halves else None


def fused_epilogue(product: Product, split_k: bool, epilogue: Epilogue) -> Epilogue:
    """The part of `epilogue` that the kernel runs. Before split-K's second pass it stores float32 sums."""
    return Epilogue.plain(*[jnp.float32] * (len(product.terms[0]) - 1)) if split_k else epilogue


def _scheduler(product: Product, tiling: Tiling, terms: Sequence[Term], sizes: Array | None) -> TileScheduler:
    (m, k), n = product.terms[0][0].shape[-2:], product.terms[0][1].shape[-1]
    left, right = terms[0][:2]
    block_k = left.tile_shape[1]
    overhang = any(desc.overhangs(-2 if i else -1) for term in terms for i, desc in enumerate(term))
    owned_k = (0, k) if overhang else None
    if sizes is None:
        return Dense(math.prod(product.batch), m, k, n, block_k, tiling, owned_k)
    # A copy starts on a tile's edge, which is coarser along an operand's contiguous dimension.
    if product.ragged == "rows":
        alignment = block_k if left.transposed else TILE_ROWS
        return RaggedRows.of(sizes, m, pl.cdiv(k, block_k), n, alignment, tiling, owned_k)
    alignment = TILE_ROWS if left.transposed and not right.transposed else block_k
    return RaggedK.of(sizes, m, n, block_k, alignment, tiling)


def operand_desc(x: View, is_right: bool, block_m: int, block_n: int) -> TensorDesc:
    """A step is one swizzle deep. The kernel masks k, and stores nothing past the other ends."""
    block_k = 8 * SWIZZLE // jax.dtypes.itemsize_bits(x.dtype)
    block = (*[None] * (x.ndim - 2), *((block_k, block_n) if is_right else (block_m, block_k)))
    return TensorDesc(x, block, "wgmma", masked=(-2, -1))


def term_descs(product: Product, block_m: int, block_n: int) -> list[Term]:
    """Addressable descriptors, with one swizzle. All terms get one orientation, as they share stages."""

    def describe(x: View, position: int) -> TensorDesc:
        x = x if product.ragged else x.broadcast_to((*product.batch, *x.shape[-2:]))
        return operand_desc(x, position > 0, block_m, block_n).addressable()

    views = product.terms
    if isinstance(product, GatheredProduct):  # Only its tiles matter, and those are filled up with zeros.
        whole_tiles = [round_up(n, SWIZZLE) for n in (product.rows.size, product.source.shape[1])]
        views = product.terms_with(view(jax.ShapeDtypeStruct(whole_tiles, product.source.dtype)))
    terms = [[describe(_as_tf32(x, i > 0), i) for i, x in enumerate(term)] for term in views]
    for i, alike in enumerate(zip(*terms, strict=True)):
        if len({desc.transposed for desc in alike}) > 1:
            for term in (term for term in terms if term[i].transposed):
                term[i] = describe(copied(term[i].view, "its partner is not transposed"), i)
    flat, size = with_common_swizzle(*(desc for term in terms for desc in term)), len(terms[0])
    return [flat[start : start + size] for start in range(0, len(flat), size)]


def _as_tf32(x: View, is_right: bool) -> View:
    """Rounds float32 and makes k contiguous: wgmma cannot transpose it, and would truncate it."""
    if x.dtype != jnp.float32:
        return x
    x = x.mT if is_right else x
    padded = (*x.shape[:-2], round_up(x.shape[-2], TILE_ROWS), round_up(x.shape[-1], SWIZZLE // 4))
    x = copied(x, "float32 is rounded to tf32, with the contraction contiguous", padded)
    if not isinstance(x.base, jax.ShapeDtypeStruct):
        x = view(lax.reduce_precision(x.materialize(), exponent_bits=8, mantissa_bits=10))
    return x.mT if is_right else x
