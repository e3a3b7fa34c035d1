"""vmap for ops: one call over a longer dimension where the op's axes allow it."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from pallas_spec.axes import Axes, positional, splittable
from pallas_spec.descriptors.view import View
from pallas_spec.notes import reshaped
from pallas_spec.tracing import substituted

# `separately(one, stacks)` maps `one(slices) -> operands` over the stacks, where vmap cannot fold.
type Separately = Callable[[Callable[..., Any], Sequence[Any]], Any]


def foldable(
    axes: Axes, call: Callable[..., Any], separately: Separately, operands: Sequence[View | None]
) -> Any:
    """Runs `call(*operands)`, which vmap turns into the same call on more rows or a larger batch."""
    leaves, tree = jax.tree.flatten(tuple(operands))
    flat: Any = lambda *xs: call(*jax.tree.unflatten(tree, xs))
    jaxpr, results = jax.make_jaxpr(flat, (), None, True)(*leaves)

    def rule(size: int, leaves: Sequence[Any], mapped: Sequence[bool]) -> Any:
        places = [i for i, is_mapped in enumerate(mapped) if is_mapped]
        one = lambda slices: jax.tree.unflatten(tree, substituted(leaves, places, slices))
        stacked = jax.tree.unflatten(tree, leaves)
        batched = [x is not None and x.base for x in jax.tree.unflatten(tree, mapped)]
        name = size and sum(batched) == sum(mapped) and _fold_axis(axes, stacked, batched, results)
        if not name:
            return separately(one, [leaves[i] for i in places])
        folded = [
            _fold(x, size, is_batched, names.index(name)) if x is not None and name in names else x
            for x, is_batched, names in zip(stacked, batched, axes.inputs)
        ]
        result = foldable(axes, call, separately, folded)
        return jax.tree.map(lambda x, each: x.reshape(size, *each.shape), result, results)

    return jax.tree.unflatten(jax.tree.structure(results), _call_p.bind(*leaves, jaxpr=jaxpr, rule=rule))


def _run(*leaves: Any, jaxpr: core.ClosedJaxpr, rule: Any) -> Any:
    return core.jaxpr_as_fun(jaxpr)(*leaves)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    of_moving = lambda *values: _run(*substituted(primals, moving, values), **params)
    return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


def _batch(
    leaves: Sequence[Any], dims: Sequence[int | None], *, jaxpr: core.ClosedJaxpr, rule: Any
) -> tuple[Any, Any]:
    leaves = [x if d is None else jax.numpy.moveaxis(x, d, 0) for x, d in zip(leaves, dims)]
    size = next(x.shape[0] for x, d in zip(leaves, dims) if d is not None)
    results = jax.tree.leaves(rule(size, leaves, [d is not None for d in dims]))
    return results, [0] * len(results)


# jax's custom_vmap cannot be differentiated in reverse, so it would have to stand inside custom_vjp.
# There, grad(vmap(f)) would hold one weight gradient for each example before it sums them.
_call_p = core.Primitive("foldable_call")
_call_p.multiple_results = True
_call_p.def_impl(_run)
_call_p.def_effectful_abstract_eval(lambda *_, jaxpr, rule: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(_call_p, mlir.lower_fun(_run))
ad.primitive_jvps[_call_p] = _jvp
batching.primitive_batchers[_call_p] = _batch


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


def _fold(x: View, size: int, batched: bool, dim: int) -> View:
    strides = (x.base.size // size if batched else 0, *x.strides)
    stacked = dataclasses.replace(x, shape=(size, *x.shape), strides=strides, base_size=x.base.size)
    return reshaped(stacked, (*x.shape[:dim], size * x.shape[dim], *x.shape[dim + 1 :]))
