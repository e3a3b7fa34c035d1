"""Checks and times workloads beside their peers and the ceilings of the GPU."""

import contextlib
import dataclasses
import itertools
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from pallas_spec import settings
from pallas_spec.device import Device
from pallas_spec.store import Store
from pallas_spec.tuning import text
from pallas_spec.tuning.bench_report import Report
from pallas_spec.tuning.board import Row, call_row, ceiling_rows
from pallas_spec.tuning.discovery import find_tasks
from pallas_spec.tuning.lab import Case, Outcome
from pallas_spec.tuning.session import NoReference, OutOfTime, Session, device_for, threads
from pallas_spec.tuning.timer import Timer, device_time
from pallas_spec.workload import Workload

WAVE = 8  # Rows that are compiled together. Nothing compiles while anything is timed.

type _Contest = tuple[Row, Case | None, list[str]]  # A row that cannot be traced has no case.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """How to benchmark.

    Attributes:
      store: Where the tuned figures' configs come from. By default, the store in force.
      budget_s: Seconds for the whole run. Rows that are not reached are listed as such.
      repeats: Rounds of timing, of which the median counts.
      calls: Whether each kernel call of a model gets a row of its own too.
      finished: Called with each row, the ceilings' too, as soon as it is measured.

    The others are as in the tuner.
    """

    store: str | os.PathLike[str] | None = None
    budget_s: float | None = None
    repeats: int = 9
    calls: bool = True
    finished: Callable[[Row], None] = lambda row: None
    random_seed: int = 0
    timeout_s: float = 20
    jobs: int | None = None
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
    timer, probes = getattr(how.timer, "__name__", type(how.timer).__name__), ceiling_rows(device)
    report = Report(device, str(store.path), timer, rows, probes)
    deadline = start + (how.budget_s or math.inf)
    try:
        _measure(report, store, how, [*probes, *rows], deadline)
        models = [row.workload for row in rows if row.interface == "model" and not row.problem]
        if models and how.calls:
            with settings.use_store(store.path):
                calls = [call_row(task, how.random_seed) for task in find_tasks(device, models)]
            report.rows = [*rows, *calls]
            _measure(report, store, how, calls, deadline)
    except OutOfTime:
        how.progress("The time budget is spent.")
    except KeyboardInterrupt:
        report.interrupted = True
    report.seconds = time.monotonic() - start
    return report


def _measure(report: Report, store: Store, how: Options, rows: Sequence[Row], deadline: float) -> None:
    """Each wave has a process of its own. The next few trace and lower while one has the GPU to itself."""
    runs = itertools.groupby(rows, lambda row: row.interface == "model")
    waves = [wave for model, run in runs for wave in itertools.batched(run, 1 if model else WAVE)]
    start, done = time.monotonic(), 0
    started: list[tuple[Session, list[_Contest]]] = []
    with contextlib.ExitStack() as stack:
        for i, wave in enumerate(waves):
            for later in waves[len(started) : i + 1 + threads(how.jobs) // 4]:
                session = stack.enter_context(
                    Session(report.device, how.timer, how.timeout_s, how.jobs, deadline)
                )
                started.append((session, _announce(session, later, report.device, store)))
                session.lower_ahead()
            session, contests = started[i]
            for row, case, labels in contests:
                try:
                    if case:
                        row.outcomes = _contest(session, case, labels, row.ours, how.repeats)
                        row.problem = None
                except NoReference as error:
                    row.problem = str(error)
                how.finished(row)
                how.progress(f"{row.name}: {row.verdict}")
            session.close()
            done, now = done + len(wave), time.monotonic()
            left = min((now - start) / done * (len(rows) - done), max(deadline - now, 0))
            how.progress(f"[{done}/{len(rows)}, about {left:.0f} s left]")


def _announce(session: Session, rows: Sequence[Row], device: Device, store: Store) -> list[_Contest]:
    contests: list[_Contest] = []
    for row in rows:
        try:
            case, labels = row.case(device, store)
        except Exception as error:  # One workload's fault does not end the run.
            row.problem = f"it cannot be traced: {text.one_line(error)}"
            contests.append((row, None, []))
        else:
            session.expect(case, labels)
            contests.append((row, case, labels))
    return contests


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
