"""Decides at which lengths a bucketed function may run on padded arguments."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from pallas_spec.specialization.padding.buckets import Buckets
from pallas_spec.specialization.padding.finite import MayBeNaN
from pallas_spec.specialization.padding.flow import follow
from pallas_spec.specialization.padding.value import Diverged, Leak, Value
from pallas_spec.specialization.variant_cache import signature
from pallas_spec.tracing import trace_references

# Below this length JAX may trace another program, in which extents of 1 broadcast and slices are empty.
LEAST_LENGTH = 3

type Lengths = dict[str, tuple[int, ...]]  # The true ones, by parameter.
type Dims = list[tuple[str, int]]  # Each is a parameter, and a place among its bucketed dimensions.


class PaddingChecks:
    """Checks the padded calls of the specialized function `name`, which `apply(static, values)` calls."""

    def __init__(
        self, name: str, apply: Callable[..., Any], buckets: Mapping[str, Buckets], cut: Mapping[str, Any]
    ) -> None:
        self._name, self._apply, self._buckets, self._cut = name, apply, buckets, cut
        self._checks: dict[Any, VariantCheck] = {}

    def unpadded_shapes(self, call: Sequence[Any], lengths: Lengths) -> Any:
        """Returns None if the padded `call` may run, or its results' shapes if it must run unpadded."""
        groups: dict[tuple[int, int], Dims] = {}  # Of one length and size.
        for name, true in lengths.items():
            for i, extents in enumerate(zip(true, self._buckets[name].padded(true))):
                groups.setdefault(extents, []).append((name, i))
        for (length, size), dims in groups.items():
            if length == size:
                continue
            resized = functools.partial(self._resized, call, lengths, dims)
            check = self._check(call, lengths, dims, functools.partial(resized, size))
            try:
                if not check.allows(length, functools.partial(resized, length)):
                    return check.shapes
            except Leak as why:
                name = dims[0][0]
                raise ValueError(
                    f"Padding must not change a result, but that of `{name}` reaches one of {self._name} "
                    f"through {why}. Give the function a parameter `{name}_length`, mask what lies past "
                    f"that, and use it in place of the array's own size."
                ) from why.__cause__
        return None

    def _check(
        self, call: Sequence[Any], lengths: Lengths, dims: Dims, padded: Callable[[], Any]
    ) -> "VariantCheck":
        static, *values = call
        if (key := (signature(static.key, values), *dims)) not in self._checks:
            marks = {name: tuple((name, i) in dims for i in range(len(ns))) for name, ns in lengths.items()}
            places = enumerate(jax.tree.leaves(marks), len(jax.tree.leaves(values[:-1])))
            cut = next((axes for name, axes in self._cut.items() if (name, 0) in dims), None)
            fn = functools.partial(self._apply, static)
            self._checks[key] = VariantCheck(fn, padded(), cut, [i for i, mark in places if mark])
        return self._checks[key]

    def _resized(self, call: Sequence[Any], lengths: Lengths, dims: Dims, extent: int) -> list[Any]:
        """Returns the values of `call`, with the padded ones as shapes that have `extent` in `dims`."""
        static, *values = call

        def one(name: str, x: Any) -> Any:
            sizes = enumerate(self._buckets[name].padded(lengths[name]))
            return self._buckets[name].abstract(x, [extent if (name, i) in dims else n for i, n in sizes])

        return [one(n, x) if n in self._buckets else x for n, x in zip((*static.layout.names, ""), values)]


class VariantCheck:
    """Checks the padding of one variant, along dimensions that have one length.

    Args:
      fn: Takes one argument.
      call: That argument, padded.
      cut: A prefix of the result, with the axes that are cut to the length.
      lengths: The places of the true lengths among the argument's leaves. A function that reads one is
        trusted to mask its own padding.
    """

    def __init__(self, fn: Callable[..., Any], call: Any, cut: Any, lengths: Sequence[int]) -> None:
        self._fn = fn
        self._padded, self.shapes = trace_references(self._fn, call)
        jaxpr = self._padded.jaxpr
        read = {id(x) for eqn in jaxpr.eqns for x in eqn.invars} | set(map(id, jaxpr.outvars))
        self._trusted = any(id(jaxpr.invars[place]) in read for place in lengths)
        is_none = lambda x: x is None
        self._cuts: list[Any] = [None] * len(jaxpr.outvars)
        if cut is not None:
            self._cuts = jax.tree.leaves(jax.tree.broadcast(cut, self.shapes, is_none), is_none)
        self._verdicts: dict[int, bool] = {}
        self._warned = False

    def allows(self, length: int, call: Callable[[], Any]) -> bool:
        """Whether `call()`, which has this length, may be padded. If not, it runs unpadded.

        Raises `Leak` if the padding or the padded size can reach a result.
        """
        if not self._trusted and length not in self._verdicts:
            try:
                self._compare(length, call())
                self._verdicts[length] = True
            except Diverged as where:
                if length >= LEAST_LENGTH:
                    why = " near ".join(["code that differs without the padding", *where.args])
                    raise Leak(why) from None
                self._verdicts[length] = False
            except MayBeNaN as where:
                self._verdicts[length] = False
                if not self._warned:
                    self._warned = True
                    warnings.warn(
                        f"This bucketed call runs unpadded, and so compiles for each length: the padding may "
                        f"become NaN at {where}, and a causal mask's weight of 0 would not stop that. Rule "
                        f"the NaN out, as with an epsilon, or use kernels.attention.",
                        stacklevel=6,
                    )
        return self._trusted or self._verdicts[length]

    def _compare(self, length: int, call: Any) -> None:
        try:
            unpadded, _ = trace_references(self._fn, call)
        except Exception as error:
            raise Leak(f"its need for a padded size ({type(error).__name__} at length {length})") from error
        inputs = [Value.plain((x.shape, y.shape)) for x, y in zip(unpadded.in_avals, self._padded.in_avals)]
        for x, cut in zip(follow((unpadded, self._padded), inputs), self._cuts):
            rank = len(x.shapes[0])
            if x.leak:
                raise Leak(x.leak)
            if any(run.outer > 1 for run in x.runs.values()):
                raise Leak("a reshape that leaves padding in the middle of a result")
            cuts_padding = cut is not None and -rank <= cut < rank and cut % rank in x.padded
            if cuts_padding and x.shapes[0][cut] < length:
                raise Leak("`cut`, which keeps more of a result than it has unpadded")
