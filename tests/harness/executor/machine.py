"""Warps, blocks and clusters, and the hostile scheduler that runs them."""

import collections
import dataclasses
import functools
import itertools
import math
import operator
import random
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from .driver import Dim3, Launch
from .faults import Fault, Unsupported
from .lanewise import Action, Lanewise, by_value, lane_value, lane_values, scheduled
from .memory import FIRST_TABLE_REGION, PARAMETER_REGION, RANK_BITS, REGION_BITS, Buffer, Shared, region_base
from .parse import LANES, UNSIGNED, Instruction
from .races import Access, Actors, Shadow
from .report import Report

type Mask = np.ndarray | None  # None is every lane.
type Ready = Callable[[], bool]  # Polled until it is true, which ends the wait.
type Step = Callable[["Warp", Mask], Ready | None]

ALL = np.ones(LANES, bool)
LANE = np.arange(LANES)
_ALL, _NONE = ALL.tobytes(), (~ALL).tobytes()


def proceed() -> bool:
    """Returned by a step that waits for nothing, but may have let another warp go on."""
    return True


@dataclasses.dataclass(frozen=True)
class Options:
    """How a launch is run.

    Attributes:
      seed: Orders the blocks, and ranks the warps. A warp runs only while all above it wait.
      timing: When copies and wgmma take effect: at once, when nothing else can run, or either by chance.
      counters: Whether to count sectors and bank conflicts, which is slower.
      clusters: The part of the grid that runs, counted in clusters. It is for grids too large to execute.
      budget: The most branches that one warp may take.
    """

    seed: int = 0
    timing: Literal["early", "late", "mixed"] = "late"
    counters: bool = False
    clusters: slice = dataclasses.field(default_factory=lambda: slice(None))
    budget: int = 1_000_000

    def __post_init__(self) -> None:
        if self.timing not in ("early", "late", "mixed"):
            raise ValueError(f'timing is "early", "late" or "mixed", but got {self.timing!r}.')


