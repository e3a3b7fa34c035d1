"""Lets JAX's own gradient sum in float32 over the chunks that read a 16-bit array."""

import jax
from jax import Array


@jax.custom_jvp
def through(x: Array, widened: Array) -> Array:
    """Returns `x`, but sends its gradient to its float32 copy, where chunks add up. The copy is not read."""
    return x


through.defjvp(lambda primals, tangents: (through(*primals), tangents[1].astype(primals[0].dtype)))
