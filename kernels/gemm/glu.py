"""`gated_linear_unit`: both products share one pass over `x`, and the gate is their epilogue."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_spec import Context, Op, View, entry, view
from pallas_spec.descriptors.view import Operand
from pallas_spec.dispatch.launch import poisoned
from pallas_spec.dtypes import promoted, wide
from pallas_spec.kernels.gemm.activation import Activation, Function, NotFusable, fuse
from pallas_spec.kernels.gemm.dense import gradient_of, matmul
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
from pallas_spec.notes import after_kernel

# Up to this width, multiplying again costs less than the 14 bytes an element that saving the derivatives
# and passing over them would move: 4 * width flops, at about 220 flops to the byte on an H100.
RECOMPUTED_WIDTH = 768


def gated_linear_unit(
    x: Operand,
    w_gate: Operand,
    w_up: Operand,
    *,
    activation: Function = jax.nn.silu,
    precision: Any = None,
    config: Mapping[str, Any] | None = None,
) -> jax.Array:
    """`activation(x @ w_gate) * (x @ w_up)`, computed in float32 and rounded once.

    Args:
      x: [..., k], an array or a view.
      w_gate: [k, n], or with leading dimensions that broadcast as in `jnp.matmul`.
      w_up: Of the same shape. The two may be views of one array.
      activation: Any function. An elementwise one is fused; `ps.explain` says when one is not, and why.
      precision: For float32 operands, in place of `jax.default_matmul_precision`.
      config: Fields of the forward kernel's config, in place of the tuned or the modelled choice.
    """
    if np.shape(w_gate) != np.shape(w_up):
        raise ValueError(
            f"gated_linear_unit: `w_gate` and `w_up` need one shape, but got {view(w_gate).shape} and "
            f"{view(w_up).shape}."
        )
    try:
        fused = fuse(activation, "gated_linear_unit", x, w_gate)
    except NotFusable as reason:
        x, w_gate, w_up = promoted("gated_linear_unit", x=x, w_gate=w_gate, w_up=w_up)
        gate, up = (
            matmul(x, w, out_dtype=wide(x.dtype), precision=precision, config=config) for w in (w_gate, w_up)
        )
        finish = lambda gate, up: (poisoned(activation(gate), [w_gate]) * up).astype(x.dtype)
        return after_kernel(f"the activation, because {reason}", finish)(gate, up)
    return _gated_linear_unit(x, w_gate, w_up, fused, precision, config)


@entry("activation", "precision", "config")
def _gated_linear_unit(
    x: Operand, w_gate: Operand, w_up: Operand, activation: Activation, precision: Any, config: Any
) -> jax.Array:
    x, w_gate, w_up = promoted("gated_linear_unit", x=x, w_gate=w_gate, w_up=w_up)
    layout, precision = Layout.of("gated_linear_unit", x, w_gate), resolved_precision(precision, x.dtype)
    operands = layout.left(x), layout.right(w_gate), layout.right(w_up), None
    options = {"activation": activation, "slopes": False, "precision": precision}
    return GATED(*operands, batch_dims=len(layout.batch), config=config, **options).reshape(layout.shape)


def _axes(results: int, *, batch_dims: int, **_: Any) -> str:
    batch = batch_names(batch_dims)
    return f"x: {batch} *m _k, w_gate: {batch} _k n, w_up: {batch} _k n, dy: {batch} *m n -> " + ", ".join(
        [f"{batch} *m n"] * results
    )


def _epilogue(
    dtype: Any, cotangent: View | None, activation: Activation, slopes: bool, fused: bool
) -> Epilogue:
    """The result; with `slopes` also its derivatives by gate and up; with a cotangent their gradients."""

    def results(gate: jax.Array, up: jax.Array, *scale: jax.Array) -> list[jax.Array]:
        if not (slopes or scale):
            return [activation(gate, slope=False, fused=fused)[0] * up]
        value, slope = activation(gate, slope=True, fused=fused)
        return [slope * up * scale[0], value * scale[0]] if scale else [value * up, slope * up, value]

    inputs, count = ((), 3 if slopes else 1) if cotangent is None else ((cotangent,), 2)
    instructions = activation.instructions(count > 1) + count
    return Epilogue(results, (dtype,) * count, inputs, instructions=instructions)


def _reference(
    x: jax.Array,
    w_gate: jax.Array,
    w_up: jax.Array,
    cotangent: Any,
    *,
    activation: Activation,
    slopes: bool,
    precision: Any,
    **_: Any,
) -> Any:
    epilogue = _epilogue(
        x.dtype, None if cotangent is None else view(cotangent), activation, slopes, fused=False
    )
    results = epilogue.unfused([wide_product(x, w, precision) for w in (w_gate, w_up)])
    return results[0] if len(results) == 1 else tuple(results)


def _describe(
    x: View,
    w_gate: View,
    w_up: View,
    cotangent: View | None,
    *,
    activation: Activation,
    slopes: bool,
    **_: Any,
) -> Product:
    return Product(((x, w_gate, w_up),), _epilogue(x.dtype, cotangent, activation, slopes, fused=True))


def _forward(context: Context, x: View, w_gate: View, w_up: View, _: None) -> tuple[Any, Any]:
    if x.shape[-1] <= RECOMPUTED_WIDTH:
        return context.launch(x, w_gate, w_up, None), (x, w_gate, w_up, None)
    result, *slopes = context.launch(x, w_gate, w_up, None, slopes=True)
    return result, (x, w_gate, w_up, slopes)


def _backward(context: Context, saved: Any, cotangent: jax.Array) -> Sequence[Any]:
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


def _input_reference(
    a: jax.Array, b: jax.Array, c: jax.Array, d: jax.Array, *, out_dtype: Any, precision: Any, **_: Any
) -> jax.Array:
    return jnp.astype(wide_product(a, b, precision) + wide_product(c, d, precision), out_dtype or a.dtype)


def _input_describe(a: View, b: View, c: View, d: View, *, out_dtype: Any, **_: Any) -> Product:
    return Product(((a, b), (c, d)), Epilogue.plain(out_dtype or a.dtype))


def _weight_axes(batch_dims: int, **_: Any) -> str:
    batch = batch_names(batch_dims)
    return f"x: {batch} k m, d_gate: {batch} m n, d_up: {batch} m n -> {batch} k n, {batch} k n"


def _weight_reference(a: jax.Array, *rights: jax.Array, precision: Any, **_: Any) -> tuple[jax.Array, ...]:
    return tuple(wide_product(a, b, precision, a.dtype) for b in rights)


_KERNEL = mosaic_kernel(_describe)
GATED = Op(
    name="gated_linear_unit",
    reference=_reference,
    axes=functools.partial(_axes, 3),
    kernels=(_KERNEL,),
    bucketed=("m",),
    untuned=("batch_dims",),
    forward=_forward,
    backward=_backward,
)
GATE_GRADIENTS = Op(
    name="gated_linear_unit_backward",
    reference=_reference,
    axes=functools.partial(_axes, 2),
    kernels=(_KERNEL,),
    bucketed=("m",),
    untuned=("batch_dims",),
)
INPUT_GRADIENT = Op(
    name="gated_linear_unit_input_gradient",
    reference=_input_reference,
    axes=_input_axes,
    kernels=(mosaic_kernel(_input_describe),),
    bucketed=("m",),
    untuned=("batch_dims",),
)
WEIGHT_GRADIENTS = Op(
    name="gated_linear_unit_weight_gradients",
    reference=_weight_reference,
    axes=_weight_axes,
    kernels=(mosaic_kernel(lambda *term, **_: Product((term,), Epilogue.plain(*[term[0].dtype] * 2))),),
    bucketed=("m",),
    untuned=("batch_dims",),
)
