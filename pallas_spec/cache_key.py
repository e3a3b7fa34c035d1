"""Python values as parts of a jit cache key."""

import collections
import contextlib
import dataclasses
import functools
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

# Objects and functions of these packages hold no state of a user's, and are compared as they compare.
_OPAQUE = sys.stdlib_module_names - {"argparse", "types"} | {"jax", "jaxlib", "numpy", "pallas_spec"}


def tag(value: object, seen: dict[int, int] | None = None) -> tuple[Any, ...]:
    """Returns a key that tells 2 from 2.0 and 0.0 from -0.0, and under which NaN equals NaN.

    It holds a snapshot of what an object or a function refers to. `seen` numbers those met on the way here.
    """
    kind = type(value)
    if kind in (int, bool, str) or value is None:
        return kind, value
    if isinstance(value, float):
        return kind, value.hex()
    if isinstance(value, complex):
        return kind, repr(value)
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, jax.Array):
        return jax.Array, jax.typeof(value), _Same(value) if seen else _bytes(value)
    if isinstance(value, tuple | list | frozenset | collections.deque):
        items = (tag(item, seen) for item in value)
        return kind, frozenset(items) if kind is frozenset else tuple(items)
    if isinstance(value, Mapping):
        return Mapping, tuple((tag(name, seen), tag(item, seen)) for name, item in value.items())
    if isinstance(value, functools.partial):
        return kind, tag((value.func, value.args, value.keywords), seen)
    if isinstance(value, jax.tree_util.PyTreeDef):  # Its own comparison takes 2 for 2.0 in a static field.
        return kind, tag((value.node_data(), value.children()), seen or {id(value): 0})
    return _tag_object(value, seen or {})


def _tag_object(value: object, seen: dict[int, int]) -> tuple[Any, ...]:
    if id(value) in seen:
        return None, seen[id(value)]
    nested, seen[id(value)] = bool(seen), len(seen)
    # Inside another object it may be unhashable, and then its state stands for it.
    own = None if nested and type(value).__hash__ is None else value
    return type(value), own, *(tag(part, seen) for part in _state(value))


def _state(value: object) -> Iterator[Any]:
    if isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, set):
        yield frozenset(value)
    elif isinstance(value, type):
        yield [_data(vars(cls)) for cls in value.__mro__ if _package(cls) not in _OPAQUE]
    elif isinstance(value, types.FunctionType):
        if _package(value) not in _OPAQUE:
            yield from _captured(value)
    elif _package(type(value)) not in _OPAQUE and not isinstance(value, types.ModuleType):
        yield type(value), getattr(value, "__dict__", None)
        yield [getattr(value, name, None) for name in getattr(value, "__slots__", ())]


def _captured(fn: types.FunctionType) -> Iterator[Any]:
    """Yields a function's defaults, closure and named globals. Other modules' functions count by identity."""
    names, referred = list(_names(fn.__code__)), []
    for cell in fn.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            referred.append(cell.cell_contents)
    yield fn.__defaults__, fn.__kwdefaults__, vars(fn), referred.copy()
    for value in map(fn.__globals__.get, names):
        foreign = isinstance(value, types.FunctionType) and value.__globals__ is not fn.__globals__
        referred.append(value)
        yield _Same(value) if foreign else value
    for module in referred:
        if isinstance(module, types.ModuleType) and module.__name__.partition(".")[0] not in _OPAQUE:
            yield _data({name: vars(module).get(name) for name in names})


def _data(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Keeps the attributes of a class or a module that are data, not functions or descriptors."""
    is_data = lambda x: not (callable(x) or hasattr(type(x), "__get__"))
    return {name: x for name, x in attributes.items() if not name.startswith("__") and is_data(x)}


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)


def _package(definition: object) -> str:
    return (definition.__module__ or "").partition(".")[0]


def _bytes(x: jax.Array) -> bytes:
    is_key = jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(x) if is_key else x).tobytes()


@dataclasses.dataclass(frozen=True, eq=False)
class _Same:
    """Compares by identity. A JAX array never changes, so one that an object holds need not be read."""

    value: object

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value


def describe(value: Any) -> str:
    """Prints a static value briefly, and the same way in every process."""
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
