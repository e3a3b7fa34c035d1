"""Quantized operands: narrow values, and a scale for each block of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_spec.descriptors.view import VIEW_RULES, View, expanded_index, keeping_sharding, materialize, view
from pallas_spec.dtypes import FLOATS, wide
from pallas_spec.sizes import at_least_int32

FLOAT8 = tuple(map(jnp.dtype, (jnp.float8_e4m3fn, jnp.float8_e5m2)))
FORMATS = (jnp.dtype(jnp.int8), jnp.dtype(jnp.int4), *FLOAT8)


@jax.tree_util.register_pytree_with_keys_class
class Quantized:
    """Stands for `values * scale`, where each scale serves one block of the values.

    As a pytree its leaves are those of `values` and `scale`, so it is stacked, scanned and sharded as they
    are. Indexing, transposing and reshaping give views of both, and copy nothing.

    Args:
      values: int8, int4, float8_e4m3fn or float8_e5m2: an array or a view.
      scale: Floats of the same rank. Each of its extents divides that of the values.
      dtype: What it stands for. By default, the scale's.
    """

    def __init__(self, values: Any, scale: Any, dtype: DTypeLike | None = None) -> None:
        self.values, self.scale = values, scale
        self._dtype = None if dtype is None else jnp.dtype(dtype)
        if hasattr(values, "dtype"):  # Otherwise it is a tree of shardings or the like.
            require_format("Quantized", "values", values.dtype)
            if not hasattr(scale, "dtype") or scale.dtype not in FLOATS or self.dtype not in FLOATS:
                raise TypeError(
                    f"Quantized: `scale` is an array of bfloat16, float16 or float32, and `dtype` one of "
                    f"these, but got {getattr(scale, 'dtype', type(scale).__name__)} and {dtype}. For one "
                    f"scale, pass jnp.full({(1,) * values.ndim}, scale)."
                )
            self.require_blocks()

    @classmethod
    def unchecked(cls, values: Any, scale: Any, dtype: DTypeLike | None = None) -> Self:
        x = cls(None, scale, dtype)
        x.values = values
        return x

    def require_blocks(self) -> None:
        shape, blocks = self.shape, self.scale.shape
        if len(shape) != len(blocks) or any(n % count if count else n for n, count in zip(shape, blocks)):
            raise ValueError(
                f"Quantized: `scale` has the rank of `values`, and each of its extents divides theirs, but "
                f"got {blocks} for {shape}. Give it an extent of 1 where one scale serves a whole dimension."
            )

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        return [
            (jax.tree_util.GetAttrKey(name), vars(self)[name]) for name in ("values", "scale")
        ], self._dtype

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.values, self.scale), self._dtype

    @classmethod
    def tree_unflatten(cls, dtype: Any, children: tuple[Any, Any]) -> Self:
        return cls.unchecked(*children, dtype)

    def __repr__(self) -> str:
        text = lambda x: f"{x.dtype}{list(x.shape)}" if hasattr(x, "dtype") else repr(x)
        return f"Quantized(values={text(self.values)}, scale={text(self.scale)})"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.scale.dtype if self._dtype is None else self._dtype

    @property
    def block(self) -> tuple[int, ...]:
        """The extents that share one scale."""
        return tuple(n // count if n else 1 for n, count in zip(self.shape, self.scale.shape))

    def astype(self, dtype: DTypeLike) -> Quantized:
        """Returns the same values and scales, standing for another dtype."""
        if jnp.dtype(dtype) not in FLOATS:
            raise TypeError(
                f"A Quantized stands for floats, not {jnp.dtype(dtype)}. Call dequantize() first."
            )
        return self.unchecked(self.values, self.scale, dtype)

    def dequantize(self) -> jax.Array:
        """Multiplies in float32, and rounds once."""
        self.require_blocks()
        values, dtype = materialize(self.values), wide(self.dtype)
        product = values.astype(dtype) * spread(materialize(self.scale).astype(dtype), values)
        valid = self.values.valid if isinstance(self.values, View) else None  # Integers have no NaN.
        return (product if valid is None else jnp.where(valid, product, jnp.nan)).astype(self.dtype)

    def viewed(self, take: Callable[[View], View] = lambda x: x) -> Quantized:
        """Returns views of the values and the scale, with `take` applied to both."""
        self.require_blocks()
        return self.unchecked(take(view(self.values)), take(view(self.scale)), self._dtype)

    @property
    def T(self) -> Quantized:
        return self.transpose()

    @property
    def mT(self) -> Quantized:
        return self.viewed(lambda x: x.mT)

    def transpose(self, *axes: Any) -> Quantized:
        return self.viewed(lambda x: x.transpose(*axes))

    def __getitem__(self, index: Any) -> Quantized:
        values, dims = view(self.values)[index], iter(zip(self.shape, self.block))
        items = expanded_index(index, self.shape)
        blocks = tuple(None if item is None else _blocks_at(item, *next(dims)) for item in items)
        return self.unchecked(values, view(self.scale)[blocks], self._dtype)

    def reshape(self, *shape: Any) -> Quantized:
        """Raises where a view's reshape does, or where the blocks would be no boxes in the new shape."""
        values = view(self.values).reshape(*shape)
        if (blocks := _reshaped_blocks(self, values.shape)) is None:
            raise ValueError(
                f"reshape keeps a block of scales in one piece, so shape {self.shape} with blocks of "
                f"{self.block} cannot become {values.shape}. Reshape before quantizing."
            )
        return self.unchecked(values, view(self.scale).reshape(blocks), self._dtype)

    def try_reshape(self, shape: Sequence[int]) -> Quantized | None:
        """Like `reshape`, but returns None where that would raise for the layout."""
        values = view(self.values).try_reshape(shape)
        blocks = None if values is None else _reshaped_blocks(self, values.shape)
        scale = None if blocks is None else view(self.scale).try_reshape(blocks)
        return None if scale is None else self.unchecked(values, scale, self._dtype)


