"""vmap for ops: one launch over a longer dimension where the op's axes allow it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from pallas_spec.axes import Axes, splittable
from pallas_spec.launch import Launch
from pallas_spec.notes import reshaped
from pallas_spec.views import View


def batchable(axes: Axes, plan: Callable[..., Launch], launch: Callable[..., Any]) -> Callable[..., Any]:
    """`launch` with a vmap rule. `plan(*operands)` says what would serve a call."""
    call = jax.custom_batching.custom_vmap(launch)

    @call.def_vmap
    def rule(size: int, flags: Sequence[Any], *operands: View | None) -> tuple[Any, Any]:
        leaves, tree = jax.tree.flatten(operands)
        mapped = jax.tree.leaves(flags)

        def one(slices: Sequence[Any]) -> tuple[Any, ...]:
            rest = iter(slices)
            return tree.unflatten([next(rest) if m else x for x, m in zip(leaves, mapped)])

        moving = [x for x, m in zip(leaves, mapped) if m]
        example = one([jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in moving])
        chosen = plan(*example)
        shapes = jax.eval_shape(chosen.problem.reference, *chosen.problem.operands)
        batched = [x is not None and x.base for x in flags]
        only_bases = sum(batched) == len(moving)
        if size and only_bases and (name := _foldable(axes, operands, batched, shapes)):
            folded = [
                _fold(x, size, is_batched, names.index(name)) if x is not None and name in names else x
                for x, is_batched, names in zip(operands, batched, axes.inputs)
            ]
            result = jax.tree.map(lambda x, each: x.reshape(size, *each.shape), call(*folded), shapes)
        elif chosen.choice.kernel is None or not size:
            result = jax.vmap(lambda slices: chosen.problem.reference(*one(slices)))(moving)
        else:
            result = lax.map(lambda slices: call(*one(slices)), moving)
        return result, jax.tree.map(lambda _: True, result)

    return call


def _foldable(
    axes: Axes, operands: Sequence[View | None], batched: Sequence[bool], results: Any
) -> str | None:
    """A name that is outermost in every result and every mapped operand, so that examples stay apart."""
    results = results if isinstance(results, tuple) else (results,)
    arrays = [
        (x.shape, names, needed)
        for x, names, needed in (
            *zip(operands, axes.inputs, batched),
            *zip(results, axes.outputs, [True] * len(results)),
        )
        if x is not None
    ]

    def fits(name: str) -> bool:
        holders = [(shape, names.index(name)) for shape, names, _ in arrays if name in names]
        return (
            splittable(name)
            and all(name in names for _, names, needed in arrays if needed)
            and all(math.prod(shape[:d]) == 1 for shape, d in holders)
            and len({shape[d] for shape, d in holders}) == 1
        )

    repeats = lambda name: sum(name in names and not needed for _, names, needed in arrays)
    return min(filter(fits, arrays[-1][1]), key=repeats, default=None)


def _fold(x: View, size: int, batched: bool, dim: int) -> View:
    stride = x.base.size // size if batched else 0
    stacked = dataclasses.replace(x, shape=(size, *x.shape), strides=(stride, *x.strides))
    return reshaped(stacked, (*x.shape[:dim], size * x.shape[dim], *x.shape[dim + 1 :]))
