"""Describes a product's operands in blocks, and launches a Triton kernel on them."""

import functools
import math
from typing import Any

import jax

from pallas_spec import Config, Problem, Result, TensorDesc, View, triton_call
from pallas_spec.kernels.common.cost import dot_precision
from pallas_spec.kernels.gemm.groups import GatheredProduct, largest_first, strip_table
from pallas_spec.kernels.gemm.operands import checked_sizes
from pallas_spec.kernels.gemm.problem import Product
from pallas_spec.kernels.gemm.triton.epilogue import source_of
from pallas_spec.triton_bridge.codegen import jit_source


def describe(product: Product, x: View, *block: int) -> TensorDesc:
    """Describes `x` in blocks of its last dimensions. A dense product broadcasts it over the batch."""
    if product.ragged is None:
        x = x.broadcast_to((*product.batch, *x.shape[-len(block) :]))
    return TensorDesc(x, (*[None] * (x.ndim - len(block)), *block), "direct")


def operands(product: Product) -> tuple[tuple[View, ...], ...]:
    """The terms as a kernel addresses them, with the source in place of a gathered operand."""
    return product.terms_with(product.source) if isinstance(product, GatheredProduct) else product.terms


def _term_descs(config: Config, product: Product) -> list[list[TensorDesc]]:
    left, right = (config.block_m, config.block_k), (config.block_k, config.block_n)
    return [
        [describe(product, x, *(right if i else left)) for i, x in enumerate(t)] for t in operands(product)
    ]


def _launch(problem: Problem, config: Config, dtype: Any, kernel: Any, *args: Any, **more: Any) -> Any:
    arrays = triton_call(
        kernel,
        *args,
        precision=dot_precision(dtype, problem.options["precision"]),
        device=problem.device,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        **more,
    )
    return arrays if len(arrays) > 1 else arrays[0]


def run_dense(problem: Problem, config: Config, product: Product) -> jax.Array | tuple[jax.Array, ...]:
    from pallas_spec.kernels.gemm.triton.kernel import strided_matmul

    ((a, b),), epilogue = product.terms, product.epilogue
    shape, tile = (*product.batch, a.shape[-2], b.shape[-1]), (config.block_m, config.block_n)
    finish, inputs = epilogue.results, epilogue.inputs
    if epilogue.add_to is not None:
        finish, inputs = lambda x, total: [x + total], (epilogue.add_to,)
    results = tuple(Result(shape, dtype) for dtype in epilogue.dtypes)
    outputs = [describe(product, x.view, *tile) for x in results]
    return _launch(
        problem,
        config,
        a.dtype,
        strided_matmul,
        *_term_descs(config, product)[0],
        None if epilogue.bias is None else describe(product, epilogue.bias, config.block_n),
        [describe(product, x.broadcast_to(shape), *tile) for x in inputs],
        outputs,
        epilogue=jit_source("epilogue", *source_of(finish, 1 + len(inputs)), ()),
        results=results,
        grid=math.prod(outputs[0].grid),
    )


def run_ragged(problem: Problem, config: Config, product: Product) -> jax.Array | tuple[jax.Array, ...]:
    from pallas_spec.kernels.gemm.triton.kernel import ragged_k, ragged_rows

    assert product.sizes is not None
    (a, *bs), epilogue, by_rows = product.terms[0], product.epilogue, product.ragged == "rows"
    sizes, valid = checked_sizes(product.sizes.materialize(), product.ragged_extent)
    terms = _term_descs(config, product)
    for x in (*(desc.view for term in terms for desc in term), *epilogue.biases, product.sizes):
        valid &= True if x.valid is None else x.valid
    shape = (*(() if by_rows else sizes.shape), a.shape[0], bs[0].shape[-1])
    results = tuple(Result(shape, dtype) for dtype in epilogue.dtypes)
    outputs = [describe(product, x.view, config.block_m, config.block_n) for x in results]
    rows, position = (product.rows, product.position) if isinstance(product, GatheredProduct) else (None, -1)
    launch = functools.partial(_launch, problem, config, a.dtype, results=results)
    if not by_rows:
        grid = math.prod(outputs[0].grid)
        return launch(
            ragged_k,
            terms[0][0],
            terms[0][1:],
            outputs,
            largest_first(sizes),
            valid,
            rows,
            position,
            grid=grid,
        )
    table = strip_table(sizes, a.shape[0], config.block_m)
    biases = [describe(product, x, config.block_n) for x in epilogue.biases]
    finish = jit_source("epilogue", *source_of(lambda *sums: epilogue.results(*sums[: len(bs)]), 2), ())
    grid = len(table) * outputs[0].grid[-1]
    return launch(ragged_rows, terms, biases, outputs, table, valid, rows, epilogue=finish, grid=grid)
