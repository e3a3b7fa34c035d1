"""The soft cap of logits, with its slope."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

# Fitted to (tanh(y) / y - 1) / y**2 in powers of y**2 up to 1, with a relative error of 7e-8.
SERIES = (-0.3333333, 0.13333124, -0.05393402, 0.021656461, -0.008211529, 0.0025037152, -0.00041841166)
LARGE = 2.0**10  # Up to this cap, the rounding of a capped logit hardly moves its exponential.


class Capped(NamedTuple):
    """`rest` is what rounding took from `value`, or None. `slope` is None without a cap."""

    value: jax.Array
    rest: Any = None
    slope: Any = None


def capped(logits: jax.Array, cap: float | None, precise: bool = False) -> Capped:
    """`cap * tanh(logits / cap)`.

    An exponential turns a logit's absolute error into a relative one, and `1 - tanh**2` cancels. So the
    `precise` form, for float32, finds the small distance from the logit or the cap, whichever is nearer.
    """
    if cap is None:
        return Capped(logits)
    y = logits * (1 / cap)
    if not precise:
        tanh = jnp.tanh(y)
        # The idle minimum keeps the product from fusing, unrounded, with the subtraction of its rounded self.
        value = jnp.minimum(cap * tanh, 2 * cap) if cap > LARGE else cap * tanh
        return Capped(value, None, 1 - tanh * tanh)
    square = y * y
    shrink = functools.reduce(
        lambda series, term: square * (term + series), SERIES[-2::-1], square * SERIES[-1]
    )
    tanh = y + y * shrink
    decay = jnp.exp(-2 * jnp.abs(y))
    shortfall = 2 * decay / (1 + decay)
    near, limit = square < 1, jnp.where(y < 0, jnp.float32(-cap), jnp.float32(cap))
    base, step = jnp.where(near, logits, limit), jnp.where(near, logits * shrink, -limit * shortfall)
    value = base + step
    return Capped(value, step - (value - base), jnp.where(near, 1 - tanh * tanh, shortfall * (2 - shortfall)))
