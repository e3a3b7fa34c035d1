"""Saves the trials of unfinished keys beside the store, so that an interrupted search can resume."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from pallas_spec import store
from pallas_spec.store import Entry, Store, StoreError
from pallas_spec.store_migration import TRIAL
from pallas_spec.tuning.autotune import search
from pallas_spec.tuning.measure.runner import Outcome


class Checkpoint:
    """A file in the store's format, with one entry for each trial. Finalists are measured again anyway."""

    def __init__(self, store_path: Path) -> None:
        self.path = store_path.with_name(f"{store_path.name}.unfinished")
        self.entries: Mapping[str, Entry] = {}
        with contextlib.suppress(StoreError):
            self.entries = Store.read(self.path).entries

    def load(self, key: str) -> dict[Entry, Outcome]:
        """Returns the timed trials of a key. Failures are not saved, as the machine may be at fault."""
        return {
            entry.with_details(): Outcome(seconds=seconds)
            for name, entry in self.entries.items()
            if name.startswith(key + TRIAL) and (seconds := entry.seconds())
        }

    def save(self, trials: Mapping[str, Mapping[Entry, Outcome]]) -> None:
        """Replaces the saved trials of these keys."""
        stale = [name for name in self.entries if name.rpartition(TRIAL)[0] in trials]
        changes: dict[str, Entry | None] = dict.fromkeys(stale)
        for key, outcomes in trials.items():
            for entry, outcome in outcomes.items():
                if outcome.seconds:
                    timed = entry.with_details(us=outcome.seconds * 1e6)
                    changes[key + TRIAL + search.name(entry)] = timed
        with contextlib.suppress(StoreError):
            if changes and not store.update(self.path, changes).entries:
                self.path.unlink(missing_ok=True)
