"""What is known of one array, in a program that was traced both unpadded and padded.

The claim to uphold is that the unpadded array is the leading part of the padded one, along each padded axis.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pallas_spec.specialization.padding.intervals import Interval
from pallas_spec.specialization.padding.masks import Facts

type Pair = tuple[Any, Any]  # Of the unpadded and of the padded trace.


class Leak(Exception):
    """The padding or the padded size reaches a value that is no padding. The message may say how."""


class Diverged(Exception):
    """The two traces are different programs. The message may say where."""


class Run(NamedTuple):
    """An axis holds `outer` x `extent` x `inner` elements, of which only the `extent` grows with padding."""

    extent: tuple[int, int]
    outer: int = 1
    inner: int = 1

    @property
    def is_plain(self) -> bool:
        return self.outer == self.inner == 1


@dataclasses.dataclass(frozen=True)
class Value:
    """An array in both traces. `leak` names the operation at which the claim first failed.

    An axis whose extent differs between the traces but that has no entry in `runs` repeats one element.
    The last four fields are for `finite`. `positional` says that the padding depends on no padded argument,
    and so at most on its positions. `nan` names an operation that may have made it NaN. `in_padded_loop`
    marks the values of a scan over a padded axis, which in some steps are all padding.
    """

    shapes: Pair
    runs: Mapping[int, Run] = dataclasses.field(default_factory=dict)
    facts: Facts = dataclasses.field(default_factory=Facts)
    leak: str | None = None
    interval: Interval = dataclasses.field(default_factory=Interval)
    positional: bool = False
    nan: str | None = None
    in_padded_loop: bool = False

    @classmethod
    def plain(cls, shapes: Pair, facts: Facts | None = None) -> "Value":
        """Returns a value with the padding at the end of each axis that has any."""
        return cls(shapes, {axis: Run(extents(shapes, axis)) for axis in growing(shapes)}, facts or Facts())

    @property
    def padded(self) -> list[int]:
        return growing(self.shapes)

    def run(self, axis: int) -> Run:
        return self.runs.get(axis) or Run(extents(self.shapes, axis))

    def moved(self, places: Mapping[int, int]) -> dict[int, Run]:
        """Renumbers the axes of the runs. Raises `Leak` if `places` leaves out a padded axis."""
        if not set(self.padded) <= set(places):
            raise Leak
        return {places[axis]: run for axis, run in self.runs.items()}


def extents(shapes: Pair, axis: int) -> tuple[int, int]:
    return shapes[0][axis], shapes[1][axis]


def growing(shapes: Pair) -> list[int]:
    if any(short > long for short, long in zip(*shapes)):
        raise Leak
    return [axis for axis, (short, long) in enumerate(zip(*shapes)) if short != long]


def joined(runs: Sequence[Mapping[int, Run]]) -> dict[int, Run]:
    """Merges the runs of operands. Raises `Leak` unless they have their padding in the same places."""
    result: dict[int, Run] = {}
    if any(result.setdefault(axis, run) != run for each in runs for axis, run in each.items()):
        raise Leak
    return result
