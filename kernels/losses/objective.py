"""The loss of a token, as a function of a few sums over its logits. Kernels and XLA share these formulas."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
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
NEGLIGIBLE = -200.0  # The exponential of this is 0 in float32.
NO_CLASS = -1  # The argmax of a token that is ignored, or whose logits hold NaN.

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


def gap_below(top: Array, logits: Array, scale: Array | None) -> Array:
    """Returns `logits - top` at a temperature of `1 / scale`. The subtraction comes first, as it is exact."""
    return logits - top if scale is None else (logits - top) * scale


def times_gap(terms: Array, gaps: Array) -> Array:
    """Returns `terms * gaps` for terms that hold a factor of `exp(gaps)`, which is 0 at a gap of -inf."""
    return terms * jnp.maximum(gaps, NEGLIGIBLE)


class Statistics(NamedTuple):
    """Sums over each token's capped logits. Shards of a vocabulary combine them without their logits.

    A class's gap is `gap_below(top, logit, scale)`. The last three are None unless the `Objective` uses them.

    Attributes:
      top: The maximum. It only keeps the sums in range, and has no gradient.
      others: The sum of exp(gap), without the label's. In a whole sum, a likely label would round
        away the rest, which is its gradient.
      own: That term of the label, or 0 if the label is in another shard. Its gradient goes through `picked`.
      picked: The label's logit, or 0 if the label is in another shard.
      plain: The sum of the gaps, for label smoothing.
      moment: The sum of gap * exp(gap), without the label's, for the entropy.
      best: The first class with the largest logit, as a float.
    """

    top: Array
    others: Array
    own: Array
    picked: Array
    plain: Any = None
    moment: Any = None
    best: Any = None

    def across(self, axes: MeshAxes, classes: int, scale: Array | None = None) -> "Statistics":
        """Combines them into those of the whole vocabulary, of which each shard has this many classes."""
        if not axes:
            return self
        local, best = lax.stop_gradient((self.top, self.best))
        top = lax.pmax(local, axes)
        best = None if best is None else lax.pmin(jnp.where(local == top, best, jnp.inf), axes)
        decay = jnp.exp(gap := gap_below(top, local, scale))
        plain = None if self.plain is None else self.plain + classes * gap
        moment = None if self.moment is None else self.moment * decay + times_gap(self.others * decay, gap)
        others, picked, plain, moment = lax.psum((self.others * decay, self.picked, plain, moment), axes)
        return Statistics(top, others, jnp.exp(gap_below(top, picked, scale)), picked, plain, moment, best)

    def tempered(self, scale: Array | None) -> "Statistics":
        """Returns those of the gaps taken as logits, which have the same softmax and need no `scale`."""
        if scale is None:
            return self
        top = lax.stop_gradient(self.top)
        return self._replace(top=jnp.zeros_like(top), picked=gap_below(top, self.picked, scale))

    def unless(self, ignored: Array) -> "Statistics":
        """Gives ignored tokens those of a certain label, whatever their logits hold."""
        certain = 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, float(NO_CLASS)
        return Statistics._make(x if x is None else jnp.where(ignored, y, x) for x, y in zip(self, certain))

    def argmax(self) -> Array:
        return jnp.where(jnp.isnan(self.others + self.own), NO_CLASS, lax.stop_gradient(self.best))


class Slopes(NamedTuple):
    """The `top` of `Statistics`, and the gradients of its sums."""

    top: Array
    others: Array
    picked: Array
    plain: Any = None
    moment: Any = None

    @classmethod
    def of(cls, top: Array, cotangents: Sequence[Array]) -> "Slopes":
        """Takes the cotangents of the fields of `Statistics`."""
        d = Statistics(*cotangents)
        return cls(top, d.others, d.picked, d.plain, d.moment)

    def of_logits(self, logits: Capped, terms: Array, is_label: Array, scale: Array | None) -> Array:
        """Returns the gradient of the logits, by the chain rule. `terms` are the exponentials of the gaps."""
        scaled = lambda slope: slope if scale is None else slope * scale
        result = scaled(self.others if self.moment is None else self.others + self.moment) * terms
        if self.moment is not None:
            result += scaled(self.moment) * times_gap(terms, gap_below(self.top, logits.value, scale))
        result = jnp.where(is_label, self.picked, result)
        result = result if self.plain is None else result + scaled(self.plain)
        return result if logits.slope is None else result * logits.slope


@dataclasses.dataclass(frozen=True)
class Objective:
    """The options of a loss, and what else is wanted of each token. `classes` is the whole vocabulary's."""

    classes: int
    ignore_index: int
    label_smoothing: float
    z_loss: float
    soft_cap: float | None
    entropy: bool = False
    argmax: bool = False
    logsumexp: bool = False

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
        terms = "label_smoothing", "z_loss", "soft_cap", "entropy", "argmax"
        return "+".join(["nll", *(name for name in terms if getattr(self, name))])

    @property
    def statistics(self) -> tuple[str, ...]:
        """The fields of `Statistics` that are not None."""
        optional = {"plain": self.label_smoothing, "moment": self.entropy, "best": self.argmax}
        return tuple(name for name in Statistics._fields if optional.get(name, True))

    def is_class(self, labels: Array) -> Array:
        return (labels >= 0) & (labels < self.classes)

    def slopes(self, statistics: Statistics, labels: Array, weights: Array) -> Slopes:
        """Returns those of `weights * losses`. The label's is written so that it does not cancel."""
        top, others, own, *_ = statistics
        total, weights, smoothing = others + own, self.counted(weights, labels), self.label_smoothing
        ratio = weights / total
        slope, picked = ratio, ratio * _balance(smoothing, own, others)
        if self.z_loss:
            pull = ratio * (2 * self.z_loss * (top + jnp.log(total)))
            slope, picked = slope + pull, picked + pull * own
        plain = weights * (-smoothing / max(self.classes, 1)) if smoothing else None
        return Slopes(top, slope, picked, plain)

    def entropy_slopes(self, statistics: Statistics, labels: Array) -> Slopes:
        top, others, own, picked, _, moment, _ = statistics
        total, gap = others + own, jnp.maximum(picked - top, NEGLIGIBLE)
        ratio = self.counted(1 / total, labels)
        slope = ratio * (1 + (moment + own * gap) / total)
        return Slopes(top, slope, ratio * own * (moment - others * gap) / total, moment=-ratio)

    def logsumexp_slopes(self, statistics: Statistics, labels: Array) -> Slopes:
        ratio = self.counted(1 / (statistics.others + statistics.own), labels)
        return Slopes(statistics.top, ratio, ratio * statistics.own)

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


