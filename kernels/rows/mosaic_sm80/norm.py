"""`rms_norm` and `layer_norm`, which differ in whether rows are centred."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_spec import View
from pallas_spec.kernels.rows.mosaic_sm80.passes import Arrays, Chunk, Rows
from pallas_spec.kernels.rows.problem import RowProblem, present


def describe_norm(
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


def norm_program(rows: Rows, *, eps: float, centred: bool) -> None:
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


def describe_norm_gradient(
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


def norm_gradient_program(rows: Rows, *, eps: float, centred: bool, sums: Sequence[str]) -> None:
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
