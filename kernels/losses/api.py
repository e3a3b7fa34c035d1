"""The public losses, and the checks of their arguments."""

from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType
from jax.typing import DTypeLike

from pallas_spec import entry
from pallas_spec.descriptors.scatter import as_array
from pallas_spec.descriptors.view import Operand, materialize
from pallas_spec.dispatch import sharding
from pallas_spec.dtypes import promoted, require_floats, require_integers, wide
from pallas_spec.kernels.losses.objective import MeshAxes, Objective, Statistics, token_losses
from pallas_spec.kernels.losses.ops import LINEAR_LOSS, STATISTICS, STATISTICS_NAME
from pallas_spec.kernels.rows.ops import leading_dims
from pallas_spec.sizes import narrowed

NAME = "linear_cross_entropy"
REDUCTIONS = ("mean", "sum", "none")
CHUNK_BYTES = 1_060_000_000  # 2,048 tokens of Llama 3's vocabulary, which hide the traffic of dw.
_SHARED_OPTIONS = ("ignore_index", "label_smoothing", "z_loss", "soft_cap", "axis_name", "config")


@entry(*_SHARED_OPTIONS)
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
    statistics = Statistics(*STATISTICS(logits, labels, class_ids, config=config, **options))
    statistics = statistics.across(axes, logits.shape[-1]) if axes else statistics
    return token_losses(objective, checkpoint_name(statistics, STATISTICS_NAME), labels)


@entry("reduction", "logits_dtype", "chunk_bytes", *_SHARED_OPTIONS)
def linear_cross_entropy(
    x: Operand,
    w: Operand,
    labels: Operand,
    *,
    weights: Operand | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    soft_cap: float | None = None,
    logits_dtype: DTypeLike | None = None,
    chunk_bytes: int = CHUNK_BYTES,
    axis_name: Hashable = None,
    config: Mapping[str, Any] | None = None,
) -> jax.Array:
    """Returns `cross_entropy(x @ w, labels)`, weighted and reduced, in float32. Never holds all the logits.

    Args:
      x: [..., width], an array or a view.
      w: [width, classes]. Dtypes are promoted. For tied embeddings, pass `ps.view(table).T`.
      labels: Integers, [...].
      weights: One for each token. A weight of 0 masks a token's NaNs and a label that is no class.
      reduction: "sum", "none", or "mean", which divides by the weight of the tokens that are not ignored.
      logits_dtype: float32 keeps the logits from being rounded to the dtype of `x`, as `x @ w` does.
      chunk_bytes: A bound on the memory for one chunk's logits and their gradient, on each device.

    The other options are those of `cross_entropy`.
    """
    x, w = promoted(NAME, x=x, w=w)
    _check(x, w, reduction, logits_dtype, chunk_bytes)
    labels = _checked_labels(NAME, labels, x.shape[:-1])
    classes, class_ids, axes = _vocabulary(w, axis_name)
    objective = Objective(classes, ignore_index, label_smoothing, z_loss, soft_cap)
    if weights is not None and weights.shape != labels.shape:
        raise ValueError(
            f"{NAME}: `weights` has one value for each token, so shape {labels.shape}, but got "
            f"{weights.shape}. For class weights, pass class_weights[labels]."
        )
    counted = labels != ignore_index
    weights = jnp.where(counted, 1 if weights is None else materialize(weights), 0).astype(wide(x.dtype))
    labels = jnp.where((weights == 0) & ~objective.is_class(labels), ignore_index, labels)
    result = LINEAR_LOSS(
        *(x, w, labels, weights, class_ids),
        objective=objective,
        leading=leading_dims(x),
        summed=reduction != "none",
        logits_dtype=jnp.promote_types(x.dtype, logits_dtype or x.dtype).name,
        chunk_bytes=int(chunk_bytes),
        vocab_axes=axes,
        config=config,
    )
    result = result if axis_name is None else lax.psum(result, axis_name)
    if reduction != "mean":
        return result
    total = weights.sum()
    return result / jnp.where(total == 0, 1, total)


def _check(x: Operand, w: Operand, reduction: str, logits_dtype: DTypeLike | None, chunk_bytes: int) -> None:
    if x.ndim == 0 or w.ndim != 2 or w.shape[0] != x.shape[-1]:
        raise ValueError(
            f"{NAME}: `x` is [..., width] and `w` is [width, classes], but got {x.shape} and {w.shape}. "
            f"For an embedding table, pass ps.view(table).T."
        )
    if reduction not in REDUCTIONS:
        raise ValueError(f"{NAME}: `reduction` is one of {REDUCTIONS}, but got {reduction!r}.")
    if logits_dtype is not None and jnp.dtype(logits_dtype) not in (x.dtype, jnp.float32):
        raise TypeError(
            f"{NAME}: `logits_dtype` is {x.dtype}, as `x` is, or float32, but got {logits_dtype}."
        )
    if not chunk_bytes > 0:
        raise ValueError(
            f"{NAME}: `chunk_bytes` is positive, but got {chunk_bytes}. The default is {CHUNK_BYTES}."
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
