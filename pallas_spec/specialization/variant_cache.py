"""Which calls of a specialized function get a variant of their own, and which share the general one."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_spec import settings
from pallas_spec.cache_key import Static
from pallas_spec.descriptors.view import View
from pallas_spec.specialization.arguments import (
    CallLayout,
    Constant,
    StaticArguments,
    relax_views,
    split_constant,
)
from pallas_spec.specialization.program import same_program

WORTHWHILE = 0.8  # An automatic variant is kept if it does at most this share of the general one's work.


class Overtaken(Exception):
    """Other threads took the last variants while this one was traced."""


class VariantCache:
    """`apply(bound, values)` calls the function."""

    def __init__(self, name: str, apply: Callable[..., Any], limit: int, automatic: bool) -> None:
        if not isinstance(limit, int) or limit < 0:
            raise ValueError(f"max_variants is an integer from 0, but got {limit!r}.")
        self._name, self._apply, self._limit, self._automatic = name, apply, limit, automatic
        self._bounds: dict[Any, StaticArguments] = {}
        self._kept: dict[
            Any, bool
        ] = {}  # By constants and shapes. Those that were tried and dropped count too.
        self._seen: set[tuple[str, Any]] = set()  # The values of each constant that have a variant.
        self._failures: dict[tuple[str, Any], Exception | None] = {}
        self._generals: dict[Any, _General] = {}
        self._lock = threading.RLock()
        self.full = limit == 0

    def bind(self, form: CallLayout, values: list[Any]) -> list[Any]:
        """jit's arguments for a call: a `StaticArguments`, and what is left for run time."""
        key, rest = self._split(form, form.constants, values, False)
        if (self.full or self._automatic) and not self._admits(key, rest, form, values):
            general = self._general(form, values)
            if self._computes_alike(general):
                return general
            self._decide(signature(key, rest), True)
        return [self._bounds.get(key) or self._intern(key, form, values), *rest]

    def record(self, bound: StaticArguments, values: Sequence[Any]) -> None:
        """Counts a variant that has been traced."""
        if bound.general:
            return
        identity = signature(bound.key, values)
        with self._lock:
            if self.full and identity not in self._kept:
                raise Overtaken
            self._decide(identity, True)
            self._seen |= {(bound.form.names[i], part) for i, part in bound.key[2:]}

    @property
    def exceeded(self) -> bool:
        return sum(self._kept.values()) > self._limit

    def _decide(self, identity: Any, kept: bool) -> None:
        with self._lock:
            self._kept[identity] = kept
            self.full = len(self._kept) >= self._limit

    def _computes_alike(self, call: Sequence[Any]) -> bool:
        """Whether the general variant gets from its constants what a variant of their own would."""
        bound, *values = call
        relaxed = [i in bound.form.constants and i not in bound.constants for i in range(len(values))]
        leaves = [
            (x, is_relaxed) for value, is_relaxed in zip(values, relaxed) for x in jax.tree.leaves(value)
        ]
        constants = {i: x for i, (x, is_relaxed) in enumerate(leaves) if is_relaxed and _is_on_host(x)}
        if not constants:
            return True
        if any(type(x) is int and abs(x) > np.iinfo(jnp.result_type(int)).max for x in constants.values()):
            return False
        identity = signature(bound.key, values)
        if identity not in self._generals:
            self._generals[identity] = _General(functools.partial(self._apply, bound), values)
        return self._generals[identity].serves(Static(constants))

    def _split(
        self, form: CallLayout, places: Sequence[int], values: list[Any], general: bool
    ) -> tuple[Any, list[Any]]:
        key, rest = (form.identity, general), values.copy()
        for i in places:
            part, rest[i] = split_constant(form.names[i], values[i], self._automatic)
            key += ((i, part),)  # type: ignore[assignment]
        return key, rest

    def _make(self, key: Any, form: CallLayout, values: Sequence[Any]) -> StaticArguments:
        return StaticArguments(
            key, form, {i: Constant(values[i], self._automatic) for i, _ in key[2:]}, general=key[1]
        )

    def _intern(self, key: Any, form: CallLayout, values: Sequence[Any]) -> StaticArguments:
        return self._bounds.setdefault(key, self._make(key, form, values))

    def _admits(self, key: Any, rest: list[Any], form: CallLayout, values: list[Any]) -> bool:
        identity = signature(key, rest)
        if identity not in self._kept and not self.full:
            needed = any(self._is_new_and_untraceable(form, i, values) for i in form.constants)
            own = [self._make(key, form, values), *rest]
            self._decide(
                identity, needed or self._work(own) <= WORTHWHILE * self._work(self._general(form, values))
            )
        return self._kept.get(identity, False)

    def _work(self, call: Sequence[Any]) -> float:
        """XLA's count of the operations and bytes in the optimized program."""
        bound, *values = call
        compiled = jax.jit(functools.partial(self._apply, bound)).lower(_abstract(values)).compile()
        cost: Any = compiled.cost_analysis()
        return sum(cost.get(name, 0) for name in ("flops", "transcendentals", "bytes accessed"))

    def _general(self, form: CallLayout, values: list[Any]) -> list[Any]:
        """The general variant's call. What cannot be traced stays bound, if it has a variant already."""
        pinned, general = [], values.copy()
        for i, name in enumerate(form.names):
            failure = self._failure(form, i, values)
            if failure is None:
                general[i] = relax_views(name, values[i], None)
            elif i in form.constants and not self._is_new_and_untraceable(form, i, values):
                pinned.append(i)
            else:
                raise TypeError(
                    f"{self._name} has reached max_variants={self._limit}, and its general variant cannot "
                    f"take `{name}` at run time ({type(failure).__name__}). Raise max_variants, or let the "
                    f"function accept a traced `{name}`."
                ) from failure
        key, rest = self._split(form, pinned, general, True)
        return [self._bounds.get(key) or self._intern(key, form, general), *rest]

    def _is_new_and_untraceable(self, form: CallLayout, i: int, values: list[Any]) -> bool:
        if self._failure(form, i, values) is None:
            return False
        return (form.names[i], split_constant(form.names[i], values[i], self._automatic)[0]) not in self._seen

    def _failure(self, form: CallLayout, i: int, values: list[Any]) -> Exception | None:
        """What tracing raises when value `i`, and no other, is left for run time."""
        leaves = jax.tree.leaves(values[i], is_leaf=lambda x: isinstance(x, View))
        kinds = form.names[i], tuple(map(type, leaves))
        if kinds not in self._failures:
            self._failures[kinds] = None
            if i in form.constants or View in kinds[1]:
                relaxed = [relax_views("", x, None) if j == i else x for j, x in enumerate(values)]
                key, rest = self._split(form, [j for j in form.constants if j != i], relaxed, True)
                try:
                    jax.eval_shape(
                        functools.partial(self._apply, self._make(key, form, relaxed)), _abstract(rest)
                    )
                except Exception as error:
                    self._failures[kinds] = error
        return self._failures[kinds]


