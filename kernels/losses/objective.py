"""The loss of a token, as a function of four sums over its logits. Kernels and XLA share these formulas."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType

from pallas_spec import sharding
from pallas_spec.dtypes import require_integers
from pallas_spec.kernels.tanh import SOFT_CAPS
from pallas_spec.scatter_desc import as_array
from pallas_spec.views import Operand

INT32 = jnp.iinfo(jnp.int32)


class Statistics(NamedTuple):
    """Of each token's capped logits. Parts of a vocabulary combine without their logits.

    Attributes:
      top: The maximum. It only keeps `total` in range, and has no gradient.
      total: The sum of exp(logit - top). Adding its logarithm to `top` early would round it away.
      picked: The label's logit, or 0 if the label is in another part.
      plain: The sum of the logits, or None without label smoothing.
    """

    top: Any
    total: Any
    picked: Any
    plain: Any

    def across(self, axes: Sequence[Any]) -> "Statistics":
        """Those of the whole vocabulary, which is split over these mesh axes."""
        own = lax.stop_gradient(self.top)
        top = lax.pmax(own, tuple(axes))
        return Statistics(
            top, *lax.psum((self.total * jnp.exp(own - top), self.picked, self.plain), tuple(axes))
        )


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

    def capped(self, logits: jax.Array) -> jax.Array:
        return logits if self.soft_cap is None else self.soft_cap * jnp.tanh(logits * (1 / self.soft_cap))

    def is_class(self, labels: jax.Array) -> jax.Array:
        return (labels >= 0) & (labels < self.classes)

    def losses(self, statistics: Statistics, labels: jax.Array) -> jax.Array:
        """0 for an ignored token. A label that is no class makes the loss and its gradient NaN."""
        top, total, picked, plain = statistics
        log_total = jnp.log(total)
        loss = log_total
        if self.label_smoothing < 1:
            loss += (1 - self.label_smoothing) * (top - picked)
        if self.label_smoothing:
            loss += self.label_smoothing * (top - plain / max(self.classes, 1))
        if self.z_loss:
            loss += self.z_loss * (top + log_total) * (top + log_total)
        return self._counted(loss, labels)

    def slopes(self, statistics: Statistics, labels: jax.Array, weights: jax.Array) -> Statistics:
        """`top`, and the gradients of `weights * losses` for the rest. Mosaic cannot lower jax.vjp's."""
        top, total, _, _ = statistics
        weights, smoothing = self._counted(weights, labels), self.label_smoothing
        pull = weights * (1 + 2 * self.z_loss * (top + jnp.log(total))) if self.z_loss else weights
        plain = weights * (-smoothing / max(self.classes, 1)) if smoothing else None
        return Statistics(top, pull / total, weights * (smoothing - 1), plain)

    def _counted(self, values: jax.Array, labels: jax.Array) -> jax.Array:
        factor = jnp.where(self.is_class(labels), jnp.float32(1), jnp.float32(jnp.nan))
        return jnp.where(labels == self.ignore_index, 0.0, values * factor)


def checked_labels(op: str, labels: Operand, tokens: tuple[int, ...]) -> jax.Array:
    """The labels as int32. Those beyond its range must not wrap into the vocabulary."""
    require_integers(op, labels=labels)
    if labels.shape != tokens:
        raise ValueError(
            f"{op}: `labels` has one class index for each token, so shape {tokens}, but got {labels.shape}. "
            f"For one-hot labels, take their argmax."
        )
    array = as_array(labels)
    if not jnp.can_cast(array.dtype, jnp.int32):
        array = jnp.clip(array, max(INT32.min, jnp.iinfo(array.dtype).min), INT32.max)
    return array.astype(jnp.int32)


def vocabulary(x: Operand, axis_name: Any) -> tuple[int, jax.Array | None]:
    """The number of classes along the last dimension of `x`, and on a mesh the number of each.

    The numbers are split as the vocabulary is, which tells each shard where its part begins.
    """
    count = x.shape[-1]
    if axis_name is not None:
        first = lax.axis_index(axis_name) * count
        return count * lax.axis_size(axis_name), first + jnp.arange(count, dtype=jnp.int32)
    on_mesh = any(sharding.mesh_with(kind, [x]) for kind in (AxisType.Explicit, AxisType.Auto))
    return count, jnp.arange(count, dtype=jnp.int32) if on_mesh else None


def axis_names(axis_name: Any) -> tuple[Any, ...]:
    return () if axis_name is None else axis_name if isinstance(axis_name, tuple) else (axis_name,)
