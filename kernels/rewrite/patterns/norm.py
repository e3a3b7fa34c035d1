"""RMS and layer norms, with the addition of a residual before them."""

import contextlib
import functools
import math
import operator
from typing import Any, NamedTuple

import jax.numpy as jnp

from pallas_spec.kernels.rewrite.graph import op_bits, rounded_dtype
from pallas_spec.kernels.rewrite.match import Declined, Match, Replacement, pattern
from pallas_spec.kernels.rewrite.terms import (
    Dim,
    Mismatch,
    Term,
    arrange,
    expect,
    extent,
    leaves,
    peel,
    reduced,
    scaled,
    squared,
    without,
)
from pallas_spec.kernels.rows import layer_norm, rms_norm

_ROOTS = ("rsqrt", "sqrt", "pow")
_DEPTH = 4  # Of the products between a norm's result and its square root.


class Statistics(NamedTuple):
    """`gain * rsqrt(mean(x²) + eps)` along `over`, or the same of x less its mean."""

    x: Term
    over: Dim
    centred: bool
    eps: float
    gain: float


def _mean(term: Term) -> tuple[float, Term, Dim]:
    """Matches `factor * mean(x)`, and returns the factor, x and its axes."""
    factor, total = scaled(term)
    x, over = reduced(total, exact=True)
    expect(x.has(over))
    return factor * extent(over), x, over


def _is_one(factor: float) -> bool:
    return math.isclose(factor, 1, rel_tol=1e-6)


def _uncentred(term: Term, over: Dim) -> Term | None:
    """Returns x, if `term` is x less its mean along `over`."""
    with contextlib.suppress(Mismatch):
        expect((term := peel(term)).op == "sub")
        x, (factor, again, axes) = term.args(exact=True)[0], _mean(term.args()[1])
        expect(_is_one(factor) and peel(x).key(over) == peel(again).key(axes))
        return x
    return None


def _less_constant(term: Term, op: str) -> tuple[Term, float | None]:
    if term.op == op and any(x.const is not None for x in term.node.args):
        rest, constant = sorted(term.args(), key=lambda x: x.const is not None)
        return rest, constant.const
    return term, None


def _statistics(root: Term) -> Statistics:
    variance, eps = _less_constant(root.args()[0], "add")
    clipped, least = _less_constant(variance, "max")
    variance = clipped if least == 0 else variance
    factor, square, over = _mean(variance.args()[0] if variance.op == "sub" else variance)
    x = squared(peel(square))
    if x is None or factor <= 0 or not over:
        raise Mismatch
    if variance.op == "sub":  # mean(x²) - mean(x)²
        inner, again, axes = _mean(squared(variance.args()[1]) or root)
        expect(_is_one(factor) and _is_one(inner) and x.key(over) == peel(again).key(axes))
        return Statistics(x, over, True, eps or 0.0, 1.0)
    raw, factor = _uncentred(x, over), 1.0 if _is_one(factor) else factor
    return Statistics(peel(raw or x), over, raw is not None, (eps or 0.0) / factor, factor**-0.5)


def _split_at_root(term: Term, depth: int = _DEPTH) -> tuple[Term, int, list[Term]]:
    """Finds a square root among the factors. Returns it, its power, and the other factors."""
    term = peel(term)
    if term.op in _ROOTS and term.const is None:
        power = {"rsqrt": -0.5, "sqrt": 0.5}.get(term.op) or term.node.args[1].const
        expect(power in (0.5, -0.5))
        return term, 1 if power == 0.5 else -1, []
    if term.op == "add" and (inner := _less_constant(term, "add")[0]).op == "sqrt":
        return inner, 0, []
    expect(depth and term.op in ("mul", "div") and term.node.upstream & op_bits(*_ROOTS))
    args = term.args(exact=True)
    for at in (1, 0) if term.op == "mul" else (1,):
        with contextlib.suppress(Mismatch):
            root, power, others = _split_at_root(args[at], depth - 1)
            expect(term.op == "mul" or not others)
            return root, power if term.op == "mul" else -power, [*others, args[1 - at]]
    raise Mismatch


