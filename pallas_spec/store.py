"""The tuning store: a JSON file that maps tuning keys to configs."""

import dataclasses
import functools
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from pallas_spec.op import Config, Kernel
from pallas_spec.store_migration import migrated

FORMAT = 2
MAGIC = "pallas_spec_store"
STORE_VARIABLE = "PALLAS_SPEC_STORE"
MAX_BYTES = 64 * 2**20
MAX_KEY = 4096
LOCK_SECONDS = 60
NEAR = 3  # Shapes are near if the doublings between their extents add up to no more than this.


class StoreError(ValueError):
    """A file that is not a store that this version can read."""


@dataclasses.dataclass(frozen=True)
class Entry:
    """The winner of a tuning run. `details` holds its times and whatever else was stored with it."""

    backend: str
    config: Config
    details: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    kernel: str = ""  # Its name, which by default is the backend.

    def __post_init__(self) -> None:
        object.__setattr__(self, "kernel", self.kernel or self.backend)

    @classmethod
    def of(cls, kernel: Kernel | None, config: Config) -> Self:
        """Returns the entry for a kernel and its config. None stands for the op's reference."""
        return cls("xla", config) if kernel is None else cls(kernel.backend, config, kernel=kernel.name)

    def with_details(self, **details: Any) -> Self:
        return dataclasses.replace(self, details=details)

    def seconds(self, detail: str = "us") -> float | None:
        """Converts one of the times in `details` from microseconds to seconds."""
        value = self.details.get(detail)
        return value / 1e6 if isinstance(value, int | float) and 0 < value < 1e12 else None


@dataclasses.dataclass(frozen=True)
class Store:
    """A store's contents at one moment. Two are equal if they hold the same entries from the same path."""

    path: Path
    entries: Mapping[str, Entry]
    notes: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)  # Users' own fields.

    def __hash__(self) -> int:
        return self._fingerprint

    @functools.cached_property
    def _fingerprint(self) -> int:
        return hash(frozenset(self.entries.items()))

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a store. A missing or blank file is empty. Any other that is no store raises StoreError."""
        path = Path(path).expanduser()
        try:
            text = read_text(path, MAX_BYTES)
            if re.search(r"^<{7} ", text, re.MULTILINE):
                raise ValueError("it has a merge conflict. Resolve that, or join both sides with --merge")
            return cls(path, *_parse(json.loads(text))) if text.strip() else cls(path, {})
        except FileNotFoundError:
            return cls(path, {})
        except (OSError, ValueError, RecursionError) as error:
            raise StoreError(
                f"{path} is not a readable tuning store: {error}. Repair it, or name another file."
            ) from None

    def text(self) -> str:
        """Prints the file: sorted, with one line for each entry, so that two people's changes merge."""
        fields = lambda e: {"backend": e.backend, "kernel": e.kernel, "config": dict(e.config), **e.details}
        lines = [f"  {json.dumps(key)}: {json.dumps(fields(e))}" for key, e in sorted(self.entries.items())]
        head = json.dumps({MAGIC: FORMAT, **self.notes}).removesuffix("}")
        return f'{head}, "entries": {{\n' + ",\n".join(lines) + "\n}}\n"

    def nearest(self, key: str) -> list[Entry]:
        """Returns the entries that differ from `key` only in extents, and by little, nearest first."""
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


EMPTY = Store(Path(os.devnull), {})


def read_text(path: Path, max_bytes: int) -> str:
    """Reads a file in UTF-8, UTF-16 or UTF-32. Raises ValueError if it is larger than `max_bytes`."""
    with path.open("rb") as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise ValueError(f"it is larger than {max_bytes >> 20} MiB")
    return data.decode(json.detect_encoding(data))


