"""The loss of a token, as a function of a few sums over its logits. Kernels and XLA share these formulas."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_spec.kernels.common.tanh import SOFT_CAPS

INT32 = jnp.iinfo(jnp.int32)
# Fitted to (tanh(y) / y - 1) / y**2 in powers of y**2 up to 1, with a relative error of 7e-8.
SERIES = (-0.3333333, 0.13333124, -0.05393402, 0.021656461, -0.008211529, 0.0025037152, -0.00041841166)
LARGE = 2.0**10  # Up to this cap, the rounding of a capped logit hardly moves its exponential.
LIKELY = 0.5  # A label's exp(logit - top) above which its loss is taken from the odds against it.

type MeshAxes = tuple[Hashable, ...]


class Capped(NamedTuple):
    """A capped logit, what rounding took from it if that is known, and the cap's derivative if any."""

    value: Array
    rest: Array | None = None
    slope: Array | None = None


def capped(logits: Array, cap: float | None, precise: bool = False) -> Capped:
    """Returns `cap * tanh(logits / cap)`.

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
    shrink = functools.reduce(lambda tail, term: square * (term + tail), SERIES[-2::-1], square * SERIES[-1])
    tanh = y + y * shrink
    decay = jnp.exp(-2 * jnp.abs(y))
    shortfall = 2 * decay / (1 + decay)
    near, limit = square < 1, jnp.where(y < 0, jnp.float32(-cap), jnp.float32(cap))
    base, step = jnp.where(near, logits, limit), jnp.where(near, logits * shrink, -limit * shortfall)
    value = base + step
    return Capped(value, step - (value - base), jnp.where(near, 1 - tanh * tanh, shortfall * (2 - shortfall)))


class Statistics(NamedTuple):
    """Sums over each token's capped logits. Shards of a vocabulary combine them without their logits.

    Attributes:
      top: The maximum. It only keeps `total` in range, and has no gradient.
      others: The sum of exp(logit - top), without the label's. In a whole sum, a likely label would round
        away the rest, which is its gradient.
      own: That term of the label, or 0 if the label is in another shard. Its gradient goes through `picked`.
      picked: The label's logit, or 0 if the label is in another shard.
      plain: The sum of logit - top, or None without label smoothing.
    """

    top: Array
    others: Array
    own: Array
    picked: Array
    plain: Any  # An array, or None.

    def across(self, axes: MeshAxes, classes: int) -> "Statistics":
        """Combines them into those of the whole vocabulary, of which each shard has this many classes."""
        local = lax.stop_gradient(self.top)
        top = lax.pmax(local, axes)
        decay = jnp.exp(local - top)
        plain = None if self.plain is None else self.plain + classes * (local - top)
        others, picked, plain = lax.psum((self.others * decay, self.picked, plain), axes)
        return Statistics(top, others, jnp.exp(lax.stop_gradient(picked) - top), picked, plain)

    def unless(self, ignored: Array) -> "Statistics":
        """Gives ignored tokens those of a certain label, whatever their logits hold."""
        certain = 0.0, 0.0, 1.0, 0.0, 0.0
        return Statistics._make(x if x is None else jnp.where(ignored, y, x) for x, y in zip(self, certain))


class Slopes(NamedTuple):
    """The `top` of `Statistics`, and the gradients of its sums."""

    top: Array
    others: Array
    picked: Array
    plain: Any  # An array, or None.

    def of_logits(self, logits: Capped, exponentials: Array, is_label: Array) -> Array:
        """Returns the gradient of the logits, by the chain rule."""
        result = jnp.where(is_label, self.picked, self.others * exponentials)
        result = result if self.plain is None else result + self.plain
        return result if logits.slope is None else result * logits.slope


@dataclasses.dataclass(frozen=True)
class Objective:
    """The options of a loss. `classes` is the size of the whole vocabulary."""

    classes: int
    ignore_index: int
    label_smoothing: float
    z_loss: float
    soft_cap: float | None

    def __post_init__(self) -> None:
        index, cap = self.ignore_index, self.soft_cap
        if not isinstance(index, int):
            raise TypeError(f"`ignore_index` is an integer, but got {index!r}. The default is -100.")
        self._require("ignore_index", INT32.min < index < INT32.max, "lies inside the range of int32", -100)
        self._require("label_smoothing", 0 <= self.label_smoothing <= 1, "lies between 0 and 1", 0)
        self._require("z_loss", 0 <= self.z_loss < math.inf, "is finite and not negative", 0)
        in_range = cap is None or SOFT_CAPS[0] <= cap <= SOFT_CAPS[1]
        self._require("soft_cap", in_range, f"is positive and finite, within {SOFT_CAPS}", None)

    def _require(self, name: str, holds: bool, rule: str, default: int | None) -> None:
        if not holds:
            raise ValueError(f"`{name}` {rule}, but got {getattr(self, name)}. The default is {default}.")

    def __str__(self) -> str:
        """Names the terms that are present, for keys. Their values do not affect a kernel's speed."""
        return "+".join(["nll", *(n for n in ("label_smoothing", "z_loss", "soft_cap") if getattr(self, n))])

    def is_class(self, labels: Array) -> Array:
        return (labels >= 0) & (labels < self.classes)

    def slopes(self, statistics: Statistics, labels: Array, weights: Array) -> Slopes:
        """Returns those of `weights * losses`. The label's is written so that it does not cancel."""
        top, others, own, _, _ = statistics
        total, weights, smoothing = others + own, self.counted(weights, labels), self.label_smoothing
        ratio = weights / total
        slope, picked = ratio, ratio * _balance(smoothing, own, others)
        if self.z_loss:
            pull = ratio * (2 * self.z_loss * (top + jnp.log(total)))
            slope, picked = slope + pull, picked + pull * own
        plain = weights * (-smoothing / max(self.classes, 1)) if smoothing else None
        return Slopes(top, slope, picked, plain)

    def counted(self, values: Array, labels: Array) -> Array:
        """Returns `values`, with 0 for an ignored token and NaN for a label that is no class."""
        ignored = labels == self.ignore_index
        factor = jnp.where(self.is_class(labels) | ignored, jnp.float32(1), jnp.float32(jnp.nan))
        return jnp.where(ignored, 0.0, values * factor)


