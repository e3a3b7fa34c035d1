"""Scattered descriptors: lanes that each address one contiguous chunk."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import max_dim, min_dim

from pallas_spec.descriptors.tensor import TensorDesc
from pallas_spec.descriptors.view import DynamicStride, Operand, View, materialize, unwrapped, value_of, view
from pallas_spec.dtypes import require_integers
from pallas_spec.sizes import INT32_MAX, common_divisor, index_dtype, is_symbolic, is_wide


@dataclasses.dataclass(frozen=True)
class Chunks:
    """The static part of a descriptor: in `size` elements, offset `i` names `chunk` from `i * stride` on.

    Under `jax.export`, any of the three may be symbolic.
    """

    size: int
    chunk: int
    stride: int

    @property
    def count(self) -> int:
        """The number of offsets whose chunk lies inside."""
        if self.chunk == self.stride:  # In this form, JAX can cancel a symbolic width.
            return self.size // self.stride
        return max_dim((self.size - self.chunk) // self.stride + 1, 0)

    def arithmetic(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which element positions are computed and used, whatever the caller's x64 setting."""
        return jax.enable_x64(True) if is_wide(self.size) else contextlib.nullcontext()

    def inside(self, offsets: jax.Array) -> jax.Array:
        if self.count == 0:
            return jnp.zeros_like(offsets, bool)
        if is_symbolic(self.count):
            offsets = offsets.astype(index_dtype(self.count))
            return (offsets >= 0) & (offsets < self.count)
        last = offsets.dtype.type(min(self.count - 1, jnp.iinfo(offsets.dtype).max))
        return (offsets >= 0) & (offsets <= last)

    def start(self, offsets: jax.Array) -> jax.Array:
        """The element positions of offsets that are inside. Call it under `arithmetic()`."""
        return offsets.astype(index_dtype(self.size)) * min_dim(self.stride, self.size)


