"""Translates an epilogue, which is an elementwise JAX function, into a Triton function."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from pallas_spec.triton_bridge.codegen import literal

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FORMS = {
    **{name: f"{{0}} {operator} {{1}}" for name, operator in _OPERATORS.items()},
    **{name: f"tl.{name}({{0}})" for name in ("abs", "exp", "exp2", "log", "rsqrt", "sqrt")},
    "clamp": "tl.clamp({1}, {0}, {2}, tl.PropagateNan.ALL)",
    "convert_element_type": "{0}",
    "max": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "min": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "neg": "{0} * -1.0",
    "select_n": "tl.where({0}, {2}, {1})",
    "square": "{0} * {0}",
}


class NotTranslatable(Exception):
    """The message names the operation."""


def source_of(
    fn: Callable[..., Sequence[jax.Array]], arguments: int
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The parameters and lines of a function from float32 blocks to a tuple of them."""
    lines: list[str] = []

    def define(expression: str, dtype: Any) -> str:
        name = f"v{len(lines)}"
        held = f"({expression}) != 0" if dtype == jnp.bool_ else f"tl.cast({expression}, tl.float32)"
        lines.append(f"{name} = {held}")
        return name

    def inline(closed: Any, inputs: Sequence[str]) -> list[str]:
        constant = lambda x, dtype: define(f"tl.full((), {literal(float(x))}, tl.float32)", dtype)
        names = dict(zip(closed.jaxpr.invars, inputs, strict=True))
        names |= {var: constant(x, var.aval.dtype) for var, x in zip(closed.jaxpr.constvars, closed.consts)}
        read = lambda atom: (
            constant(atom.val, jnp.result_type(atom.val)) if isinstance(atom, core.Literal) else names[atom]
        )
        for eqn in closed.jaxpr.eqns:
            operands = [read(atom) for atom in eqn.invars]
            if eqn.primitive.name == "jit":
                names.update(zip(eqn.outvars, inline(eqn.params["jaxpr"], operands), strict=True))
            else:
                (out,) = eqn.outvars
                names[out] = define(_expression(eqn, operands), jnp.result_type(out.aval))
        return [read(atom) for atom in closed.jaxpr.outvars]

    parameters = tuple(f"x{i}" for i in range(arguments))
    results = inline(jax.make_jaxpr(fn)(*[jax.ShapeDtypeStruct((), jnp.float32)] * arguments), parameters)
    return parameters, (*lines, f"return ({', '.join(results)},)")


def _expression(eqn: Any, operands: Sequence[str]) -> str:
    name = eqn.primitive.name
    if name == "integer_pow":
        product = " * ".join([operands[0]] * abs(eqn.params["y"])) or "1.0"
        return product if eqn.params["y"] >= 0 else f"1.0 / ({product})"
    if name not in _FORMS:
        raise NotTranslatable(f"its epilogue has no {name}")
    return _FORMS[name].format(*operands)
