"""The ops of the matrix products: what their kernels compute, and their gradients."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_spec import Context, Op, Problem, View, settings, view
from pallas_spec.descriptors.view import Operand
from pallas_spec.dispatch.remat import ProductOp
from pallas_spec.dispatch.selection import choose
from pallas_spec.dispatch.shardwise import Step, directly
from pallas_spec.dtypes import wide
from pallas_spec.kernels.gemm import ragged_reference, reference
from pallas_spec.kernels.gemm.across import glu_across, matmul_across, ragged_across
from pallas_spec.kernels.gemm.mosaic_sm90.heuristics import mosaic_kernel
from pallas_spec.kernels.gemm.operands import broadcast_dims, is_transposed, unrounded
from pallas_spec.kernels.gemm.problem import Epilogue, Product
from pallas_spec.kernels.gemm.reference import Results
from pallas_spec.kernels.gemm.triton.heuristics import ragged_kernel, strided_kernel

type Gradients = Sequence[Operand | None]

# Up to this width, multiplying again costs less than the 14 bytes an element that saving the derivatives
# and passing over them would move: 4 * width flops, at about 220 flops to the byte on an H100.
RECOMPUTED_WIDTH = 768


def _plain_product(a: Array, b: Array) -> Array:
    """What remat policies take these ops for. The rows of `a` may still be several dimensions."""
    batch = b.ndim - 2
    return a.reshape(*a.shape[:batch], math.prod(a.shape[batch:-1]), a.shape[-1]) @ b


def _batched_op(name: str, axes: str, **fields: Any) -> ProductOp:
    """Makes an op in whose `axes` "..." stands for the leading dimensions of `Layout`."""

    def named(batch_dims: int, **_: Any) -> str:
        return axes.replace("...", " ".join(f"batch{d}" for d in range(batch_dims + 1)))

    return ProductOp(
        name=name, axes=named, like=_plain_product, bucketed=("m",), untuned=("batch_dims",), **fields
    )


def _summed_to(x: View, op: Op, *operands: View | None, **options: Any) -> Array:
    """Runs the op that gives the gradient of `x`, and sums the batch dimensions that `x` broadcasts."""
    summed = broadcast_dims(x, jnp.broadcast_shapes(*(y.shape[:-2] for y in operands if y is not None)))
    product = op(*operands, batch_dims=x.ndim - 3, out_dtype=unrounded(x) if summed else None, **options)
    return product.sum(summed, keepdims=True) if summed else product


def _gradient_of(x: View, left: View, right: View, precision: str | None) -> View:
    """Returns left @ right in the shape and layout of `x`, so that nothing is transposed after."""
    if is_transposed(x):
        return _gradient_of(x.mT, right.mT, left.mT, precision).mT
    operands = left, right, None, None
    return view(_summed_to(x, MATMUL, *operands, activation=None, slope=None, precision=precision))


def _matmul_product(a: View, b: View, bias: View | None, residual: View | None, **options: Any) -> Product:
    plain = bias is None and options["activation"] is None and options["out_dtype"] == "float32"
    whole = residual is not None and residual.dtype == jnp.float32 and residual.is_whole
    if plain and whole and b.shape[-1] % 4 == 0:  # Then it accumulates in the residual's buffer.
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
        da = _gradient_of(a, view(rounded), b.mT, precision) if wanted.a else None
        db = _gradient_of(b, a.mT, view(rounded), precision) if wanted.b else None
        return da, db, None, None

    def of_bias(slope: Array | None, dy: Array) -> Gradients:
        shared = [d for d, n in enumerate(bias.shape[:-1]) if n == 1]  # Here `dy` may be a shard.
        return None, None, inner(slope, dy).sum(-2).sum(shared, keepdims=True), None

    da = db = None
    if wanted.a or wanted.b:
        da, db, _, _ = on_shards(of_factors, (a, b), inner(slope, dy).astype(a.dtype))
    return da, db, on_shards(of_bias, slope, dy)[2] if wanted.bias else None, dy


MATMUL = _batched_op(
    "matmul",
    "a: ... *m k, b: ... k n, bias: ... n, residual: ... *m n -> ... *m n, ... *m n",
    reference=reference.matmul,
    kernels=(strided_kernel(_matmul_product), mosaic_kernel(_matmul_product)),
    forward=_matmul_forward,
    backward=_matmul_backward,
    across=matmul_across,
)


def _glu_product(x: View, w_gate: View, w_up: View, dy: View | None, **options: Any) -> Product:
    """Describes both products as one pass over `x`, with the gate as their epilogue."""
    return Product(((x, w_gate, w_up),), reference.glu_epilogue(x.dtype, dy, fused=True, **options))


def _glu_input_product(d_gate: View, w_gate: View, d_up: View, w_up: View, **options: Any) -> Product:
    return Product(((d_gate, w_gate), (d_up, w_up)), Epilogue.plain(options["out_dtype"] or d_gate.dtype))


def _glu_weights_product(x: View, d_gate: View, d_up: View, **_: Any) -> Product:
    return Product(((x, d_gate, d_up),), Epilogue.plain(x.dtype, x.dtype))


def _recomputes(context: Context, x: View, w_gate: View, w_up: View) -> bool:
    """Whether the backward multiplies again. That saves bytes only in a kernel, as XLA stores products."""
    current = settings.current()
    if x.shape[-1] > RECOMPUTED_WIDTH or current.device is None:
        return False
    batch = jnp.broadcast_shapes(x.shape[:-2], w_gate.shape[:-2])
    dy = view(jax.ShapeDtypeStruct((*batch, x.shape[-2], w_gate.shape[-1]), x.dtype))
    problem = Problem.of(GATE_GRADIENTS, (x, w_gate, w_up, dy), context.options, current.device)
    return choose(problem, None, current).kernel is not None


def _glu_forward(context: Context, x: View, w_gate: View, w_up: View, _: None) -> Any:
    if _recomputes(context, x, w_gate, w_up):
        return GATED.saveable((x, w_gate), context.launch(x, w_gate, w_up, None)), (x, w_gate, w_up, None)
    result, *slopes = GATED.saveable((x, w_gate), context.launch(x, w_gate, w_up, None, slopes=True))
    return result, (x, w_gate, w_up, slopes)


def _glu_backward(
    context: Context, saved: tuple[View, View, View, Results | None], dy: Array, on_shards: Step = directly
) -> Gradients:
    *factors, slopes = saved
    if slopes is None:
        return _glu_products(context, factors, GATE_GRADIENTS(*factors, dy, **context.options), paired=True)
    # Widened, these become one pass that reads dy once. XLA leaves two bare multiplies apart.
    widened = dy.astype(wide(dy.dtype))
    cotangents = tuple((widened * slope).astype(dy.dtype) for slope in slopes)
    return on_shards(functools.partial(_glu_products, context), factors, cotangents)


def _glu_products(
    context: Context, factors: Sequence[View], cotangents: Sequence[Array], paired: bool = False
) -> Gradients:
    """Takes both products' cotangents. If `paired`, one launch may give both weights' gradients."""
    (x, w_gate, w_up), (d_gate, d_up) = factors, map(view, cotangents)
    wanted, precision = context.wanted, context.options["precision"]
    terms = d_gate, w_gate.mT, d_up, w_up.mT
    dx = _summed_to(x, INPUT_GRADIENT, *terms, precision=precision) if wanted.x else None
    like_products = w_gate.shape[:-2] == d_up.shape[:-2] and not any(map(is_transposed, (w_gate, w_up)))
    if paired and wanted.w_gate and wanted.w_up and like_products:
        # A narrow gradient has too few tiles for the SMs, so two at once need half the split-K factor.
        return dx, *WEIGHT_GRADIENTS(x.mT, d_gate, d_up, batch_dims=x.ndim - 3, precision=precision), None
    dw_gate = _gradient_of(w_gate, x.mT, d_gate, precision) if wanted.w_gate else None
    dw_up = _gradient_of(w_up, x.mT, d_up, precision) if wanted.w_up else None
    return dx, dw_gate, dw_up, None


_GLU_AXES = "x: ... *m _k, w_gate: ... _k n, w_up: ... _k n, dy: ... *m n -> ... *m n, ... *m n"
_glu_op = functools.partial(_batched_op, reference=reference.glu, kernels=(mosaic_kernel(_glu_product),))
GATED = _glu_op(
    "gated_linear_unit",
    f"{_GLU_AXES}, ... *m n",
    forward=_glu_forward,
    backward=_glu_backward,
    across=glu_across(MATMUL),
)
GATE_GRADIENTS = _glu_op("gated_linear_unit_backward", _GLU_AXES)
INPUT_GRADIENT = _batched_op(
    "gated_linear_unit_input_gradient",
    "d_gate: ... m k, w_gate: ... k n, d_up: ... m k, w_up: ... k n -> ... m n",
    reference=reference.glu_input_gradient,
    kernels=(mosaic_kernel(_glu_input_product),),
)
WEIGHT_GRADIENTS = _batched_op(
    "gated_linear_unit_weight_gradients",
    "x: ... k m, d_gate: ... m n, d_up: ... m n -> ... k n, ... k n",
    reference=reference.glu_weight_gradients,
    kernels=(mosaic_kernel(_glu_weights_product),),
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
    if is_transposed(rhs):
        return d_lhs, view(RAGGED_OUTER(dy, lhs, sizes, **options)).mT, None
    return d_lhs, RAGGED_OUTER(lhs, dy, sizes, **options), None


def uneven_sizes(rng: np.random.Generator, rows: int, groups: int) -> np.ndarray:
    """Draws sizes that add up to `rows`. As in a trained MoE, the largest is a few times the mean."""
    return rng.multinomial(rows, rng.dirichlet(np.full(groups, 4.0))).astype(np.int32)


def _sample(problem: Problem, views: Sequence[View], rng: np.random.Generator) -> Sequence[View]:
    lhs, rhs, sizes = views
    return lhs, rhs, view(jnp.asarray(uneven_sizes(rng, lhs.shape[0], sizes.size), sizes.dtype))


RAGGED_DOT = ProductOp(
    name="ragged_dot",
    like=lax.ragged_dot,
    inputs=3,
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
    reference=ragged_reference.ragged_outer,
    axes="lhs: @m k, rhs: @m n, sizes: _groups -> _groups k n",
    kernels=(mosaic_kernel(_ragged_outer_product), ragged_kernel(_ragged_outer_product)),
    bucketed=("@m",),
    across=ragged_across,
    sample=_sample,
)
