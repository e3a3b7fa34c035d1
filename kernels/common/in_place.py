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


def from_zeros[T](launch: Callable[[Any], None], shapes: T) -> T:
    """`updated`, starting from zeros. Behind a fence, XLA would fill one buffer and copy it for each call."""
    return _fenced(pl.run_state(launch)(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)))


def _fenced[T](arrays: T) -> T:
    """Barriers are gone when XLA fuses slices, but it stops at the tuple that this one leaves."""
    return lax.optimization_barrier((arrays, jnp.int32(0)))[0]
