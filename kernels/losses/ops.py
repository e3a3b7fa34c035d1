"""The records of the losses, and their gradients."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from pallas_spec import Context, Op, Problem, View, view
from pallas_spec.kernels.losses.mosaic_sm80.cross_entropy import (
    _describe_fused,
    _describe_gradient,
    _describe_statistics,
    _find_statistics,
    _fused_program,
    _gradient_program,
)
from pallas_spec.kernels.losses.objective import Statistics
from pallas_spec.kernels.losses.reference import _fused_reference, _gradient_reference, _statistics_reference
from pallas_spec.kernels.rows.mosaic_sm80.kernel import row_kernel
from pallas_spec.kernels.rows.problem import row_axes

STATISTICS_NAME = "cross_entropy_statistics"


def _forward(context: Context, *operands: View | None) -> tuple[Any, Any]:
    statistics = checkpoint_name(context.launch(*operands), STATISTICS_NAME)
    return statistics, (*operands, statistics[0])


def _backward(context: Context, saved: Any, cotangents: Any) -> Sequence[Any]:
    _, others, _, picked, plain = cotangents
    return GRADIENT(*saved, others, picked, plain, dtype=saved[0].dtype.name, **context.options), None, None


def _across(launch: Callable[..., Any], split: Mapping[str, Any], *views: View | None, **options: Any) -> Any:
    return tuple(Statistics(*launch(*views, **options)).across(split["vocab"]))


def _sample(problem: Problem, views: Sequence[Any], rng: Any) -> Sequence[Any]:
    logits, labels, *rest = views
    classes = logits.shape[-1] - problem.options["padding"]
    return logits, view(jnp.asarray(rng.integers(0, classes, labels.shape), labels.dtype)), *rest


STATISTICS = Op(
    name="cross_entropy",
    reference=_statistics_reference,
    axes=row_axes("logits: ... vocab, labels: ..., class_ids: vocab -> ..., ..., ..., ..., ..."),
    bucketed=("rows",),
    untuned=("leading",),
    kernels=[row_kernel(_describe_statistics, _find_statistics, Statistics._fields)],
    forward=_forward,
    backward=_backward,
    across=_across,
    sample=_sample,
)
GRADIENT = Op(
    name="cross_entropy_backward",
    reference=_gradient_reference,
    axes=row_axes(
        "logits: ... vocab, labels: ..., class_ids: vocab, top: ..., total: ..., picked: ..., plain: ... "
        "-> ... vocab"
    ),
    bucketed=("rows",),
    untuned=("leading",),
    kernels=[row_kernel(_describe_gradient, _gradient_program, "gradient")],
    sample=_sample,
)
FUSED = Op(
    name="cross_entropy_with_gradient",
    reference=_fused_reference,
    axes=row_axes("logits: ... _vocab, labels: ..., weights: ... -> ... _vocab, ..., ..., ..., ..., ..."),
    bucketed=("rows",),
    untuned=("leading",),
    kernels=[row_kernel(_describe_fused, _fused_program, ("gradient", *Statistics._fields))],
    sample=_sample,
)
