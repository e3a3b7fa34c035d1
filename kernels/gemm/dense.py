"""`matmul`, with bias, activation and residual in its epilogue."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_spec import Context, Op, View, entry, view
from pallas_spec.descriptors.view import Operand, materialize
from pallas_spec.dispatch.launch import poisoned
from pallas_spec.dtypes import common_dtype, promoted, require_floats, wide
from pallas_spec.kernels.gemm.activation import Activation, Function, NotFusable, fuse
from pallas_spec.kernels.gemm.mosaic_sm90.heuristics import mosaic_kernel
from pallas_spec.kernels.gemm.operands import (
    Layout,
    batch_names,
    broadcast_dims,
    is_transposed,
    resolved_precision,
    result_dtype,
    wide_product,
)
from pallas_spec.kernels.gemm.problem import Epilogue, Product
from pallas_spec.kernels.gemm.triton.launch import strided_kernel
from pallas_spec.notes import after_kernel
from pallas_spec.settings import standard_promotion


def matmul(
    a: Operand,
    b: Operand,
    *,
    bias: Operand | None = None,
    activation: Function | None = None,
    residual: Operand | None = None,
    out_dtype: Any = None,
    precision: Any = None,
    config: Mapping[str, Any] | None = None,
) -> jax.Array:
    """`activation(a @ b + bias) + residual`, computed in float32 and rounded once.

    Args:
      a: [..., m, k] or [k], an array or a view.
      b: [..., k, n] or [k]. Dtypes are promoted and leading dimensions broadcast, as in `jnp.matmul`.
      bias: [n].
      activation: Any function. An elementwise one is fused; `ps.explain` says when one is not, and why.
      residual: Broadcasts to the result.
      out_dtype: That of the operands by default.
      precision: For float32 operands, in place of `jax.default_matmul_precision`.
      config: Fields of the kernel's config, in place of the tuned or the modelled choice.
    """
    static: dict[str, Any] = {"precision": precision, "config": config}
    try:
        fused = None if activation is None else fuse(activation, "matmul", a, b)
    except NotFusable as reason:
        dtype = common_dtype(a, b)
        linear = _matmul(a, b, bias, None, None, wide(dtype), **static)
        _check_residual(residual, linear.shape)
        out_dtype = result_dtype("matmul", out_dtype, dtype)

        def finish(x: jax.Array) -> jax.Array:
            assert activation is not None
            x = poisoned(activation(x), (a, b, bias))  # The activation may drop NaN.
            with standard_promotion():
                return (x if residual is None else x + materialize(residual)).astype(out_dtype or dtype)

        return after_kernel(f"the activation, because {reason}", finish)(linear)
    return _matmul(a, b, bias, residual, fused, out_dtype, **static)


@entry("activation", "out_dtype", "precision", "config")
def _matmul(
    a: Operand,
    b: Operand,
    bias: Any,
    residual: Any,
    activation: Any,
    out_dtype: Any,
    precision: Any,
    config: Any,
) -> jax.Array:
    a, b = promoted("matmul", a=a, b=b)
    require_floats("matmul", bias=bias)
    layout = Layout.of("matmul", a, b)
    _check_residual(residual, layout.shape)
    if bias is not None and bias.shape != (layout.columns,):
        raise ValueError(
            f"matmul: `bias` has one value for each of the {layout.columns} columns, but got shape "
            f"{bias.shape}. Pass anything else as `residual`, which is added after the activation."
        )
    out_dtype, precision = result_dtype("matmul", out_dtype, a.dtype), resolved_precision(precision, a.dtype)
    if bias is not None:
        bias = view(bias).reshape(*[1] * (len(layout.batch) + 1), layout.columns)
    if residual is not None:
        residual = layout.like_result(view(residual))
    options = {"activation": activation, "out_dtype": out_dtype, "slope": None, "precision": precision}
    operands = layout.left(a), layout.right(b), bias, residual
    return MATMUL(*operands, batch_dims=len(layout.batch), config=config, **options).reshape(layout.shape)


def _check_residual(residual: Operand | None, shape: tuple[int, ...]) -> None:
    require_floats("matmul", residual=residual)
    if residual is None:
        return
    extents = zip(residual.shape[::-1], shape[::-1], strict=False)
    if residual.ndim > len(shape) or any(have not in (1, want) for have, want in extents):
        raise ValueError(
            f"matmul: `residual` must broadcast to the result's shape {shape}, but got {residual.shape}."
        )


def _axes(batch_dims: int, **_: Any) -> str:
    batch = batch_names(batch_dims)
    return (
        f"a: {batch} *m k, b: {batch} k n, bias: {batch} n, residual: {batch} *m n "
        f"-> {batch} *m n, {batch} *m n"
    )


def _epilogue(
    dtype: Any,
    bias: View | None,
    residual: View | None,
    *,
    activation: Activation | None,
    out_dtype: str | None,
    slope: str | None,
    fused: bool,
    **_: Any,
) -> Epilogue:
    """With `slope`, the activation's derivative is a second result, of that dtype."""

    def results(x: jax.Array, *residual: jax.Array) -> list[jax.Array]:
        value, *rest = activation(x, slope=slope is not None, fused=fused) if activation else (x,)
        return [value + residual[0] if residual else value, *rest]

    dtypes = (out_dtype or dtype, slope) if slope else (out_dtype or dtype,)
    instructions = activation.instructions(slope is not None) if activation else 0
    return Epilogue(results, dtypes, (residual,) if residual else (), bias, instructions=instructions)


def _finished(product: jax.Array, dtype: Any, bias: Any, residual: Any, **options: Any) -> Any:
    bias, residual = (None if x is None else view(x) for x in (bias, residual))
    results = _epilogue(dtype, bias, residual, fused=False, **options).unfused([product])
    return tuple(results) if options["slope"] else results[0]


def _reference(a: jax.Array, b: jax.Array, bias: Any, residual: Any, **options: Any) -> Any:
    plain = bias is None and residual is None and options["activation"] is None
    product = wide_product(a, b, options["precision"], (options["out_dtype"] or a.dtype) if plain else None)
    return _finished(product, a.dtype, bias, residual, **options)


def _describe(a: View, b: View, bias: View | None, residual: View | None, **options: Any) -> Product:
    accumulating = bias is None and options["activation"] is None and options["out_dtype"] == "float32"
    if (
        accumulating
        and residual
        and residual.dtype == jnp.float32
        and residual.is_whole
        and not b.shape[-1] % 4
    ):
        return Product(((a, b),), Epilogue.plain(jnp.float32, add_to=residual))
    return Product(((a, b),), _epilogue(a.dtype, bias, residual, fused=True, **options))


def _across(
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
    finish = lambda total: _finished(total, a.dtype, bias, residual, **options)
    return after_kernel("the epilogue, because devices share the contraction", finish)(total)


def _forward(context: Context, a: View, b: View, bias: View | None, residual: View | None) -> tuple[Any, Any]:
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


def _backward(context: Context, saved: Any, cotangent: jax.Array) -> Sequence[Any]:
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
    reference=_reference,
    axes=_axes,
    kernels=(strided_kernel(_describe), mosaic_kernel(_describe)),
    bucketed=("m",),
    untuned=("batch_dims",),
    forward=_forward,
    backward=_backward,
    across=_across,
)
