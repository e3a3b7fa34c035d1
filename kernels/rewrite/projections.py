"""Reads products with weights, and the elementwise functions that follow them."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_spec.kernels.gemm.activation import NAMED_ACTIVATIONS
from pallas_spec.kernels.rewrite.graph import ACTIVATIONS, POINTWISE, Graph, Node
from pallas_spec.kernels.rewrite.terms import (
    Cut,
    Dim,
    Term,
    contracted,
    expect,
    leaves,
    peel,
    unsliced,
    without,
)


class Projection(NamedTuple):
    """The `cuts` of `x @ w + bias`, where the product `node` sums over the axes `over`."""

    node: Node
    x: Term
    w: Term
    over: Dim
    bias: Term | None
    cuts: Sequence[Cut]

    def swapped(self) -> "Projection":
        return self._replace(x=self.w, w=self.x)

    def axes(self, term: Term) -> list[Any]:
        """Returns the axes that an operand has after the cuts."""
        axes = term.axes
        for cut in self.cuts:
            if (rest := without(axes, cut.whole)) != axes:
                at = next(i for i, axis in enumerate(axes) if axis not in rest)
                axes = [*rest[:at], *leaves(cut.part), *rest[at:]]
        return axes


def projection(term: Term) -> Projection:
    """Matches a product, perhaps with a bias and then sliced. Which operand is `x` is up to the caller."""
    term, cuts = unsliced(term)
    bias = None
    if term.op == "add":
        args = term.args()
        at = 0 if len(args[0].axes) > len(args[1].axes) else 1
        term, bias = args[at], term.args(exact=True)[1 - at]
    x, w, over = contracted(term)
    expect(x.has(over) and w.has(over))
    expect(
        all(
            (x.has(cut.whole) and w.lacks(cut.whole)) or (w.has(cut.whole) and x.lacks(cut.whole))
            for cut in cuts
        )
    )
    return Projection(term.node, x, w, over, bias, cuts)


# An elementwise function, as None for its input, a constant, or (operation, parameters, *arguments).
type Expression = Hashable
MAX_STEPS = 40


def elementwise(term: Term) -> tuple[Term, Callable[[jax.Array], jax.Array] | None]:
    """Returns what `term` is an elementwise function of, and the function, or None for the identity."""
    sources: list[Term] = []
    expression = _expression(term, sources, {})
    expect(len({x.key() for x in sources}) == 1)
    return sources[0], None if expression is None else _function(expression)


def _expression(term: Term, sources: list[Term], known: dict[Hashable, Expression]) -> Expression:
    if term.const is not None:
        return term.const if term.node.is_float else bool(term.const)
    if (key := (term.node, *term.axes)) not in known:
        expect(len(known) < MAX_STEPS)
        known[key] = None
        args = term.args() if term.op in POINTWISE or term.op in ACTIVATIONS else []
        # An operand that lacks an axis is a bias or a scale, where the function begins.
        if not args or any(x.const is None and not x.has(term.axes) for x in args):
            sources.append(term)
        else:
            operation = ACTIVATIONS.get(term.op) or term.node.eqn.primitive
            parameters = () if term.op in ACTIVATIONS else tuple(term.node.params.items())
            known[key] = operation, parameters, *(_expression(x, sources, known) for x in args)
    return known[key]


@functools.lru_cache(256)
def _function(expression: Expression) -> Callable[[jax.Array], jax.Array]:
    """The usual activations come back as themselves, with exact constants and their tuned configs."""

    def function(x: jax.Array) -> jax.Array:
        @functools.cache
        def value(part: Any) -> Any:
            if not isinstance(part, tuple):
                return x if part is None else jnp.full_like(x, part, bool if isinstance(part, bool) else None)
            operation, parameters, *args = part
            apply = operation if callable(operation) else operation.bind
            return apply(*map(value, args), **dict(parameters))

        return value(expression)

    return _usual_activations().get(expression, function)


@functools.cache
def _usual_activations() -> dict[Expression, Callable[[jax.Array], jax.Array]]:
    found = {}
    for fn in NAMED_ACTIVATIONS:
        for dtype in (jnp.bfloat16, jnp.float16, jnp.float32):
            graph = Graph(jax.make_jaxpr(fn)(jax.ShapeDtypeStruct((2,), dtype)))
            found[_expression(peel(Term(graph.outputs[0])), [], {})] = fn
    return found
