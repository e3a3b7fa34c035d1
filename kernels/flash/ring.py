"""Passes keys and values between the devices of a ring, and shows each block of the schedule to a pass.

Keys come straight from their owner, one step ahead, and the terms of their gradients go straight back, one
step behind. So no permute depends on the step beside it, and the float32 terms are rounded only once. XLA
overlaps one permute with a kernel, so keys and values travel as one array, and so do their gradients.

The steps are unrolled, as each has its own permutation. XLA's CPU runtime would also mix up the permutes of a
loop with those that follow it.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_spec.dispatch.across import Ring
from pallas_spec.dispatch.sharding import vary, varying_axes
from pallas_spec.kernels.flash import ring_schedule
from pallas_spec.kernels.flash.masks import pad_to
from pallas_spec.kernels.flash.operands import Operands, Pattern
from pallas_spec.kernels.flash.ring_schedule import UNLIMITED, Corner, Schedule, Shape, Step
from pallas_spec.notes import GATHER, named_jit
from pallas_spec.sizes import INT32_MAX

# `visit(rows, block, options)` returns the block's new `rows`, and its terms of dK and dV or no terms.
type Visit = Callable[[Any, Operands, Mapping[str, Any]], tuple[Any, Sequence[Array]]]
type Keys = dict[str, Array]

# The token dimension of the operands that stay with the queries, and of those that travel.
QUERY_AXES = dict(q=1, q_ids=1, out=1, lse=3, remainder=1, remainder_scale=2, dout=1, dlse=2, correction=2)
KEY_AXES = dict(k=1, v=1, kv_ids=1, mask=3)


@dataclasses.dataclass(frozen=True)
class Circuit:
    """One trip of the keys around the ring.

    Attributes:
      x: This device's arrays, in the schedule's layout.
      padded: Whether that layout adds a query or a key, which only the blocks' bounds hide.
    """

    ring: Ring
    schedule: Schedule
    x: Operands
    options: Mapping[str, Any]
    padded: bool

    @classmethod
    def of(cls, ring: Ring, x: Operands, options: Mapping[str, Any]) -> "Circuit":
        x = x._replace(**travelling(x))
        schedule = _schedule(ring.size, x, options)
        padded = schedule.zigzag and bool(x.q.shape[1] % 2 or x.k.shape[1] % 2)
        given = cls(ring, schedule, x, {**options, "diagonals": None} if padded else options, padded)
        # Or the backward would share the forward's permutes, whose results every layer would then keep.
        x = vary(named_jit(given._note(), lax.optimization_barrier)(x), varying_axes((x, ring.place)))
        return dataclasses.replace(given, x=x._replace(**_mapped(given._traded, x, QUERY_AXES | KEY_AXES)))

    def restored(self, y: Array, tokens: int, axis: int = 1) -> Array:
        """Takes a result back to the caller's layout, in which a device has so many `tokens`."""
        return lax.slice_in_dim(self._traded(y, axis), 0, tokens, axis=axis)

    def _traded(self, y: Array, axis: int) -> Array:
        """Takes an array from the caller's layout to the schedule's, or back."""
        if not self.schedule.zigzag:
            return y
        (kept, given), n = jnp.split(pad_to(y, axis, 2), 2, axis), self.ring.size
        return jnp.concatenate([kept, self.ring.permute(given, [(d, n - 1 - d) for d in range(n)])], axis)

    def fold(self, visit: Visit, rows: Any) -> tuple[Any, list[Array]]:
        """Takes `rows`, a tree of arrays [B, T, ...], through all the blocks of this device's queries.

        If `visit` gives terms of dK and dV, it also returns the float32 totals for this device's keys.
        """
        steps, own = self.schedule.steps, travelling(self.x)
        own["k"] = jnp.concatenate([own["k"], own.pop("v")], axis=3)
        rows, held, sums, total = vary(rows, varying_axes(self.x)), self._fetched(own, steps[0]), None, None
        for before, step, following in zip((None, *steps), steps, (*steps[1:], None)):
            ahead = following and self._fetched(own, following)
            total, sums = before and self._returned(total, sums, before), None
            for shape, table in step.blocks:
                rows, at = self._next_corner(rows, table)
                rows, term = self._block(visit, shape, at, held, rows)
                sums = _added(sums, term, at.column, len(step.keys))
            # Or XLA may fetch for all steps at the start, and keep all their terms until the end.
            rows, total, sums, own, held = lax.optimization_barrier((rows, total, sums, own, ahead))
        total = self._returned(total, sums, steps[-1])
        return rows, [] if total is None else self._apart(total)

    def _apart(self, joined: Array) -> list[Array]:
        return jnp.split(joined, [self.x.k.shape[3]], axis=3)

    def _fetched(self, own: Keys, step: Step) -> Keys:
        cut = lambda name: lax.slice_in_dim(own[name], step.keys.start, step.keys.stop, axis=KEY_AXES[name])
        part = {name: cut(name) for name in own}
        return self.ring.permute(part, self._pairs(step)) if step.shift else part

    def _returned(self, total: Array | None, sums: Array | None, step: Step) -> Array | None:
        sums = self.ring.permute(sums, [pair[::-1] for pair in self._pairs(step)]) if step.shift else sums
        return _added(total, sums, step.keys.start, self.x.k.shape[1])

    def _pairs(self, step: Step) -> list[tuple[int, int]]:
        return [((d - step.shift) % self.ring.size, d) for d in step.receivers]

    def _next_corner(self, rows: Any, table: Corner) -> tuple[Any, Corner]:
        """This device's corner. It waits for `rows`, or XLA would cut out all blocks' operands at once."""
        rows, own = lax.optimization_barrier((rows, jnp.asarray(table, jnp.int32)[:, self.ring.place]))
        return rows, Corner(*(int(y[0]) if (y == y[0]).all() else mine for y, mine in zip(table, own)))

    def _block(self, visit: Visit, shape: Shape, at: Corner, keys: Keys, rows: Any) -> tuple[Any, Any]:
        block, x = at.block(shape), self.x._replace(v=None, **keys)
        if self.padded:
            ends = jnp.asarray([at.query_end, at.key_end, INT32_MAX, INT32_MAX], jnp.int32)
            x = x._replace(bounds=jnp.minimum(x.bounds, ends))
        x = x.at(at.query, at.key)
        x = x._replace(**_mapped(block.rows, x, QUERY_AXES), **_mapped(block.columns, x, KEY_AXES))
        k, v = self._apart(x.k)
        unmasked = self.options["diagonals"] and shape.all_in_reach
        x = x._replace(k=k, v=v, bounds=None if unmasked else x.bounds)
        part, terms = visit(jax.tree.map(block.rows, rows), x, _block_options(self.options, shape))
        rows = jax.tree.map(lambda y, new: lax.dynamic_update_slice_in_dim(y, new, at.row, 1), rows, part)
        return rows, jnp.concatenate(terms, axis=3) if terms else None

    def _note(self) -> str:
        counts = [len(step.keys) for step in self.schedule.steps if step.shift]
        steps = "1 step" if len(counts) == 1 else f"{len(counts)} steps"
        note = f"{GATHER}a ring over {self.ring} passes {sum(counts)} keys in {steps}"
        return note + ", after devices trade half their tokens to balance the work" * self.schedule.zigzag


