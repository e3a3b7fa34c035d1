"""The public losses, and the checks of their arguments."""

import numbers
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType
from jax.typing import DTypeLike

from pallas_spec import Op, entry
from pallas_spec.descriptors.scatter import as_array
from pallas_spec.descriptors.view import Operand, materialize
from pallas_spec.dispatch import sharding
from pallas_spec.dispatch.autodiff import refusing_gradient
from pallas_spec.dtypes import promoted, require_floats, require_integers, wide
from pallas_spec.kernels.losses.chunked import weighted
from pallas_spec.kernels.losses.objective import (
    MeshAxes,
    Objective,
    Statistics,
    token_entropies,
    token_extras,
    token_losses,
)
from pallas_spec.kernels.losses.ops import LINEAR_LOG_PROBS, LINEAR_LOSS, STATISTICS, STATISTICS_NAME
from pallas_spec.kernels.rows.ops import leading_dims
from pallas_spec.sizes import narrowed

NAME = "linear_cross_entropy"
REDUCTIONS = ("mean", "sum", "none")
CHUNK_BYTES = 1_060_000_000  # 2,048 tokens of Llama 3's vocabulary, which hide the traffic of dw.
ARGMAX_CLASSES = 2**24  # The kernels keep a class's number in a float32.
_SHARED_OPTIONS = ("ignore_index", "soft_cap", "axis_name", "config")
_LOSS_OPTIONS = ("label_smoothing", "z_loss", *_SHARED_OPTIONS)
_CHUNK_OPTIONS = ("logits_dtype", "chunk_bytes")


class TokenExtras(NamedTuple):
    """What `linear_cross_entropy` can return of each token. A field that was not asked for is None."""

    argmax: jax.Array | None
    logsumexp: jax.Array | None


@entry(*_LOSS_OPTIONS)
def cross_entropy(
    logits: Operand,
    labels: Operand,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    soft_cap: float | None = None,
    axis_name: Hashable = None,
    config: Mapping[str, Any] | None = None,
) -> jax.Array:
    """Returns the softmax cross entropy of each token, in float32.

    Args:
      logits: [..., classes], an array or a view.
      labels: Integers, [...]. One that is neither a class nor `ignore_index` gives NaN.
      ignore_index: Tokens with this label get loss 0 and gradient 0, even if their logits are NaN.
      label_smoothing: The fraction of the target that is spread evenly over all classes.
      z_loss: Adds `z_loss * logsumexp(logits) ** 2`.
      soft_cap: Replaces the logits by `soft_cap * tanh(logits / soft_cap)` first.
      axis_name: Inside your own `shard_map`, the mesh axis that the classes are split over.
      config: Fields of the kernel's config, in place of the tuned or the modelled choice.
    """
    require_floats("cross_entropy", logits=logits)
    if logits.ndim == 0:
        raise ValueError("cross_entropy: `logits` is [..., classes], but got a scalar. Pass a vector.")
    labels = _checked_labels("cross_entropy", labels, logits.shape[:-1])
    classes, class_ids, axes = _vocabulary(logits, axis_name)
    objective = Objective(classes, ignore_index, label_smoothing, z_loss, soft_cap)
    options = {"objective": objective, "padding": 0, "leading": leading_dims(logits)}
    statistics = Statistics(*STATISTICS(logits, labels, class_ids, None, config=config, **options))
    statistics = statistics.across(axes, logits.shape[-1])
    labels = sharding.sharded_like(labels, statistics.top)
    return token_losses(objective, checkpoint_name(statistics, STATISTICS_NAME), labels)


