"""The records of the losses, and their gradients.

All are made of three row ops, which take logits, labels and `class_ids`: the number of each class, or None
for 0, 1, 2, ... The last `padding` columns of the logits are no classes. Their gradient is only finite.
`scale` is the reciprocal of each token's temperature. The operands from `top` to `moment` are the fields of
`Slopes`, with `total` for `others`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from pallas_spec import Composite, Config, Context, Op, Problem, View, settings, view
from pallas_spec.descriptors.tensor import round_up
from pallas_spec.descriptors.view import Operand
from pallas_spec.kernels.gemm import matmul
from pallas_spec.kernels.losses import reference
from pallas_spec.kernels.losses.across import (
    gradient_across,
    linear_across,
    linear_gradients_across,
    statistics_across,
)
from pallas_spec.kernels.losses.chunked import Projection, Steps
from pallas_spec.kernels.losses.mosaic_sm80 import cross_entropy
from pallas_spec.kernels.losses.objective import Slopes, Statistics
from pallas_spec.kernels.rows.ops import Gradients, Saved, row_op
from pallas_spec.notes import copied

STATISTICS_NAME, GRADIENTS_NAME = "cross_entropy_statistics", "linear_cross_entropy_gradients"
RESIDUAL_NAMES = STATISTICS_NAME, GRADIENTS_NAME
CLASS_TILE = 64  # The tensor cores' copies need rows that are a multiple of this.


def _forward(context: Context, *operands: View | None) -> tuple[Sequence[Array], Saved]:
    statistics = checkpoint_name(context.launch(*operands), STATISTICS_NAME)
    return statistics, (*operands, Statistics(*statistics).top)


def _backward(context: Context, saved: Sequence[Any], cotangents: Sequence[Array]) -> Gradients:
    logits, labels, class_ids, scale, top = saved
    operands = logits, labels, class_ids, *Slopes.of(top, cotangents), scale
    return GRADIENT(*operands, dtype=logits.dtype.name, **context.options), None, None, None


def _sample(problem: Problem, views: Sequence[View], rng: np.random.Generator) -> Sequence[View]:
    """Draws labels from the whole vocabulary, and temperatures of 1, for any of the ops."""
    x = problem.named(views)
    classes = x.w.shape[1] if "w" in x._fields else x.logits.shape[-1] - problem.options["padding"]
    if getattr(x, "scale", None) is not None:
        x = x._replace(scale=view(jnp.ones(x.scale.shape, x.scale.dtype)))
    return x._replace(labels=view(jnp.asarray(rng.integers(0, classes, x.labels.shape), x.labels.dtype)))


_loss_op = functools.partial(row_op, sample=_sample)
_STATISTICS = ", ".join(["..."] * len(Statistics._fields))
_SLOPES = "top: ..., total: ..., picked: ..., plain: ..., moment: ..."
STATISTICS = _loss_op(
    "cross_entropy",
    f"logits: ... vocab, labels: ..., class_ids: vocab, scale: ... -> {_STATISTICS}",
    reference=reference.statistics,
    kernels=[cross_entropy.STATISTICS],
    forward=_forward,
    backward=_backward,
    across=statistics_across,
)
GRADIENT = _loss_op(
    "cross_entropy_backward",
    f"logits: ... vocab, labels: ..., class_ids: vocab, {_SLOPES}, scale: ... -> ... vocab",
    reference=reference.gradient,
    kernels=[cross_entropy.GRADIENT],
    across=gradient_across,
)
FUSED = _loss_op(
    "cross_entropy_with_gradient",
    f"logits: ... _vocab, labels: ..., weights: ... -> ... _vocab, {_STATISTICS}",
    reference=reference.fused,
    kernels=[cross_entropy.FUSED],
)


def _padded(w: Operand, chunks: int) -> View:
    """Pads the vocabulary for the matmuls: one copy of `w`, in place of several of each chunk's logits."""
    if chunks == 1 and settings.current().backend == "auto":  # Those are bare products, which XLA takes.
        return view(w)
    shape = (w.shape[0], round_up(w.shape[1], CLASS_TILE))
    return view(w) if shape == w.shape else copied(w, f"the vocabulary is no multiple of {CLASS_TILE}", shape)


