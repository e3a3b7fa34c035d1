"""The ops of the dense and the grouped product: what their kernels compute, and their gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_spec import Context, Op, Problem, Quantized, View, view
from pallas_spec.descriptors.view import Operand
from pallas_spec.dispatch.remat import ProductOp
from pallas_spec.dispatch.shardwise import Step, directly
from pallas_spec.dtypes import wide
from pallas_spec.kernels.gemm import ragged_reference, reference
from pallas_spec.kernels.gemm.across import matmul_across, ragged_across
from pallas_spec.kernels.gemm.mosaic_sm90.heuristics import mosaic_kernel
from pallas_spec.kernels.gemm.operands import (
    broadcast_dims,
    dequantized,
    is_transposed,
    plain_product,
    unrounded,
)
from pallas_spec.kernels.gemm.problem import Epilogue, Product
from pallas_spec.kernels.gemm.quantized import QuantizableOp
from pallas_spec.kernels.gemm.triton.heuristics import ragged_kernel, strided_kernel

type Gradients = Sequence[Operand | None]


def batched_op(name: str, axes: str | Callable[..., str], **fields: Any) -> ProductOp:
    """Makes an op in whose `axes` "..." stands for the leading dimensions of `Layout`.

    With a `describe` among its fields, it takes quantized factors.
    """

    def named(batch_dims: int, **options: Any) -> str:
        text = axes if isinstance(axes, str) else axes(**options)
        return text.replace("...", " ".join(f"batch{d}" for d in range(batch_dims + 1)))

    return (QuantizableOp if "describe" in fields else ProductOp)(
        name=name,
        lazy_reference=True,
        axes=named,
        like=plain_product,
        bucketed=("m",),
        untuned=("batch_dims",),
        **fields,
    )


def summed_to(x: View, op: Op, *operands: View | None, **options: Any) -> Array:
    """Runs the op that gives the gradient of `x`, and sums the batch dimensions that `x` broadcasts."""
    summed = broadcast_dims(x, jnp.broadcast_shapes(*(y.shape[:-2] for y in operands if y is not None)))
    product = op(*operands, batch_dims=x.ndim - 3, out_dtype=unrounded(x) if summed else None, **options)
    return product.sum(summed, keepdims=True) if summed else product


def gradient_of(x: View, left: View, right: View, precision: str | None) -> View:
    """Returns left @ right in the shape and layout of `x`, so that nothing is transposed after."""
    if is_transposed(x):
        return gradient_of(x.mT, right.mT, left.mT, precision).mT
    operands = left, right, None, None
    return view(summed_to(x, MATMUL, *operands, activation=None, slope=None, precision=precision))


def _matmul_product(a: View, b: View, bias: View | None, residual: View | None, **options: Any) -> Product:
    plain = bias is None and options["activation"] is None and options["out_dtype"] == "float32"
    whole = residual is not None and residual.dtype == jnp.float32 and residual.is_whole
    if plain and whole and isinstance(b, View) and b.shape[-1] % 4 == 0:
        # Then it accumulates in the residual's buffer.
        return Product(((a, b),), Epilogue.plain(jnp.float32, add_to=residual))
    return Product(((a, b),), reference.matmul_epilogue(a.dtype, bias, residual, fused=True, **options))


def _matmul_forward(context: Context, a: View, b: View, bias: View | None, residual: View | None) -> Any:
    """Saves the activation's derivative, which is as large as its input and spares the backward the work."""
    wanted = context.wanted
    if context.options["activation"] is None or not (wanted.a or wanted.b or wanted.bias):
        return MATMUL.saveable((a, b), context.launch(a, b, bias, residual)), (a, b, bias, None)
    dtype = jnp.promote_types(a.dtype, bias.dtype) if bias is not None and wanted.bias else a.dtype
    result, slope = MATMUL.saveable((a, b), context.launch(a, b, bias, residual, slope=dtype.name))
    return result, (a, b, bias, slope)


