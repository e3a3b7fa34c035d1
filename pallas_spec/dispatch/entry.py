"""`entry`: the boundary between a caller's values and an op's traced code."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from pallas_spec import settings
from pallas_spec.cache_key import Static
from pallas_spec.descriptors.view import is_wrapper, unwrapped

_NUMPY = (np.ndarray, np.generic)  # A tuple, as each eager call tests every operand against it.


def entry[**P, R](*static: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Jits an op's public function, with the parameters named in `static` as part of its key.

    An eager call then costs one dispatch, and a model traces each distinct call once.
    """

    def decorate(fn: Callable[P, R]) -> Callable[P, R]:
        signature = inspect.signature(fn)
        names = [p.name for p in signature.parameters.values() if p.kind != p.KEYWORD_ONLY]
        known = {*signature.parameters, *static}

        def traced(options: Static[dict[str, Any]], /, **operands: Any) -> R:
            with settings.standard_promotion():
                operands = jax.tree.map(unwrapped, operands, is_leaf=is_wrapper)
                return fn(**operands, **options.value)  # type: ignore[call-arg]

        traced.__name__ = fn.__name__
        jitted = jax.jit(traced, static_argnums=0)

        @functools.wraps(fn)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            given = dict(zip(names, args), **kwargs)
            if len(given) != len(args) + len(kwargs) or not known.issuperset(kwargs):
                signature.bind(*args, **kwargs)  # Raises Python's own TypeError.
            options = {name: given.pop(name) for name in static if name in given}
            for name, value in options.items():
                if isinstance(value, jax.core.Tracer):
                    raise TypeError(
                        f"{fn.__name__}: `{name}` is compiled into the kernel, but got the traced value "
                        f"{jax.typeof(value)}. Pass a Python value, or make it static in the enclosing jit."
                    )
                if isinstance(value, np.generic | np.ndarray | jax.Array):
                    options[name] = value.tolist()
            require_no_wraparound(fn.__name__, given.items())
            return jitted(Static(options), **given)

        return call

    return decorate


def require_no_wraparound(op: str, operands: Iterable[tuple[str | int, object]]) -> None:
    """Refuses NumPy integers that jit would silently narrow, which could turn a bad index into a good one."""
    for name, operand in operands:
        for x in jax.tree.leaves(operand):
            if isinstance(x, _NUMPY) and x.dtype.kind in "iu" and x.itemsize > 4:
                narrow = jax.dtypes.canonicalize_dtype(x.dtype)
                if (wrong := np.extract(x != x.astype(narrow), x)).size:
                    raise ValueError(
                        f"{op.lstrip('_')}: operand `{name}` must fit {narrow}, but holds {wrong[0]}. "
                        f"If that is meant, set jax_enable_x64."
                    )
