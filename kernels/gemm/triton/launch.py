"""Describes a product's operands in blocks, and launches the any-strides matmul on them."""

import math

import jax

from pallas_spec import Config, Problem, Result, TensorDesc, View, triton_call
from pallas_spec.kernels.common.cost import dot_precision
from pallas_spec.kernels.gemm.problem import Product
from pallas_spec.kernels.gemm.triton.epilogue import source_of
from pallas_spec.triton_bridge.codegen import jit_source


def describe(product: Product, x: View, *block: int) -> TensorDesc:
    """Describes `x`, broadcast over the batch, in blocks of its last dimensions."""
    x = x.broadcast_to((*product.batch, *x.shape[-len(block) :]))
    return TensorDesc(x, (*[None] * len(product.batch), *block), "direct")


def run(problem: Problem, config: Config, product: Product) -> jax.Array | tuple[jax.Array, ...]:
    from pallas_spec.kernels.gemm.triton.kernel import strided_matmul

    ((a, b),), epilogue = product.terms, product.epilogue
    shape, tile = (*product.batch, a.shape[-2], b.shape[-1]), (config.block_m, config.block_n)
    finish, inputs = epilogue.results, epilogue.inputs
    if epilogue.add_to is not None:
        finish, inputs = lambda x, total: [x + total], (epilogue.add_to,)
    results = tuple(Result(shape, dtype) for dtype in epilogue.dtypes)
    outputs = [describe(product, x.view, *tile) for x in results]
    arrays = triton_call(
        strided_matmul,
        describe(product, a, config.block_m, config.block_k),
        describe(product, b, config.block_k, config.block_n),
        None if epilogue.bias is None else describe(product, epilogue.bias, config.block_n),
        [describe(product, x.broadcast_to(shape), *tile) for x in inputs],
        outputs,
        epilogue=jit_source("epilogue", *source_of(finish, 1 + len(inputs)), ()),
        precision=dot_precision(a.dtype, problem.options["precision"]),
        results=results,
        grid=math.prod(outputs[0].grid),
        device=problem.device,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
    )
    return arrays if len(arrays) > 1 else arrays[0]
