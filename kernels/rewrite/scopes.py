"""The equations that hold a jaxpr of their own, and how to call each again with new bodies."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from pallas_spec.kernels.rewrite.graph import Node
from pallas_spec.tracing import opened

type Body = Callable[..., list[Any]]


class Scope(NamedTuple):
    """The bodies of one equation.

    Attributes:
      bodies: Each jaxpr, with the nodes that its first inputs always equal.
      call: `call(functions, operands)` returns the equation's results. None if it has to stay as it is.
      trips: How often the bodies run, if that is known.
    """

    bodies: Sequence[tuple[Any, Sequence[Node]]]
    call: Callable[[Sequence[Body], Sequence[Any]], Sequence[Any]] | None
    trips: int = 1


def scope_of(node: Node) -> Scope | None:
    return _SCOPES[node.op](node.params, node.args) if node.op in _SCOPES else None


def _scan(params: Any, args: Sequence[Node]) -> Scope:
    parts = lambda values: [list(part) for part in params["ft_in"].update(values).unpack()]

    def call(bodies: Sequence[Body], operands: Sequence[Any]) -> Sequence[Any]:
        constants, start, stacks = parts(operands)

        def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            results = bodies[0](*constants, *carry, *slices)
            return results[: len(carry)], results[len(carry) :]

        carry, stacked = lax.scan(step, start, stacks, params["length"], params["reverse"], params["unroll"])
        return [*carry, *stacked]

    trips = params["length"] if isinstance(params["length"], int) else 1
    return Scope([(params["jaxpr"], parts(args)[0])], call, trips)


def _while(params: Any, args: Sequence[Node]) -> Scope | None:
    split, carry = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def call(bodies: Sequence[Body], operands: Sequence[Any]) -> Sequence[Any]:
        test = lambda values: bodies[0](*operands[:split], *values)[0]
        return lax.while_loop(
            test, lambda values: bodies[1](*operands[split:carry], *values), [*operands[carry:]]
        )

    if opened(params["cond_jaxpr"])[0].outvars[0].aval.shape:  # vmap has given each example its own test.
        return None
    return Scope([(params["cond_jaxpr"], args[:split]), (params["body_jaxpr"], args[split:carry])], call)


def _cond(params: Any, args: Sequence[Node]) -> Scope | None:
    if params.get("branches_platforms"):
        return None
    call = lambda bodies, operands: lax.switch(operands[0], bodies, *operands[1:])
    return Scope([(branch, args[1:]) for branch in params["branches"]], call)


def _remat(params: Any, args: Sequence[Node]) -> Scope | None:
    options = {name: params[name] for name in ("prevent_cse", "policy")}
    call = lambda bodies, operands: jax.checkpoint(bodies[0], **options)(*operands)
    return None if params["differentiated"] else Scope([(params["jaxpr"], args)], call)


def _shard_map(params: Any, args: Sequence[Node]) -> Scope:
    def call(bodies: Sequence[Body], operands: Sequence[Any]) -> Sequence[Any]:
        options = {name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
        body = lambda *shards: tuple(bodies[0](*shards))
        return jax.shard_map(body, axis_names=params["newly_manual_axes"], **options)(*operands)

    return Scope([(params["jaxpr"], ())], call)


def _jit(params: Any, args: Sequence[Node]) -> Scope:
    """Only a jit with shardings is still in the graph."""

    def call(bodies: Sequence[Body], operands: Sequence[Any]) -> Sequence[Any]:
        shardings = {name: params[name] for name in ("in_shardings", "out_shardings")}
        return jax.jit(lambda *operands: tuple(bodies[0](*operands)), **shardings)(*operands)

    return Scope([(params["jaxpr"], args)], call)


def _own_derivative(params: Any, args: Sequence[Node]) -> Scope:
    return Scope([(params["call_jaxpr"], ())], None)


_SCOPES: dict[str, Callable[[Any, Sequence[Node]], Scope | None]] = {
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "remat2": _remat,
    "shard_map": _shard_map,
    "jit": _jit,
    "custom_jvp_call": _own_derivative,
    "custom_vjp_call": _own_derivative,
}
