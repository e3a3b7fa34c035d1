"""The parent's side of measuring: time limits, new workers after faults, and which program caused one."""

import contextlib
import dataclasses
import functools
import math
import os
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self

import jax

from pallas_spec import settings
from pallas_spec.device import Device, local_gpu
from pallas_spec.tuning.formatting import log
from pallas_spec.tuning.measure.runner import Case, Job, Outcome, Runner
from pallas_spec.tuning.measure.timer import Timer, device_time, wall_time
from pallas_spec.tuning.measure.worker import START_SECONDS, Fault, Worker

COMPILE_FACTOR = 6  # Compiling may take this many times the limit for running.
MODEL_EFFORT = 16  # Each model, or this many kernels, adds that much again.
BACKGROUND_FACTOR = 2  # Background work shares the cores with other workers.
MEMORY_FRACTION = 0.88  # The most that a worker takes.
INHERITED = ("jax_enable_x64", "jax_default_matmul_precision", "jax_compilation_cache_dir")


class MeasurementError(RuntimeError):
    """Nothing can be measured here."""


class NoReference(Exception):
    """A case's inputs or references cannot be computed, so none of its programs can be checked."""


class OutOfTime(Exception):
    """The run's deadline has passed."""


def device_for(timer: Timer) -> Device:
    """Returns the GPU to measure on. With a timer of one's own, it may be an assumed one."""
    gpu = local_gpu() if timer in (device_time, wall_time) else settings.current().device
    if gpu is None:
        raise MeasurementError("JAX finds no NVIDIA GPU here, so nothing was measured or stored.")
    return gpu


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeasureOptions:
    """The options that the tuner and the benchmark share.

    Attributes:
      store: The store's file. By default, that of the store in force.
      budget_s: Seconds for the whole run.
      random_seed: For the inputs and the random search.
      timeout_s: How long one program may run before it counts as hung.
      jobs: Compiler threads.
      timer: `timer(run)` returns seconds. It is called in the worker process.
      progress: Takes a line of text now and then.
    """

    store: str | os.PathLike[str] | None = None
    budget_s: float | None = None
    random_seed: int = 0
    timeout_s: float = 20
    jobs: int | None = None
    timer: Timer = device_time
    progress: Callable[[str], None] = log

    def __post_init__(self) -> None:
        for name in ("budget_s", "max_trials", "repeats", "timeout_s", "jobs"):  # With those of subclasses.
            if (value := getattr(self, name, None)) is not None and not value > 0:
                raise ValueError(f"{name} must be positive, but got {value}.")

    @property
    def threads(self) -> int:
        return self.jobs or min(os.cpu_count() or 1, 16)


