"""Describes a product's operands in blocks, and launches a Triton kernel on them."""

import math
from typing import Any

import jax

from pallas_spec import Config, Problem, Result, TensorDesc, View, triton_call
from pallas_spec.kernels.common.cost import dot_precision
from pallas_spec.kernels.gemm.groups import largest_first, strip_table
from pallas_spec.kernels.gemm.operands import checked_sizes
from pallas_spec.kernels.gemm.problem import Product
from pallas_spec.kernels.gemm.triton.epilogue import source_of
from pallas_spec.triton_bridge.codegen import jit_source


def describe(product: Product, x: View, *block: int) -> TensorDesc:
    """Describes `x` in blocks of its last dimensions. A dense product broadcasts it over the batch."""
    if product.ragged is None:
        x = x.broadcast_to((*product.batch, *x.shape[-len(block) :]))
    return TensorDesc(x, (*[None] * (x.ndim - len(block)), *block), "direct")


def _launch(kernel: Any, problem: Problem, config: Config, product: Product, *args: Any, **more: Any) -> Any:
    ((a, b),) = product.terms
    return triton_call(
        kernel,
        describe(product, a, config.block_m, config.block_k),
        describe(product, b, config.block_k, config.block_n),
        *args,
        precision=dot_precision(a.dtype, problem.options["precision"]),
        device=problem.device,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        **more,
    )


def run_dense(problem: Problem, config: Config, product: Product) -> jax.Array | tuple[jax.Array, ...]:
    from pallas_spec.kernels.gemm.triton.kernel import strided_matmul

    ((a, b),), epilogue = product.terms, product.epilogue
    shape, tile = (*product.batch, a.shape[-2], b.shape[-1]), (config.block_m, config.block_n)
    finish, inputs = epilogue.results, epilogue.inputs
    if epilogue.add_to is not None:
        finish, inputs = lambda x, total: [x + total], (epilogue.add_to,)
    results = tuple(Result(shape, dtype) for dtype in epilogue.dtypes)
    outputs = [describe(product, x.view, *tile) for x in results]
    arrays = _launch(
        strided_matmul,
        problem,
        config,
        product,
        None if epilogue.bias is None else describe(product, epilogue.bias, config.block_n),
        [describe(product, x.broadcast_to(shape), *tile) for x in inputs],
        outputs,
        epilogue=jit_source("epilogue", *source_of(finish, 1 + len(inputs)), ()),
        results=results,
        grid=math.prod(outputs[0].grid),
    )
    return arrays if len(arrays) > 1 else arrays[0]


def run_ragged(problem: Problem, config: Config, product: Product) -> jax.Array:
    from pallas_spec.kernels.gemm.triton.kernel import ragged_k, ragged_rows

    assert product.sizes is not None
    ((a, b),), by_rows = product.terms, product.ragged == "rows"
    sizes, valid = checked_sizes(product.sizes.materialize(), product.ragged_extent)
    for x in (a, b, product.sizes):
        valid &= True if x.valid is None else x.valid
    result = Result((*(() if by_rows else sizes.shape), a.shape[0], b.shape[-1]), *product.epilogue.dtypes)
    out = describe(product, result.view, config.block_m, config.block_n)
    if by_rows:
        kernel, table = ragged_rows, strip_table(sizes, a.shape[0], config.block_m)
        grid = len(table) * out.grid[-1]
    else:
        kernel, table, grid = ragged_k, largest_first(sizes), math.prod(out.grid)
    return _launch(kernel, problem, config, product, out, table, valid, results=result, grid=grid)
