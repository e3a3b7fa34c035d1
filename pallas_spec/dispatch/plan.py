"""Chooses how one call is split over a mesh, from the shardings of its operands and results."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import PartitionSpec

from pallas_spec.axes import Axes, Names, positional, splittable
from pallas_spec.descriptors.view import View, spans
from pallas_spec.dispatch.across import Across, Entry, Ring, Sum

type Mesh = jax.sharding.Mesh | jax.sharding.AbstractMesh
type Split = dict[str, Entry]  # A dimension's name, and the mesh axes that it is split over.
type Entries = tuple[Entry, ...]  # A sharding: an entry for each dimension.


@dataclasses.dataclass(frozen=True)
class ShardedCall:
    """A call whose `run(*shards, **options)` goes on each device.

    Attributes:
      axes: With a name for each dimension.
      opened: The names that only `across` made splittable.
      copies: For a result, the names that it lacks and is yet no sum over: each device has all of it.
      stays: Whether it follows its operands, however its results are wanted. That suits small results.
    """

    axes: Axes
    run: Callable[..., Any]
    options: Mapping[str, Any]
    across: Across = dataclasses.field(default_factory=Across)
    opened: frozenset[str] = frozenset()
    copies: Mapping[int, frozenset[str]] = dataclasses.field(default_factory=dict)
    stays: bool = False


class Array(NamedTuple):
    """An operand or a result. `entries` is how the operand is sharded, or how the result is wanted."""

    shape: tuple[int, ...]
    nbytes: int
    names: Names
    entries: Entries

    def axes_of(self, name: str) -> Entry:
        return self.entries[self.names.index(name)]


@dataclasses.dataclass(frozen=True)
class ShardingPlan:
    """A call with the mesh axes of each name. Operands and results go by their position in `axes`.

    `refusal` is why the op's `passing` does not apply to a name that is split.
    """

    call: ShardedCall
    mesh: Mesh
    operands: Mapping[int, Array]
    results: Mapping[int, Array]
    split: Split
    refusal: str | None = None

    @classmethod
    def of(
        cls,
        call: ShardedCall,
        mesh: Mesh,
        views: Sequence[View | None],
        specs: Sequence[PartitionSpec | None],
        results: Any,
        wanted: Sequence[PartitionSpec | None] | None = None,
    ) -> "ShardingPlan":
        """Plans a call on views whose bases have these `specs`. `wanted` has a spec for each result.

        A mesh axis is offered to the first name that is split over it: in the wanted results, then in the
        results' order, then in the operands'. Another plan wins if it moves fewer bytes. Without `wanted`,
        results are sharded as that first offer has them, so that their types do not depend on sizes.
        """
        operands = {
            i: Array(x.shape, _stored_bytes(x), names, view_entries(x, spec))
            for i, (x, names, spec) in enumerate(zip(views, call.axes.inputs, specs))
            if x is not None
        }
        outputs = {
            i: Array(x.shape, x.size * x.dtype.itemsize, names, entries_of(wanted and wanted[i], x.ndim))
            for i, (x, names) in enumerate(zip(as_tuple(results), call.axes.outputs))
            if x is not None
        }
        # Results of one kind are split alike, as one sum may give them all.
        outputs = {
            i: next(y for y in outputs.values() if y.names == x.names and y.shape == x.shape)._replace(
                nbytes=x.nbytes
            )
            for i, x in outputs.items()
        }
        first = cls(call, mesh, operands, outputs, {})._following_requests()
        if wanted is None:
            offer = first._with_passing(views)
            outputs = {i: x._replace(entries=offer.entries(x)) for i, x in outputs.items()}
            first = dataclasses.replace(first, results=outputs)
        if call.stays:
            return first._with(dataclasses.replace(first, results={})._following_requests().split)
        cost = lambda plan: (plan._evictions(), plan._traffic())
        best = min(first._alternatives(), key=cost) if first.split else first
        return best._with_passing(views)

    def _with_passing(self, views: Sequence[View | None]) -> "ShardingPlan":
        passing = self.call.across.passing
        if passing is None or not (holders := self._holders(passing.name)):
            return self
        axes = holders[0].axes_of(passing.name)
        if self.count(axes) == 1:
            return self
        refusal = passing.refusal(self.count(axes), *views, **self.call.options)
        if refusal is None and axes != self.split.get(passing.along):
            refusal = "the results' tokens are not split over the same axes"
        if refusal is not None:
            return dataclasses.replace(self, refusal=refusal)
        return self._with({**self.split, passing.name: axes})

    @property
    def ring(self) -> Ring | None:
        """The devices between which the op passes parts of its operands, if it does."""
        passing = self.call.across.passing
        axes = self.split.get(passing.name) if passing else None
        return Ring.of(axes, self.mesh) if axes else None

    def why_gathered(self, i: int) -> str | None:
        """Returns the `refusal`, if operand `i` is split along the name that it is about."""
        x, passing = self.operands[i], self.call.across.passing
        return self.refusal if passing and passing.name in x.names and x.axes_of(passing.name) else None

    def without(self, names: Names) -> "ShardingPlan":
        if (passing := self.call.across.passing) and passing.along in names:
            names = (*names, passing.name)
        return self._with({name: over for name, over in self.split.items() if name not in names})

    def count(self, axes: Iterable[Any]) -> int:
        return math.prod(self.mesh.shape[a] for a in axes)

    def entries(self, x: Array) -> Entries:
        """Returns how the call splits an array. Broadcast and grouped dimensions go as far as they divide."""
        return tuple(self._dividing(self.split.get(name, ()), n) for n, name in zip(x.shape, x.names))

    def operand_entries(self, i: int) -> Entries:
        x = self.operands[i]
        if self.call.axes.operand_names[i] in self.call.across.addends:
            by_name = dict(zip(self.results[0].names, self.result_entries(0)))
            return tuple(self._dividing(by_name.get(name, ()), n) for n, name in zip(x.shape, x.names))
        # Cutting a few key heads out of a whole array would copy them. The shard picks its own instead.
        return tuple(
            entry if entry == self.split.get(name) else _common_prefix(entry, given)
            for entry, given, name in zip(self.entries(x), x.entries, x.names)
        )

    def result_entries(self, i: int) -> Entries:
        return tuple(map(tuple.__add__, self.entries(self.results[i]), self.sum(i).scattered))

    def sum(self, i: int) -> Sum:
        x, planned = self.results[i], self.entries(self.results[i])
        unsummed = (*planned, *(self.split.get(name, ()) for name in self.call.copies.get(i, ())))
        over = tuple(a for axes in self.split.values() for a in axes if a not in sum(unsummed, ()))

        def scattered(n: int, entry: Entry, wanted: Entry) -> Entry:
            further = beyond(wanted, entry)
            return self._dividing(
                tuple(itertools.takewhile(over.__contains__, further)), n // self.count(entry)
            )

        return Sum(over, tuple(map(scattered, x.shape, planned, x.entries)))

    def unfollowed(self, x: View, i: int) -> Names:
        """Returns the names that splitting the base of `x` would not split as planned."""
        owners = dict(zip(view_dims(x), x.base.shape))
        follows = lambda d, count: count == 1 or x.strides[d] == 0 or (d in owners and owners[d] % count == 0)
        planned = zip(self.operands[i].names, self.operand_entries(i))
        return tuple(name for d, (name, entry) in enumerate(planned) if not follows(d, self.count(entry)))

    def further(self, x: View, i: int, spec: PartitionSpec) -> Entries:
        """Returns the mesh axes that split each dimension of a base beyond the plan, and no other in it."""
        planned = self.base_entries(x, i)
        rest = map(beyond, entries_of(spec, x.base.ndim), planned)
        return tuple(axes if set(axes).isdisjoint(sum(planned, ())) else () for axes in rest)

    def base_entries(self, x: View, i: int) -> Entries:
        entries = self.operand_entries(i)
        return tuple(() if dim is None else entries[dim] for dim in view_dims(x))

    def _with(self, split: Split) -> "ShardingPlan":
        return dataclasses.replace(self, split=split)

    def _dividing(self, axes: Entry, extent: int) -> Entry:
        """Returns the leading mesh axes that split `extent` evenly."""
        if extent == 1 and self.count(axes) > 1:
            return ()
        return next(axes[:n] for n in range(len(axes), -1, -1) if extent % self.count(axes[:n]) == 0)

    def _holders(self, name: str) -> list[Array]:
        return [x for x in self.operands.values() if name in x.names and x.shape[x.names.index(name)] != 1]

    def _fits(self, name: str, axes: Entry) -> bool:
        """Whether `name` splits evenly. A smaller extent, as of key heads, need only divide the largest."""
        if not (splittable(name) and all(a in self._openings(name) for a in axes)):
            return False
        arrays = (*self.operands.values(), *self.results.values())
        extents = {n for x in arrays for n, other in zip(x.shape, x.names) if other == name}
        largest, count = max(extents), self.count(axes)
        return largest % count == 0 and all(n % count == 0 or largest % n == 0 for n in extents)

    def _openings(self, name: str) -> Iterable[Any]:
        if name not in self.call.opened:
            return self.mesh.axis_names
        return next((x.axes_of(name) for x in self._holders(name)), ())

    def _following_requests(self) -> "ShardingPlan":
        requests = lambda arrays: [pair for x in arrays.values() for pair in zip(x.names, x.entries)]
        order = [name for x in (*self.results.values(), *self.operands.values()) for name in x.names]
        split: Split = {}
        for name, axes in requests(self.results) + sorted(
            requests(self.operands), key=lambda r: order.index(r[0])
        ):
            held, taken = split.get(name, ()), sum(split.values(), ())
            free = tuple(a for a in axes if a not in taken)
            if free and axes[: len(held)] == held and self._fits(name, held + free):
                split[name] = held + free
        return self._with(split)

    def _is_summed(self, name: str) -> bool:
        return any(name not in (*x.names, *self.call.copies.get(i, ())) for i, x in self.results.items())

    def _alternatives(self) -> Iterable["ShardingPlan"]:
        """Yields this plan, and those that give a mesh axis to another name on it, or to none."""
        every = dict.fromkeys(name for x in self.operands.values() for name in x.names)
        wanted = {a for x in self.results.values() for entry in x.entries for a in entry}
        groups: dict[tuple[str | None, ...], Entry] = {}
        for owner, axes in self.split.items():
            for a in axes:
                holds = {name: [a in x.axes_of(name) for x in self._holders(name)] for name in every}
                agreed = [name for name in every if self._is_summed(name) and set(holds[name]) == {True}]
                rivals = agreed if self.call.across.results_first else [n for n in every if any(holds[n])]
                may_idle = not agreed or (owner in self.call.opened and not positional(owner))
                choices = tuple(dict.fromkeys((owner, *rivals, *[None] * (may_idle and a not in wanted))))
                groups[choices] = (*groups.get(choices, ()), a)
        yield self
        for owners in itertools.islice(itertools.product(*groups), 1, None):
            split = {
                name: self._ordered(
                    name, [a for o, axes in zip(owners, groups.values()) if o == name for a in axes]
                )
                for name in owners
                if name is not None
            }
            if all(self._fits(name, axes) for name, axes in split.items()):
                yield self._with(split)

    def _ordered(self, name: str, axes: Sequence[Any]) -> Entry:
        known = sum((x.axes_of(name) for x in self._holders(name)), ()) + self.split.get(name, ())
        return tuple(sorted(axes, key=known.index))

    def _evictions(self) -> int:
        """Counts the mesh axes that `Across.resident` wants an operand to keep, and that it would lose."""
        resident, used = self.call.across.resident, sum(self.split.values(), ())
        held = (pair for name in resident for x in self._holders(name) for pair in zip(x.names, x.entries))
        kept = lambda name: self.split.get(name, ()) if name in resident else used
        return sum(a not in kept(name) for name, axes in held if splittable(name) for a in axes)

    def _traffic(self) -> float:
        """Estimates the bytes that a device receives, for ring collectives."""
        share = lambda axes: 1 - 1 / self.count(axes)

        def resharding(x: Array, old: Entries, new: Entries) -> float:
            lost = [a for before, after in zip(old, new) for a in before if a not in after]
            return x.nbytes / self.count(sum(new, ())) * share(lost)

        total = sum(resharding(x, x.entries, self.operand_entries(i)) for i, x in self.operands.items())
        for i, x in self.results.items():
            (over, scattered), term = self.sum(i), x.nbytes / self.count(sum(self.entries(x), ()))
            cut = sum(scattered, ())
            total += term * (share(cut) + 2 * share(set(over) - set(cut)) / self.count(cut))
            total += resharding(x, self.result_entries(i), x.entries)
        return total

    @property
    def needs_across(self) -> bool:
        return any(self.sum(i).over for i in self.results) or any(map(positional, self.split))


def as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def entries_of(spec: Any, ndim: int) -> Entries:
    """Returns a PartitionSpec as a tuple of mesh axes for each dimension."""
    given = [() if x is None else x if isinstance(x, tuple) else (x,) for x in spec or ()]
    return (*given, *[()] * (ndim - len(given)))


def spec_of(entries: Entries) -> PartitionSpec:
    return PartitionSpec(*(entry or None for entry in entries))


def beyond(entry: Entry, prefix: Entry) -> Entry:
    """Returns the mesh axes of `entry` after `prefix`, or none if it does not start with that."""
    return entry[len(prefix) :] if entry[: len(prefix)] == prefix else ()


def _common_prefix(a: Entry, b: Entry) -> Entry:
    return tuple(x for x, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(a, b)))


def _stored_bytes(x: View) -> int:
    return math.prod(n for n, stride in zip(x.shape, x.strides) if stride != 0) * x.dtype.itemsize


def view_entries(x: View, spec: PartitionSpec | None) -> Entries:
    by_dim = dict(zip(view_dims(x), entries_of(spec, x.base.ndim)))
    return tuple(by_dim.get(d, ()) for d in range(x.ndim))


def view_dims(x: View) -> list[int | None]:
    """Maps each dimension of the base to the view's dimension that is split evenly when that one is."""
    if x.is_whole and x.shape == x.base.shape:
        return list(range(x.ndim))
    sliced = x.base_slice
    if sliced is None:
        return [None] * x.base.ndim
    stored = spans(sliced.storage)
    complete = {
        stored[axis]: d
        for d, axis in enumerate(sliced.axes[: x.ndim])
        if axis is not None and sliced.storage[axis] == x.shape[d] > 1
    }
    return [complete.get(span) if n > 1 else None for n, span in zip(x.base.shape, spans(x.base.shape))]
