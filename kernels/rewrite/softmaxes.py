"""Recognises a softmax, and what stands between attention's two products."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from pallas_spec.kernels.rewrite.graph import POINTWISE, Node, op_bits
from pallas_spec.kernels.rewrite.loss_forms import LSE, ROW, LossReader
from pallas_spec.kernels.rewrite.masks import Condition, additive, conditions
from pallas_spec.kernels.rewrite.match import Match
from pallas_spec.kernels.rewrite.terms import (
    Dim,
    Mismatch,
    Term,
    expect,
    extent,
    leaves,
    peel,
    reduced,
    scaled,
    unsliced,
)


def zeroed(term: Term) -> tuple[float, Term, list[Condition]]:
    """Splits `factor * where(mask, x, 0)`, or the same as a product, into the factor, x and the mask."""
    factor, term = scaled(term)
    args = term.args() if term.op in ("select_n", "mul") else []
    for x, other in (args, args[::-1]) if term.op == "mul" else ():
        gain, mask = scaled(other)
        if mask.node.is_binary:
            return factor * gain, x, conditions(mask)
    for i, case in enumerate(args[1:] if len(args) == 3 else ()):
        if case.const == 0:
            return factor, args[2 - i], conditions(args[0], i == 0)
    return factor, term, []


def unshifted(term: Term, over: Dim) -> Term:
    """Drops a maximum or a logsumexp that is subtracted from whole rows. A softmax cancels it."""
    while term.op == "sub" and (shift := term.args()[1]).lacks(over):
        if not (op_bits(shift.op) | shift.node.upstream) & op_bits("reduce_max", "log"):
            break  # It may be a mask, whose rounding matters.
        term = term.args()[0]
    return term


class Softmax(NamedTuple):
    """`summed` is a mask on the terms of its denominator, and `sinks` are logits that only count there."""

    logits: Term
    exp: Node
    summed: Sequence[Condition] = ()
    sinks: Term | None = None


def softmax(term: Term, over: Dim, total: Term | None = None) -> Softmax:
    """Matches a softmax along `over`. If `total` is given, `term` is only the numerator."""
    if total is None and term.op == "slice":
        return _without_last_column(term, over)
    if total is None and term.op == "exp":
        return _exp_of_log_softmax(term, over)
    if total is None:
        term, total = quotient(term)
    expect(term.op == "exp" and term.has(over))
    masked, summed = reduced(total)
    factor, addend, mask = zeroed(masked)
    expect(factor == 1 and addend.key(summed) == term.key(over))
    if mask:  # It is read again under the numerator's labels, so that it compares with the other masks.
        expect(term.node in masked.node.args and term.node.shape == masked.node.shape)
        mask = zeroed(Term(masked.node, term.dims))[2]
    return Softmax(unshifted(term.args()[0], over), term.node, mask)


def _without_last_column(term: Term, over: Dim) -> Softmax:
    """Matches `softmax(concatenate([logits, sinks]))[..., :-1]`."""
    whole, cuts = unsliced(term)
    expect(len(cuts) == 1 and leaves(cuts[0].part) == leaves(over))
    expect(cuts[0].index == slice(0, extent(cuts[0].whole) - 1, 1))
    found = softmax(whole, cuts[0].whole)
    joined = found.logits
    expect(joined.op == "concatenate" and len(joined.node.args) == 2 and not found.summed)
    at = joined.node.params["dimension"]
    expect(leaves(joined.dims[at]) == leaves(cuts[0].whole) and joined.node.args[1].shape[at] == 1)
    parts = zip(joined.node.args, (over, ()))
    logits, sinks = (peel(Term(x, [*joined.dims[:at], dim, *joined.dims[at + 1 :]])) for x, dim in parts)
    return Softmax(logits, found.exp, sinks=sinks)


def quotient(term: Term) -> tuple[Term, Term]:
    """Matches `a / b`, also as a product with the reciprocal."""
    expect(term.op in ("div", "mul"))
    a, b = term.args()
    if term.op == "div":
        return a, b
    for x, inverse in ((a, b), (b, a)):
        if divisor := _inverted(inverse):
            return x, divisor
    raise Mismatch


def _inverted(term: Term) -> Term | None:
    """Returns x, if `term` is its reciprocal."""
    if term.op == "integer_pow" and term.node.params["y"] == -1:
        return term.args()[0]
    return term.args()[1] if term.op == "div" and term.node.args[0].const == 1 else None


def _exp_of_log_softmax(term: Term, over: Dim) -> Softmax:
    reader = LossReader()
    expect(reader.form(term.args()[0], over) == {ROW: 1, LSE: -1})
    return Softmax(reader.logits, reader.exps[0])


def is_hiding(fill: float, dtype: jnp.dtype) -> bool:
    """Whether scores that could rival this fill would have lost their units digit to rounding."""
    return -fill >= max(2**15, 2 / float(jnp.finfo(dtype).eps))


class Where(NamedTuple):
    """Logits are `fill` where one of the conditions fails."""

    conditions: Sequence[Condition]
    fill: float
    hides: bool


class Bias(NamedTuple):
    """`depth` counts the `Where`s that are applied after it."""

    term: Term
    factor: float
    depth: int
    dtype: jnp.dtype


@dataclasses.dataclass
class Logits:
    """`soft_cap * tanh(scale * factor * product / soft_cap)`, plus biases and under masks."""

    product: Term
    scale: float = 1.0
    soft_cap: float | None = None
    factor: tuple[Term, str] | None = None  # Known only at run time, with "mul" or "div".
    biases: list[Bias] = dataclasses.field(default_factory=list)
    wheres: list[Where] = dataclasses.field(default_factory=list)

    @classmethod
    def read(cls, match: Match, term: Term, keys: Dim) -> "Logits":
        """Walks from a softmax's operand back to the product."""
        self = cls(term)
        while True:
            factor, self.product = scaled(self.product)
            self.scale *= factor
            if self.product.op == "dot_general":
                return self
            op, before = self.product.op, self.product
            with contextlib.suppress(Mismatch):
                self._step(keys)
            match.require(
                self.product is not before,
                f"`{op}` stands between the scores and the softmax",
                "The kernel takes a scale, a soft cap, and then biases and masks with a constant fill.",
            )

    def _step(self, keys: Dim) -> None:
        term = self.product
        expect(term.op in ("tanh", "mul", "div", "add", "sub", "select_n") and self.factor is None)
        args, dtype = term.args(), term.node.dtype
        at = next((i for i, x in enumerate(args) if _has_scores(x, keys)), None)
        if at is None:
            raise Mismatch
        if term.op in ("mul", "div") and args[1 - at].lacks(keys) and not args[1 - at].node.is_binary:
            expect(at == 0 or term.op == "mul")
            self.factor = args[1 - at], term.op
        elif self.soft_cap is not None:
            raise Mismatch
        elif term.op == "tanh":
            expect(self.scale > 0)
            self.soft_cap = self.scale
        elif term.op == "select_n":
            expect(len(args) == 3 and (fill := (args[3 - at].const or 0) * self.scale) < 0)
            if mask := conditions(args[0], at == 2):
                self.wheres.append(Where(mask, fill, is_hiding(fill, dtype)))
        elif term.op == "mul":
            self._multiplied_mask(term, dtype)
        else:
            expect(term.op == "add" or (term.op == "sub" and at == 0))
            factor = -self.scale if term.op == "sub" else self.scale
            self.biases.append(Bias(term.args(exact=True)[1 - at], factor, len(self.wheres), dtype))
        self.product = args[at]

    def _multiplied_mask(self, term: Term, dtype: jnp.dtype) -> None:
        """`x * mask + fill * (1 - mask)` is a `where`."""
        mask, last = zeroed(term)[2], self.biases[-1] if self.biases else None
        found = last and last.depth == len(self.wheres) and additive(last.term, last.factor)
        if not found or len(found[1]) != 1 or {x.key for x in found[0]} != {x.key for x in mask}:
            raise Mismatch
        expect((fill := min(found[1])) < 0 and zeroed(term)[0] == 1)
        self.biases.pop()
        self.wheres.append(Where(mask, fill, is_hiding(fill, dtype)))


