"""Flat batches: the tokens of all sequences end to end, which `starts` [B + 1] divides.

Attention cuts them into *strips* of one height, each within one sequence, and treats those as a padded batch.
All of this depends on the starts and lengths alone, so XLA computes it once for all layers of a step.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_spec.descriptors.view import View, materialize, view
from pallas_spec.kernels.gemm.operands import sums_before
from pallas_spec.kernels.paged.operands import Paged
from pallas_spec.notes import before_kernel
from pallas_spec.op import Kernel, Problem


def take(x: Array, indices: Array) -> Array:
    return jnp.take(x, indices, axis=0, mode="clip")


def owners(stops: Array, count: int) -> Array:
    """For each of `count` things, the first run that ends after it, or else the last. `stops` rise."""
    return (stops[:-1] <= jnp.arange(count, dtype=jnp.int32)[:, None]).sum(axis=1, dtype=jnp.int32)


class Tokens(NamedTuple):
    """Where each token of a flat batch belongs. There is at least one sequence."""

    starts: Array  # [B]. All zeros if they are not in order.
    counts: Array  # [B]
    lengths: Array  # [B]. Zero where one is out of range.
    sequence: Array  # [T], as are the rest.
    position: Array  # In its sequence.
    live: Array  # Whether a sequence has it.
    valid: Array  # Otherwise its result is NaN.

    @classmethod
    def of(cls, starts: Array, lengths: Array, tokens: int, capacity: int) -> "Tokens":
        ordered = (starts[0] >= 0) & (starts[-1] <= tokens) & (starts[:-1] <= starts[1:]).all()
        starts, fits = jnp.where(ordered, starts, 0), (lengths >= 0) & (lengths <= capacity)
        lengths = jnp.where(fits, lengths, 0)
        token = jnp.arange(tokens, dtype=jnp.int32)
        sequence = owners(starts[1:], tokens)
        live = (token >= starts[0]) & (token < starts[-1])
        position = jnp.where(live, token + take(lengths - starts[1:], sequence), -1)
        valid = ordered & (take(fits, sequence) | ~live)
        return cls(starts[:-1], jnp.diff(starts), lengths, sequence, position, live, valid)

    @property
    def within(self) -> Array:
        """Each token's place among the new ones of its sequence."""
        return jnp.arange(len(self.sequence), dtype=jnp.int32) - take(self.starts, self.sequence)

    def finished(self, out: Array, lse: Array, valid: Any = True) -> tuple[Array, Array]:
        """Puts zeros where no sequence has a token, and NaN where it is not valid."""
        live, valid = self.live[:, None], (self.valid & valid)[:, None]
        out = jnp.where(valid[..., None], jnp.where(live[..., None], out, 0), jnp.nan)
        return out, jnp.where(valid, jnp.where(live, lse, -jnp.inf), jnp.nan)


