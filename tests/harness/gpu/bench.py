"""Benchmarks the rows that are not settled, and after each one writes the report of all rows so far.

It takes the flags of pallas-bench that choose rows. `--calls` puts a model's kernel calls in its place.
"""

import dataclasses
import importlib.util
import sys
from pathlib import Path

from absl import flags

import pallas_spec as ps
from pallas_spec.tuning import bench, discovery
from pallas_spec.tuning.benchmark.report import Report
from pallas_spec.tuning.benchmark.rows import Row, call_row
from pallas_spec.tuning.cli import common
from pallas_spec.tuning.cli.bench import chosen_rows, row_flags
from pallas_spec.tuning.measure import supervisor
from pallas_spec.tuning.measure.runner import Outcome

from .ledger import FAILED, PASSED, Assignment

_WORKLOAD_FIELDS = ("name", "flops", "bytes", "target")


def saved(row):
    return {
        **{name: getattr(row, name) for name in ("op", "interface", "count", "ours", "problem")},
        "workload": {name: getattr(row.workload, name) for name in _WORKLOAD_FIELDS},
        "outcomes": {name: vars(outcome) for name, outcome in row.outcomes.items()},
    }


def restored(fields):
    outcomes = {name: Outcome(**x) for name, x in fields["outcomes"].items()}
    return Row(
        **fields | {"workload": ps.Workload(fn=None, args=None, **fields["workload"]), "outcomes": outcomes}
    )


def report_of(ledger, device, store, timer):
    """The last figures of every row, whichever stage and run measured it. Outdated ones are marked."""
    lines = {line["item"]: line for line in ledger.lines() if "row" in line}
    rows = [restored(line["row"]) for line in lines.values()]
    for row, line in zip(rows, lines.values()):
        if line["source"] != ledger.source and row.interface != "ceiling":
            row.workload = dataclasses.replace(row.workload, name=f"{row.workload.name}, outdated")
    probes = [row for row in rows if row.interface == "ceiling"]
    return Report(device, str(store), timer, [row for row in rows if row.interface != "ceiling"], probes)


def measure(values, assignment, **overrides):
    options = common.measuring_options(values) | overrides
    device, rows = supervisor.device_for(options["timer"]), chosen_rows(values)
    if values.calls:
        tasks = discovery.find_tasks(device, [row.workload for row in rows])
        rows = [call_row(task, values.random_seed) for task in tasks]
    assignment.list(row.name for row in rows)
    report = lambda: report_of(assignment.ledger, device, options["store"], values.timer)

    def finished(row):
        assignment.record(row.name, FAILED if row.fault else PASSED, row.fault or "", row=saved(row))
        Path("bench.json").write_text(report().json(), encoding="utf-8")
        Path("bench.md").write_text(report().text(markdown=True), encoding="utf-8")

    if rows := [row for row in rows if row.name not in assignment.settled]:
        bench(rows, **options, calls=False, finished=finished)
        if importlib.util.find_spec("matplotlib"):
            from pallas_spec.tuning.charts import plot_benchmark

            plot_benchmark(report(), Path("bench.png"))
    return 0


def main(**overrides):
    values = row_flags()
    flags.DEFINE_bool("calls", False, "A row for each kernel call of a --target.", flag_values=values)
    return common.execute("bench", values, lambda: measure(values, Assignment.inherited(), **overrides), None)


if __name__ == "__main__":
    sys.exit(main())
