"""`activation(x @ w + bias) + residual`, where XLA would give the activation a pass of its own."""

import functools

from pallas_spec.kernels.gemm import matmul
from pallas_spec.kernels.rewrite.graph import ACTIVATIONS, rounded_dtype
from pallas_spec.kernels.rewrite.match import Match, Replacement, common_dtype, pattern
from pallas_spec.kernels.rewrite.projections import elementwise, projection
from pallas_spec.kernels.rewrite.terms import Mismatch, Term, arrange, expect, without

_NONLINEAR = ("tanh", "logistic", "erf", "erfc", "exp", "max", "select_n", *ACTIVATIONS)


def _product(match: Match, activated: Term, residual: Term | None) -> Replacement:
    source, activation = elementwise(activated)
    expect(activation is not None and not _is_scaling(activated))
    expect(not all(x and x.op == "reduce_sum" for x in match.root.node.users))  # XLA fuses it into the sum.
    found = projection(source)
    if found.bias is not None and not found.bias.within(found.w.axes):
        found = found.swapped()
    columns, rows = without(found.w.axes, found.over), found.x.rows(found.over) or [()]
    expect(not found.cuts and found.x.lacks(columns) and (found.bias is None or found.bias.within(columns)))
    expect(match.root.within(columns, *rows))
    match.recognise("matmul", found.node, "the product")
    match.multiplies(found.node)
    dtype = common_dtype(found.x.node.dtype, found.w.node.dtype)
    call = functools.partial(matmul, activation=activation, out_dtype=rounded_dtype(match.root.node))
    x = match.operand(found.x, [*rows, found.over], dtype, as_view=True)
    w = match.operand(found.w, [found.over, columns], dtype, as_view=True)
    addends = {"bias": match.operand(found.bias, [columns])} if found.bias else {}
    addends |= {"residual": match.operand(residual, [*rows, columns])} if residual else {}
    match.details += addends
    with_addends = lambda x, w, addends: call(x, w, **addends)
    result = lambda: match.on_kernel(with_addends, x(), w(), {name: y() for name, y in addends.items()})
    return lambda: arrange(result(), [*rows, columns], match.root.dims)


def _is_scaling(term: Term) -> bool:
    return term.op in ("add", "sub", "neg") or (
        term.op in ("mul", "div") and any(x.const is not None for x in term.node.args)
    )


@pattern("mul", "div", "square", "integer_pow", *_NONLINEAR, after=("dot_general",))
def activated(match: Match) -> Replacement:
    return _product(match, match.root, None)


@pattern("add", after=_NONLINEAR)
def with_residual(match: Match) -> Replacement:
    for i in (0, 1):
        try:
            return _product(match, match.root.args()[i], match.root.args(exact=True)[1 - i])
        except Mismatch:
            if match.kind:
                raise
    raise Mismatch
