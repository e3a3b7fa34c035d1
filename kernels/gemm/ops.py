"""The ops of the matrix products: their records, gradients and sharding rules."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_spec import Context, Op, Problem, View, view
from pallas_spec.descriptors.view import Operand, materialize
from pallas_spec.dtypes import wide
from pallas_spec.kernels.gemm.activation import Activation
from pallas_spec.kernels.gemm.mosaic_sm90.heuristics import mosaic_kernel
from pallas_spec.kernels.gemm.operands import (
    batch_names,
    broadcast_dims,
    checked_sizes,
    is_transposed,
    result_dtype,
)
from pallas_spec.kernels.gemm.problem import Epilogue, Product
from pallas_spec.kernels.gemm.reference import (
    finish_matmul,
    glu_epilogue,
    glu_reference,
    input_reference,
    matmul_epilogue,
    matmul_reference,
    outer_reference,
    ragged_reference,
    weight_reference,
)
from pallas_spec.kernels.gemm.triton.launch import strided_kernel
from pallas_spec.notes import after_kernel


def _matmul_axes(batch_dims: int, **_: Any) -> str:
    batch = batch_names(batch_dims)
    return (
        f"a: {batch} *m k, b: {batch} k n, bias: {batch} n, residual: {batch} *m n "
        f"-> {batch} *m n, {batch} *m n"
    )


def _matmul_product(a: View, b: View, bias: View | None, residual: View | None, **options: Any) -> Product:
    accumulating = bias is None and options["activation"] is None and options["out_dtype"] == "float32"
    if (
        accumulating
        and residual
        and residual.dtype == jnp.float32
        and residual.is_whole
        and not b.shape[-1] % 4
    ):
        return Product(((a, b),), Epilogue.plain(jnp.float32, add_to=residual))
    return Product(((a, b),), matmul_epilogue(a.dtype, bias, residual, fused=True, **options))


def _matmul_across(
    launch: Callable[..., Any],
    mesh_axes: Mapping[str, Any],
    a: View,
    b: View,
    bias: Any,
    residual: Any,
    **options: Any,
) -> Any:
    """The contraction is split over devices, so the epilogue has to wait for the sum."""
    linear = {"activation": None, "slope": None, "out_dtype": result_dtype("matmul", wide(a.dtype), a.dtype)}
    total = lax.psum(launch(a, b, None, None, **{**options, **linear}), mesh_axes["k"])
    if bias is not None:  # Here the rows may still be several dimensions.
        bias = bias.reshape(*bias.shape[:-1], *[1] * (total.ndim - bias.ndim - 1), bias.shape[-1])
    finish = lambda total: finish_matmul(total, a.dtype, bias, residual, **options)
    return after_kernel("the epilogue, because devices share the contraction", finish)(total)


def _matmul_forward(
    context: Context, a: View, b: View, bias: View | None, residual: View | None
) -> tuple[Any, Any]:
    """Saves the activation's derivative, which is as large as its input and spares the backward the work."""
    slope = None
    if context.options["activation"] is None or not (
        context.wanted.a or context.wanted.b or context.wanted.bias
    ):
        result = context.launch(a, b, bias, residual)
    else:
        dtype = jnp.promote_types(a.dtype, bias.dtype) if bias and context.wanted.bias else a.dtype
        result, slope = context.launch(a, b, bias, residual, slope=dtype.name)
    return result, (a, b, bias, slope)


def _matmul_backward(context: Context, saved: Any, cotangent: jax.Array) -> Sequence[Any]:
    a, b, bias, slope = saved
    inner = cotangent.astype(wide(a.dtype))
    if slope is not None:
        inner *= slope
    rounded, precision = view(inner.astype(a.dtype)), context.options["precision"]
    return (
        gradient_of(a, rounded, b.mT, precision) if context.wanted.a else None,
        gradient_of(b, a.mT, rounded, precision) if context.wanted.b else None,
        inner.sum(-2).sum(broadcast_dims(bias, inner.shape[:-2]), keepdims=True)
        if context.wanted.bias
        else None,
        cotangent,
    )


def gradient_of(x: View, left: View, right: View, precision: str | None) -> View:
    """left @ right, summed to the shape of `x` and laid out like it, so that nothing is transposed after."""
    if is_transposed(x):
        return gradient_of(x.mT, right.mT, left.mT, precision).mT
    summed = broadcast_dims(x, jnp.broadcast_shapes(left.shape[:-2], right.shape[:-2]))
    out_dtype = result_dtype("matmul", wide(x.dtype), x.dtype) if summed else None
    options: dict[str, Any] = {
        "activation": None,
        "out_dtype": out_dtype,
        "slope": None,
        "precision": precision,
    }
    product = MATMUL(left, right, None, None, batch_dims=x.ndim - 3, **options)
    return view(product.sum(summed, keepdims=True) if summed else product)


