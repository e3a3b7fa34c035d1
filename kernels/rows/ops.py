"""The records of the row ops, and their gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from pallas_spec import Context, Op, View, view
from pallas_spec.descriptors.view import materialize
from pallas_spec.kernels.rows.mosaic_sm80 import rope as rotary_kernel
from pallas_spec.kernels.rows.mosaic_sm80.kernel import row_kernel
from pallas_spec.kernels.rows.mosaic_sm80.norm import (
    describe_norm,
    describe_norm_gradient,
    norm_gradient_program,
    norm_program,
)
from pallas_spec.kernels.rows.mosaic_sm80.softmax import (
    describe_softmax,
    describe_softmax_gradient,
    softmax_gradient_program,
    softmax_program,
)
from pallas_spec.kernels.rows.problem import row_axes
from pallas_spec.kernels.rows.reference import (
    norm_gradient_reference,
    norm_reference,
    rope_reference,
    softmax_gradient_reference,
    softmax_reference,
)

SUM_NAME = "norm_sum"


def _norm_forward(
    context: Context, x: View, residual: View | None, scale: View | None, offset: View | None
) -> Any:
    normed, total = context.launch(x, residual, scale, offset)
    total = None if total is None else checkpoint_name(total, SUM_NAME)
    return (normed, total), (x if total is None else total, scale)


def _define(name: str, centred: bool) -> Op:
    def bound(fn: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, leading, **options: fn(*args, centred=centred, **options)

    gradient = Op(
        name=f"{name}_norm_backward",
        reference=bound(norm_gradient_reference),
        axes=row_axes(
            "x: ... _width, scale: _width, d_normed: ... _width, d_total: ... _width "
            "-> ... _width, _width, _width"
        ),
        bucketed=("rows",),
        untuned=("leading", "eps"),
        kernels=[
            row_kernel(describe_norm_gradient, bound(norm_gradient_program), ("dx", "d_scale", "d_offset"))
        ],
    )

    def backward(context: Context, saved: Any, cotangents: Any) -> Sequence[Any]:
        sums = tuple(f"d_{name}" for name in ("scale", "offset") if getattr(context.wanted, name))
        dx, d_scale, d_offset = gradient(*saved, *cotangents, sums=sums, **context.options)
        return dx, dx, d_scale, d_offset

    return Op(
        name=name,
        reference=bound(norm_reference),
        axes=row_axes(
            "x: ... _width, residual: ... _width, scale: _width, offset: _width -> ... _width, ... _width"
        ),
        bucketed=("rows",),
        untuned=("leading", "eps"),
        kernels=[row_kernel(describe_norm, bound(norm_program), ("normed", "total"))],
        forward=_norm_forward,
        backward=backward,
    )


RMS_NORM = _define("rms_norm", centred=False)
LAYER_NORM = _define("layer_norm", centred=True)

RESULT_NAME = "softmax_result"


def _softmax_forward(context: Context, x: View) -> tuple[jax.Array, jax.Array]:
    y = checkpoint_name(context.launch(x), RESULT_NAME)
    return y, y


SOFTMAX_BACKWARD = Op(
    name="softmax_backward",
    reference=softmax_gradient_reference,
    axes=row_axes("y: ... _width, dy: ... _width -> ... _width"),
    bucketed=("rows",),
    untuned=("leading",),
    kernels=[row_kernel(describe_softmax_gradient, softmax_gradient_program, "dx")],
    sample=lambda problem, views, rng: (view(softmax_reference(views[0].materialize())), views[1]),
)
SOFTMAX = Op(
    name="softmax",
    reference=softmax_reference,
    axes=row_axes("x: ... _width -> ... _width"),
    bucketed=("rows",),
    untuned=("leading",),
    kernels=[row_kernel(describe_softmax, softmax_program, "y")],
    forward=_softmax_forward,
    backward=lambda context, y, dy: [SOFTMAX_BACKWARD(y, dy, **context.options)],
)


def _rope_forward(context: Context, x: View, positions: View, frequencies: View) -> tuple[Any, Any]:
    return context.launch(x, positions, frequencies), (
        x if context.wanted.positions or context.wanted.frequencies else None,
        positions,
        frequencies,
    )


def _rope_backward(context: Context, saved: Any, dy: jax.Array) -> Sequence[Any]:
    """Rotates back. XLA finds the gradients of learned frequencies or positions."""
    x, *factors = saved
    dx = ROPE(dy, *factors, **{**context.options, "inverse": not context.options["inverse"]})
    if x is None:
        return dx, None, None
    of_factors = lambda *factors: rope_reference(x.materialize(), *factors, **context.options)
    return dx, *jax.vjp(of_factors, *map(materialize, factors))[1](dy)


ROPE = Op(
    name="rope",
    reference=rope_reference,
    axes=row_axes("x: ... heads _width, positions: ..., frequencies: _pairs -> ... heads _width"),
    bucketed=("rows",),
    untuned=("leading", "inverse"),
    kernels=[rotary_kernel.KERNEL],
    forward=_rope_forward,
    backward=_rope_backward,
)
