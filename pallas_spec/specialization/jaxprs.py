"""What the analyses of traced programs have in common."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend import core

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


def opened(closed: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr, closed or not, and its constants."""
    return getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())


def bodies(eqn: Any) -> list[tuple[Any, Sequence[int]]]:
    """The jaxprs that an equation runs, each with the places of the operands that it takes."""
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
    if not isinstance(body, core.Jaxpr | core.ClosedJaxpr) or eqn.primitive.name in (
        "reduce",
        "reduce_window",
    ):
        return []
    inner = opened(body)[0]
    return (
        [(body, places)] if (len(inner.invars), len(inner.outvars)) == (len(places), len(eqn.outvars)) else []
    )
