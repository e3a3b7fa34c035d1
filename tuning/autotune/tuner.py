"""Tunes every kernel call of a function, and stores the winners."""

import contextlib
import dataclasses
import functools
import math
import random
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pallas_spec import settings, store
from pallas_spec.dispatch.selection import Choice, choose
from pallas_spec.op import Problem
from pallas_spec.store import Entry, Store
from pallas_spec.tuning import formatting
from pallas_spec.tuning.autotune import search
from pallas_spec.tuning.autotune.checkpoint import Checkpoint
from pallas_spec.tuning.autotune.search import STRATEGIES, XLA
from pallas_spec.tuning.discovery import Task, call_op, find_tasks
from pallas_spec.tuning.measure.inputs import case_of
from pallas_spec.tuning.measure.runner import Outcome
from pallas_spec.tuning.measure.supervisor import MeasureOptions, NoReference, Supervisor, device_for

KEY_SECONDS, RUN_SECONDS = 20, 300  # The default budget for each key, and the most for all.
FINALISTS = 3
TRIAL_REPEATS, FINAL_REPEATS = 3, 15
NOISE = 0.01  # The default stays unless it is slower than the best by more than this.
UNFINISHED = "out of time"
KEYS_A_BATCH = 8  # Keys whose defaults are compiled together.


@dataclasses.dataclass(frozen=True, kw_only=True)
class TuneOptions(MeasureOptions):
    """How to tune.

    With no `budget_s`, a guided search takes 20 s for each key and about 300 in all, but tries every seed.

    Attributes:
      search: "guided", "exhaustive" or "random".
      max_trials: The most configs to try for one key.
      seeds: Configs to try too, on each key where they are legal. Fields may be left out.
      retune: Whether to tune keys again that have an entry.
    """

    search: str = "guided"
    max_trials: int | None = None
    seeds: Sequence[Mapping[str, Any]] = ()
    retune: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "search", formatting.chosen(self.search, STRATEGIES, "search"))
        super().__post_init__()


@dataclasses.dataclass
class KeyResult:
    """The tuning of one key. `trials` are in the order tried, and `final` holds the re-timed best few."""

    task: Task
    default: Entry
    status: str = UNFINISHED
    winner: Entry | None = None
    trials: dict[Entry, Outcome] = dataclasses.field(default_factory=dict)
    final: dict[Entry, Outcome] = dataclasses.field(default_factory=dict)
    search_seconds: float = 0

    def seconds(self, entry: Entry | None) -> float | None:
        outcome = self.final.get(entry) or self.trials.get(entry) if entry else None
        return outcome.seconds if outcome else None

    @property
    def wrong(self) -> int:
        """How many candidates were rejected for their results."""
        return sum(bool(outcome.wrong) for outcome in {**self.trials, **self.final}.values())

    @property
    def configs_tried(self) -> int:
        return len(self.trials.keys() - {XLA})


class TuneReport(tuple[KeyResult, ...]):
    """The results, one for each key. Print it for a table."""

    def __repr__(self) -> str:
        header = ("Key", "Calls", "Default µs", "Tuned µs", "XLA µs", "Of peak", "Trials", "Choice")
        return formatting.table(header, map(_row, self)) if self else "No pallas_spec kernel calls to tune."


def _row(result: KeyResult) -> tuple[object, ...]:
    task, winner = result.task, result.winner
    times = [result.seconds(entry) for entry in (result.default, winner, XLA)]
    if winner and not result.trials:
        times = [winner.seconds(name) for name in ("default_us", "us", "xla_us")]
    share = task.floor / times[1] if times[1] else math.inf
    peak = f"{'' if task.dense else '≤'}{share:.0%}" if share <= 1 else "-"
    choice = [search.name(winner)] if winner else []
    if result.wrong:
        choice.append(f"({result.wrong} gave WRONG results)")
    if result.status != "tuned":
        choice.append(f"({result.status})")
    return task.key, task.count, *map(formatting.micros, times), peak, result.configs_tried, " ".join(choice)


def tune(subject: Any, *args: Any, **options: Any) -> TuneReport:
    """Tunes the kernel calls in `subject(*args)` without running it, and stores each winner.

    Arrays may be given as `jax.ShapeDtypeStruct`s. `subject` may also be a `Workload`, or a list of them.
    The keywords are those of `TuneOptions`. Keys that have an entry are skipped, so a second run resumes.
    """
    how = TuneOptions(**options)
    path = store.check_writable(how.store or settings.current().store.path)
    device = device_for(how.timer)
    with settings.using(Store.read(path)):
        tasks = find_tasks(device, subject, *args)
    try:
        with Supervisor(device, how) as supervisor:
            return Tuner(supervisor, path, how).run(tasks)
    finally:
        if path == store.default_path():
            settings.reload_store()