type PerToken = Callable[[Objective, Statistics, Array], Any]


def _with_slopes(slopes_of: PerToken) -> Callable[[PerToken], PerToken]:
    """Gives a function of each token's statistics and label the derivatives that `slopes_of` returns."""

    def decorate(value_of: PerToken) -> PerToken:
        def jvp(objective: Objective, primals: Sequence[Any], tangents: Sequence[Statistics]) -> Any:
            slopes, moved = slopes_of(objective, *primals)._asdict(), tangents[0]._asdict()
            terms = [
                slope * moved[name] for name, slope in slopes.items() if name != "top" and slope is not None
            ]
            tangent = jnp.where(primals[1] == objective.ignore_index, 0.0, sum(terms[1:], terms[0]))
            return fn(objective, *primals), tangent

        fn = jax.custom_jvp(value_of, nondiff_argnums=(0,))
        fn.defjvp(jvp)
        return fn

    return decorate


@_with_slopes(lambda objective, sums, labels: objective.slopes(sums, labels, jnp.ones_like(sums.top)))
def token_losses(objective: Objective, statistics: Statistics, labels: Array) -> Array:
    """Returns each token's loss. A label that is no class makes the loss and its gradient NaN."""
    top, others, own, picked, plain, *_ = statistics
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


@_with_slopes(Objective.entropy_slopes)
def token_entropies(objective: Objective, statistics: Statistics, labels: Array) -> Array:
    top, others, own, picked, _, moment, _ = statistics
    total, gap = others + own, jnp.maximum(picked - top, NEGLIGIBLE)
    likely = jnp.log1p(others / own) + (others * gap - moment) / total  # It keeps a tiny entropy's digits.
    entropy = jnp.where(own > LIKELY, likely, jnp.log(total) - (moment + own * gap) / total)
    return objective.counted(entropy, labels)


@_with_slopes(Objective.logsumexp_slopes)
def token_logsumexps(objective: Objective, statistics: Statistics, labels: Array) -> Array:
    return objective.counted(statistics.top + jnp.log(statistics.others + statistics.own), labels)


def token_extras(objective: Objective, statistics: Statistics, labels: Array) -> tuple[Any, Any]:
    """Returns each token's logsumexp and argmax, or None for one that the objective does not ask for."""
    logsumexps = token_logsumexps(objective, statistics, labels) if objective.logsumexp else None
    return logsumexps, statistics.argmax() if objective.argmax else None
