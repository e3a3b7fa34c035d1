"""The programs of `softmax`, and the online softmax that the losses share."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_spec import Problem, View
from pallas_spec.kernels.rows.mosaic_sm80.heuristics import RowHeuristics
from pallas_spec.kernels.rows.mosaic_sm80.kernel import row_kernel
from pallas_spec.kernels.rows.mosaic_sm80.passes import Chunk, RowPasses, added
from pallas_spec.kernels.rows.mosaic_sm80.problem import RowProblem
from pallas_spec.kernels.rows.reference import LOWEST, mean_beyond_peak, terms_about_peak
from pallas_spec.kernels.rows.ties import XLA_ROW_WIDTH

COARSE = 2.0**16  # Adding this rounds a term to a multiple of 1/128, and those add up exactly.
SLIGHT = 2.0**-10  # Below this, exp(error) is 1 + error. The error of an infinite difference is NaN.

type Online = tuple[Array, list[Array]]  # Each row's maximum so far, and its `partial_sums` relative to that.


def exponential(x: Array, top: Array, precise: bool, rest: Array | None = None) -> Array:
    """Returns `exp(x + rest - top)`, where `rest` is what rounding took from `x`.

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


def partial_sums(chunk: Chunk, terms: Array) -> list[Array]:
    """Sums each row's terms, which are up to 1. For float32 in two parts, so that a peak rounds none away."""
    if not chunk.rows.is_float32:
        return [chunk.sum(terms)]
    coarse = (terms + COARSE) - COARSE
    return [chunk.sum(coarse), chunk.sum(terms - coarse)]


def _describe(inputs: Mapping[str, View], outputs: Mapping[str, DTypeLike], **costs: Any) -> RowProblem:
    return RowProblem(
        inputs=inputs, outputs=outputs, kept=tuple(inputs), tie_width=XLA_ROW_WIDTH, splittable=True, **costs
    )


def _describe_forward(x: View, **_: object) -> RowProblem:
    precise = x.dtype == jnp.float32
    live, work = (1.1, 31) if precise else (0.6, 13)
    return _describe({"x": x}, {"y": x.dtype}, live=live, work=work, approx_math=not precise)


def is_unsuited(problem: Problem) -> bool:
    """Whether XLA serves this forward call by default on every GPU."""
    return RowHeuristics(problem, _describe_forward).unsuited() is not None


def _probabilities(rows: RowPasses, logits: str) -> Callable[[Chunk], Array]:
    """Finds each row's maximum and sum, and returns a function for the softmax of the input `logits`."""
    precise = rows.is_float32
    raised = lambda top, chunk: jnp.maximum(top, chunk.max(chunk.load(logits)))
    terms = lambda chunk, top: exponential(chunk[logits], chunk.spread(top), precise)

    def relative_to(top: Array, so_far: Online) -> list[Array]:
        before, sums = so_far
        decay = exponential(before, top, precise)
        return [total * decay for total in sums]

    def step(so_far: Online, chunk: Chunk) -> Online:
        top = raised(so_far[0], chunk)
        return top, added(relative_to(top, so_far), partial_sums(chunk, terms(chunk, top)))

    def merge(first: Online, second: Online) -> Online:
        top = jnp.maximum(first[0], second[0])
        return top, added(relative_to(top, first), relative_to(top, second))

    zeros = [rows.full(0)] * (2 if precise else 1)
    if rows.tiling.streamed:
        top, sums = rows.fold(step, (rows.full(LOWEST), zeros), merge)
    else:  # With the maximum found first, both passes take the same exponentials, and those are made once.
        top = rows.fold(raised, rows.full(LOWEST), jnp.maximum)
        add = lambda sums, chunk: added(sums, partial_sums(chunk, terms(chunk, top)))
        sums = rows.fold(add, zeros, added)
    reciprocal = 1 / sum(sums[1:], sums[0])
    return lambda chunk: terms(chunk, top) * chunk.spread(reciprocal)


def _forward(rows: RowPasses, **_: object) -> None:
    y = _probabilities(rows, "x")
    rows.write(lambda chunk: {"y": y(chunk)})


def _describe_backward(y: View, dy: View, from_logits: bool, **_: object) -> RowProblem:
    live, work = (1.25, 26) if from_logits else (0.75, 12)
    approx_math = from_logits and y.dtype != jnp.float32
    return _describe({"y": y, "dy": dy}, {"dx": y.dtype}, live=live, work=work, approx_math=approx_math)


def _backward(rows: RowPasses, *, from_logits: bool, **_: object) -> None:
    y = _probabilities(rows, "y") if from_logits else lambda chunk: chunk["y"]
    # The mean of dy under y, as `first + rest`: at a peak, dy cancels against it and shows its rounding.
    if rows.is_float32:  # The mean, and in another pass its error.
        weighted, mass = rows.sums(lambda chunk: [y(chunk) * chunk["dy"], y(chunk)], 2)
        first = weighted / mass
        rest = rows.sums(lambda chunk: [y(chunk) * (chunk["dy"] - chunk.spread(first))], 1)[0] / mass
    else:
        first, *others = rows.sums(lambda chunk: terms_about_peak(y(chunk), chunk["dy"]), 3)
        rest = mean_beyond_peak(first, *others)
    rows.write(lambda chunk: {"dx": y(chunk) * (chunk["dy"] - chunk.spread(first) - chunk.spread(rest))})


FORWARD = row_kernel(_describe_forward, _forward, "y")
BACKWARD = row_kernel(_describe_backward, _backward, "dx")
