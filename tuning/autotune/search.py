"""Which candidates to try next. A candidate is a store entry: a kernel and a config."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence

from pallas_spec.dispatch.selection import kernel_for, obstacle
from pallas_spec.op import Config, Kernel, Problem
from pallas_spec.store import Entry

XLA = Entry("xla", Config())
BATCH = 4  # Neighbours that are compiled together, before the search looks at their times.


def name(entry: Entry) -> str:
    return f"{entry.kernel} {entry.config}".strip()


class Space:
    """The legal candidates of one problem, over all its kernels."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.kernels = [k for k in problem.op.kernels if k.serves("auto") and not obstacle(k, problem)]

    def kernel(self, entry: Entry) -> Kernel | None:
        """Returns the kernel that a call would pick for this entry."""
        return kernel_for(entry, self.problem, self.kernels)

    @functools.cached_property
    def all(self) -> list[Entry]:
        entries = (Entry.of(k, config) for k in self.kernels for config in k.ranked(self.problem))
        return list(dict.fromkeys(entries))

    @property
    def seeds(self) -> list[Entry]:
        """The preferred kernel's seeds, and the first seed of each other kernel."""
        preferred = min(self.kernels, key=lambda k: k.rank(self.problem))
        others = [Entry.of(k, k.seeds(self.problem)[0]) for k in self.kernels if k is not preferred]
        return [*(Entry.of(preferred, config) for config in preferred.seeds(self.problem)), *others]

    def neighbours(self, entry: Entry) -> list[Entry]:
        """Returns the configs one step away along each field, in the cost model's order.

        Where the step alone is illegal, as few other fields as possible move with it: a larger block often
        needs a shallower pipeline.
        """
        kernel = self.kernel(entry)
        assert kernel is not None
        ranked, here = kernel.ranked(self.problem), entry.config
        changes = [sum(config[field] != value for field, value in here.items()) for config in ranked]
        found = set()
        for field, values in kernel.space(self.problem).items():
            at = list(values).index(here[field])
            for side in (values[:at][::-1], values[at + 1 :]):
                holders = ([i for i, config in enumerate(ranked) if config[field] == value] for value in side)
                if nearest := next(filter(None, holders), None):
                    found.add(min(nearest, key=changes.__getitem__))
        return [Entry.of(kernel, ranked[i]) for i in sorted(found)]


type Times = Mapping[Entry, float | None]  # What has been tried so far. None stands for a failure.
type Batches = Iterator[Sequence[Entry]]
type Strategy = Callable[[Space, Sequence[Entry], Times, random.Random], Batches]


def guided(space: Space, seeds: Sequence[Entry], times: Times, _: random.Random) -> Batches:
    """Yields the seeds, and then the neighbours of the best so far, until it has none left."""
    yield seeds
    while True:
        timed = {entry: t for entry, t in times.items() if t is not None and entry != XLA}
        around = space.neighbours(min(timed, key=timed.__getitem__)) if timed else space.all
        if not (untried := [entry for entry in around if entry not in times]):
            return
        yield untried[:BATCH]


def exhaustive(space: Space, seeds: Sequence[Entry], times: Times, _: random.Random) -> Batches:
    yield seeds
    yield from itertools.batched(space.all, 2 * BATCH)


def unseeded(space: Space, _: Sequence[Entry], times: Times, rng: random.Random) -> Batches:
    yield from itertools.batched(rng.sample(space.all, len(space.all)), 2 * BATCH)


STRATEGIES: dict[str, Strategy] = {"guided": guided, "exhaustive": exhaustive, "random": unseeded}
