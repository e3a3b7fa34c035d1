"""Shows in `explain` the calls that are left to Flax's or JAX's own code."""

import functools

import jax

from pallas_spec import Op, Problem, settings, view
from pallas_spec.device import DEVICES
from pallas_spec.dispatch.launch import Launch
from pallas_spec.dispatch.selection import Choice


def served_by_xla(name: str, reason: str, result: jax.Array) -> jax.Array:
    """`result`, passed through a launch that does nothing but carry the reason."""
    operand = view(result)
    device = settings.current().device or DEVICES["h100"]
    return Launch(Problem.of(_marker(name, result.ndim), [operand], {}, device), Choice(None, reason))(
        operand
    )


@functools.cache
def _marker(name: str, ndim: int) -> Op:
    dims = " ".join(f"d{d}" for d in range(ndim))
    return Op(name=name, reference=lambda result: result, axes=f"{dims} -> {dims}")
