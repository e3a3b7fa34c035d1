"""Tensor descriptors: a view, and the BlockSpec through which a kernel reads or writes it."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_spec.descriptors.slicing import BaseSlice
from pallas_spec.descriptors.view import Operand, View, view
from pallas_spec.notes import copied

type Access = Literal["wgmma", "swizzled", "tma", "direct"]

SWIZZLES = (128, 64, 32)  # Bytes in a swizzled row, fastest first.
TILE_ROWS = 8
TMA_ALIGNMENT = 16  # Bytes.
TMA_BOX = 256  # Elements in one dimension of a copy.


def _mosaic() -> Any:
    """Imported at first use: it takes ten times as long as this package, which is often used without."""
    return importlib.import_module("jax.experimental.pallas.mosaic_gpu")


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


@dataclasses.dataclass(frozen=True)
class Blocks:
    """A ref in global memory and the BlockSpec that cuts it, inside a kernel."""

    ref: Any
    spec: Any  # From `TensorDesc.block_spec`.

    def at(self, *grid: Any) -> Any:
        """The block that the spec's index map gives for this point, as the source or target of a copy."""
        starts, sizes = self.spec.index_map(*grid), self.spec.block_shape
        index = (at if n is None else pl.ds(at, n.block_size) for at, n in zip(starts, sizes))
        return self.ref.at[tuple(index)]


