"""Decides whether a bucketed function may run on padded arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from pallas_spec import settings
from pallas_spec.padding.flow import Diverged, follow
from pallas_spec.padding.value import Value

LEAST_LENGTH = 3  # Below it JAX traces other programs, in which extents of 1 broadcast and slices are empty.


def leak(
    fn: Callable[..., Any],
    call_of: Callable[[int], Any],
    length: int,
    size: int,
    cut: Any,
    lengths: Sequence[int],
) -> str | None:
    """What lets the padding or the padded size reach a result of `fn(call_of(size))`, or None.

    `cut` is a prefix of the result, with the axes that are cut to `length`. `lengths` are the places among
    the call's leaves of true lengths. A function that reads one answers for its padding itself.
    """

    def trace(n: int) -> Any:
        with settings.backend("xla"):  # No kernel need be traced.
            return jax.make_jaxpr(lambda call: fn(call), return_shape=True)(call_of(n))

    padded, shapes = trace(size)
    read = {id(x) for eqn in padded.jaxpr.eqns for x in eqn.invars} | set(map(id, padded.jaxpr.outvars))
    if any(id(padded.jaxpr.invars[place]) in read for place in lengths):
        return None
    try:
        unpadded, _ = trace(length)
    except Exception as error:
        return f"its need for a padded size ({type(error).__name__} at length {length})"
    inputs = [Value.plain((x.shape, y.shape)) for x, y in zip(unpadded.in_avals, padded.in_avals)]
    try:
        results = follow((unpadded, padded), inputs)
    except Diverged as where:
        if length < LEAST_LENGTH:
            return leak(fn, call_of, LEAST_LENGTH, max(size, LEAST_LENGTH + 1), cut, lengths)
        return " ".join(
            [
                f"code that differs between the sizes {length} and {size}",
                *(f"near {x}" for x in where.args),
            ]
        )
    cuts = (
        jax.tree.leaves(jax.tree.broadcast(cut, shapes, _is_none), _is_none)
        if cut is not None
        else [None] * len(results)
    )
    return next(filter(None, (_in_result(x, axis, length) for x, axis in zip(results, cuts))), None)


def _is_none(x: Any) -> bool:
    return x is None


def _in_result(x: Value, cut: int | None, length: int) -> str | None:
    if x.leak:
        return x.leak
    if any(run.outer > 1 for run in x.runs.values()):
        return "a reshape that leaves padding in the middle of a result"
    rank = len(x.shapes[0])
    if cut is not None and -rank <= cut < rank and cut % rank in x.padded and x.shapes[0][cut] < length:
        return "`cut`, which keeps more of a result than it has unpadded"
    return None