def _compilation(jobs: Sequence[tuple[Case, Hashable]]) -> tuple[list[Case], list[Job], float]:
    """Returns the cases, the worker's names for the programs, and how many time limits compiling gets."""
    effort = sum(MODEL_EFFORT if case.model and case.wall else 1 for case, _ in jobs)
    wanted = [(case.name, label) for case, label in jobs]
    return [case for case, _ in jobs], wanted, COMPILE_FACTOR * (1 + effort // MODEL_EFFORT)


class Supervisor:
    """Measures programs in a worker process, which takes GPU memory only as it needs it.

    Unless its memory is `pooled`, the worker gives it back at once. That slows calls, but not kernels.
    """

    def __init__(
        self, device: Device, options: MeasureOptions, deadline: float = math.inf, pooled: bool = True
    ) -> None:
        config = {name: getattr(jax.config, name) for name in INHERITED}
        self._build = functools.partial(Runner, device, options.timer, options.threads, config)
        self._timeout, self._deadline, self._pooled = options.timeout_s, deadline, pooled
        self._worker: Worker | None = None
        self._restarted = False
        self._sent: set[Case] = set()
        self._waiting: dict[tuple[Case, Hashable], None] = {}  # To be compiled together, in order.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._worker:
            self._worker.close()

    def _start(self) -> Worker:
        environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        if not any(name.endswith("CLIENT_MEM_FRACTION") for name in os.environ):
            environment["XLA_CLIENT_MEM_FRACTION"] = str(MEMORY_FRACTION)
        if not self._pooled:
            environment["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
        self._sent.clear()
        self._restarted = self._worker is not None
        self._worker = Worker(self._build, environment)
        return self._worker

    def _post(self, worker: Worker, cases: Sequence[Case], message: Any, timeouts: float) -> None:
        for case in cases:
            if case not in self._sent:
                worker.post(("add", (case,)), START_SECONDS)
                self._sent.add(case)
        worker.post(message, self._timeout * timeouts)

    def _wait(self, worker: Worker, idle: float = math.inf) -> Any:
        try:
            return worker.wait(self._deadline, idle)
        except Fault:
            if time.monotonic() >= self._deadline:
                raise OutOfTime from None
            raise

    def _call(self, cases: Sequence[Case], method: str, *args: Any, timeouts: float = 1) -> Any:
        if time.monotonic() >= self._deadline:
            raise OutOfTime
        worker = self._worker
        if not (worker and worker.alive):
            try:
                self._wait(worker := self._start())
            except Fault as fault:
                raise MeasurementError(f"The worker process cannot start: {fault}.") from None
        self._post(worker, cases, (method, args), timeouts)
        return self._wait(worker)

    def enqueue(self, case: Case, labels: Sequence[Hashable]) -> None:
        """Queues programs, so that they are compiled in parallel before the first is needed."""
        self._waiting.update(dict.fromkeys((case, label) for label in labels))

    def start_in_background(self, *steps: str) -> None:
        """Starts these methods of `Runner` on the queued programs, and does not wait."""
        cases, wanted, timeouts = _compilation(list(self._waiting))
        with contextlib.suppress(Fault):  # It will recur in a call that reports it.
            worker = self._worker or self._start()
            for step in steps if worker.alive else ():
                self._post(worker, cases, (step, (wanted,)), timeouts * BACKGROUND_FACTOR)

    def wait_for_background(self) -> str | None:
        """Waits for the background work, and returns why it failed, if it did. An idle worker has hung."""
        try:
            if self._worker and self._worker.alive:
                self._wait(self._worker, idle=self._timeout)
        except Fault as fault:
            return str(fault)
        return None

    def forget(self, case: Case) -> None:
        self._waiting = {job: None for job in self._waiting if job[0] is not case}
        if case in self._sent and self._worker and self._worker.alive:
            self._sent.remove(case)
            with contextlib.suppress(Fault, OutOfTime):
                self._call([], "forget", case.name)

    def _compile(self, jobs: Sequence[tuple[Case, Hashable]]) -> None:
        cases, wanted, timeouts = _compilation(jobs)
        self._call(cases, "compile", wanted, timeouts=timeouts)

    def _prepare(self, case: Case, labels: Sequence[Hashable]) -> None:
        """Compiles these programs and computes their references, in a new worker if need be."""
        own = [(case, label) for label in labels]
        # Faults come in runs, and each loses all that was compiled, so after one less is compiled at once.
        after_fault = self._restarted or bool(self._worker and not self._worker.alive)
        try:
            self._compile([*own, *(job for job in self._waiting if job[0] is case or not after_fault)])
        except Fault:
            self._waiting.clear()  # Which one failed is unknown, so each will be compiled alone.
        try:
            self._compile([(case, case.reference)])
            self._call([case], "compute_references", case.name, timeouts=COMPILE_FACTOR)
        except Fault as fault:
            raise NoReference(f"its reference cannot be computed: {fault}") from None
        self._compile(own)

    def check(self, case: Case, label: Hashable) -> Outcome:
        """Runs a program once, from poisoned buffers, and compares its result with the references."""
        self._waiting.pop((case, label), None)
        try:
            self._prepare(case, [label])
            slow = case.model or not case.program(label).jit
            return self._call([case], "check", case.name, label, timeouts=COMPILE_FACTOR if slow else 1)
        except Fault as fault:
            return Outcome(error=str(fault))

    def time_interleaved[L: Hashable](
        self, case: Case, checked: Mapping[L, Outcome], repeats: int
    ) -> dict[L, Outcome]:
        """Times checked programs against each other. One that faults is dropped, and the rest start again."""
        labels = list(checked)
        if not labels:
            return {}
        try:
            self._prepare(case, labels)
            timeouts = COMPILE_FACTOR if case.model else len(labels)
            times = self._call([case], "time_interleaved", case.name, labels, repeats, timeouts=timeouts)
            return {label: dataclasses.replace(checked[label], seconds=t) for label, t in zip(labels, times)}
        except Fault as fault:
            failed = {x: dataclasses.replace(checked[x], seconds=None, error=str(fault)) for x in labels}
        if len(labels) == 1:
            return failed
        alone = {label: self.time_interleaved(case, {label: checked[label]}, 1)[label] for label in labels}
        working = {label: checked[label] for label in labels if not alone[label].error}
        if len(working) == len(labels):
            return failed
        return alone | self.time_interleaved(case, working, repeats)