def choice_for(problem: Problem, user_store: Store, config: Mapping[str, Any] | None = None) -> Choice:
    return choose(problem, config, settings.Settings("auto", problem.device, user_store))


def seeds_for(task: Task, user_store: Store, extra: Sequence[Mapping[str, Any]]) -> dict[Entry, str]:
    """Returns the candidates that the search starts from, each with where it comes from."""
    seeds = dict.fromkeys(task.space.seeds, "cost model")
    for config in extra:
        with contextlib.suppress(ValueError):
            choice = choice_for(task.problem, user_store, config)
            seeds.setdefault(choice.entry, "given")
    for source in (user_store, store.shipped()):
        own = [source.entries[task.key]] if task.key in source.entries else []
        for entry in [e for e in (*own, *source.nearest(task.key)) if task.space.kernel(e)][:2]:
            seeds.setdefault(entry.with_details(), "stored")
    return seeds


def check_seeds(tasks: Sequence[Task], extra: Sequence[Mapping[str, Any]]) -> None:
    """Raises ValueError if a given seed config suits no key."""
    for config in extra:
        objections = []
        for task in tasks:
            try:
                choice_for(task.problem, store.EMPTY, config)
            except ValueError as error:
                objections.append(error)
        if tasks and len(objections) == len(tasks):
            raise objections[0]


def timed(outcomes: Mapping[Entry, Outcome]) -> dict[Entry, float]:
    """Returns the seconds of the candidates that ran and were right."""
    return {entry: outcome.seconds for entry, outcome in outcomes.items() if outcome.seconds}