def travelling(x: Operands) -> Keys:
    """The arrays with a value for each key."""
    if x.mask is not None:
        x = x._replace(mask=jnp.broadcast_to(x.mask, (*x.mask.shape[:3], x.k.shape[1])))
    return _mapped(lambda y, _: y, x, KEY_AXES)


def _schedule(devices: int, x: Operands, options: Mapping[str, Any]) -> Schedule:
    queries, keys, pattern = x.q.shape[1], x.k.shape[1], options["pattern"]
    if reach := options["diagonals"] or options.get("reach"):
        return ring_schedule.plan(devices, queries, keys, reach, reach)
    up_to = lambda diagonal, applies: (UNLIMITED[0], diagonal) if applies else UNLIMITED
    # An offset that is known only at run time usually puts the queries at the end of the keys.
    expected = up_to(devices * max(keys - queries, 0) if pattern.offset else 0, pattern.causal)
    return ring_schedule.plan(devices, queries, keys, up_to(0, options["causal"]), expected)


def _block_options(options: Mapping[str, Any], shape: Shape) -> dict[str, Any]:
    """A block's masks are planned while tracing, or dropped, if they are the same on all devices."""
    given, diagonals = options["pattern"], shape.diagonals
    causal = diagonals is not None and diagonals[1] == 0
    pattern = dataclasses.replace(given, offset=given.offset or not causal)
    if shape.all_in_reach and (options["diagonals"] or not (given.causal or given.window)):
        pattern, diagonals = Pattern(False, False, False), None
    diagonals = options["diagonals"] and diagonals
    return {
        **options,
        "pattern": pattern,
        "diagonals": diagonals,
        "causal": causal,
        "partial": True,
    }


def _mapped(fn: Callable[[Array, int], Array], x: Operands, axes: Mapping[str, int]) -> dict[str, Array]:
    return {name: fn(y, axis) for name, axis in axes.items() if (y := getattr(x, name)) is not None}


def _added(total: Array | None, term: Array | None, first: Array | int, keys: int) -> Array | None:
    """Adds a term from key `first` on. A total of None stands for zeros, for so many `keys`."""
    if term is None:
        return total
    if total is None:
        total = jnp.broadcast_to(jnp.zeros_like(term[:, :1]), (len(term), keys, *term.shape[2:]))
    part = lax.dynamic_slice_in_dim(total, first, term.shape[1], 1)
    return lax.dynamic_update_slice_in_dim(total, part + term, first, 1)
