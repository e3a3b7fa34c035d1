"""The losses in plain JAX."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_spec.dtypes import wide
from pallas_spec.kernels.losses.objective import Objective, Slopes, Statistics
from pallas_spec.kernels.losses.soft_cap import Capped, capped
from pallas_spec.kernels.rows.mosaic_sm80.softmax import LOWEST

IGNORED = Statistics(0.0, 0.0, 1.0, 0.0, 0.0)  # What an ignored token gets, whatever its logits hold.


def _unless_ignored(statistics: Statistics, labels: jax.Array, objective: Objective) -> Statistics:
    ignored = labels == objective.ignore_index
    return Statistics(*(x if x is None else jnp.where(ignored, y, x) for x, y in zip(statistics, IGNORED)))


def _logit_slopes(logits: Capped, exponentials: jax.Array, is_label: jax.Array, slopes: Slopes) -> jax.Array:
    """The chain rule from the statistics to the logits."""
    result = jnp.where(is_label, slopes.picked, slopes.others * exponentials)
    result = result if slopes.plain is None else result + slopes.plain
    return result if logits.slope is None else result * logits.slope


def _capped(logits: jax.Array, labels: jax.Array, objective: Objective) -> Capped:
    hidden = jnp.where(labels[..., None] == objective.ignore_index, 0, logits)
    return capped(hidden.astype(wide(logits.dtype)), objective.soft_cap)


def _columns(logits: jax.Array) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)


def _is_label(logits: jax.Array, labels: jax.Array, numbers: jax.Array | None) -> jax.Array:
    return _columns(logits) == (labels if numbers is None else labels - numbers[:1].sum())[..., None]


def _unpadded(values: jax.Array, padding: int) -> jax.Array:
    return jnp.where(_columns(values) < values.shape[-1] - padding, values, -jnp.inf) if padding else values


def _statistics_reference(
    logits: jax.Array, labels: jax.Array, numbers: Any, *, objective: Objective, padding: int, **_: Any
) -> tuple[Any, ...]:
    top = _unpadded(_capped(lax.stop_gradient(logits), labels, objective).value, padding).max(
        -1, initial=LOWEST
    )

    @jax.checkpoint  # Its gradient would otherwise keep a float32 copy of the logits.
    def sums(logits: jax.Array) -> tuple[Any, ...]:
        values, is_label = _capped(logits, labels, objective).value, _is_label(logits, labels, numbers)
        terms = jnp.exp(_unpadded(values, padding) - top[..., None])
        others, own = jnp.where(is_label, 0, terms).sum(-1), jnp.where(is_label, terms, 0).sum(-1)
        picked = jnp.where(is_label, values, 0).sum(-1)
        return others, own, picked, values.sum(-1) if objective.label_smoothing else None

    return tuple(_unless_ignored(Statistics(top, *sums(logits)), labels, objective))


def _gradient_reference(
    logits: jax.Array,
    labels: jax.Array,
    numbers: Any,
    *slopes: Any,
    objective: Objective,
    padding: int,
    dtype: str,
    **_: Any,
) -> jax.Array:
    values = _capped(logits, labels, objective)
    spread = jax.tree.map(lambda x: x[..., None], Slopes(*slopes))
    terms = jnp.exp(_unpadded(values.value, padding) - spread.top)
    result = _logit_slopes(values, terms, _is_label(logits, labels, numbers), spread)
    return jnp.where(labels[..., None] == objective.ignore_index, 0, result).astype(dtype)


def _fused_reference(logits: jax.Array, labels: jax.Array, weights: jax.Array, **options: Any) -> Any:
    statistics = Statistics(*_statistics_reference(logits, labels, None, **options))
    slopes = options["objective"].slopes(statistics, labels, weights.astype(statistics.top.dtype))
    return _gradient_reference(logits, labels, None, *slopes, **options), *statistics
