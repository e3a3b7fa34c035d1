"""The losses in plain JAX. ops.py describes the operands."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from pallas_spec import View, settings, view
from pallas_spec.descriptors.view import Operand
from pallas_spec.dtypes import wide
from pallas_spec.kernels.common.wide_gradient import through
from pallas_spec.kernels.gemm.operands import is_transposed
from pallas_spec.kernels.losses.chunked import Projection, Steps
from pallas_spec.kernels.losses.objective import (
    NO_CLASS,
    Capped,
    Objective,
    Slopes,
    Statistics,
    capped,
    gap_below,
    times_gap,
)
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


def _by_column[T](values: T) -> T:
    return jax.tree.map(lambda x: x[..., None], values)


def statistics(
    logits: Array, labels: Array, class_ids: Array | None, scale: Array | None, **options: Any
) -> tuple[Array, ...]:
    """Returns the fields of each token's `Statistics`."""
    objective, padding = options["objective"], options["padding"]
    ignored, columns = labels == objective.ignore_index, _label_columns(labels, class_ids)
    classes = logits.shape[-1] - padding
    fixed = _unpadded(lax.stop_gradient(logits), padding).astype(wide(logits.dtype))
    top, best = _capped(fixed.max(-1, initial=LOWEST), objective).value, None
    if objective.argmax:
        best = fixed.argmax(-1) if classes else jnp.full_like(labels, NO_CLASS)
        best = (best if class_ids is None else best + class_ids[:1].sum()).astype(top.dtype)

    @jax.checkpoint  # Its gradient would otherwise keep a float32 copy of the logits.
    def sums(logits: Array) -> tuple[Array, Array, Array | None, Array | None]:
        logits, is_label = (
            _zero_where(ignored[..., None], logits, labels),
            _columns(logits) == columns[..., None],
        )

        def terms_and_gaps(logits: Array) -> tuple[Array, Array]:
            gaps = gap_below(top[..., None], _capped(logits, objective).value, _by_column(scale))
            return _zero_where(is_label, jnp.exp(_unpadded(gaps, padding)), labels), gaps

        terms, gaps = terms_and_gaps(logits)
        floored = jnp.maximum(logits.astype(top.dtype), LOWEST)  # This hides from XLA that they are the same.
        return (
            terms.sum(-1),
            _zero_where(~is_label, logits.astype(top.dtype), labels).sum(-1),
            gaps[..., :classes].sum(-1) if objective.label_smoothing else None,
            times_gap(*terms_and_gaps(floored)).sum(-1) if objective.entropy else None,
        )

    others, logit, plain, moment = sums(logits)
    # The label's term and the moment have exponentials of their own: XLA would store those that sums share.
    picked = _capped(logit, objective).value
    own = jnp.exp(jnp.where((columns >= 0) & (columns < classes), gap_below(top, picked, scale), -jnp.inf))
    return tuple(Statistics(top, others, own, picked, plain, moment, best).unless(ignored))


def gradient(logits: Array, labels: Array, class_ids: Array | None, *rest: Any, **options: Any) -> Array:
    """Returns the gradient of the logits, given the fields of each token's `Slopes` and then its scale."""
    objective, (slopes, scale) = options["objective"], _by_column((Slopes(*rest[:-1]), rest[-1]))
    values = _capped(logits, objective)
    terms = jnp.exp(gap_below(slopes.top, _unpadded(values.value, options["padding"]), scale))
    is_label = _columns(logits) == _label_columns(labels, class_ids)[..., None]
    result = slopes.of_logits(values, terms, is_label, scale)
    return _zero_where(labels[..., None] == objective.ignore_index, result, labels).astype(options["dtype"])


def fused(logits: Array, labels: Array, weights: Array, **options: Any) -> tuple[Array, ...]:
    """Returns the gradient of the weighted losses, and then the statistics."""
    found = Statistics(*statistics(logits, labels, None, None, **options))
    slopes = options["objective"].slopes(found, labels, weights.astype(found.top.dtype))
    return gradient(logits, labels, None, *slopes, None, **options), *found


def _matmul(
    a: Operand, b: Operand, *, out_dtype: DTypeLike, bias: Array | None = None, residual: Array | None = None
) -> Array:
    # A transpose of `w` would be the same for every chunk, so XLA would make a copy of it before the loop.
    (a, i), (b, j) = ((x.T, 1 - d) if is_transposed(x) else (x, d) for x, d in ((view(a), 1), (view(b), 0)))
    dims = ((i,), (j,)), ((), ())
    product = lax.dot_general(a.materialize(), b.materialize(), dims, preferred_element_type=out_dtype)
    product = product if bias is None else (product + bias.astype(wide(product.dtype))).astype(out_dtype)
    return product if residual is None else residual + product


def _with_wide_gradient(of_chunk: Callable[..., Any], w: View, bias: Array | None) -> Callable[..., Any]:
    """Binds `w` and `bias` so that autodiff adds up their gradients in float32."""
    narrow, wide_w = lax.stop_gradient(w.materialize()), w.materialize().astype(wide(w.dtype))
    bias = None if bias is None else bias.astype(wide(w.dtype))
    return lambda *chunk: of_chunk(through(narrow, wide_w), bias, *chunk)


STEPS = Steps(
    _matmul, statistics, gradient, fused, pad=lambda w, _: view(w), bind=_with_wide_gradient, is_xla=True
)


def linear(*operands: Any, **options: Any) -> Sequence[Array | None]:
    """Is `Projection.results`. A sum finds its gradients with its value, so no logits are made twice."""
    plain = lambda *operands: Projection.of(STEPS, operands, options).results()
    if not options["summed"]:
        return plain(*operands)

    @settings.current().restored()
    def with_tangent(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        dx, dw, _, d_weights, _, d_bias, _ = (None if isinstance(t, SymbolicZero) else t for t in tangents)
        wanted = [tangent is not None for tangent in (dx, dw, d_bias)]
        projection = Projection.of(STEPS, primals, {**options, "wanted": wanted})
        losses, *extras, x, w, bias = projection.gradients()
        total = projection.total(losses)
        pairs = zip((x, w, bias, projection.once(losses)), (dx, dw, d_bias, d_weights))
        terms = (jnp.sum(g.astype(total.dtype) * t.astype(total.dtype)) for g, t in pairs if t is not None)
        return (total, *extras), (sum(terms), *jax.tree.map(jnp.zeros_like, extras))

    loss = jax.custom_jvp(plain)
    loss.defjvp(with_tangent, symbolic_zeros=True)
    return loss(*operands)


def linear_gradients(*operands: Any, **options: Any) -> Sequence[Array | None]:
    return Projection.of(STEPS, operands, options).gradients()
