"""Walks an unpadded and a padded trace of one function side by side.

Sizes are literals in a jaxpr, so a literal that differs between the two is the padded size at work.
"""

import inspect
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core, source_info_util

from pallas_spec.descriptors.view import map_present
from pallas_spec.dispatch.launch import LAUNCHES, Launch
from pallas_spec.specialization.padding import finite
from pallas_spec.specialization.padding.intervals import Interval
from pallas_spec.specialization.padding.masks import Facts
from pallas_spec.specialization.padding.op_rule import through_op
from pallas_spec.specialization.padding.rules import RULES, Equation
from pallas_spec.specialization.padding.value import Diverged, Leak, Pair, Run, Value, growing, joined
from pallas_spec.tracing import bodies, opened, params_text

# JAX leaves these out where they would change nothing, which may be so at one of the two sizes.
_OPTIONAL = ("slice", "broadcast_in_dim", "reshape")
_ASSOCIATIVE_SCAN = inspect.unwrap(jax.lax.associative_scan).__code__


class _AssociativeScan(NamedTuple):
    """All the equations of one `lax.associative_scan`, whose number grows with the length."""

    eqns: list[core.JaxprEqn]
    invars: list[core.Var]
    outvars: list[core.Var]
    source_info: Any


def follow(closed: Pair, inputs: Sequence[Value], within: str | None = None) -> list[Value]:
    """Follows padding through both jaxprs to their results. `within` names the outermost jit."""
    return _PairedTraces(closed, inputs, within).results()


class _PairedTraces:
    """Matches the equations of two traces. `known` pairs the variables of one array with its value."""

    def __init__(self, closed: Pair, inputs: Sequence[Value], within: str | None) -> None:
        self.jaxprs, consts = zip(*map(opened, closed))
        if any(len({len(getattr(j, part)) for j in self.jaxprs}) > 1 for part in ("invars", "outvars")):
            raise Diverged
        self.constants = [dict(zip(j.constvars, values)) for j, values in zip(self.jaxprs, consts)]
        invars = zip(*(jaxpr.invars for jaxpr in self.jaxprs))
        self.known = {_ids(atoms): (atoms, x) for atoms, x in zip(invars, inputs)}
        self.within = within

    def results(self) -> list[Value]:
        short, long = remaining = [_equations(jaxpr) for jaxpr in self.jaxprs]
        while short or long:
            if short and long and self._correspond(short[-1], long[-1]):
                eqns = short.pop(), long.pop()
                self._run(eqns, list(zip(eqns[0].invars, eqns[1].invars)))
            elif sides := [i for i, rest in enumerate(remaining) if rest and _name(rest[-1]) in _OPTIONAL]:
                self._run_alone(remaining[sides[0]].pop(), sides[0])
            else:
                raise Diverged(_describe((short or long)[-1], self.within))
        return [self._read(atoms, "a result") for atoms in zip(*(j.outvars for j in self.jaxprs))]

    def _array(self, atom: Any, side: int) -> Any:
        return atom.val if isinstance(atom, core.Literal) else self.constants[side].get(atom)

    def _is_paired(self, atoms: Pair) -> bool:
        return _ids(atoms) in self.known or all(self._array(x, i) is not None for i, x in enumerate(atoms))

    def _correspond(self, short: Any, long: Any) -> bool:
        same = _name(short) == _name(long) and len(short.invars) == len(long.invars)
        return same and all(map(self._is_paired, zip(short.invars, long.invars)))

    def _read(self, atoms: Pair, where: str) -> Value:
        if _ids(atoms) in self.known:
            return self.known[_ids(atoms)][1]
        if not self._is_paired(atoms):
            raise Diverged(where)
        return _constant([self._array(x, side) for side, x in enumerate(atoms)], atoms, where)

    def _run(self, eqns: Pair, operands: Sequence[Pair]) -> None:
        where = _describe(eqns[1], self.within)
        results = _apply(eqns, [self._read(atoms, where) for atoms in operands], where, self.within)
        for atoms, value in zip(zip(eqns[0].outvars, eqns[1].outvars), results):
            if not value.shapes[1] and value.facts.terms is None:  # Such as the first of some positions.
                value = replace(value, facts=Facts({atoms[1]: 1}))
            self.known[_ids(atoms)] = atoms, value

    def _run_alone(self, eqn: Any, side: int) -> None:
        """Follows an equation that the other trace lacks, by pairing it with a no-op."""
        source, array = eqn.invars[0], self._array(eqn.invars[0], side)
        partners = [atoms[1 - side] for atoms, _ in self.known.values() if atoms[side] is source]
        if array is not None:
            others = self.constants[1 - side].items()
            partners += [x for x, other in others if x.aval == source.aval and _is_same(array, other)]
        if not partners:
            raise Diverged(_describe(eqn, self.within))
        ordered = lambda mine, theirs: (theirs, mine) if side else (mine, theirs)
        for partner in partners:
            self._run(ordered(eqn, _no_op(eqn, partner)), [ordered(source, partner)])