def _balance(smoothing: float, own: Array, others: Array) -> Array:
    """Returns `smoothing * own - (1 - smoothing) * others`, which training drives to about zero.

    There `own` is 1, so subtracting before anything is rounded leaves only the error of `others`.
    """
    if smoothing in (0, 1):
        return own if smoothing else -others
    odds = smoothing / (1 - smoothing)
    rounded = float(np.float32(odds))
    return (1 - smoothing) * ((rounded * own - others) + (odds - rounded) * own)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def token_losses(objective: Objective, statistics: Statistics, labels: Array) -> Array:
    """Returns each token's loss. A label that is no class makes the loss and its gradient NaN."""
    top, others, own, picked, plain = statistics
    smoothing = objective.label_smoothing
    log_total = jnp.log(others + own)
    # The first form cannot round below zero, and keeps the digits of a tiny loss.
    loss = jnp.where(own > LIKELY, jnp.log1p(others / own), log_total + (top - picked))
    if smoothing:
        uniform = log_total - plain / max(objective.classes, 1)
        loss = uniform if smoothing == 1 else (1 - smoothing) * loss + smoothing * uniform
    if objective.z_loss:
        loss += objective.z_loss * (top + log_total) * (top + log_total)
    return objective.counted(loss, labels)


@token_losses.defjvp
def _jvp(objective: Objective, primals: Sequence[Any], tangents: Sequence[Statistics]) -> tuple[Array, Array]:
    (statistics, labels), moved = primals, tangents[0]
    slopes = objective.slopes(statistics, labels, jnp.ones_like(statistics.top))
    tangent = slopes.others * moved.others + slopes.picked * moved.picked
    tangent = tangent if moved.plain is None else tangent + slopes.plain * moved.plain
    return token_losses(objective, *primals), jnp.where(labels == objective.ignore_index, 0.0, tangent)
