"""Which calls of a specialized function get a variant of their own, and which share the general one."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_spec.cache_key import Static
from pallas_spec.descriptors.view import View, is_view
from pallas_spec.specialization.arguments import (
    CallLayout,
    Constant,
    StaticArguments,
    relax_views,
    split_constant,
)
from pallas_spec.specialization.program import same_program
from pallas_spec.tracing import substituted, trace_references

WORTHWHILE = 0.8  # An automatic variant is kept if it does at most this share of the general one's work.


class LimitReached(Exception):
    """Other threads took the last variants while this one was traced."""


class VariantCache:
    """Decides which variant serves each call of a function, which `apply(static, values)` calls."""

    def __init__(self, name: str, apply: Callable[..., Any], limit: int, automatic: bool) -> None:
        if not isinstance(limit, int) or limit < 0:
            raise ValueError(f"max_variants is an integer from 0, but got {limit!r}.")
        self._name, self._apply, self._limit, self._automatic = name, apply, limit, automatic
        self._interned: dict[Any, StaticArguments] = {}
        self._kept: dict[Any, bool] = {}  # By constants and shapes. Those that were dropped count too.
        self._seen: set[tuple[str, Any]] = set()  # The values of each constant that have a variant.
        self._failures: dict[tuple[str, Any], Exception | None] = {}
        self._comparisons: dict[Any, Callable[[Static[Any]], bool]] = {}
        self._lock = threading.RLock()
        self.full = limit == 0

    def bind(self, layout: CallLayout, values: list[Any]) -> list[Any]:
        """Returns jit's arguments for a call: a `StaticArguments`, and what is left for run time."""
        key, rest = self._split(layout, layout.constants, values, False)
        if (self.full or self._automatic) and not self._deserves_variant(key, rest, layout, values):
            general = self._general(layout, values)
            if self._computes_alike(general):
                return general
            self._set_kept(signature(key, rest), True)
        return [self._intern(key, layout, values), *rest]

    def record(self, static: StaticArguments, values: Sequence[Any]) -> None:
        """Counts a variant that has been traced."""
        if static.general:
            return
        identity = signature(static.key, values)
        with self._lock:
            if self.full and identity not in self._kept:
                raise LimitReached
            self._set_kept(identity, True)
            self._seen |= {(static.layout.names[i], part) for i, part in static.key[2:]}

    @property
    def exceeded(self) -> bool:
        return sum(self._kept.values()) > self._limit

    def _set_kept(self, identity: Any, kept: bool) -> None:
        with self._lock:
            self._kept[identity] = kept
            self.full = len(self._kept) >= self._limit

    def _computes_alike(self, call: Sequence[Any]) -> bool:
        """Whether the general variant gets from its constants what a variant of their own would."""
        static, *values = call
        relaxed = [i in static.layout.constants and i not in static.constants for i in range(len(values))]
        leaves = [(x, flag) for value, flag in zip(values, relaxed) for x in jax.tree.leaves(value)]
        constants = {i: x for i, (x, is_relaxed) in enumerate(leaves) if is_relaxed and _is_on_host(x)}
        if not constants:
            return True
        if any(type(x) is int and abs(x) > np.iinfo(jnp.result_type(int)).max for x in constants.values()):
            return False
        identity = signature(static.key, values)
        if identity not in self._comparisons:
            self._comparisons[identity] = _comparison(functools.partial(self._apply, static), values)
        return self._comparisons[identity](Static(constants))

    def _split(
        self, layout: CallLayout, places: Sequence[int], values: list[Any], general: bool
    ) -> tuple[Any, list[Any]]:
        key, rest = (layout.identity, general), values.copy()
        for i in places:
            part, rest[i] = split_constant(layout.names[i], values[i], self._automatic)
            key += ((i, part),)  # type: ignore[assignment]
        return key, rest

    def _make(self, key: Any, layout: CallLayout, values: Sequence[Any]) -> StaticArguments:
        constants = {i: Constant(values[i], self._automatic) for i, _ in key[2:]}
        return StaticArguments(key, layout, constants, general=key[1])

    def _intern(self, key: Any, layout: CallLayout, values: Sequence[Any]) -> StaticArguments:
        return self._interned.get(key) or self._interned.setdefault(key, self._make(key, layout, values))

    def _deserves_variant(self, key: Any, rest: list[Any], layout: CallLayout, values: list[Any]) -> bool:
        identity = signature(key, rest)
        if identity not in self._kept and not self.full:
            needed = any(self._is_new_and_untraceable(layout, i, values) for i in layout.constants)
            own = [self._make(key, layout, values), *rest]
            kept = needed or self._work(own) <= WORTHWHILE * self._work(self._general(layout, values))
            self._set_kept(identity, kept)
        return self._kept.get(identity, False)

    def _work(self, call: Sequence[Any]) -> float:
        """Returns XLA's count of the operations and bytes in the optimized program."""
        static, *values = call
        compiled = jax.jit(functools.partial(self._apply, static)).lower(_abstract(values)).compile()
        cost: Any = compiled.cost_analysis()
        return sum(cost.get(name, 0) for name in ("flops", "transcendentals", "bytes accessed"))

    def _general(self, layout: CallLayout, values: list[Any]) -> list[Any]:
        """Binds a call to the general variant. An untraceable constant stays, if it has a variant."""
        pinned, general = [], values.copy()
        for i, name in enumerate(layout.names):
            failure = self._failure(layout, i, values)
            if failure is None:
                general[i] = relax_views(name, values[i], None)
            elif i in layout.constants and not self._is_new_and_untraceable(layout, i, values):
                pinned.append(i)
            else:
                raise TypeError(
                    f"{self._name} has reached max_variants={self._limit}, and its general variant cannot "
                    f"take `{name}` at run time ({type(failure).__name__}). Raise max_variants, or let the "
                    f"function accept a traced `{name}`."
                ) from failure
        key, rest = self._split(layout, pinned, general, True)
        return [self._intern(key, layout, general), *rest]

    def _is_new_and_untraceable(self, layout: CallLayout, i: int, values: list[Any]) -> bool:
        if self._failure(layout, i, values) is None:
            return False
        key, _ = split_constant(layout.names[i], values[i], self._automatic)
        return (layout.names[i], key) not in self._seen

    def _failure(self, layout: CallLayout, i: int, values: list[Any]) -> Exception | None:
        """Returns what tracing raises when value `i`, and no other, is left for run time."""
        leaves = jax.tree.leaves(values[i], is_leaf=is_view)
        kinds = layout.names[i], tuple(map(type, leaves))
        if kinds not in self._failures:
            self._failures[kinds] = None
            if i in layout.constants or View in kinds[1]:
                relaxed = [relax_views("", x, None) if j == i else x for j, x in enumerate(values)]
                key, rest = self._split(layout, [j for j in layout.constants if j != i], relaxed, True)
                fn = functools.partial(self._apply, self._make(key, layout, relaxed))
                try:
                    jax.eval_shape(fn, _abstract(rest))
                except Exception as error:
                    self._failures[kinds] = error
        return self._failures[kinds]


def _comparison(fn: Callable[..., Any], values: Sequence[Any]) -> Callable[[Static[Any]], bool]:
    """Returns a cached test of whether the general variant `fn(values)` is right for given constants."""
    abstract = _abstract(values)

    def trace(constants: Mapping[int, Any]) -> Any:
        def call(values: Any) -> Any:
            leaves, tree = jax.tree.flatten(values)
            return fn(jax.tree.unflatten(tree, substituted(leaves, constants, constants.values())))

        return trace_references(call, abstract)

    general = trace({})
    return functools.lru_cache(1024)(lambda given: same_program(general, given.value, trace(given.value)))


def _is_on_host(x: object) -> bool:
    return isinstance(x, int | float | complex | np.ndarray | np.generic)


def _abstract(values: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct.like(jax.typeof(0 if type(x) is int else x)), values)


def signature(key: Any, values: Sequence[Any]) -> Any:
    """Tells variants apart: by their constants' key, and the types of the other values."""
    leaves, tree = jax.tree.flatten(list(values))
    return key, tree, *[(aval.shape, aval.dtype, aval.weak_type) for aval in map(jax.typeof, leaves)]
