"""Work that happens beside a kernel, marked in the jaxpr so that `explain` can report it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_spec.descriptors.view import Operand, View, view

BEFORE, AFTER, GATHER = "before the kernel: ", "after the kernel: ", "between devices: "


def named_jit(name: str, fn: Callable[..., Any]) -> Callable[..., Any]:
    """Jits `fn`, so that it is one equation called `name` in the enclosing jaxpr."""
    wrapper = lambda *args: fn(*args)
    wrapper.__name__ = name
    return jax.jit(wrapper)


def before_kernel(reason: str, fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `fn`, so that `explain` reports it as a copy that the next kernel call needs."""
    return named_jit(BEFORE + reason, fn)


def after_kernel(reason: str, fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `fn`, so that `explain` reports it as an extra pass over the last kernel call's results."""

    def call(*args: Any) -> Any:  # Called eagerly, a new jit would compile each time.
        traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(args))
        return (named_jit(AFTER + reason, fn) if traced else fn)(*args)

    return call


def copied(x: Operand, reason: str, shape: Sequence[int] | None = None) -> View:
    """Copies `x` into a contiguous array, padded with zeros at the end of each dimension to `shape`.

    The copy of an abstract view is abstract, so heuristics can describe what a kernel will really read.
    """
    x = view(x)
    if isinstance(x.base, jax.ShapeDtypeStruct):
        return view(jax.ShapeDtypeStruct(tuple(shape or x.shape), x.dtype))
    padding = [(0, new - old) for old, new in zip(x.shape, shape or x.shape)]
    text = f"copy of {x.dtype.name}{list(x.shape)}, because {reason}"
    return view(before_kernel(text, lambda x: jnp.pad(x.materialize(), padding))(x))


def reshaped(x: Operand, shape: Sequence[int]) -> View:
    """Reshapes `x`: in place if its strides allow, and otherwise through a copy that `explain` reports."""
    x = view(x)
    result = x.try_reshape(shape)
    if result is None:
        return copied(x, f"its strides do not merge into shape {list(shape)}").reshape(shape)
    return result
