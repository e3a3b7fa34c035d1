"""The arithmetic that a function does on its constants alone.

Python does it for a variant of their own, with unbounded integers and in float64. The general variant does it
on the device in 32 bits, where `n * n` may wrap and `1 - beta` may cancel.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from pallas_spec.jaxprs import NUMPY, bodies, opened

ULPS = 4
_MOVES = ("convert_element_type", "broadcast_in_dim", "reshape", "copy")


class Arithmetic:
    """That of the traced function `closed` on its inputs at `places`."""

    def __init__(self, closed: Any, places: Sequence[int]) -> None:
        self._places = places
        self._dtypes = [closed.in_avals[i].dtype for i in places]
        self._steps: list[tuple[Callable[..., Any], list[int], Any]] = []  # Each gives one more value.
        self._read: set[int] = set()  # The inputs that are computed with before they meet anything traced.
        self._opaque = False  # Whether it has integer arithmetic that is not followed here.
        self._collect(closed, {place: i for i, place in enumerate(places)})

    def _collect(self, closed: Any, given: Mapping[int, int]) -> list[int | None]:
        jaxpr = opened(closed)[0]
        known: dict[Any, Any] = {jaxpr.invars[place]: value for place, value in given.items()}
        find = lambda x: None if isinstance(x, core.Literal) else known.get(x)
        for eqn in jaxpr.eqns:
            values = list(map(find, eqn.invars))
            if all(value is None for value in values):
                continue
            values = [self._literal(x) if value is None else value for value, x in zip(values, eqn.invars)]
            for body, places in bodies(eqn):
                inner = {i: v for i, place in enumerate(places) if (v := values[place]) is not None}
                results = self._collect(body, inner)
                if eqn.primitive.name == "jit":
                    known.update(zip(eqn.outvars, results))
            if None in values or bodies(eqn) or not eqn.outvars:
                continue
            known_values, result = [value for value in values if value is not None], eqn.outvars[0].aval
            if eqn.primitive.name not in _MOVES:
                self._read.update(known_values)
            if not _is_real(result) or result.shape:
                continue
            if fn := _on_host(eqn):
                known[eqn.outvars[0]] = self._step(fn, known_values, result.dtype)
            else:  # Such as `2 ** n`. Functions of floats come from jnp, and are alike in every variant.
                self._opaque |= not jnp.issubdtype(result.dtype, jnp.floating)
        return list(map(find, jaxpr.outvars))

    def _literal(self, x: Any) -> int | None:
        if not (hasattr(x, "val") and _is_real(x.aval)) or x.aval.shape:
            return None
        return self._step(functools.partial(float, x.val), [], x.aval.dtype)

    def _step(self, fn: Callable[..., Any], arguments: list[int], dtype: Any) -> int:
        self._steps.append((fn, arguments, dtype))
        return len(self._places) + len(self._steps) - 1

    def is_reproduced(self, leaves: Sequence[Any]) -> bool:
        """Whether the device gets what Python does, for these inputs."""
        inputs = [leaves[place] for place in self._places]
        if self._opaque:
            return False
        if any(np.ndim(x) and i in self._read for i, x in enumerate(inputs)):
            return False  # NumPy would work on this array in 64 bits.
        exact = [0.0 if np.ndim(x) else float(x) for x in inputs]
        with np.errstate(all="ignore"):
            rounded = [_rounded(x, dtype) for x, dtype in zip(exact, self._dtypes)]
            for fn, arguments, dtype in self._steps:
                exact.append(float(fn(*(exact[i] for i in arguments))))
                rounded.append(_rounded(fn(*(rounded[i] for i in arguments)), dtype))
        dtypes = (*self._dtypes, *(dtype for _, _, dtype in self._steps))
        return all(map(_agree, exact, rounded, dtypes))


def _is_real(aval: Any) -> bool:
    kinds = (jnp.bool_, jnp.integer, jnp.floating)
    return hasattr(aval, "dtype") and any(jnp.issubdtype(aval.dtype, kind) for kind in kinds)


def _on_host(eqn: Any) -> Callable[..., Any] | None:
    name, dtype = eqn.primitive.name, eqn.outvars[0].aval.dtype
    if dtype.itemsize < 4 and jnp.issubdtype(dtype, jnp.floating):
        return None
    if name == "integer_pow":
        return lambda x: np.power(x, eqn.params["y"])
    if name == "select_n":
        return lambda which, *cases: cases[int(which)]
    if name == "and" and dtype == np.bool_:
        return min
    if name in ("div", "convert_element_type") and jnp.issubdtype(dtype, jnp.integer):
        return lambda *xs: np.trunc(NUMPY[name](*xs))
    return NUMPY.get(name)


def _rounded(x: Any, dtype: Any) -> float:
    if jnp.issubdtype(dtype, jnp.integer):
        return float(np.clip(float(x), float(jnp.iinfo(dtype).min), float(jnp.iinfo(dtype).max)))
    return float(np.float64(x).astype(dtype))


def _agree(exact: float, rounded: float, dtype: Any) -> bool:
    if dtype == np.bool_:
        return bool(exact) == bool(rounded)
    allowed = ULPS * float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.floating) else 0
    return (
        exact == rounded
        or abs(exact - rounded) <= allowed * abs(exact)
        or (exact != exact and rounded != rounded)
    )