class Strips(NamedTuple):
    """Runs of at most `height` tokens, which cover some sequences. Those that are not used are empty."""

    sequence: Array  # [strips], as are the next three.
    first: Array  # The token in its first row.
    rows: Array
    lengths: Array  # Of its sequence, up to its last token.
    strip: Array  # [T]: of each token that is covered, as is its row.
    row: Array
    used: Array  # How many have rows.

    @classmethod
    def of(cls, tokens: Tokens, chosen: Any, height: int, limit: int) -> "Strips":
        """Covers the `chosen` sequences, which take at most `limit` strips."""
        counts = jnp.where(chosen, tokens.counts, 0)
        before = sums_before((counts + height - 1) // height, len(counts) + 1)
        sequence = owners(before[1:], limit)
        skipped = (jnp.arange(limit, dtype=jnp.int32) - take(before, sequence)) * height
        left = take(counts, sequence) - skipped
        rows = jnp.clip(left, 0, height)
        lengths = jnp.where(rows > 0, jnp.maximum(take(tokens.lengths, sequence) - left + rows, 0), 0)
        strip = jnp.clip(take(before, tokens.sequence) + tokens.within // height, 0, limit - 1)
        return cls(
            sequence,
            take(tokens.starts, sequence) + skipped,
            rows,
            lengths,
            strip,
            tokens.within % height,
            before[-1],
        )

    @classmethod
    def of_sequences(cls, tokens: Tokens, chosen: Array, height: int) -> "Strips":
        """Gives each sequence a strip, which for those that are not `chosen` is empty. That takes no sum."""
        rows, sequences = jnp.where(chosen, tokens.counts, 0), jnp.arange(len(chosen), dtype=jnp.int32)
        row = jnp.clip(tokens.within, 0, height - 1)
        return cls(
            sequences, tokens.starts, rows, tokens.lengths, tokens.sequence, row, jnp.int32(len(chosen))
        )

    def padded(self, x: Paged, height: int) -> Paged:
        """Returns the operands of a batch with a sequence for each strip. Views stay views."""
        tokens = self.first[:, None] + jnp.arange(height, dtype=jnp.int32)
        reason = (
            f"copy of {x.q.dtype.name}{list(x.q.shape)}, because its tokens are cut into strips of {height}"
        )
        q = before_kernel(reason, lambda q, tokens: take(materialize(q), tokens))(x.q, tokens)
        changed = dict(
            q=q, table=take(materialize(x.table), self.sequence), lengths=self.lengths, counts=self.rows
        )
        return x._replace(**{name: view(y) if isinstance(x.q, View) else y for name, y in changed.items()})

    def of_tokens(self, x: Array) -> Array:
        """From [strips, height, ...] to [T, ...]."""
        return x.at[self.strip, self.row].get(mode="promise_in_bounds")


def most_strips(tokens: Any, sequences: Any, height: Any) -> Any:
    return jax.core.min_dim(tokens, (tokens + sequences * (height - 1)) // height)


def in_strips(attend: Callable[..., tuple[Array, Array]], x: Paged, height: int) -> tuple[Array, Array]:
    """Serves a flat batch with `attend`, which takes the operands of a padded one."""
    tokens = Tokens.of(materialize(x.counts), materialize(x.lengths), x.q.shape[0], x.capacity)
    strips = Strips.of(tokens, True, height, most_strips(x.q.shape[0], x.table.shape[0], height))
    return tokens.finished(*map(strips.of_tokens, attend(*strips.padded(x, height))))


def strip_height(x: Paged) -> int:
    """The tokens whose query heads fill a kernel's tile of 64 rows."""
    return max(min(64 * x.k.shape[2] // x.q.shape[1], x.q.shape[0]), 1)


def padded_problem(problem: Problem, padded_op: Any, strips: int) -> Problem:
    """Returns the problem of `Strips.padded`."""
    x = Paged(*problem.operands)
    shapes = {"q": (strips, strip_height(x), *x.q.shape[1:]), "table": (strips, x.table.shape[1])}
    shapes |= dict.fromkeys(("lengths", "counts"), (strips,))
    changed = {
        name: view(jax.ShapeDtypeStruct(shape, getattr(x, name).dtype)) for name, shape in shapes.items()
    }
    return Problem(padded_op, x._replace(**changed), problem.options, problem.device)


def on_strips(kernel: Kernel, padded_op: Any) -> Kernel:
    """Makes a kernel of the padded op into one for flat batches, with the same configs."""

    def padded(problem: Problem) -> Problem:
        x = Paged(*problem.operands)
        return padded_problem(
            problem, padded_op, most_strips(x.q.shape[0], x.table.shape[0], strip_height(x))
        )

    def run(problem: Problem, config: Any, *views: View | None) -> tuple[Array, Array]:
        x = Paged(*views)
        return in_strips(functools.partial(kernel.run, padded(problem), config), x, strip_height(x))

    def adapted(name: str) -> Callable[..., Any]:
        return lambda problem, *config: getattr(kernel, name)(padded(problem), *config)

    fields: Any = {
        name: adapted(name) for name in ("space", "blocks", "illegal", "cost", "unsupported", "slower")
    }
    return dataclasses.replace(kernel, run=run, poisons=False, **fields)
