"""What the two commands share: flags as people type them, and errors in one line."""

import importlib.util
import os
import re
import signal
import sys
import textwrap
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from pallas_spec import kernels, store, workload
from pallas_spec.tuning.formatting import chosen, log, one_line

MAX_FLAGFILE_BYTES, MAX_FLAGFILE_DEPTH, MAX_FLAGS = 2**20, 8, 10_000
MAX_SHAPES, MAX_EXTENT = 1000, 2**31 - 1
DTYPES = {"bfloat16": "bf16", "float16": "f16 fp16 half", "float32": "f32 fp32"}
FAILED, MISUSED, INTERRUPTED = 1, 2, 130


def definer(values: flags.FlagValues) -> Callable[..., object]:
    """Returns `define(kind, name, default, help, *bounds)`, which calls absl's `DEFINE_<kind>`."""
    return lambda kind, *args: getattr(flags, f"DEFINE_{kind}")(*args, flag_values=values)


def common_flags() -> flags.FlagValues:
    """Defines the flags of both commands, apart from absl's global ones, which a target may define too."""
    values = flags.FlagValues()
    values.set_gnu_getopt()
    define = definer(values)
    define("multi_string", "op", [], "Ops, separated by commas.")
    define("multi_string", "shapes", [], "Shapes of one op, as in 4096x4096x14336,16x4096x14336.")
    define("string", "dtype", "bfloat16", "For --shapes: bfloat16, float16 or float32.")
    define("multi_string", "target", [], "A model, as module:function or file.py:function.")
    define("string", "store", None, f"By default ${store.STORE_VARIABLE}, or a file in ~/.config.")
    define("float", "budget_s", None, "Seconds for the whole run.", 1e-3)
    define("float", "timeout_s", 20, "Seconds before a running program counts as hung.", 1e-3)
    define("integer", "jobs", None, "Compiler threads. By default one a core, up to 16.", 1, 256)
    define("integer", "random_seed", 0, "For random inputs, shapes and search.", 0, 2**30)
    define("string", "timer", "cupti", "cupti, or wall where CUPTI cannot be used.")
    define("string", "plot", None, "Draw a chart in this .png, .svg or .pdf file.")
    return values


def execute(usage: str, values: flags.FlagValues, main: Callable[[], int], argv: Sequence[str] | None) -> int:
    """Parses the flags, runs `main` and returns the exit status."""
    name, words = usage.split()[0], list(sys.argv[1:] if argv is None else argv)
    if not words or {"-h", "--help", "-help", "--helpfull"} & set(words):
        print(_help(usage, values), file=sys.stdout if words else sys.stderr)
        return 0 if words else MISUSED
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The GPU's memory is for the worker.
    flags.FLAGS.mark_as_parsed()
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if stray := values([name, *_expanded(words, values)])[1:]:
            raise ValueError(
                f"{one_line(stray[0], 60)!r} is no flag. Write --name=value, in quotes if it has spaces."
            )
        return main()
    except KeyboardInterrupt:
        log(f"{name}: interrupted. What was finished is kept, and the same command goes on from there.")
        return INTERRUPTED
    except (flags.Error, ValueError) as error:
        log(f"{name}: {error}")
        return MISUSED
    except (RuntimeError, OSError) as error:
        log(f"{name}: {error}")
        return FAILED
    finally:
        signal.signal(signal.SIGTERM, previous)


def _help(usage: str, values: flags.FlagValues) -> str:
    described = {"flagfile": "Read flags from this file, one to a line."}
    for name in values:
        default = values[name].default
        shown = default and not values[name].boolean
        text = (values[name].help or "").split(";\n")[0]
        described[name] = f"{text} Default: {default}." if shown else text
    lines = [
        textwrap.fill(text, 100, initial_indent=f"  --{name:14}", subsequent_indent=" " * 18)
        for name, text in described.items()
    ]
    return "\n".join([usage.strip(), "", *lines])


def _expanded(words: Sequence[str], values: flags.FlagValues) -> list[str]:
    """Corrects the spelling of flag names, and replaces flagfiles with their flags."""
    names = ["flagfile", *values, *(f"no{name}" for name in values if values[name].boolean)]
    pending = [(word, 0) for word in reversed(words)]
    out: list[str] = []
    for _ in range(MAX_FLAGS):
        if not pending:
            return out
        word, depth = pending.pop()
        if not (match := re.fullmatch(r"[-–—]+([^\W\d][\w-]*)(=.*)?", word.strip(), re.DOTALL)):
            out.append(word)
        elif (name := chosen(match[1], names, "flag")) != "flagfile":
            out.append(f"--{name}{match[2] or ''}")
        elif depth == MAX_FLAGFILE_DEPTH:
            raise ValueError(f"Flagfiles name each other more than {depth} deep, at {one_line(word)}.")
        else:
            path = match[2][1:] if match[2] else pending.pop()[0] if pending else ""
            pending += [(flag, depth + 1) for flag in reversed(_flagfile(path))]
    raise ValueError(f"There are more than {MAX_FLAGS} flags.")


