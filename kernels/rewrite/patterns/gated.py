"""`activation(x @ w_gate) * (x @ w_up)`, with separate or fused weights, and the product that follows it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pallas_spec.kernels.gemm import gated_linear_unit, gated_mlp
from pallas_spec.kernels.rewrite.graph import rounded_dtype
from pallas_spec.kernels.rewrite.match import Declined, Match, Replacement, Value, common_dtype, pattern
from pallas_spec.kernels.rewrite.projections import Projection, elementwise, projection
from pallas_spec.kernels.rewrite.terms import (
    Dim,
    Mismatch,
    Term,
    arrange,
    contracted,
    expect,
    extent,
    peel,
    without,
)


class Unit(NamedTuple):
    """A gated unit of [*batch, *rows, features], whose weights have the `batch` dimensions too."""

    operands: list[Value]
    activation: Callable[..., Any]
    batch: list[Dim]
    rows: list[Dim]
    features: Dim
    dtype: Any


def _sides(hidden: Term) -> tuple[Projection, Projection, Callable[..., Any] | None]:
    """Returns gate and up, with their common operand as `x`, and the activation, unless both have one."""
    expect(hidden.op == "mul")
    sides = [elementwise(x) for x in hidden.args()]
    (gate, activation), (up, linear) = sorted(sides, key=lambda side: side[1] is None)
    if activation is None or gate.key() == up.key():
        raise Mismatch
    first, second = projection(gate), projection(up)
    for a, b in ((x, y) for x in (first, first.swapped()) for y in (second, second.swapped())):
        if a.x.key(a.over) == b.x.key(b.over) and a.axes(a.x) == a.x.axes and b.axes(b.x) == b.x.axes:
            return a, b, None if linear else activation
    raise Mismatch


def _unit(match: Match, hidden: Term, kind: str) -> Unit:
    gate, up, activation = _sides(hidden)
    x, own = gate.x, without(gate.axes(gate.w), gate.over)
    expect(set(own) == set(without(up.axes(up.w), up.over)))
    biased = gate.bias is not None or up.bias is not None
    landmark = hidden.node if kind == "gated_mlp" or biased or not activation else up.node
    match.recognise(kind, landmark, "the hidden state, the gate or up")
    match.require(not biased, "gate or up has a bias, which the op does not take")
    if activation is None:
        raise Declined("both products pass through a function, and the op applies one only to the gate")
    match.inside += [gate.node, up.node]
    features = without(own, x.axes)
    batch: list[Dim] = [shared] if (shared := without(own, features)) else []
    rows = x.rows(gate.over, shared) or [()]
    if batch:
        rows = [[axis for dim in rows for axis in dim]]
    dtype = common_dtype(*(y.node.dtype for y in (x, gate.w, up.w)), rounded_dtype(hidden.node))
    operands = [match.operand(x, [*batch, *rows, without(x.axes, *rows, shared)], dtype, as_view=True)]
    for side in (gate, up):
        match.multiplies(side.node)
        width = without(side.x.axes, *rows, shared)  # In the order that x has them.
        operands.append(match.operand(side.w, [*batch, width, features], dtype, cuts=side.cuts, as_view=True))
    if gate.node is up.node:
        match.details.append("fused weights")
    return Unit(operands, activation, batch, rows, features, dtype)


@pattern("mul", after=("dot_general",))
def unit(match: Match) -> Replacement:
    x = _unit(match, match.root, "gated_linear_unit")
    call = lambda: gated_linear_unit(*(operand() for operand in x.operands), activation=x.activation)
    return lambda: arrange(call(), [*x.batch, *x.rows, x.features], match.root.dims)


@pattern("dot_general", after=("mul",))
def mlp(match: Match) -> Replacement:
    a, b, over = contracted(match.root)
    hidden, down = sorted((a, b), key=lambda x: (peel(x).op != "mul", -extent(x.axes)))
    x = _unit(match, peel(hidden), "gated_mlp")
    out = without(down.axes, over, *x.batch)
    expect(set(without(over)) == set(without(x.features)) and down.has(over, *x.batch) and hidden.lacks(out))
    match.multiplies(match.root.node)
    w_down = match.operand(
        down, [*x.batch, x.features, out], common_dtype(down.node.dtype, x.dtype), as_view=True
    )
    out_dtype = common_dtype(x.dtype, down.node.dtype, rounded_dtype(match.root.node))
    call = lambda: gated_mlp(
        *(y() for y in (*x.operands, w_down)), activation=x.activation, out_dtype=out_dtype
    )
    return lambda: arrange(call(), [*x.batch, *x.rows, out], match.root.dims)