class Tuner:
    """One run over some keys."""

    def __init__(
        self, supervisor: Supervisor, path: Path, options: TuneOptions, stored_seeds: bool = True
    ) -> None:
        self.supervisor, self.path, self.options, self.stored_seeds = supervisor, path, options, stored_seeds
        self.store, self.checkpoint = Store.read(path), Checkpoint(path)
        self.results: dict[str, KeyResult] = {}
        self.case = functools.cache(lambda task: case_of(task.problem, options.random_seed))

    def run(self, tasks: Sequence[Task]) -> TuneReport:
        check_seeds(tasks, self.options.seeds)
        todo = self._add_tasks(tasks)
        try:
            self._tune_all(todo)
        finally:
            unfinished = lambda result: result.trials if result.status == UNFINISHED else {}
            self.checkpoint.save({result.task.problem.key: unfinished(result) for result in todo})
        return TuneReport(self.results.values())

    def _add_tasks(self, tasks: Sequence[Task]) -> list[KeyResult]:
        """Starts a result for each new key, and returns those that need tuning."""
        todo = []
        for task in (task for task in tasks if task.key not in self.results):
            default, now = (choice_for(task.problem, source) for source in (store.EMPTY, self.store))
            result = self.results[task.key] = KeyResult(task, default.entry)
            source = self.store if now.source == str(self.path) else store.shipped()
            if now.tuned and task.key in source.entries and not self.options.retune:
                result.status, result.winner = "already tuned", source.entries[task.key]
            else:
                saved = self.checkpoint.load(task.problem.key).items()
                result.trials = {entry: x for entry, x in saved if entry == XLA or task.space.kernel(entry)}
                todo.append(result)
        return todo

    def _inner_tasks(self, result: KeyResult) -> list[Task]:
        """Finds the calls of other ops that the winner makes, whose shapes may depend on its config."""
        problem = result.task.problem
        if result.winner in (result.default, XLA):
            return []
        with settings.using(Store.read(self.path)):
            found = find_tasks(problem.device, functools.partial(call_op, problem), *problem.operands)
        return [Task(task.problem, task.count * result.task.count) for task in found]

    def _tune_all(self, todo: list[KeyResult]) -> None:
        """Tunes each key in a share of the time left: half is split evenly, half by what its calls cost."""
        guided = self.options.search == "guided"
        budget = self.options.budget_s or (min(KEY_SECONDS * len(todo), RUN_SECONDS) if guided else math.inf)
        start = time.monotonic()
        deadline = start + budget
        weight = lambda r: r.task.count * (r.seconds(r.default) or 2 * r.task.floor)
        todo.sort(key=weight, reverse=True)
        if len(todo) > 1:
            self._time_defaults(todo, start + budget / 3)
            todo.sort(key=weight, reverse=True)
        begun = time.monotonic()
        for i, result in enumerate(todo):
            now, rest = time.monotonic(), todo[i:]
            if i and now > deadline and self.options.budget_s:
                break
            left = min(max(deadline - now, 0), (now - begun) / i * len(rest) if i else math.inf)
            about = f", about {left:.0f} s left" if left < math.inf else ""
            self.options.progress(f"[{i + 1}/{len(todo)}{about}] {result.task.key}")
            least = 0 if self.options.budget_s else 1  # Enough to start on the seeds.
            share = (1 / len(rest) + weight(result) / sum(map(weight, rest))) / 2
            until = now + max((deadline - now) * share, least)
            try:
                self.search(result, self.options.search, until, self.options.max_trials)
                self.pick_winner(result)
            except NoReference as error:
                result.status = f"failed: {error}"
            self.supervisor.forget(self.case(result.task))
            if result.winner:
                self.store = store.update(self.path, {result.task.key: result.winner})
                todo += (more := self._add_tasks(self._inner_tasks(result)))
                deadline += 0 if self.options.budget_s else KEY_SECONDS * len(more)
            else:
                self.options.progress(result.status)

    def _time_defaults(self, todo: Sequence[KeyResult], deadline: float) -> None:
        """Times the defaults, to learn where the model's time goes."""
        self.options.progress(f"Timing the defaults of {len(todo)} keys")
        for i, result in enumerate(todo):
            if time.monotonic() > deadline:
                return
            for later in todo[i : i + KEYS_A_BATCH] if i % KEYS_A_BATCH == 0 else ():
                self.supervisor.enqueue(self.case(later.task), [] if later.trials else [later.default])
            with contextlib.suppress(NoReference):  # The search will meet it again, and report it.
                self._try(result, result.default)

    def search(
        self, result: KeyResult, strategy: str, deadline: float, max_trials: int | None = None
    ) -> None:
        """Tries the default and XLA, and then the strategy's candidates while there is time."""
        start, task = time.monotonic(), result.task
        seeds = [*seeds_for(task, self.store, self.options.seeds)] if self.stored_seeds else task.space.seeds
        times = {entry: outcome.seconds for entry, outcome in result.trials.items()}
        rng = random.Random(f"{self.options.random_seed} {task.key}")
        always = [result.default, task.space.seeds[0] if result.default == XLA else XLA]
        for batch in STRATEGIES[strategy](task.space, seeds, times, rng):
            fresh = [entry for entry in dict.fromkeys([*always, *batch]) if entry not in times]
            room = len(fresh) if max_trials is None else max_trials - result.configs_tried + (XLA in fresh)
            room = room if time.monotonic() < deadline else 0
            wanted = [entry for i, entry in enumerate(fresh) if entry in always or i < room]
            self.supervisor.enqueue(self.case(result.task), wanted)
            for entry in wanted:  # Compiling is most of the cost, so a batch that is compiled is also run.
                times[entry] = self._try(result, entry).seconds
            if len(wanted) < len(fresh):
                break
        result.search_seconds += time.monotonic() - start

    def _try(self, result: KeyResult, entry: Entry) -> Outcome:
        if entry not in result.trials:
            result.trials[entry] = self.measure(result, [entry], TRIAL_REPEATS)[entry]
        return result.trials[entry]

    def measure(self, result: KeyResult, entries: Sequence[Entry], repeats: int) -> dict[Entry, Outcome]:
        case = self.case(result.task)
        self.supervisor.enqueue(case, entries)
        outcomes = {entry: self.supervisor.check(case, entry) for entry in entries}
        right = {entry: x for entry, x in outcomes.items() if not (x.error or x.wrong)}
        outcomes.update(self.supervisor.time_interleaved(case, right, repeats))
        for entry, outcome in outcomes.items():
            if why := outcome.error or (outcome.wrong and f"WRONG RESULT: {outcome.wrong}"):
                op = result.task.problem.op.name
                self.options.progress(f"rejected {search.name(entry)} for {op}: {why}")
        return outcomes

    def pick_winner(self, result: KeyResult) -> None:
        """Checks the best few a second time, and times them against each other, the default and XLA."""
        tried = timed(result.trials)
        best = sorted(tried.keys() - {XLA}, key=lambda entry: (tried[entry], search.name(entry)))[:FINALISTS]
        finalists = [entry for entry in dict.fromkeys([result.default, *best, XLA]) if entry in tried]
        result.final = self.measure(result, finalists, FINAL_REPEATS)
        times = timed(result.final)
        kernels = [outcome for entry, outcome in {**result.trials, **result.final}.items() if entry != XLA]
        if not times or not any(outcome.seconds or outcome.wrong for outcome in kernels):
            # The machine may be at fault, and an entry for XLA would outlast the fault.
            why = next((outcome.error for outcome in kernels if outcome.error), "all were wrong")
            result.status = f"failed: no kernel ran: {why}"
            return
        winner = min(times, key=lambda entry: times[entry] * (1 - NOISE * (entry == result.default)))
        named = {"us": winner, "default_us": result.default, "xla_us": XLA}
        details = {name: round(times[entry] * 1e6, 2) for name, entry in named.items() if entry in times}
        result.winner, result.status = winner.with_details(**details), "tuned"
