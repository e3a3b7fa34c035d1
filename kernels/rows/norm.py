"""`rms_norm` and `layer_norm`, which differ in whether rows are centred."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from pallas_spec import Context, Op, View, entry
from pallas_spec.descriptors.view import Operand
from pallas_spec.dtypes import require_floats, wide
from pallas_spec.kernels.rows.mosaic_sm80.kernel import row_kernel
from pallas_spec.kernels.rows.mosaic_sm80.passes import Arrays, Chunk, Rows
from pallas_spec.kernels.rows.problem import RowProblem, leading_dims, present, row_axes

SUM_NAME = "norm_sum"


@entry("eps", "config")
def rms_norm(
    x: Operand,
    scale: Operand | None,
    *,
    eps: float = 1e-6,
    residual: Operand | None = None,
    config: Mapping[str, Any] | None = None,
) -> Any:
    """`x * rsqrt(mean(x ** 2) + eps) * scale` over the last dimension, in float32, rounded to x's dtype.

    Args:
      x: [..., width], an array or a view.
      scale: [width] of any float dtype, or None.
      eps: Added to the mean square.
      residual: Of the shape of `x`. The sum `x + residual` is normed, and `(normed, sum)` returned.
      config: Fields of the kernel's config, in place of the tuned or the modelled choice.
    """
    return _norm(RMS_NORM, x, residual, scale, None, eps, config)


@entry("eps", "config")
def layer_norm(
    x: Operand,
    scale: Operand | None,
    offset: Operand | None,
    *,
    eps: float = 1e-6,
    residual: Operand | None = None,
    config: Mapping[str, Any] | None = None,
) -> Any:
    """`rms_norm` of `x - mean(x)`, plus `offset`, which is [width] or None."""
    return _norm(LAYER_NORM, x, residual, scale, offset, eps, config)


def _norm(op: Op, x: Any, residual: Any, scale: Any, offset: Any, eps: float, config: Any) -> Any:
    require_floats(op.name, x=x, residual=residual, scale=scale, offset=offset)
    if x.ndim == 0:
        raise ValueError(f"{op.name} works over the last dimension, but `x` is a scalar. Pass x[None].")
    for name, parameter in present(scale=scale, offset=offset).items():
        if parameter.shape != x.shape[-1:]:
            raise ValueError(
                f"{op.name}: `{name}` has one value for each of the {x.shape[-1]} columns, but got shape "
                f"{parameter.shape}. Reshape it, or use vmap for one {name} per group."
            )
    if residual is not None and residual.shape != x.shape:
        raise ValueError(
            f"{op.name}: `residual` has the shape of `x`, {x.shape}, but got {residual.shape}. "
            f"Use broadcast_to."
        )
    if not 0 <= eps < math.inf:
        raise ValueError(f"{op.name}: `eps` is finite and not negative, but got {eps}. The default is 1e-6.")
    leading = leading_dims(x, residual)
    normed, total = op(x, residual, scale, offset, eps=float(eps), leading=leading, config=config)
    return normed if residual is None else (normed, total)


def _reference(x: Any, residual: Any, scale: Any, offset: Any, *, eps: float, centred: bool) -> Any:
    total = x if residual is None else x + residual
    values = total.astype(wide(total.dtype))
    if residual is not None:  # XLA may otherwise norm the sum before it is rounded.
        values = lax.reduce_precision(values, jnp.finfo(values.dtype).nexp, jnp.finfo(total.dtype).nmant)
    if centred:
        values -= values.mean(-1, keepdims=True)
    values *= lax.rsqrt(jnp.square(values).mean(-1, keepdims=True) + eps)
    values = values if scale is None else values * jnp.broadcast_to(scale.astype(values.dtype), x.shape)
    values = values if offset is None else values + jnp.broadcast_to(offset.astype(values.dtype), x.shape)
    return values.astype(x.dtype), None if residual is None else total


def _describe(
    x: View, residual: View | None, scale: View | None, offset: View | None, **_: Any
) -> RowProblem:
    inputs = present(x=x, residual=residual)
    total = residual and jnp.promote_types(x.dtype, residual.dtype)
    return RowProblem(
        inputs=inputs,
        outputs=present(normed=x.dtype, total=total),
        parameters=present(scale=scale, offset=offset),
        kept=tuple(inputs),
        live=0.75 + 0.5 * (offset is not None),
        work=7 + 3 * len(present(residual=residual, offset=offset)),
    )


def _deviations(rows: Rows, values: Callable[[Chunk], jax.Array], centred: bool) -> Callable[[Chunk], Any]:
    """The mean takes a sweep of its own: a variance from sums of squares would cancel.

    float32 results would show the mean's rounding, so for those a second sweep takes it out.
    """

    def less_mean(values: Callable[[Chunk], jax.Array]) -> Callable[[Chunk], jax.Array]:
        (mean,) = rows.means(lambda piece: [values(piece)], 1)
        return lambda piece: values(piece) - piece.spread(mean)

    if not centred:
        return values
    deviations = less_mean(values)
    return less_mean(deviations) if rows.cut.job.inputs["x"].dtype == jnp.float32 else deviations


def _program(rows: Rows, *, eps: float, centred: bool) -> None:
    job = rows.cut.job

    def total(piece: Chunk) -> jax.Array:
        if "residual" not in job.inputs:
            return piece["x"]
        # The sum is normed as it is stored, which is what the backward kernel reads.
        return (piece["x"] + piece["residual"]).astype(job.outputs["total"]).astype(jnp.float32)

    deviations = _deviations(rows, total, centred)
    (variance,) = rows.means(lambda piece: [jnp.square(deviations(piece))], 1)
    gain = lax.rsqrt(variance + eps)

    def results(piece: Chunk) -> Arrays:
        normed = _scaled(rows, piece, deviations(piece) * piece.spread(gain))
        return {
            "normed": normed + piece["offset"] if "offset" in job.parameters else normed,
            "total": total(piece),
        }

    rows.write(results)


def _scaled(rows: Rows, piece: Chunk, values: jax.Array) -> jax.Array:
    return values * piece["scale"] if "scale" in rows.cut.job.parameters else values


def _gradient_reference(
    x: Any, scale: Any, d_normed: Any, d_total: Any, *, eps: float, centred: bool, sums: Sequence[str]
) -> Any:
    values = x.astype(wide(x.dtype))
    ones = jnp.ones_like(values, shape=x.shape[-1:])
    norm = lambda x, scale, offset: _reference(x, None, scale, offset, eps=eps, centred=centred)[0]
    pullback = jax.vjp(norm, values, ones if scale is None else scale.astype(ones.dtype), ones)[1]
    dx, d_scale, d_offset = pullback(d_normed.astype(values.dtype))
    dx = dx if d_total is None else dx + d_total
    return (
        dx.astype(x.dtype),
        d_scale if "d_scale" in sums else None,
        d_offset if "d_offset" in sums else None,
    )


def _describe_gradient(
    x: View, scale: View | None, d_normed: View, d_total: View | None, *, sums: Sequence[str], **_: Any
) -> RowProblem:
    return RowProblem(
        inputs=present(x=x, d_normed=d_normed, d_total=d_total),
        outputs={"dx": x.dtype},
        parameters=present(scale=scale),
        column_sums=sums,
        kept=("x", "d_normed"),
        live=2.2,
        work=10 + 5 * len(sums),
    )


def _gradient_program(rows: Rows, *, eps: float, centred: bool, sums: Sequence[str]) -> None:
    """Finds each row's statistics again, which is free beside the memory traffic."""
    deviations = _deviations(rows, lambda piece: piece["x"], centred)

    def terms(piece: Chunk) -> list[jax.Array]:
        deviation, slope = deviations(piece), _scaled(rows, piece, piece["d_normed"])
        return [deviation * deviation, deviation * slope, *[slope] * centred]

    variance, covariance, *mean_slope = rows.means(terms, 2 + centred)
    gain = lax.rsqrt(variance + eps)

    def results(piece: Chunk) -> Arrays:
        unit = deviations(piece) * piece.spread(gain)
        dx = _scaled(rows, piece, piece["d_normed"]) - unit * piece.spread(covariance * gain)
        dx = (dx - piece.spread(*mean_slope) if centred else dx) * piece.spread(gain)
        dx = dx + piece["d_total"] if "d_total" in rows.cut.job.inputs else dx
        return {"dx": dx, "d_scale": piece["d_normed"] * unit, "d_offset": piece["d_normed"]}

    rows.write(results)


