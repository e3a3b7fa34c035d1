"""The tuning store: a JSON file that maps tuning keys to configs."""

import dataclasses
import functools
import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pallas_spec.op import Config

FORMAT = 1
MAGIC = "pallas_spec_store"
STORE_VARIABLE = "PALLAS_SPEC_STORE"
MAX_BYTES = 64 * 2**20
NEAR = 3  # Shapes are near if the doublings between their extents add up to no more than this.


class StoreError(ValueError):
    """A file that is not a store that this version can read."""


@dataclasses.dataclass(frozen=True)
class Entry:
    """The winner of a tuning run. `details` holds its times and whatever else was stored with it."""

    backend: str
    config: Config
    details: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)


@dataclasses.dataclass(frozen=True)
class Store:
    """A store's contents at one moment. Two are equal if they hold the same entries from the same path."""

    path: Path
    entries: Mapping[str, Entry]

    def __hash__(self) -> int:
        return self._fingerprint

    @functools.cached_property
    def _fingerprint(self) -> int:
        return hash(frozenset(self.entries.items()))

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        """A missing or blank file is an empty store. Anything else that is no store raises StoreError."""
        path = Path(path).expanduser()
        try:
            with path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
            if len(data) > MAX_BYTES:
                raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
            return cls(path, _entries(json.loads(data)) if data.strip() else {})
        except FileNotFoundError:
            return cls(path, {})
        except (OSError, ValueError, RecursionError) as error:
            raise StoreError(
                f"{path} is not a readable tuning store: {error}. Repair it, or name another file."
            ) from None

    def text(self) -> str:
        """The file's contents: sorted, one line for each entry, so that two people's changes merge."""
        lines = [
            f"  {json.dumps(key)}: {json.dumps({'backend': e.backend, 'config': dict(e.config), **e.details})}"
            for key, e in sorted(self.entries.items())
        ]
        return f'{{"{MAGIC}": {FORMAT}, "entries": {{\n' + ",\n".join(lines) + "\n}}\n"

    def nearest(self, key: str) -> list[Entry]:
        """Entries that differ from `key` only in extents, and not by much, nearest first."""
        family, extents = _split(key)
        distances = [
            (sum(abs(math.log2(max(a, 1) / max(b, 1))) for a, b in set(zip(extents, others))), other)
            for other, others in self._families.get(family, ())
            if other != key
        ]
        return [self.entries[other] for distance, other in sorted(distances) if distance <= NEAR]

    @functools.cached_property
    def _families(self) -> dict[str, list[tuple[str, list[int]]]]:
        families: dict[str, list[tuple[str, list[int]]]] = {}
        for key in self.entries:
            family, extents = _split(key)
            families.setdefault(family, []).append((key, extents))
        return families


def default_path() -> Path:
    """`$PALLAS_SPEC_STORE`, or else a file in the user's configuration folder."""
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config")
    return Path(os.environ.get(STORE_VARIABLE, "").strip() or folder / "pallas_spec/store.json").expanduser()


@functools.cache
def shipped() -> Store:
    """The entries that come with the package."""
    return Store.read(Path(__file__).with_name("shipped_store.json"))


def _entries(data: Any) -> dict[str, Entry]:
    if not isinstance(data, dict) or MAGIC not in data:
        raise ValueError(f'it has no "{MAGIC}" field')
    if data[MAGIC] != FORMAT:
        raise ValueError(
            f"its format is {data[MAGIC]!r}, and this version of pallas_spec reads format {FORMAT}"
        )
    if not isinstance(data.get("entries"), dict):
        raise ValueError('it has no "entries" object')
    entries = {}
    for key, item in data["entries"].items():
        match item:
            case {"backend": str(backend), "config": dict(config), **details} if all(
                isinstance(value, int | str) for value in config.values()
            ):
                entries[key] = Entry(backend, Config(config), details)
            case _:
                raise ValueError(f"the entry {key!r} needs a backend and a config of integers and strings")
    return entries


def _split(key: str) -> tuple[str, list[int]]:
    extent = r"(?<=[\[,])\d+(?=[\d,]*\])"
    return re.sub(extent, "#", key), [int(n) for n in re.findall(extent, key)]
