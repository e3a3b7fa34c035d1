"""vmap for ops: one call over a longer dimension where the op's axes allow it."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from pallas_spec.axes import Axes, positional, splittable
from pallas_spec.descriptors.view import View
from pallas_spec.dispatch.deferred import Spread, deferred, retraceable
from pallas_spec.dispatch.sharding import on_own_examples
from pallas_spec.notes import reshaped
from pallas_spec.tracing import substituted

# `separately(one, stacks)` maps `one(slices) -> operands` over the stacks, where vmap cannot fold.
type Separately = Callable[[Callable[..., Any], Sequence[Any]], Any]


def foldable(
    axes: Axes,
    call: Callable[..., Any],
    separately: Separately,
    operands: Sequence[View | None],
    spread: Spread | None = None,
) -> Any:
    """Runs `call(*operands)`, which vmap turns into the same call on more rows or a larger batch."""
    tree = jax.tree.structure(tuple(operands))

    def batched(size: int, leaves: Sequence[Any], mapped: Sequence[bool], results: Any) -> Any:
        places = [i for i, is_mapped in enumerate(mapped) if is_mapped]

        def unfolded(*leaves: Any) -> Any:
            one = lambda slices: jax.tree.unflatten(tree, substituted(leaves, places, slices))
            return separately(one, [leaves[i] for i in places])

        stacked = jax.tree.unflatten(tree, leaves)
        batched, each = (
            [x is not None and x.base for x in jax.tree.unflatten(tree, mapped)],
            axes.expanded(stacked),
        )
        name = size and sum(batched) == sum(mapped) and _fold_axis(each, stacked, batched, results)
        if not name:
            return on_own_examples(functools.partial(retraceable, unfolded), leaves, mapped)
        # Under a `*name`, the examples get a dimension of their own, which may stay split.
        apart = all(name not in names for names in axes.inputs)
        folded = [
            _fold(x, size, is_batched, names.index(name), apart) if x is not None and name in names else x
            for x, is_batched, names in zip(stacked, batched, each.inputs)
        ]
        result = foldable(axes, call, separately, folded, spread)
        return jax.tree.map(lambda x, each: x.reshape(size, *each.shape), result, results)

    return deferred(call, operands, batched, spread)


def _fold_axis(
    axes: Axes, operands: Sequence[View | None], batched: Sequence[bool], results: Any
) -> str | None:
    """Finds a name that is outermost in every result and mapped operand, so that examples stay apart."""
    results = results if isinstance(results, tuple) else (results,)
    described = [*zip(operands, axes.inputs, batched), *zip(results, axes.outputs, itertools.repeat(True))]
    arrays = [(x.shape, names, needed) for x, names, needed in described if x is not None]

    def fits(name: str) -> bool:
        holders = [(shape, names.index(name)) for shape, names, _ in arrays if name in names]
        return (
            splittable(name)
            and not positional(name)
            and all(name in names for _, names, needed in arrays if needed)
            and all(math.prod(shape[:d]) == 1 for shape, d in holders)
            and len({shape[d] for shape, d in holders}) == 1
        )

    repeats = lambda name: sum(name in names and not needed for _, names, needed in arrays)
    return min(filter(fits, arrays[-1][1]), key=repeats, default=None)


def _fold(x: View, size: int, batched: bool, dim: int, apart: bool) -> View:
    strides = (x.base.size // size if batched else 0, *x.strides)
    stacked = dataclasses.replace(x, shape=(size, *x.shape), strides=strides, base_size=x.base.size)
    extents = (size, x.shape[dim]) if apart else (size * x.shape[dim],)
    return reshaped(stacked, (*x.shape[:dim], *extents, *x.shape[dim + 1 :]))
