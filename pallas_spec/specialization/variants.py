"""The record of what a specialized function has compiled, and why."""

import dataclasses
import time
from collections.abc import Mapping
from typing import Any

import jax

from pallas_spec.cache_key import describe
from pallas_spec.descriptors.view import View, layout_key


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class Variant:
    """One compiled variant. jit returns it as a static result, so that jit's own cache counts the hits.

    Attributes:
      key: What it is specialized on, by field.
      differs_in: The fields that set it apart from the most similar earlier variant.
      general: Whether its constants and strides are run-time values.
      hits: The calls it served. Under an outer jit, a call is a trace.
      compile_seconds: How long its first call took to trace and compile.
    """

    key: Mapping[str, str]
    differs_in: tuple[str, ...]
    general: bool
    hits: int = 0
    compile_seconds: float | None = None
    started: float = dataclasses.field(default_factory=time.perf_counter, repr=False)

    def hit(self) -> None:
        self.hits += 1
        if self.hits == 1:
            self.compiled()

    def compiled(self) -> None:
        if self.compile_seconds is None:
            self.compile_seconds = time.perf_counter() - self.started

    def __str__(self) -> str:
        why = f"new {', '.join(self.differs_in)}" if self.differs_in else "first"
        key = " ".join(f"{field}={value}" for field, value in self.key.items())
        why = f"general, {why}" if self.general else why
        return f"{self.hits:6} hits {self.compile_seconds or 0:7.3f} s  {why}: {key}"


class Variants(tuple[Variant, ...]):
    """The variants of a function, oldest first. Print it for a table."""

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "No variants yet."


def key_fields(arguments: Mapping[str, Any]) -> dict[str, str]:
    """Prints the key of a call that is being traced: each tracer's type, and each constant's value."""
    fields = {}
    for name, value in arguments.items():
        leaves = jax.tree.leaves_with_path(value, is_leaf=lambda x: x is None or isinstance(x, View))
        for path, leaf in leaves:
            field = name + jax.tree_util.keystr(path)
            if isinstance(leaf, View):
                fields[f"{field}.base"] = str(jax.typeof(leaf.base))
                fields[f"{field}.shape"] = describe(leaf.shape)
                fields[f"{field}.strides"], fields[f"{field}.offset"] = layout_key(leaf)
            else:
                fields[field] = str(jax.typeof(leaf)) if isinstance(leaf, jax.core.Tracer) else repr(leaf)
    return fields


def difference(key: Mapping[str, str], earlier: list[Variant]) -> tuple[str, ...]:
    differing = lambda other: tuple(f for f in {**key, **other.key} if key.get(f) != other.key.get(f))
    return min(map(differing, reversed(earlier)), key=len, default=())
