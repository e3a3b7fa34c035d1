"""What the benchmark measures: one row for each workload and interface, with all its contenders."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_spec import settings
from pallas_spec.device import Device
from pallas_spec.store import Store
from pallas_spec.tuning.discovery import Task, call_op, calls_of, random_workloads
from pallas_spec.tuning.measure.inputs import case_of
from pallas_spec.tuning.measure.runner import Case, Outcome, Program
from pallas_spec.workload import Suite, Workload, normal

UNTUNED, TUNED = "untuned", "tuned"
INTERFACES = ("jit", "eager", "flax")
LEVEL = 0.03  # Times that differ by less than this are level.
CUBLAS_ONLY = {"xla_gpu_enable_triton_gemm": False}
_SERIAL = itertools.count(1)


@dataclasses.dataclass(kw_only=True)
class Row:
    """A workload through one interface, and what was measured of it.

    Attributes:
      interface: One of `INTERFACES`, "model" for a whole step, "call" for one kernel call of a model,
        or "ceiling".
      count: How often it runs in one step of its model.
      ours: The names of the contenders that are ours. The others are peers.
      problem: Why the row has no figures at all.
    """

    op: str
    workload: Workload
    interface: str = "jit"
    count: int = 1
    finish: Callable[[Any], Any] = lambda inputs: inputs
    ours: Sequence[str] = ()
    outcomes: dict[str, Outcome] = dataclasses.field(default_factory=dict)
    problem: str | None = "out of time"

    @property
    def name(self) -> str:
        return f"{self.op} {self.workload.name} ({self.interface})"

    @property
    def by_wall_clock(self) -> bool:
        return self.interface in ("eager", "model")

    def seconds(self, contender: str | None) -> float | None:
        return self.outcomes[contender].seconds if contender in self.outcomes else None

    @property
    def peers(self) -> dict[str, Outcome]:
        return {name: outcome for name, outcome in self.outcomes.items() if name not in self.ours}

    @property
    def best_peer(self) -> str | None:
        timed = {name: outcome.seconds for name, outcome in self.peers.items() if outcome.seconds}
        return min(timed, key=timed.__getitem__, default=None)

    def speedup(self, contender: str) -> float | None:
        ours, theirs = self.seconds(contender), self.seconds(self.best_peer)
        return theirs / ours if ours and theirs else None

    @property
    def default(self) -> str:
        """The contender that a call gets with the store in force."""
        return TUNED if TUNED in self.ours else UNTUNED

    def is_missing(self, contender: str) -> bool:
        """Whether it did not run, through no fault of ours: a peer, or a form that needs an absent extra."""
        outcome = self.outcomes[contender]
        if contender not in self.ours:
            return not outcome.seconds
        return outcome.not_installed and contender not in (UNTUNED, TUNED)

    @property
    def fault(self) -> str | None:
        """Why the row has no figures, or how a result of ours was wrong or failed."""
        ours = [(name, x) for name, x in self.outcomes.items() if name in self.ours]
        failed = [(name, x) for name, x in ours if (x.wrong or x.error) and not self.is_missing(name)]
        faults = (f"{name}: {x.wrong or x.error}" for name, x in failed)
        return self.problem or next(faults, None)

    @property
    def verdict(self) -> str:
        """The row's result in a word or two, judged against the peers that ran."""
        if self.problem:
            return "out of time" if self.problem == "out of time" else "unchecked"
        if not self.ours:
            return self.outcomes["xla"].error or "measured"
        if self.fault:
            return "WRONG" if any(self.outcomes[name].wrong for name in self.ours) else "FAILED"
        if (speedup := self.speedup(self.default)) is None:
            return "no peer ran"
        if speedup < 1 - LEVEL:
            return "behind"
        if self.outcomes[self.default].served == "xla":
            return "xla served"
        return "ahead" if speedup > 1 + LEVEL else "level"

    def case(self, device: Device, store: Store) -> tuple[Case, list[str]]:
        """Returns the case to measure and its labels."""
        work, jit = self.workload, self.interface != "eager"
        ours = {UNTUNED: Program(work.step(), jit=jit)}
        if jit and _affects(store, work, device):
            ours[TUNED] = Program(work.step(), store=store.path)
        ours |= {name: Program(work.step(fn), store=store.path, jit=jit) for name, fn in work.forms.items()}
        self.ours = list(ours)
        reference = "reference" if "xla" in work.peers else "xla"
        # Autotuning XLA's own products takes long, and is wasted on a reference that a peer outruns.
        options = CUBLAS_ONLY if work.peers.keys() & {"xla", "cudnn"} else {}
        programs = {**ours, reference: Program(work.step(), "xla", compiler_options=options)}
        for name, peer in work.peers.items():
            whole = getattr(peer, "whole_step", False)
            label = f"{name} (peer)" if name in programs else name
            options = CUBLAS_ONLY if name == "cublas" else {}
            step = peer if whole else work.step(peer)
            programs[label] = Program(step, jit=jit and not whole, foreign=whole, compiler_options=options)
        if self.interface == "ceiling":
            self.ours = []
            programs = {reference: Program(work.fn, compiler_options=CUBLAS_ONLY)}
        case = Case(
            name=f"{self.name} #{next(_SERIAL)}",
            inputs=work.inputs,
            finish=self.finish,
            program=programs.__getitem__,
            reference=reference,
            donate=work.donate,
            tile=work.gradient_tile if self.interface == "call" else work.tile,
            wall=self.by_wall_clock,
            model=self.interface in ("flax", "model"),
        )
        return case, list(programs)