def _split_at_x(factors: list[Term], found: Statistics, depth: int = 2) -> tuple[Term, Dim, list[Term]]:
    """Finds what is normed among the factors. Returns it, its normed axes, and the other factors."""
    for i, factor in enumerate(factors):
        width, others = without(factor.axes, found.x.axes), factors[:i] + factors[i + 1 :]
        x = _uncentred(factor, width) if found.centred else factor
        if x and peel(x).key(width) == found.x.key(found.over):
            return x, width, others
        if depth and factor.op == "mul":
            with contextlib.suppress(Mismatch):
                return _split_at_x([*factor.args(exact=True), *others], found, depth - 1)
    raise Mismatch


def _norm(match: Match, with_residual: bool) -> Replacement:
    product, offset = match.root, None
    if product.op == "add":
        args = product.args(exact=True)
        product, offset = sorted(args, key=lambda x: -extent(x.axes))
    root, power, factors = _split_at_root(product)
    found = _statistics(root)
    x, width, factors = _split_at_x(factors, found)
    scales = [factor for factor in factors if factor.within(width)]
    later = [factor for factor in factors if factor not in scales]  # Such as an adaptive norm's.
    expect(power <= 0 and (offset is None or (found.centred and offset.within(width) and not later)))
    expect(
        match.root.within(x.axes)
        and (not with_residual or (x.op == "add" and x.node.graph is root.node.graph))
    )

    op: Any = layer_norm if found.centred else rms_norm
    match.recognise(op.__name__, root.node, "its variance", "Return the norm alone.")
    match.require(
        power and found.eps >= 0, "epsilon is added outside the square root", "Add it to the variance."
    )
    ends_in_width = lambda y: y.axes[-len(leaves(width)) :] == leaves(width)
    match.require(
        ends_in_width(x) or x.op == "dot_general",  # A product can write either layout.
        "it does not norm the last dimensions, so the kernel would need a transposed copy",
    )
    dtype, used = x.node.dtype, rounded_dtype(match.root.node)
    match.require(
        dtype == used,
        f"it turns {dtype} into {used}, for which the kernel would need one more pass",
        "Give its input and its result one dtype.",
    )
    rows = x.rows(width)
    addends = x.args(exact=True) if with_residual else [x]
    if with_residual:
        expect(all(addend.has(x.axes) and addend.node.dtype == dtype for addend in addends))
        match.results.append(x.node)
        match.details.append("residual")
    inputs = [match.operand(y, [*rows, width], as_view=ends_in_width(y), sliced=True) for y in addends]
    vectors = [match.operand(scale, [width]) for scale in scales]
    shift = match.operand(offset, [width]) if offset else lambda: None
    after = [match.operand(factor, match.root.dims, broadcast=False) for factor in later]

    def replacement() -> list[Any]:
        parts = [vector() for vector in vectors] + [jnp.full(extent(width), found.gain)] * (found.gain != 1)
        parameters = [functools.reduce(operator.mul, parts) if parts else None, shift()][: 1 + found.centred]
        results = op(inputs[0](), *parameters, eps=found.eps, residual=inputs[1]() if with_residual else None)
        normed, *total = results if with_residual else [results]
        normed = functools.reduce(
            operator.mul, (f() for f in after), arrange(normed, [*rows, width], match.root.dims)
        )
        return [normed, *(arrange(y, [*rows, width], x.dims) for y in total)]

    return replacement


@pattern("mul", "div", "add", after=_ROOTS)
def norm_of_a_sum(match: Match) -> Replacement:
    return _norm(match, with_residual=True)


@pattern("mul", "div", "add", after=_ROOTS)
def norm(match: Match) -> Replacement:
    return _norm(match, with_residual=False)


@pattern(*_ROOTS, after=("reduce_sum",))
def other_norm(match: Match) -> Replacement:
    """Only reports it, so that no norm goes unlisted."""
    match.recognise("layer_norm" if _statistics(match.root).centred else "rms_norm", match.root.node, "")
    raise Declined("its rows are not simply divided by their own statistics, as with groups or a floor")
