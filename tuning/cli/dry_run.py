"""What can be said of a model's calls without measuring: `--dry_run` and `--check`."""

import collections
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pallas_spec.dispatch.selection import obstacle
from pallas_spec.op import Config, Kernel, Problem
from pallas_spec.store import Store
from pallas_spec.tuning import formatting
from pallas_spec.tuning.autotune import search
from pallas_spec.tuning.autotune.tuner import choice_for, seeds_for
from pallas_spec.tuning.discovery import Task


def untuned(tasks: Sequence[Task], store: Store) -> list[Task]:
    return [task for task in tasks if not choice_for(task.problem, store).tuned]


def describe(task: Task, store: Store, extra: Sequence[Mapping[str, Any]], every: bool = False) -> str:
    """The seeds in order, and why other configs are illegal: `every` one, or one of each kind."""
    problem, now = task.problem, choice_for(task.problem, store)
    seeds: list[tuple[Any, ...]] = []
    blocks = []
    for entry, origin in seeds_for(task, store, extra).items():
        kernel = task.space.kernel(entry)
        cost = kernel.cost(problem, entry.config) if kernel else 0
        seeds.append((len(seeds) + 1, search.name(entry), formatting.micros(cost or None), origin))
        if kernel and (descs := kernel.blocks(problem, entry.config)):
            blocks.append(f"blocks of {len(seeds)}: " + ", ".join(f"{name} {x}" for name, x in descs.items()))
    lines = [
        f"now: {search.name(now.entry)} ({now.source or now.reason})",
        *formatting.table(("Seed", "Config", "Estimated µs", "From"), seeds).splitlines(),
        *blocks,
    ]
    for kernel in problem.op.kernels:
        why = obstacle(kernel, problem)
        lines += [f"{kernel.name}: unused, because {why}"] if why else _illegal(kernel, problem, every)
    return "\n    ".join([f"{task.count} x {formatting.one_line(task.key)}", *lines])


def _illegal(kernel: Kernel, problem: Problem, every: bool) -> list[str]:
    configs, kinds = kernel.configs(problem), collections.defaultdict[Any, list[tuple[Config, str]]](list)
    for config in configs:
        if why := kernel.illegal(problem, config):
            kinds[config if every else re.sub(r"\d[\d,.]*", "#", why)].append((config, why))
    lines = [f"{kernel.name}: {len(kernel.ranked(problem))} of {len(configs)} configs are legal"]
    for (config, why), *more in kinds.values():
        lines.append(
            f"  not {config}: {formatting.one_line(why)}" + f" (and {len(more)} like it)" * bool(more)
        )
    return lines
