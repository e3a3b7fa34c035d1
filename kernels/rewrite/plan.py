"""Tries the patterns on a graph and on the bodies in it, and chooses among the matches."""

import collections
import graphlib
from collections.abc import Iterator, Sequence
from typing import Any

from pallas_spec.kernels.rewrite import patterns  # noqa: F401 (It registers them.)
from pallas_spec.kernels.rewrite.graph import Graph, Node, has_effects
from pallas_spec.kernels.rewrite.match import PATTERNS, Declined, Match
from pallas_spec.kernels.rewrite.scopes import Scope, scope_of
from pallas_spec.kernels.rewrite.terms import Mismatch, Term

_OWN_DERIVATIVE = (
    "it is inside a custom_jvp or custom_vjp, whose derivative is kept",
    "Remove that, if it only spells out the true derivative.",
)


class Plan:
    """What to run in place of a jaxpr. Replacing deletes only the nodes that nothing reads any more.

    Attributes:
      live: The nodes that still run, and those that replacements give.
      chosen: The match that gives each replaced node.
      scopes: For each node with bodies, their plans.
    """

    def __init__(self, jaxpr: Any, outer: Sequence[Node] = ()) -> None:
        self.graph = Graph(jaxpr, outer)
        self.scopes: dict[Node, tuple[Scope, list[Plan]]] = {}
        self._candidates: dict[Node, list[Match]] = collections.defaultdict(list)
        self._declined: list[Match] = []
        self._wasteful: list[Match] = []
        for node in self.graph.nodes:
            if (node.users or has_effects(node)) and (scope := scope_of(node)):
                self.scopes[node] = scope, [Plan(*body) for body in scope.bodies]
            if node.users and node.is_float and node.const is None:
                self._try_patterns(node)
        for matches in self._candidates.values():
            matches.sort(key=lambda match: -match.results[0].index)
        while self._drop_wasteful():
            pass

    def _try_patterns(self, node: Node) -> None:
        for find, upstream in PATTERNS.get(node.op, ()):
            if upstream and not upstream & node.upstream:
                continue
            match = Match(Term(node), [node])
            try:
                match.replacement = find(match)
            except Mismatch as mismatch:
                if match.kind and isinstance(mismatch, Declined):
                    match.refusal = mismatch.args
                    self._declined.append(match)
            else:
                if not any(_reaches(match.needs, result) for result in match.results):
                    self._candidates[_last(match)].append(match)

    def _drop_wasteful(self) -> bool:
        """Chooses from the last node back, so that the largest match wins. Returns whether to do it again."""
        self.live = {*self.graph.outputs, *filter(has_effects, self.graph.nodes)}
        self.chosen: dict[Node, Match] = {}
        for node in reversed(self.graph.nodes):
            if node not in self.live or node in self.chosen:
                continue
            free = (x for x in self._candidates.get(node, ()) if self.chosen.keys().isdisjoint(x.results))
            if match := next(free, None):
                self.chosen |= dict.fromkeys(match.results, match)
            self.live.update(match.needs if match else self.reads(node))
        wasteful = [m for m in self._matches if any(x in self.live and x not in m.results for x in m.inside)]
        claims = collections.Counter(x for match in self._matches for x in set(match.inside))
        wasteful = wasteful or [m for m in self._matches if any(claims[x] > 1 for x in m.inside)]
        wasteful = wasteful or self._in_a_cycle()[:1]
        for match in wasteful:
            self._candidates[_last(match)].remove(match)
            match.refusal = match.shared
        self._wasteful += wasteful
        return bool(wasteful)

    def _in_a_cycle(self) -> list[Match]:
        """Returns matches with several results that wait for each other's, as for an argmax."""
        if sum(len(match.results) > 1 for match in self._matches) < 2:
            return []
        step = lambda node: self.chosen.get(node, node)
        reads = lambda node: self.chosen[node].needs if node in self.chosen else node.args
        needs = {step(x): map(step, reads(x)) for x in self.graph.nodes if x in self.live}
        try:
            graphlib.TopologicalSorter(needs).prepare()
        except graphlib.CycleError as error:
            return [x for x in error.args[1] if isinstance(x, Match) and len(x.results) > 1]
        return []

    @property
    def _matches(self) -> list[Match]:
        return list(dict.fromkeys(self.chosen.values()))

    @property
    def changes(self) -> bool:
        return bool(self.chosen) or any(map(self.enters, self.scopes))

    def enters(self, node: Node) -> bool:
        """Whether a body of this node has something to replace."""
        scope, plans = self.scopes.get(node, (None, ()))
        return scope is not None and scope.call is not None and any(plan.changes for plan in plans)

    def reads(self, node: Node) -> Sequence[Node]:
        """Returns a node's operands, and what the replacements in its bodies take from outside those."""
        if not self.enters(node):
            return node.args
        plans = self.scopes[node][1]
        return [*node.args, *(x for plan in plans for x in plan.live if x.graph not in (None, plan.graph))]

    def sites(self) -> Iterator[tuple[Match, tuple[str, str] | None, int]]:
        """Yields each site in order, with the reason for leaving it alone, and how often it runs."""
        # Of the tries at one site, the largest says most.
        left = {x.inside[0]: x for x in (*self._declined, *self._wasteful[::-1]) if x.inside[0] in self.live}
        at = collections.defaultdict(list)
        for match in (*self._matches, *(x for node, x in left.items() if node not in self.chosen)):
            at[match.inside[0]].append(match)
        for node in self.graph.nodes:
            yield from ((match, match.refusal, 1) for match in at.get(node, ()))
            scope, plans = self.scopes.get(node, (None, ()))
            for match, refusal, count in (site for plan in plans for site in plan.sites()):
                assert scope is not None
                yield match, refusal if scope.call else _OWN_DERIVATIVE, count * scope.trips


def _last(match: Match) -> Node:
    return max(match.results, key=lambda node: node.index)


def _reaches(nodes: Sequence[Node], target: Node) -> bool:
    """Whether any of `nodes` has to run after `target`, so that one call cannot take those and give this."""
    waiting, seen = list(nodes), set()
    while waiting:
        node = waiting.pop()
        if node.graph is target.graph and node.index >= target.index and node not in seen:
            if node is target or has_effects(node):
                return True
            seen.add(node)
            waiting += node.args
    return False
