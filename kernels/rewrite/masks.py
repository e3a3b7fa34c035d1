"""Reads an attention mask as a conjunction, each part of which is a band, a length, equal ids or an array."""

import collections
import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_spec.kernels.rewrite.graph import CAST
from pallas_spec.kernels.rewrite.match import Match, Value
from pallas_spec.kernels.rewrite.terms import Dim, Term, arrange, extent, leaves, peel, scaled, unsliced

_FAR = 2**29  # Past any sequence.


class Condition(NamedTuple):
    """Holds where `bool(term) == truth`."""

    term: Term
    truth: bool

    @property
    def key(self) -> Any:
        return self.term.key(), self.truth


def conditions(term: Term, truth: bool = True) -> list[Condition]:
    """Splits `bool(term) == truth` into conditions that all hold just there."""
    term = peel(term, mask=True)
    if term.const is not None:
        return [] if bool(term.const) == truth else [Condition(term, truth)]
    op, binary = term.op, term.node.is_binary
    if binary and op in (("and", "mul", "min") if truth else ("or", "max")):
        return [part for x in term.args(mask=True) for part in conditions(x, truth)]
    if binary and op in ("not", "sub"):
        return conditions(term.args(mask=True)[-1], not truth)
    if op in _COMPARE:
        x, other = term.args(mask=True)
        if other.const is not None and x.node.is_binary:
            of_zero, of_one = (_COMPARE[op](value, other.const) == truth for value in (0, 1))
            if of_zero != of_one:
                return conditions(x, of_one)
    if binary and op == "select_n":
        which, *cases = term.args(mask=True)
        for i, case in enumerate(cases if len(cases) == 2 else ()):
            if case.const is not None and bool(case.const) != truth:
                return conditions(which, i == 0) + conditions(cases[1 - i], truth)
    return [Condition(term, truth)]


_COMPARE = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def additive(term: Term, factor: float) -> tuple[list[Condition], set[float]] | None:
    """If `factor * term` is zero just where some conditions hold, returns those and its other values."""
    inner, term = scaled(peel(term, mask=True), mask=True)
    factor *= inner
    if term.const == 0:
        return [], set()
    if term.node.is_binary:
        return conditions(term, False), {factor}
    if (array := term.node.array) is not None:
        others = array[array != 0]
        extremes = (others.min(), others.max()) if others.size else ()
        return [Condition(term, False)], {factor * float(x) for x in extremes}
    args = term.args(mask=True) if term.op in ("select_n", "sub", "add", "log") else []
    if term.op == "log" and args[0].node.is_binary:
        return conditions(args[0]), {-math.inf * factor}
    if term.op == "sub" and args[0].node.is_binary and args[1].const == 1:
        return conditions(args[0]), {-factor}
    if term.op == "add" and (a := additive(args[0], factor)) and (b := additive(args[1], factor)):
        return a[0] + b[0], a[1] | b[1] | {x + y for x in a[1] for y in b[1]}
    for i, case in enumerate(args[1:] if term.op == "select_n" and len(args) == 3 else ()):
        if case.const and (rest := additive(args[2 - i], factor)):
            return conditions(args[0], i == 0) + rest[0], {case.const * factor} | rest[1]
    return None


class Roles(NamedTuple):
    """The axes of attention's scores. `batch` is one dimension, or two if vmap takes the first."""

    batch: Sequence[Dim]
    heads: Dim
    queries: Dim
    keys: Dim

    @property
    def scores(self) -> list[Dim]:
        return [*self.batch, self.heads, self.queries, self.keys]


@dataclasses.dataclass(frozen=True)
class Offset:
    """A constant plus multiples of run-time integers."""

    constant: int
    terms: Sequence[tuple[int, Term]] = ()

    def operand(self, match: Match, groups: Sequence[Dim]) -> Value:
        parts = [(factor, match.operand(term, groups)) for factor, term in self.terms]
        near = lambda x: jnp.clip(x, -_FAR, _FAR)  # The largest integer may stand for no limit.

        def value() -> Any:
            terms = (factor * (near(x()) if len(parts) == 1 else x()) for factor, x in parts)
            total = sum(terms, jnp.zeros([*map(extent, groups)], jnp.int32))
            return near(total) + min(max(self.constant, -_FAR), _FAR)

        return value


