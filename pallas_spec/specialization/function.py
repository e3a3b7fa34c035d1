"""`specialize`: jit, with the user's say over what a compiled variant is specialized on."""

import concurrent.futures
import functools
import inspect
import itertools
import types
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, overload

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from pallas_spec.specialization.arguments import CallLayout, StaticArguments, relax_views
from pallas_spec.specialization.padding.buckets import Buckets, Rule, cut_results, pad_results
from pallas_spec.specialization.padding.check import Lengths, PaddingChecks
from pallas_spec.specialization.variant_cache import LimitReached, VariantCache
from pallas_spec.specialization.variants import Variant, Variants, difference, key_fields
from pallas_spec.tracing import substituted

with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


class Specialized:
    """The function that `specialize` returns. `constants` is None in the automatic mode."""

    def __init__(
        self,
        fn: Callable[..., Any],
        constants: Collection[str] | None,
        strides: Mapping[str, Any],
        buckets: Mapping[str, Mapping[int, Rule]],
        cut: Mapping[str, Any],
        max_variants: int,
        donated: Collection[str],
        jit_options: Mapping[str, Any],
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._name = fn, getattr(fn, "__name__", type(fn).__name__)
        self._declared = constants, donated, strides, buckets, cut, jit_options
        self._full = inspect.signature(fn)
        self._buckets = {name: Buckets.parse(name, rules) for name, rules in buckets.items()}
        lengths = {f"{name}_length" for name in buckets}
        passed = {name: p for name, p in self._full.parameters.items() if name not in lengths}
        self.__signature__ = self._full.replace(parameters=list(passed.values()))
        self._constants = set(passed) - set(buckets) if constants is None else set(constants)
        self._strides = {path: (d,) if isinstance(d, int) else tuple(d) for path, d in strides.items()}
        self._relaxed = {path.partition(".")[0] for path in strides}
        self._cut, self._donated, self._jit_options = cut, donated, dict(jit_options)
        options = ("constants", "strides", "buckets", "donate_argnames")
        for option, names in zip(options, (self._constants, self._relaxed, buckets, donated)):
            if unknown := set(names) - set(passed):
                raise ValueError(
                    f"{option} names `{min(unknown)}`, but {self._name} takes {', '.join(passed)}."
                )
        if unknown := set(cut) - set(buckets):
            raise ValueError(f"cut names `{min(unknown)}`, which is not padded. Name it in buckets too.")
        if both := self._constants & set(buckets):
            raise ValueError(
                f"A constant cannot be padded, but `{min(both)}` is in constants and in buckets."
            )

        shardings = self._jit_options.pop("in_shardings", None)
        traced = [name for name in passed if constants is None or name not in constants]
        each = shardings if isinstance(shardings, tuple | list) else itertools.repeat(shardings)
        self._shardings = dict(zip(traced, each))
        self._cache = VariantCache(self._name, self._apply, max_variants, automatic=constants is None)
        self._layouts: dict[Any, CallLayout] = {}
        self._variants: dict[Any, Variant] = {}
        self._warned = False
        self._jits: dict[str, jax.stages.Wrapped] = {}  # By the identity of a layout.
        self._checks = PaddingChecks(self._name, self._apply, self._buckets, cut)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        layout, values = self._ordered(args, kwargs)
        try:
            if self._buckets:
                return self._call_padded(layout, values)
            result, variant = self._jits[layout.identity](*self._cache.bind(layout, values))
        except LimitReached:
            return self(*args, **kwargs)
        variant.hit()
        return result

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def variants(self) -> Variants:
        """Lists each variant's key, hits and compile time, and the fields that set it apart."""
        return Variants(self._variants.values())

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """Lowers a call as jit does. Once compiled, it takes the non-constant arguments, by position."""
        layout, values = self._ordered(args, kwargs)
        (static, *rest), _ = self._padded(layout, values, self._lengths(layout, values))
        places = [i for i, x in enumerate(rest) if i not in static.constants or jax.tree.leaves(x)]
        whole = lambda *given: self._apply(static, substituted(rest, places, given))
        whole.__name__, names = self._name, [(*layout.names, None)[i] for i in places]
        return jax.jit(whole, **self._options(names, 0)).lower(*(rest[i] for i in places))

    def precompile(self, calls: Iterable[Sequence[Any] | Mapping[str, Any]]) -> None:
        """Compiles ahead of time, in parallel. A call is a tuple or a dict of arguments.

        Arrays may be given as `jax.ShapeDtypeStruct`s.
        """

        def finish(lowered: Any) -> None:
            lowered.compile()
            lowered.out_info[1].compiled()

        def lower(call: Any) -> Any:
            args, kwargs = ((), call) if isinstance(call, Mapping) else (call, {})
            layout, values = self._ordered(args, kwargs)
            padded, _ = self._padded(layout, values, self._lengths(layout, values))
            return self._jits[layout.identity].lower(*padded)

        with concurrent.futures.ThreadPoolExecutor() as pool:
            list(pool.map(finish, map(lower, calls)))

    def _options(self, names: Sequence[str | None], first: int) -> dict[str, Any]:
        """Returns jit's options, where its arguments from `first` on belong to these parameters."""
        options = dict(self._jit_options)
        if any(sharding is not None for sharding in self._shardings.values()):
            options["in_shardings"] = tuple(self._shardings.get(name or "") for name in names)
        donated = [i for i, name in enumerate(names, first) if name in self._donated]
        return options | {"donate_argnums": donated}

    def _jit(self, layout: CallLayout) -> jax.stages.Wrapped:
        traced = lambda static, *values: self._trace(static, values)
        traced.__name__ = self._name
        options = self._options([*layout.names, None] if self._buckets else layout.names, 1)
        if "out_shardings" in options:
            options["out_shardings"] = options["out_shardings"], None
        return jax.jit(traced, static_argnums=0, **options)

    def _ordered(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[CallLayout, list[Any]]:
        way = (len(args), *kwargs)
        if (layout := self._layouts.get(way)) is None:
            layout = CallLayout.of(self.__signature__, len(args), list(kwargs), self._constants)
            self._jits.setdefault(layout.identity, self._jit(layout))
            self._layouts[way] = layout
        values = [*args, *kwargs.values(), *layout.defaults]
        if layout.order is not None:
            values = [values[i] for i in layout.order]
        if self._relaxed:
            relax = lambda name, x: relax_views(name, x, self._strides) if name in self._relaxed else x
            values = list(map(relax, layout.names, values))
        return layout, values

    def _lengths(self, layout: CallLayout, values: Sequence[Any]) -> Lengths:
        return {n: self._buckets[n].lengths(x) for n, x in zip(layout.names, values) if n in self._buckets}

    def _bind(self, layout: CallLayout, values: list[Any], lengths: Lengths) -> list[Any]:
        """Returns jit's arguments for the call, with any true lengths last."""
        last = [jax.tree.map(np.int32, lengths)] if self._buckets else []
        return self._cache.bind(layout, values + last)

    def _padded(self, layout: CallLayout, values: list[Any], lengths: Lengths) -> tuple[list[Any], Any]:
        """Pads and binds a call. One that must run unpadded is left as it is, with its results' shapes."""
        padded = [self._buckets[n].pad(x) if n in self._buckets else x for n, x in zip(layout.names, values)]
        call = self._bind(layout, padded, lengths)
        shapes = self._checks.unpadded_shapes(call, lengths)
        return call if shapes is None else self._bind(layout, values, lengths), shapes

    def _call_padded(self, layout: CallLayout, values: list[Any]) -> Any:
        lengths = self._lengths(layout, values)
        if get_opaque_trace_state() != _UNTRACED:  # Under a trace, padding would spare no compilation.
            call, shapes = self._bind(layout, values, lengths), None
        else:
            call, shapes = self._padded(layout, values, lengths)
        result, variant = self._jits[layout.identity](*call)
        variant.hit()
        result = result if shapes is None else pad_results(result, shapes)
        for name, axes in self._cut.items():
            result = cut_results(result, axes, lengths[name][0])
        return result

    def _arguments(self, static: StaticArguments, values: Sequence[Any]) -> dict[str, Any]:
        arguments = static.arguments(values)
        for name, lengths in (values[-1] if self._buckets else {}).items():
            if f"{name}_length" in self._full.parameters:
                arguments[f"{name}_length"] = lengths[0] if len(lengths) == 1 else lengths
        return arguments

    def _apply(self, static: StaticArguments, values: Sequence[Any]) -> Any:
        call = inspect.BoundArguments(self._full, self._arguments(static, values))
        return self._fn(*call.args, **call.kwargs)

    def _trace(self, static: StaticArguments, values: Sequence[Any]) -> tuple[Any, Variant]:
        key = key_fields(static.arguments(values))
        identity = static, tuple(key.items())
        variant = self._variants.get(identity)
        variant = variant or Variant(key, difference(key, list(self._variants.values())), static.general)
        result = self._apply(static, values)
        self._cache.record(static, values)
        alike = [v for v in self._variants.values() if v.general == static.general and v is not variant]
        past = self._cache.full if static.general else self._cache.exceeded
        if past and alike and not self._warned:
            self._warned = True
            why = "With that traced, it would compute something else."
            if static.general:
                why = "For lengths, use buckets=."
            warnings.warn(
                f"{self._name} is past max_variants and still compiles anew for each change in "
                f"{', '.join(difference(key, alike))}. {why}",
                stacklevel=2,
            )
        self._variants[identity] = variant
        return result, variant


def _names(given: Any) -> set[Any]:
    return {given} if isinstance(given, str | int) else set(given or ())


@overload
def specialize(fn: Callable[..., Any], *args: Any, **options: Any) -> Specialized: ...
@overload
def specialize(**options: Any) -> Callable[[Callable[..., Any]], Specialized]: ...
def specialize(
    fn: Callable[..., Any] | None = None,
    constants: Collection[str] = (),
    strides: Mapping[str, int | Sequence[int]] | None = None,
    buckets: Mapping[str, Mapping[int, Rule]] | None = None,
    max_variants: int = 16,
    cut: Mapping[str, Any] | None = None,
    **jit_options: Any,
) -> Any:
    """Like `jax.jit`, with control over what makes a new variant. Also a decorator.

    Args:
      fn: A JAX function. The options name its parameters, however they are passed.
      constants: Parameters whose concrete leaves are compiled in, while tracers stay traced. "auto" tries
        every Python scalar, and keeps a variant only if it removes a fifth of the work.
      strides: For a parameter, or a path into one such as "batch.keys", the dimensions of its views whose
        strides stay static. The other strides and the offset become run-time values.
      buckets: For a parameter, the dimensions to pad with zeros: to "pow2", to a multiple or to one of
        the listed sizes. If `fn` has a parameter `<name>_length`, it receives the true length.
      max_variants: Past this many, new calls go to a general variant with traced constants and strides.
      cut: For a bucketed parameter, the axes of the results to cut back to its length, on the host.
      jit_options: Those of `jax.jit`, such as `donate_argnames`. Static arguments count as constants.
    """
    if fn is None:
        return lambda fn: specialize(fn, constants, strides, buckets, max_variants, cut, **jit_options)
    parameters = list(inspect.signature(fn).parameters)

    def named(kind: str) -> set[str]:
        by_number = {parameters[i] for i in _names(jit_options.pop(f"{kind}_argnums", ()))}
        return by_number | _names(jit_options.pop(f"{kind}_argnames", ()))

    static, donated = named("static"), named("donate")
    names = None if constants == "auto" else _names(constants) | static
    declared: list[Any] = [dict(option or {}) for option in (strides, buckets, cut, jit_options)]
    if isinstance(fn, Specialized):  # A second jit would hand the first one's constants to it as tracers.
        earlier, earlier_donated, *options = fn._declared
        names = None if names is None or earlier is None else names | set(earlier)
        fn, declared = fn._fn, [{**old, **new} for old, new in zip(options, declared)]
        donated |= set(earlier_donated)
    if info := getattr(fn, "_jit_info", None):  # Only the outermost jit donates, and sees Python values.
        names = None if names is None else names | set(info.static_argnames) & set(parameters)
        donated |= set(info.donate_argnames) & set(parameters) - {f"{name}_length" for name in declared[1]}
    return Specialized(fn, names, declared[0], declared[1], declared[2], max_variants, donated, declared[3])
