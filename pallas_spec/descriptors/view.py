"""Views: an array with shape, strides and offset, which kernels address in place."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, Self, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pallas_spec.descriptors.slicing import BaseSlice, find_base_slice
from pallas_spec.sizes import is_symbolic, needs_int64


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class DynamicStride:
    """A stride or offset that is known only at run time, and a power of two that divides it."""

    value: Any
    multiple_of: int = dataclasses.field(metadata={"static": True})

    def __mul__(self, factor: int) -> Stride:
        return DynamicStride(self.value * factor, self.multiple_of) if factor else 0

    def __add__(self, other: Stride) -> DynamicStride:
        divisor = other.multiple_of if isinstance(other, DynamicStride) else other
        return DynamicStride(self.value + value_of(other), math.gcd(self.multiple_of, divisor))

    __rmul__, __radd__ = __mul__, __add__


type Stride = int | DynamicStride


def value_of(step: Stride) -> Any:
    return step.value if isinstance(step, DynamicStride) else step


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class DynamicIndex:
    """A run-time index into a dimension that the view no longer has."""

    index: Any
    extent: int = dataclasses.field(metadata={"static": True})
    stride: int = dataclasses.field(metadata={"static": True})

    @property
    def valid(self) -> jax.Array:
        return (self.index >= 0) & (self.index < self.extent)

    @property
    def clamped(self) -> jax.Array:
        return jnp.clip(self.index, 0, self.extent - 1)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[d + 1 :]) for d in range(len(shape)))


def spans(shape: Sequence[int]) -> list[int]:
    return [n * stride for n, stride in zip(shape, contiguous_strides(shape))]


def keeping_sharding(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Reshapes `x`. On explicit axes JAX refuses one that both merges and splits dimensions."""
    given = jax.typeof(x).sharding
    if not any(given.spec.partitions):
        return x.reshape(shape)
    split = {span: axes for span, axes in zip(spans(x.shape), given.spec.partitions) if axes}
    count = lambda axes: math.prod(given.mesh.shape[a] for a in jax.tree.leaves(axes))
    fits = lambda n, span: n > 1 and span in split and n % count(split[span]) == 0
    spec = (split[span] if fits(n, span) else None for n, span in zip(shape, spans(shape)))
    return lax.reshape(x, shape, out_sharding=given.update(spec=jax.P(*spec)))