def _flagfile(path: str) -> list[str]:
    """Reads a flagfile. absl's reader takes a byte order mark, quotes or a comment for part of a flag."""
    try:
        lines = store.read_text(Path(path.strip()).expanduser(), MAX_FLAGFILE_BYTES).splitlines()
    except (OSError, ValueError) as error:
        raise ValueError(f"The flagfile {one_line(path)!r} cannot be read: {error}.") from None
    found = []
    for number, line in enumerate(lines, 1):
        line = re.split(r"^(?:#|//)|\s#(?:\s|$)", line.strip())[0].removesuffix("\\").strip()
        for part in filter(None, map(str.strip, re.split(r"\s(?=--\w)", line))):
            if not (match := re.fullmatch(r"([-–—]+[\w-]+)(?:\s*[=\s]\s*(.*))?", part)):
                raise ValueError(
                    f"{path}, line {number}: {one_line(part, 60)!r} is no flag. Write --name=value."
                )
            value = match[2] and re.sub(r"""^["'“‘](.*)["'”’]$""", r"\1", match[2])
            found.append(match[1] if value is None else f"{match[1]}={value}")
    return found


def listed(texts: Sequence[str]) -> list[str]:
    return [item for text in texts for item in re.split(r"[,;\s]+", text) if item]


def suites_named(texts: Sequence[str]) -> list[workload.Suite]:
    known = kernels.suites()
    return [known[name] for name in dict.fromkeys(chosen(name, known, "op") for name in listed(texts))]


def dtype_named(text: str) -> str:
    spelled = text.strip().lower().removeprefix("jnp.")
    short = (name for name, others in DTYPES.items() if spelled in others.split())
    return next(short, None) or chosen(spelled, DTYPES, "dtype")


def shapes_of(texts: Sequence[str], suite: workload.Suite) -> list[tuple[int, ...]]:
    example = "x".join(map(str, suite.example))
    fix = f"{suite.name} takes {suite.dims}, as in --shapes={example}"
    spaced = [" ".join(unicodedata.normalize("NFKC", text).split()) for text in texts]
    words = listed([re.sub(r" ?[xX×*] ?", "x", text) for text in spaced])
    if not 0 < len(words) <= MAX_SHAPES:
        raise ValueError(f"Give 1 to {MAX_SHAPES} shapes, not {len(words)}: {fix}.")
    shapes = []
    for word in words:
        parts = word.replace("_", "").split("x")
        if len(parts) != len(suite.example) or not all(re.fullmatch(r"[0-9]{1,20}", part) for part in parts):
            hint = " Commas and spaces separate shapes, not thousands." if len(words) > 1 else ""
            raise ValueError(f"{one_line(word, 60)!r} is no shape: {fix}.{hint}")
        shapes.append(tuple(map(int, parts)))
        if not all(0 < n <= MAX_EXTENT for n in shapes[-1]):
            raise ValueError(f"Each number of a shape is from 1 to {MAX_EXTENT}, but got {word}.")
    return list(dict.fromkeys(shapes))


def shaped_workloads(values: flags.FlagValues, suites: Sequence[workload.Suite]) -> list[workload.Workload]:
    """Returns the workloads that --op, --shapes and --dtype ask for."""
    if len(suites) != 1:
        raise ValueError(f"--shapes goes with one --op, but got {len(suites)}.")
    dtype = dtype_named(values.dtype)
    return [suites[0].at(shape, dtype) for shape in shapes_of(values.shapes, suites[0])]


def output_path(text: str | None, flag: str) -> Path | None:
    """Checks an output file before the run, so that the results are not lost after it."""
    if text is None:
        return None
    path = Path(text.strip()).expanduser()
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"--{flag} cannot write {str(path)!r}. Name a file in a folder that exists.")
    if flag == "plot" and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot writes a .png, .svg or .pdf file, but got {str(path)!r}.")
    if flag == "plot" and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib. Install pallas_spec[plot].")
    return path


def store_path(values: flags.FlagValues) -> Path:
    return Path((values.store or "").strip() or store.default_path()).expanduser()


def measuring_options(values: flags.FlagValues) -> dict[str, Any]:
    from pallas_spec.tuning.measure import timer

    timers = {"cupti": timer.device_time, "wall": timer.wall_time}
    shared = {name: values[name].value for name in ("budget_s", "timeout_s", "jobs", "random_seed")}
    return {**shared, "store": store_path(values), "timer": timers[chosen(values.timer, timers, "timer")]}
