"""Pads dimensions of varying length to a few sizes, on the host, so that padding itself compiles nothing."""

import bisect
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_spec.views import View

type Rule = str | int | Sequence[int]


@dataclasses.dataclass(frozen=True)
class Buckets:
    """How the arrays in the argument `name` are padded: for each dimension, from length to size."""

    name: str
    sizes: Mapping[int, Callable[[int], int]]

    @classmethod
    def parse(cls, name: str, rules: Mapping[int, Rule]) -> "Buckets":
        if not isinstance(rules, Mapping) or not rules or not all(isinstance(dim, int) for dim in rules):
            raise TypeError(
                f'buckets["{name}"] maps dimensions to rules, as in {{1: "pow2"}}, but got {rules!r}.'
            )
        return cls(name, {dim: _sizer(name, rule) for dim, rule in rules.items()})

    def lengths(self, value: Any) -> tuple[int, ...]:
        """The true length of each bucketed dimension."""
        leaves = jax.tree.leaves(value, is_leaf=lambda x: isinstance(x, View))
        if not leaves or not all(
            isinstance(x, np.ndarray | jax.Array | jax.ShapeDtypeStruct) for x in leaves
        ):
            raise TypeError(
                f"`{self.name}` is bucketed, so it must hold arrays, but got {type(value).__name__}."
            )
        try:
            found = {tuple(x.shape[dim] for dim in self.sizes) for x in leaves}
        except IndexError:
            raise IndexError(
                f"buckets names the dimensions {list(self.sizes)} of `{self.name}`, "
                f"but got shapes {[x.shape for x in leaves]}."
            ) from None
        if len(found) > 1:
            raise ValueError(f"The arrays in `{self.name}` share one true length, but got {sorted(found)}.")
        return found.pop()

    def padded(self, lengths: Sequence[int]) -> list[tuple[int, int]]:
        """Each length's size, with the length."""
        return [(size(n), n) for size, n in zip(self.sizes.values(), lengths)]

    def pad(self, value: Any, fill: int) -> Any:
        """`fill` is 0 for zeros, and 1 or -1 for a value at the top or the bottom of the data's range."""
        return jax.tree.map(lambda x: self._pad(x, fill), value)

    def _pad(self, x: Any, fill: int) -> Any:
        shape = list(x.shape)
        for dim, size in self.sizes.items():
            shape[dim] = size(shape[dim])
        if tuple(shape) == x.shape:
            return x
        if isinstance(x, jax.ShapeDtypeStruct):
            return x.update(shape=tuple(shape))
        padded = np.full(shape, fill and _extreme(np.asarray(x), fill), x.dtype)
        padded[tuple(map(slice, x.shape))] = x
        return jax.device_put(padded, x.sharding) if getattr(x, "committed", False) else padded


def _extreme(x: np.ndarray, side: int) -> Any:
    if not jnp.issubdtype(x.dtype, jnp.floating):  # Integers may be indices, so they stay in range.
        return x.max(initial=1) if side > 0 else x.min(initial=0)
    return side * (1 + np.abs(x[np.isfinite(x)]).max(initial=0))


def _sizer(name: str, rule: Rule) -> Callable[[int], int]:
    if isinstance(rule, str) and rule.strip().lower() == "pow2":
        return lambda n: 1 << max(n - 1, 0).bit_length()
    if isinstance(rule, int) and rule > 0:
        return lambda n: -(-n // rule) * rule
    if isinstance(rule, str | int) or not rule or not all(isinstance(n, int) and n > 0 for n in rule):
        raise ValueError(
            f'A bucket rule is "pow2", a positive multiple or a list of sizes, but `{name}` got {rule!r}.'
        )
    sizes = sorted(map(int, rule))

    def listed(n: int) -> int:
        if n > sizes[-1]:
            raise ValueError(
                f"`{name}` has length {n}, but its largest bucket is {sizes[-1]}. Add a larger one."
            )
        return sizes[bisect.bisect_left(sizes, n)]

    return listed


def cut(result: Any, axes: Any, length: int) -> Any:
    """`result`, cut to `length` along `axes`, which is a prefix of it as vmap's `out_axes` is."""

    def one(axis: int | None, x: Any) -> Any:
        if axis is None:
            return x
        if not -x.ndim <= axis < x.ndim:
            raise IndexError(f"cut names axis {axis}, but a result has shape {x.shape}. Use None to skip it.")
        x = x if isinstance(x, jax.core.Tracer) else np.asarray(x)
        return x[(slice(None),) * (axis % x.ndim) + (slice(length),)]

    subtree = lambda axis, part: jax.tree.map(lambda x: one(axis, x), part)
    return jax.tree.map(subtree, axes, result, is_leaf=lambda x: x is None)


def padding_matters(run: Callable[[int], Any], padded: Sequence[tuple[int, int]]) -> bool:
    """Whether `run(fill)` depends on the fill anywhere but in the padding of its own results.

    `padded` pairs sizes with true lengths. A result's dimension of such a size counts as padded.
    """
    lengths = dict(sorted(padded, reverse=True))  # The shortest, where sizes are equal.

    def live(fill: int) -> list[np.ndarray]:
        leaves = [
            x for x in jax.tree.leaves(run(fill)) if not jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended)
        ]
        return [np.asarray(x)[tuple(slice(lengths.get(n)) for n in x.shape)].astype(complex) for x in leaves]

    def distance(xs: Sequence[np.ndarray], ys: Sequence[np.ndarray]) -> np.ndarray:
        return np.array(
            [
                np.abs(np.nan_to_num(x, nan=1e30) - np.nan_to_num(y, nan=1e30)).max(initial=0)
                for x, y in zip(xs, ys)
            ]
        )

    zeros = live(0)
    # Atomic sums differ from run to run, so a second run with zeros says how much is noise.
    noise = distance(zeros, live(0))
    return any(np.any(distance(zeros, live(side)) > 8 * noise) for side in (1, -1))
