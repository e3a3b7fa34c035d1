"""`cross_entropy`, and the row ops that both losses are made of.

Each takes logits, labels and the `numbers` of the classes (None for 0, 1, 2, ...). The last `padding`
columns of the logits are no classes, and their gradient is left unspecified but finite.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from pallas_spec import Context, Op, Problem, View, entry, view
from pallas_spec.descriptors.view import Operand
from pallas_spec.dtypes import require_floats, wide
from pallas_spec.kernels.losses.objective import (
    Objective,
    Slopes,
    Statistics,
    axis_names,
    checked_labels,
    vocabulary,
)
from pallas_spec.kernels.losses.soft_cap import Capped, capped
from pallas_spec.kernels.rows.exponentials import LOWEST, exponential, is_precise, partial_sums
from pallas_spec.kernels.rows.mosaic_sm80.kernel import row_kernel
from pallas_spec.kernels.rows.mosaic_sm80.passes import Arrays, Chunk, Rows
from pallas_spec.kernels.rows.problem import RowProblem, leading_dims, present, row_axes

STATISTICS_NAME = "cross_entropy_statistics"
IGNORED = Statistics(0.0, 0.0, 1.0, 0.0, 0.0)  # What an ignored token gets, whatever its logits hold.


@entry("ignore_index", "label_smoothing", "z_loss", "soft_cap", "axis_name", "config")
def cross_entropy(
    logits: Operand,
    labels: Operand,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    soft_cap: float | None = None,
    axis_name: Any = None,
    config: Mapping[str, Any] | None = None,
) -> jax.Array:
    """The softmax cross entropy of each token, in float32.

    Args:
      logits: [..., classes], an array or a view.
      labels: Integers, [...]. One that is neither a class nor `ignore_index` gives NaN.
      ignore_index: Tokens with this label get loss 0 and gradient 0, even if their logits are NaN.
      label_smoothing: The share of the target that is spread evenly over all classes.
      z_loss: Adds `z_loss * logsumexp(logits) ** 2`.
      soft_cap: Replaces the logits by `soft_cap * tanh(logits / soft_cap)` first.
      axis_name: Inside your own `shard_map`, the mesh axis that the classes are split over.
      config: Fields of the kernel's config, in place of the tuned or the modelled choice.
    """
    require_floats("cross_entropy", logits=logits)
    if logits.ndim == 0:
        raise ValueError("cross_entropy: `logits` is [..., classes], but got a scalar. Pass a vector.")
    labels = checked_labels("cross_entropy", labels, logits.shape[:-1])
    classes, numbers = vocabulary(logits, axis_name)
    objective = Objective(classes, ignore_index, label_smoothing, z_loss, soft_cap)
    options = {"objective": objective, "padding": 0, "leading": leading_dims(logits)}
    statistics = Statistics(*STATISTICS(logits, labels, numbers, config=config, **options))
    if axis_name is not None:
        statistics = statistics.across(axis_names(axis_name))
    return objective.losses(checkpoint_name(statistics, STATISTICS_NAME), labels)


def _unless_ignored(statistics: Statistics, labels: jax.Array, objective: Objective) -> Statistics:
    ignored = labels == objective.ignore_index
    return Statistics(*(x if x is None else jnp.where(ignored, y, x) for x, y in zip(statistics, IGNORED)))


def _logit_slopes(logits: Capped, exponentials: jax.Array, is_label: jax.Array, slopes: Slopes) -> jax.Array:
    """The chain rule from the statistics to the logits."""
    result = jnp.where(is_label, slopes.picked, slopes.others * exponentials)
    result = result if slopes.plain is None else result + slopes.plain
    return result if logits.slope is None else result * logits.slope


def _capped(logits: jax.Array, labels: jax.Array, objective: Objective) -> Capped:
    hidden = jnp.where(labels[..., None] == objective.ignore_index, 0, logits)
    return capped(hidden.astype(wide(logits.dtype)), objective.soft_cap)


def _columns(logits: jax.Array) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)


def _is_label(logits: jax.Array, labels: jax.Array, numbers: jax.Array | None) -> jax.Array:
    return _columns(logits) == (labels if numbers is None else labels - numbers[:1].sum())[..., None]


def _unpadded(values: jax.Array, padding: int) -> jax.Array:
    return jnp.where(_columns(values) < values.shape[-1] - padding, values, -jnp.inf) if padding else values


def _statistics_reference(
    logits: jax.Array, labels: jax.Array, numbers: Any, *, objective: Objective, padding: int, **_: Any
) -> tuple[Any, ...]:
    top = _unpadded(_capped(lax.stop_gradient(logits), labels, objective).value, padding).max(
        -1, initial=LOWEST
    )

    @jax.checkpoint  # Its gradient would otherwise keep a float32 copy of the logits.
    def sums(logits: jax.Array) -> tuple[Any, ...]:
        values, is_label = _capped(logits, labels, objective).value, _is_label(logits, labels, numbers)
        terms = jnp.exp(_unpadded(values, padding) - top[..., None])
        others, own = jnp.where(is_label, 0, terms).sum(-1), jnp.where(is_label, terms, 0).sum(-1)
        picked = jnp.where(is_label, values, 0).sum(-1)
        return others, own, picked, values.sum(-1) if objective.label_smoothing else None

    return tuple(_unless_ignored(Statistics(top, *sums(logits)), labels, objective))


def _gradient_reference(
    logits: jax.Array,
    labels: jax.Array,
    numbers: Any,
    *slopes: Any,
    objective: Objective,
    padding: int,
    dtype: str,
    **_: Any,
) -> jax.Array:
    values = _capped(logits, labels, objective)
    spread = jax.tree.map(lambda x: x[..., None], Slopes(*slopes))
    terms = jnp.exp(_unpadded(values.value, padding) - spread.top)
    result = _logit_slopes(values, terms, _is_label(logits, labels, numbers), spread)
    return jnp.where(labels[..., None] == objective.ignore_index, 0, result).astype(dtype)


def _fused_reference(logits: jax.Array, labels: jax.Array, weights: jax.Array, **options: Any) -> Any:
    statistics = Statistics(*_statistics_reference(logits, labels, None, **options))
    slopes = options["objective"].slopes(statistics, labels, weights.astype(statistics.top.dtype))
    return _gradient_reference(logits, labels, None, *slopes, **options), *statistics


def _job(logits: View, numbers: View | None, objective: Objective, padding: int, **fields: Any) -> RowProblem:
    extras = 2.5 * (objective.soft_cap is not None) + bool(objective.label_smoothing) + 1.5 * bool(padding)
    precise = logits.dtype == jnp.float32
    return RowProblem(
        inputs={"logits": logits},
        constants=present(first=numbers),
        live=0.5 + 0.5 * (extras + precise),
        work=(8 if objective.soft_cap is None else 30) * (1 + precise),
        # The hardware's tanh is good to 11 bits, which a cap of 30 would turn into an error of 0.01.
        approx_math=not precise and objective.soft_cap is None,
        **fields,
    )


def _describe_statistics(
    logits: View, labels: View, numbers: View | None, *, objective: Objective, padding: int, **_: Any
) -> RowProblem:
    names = Statistics._fields[: None if objective.label_smoothing else -1]
    return _job(logits, numbers, objective, padding, row_inputs={"labels": labels}, row_outputs=names)


def _describe_gradient(
    logits: View,
    labels: View,
    numbers: View | None,
    *slopes: Any,
    objective: Objective,
    padding: int,
    dtype: str,
    **_: Any,
) -> RowProblem:
    row_inputs = present(labels=labels, **Slopes(*slopes)._asdict())
    return _job(logits, numbers, objective, padding, row_inputs=row_inputs, outputs={"gradient": dtype})


def _describe_fused(logits: View, labels: View, weights: View, *, dtype: str, **options: Any) -> RowProblem:
    job = _describe_statistics(logits, labels, None, **options)
    row_inputs = {"labels": labels, "weights": weights}
    return dataclasses.replace(
        job, row_inputs=row_inputs, outputs={"gradient": dtype}, kept=("logits",), work=2.3 * job.work
    )


def _label_columns(rows: Rows) -> jax.Array:
    return rows["labels"] - rows["first"] if rows.cut.job.constants else rows["labels"]


def _hide_padding(rows: Rows, piece: Chunk, values: jax.Array, padding: int) -> jax.Array:
    return jnp.where(piece.is_before(rows.width - padding), values, -jnp.inf) if padding else values


def _exponentials(rows: Rows, piece: Chunk, logits: Capped, top: jax.Array, padding: int) -> jax.Array:
    values = _hide_padding(rows, piece, logits.value, padding)
    return exponential(values, piece.spread(top), is_precise(rows), logits.rest)


def _find_statistics(rows: Rows, *, objective: Objective, padding: int, **_: Any) -> Statistics:
    """A row that has a block to itself looks its label's logit up. Others select it in passing."""
    alone, columns, precise = rows.cut.tile.rows == 1, _label_columns(rows), is_precise(rows)
    cap = lambda logits: capped(logits, objective.soft_cap, precise)

    def step(so_far: tuple[Any, ...], piece: Chunk) -> tuple[Any, ...]:
        before, others, logit, plain = so_far
        highest = piece.max(_hide_padding(rows, piece, piece.load("logits"), padding))
        top = jnp.maximum(before, cap(highest).value)

        def sums(hide_label: Callable[[jax.Array], jax.Array]) -> tuple[Any, Any]:
            logits = cap(piece["logits"])
            added = partial_sums(piece, hide_label(_exponentials(rows, piece, logits, top, padding)), precise)
            return added, None if plain is None else plain + piece.sum(logits.value)

        if not alone:
            logit += piece.sum(jnp.where(piece.is_column(columns), piece["logits"], 0.0))
        added, plain = piece.without(columns, sums)
        decay = exponential(before, top, precise)
        return top, [old * decay + new for old, new in zip(others, added)], logit, plain

    zeros = rows.full(0)
    start = rows.full(LOWEST), [zeros] * (1 + precise), zeros, zeros if objective.label_smoothing else None
    top, others, logit, plain = rows.fold(step, start)
    picked = cap(rows.element("logits", columns) if alone else logit)
    is_here = (columns >= 0) & (columns < rows.width - padding)
    own = jnp.where(is_here, exponential(picked.value, top, precise, picked.rest), 0.0)
    statistics = Statistics(top, sum(others[1:], others[0]), own, picked.value, plain)
    statistics = _unless_ignored(statistics, rows["labels"], objective)
    for name in rows.cut.job.row_outputs:
        rows.put(name, getattr(statistics, name))
    return statistics


def _write_gradient(rows: Rows, slopes: Slopes, *, objective: Objective, padding: int, **_: Any) -> None:
    def results(piece: Chunk) -> Arrays:
        logits = capped(piece["logits"], objective.soft_cap, is_precise(rows))
        terms, is_label = (
            _exponentials(rows, piece, logits, slopes.top, padding),
            piece.is_column(_label_columns(rows)),
        )
        gradient = _logit_slopes(logits, terms, is_label, jax.tree.map(piece.spread, slopes))
        return {"gradient": jnp.where(piece.spread(rows["labels"]) == objective.ignore_index, 0.0, gradient)}

    rows.write(results)


def _gradient_program(rows: Rows, **options: Any) -> None:
    slopes = (rows[name] if name in rows.cut.job.row_inputs else None for name in Slopes._fields)
    _write_gradient(rows, Slopes(*slopes), **options)


def _fused_program(rows: Rows, **options: Any) -> None:
    statistics = _find_statistics(rows, **options)
    _write_gradient(rows, options["objective"].slopes(statistics, rows["labels"], rows["weights"]), **options)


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
