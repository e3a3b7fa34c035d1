"""Kernels that update an operand in its own buffer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl


def updated[T](launch: Callable[[Any], None], arrays: T) -> T:
    """`arrays`, after `launch` has been given them as refs. Use it in place of `pl.run_state`.

    XLA lets a custom call read a slice of one array and write a slice of another, as in a scan. It does so
    even where the two are aliased, and the result then lacks all that the kernel left alone.
    """
    return _fenced(pl.run_state(launch)(_fenced(arrays)))


def updated_beside[T](launch: Callable[[T], jax.Array], arrays: T, like: Any) -> tuple[jax.Array, T]:
    """`updated`, for a `launch` that also returns an array with the shape and dtype of `like`."""

    def keeping(refs: tuple[Any, T]) -> None:
        refs[0][...] = launch(refs[1])

    result, arrays = pl.run_state(keeping)((jnp.zeros(like.shape, like.dtype), _fenced(arrays)))
    return result, _fenced(arrays)


def from_zeros[T](launch: Callable[[Any], None], shapes: T) -> T:
    """`updated`, starting from zeros. Behind a fence, XLA would fill one buffer and copy it for each call."""
    return _fenced(pl.run_state(launch)(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)))


def _fenced[T](arrays: T) -> T:
    """Barriers are gone when XLA fuses slices, but it stops at the tuple that this one leaves."""
    return lax.optimization_barrier((arrays, jnp.int32(0)))[0]