MATMUL = Op(
    name="matmul",
    reference=matmul_reference,
    axes=_matmul_axes,
    kernels=(strided_kernel(_matmul_product), mosaic_kernel(_matmul_product)),
    bucketed=("m",),
    untuned=("batch_dims",),
    forward=_matmul_forward,
    backward=_matmul_backward,
    across=_matmul_across,
)

# Up to this width, multiplying again costs less than the 14 bytes an element that saving the derivatives
# and passing over them would move: 4 * width flops, at about 220 flops to the byte on an H100.
RECOMPUTED_WIDTH = 768


def _glu_axes(results: int, *, batch_dims: int, **_: Any) -> str:
    batch = batch_names(batch_dims)
    return f"x: {batch} *m _k, w_gate: {batch} _k n, w_up: {batch} _k n, dy: {batch} *m n -> " + ", ".join(
        [f"{batch} *m n"] * results
    )


def _glu_product(
    x: View,
    w_gate: View,
    w_up: View,
    cotangent: View | None,
    *,
    activation: Activation,
    slopes: bool,
    **_: Any,
) -> Product:
    return Product(((x, w_gate, w_up),), glu_epilogue(x.dtype, cotangent, activation, slopes, fused=True))


def _glu_forward(context: Context, x: View, w_gate: View, w_up: View, _: None) -> tuple[Any, Any]:
    if x.shape[-1] <= RECOMPUTED_WIDTH:
        return context.launch(x, w_gate, w_up, None), (x, w_gate, w_up, None)
    result, *slopes = context.launch(x, w_gate, w_up, None, slopes=True)
    return result, (x, w_gate, w_up, slopes)


def _glu_backward(context: Context, saved: Any, cotangent: jax.Array) -> Sequence[Any]:
    x, w_gate, w_up, slopes = saved
    if slopes is None:
        d_gate, d_up = map(view, GATE_GRADIENTS(x, w_gate, w_up, cotangent, **context.options))
    else:
        # Widened, these become one pass that reads the cotangent once. XLA leaves two bare multiplies apart.
        widened = cotangent.astype(wide(cotangent.dtype))
        d_gate, d_up = (view((widened * slope).astype(cotangent.dtype)) for slope in slopes)
    precision, dx = context.options["precision"], None
    if context.wanted.x:
        summed = broadcast_dims(x, cotangent.shape[:-2])
        out_dtype = result_dtype("gated_linear_unit", wide(x.dtype), x.dtype) if summed else None
        dx = INPUT_GRADIENT(
            d_gate, w_gate.mT, d_up, w_up.mT, batch_dims=x.ndim - 3, out_dtype=out_dtype, precision=precision
        )
        dx = dx.sum(summed, keepdims=True) if summed else dx
    like_products = w_gate.shape[:-2] == cotangent.shape[:-2] and not any(map(is_transposed, (w_gate, w_up)))
    if slopes is None and context.wanted.w_gate and context.wanted.w_up and like_products:
        # A narrow gradient has too few tiles for the SMs, so two at once need half as many splits.
        return dx, *WEIGHT_GRADIENTS(x.mT, d_gate, d_up, batch_dims=x.ndim - 3, precision=precision), None
    return (
        dx,
        gradient_of(w_gate, x.mT, d_gate, precision) if context.wanted.w_gate else None,
        gradient_of(w_up, x.mT, d_up, precision) if context.wanted.w_up else None,
        None,
    )


def _input_axes(batch_dims: int, **_: Any) -> str:
    batch = batch_names(batch_dims)
    return f"d_gate: {batch} m k, w_gate: {batch} k n, d_up: {batch} m k, w_up: {batch} k n -> {batch} m n"


def _input_describe(a: View, b: View, c: View, d: View, *, out_dtype: Any, **_: Any) -> Product:
    return Product(((a, b), (c, d)), Epilogue.plain(out_dtype or a.dtype))


def _weight_axes(batch_dims: int, **_: Any) -> str:
    batch = batch_names(batch_dims)
    return f"x: {batch} k m, d_gate: {batch} m n, d_up: {batch} m n -> {batch} k n, {batch} k n"


