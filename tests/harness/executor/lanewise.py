"""Instructions that work on each lane's own registers, and runs of them that are executed together.

A NumPy call takes longer than its work on 32 lanes. So within a run, alike instructions that do not depend on
each other take one call, on their operands laid end to end.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from .parse import LANES

type Action = Callable[[list[Any]], None]  # On a warp's registers, for all of its lanes.

LEAST_BATCH = 3


@dataclasses.dataclass(slots=True)
class Lanewise:
    """The `targets` become `fn` of the `sources`, which are slots and their types.

    `fn` returns an array, or a row for each of several targets. None moves a register without reading it.
    Instructions of the same `kind` have the same `fn`.
    """

    kind: Hashable
    fn: Callable[..., np.ndarray] | None
    targets: Sequence[int]
    sources: Sequence[tuple[int, np.dtype]]

    def __call__(self, warp: Any, mask: np.ndarray | None) -> None:
        if self.fn is None:
            return warp.set(self.targets[0], warp.regs[self.sources[0][0]], mask)
        result = self.fn(*[warp.regs[x].view(t) for x, t in self.sources])
        for slot, value in zip(self.targets, result if len(self.targets) > 1 else [result]):
            warp.set(slot, value, mask)


def scheduled(run: Sequence[Lanewise], start: int) -> list[tuple[int, Action]]:
    """The actions that do what `run` does, each with the `pc` after its first instruction."""
    written: dict[int, int] = {}  # For each slot, the last level that writes it,
    used: dict[int, int] = {}  # and the last that reads or writes it.
    groups = collections.defaultdict(list)
    for pc, op in enumerate(run, start + 1):
        level = 1 + max([*(written.get(x, 0) for x, _ in op.sources), *(used.get(x, 0) for x in op.targets)])
        for x, _ in op.sources:
            used[x] = max(used.get(x, 0), level)
        for x in op.targets:
            written[x] = used[x] = level
        groups[level, op.kind].append((pc, op))
    actions = []
    for _, group in sorted(groups.items(), key=lambda item: item[0][0]):
        pcs, ops = zip(*group)
        if ops[0].fn is None:
            actions.append((pcs[0], _moves(ops)))
        elif len(ops) >= LEAST_BATCH or len(ops[0].targets) > 1:
            actions.append((pcs[0], _batch(ops)))
        else:
            actions += zip(pcs, map(_single, ops))
    return actions


def _moves(ops: Sequence[Lanewise]) -> Action:
    pairs = [(op.targets[0], op.sources[0][0]) for op in ops]

    def act(regs: list[Any]) -> None:
        for target, source in pairs:
            regs[target] = regs[source]

    return act


def _batch(ops: Sequence[Lanewise]) -> Action:
    fn, targets = ops[0].fn, [x for column in zip(*(op.targets for op in ops)) for x in column]
    operands = [([x for x, _ in column], column[0][1]) for column in zip(*(op.sources for op in ops))]

    def act(regs: list[Any]) -> None:
        result = fn(*[joined(regs, slots, dtype) for slots, dtype in operands])
        for slot, value in zip(targets, result.reshape(len(targets), -1)):
            regs[slot] = value

    return act


def _single(op: Lanewise) -> Action:
    fn, (target,), sources = op.fn, op.targets, op.sources
    if isinstance(fn, np.ufunc) and len(sources) == 2:
        (a, s), (b, t) = sources

        def binary(regs: list[Any]) -> None:
            x, y = regs[a], regs[b]
            regs[target] = fn(x if x.dtype is s else x.view(s), y if y.dtype is t else y.view(t))

        return binary

    if op.kind not in _remembering:
        _remembering[op.kind] = by_value(lambda *data: fn(*map(np.frombuffer, data, types)))
    remembering, (slots, types) = _remembering[op.kind], zip(*sources)

    def remembered(regs: list[Any]) -> None:
        regs[target] = remembering(*[regs[x].tobytes() for x in slots])

    return remembered


# Caches a function of registers' bytes. Every block and every turn of a loop works out the same addresses.
by_value = functools.lru_cache(maxsize=4096)
_remembering: dict[Hashable, Callable[..., np.ndarray]] = {}


def joined(regs: list[Any], slots: Sequence[int], dtype: Any) -> np.ndarray:
    """These registers, end to end."""
    return np.frombuffer(b"".join([regs[x].tobytes() for x in slots]), dtype)


def lane_value(data: bytes, lane: int, offset: int) -> int:
    """One lane of a register plus an offset. 32 bits wrap, and 64 are signed."""
    size = len(data) // LANES
    value = int.from_bytes(data[lane * size : lane * size + size], "little", signed=size == 8) + offset
    return value & 0xFFFFFFFF if size == 4 else value


def lane_values(data: bytes, offset: int = 0) -> np.ndarray:
    """`lane_value` of every lane."""
    size = len(data) // LANES
    values = np.frombuffer(data, f"u{size}").astype(np.int64) + offset
    return values & 0xFFFFFFFF if size == 4 else values
