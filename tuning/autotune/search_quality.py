"""How close the seeds and the guided search come to the best of an exhaustive one."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from pallas_spec import store
from pallas_spec.tuning import formatting
from pallas_spec.tuning.autotune.search import XLA
from pallas_spec.tuning.autotune.tuner import FINAL_REPEATS, KEY_SECONDS, KeyResult, TuneOptions, Tuner, timed
from pallas_spec.tuning.discovery import find_tasks
from pallas_spec.tuning.measure.supervisor import NoReference, Supervisor, device_for
from pallas_spec.workload import Workload

TRIALS = 12
SHAPES = 20


@dataclasses.dataclass(frozen=True)
class Finding:
    """`first` and `guided` are times over the best's. `unseeded` is the trials that random order needs."""

    key: str
    configs: int
    first: float
    guided: float
    trials: int
    seconds: float
    trials_to_result: int
    unseeded: float


class Study(tuple[Finding, ...]):
    """The findings, one for each key. Print it for a table, with the targets."""

    def mean(self, field: str) -> float:
        return statistics.geometric_mean(getattr(finding, field) for finding in self)

    def __repr__(self) -> str:
        if not self:
            return "No key could be studied."
        header = ("Key", "Configs", "First seed", "Guided", "Trials", "Seconds", "Found at", "Unseeded")
        cells = [[f"{x:.3f}" if isinstance(x, float) else x for x in vars(row).values()] for row in self]
        targets = [
            ("First seed over the best", self.mean("first"), 1.05),
            ("Guided search over the best", self.mean("guided"), 1.02),
            ("Seconds for the slowest key", max(x.seconds for x in self), KEY_SECONDS),
            ("Trials over unseeded search's", self.mean("trials_to_result") / self.mean("unseeded"), 0.1),
        ]
        verdicts = [(what, f"{x:.3f}", most, "met" if x <= most else "missed") for what, x, most in targets]
        summary = formatting.table((f"Over {len(self)} keys", "Measured", "At most", "Target"), verdicts)
        return f"{formatting.table(header, cells)}\n\n{summary}"


def study(workloads: Sequence[Workload | Callable[[], object]], **options: Any) -> Study:
    """Searches each key from the cost model's seeds alone, and then exhaustively. Nothing is stored."""
    how = TuneOptions(**options)
    device, findings = device_for(how.timer), []
    tasks, deadline = find_tasks(device, workloads), time.monotonic() + (how.budget_s or math.inf)
    with Supervisor(device, how) as supervisor:
        tuner = Tuner(supervisor, store.EMPTY.path, how, stored_seeds=False)
        try:
            for i, task in enumerate(tasks):
                if time.monotonic() > deadline:
                    break
                how.progress(f"[{i + 1}/{len(tasks)}, {len(task.space.all)} configs] {task.key}")
                result = KeyResult(task, task.space.seeds[0])
                try:
                    findings.append(_examine(tuner, result))
                except (NoReference, LookupError) as error:
                    how.progress(f"left out: {error}")
                supervisor.forget(tuner.case(task))
        except KeyboardInterrupt:
            how.progress("Interrupted.")
    return Study(findings)


def _examine(tuner: Tuner, result: KeyResult) -> Finding:

    tuner.search(result, "guided", time.monotonic() + KEY_SECONDS, TRIALS)
    order, seconds = [entry for entry in result.trials if entry != XLA], result.search_seconds
    if result.default not in (guided := timed(result.trials)):
        raise LookupError("the first seed was rejected")
    found = min((entry for entry in guided if entry != XLA), key=guided.__getitem__)
    tuner.search(result, "exhaustive", math.inf)
    every = timed(result.trials)
    every.pop(XLA, None)
    # The least of many noisy times is too low, so the ratios come from a second, interleaved timing.
    entries = [result.default, found, *sorted(every, key=every.__getitem__)[:3]]
    times = timed(tuner.measure(result, list(dict.fromkeys(entries)), FINAL_REPEATS))
    if not {result.default, found} <= times.keys():
        raise LookupError("a config failed its second check")
    best, configs = min(times.values()), len(result.task.space.all)
    as_good = sum(t <= every[found] for t in every.values())
    return Finding(
        key=result.task.key,
        configs=configs,
        first=times[result.default] / best,
        guided=times[found] / best,
        trials=len(order),
        seconds=seconds,
        trials_to_result=order.index(found) + 1,
        unseeded=(configs + 1) / (as_good + 1),  # The expected place of the first in a random order.
    )
