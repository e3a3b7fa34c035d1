"""The online softmax over blocks of scores, for use inside a Mosaic GPU kernel.

    state = start(rows)
    for each block:
        state, weights, decay = advance(state, scores, scale)     # hidden scores are -inf
        acc = acc * along_rows(decay, acc.shape) + weights @ values
    factor, top, log_total = finish(state, scale)                 # logsumexp = top + log_total
    out = acc * along_rows(factor, acc.shape)

Blocks are float32 in the layout `TILE`, and per-row vectors in `ROW`.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

LOG2E = math.log2(math.e)
# A fused multiply-add leaves in the top score's exponent the rounding of `top * gain`, which from here on
# could overflow. Such rows take a gain whose products are exact. Their logits are whole numbers apart anyway.
EXACT_BELOW = 2.0**24
TILE = plgpu.Layout.WGMMA
ROW = TILE.reduce(1)
COLUMN = TILE.reduce(0)


class State(NamedTuple):
    top: jax.Array  # The largest score so far, unscaled.
    total: jax.Array  # The sum of the weights so far, relative to `top`.


def along_rows(vector: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Repeats one value per row across a block."""
    return lax.broadcast_in_dim(vector, shape, [0])


def along_columns(vector: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Repeats one value per column across a block."""
    return lax.broadcast_in_dim(vector, shape, [1])


def start(rows: int) -> State:
    return State(*(plgpu.layout_cast(jnp.full((rows,), x, jnp.float32), ROW) for x in (-jnp.inf, 0)))


def advance(state: State, scores: jax.Array, scale: float | None) -> tuple[State, jax.Array, jax.Array]:
    """Takes in a block. Returns the state, the block's weights and the factor for all earlier ones.

    The logits are `scale * scores` for a positive scale, which costs one instruction per score. With
    None they are `scores`, and may be as large as a bias that stands in for a mask makes them.
    """
    top = jnp.maximum(state.top, scores.max(axis=1))
    shift = _finite(top)
    gain = LOG2E * (scale or 1.0)
    if scale is None:
        weights = jnp.exp2((scores - along_rows(shift, scores.shape)) * gain)
    else:
        own = jnp.where(jnp.abs(shift) < EXACT_BELOW / gain, gain, nearest_power_of_two(gain))
        weights = jnp.exp2(scores * along_rows(own, scores.shape) - along_rows(shift * own, scores.shape))
    decay = jnp.exp2((state.top - shift) * gain)
    return State(top, state.total * decay + weights.sum(axis=1)), weights, decay


def finish(
    state: State, scale: float | None, sink: jax.Array | None = None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the factor that normalizes the output, the largest logit, and the logsumexp less that.

    `sink` is one more logit per row, which has no value. An empty row gives 0, -inf and 0.
    """
    top, total = state.top * (scale or 1.0), state.total
    kept: jax.Array | float = 1.0
    if sink is not None:
        keys_top, top = top, jnp.maximum(top, sink)
        kept = jnp.exp2((keys_top - _finite(top)) * LOG2E)
        total = total * kept + jnp.exp2((sink - _finite(top)) * LOG2E)
    empty = total == 0.0
    total = jnp.where(empty, 1.0, total)
    return jnp.where(empty, 0.0, kept / total), top, jnp.log(total)


def nearest_power_of_two(x: float) -> float:
    return 2.0 ** round(math.log2(x))


def _finite(top: jax.Array) -> jax.Array:
    """Keeps -inf - -inf out of rows that have seen nothing."""
    return jnp.where(top == -jnp.inf, 0.0, top)
