"""Python values as parts of a jit cache key."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np


def tag(value: Any) -> tuple[Any, ...]:
    """A key that tells 2 from 2.0 and 0.0 from -0.0, and under which NaN equals NaN."""
    kind = type(value)
    if kind in (int, bool, str) or value is None:
        return kind, value
    if isinstance(value, float):
        return kind, value.hex()
    if isinstance(value, complex):
        return kind, repr(value)
    if isinstance(value, tuple | list):
        return kind, tuple(map(tag, value))
    if isinstance(value, Mapping):
        return Mapping, frozenset((tag(name), tag(item)) for name, item in value.items())
    if isinstance(value, functools.partial):
        return kind, tag((value.func, value.args, value.keywords))
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        host = np.asarray(value)
        return np.ndarray, host.dtype, host.shape, host.tobytes()
    return kind, value


def describe(value: Any) -> str:
    """A short text for a static value that is the same in every process."""
    if isinstance(value, functools.partial):
        parts = [*map(describe, value.args), *(f"{k}={describe(v)}" for k, v in value.keywords.items())]
        return f"{describe(value.func)}({','.join(parts)})"
    if isinstance(value, tuple | list):
        return f"({','.join(map(describe, value))})"
    if hasattr(value, "__name__"):
        return str(value.__name__)
    return type(value).__name__ if type(value).__repr__ is object.__repr__ else str(value)


@jax.tree_util.register_static
class Static[T]:
    """Carries `value` through jit and pytrees as a constant, compared by its tag."""

    __slots__ = ("key", "value")

    def __init__(self, value: T) -> None:
        self.value, self.key = value, tag(value)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self.key == other.key

    def __repr__(self) -> str:
        return f"Static({self.value!r})"


def entry[**P, R](*static: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Jits an op's public function, with the parameters named in `static` as part of its key.

    An eager call then costs one dispatch, and a model traces each distinct call once.
    """

    def decorate(fn: Callable[P, R]) -> Callable[P, R]:
        names = [p.name for p in inspect.signature(fn).parameters.values() if p.kind != p.KEYWORD_ONLY]

        def traced(options: Static[dict[str, Any]], /, **operands: Any) -> R:
            return fn(**operands, **options.value)  # type: ignore[call-arg]

        traced.__name__ = fn.__name__
        jitted = jax.jit(traced, static_argnums=0)

        @functools.wraps(fn)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            given = dict(zip(names, args), **kwargs)
            if len(given) != len(args) + len(kwargs):
                inspect.signature(fn).bind(*args, **kwargs)  # Raises Python's own TypeError.
            options = {name: given.pop(name) for name in static if name in given}
            for name, value in options.items():
                if isinstance(value, jax.core.Tracer):
                    raise TypeError(
                        f"{fn.__name__}: `{name}` is compiled into the kernel, but got the traced value "
                        f"{jax.typeof(value)}. Pass a Python value, or make it static in the enclosing jit."
                    )
                if isinstance(value, np.generic | np.ndarray | jax.Array):
                    options[name] = value.tolist()
            return jitted(Static(options), **given)

        return call

    return decorate
