"""Finds the kernel calls in a function, without running it."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from pallas_spec.dispatch.launch import LAUNCHES, Launch
from pallas_spec.dispatch.selection import Choice
from pallas_spec.notes import AFTER, BEFORE, GATHER
from pallas_spec.op import Config, Problem
from pallas_spec.sites import Site, sites_of
from pallas_spec.tracing import substituted

SUMMARIZED = 4  # From this many distinct calls on, a report leads with a summary.


@dataclasses.dataclass(frozen=True)
class Call:
    """One distinct kernel call, which runs `count` times. `notes` are its copies, gathers and passes."""

    problem: Problem
    choice: Choice
    count: int
    notes: tuple[str, ...]

    @property
    def op(self) -> str:
        return self.problem.op.name

    @property
    def key(self) -> str:
        return self.problem.key

    @property
    def backend(self) -> str:
        return self.choice.backend

    @property
    def kernel(self) -> str:
        return self.choice.entry.kernel

    @property
    def reason(self) -> str:
        return self.choice.reason

    @property
    def config(self) -> Config:
        return self.choice.config

    @property
    def source(self) -> str:
        return self.choice.source

    @property
    def copies(self) -> tuple[str, ...]:
        return tuple(note.removeprefix(BEFORE) for note in self.notes if note.startswith(BEFORE))

    def __str__(self) -> str:
        lines = [f"{self.count} x {self.key}", f"backend: {self.backend} ({self.reason})"]
        if self.kernel != self.backend:
            lines.append(f"kernel: {self.kernel}")
        if self.source:
            lines.append(f"config: {self.config or 'none'} (from {self.source})")
        return "\n    ".join([*lines, *self.notes])


class Explanation(tuple[Call, ...]):
    """The calls in the order of their first use, and `accelerate`'s `sites`. Print it for a report."""

    sites: tuple[Site, ...] = ()

    def __repr__(self) -> str:
        calls = "\n".join(map(str, self)) or "No pallas_spec calls."
        replaced, found = (sum(x.count for x in self.sites if x.replaced or every) for every in (False, True))
        sites = "\n".join([f"Sites: {found}. Replaced: {replaced}.", *map(str, self.sites)])
        return "\n\n".join(
            [*[sites] * bool(self.sites), *[self.summary()] * (len(self) >= SUMMARIZED), calls]
        )

    def summary(self) -> str:
        """Counts the calls and the copies, and lists the ops that each backend serves."""
        served: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        for call in self:
            served[call.backend][call.op] += call.count
        copies = sum(call.count * len(call.copies) for call in self)
        tuned = sum(call.count for call in self if call.choice.tuned)
        lines = [f"Calls: {sum(call.count for call in self)}. Tuned: {tuned}. Operands copied: {copies}."]
        for backend, ops in served.items():
            lines.append(f"{backend}: " + ", ".join(f"{count} {op}" for op, count in ops.most_common()))
        return "\n    ".join(lines)


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Lists each kernel call in `fn(*args, **kwargs)` with its key, backend, config and copies, and why.

    Arrays may be given as `jax.ShapeDtypeStruct`s. Arguments that are not arrays stay Python values.
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    places = [i for i, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct)]

    def flat(*arrays: jax.Array) -> Any:
        args, kwargs = jax.tree.unflatten(tree, substituted(leaves, places, arrays))
        return fn(*args, **kwargs)

    jaxpr = jax.make_jaxpr(flat)(*(leaves[i] for i in places)).jaxpr
    explanation = _collect(_walk(jaxpr, 1))
    lists = {id(sites): sites for sites in _site_lists(jaxpr)}  # A backward pass may repeat one.
    explanation.sites = tuple(site for sites in lists.values() for site in sites)
    return explanation


def _site_lists(jaxpr: core.Jaxpr) -> Iterator[Sequence[Site]]:
    for eqn in jaxpr.eqns:
        if sites := sites_of(eqn):
            yield sites
        elif str(eqn.params.get("name")) not in LAUNCHES:
            yield from (sites for inner in core.jaxprs_in_params(eqn.params) for sites in _site_lists(inner))


def launches_in(jaxpr: Any) -> list[Launch]:
    """Returns the launches of a jaxpr in program order, those within a composite included."""
    return [item for item, _ in _walk(jaxpr, 1) if isinstance(item, Launch)]


def _walk(jaxpr: core.Jaxpr, count: int) -> Iterator[tuple[Launch | str, int]]:
    """Yields launches and notes in program order, with how often each runs. A launch follows its copies."""
    for eqn in jaxpr.eqns:
        name = eqn.params.get("name") if eqn.primitive.name == "jit" else None
        launch = LAUNCHES.get(name or "")
        repeats = eqn.params["length"] if eqn.primitive.name == "scan" else 1
        within = [
            found for inner in core.jaxprs_in_params(eqn.params) for found in _walk(inner, count * repeats)
        ]
        if launch is not None:
            notes = [] if any(isinstance(item, Launch) for item, _ in within) else within
            yield from (found for found in notes if str(found[0]).startswith(BEFORE))
            yield launch, count
            yield from (found for found in within if found not in notes or str(found[0]).startswith(AFTER))
        elif name and name.startswith((BEFORE, AFTER)):
            yield name, count
        elif name and name.startswith(GATHER):
            if "transpose(" not in str(eqn.source_info.name_stack):  # Its gradient has the same name.
                yield name, count
        else:
            yield from within


def _collect(found: Iterable[tuple[Launch | str, int]]) -> Explanation:
    calls: list[tuple[Launch, int, list[str]]] = []
    waiting: list[str] = []
    for item, count in found:
        if isinstance(item, Launch):
            calls.append((item, count, waiting))
            waiting = []
        elif item.startswith(AFTER) and calls:
            calls[-1][2].append(item)
        else:
            waiting.append(item)
    counts: collections.Counter[tuple[Problem, Choice, tuple[str, ...]]] = collections.Counter()
    for launch, count, notes in calls:
        counts[launch.problem, launch.choice, tuple(notes)] += count
    return Explanation(Call(problem, choice, n, notes) for (problem, choice, notes), n in counts.items())
