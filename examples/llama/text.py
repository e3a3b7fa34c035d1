"""From a text file to batches of packed documents."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

IGNORED = -100


class Batch(NamedTuple):
    """int32 [rows, length]. A row holds several documents, which `segments` tells apart."""

    tokens: Any
    labels: Any
    positions: Any
    segments: Any


def read_documents(path: Path) -> list[str]:
    """The parts of a UTF-8 file between its blank lines."""
    not_utf8 = f"{path} is not UTF-8 text. Save it as UTF-8."
    try:
        text = path.read_text(encoding="utf-8-sig")  # Drops a BOM, and reads any line ending as \n.
    except UnicodeDecodeError:
        raise ValueError(not_utf8) from None
    if "\0" in text:  # As in UTF-16 with no BOM.
        raise ValueError(not_utf8)
    if not text.strip():
        raise ValueError(f"{path} holds no text. Put documents in it, with a blank line between them.")
    return [part.strip("\n") for part in re.split(r"(?m)^[^\S\n]*$\n?", text) if part.strip()]


def pack(documents: Sequence[Sequence[int]], length: int) -> Batch:
    """Fills rows end to end. A document that does not fit goes on in the next row, at position 0."""
    pairs = [(np.int32(document[:-1]), np.int32(document[1:])) for document in documents if len(document) > 1]
    if not pairs:
        raise ValueError("There is nothing to predict: no document has two tokens.")
    tokens, labels = map(np.concatenate, zip(*pairs))
    owners = np.repeat(np.arange(len(pairs), dtype=np.int32), [len(inputs) for inputs, _ in pairs])
    rows = lambda x, fill: np.pad(x, (0, -len(x) % length), constant_values=fill).reshape(-1, length)
    segments, columns = rows(owners, len(pairs)), np.arange(length, dtype=np.int32)
    starts = np.maximum.accumulate(np.where(np.diff(segments, prepend=-1) != 0, columns, 0), axis=1)
    return Batch(rows(tokens, 0), rows(labels, IGNORED), columns - starts, segments)


def batches(packed: Batch, rows: int, seed: int) -> Iterator[Batch]:
    """Endless. Each epoch takes every row once, in a new order."""
    rng = np.random.default_rng(seed)
    order = itertools.chain.from_iterable(rng.permutation(len(packed.tokens)) for _ in itertools.count())
    return (Batch(*(x[list(chosen)] for x in packed)) for chosen in itertools.batched(order, rows))
