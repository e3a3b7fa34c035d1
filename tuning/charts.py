"""Pictures of a search and of a benchmark. They need the `plot` extra."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from pallas_spec.tuning.autotune.search import XLA
from pallas_spec.tuning.autotune.tuner import KeyResult
from pallas_spec.tuning.benchmark.report import Report
from pallas_spec.tuning.formatting import one_line

MAX_PANELS, MAX_BARS = 24, 200
_COLOURS = {"ahead": "#1b7837", "behind": "#c0392b"}


@matplotlib.rc_context({"text.parse_math": False, "font.size": 8})
def plot_search(results: Sequence[KeyResult], path: Path) -> None:
    """Plots every trial of each key, with the best so far and XLA's time."""
    shown = [result for result in results if result.trials][:MAX_PANELS]
    columns = min(max(len(shown), 1), 3)
    rows = max(math.ceil(len(shown) / columns), 1)
    figure = Figure(figsize=(5 * columns, 3 * rows), layout="constrained")
    for i, result in enumerate(shown):
        axes = figure.add_subplot(rows, columns, i + 1, xlabel="Trial", ylabel="µs")
        axes.set_title(one_line(result.task.key, 70), fontsize=7)
        times = [(x.seconds or math.inf) * 1e6 for entry, x in result.trials.items() if entry != XLA]
        trials = range(1, len(times) + 1)
        axes.plot(trials, times, "o", label="trial")
        axes.step(trials, list(itertools.accumulate(times, min)), where="post", label="best so far")
        if rejected := [n for n, t in zip(trials, times) if t == math.inf]:
            axes.plot(rejected, [0] * len(rejected), "x", color=_COLOURS["behind"], label="rejected")
        if xla := result.seconds(XLA):
            axes.axhline(xla * 1e6, color="gray", linestyle="--", label="XLA")
        axes.locator_params(axis="x", integer=True)
        axes.legend()
    figure.savefig(path)


@matplotlib.rc_context({"text.parse_math": False, "font.size": 8})
def plot_benchmark(report: Report, path: Path) -> None:
    """Plots speed over the best peer on a log scale, so that a loss is as long as the same win."""
    rows = [row for row in report.rows if row.verdict != "out of time"][:MAX_BARS]
    figure = Figure(figsize=(11, 1.2 + 0.2 * len(rows)), layout="constrained")
    axes = figure.add_subplot(title=report.device.name, xlabel="Speed over the best peer that ran")
    lengths = [math.log2(row.speedup(row.default) or 1) for row in rows]
    colours = [_COLOURS.get(row.verdict, "gray") for row in rows]
    bars = axes.barh(range(len(rows)), lengths, color=colours)
    labels = [f"{x:.2f}× {row.best_peer}, " if (x := row.speedup(row.default)) else "" for row in rows]
    axes.bar_label(bars, [one_line(label + row.verdict) for label, row in zip(labels, rows)], padding=3)
    axes.set_yticks(range(len(rows)), [one_line(row.name, 70) for row in rows])
    reach = math.ceil(max(map(abs, lengths), default=0) * 1.5 + 0.5)
    axes.set_xticks(range(-reach, reach + 1), [f"{2.0**n:.3g}×" for n in range(-reach, reach + 1)])
    axes.set_ylim(max(len(rows), 1), -1)
    axes.axvline(0, color="black", linewidth=0.8)
    figure.savefig(path)