# The slopes by query and key of a bound `slopes · (query, key) + offset >= 0`.
UPPER, LOWER, KEY_LENGTH, QUERY_LENGTH = (1, -1), (-1, 1), (0, -1), (-1, 0)
type Bound = tuple[tuple[int, int], Offset]


def affine(term: Term, factor: int, total: collections.Counter[Any]) -> None:
    """Adds `factor * term` to `total`, whose keys are axes for their index, None for 1, and other terms."""
    array = term.node.array
    if term.const is not None:
        total[None] += factor * int(term.const)
    elif term.op == "iota" or (array is not None and _counts(array)):
        dim = leaves(term.dims[term.node.params["dimension"]]) if array is None else term.axes
        total[None] += 0 if array is None else factor * int(array.flat[0])
        for i, axis in enumerate(dim):
            total[axis] += factor * extent(dim[i + 1 :])
    elif term.op in ("add", "sub", "neg"):
        signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}[term.op]
        for x, sign in zip(term.args(mask=True), signs):
            affine(x, factor * sign, total)
    elif term.op == CAST and term.node.args[0].dtype in (np.int32, term.node.dtype):
        affine(term.args(mask=True)[0], factor, total)
    else:
        total[next((x for x in total if isinstance(x, Term) and x.key() == term.key()), term)] += factor


def _counts(array: np.ndarray) -> bool:
    return array.dtype.kind == "i" and bool((np.diff(array.ravel()) == 1).all())


def slope(total: collections.Counter[Any], dim: Dim) -> int | None:
    """Takes the axes of `dim` out of `total`, and returns the factor on its index, if they add up to that."""
    axes = leaves(dim)
    slopes = {total.pop(axis, 0) / extent(axes[i + 1 :]) for i, axis in enumerate(axes)} or {0}
    return int(found) if len(slopes) == 1 and (found := slopes.pop()) % 1 == 0 else None


def _bounds(condition: Condition, roles: Roles) -> list[Bound] | None:
    """Returns a condition as bounds, or None."""
    term, truth = condition
    if (array := term.node.array) is not None:
        if not (term.within(roles.queries, roles.keys) and term.has(roles.queries, roles.keys)):
            return None
        return _band(arrange(array.astype(bool), term.dims, [roles.queries, roles.keys]) == truth)
    if term.op in ("slice", "dynamic_slice"):
        return _sliced_bounds(condition, roles)
    if term.op not in ("lt", "le", "gt", "ge") or term.node.args[0].dtype not in (np.int32, np.int64):
        return None
    small, large = term.args(mask=True)[:: 1 if (term.op[0] == "l") == truth else -1]
    sides = [(small.args(mask=True)[0], sign) for sign in (1, -1)] if small.op == "abs" else [(small, 1)]
    bounds = []
    for side, sign in sides:
        total = collections.Counter[Any]({None: -((term.op[1] == "t") == truth)})
        affine(large, 1, total)
        affine(side, -sign, total)
        slopes: Any = slope(total, roles.queries), slope(total, roles.keys)
        constant, terms = total.pop(None), [(factor, x) for x, factor in total.items() if factor]
        of_batch = all(isinstance(x, Term) and x.within(*roles.batch) for _, x in terms)
        may_cancel = terms and abs(constant) > _FAR // 2  # `Offset` clips each by itself.
        if not of_batch or may_cancel or slopes not in (UPPER, LOWER, KEY_LENGTH, QUERY_LENGTH):
            return None
        bounds.append((slopes, Offset(constant, terms)))
    return bounds


