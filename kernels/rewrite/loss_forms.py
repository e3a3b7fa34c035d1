"""Reads a token's loss as a linear form in its logsumexp, its label's logit and its mean logit."""

import collections
import contextlib
import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from pallas_spec.kernels.rewrite.graph import Node
from pallas_spec.kernels.rewrite.masks import affine, slope
from pallas_spec.kernels.rewrite.terms import (
    Dim,
    Mismatch,
    Term,
    contracted,
    expect,
    extent,
    fresh,
    leaves,
    peel,
    reduced,
    scaled,
    squared,
)

# A form maps these, and the keys of any other terms, to their factors.
ROW, LSE, LSE_SQUARED = "logits", "logsumexp", "logsumexp²"
PICKED, MEAN, ONE = "label's logit", "mean logit", "1"
type Form = dict[Hashable, float]

SUMS = "reduce_sum", "dot_general"
MAX_DEPTH = 12


def combined(*parts: tuple[float, Mapping[Hashable, float]]) -> Form:
    """Sums multiples of forms. What cancels to the rounding of float32 constants is dropped."""
    terms = collections.defaultdict(list)
    for factor, form in parts:
        for name, x in form.items():
            terms[name].append(factor * x)
    return {name: sum(xs) for name, xs in terms.items() if not abs(sum(xs)) <= 1e-6 * sum(map(abs, xs))}


def index_of(term: Term, dim: Dim) -> bool:
    """Whether an integer term is the position along `dim`."""
    if term.op == "select_n":  # Indexing adds the extent to negative indices, and these are none.
        test, kept, _ = term.args()
        return (
            test.op == "lt"
            and test.node.args[1].const == 0
            and test.args()[0].key() == kept.key()
            and index_of(kept, dim)
        )
    total = collections.Counter[Any]()
    affine(term, 1, total)
    return term.node.dtype.kind == "i" and slope(total, dim) == (1 if dim else 0) and not any(total.values())


def one_hot(term: Term, classes: Dim) -> tuple[Term, float, float]:
    """Matches `on * (label == class) + off`, and returns the label, on and off."""
    factor, term = scaled(peel(term, mask=True), mask=True)
    expect(term.op in ("eq", "add", "select_n"))
    args = term.args(mask=True)
    if term.op == "eq":
        label, ids = sorted(args, key=lambda x: not x.lacks(classes))
        expect(classes and label.lacks(classes) and index_of(ids, classes))
        expect(np.iinfo(ids.node.dtype).max >= extent(classes) - 1)  # Or the classes' numbers wrap.
        return label, factor, 0.0
    inner, *constants = sorted(args, key=lambda x: x.const is not None)
    known = [x.const for x in constants if x.const is not None]
    expect(len(known) == len(constants) and (term.op == "add" or inner is args[0]))
    label, on, off = one_hot(inner, classes)
    gain = 1 if term.op == "add" else known[1] - known[0]
    return label, factor * on * gain, factor * (off * gain + known[0])


def factors(term: Term) -> tuple[float, list[Term]]:
    """Flattens a product into a number and its other factors."""
    number, term = scaled(term)
    if term.op != "mul":
        return number, [term]
    # A factor with other users may be the logits, whose own scale stays with them.
    whole = lambda x: (1.0, [x]) if len(x.node.users) > 1 and not x.node.is_binary else factors(x)
    (a, left), (b, right) = map(whole, term.args())
    return number * a * b, left + right


def summed_factors(term: Term) -> tuple[float, list[Term], Dim]:
    """Reads one of `SUMS` as a number, the other factors of its terms, and the axes that it runs over."""
    *addends, over = reduced(term) if term.op == "reduce_sum" else contracted(term)
    parts = [factors(peel(x)) for x in addends]
    return math.prod(number for number, _ in parts), [x for _, rest in parts for x in rest], over


