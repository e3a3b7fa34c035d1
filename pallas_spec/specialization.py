"""`specialize`: jit, with the user's say over what a compiled variant is specialized on."""

import concurrent.futures
import functools
import inspect
import types
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, overload

import jax
import numpy as np

from pallas_spec import buckets as padding
from pallas_spec.admission import Admission
from pallas_spec.binding import Bound, Form, relax_views
from pallas_spec.variants import Variant, Variants, difference, key_fields


class Specialized:
    """What `specialize` returns. `constants` is None in the automatic mode."""

    def __init__(
        self,
        fn: Callable[..., Any],
        constants: Collection[str] | None,
        strides: Mapping[str, Any],
        buckets: Mapping[str, Mapping[int, padding.Rule]],
        cut: Mapping[str, Any],
        max_variants: int,
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._name = fn, getattr(fn, "__name__", type(fn).__name__)
        self._declared = constants, strides, buckets, cut
        self._full = inspect.signature(fn)
        self._buckets = {name: padding.Buckets.parse(name, rules) for name, rules in buckets.items()}
        lengths = {f"{name}_length" for name in buckets}
        passed = {name: p for name, p in self._full.parameters.items() if name not in lengths}
        self.__signature__ = self._full.replace(parameters=list(passed.values()))
        self._constants = set(passed) - set(buckets) if constants is None else set(constants)
        self._strides = {path: (d,) if isinstance(d, int) else tuple(d) for path, d in strides.items()}
        self._relaxed = {path.partition(".")[0] for path in strides}
        self._cut = cut
        for option, names in dict(constants=self._constants, strides=self._relaxed, buckets=buckets).items():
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

        self._admission = Admission(self._name, self._apply, max_variants, automatic=constants is None)
        self._forms: dict[Any, Form] = {}
        self._variants: dict[Any, Variant] = {}
        self._warned = False
        traced = lambda bound, *values: self._trace(bound, values)
        traced.__name__ = self._name
        self._jitted = jax.jit(traced, static_argnums=0)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._buckets:
            return self._call_padded(args, kwargs)
        result, variant = self._jitted(*self._admission.bind(*self._ordered(args, kwargs)))
        variant.hit()
        return result

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def variants(self) -> Variants:
        """Each variant's key, hits and compile time, and the fields that set it apart."""
        return Variants(self._variants.values())

    def precompile(self, calls: Iterable[Sequence[Any] | Mapping[str, Any]]) -> None:
        """Compiles ahead of time, in parallel. A call is a tuple or a dict of arguments.

        Arrays may be given as `jax.ShapeDtypeStruct`s.
        """

        def finish(lowered: Any) -> None:
            lowered.compile()
            lowered.out_info[1].compiled()

        def lower(call: Any) -> Any:
            args, kwargs = ((), call) if isinstance(call, Mapping) else (call, {})
            return self._jitted.lower(*self._padded(*self._ordered(args, kwargs), fill=0))

        with concurrent.futures.ThreadPoolExecutor() as pool:
            list(pool.map(finish, map(lower, calls)))

    def _ordered(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Form, list[Any]]:
        way = (len(args), *kwargs)
        if (form := self._forms.get(way)) is None:
            form = self._forms[way] = Form.of(self.__signature__, len(args), list(kwargs), self._constants)
        values = [*args, *kwargs.values(), *form.defaults]
        if form.order is not None:
            values = [values[i] for i in form.order]
        if self._relaxed:
            values = [
                relax_views(n, x, self._strides) if n in self._relaxed else x
                for n, x in zip(form.names, values)
            ]
        return form, values

    def _lengths(self, form: Form, values: Sequence[Any]) -> dict[str, tuple[int, ...]]:
        return {n: self._buckets[n].lengths(x) for n, x in zip(form.names, values) if n in self._buckets}

    def _padded(self, form: Form, values: list[Any], fill: int | None) -> list[Any]:
        """The call with its true lengths last, and padded unless `fill` is None."""
        if not self._buckets:
            return self._admission.bind(form, values)
        lengths = jax.tree.map(np.int32, self._lengths(form, values))
        if fill is not None:
            values = [
                self._buckets[n].pad(x, fill) if n in self._buckets else x for n, x in zip(form.names, values)
            ]
        return self._admission.bind(form, [*values, lengths])

    def _call_padded(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        form, values = self._ordered(args, kwargs)
        lengths = self._lengths(form, values)
        # Under a transformation the check below cannot run, and padding would spare no compilation.
        exact = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(values))
        result, variant = self._jitted(*self._padded(form, values, None if exact else 0))
        if not exact and any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(result)):
            exact, (result, variant) = True, self._jitted(*self._padded(form, values, None))
        variant.hit()
        if not exact and not variant.padding_checked:
            padded = [pair for name, ns in lengths.items() for pair in self._buckets[name].padded(ns)]
            if any(size > n for size, n in padded):
                self._check_padding(lambda fill: self._jitted(*self._padded(form, values, fill))[0], padded)
                variant.padding_checked = all(size > n for size, n in padded)
        for name, axes in self._cut.items():
            result = padding.cut(result, axes, lengths[name][0])
        return result

    def _check_padding(self, run: Callable[[int], Any], padded: Sequence[tuple[int, int]]) -> None:
        if padding.padding_matters(run, padded):
            names = " or ".join(f"`{name}`" for name in self._buckets)
            raise ValueError(
                f"Padding must not change a result, but that of {self._name} depends on what {names} is "
                f"padded with. Give it a parameter `{next(iter(self._buckets))}_length`, and mask what lies "
                f"past that."
            )

    def _arguments(self, bound: Bound, values: Sequence[Any]) -> dict[str, Any]:
        arguments = bound.arguments(values)
        for name, lengths in (values[-1] if self._buckets else {}).items():
            if f"{name}_length" in self._full.parameters:
                arguments[f"{name}_length"] = lengths[0] if len(lengths) == 1 else lengths
        return arguments

    def _apply(self, bound: Bound, values: Sequence[Any]) -> Any:
        call = inspect.BoundArguments(self._full, self._arguments(bound, values))
        return self._fn(*call.args, **call.kwargs)

    def _trace(self, bound: Bound, values: Sequence[Any]) -> tuple[Any, Variant]:
        key = key_fields(bound.arguments(values))
        identity = bound, tuple(key.items())
        variant = self._variants.get(identity)
        variant = variant or Variant(key, difference(key, list(self._variants.values())), bound.general)
        result = self._apply(bound, values)
        general = [v for v in self._variants.values() if v.general and v is not variant]
        if bound.general and general and self._admission.full and not self._warned:
            self._warned = True
            warnings.warn(
                f"{self._name} is past max_variants and still compiles anew for each change in "
                f"{', '.join(difference(key, general))}. For lengths, use buckets=.",
                stacklevel=2,
            )
        self._variants[identity] = variant
        self._admission.record(bound, values)
        return result, variant


@overload
def specialize(fn: Callable[..., Any], *args: Any, **options: Any) -> Specialized: ...
@overload
def specialize(**options: Any) -> Callable[[Callable[..., Any]], Specialized]: ...
def specialize(  # type: ignore[misc]
    fn: Callable[..., Any] | None = None,
    constants: Collection[str] = (),
    strides: Mapping[str, int | Sequence[int]] | None = None,
    buckets: Mapping[str, Mapping[int, padding.Rule]] | None = None,
    max_variants: int = 16,
    cut: Mapping[str, Any] | None = None,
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
    """
    if fn is None:
        return lambda fn: specialize(fn, constants, strides, buckets, max_variants, cut)
    names = None if constants == "auto" else {constants} if isinstance(constants, str) else set(constants)
    declared: list[Any] = [dict(option or {}) for option in (strides, buckets, cut)]
    if isinstance(fn, Specialized):  # A second jit would hand the first one's constants to it as tracers.
        earlier, *options = fn._declared
        names = None if names is None or earlier is None else names | set(earlier)
        fn, declared = fn._fn, [{**old, **new} for old, new in zip(options, declared)]
    return Specialized(fn, names, declared[0], declared[1], declared[2], max_variants)