def _band(seen: np.ndarray) -> list[Bound] | None:
    rows = np.flatnonzero(seen.any(1))
    if not rows.size:
        return None
    lowest = int((seen.argmax(1)[rows] - rows).min())
    highest = int((seen.shape[1] - 1 - seen[:, ::-1].argmax(1)[rows] - rows).max())
    queries, keys = seen.shape
    band = np.tri(queries, keys, highest, bool) & ~np.tri(queries, keys, lowest - 1, bool)
    return [(UPPER, Offset(highest)), (LOWER, Offset(-lowest))] if np.array_equal(band, seen) else None


def _sliced_bounds(condition: Condition, roles: Roles) -> list[Bound] | None:
    """A model may cut its mask out of one for the longest sequence."""
    whole, cuts = unsliced(condition.term, mask=True)
    dims, starts = [roles.queries, roles.keys], [0, 0]
    for cut in reversed(cuts):
        at = next((i for i in (0, 1) if leaves(dims[i]) == leaves(cut.part)), None)
        if at is None or not isinstance(cut.index, slice) or cut.index.step != 1:
            return None
        dims[at], starts[at] = cut.whole, starts[at] + cut.index.start
    larger = roles._replace(queries=dims[0], keys=dims[1])
    parts = [_bounds(part, larger) for part in conditions(whole, condition.truth)] if cuts else [None]
    if None in parts:
        return None
    moved = lambda slopes, x: Offset(x.constant + slopes[0] * starts[0] + slopes[1] * starts[1], x.terms)
    return [(slopes, moved(slopes, offset)) for part in parts for slopes, offset in part or ()]


