"""Attention: a softmax between two products."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from pallas_spec.kernels.rewrite.attention_call import AttentionCall
from pallas_spec.kernels.rewrite.graph import rounded_dtype
from pallas_spec.kernels.rewrite.masks import UPPER, Condition, Mask, Roles, additive
from pallas_spec.kernels.rewrite.match import Declined, Match, Replacement, Value, common_dtype, pattern
from pallas_spec.kernels.rewrite.softmaxes import Bias, Logits, Weights, is_hiding, quotient, softmax
from pallas_spec.kernels.rewrite.terms import (
    Dim,
    Mismatch,
    Term,
    arrange,
    contracted,
    extent,
    leaves,
    scaled,
    without,
)

_SHARED = "its softmax", "Do not return or reuse the attention weights."


@pattern("dot_general", after=("exp",))
def attention(match: Match) -> Replacement:
    return _attention(match, match.root, None)


@pattern("div", after=("exp",))
def normalized_last(match: Match) -> Replacement:
    return _attention(match, *quotient(match.root))


def _attention(match: Match, output: Term, total: Term | None) -> Replacement:
    a, b, keys = contracted(output)
    try:
        weights, v = Weights.read(a, keys, total), b
    except Mismatch:
        weights, v = Weights.read(b, keys, total), a
    match.recognise("attention", weights.softmax.exp, *_SHARED)
    logits = Logits.read(match, weights.softmax.logits, keys)
    q, k, size = contracted(logits.product)
    q, k = (q, k) if k.has(keys) else (k, q)
    match.require(k.has(keys) and q.lacks(keys), "the softmax does not run over the keys")
    match.inside.append(logits.product.node)
    for product in (logits.product, output):
        match.multiplies(product.node)
    (q_scale, q), (k_scale, k) = (scaled(x, exact=True) for x in (q, k))
    logits.scale *= q_scale * k_scale

    wheres = [part for where in logits.wheres for part in where.conditions]
    added = [additive(bias.term, bias.factor) for bias in logits.biases]
    hiding = all(
        x and all(is_hiding(fill, bias.dtype) for fill in x[1]) for x, bias in zip(added, logits.biases)
    )
    hiding = hiding and all(where.hides for where in logits.wheres)
    hidden = [part for x in added if x for part in x[0]] if hiding else []
    scores = [*without(q.axes, size), *without(output.axes, q.axes)]
    features = [axis for axis in scores if all(x.lacks([axis]) for x in (a, b, k, q) if x is not v)]
    roles, kv_heads = _roles(
        match, without(scores, features), (k, v), logits.product, keys, wheres + hidden, weights
    )
    dtype = common_dtype(*(x.node.dtype for x in (q, k, v)))
    if any(x.dtype.itemsize > 2 for x in output.node.args):  # Else the weights were rounded to 16 bits too.
        dtype = common_dtype(dtype, rounded_dtype(match.root.node))

    def call(mask: Mask, biases: list[Bias], rows_tested: bool = False) -> Value:
        kept = dataclasses.replace(logits, biases=biases)
        given = AttentionCall(match, roles, mask, kept, weights, rows_tested)
        return given.replacement((q, k, v), kv_heads, size, features, dtype)

    # An added mask passes gradients through a row that it hides entirely. Only without one is it a mask.
    mask = Mask(wheres + hidden, roles)
    if hiding and (mask.no_row_is_empty or mask.is_among(weights.zeroed)):
        run = call(mask, [])
    elif hidden and not wheres and not weights.zeroed and (UPPER in mask.bounds or mask.ids):
        seen, dense = mask.dense(match, mask.parts), call(Mask([], roles), logits.biases)
        match.details.clear()
        sparse = call(mask, [], rows_tested=True)
        match.details.append("a slower call where a row sees no key")
        run = lambda: lax.cond(seen().any(-1).all(), sparse, jax.checkpoint(dense))
    else:
        run = call(Mask(wheres, roles), logits.biases)
    return lambda: arrange(run(), [*roles.batch, roles.queries, roles.heads, features], match.root.dims)


def _roles(
    match: Match,
    rows: Dim,
    kv: Sequence[Term],
    scores: Term,
    keys: Dim,
    masks: Sequence[Condition],
    weights: Weights,
) -> tuple[Roles, Dim]:
    """Sorts the axes of the scores' rows. Any order is right, but only one turns the masks into bands."""
    match.require(len(weights.dropouts) <= 1, "it has two dropouts")
    shared = [axis for axis in leaves(rows) if not all(x.lacks([axis]) for x in kv)]
    own = [*filter(None, (without(dim, keys, shared) for dim in scores.dims))]
    mapped: list[Any] = []
    for draw, key, _ in weights.dropouts:  # Under vmap, a key for each example or head comes first.
        match.require(
            key.shape == draw.node.shape[: len(key.shape)], "its dropout has keys along an inner dimension"
        )
        mapped = leaves(*draw.dims[: len(key.shape)])
    masked = [axis for part in masks for axis in part.term.axes]
    candidates = [rest for dim in own if (rest := without(dim, mapped))]
    candidates += [[axis for axis in dim if axis in masked] for dim in candidates]
    queries = max(
        candidates, key=lambda dim: (min(map(masked.count, dim), default=-1), extent(dim)), default=[]
    )
    for draw, _, _ in weights.dropouts:
        match.require(
            draw.has(queries, keys) and set(mapped).isdisjoint(leaves(keys)),
            "its dropout mask is shared between queries or keys",
            "Draw one number for each score.",
        )
        others = without(rows, queries, mapped)
        if not draw.lacks(others):  # The axes that share a draw get the same key.
            mapped += without(others, draw.axes)
    shared, order = without(shared, mapped), leaves(rows)
    leading = not queries or not shared or order.index(shared[0]) < order.index(queries[0])
    batch = shared[:-1] if len(shared) > 1 else shared if leading else []
    kv_heads = without(shared, batch)
    heads = kv_heads + without(rows, mapped, shared, queries)
    return Roles([*[mapped] * bool(mapped), batch], heads, queries, keys), kv_heads


@pattern("div", after=("exp",))
def other_softmax(match: Match) -> Replacement:
    """Only reports it, so that no attention or loss goes unlisted."""
    numerator, total = quotient(match.root)
    over = without(numerator.axes, total.axes)
    if total.op in ("add", "max"):
        found = softmax(numerator, over, max(total.args(), key=lambda x: x.op == "reduce_sum"))
        match.recognise("softmax", found.exp, "")
        raise Declined(
            "its denominator is more than the sum of its terms",
            "For a sink, append its logit to the scores, and drop that column after the softmax.",
        )
    match.recognise("softmax", softmax(numerator, over, total).exp, "")
    raise Declined(
        "no product with values follows it directly, and XLA fuses a softmax with its neighbours",
        "In attention, apply only dropout and masks between the softmax and the values.",
    )
