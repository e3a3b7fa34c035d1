"""Writes the entry point that jax-triton launches in place of a user's kernel.

jax-triton passes whole arrays, inputs before results, and no traced scalar. The entry point takes those,
and calls the kernel with pointers into views, with constants for what is static and loads for what is not.
"""

import dataclasses
import functools
import hashlib
import linecache
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_spec.descriptors.tensor import TensorDesc
from pallas_spec.descriptors.view import DynamicIndex, DynamicStride, View, contiguous_strides, view

INT32_ELEMENTS = 2**31  # In a base of this many elements, offsets need 64 bits.


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    """An array that a kernel writes. Its `view` can be sliced and described like any other.

    It starts out as zeros if `zeroed`, and otherwise holds anything.
    """

    shape: tuple[int, ...]
    dtype: Any
    zeroed: bool = False

    def __post_init__(self) -> None:
        vars(self).update(shape=tuple(self.shape), dtype=jnp.dtype(self.dtype))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def view(self) -> View:
        return View(self, self.shape, contiguous_strides(self.shape))


class Tensor(NamedTuple):
    """What a Triton kernel receives for an array, a view, a descriptor or a `Result`.

    Attributes:
      ptr: Points at the view's first element. Traced indices are clamped into range.
      shape: Constants.
      strides: In elements: constants, or int32 scalars where they are run-time values, or int64 scalars
        in a base so large that an index times a stride could overflow.
      valid: Whether all traced indices are in range. The constant True if there is none.
      block: A descriptor's block, with 0 for None. Otherwise empty.
      ndim: A constant.
    """

    ptr: Any
    shape: tuple[int, ...]
    strides: tuple[Any, ...]
    valid: Any
    block: tuple[int, ...]
    ndim: int


@dataclasses.dataclass(frozen=True)
class _Pointer:
    view: View


@dataclasses.dataclass(frozen=True)
class _InRange:
    traced: tuple[DynamicIndex, ...]


@dataclasses.dataclass(frozen=True)
class _Int64:
    step: int | DynamicStride


def triton_tensor(x: Any) -> Tensor:
    """Splits `x` into pointer, extents and strides, for a kernel that takes them as separate arguments."""
    source, block = (x.view, x.block) if isinstance(x, TensorDesc) else (view(x), ())
    wide = source.base.size >= INT32_ELEMENTS
    strides = tuple(_Int64(s) if wide and s != 1 else s for s in source.strides)
    extents = tuple(n or 0 for n in block)  # Triton cannot test `x is None` of a tuple that holds None.
    return Tensor(_Pointer(source), source.shape, strides, _InRange(source.traced), extents, source.ndim)


class EntryPoint:
    """The entry point for one call: `function` takes pointers to `inputs` and then to `results`."""

    def __init__(
        self, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: Sequence[Result]
    ) -> None:
        self.inputs: list[Any] = []
        self._results = list(results)
        self._objects: list[Any] = []
        arguments = [*map(self._text, args), *(f"{name}={self._text(x)}" for name, x in kwargs.items())]
        pointers = [*(f"in{i}" for i in range(len(self.inputs))), *(f"out{i}" for i in range(len(results)))]
        body = [f"{self._object(kernel)}({', '.join(arguments)})"]
        self.function = jit_source(kernel.__name__, tuple(pointers), tuple(body), tuple(self._objects))

    def _text(self, x: Any) -> str:
        match x:
            case tuple() | list():
                _check_nesting(x)
                items = "".join(f"{self._text(item)}, " for item in x)
                return f"{self._object(type(x))}({items})" if hasattr(x, "_fields") else f"({items})"
            case Result():
                return self._text(x.view)
            case _Pointer(source):
                moves = [f"{self._clamped(idx)} * {idx.stride}" for idx in source.traced]
                return " + ".join([self._pointer(source.base), self._text(source.offset), *moves])
            case _InRange(traced):
                tests = [f"({self._clamped(idx)} == {self._load(idx.index)})" for idx in traced]
                return " & ".join(tests) or "True"
            case _Int64(step):
                return f"tl.full((), {self._text(step)}, tl.int64)"
            case DynamicStride(value, multiple):  # In this form the compiler can prove the alignment.
                return f"({self._load(value)} // {multiple} * {multiple})"
            case np.generic():
                return literal(x.item())
            case None | int() | float() | str():
                return literal(x)
            case jax.Array() | np.ndarray() if not x.shape:
                return self._load(x)
            case jax.Array() | np.ndarray() | View() | TensorDesc():
                return self._text(triton_tensor(x))
        if not type(x).__module__.startswith("triton."):
            raise TypeError(
                f"A Triton kernel takes arrays, views, descriptors, numbers, strings, None, Triton's dtypes "
                f"and functions, and tuples of these, but got {x!r}."
            )
        return self._object(x)

    def _clamped(self, idx: DynamicIndex) -> str:
        return f"tl.minimum(tl.maximum({self._load(idx.index)}, 0), {idx.extent - 1}).to(tl.int64)"

    def _load(self, scalar: Any) -> str:
        return f"tl.load({self._pointer(jnp.asarray(scalar))})"

    def _pointer(self, base: Any) -> str:
        if not isinstance(base, Result):
            return f"in{_position(self.inputs, base)}"
        if base not in self._results:
            raise ValueError(f"A kernel writes only what `results` lists, which lacks {base}. Add it there.")
        return f"out{self._results.index(base)}"

    def _object(self, x: Any) -> str:
        return f"object{_position(self._objects, x)}"


def _check_nesting(items: Sequence[Any]) -> None:
    """Refuses a tuple whose last constants Triton 3.6 would lose: it types it at its last plain item."""
    nested = [isinstance(x, tuple | list) or len(getattr(x, "shape", ())) > 0 for x in items]
    if any(nested) and not all(nested) and not isinstance(items[-1], int | float | str | None):
        raise TypeError(
            f"A tuple that mixes arrays or tuples with other values must end with a constant, but got "
            f"{[type(x).__name__ for x in items]}. Reorder it, or pass its items as separate arguments."
        )


def literal(x: float | str | None) -> str:
    """Returns the source text of a constant."""
    if isinstance(x, float):
        return repr(float(x)) if math.isfinite(x) else f'float("{x}")'
    return repr(int(x) if isinstance(x, int) and not isinstance(x, bool) else x)


@functools.cache
def jit_source(
    name: str, parameters: tuple[str, ...], body: tuple[str, ...], objects: tuple[Any, ...]
) -> Any:
    """Builds a `triton.jit` function from source that sees `tl`, and `objects` as object0, object1, ..."""
    import triton

    lines = [f"def {name}({', '.join(parameters)}):\n", *(f"    {line}\n" for line in body)]
    source = "".join(lines)
    digest = hashlib.sha256(source.encode()).hexdigest()[:16]
    filename = f"<pallas_spec {digest}>"
    linecache.cache[filename] = (len(source), None, lines, filename)  # Triton reads a function's source.
    scope = {"__name__": f"generated_{digest}", "tl": triton.language}
    scope |= {f"object{i}": x for i, x in enumerate(objects)}
    exec(compile(source, filename, "exec"), scope)
    return triton.jit(scope[name])


def _position(known: list[Any], x: Any) -> int:
    """Returns the index of the object `x` in `known`, after appending it if it is new."""
    if not any(x is other for other in known):
        known.append(x)
    return next(i for i, other in enumerate(known) if x is other)
