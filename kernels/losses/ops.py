"""The records of the losses, and their gradients.

Both are made of three row ops, which take logits, labels and `class_ids`: the number of each class, or None
for 0, 1, 2, ... The last `padding` columns of the logits are no classes. Their gradient is only finite.
The backward op's further operands are the fields of `Slopes`, with `total` for `others`.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from pallas_spec import Composite, Config, Context, Problem, View, settings, view
from pallas_spec.descriptors.tensor import round_up
from pallas_spec.descriptors.view import Operand, materialize
from pallas_spec.kernels.gemm import matmul
from pallas_spec.kernels.losses import reference
from pallas_spec.kernels.losses.across import gradient_across, linear_across, statistics_across
from pallas_spec.kernels.losses.chunked import LossAndGradients, Projection, Steps, weighted
from pallas_spec.kernels.losses.mosaic_sm80 import cross_entropy
from pallas_spec.kernels.losses.objective import Statistics
from pallas_spec.kernels.rows.ops import Gradients, Saved, row_op
from pallas_spec.notes import copied

STATISTICS_NAME, GRADIENTS_NAME = "cross_entropy_statistics", "linear_cross_entropy_gradients"
RESIDUAL_NAMES = STATISTICS_NAME, GRADIENTS_NAME
CLASS_TILE = 64  # The tensor cores' copies need rows that are a multiple of this.


def _forward(context: Context, *operands: View | None) -> tuple[Sequence[Array], Saved]:
    statistics = checkpoint_name(context.launch(*operands), STATISTICS_NAME)
    return statistics, (*operands, Statistics(*statistics).top)


def _backward(context: Context, saved: Sequence[Operand], cotangents: Sequence[Array]) -> Gradients:
    (logits, *_), d = saved, Statistics(*cotangents)
    d_logits = GRADIENT(*saved, d.others, d.picked, d.plain, dtype=logits.dtype.name, **context.options)
    return d_logits, None, None


def _sample(problem: Problem, views: Sequence[View], rng: np.random.Generator) -> Sequence[View]:
    """Draws labels from the whole vocabulary, for any of the ops."""
    x = problem.named(views)
    classes = x.w.shape[1] if "w" in x._fields else x.logits.shape[-1] - problem.options["padding"]
    return x._replace(labels=view(jnp.asarray(rng.integers(0, classes, x.labels.shape), x.labels.dtype)))


_loss_op = functools.partial(row_op, sample=_sample)
STATISTICS = _loss_op(
    "cross_entropy",
    "logits: ... vocab, labels: ..., class_ids: vocab -> ..., ..., ..., ..., ...",
    reference=reference.statistics,
    kernels=[cross_entropy.STATISTICS],
    forward=_forward,
    backward=_backward,
    across=statistics_across,
)
GRADIENT = _loss_op(
    "cross_entropy_backward",
    "logits: ... vocab, labels: ..., class_ids: vocab, top: ..., total: ..., picked: ..., plain: ... "
    "-> ... vocab",
    reference=reference.gradient,
    kernels=[cross_entropy.GRADIENT],
    across=gradient_across,
)
FUSED = _loss_op(
    "cross_entropy_with_gradient",
    "logits: ... _vocab, labels: ..., weights: ... -> ... _vocab, ..., ..., ..., ..., ...",
    reference=reference.fused,
    kernels=[cross_entropy.FUSED],
)


def _padded(w: Operand, chunks: int) -> View:
    """Pads the vocabulary for the matmuls: one copy of `w`, in place of several of each chunk's logits."""
    if chunks == 1 and settings.current().backend == "auto":  # Those are bare products, which XLA takes.
        return view(w)
    shape = (w.shape[0], round_up(w.shape[1], CLASS_TILE))
    return view(w) if shape == w.shape else copied(w, f"the vocabulary is no multiple of {CLASS_TILE}", shape)


def _composite(method: Callable[[Projection], object]) -> Composite:
    """Runs `method` with ops as its steps. `split` shrinks the chunks, to try logits that stay in cache."""
    steps = Steps(matmul, STATISTICS, GRADIENT, FUSED, pad=_padded, bind=functools.partial)

    def run(problem: Problem, config: Config, x: View, w: View, *rest: View | None) -> object:
        options = {**problem.options, "chunk_bytes": problem.options["chunk_bytes"] // config.split}
        return method(Projection(steps, x.materialize(), w, *map(materialize, rest), **options))

    return Composite(name="chunked", run=run, space=lambda _: {"split": (1, 4)})


def _with_gradients(context: Context, *operands: Operand | None) -> LossAndGradients:
    options = {name: value for name, value in context.options.items() if name != "summed"}
    return LINEAR_GRADIENTS(*operands, wanted=(context.wanted.x, context.wanted.w), **options)


def _linear_forward(context: Context, *operands: View | None) -> tuple[Array, Saved]:
    """Returns the loss. A sum saves its gradients, and the backward pass only scales them."""
    if not context.options["summed"]:
        return context.launch(*operands), operands
    _, _, _, weights, _ = operands
    losses, dx, dw = checkpoint_name(_with_gradients(context, *operands), GRADIENTS_NAME)
    return weighted(losses, materialize(weights)).sum(), (losses, dx, dw)


def _linear_backward(context: Context, saved: Sequence[Array], cotangent: Array) -> Gradients:
    if context.options["summed"]:
        losses, *gradients = saved
        dx, dw = jax.tree.map(lambda g: g * cotangent, gradients)
    else:
        x, w, labels, weights, class_ids = saved
        losses, dx, dw = _with_gradients(context, x, w, labels, materialize(weights) * cotangent, class_ids)
    return dx, dw, None, losses * cotangent, None


_OPERANDS = "x: ... _width, w: _width vocab, labels: ..., weights: ..., class_ids: vocab"
LINEAR_LOSS = _loss_op(
    "linear_cross_entropy",
    lambda summed, **_: f"{_OPERANDS} -> {'' if summed else '...'}",
    reference=reference.linear_loss,
    kernels=[_composite(Projection.loss)],
    forward=_linear_forward,
    backward=_linear_backward,
    across=linear_across,
)
LINEAR_GRADIENTS = _loss_op(
    "linear_cross_entropy_with_gradients",
    f"{_OPERANDS} -> ..., ... _width, _width vocab",
    reference=lambda *operands, **options: Projection(reference.STEPS, *operands, **options).gradients(),
    kernels=[_composite(Projection.gradients)],
    across=linear_across,
)