def _has_scores(term: Term, keys: Dim, depth: int = 8) -> bool:
    if not term.has(keys) or not term.node.is_float:
        return False
    if term.op in POINTWISE and depth:
        return any(_has_scores(x, keys, depth - 1) for x in term.args())
    return term.op == "dot_general"


class Dropout(NamedTuple):
    draw: Term
    key: Node
    rate: float


@dataclasses.dataclass
class Weights:
    """What multiplies the values: `gain` times a softmax, zeroed by dropout and where a condition fails.

    `factors`, such as a mask of heads, scale whole rows.
    """

    softmax: Softmax
    gain: float
    dropouts: list[Dropout]
    zeroed: list[Condition]
    factors: list[Term]

    @classmethod
    def read(cls, term: Term, keys: Dim, total: Term | None = None) -> "Weights":
        gain, term, masks, factors = 1.0, peel(term), [], []
        while True:
            number, rest, mask = zeroed(term)
            if rest is term and term.op == "mul":
                factor, other = sorted(term.args(), key=lambda x: not x.lacks(keys))
                if factor.lacks(keys) and not (other.op == "exp" and _inverted(factor) and total is None):
                    factors.append(factor)
                    rest = other
            if rest is term:
                break
            gain, term = gain * number, rest
            masks += mask
        draws = {part.key: found for part in masks if (found := _dropout(part))}
        others = [part for part in masks if part.key not in draws]
        return cls(softmax(term, keys, total), gain, list(draws.values()), others, factors)


def _dropout(kept: Condition) -> Dropout | None:
    term, truth = kept
    if term.op == "bernoulli" and (chance := term.node.args[1].const) is not None:
        return Dropout(term, term.node.args[0], 1 - chance if truth else chance)
    if term.op in ("lt", "le", "gt", "ge"):
        draw, edge = term.args()
        if (
            draw.op == "uniform"
            and [x.const for x in draw.node.args[1:]] == [0, 1]
            and edge.const is not None
        ):
            below = (term.op[0] == "l") == truth
            return Dropout(draw, draw.node.args[0], 1 - edge.const if below else edge.const)
    return None
