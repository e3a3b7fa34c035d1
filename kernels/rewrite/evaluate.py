"""Runs a plan: its replacements, and the rest of the graph as it was."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.core import ShardingTypeError
from jax.extend import source_info_util

from pallas_spec import settings
from pallas_spec.dispatch.sharding import vary
from pallas_spec.kernels.rewrite.graph import Node, rebind
from pallas_spec.kernels.rewrite.match import Declined, Match
from pallas_spec.kernels.rewrite.plan import Plan


def evaluate(plan: Plan, outer: Callable[[Node], Any] | None, *inputs: Any) -> list[Any]:
    """`outer` gives the values of the enclosing graph."""
    values = dict(zip(plan.graph.inputs, inputs, strict=True))

    def value(node: Node) -> Any:
        if node.graph is not plan.graph:
            return outer(node) if node.graph and outer else node.value
        if node not in values and (match := plan.chosen.get(node)) and match.refusal is None:
            values.update(_replace(match, {x: value(x) for x in match.needs}))
        if node not in values:
            values[node] = as_traced(node)
        return values[node]

    def as_traced(node: Node) -> Any:
        operands = [value(x) for x in plan.reads(node)][: len(node.args)]
        if node.op == "item":
            return operands[0][node.value]
        if not plan.enters(node):
            return rebind(node, operands)
        scope, plans = plan.scopes[node]
        assert scope.call is not None
        results = scope.call([functools.partial(evaluate, inner, value) for inner in plans], operands)
        return results if node.aval is None else results[0]

    for node in plan.graph.nodes:
        if node in plan.live:
            value(node)
    return [value(node) for node in plan.graph.outputs]


def _replace(match: Match, operands: dict[Node, Any]) -> dict[Node, Any]:
    """Returns nothing if the op refuses the call. The original equations then run."""
    source = match.inside[0].source
    names = source_info_util.current_name_stack() + source.name_stack
    traced_at = source_info_util.user_context(source.traceback, name_stack=names)
    try:
        with traced_at, settings.standard_promotion(), match.results[0].eqn.ctx.manager:
            results = zip(match.results, match.run(operands), strict=True)
            return {node: _like(node.aval, x) for node, x in results}
    except Declined as declined:
        match.refusal = declined.args
    except (ValueError, TypeError, ShardingTypeError) as error:
        match.refusal = f"the op refuses the call: {error}", ""
    return {}


def _like(aval: Any, x: jax.Array) -> jax.Array:
    x = vary(jnp.astype(x, aval.dtype), aval.manual_axis_type.varying)
    return x if jax.typeof(x).sharding.spec == aval.sharding.spec else jax.sharding.reshard(x, aval.sharding)
