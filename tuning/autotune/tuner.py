"""Tunes every kernel call of a function, and stores the winners."""

import contextlib
import dataclasses
import functools
import math
import os
import random
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pallas_spec import settings, store
from pallas_spec.dispatch.launch import Launch
from pallas_spec.dispatch.selection import Choice, choose
from pallas_spec.op import Problem
from pallas_spec.store import Entry, Store
from pallas_spec.tuning import formatting
from pallas_spec.tuning.autotune import search
from pallas_spec.tuning.autotune.checkpoint import Checkpoint
from pallas_spec.tuning.autotune.search import STRATEGIES, XLA, Space
from pallas_spec.tuning.discovery import Task, call_op, find_tasks, random_operands, sampled
from pallas_spec.tuning.measure.runner import Case, Outcome, Program
from pallas_spec.tuning.measure.supervisor import NoReference, Supervisor, device_for
from pallas_spec.tuning.measure.timer import Timer, device_time

KEY_SECONDS, RUN_SECONDS = 20, 300  # The default budget for each key, and the most for all.
FINALISTS = 3
TRIAL_REPEATS, FINAL_REPEATS = 3, 15
NOISE = 0.01  # The default stays unless it is slower than the best by more than this.
UNFINISHED = "out of time"
SURVEY_KEYS = 8  # Keys whose defaults are compiled together.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """How to tune.

    Attributes:
      store: The file to write. By default, the store in force.
      budget_s: Seconds for the whole run. By default a guided search takes 20 for each key and about
        300 in all, but tries the seeds of every key.
      search: "guided", "exhaustive" or "random".
      max_trials: The most configs to try for one key.
      seeds: Configs to try too, on each key where they are legal. Fields may be left out.
      random_seed: For the inputs and the random search.
      retune: Whether to tune keys again that have an entry.
      timeout_s: How long one candidate may run before it counts as hung.
      jobs: Compiler threads.
      timer: `timer(run)` returns seconds. It is called in the worker process.
      progress: Takes a line of text now and then.
    """

    store: str | os.PathLike[str] | None = None
    budget_s: float | None = None
    search: str = "guided"
    max_trials: int | None = None
    seeds: Sequence[Mapping[str, Any]] = ()
    random_seed: int = 0
    retune: bool = False
    timeout_s: float = 20
    jobs: int | None = None
    timer: Timer = device_time
    progress: Callable[[str], None] = formatting.log

    def __post_init__(self) -> None:
        object.__setattr__(self, "search", formatting.chosen(self.search, STRATEGIES, "search"))
        formatting.check_positive(self, "budget_s", "max_trials", "timeout_s", "jobs")


@dataclasses.dataclass
class Result:
    """What became of one key. `trials` are in the order tried, and `final` holds the re-timed best few."""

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


class Report(tuple[Result, ...]):
    """The results, one for each key. Print it for a table."""

    def __repr__(self) -> str:
        header = ("Key", "Calls", "Default µs", "Tuned µs", "XLA µs", "Of peak", "Trials", "Choice")
        return formatting.table(header, map(_row, self)) if self else "No pallas_spec kernel calls to tune."


def _row(result: Result) -> tuple[Any, ...]:
    task, winner = result.task, result.winner
    times = [result.seconds(entry) for entry in (result.default, winner, XLA)]
    if winner and not result.trials:
        times = [winner.seconds(name) for name in ("default_us", "us", "xla_us")]
    share = task.floor / times[1] if times[1] else math.inf
    peak = f"{'' if task.dense else '≤'}{share:.0%}" if share <= 1 else "-"
    choice = [search.name(winner)] if winner else []
    choice += [f"({result.wrong} gave WRONG results)"] * bool(result.wrong)
    status = [] if result.status == "tuned" else [f"({result.status})"]
    return (
        task.key,
        task.count,
        *map(formatting.micros, times),
        peak,
        result.configs_tried,
        " ".join(choice + status),
    )


def tune(subject: Any, *args: Any, **options: Any) -> Report:
    """Tunes the kernel calls in `subject(*args)` without running it, and stores each winner.

    Arrays may be given as `jax.ShapeDtypeStruct`s. `subject` may also be a `Workload`, or a list of them.
    The keywords are those of `Options`. Keys that have an entry are skipped, so a second run resumes.
    """
    how = Options(**options)
    path = store.check_writable(how.store or settings.current().store.path)
    device = device_for(how.timer)
    with settings.using(Store.read(path)):
        tasks = find_tasks(device, subject, *args)
    try:
        with Supervisor(device, how.timer, how.timeout_s, how.jobs) as session:
            return Tuner(session, path, how).run(tasks)
    finally:
        if path == store.default_path():
            settings.reload_store()


def choice_for(problem: Problem, user_store: Store, config: Mapping[str, Any] | None = None) -> Choice:
    return choose(problem, config, settings.Settings("auto", problem.device, user_store))


def seeds_for(task: Task, user_store: Store, extra: Sequence[Mapping[str, Any]]) -> dict[Entry, str]:
    """Where the search starts, and where each of these comes from."""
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
    """A given seed that suits no key is a mistake."""
    for config in extra:
        objections = []
        for task in tasks:
            try:
                choice_for(task.problem, store.EMPTY, config)
            except ValueError as error:
                objections.append(error)
        if tasks and len(objections) == len(tasks):
            raise objections[0]


def case_of(problem: Problem, seed: int) -> Case:
    """The problem on random operands. Its labels are candidates."""
    problem = dataclasses.replace(problem)  # Without what it has cached, which is tied to this process.
    return Case(
        name=problem.key,
        inputs=functools.partial(random_operands, problem, seed),
        finish=functools.partial(sampled, problem, seed),
        program=functools.partial(_program, problem),
        reference=XLA,
        tile=problem.op.gradient_tile(problem),
    )


def _program(problem: Problem, entry: Entry) -> Program:
    launch = Launch(problem, Choice(Space(problem).kernel(entry), "it is being tuned", entry.config))
    return Program(
        lambda *operands: problem.op.checked(launch(*operands)),
        "xla" if entry == XLA else "auto",
        store.EMPTY.path,
    )


class Tuner:
    """One run over some keys."""

    def __init__(self, session: Supervisor, path: Path, options: Options, stored_seeds: bool = True) -> None:
        self.session, self.path, self.options, self.stored_seeds = session, path, options, stored_seeds
        self.store, self.journal = Store.read(path), Checkpoint(path)
        self.results: dict[str, Result] = {}
        self._cases: dict[str, Case] = {}

    def case(self, result: Result) -> Case:
        if result.task.key not in self._cases:
            self._cases[result.task.key] = case_of(result.task.problem, self.options.random_seed)
        return self._cases[result.task.key]

    def run(self, tasks: Sequence[Task]) -> Report:
        check_seeds(tasks, self.options.seeds)
        todo = self._admit(tasks)
        try:
            self._spend(todo)
        finally:
            unfinished = lambda result: result.trials if result.status == UNFINISHED else {}
            self.journal.keep({result.task.problem.key: unfinished(result) for result in todo})
        return Report(self.results.values())

    def _admit(self, tasks: Sequence[Task]) -> list[Result]:
        """Starts a result for each new key, and returns those that need tuning."""
        todo = []
        for task in (task for task in tasks if task.key not in self.results):
            default, now = (choice_for(task.problem, source) for source in (store.EMPTY, self.store))
            result = self.results[task.key] = Result(task, default.entry)
            if now.tuned and not self.options.retune:
                source = self.store if now.source == str(self.path) else store.shipped()
                result.status, result.winner = "already tuned", source.entries[task.key]
            else:
                recalled = self.journal.recall(task.problem.key).items()
                result.trials = {
                    entry: x for entry, x in recalled if entry == XLA or task.space.kernel(entry)
                }
                todo.append(result)
        return todo

    def _inner_tasks(self, result: Result) -> list[Task]:
        """A kernel may call other ops, at shapes that depend on its config."""
        problem = result.task.problem
        if result.winner in (result.default, XLA):
            return []
        with settings.using(Store.read(self.path)):
            found = find_tasks(problem.device, functools.partial(call_op, problem), *problem.operands)
        return [Task(task.problem, task.count * result.task.count) for task in found]

    def _spend(self, todo: list[Result]) -> None:
        """Each key gets a share of the time left. Half is split evenly, and half by what its calls cost."""
        guided = self.options.search == "guided"
        budget = self.options.budget_s or (min(KEY_SECONDS * len(todo), RUN_SECONDS) if guided else math.inf)
        start = time.monotonic()
        deadline = start + budget
        weight = lambda r: r.task.count * (r.seconds(r.default) or 2 * r.task.floor)
        todo.sort(key=weight, reverse=True)
        if len(todo) > 1:
            self._survey(todo, start + budget / 3)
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
            try:
                self.search(
                    result,
                    self.options.search,
                    now + max((deadline - now) * share, least),
                    self.options.max_trials,
                )
                self.decide(result)
            except NoReference as error:
                result.status = f"failed: {error}"
            self.session.forget(self.case(result))
            if result.winner:
                self.store = store.update(self.path, {result.task.key: result.winner})
                todo += (more := self._admit(self._inner_tasks(result)))
                deadline += 0 if self.options.budget_s else KEY_SECONDS * len(more)
            else:
                self.options.progress(result.status)

    def _survey(self, todo: Sequence[Result], deadline: float) -> None:
        """Times the defaults, to learn where the model's time goes."""
        self.options.progress(f"Timing the defaults of {len(todo)} keys")
        for i, result in enumerate(todo):
            if time.monotonic() > deadline:
                return
            for later in todo[i : i + SURVEY_KEYS] if i % SURVEY_KEYS == 0 else ():
                self.session.expect(self.case(later), [] if later.trials else [later.default])
            with contextlib.suppress(NoReference):  # The search will meet it again, and report it.
                self._try(result, result.default)

    def search(self, result: Result, strategy: str, deadline: float, max_trials: int | None = None) -> None:
        """The default and XLA are always tried, and the rest while there is time."""
        start, task = time.monotonic(), result.task
        seeds = list(
            seeds_for(task, self.store, self.options.seeds) if self.stored_seeds else task.space.seeds
        )
        times = {entry: outcome.seconds for entry, outcome in result.trials.items()}
        rng = random.Random(f"{self.options.random_seed} {task.key}")
        always = [result.default, task.space.seeds[0] if result.default == XLA else XLA]
        for batch in STRATEGIES[strategy](task.space, seeds, times, rng):
            fresh = [entry for entry in dict.fromkeys([*always, *batch]) if entry not in times]
            room = len(fresh) if max_trials is None else max_trials - result.configs_tried + (XLA in fresh)
            room = room if time.monotonic() < deadline else 0
            wanted = [entry for i, entry in enumerate(fresh) if entry in always or i < room]
            self.session.expect(self.case(result), wanted)
            for entry in wanted:  # Compiling is most of the cost, so a batch that is compiled is also run.
                times[entry] = self._try(result, entry).seconds
            if len(wanted) < len(fresh):
                break
        result.search_seconds += time.monotonic() - start

    def _try(self, result: Result, entry: Entry) -> Outcome:
        if entry not in result.trials:
            result.trials[entry] = self.measure(result, [entry], TRIAL_REPEATS)[entry]
        return result.trials[entry]

    def measure(self, result: Result, entries: Sequence[Entry], repeats: int) -> dict[Entry, Outcome]:
        case = self.case(result)
        self.session.expect(case, entries)
        outcomes = {entry: self.session.check(case, entry) for entry in entries}
        right = {
            entry: outcome for entry, outcome in outcomes.items() if not (outcome.error or outcome.wrong)
        }
        outcomes.update(self.session.race(case, right, repeats))
        for entry, outcome in outcomes.items():
            if why := outcome.error or (outcome.wrong and f"WRONG RESULT: {outcome.wrong}"):
                self.options.progress(
                    f"rejected {search.name(entry)} for {result.task.problem.op.name}: {why}"
                )
        return outcomes

    def decide(self, result: Result) -> None:
        """Checks the best few a second time, and times them against each other, the default and XLA."""
        timed = {entry: outcome.seconds for entry, outcome in result.trials.items() if outcome.seconds}
        best = sorted(timed.keys() - {XLA}, key=lambda entry: (timed[entry], search.name(entry)))[:FINALISTS]
        finalists = [entry for entry in dict.fromkeys([result.default, *best, XLA]) if entry in timed]
        result.final = self.measure(result, finalists, FINAL_REPEATS)
        times = {entry: outcome.seconds for entry, outcome in result.final.items() if outcome.seconds}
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
