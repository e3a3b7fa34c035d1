"""Whether padding may be NaN where a causal mask hides it behind a weight of 0, which does not stop a NaN.

Padding becomes NaN where a program divides by it or the like, looks its positions up past a table's end, or
masks all of its row. Intervals are followed to tell `x / norm` from `x / (norm + eps)`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_spec.op import Problem
from pallas_spec.specialization.padding import intervals
from pallas_spec.specialization.padding.intervals import LEAST_POSITIVE, Interval
from pallas_spec.specialization.padding.value import Value

_POSITIVE, _INSIDE_ONE = Interval(LEAST_POSITIVE), Interval(math.nextafter(-1, 0), math.nextafter(1, 0))
# The operand that must lie in an interval for the result to be finite, and that interval.
_DOMAINS: Mapping[str, tuple[int, Interval]] = {
    **dict.fromkeys(("div", "rem"), (1, _POSITIVE)),
    **dict.fromkeys(("rsqrt", "log", "lgamma", "digamma"), (0, _POSITIVE)),
    **dict.fromkeys(("acos", "asin", "atanh", "erf_inv"), (0, _INSIDE_ONE)),
    "sqrt": (0, Interval(0)),
    "log1p": (0, Interval(_INSIDE_ONE.low)),
    "acosh": (0, Interval(1)),
}


class MayBeNaN(Exception):
    """A product with 0 hides padding that may be NaN. The message names the operation that may make it so."""


def followed(
    name: str, eqn: Any, problem: Problem | None, xs: Sequence[Value], results: Sequence[Value], where: str
) -> list[Value]:
    """Adds what this module follows to the results of an equation of the padded trace, which may be an op."""
    nan = next((x.nan for x in xs if x.nan), None)
    if any(set(axes) & set(x.padded) for axes, x in zip(_summed_axes(name, eqn), xs)):
        if nan:
            raise MayBeNaN(nan)
        if name == "dot_general" and any(x.facts.masks_anywhere for x in xs):
            nan = f"a row that the mask may leave empty, in {where}"
    if any(jnp.issubdtype(x.aval.dtype, jnp.floating) for x in eqn.outvars) and not nan:
        checks = (_leaves_domain, _overruns, _masks_features)
        fails = _op_fails(problem, xs) if problem else any(check(name, eqn, xs) for check in checks)
        nan = where if fails else None
    looped = any(x.in_padded_loop for x in xs)
    positional = all(x.positional or not _holds_padding(x) for x in xs)
    results = [
        replace(x, nan=None, in_padded_loop=looped, positional=positional, interval=Interval())
        for x in results
    ]
    results = [replace(x, nan=nan) if _holds_padding(x) else x for x in results]
    if results and name != "associative_scan" and _is_real(eqn.outvars[0].aval.dtype):
        found = _interval(name, eqn, xs)
        results = [
            replace(x, interval=found) if i == 0 or name == "split" else x for i, x in enumerate(results)
        ]
    return results


def _is_real(dtype: Any) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.bool_, jnp.integer, jnp.floating))


def _holds_padding(x: Value) -> bool:
    return bool(x.runs) or x.in_padded_loop


def _summed_axes(name: str, eqn: Any) -> Sequence[Sequence[int]]:
    if name == "dot_general":
        return eqn.params["dimension_numbers"][0]
    return [eqn.params["axes"]] if name.startswith(("reduce_", "arg")) and "axes" in eqn.params else []


def _interval(name: str, eqn: Any, xs: Sequence[Value]) -> Interval:
    bounds = [x.interval for x in xs]
    found = intervals.of_result(name, eqn, bounds)
    if name == "add" and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating):
        for x, other in (xs, xs[::-1]):  # An epsilon that is an argument.
            if x.interval.low >= 0 and not other.shapes[1] and other.interval == Interval():
                return _POSITIVE
    triangle = xs[0].facts.triangle if name == "select_n" else None
    if triangle and triangle.diagonal is not None and found.low == 0:
        # The diagonal keeps each row's sum positive, which is what a softmax divides by.
        return found._replace(low=min(bounds[1 + int(triangle.diagonal)].low, LEAST_POSITIVE))
    return found


def _leaves_domain(name: str, eqn: Any, xs: Sequence[Value]) -> bool:
    if name in ("pow", "integer_pow"):
        power = Interval(*[eqn.params["y"]] * 2) if name == "integer_pow" else xs[1].interval
        if power.low == power.high >= 0 and power.low % 1 == 0:
            return False
        name = "sqrt" if power.low > 0 else "rsqrt"
    if name not in _DOMAINS:
        return False
    place, domain = _DOMAINS[name]
    low, high = xs[place].interval
    return _holds_padding(xs[place]) and not domain.low <= low <= high <= domain.high


def _overruns(name: str, eqn: Any, xs: Sequence[Value]) -> bool:
    """Whether a gather that fills with NaN may be given padded positions past its table's end."""
    if name != "gather" or eqn.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return False
    table, indices = xs
    rows = min(
        (table.shapes[1][d] for d in eqn.params["dimension_numbers"].start_index_map), default=math.inf
    )
    return _are_positions(indices) and not 0 <= indices.interval.low <= indices.interval.high < rows


def _masks_features(name: str, eqn: Any, xs: Sequence[Value]) -> bool:
    """Whether the data chooses which of a token's own values become -inf, so that padding's all may."""
    if name != "select_n" or xs[0].positional or len({d for x in xs for d in x.runs}) != 1:
        return False
    return any(x.facts.constant == -math.inf for x in xs[1:]) and not all(x.positional for x in xs[1:])


def _op_fails(problem: Problem, xs: Sequence[Value]) -> bool:
    """Whether it may make finite padding NaN, or padded positions pass its first operand's rows."""
    if not problem.op.finite(**problem.options):
        return any(map(_holds_padding, xs))
    is_table = len(xs[0].shapes[1]) == 2 and not xs[0].padded
    integers = [jnp.issubdtype(x.dtype, jnp.integer) for x in jax.tree.leaves(problem.operands)]
    indices = [x for x, is_integer in zip(xs, integers) if is_integer and _are_positions(x)]
    return is_table and any(x.interval.high >= xs[0].shapes[1][0] for x in indices)


def _are_positions(x: Value) -> bool:
    return x.positional and bool(x.runs)
