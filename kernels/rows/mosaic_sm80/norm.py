"""The programs of `rms_norm` and `layer_norm`, which differ in whether rows are centred."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from pallas_spec import View
from pallas_spec.kernels.rows.mosaic_sm80.kernel import row_kernel
from pallas_spec.kernels.rows.mosaic_sm80.passes import Arrays, Chunk, RowPasses
from pallas_spec.kernels.rows.mosaic_sm80.problem import RowProblem, present
from pallas_spec.kernels.rows.ties import XLA_ROW_WIDTH

type Values = Callable[[Chunk], Array]


def _deviations(rows: RowPasses, values: Values, centred: bool) -> Values:
    """Subtracts the mean, found in a pass of its own: a variance from sums of squares would cancel.

    float32 results would show the mean's rounding, so for those a second pass takes it out.
    """

    def less_mean(values: Values) -> Values:
        (mean,) = rows.means(lambda chunk: [values(chunk)], 1)
        return lambda chunk: values(chunk) - chunk.spread(mean)

    if not centred:
        return values
    return less_mean(less_mean(values)) if rows.is_float32 else less_mean(values)


def _rsqrt(x: Array) -> Array:
    """Refines the hardware's `rsqrt` by a Newton step. Its error of up to 2 ulp would scale a whole row."""
    guess = lax.rsqrt(x)
    error = 1 - x * guess * guess  # NaN for 0 and infinity, whose guesses are exact.
    return jnp.where(jnp.abs(error) < 1, guess + 0.5 * guess * error, guess)


def _scaled(chunk: Chunk, values: Array) -> Array:
    return values * chunk["scale"] if "scale" in chunk.rows.problem.parameters else values


def _describe_forward(
    x: View, residual: View | None, scale: View | None, offset: View | None, **_: object
) -> RowProblem:
    inputs = present(x=x, residual=residual)
    total = None if residual is None else jnp.promote_types(x.dtype, residual.dtype)
    return RowProblem(
        inputs=inputs,
        outputs=present(normed=x.dtype, total=total),
        parameters=present(scale=scale, offset=offset),
        kept=tuple(inputs),
        live=0.75 if offset is None else 1.25,
        work=7 + 3 * len(present(residual=residual, offset=offset)),
        tie_width=XLA_ROW_WIDTH if residual is None else 0,
        splittable=True,
    )


def _forward(rows: RowPasses, *, eps: float, centred: bool, **_: object) -> None:
    def total(chunk: Chunk) -> Array:
        if "residual" not in rows.problem.inputs:
            return chunk["x"]
        # The sum is normed as it is stored, which is what the backward kernel reads.
        return (chunk["x"] + chunk["residual"]).astype(rows.problem.outputs["total"]).astype(jnp.float32)

    # Mean and variance.
    deviations = _deviations(rows, total, centred)
    (variance,) = rows.means(lambda chunk: [jnp.square(deviations(chunk))], 1)
    rstd = (_rsqrt if rows.is_float32 else lax.rsqrt)(variance + eps)

    # Normalize, scale and shift.
    @rows.write
    def _results(chunk: Chunk) -> Arrays:
        normed = _scaled(chunk, deviations(chunk) * chunk.spread(rstd))
        normed = normed + chunk["offset"] if "offset" in rows.problem.parameters else normed
        return {"normed": normed, "total": total(chunk)}


def _describe_backward(
    x: View, scale: View | None, d_normed: View, d_total: View | None, sums: Sequence[str], **_: object
) -> RowProblem:
    return RowProblem(
        inputs=present(x=x, d_normed=d_normed, d_total=d_total),
        outputs={"dx": x.dtype},
        parameters=present(scale=scale),
        column_sums=sums,
        kept=("x", "d_normed"),
        live=2.2,
        work=10 + 5 * len(sums),
        splittable=True,
    )


def _backward(rows: RowPasses, *, eps: float, centred: bool, **_: object) -> None:
    # Each row's statistics again, which are free beside the memory traffic.
    deviations = _deviations(rows, lambda chunk: chunk["x"], centred)

    def terms(chunk: Chunk) -> list[Array]:
        deviation, dy = deviations(chunk), _scaled(chunk, chunk["d_normed"])
        return [deviation * deviation, deviation * dy, *([dy] if centred else [])]

    variance, covariance, *mean_dy = rows.means(terms, 3 if centred else 2)
    rstd = _rsqrt(variance + eps)  # The scale's gradient is float32 for any input.

    # dx, and this tile's terms of the parameters' gradients.
    @rows.write
    def _results(chunk: Chunk) -> Arrays:
        unit = deviations(chunk) * chunk.spread(rstd)
        dx = _scaled(chunk, chunk["d_normed"]) - unit * chunk.spread(covariance * rstd)
        dx = (dx - chunk.spread(*mean_dy) if centred else dx) * chunk.spread(rstd)
        dx = dx + chunk["d_total"] if "d_total" in rows.problem.inputs else dx
        return {"dx": dx, "d_scale": chunk["d_normed"] * unit, "d_offset": chunk["d_normed"]}


# Both take `centred`.
forward_kernel = functools.partial(row_kernel, _describe_forward, _forward, "normed", "total")
backward_kernel = functools.partial(row_kernel, _describe_backward, _backward, "dx", "d_scale", "d_offset")
