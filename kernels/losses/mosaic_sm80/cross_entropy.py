"""The row program of the losses. It finds the statistics, writes the gradient, or does both."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_spec import View
from pallas_spec.kernels.losses.objective import (
    Capped,
    Objective,
    Slopes,
    Statistics,
    capped,
    gap_below,
    times_gap,
)
from pallas_spec.kernels.rows.mosaic_sm80.kernel import row_kernel
from pallas_spec.kernels.rows.mosaic_sm80.passes import Arrays, Chunk, RowPasses
from pallas_spec.kernels.rows.mosaic_sm80.problem import RowProblem, present
from pallas_spec.kernels.rows.mosaic_sm80.softmax import exponential, partial_sums
from pallas_spec.kernels.rows.reference import LOWEST


class Running(NamedTuple):
    """The `Statistics` of the columns so far. Those that the objective does not use are None."""

    top: Array
    others: list[Array]
    logit: Array  # The label's, before the cap.
    plain: Any
    columns: Any  # How many `plain` sums.
    moment: Any
    largest: Any  # The logit of `best`, before the cap.
    best: Any


def _describe(
    logits: View, objective: Objective, padding: int, dtype: str | None = None, **given: Any
) -> RowProblem:
    """Describes any of the three ops. A `dtype` asks for the gradient, and `weights` for both parts."""
    precise, fused, cap = logits.dtype == jnp.float32, "weights" in given, objective.soft_cap is not None
    statistics = objective.statistics if fused or dtype is None else ()
    per_token = ("labels", "weights", "top", "total", "picked", "plain", "moment", "scale")
    smoothing, entropy, argmax = objective.label_smoothing, objective.entropy, "best" in statistics
    extras = (0.5, precise), (1.25, cap), (0.5, smoothing), (0.75, padding), (0.5, entropy), (2, argmax)
    return RowProblem(
        inputs={"logits": logits},
        outputs=present(gradient=dtype),
        row_inputs=present(**{name: given.get(name) for name in per_token}),
        row_outputs=statistics,
        constants=present(first=given.get("class_ids")),
        kept=("logits",) if fused else (),
        live=0.5 + sum(registers for registers, used in extras if used),
        work=(30 if cap else 8) * (2 if precise else 1) * (2.3 if fused else 1) + 3 * (entropy + argmax),
        # The hardware's tanh is good to 11 bits, which a cap of 30 would turn into an error of 0.01.
        approx_math=not (precise or cap),
        tie_width=math.inf if "top" in given else 0,  # Given the slopes, the gradient is elementwise.
        splittable=True,
    )


def _first_column(chunk: Chunk, holds: Array) -> Array:
    """Returns the first column of each row in which `holds` is true, as a float, or inf if there is none."""
    width = chunk.span.columns
    columns = chunk.tile.spread(chunk.tile.iota(1, width).astype(jnp.float32), 1, width)
    return jnp.float32(chunk.at.start) - chunk.max(jnp.where(holds, -columns, -jnp.inf))


def _first_maximum(so_far: Running, peak: Any, column: Any) -> tuple[Any, Any]:
    """Returns `largest` and `best` with one more candidate. The lowest column wins a tie."""
    if so_far.best is None:
        return None, None
    best = jnp.where(peak == so_far.largest, jnp.minimum(so_far.best, column), so_far.best)
    return jnp.maximum(so_far.largest, peak), jnp.where(peak > so_far.largest, column, best)


def _program(rows: RowPasses, *, objective: Objective, padding: int, **_: object) -> None:
    given, classes, precise = rows.values, rows.problem.width - padding, rows.is_float32
    cap, scale = lambda logits: capped(logits, objective.soft_cap, precise), given.get("scale")
    label_columns = lambda: given["labels"] - given["first"] if "first" in given else given["labels"]

    def unpadded(chunk: Chunk, values: Array) -> Array:
        return jnp.where(chunk.is_before(classes), values, -jnp.inf) if padding else values

    def scales(chunk: Chunk) -> Array | None:
        return None if scale is None else chunk.spread(scale)

    def gap(logits: Capped, top: Array, scale: Array | None) -> Array:
        found = gap_below(top, logits.value, scale)
        return (
            found if logits.rest is None else found + (logits.rest if scale is None else logits.rest * scale)
        )

    def exp_of_gap(logits: Capped, top: Array, scale: Array | None) -> Array:
        if scale is None:
            return exponential(logits.value, top, precise, logits.rest)
        return jnp.exp(gap(logits, top, scale))

    def exponentials(chunk: Chunk, logits: Capped, top: Array) -> Array:
        return exp_of_gap(
            logits._replace(value=unpadded(chunk, logits.value)), chunk.spread(top), scales(chunk)
        )

    def find_statistics() -> Statistics:
        # A row that has a block to itself looks its label's logit up. Others select it in passing.
        alone, columns = rows.tiling.tile.rows == 1, label_columns()

        def absorbed(so_far: Running, new: Running) -> Running:
            """Moves the sums so far to the top of `new`, which is no lower, and adds them to its sums."""
            before, others, _, plain, seen, moment, _, _ = so_far
            drop, decay = gap_below(new.top, before, scale), exp_of_gap(Capped(before), new.top, scale)
            if plain is not None:
                plain += jnp.where(seen > 0, seen * drop, 0.0) + new.plain
                seen += new.columns
            if moment is not None:
                moment = moment * decay + times_gap(sum(others[1:], others[0]) * decay, drop) + new.moment
            others = [old * decay + added for old, added in zip(others, new.others)]
            return new._replace(others=others, plain=plain, columns=seen, moment=moment)

        def merge(first: Running, second: Running) -> Running:
            """Joins two blocks' parts of a row. Such blocks look the label's logit up."""
            largest, best = _first_maximum(first, second.largest, second.best)
            empty = start._replace(top=jnp.maximum(first.top, second.top), largest=largest, best=best)
            return absorbed(first, absorbed(second, empty))

        def step(so_far: Running, chunk: Chunk) -> Running:
            before, _, logit, plain, _, moment, _, best = so_far
            peak = chunk.max(unpadded(chunk, chunk.load("logits")))
            top = jnp.maximum(before, cap(peak).value)
            column = None if best is None else _first_column(chunk, chunk["logits"] == chunk.spread(peak))
            largest, best = _first_maximum(so_far, peak, column)

            def sums(mask_label: Callable[[Array], Array]) -> tuple[list[Array], Any, Any]:
                logits, tops = cap(chunk["logits"]), chunk.spread(top)
                terms = mask_label(exponentials(chunk, logits, top))
                return (
                    partial_sums(chunk, terms),
                    None if plain is None else chunk.sum(gap_below(tops, logits.value, scales(chunk))),
                    None if moment is None else chunk.sum(times_gap(terms, gap(logits, tops, scales(chunk)))),
                )

            if not alone:
                logit += chunk.sum(jnp.where(chunk.is_column(columns), chunk["logits"], 0.0))
            added, gaps, moments = chunk.without(columns, sums)
            count = None if plain is None else chunk.count()
            return absorbed(so_far, Running(top, added, logit, gaps, count, moments, largest, best))

        # An online softmax over every class but the label.
        zeros = rows.full(0)
        plain, moment = (zeros if used else None for used in (objective.label_smoothing, objective.entropy))
        largest, best = (rows.full(x) if objective.argmax else None for x in (-math.inf, math.inf))
        start = Running(
            rows.full(LOWEST), [zeros] * (2 if precise else 1), zeros, plain, plain, moment, largest, best
        )
        top, others, logit, plain, _, moment, _, best = rows.fold(step, start, merge)
        if padding and plain is not None:
            plain -= padding * gap_below(top, zeros, scale)  # Those columns hold zeros.
        if best is not None and "first" in given:
            best += given["first"].astype(jnp.float32)
        # The label's own term, if it is in this shard.
        picked = cap(rows.element("logits", columns) if alone else logit)
        is_here = (columns >= 0) & (columns < classes)
        own = jnp.where(is_here, exp_of_gap(picked, top, scale), 0.0)
        statistics = Statistics(top, sum(others[1:], others[0]), own, picked.value, plain, moment, best)
        return statistics.unless(given["labels"] == objective.ignore_index)

    def gradient(chunk: Chunk) -> Arrays:
        logits = cap(chunk["logits"])
        terms, is_label = exponentials(chunk, logits, slopes.top), chunk.is_column(label_columns())
        result = jax.tree.map(chunk.spread, slopes).of_logits(logits, terms, is_label, scales(chunk))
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
        slopes = Slopes(
            given["top"], given["total"], given["picked"], given.get("plain"), given.get("moment")
        )
    if rows.problem.outputs:
        rows.write(gradient)


STATISTICS = row_kernel(_describe, _program, *Statistics._fields)
GRADIENT = row_kernel(_describe, _program, "gradient")
FUSED = row_kernel(_describe, _program, "gradient", *Statistics._fields)
