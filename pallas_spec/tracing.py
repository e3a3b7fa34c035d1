"""Helpers for tracing functions and for reading jaxprs."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from pallas_spec import settings

# Elementwise primitives on the host.
NUMPY: dict[str, Any] = {
    **{name: getattr(np, name) for name in ("abs", "sign", "exp", "exp2", "log", "sqrt", "square")},
    **dict.fromkeys(("add", "add_any"), np.add),
    **dict.fromkeys(("copy", "stop_gradient", "convert_element_type", "name"), lambda x: x),
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "rem": np.fmod,
    "pow": np.power,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "shift_left": lambda x, bits: x * np.exp2(bits),
}


def trace_references(fn: Callable[..., Any], *args: Any) -> Any:
    """Returns the jaxpr of `fn` with each op as its reference, which traces faster, and the result shapes."""
    with settings.backend("xla"):
        return jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*args)


def opened(closed: Any) -> tuple[Any, Sequence[Any]]:
    """Returns the open jaxpr and the constants of a jaxpr that may be closed."""
    return getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())


def bodies(eqn: Any) -> list[tuple[Any, Sequence[int]]]:
    """Returns the jaxprs that an equation runs, each with the positions of the operands that it takes."""
    params, places = eqn.params, range(len(eqn.invars))
    if eqn.primitive.name == "cond":
        return [(branch, places[1:]) for branch in params["branches"]]
    if eqn.primitive.name == "while":
        split, carry = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return [
            (params["cond_jaxpr"], [*places[:split], *places[carry:]]),
            (params["body_jaxpr"], places[split:]),
        ]
    body = params.get("call_jaxpr" if "call_jaxpr" in params else "jaxpr")
    is_reduction = eqn.primitive.name in ("reduce", "reduce_window")
    if is_reduction or not isinstance(body, core.Jaxpr | core.ClosedJaxpr):
        return []
    inner = opened(body)[0]
    fits = (len(inner.invars), len(inner.outvars)) == (len(places), len(eqn.outvars))
    return [(body, places)] if fits else []


def params_text(params: Mapping[str, Any]) -> str:
    """Prints an equation's parameters without addresses, so that two traces can be compared."""
    return re.sub(r" at 0x\w+", "", str(params))


def substituted(values: Sequence[Any], places: Iterable[int], new: Iterable[Any]) -> list[Any]:
    """Returns `values` with `new` at these positions, for tracing a function of only some arguments."""
    given = dict(zip(places, new))
    return [given.get(i, x) for i, x in enumerate(values)]


def run_under_jit(primitive: core.Primitive) -> None:
    """Lets a primitive that has only a lowering be called eagerly, also under `jax.disable_jit`."""

    def run(*args: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return jax.jit(lambda *args: primitive.bind(*args, **params))(*args)

    primitive.def_impl(run)