def _affects(store: Store, work: Workload, device: Device) -> bool:
    """Whether any call takes its config from this store or the shipped one."""
    with settings.assume_device(device), settings.backend("auto"), settings.using(store):
        return any(call.choice.tuned or call.source.endswith(str(store.path)) for call in calls_of(work))


def suite_rows(
    suite: Suite,
    listed: Sequence[Workload],
    interfaces: Sequence[str],
    random: int,
    dtype: DTypeLike,
    seed: int,
) -> list[Row]:
    """Returns rows for the listed workloads and `random` more. Eager rows are forward calls only."""
    drawn = itertools.islice(random_workloads(suite, dtype, seed), random)
    unseen = [dataclasses.replace(work, name=f"random {work.name}", target="") for work in drawn]
    rows = []
    if "jit" in interfaces:
        rows += [Row(op=suite.name, workload=work) for work in (*listed, *unseen)]
    if "eager" in interfaces:  # Dispatch shows most in a forward call.
        for work in (*listed[:1], *unseen[:1]):
            peers = {name: peer for name, peer in work.peers.items() if not hasattr(peer, "whole_step")}
            forward = Workload(name=work.name, fn=work.fn, args=work.args, peers=peers)
            rows.append(Row(op=suite.name, workload=forward, interface="eager"))
    if "flax" in interfaces:
        from pallas_spec.tuning.benchmark.flax_rows import WORKLOADS  # Flax is optional.

        if suite.name in WORKLOADS:
            rows.append(Row(op=suite.name, workload=WORKLOADS[suite.name], interface="flax"))
    return rows


def call_row(task: Task, seed: int) -> Row:
    """Returns a row for one of a model's kernel calls by itself, on random operands."""
    problem, case = task.problem, case_of(task.problem, seed)
    flops, moved = task.work if task.dense else (0, 0)
    workload = Workload(
        name=problem.key.split(" | ", 2)[2],
        fn=lambda *operands: problem.op.checked(call_op(problem, *operands)),
        args=case.inputs,
        flops=flops,
        bytes=moved,
        gradient_tile=case.tile,
    )
    return Row(op=problem.op.name, workload=workload, interface="call", count=task.count, finish=case.finish)


def by_turns(groups: Sequence[Sequence[Row]]) -> Iterator[Row]:
    """Yields one row of each group in turn, so that a run that ends early has still seen every op."""
    return (row for turn in itertools.zip_longest(*groups) for row in turn if row)


def ceiling_rows(device: Device) -> list[Row]:
    """Returns two rows: a copy of twenty times the L2 cache, and a millisecond's cuBLAS matmul."""
    rows = 10 * device.l2_bytes // 4096
    n = max(round((device.flops * 1.1e-3 / 2) ** (1 / 3) / 256), 1) * 256
    tall, squares = lambda: (normal(0, (rows, 4096)),), lambda: (normal(0, (n, n)), normal(1, (n, n)))
    copy = Workload(name="copy", fn=jnp.negative, args=tall, bytes=4 * rows * 4096)
    matmul = Workload(name="matmul", fn=jnp.dot, args=squares, flops=2 * n**3)
    return [Row(op="ceiling", workload=work, interface="ceiling") for work in (copy, matmul)]
