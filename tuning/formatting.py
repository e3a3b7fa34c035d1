"""Messages and tables, in which names and errors from outside stay plain text."""

import difflib
import re
import sys
from collections.abc import Iterable, Sequence

LINE = 300


def one_line(value: object, limit: int = LINE) -> str:
    """Prints a value without line breaks or control characters, cut to about `limit` characters."""
    text = f"{type(value).__name__}: {value}" if isinstance(value, BaseException) else str(value)
    text = " ".join(text.split())
    if len(text) > limit:  # An error's cause is often at its end.
        text = f"{text[: limit * 2 // 3]}...{text[3 - limit // 3 :]}"
    return "".join(c if c.isprintable() else "?" for c in text)


def log(message: str) -> None:
    print(one_line(message, 4 * LINE), file=sys.stderr, flush=True)


def chosen(given: str, names: Iterable[str], kind: str) -> str:
    """Returns the name that `given` spells, whatever its case and hyphens. Otherwise suggests one."""
    known = {name.lower().replace("-", "_"): name for name in names}
    spelled = re.sub(r"[-\s]+", "_", given.strip().lower())
    if spelled in known:
        return known[spelled]
    close = difflib.get_close_matches(spelled[:LINE], known, n=1)
    fix = f"Did you mean {known[close[0]]}?" if close else f"Choose from {', '.join(known.values())}."
    raise ValueError(f"Unknown {kind} {one_line(given, 60)!r}. {fix}")


def micros(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e6:,.1f}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]], markdown: bool = False) -> str:
    """Formats a table. Columns that hold only numbers are aligned to the right."""
    cells = [[escaped(cell) if markdown else one_line(cell) for cell in row] for row in (header, *rows)]
    columns = list(zip(*cells, strict=True))
    widths = [max(2, *map(len, column)) for column in columns]
    numeric = [all(re.fullmatch(r"≤?[\d.,]+[%×]?|-|", cell) for cell in column[1:]) for column in columns]
    lines = [[c.rjust(w) if n else c.ljust(w) for c, w, n in zip(row, widths, numeric)] for row in cells]
    if not markdown:
        return "\n".join("  ".join(line).rstrip() for line in lines)
    lines.insert(1, [":".rjust(w, "-") if n else "-" * w for w, n in zip(widths, numeric)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def escaped(value: object) -> str:
    """Escapes a value for Markdown. An underscore inside a word needs no escape."""
    return re.sub(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", r"\\\g<0>", one_line(value))