@dataclasses.dataclass(frozen=True)
class Code:
    """For each instruction of a program: the slot of its guard, whether that is negated, and its step."""

    steps: Sequence[tuple[int | None, bool, Step]]
    cell: int  # The narrowest access to shared memory.
    _actions: dict[int, list[tuple[int, Action]]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def stops(self) -> list[int]:
        """For each instruction, where its run of unguarded `Lanewise` ones stops, or 0."""
        stops = [0] * (len(self.steps) + 1)
        for pc, (guard, _, step) in reversed([*enumerate(self.steps)]):
            if guard is None and isinstance(step, Lanewise):
                stops[pc] = stops[pc + 1] or pc + 1
        return stops

    def actions(self, pc: int) -> list[tuple[int, Action]]:
        if pc not in self._actions:
            self._actions[pc] = scheduled([step for *_, step in self.steps[pc : self.stops[pc]]], pc)
        return self._actions[pc]


@by_value
def _filled(value: int, size: int) -> np.ndarray:
    return np.full(LANES, value).astype(UNSIGNED[size])


@by_value
def _thread_ids(block: Dim3, warp: int, axis: str, size: int) -> np.ndarray:
    return np.unravel_index(warp * LANES + LANE, block, order="F")["xyz".index(axis)].astype(UNSIGNED[size])


class Warp:
    """Registers are arrays over the lanes, of any dtype of their size. They are replaced, never changed."""

    def __init__(self, block: "Block", index: int):
        self.block, self.cluster, self.index = block, block.cluster, index
        self.actor = block.rank * block.size + index
        self.clock = self.cluster.actors.clock()
        self.clock[self.actor] = 1
        self.pc = 0
        self.active: Mask = None
        self.parked: dict[int, np.ndarray] = {}  # The lanes that diverged, by where they are.
        self.ready: Ready = proceed
        self.done = False
        self.branches = 0
        self.state: dict[Any, Any] = {}
        program = self.cluster.launch.program
        self.regs: list[Any] = list(program.registers)
        for (name, size), slot in program.symbols.items():
            self.regs[slot] = self._symbol(name, size)

    def __str__(self) -> str:
        return f"warp {self.index} of block {self.block.index}"

    def _symbol(self, name: str, size: int) -> np.ndarray:
        if name in self.block.symbols:
            return _filled(self.block.symbols[name], size)
        if name.startswith("%tid."):
            return _thread_ids(self.cluster.launch.block, self.index, name[-1], size)
        if name == "%laneid":
            return LANE.astype(UNSIGNED[size])
        raise Unsupported(f"the name {name}")

    def set(self, slot: int, value: np.ndarray, mask: Mask) -> None:
        if mask is not None:
            bits = self.cluster.launch.program.registers[slot].dtype
            value = np.where(mask, value.view(bits), self.regs[slot].view(bits))
        self.regs[slot] = value

    def unsigned(self, slot: int, offset: int = 0) -> np.ndarray:
        """A register of any size plus an offset, as int64."""
        return lane_values(self.regs[slot].tobytes(), offset)

    def uniform(self, slot: int, mask: Mask, offset: int = 0) -> int:
        data = self.regs[slot].tobytes()
        if data == data[: len(data) // LANES] * LANES:
            return lane_value(data, 0, offset)
        values = self.unsigned(slot, offset)
        distinct = set((values if mask is None else values[mask]).tolist())
        if len(distinct) > 1:
            raise Unsupported("an operand that differs between lanes")
        return distinct.pop()

    def access(self, ins: Instruction) -> Access:
        return Access(ins, self.clock, self.actor, self.clock.item(self.actor))

    def release(self) -> np.ndarray:
        """The clock to publish. Whatever the warp does next is not covered by it."""
        clock = self.clock.copy()
        self.clock[self.actor] += 1
        return clock

    def acquire(self, clock: np.ndarray) -> None:
        np.maximum(self.clock, clock, out=self.clock)

    def leave(self, target: int | None, mask: Mask) -> Ready | None:
        """The lanes in `mask` go to `target`, or with None exit."""
        self.branches += 1
        if self.branches > self.cluster.options.budget:
            raise Fault("the loop does not seem to end")
        if mask is not self.active:
            assert mask is not None
            staying = ~mask if self.active is None else self.active & ~mask
            if staying.any():
                self._park(self.pc, staying)
        if target is not None:
            self.pc, self.active = target, mask
        elif self.parked:
            self.pc, self.active = self.parked.popitem()
        else:
            self.done = True
            return proceed
        return None

    def _park(self, pc: int, lanes: np.ndarray) -> None:
        self.parked[pc] = self.parked[pc] | lanes if pc in self.parked else lanes

    def _reconverge(self) -> None:
        """The lanes furthest behind go next, but those at a warp-wide instruction wait for the rest."""
        assert self.active is not None
        self._park(self.pc, self.active)
        instructions = self.cluster.launch.program.instructions
        self.pc = min(self.parked, key=lambda pc: (instructions[pc].converges, pc))
        lanes = self.parked.pop(self.pc)
        self.active = None if lanes.tobytes() == _ALL else lanes

    def run(self) -> None:
        """Until it waits, signals or exits."""
        code, executed, runs = self.cluster.code, self.cluster.report.executed, self.cluster.report.runs
        steps, stops, regs, parked = code.steps, code.stops, self.regs, self.parked
        while True:
            if parked:
                self._reconverge()
            pc = self.pc
            if stops[pc] and self.active is None:
                runs[pc] += 1
                for self.pc, act in code.actions(pc):
                    act(regs)
                pc = stops[pc]
            guard, negated, step = steps[pc]
            self.pc = pc + 1
            executed[pc] += 1
            mask = self.active
            if guard is not None:
                lanes = ~regs[guard] if negated else regs[guard]
                lanes = lanes if mask is None else lanes & mask
                pattern = lanes.tobytes()
                if pattern == _NONE:
                    continue
                mask = None if pattern == _ALL else lanes
            if (ready := step(self, mask)) is not None:
                self.ready = ready
                return

    @property
    def instruction(self) -> Instruction:
        return self.cluster.launch.program.instructions[self.pc - 1]


class Block:
    def __init__(self, cluster: "Cluster", rank: int, index: Dim3):
        launch = cluster.launch
        self.cluster, self.rank, self.index = cluster, rank, index
        self.size = math.prod(launch.block) // LANES
        shadow = lambda size: Shadow(size, cluster.code.cell, cluster.actors, cluster.report)
        self.shared = Shared(launch.program.static_shared_bytes + launch.shared_bytes, shadow)
        self.state: dict[Any, Any] = {}
        self.visitors: dict[int, Access] = {}  # What must be over before the block exits, by actor.
        self.symbols = self._symbols()
        self.warps = [Warp(self, i) for i in range(self.size)]

    def _symbols(self) -> dict[str, int]:
        """The names that have one value in all threads."""
        launch, program = self.cluster.launch, self.cluster.launch.program
        extents = {
            "%ntid": launch.block,
            "%ctaid": self.index,
            "%nctaid": launch.grid,
            "%cluster_ctaid": map(operator.mod, self.index, launch.cluster),
            "%cluster_nctaid": launch.cluster,
            "%clusterid": map(operator.floordiv, self.index, launch.cluster),
            "%nclusterid": map(operator.floordiv, launch.grid, launch.cluster),
        }
        return {
            **{f"{stem}.{axis}": n for stem, values in extents.items() for axis, n in zip("xyz", values)},
            "%carry": 0,
            **program.local,
            **{name: region_base(i) for i, name in enumerate(program.tables, FIRST_TABLE_REGION)},
            "%cluster_ctarank": self.rank,
            "%cluster_nctarank": math.prod(launch.cluster),
            **{p.name: region_base(PARAMETER_REGION) + p.offset for p in program.parameters},
            **{name: self.rank << RANK_BITS | at for name, at in program.shared.items()},
        }

    def check_exit(self) -> None:
        if not self.visitors:
            return
        clock = np.max([warp.clock for warp in self.warps], axis=0)
        for access in self.visitors.values():
            if access.epoch > clock[access.actor]:
                self.cluster.report.flag("shared memory may be gone", access.ins, "its block's exit")


class Cluster:
    """The blocks that run together. One cluster ends before the next starts."""

    def __init__(
        self,
        launch: Launch,
        code: Code,
        buffers: dict[int, Buffer],
        options: Options,
        report: Report,
        index: int,
    ):
        self.launch, self.code, self.buffers, self.options, self.report = (
            launch,
            code,
            buffers,
            options,
            report,
        )
        self.tag = index + 1
        self.random = random.Random(f"{options.seed} {index}")
        blocks = math.prod(launch.cluster)
        self.actors = Actors(blocks * math.prod(launch.block) // LANES, 256 * blocks)
        self.state: dict[Any, Any] = {}
        self.in_flight: list[tuple[Instruction, Callable[[], None]]] = []
        corner = np.multiply(
            np.unravel_index(index, np.floor_divide(launch.grid, launch.cluster), "F"), launch.cluster
        )
        places = (corner + np.unravel_index(rank, launch.cluster, "F") for rank in range(blocks))
        self.blocks = [Block(self, rank, tuple(place.tolist())) for rank, place in enumerate(places)]

    def buffer(self, address: int) -> Buffer:
        if address >> REGION_BITS not in self.buffers:
            raise Fault(f"out of bounds: {address:#x} is in no buffer")
        return self.buffers[address >> REGION_BITS]

    def block(self, address: int) -> tuple[Block, int]:
        """The owner of a shared address, and the offset in it."""
        if not 0 <= address >> RANK_BITS < len(self.blocks):
            raise Fault(f"out of bounds: {address:#x} is in no block's shared memory")
        return self.blocks[address >> RANK_BITS], address % 2**RANK_BITS

    def early(self) -> bool:
        """Whether the next asynchronous effect comes at once."""
        timing = self.options.timing
        return timing == "early" or (timing == "mixed" and self.random.random() < 0.5)

    def defer(self, ins: Instruction, effect: Callable[[], None]) -> None:
        """`effect` comes at some time, in no order with others."""
        if self.early():
            effect()
        else:
            self.in_flight.append((ins, effect))

    def _ranked(self) -> list[Warp]:
        """Half of the time whole warpgroups lead or lag, and otherwise single warps."""
        warps = [warp for block in self.blocks for warp in block.warps]
        self.random.shuffle(warps)
        if self.random.random() < 0.5:
            places: dict[int, float] = collections.defaultdict(self.random.random)
            warps.sort(key=lambda warp: places[warp.actor // 4])
        return warps

    def run(self) -> None:
        warps = self._ranked()
        for turn in itertools.count(1):
            if self.options.timing == "mixed" and turn % 256 == 0:
                warps = [warp for warp in self._ranked() if not warp.done]
            culprit: Any = None
            try:
                for culprit in warps:
                    if culprit.ready():
                        culprit.run()
                        if culprit.done:
                            warps.remove(culprit)
                        break
                else:
                    if not self.in_flight:
                        break
                    culprit, effect = self.in_flight.pop(self.random.randrange(len(self.in_flight)))
                    effect()
            except (Fault, Unsupported) as error:
                where = f"{culprit.instruction}, {culprit}" if isinstance(culprit, Warp) else culprit
                raise type(error)(f"{self.launch.program.name}: {error}, at {where}") from None
        if warps:
            waits = "".join(f"\n  {w} at {w.instruction}" for w in sorted(warps, key=lambda w: w.actor))
            raise Fault(f"{self.launch.program.name}: deadlock{waits}")
        for block in self.blocks:
            block.check_exit()