_KERNEL = mosaic_kernel(_glu_product)
GATED = Op(
    name="gated_linear_unit",
    reference=glu_reference,
    axes=functools.partial(_glu_axes, 3),
    kernels=(_KERNEL,),
    bucketed=("m",),
    untuned=("batch_dims",),
    forward=_glu_forward,
    backward=_glu_backward,
)
GATE_GRADIENTS = Op(
    name="gated_linear_unit_backward",
    reference=glu_reference,
    axes=functools.partial(_glu_axes, 2),
    kernels=(_KERNEL,),
    bucketed=("m",),
    untuned=("batch_dims",),
)
INPUT_GRADIENT = Op(
    name="gated_linear_unit_input_gradient",
    reference=input_reference,
    axes=_input_axes,
    kernels=(mosaic_kernel(_input_describe),),
    bucketed=("m",),
    untuned=("batch_dims",),
)
WEIGHT_GRADIENTS = Op(
    name="gated_linear_unit_weight_gradients",
    reference=weight_reference,
    axes=_weight_axes,
    kernels=(mosaic_kernel(lambda *term, **_: Product((term,), Epilogue.plain(*[term[0].dtype] * 2))),),
    bucketed=("m",),
    untuned=("batch_dims",),
)


def _ragged_product(lhs: View, rhs: View, sizes: View, *, out_dtype: Any, **_: Any) -> Product:
    return Product(((lhs, rhs),), Epilogue.plain(out_dtype or lhs.dtype), sizes=sizes, ragged="rows")


def _outer_describe(lhs: View, rhs: View, sizes: View, *, out_dtype: Any, **_: Any) -> Product:
    return Product(((lhs.T, rhs),), Epilogue.plain(out_dtype or lhs.dtype), sizes=sizes, ragged="k")


def _ragged_across(
    summed: str,
    launch: Callable[..., Any],
    mesh_axes: Mapping[str, Any],
    lhs: View,
    rhs: View,
    sizes: Operand,
    **options: Any,
) -> jax.Array:
    """A shard of the rows takes its part of each group. Shards of `summed` add up in float32."""
    if over := mesh_axes.get("@m"):
        rows = lhs.shape[0]
        whole, valid = checked_sizes(materialize(sizes), rows * lax.axis_size(over))
        stops = jnp.clip(jnp.cumsum(whole) - lax.axis_index(over) * rows, 0, rows)
        sizes = jnp.where(valid, jnp.diff(stops, prepend=0), -1)
    if summed not in mesh_axes:
        return launch(lhs, rhs, sizes, **options)
    unrounded = {**options, "out_dtype": result_dtype("ragged_dot", wide(lhs.dtype), lhs.dtype)}
    total = lax.psum(launch(lhs, rhs, sizes, **unrounded), mesh_axes[summed])
    return total.astype(options["out_dtype"] or lhs.dtype)


def _ragged_backward(context: Context, saved: Any, cotangent: jax.Array) -> Sequence[Any]:
    lhs, rhs, sizes = saved
    cotangent, options = cotangent.astype(lhs.dtype), {**context.options, "out_dtype": None}
    d_lhs = RAGGED_DOT(cotangent, rhs.mT, sizes, **options) if context.wanted.lhs else None
    if not context.wanted.rhs:
        return d_lhs, None, None
    if is_transposed(rhs):
        return d_lhs, view(RAGGED_OUTER(cotangent, lhs, sizes, **options)).mT, None
    return d_lhs, RAGGED_OUTER(lhs, cotangent, sizes, **options), None


def uneven_sizes(rng: np.random.Generator, rows: int, groups: int) -> np.ndarray:
    """Sizes that add up to `rows`, spread as a trained router's are: the largest is a few times the mean."""
    return rng.multinomial(rows, rng.dirichlet(np.full(groups, 4.0))).astype(np.int32)


def _sample(problem: Problem, views: Sequence[View], rng: np.random.Generator) -> Sequence[Any]:
    lhs, rhs, sizes = views
    return lhs, rhs, view(jnp.asarray(uneven_sizes(rng, lhs.shape[0], sizes.size), sizes.dtype))


RAGGED_DOT = Op(
    name="ragged_dot",
    reference=ragged_reference,
    axes="lhs: @m k, rhs: _groups k n, sizes: _groups -> @m n",
    kernels=(mosaic_kernel(_ragged_product),),
    bucketed=("@m",),
    backward=_ragged_backward,
    across=functools.partial(_ragged_across, "k"),
    sample=_sample,
)
RAGGED_OUTER = Op(
    name="ragged_dot_weight_gradient",
    reference=outer_reference,
    axes="lhs: @m k, rhs: @m n, sizes: _groups -> _groups k n",
    kernels=(mosaic_kernel(_outer_describe),),
    bucketed=("@m",),
    across=functools.partial(_ragged_across, "@m"),
    sample=_sample,
)
