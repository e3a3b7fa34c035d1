"""Checks and times workloads beside their peers and the ceilings of the GPU."""

import dataclasses
import itertools
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from pallas_spec import settings
from pallas_spec.store import Store
from pallas_spec.tuning import text
from pallas_spec.tuning.bench_report import Report
from pallas_spec.tuning.board import Row, call_row, ceiling_cases
from pallas_spec.tuning.discovery import find_tasks
from pallas_spec.tuning.lab import Case, Outcome
from pallas_spec.tuning.session import NoReference, OutOfTime, Session, device_for
from pallas_spec.tuning.timer import Timer, device_time
from pallas_spec.workload import Workload

WAVE = 6  # Rows that are compiled together. Nothing compiles while anything is timed.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """How to benchmark.

    Attributes:
      store: Where the tuned figures' configs come from. By default, the store in force.
      budget_s: Seconds for the whole run. Rows that are not reached are listed as such.
      repeats: Rounds of timing, of which the median counts.
      calls: Whether each kernel call of a model gets a row of its own too.
      memory_fraction: The share of the GPU's memory to reserve up front. By default it is taken as needed.

    The others are as in the tuner.
    """

    store: str | os.PathLike[str] | None = None
    budget_s: float | None = None
    repeats: int = 9
    calls: bool = True
    random_seed: int = 0
    timeout_s: float = 20
    jobs: int | None = None
    memory_fraction: float | None = None
    timer: Timer = device_time
    progress: Callable[[str], None] = text.log

    def __post_init__(self) -> None:
        text.check_positive(self, "budget_s", "repeats", "timeout_s", "jobs")


def bench(subjects: Sequence[Workload | Row], **options: Any) -> Report:
    """Measures each workload or row, in order. The keywords are those of `Options`.

    After Ctrl-C, the report holds what was measured until then.
    """
    how, start = Options(**options), time.monotonic()
    store = Store.read(how.store or settings.current().store.path)
    device = device_for(how.timer)
    rows = [x if isinstance(x, Row) else Row(op="workload", workload=x) for x in subjects]
    report = Report(device, str(store.path), getattr(how.timer, "__name__", type(how.timer).__name__), rows)
    deadline = start + (how.budget_s or math.inf)
    try:
        with Session(device, how.timer, how.timeout_s, how.jobs, how.memory_fraction, deadline) as session:
            _measure_ceilings(session, report, how)
            _measure_rows(session, report, store, how, rows, deadline)
            models = [row.workload for row in rows if row.interface == "model" and not row.problem]
            if models and how.calls:
                calls = [call_row(task, how.random_seed) for task in find_tasks(device, models)]
                report.rows = [*rows, *calls]
                _measure_rows(session, report, store, how, calls, deadline)
    except OutOfTime:
        how.progress("The time budget is spent.")
    except KeyboardInterrupt:
        report.interrupted = True
    report.seconds = time.monotonic() - start
    return report


def _measure_ceilings(session: Session, report: Report, how: Options) -> None:
    cases = ceiling_cases(report.device)
    how.progress("Measuring the ceilings")
    for case, _ in cases.values():
        session.expect(case, [case.reference])
    for name, (case, amount) in cases.items():
        try:
            outcome = _contest(session, case, ["xla"], (), how.repeats)["xla"]
        except NoReference as error:
            outcome = Outcome(error=str(error))
        if outcome.seconds:
            report.ceilings[name] = amount / outcome.seconds
        else:
            how.progress(f"The {name} ceiling is missing: {outcome.error}")


def _measure_rows(
    session: Session, report: Report, store: Store, how: Options, rows: Sequence[Row], deadline: float
) -> None:
    start, done = time.monotonic(), 0
    for wave in itertools.batched(rows, WAVE):
        ready = []
        for row in wave:
            try:
                case, labels = row.case(report.device, store)
            except Exception as error:  # One workload's fault does not end the run.
                row.problem = f"it cannot be traced: {text.one_line(error)}"
                continue
            session.expect(case, labels)
            ready.append((row, case, labels))
        for row, case, labels in ready:
            try:
                row.outcomes, row.problem = _contest(session, case, labels, row.ours, how.repeats), None
            except NoReference as error:
                row.problem = str(error)
            how.progress(f"{row.name}: {row.verdict}")
        done, now = done + len(wave), time.monotonic()
        left = min((now - start) / done * (len(rows) - done), max(deadline - now, 0))
        how.progress(f"[{done}/{len(rows)}, about {left:.0f} s left]")


def _contest(
    session: Session, case: Case, labels: Sequence[str], ours: Sequence[str], repeats: int
) -> dict[str, Outcome]:
    """A wrong result of ours gets no time. A peer that is less accurate than our contract still counts."""
    try:
        outcomes = {label: session.check(case, label) for label in labels}
        sound = {name: x for name, x in outcomes.items() if not x.error and not (x.wrong and name in ours)}
        return outcomes | session.race(case, sound, repeats)
    finally:
        session.forget(case)