def _matmul_backward(
    context: Context, saved: tuple[View, View, View, Array | None], dy: Array, on_shards: Step = directly
) -> Gradients:
    (a, b, bias, slope), wanted, precision = saved, context.wanted, context.options["precision"]

    def inner(slope: Array | None, dy: Array) -> Array:
        widened = dy.astype(wide(a.dtype))
        return widened if slope is None else widened * slope

    def of_factors(factors: tuple[View, View], rounded: Array) -> Gradients:
        a, b = factors
        da = gradient_of(a, view(rounded), b.mT, precision) if wanted.a else None
        db = gradient_of(b, a.mT, view(rounded), precision) if wanted.b else None
        return da, db, None, None

    def of_bias(slope: Array | None, dy: Array) -> Gradients:
        shared = [d for d, n in enumerate(bias.shape[:-1]) if n == 1]  # Here `dy` may be a shard.
        return None, None, inner(slope, dy).sum(-2).sum(shared, keepdims=True), None

    da = db = None
    if wanted.a or wanted.b:
        da, db, _, _ = on_shards(of_factors, (a, b), inner(slope, dy).astype(a.dtype))
    return da, db, on_shards(of_bias, slope, dy)[2] if wanted.bias else None, dy


MATMUL = batched_op(
    "matmul",
    "a: ... *m k, b: ... k n, bias: ... n, residual: ... *m n -> ... *m n, ... *m n",
    reference=reference.matmul,
    kernels=(strided_kernel(_matmul_product), mosaic_kernel(_matmul_product)),
    describe=_matmul_product,
    forward=_matmul_forward,
    backward=_matmul_backward,
    across=matmul_across,
)


def _ragged_product(lhs: View, rhs: View, sizes: View, *, out_dtype: str | None, **_: Any) -> Product:
    return Product(((lhs, rhs),), Epilogue.plain(out_dtype or lhs.dtype), sizes=sizes, ragged="rows")


def _ragged_outer_product(lhs: View, rhs: View, sizes: View, *, out_dtype: str | None, **_: Any) -> Product:
    return Product(((lhs.T, rhs),), Epilogue.plain(out_dtype or lhs.dtype), sizes=sizes, ragged="k")


def _ragged_forward(context: Context, *operands: View) -> Any:
    return RAGGED_DOT.saveable(operands, context.launch(*operands)), operands


def _ragged_backward(context: Context, saved: tuple[View, View, View], dy: Array) -> Gradients:
    lhs, rhs, sizes = saved
    dy, options = dy.astype(lhs.dtype), {**context.options, "out_dtype": None}
    d_lhs = RAGGED_DOT(dy, rhs.mT, sizes, **options) if context.wanted.lhs else None
    if not context.wanted.rhs:
        return d_lhs, None, None
    if isinstance(lhs, Quantized):
        lhs = dequantized(lhs, "the weights' gradient contracts its rows")
    if is_transposed(rhs):
        return d_lhs, view(RAGGED_OUTER(dy, lhs, sizes, **options)).mT, None
    return d_lhs, RAGGED_OUTER(lhs, dy, sizes, **options), None


def uneven_sizes(rng: np.random.Generator, rows: int, groups: int) -> np.ndarray:
    """Draws sizes that add up to `rows`. As in a trained MoE, the largest is a few times the mean."""
    return rng.multinomial(rows, rng.dirichlet(np.full(groups, 4.0))).astype(np.int32)


def _sample(problem: Problem, views: Sequence[View], rng: np.random.Generator) -> Sequence[View]:
    lhs, rhs, sizes = views
    return lhs, rhs, view(jnp.asarray(uneven_sizes(rng, lhs.shape[0], sizes.size), sizes.dtype))


RAGGED_DOT = QuantizableOp(
    name="ragged_dot",
    lazy_reference=True,
    like=lax.ragged_dot,
    inputs=3,
    describe=_ragged_product,
    reference=ragged_reference.ragged_dot,
    axes="lhs: @m k, rhs: _groups k n, sizes: _groups -> @m n",
    kernels=(mosaic_kernel(_ragged_product), ragged_kernel(_ragged_product)),
    bucketed=("@m",),
    essential=True,
    forward=_ragged_forward,
    backward=_ragged_backward,
    across=ragged_across,
    sample=_sample,
)
RAGGED_OUTER = Op(
    name="ragged_dot_weight_gradient",
    lazy_reference=True,
    reference=ragged_reference.ragged_outer,
    axes="lhs: @m k, rhs: @m n, sizes: _groups -> _groups k n",
    kernels=(mosaic_kernel(_ragged_outer_product), ragged_kernel(_ragged_outer_product)),
    bucketed=("@m",),
    across=ragged_across,
    sample=_sample,
)