def _forward(
    context: Context, x: View, residual: View | None, scale: View | None, offset: View | None
) -> Any:
    normed, total = context.launch(x, residual, scale, offset)
    total = None if total is None else checkpoint_name(total, SUM_NAME)
    return (normed, total), (x if total is None else total, scale)


def _define(name: str, centred: bool) -> Op:
    def bound(fn: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, leading, **options: fn(*args, centred=centred, **options)

    gradient = Op(
        name=f"{name}_backward",
        reference=bound(_gradient_reference),
        axes=row_axes(
            "x: ... _width, scale: _width, d_normed: ... _width, d_total: ... _width "
            "-> ... _width, _width, _width"
        ),
        bucketed=("rows",),
        untuned=("leading", "eps"),
        kernels=[row_kernel(_describe_gradient, bound(_gradient_program), ("dx", "d_scale", "d_offset"))],
    )

    def backward(context: Context, saved: Any, cotangents: Any) -> Sequence[Any]:
        sums = tuple(f"d_{name}" for name in ("scale", "offset") if getattr(context.wanted, name))
        dx, d_scale, d_offset = gradient(*saved, *cotangents, sums=sums, **context.options)
        return dx, dx, d_scale, d_offset

    return Op(
        name=name,
        reference=bound(_reference),
        axes=row_axes(
            "x: ... _width, residual: ... _width, scale: _width, offset: _width -> ... _width, ... _width"
        ),
        bucketed=("rows",),
        untuned=("leading", "eps"),
        kernels=[row_kernel(_describe, bound(_program), ("normed", "total"))],
        forward=_forward,
        backward=backward,
    )


RMS_NORM = _define("rms_norm", centred=False)
LAYER_NORM = _define("layer_norm", centred=True)
