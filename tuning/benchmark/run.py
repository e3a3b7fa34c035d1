"""Checks and times workloads beside their peers and the ceilings of the GPU."""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from pallas_spec import settings
from pallas_spec.device import Device
from pallas_spec.store import Store
from pallas_spec.tuning import formatting
from pallas_spec.tuning.benchmark.report import Report
from pallas_spec.tuning.benchmark.rows import Row, call_row, ceiling_rows
from pallas_spec.tuning.discovery import find_tasks
from pallas_spec.tuning.measure.runner import Case, Outcome
from pallas_spec.tuning.measure.supervisor import NoReference, OutOfTime, Supervisor, device_for, threads
from pallas_spec.tuning.measure.timer import Timer, device_time
from pallas_spec.workload import Workload

ROWS_A_WORKER = 4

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
    progress: Callable[[str], None] = formatting.log

    def __post_init__(self) -> None:
        formatting.check_positive(self, "budget_s", "repeats", "timeout_s", "jobs")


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
            with settings.using(store):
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
    """The workers of a round compile side by side, and then have the GPU to themselves in turn.

    Meanwhile the next round traces and lowers, unless that would disturb the wall clock.
    """
    rounds = _rounds(rows, max(threads(how.jobs) // 2, 1))
    start, done = time.monotonic(), 0
    with contextlib.ExitStack() as stack:

        @functools.cache
        def workers(i: int) -> list[tuple[Supervisor, list[_Contest]]]:
            started = []
            for share in rounds[i]:
                pooled = share[0].by_wall_clock or how.timer is not device_time
                session = Supervisor(report.device, how.timer, how.timeout_s, how.jobs, deadline, pooled)
                started.append(
                    (stack.enter_context(session), _announce(session, share, report.device, store))
                )
                session.ahead("lower")
            return started

        for i, shares in enumerate(rounds):
            for session, _ in workers(i):
                session.ahead("compile", "warm_up")
            following = workers(i + 1) if i + 1 < len(rounds) else []
            wall = any(share[0].by_wall_clock for share in shares)
            failed = {x: _failed_ahead(x, contests, how) for x, contests in workers(i) + following * wall}
            # A worker that has failed may well fail again, so it goes last.
            for session, contests in sorted(workers(i), key=lambda worker: failed[worker[0]]):
                for contest in contests:
                    _decide(session, contest, how)
                session.close()
            done, now = done + sum(map(len, shares)), time.monotonic()
            left = min((now - start) / done * (len(rows) - done), max(deadline - now, 0))
            how.progress(f"[{done}/{len(rows)}, about {left:.0f} s left]")


def _rounds(rows: Sequence[Row], workers: int) -> list[Sequence[Sequence[Row]]]:
    """For each round, each worker's rows. Those share a clock, and a model has a worker to itself."""
    shares: list[Sequence[Row]] = [[row] for row in rows if row.interface == "model"]
    for by_wall_clock in (False, True):
        alike = [row for row in rows if row.by_wall_clock == by_wall_clock and row.interface != "model"]
        for batch in itertools.batched(alike, workers * ROWS_A_WORKER):
            count = min(workers, math.ceil(len(batch) / 2))
            shares += [batch[i::count] for i in range(count)]
    return list(itertools.batched(shares, workers))


def _failed_ahead(session: Supervisor, contests: Sequence[_Contest], how: Options) -> bool:
    if why := session.settle():
        how.progress(f"Compiling {', '.join(row.name for row, *_ in contests)} failed, as {why}.")
    return bool(why)


def _decide(session: Supervisor, contest: _Contest, how: Options) -> None:
    row, case, labels = contest
    try:
        if case:
            row.outcomes, row.problem = _contest(session, case, labels, row.ours, how.repeats), None
    except NoReference as error:
        row.problem = str(error)
    how.finished(row)
    how.progress(f"{row.name}: {row.verdict}")


def _announce(session: Supervisor, rows: Sequence[Row], device: Device, store: Store) -> list[_Contest]:
    contests: list[_Contest] = []
    for row in rows:
        try:
            case, labels = row.case(device, store)
        except Exception as error:  # One workload's fault does not end the run.
            row.problem = f"it cannot be traced: {formatting.one_line(error)}"
            contests.append((row, None, []))
        else:
            session.expect(case, labels)
            contests.append((row, case, labels))
    return contests


def _contest(
    session: Supervisor, case: Case, labels: Sequence[str], ours: Sequence[str], repeats: int
) -> dict[str, Outcome]:
    """A wrong result of ours gets no time. A peer that is less accurate than our contract still counts."""
    try:
        outcomes = {label: session.check(case, label) for label in labels}
        sound = {name: x for name, x in outcomes.items() if not x.error and not (x.wrong and name in ours)}
        return outcomes | session.race(case, sound, repeats)
    finally:
        session.forget(case)