def _ids(atoms: Sequence[Any]) -> tuple[int, ...]:
    return tuple(map(id, atoms))


def _is_same(x: Any, y: Any) -> bool:
    return x is y or np.array_equal(x, y)


def _no_op(eqn: Any, x: Any) -> Any:
    """Returns an equation like `eqn` that gives `x` for `x`."""
    shape = x.aval.shape
    neutral = {"start_indices": (0,) * len(shape), "broadcast_dimensions": tuple(range(len(shape)))}
    params = {name: neutral.get(name, value) for name, value in eqn.params.items()}
    return eqn.replace(invars=[x], outvars=[x], params=params)


def _name(eqn: Any) -> str:
    return "associative_scan" if isinstance(eqn, _AssociativeScan) else eqn.primitive.name


def _describe(eqn: Any, within: str | None) -> str:
    if launch := _launch(eqn):
        return f"`{launch.problem.op.name}`"
    place = source_info_util.summarize(eqn.source_info)
    return f"`{_name(eqn)}`" + (f" in {within}" if within else "") + (f" at {place}" if place else "")


def _launch(eqn: Any) -> Launch | None:
    return LAUNCHES.get(eqn.params["name"]) if _name(eqn) == "jit" else None


def _equations(jaxpr: core.Jaxpr) -> list[Any]:
    """Lists a jaxpr's equations, last first, with each associative scan as one."""

    def scan_call(eqn: Any) -> Any:
        frames = eqn.source_info.traceback.raw_frames() if eqn.source_info.traceback else ((), ())
        outer = list(itertools.dropwhile(lambda frame: frame[0] is not _ASSOCIATIVE_SCAN, zip(*frames)))
        return tuple(outer[1:]) if outer else None

    eqns: list[Any] = []
    for call, group in itertools.groupby(jaxpr.eqns, scan_call):
        parts = list(group)
        if call is None or not any(_name(eqn) == "pad" for eqn in parts):
            eqns += parts
            continue
        made = dict.fromkeys(x for eqn in parts for x in eqn.outvars)
        used = dict.fromkeys(x for eqn in parts for x in eqn.invars if not isinstance(x, core.Literal))
        inputs, outputs = [x for x in used if x not in made], [x for x in made if x not in used]
        eqns.append(_AssociativeScan(parts, inputs, outputs, parts[0].source_info))
    return eqns[::-1]


def _constant(arrays: Sequence[Any], atoms: Pair, where: str) -> Value:
    shapes, dtype = (atoms[0].aval.shape, atoms[1].aval.shape), atoms[1].aval.dtype
    if isinstance(arrays[1], jax.core.Tracer) or jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
        return Value(shapes, leak=None if shapes[0] == shapes[1] else f"a constant for {where}")
    if arrays[0] is not arrays[1]:
        short, long = map(np.asarray, arrays)
        if short.ndim != long.ndim or short.tobytes() != long[tuple(map(slice, short.shape))].tobytes():
            return Value(shapes, leak=f"the padded size, as an operand of {where}")
    may_mask = shapes[0] != shapes[1] or len(set(shapes[1]) - {1}) <= 1  # Other weights need not be read.
    if not may_mask:
        return Value.plain(shapes)
    array = np.asarray(arrays[1])
    return replace(Value.plain(shapes, Facts.of(array)), interval=Interval.of(array), positional=True)


