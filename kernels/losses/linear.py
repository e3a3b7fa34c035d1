"""`linear_cross_entropy`: the output projection and the loss together, a chunk of tokens at a time."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from pallas_spec import Composite, Config, Context, Op, Problem, View, entry, settings, view
from pallas_spec.descriptors.view import Operand, materialize
from pallas_spec.dtypes import promoted, wide
from pallas_spec.kernels.losses.chunks import Projection
from pallas_spec.kernels.losses.objective import Objective, axis_names, checked_labels, vocabulary
from pallas_spec.kernels.rows.problem import leading_dims, row_axes

NAME = "linear_cross_entropy"
GRADIENTS_NAME = "linear_cross_entropy_gradients"
REDUCTIONS = ("mean", "sum", "none")
CHUNK_BYTES = (
    1_060_000_000  # 2,048 tokens of Llama 3's vocabulary, enough to hide the weight gradient's traffic.
)


@entry(
    "reduction",
    "ignore_index",
    "label_smoothing",
    "z_loss",
    "soft_cap",
    "logits_dtype",
    "chunk_bytes",
    "axis_name",
    "config",
)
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
    logits_dtype: Any = None,
    chunk_bytes: int = CHUNK_BYTES,
    axis_name: Any = None,
    config: Mapping[str, Any] | None = None,
) -> jax.Array:
    """`cross_entropy(x @ w, labels)`, weighted and reduced, in float32, without ever holding all the logits.

    Args:
      x: [..., width], an array or a view.
      w: [width, classes]. Dtypes are promoted. For tied embeddings, pass `ps.view(table).T`.
      labels: Integers, [...].
      weights: One for each token. A weight of 0 hides a token's NaNs and a label that is no class.
      reduction: "sum", "none", or "mean", which divides by the weight of the tokens that are not ignored.
      logits_dtype: float32 keeps the logits from being rounded to the dtype of `x`, as `x @ w` does.
      chunk_bytes: A bound on the memory for one chunk's logits and their gradient, on each device.

    The other options are those of `cross_entropy`.
    """
    x, w = promoted(NAME, x=x, w=w)
    _check(x, w, reduction, logits_dtype, chunk_bytes)
    labels = checked_labels(NAME, labels, x.shape[:-1])
    classes, numbers = vocabulary(w, axis_name)
    objective = Objective(classes, ignore_index, label_smoothing, z_loss, soft_cap)
    counted = labels != ignore_index
    if weights is not None and weights.shape != labels.shape:
        raise ValueError(
            f"{NAME}: `weights` has one value for each token, so shape {labels.shape}, but got "
            f"{weights.shape}. For class weights, pass class_weights[labels]."
        )
    weights = jnp.where(counted, 1 if weights is None else materialize(weights), 0).astype(wide(x.dtype))
    labels = jnp.where((weights == 0) & ~objective.is_class(labels), ignore_index, labels)
    result = LOSS(
        *(x, w, labels, weights, numbers),
        objective=objective,
        leading=leading_dims(x),
        summed=reduction != "none",
        logits_dtype=jnp.promote_types(x.dtype, logits_dtype or x.dtype).name,
        chunk_bytes=int(chunk_bytes),
        vocab_axes=axis_names(axis_name),
        config=config,
    )
    result = result if axis_name is None else lax.psum(result, axis_name)
    if reduction != "mean":
        return result
    total = weights.sum()
    return result / jnp.where(total == 0, 1, total)


def _check(x: Operand, w: Operand, reduction: str, logits_dtype: Any, chunk_bytes: int) -> None:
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


def _weighted(losses: jax.Array, weights: jax.Array, summed: bool) -> jax.Array:
    terms = weights * jnp.where((weights == 0) & ~jnp.isfinite(losses), 0, losses)
    return terms.sum() if summed else terms


def _flat(x: Any, w: Any, labels: Any, weights: Any, numbers: Any) -> tuple[Any, Any, Any, Any, Any]:
    return x.reshape(labels.size, x.shape[-1]), w, labels.ravel(), weights.ravel(), numbers


def _losses(*operands: Any, summed: bool, leading: int, **options: Any) -> jax.Array:
    weights = operands[3]
    return _weighted(Projection(**options).losses(*_flat(*operands)).reshape(weights.shape), weights, summed)


def _gradients(*operands: Any, wanted: Sequence[bool], leading: int, **options: Any) -> Any:
    shape = operands[0].shape
    losses, dx, dw = Projection(**options).gradients(*_flat(*operands), wanted=wanted)
    return losses.reshape(shape[:-1]), None if dx is None else dx.reshape(shape), dw


def _reference(*operands: Any, summed: bool, **options: Any) -> jax.Array:
    """A sum's gradients are found with its value, so that no logits are computed twice."""
    plain = functools.partial(_losses, summed=summed, kernels=False, **options)
    if not summed:
        return plain(*operands)

    @settings.current().restored()
    def with_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        moving = [not isinstance(tangent, SymbolicZero) for tangent in tangents]
        losses, dx, dw = _gradients(*primals, wanted=moving[:2], kernels=False, **options)
        total, pairs = _weighted(losses, primals[3], True), zip((dx, dw, None, losses), tangents, moving)
        terms = (
            jnp.sum(g.astype(total.dtype) * t.astype(total.dtype)) for g, t, m in pairs if m and g is not None
        )
        return total, sum(terms)  # type: ignore[return-value]

    loss = jax.custom_jvp(lambda *operands: plain(*operands))
    loss.defjvp(with_tangent, symbolic_zeros=True)
    return loss(*operands)


