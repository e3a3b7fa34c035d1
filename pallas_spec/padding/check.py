"""Decides at which lengths a bucketed function may run on padded arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from pallas_spec import settings
from pallas_spec.padding.flow import follow
from pallas_spec.padding.value import Diverged, Leak, Value

# Below this length JAX may trace another program, in which extents of 1 broadcast and slices are empty.
LEAST_LENGTH = 3


class Check:
    """Of one variant, along dimensions that have one length.

    Args:
      fn: Takes one argument.
      call: That argument, padded.
      cut: A prefix of the result, with the axes that are cut to the length.
      lengths: The places of the true lengths among the argument's leaves. A function that reads one answers
        for its padding itself.
    """

    def __init__(self, fn: Callable[..., Any], call: Any, cut: Any, lengths: Sequence[int]) -> None:
        self._fn = fn
        self._padded, self.shapes = self._trace(call)
        jaxpr = self._padded.jaxpr
        read = {id(x) for eqn in jaxpr.eqns for x in eqn.invars} | set(map(id, jaxpr.outvars))
        self._trusted = any(id(jaxpr.invars[place]) in read for place in lengths)
        is_none = lambda x: x is None
        self._cuts = (
            [None] * len(jaxpr.outvars)
            if cut is None
            else jax.tree.leaves(jax.tree.broadcast(cut, self.shapes, is_none), is_none)
        )
        self._verdicts: dict[int, bool] = {}

    def _trace(self, call: Any) -> Any:
        with settings.backend("xla"):  # No kernel need be traced.
            return jax.make_jaxpr(lambda call: self._fn(call), return_shape=True)(call)

    def allows(self, length: int, call: Callable[[], Any]) -> bool:
        """Whether `call()`, which has this length, may be padded. If not it is short, and is to run as it is.

        Raises `Leak` if the padding or the padded size can reach a result.
        """
        if not self._trusted and length not in self._verdicts:
            try:
                self._compare(length, call())
                self._verdicts[length] = True
            except Diverged as where:
                if length >= LEAST_LENGTH:
                    raise Leak(
                        " near ".join(["code that differs without the padding", *where.args])
                    ) from None
                self._verdicts[length] = False
        return self._trusted or self._verdicts[length]

    def _compare(self, length: int, call: Any) -> None:
        try:
            unpadded, _ = self._trace(call)
        except Exception as error:
            raise Leak(f"its need for a padded size ({type(error).__name__} at length {length})") from error
        inputs = [Value.plain((x.shape, y.shape)) for x, y in zip(unpadded.in_avals, self._padded.in_avals)]
        for x, cut in zip(follow((unpadded, self._padded), inputs), self._cuts):
            rank = len(x.shapes[0])
            if x.leak:
                raise Leak(x.leak)
            if any(run.outer > 1 for run in x.runs.values()):
                raise Leak("a reshape that leaves padding in the middle of a result")
            if (
                cut is not None
                and -rank <= cut < rank
                and cut % rank in x.padded
                and x.shapes[0][cut] < length
            ):
                raise Leak("`cut`, which keeps more of a result than it has unpadded")