class LossReader:
    """Finds the forms of terms that all have the same logits and labels.

    Attributes:
      valid: Whether the forms are those of a label that is a class.
      logits, classes, label: Under the axes of the first term that has them.
      clamped: Whether a label out of range counts as the nearest class.
      exps: The exponentials that a kernel would replace.
    """

    logits: Term
    classes: Dim
    label: Term

    def __init__(self, valid: bool = True) -> None:
        self.valid, self.clamped, self.lookups = valid, False, 0
        self.exps: list[Node] = []

    def form(self, term: Term, classes: Dim = (), depth: int = MAX_DEPTH) -> Form:
        """With `classes`, `term` may be a row along those."""
        expect(depth)
        inner = lambda x, classes=(): self.form(x, classes, depth - 1)
        if term.const is not None:
            return {ONE: term.const} if term.const else {}
        sign = -1 if term.op == "sub" else 1
        if not term.lacks(classes) and term.op == "log" and term.args()[0].op == "div":  # Of a softmax.
            exp, total = term.args()[0].args()
            expect(exp.op == "exp" and total.lacks(classes))
            return combined((1, inner(exp.args()[0], classes)), (-1, self._log(total, depth)))
        if not term.lacks(classes):
            row, shift = term.args() if term.op in ("add", "sub") else (term, term)
            if shift.lacks(classes) and (term.op == "sub" or shift.op != "constant"):
                return combined((1, inner(row, classes)), (sign, inner(shift)))
            return self._row(term, classes)
        factor, rest = scaled(term)
        if rest is not term:
            return combined((factor, inner(rest)))
        if term.op in ("add", "sub"):
            a, b = term.args()
            return combined((1, inner(a)), (sign, inner(b)))
        if term.op == "log":
            return self._log(term.args()[0], depth)
        if term.op == "gather":
            return self._gathered(term, depth)
        if term.op in SUMS:
            number, parts, over = summed_factors(term)
            return combined((number, self.class_sum(parts, over, depth)))
        if (base := squared(term)) and list(form := inner(base)) == [LSE]:
            return {LSE_SQUARED: form[LSE] ** 2}
        return {term.key(): 1}

    def _log(self, total: Term, depth: int) -> Form:
        exp, over = reduced(total.args()[0] if total.op == "abs" else total)
        expect(exp.op == "exp" and over)
        self.exps.append(exp.node)
        return self._of_row(self.form(exp.args()[0], over, depth - 1), {LSE: 1}, 1)

    def class_sum(self, parts: list[Term], classes: Dim, depth: int = MAX_DEPTH) -> Form:
        """Returns the form of the sum over `classes` of a row, or of a row times a one-hot target."""
        expect(len(parts) <= 2 and classes)
        for row, target in ((parts[0], parts[-1]), (parts[-1], parts[0])):
            label, on, off = None, 0.0, 1.0
            if len(parts) == 2:
                try:
                    label, on, off = one_hot(target, classes)
                except Mismatch:
                    continue
                self._take_label(label)
            on, off = on * self.valid, off * extent(classes)
            return self._of_row(self.form(row, classes, depth - 1), {PICKED: on, MEAN: off}, on + off)
        raise Mismatch

    def _of_row(self, row: Form, of_logits: Form, of_constant: float) -> Form:
        """Applies to a row a function with these forms for the logits and for a row of ones."""
        expect(row.pop(ROW, 0) == 1)
        return combined((1, of_logits), (of_constant, row))

    def _row(self, term: Term, classes: Dim) -> Form:
        if not hasattr(self, "logits"):
            self.logits, self.classes = term, classes
        # The classes are one dimension, in its own order.
        expect(
            leaves(classes) in map(leaves, term.dims) and self.logits.key(self.classes) == term.key(classes)
        )
        return {ROW: 1}

    def _take_label(self, label: Term) -> None:
        expect(label.node.dtype.kind in "iu")
        if not self.lookups:
            self.label = label
        expect(self.label.key() == label.key())
        self.lookups += 1

    def _gathered(self, term: Term, depth: int) -> Form:
        """Matches `take_along_axis`, vmap of an index, and `x[arange(n), labels]`."""
        (x, indices), numbers = term.node.args, term.node.params["dimension_numbers"]
        expect(not any(term.dims[d] for d in numbers.offset_dims))
        lanes = [dim for d, dim in enumerate(term.dims) if d not in numbers.offset_dims]
        dims = {
            d: lanes[at] for d, at in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims)
        }
        columns, picked = [indices], []
        if len(numbers.start_index_map) > 1:
            expect(indices.op == "concatenate" and len(indices.args) == len(numbers.start_index_map))
            columns = list(indices.args)
        for d, column in zip(numbers.start_index_map, columns):
            index = peel(Term(column, [*lanes, ()]))
            if len(columns) > 1 and extent(index.axes) == x.shape[d] and index_of(index, index.axes):
                dims[d] = index.axes
            else:
                dims[d] = classes = fresh(x.shape[d])
                picked.append(index)
        labels = [dims.get(d, ()) for d in range(len(x.shape))]
        expect(
            len(picked) == 1
            and tuple(map(extent, labels)) == x.shape
            and len({*leaves(*labels)}) == len(leaves(*labels))
        )
        self._take_label(picked[0])
        form = self._of_row(self.form(peel(Term(x, labels)), classes, depth - 1), {PICKED: 1}, 1)
        if term.node.params["mode"].name != "FILL_OR_DROP":
            self.clamped = True
            return form
        fill = term.node.params["fill_value"]
        return form if self.valid else {ONE: math.nan if fill is None else float(np.float64(fill))}

    def relative(self, node: Node, wanted: str) -> Term | None:
        """If `node` is the logits' LSE or their "argmax", returns it under the logits' own axes."""
        other, term = LossReader(), Term(node)
        with contextlib.suppress(Mismatch):
            if wanted == LSE:
                expect(other.form(term) == {LSE: 1})
            else:
                expect(ROW in other.form(*reduced(term, "argmax")))
            expect(other.logits.node is self.logits.node and term.within(other.logits.axes))
            pairs = list(zip(map(leaves, other.logits.dims), self.logits.dims))
            expect(
                any(
                    theirs == leaves(other.classes) and leaves(ours) == leaves(self.classes)
                    for theirs, ours in pairs
                )
            )
            # Joining the two sets of labels takes one axis that has both as parts.
            for theirs, ours in pairs:
                expect(len(theirs) <= 1 or [x.size for x in theirs] == [x.size for x in leaves(ours)])
                for axis, parts in zip(theirs, [ours] if len(theirs) == 1 else ([x] for x in leaves(ours))):
                    axis.parts = parts
            return term
        return None
