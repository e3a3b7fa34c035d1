"""A cross entropy, with the product that makes its logits and the sum that follows it."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_spec.descriptors.view import materialize
from pallas_spec.dispatch.sharding import vary
from pallas_spec.dtypes import wide
from pallas_spec.kernels.losses import cross_entropy, linear_cross_entropy
from pallas_spec.kernels.rewrite.graph import CAST, MOVES, Node, rebind
from pallas_spec.kernels.rewrite.loss_forms import (
    LSE,
    LSE_SQUARED,
    MEAN,
    ONE,
    PICKED,
    SUMS,
    Form,
    LossReader,
    summed_factors,
)
from pallas_spec.kernels.rewrite.match import Declined, Match, Replacement, Value, common_dtype, pattern
from pallas_spec.kernels.rewrite.projections import projection
from pallas_spec.kernels.rewrite.terms import (
    Dim,
    Mismatch,
    Term,
    arrange,
    expect,
    extent,
    leaves,
    scaled,
    unsliced,
    without,
)

_LINEAR = MOVES | {CAST, "neg", "add", "sub", "mul", "div", "select_n", "reduce_sum", "slice"}
_SEARCHED = 64  # Nodes after the logits, among which their argmax and logsumexp are looked for.


@dataclasses.dataclass
class Loss:
    """The root, as `gain * loss + constant` for each token, times `weights` and summed over `summed`.

    `invalid` is the form of a token whose label is no class.
    """

    reader: LossReader
    gain: float
    constant: float
    options: dict[str, Any]
    invalid: Form
    weights: Sequence[Term]
    summed: Dim

    @classmethod
    def read(cls, root: Term) -> "Loss":
        reader, outside = LossReader(), LossReader(valid=False)
        weights: Sequence[Term] = ()
        summed: Dim = ()
        if root.op in SUMS:  # It may run over tokens too, and its terms may have weights.
            number, parts, over = summed_factors(root)
            classes = next((dim for x in parts for dim in x.dims[::-1] if dim and not without(dim, over)), ())
            rows, weights = [x for x in parts if not x.lacks(classes)], [x for x in parts if x.lacks(classes)]
            form, invalid = (
                {name: number * x for name, x in r.class_sum(rows, classes).items()}
                for r in (reader, outside)
            )
            summed = without(over, classes)
        else:
            form, invalid = reader.form(root), outside.form(root)
        gain = form.get(LSE, 0)
        expect(gain and reader.lookups and set(form) <= {LSE, LSE_SQUARED, PICKED, MEAN, ONE})
        expect(math.isclose(-gain, form.get(PICKED, 0) + form.get(MEAN, 0), rel_tol=1e-5))
        options = {"label_smoothing": -form.get(MEAN, 0) / gain, "z_loss": form.get(LSE_SQUARED, 0) / gain}
        expect(
            0 <= options["label_smoothing"] < 1
            and options["z_loss"] >= 0
            and reader.logits.has(root.axes, summed)
        )
        expect(not reader.clamped or invalid == form)
        if reader.clamped or math.isnan(invalid.get(ONE, 0)):
            invalid = {ONE: math.nan}
        # A shift of the logits may cancel only for labels that are classes.
        expect(set(invalid) <= ({ONE} if options["z_loss"] else {ONE, LSE, MEAN}))
        return cls(reader, gain, form.get(ONE, 0), options, invalid, weights, summed)


class Call:
    """What the fused and the unfused replacement share: the labels, and the way from losses to the root."""

    def __init__(self, match: Match, loss: Loss, tokens: Sequence[Dim]) -> None:
        self.match, self.loss, self.tokens, self.classes = match, loss, tokens, extent(loss.reader.classes)
        self.given = match.operand(loss.reader.label, tokens)
        self.weights = [match.operand(x, tokens, broadcast=False) for x in loss.weights]
        self.needs_logits = bool(set(loss.invalid) - {ONE})
        match.details += [name for name, x in loss.options.items() if x]

    def labels(self, stand_in: Any) -> tuple[Array, Array]:
        """Returns labels that are all classes, and where the given ones count as such."""
        given = self.given()
        nearest = jnp.clip(given, 0, min(self.classes - 1, jnp.iinfo(given.dtype).max))
        valid = (given == nearest) | self.loss.reader.clamped
        return jnp.where(valid, nearest.astype(jnp.int32), stand_in).astype(jnp.int32), valid

    def weighted(self, logits: Array, stand_in: Array) -> Array:
        """An invalid token's loss is a multiple of that of the class `stand_in`, plus this sum of its logits.

        The stand-in's logit cancels, so it must not be one that a huge bias has ruled out.
        """
        invalid, smoothing = self.loss.invalid, self.loss.options["label_smoothing"]
        even = (invalid.get(LSE, 0) * smoothing + invalid.get(MEAN, 0)) / self.classes
        logits, chosen = logits.astype(wide(logits.dtype)), jnp.arange(self.classes) == stand_in[..., None]
        own = invalid.get(LSE, 0) * (1 - smoothing) * jnp.where(chosen, logits, 0).sum(-1)
        return own + even * logits.sum(-1) if even else own

    def root(self, losses: Array, valid: Array, weighted_logits: Any) -> Array:
        loss, dims = self.loss, self.match.root.dims
        invalid = loss.invalid.get(ONE, 0) + (
            loss.invalid.get(LSE, 0) * losses + weighted_logits if self.needs_logits else 0
        )
        values = math.prod(
            (x() for x in self.weights), start=jnp.where(valid, loss.gain * losses + loss.constant, invalid)
        )
        if loss.summed:
            return arrange(values, self.tokens, [*dims, loss.summed]).sum(-1)
        return arrange(values, self.tokens, dims)


def _soft_capped(logits: Term) -> tuple[float | None, float, Term]:
    """Splits logits into a soft cap, and a multiple of what it caps."""
    factor, term = scaled(logits)
    if term.op != "tanh" or factor <= 0:
        return None, factor, term
    inner, term = scaled(term.args()[0])
    return factor, factor * inner, term


def _is_one(factor: float, dtype: Any) -> bool:
    return math.isclose(factor, 1, rel_tol=float(jnp.finfo(dtype).eps))


def _linear_tail(root: Node) -> list[Node]:
    """Returns the nodes from `root` to a scalar that is linear in it, or nothing if there is none."""
    tail = [root]
    while len(tail[-1].users) == 1 and (user := tail[-1].users[0]) and user.is_float and user.op in _LINEAR:
        divisor = user.op == "div" and user.args[0] is not tail[-1]
        repeated = user.aval.size > tail[-1].aval.size
        if divisor or repeated or (not tail[-1].shape and user.op in ("add", "sub")):
            break
        tail.append(user)
    while tail and tail[-1].shape:
        tail.pop()
    return tail


def _extras(reader: LossReader, root: Node) -> Iterator[tuple[str, Term]]:
    """Finds the argmax and the logsumexp of the logits, where something besides `root` uses them."""
    after, own = [reader.logits.node], {root}
    for node in after:
        after += [x for x in node.users if x and x is not root and x not in after and len(after) < _SEARCHED]
    for node in sorted(after[1:], key=lambda x: -x.index):
        kind = "argmax" if node.op == "argmax" else LSE
        if all(x in own for x in node.users):
            own.add(node)
        elif node.op in ("argmax", "add", "log") and (term := reader.relative(node, kind)):
            own.add(node)
            yield kind, term


def _fused(match: Match, with_sum: bool) -> Replacement:
    loss = Loss.read(match.root)
    classes, tokens = loss.reader.classes, loss.reader.logits.rows(loss.reader.classes)
    match.recognise(
        "linear_cross_entropy",
        loss.reader.logits.node,
        "the array of logits",
        "Return only the loss, the argmax and the logsumexp.",
    )
    whole, cuts = unsliced(loss.reader.logits)
    cap, scale, term = _soft_capped(whole)
    try:
        found = projection(term)
    except Mismatch:
        why = f"the logits come from `{unsliced(term)[0].op}`, which is no product, bias, scale or soft cap"
        raise Declined(why, "Apply it to the hidden state or to the weights instead.") from None
    found = found._replace(cuts=[*found.cuts, *cuts])
    found = found.swapped() if set(leaves(classes)) <= set(found.axes(found.x)) else found
    match.inside = [found.node, *loss.reader.exps]
    match.require(not without(found.axes(found.w), found.over, classes), "the weights differ between tokens")
    match.multiplies(found.node)
    call, dtype = Call(match, loss, tokens), common_dtype(found.x.node.dtype, found.w.node.dtype)
    match.require(
        cap is None or not call.needs_logits,
        "a label that is no class would have another loss under the soft cap",
        "Pass integer labels.",
    )
    x = match.operand(found.x, [*tokens, found.over], dtype, cuts=found.cuts)
    w = match.operand(found.w, [found.over, classes], dtype, cuts=found.cuts, as_view=True)
    bias: Value = match.operand(found.bias, [classes], cuts=found.cuts) if found.bias else lambda: None
    extras = dict(_extras(loss.reader, match.root.node))
    tail = _linear_tail(match.root.node) if with_sum else []
    expect(not with_sum or (tail and LSE not in extras))  # The logsumexp of a sum has no gradient.
    others = {
        y: match.value(y) for before, node in itertools.pairwise(tail) for y in node.args if y is not before
    }
    match.results = [(tail or match.results)[-1], *(term.node for term in extras.values())]
    given = {"soft_cap": cap, "bias": found.bias, "one pass": with_sum} | extras
    match.details += [name for name, value in given.items() if value]
    options: Any = loss.options | {f"return_{name}": True for name in extras}
    options |= {"soft_cap": cap, "logits_dtype": jnp.float32 if found.node.dtype == jnp.float32 else None}

    def through_tail(values: Array) -> Array:
        for before, node in itertools.pairwise(tail):
            widened = lambda y: y.astype(values.dtype) if jnp.issubdtype(y.dtype, jnp.floating) else y  # noqa: B023
            if node.op != CAST:
                values = rebind(node, [values if y is before else widened(others[y]()) for y in node.args])
        return values

    def replacement() -> list[Array]:
        hidden, offset, weighted = x(), bias(), None
        if not _is_one(scale, term.node.dtype if cap else jnp.float32):
            hidden, offset = jax.tree.map(
                lambda y: (y.astype(wide(y.dtype)) * scale).astype(y.dtype), (hidden, offset)
            )
        stand_in = offset.argmax() if call.needs_logits and offset is not None else jnp.int32(0)
        labels, valid = call.labels(stand_in)
        if call.needs_logits:
            weighted = (hidden * call.weighted(materialize(w()), stand_in)).sum(-1)
            weighted += 0 if offset is None else call.weighted(offset, stand_in)
        op = functools.partial(linear_cross_entropy, hidden, w(), labels, bias=offset, **options)
        finish = lambda losses: through_tail(call.root(losses, valid, weighted).astype(losses.dtype))
        if with_sum:  # The slopes of a linear function are the tokens' weights.
            zeros = vary(jnp.zeros_like(labels, wide(dtype)), match.root.node.aval.manual_axis_type.varying)
            constant, weights = jax.value_and_grad(finish)(zeros)
            # A `where` may guard a division by 0. If none does, the constant is not finite either.
            weights = jnp.where(jnp.isfinite(weights), weights, 0)
            results, finish = op(weights=weights, reduction="sum"), lambda total: total + constant
        else:
            results = op(reduction="none")
        value, more = results if extras else (results, None)
        return [finish(value), *(arrange(getattr(more, name), tokens, y.dims) for name, y in extras.items())]

    return replacement


_at_a_loss = pattern("add", "sub", "gather", *SUMS, after=("log",))


@_at_a_loss
def summed_in_one_pass(match: Match) -> Replacement:
    return _fused(match, with_sum=True)


@_at_a_loss
def for_each_token(match: Match) -> Replacement:
    return _fused(match, with_sum=False)


@_at_a_loss
def of_stored_logits(match: Match) -> Replacement:
    loss = Loss.read(match.root)
    logits, classes = loss.reader.logits, loss.reader.classes
    match.recognise("cross_entropy", loss.reader.exps[0], "its softmax or its logsumexp")
    match.inside += loss.reader.exps
    call, (cap, scale, raw) = Call(match, loss, logits.rows(classes)), _soft_capped(logits)
    # Without the kernel's cap, the capped logits are stored too.
    if cap and _is_one(scale, raw.node.dtype) and not call.needs_logits:
        logits, loss.options["soft_cap"] = raw, cap
    stored = match.operand(logits, [*call.tokens, classes], as_view=True, sliced=True)

    def replacement() -> Array:
        stand_in = materialize(stored()).argmax(-1) if call.needs_logits else jnp.int32(0)
        labels, valid = call.labels(stand_in)
        weighted = call.weighted(materialize(stored()), stand_in) if call.needs_logits else None
        return call.root(cross_entropy(stored(), labels, **loss.options), valid, weighted)

    return replacement


@pattern("log", after=("exp",))
def other_logsumexp(match: Match) -> Replacement:
    """Only reports it, so that no loss goes unlisted."""
    reader = LossReader()
    expect(LSE in reader.form(match.root))
    match.recognise("cross_entropy", reader.exps[0], "")
    raise Declined(
        "this logsumexp is not paired with one label's logit",
        "Pick the label's logit with take_along_axis, or multiply log_softmax by jax.nn.one_hot.",
    )