class Mask:
    """Conditions, sorted into the forms that `attention` takes."""

    def __init__(self, parts: Sequence[Condition], roles: Roles, bounds: Sequence[Bound] = ()) -> None:
        self.parts, self.roles = list({part.key: part for part in parts}.values()), roles
        self.bounds = dict(bounds)
        self.ids: Sequence[Term] = ()
        self.arrays: list[Condition] = []
        banded = [(part, _bounds(part, roles)) for part in self.parts]
        # A window is measured from the causal edge, so those come first.
        for part, found in sorted(banded, key=lambda x: UPPER not in dict(x[1] or ())):
            if not (found is not None and self._take_bounds(found)) and not self._take_ids(part):
                self.arrays.append(part)

    def _take_bounds(self, bounds: Sequence[Bound]) -> bool:
        taken, last = dict(self.bounds), (extent(self.roles.queries) - 1, extent(self.roles.keys) - 1)
        for slopes, offset in bounds:
            least = offset.constant + sum(min(0, n * m) for n, m in zip(slopes, last))
            if least >= 0 and not offset.terms:  # It hides nothing.
                continue
            if (known := taken.get(slopes)) and (known.terms or offset.terms):
                return False
            taken[slopes] = Offset(min(known.constant, offset.constant)) if known else offset
        if LOWER in taken and _window(taken) is None:
            return False
        self.bounds = taken
        return True

    def _take_ids(self, part: Condition) -> bool:
        if self.ids or part.term.op != ("eq" if part.truth else "ne"):
            return False
        ids, roles = sorted(part.term.args(mask=True), key=lambda x: not x.lacks(self.roles.keys)), self.roles
        fits = lambda x, tokens: x.within(*roles.batch, tokens) and x.node.dtype == np.int32
        if fits(ids[0], roles.queries) and fits(ids[1], roles.keys) and all(x.const is None for x in ids):
            self.ids = ids
        return bool(self.ids)

    @property
    def no_row_is_empty(self) -> bool:
        """Whether every query is sure to see a key."""
        if self.arrays or set(self.bounds) - {UPPER, LOWER} or any(x.terms for x in self.bounds.values()):
            return False
        above, below = (self.bounds.get(side, Offset(_FAR)).constant for side in (UPPER, LOWER))
        if self.ids:  # Each query then sees itself.
            (of_queries, of_keys), roles = self.ids, self.roles
            same = _in_order(of_queries, roles.queries) == _in_order(of_keys, roles.keys)
            return same and min(above, below) >= 0
        return above >= 0 and extent(self.roles.queries) - below <= extent(self.roles.keys)

    def is_among(self, others: Sequence[Condition]) -> bool:
        return {x.key for x in self.parts} <= {x.key for x in others}

    def dense(self, match: Match, parts: Sequence[Condition], groups: Sequence[Dim] | None = None) -> Value:
        """Returns the conjunction of `parts` as an array, by default one that broadcasts to the scores."""
        arrays = [
            (match.operand(x, groups or self.roles.scores, bool, broadcast=groups is not None), truth)
            for x, truth in parts
        ]
        return lambda: functools.reduce(operator.and_, (x() if truth else ~x() for x, truth in arrays))

    def arguments(self, match: Match) -> tuple[dict[str, Any], dict[str, Value]]:
        """Returns the keyword arguments of `attention`: the Python values, and the arrays."""
        (batch, _, queries, keys), bounds = self.roles, self.bounds
        static: dict[str, Any] = {}
        arrays: dict[str, Value] = {}
        upper, window = bounds.get(UPPER), _window(bounds) if LOWER in bounds else None
        if window is not None and not upper:
            static["local_window_size"] = window, extent(keys)
        elif window is not None and upper and not upper.terms and 0 < upper.constant <= window:
            static["local_window_size"] = window - upper.constant, upper.constant
        elif upper:
            static |= {"is_causal": True, "local_window_size": None if window is None else (window, 0)}
            if upper.terms:
                arrays["q_offset"] = _clipped(upper.operand(match, batch), -_FAR, _FAR)
            elif upper.constant:
                static["q_offset"] = upper.constant
        for side, name, dim in ((KEY_LENGTH, "key_value", keys), (QUERY_LENGTH, "query", queries)):
            if last := bounds.get(side):
                count = Offset(last.constant + 1, last.terms).operand(match, batch)
                arrays[f"{name}_seq_lengths"] = _clipped(count, 0, extent(dim))
        sides = [[*batch, queries], [*batch, keys]]
        vectors = [[x for x in self.arrays if x.term.within(*side)] for side in sides]
        rest = self.arrays
        if self.ids:
            ids = [match.operand(x, side) for x, side in zip(self.ids, sides)]
            arrays["segment_ids"] = lambda: tuple(x() for x in ids)
        elif any(vectors):  # Padding gets ids of its own, so that its blocks are skipped.
            ids = [self._padding_ids(match, *x) for x in zip(vectors, sides, (1, 2))]
            arrays["segment_ids"] = lambda: tuple(x() for x in ids)
            rest = [x for x in rest if not any(x in vector for vector in vectors)]
        if rest:
            arrays["mask"] = self.dense(match, rest)
        return {name: x for name, x in static.items() if x is not None}, arrays

    def _padding_ids(
        self, match: Match, parts: Sequence[Condition], groups: Sequence[Dim], padding: int
    ) -> Value:
        if not parts:
            return lambda: jnp.zeros([*map(extent, groups)], jnp.int32)
        real = self.dense(match, parts, groups)
        return lambda: jnp.where(real(), 0, jnp.int32(padding))


def _window(bounds: dict[tuple[int, int], Offset]) -> int | None:
    """Returns how far back a query sees from its last key, or from itself, if that is a constant."""
    upper, lower = bounds.get(UPPER, Offset(0)), bounds[LOWER]
    total = collections.Counter[Any]()
    for factor, term in (*upper.terms, *lower.terms):
        total[term.key()] += factor
    width = upper.constant + lower.constant
    return width if width >= 0 and not any(total.values()) else None


def _in_order(term: Term, dim: Dim) -> Any:
    """Is equal for terms that have the same element at each index of their own `dim`."""
    axes = leaves(dim)
    place = lambda axis: (extent(axes[axes.index(axis) + 1 :]), axis.size) if axis in axes else axis
    return term.node, extent(dim), [[*map(place, leaves(x))] for x in term.dims]


def _clipped(x: Value, least: int, most: int) -> Value:
    return lambda: jnp.clip(x(), least, most).astype(jnp.int32)