@jax.tree_util.register_pytree_node_class
class ScatterDesc:
    """Lanes for `kernels.gather` and `kernels.scatter`.

    As a pytree, `x`, `offsets` and `mask` are leaves. The chunk size and the stride are in jit's cache key.

    Args:
      x: An array or a view, addressed as if flattened.
      offsets: Integers of any shape, one for each lane. A lane starts at element `offset * stride`. The
        product is widened, so int32 offsets reach every row of an array of any size.
      chunk_size: The number of adjacent elements in each lane. Chunks may overlap.
      mask: Of the offsets' shape, False for lanes that are left out. These may hold any offset.
      stride: The elements that one step of an offset skips. For whole rows, pass their width here too.
    """

    def __init__(
        self, x: Operand, offsets: Any, chunk_size: int = 1, mask: Any = None, stride: int = 1
    ) -> None:
        if isinstance(x, TensorDesc):
            raise TypeError("ScatterDesc takes an array or a view, but got a TensorDesc. Pass its .view.")
        self.x, self.offsets = unwrapped(x), as_array(offsets)
        self.mask = None if mask is None else as_array(mask)
        self.chunk_size, self.stride = _positive("chunk_size", chunk_size), _positive("stride", stride)
        require_integers("ScatterDesc", offsets=self.offsets)
        if self.offsets.dtype.itemsize < 4:  # So that `advance` has room.
            self.offsets = self.offsets.astype(jnp.int32)
        if isinstance(size := view(x).size, int) and 0 < size < self.chunk_size:
            raise ValueError(
                f"ScatterDesc: a chunk must fit in `x`, but chunk_size is {chunk_size} and x has shape "
                f"{x.shape}. The chunk size counts elements, not bytes."
            )
        if self.mask is not None and self.mask.dtype != jnp.bool_:
            raise TypeError(f"ScatterDesc: `mask` must be bool, but got {self.mask.dtype}. Pass `mask != 0`.")
        if self.mask is not None and self.mask.shape != self.offsets.shape:
            raise ValueError(
                f"ScatterDesc: `mask` must have the offsets' shape {self.offsets.shape}, but got "
                f"{self.mask.shape}. Give one flag for each lane, not for each element."
            )
        if isinstance(mask, View) and (valid := mask.valid) is not None:  # Else every lane would read `fill`.
            self.offsets, self.mask = _outside_unless(valid, self.offsets), mask.materialize() | ~valid

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values that are gathered or scattered."""
        return (*self.offsets.shape, self.chunk_size)

    @property
    def dtype(self) -> np.dtype:
        return self.x.dtype

    @property
    def chunks(self) -> Chunks:
        return Chunks(view(self.x).size, self.chunk_size, self.stride)

    def advance(self, delta: Any) -> ScatterDesc:
        """The lanes moved by `delta` strides: one integer, or one for each lane.

        The offsets keep their dtype, so nothing is traced again. One that leaves the dtype's range
        stops at its end.
        """
        delta = as_array(delta)
        require_integers("ScatterDesc.advance", delta=delta)
        if delta.shape not in ((), self.offsets.shape):
            raise ValueError(
                f"ScatterDesc.advance: `delta` must have shape () or {self.offsets.shape}, but got "
                f"{delta.shape}. Broadcast it."
            )
        if delta.dtype.itemsize > self.offsets.dtype.itemsize:
            delta = jnp.clip(
                delta, -INT32_MAX if jnp.issubdtype(delta.dtype, jnp.signedinteger) else 0, INT32_MAX
            )
        moved = self.offsets + delta.astype(self.offsets.dtype)
        limits = jnp.iinfo(moved.dtype)
        moved = jnp.where((delta > 0) & (moved < self.offsets), np.array(limits.max, moved.dtype), moved)
        stop = np.array(limits.min or limits.max, moved.dtype)  # Zero would be a valid offset.
        moved = jnp.where((delta < 0) & (moved > self.offsets), stop, moved)
        return self.tree_unflatten((self.chunk_size, self.stride), (self.x, moved, self.mask))

    def on_base(self) -> ScatterDesc:
        """The same elements in the same order, as lanes of the view's base, so that no view is copied.

        A chunk that is not contiguous there becomes several lanes, along a new last dimension of the
        offsets. For a base of 2³¹ elements or more, call it under the base's `Chunks.arithmetic()`.
        """
        x = view(self.x)
        if x.is_whole:
            return ScatterDesc(x.base, self.offsets, self.chunk_size, self.mask, self.stride)
        run, outer = _contiguous_run(x)
        lane_step = min_dim(self.stride, max_dim(x.size, 1))  # With a longer stride only offset 0 is inside.
        unit = common_divisor(self.chunk_size, self.stride, run) if outer else self.chunk_size
        steps = [x.offset, *(stride for _, stride in outer), *(pick.stride for pick in x.picks)]
        divisors = (step.multiple_of if isinstance(step, DynamicStride) else step for step in steps)
        stride = common_divisor(unit if outer else lane_step, *divisors)
        span = max_dim(x.base.size, x.size)
        index = index_dtype(span)

        with Chunks(span, 1, 1).arithmetic():
            at = self.offsets.astype(index)[..., None] * lane_step
            at += jnp.arange(0, self.chunk_size, unit, dtype=index)
            rest, at = jnp.divmod(at, run) if outer else (at, at)
            for extent, step in outer:
                rest, position = jnp.divmod(rest, extent)
                at += position * jnp.asarray(value_of(step), index)
            at += jnp.asarray(value_of(x.offset), index)
            at += sum(pick.clamped.astype(index) * pick.stride for pick in x.picks)
            good = self.chunks.inside(self.offsets) & (True if x.valid is None else x.valid)
            offsets = jnp.where(good[..., None], at // stride, -1)
            offsets = offsets.astype(index if is_wide(x.base.size // stride) else jnp.int32)
            mask = None if self.mask is None else jnp.broadcast_to(self.mask[..., None], offsets.shape)
        return self.tree_unflatten((unit, stride), (x.base, offsets, mask))

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[int, int]]:
        return (self.x, self.offsets, self.mask), (self.chunk_size, self.stride)

    @classmethod
    def tree_unflatten(cls, static: tuple[int, int], leaves: Sequence[Any]) -> Self:
        desc = object.__new__(cls)  # Unchecked, as JAX passes placeholders for leaves.
        (desc.x, desc.offsets, desc.mask), (desc.chunk_size, desc.stride) = leaves, static
        return desc

    def __repr__(self) -> str:
        lanes = getattr(self.offsets, "shape", self.offsets)
        return f"ScatterDesc(lanes={lanes}, chunk_size={self.chunk_size}, stride={self.stride})"


def _contiguous_run(x: View) -> tuple[int, list[tuple[int, Any]]]:
    """How many elements are adjacent in memory, and the other (extent, stride) pairs, innermost first."""
    run, outer = 1, [(n, stride) for n, stride in zip(x.shape[::-1], x.strides[::-1]) if n not in (0, 1)]
    while outer and outer[0][1] == run:
        run *= outer.pop(0)[0]
    return run, outer


def as_array(x: Any) -> Any:
    """`x` as a JAX array. Host integers that do not fit stop at the dtype's end and do not wrap."""
    if isinstance(x, View) and x.picks and jnp.issubdtype(x.dtype, jnp.unsignedinteger):
        return _outside_unless(x.valid, x.materialize())  # A bad traced index would read 0.
    x = materialize(x)
    if isinstance(x, jax.Array | jax.ShapeDtypeStruct):
        return x
    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x)):
        x = np.asarray(x)
        if x.dtype.kind in "iu":
            limits = np.iinfo(jax.dtypes.canonicalize_dtype(x.dtype))
            x = x.clip(limits.min, limits.max)
    return jnp.asarray(x)


def _outside_unless(valid: Any, indices: jax.Array) -> jax.Array:
    indices = indices.astype(jnp.int32) if indices.dtype.itemsize < 4 else indices
    limits = jnp.iinfo(indices.dtype)
    return jnp.where(valid, indices, np.array(limits.min or limits.max, indices.dtype))


def _positive(name: str, value: Any) -> int:
    try:
        value = operator.index(value)
    except TypeError:
        raise TypeError(
            f"ScatterDesc: `{name}` is compiled into the kernel, but got {value!r}. Pass a Python integer."
        ) from None
    if value < 1:
        raise ValueError(f"ScatterDesc: `{name}` must be at least 1, but got {value}.")
    return value
