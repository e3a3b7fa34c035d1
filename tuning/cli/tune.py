"""pallas-tune."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

from absl import flags

from pallas_spec import store
from pallas_spec.device import DEVICES, local_gpu
from pallas_spec.settings import using
from pallas_spec.tuning import formatting
from pallas_spec.tuning.cli import common
from pallas_spec.workload import Workload

USAGE = """
pallas-tune finds the fastest correct config for each kernel call, and stores it.

  pallas-tune --op=matmul --shapes=4096x4096x14336
  pallas-tune --target=my_model:train_step
  pallas-tune --target=my_model:train_step --check
  pallas-tune --op=matmul --shapes=16x4096x14336 --device=h100 --dry_run
"""
SHAPES_HELP = "Shapes of one op, as in 4096x4096x14336,16x4096x14336, or `board` for the benchmark's."


def run(argv: Sequence[str] | None = None, **overrides: Any) -> int:
    """Runs the command and returns its exit status. `overrides` replace options, such as `timer`."""
    values = common.common_flags()
    values["shapes"].help = SHAPES_HELP
    values["budget_s"].help = "Seconds for the whole run. By default 20 for each key, up to about 300."
    define = common.definer(values)
    define("string", "search", "guided", "guided, exhaustive or random.")
    define("integer", "max_trials", None, "The most configs to try for one key.", 1)
    define("multi_string", "seed_config", [], "A config to try too, as in 'stages=4,block_m=128'.")
    define("bool", "retune", False, "Tune keys again that have an entry.")
    define("bool", "dry_run", False, "List the seeds and why others are illegal. Needs no GPU.")
    define("bool", "verbose", False, "With --dry_run, list every illegal config.")
    define("bool", "check", False, "Exit with 1 if any call is untuned. Needs no GPU.")
    define("string", "device", None, f"For --dry_run and --check: {', '.join(DEVICES)}.")
    define("bool", "study", False, "Compare the search with an exhaustive one on unseen shapes.")
    define("multi_string", "merge", [], "A store to add to --store. Of two entries, the faster stays.")
    return common.execute(USAGE, values, lambda: _main(values, overrides), argv)


def _main(values: flags.FlagValues, overrides: dict[str, Any]) -> int:
    modes = [f"--{name}" for name in ("dry_run", "check", "study", "merge") if values[name].value]
    if len(modes) > 1:
        raise ValueError(f"{' and '.join(modes)} do not go together. Give one.")
    path = common.store_path(values)
    existing = store.Store.read(path)
    if values.merge:
        return _merge(values.merge, existing)
    common.dtype_named(values.dtype)
    assumed = DEVICES[formatting.chosen(values.device, DEVICES, "device")] if values.device else None
    plot = common.output_path(values.plot, "plot")
    seeds = list(map(_config, values.seed_config))
    subjects = _subjects(values)

    from pallas_spec.tuning.autotune import search_quality, tuner
    from pallas_spec.tuning.cli import dry_run
    from pallas_spec.tuning.discovery import find_tasks

    chosen = {name: values[name].value for name in ("search", "max_trials", "retune")}
    options = {**common.measuring_options(values), **chosen, "seeds": seeds, **overrides}
    tuner.TuneOptions(**options)
    if values.dry_run or values.check:
        if not (device := assumed or local_gpu()):
            raise ValueError(f"There is no NVIDIA GPU here. Name one with --device: {', '.join(DEVICES)}.")
        with using(existing):
            tasks = find_tasks(device, subjects)
        tuner.check_seeds(tasks, seeds)
        if values.check:
            return 0 if dry_run.check(tasks, existing, device) else common.FAILED
        descriptions = [dry_run.describe(task, existing, seeds, values.verbose) for task in tasks]
        print("\n\n".join(descriptions) or f"No call has a kernel to tune on {device.name}.")
        return 0
    if not values.study:
        store.check_writable(path)
    if assumed and assumed != (gpu := local_gpu()):
        found = f"this GPU is {gpu.name}" if gpu else "there is no NVIDIA GPU here"
        raise RuntimeError(f"--device={assumed.name} cannot be measured: {found}. Add --dry_run or --check.")
    if values.study:
        findings = search_quality.study(subjects, **options)
        print(findings)
        return 0 if findings else common.FAILED
    report = tuner.tune(subjects, **options)
    print(report)
    if plot:
        from pallas_spec.tuning.charts import plot_search

        plot_search(report, plot)
    statuses = [result.status for result in report]
    formatting.log(f"Stored {statuses.count('tuned')} of {len(report)} keys in {path}.")
    if tuner.UNFINISHED in statuses:
        formatting.log("The budget is spent. The same command goes on from here.")
    failed = any(result.wrong or result.status.startswith("failed") for result in report)
    return common.FAILED if failed else 0


def _subjects(values: flags.FlagValues) -> list[Workload | Callable[[], object]]:
    suites = common.suites_named(values.op) if values.op else []
    if not suites and not values.target:
        raise ValueError(
            "Say what to tune: --op=matmul --shapes=4096x4096x4096, or --target=module:function."
        )
    subjects: list[Workload | Callable[[], object]] = []
    if [word.lower() for word in common.listed(values.shapes)] == ["board"]:
        subjects += [work for suite in suites for work in suite.board]
    elif values.shapes or (suites and not values.study):
        subjects += common.shaped_workloads(values, suites)

    from pallas_spec.tuning import discovery
    from pallas_spec.tuning.autotune import search_quality

    if values.study and not values.shapes:
        for suite in suites:
            drawn = discovery.random_workloads(suite, common.dtype_named(values.dtype), values.random_seed)
            subjects += itertools.islice(drawn, search_quality.SHAPES)
    return subjects + list(map(discovery.load_target, values.target))


def _config(given: str) -> dict[str, Any]:
    config = {}
    for item in common.listed([re.sub(r" ?[=:] ?", "=", " ".join(given.split()).strip("{}"))]) or [""]:
        name, _, value = (part.strip("\"'") for part in item.partition("="))
        if not name or not value:
            raise ValueError(f"--seed_config reads like 'stages=4,block_m=128', but got {given[:60]!r}.")
        words: dict[str, Any] = {"true": True, "false": False}
        is_integer = re.fullmatch(r"-?[0-9]{1,20}", value)
        config[name] = int(value) if is_integer else words.get(value.lower(), value)
    return config


def _merge(paths: Sequence[str], existing: store.Store) -> int:
    others = [store.Store.read(path.strip()) for path in paths]
    if absent := [other.path for other in others if not other.path.exists()]:
        raise ValueError(f"--merge: {absent[0]} does not exist.")
    merged = store.merge(existing.path, others)
    formatting.log(f"{merged.path} had {len(existing.entries)} entries, and has {len(merged.entries)}.")
    return 0