def _kernel(fn: Callable[..., Any]) -> Composite:
    """`split` cuts each chunk further, so that the tuner can try logits that stay in the cache."""

    def run(problem: Problem, config: Config, x: View, w: View, *rest: View | None) -> Any:
        options = {**problem.options, "chunk_bytes": problem.options["chunk_bytes"] // config.split}
        return fn(x.materialize(), w, *map(materialize, rest), kernels=True, **options)

    return Composite(name="chunked", run=run, space=lambda _: {"split": (1, 4)})


def _with_gradients(context: Context, *operands: Any) -> tuple[Any, Any, Any]:
    options = {name: value for name, value in context.options.items() if name != "summed"}
    return GRADIENTS(*operands, wanted=(context.wanted.x, context.wanted.w), **options)


def _forward(context: Context, *operands: Any) -> tuple[jax.Array, Any]:
    if not context.options["summed"]:
        return context.launch(*operands), operands
    saved = checkpoint_name(_with_gradients(context, *operands), GRADIENTS_NAME)
    return _weighted(saved[0], operands[3].materialize(), True), saved


def _backward(context: Context, saved: Any, cotangent: jax.Array) -> Sequence[Any]:
    if context.options["summed"]:
        losses, *gradients = saved
        gradients = [None if g is None else g * cotangent for g in gradients]
    else:
        x, w, labels, weights, numbers = saved
        losses, *gradients = _with_gradients(
            context, x, w, labels, weights.materialize() * cotangent, numbers
        )
    return *gradients, None, losses * cotangent, None


def _across(over: Callable[..., Any]) -> Callable[..., Any]:
    """`over(tokens, vocab, **options)` gives the mesh axes that each result is summed over."""

    def across(launch: Callable[..., Any], split: Mapping[str, Any], *views: Any, **options: Any) -> Any:
        tokens, vocab = split.get("rows", ()), split.get("vocab", ())
        terms = launch(*views, **{**options, "vocab_axes": options["vocab_axes"] + vocab})
        return jax.tree.map(lax.psum, terms, over(tokens, vocab, **options))

    return across


def _sample(problem: Problem, views: Sequence[Any], rng: Any) -> Sequence[Any]:
    x, w, labels, *rest = views
    return x, w, view(jnp.asarray(rng.integers(0, w.shape[1], labels.shape), labels.dtype)), *rest


_OPERANDS = "x: ... _width, w: _width vocab, labels: ..., weights: ..., class_ids: vocab"

LOSS = Op(
    name=NAME,
    reference=_reference,
    axes=lambda summed, **options: row_axes(f"{_OPERANDS} -> {'' if summed else '...'}")(**options),
    bucketed=("rows",),
    untuned=("leading",),
    kernels=[_kernel(_losses)],
    forward=_forward,
    backward=_backward,
    across=_across(lambda tokens, vocab, summed, **_: vocab + tokens * summed),
    sample=_sample,
)
GRADIENTS = Op(
    name=f"{NAME}_with_gradients",
    reference=functools.partial(_gradients, kernels=False),
    axes=row_axes(f"{_OPERANDS} -> ..., ... _width, _width vocab"),
    bucketed=("rows",),
    untuned=("leading",),
    kernels=[_kernel(_gradients)],
    across=_across(
        lambda tokens, vocab, wanted, **_: (
            vocab,
            vocab if wanted[0] else None,
            tokens if wanted[1] else None,
        )
    ),
    sample=_sample,
)