@entry("reduction", "return_argmax", "return_logsumexp", *_CHUNK_OPTIONS, *_LOSS_OPTIONS)
def linear_cross_entropy(
    x: Operand,
    w: Operand,
    labels: Operand,
    *,
    bias: Operand | None = None,
    weights: Operand | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    soft_cap: float | None = None,
    return_argmax: bool = False,
    return_logsumexp: bool = False,
    logits_dtype: DTypeLike | None = None,
    chunk_bytes: int = CHUNK_BYTES,
    axis_name: Hashable = None,
    config: Mapping[str, Any] | None = None,
) -> Any:
    """Returns `cross_entropy(x @ w + bias, labels)`, weighted and reduced. Never holds all the logits.

    Args:
      x: [..., width], an array or a view.
      w: [width, classes]. Dtypes are promoted. For tied embeddings, pass `ps.view(table).T`.
      labels: Integers, [...].
      bias: [classes].
      weights: One for each token. A weight of 0 masks a token's NaNs and a label that is no class.
      reduction: "sum", "none", or "mean", which divides by the weight of the tokens that are not ignored.
      return_argmax: Returns `(loss, TokenExtras)`, with each token's likeliest class, or -1 if it is ignored.
      return_logsumexp: The same, with the logsumexp of its logits. Only "none" gives that a gradient.
      logits_dtype: float32 keeps the logits from being rounded to the dtype of `x`, as `x @ w` does.
      chunk_bytes: A bound on the memory for one chunk's logits and their gradient, on each device.

    The other options are those of `cross_entropy`.
    """
    x, w = promoted(NAME, x=x, w=w)
    _check_projection(NAME, x, w, bias, logits_dtype, chunk_bytes)
    labels = _checked_labels(NAME, labels, x.shape[:-1])
    classes, class_ids, axes = _vocabulary(w, axis_name)
    asked = {"argmax": bool(return_argmax), "logsumexp": bool(return_logsumexp)}
    objective = Objective(classes, ignore_index, label_smoothing, z_loss, soft_cap, **asked)
    _check_loss(objective, labels, weights, reduction)
    counted = labels != ignore_index
    weights = None if weights is None else sharding.sharded_like(jnp.asarray(materialize(weights)), labels)
    weights = jnp.where(counted, 1 if weights is None else weights, 0).astype(wide(x.dtype))
    labels = jnp.where((weights == 0) & ~objective.is_class(labels), ignore_index, labels)
    if reduction == "mean":  # Dividing here leaves a cotangent of 1, so no pass scales the gradients.
        total = weights.sum()
        weights /= jnp.where(total == 0, 1, total)
    options: Any = dict(objective=objective, summed=reduction != "none", vocab_axes=axes, config=config)
    operands = x, w, labels, weights, class_ids, bias, None
    results = _projected(
        LINEAR_LOSS, *operands, logits_dtype=logits_dtype, chunk_bytes=chunk_bytes, **options
    )
    if reduction == "none":
        statistics = checkpoint_name(Statistics(*results).across(axes, w.shape[1]), STATISTICS_NAME)
        labels, weights = (sharding.sharded_like(y, statistics.top) for y in (labels, weights))
        loss = weighted(token_losses(objective, statistics, labels), weights)
        logsumexp, argmax = token_extras(objective, statistics, labels)
    else:
        loss, (logsumexp, argmax) = lax.psum(results[0], axes), sharding.known_equal(results[1:], axes)
        logsumexp = None if logsumexp is None else refusing_gradient(logsumexp, loss, _NO_GRADIENT)
    extras = TokenExtras(None if argmax is None else argmax.astype(jnp.int32), logsumexp)
    return (loss, extras) if any(asked.values()) else loss


_NO_GRADIENT = (
    f'{NAME}: `logsumexp` has a gradient only with reduction="none", but that of a reduced loss is being '
    f'differentiated. Use `z_loss` or reduction="none", or pass it through lax.stop_gradient.'
)


