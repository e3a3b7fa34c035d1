"""The results so far, as lines of JSON that any process appends to. A later line replaces an earlier one."""

import collections
import contextlib
import dataclasses
import json
import os
from pathlib import Path

from pallas_spec.tuning import formatting

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
NOT_REACHED, OUTDATED = "not reached", "outdated"
WHOLE_STAGE = "(the stage itself)"
LISTED = 10  # How many items the summary names of those that were not reached, or are outdated.
_VARIABLE = "PALLAS_SPEC_GPU_STAGE"


@dataclasses.dataclass(frozen=True)
class Ledger:
    """`source` stands for the code and the machine. A result from another is outdated."""

    path: Path
    source: str

    def append(self, **fields):
        """In one write, which starts a new line even if a killed process left half of one."""
        with open(self.path, "ab", buffering=0) as file:
            file.write(f"\n{json.dumps({**fields, 'source': self.source})}".encode())

    def lines(self):
        found = []
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            with contextlib.suppress(ValueError):
                found.append(json.loads(line))
        return found

    def results(self, stage):
        """The last line of each of the stage's items, in order. Empty until the stage has listed them."""
        lines = [line for line in self.lines() if line["stage"] == stage]
        items = next((line["items"] for line in reversed(lines) if "items" in line), [])
        last = {line["item"]: line for line in lines if "item" in line}
        if last.get(WHOLE_STAGE, {}).get("verdict") == FAILED:
            items = [*items, WHOLE_STAGE]
        return {item: last.get(item, {"verdict": NOT_REACHED}) for item in items}

    def verdict(self, line):
        return line["verdict"] if line.get("source", self.source) == self.source else OUTDATED

    def verdicts(self, stage):
        """How many items have each verdict. A stage that has not started counts as one."""
        return collections.Counter([*map(self.verdict, self.results(stage).values())] or [NOT_REACHED])

    def settled(self, stage, thorough):
        """The items that need no run. Unless `thorough`, those that passed on other code can wait."""
        return [
            item
            for item, line in self.results(stage).items()
            if self.verdict(line) in (PASSED, FAILED, SKIPPED) or (line["verdict"] == PASSED and not thorough)
        ]

    def has_work(self, stage, settled):
        """Also if the stage itself broke, or if other code listed its items, as there may be new ones."""
        listings = [line for line in self.lines() if line["stage"] == stage and "items" in line]
        if not listings or listings[-1]["source"] != self.source:
            return True
        return bool(self.results(stage).keys() - (settled - {WHOLE_STAGE}))

    def summary(self, stages):
        kinds = (PASSED, FAILED, SKIPPED, OUTDATED, NOT_REACHED)
        rows, details = [], collections.defaultdict(list)
        for stage in stages:
            results, counts = self.results(stage), self.verdicts(stage)
            rows.append(
                (stage, *(counts[kind] for kind in kinds[:-1]), counts[NOT_REACHED] if results else "all")
            )
            for kind in kinds[1:]:
                named = [(item, line) for item, line in results.items() if self.verdict(line) == kind]
                if kind == SKIPPED:
                    reasons = collections.Counter(line["detail"] for _, line in named)
                    details[kind] += [f"{stage}: {count}, because {why}" for why, count in reasons.items()]
                elif kind == FAILED:
                    details[kind] += [f"{stage}: {item}: {line['detail']}" for item, line in named]
                else:
                    details[kind] += [f"{stage}: {item}" for item, _ in named[:LISTED]]
                    details[kind] += [f"{stage}: {len(named) - LISTED} more"] if named[LISTED:] else []
        parts = [formatting.table(("Stage", *map(str.capitalize, kinds)), rows)]
        for kind, lines in details.items():
            if lines:
                parts.append(
                    "\n  ".join([f"{kind.capitalize()}:", *(formatting.one_line(x, 600) for x in lines)])
                )
        return "\n\n".join(parts) + "\n"


@dataclasses.dataclass(frozen=True)
class Assignment:
    """What a stage's process is to do. `settled` is fixed at its start, so that all its workers agree."""

    ledger: Ledger
    stage: str
    settled: frozenset

    def environment(self, folder):
        path = Path(folder, "assignment.json")
        path.write_text(json.dumps([str(self.ledger.path), self.ledger.source, self.stage, [*self.settled]]))
        return {_VARIABLE: str(path)}

    @classmethod
    def inherited(cls):
        path, source, stage, settled = json.loads(Path(os.environ[_VARIABLE]).read_text())
        return cls(Ledger(Path(path), source), stage, frozenset(settled))

    def list(self, items):
        self.ledger.append(stage=self.stage, items=[*items])

    def record(self, item, verdict, detail="", **more):
        self.ledger.append(stage=self.stage, item=item, verdict=verdict, detail=detail, **more)