class _General:
    """The general variant `fn(values)`. Constants are leaves of `values`, by their places."""

    def __init__(self, fn: Callable[..., Any], values: Sequence[Any]) -> None:
        self._fn, self._values = fn, _abstract(values)
        self._traced = self._trace({})
        self.serves = functools.lru_cache(maxsize=1024)(self._serves)

    def _serves(self, static: Static[Mapping[int, Any]]) -> bool:
        constants = static.value
        return same_program(self._traced, constants, self._trace(constants))

    def _trace(self, constants: Mapping[int, Any]) -> Any:
        def call(values: Any) -> Any:
            leaves, tree = jax.tree.flatten(values)
            return self._fn(jax.tree.unflatten(tree, [constants.get(i, x) for i, x in enumerate(leaves)]))

        with settings.backend("xla"):  # No kernel need be traced.
            return jax.make_jaxpr(call, return_shape=True)(self._values)


def _is_on_host(x: Any) -> bool:
    return isinstance(x, int | float | complex | np.ndarray | np.generic)


def _abstract(values: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct.like(jax.typeof(0 if type(x) is int else x)), values)


def signature(key: Any, values: Sequence[Any]) -> Any:
    """Tells variants apart: by their constants' key, and the types of the other values."""
    leaves, tree = jax.tree.flatten(list(values))
    return key, tree, *[(aval.shape, aval.dtype, aval.weak_type) for aval in map(jax.typeof, leaves)]