def _apply(eqns: Pair, xs: Sequence[Value], where: str, within: str | None) -> list[Value]:
    shapes = [(x.aval.shape, y.aval.shape) for x, y in zip(eqns[0].outvars, eqns[1].outvars)]
    name, leak = _name(eqns[1]), next((x.leak for x in xs if x.leak), None)
    if name == "select_n" and not xs[0].leak and (which := xs[0].facts.constant) is not None:
        return [xs[1 + int(which)]]
    try:
        if len(eqns[0].outvars) != len(eqns[1].outvars) or any(len(x) != len(y) for x, y in shapes):
            raise Diverged(where)
        if nested := name != "associative_scan" and not _launch(eqns[1]) and bodies(eqns[1]):
            inner = within or (eqns[1].params["name"] if name == "jit" else None)
            results = _CONTROL.get(name, _call)(eqns, xs, shapes, inner and str(inner), where)
        elif leak:
            return [Value(shape, leak=leak) for shape in shapes]
        elif name == "associative_scan":
            results = _associative_scan(eqns, xs, shapes)
        elif _launch(eqns[1]):
            results = through_op(map_present(lambda launch: launch.problem, map(_launch, eqns)), xs, shapes)
        elif name in RULES:
            step = Equation(name, (eqns[0].params, eqns[1].params), shapes[0], eqns[1].outvars[0].aval.dtype)
            found = RULES[name](step, *xs)
            results = found if isinstance(found, list) else [replace(found, shapes=s) for s in shapes]
        else:
            texts = {params_text(eqn.params) for eqn in eqns}
            if len(texts) > 1 or any(x.padded for x in xs) or any(map(growing, shapes)):
                raise Leak("which has no rule for padding")
            results = [Value(shape) for shape in shapes]
        for value, shape in zip(results, shapes):
            if not value.leak and (value.shapes != shape or not set(value.runs) <= set(growing(shape))):
                raise Leak
        launch = _launch(eqns[1])
        problem = launch.problem if launch else None
        return results if nested else finite.followed(name, eqns[1], problem, xs, results, where)
    except Leak as why:
        return [Value(shape, leak=", ".join([where, *why.args])) for shape in shapes]


def _both_bodies(eqns: Pair) -> list[tuple[Pair, Sequence[int]]]:
    short, long = map(bodies, eqns)
    if [places for _, places in short] != [places for _, places in long]:
        raise Diverged
    return [((x, y), places) for (x, places), (y, _) in zip(short, long)]


def _merged(x: Value, y: Value) -> Value:
    """Returns what holds of an array that may be either of the two."""
    leak = x.leak or y.leak
    runs, looped = {} if leak else joined([x.runs, y.runs]), x.in_padded_loop or y.in_padded_loop
    return Value(x.shapes, runs, leak=leak, nan=x.nan or y.nan, in_padded_loop=looped)


def _call(
    eqns: Pair, xs: Sequence[Value], shapes: Sequence[Pair], within: str | None, where: str
) -> list[Value]:
    ((closed, _),) = _both_bodies(eqns)
    inner = [(x.aval.shape, y.aval.shape) for x, y in zip(*(opened(body)[0].invars for body in closed))]
    if inner == [x.shapes for x in xs]:
        return follow(closed, xs, within)
    raise Leak("which runs on parts of its operands")


