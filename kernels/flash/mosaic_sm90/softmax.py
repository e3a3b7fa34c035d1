"""The online softmax over blocks of scores, for use inside a Mosaic GPU kernel.

    state = start(rows)
    for each block:
        state, weights, decay = advance(state, logits, unit, fused)     # hidden logits are -inf
        acc = acc * along_rows(decay, acc.shape) + weights @ values
    factor, top, rest = finish(state, unit, fused, dtype)               # the two parts of the logsumexp
    out = acc * along_rows(factor, acc.shape)

Logits are in the units of `Scaling`. If `fused`, a weight takes one multiply-add before its exponential.
Otherwise the largest logit is subtracted first, which a bias that stands in for a mask needs.
Blocks are float32 in the layout `TILE`, and per-row vectors in `ROW`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.kernels.common.layouts import ROW, along_rows
from pallas_spec.kernels.common.tanh import tanh
from pallas_spec.kernels.flash.operands import EXACT_BELOW, LOG2E, Scaling, nearest_power_of_two


class State(NamedTuple):
    top: jax.Array  # The largest logit so far.
    total: jax.Array  # The sum of the weights so far, relative to `top`.


def start(rows: int) -> State:
    return State(*(plgpu.layout_cast(jnp.full((rows,), x, jnp.float32), ROW) for x in (-jnp.inf, 0)))


def capped(scores: jax.Array, scaling: Scaling) -> jax.Array:
    """Applies the soft cap's tanh, if there is one."""
    return tanh(scores * (scaling.scale / scaling.soft_cap)) if scaling.soft_cap else scores


def times(x: jax.Array, factor: float) -> jax.Array:
    return x if factor == 1 else x * factor


def advance(state: State, logits: jax.Array, unit: float, fused: bool) -> tuple[State, jax.Array, jax.Array]:
    """Takes in a block. Returns the state, the block's weights and the factor for all earlier ones."""
    top = jnp.maximum(state.top, logits.max(axis=1))
    shift, gain = _finite(top), LOG2E * unit
    if fused:
        own = _own_gain(shift, gain)
        weights = jnp.exp2(logits * along_rows(own, logits.shape) - along_rows(shift * own, logits.shape))
    else:
        weights = jnp.exp2((logits - along_rows(shift, logits.shape)) * gain)
    decay = jnp.exp2((state.top - shift) * gain)
    return State(top, state.total * decay + weights.sum(axis=1)), weights, decay


def finish(
    state: State, unit: float, fused: bool, dtype: Any, sink: jax.Array | None = None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the factor that normalizes the output, the largest logit, and the logsumexp less that.

    The weights were rounded to `dtype`. `sink` is one more logit per row, which has no value.
    An empty row gives 0, -inf and 0.
    """
    (top, total), gain = state, LOG2E * unit
    applied = total
    if fused:  # The largest weight is not quite 1, and its rounding must not reach the output.
        shift = _finite(top)
        own = _own_gain(shift, gain)
        peak = jnp.exp2(shift * own - lax.optimization_barrier(shift * own))
        applied, total = total + (peak.astype(dtype).astype(jnp.float32) - peak), total / peak
    factor = 1.0 / jnp.where(applied == 0.0, 1.0, applied)
    if sink is not None:
        top = jnp.maximum(top, sink)
        of_keys = total * jnp.exp2((state.top - _finite(top)) * gain)
        total = of_keys + jnp.exp2((sink - _finite(top)) * gain)
        factor *= of_keys / jnp.where(total == 0.0, 1.0, total)
    empty = total == 0.0
    return jnp.where(empty, 0.0, factor), top, jnp.log(jnp.where(empty, 1.0, total))


def _own_gain(shift: jax.Array, gain: float) -> jax.Array:
    return jnp.where(jnp.abs(shift) < EXACT_BELOW / gain, gain, nearest_power_of_two(gain))


def _finite(top: jax.Array) -> jax.Array:
    """Keeps -inf - -inf out of rows that have seen nothing."""
    return jnp.where(top == -jnp.inf, 0.0, top)