def _blocks_at(item: Any, extent: int, block: int) -> Any:
    """Turns an index into a dimension of the values into one into the scales."""
    if block == 1 or (isinstance(item, slice) and item == slice(None)):
        return item
    if not isinstance(item, slice):  # Rounding down keeps an index that is out of range so.
        return (at_least_int32(item) if isinstance(item, jax.Array) else int(item)) // block
    if not (span := range(*item.indices(extent))):
        return slice(0)
    if (first := span[0] // block) == span[-1] // block:
        return slice(first, first + 1)
    if span.step != 1 or span.start % block or len(span) % block:
        raise ValueError(
            f"A slice of a Quantized takes whole blocks of {block}, or lies within one, but got {item}. "
            f"Slice before quantizing, or call dequantize()."
        )
    return slice(first, first + len(span) // block)


def _reshaped_blocks(x: Quantized, shape: Sequence[int]) -> list[int] | None:
    """Returns the scale's extents for a new shape, or None if there are none."""
    if not x.size:
        return list(shape) if not x.scale.size else [1] * len(shape)
    # The scale changes along these ranges of strides in the flat array, from the innermost on.
    ranges: list[list[int]] = []
    stride = 1
    for extent, block in zip(x.shape[::-1], x.block[::-1]):
        if block == 1 and ranges and ranges[-1][1] == stride:
            ranges[-1][1] *= extent
        elif block != extent:
            ranges.append([stride * block, stride * extent])
        stride *= extent
    blocks, stride = [], 1
    for extent in shape[::-1]:
        end = stride * extent
        inside = [
            (max(low, stride), high) for low, high in ranges if low < end and high > stride and extent > 1
        ]
        if any(high % end or end % low or low % stride for low, high in inside):
            return None
        blocks.append(end // inside[0][0] if inside else 1)
        stride = end
    return blocks[::-1]


def spread(scale: jax.Array, like: Any) -> jax.Array:
    """Repeats each scale over its block of `like`. An extent of 1 stays, and broadcasts."""
    if not like.size:
        return jnp.ones(like.shape, scale.dtype)
    for d, (count, extent) in enumerate(zip(scale.shape, like.shape)):
        if count not in (1, extent):
            before, after = scale.shape[:d], scale.shape[d + 1 :]
            repeated = jnp.broadcast_to(
                jnp.expand_dims(scale, d + 1), (*before, count, extent // count, *after)
            )
            scale = keeping_sharding(repeated, (*before, extent, *after))
    return scale


def saturated(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds floats to a narrow format. Beyond its range, even an infinity gets the nearest end."""
    is_float = jnp.issubdtype(dtype, jnp.floating)
    limits = jnp.finfo(dtype) if is_float else jnp.iinfo(dtype)
    return jnp.clip(x if is_float else jnp.round(x), float(limits.min), float(limits.max)).astype(dtype)


def require_format(op: str, name: str, dtype: DTypeLike) -> None:
    if jnp.dtype(dtype) not in FORMATS:
        raise TypeError(
            f"{op}: `{name}` must be one of {', '.join(x.name for x in FORMATS)}, but got {jnp.dtype(dtype)}."
        )


def is_quantized(x: object) -> bool:
    """Whether `x` is a `Quantized`, or Qwix's `QArray`."""
    return isinstance(x, Quantized) or "qvalue" in getattr(type(x), "__dataclass_fields__", ())


def as_quantized(x: Any) -> Quantized:
    """Returns a `Quantized` or a `QArray` as a `Quantized` of views."""
    if isinstance(x, Quantized):
        return x.viewed()
    if x.zero_point is not None:
        raise ValueError(
            "A QArray must be symmetric, but this one has a zero point. Quantize it with "
            'calibration_method="absmax", or pass qwix.dequantize(x).'
        )
    if isinstance(x.qtype, str) and not x.qtype.removeprefix("mx").startswith(("int", "float8", "fp8")):
        raise TypeError(
            f"A QArray must hold integers or float8, but this one's type is {x.qtype}. Pass "
            f"qwix.dequantize(x)."
        )
    return Quantized(x.qvalue, x.scale).viewed()


VIEW_RULES[is_quantized] = as_quantized
