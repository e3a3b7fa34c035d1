"""Splits a call's arguments into what a variant is specialized on and what it takes at run time."""

import dataclasses
import inspect
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from pallas_spec.cache_key import tag
from pallas_spec.descriptors.view import DynamicStride, Stride, View, is_view

ALIGNMENT = 16  # A run-time stride's key keeps its largest power-of-two divisor, up to this.
MAX_CONSTANT_BYTES = 2**20
SCALARS = (bool, int, float, complex, str, np.generic)


@dataclasses.dataclass(frozen=True, eq=False)
class CallLayout:
    """One way of passing arguments, and how to put them in the signature's order.

    Attributes:
      order: Indices into `(*args, *kwargs.values(), *defaults)`, or None if that is the order already.
      defaults: Those of the constants that the caller left out.
      names: The parameter that each ordered value belongs to.
      constants: Which of the ordered values are constants.
      identity: Equal for layouts that pass the same parameters.
      tree: Turns ordered values into a mapping from parameter names.
    """

    order: tuple[int, ...] | None
    defaults: tuple[Any, ...]
    names: tuple[str, ...]
    constants: tuple[int, ...]
    identity: str
    tree: Any

    @classmethod
    def of(
        cls, signature: inspect.Signature, count: int, keywords: Sequence[str], constants: Collection[str]
    ) -> "CallLayout":
        by_keyword = {name: count + i for i, name in enumerate(keywords)}
        given = signature.bind(*range(count), **by_keyword).arguments
        left_out = [p for p in signature.parameters.values() if p.name in constants and p.name not in given]
        left_out = [p for p in left_out if p.default is not p.empty]
        given |= {p.name: count + len(keywords) + i for i, p in enumerate(left_out)}
        places = [{name: given[name]} for name in signature.parameters if name in given]
        order, tree = jax.tree.flatten(places)
        names = tuple(name for place in places for name in place for _ in jax.tree.leaves(place))
        defaults = tuple(p.default for p in left_out)
        static = tuple(i for i, name in enumerate(names) if name in constants)
        return cls(None if order == sorted(order) else tuple(order), defaults, names, static, str(tree), tree)


def split_constant(name: str, value: Any, scalars_only: bool) -> tuple[Any, Any]:
    """Returns a key for the concrete leaves of `value`, and a list of its other leaves."""
    if isinstance(value, SCALARS):
        return tag(value), None
    leaves, tree = jax.tree.flatten(value)
    concrete = [is_constant(x, scalars_only) for x in leaves]
    if (size := sum(getattr(x, "nbytes", 0) for x, b in zip(leaves, concrete) if b)) > MAX_CONSTANT_BYTES:
        raise ValueError(
            f"A constant holds at most {MAX_CONSTANT_BYTES} bytes of arrays, but `{name}` has {size}. "
            f"Take it out of constants=."
        )
    key = tag(tree), tuple(tag(x) if b else None for x, b in zip(leaves, concrete))
    try:
        hash(key)
    except TypeError as error:
        raise TypeError(
            f"A constant must be hashable or a pytree of such values, but `{name}` has an {error}."
        ) from None
    return key, [x for x, b in zip(leaves, concrete) if not b]


def is_constant(leaf: object, scalars_only: bool) -> bool:
    if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
        return False
    return not (scalars_only and isinstance(leaf, jax.Array | np.ndarray))


class Constant:
    """The concrete leaves of an argument, which `fill` joins with the others again."""

    def __init__(self, value: Any, scalars_only: bool) -> None:
        leaves, self.tree = jax.tree.flatten(value)
        private = lambda x: x.copy() if isinstance(x, np.ndarray) else x  # The caller may change theirs.
        self.leaves = [private(x) if is_constant(x, scalars_only) else None for x in leaves]

    def fill(self, others: Sequence[Any] | None) -> Any:
        rest = iter(others or ())
        return jax.tree.unflatten(self.tree, [next(rest) if x is None else x for x in self.leaves])


@dataclasses.dataclass(frozen=True, eq=False)
class StaticArguments:
    """jit's static argument. There is one for each key, so that jit hashes it by identity, which is fast."""

    key: Any
    layout: CallLayout
    constants: Mapping[int, Constant]
    general: bool

    def arguments(self, values: Sequence[Any]) -> dict[str, Any]:
        """Returns the arguments by name, with the constants put back among the run-time `values`."""
        values = values[: len(self.layout.names)]
        filled = [self.constants[i].fill(x) if i in self.constants else x for i, x in enumerate(values)]
        places = jax.tree.unflatten(self.layout.tree, filled)
        return {name: x for place in places for name, x in place.items()}


def relax_views(name: str, value: Any, static: Mapping[str, Sequence[int]] | None) -> Any:
    """Makes run-time values of the offset and of all strides but the `static` ones.

    `static` is keyed by paths such as "batch.keys", and the longest that covers a view applies.
    Views that none covers are left alone. None relaxes every view, and forgets alignment too.
    """

    def relax(path: Any, x: Any) -> Any:
        if not isinstance(x, View) or x.base.size >= 2**31:  # Run-time values are int32.
            return x
        if static is None:
            unaligned = lambda step: DynamicStride(_dynamic(step).value, 1)
            strides = tuple(map(unaligned, x.strides))
            return dataclasses.replace(x, strides=strides, offset=unaligned(x.offset))
        where = f"{name}.{jax.tree_util.keystr(path, simple=True, separator='.')}."
        rule = max((p for p in static if where.startswith(p + ".")), key=len, default=None)
        if rule is None:
            return x
        dims = static[rule]
        if not all(-x.ndim <= d < x.ndim for d in dims):
            raise IndexError(
                f'strides["{rule}"] names the dimensions {dims}, but the view has shape {x.shape}.'
            )
        kept = {d % x.ndim for d in dims}
        strides = tuple(s if d in kept else _dynamic(s) for d, s in enumerate(x.strides))
        return dataclasses.replace(x, strides=strides, offset=_dynamic(x.offset))

    return jax.tree.map_with_path(relax, value, is_leaf=is_view)


def _dynamic(step: Stride) -> DynamicStride:
    if isinstance(step, DynamicStride):
        return step
    return DynamicStride(np.int32(step), math.gcd(step, ALIGNMENT))