def check_writable(path: str | os.PathLike[str]) -> Path:
    """Raises StoreError now, if `update` would."""
    path = Store.read(path).path
    existing = next(p for p in (path.resolve(), *path.resolve().parents) if p.exists())
    if path.exists() and not path.is_file():
        raise StoreError(f"{path} is not a regular file. Name another file for the store.")
    for needed in {existing, existing.parent if existing.is_file() else existing}:
        if not os.access(needed, os.W_OK):
            raise StoreError(f"The store {path} cannot be written: {needed} is read-only. Name another file.")
    return path


def update(path: str | os.PathLike[str], changes: Mapping[str, Entry | None]) -> Store:
    """Sets these entries, or with None removes them, and returns the store as it then is.

    The file is read again under a lock, so other writers' entries survive. It is replaced in one step, so
    a reader or a kill never meets half a file. A file that is not a readable store is left alone.
    """
    import filelock  # Not worth its import time to those who only read.

    path = check_writable(path)
    real = path.resolve()
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(real.with_name(f".{real.name}.lock"), timeout=LOCK_SECONDS):
            old = Store.read(path)
            new = Store(path, {k: e for k, e in {**old.entries, **changes}.items() if e}, old.notes)
            data, draft = new.text().encode(), real.with_name(f".{real.name}.draft")
            if len(data) > MAX_BYTES:
                raise OSError(f"it would be larger than {MAX_BYTES >> 20} MiB")
            try:
                with draft.open("wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                if real.exists():
                    draft.chmod(real.stat().st_mode)
                draft.replace(real)
            finally:
                draft.unlink(missing_ok=True)
            return new
    except OSError as error:
        raise StoreError(f"The store {path} cannot be written: {error}") from None


def merge(path: str | os.PathLike[str], others: Sequence[Store]) -> Store:
    """Adds the entries of `others`. Where two have the same key, the faster one stays."""
    best, changes = dict(Store.read(path).entries), {}
    for key, entry in (item for other in others for item in other.entries.items()):
        if key not in best or (entry.seconds() or math.inf) < (best[key].seconds() or math.inf):
            best[key] = changes[key] = entry
    return update(path, changes)


def default_path() -> Path:
    """Returns `$PALLAS_SPEC_STORE`, or else a file in the user's configuration folder."""
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config")
    return Path(os.environ.get(STORE_VARIABLE, "").strip() or folder / "pallas_spec/store.json").expanduser()


@functools.cache
def shipped() -> Store:
    """Returns the store that comes with the package."""
    return Store.read(Path(__file__).with_name("shipped_store.json"))


def _parse(data: object) -> tuple[dict[str, Entry], dict[str, Any]]:
    if not isinstance(data, dict) or MAGIC not in data:
        raise ValueError(f'it has no "{MAGIC}" field')
    if data[MAGIC] not in (1, FORMAT):
        raise ValueError(
            f"its format is {data[MAGIC]!r}, and this version of pallas_spec reads 1 to {FORMAT}"
        )
    if not isinstance(data.get("entries"), dict):
        raise ValueError('it has no "entries" object')
    items = {}
    for key, item in data["entries"].items():
        if len(key) > MAX_KEY:
            raise ValueError(f"the key {key[:60]!r}... is longer than {MAX_KEY} characters")
        match item:
            case {"backend": str(backend), "config": dict(config)} if all(
                isinstance(value, int | str) for value in config.values()
            ):
                items[key.strip()] = {**item, "backend": backend.strip().lower()}
            case _:
                raise ValueError(f"the entry {key!r} needs a backend and a config of integers and strings")
    entries = {key: _entry(**item) for key, item in (migrated(items) if data[MAGIC] == 1 else items).items()}
    return entries, {name: value for name, value in data.items() if name not in (MAGIC, "entries")}


def _entry(backend: str, config: Mapping[str, Any], kernel: object = "", **details: Any) -> Entry:
    return Entry(backend, Config(config), details, str(kernel).strip().lower())


def _split(key: str) -> tuple[str, list[int]]:
    extent = r"(?<=[\[,])\d+(?=[\d,]*\])"
    return re.sub(extent, "#", key), [int(n) for n in re.findall(extent, key)]
