"""`cross_entropy`, and the row ops that both losses are made of.

Each takes logits, labels and the `numbers` of the classes (None for 0, 1, 2, ...). The last `padding`
columns of the logits are no classes, and their gradient is left unspecified but finite.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_spec import View
from pallas_spec.kernels.losses.objective import Objective, Slopes, Statistics
from pallas_spec.kernels.losses.reference import (
    _logit_slopes,
    _unless_ignored,
)
from pallas_spec.kernels.losses.soft_cap import Capped, capped
from pallas_spec.kernels.rows.mosaic_sm80.passes import Arrays, Chunk, Rows
from pallas_spec.kernels.rows.mosaic_sm80.softmax import LOWEST, exponential, is_precise, partial_sums
from pallas_spec.kernels.rows.problem import RowProblem, present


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
