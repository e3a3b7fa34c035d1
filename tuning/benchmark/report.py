"""The benchmark's findings as text, Markdown and JSON."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from pallas_spec.device import Device
from pallas_spec.tuning import formatting
from pallas_spec.tuning.benchmark.rows import LEVEL, TUNED, UNTUNED, Row
from pallas_spec.tuning.measure.runner import Outcome

GAPS = 20  # How many are listed.
_TIMES = ("Untuned µs", "Tuned µs", "Peer µs")
_SUMMARY = ("Row", "Served by", *_TIMES, "Best peer", "Untuned", "Tuned", "Ceiling", "Verdict", "Target")
_CONTENDERS = ("Row", "Contender", "µs", "Temporary MB", "Compile s", "Note")


@dataclasses.dataclass(repr=False)
class Report:
    """The benchmark's rows. `probes` are those that measure the ceilings. Print it for the tables."""

    device: Device
    store: str
    timer: str
    rows: Sequence[Row]
    probes: Sequence[Row] = ()
    seconds: float = 0
    interrupted: bool = False

    @property
    def ceilings(self) -> dict[str, float]:
        """The ceilings that were measured: "copy" in bytes/s and "matmul" in flop/s."""
        times = ((row.workload, row.seconds("xla")) for row in self.probes)
        return {work.name: (work.bytes + work.flops) / seconds for work, seconds in times if seconds}

    @property
    def failed(self) -> bool:
        """Whether a result of ours was wrong or could not be checked, or nothing was measured."""
        verdicts = {row.verdict for row in self.rows}
        return bool(verdicts & {"WRONG", "FAILED", "unchecked"}) or verdicts == {"out of time"}

    def floor(self, row: Row) -> tuple[float, str] | None:
        """Returns the row's seconds at the measured ceiling that binds it, and that ceiling's name."""
        amounts = {"copy": row.workload.bytes, "matmul": row.workload.flops}
        if not any(amounts.values()) or any(n and name not in self.ceilings for name, n in amounts.items()):
            return None
        return max((n / self.ceilings[name], name) for name, n in amounts.items() if n)

    def share(self, row: Row) -> float | None:
        floor, seconds = self.floor(row), row.seconds(row.default)
        return floor[0] / seconds if floor and seconds else None

    def gaps(self) -> list[dict[str, Any]]:
        """Ranks rows by the time lost to their best peer, and then by the time above the ceiling."""
        found: list[dict[str, Any]] = []
        for row in self.rows:
            if seconds := row.seconds(row.default):
                peer, floor = row.seconds(row.best_peer) or seconds, self.floor(row)
                to_peer = row.count * (seconds - peer) if peer < seconds * (1 - LEVEL) else 0
                to_ceiling = row.count * max(seconds - floor[0], 0) if floor else 0
                if to_peer or to_ceiling:
                    found.append(dict(row=row.name, count=row.count, peer=to_peer, ceiling=to_ceiling))
        return sorted(found, key=lambda gap: (-gap["peer"], -gap["ceiling"]))

    def __repr__(self) -> str:
        return self.text()

    def text(self, markdown: bool = False) -> str:
        plain = formatting.escaped if markdown else formatting.one_line
        units = {"copy": "TB/s", "matmul": "TFLOP/s"}
        ceilings = [
            f"{name} {self.ceilings[name] / 1e12:.3g} {unit}" if name in self.ceilings else f"{name} missing"
            for name, unit in units.items()
        ]
        opening = (
            f"{self.device.name}, jax {jax.__version__}, by {self.timer}; eager and model rows by wall time. "
            f"Ceilings: {', '.join(ceilings)}. Tuned from {self.store}."
        )
        gaps = [
            (g["row"], g["count"], *(formatting.micros(g[k] or None) for k in ("peer", "ceiling")))
            for g in self.gaps()
        ]
        sections = {
            "Summary": (_SUMMARY, [self._summary(row) for row in self.rows]),
            "Contenders": (_CONTENDERS, [line for row in self.rows for line in _contenders(row)]),
            "Gaps": (("Row", "Calls", "µs lost to the best peer", "µs above the ceiling"), gaps[:GAPS]),
        }
        parts = [plain(opening), *(["The run was interrupted."] if self.interrupted else [])]
        for title, (header, lines) in sections.items():
            if lines:
                parts += [f"## {title}" if markdown else title, formatting.table(header, lines, markdown)]
        return "\n\n".join(parts) + "\n"

    def _summary(self, row: Row) -> tuple[object, ...]:
        ratio = lambda name: f"{x:.2f}×" if (x := row.speedup(name)) else "-"
        share, floor = self.share(row), self.floor(row)
        missing = ", ".join(filter(row.is_missing, row.outcomes))
        return (
            row.name,
            row.outcomes.get(row.default, Outcome()).served or "-",
            *(formatting.micros(row.seconds(name)) for name in (UNTUNED, TUNED, row.best_peer)),
            row.best_peer or "-",
            ratio(UNTUNED),
            ratio(TUNED),
            f"{share:.0%} of {floor[1]}" if share and floor else "-",
            row.verdict + (f"; missing: {missing}" if missing else ""),
            row.workload.target,
        )

    def json(self) -> str:
        fields = {x: getattr(self, x) for x in ("store", "timer", "seconds", "interrupted", "ceilings")}
        fields |= {"device": vars(self.device), "rows": list(map(self._fields, self.rows))}
        return json.dumps({"jax": jax.__version__, **fields, "gaps": self.gaps()}, indent=1) + "\n"

    def _fields(self, row: Row) -> dict[str, object]:
        ours = {name: x for name, x in row.outcomes.items() if name in row.ours}
        return {
            "op": row.op,
            "workload": row.workload.name,
            "interface": row.interface,
            "count": row.count,
            "target": row.workload.target,
            "flops": float(row.workload.flops),
            "bytes": float(row.workload.bytes),
            "verdict": row.verdict,
            "problem": row.problem,
            "best_peer": row.best_peer,
            "share_of_ceiling": self.share(row),
            "ours": {name: {**vars(x), "speedup": row.speedup(name)} for name, x in ours.items()},
            "peers": {name: {**vars(x), "served": name} for name, x in row.peers.items()},
        }


def _contenders(row: Row) -> Iterator[tuple[object, ...]]:
    if row.problem:
        yield row.name, "-", "-", "-", "-", row.problem
    for i, (name, outcome) in enumerate(row.outcomes.items()):
        temporary = "-" if outcome.temporary_bytes is None else f"{outcome.temporary_bytes / 1e6:,.1f}"
        compiled = "-" if outcome.compile_seconds is None else f"{outcome.compile_seconds:.1f}"
        label = f"{name} ({outcome.served})" if name in row.ours and outcome.served else name
        note = _note(outcome, name in row.ours and not row.is_missing(name))
        yield "" if i else row.name, label, formatting.micros(outcome.seconds), temporary, compiled, note


def _note(outcome: Outcome, ours: bool) -> str:
    if outcome.error:
        return f"{'FAILED' if ours else 'missing'}: {outcome.error}"
    verdict = "WRONG" if ours else "outside our accuracy contract"
    notes = [f"{verdict}: {outcome.wrong}"] if outcome.wrong else []
    if outcome.memcpy_bytes >= 1e5:
        notes.append(f"with {outcome.memcpy_bytes / 1e6:,.1f} MB of memcpy, estimated at peak bandwidth")
    return "; ".join(notes)
