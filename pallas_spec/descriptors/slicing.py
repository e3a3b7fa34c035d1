"""Strides as indexing: the free reshape of a base under which a view is a plain slice.

A kernel's operands are row-major and cannot be reshaped inside it, so this is how strides reach one.
"""

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class BaseSlice:
    """View dimension `d` runs along axis `axes[d]` of `base.reshape(storage)`, from that axis's start.

    `axes[d]` is None where the dimension repeats one element. Axes that no dimension runs along
    stay at their start.
    """

    storage: tuple[int, ...]
    starts: tuple[int, ...]
    axes: tuple[int | None, ...]


def find_base_slice(size: int, shape: Sequence[int], strides: Sequence[int], offset: int) -> BaseSlice | None:
    """Expresses a view as a slice of a reshaped base of `size` elements. Returns None if none fits."""
    if size == 0 or 0 in shape:
        return None
    moving = [d for d, stride in enumerate(strides) if stride != 0]
    # The stride of a dimension of extent 1 means nothing, so it may be left out if it is in the way.
    for dims in (moving, [d for d in moving if shape[d] != 1]):
        if found := _nest(size, shape, strides, offset, dims):
            return found
    return None


def _nest(
    size: int, shape: Sequence[int], strides: Sequence[int], offset: int, dims: Sequence[int]
) -> BaseSlice | None:
    storage: list[int] = []
    starts: list[int] = []
    axes: list[int | None] = [None] * len(shape)
    for d in sorted(dims, key=lambda d: (-strides[d], -shape[d])):
        extent, stride = shape[d], strides[d]
        if stride < 0 or size % stride:
            return None
        length, (start, offset) = size // stride, divmod(offset, stride)
        if start + extent > length:
            return None
        if extent not in (1, length) and length % extent == start % extent == extent * stride % 8 == 0:
            # One of several equal parts: on an axis of its own, TMA's zero fill begins where the part ends.
            storage.append(length // extent)
            starts.append(start // extent)
            length, start = extent, 0
        axes[d] = len(storage)
        storage.append(length)
        starts.append(start)
        size = stride
    if size != 1:
        storage.append(size)
        starts.append(offset)
    return BaseSlice(tuple(storage), tuple(starts), tuple(axes))
