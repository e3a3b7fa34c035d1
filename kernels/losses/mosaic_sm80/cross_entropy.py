"""The row program of the losses. It finds the statistics, writes the gradient, or does both."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_spec import View
from pallas_spec.kernels.losses.objective import Capped, Objective, Slopes, Statistics, capped
from pallas_spec.kernels.rows.mosaic_sm80.kernel import row_kernel
from pallas_spec.kernels.rows.mosaic_sm80.passes import Arrays, Chunk, RowPasses
from pallas_spec.kernels.rows.mosaic_sm80.problem import RowProblem, present
from pallas_spec.kernels.rows.mosaic_sm80.softmax import exponential, partial_sums
from pallas_spec.kernels.rows.reference import LOWEST


class Running(NamedTuple):
    """The `Statistics` of the columns so far. The last two are None without label smoothing."""

    top: Array
    others: list[Array]
    logit: Array  # The label's, before the cap.
    plain: Any
    columns: Any  # How many `plain` sums.


def _describe(
    logits: View, objective: Objective, padding: int, dtype: str | None = None, **given: Any
) -> RowProblem:
    """Describes any of the three ops. A `dtype` asks for the gradient, and `weights` for both parts."""
    precise, fused, cap = logits.dtype == jnp.float32, "weights" in given, objective.soft_cap is not None
    statistics = Statistics._fields[: None if objective.label_smoothing else -1]
    per_token = ("labels", "weights", "top", "total", "picked", "plain")
    extras = (0.5, precise), (1.25, cap), (0.5, objective.label_smoothing), (0.75, padding)
    return RowProblem(
        inputs={"logits": logits},
        outputs=present(gradient=dtype),
        row_inputs=present(**{name: given.get(name) for name in per_token}),
        row_outputs=statistics if fused or dtype is None else (),
        constants=present(first=given.get("class_ids")),
        kept=("logits",) if fused else (),
        live=0.5 + sum(registers for registers, used in extras if used),
        work=(30 if cap else 8) * (2 if precise else 1) * (2.3 if fused else 1),
        # The hardware's tanh is good to 11 bits, which a cap of 30 would turn into an error of 0.01.
        approx_math=not (precise or cap),
        tie_width=math.inf if "top" in given else 0,  # Given the slopes, the gradient is elementwise.
    )


def _program(rows: RowPasses, *, objective: Objective, padding: int, **_: object) -> None:
    given, classes, precise = rows.values, rows.problem.width - padding, rows.is_float32
    cap = lambda logits: capped(logits, objective.soft_cap, precise)
    label_columns = lambda: given["labels"] - given["first"] if "first" in given else given["labels"]

    def unpadded(chunk: Chunk, values: Array) -> Array:
        return jnp.where(chunk.is_before(classes), values, -jnp.inf) if padding else values

    def exponentials(chunk: Chunk, logits: Capped, top: Array) -> Array:
        return exponential(unpadded(chunk, logits.value), chunk.spread(top), precise, logits.rest)

    def find_statistics() -> Statistics:
        # A row that has a block to itself looks its label's logit up. Others select it in passing.
        alone, columns = rows.tiling.tile.rows == 1, label_columns()

        def step(so_far: Running, chunk: Chunk) -> Running:
            before, others, logit, plain, seen = so_far
            top = jnp.maximum(before, cap(chunk.max(unpadded(chunk, chunk.load("logits")))).value)

            def sums(mask_label: Callable[[Array], Array]) -> tuple[list[Array], Any]:
                logits = cap(chunk["logits"])
                added = partial_sums(chunk, mask_label(exponentials(chunk, logits, top)))
                return added, None if plain is None else chunk.sum(logits.value - chunk.spread(top))

            if not alone:
                logit += chunk.sum(jnp.where(chunk.is_column(columns), chunk["logits"], 0.0))
            added, shifted = chunk.without(columns, sums)
            if plain is not None:
                plain += jnp.where(seen > 0, seen * (before - top), 0.0) + shifted
                seen += chunk.count()
            decay = exponential(before, top, precise)
            return Running(top, [old * decay + new for old, new in zip(others, added)], logit, plain, seen)

        # An online softmax over every class but the label.
        zeros = rows.full(0)
        others, plain = [zeros] * (2 if precise else 1), zeros if objective.label_smoothing else None
        top, others, logit, plain, _ = rows.fold(
            step, Running(rows.full(LOWEST), others, zeros, plain, plain)
        )
        if padding and plain is not None:
            plain += padding * top  # Those columns hold zeros.
        # The label's own term, if it is in this shard.
        picked = cap(rows.element("logits", columns) if alone else logit)
        is_here = (columns >= 0) & (columns < classes)
        own = jnp.where(is_here, exponential(picked.value, top, precise, picked.rest), 0.0)
        statistics = Statistics(top, sum(others[1:], others[0]), own, picked.value, plain)
        return statistics.unless(given["labels"] == objective.ignore_index)

    def gradient(chunk: Chunk) -> Arrays:
        logits = cap(chunk["logits"])
        terms, is_label = exponentials(chunk, logits, slopes.top), chunk.is_column(label_columns())
        result = jax.tree.map(chunk.spread, slopes).of_logits(logits, terms, is_label)
        return {"gradient": jnp.where(chunk.spread(given["labels"]) == objective.ignore_index, 0.0, result)}

    # First pass: the statistics, unless the slopes are operands.
    if rows.problem.row_outputs:
        statistics = find_statistics()
        for name in rows.problem.row_outputs:
            rows.put(name, getattr(statistics, name))
    # Second pass: the gradient.
    if "weights" in given:
        slopes = objective.slopes(statistics, given["labels"], given["weights"])
    elif "top" in given:
        slopes = Slopes(given["top"], given["total"], given["picked"], given.get("plain"))
    if rows.problem.outputs:
        rows.write(gradient)


STATISTICS = row_kernel(_describe, _program, *Statistics._fields)
GRADIENT = row_kernel(_describe, _program, "gradient")
FUSED = row_kernel(_describe, _program, "gradient", *Statistics._fields)