_STEPS = Steps(matmul, STATISTICS, GRADIENT, FUSED, pad=_padded, bind=functools.partial)


def _composite(method: Callable[[Projection], object]) -> Composite:
    """Runs `method` with ops as its steps. `split` shrinks the chunks, to try logits that stay in cache."""

    def run(problem: Problem, config: Config, *operands: View | None) -> object:
        options = {**problem.options, "chunk_bytes": problem.options["chunk_bytes"] // config.split}
        return method(Projection.of(_STEPS, operands, options))

    return Composite(name="chunked", run=run, space=lambda _: {"split": (1, 4)})


def _gradients(context: Context, operands: Saved, slopes: Saved) -> Any:
    options = {name: value for name, value in context.options.items() if name != "summed"}
    wanted = context.wanted.x, context.wanted.w, *[True] * context.wanted.bias
    return LINEAR_GRADIENTS(*operands, *slopes, wanted=wanted, **options)


def _linear_forward(context: Context, *operands: View | None) -> tuple[Sequence[Array], Saved]:
    """A sum saves its gradients, and the backward pass only scales them. Other calls save each `top`."""
    if context.wanted.scale:
        raise TypeError(
            "linear_log_probs has no gradient for `temperature`, but got one that is being differentiated. "
            'Pass it through lax.stop_gradient, or to learn it, divide `x` by it or use ps.backend("xla").'
        )
    if not context.options["summed"]:
        return _forward(context, *operands)
    no_slopes = [None] * len(Slopes._fields)
    losses, *extras, dx, dw, d_bias = checkpoint_name(
        _gradients(context, operands, no_slopes), GRADIENTS_NAME
    )
    call = Projection.of(_STEPS, operands, context.options)
    return (call.total(losses), *extras), (dx, dw, call.once(losses), d_bias)


def _linear_backward(context: Context, saved: Sequence[Any], cotangents: Sequence[Array]) -> Gradients:
    if context.options["summed"]:
        dx, dw, d_weights, d_bias = jax.tree.map(lambda g: g * cotangents[0], saved)
    else:  # The weights only mask tokens here.
        d_weights, (*_, dx, dw, d_bias) = (
            None,
            _gradients(context, saved[:-1], Slopes.of(saved[-1], cotangents)),
        )
    return dx, dw, None, d_weights, None, d_bias, None


def _but_argmax(results: Sequence[Array], position: int = -1) -> list[Array]:
    """Leaves out the argmax, which two logits that round alike may decide either way."""
    return [x for i, x in enumerate(results) if i != position % len(results)]


_OPERANDS = (
    "x: ... _width, w: _width vocab, labels: ..., weights: ..., class_ids: vocab, bias: vocab, scale: ..."
)


def _linear_op(name: str) -> Op:
    return _loss_op(
        name,
        lambda summed, **_: f"{_OPERANDS} -> {', ..., ...' if summed else _STATISTICS}",
        reference=reference.linear,
        kernels=[_composite(Projection.results)],
        forward=_linear_forward,
        backward=_linear_backward,
        across=linear_across,
        checked=_but_argmax,
    )


LINEAR_LOSS, LINEAR_LOG_PROBS = _linear_op("linear_cross_entropy"), _linear_op("linear_log_probs")
LINEAR_GRADIENTS = _loss_op(
    "linear_cross_entropy_with_gradients",
    f"{_OPERANDS}, {_SLOPES} -> ..., ..., ..., ... _width, _width vocab, vocab",
    untuned=("top", "total", "picked", "plain", "moment"),
    reference=reference.linear_gradients,
    kernels=[_composite(Projection.gradients)],
    across=linear_gradients_across,
    checked=functools.partial(_but_argmax, position=2),
)
