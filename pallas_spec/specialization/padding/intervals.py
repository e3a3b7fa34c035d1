"""Bounds on the elements of a primitive's result, from those of its operands."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

LEAST_POSITIVE = math.ulp(0)


class Interval(NamedTuple):
    """No element lies outside. An infinite end means that there is no bound."""

    low: float = -math.inf
    high: float = math.inf

    @classmethod
    def around(cls, *values: float) -> "Interval":
        return cls() if any(map(math.isnan, values)) else cls(min(values), max(values))

    @classmethod
    def of(cls, array: Any) -> "Interval":
        is_real = np.size(array) and np.dtype(array.dtype).kind != "c"
        return cls.around(float(np.min(array)), float(np.max(array))) if is_real else cls()


_UNCHANGED = (
    *("broadcast_in_dim", "copy", "dynamic_slice", "name", "reduce_max", "reduce_min", "reshape", "reshard"),
    *("sharding_constraint", "slice", "sort", "split", "squeeze", "stop_gradient", "top_k", "transpose"),
)
_RISING: Mapping[str, Callable[..., Any]] = {
    "add": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "clamp": lambda low, x, high: min(max(low, x), high),
    "floor": np.floor,
    "ceil": np.ceil,
    "sign": np.sign,
    "tanh": np.tanh,
    "sqrt": lambda x: math.sqrt(max(x, 0)),
    "exp": lambda x: max(np.exp(x), LEAST_POSITIVE),
    "logistic": lambda x: max(1 / (1 + np.exp(-x)), LEAST_POSITIVE),
    "convert_element_type": lambda x: x,
}


@np.errstate(all="ignore")
def of_result(name: str, eqn: Any, xs: Sequence[Interval]) -> Interval:
    """Returns the bounds of an equation's first result."""
    dtype = eqn.outvars[0].aval.dtype
    if dtype == np.bool_:
        return _compared(name, *xs) if name in ("lt", "ge") else Interval(0, 1)
    found = _exactly(name, eqn, xs)
    return Interval(*map(float, np.trunc(found))) if dtype.kind in "iu" else found


def _exactly(name: str, eqn: Any, xs: Sequence[Interval]) -> Interval:
    if name in _UNCHANGED:
        return xs[0]
    if name in _RISING:
        return Interval.around(*(float(_RISING[name](*ends)) for ends in zip(*xs)))
    if name == "iota":
        return Interval(0, eqn.params["shape"][eqn.params["dimension"]] - 1)
    if name in ("neg", "sub"):
        left = xs[0] if name == "sub" else Interval(0, 0)
        return Interval.around(left.low - xs[-1].high, left.high - xs[-1].low)
    if name == "abs":
        return Interval(max(xs[0].low, -xs[0].high, 0), max(xs[0].high, -xs[0].low))
    if _is_square(name, eqn, xs):
        return Interval(LEAST_POSITIVE if xs[0].low > 0 else 0)
    if name in ("rsqrt", "pow", "integer_pow") and xs[0].low >= 0:
        return Interval(min(xs[0].low, LEAST_POSITIVE))
    if name == "mul":
        return _product(*xs)
    if name == "div" and xs[1].low > 0:
        return _product(xs[0], Interval(max(1 / xs[1].high, LEAST_POSITIVE), float(np.reciprocal(xs[1].low))))
    if name == "rem" and xs[1].low > 0:
        return Interval(
            0 if xs[0].low >= 0 else -xs[1].high, xs[1].high - 1 if _is_whole(eqn) else xs[1].high
        )
    if name in ("reduce_sum", "cumsum"):
        axes = eqn.params["axes"] if name == "reduce_sum" else [eqn.params["axis"]]
        return _product(xs[0], Interval(1, math.prod(eqn.invars[0].aval.shape[d] for d in axes)))
    if name in ("select_n", "concatenate"):
        taken = (
            xs if name == "concatenate" else [x for i, x in enumerate(xs[1:]) if xs[0].low <= i <= xs[0].high]
        )
        return Interval.around(*(end for x in taken or xs for end in x))
    return Interval()


def _is_whole(eqn: Any) -> bool:
    return eqn.outvars[0].aval.dtype.kind in "iu"


def _is_square(name: str, eqn: Any, xs: Sequence[Interval]) -> bool:
    if name in ("mul", "dot_general"):
        sides = eqn.params.get("dimension_numbers", ())
        diagonal = all(left == right for left, right in sides)
        whole = not sides or sum(len(left) for left, _ in sides) == eqn.invars[0].aval.ndim
        return eqn.invars[0] is eqn.invars[1] and diagonal and whole
    if name == "pow":
        return xs[1].low == xs[1].high and xs[1].low % 2 == 0
    return name == "square" or (name == "integer_pow" and eqn.params["y"] % 2 == 0)


def _product(x: Interval, y: Interval) -> Interval:
    found = Interval.around(*(a and b and a * b for a in x for b in y))
    return found._replace(low=max(found.low, LEAST_POSITIVE)) if min(x.low, y.low) > 0 else found


def _compared(name: str, x: Interval, y: Interval) -> Interval:
    less = Interval(float(x.high < y.low), float(x.low < y.high))
    return less if name == "lt" else Interval(1 - less.high, 1 - less.low)
