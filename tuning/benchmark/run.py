"""Checks and times workloads beside their peers and the ceilings of the GPU."""

import contextlib
import dataclasses
import functools
import itertools
import math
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
from pallas_spec.tuning.measure.runner import Case
from pallas_spec.tuning.measure.supervisor import (
    MeasureOptions,
    NoReference,
    OutOfTime,
    Supervisor,
    device_for,
)
from pallas_spec.tuning.measure.timer import device_time
from pallas_spec.workload import Workload

ROWS_A_WORKER = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class BenchOptions(MeasureOptions):
    """How to benchmark. Rows that `budget_s` does not reach are listed as out of time.

    Attributes:
      repeats: Rounds of timing, of which the median counts.
      calls: Whether each kernel call of a model gets a row of its own too.
      finished: Called with each row, the ceilings' too, as soon as it is measured.
    """

    repeats: int = 9
    calls: bool = True
    finished: Callable[[Row], None] = lambda row: None


def bench(subjects: Sequence[Workload | Row], **options: Any) -> Report:
    """Measures each workload or row, in order. The keywords are those of `BenchOptions`.

    After Ctrl-C, the report holds what was measured until then.
    """
    how, start = BenchOptions(**options), time.monotonic()
    store = Store.read(how.store or settings.current().store.path)
    device = device_for(how.timer)
    rows = [x if isinstance(x, Row) else Row(op="workload", workload=x) for x in subjects]
    timer, probes = getattr(how.timer, "__name__", type(how.timer).__name__), ceiling_rows(device)
    report = Report(device, str(store.path), timer, rows, probes)
    deadline = start + (how.budget_s or math.inf)
    try:
        _measure(device, store, how, [*probes, *rows], deadline)
        models = [row.workload for row in rows if row.interface == "model" and not row.problem]
        if models and how.calls:
            with settings.using(store):
                calls = [call_row(task, how.random_seed) for task in find_tasks(device, models)]
            report.rows = [*rows, *calls]
            _measure(device, store, how, calls, deadline)
    except OutOfTime:
        how.progress("The time budget is spent.")
    except KeyboardInterrupt:
        report.interrupted = True
    report.seconds = time.monotonic() - start
    return report


class _RowWorker(Supervisor):
    """A worker process with its share of the rows."""

    def __init__(self, rows: Sequence[Row], device: Device, store: Store, how: BenchOptions, deadline: float):
        super().__init__(device, how, deadline, pooled=rows[0].by_wall_clock or how.timer is not device_time)
        self.rows, self.how = rows, how
        self.cases: dict[int, tuple[Case, list[str]]] = {}  # By position, of the rows that can be traced.
        for i, row in enumerate(rows):
            try:
                self.cases[i] = row.case(device, store)
            except Exception as error:  # One workload's fault does not end the run.
                row.problem = f"it cannot be traced: {formatting.one_line(error)}"
            else:
                self.enqueue(*self.cases[i])

    def failed_to_compile(self) -> bool:
        if why := self.wait_for_background():
            self.how.progress(f"Compiling {', '.join(row.name for row in self.rows)} failed, as {why}.")
        return bool(why)

    def measure(self) -> None:
        for i, row in enumerate(self.rows):
            if i in self.cases:
                self._measure_row(row, *self.cases[i])
            self.how.finished(row)
            self.how.progress(f"{row.name}: {row.verdict}")
        self.close()

    def _measure_row(self, row: Row, case: Case, labels: Sequence[str]) -> None:
        """Checks and times the row. A wrong result of ours gets no time, but an inaccurate peer does."""
        try:
            checked = {label: self.check(case, label) for label in labels}
            valid = {k: x for k, x in checked.items() if not (x.error or (x.wrong and k in row.ours))}
            row.outcomes, row.problem = checked | self.time_interleaved(case, valid, self.how.repeats), None
        except NoReference as error:
            row.problem = str(error)
        finally:
            self.forget(case)


def _measure(device: Device, store: Store, how: BenchOptions, rows: Sequence[Row], deadline: float) -> None:
    """Measures rows in rounds, whose workers compile side by side and then have the GPU in turn.

    Meanwhile the next round traces and lowers, unless that would disturb the wall clock.
    """
    rounds = _rounds(rows, max(how.threads // 2, 1))
    start, done = time.monotonic(), 0
    with contextlib.ExitStack() as stack:

        @functools.cache
        def workers(i: int) -> list[_RowWorker]:
            started = []
            for share in rounds[i] if i < len(rounds) else ():
                started.append(stack.enter_context(_RowWorker(share, device, store, how, deadline)))
                started[-1].start_in_background("lower")
            return started

        for i, shares in enumerate(rounds):
            for worker in workers(i):
                worker.start_in_background("compile", "warm_up")
            following = workers(i + 1)
            awaited = workers(i) + following if any(x[0].by_wall_clock for x in shares) else workers(i)
            failed = {worker: worker.failed_to_compile() for worker in awaited}
            for worker in sorted(workers(i), key=failed.__getitem__):  # One that failed may fail again.
                worker.measure()
            done, now = done + sum(map(len, shares)), time.monotonic()
            left = min((now - start) / done * (len(rows) - done), max(deadline - now, 0))
            how.progress(f"[{done}/{len(rows)}, about {left:.0f} s left]")


def _rounds(rows: Sequence[Row], workers: int) -> list[Sequence[Sequence[Row]]]:
    """Splits rows into rounds, and those among workers. Each worker has one clock, or one model."""
    shares: list[Sequence[Row]] = [[row] for row in rows if row.interface == "model"]
    for by_wall_clock in (False, True):
        alike = [row for row in rows if row.by_wall_clock == by_wall_clock and row.interface != "model"]
        for batch in itertools.batched(alike, workers * ROWS_A_WORKER):
            count = min(workers, math.ceil(len(batch) / 2))
            shares += [batch[i::count] for i in range(count)]
    return list(itertools.batched(shares, workers))
