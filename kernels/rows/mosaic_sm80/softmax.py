"""`softmax`, and the exponentials that the losses share."""

import operator
from typing import Any

import jax
import jax.numpy as jnp

from pallas_spec import View
from pallas_spec.kernels.rows.mosaic_sm80.passes import Chunk, Rows
from pallas_spec.kernels.rows.problem import RowProblem

LOWEST = float(jnp.finfo(jnp.float32).min)  # Finite, so that a piece that is all -inf gives 0 and not NaN.
COARSE = 2.0**16  # Adding this rounds a term to a multiple of 1/128, and those add up exactly.
SLIGHT = 2.0**-10  # Below this, exp(error) is 1 + error. The error of an infinite difference is NaN.


def exponential(x: jax.Array, top: jax.Array, precise: bool, rest: jax.Array | None = None) -> jax.Array:
    """`exp(x + rest - top)`, where `rest` is what rounding took from `x`.

    At a difference of 16, its own rounding costs 8 ulp. If `precise`, Knuth's two-sum recovers that.
    """
    difference = x - top
    result = jnp.exp(difference)
    if not precise:
        return result
    taken = difference - x
    error = (x - (difference - taken)) - (top + taken)
    error = error if rest is None else error + rest
    return result + result * jnp.where(jnp.abs(error) < SLIGHT, error, 0.0)


def partial_sums(piece: Chunk, terms: jax.Array, precise: bool) -> list[jax.Array]:
    """Each row's sum of terms up to 1. If `precise` it has two parts, so that a peak rounds nothing away."""
    if not precise:
        return [piece.sum(terms)]
    coarse = (terms + COARSE) - COARSE
    return [piece.sum(coarse), piece.sum(terms - coarse)]


def is_precise(rows: Rows) -> bool:
    """Whether the input is float32, whose results show roundings that 16 bits hide."""
    return rows.cut.job.read_bytes == 4


def describe_softmax(x: View, **_: Any) -> RowProblem:
    precise = x.dtype == jnp.float32
    return RowProblem(
        inputs={"x": x},
        outputs={"y": x.dtype},
        kept=("x",),
        live=0.6 + 0.5 * precise,
        work=13 + 18 * precise,
        approx_math=not precise,
    )


def softmax_program(rows: Rows, **_: Any) -> None:
    precise = is_precise(rows)
    raised = lambda top, piece: jnp.maximum(top, piece.max(piece.load("x")))
    terms = lambda piece, top: exponential(piece["x"], piece.spread(top), precise)

    def step(so_far: tuple[Any, Any], piece: Chunk) -> tuple[Any, Any]:
        before, sums = so_far
        top = raised(before, piece)
        decay, added = exponential(before, top, precise), partial_sums(piece, terms(piece, top), precise)
        return top, [old * decay + new for old, new in zip(sums, added)]

    def add(sums: list[jax.Array], piece: Chunk) -> list[jax.Array]:
        return list(map(operator.add, sums, partial_sums(piece, terms(piece, top), precise)))

    zeros = [rows.full(0)] * (1 + precise)
    if rows.cut.streamed:
        top, sums = rows.fold(step, (rows.full(LOWEST), zeros))
    else:  # With the maximum found first, both sweeps take the same exponentials, and those are made once.
        top = rows.fold(raised, rows.full(LOWEST))
        sums = rows.fold(add, zeros)
    share = 1 / sum(sums[1:], sums[0])
    rows.write(lambda piece: {"y": terms(piece, top) * piece.spread(share)})


def describe_softmax_gradient(y: View, dy: View, **_: Any) -> RowProblem:
    return RowProblem(
        inputs={"y": y, "dy": dy}, outputs={"dx": y.dtype}, kept=("y", "dy"), live=0.75, work=12
    )


def softmax_gradient_program(rows: Rows, **_: Any) -> None:
    """The rounded probabilities do not sum to 1. Dividing by their sum keeps a peak's gradient accurate."""
    weighted, mass = rows.means(lambda piece: [piece["y"] * piece["dy"], piece["y"]], 2)
    mean = weighted / mass
    centred = lambda piece: piece["dy"] - piece.spread(mean)
    if rows.cut.job.outputs["dx"] != jnp.float32:
        rows.write(lambda piece: {"dx": piece["y"] * centred(piece)})
        return
    # At a peak dy cancels against the mean, whose rounding float32 would show. Another sweep measures it.
    error = rows.means(lambda piece: [piece["y"] * centred(piece)], 1)[0] / mass
    rows.write(lambda piece: {"dx": piece["y"] * (centred(piece) - piece.spread(error))})
