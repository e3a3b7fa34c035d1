"""The loss of a token, as a function of a few sums over its logits. Kernels and XLA share these formulas."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_spec.kernels.common.tanh import SOFT_CAPS

INT32 = jnp.iinfo(jnp.int32)


class Statistics(NamedTuple):
    """Of each token's capped logits. Parts of a vocabulary combine without their logits.

    Attributes:
      top: The maximum. It only keeps `total` in range, and has no gradient.
      others: The sum of exp(logit - top), without the label's. In a whole sum, a likely label would round
        away the rest, which is its gradient.
      own: That term of the label, or 0 if the label is in another part. Its gradient goes through `picked`.
      picked: The label's logit, or 0 if the label is in another part.
      plain: The sum of the logits, or None without label smoothing.
    """

    top: Any
    others: Any
    own: Any
    picked: Any
    plain: Any

    def across(self, axes: Sequence[Any]) -> "Statistics":
        """Those of the whole vocabulary, which is split over these mesh axes."""
        local = lax.stop_gradient(self.top)
        top = lax.pmax(local, tuple(axes))
        share = jnp.exp(local - top)
        return Statistics(
            top, *lax.psum((self.others * share, self.own * share, self.picked, self.plain), tuple(axes))
        )


class Slopes(NamedTuple):
    """The `top` of `Statistics`, and the gradients of its sums."""

    top: Any
    others: Any
    picked: Any
    plain: Any


@dataclasses.dataclass(frozen=True)
class Objective:
    """The options of a loss. `classes` is the size of the whole vocabulary."""

    classes: int
    ignore_index: int
    label_smoothing: float
    z_loss: float
    soft_cap: float | None

    def __post_init__(self) -> None:
        if not isinstance(self.ignore_index, int):
            raise TypeError(
                f"`ignore_index` is an integer, but got {self.ignore_index!r}. The default is -100."
            )
        rules = [
            (
                "ignore_index",
                INT32.min < self.ignore_index < INT32.max,
                "lies inside the range of int32",
                -100,
            ),
            ("label_smoothing", 0 <= self.label_smoothing <= 1, "lies between 0 and 1", 0),
            ("z_loss", 0 <= self.z_loss < math.inf, "is finite and not negative", 0),
            (
                "soft_cap",
                self.soft_cap is None or SOFT_CAPS[0] <= self.soft_cap <= SOFT_CAPS[1],
                f"is positive and finite, within {SOFT_CAPS}",
                None,
            ),
        ]
        for name, holds, rule, default in rules:
            if not holds:
                raise ValueError(f"`{name}` {rule}, but got {getattr(self, name)}. The default is {default}.")

    def __str__(self) -> str:
        """For keys. Only which terms are present bears on a kernel's speed."""
        return "+".join(["nll", *(n for n in ("label_smoothing", "z_loss", "soft_cap") if getattr(self, n))])

    def is_class(self, labels: jax.Array) -> jax.Array:
        return (labels >= 0) & (labels < self.classes)

    def losses(self, statistics: Statistics, labels: jax.Array) -> jax.Array:
        """0 for an ignored token. A label that is no class makes the loss and its gradient NaN."""
        return _losses(self, statistics, labels)

    def slopes(self, statistics: Statistics, labels: jax.Array, weights: jax.Array) -> Slopes:
        """Of `weights * losses`. The label's is written so that it does not cancel."""
        top, others, own, _, _ = statistics
        total, weights, smoothing = others + own, self.counted(weights, labels), self.label_smoothing
        share = weights / total
        slope, picked = share, -share * others
        if self.z_loss:
            pull = share * (2 * self.z_loss * (top + jnp.log(total)))
            slope, picked = slope + pull, picked + pull * own
        if not smoothing:
            return Slopes(top, slope, picked, None)
        return Slopes(top, slope, picked + weights * smoothing, weights * (-smoothing / max(self.classes, 1)))

    def counted(self, values: jax.Array, labels: jax.Array) -> jax.Array:
        factor = jnp.where(self.is_class(labels), jnp.float32(1), jnp.float32(jnp.nan))
        return jnp.where(labels == self.ignore_index, 0.0, values * factor)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _losses(objective: Objective, statistics: Statistics, labels: jax.Array) -> jax.Array:
    top, others, own, picked, plain = statistics
    smoothing = objective.label_smoothing
    loss = log_total = jnp.log(others + own)
    if smoothing < 1:
        loss += (1 - smoothing) * (top - picked)
    if smoothing:
        loss += smoothing * (top - plain / max(objective.classes, 1))
    if objective.z_loss:
        loss += objective.z_loss * (top + log_total) * (top + log_total)
    return objective.counted(loss, labels)


@_losses.defjvp
def _losses_jvp(objective: Objective, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (statistics, labels), moved = primals, tangents[0]
    slopes = objective.slopes(statistics, labels, jnp.ones_like(statistics.top))
    tangent = slopes.others * moved.others + slopes.picked * moved.picked
    tangent = tangent if moved.plain is None else tangent + slopes.plain * moved.plain
    return _losses(objective, *primals), jnp.where(labels == objective.ignore_index, 0.0, tangent)
