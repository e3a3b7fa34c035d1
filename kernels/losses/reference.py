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
from pallas_spec.kernels.losses.chunked import Projection, Steps, weighted
from pallas_spec.kernels.losses.objective import Capped, Objective, Slopes, Statistics, capped
from pallas_spec.kernels.rows.reference import LOWEST


def _capped(logits: Array, labels: Array, objective: Objective) -> Capped:
    masked = jnp.where(labels[..., None] == objective.ignore_index, 0, logits)
    return capped(masked.astype(wide(logits.dtype)), objective.soft_cap)


def _columns(logits: Array) -> Array:
    return lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)


def _is_label(logits: Array, labels: Array, class_ids: Array | None) -> Array:
    return _columns(logits) == (labels if class_ids is None else labels - class_ids[:1].sum())[..., None]


def _unpadded(values: Array, padding: int) -> Array:
    return jnp.where(_columns(values) < values.shape[-1] - padding, values, -jnp.inf) if padding else values


def statistics(
    logits: Array, labels: Array, class_ids: Array | None, *, objective: Objective, padding: int, **_: object
) -> tuple[Array, ...]:
    """Returns the fields of each token's `Statistics`."""
    values = _capped(lax.stop_gradient(logits), labels, objective).value
    top = _unpadded(values, padding).max(-1, initial=LOWEST)

    @jax.checkpoint  # Its gradient would otherwise keep a float32 copy of the logits.
    def sums(logits: Array) -> tuple[Array, Array, Array, Array | None]:
        values, is_label = _capped(logits, labels, objective).value, _is_label(logits, labels, class_ids)
        shifted = values - top[..., None]
        terms = jnp.exp(_unpadded(shifted, padding))
        others, own = jnp.where(is_label, 0, terms).sum(-1), jnp.where(is_label, terms, 0).sum(-1)
        picked = jnp.where(is_label, values, 0).sum(-1)
        plain = shifted[..., : shifted.shape[-1] - padding].sum(-1) if objective.label_smoothing else None
        return others, own, picked, plain

    return tuple(Statistics(top, *sums(logits)).unless(labels == objective.ignore_index))


def gradient(logits: Array, labels: Array, class_ids: Array | None, *slopes: Array, **options: Any) -> Array:
    """Returns the gradient of the logits, given the fields of each token's `Slopes`."""
    objective, by_column = options["objective"], jax.tree.map(lambda x: x[..., None], Slopes(*slopes))
    values = _capped(logits, labels, objective)
    terms = jnp.exp(_unpadded(values.value, options["padding"]) - by_column.top)
    result = by_column.of_logits(values, terms, _is_label(logits, labels, class_ids))
    return jnp.where(labels[..., None] == objective.ignore_index, 0, result).astype(options["dtype"])


def fused(logits: Array, labels: Array, weights: Array, **options: Any) -> tuple[Array, ...]:
    """Returns the gradient of the weighted losses, and then the statistics."""
    found = Statistics(*statistics(logits, labels, None, **options))
    slopes = options["objective"].slopes(found, labels, weights.astype(found.top.dtype))
    return gradient(logits, labels, None, *slopes, **options), *found


def _matmul(a: Operand, b: Operand, *, out_dtype: DTypeLike, residual: Array | None = None) -> Array:
    product = jnp.matmul(materialize(a), materialize(b), preferred_element_type=out_dtype)
    return product if residual is None else residual + product


@jax.custom_jvp
def _through(w: Array, wide_w: Array) -> Array:
    """Returns `w`, but sends its gradient to its float32 copy, where chunks add up. The copy is not read."""
    return w


_through.defjvp(lambda primals, tangents: (_through(*primals), tangents[1].astype(primals[0].dtype)))


def _rematerialized(chunk_losses: Callable[..., Array], w: View) -> Callable[..., Array]:
    """Binds `w` so that autodiff finds each chunk's logits again, and adds up its gradient in float32."""
    narrow, wide_w = lax.stop_gradient(w.materialize()), w.materialize().astype(wide(w.dtype))
    return jax.checkpoint(lambda *chunk: chunk_losses(_through(narrow, wide_w), *chunk))


STEPS = Steps(_matmul, statistics, gradient, fused, pad=view, bind=_rematerialized)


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
