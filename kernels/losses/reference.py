"""The losses in plain JAX. ops.py describes the operands."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from pallas_spec import View, settings, view
from pallas_spec.descriptors.view import Operand, materialize
from pallas_spec.dtypes import wide
from pallas_spec.kernels.common.wide_gradient import through
from pallas_spec.kernels.losses.chunked import Projection, Steps, weighted
from pallas_spec.kernels.losses.objective import Capped, Objective, Slopes, Statistics, capped
from pallas_spec.kernels.rows.reference import LOWEST


def _capped(logits: Array, objective: Objective) -> Capped:
    return capped(logits.astype(wide(logits.dtype)), objective.soft_cap)


# In a loop under autodiff, JAX hoists constants as large as the logits, and XLA then stores and reads them.
# So the columns are one row, and the zeros seem to depend on the labels.
def _columns(logits: Array) -> Array:
    return lax.broadcasted_iota(jnp.int32, (*[1] * (logits.ndim - 1), logits.shape[-1]), logits.ndim - 1)


def _zero_where(condition: Array, values: Array, labels: Array) -> Array:
    return jnp.where(condition, (0 * labels[..., None]).astype(values.dtype), values)


def _label_columns(labels: Array, class_ids: Array | None) -> Array:
    return labels if class_ids is None else labels - class_ids[:1].sum()


def _unpadded(values: Array, padding: int) -> Array:
    return jnp.where(_columns(values) < values.shape[-1] - padding, values, -jnp.inf) if padding else values


def statistics(
    logits: Array, labels: Array, class_ids: Array | None, *, objective: Objective, padding: int, **_: object
) -> tuple[Array, ...]:
    """Returns the fields of each token's `Statistics`."""
    ignored, columns = labels == objective.ignore_index, _label_columns(labels, class_ids)
    classes = logits.shape[-1] - padding
    largest = _unpadded(lax.stop_gradient(logits), padding).astype(wide(logits.dtype)).max(-1, initial=LOWEST)
    top = _capped(largest, objective).value

    @jax.checkpoint  # Its gradient would otherwise keep a float32 copy of the logits.
    def sums(logits: Array) -> tuple[Array, Array, Array | None]:
        logits, is_label = (
            _zero_where(ignored[..., None], logits, labels),
            _columns(logits) == columns[..., None],
        )
        shifted = _capped(logits, objective).value - top[..., None]
        others = _zero_where(is_label, jnp.exp(_unpadded(shifted, padding)), labels).sum(-1)
        logit = _zero_where(~is_label, logits.astype(top.dtype), labels).sum(-1)
        return others, logit, shifted[..., :classes].sum(-1) if objective.label_smoothing else None

    others, logit, plain = sums(logits)
    # The label's term has an exponential of its own: XLA would store those that two sums share.
    picked = _capped(logit, objective).value
    own = jnp.exp(jnp.where((columns >= 0) & (columns < classes), picked - top, -jnp.inf))
    return tuple(Statistics(top, others, own, picked, plain).unless(ignored))


def gradient(logits: Array, labels: Array, class_ids: Array | None, *slopes: Array, **options: Any) -> Array:
    """Returns the gradient of the logits, given the fields of each token's `Slopes`."""
    objective, by_column = options["objective"], jax.tree.map(lambda x: x[..., None], Slopes(*slopes))
    values = _capped(logits, objective)
    terms = jnp.exp(_unpadded(values.value, options["padding"]) - by_column.top)
    result = by_column.of_logits(
        values, terms, _columns(logits) == _label_columns(labels, class_ids)[..., None]
    )
    return _zero_where(labels[..., None] == objective.ignore_index, result, labels).astype(options["dtype"])


def fused(logits: Array, labels: Array, weights: Array, **options: Any) -> tuple[Array, ...]:
    """Returns the gradient of the weighted losses, and then the statistics."""
    found = Statistics(*statistics(logits, labels, None, **options))
    slopes = options["objective"].slopes(found, labels, weights.astype(found.top.dtype))
    return gradient(logits, labels, None, *slopes, **options), *found


def _matmul(a: Operand, b: Operand, *, out_dtype: DTypeLike, residual: Array | None = None) -> Array:
    product = jnp.matmul(materialize(a), materialize(b), preferred_element_type=out_dtype)
    return product if residual is None else residual + product


def _with_wide_gradient(chunk_losses: Callable[..., Array], w: View) -> Callable[..., Array]:
    """Binds `w` so that autodiff adds up its gradient in float32."""
    narrow, wide_w = lax.stop_gradient(w.materialize()), w.materialize().astype(wide(w.dtype))
    return lambda *chunk: chunk_losses(through(narrow, wide_w), *chunk)


STEPS = Steps(
    _matmul,
    statistics,
    gradient,
    fused,
    pad=lambda w, _: view(w),
    bind=_with_wide_gradient,
    differentiated=True,
)


def linear_loss(*operands: Array | None, **options: Any) -> Array:
    """Returns the weighted losses. A sum finds its gradients with its value, so no logits are made twice."""
    plain = lambda *operands: Projection(STEPS, *operands, **options).loss()
    if not options["summed"]:
        return plain(*operands)

    @settings.current().restored()
    def with_tangent(primals: Sequence[Any], tangents: Sequence[Array]) -> tuple[Array, Array]:
        moving = [not isinstance(tangent, SymbolicZero) for tangent in tangents]
        projection = Projection(STEPS, *primals, **{**options, "wanted": moving[:2]})
        losses, dx, dw = projection.gradients()
        total = weighted(losses, projection.weights).sum()
        pairs = [(g, t) for g, t, m in zip((dx, dw, None, losses), tangents, moving) if m and g is not None]
        return total, sum(jnp.sum(g.astype(total.dtype) * t.astype(total.dtype)) for g, t in pairs)  # type: ignore[return-value]

    loss = jax.custom_jvp(plain)
    loss.defjvp(with_tangent, symbolic_zeros=True)
    return loss(*operands)
