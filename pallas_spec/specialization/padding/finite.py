"""Whether padding may be NaN where a causal mask hides it behind a weight of 0, which does not stop a NaN.

Padding becomes NaN where a program divides by it or the like, looks its positions up past a table's end, or
masks all of its row. Signs are followed to tell `x / norm` from `x / (norm + eps)`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import lax

from pallas_spec.specialization.padding.value import Sign, Value

_POSITIVE = ("exp", "exp2", "logistic", "cosh")
_KEEP_THE_WEAKEST = (
    *("broadcast_in_dim", "concatenate", "convert_element_type", "copy", "name", "reshape", "reshard"),
    *("sharding_constraint", "slice", "split", "squeeze", "stop_gradient", "transpose"),
    *("cumsum", "div", "min", "mul", "reduce_max", "reduce_min", "reduce_sum", "rsqrt", "sqrt"),
)
# The operand that needs a sign for a finite result, and that sign. None means that no sign is enough.
_DOMAINS: Mapping[str, tuple[int, Sign | None]] = {
    **dict.fromkeys(("div", "rem"), (1, Sign.POSITIVE)),
    **dict.fromkeys(("rsqrt", "log", "pow", "lgamma", "digamma"), (0, Sign.POSITIVE)),
    **dict.fromkeys(("sqrt", "log1p"), (0, Sign.NONNEGATIVE)),
    **dict.fromkeys(("acos", "acosh", "asin", "atanh", "erf_inv"), (0, None)),
}


class MayBeNaN(Exception):
    """A product with 0 hides padding that may be NaN. The message names the operation that may make it so."""


def followed(name: str, eqn: Any, xs: Sequence[Value], results: Sequence[Value], where: str) -> list[Value]:
    """Adds `sign`, `nan` and `in_padded_loop` to the results of an equation of the padded trace."""
    nan = next((x.nan for x in xs if x.nan), None)
    if any(map(_sums_padding, _summed_axes(name, eqn), xs)):
        if nan:
            raise MayBeNaN(nan)
        if name == "dot_general" and any(x.facts.masks_anywhere for x in xs):
            nan = f"a row that the mask may leave empty, in {where}"
    floating = any(jnp.issubdtype(x.aval.dtype, jnp.floating) for x in eqn.outvars)
    params = getattr(eqn, "params", {})
    if floating and (_leaves_its_domain(name, params, xs) or _overruns_a_table(name, params, xs)):
        nan = nan or where
    sign = _sign(name, eqn, xs) if floating else Sign.ANY
    looped = any(x.in_padded_loop for x in xs)
    holds_padding = lambda x: x.runs or looped
    return [
        replace(x, sign=sign, nan=nan if holds_padding(x) else None, in_padded_loop=looped) for x in results
    ]


def _summed_axes(name: str, eqn: Any) -> Sequence[Sequence[int]]:
    if name == "dot_general":
        return eqn.params["dimension_numbers"][0]
    return [eqn.params["axes"]] if name.startswith(("reduce_", "arg")) and "axes" in eqn.params else []


def _sums_padding(axes: Sequence[int], x: Value) -> bool:
    return bool(set(axes) & set(x.padded))


def _sign_of(x: Value) -> Sign:
    constant = x.facts.constant
    return x.sign if constant is None else Sign((constant >= 0) + (constant > 0))


def _sign(name: str, eqn: Any, xs: Sequence[Value]) -> Sign:
    signs = [_sign_of(x) for x in xs]
    if name in _POSITIVE:
        return Sign.POSITIVE
    squares = name == "mul" and eqn.invars[0] is eqn.invars[1]
    if squares or name in ("abs", "square") or (name == "integer_pow" and eqn.params["y"] % 2 == 0):
        return max(signs[0], Sign.NONNEGATIVE)
    if name == "pow" and xs[1].facts.constant is not None and xs[1].facts.constant % 2 == 0:
        return max(signs[0], Sign.NONNEGATIVE)
    if name == "max" or (name == "add" and min(signs) > Sign.ANY):
        return max(signs)
    if name == "select_n":
        triangle = xs[0].facts.triangle
        if triangle and triangle.diagonal is not None and min(signs[1:]) > Sign.ANY:
            return signs[1 + int(triangle.diagonal)]  # That of each row's sum, which a softmax divides by.
        return min(signs[1:])
    if name in ("pow", "integer_pow"):
        return signs[0]
    return min(signs) if name in _KEEP_THE_WEAKEST else Sign.ANY


def _leaves_its_domain(name: str, params: Mapping[str, Any], xs: Sequence[Value]) -> bool:
    if name in ("pow", "integer_pow"):
        power = params["y"] if name == "integer_pow" else xs[1].facts.constant
        if power is not None and power >= 0 and power % 1 == 0:
            return False
        name = "sqrt" if power is not None and power > 0 else "rsqrt"
    if name not in _DOMAINS:
        return False
    place, needed = _DOMAINS[name]
    x = xs[place]
    return bool(x.runs or x.in_padded_loop) and (needed is None or _sign_of(x) < needed)


def _overruns_a_table(name: str, params: Mapping[str, Any], xs: Sequence[Value]) -> bool:
    """Whether padded positions may index past a table's end, in a gather that fills with NaN or in an op."""
    if name != "jit" and (name != "gather" or params["mode"] != lax.GatherScatterMode.FILL_OR_DROP):
        return False
    tables = [x.shapes[1][0] for x in xs if x.shapes[1] and not x.padded]
    for x in xs:
        terms = x.facts.terms or {}
        for axis in set(x.padded) & set(terms):
            if name == "gather" and set(terms) - {axis, None}:  # An offset that is known only at run time.
                return True
            real, padded = (terms[axis] * shape[axis] + terms.get(None, 0) for shape in x.shapes)
            if any(real <= rows < padded for rows in tables):
                return True
    return False
