"""Reports on a model's calls without measuring them: `--dry_run` and `--check`."""

import collections
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pallas_spec.device import Device
from pallas_spec.dispatch.selection import obstacle
from pallas_spec.op import Config, Kernel, Problem
from pallas_spec.store import Store
from pallas_spec.tuning import formatting
from pallas_spec.tuning.autotune import search
from pallas_spec.tuning.autotune.tuner import choice_for, seeds_for
from pallas_spec.tuning.discovery import Task


def check(tasks: Sequence[Task], store: Store, device: Device) -> bool:
    """Prints the keys that no store has, and returns whether all are tuned."""
    untuned = [(task.key, task.count) for task in tasks if not choice_for(task.problem, store).tuned]
    if untuned:
        print(formatting.table(("Untuned key", "Calls"), untuned))
    tuned = len(tasks) - len(untuned)
    formatting.log(f"{tuned} of {len(tasks)} keys are tuned for {device.name} in {store.path}.")
    return not untuned


def describe(task: Task, store: Store, extra: Sequence[Mapping[str, Any]], every: bool = False) -> str:
    """Prints the seeds with their blocks, and why other configs are illegal: `every` one, or one a kind."""
    problem, now = task.problem, choice_for(task.problem, store)
    seeds: list[tuple[object, ...]] = []
    blocks = []
    for entry, origin in seeds_for(task, store, extra).items():
        kernel = task.space.kernel(entry)
        cost = kernel.cost(problem, entry.config) if kernel else 0
        seeds.append((len(seeds) + 1, search.name(entry), formatting.micros(cost or None), origin))
        if kernel and (descs := kernel.blocks(problem, entry.config)):
            blocks.append(f"blocks of {len(seeds)}: " + ", ".join(f"{name} {x}" for name, x in descs.items()))
    table = formatting.table(("Seed", "Config", "Estimated µs", "From"), seeds)
    lines = [f"now: {search.name(now.entry)} ({now.source or now.reason})", *table.splitlines(), *blocks]
    for kernel in problem.op.kernels:
        why = obstacle(kernel, problem)
        lines += [f"{kernel.name}: unused, because {why}"] if why else _illegal(kernel, problem, every)
    return "\n    ".join([f"{task.count} x {formatting.one_line(task.key)}", *lines])


def _illegal(kernel: Kernel, problem: Problem, every: bool) -> list[str]:
    configs = list(kernel.configs(problem))
    kinds = collections.defaultdict[object, list[tuple[Config, str]]](list)
    for config in configs:
        if why := kernel.illegal(problem, config):
            kinds[config if every else re.sub(r"\d[\d,.]*", "#", why)].append((config, why))
    lines = [f"{kernel.name}: {len(kernel.ranked(problem))} of {len(configs)} configs are legal"]
    for (config, why), *more in kinds.values():
        others = f" (and {len(more)} like it)" if more else ""
        lines.append(f"  not {config}: {formatting.one_line(why)}{others}")
    return lines
