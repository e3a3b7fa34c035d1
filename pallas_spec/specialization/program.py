"""Whether a function is the same program for concrete constants as for traced ones.

It need not be. `isinstance(c, int)` and `c is True` are false of a tracer, and raise nothing. And Python
computes with unbounded integers and in float64, where on the device `n * n` may wrap and `1 - beta` cancel.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from pallas_spec.tracing import bodies, opened, params_text

ULPS = 4

type Node = int | np.ndarray  # The number of the step that gives it, or a known array.


def same_program(general: Any, constants: Mapping[int, Any], own: Any) -> bool:
    """Whether `own` is `general` with these inputs compiled in. Each is a jaxpr and its results' shapes."""
    types = lambda shapes: (jax.tree.structure(shapes), [(x.shape, x.dtype) for x in jax.tree.leaves(shapes)])
    if types(general[1]) != types(own[1]):
        return False
    (steps, arrays), (own_steps, own_arrays) = (_FlatJaxpr(x, constants).listing() for x, _ in (general, own))
    return steps == own_steps and all(map(_is_close, arrays, own_arrays))


class _FlatJaxpr:
    """A jaxpr with its calls inlined, and with the work on constants alone carried out."""

    def __init__(self, closed: Any, constants: Mapping[int, Any]) -> None:
        self._steps: list[tuple[Any, Sequence[Node]]] = []  # What each does, and its operands.
        self._effects: list[Node] = []
        self._largest = max(map(np.size, constants.values()))  # Nothing larger is computed here.
        inputs = [
            self._constant(constants[i], aval) if i in constants else self._step(("input", i))
            for i, aval in enumerate(closed.in_avals)
        ]
        self._results = self._follow(closed, inputs)

    def listing(self) -> tuple[list[Any], list[np.ndarray]]:
        """Lists the live steps and the known arrays, in an order that depends only on the flow of data."""
        queue, steps, arrays = [self._step("results", [*self._results, *self._effects])], [], []
        numbers = {queue[0]: 0}
        for step in queue:
            what, operands = self._steps[step]
            for x in operands:
                if not isinstance(x, int):
                    arrays.append(x)
                elif numbers.setdefault(x, len(queue)) == len(queue):
                    queue.append(x)
            steps.append((what, [numbers[x] if isinstance(x, int) else x.shape for x in operands]))
        return steps, arrays

    def _step(self, what: Any, operands: Sequence[Node] = ()) -> int:
        self._steps.append((what, operands))
        return len(self._steps) - 1

    def _constant(self, x: Any, aval: Any) -> Node:
        is_large_on_device = isinstance(x, jax.Array) and aval.size > self._largest
        if isinstance(x, jax.core.Tracer) or not _is_numeric(aval) or is_large_on_device:
            return self._step(("constant", id(x)))
        with np.errstate(over="ignore"):
            return np.asarray(x).astype(aval.dtype, copy=False)

    def _follow(self, closed: Any, inputs: Sequence[Node]) -> list[Node]:
        jaxpr, consts = opened(closed)
        known = dict(zip(jaxpr.invars, inputs))
        known |= {x: self._constant(value, x.aval) for x, value in zip(jaxpr.constvars, consts)}
        read = lambda x: self._constant(x.val, x.aval) if isinstance(x, core.Literal) else known[x]
        for eqn in jaxpr.eqns:
            known.update(zip(eqn.outvars, self._apply(eqn, list(map(read, eqn.invars)))))
        return list(map(read, jaxpr.outvars))

    def _apply(self, eqn: Any, xs: list[Node]) -> list[Node]:
        name, params, avals = eqn.primitive.name, eqn.params, [x.aval for x in eqn.outvars]
        if name == "jit":
            return self._follow(params["jaxpr"], xs)
        if name in ("convert_element_type", "pvary") and eqn.invars[0].aval.dtype == avals[0].dtype:
            return xs
        if bodies(eqn):
            xs, params = self._through_bodies(eqn, xs), {k: params.get(k) for k in ("length", "reverse")}
        elif (arrays := self._evaluate(eqn, xs)) is not None:
            return arrays
        elif name == "integer_pow":  # This and the next two are JAX's own tests of a type.
            name, params, xs = "pow", {}, [*xs, np.asarray(params["y"])]
        elif name == "slice" and set(params["strides"] or ()) <= {1}:
            name, params, xs = "dynamic_slice", {}, [*xs, *map(np.asarray, params["start_indices"])]
        elif name == "dynamic_slice":
            params = {}
        step = self._step((name, params_text(params)), xs)
        if eqn.effects:
            self._effects.append(step)
        types = [(getattr(x, "shape", ()), getattr(x, "dtype", None)) for x in avals]
        return [self._step((i, *each), [step]) for i, each in enumerate(types)]

    def _through_bodies(self, eqn: Any, xs: list[Node]) -> list[Node]:
        """Returns the results of an equation's bodies, after the index that picks one for `cond`."""
        results = xs[:1] if eqn.primitive.name == "cond" else []
        for body, places in bodies(eqn):
            inputs = [xs[i] for i in places]
            first = len(inputs) - _changing(eqn, opened(body)[0])
            inputs[first:] = [self._step(("each trip", i), [x]) for i, x in enumerate(inputs[first:])]
            results += self._follow(body, inputs)
        return results

    def _evaluate(self, eqn: Any, xs: list[Node]) -> list[Node] | None:
        is_small = all(_is_numeric(x.aval) and x.aval.size <= self._largest for x in eqn.outvars)
        if not xs or any(isinstance(x, int) for x in xs) or eqn.effects or not is_small:
            return None
        with contextlib.suppress(Exception), jax.core.eval_context():  # Some run only on their mesh.
            results = eqn.primitive.bind(*xs, **eqn.params)
            return list(map(np.asarray, results if eqn.primitive.multiple_results else [results]))
        return None


def _changing(eqn: Any, body: Any) -> int:
    """Counts the inputs of a body, the last ones, that differ from one trip of a loop to the next."""
    if eqn.primitive.name != "scan":
        return len(eqn.outvars) if eqn.primitive.name == "while" else 0
    carried = sum(x.aval.ndim == y.aval.ndim for x, y in zip(body.outvars, eqn.outvars))
    return carried + sum(x.aval.ndim != y.aval.ndim for x, y in zip(body.invars, eqn.invars))


def _is_numeric(aval: Any) -> bool:
    return hasattr(aval, "dtype") and any(jnp.issubdtype(aval.dtype, x) for x in (jnp.bool_, jnp.number))


def _is_close(x: np.ndarray, y: np.ndarray) -> bool:
    if not all(jnp.issubdtype(z.dtype, jnp.inexact) for z in (x, y)):
        return np.array_equal(x, y)
    wide = np.complex128 if "c" in (x.dtype.kind, y.dtype.kind) else np.float64
    eps = min(float(jnp.finfo(dtype).eps) for dtype in (y.dtype, np.float32))
    return np.array_equal(x, y) or np.allclose(x.astype(wide), y.astype(wide), ULPS * eps, 0, equal_nan=True)