def poison(dtype: DTypeLike) -> np.ndarray:
    """Returns the value that a bad run-time index reads: NaN, the minimum for integers, or False."""
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(jnp.iinfo(dtype).min, dtype)
    return np.array(False if dtype == np.bool_ else np.nan, dtype)


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class View:
    """Element `i` is `base.ravel()[offset + i · strides]`. Make one with `view` or `as_strided`.

    As a pytree, its leaves are the base and whatever is known only at run time. The rest is in the
    treedef, and so in jit's cache key. Gradients are taken with respect to the base.

    Attributes:
      traced: The run-time indices that the view was taken with.
      base_size: Of the base that the view was made for. vmap, scan and shard_map may hand it another.
      passed: Whether it was flattened as a part of its base, which it then shares with no other view.
    """

    base: Any
    shape: tuple[int, ...]
    strides: tuple[Any, ...]
    offset: Any = 0
    traced: tuple[DynamicIndex, ...] = ()
    base_size: Any = None
    passed: bool = False

    def __post_init__(self) -> None:
        if self.base_size is None:
            object.__setattr__(self, "base_size", math.prod(self.base.shape))

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        steps = (*self.strides, self.offset)
        if DynamicStride not in map(type, steps):
            return (self.base, (), self.traced), (self.shape, steps, self.base_size)
        dynamic = tuple(s for s in steps if isinstance(s, DynamicStride))
        static_steps = tuple(None if isinstance(s, DynamicStride) else s for s in steps)
        return (self.base, dynamic, self.traced), (self.shape, static_steps, self.base_size)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: Sequence[Any]) -> Self:
        (shape, static_steps, size), (base, dynamic, traced) = static, children
        rest = iter(dynamic)
        *strides, offset = (next(rest) if s is None else s for s in static_steps)
        return cls(
            base, shape, tuple(strides), offset, traced, size, bool(traced) or math.prod(shape) != size
        )

    def __repr__(self) -> str:
        return f"View(shape={self.shape}, strides={self.strides}, offset={self.offset})"

    @property
    def dtype(self) -> np.dtype:
        return self.base.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return -(-self.size * jax.dtypes.itemsize_bits(self.dtype) // 8)

    @property
    def is_static(self) -> bool:
        """Whether all strides and the offset are known at trace time."""
        return not any(isinstance(s, DynamicStride) for s in (*self.strides, self.offset))

    @property
    def is_whole(self) -> bool:
        """Whether this is all of the base, in the base's own order."""
        if self.traced or not self.is_static or self.size != self.base.size:
            return False
        pairs = zip(self.shape, self.strides, contiguous_strides(self.shape))
        return all(extent == 1 or stride == wanted for extent, stride, wanted in pairs)

    @property
    def is_part(self) -> bool:
        """Whether it is smaller than its base, as a layer of a stack is."""
        return not is_symbolic(self.size, self.base.size) and self.size < self.base.size

    @property
    def valid(self) -> jax.Array | None:
        """Whether every run-time index is in range. None if there is no such index."""
        return jnp.all(jnp.stack([idx.valid for idx in self.traced])) if self.traced else None

    @property
    def base_slice(self) -> BaseSlice | None:
        """This view as a slice of its reshaped base, or None. In `axes`, traced indices come last."""
        if not self.is_static:
            return None
        shape = (*self.shape, *(idx.extent for idx in self.traced))
        strides = (*self.strides, *(idx.stride for idx in self.traced))
        with contextlib.suppress(jax.errors.InconclusiveDimensionOperation):  # Of symbolic sizes.
            return find_base_slice(self.base.size, shape, strides, self.offset)
        return None

    @property
    def T(self) -> View:
        return self.transpose()

    @property
    def mT(self) -> View:
        """This view with its last two dimensions swapped."""
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def transpose(self, *axes: Any) -> View:
        given = _as_tuple(axes) or tuple(reversed(range(self.ndim)))
        order = [d + self.ndim if d < 0 else d for d in given]
        if sorted(order) != list(range(self.ndim)):
            raise ValueError(
                f"transpose needs each of the view's {self.ndim} dimensions once, but got {given}."
            )
        return self._with([self.shape[d] for d in order], [self.strides[d] for d in order])

    def broadcast_to(self, shape: Sequence[int]) -> View:
        new = len(shape) - self.ndim
        fits = new >= 0 and all(old in (1, n) for old, n in zip(self.shape, shape[new:]))
        if not fits or any(n < 0 for n in shape):
            raise ValueError(
                f"broadcast_to adds leading dimensions and widens those of extent 1, "
                f"so {self.shape} cannot become {tuple(shape)}."
            )
        kept = [s if old == n else 0 for s, old, n in zip(self.strides, self.shape, shape[new:])]
        return self._with(shape, [0] * new + kept)

    def reshape(self, *shape: Any) -> View:
        """Returns the same elements in another shape. Raises where NumPy's reshape would copy."""
        if (result := self.try_reshape(_as_tuple(shape))) is None:
            raise ValueError(
                f"reshape merges only dimensions that are adjacent in memory, so shape {self.shape} with "
                f"strides {self.strides} cannot become {_as_tuple(shape)}. Call materialize() first."
            )
        return result

    def try_reshape(self, shape: Sequence[int]) -> View | None:
        """Like `reshape`, but returns None where that would raise for needing a copy."""
        known = math.prod(n for n in shape if n != -1)
        if list(shape).count(-1) == 1 and known:
            shape = [self.size // known if n == -1 else n for n in shape]
        if math.prod(shape) != self.size or any(n < 0 for n in shape):
            raise ValueError(f"reshape keeps the size, so {self.shape} cannot become {tuple(shape)}.")
        if tuple(shape) == self.shape:
            return self
        if self.size == 0 or self.is_whole:
            return self._with(shape, contiguous_strides(shape))
        old = [(n, s) for n, s in zip(self.shape, self.strides) if n != 1]
        strides: list[Stride] = []
        left, stride = 1, 1  # The part of the current run of adjacent dimensions that is not yet used.
        for extent in reversed(shape):
            while left % extent:
                more, next_stride = old.pop()
                if left == 1:
                    stride = next_stride
                elif next_stride != stride * left:
                    return None
                left *= more
            strides.insert(0, stride)
            left, stride = left // extent, stride * extent
        return self._with(shape, strides)

    def __getitem__(self, index: Any) -> View:
        shape, strides, offset, traced = [], [], self.offset, self.traced
        dims = iter(enumerate(zip(self.shape, self.strides)))
        for item in expanded_index(index, self.shape):
            if item is None:
                shape.append(1)
                strides.append(0)
                continue
            dim, (extent, stride) = next(dims)
            if isinstance(item, slice) and item.start is item.stop is item.step is None:
                shape.append(extent)  # It may be symbolic.
                strides.append(stride)
            elif isinstance(item, slice):
                span = _span(item, extent)
                shape.append(len(span))
                strides.append(stride * span.step)
                offset = offset + stride * (span.start if span else 0)
            elif isinstance(_checked_index(item), jax.Array):
                traced = (*traced, _dynamic_index(item, extent, stride))
            elif -extent <= item < extent:
                offset = offset + stride * (int(item) % extent)
            else:
                raise IndexError(f"Index {item} is out of range for dimension {dim}, of extent {extent}.")
        return dataclasses.replace(self._with(shape, strides), offset=offset, traced=traced)

    def materialize(self) -> jax.Array:
        """Copies the view's elements into an array. A run-time index out of range gives NaN."""
        base = jnp.asarray(view(self).base)
        if self.is_whole:
            return base.reshape(self.shape)
        if self.size == 0:
            return jnp.zeros(self.shape, base.dtype)
        part = self.base_slice
        out = self._gather(base) if part is None else self._slice(base, part)
        return out if (valid := self.valid) is None else jnp.where(valid, out, poison(out.dtype))

    def copy(self) -> View:
        """Returns a view of a copy. Traced indices stay for their bounds check, as a mask holds no NaN."""
        checks = tuple(dataclasses.replace(idx, stride=0) for idx in self.traced)
        return dataclasses.replace(view(self.materialize()), traced=checks)

    def _slice(self, base: jax.Array, part: BaseSlice) -> jax.Array:
        out = keeping_sharding(base, part.storage)
        sizes = [1] * out.ndim
        for axis, extent in zip(part.axes, (*self.shape, *(idx.extent for idx in self.traced))):
            if axis is not None:
                sizes[axis] = extent
        out = lax.slice(out, part.starts, [start + n for start, n in zip(part.starts, sizes)])
        for axis, idx in zip(part.axes[self.ndim :], self.traced):
            if axis is not None:
                out = lax.dynamic_index_in_dim(out, idx.clamped, axis)
        axes = [axis for axis in part.axes[: self.ndim] if axis is not None]
        out = lax.squeeze(out, [axis for axis in range(out.ndim) if axis not in axes])
        out = out.transpose([sorted(axes).index(axis) for axis in axes])
        dims = [d for d in range(self.ndim) if part.axes[d] is not None]
        return lax.broadcast_in_dim(out, self.shape, dims)

    def _gather(self, base: jax.Array) -> jax.Array:
        wide = needs_int64(base.size)
        with jax.enable_x64(True) if wide else contextlib.nullcontext():
            dtype = jnp.int64 if wide else jnp.int32
            at = jnp.full(self.shape, value_of(self.offset), dtype)
            for idx in self.traced:
                at += idx.clamped.astype(dtype) * idx.stride
            for d, stride in enumerate(self.strides):
                at += lax.broadcasted_iota(dtype, self.shape, d) * jnp.asarray(value_of(stride), dtype)
            return base.ravel().at[at].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def _with(self, shape: Sequence[int], strides: Sequence[Stride]) -> View:
        return dataclasses.replace(self, shape=tuple(shape), strides=tuple(strides))


type Operand = jax.Array | np.ndarray | View


class MadeOfViews(Protocol):
    def viewed(self) -> Self: ...


# For operands that are made of views: how to recognize one, and what `view` returns for it.
VIEW_RULES: dict[Callable[[Any], bool], Callable[[Any], MadeOfViews]] = {}


@overload
def view(x: Operand | jax.ShapeDtypeStruct) -> View: ...
@overload
def view[T: MadeOfViews](x: T) -> T: ...
def view(x: Any) -> Any:
    """Returns a view of all of `x`. Of a quantized operand, it is a `Quantized` that holds two views."""
    if isinstance(x, View):
        if math.prod(x.base.shape) != x.base_size:
            raise ValueError(
                f"{x} was made for a base of {x.base_size} elements, but now has one of shape "
                f"{x.base.shape}. vmap, scan and shard_map cut or stack a view's base, not the view. "
                f"Pass the array, and make the view inside."
            )
        return x
    x = unwrapped(x)
    if not isinstance(x, jax.Array | jax.ShapeDtypeStruct):
        for applies, rule in VIEW_RULES.items():
            if applies(x):
                return rule(x)
    if not (hasattr(x, "shape") and hasattr(x, "dtype")):
        raise TypeError(f"Expected an array or a view, but got {type(x).__name__}. Wrap it in jnp.asarray.")
    return View(x, tuple(x.shape), contiguous_strides(x.shape))


def map_present[R](
    fn: Callable[..., R], operands: Iterable[Any], *more: Iterable[Any]
) -> tuple[R | None, ...]:
    """Like `map`, but an absent operand stays None."""
    return tuple(None if x is None else fn(x, *rest) for x, *rest in zip(operands, *more))


def layout_key(x: View) -> tuple[str, str]:
    """Prints the strides and the offset as keys show them, with `?` for a run-time value."""
    text = lambda s: f"?*{s.multiple_of}" if isinstance(s, DynamicStride) else str(s)
    return f"({','.join(map(text, x.strides))})", text(x.offset) + "+?" * len(x.traced)


def is_view(x: object) -> bool:
    return isinstance(x, View)


def is_wrapper(x: object) -> bool:
    """Whether `x` stands for an array without being one, as a Flax parameter does."""
    return hasattr(type(x), "__jax_array__") and not isinstance(x, jax.Array)


def unwrapped(x: Any) -> Any:
    return x.__jax_array__() if is_wrapper(x) else x


def materialize(x: Operand | None) -> Any:
    """Converts a view or a Flax parameter to an array, and returns anything else as it is."""
    return x.materialize() if isinstance(x, View) else unwrapped(x)


def as_strided(
    x: jax.Array | np.ndarray, shape: Sequence[int], strides: Sequence[int], offset: int = 0
) -> View:
    """Returns a view of the row-major `x`, with strides and offset in elements."""
    if isinstance(x, View):
        raise TypeError("as_strided takes an array, but got a view. Pass its .base or materialize() it.")
    size = view(x).size
    try:
        shape, strides = tuple(map(operator.index, shape)), tuple(map(operator.index, strides))
        offset = operator.index(offset)
    except TypeError:
        raise TypeError(
            f"as_strided takes Python integers, but got shape {shape}, strides {strides} and offset "
            f"{offset}. For run-time strides, use specialize(strides=...)."
        ) from None
    if len(shape) != len(strides) or any(n < 0 for n in shape):
        raise ValueError(
            f"as_strided needs one stride for each extent, and no negative extent, "
            f"but got shape {shape} and strides {strides}."
        )
    reach = [(n - 1) * stride for n, stride in zip(shape, strides)]
    low, high = offset + sum(min(r, 0) for r in reach), offset + sum(max(r, 0) for r in reach)
    if 0 not in shape and (low < 0 or high >= size):
        raise ValueError(
            f"A view must stay inside its base of {size} elements, but shape {shape}, strides {strides} and "
            f"offset {offset} reach elements {low} to {high}. Strides count elements, not bytes."
        )
    return View(unwrapped(x), shape, strides, offset)


def expanded_index(index: Any, shape: Sequence[int]) -> list[Any]:
    """Returns an index's items, with a full slice for each dimension that `...` or its end leaves out."""
    items = list(index) if isinstance(index, tuple) else [index]
    used = sum(item is not None and item is not Ellipsis for item in items)
    dots = [i for i, item in enumerate(items) if item is Ellipsis]
    if used > len(shape) or len(dots) > 1:
        raise IndexError(
            f"A view of shape {shape} takes at most {len(shape)} indices and one `...`, but got {index}."
        )
    at = dots[0] if dots else len(items)
    items[at : at + 1] = [slice(None)] * (len(shape) - used)
    return items


def _as_tuple(args: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple(args[0]) if len(args) == 1 and isinstance(args[0], Sequence) else args


def _span(item: slice, extent: int) -> range:
    try:
        return range(*item.indices(extent))
    except TypeError:
        raise TypeError(
            f"A view's slices need Python integers, but got {item}. For a run-time position, "
            f"reshape so that one index selects the part."
        ) from None


def _checked_index(item: Any) -> Any:
    dtype = getattr(item, "dtype", np.int32 if type(item) is int else np.bool_)
    if not jnp.issubdtype(dtype, jnp.integer) or np.shape(item):
        raise TypeError(
            f"A view takes integers, slices, None and `...` as indices, but got {item!r}. "
            f"For a list or a mask, call materialize() first, or dequantize() on a Quantized."
        )
    return item


def _dynamic_index(index: jax.Array, extent: int, stride: Stride) -> DynamicIndex:
    if isinstance(stride, DynamicStride):
        raise ValueError(
            "A traced index needs a static stride, but this dimension's is a run-time value. "
            "Name the dimension in specialize(strides=...)."
        )
    if extent == 0:
        raise IndexError("A traced index needs a dimension that is not empty, but its extent is 0.")
    if index.dtype.itemsize >= 4:  # Narrowing must not wrap a bad index into range.
        lowest = None if jnp.issubdtype(index.dtype, jnp.unsignedinteger) else -extent - 1
        index = jnp.clip(index, lowest, extent)
    index = index.astype(jnp.int32)
    return DynamicIndex(jnp.where(index < 0, index + extent, index), extent, stride)
