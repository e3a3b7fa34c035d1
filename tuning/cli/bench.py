"""pallas-bench."""

import importlib.util
import sys
from collections.abc import Sequence
from typing import Any

from absl import flags

from pallas_spec import kernels, store
from pallas_spec.tuning import formatting
from pallas_spec.tuning.cli import common

USAGE = """
pallas-bench checks and times each op beside its peers and the ceilings of the GPU.

  pallas-bench --op=all
  pallas-bench --op=matmul --shapes=4096x4096x14336
  pallas-bench --full --budget_s=300 --json=bench.json --markdown=bench.md --plot=bench.png
  pallas-bench --target=my_model:train_step
"""
FULL_RANDOM = 2


def row_flags() -> flags.FlagValues:
    """Defines the common flags, and those that `chosen_rows` reads."""
    values = common.common_flags()
    values["op"].help = "Ops, separated by commas, or `all`, which is the default without --target."
    define = common.definer(values)
    define("multi_string", "interfaces", [], "Any of jit, eager and flax. By default jit.")
    define("integer", "random", None, "Seeded random shapes to add for each op.", 0, 100)
    define("bool", "full", False, f"Every interface, and {FULL_RANDOM} random shapes for each op.")
    define("string", "match", "", "Only the rows whose name has this text.")
    return values


def run(argv: Sequence[str] | None = None, **overrides: Any) -> int:
    """Runs the command and returns its exit status. `overrides` replace options, such as `timer`."""
    values = row_flags()
    define = common.definer(values)
    define("integer", "repeats", 9, "Rounds of timing, of which the median counts.", 1, 1000)
    define("bool", "calls", True, "Give each kernel call of a --target a row. --nocalls does not.")
    define("bool", "dry_run", False, "List the rows. Needs no GPU.")
    define("string", "json", None, "Write every figure to this file.")
    define("string", "markdown", None, "Write the tables to this file.")
    words = (sys.argv[1:] if argv is None else argv) or ["--op=all"]
    return common.execute(USAGE, values, lambda: _main(values, overrides), words)


def _main(values: flags.FlagValues, overrides: dict[str, Any]) -> int:
    store.Store.read(common.store_path(values))
    paths = {name: common.output_path(values[name].value, name) for name in ("json", "markdown", "plot")}
    options = {**common.measuring_options(values), "repeats": values.repeats, "calls": values.calls}
    rows = chosen_rows(values)
    if values.dry_run:
        lines = [(row.name, ", ".join(row.workload.peers), row.workload.target) for row in rows]
        print(formatting.table(("Row", "Peers besides XLA", "Target"), lines))
        return 0

    from pallas_spec.tuning.benchmark.run import bench

    report = bench(rows, **{**options, **overrides})
    if path := paths["json"]:
        path.write_text(report.json(), encoding="utf-8")
    if path := paths["markdown"]:
        path.write_text(report.text(markdown=True), encoding="utf-8")
    print(report, end="")
    if path := paths["plot"]:
        from pallas_spec.tuning.charts import plot_benchmark

        plot_benchmark(report, path)
    return common.INTERRUPTED if report.interrupted else common.FAILED if report.failed else 0


def chosen_rows(values: flags.FlagValues, calling: bool = False) -> list[Any]:
    """Returns the rows that the flags ask for. `calling` allows targets that call their model themselves."""
    from pallas_spec.tuning import discovery
    from pallas_spec.tuning.benchmark.rows import INTERFACES, Row, by_turns, suite_rows

    dtype, ops = common.dtype_named(values.dtype), [word.lower() for word in common.listed(values.op)]
    everything = "all" in ops or not (ops or values.target)
    suites = list(kernels.suites().values()) if everything else common.suites_named(ops)
    shaped = common.shaped_workloads(values, suites) if values.shapes else None
    if not shaped and dtype != "bfloat16":
        raise ValueError(
            f"--dtype={dtype} needs --op and --shapes: the listed workloads have their own dtypes."
        )
    interfaces = [formatting.chosen(x, INTERFACES, "interface") for x in common.listed(values.interfaces)]
    has_flax = importlib.util.find_spec("flax")
    if "flax" in interfaces and not has_flax:
        raise ValueError("--interfaces=flax needs Flax. Install pallas_spec[flax].")
    if not interfaces:
        interfaces = [x for x in INTERFACES if x != "flax" or has_flax] if values.full else ["jit"]
    random = (FULL_RANDOM if values.full else 0) if values.random is None else values.random
    groups = [
        suite_rows(suite, shaped or suite.board, interfaces, random, dtype, values.random_seed)
        for suite in suites
    ]
    for target in values.target:
        models = discovery.target_workloads(discovery.load_target(target), calling)
        groups.append([Row(op="model", workload=work, interface="model") for work in models])
    rows = [row for row in by_turns(groups) if values.match.strip().lower() in row.name.lower()]
    if not rows:
        raise ValueError("No row is left to measure. pallas-bench --dry_run without --match lists them.")
    return rows