def linear_log_probs(
    x: Operand,
    w: Operand,
    labels: Operand,
    *,
    bias: Operand | None = None,
    temperature: float | Operand = 1.0,
    ignore_index: int = -100,
    soft_cap: float | None = None,
    logits_dtype: DTypeLike | None = None,
    chunk_bytes: int = CHUNK_BYTES,
    axis_name: Hashable = None,
    config: Mapping[str, Any] | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns each token's log-probability and entropy under `softmax((x @ w + bias) / temperature)`.

    Both are float32 and differentiable. It never holds all the logits.

    Args:
      temperature: Positive: a number, or an array that broadcasts to `labels`. It divides after `soft_cap`.
      ignore_index: Tokens with this label get 0 for both results and for their gradients.

    The other arguments are those of `linear_cross_entropy`.
    """
    is_number = isinstance(temperature, numbers.Real)
    if is_number and not 1e-30 <= temperature <= 1e30:  # type: ignore[operator]
        raise ValueError(
            f"linear_log_probs: `temperature` is positive, from 1e-30 to 1e30, but got {temperature}. "
            f"To score greedy samples, pass 1."
        )
    is_one = is_number and temperature == 1
    temperature = np.asarray(temperature) if isinstance(temperature, list | tuple) else temperature
    options = ignore_index, soft_cap, logits_dtype, chunk_bytes, axis_name, config
    return _linear_log_probs(x, w, labels, bias, None if is_one else temperature, *options)


@entry(*_CHUNK_OPTIONS, *_SHARED_OPTIONS)
def _linear_log_probs(
    x: Operand,
    w: Operand,
    labels: Operand,
    bias: Operand | None,
    temperature: Any,
    ignore_index: int,
    soft_cap: float | None,
    logits_dtype: DTypeLike | None,
    chunk_bytes: int,
    axis_name: Hashable,
    config: Mapping[str, Any] | None,
) -> tuple[jax.Array, jax.Array]:
    name = LINEAR_LOG_PROBS.name
    x, w = promoted(name, x=x, w=w)
    _check_projection(name, x, w, bias, logits_dtype, chunk_bytes)
    labels = _checked_labels(name, labels, x.shape[:-1])
    classes, class_ids, axes = _vocabulary(w, axis_name)
    objective = Objective(classes, ignore_index, 0.0, 0.0, soft_cap, entropy=True)
    scale = (
        None
        if temperature is None
        else _scale(materialize(temperature), labels == ignore_index, wide(x.dtype))
    )
    options: Any = dict(objective=objective, summed=False, vocab_axes=axes, config=config)
    operands = x, w, labels, None, class_ids, bias, scale
    results = _projected(
        LINEAR_LOG_PROBS, *operands, logits_dtype=logits_dtype, chunk_bytes=chunk_bytes, **options
    )
    labels, scale = jax.tree.map(lambda y: sharding.sharded_like(y, results[0]), (labels, scale))
    statistics = Statistics(*results).across(axes, w.shape[1], scale)
    statistics = checkpoint_name(statistics, STATISTICS_NAME).tempered(scale)
    return 0 - token_losses(objective, statistics, labels), token_entropies(objective, statistics, labels)


def _scale(temperature: jax.Array, ignored: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Returns the reciprocal of each token's temperature, or NaN where that is not positive and finite."""
    extents = zip(temperature.shape[::-1], ignored.shape[::-1], strict=False)
    if temperature.ndim > ignored.ndim or any(have not in (1, want) for have, want in extents):
        raise ValueError(
            f"linear_log_probs: `temperature` must broadcast to the labels' shape {ignored.shape}, but got "
            f"{temperature.shape}. For one value for each sequence, pass temperature[:, None]."
        )
    temperature = jnp.where(ignored, 1, temperature.astype(dtype))
    return jnp.where((temperature > 0) & (temperature < jnp.inf), 1 / temperature, jnp.nan)


def _projected(op: Op, x: Operand, *rest: Any, logits_dtype: Any, chunk_bytes: int, **options: Any) -> Any:
    *_, bias, _ = rest  # A wider one widens the logits, as in `x @ w + bias`.
    logits_dtype = jnp.result_type(x.dtype, logits_dtype or x.dtype, (x if bias is None else bias).dtype).name
    return op(
        x, *rest, leading=leading_dims(x), logits_dtype=logits_dtype, chunk_bytes=int(chunk_bytes), **options
    )


def _check_projection(
    op: str, x: Operand, w: Operand, bias: Operand | None, logits_dtype: DTypeLike | None, chunk_bytes: int
) -> None:
    if x.ndim == 0 or w.ndim != 2 or w.shape[0] != x.shape[-1]:
        raise ValueError(
            f"{op}: `x` is [..., width] and `w` is [width, classes], but got {x.shape} and {w.shape}. "
            f"For an embedding table, pass ps.view(table).T."
        )
    require_floats(op, bias=bias)
    if bias is not None and bias.shape != w.shape[1:]:
        raise ValueError(
            f"{op}: `bias` has one value for each class, so shape {w.shape[1:]}, but got {bias.shape}. "
            f"Pass a vector."
        )
    if logits_dtype is not None and jnp.dtype(logits_dtype) not in (x.dtype, jnp.float32):
        raise TypeError(f"{op}: `logits_dtype` is {x.dtype}, as `x` is, or float32, but got {logits_dtype}.")
    if not chunk_bytes > 0:
        raise ValueError(
            f"{op}: `chunk_bytes` is positive, but got {chunk_bytes}. The default is {CHUNK_BYTES}."
        )


def _check_loss(objective: Objective, labels: jax.Array, weights: Operand | None, reduction: str) -> None:
    if reduction not in REDUCTIONS:
        raise ValueError(f"{NAME}: `reduction` is one of {REDUCTIONS}, but got {reduction!r}.")
    if weights is not None and weights.shape != labels.shape:
        raise ValueError(
            f"{NAME}: `weights` has one value for each token, so shape {labels.shape}, but got "
            f"{weights.shape}. For class weights, pass class_weights[labels]."
        )
    if objective.argmax and objective.classes > ARGMAX_CLASSES:
        raise ValueError(
            f"{NAME}: `return_argmax` takes up to {ARGMAX_CLASSES} classes, but got {objective.classes}. "
            f"Take the argmax of `x @ w` for a few tokens at a time."
        )


def _checked_labels(op: str, labels: Operand, tokens: tuple[int, ...]) -> jax.Array:
    """Returns the labels as int32. Those beyond its range must not wrap into the vocabulary."""
    require_integers(op, labels=labels)
    if labels.shape != tokens:
        raise ValueError(
            f"{op}: `labels` has one class index for each token, so shape {tokens}, but got {labels.shape}. "
            f"For one-hot labels, take their argmax."
        )
    return narrowed(as_array(labels))


def _vocabulary(x: Operand, axis_name: Hashable) -> tuple[int, jax.Array | None, MeshAxes]:
    """Returns the number of classes along the last dimension of `x`, on a mesh their ids, and `axis_name`.

    The ids are split as the vocabulary is, which tells each shard where its part begins.
    """
    count, ids = x.shape[-1], jnp.arange(x.shape[-1], dtype=jnp.int32)
    if axis_name is not None:
        axes = axis_name if isinstance(axis_name, tuple) else (axis_name,)
        return count * lax.axis_size(axis_name), lax.axis_index(axis_name) * count + ids, axes
    on_mesh = any(sharding.mesh_with(kind, [x]) for kind in (AxisType.Explicit, AxisType.Auto))
    return count, ids if on_mesh else None, ()
