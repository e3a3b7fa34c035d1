"""Index arithmetic inside a kernel, where no index is negative."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax


def divide(a: Any, b: Any) -> tuple[Any, Any]:
    """`divmod` for numbers that are not negative, which spares a kernel the correction of signs."""
    if isinstance(a, int) and isinstance(b, int):
        return divmod(a, b)
    return lax.div(jnp.int32(a), jnp.int32(b)), lax.rem(jnp.int32(a), jnp.int32(b))


def unravel(index: Any, shape: Sequence[int]) -> list[Any]:
    position: list[Any] = []
    for dim, extent in enumerate(shape):
        part = divide(index, math.prod(shape[dim + 1 :]))[0]
        position.append(0 if extent == 1 else divide(part, extent)[1])
    return position


def broadcast_index(array: Any, *indices: Any) -> tuple[Any, ...]:
    """Leading indices into an array whose dimensions of size 1 are broadcast."""
    return tuple(0 if size == 1 else index for size, index in zip(array.shape, indices, strict=False))
