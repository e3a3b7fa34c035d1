"""Pads dimensions of varying length to a few sizes, on the host, so that padding itself compiles nothing."""

import bisect
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from pallas_spec.descriptors.view import is_view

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
        """Returns the true length of each bucketed dimension."""
        leaves = jax.tree.leaves(value, is_leaf=is_view)
        arrays = np.ndarray | jax.Array | jax.ShapeDtypeStruct
        if not leaves or not all(isinstance(x, arrays) for x in leaves):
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

    def padded(self, lengths: Sequence[int]) -> list[int]:
        return [size(n) for size, n in zip(self.sizes.values(), lengths)]

    def pad(self, value: Any) -> Any:
        return jax.tree.map(self._pad, value)

    def abstract(self, value: Any, extents: Sequence[int]) -> Any:
        """Returns the shapes of `value`, with these extents in the bucketed dimensions."""
        dtype = lambda x: jax.dtypes.canonicalize_dtype(x.dtype)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(self._shape(x, extents), dtype(x)), value)

    def _shape(self, x: Any, extents: Sequence[int]) -> tuple[int, ...]:
        changed = {dim % x.ndim: extent for dim, extent in zip(self.sizes, extents)}
        return tuple(changed.get(dim, n) for dim, n in enumerate(x.shape))

    def _pad(self, x: Any) -> Any:
        shape = self._shape(x, self.padded([x.shape[dim] for dim in self.sizes]))
        if shape == x.shape:
            return x
        if isinstance(x, jax.ShapeDtypeStruct):
            return x.update(shape=shape)
        padded = np.zeros(shape, x.dtype)
        padded[tuple(map(slice, x.shape))] = x
        return jax.device_put(padded, x.sharding) if getattr(x, "committed", False) else padded


def _sizer(name: str, rule: Rule) -> Callable[[int], int]:
    if isinstance(rule, str) and rule.strip().lower() == "pow2":
        return pl.next_power_of_2
    if isinstance(rule, int) and rule > 0:
        return lambda n: pl.align_to(n, rule)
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


def cut_results(result: Any, axes: Any, length: int) -> Any:
    """Cuts `result` to `length` along `axes`, which is a prefix of it as vmap's `out_axes` is."""

    def one(axis: int | None, x: Any) -> Any:
        if axis is None:
            return x
        if not -x.ndim <= axis < x.ndim:
            raise IndexError(f"cut names axis {axis}, but a result has shape {x.shape}. Use None to skip it.")
        x = x if isinstance(x, jax.core.Tracer) else np.asarray(x)
        return x[(slice(None),) * (axis % x.ndim) + (slice(length),)]

    subtree = lambda axis, part: jax.tree.map(lambda x: one(axis, x), part)
    return jax.tree.map(subtree, axes, result, is_leaf=lambda x: x is None)


def pad_results(result: Any, shapes: Any) -> Any:
    """Pads an unpadded call's result with zeros, to the shapes that a padded call's has."""
    trees: list[Any] = [jax.tree.structure(result), jax.tree.structure(shapes)]

    def one(x: Any, like: Any) -> Any:
        missing = [wanted - n for n, wanted in zip(x.shape, like.shape)]
        fits = x.ndim == like.ndim and any(missing) and min(missing) >= 0
        return jnp.pad(x, [(0, n) for n in missing]) if fits else x

    return jax.tree.map(one, result, shapes) if trees[0] == trees[1] else result
