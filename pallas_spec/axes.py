"""Names for an op's dimensions, from which its sharding and its vmap rule follow."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import jax.numpy as jnp

from pallas_spec.descriptors.view import View, map_present
from pallas_spec.notes import reshaped

type Names = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Axes:
    """An einsum-like signature, such as "a: batch m k, b: batch k n -> batch m n".

    An operand's name, before its colon, may be left out.

    The op may run on parts of a named dimension: results with that name are then concatenated, and the
    others summed. Extents may differ under one name, as grouped heads do, and 1 broadcasts.
    `_name` is never split. `*name` stands for any number of dimensions, which the op sees merged into one.
    So does `**name`, but the op's `forward` and `backward` see them apart, and each of them may stay split.
    Along `@name` a part must know where it begins, so only the op's `across` runs on parts, and vmap never.
    """

    inputs: tuple[Names, ...]
    outputs: tuple[Names, ...]
    operand_names: Names

    @classmethod
    @functools.cache
    def parse(cls, text: str) -> Self:
        if text.count("->") != 1:
            raise ValueError(f'axes reads like "m k, k n -> m n", but got {text!r}.')
        operands, results = (side.split(",") for side in text.split("->"))
        labels, _, inputs = zip(*(part.rpartition(":") for part in operands))
        names = tuple(label.strip() or positional_name(i) for i, label in enumerate(labels))
        if len(set(names)) < len(names) or not all(name.isidentifier() for name in names):
            raise ValueError(
                f'Operands need distinct names, as in "a: m k, b: k n -> m n", but got {text!r}.'
            )
        split = lambda side: tuple(tuple(part.split()) for part in side)
        return cls(split(inputs), split(results), names)

    def named(self, values: Iterable[Any]) -> Any:
        """Packs one value for each operand into a named tuple."""
        return _tuple_type(self.operand_names)(*values)

    def check(self, op: str, operands: Sequence[View | None]) -> None:
        if len(operands) != len(self.inputs):
            raise TypeError(f"{op} takes {len(self.inputs)} operands, but got {len(operands)}.")
        for operand, x, names in zip(self.operand_names, operands, self.inputs):
            if x is not None and not isinstance(x, View):
                raise TypeError(
                    f"{op}: `{operand}` is an array or a view, but got {x}. Call dequantize() on it."
                )
            starred = any(name.startswith("*") for name in names)
            if x is not None and (x.ndim < len(names) - 1 if starred else x.ndim != len(names)):
                raise ValueError(
                    f"{op}: `{operand}` has the dimensions [{', '.join(names)}], but got shape {x.shape}."
                )

    def starred(self, operands: Sequence[View | None]) -> dict[str, tuple[int, ...]]:
        """Returns the extents that each `*name` stands for."""
        found: dict[str, tuple[int, ...]] = {}
        for x, names in zip(operands, self.inputs):
            for d, name in enumerate(names):
                if x is not None and name.startswith("*"):
                    extents = x.shape[d : d + x.ndim - len(names) + 1]
                    if found.setdefault(name, extents) != extents:
                        raise ValueError(
                            f"All operands need the same {name.lstrip('*')}, but got {found[name]} and "
                            f"{extents}."
                        )
        return found

    def expanded(self, operands: Sequence[View | None], but: Sequence[str] = ()) -> "Axes":
        """Gives each dimension a name of its own: `*rows` becomes `rows.0 rows.1`, and so on."""
        starred = {name: shape for name, shape in self.starred(operands).items() if name not in but}
        return self._replaced(
            {name: [f"{name.lstrip('*')}.{i}" for i in range(len(shape))] for name, shape in starred.items()}
        )

    def renamed(self, names: Mapping[str, str]) -> "Axes":
        return self._replaced({old: [new] for old, new in names.items()})

    def _replaced(self, parts: Mapping[str, Sequence[str]]) -> "Axes":
        in_one = lambda names: tuple(part for name in names for part in parts.get(name, [name]))
        return Axes(tuple(map(in_one, self.inputs)), tuple(map(in_one, self.outputs)), self.operand_names)

    def merged(self, operands: Sequence[View | None], copy: bool = True) -> tuple[View | None, ...]:
        """Merges the dimensions under each `*name` into one. Without `copy`, only where strides allow."""
        starred = self.starred(operands)

        def merge(x: View, names: Names) -> View:
            extents = iter(x.shape)
            shape = [math.prod(next(extents) for _ in starred.get(name, [1])) for name in names]
            return reshaped(x, shape) if copy else x.try_reshape(shape) or x

        return map_present(merge, operands, self.inputs)

    def merging(self, call: Callable[..., Any], operands: Sequence[View | None]) -> Any:
        """Runs `call` on the merged operands, and splits the merged dimensions in its results."""
        starred, result = self.starred(operands), call(*self.merged(operands))

        def restore(x: Any, names: Names) -> Any:
            return jnp.reshape(
                x, [n for name, size in zip(names, x.shape) for n in starred.get(name, [size])]
            )

        return self.map_outputs(restore, result) if starred else result

    def map_outputs(self, fn: Callable[[Any, Names], Any], result: Any) -> Any:
        """Applies `fn(output, names)` to each output that is not None."""
        if not isinstance(result, tuple):
            return fn(result, self.outputs[0])
        if len(result) != len(self.outputs):
            raise ValueError(
                f"An op's `axes` lists each of its results after the arrow, but it lists {len(self.outputs)} "
                f"and the op returns {len(result)}. Separate them with commas."
            )
        return tuple(None if x is None else fn(x, names) for x, names in zip(result, self.outputs))


def positional_name(position: int) -> str:
    """Returns the name of an operand that `axes` leaves unnamed."""
    return f"x{position}"


@functools.cache
def _tuple_type(names: Names) -> Any:
    return collections.namedtuple("Operands", names)


def splittable(name: str) -> bool:
    return not name.lstrip("*").startswith("_")


def positional(name: str) -> bool:
    return name.startswith("@")
