"""Scattered descriptors: lanes that each address one contiguous chunk."""

from __future__ import annotations

import operator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import max_dim, min_dim
from jax.experimental import pallas as pl

from pallas_spec import sizes
from pallas_spec.descriptors.tensor import TensorDesc
from pallas_spec.descriptors.view import DynamicStride, Operand, View, materialize, unwrapped, value_of, view
from pallas_spec.dtypes import require_integers


@jax.tree_util.register_pytree_node_class
class ScatterDesc:
    """The chunks of an array that `kernels.gather` reads or `kernels.scatter` writes, one for each lane.

    As a pytree, `x`, `offsets` and `mask` are leaves. The chunk size and the stride are in jit's cache key.
    Pass a `flattened()` descriptor to `plgpu.kernel`, and the body receives it holding refs.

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
        self.offsets = sizes.at_least_int32(self.offsets)  # So that `advance` has room.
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

    @classmethod
    def unchecked(cls, x: Any, offsets: Any, mask: Any, chunk_size: Any, stride: Any) -> Self:
        """Builds a descriptor of these parts as they are: refs, placeholders and symbolic sizes too."""
        desc = object.__new__(cls)
        desc.x, desc.offsets, desc.mask, desc.chunk_size, desc.stride = x, offsets, mask, chunk_size, stride
        return desc

    def replace(self, **changes: Any) -> Self:
        """Returns this descriptor with some parts changed, and no checks."""
        return self.unchecked(**{**vars(self), **changes})

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values that are gathered or scattered."""
        return (*self.offsets.shape, self.chunk_size)

    @property
    def dtype(self) -> np.dtype:
        return self.x.dtype

    @property
    def limit(self) -> int:
        """The first offset whose chunk does not lie inside `x`."""
        if self.chunk_size == self.stride:  # In this form, JAX can cancel a symbolic width.
            return self.x.size // self.stride
        return max_dim((self.x.size - self.chunk_size) // self.stride + 1, 0)

    @property
    def live(self) -> jax.Array:
        """For each lane, whether its chunk lies inside `x` and it is not masked."""
        offsets, limit = self.offsets, self.limit
        if limit == 0:
            return jnp.zeros_like(offsets, bool)
        if sizes.is_symbolic(limit):
            offsets, last = offsets.astype(sizes.index_dtype(limit)), limit - 1
        else:
            last = offsets.dtype.type(min(limit - 1, jnp.iinfo(offsets.dtype).max))
        inside = (offsets >= 0) & (offsets <= last)
        return inside if self.mask is None else inside & self.mask

    def start(self, offsets: jax.Array) -> jax.Array:
        """Returns the element positions of offsets below `limit`. Call it under `index_arithmetic`."""
        return offsets.astype(sizes.index_dtype(self.x.size)) * min_dim(self.stride, self.x.size)

    def chunk(self, lane: Any) -> tuple[Any, jax.Array]:
        """Inside a kernel, returns a ref to a lane's chunk, and whether it is live. If not, it is chunk 0."""
        offset = self.offsets[lane]
        live = self.replace(offsets=offset, mask=None if self.mask is None else self.mask[lane] != 0).live
        return self.chunk_at(jnp.where(live, offset, jnp.zeros_like(offset))), live

    def chunk_at(self, offset: jax.Array) -> Any:
        """Inside a kernel, returns a ref to the chunk at an offset that is known to be below `limit`."""
        return self.x.at[pl.ds(self.start(offset), self.chunk_size)]

    def advance(self, delta: Any) -> ScatterDesc:
        """Returns the lanes moved by `delta` strides: one integer, or one for each lane.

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
            delta = sizes.narrowed(delta, -sizes.INT32_MAX)
        moved = self.offsets + delta.astype(self.offsets.dtype)
        limits = jnp.iinfo(moved.dtype)
        moved = jnp.where((delta > 0) & (moved < self.offsets), np.array(limits.max, moved.dtype), moved)
        stop = np.array(limits.min or limits.max, moved.dtype)  # Zero would be a valid offset.
        moved = jnp.where((delta < 0) & (moved > self.offsets), stop, moved)
        return self.replace(offsets=moved)

    def on_base(self) -> ScatterDesc:
        """Rewrites the offsets to index the view's base, so that the view is not copied.

        A chunk that is not contiguous there becomes several lanes, along a new last dimension of the
        offsets. For a base of 2³¹ elements or more, use the result under `index_arithmetic`.
        """
        x = view(self.x)
        if x.is_whole:
            return self.replace(x=x.base)
        adjacent, outer = _contiguous_part(x)
        lane_step = min_dim(self.stride, max_dim(x.size, 1))  # With a longer stride only offset 0 is inside.
        unit = sizes.common_divisor(self.chunk_size, self.stride, adjacent) if outer else self.chunk_size
        steps = [x.offset, *(stride for _, stride in outer), *(idx.stride for idx in x.traced)]
        divisors = (step.multiple_of if isinstance(step, DynamicStride) else step for step in steps)
        stride = sizes.common_divisor(unit if outer else lane_step, *divisors)
        span = max_dim(x.base.size, x.size)
        index = sizes.index_dtype(span)

        with sizes.index_arithmetic(span):
            at = self.offsets.astype(index)[..., None] * lane_step
            at += jnp.arange(0, self.chunk_size, unit, dtype=index)
            rest, at = jnp.divmod(at, adjacent) if outer else (at, at)
            for extent, step in outer:
                rest, position = jnp.divmod(rest, extent)
                at += position * jnp.asarray(value_of(step), index)
            at += jnp.asarray(value_of(x.offset), index)
            at += sum(idx.clamped.astype(index) * idx.stride for idx in x.traced)
            good = self.replace(mask=None).live & (True if x.valid is None else x.valid)
            offsets = jnp.where(good[..., None], at // stride, -1)
            offsets = offsets.astype(index if sizes.needs_int64(x.base.size // stride) else jnp.int32)
            mask = None if self.mask is None else jnp.broadcast_to(self.mask[..., None], offsets.shape)
        return self.unchecked(x.base, offsets, mask, unit, stride)

    def flattened(self) -> ScatterDesc:
        """Returns `on_base()` with a one-dimensional array, offsets and mask, as kernels take it."""
        with sizes.index_arithmetic(view(self.x).base.size):
            return jax.tree.map(jnp.ravel, self.on_base())

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[int, int]]:
        return (self.x, self.offsets, self.mask), (self.chunk_size, self.stride)

    @classmethod
    def tree_unflatten(cls, static: tuple[int, int], leaves: tuple[Any, Any, Any]) -> Self:
        return cls.unchecked(*leaves, *static)

    def __repr__(self) -> str:
        lanes = getattr(self.offsets, "shape", self.offsets)
        return f"ScatterDesc(lanes={lanes}, chunk_size={self.chunk_size}, stride={self.stride})"


def _contiguous_part(x: View) -> tuple[int, list[tuple[int, Any]]]:
    """Returns how many elements are adjacent in memory, and the other (extent, stride), innermost first."""
    adjacent, outer = 1, [(n, step) for n, step in zip(x.shape[::-1], x.strides[::-1]) if n not in (0, 1)]
    while outer and outer[0][1] == adjacent:
        adjacent *= outer.pop(0)[0]
    return adjacent, outer


def as_array(x: Any) -> Any:
    """Returns `x` as a JAX array. Host integers that do not fit saturate."""
    if isinstance(x, View) and x.traced and jnp.issubdtype(x.dtype, jnp.unsignedinteger):
        return _outside_unless(x.valid, x.materialize())  # A bad traced index would read 0.
    x = materialize(x)
    if isinstance(x, jax.Array | jax.ShapeDtypeStruct):
        return x
    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x)):
        x = np.asarray(x)
        if x.dtype.kind in "iu":
            x = sizes.narrowed(x, dtype=jax.dtypes.canonicalize_dtype(x.dtype))
    return jnp.asarray(x)


def _outside_unless(valid: Any, indices: jax.Array) -> jax.Array:
    indices = sizes.at_least_int32(indices)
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