def _cond(
    eqns: Pair, xs: Sequence[Value], shapes: Sequence[Pair], within: str | None, where: str
) -> list[Value]:
    results = [Value(shape, leak=xs[0].leak) for shape in shapes]
    for closed, _ in _both_bodies(eqns):
        results = list(map(_merged, results, follow(closed, xs[1:], within)))
    return results


def _fixed_point(closed: Pair, before: Any, carry: Any, after: Any, within: str | None) -> tuple[Any, Any]:
    """Returns a loop's carry once nothing more changes, and the body's other results."""
    carry = [_merged(x, x) for x in carry]
    while True:
        results = follow(closed, [*before, *carry, *after], within)
        earlier, carry = carry, list(map(_merged, carry, results))
        if carry == earlier:
            return carry, results[len(carry) :]


def _while(
    eqns: Pair, xs: Sequence[Value], shapes: Sequence[Pair], within: str | None, where: str
) -> list[Value]:
    (condition, tested), (body, places) = _both_bodies(eqns)
    count = len(shapes)
    carry, _ = _fixed_point(body, [xs[i] for i in places[:-count]], xs[-count:], [], within)
    (goes_on,) = follow(condition, [*(xs[i] for i in tested[:-count]), *carry], within)
    return [replace(x, leak=x.leak or goes_on.leak) for x in carry]


def _scan(
    eqns: Pair, xs: Sequence[Value], shapes: Sequence[Pair], within: str | None, where: str
) -> list[Value]:
    ((closed, _),) = _both_bodies(eqns)
    body, steps = opened(closed[1])[0], (eqns[0].params["length"], eqns[1].params["length"])
    count = sum(x.aval.ndim == len(shape[1]) for x, shape in zip(body.outvars, shapes))
    first = sum(x.aval.ndim == len(y.shapes[1]) for x, y in zip(body.invars, xs))
    over_padding = steps[0] != steps[1]
    in_order = not eqns[1].params["reverse"]
    if over_padding and not (in_order and all(x.leak or x.run(0).is_plain for x in xs[first:])):
        raise Leak
    slices = [
        replace(
            x,
            shapes=(x.shapes[0][1:], x.shapes[1][1:]),
            runs={d - 1: run for d, run in x.runs.items() if d},
            facts=Facts(),
            in_padded_loop=over_padding or x.in_padded_loop,
        )
        for x in xs[first:]
    ]
    carry, rows = _fixed_point(closed, xs[: first - count], xs[first - count : first], slices, within)
    if over_padding:
        carry = [replace(x, leak=x.leak or f"the last carry of {where}") for x in carry]
    own = {0: Run(steps)} if over_padding else {}
    stacked = [
        Value(shape, own | {d + 1: run for d, run in x.runs.items()}, leak=x.leak, nan=x.nan)
        for x, shape in zip(rows, shapes[count:])
    ]
    return [*carry, *stacked]


_CONTROL = {"cond": _cond, "while": _while, "scan": _scan}


def _associative_scan(eqns: Pair, xs: Sequence[Value], shapes: Sequence[Pair]) -> list[Value]:
    """Follows a scan whose function is elementwise, so that only its direction and literals matter."""
    literals = lambda scan: {repr(x.val) for e in scan.eqns for x in e.invars if isinstance(x, core.Literal)}
    names = {_name(eqn) for eqn in eqns[1].eqns}
    mixes = lambda eqn: _name(eqn).startswith(("reduce", "cum", "arg", "sort")) and eqn.invars[0].aval.shape
    plain = all(x.run(d).is_plain for x in xs for d in x.padded)
    if literals(eqns[0]) != literals(eqns[1]) or "rev" in names or any(map(mixes, eqns[1].eqns)) or not plain:
        raise Leak
    strides = next(eqn.params["strides"] for eqn in eqns[1].eqns if eqn.params.get("strides"))
    elementwise = names <= RULES.keys() - {"dot_general", "gather"}
    if not elementwise and any(set(x.padded) - {strides.index(2)} for x in xs):
        raise Leak
    return [Value.plain(shape) for shape in shapes]