@jax.tree_util.register_pytree_node_class
class TensorDesc:
    """A view cut into blocks. Pass it to `plgpu.kernel`, and the body receives it holding refs.

    For a result, describe a `jax.ShapeDtypeStruct` and pass that as `out_type`. The kernel then returns the
    descriptor, holding its `array`.

    Args:
      x: An array, a view or a `jax.ShapeDtypeStruct`.
      block: A block's extent in each dimension. None takes one index and drops the dimension.
      access: "wgmma" for TMA copies in the tensor cores' swizzled tiling, "swizzled" for TMA copies
        of blocks one swizzle wide, which start at any row and which registers read and write without bank
        conflicts, "tma" for plain TMA copies, "direct" for loads straight from global memory, which the
        kernel must keep in bounds. The default is "wgmma" for a two-dimensional block that allows it,
        and otherwise "tma".
      masked: Dimensions in which the kernel masks or discards whatever lies past the view's end.
        In all others, TMA reads zeros there.
      max_swizzle: A bound in bytes, for the operands of one wgmma, which need the same swizzle.
    """

    def __init__(
        self,
        x: Operand | jax.ShapeDtypeStruct,
        block: Sequence[int | None],
        access: Access | None = None,
        masked: Sequence[int] = (),
        max_swizzle: int = SWIZZLES[0],
    ) -> None:
        self.view, self.block, self.max_swizzle = view(x), tuple(block), max_swizzle
        if len(self.block) != self.view.ndim or any(n is not None and n < 1 for n in self.block):
            raise ValueError(
                f"A block needs a positive extent or None for each dimension of shape {self.view.shape}, "
                f"but got {self.block}."
            )
        self.shape, self.dtype = self.view.shape, self.view.dtype
        self.bits = jax.dtypes.itemsize_bits(self.dtype)  # Of an element.
        self.base_slice: Any = self.view.base_slice
        self.masked = tuple(d % len(self.block) for d in masked)
        self.dims = [d for d, n in enumerate(self.block) if n is not None]
        if not self.dims:
            raise ValueError(f"A block needs at least one dimension that is not None, but got {self.block}.")
        tileable = len(self.dims) == 2 and math.gcd(*self.tile_shape) * self.bits % (8 * SWIZZLES[-1]) == 0
        self.access = access or ("wgmma" if tileable else "tma")
        if self.access not in ("wgmma", "swizzled", "tma", "direct"):
            raise ValueError(f'access is "wgmma", "swizzled", "tma" or "direct", but got {access!r}.')
        if self.access == "wgmma" and len(self.dims) < 2:
            raise ValueError(f"wgmma needs a block of two dimensions, but got {self.block}.")
        self._leaves: tuple[Any, Any] | None = None

    def replace(self, **changes: Any) -> TensorDesc:
        """A descriptor with some of the constructor's arguments changed."""
        given = {"block": self.block, "access": self.access, "masked": self.masked}
        return TensorDesc(**{"x": self.view, **given, "max_swizzle": self.max_swizzle, **changes})

    def __str__(self) -> str:
        """The block, as in "bfloat16[128,64]/swizzle 128"."""
        text = f"{self.dtype.name}[{','.join(map(str, self.tile_shape))}]"
        return f"{text}/swizzle {self.swizzle}" if self.swizzle else text

    @property
    def tile_shape(self) -> tuple[int, ...]:
        """The block without its dropped dimensions."""
        return tuple(n for n in self.block if n is not None)

    @property
    def grid(self) -> tuple[int, ...]:
        """The number of blocks in each dimension."""
        return tuple(-(-extent // (n or 1)) for extent, n in zip(self.shape, self.block))

    @property
    def block_bytes(self) -> int:
        """The bytes that a copy of one block moves."""
        return -(-math.prod(self.tile_shape) * self.bits // 8)

    @functools.cached_property
    def order(self) -> list[int]:
        """The block's dimensions as they lie in memory, outermost first."""
        if self.base_slice is None or any(self.base_slice.axes[d] is None for d in self.dims):
            return self.dims
        return sorted(self.dims, key=self.base_slice.axes.__getitem__)

    @property
    def transposed(self) -> bool:
        """Whether a block lies in memory, and so in shared memory, in another order than its shape's."""
        return self.order != self.dims

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape of a block in shared memory."""
        return tuple(self.block[d] or 1 for d in self.order)

    @functools.cached_property
    def swizzle(self) -> int | None:
        """The widest swizzle, in bytes, that divides the block's rows and the base's."""
        if self.access == "swizzled":
            return self.stored_shape[-1] * self.bits // 8
        if self.access != "wgmma" or self.base_slice is None or self.base_slice.axes[self.order[-1]] is None:
            return None
        axis = self.base_slice.axes[self.order[-1]]
        row = math.gcd(self.stored_shape[-1], self.base_slice.storage[axis], self.base_slice.starts[axis])
        bits = math.gcd(row * self.bits, 8 * self.max_swizzle)
        return next((s for s in SWIZZLES if bits % (8 * s) == 0), None)

    @property
    def swizzle_width(self) -> int:
        """The elements in a swizzled row."""
        assert self.swizzle is not None
        return 8 * self.swizzle // self.bits

    @property
    def transforms(self) -> tuple[Any, ...]:
        if self.swizzle is None:
            return ()
        if self.access == "swizzled":
            return (_mosaic().SwizzleTransform(self.swizzle),)
        tiling = (TILE_ROWS, self.swizzle_width)
        return _mosaic().TilingTransform(tiling), _mosaic().SwizzleTransform(self.swizzle)

    def overhangs(self, dim: int) -> bool:
        """Whether the last block in `dim` reaches past the view's end into other elements of the base."""
        axis = self.base_slice.axes[dim % self.view.ndim]
        ragged = self.shape[dim] % (self.block[dim] or 1) != 0
        return ragged and self.base_slice.starts[axis] + self.shape[dim] < self.base_slice.storage[axis]

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why the kernel cannot address the view where it lies, or None if it can."""
        part: BaseSlice | None = self.base_slice
        if part is None:
            if not self.view.is_static:
                return "its strides or offset are run-time values"
            return f"its strides {self.view.strides} are no slice of a reshaped base"
        if any(part.axes[d] is None for d in self.dims):
            return "a block would repeat one element"
        if part.axes[self.order[-1]] != len(part.storage) - 1:
            return "no dimension of a block is contiguous"
        if self.access == "direct":
            return "its rows are not contiguous" if self.transposed else None
        for d in self.dims:
            if d not in self.masked and self.overhangs(d):
                return (
                    f"dimension {d} ends inside a block of {self.block[d]}, with more of the base behind it"
                )
        return self._misalignment(part)

    def _misalignment(self, part: BaseSlice) -> str | None:
        row = math.gcd(part.storage[-1] if len(part.storage) > 1 else 0, part.starts[-1])
        if row * self.bits % (8 * TMA_ALIGNMENT):
            return f"its rows do not start at multiples of {TMA_ALIGNMENT} bytes"
        if self.access == "swizzled" and self.swizzle not in SWIZZLES:
            return f"a block's contiguous dimension is {self.swizzle} bytes, which is no swizzle"
        if self.access != "wgmma":
            if self.bits < 8 and (part.starts[-1] or self.grid[self.order[-1]] > 1):
                return 'Mosaic misplaces a copy from inside a row of 4-bit elements, unless access is "wgmma"'
            return None
        if self.swizzle is None:
            return f"its rows are no multiple of {SWIZZLES[-1]} bytes, the narrowest swizzle"
        axis = self.base_slice.axes[self.order[-2]]
        rows, start = part.storage[axis], part.starts[axis]
        if start % TILE_ROWS or (rows > TILE_ROWS and rows % TILE_ROWS):
            return f"its rows do not come in whole tiles of {TILE_ROWS}"
        return None

    @property
    def tma(self) -> bool:
        """Whether TMA addresses the view in place. `obstacle` says why not."""
        return self.access != "direct" and self.obstacle is None

    def addressable(self) -> TensorDesc:
        """This descriptor if it has no obstacle, or else one of a zero-padded copy that `explain` reports."""
        if self.obstacle is None:
            return self
        source = self.view
        # What is broadcast outside the block is copied once and broadcast again.
        repeated = [n is None and isinstance(s, int) and s == 0 for n, s in zip(self.block, source.strides)]
        source = source[tuple(slice(1 if r else None) for r in repeated)]
        shape, last = list(source.shape), self.dims[-1]
        if self.access != "direct":
            widest = math.gcd(self.tile_shape[-1] * self.bits, 8 * self.max_swizzle)
            bits = widest if self.access == "wgmma" else 8 * TMA_ALIGNMENT
            shape[last] = round_up(shape[last], max(bits // self.bits, 1))
        if self.access == "wgmma":
            shape[self.dims[-2]] = round_up(shape[self.dims[-2]], TILE_ROWS)
        order = [*(d for d in range(len(shape)) if d != last), last]
        copy = copied(source.transpose(order), self.obstacle, [shape[d] for d in order])
        copy = copy.transpose([order.index(d) for d in range(len(shape))])
        copy = copy.broadcast_to([old if r else new for r, old, new in zip(repeated, self.shape, shape)])
        return self.replace(x=copy)

    def smem(self, *leading: int) -> Any:
        """Shared memory for a `leading` array of blocks, each of `stored_shape`."""
        return _mosaic().SMEM((*leading, *self.stored_shape), self.dtype, transforms=self.transforms)

    def oriented(self, tile: Any) -> Any:
        """A block in shared memory, with its dimensions in the view's order."""
        return tile.transpose(tuple(self.order.index(d) for d in self.dims)) if self.transposed else tile

    @property
    def ref(self) -> Any:
        """The operand that `block_spec` indexes: the reshaped base, which is a ref inside a kernel."""
        return self.tree_flatten()[0][0]

    @property
    def valid(self) -> Any:
        """Whether the view's traced indices are in range, or None if it has none. Addressing clamps them."""
        traced = self.tree_flatten()[0][1]
        return None if traced is None else traced[traced.shape[0] - 1] != 0

    @property
    def array(self) -> jax.Array:
        """Of a descriptor that a kernel has returned, the result."""
        return self.ref.reshape(self.view.base.shape)

    def holding(self, ref: Any) -> TensorDesc:
        """This descriptor of a whole array, over a ref of that shape which a kernel updates in place."""
        return self.tree_unflatten(self.tree_flatten()[1], (ref, None))

    def block_spec(
        self, index_map: Callable[..., Any], *, elements: bool = False, **options: Any
    ) -> pl.BlockSpec:
        """The BlockSpec over `ref`. `index_map` gives a block index in each dimension of the view.

        With `elements` it gives element positions, which for wgmma must be multiples of the tiling.
        """
        self._require_addressable()
        if self.access == "tma" and not elements and max(self.tile_shape) > TMA_BOX:
            raise ValueError(
                f"A TMA block has at most {TMA_BOX} elements in each dimension, but got {self.block}. "
                f"Reshape the view to split the dimension."
            )
        traced = self._traced()

        def positions(*grid: Any) -> tuple[Any, ...]:
            indices = index_map(*grid)
            indices = indices if isinstance(indices, tuple | list) else (indices,)
            starts = indices if elements else self._starts(indices)
            if len(starts) != len(self.block):
                raise ValueError(
                    f"A block of {self.block} takes an index for each dimension, not {len(starts)}."
                )
            moves = self._per_axis([*starts, *traced], 0)
            return tuple(move + at if at else move for move, at in zip(moves, self.base_slice.starts))

        block = [None if n is None else pl.Element(n) for n in self._per_axis(self.block, None)]
        return _mosaic().BlockSpec(block, positions, transforms=self.transforms, **options)

    def blocks(self, index_map: Callable[..., Any], *, elements: bool = False) -> Blocks:
        """Inside a kernel, `ref` with its `block_spec`, for the copies and loads that it issues itself."""
        return Blocks(self.ref, self.block_spec(index_map, elements=elements))

    def at(self, *indices: Any) -> Any:
        """Inside a kernel, the block with these block indices."""
        return self.starting_at(*self._starts(indices))

    def starting_at(self, *starts: Any) -> Any:
        """Inside a kernel, the block that starts at these element positions."""
        return self.blocks(lambda: starts, elements=True).at()

    def _starts(self, indices: Sequence[Any]) -> list[Any]:
        return [i if n is None else i * n for i, n in zip(indices, self.block, strict=True)]

    def _per_axis(self, values: Sequence[Any], default: Any) -> list[Any]:
        by_axis = dict(zip(self.base_slice.axes, values))
        return [by_axis.get(axis, default) for axis in range(len(self.base_slice.storage))]

    def _traced(self) -> list[Any]:
        traced = self.tree_flatten()[0][1]
        return [] if traced is None else [traced[i] for i in range(traced.shape[0] - 1)]

    def _require_addressable(self) -> None:
        if self.obstacle is not None:
            raise ValueError(
                f"Blocks of {self.block} cannot be addressed in this view of shape {self.shape}: "
                f"{self.obstacle}. Use .addressable(), which copies where it must."
            )

    def tree_flatten(self) -> tuple[tuple[Any, Any], Any]:
        self._require_addressable()
        source = self.view
        base = jax.ShapeDtypeStruct(source.base.shape, source.dtype)
        static = jax.tree.structure(source), base, self.block, self.access, self.masked, self.max_swizzle
        if self._leaves is not None:
            return self._leaves, static
        if isinstance(source.base, jax.ShapeDtypeStruct) and not source.traced:
            return (jax.ShapeDtypeStruct(self.base_slice.storage, self.dtype), None), static
        traced = None
        if (valid := source.valid) is not None:
            traced = jnp.stack([*(idx.clamped for idx in source.traced), valid.astype(jnp.int32)])
        return (source.base.reshape(self.base_slice.storage), traced), static

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Sequence[Any]) -> Self:
        tree, base, *rest = static
        abstract: View = tree.unflatten([base] + [0] * (tree.num_leaves - 1))
        desc = cls(abstract, *rest)
        desc._leaves = (leaves[0], leaves[1])
        return desc


def with_common_swizzle(*descs: TensorDesc) -> tuple[TensorDesc, ...]:
    """These addressable descriptors with the widest swizzle that all allow, as a wgmma's operands need."""
    swizzle = min(desc.swizzle or SWIZZLES[0] for desc in descs)
    return tuple(desc if desc.swizzle == swizzle else desc.replace(max_swizzle=swizzle) for desc in descs)
