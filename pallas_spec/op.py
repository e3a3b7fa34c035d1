"""The records that define an op: its reference, its kernels and their configs."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_spec.axes import Axes
from pallas_spec.cache_key import describe, tag
from pallas_spec.caches import cached
from pallas_spec.descriptors.tensor import TensorDesc
from pallas_spec.descriptors.view import View, layout_key, materialize
from pallas_spec.device import Device

SEEDS = 4  # How many of the best-ranked configs a search starts from.


class Config(Mapping[str, Any]):
    """One choice of a kernel's tunable values: an immutable mapping whose keys are also attributes."""

    def __init__(self, values: Any = (), /, **more: Any) -> None:
        vars(self).update(values, **more)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"This config has no `{name}`: its fields are {', '.join(self)}.")

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"A config is immutable. Use Config(config, {name}=...).")

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def keys(self) -> KeysView[str]:
        return vars(self).keys()  # `**config` asks for these, and the inherited view runs in Python.

    def __hash__(self) -> int:
        return hash(frozenset(vars(self).items()))

    def __repr__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.items())


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """What one kernel launch is specialized on.

    `operands` is a named tuple of views of ShapeDtypeStructs, with None for those that are absent.
    """

    op: OpDefinition
    operands: Any
    options: Mapping[str, Any]
    device: Device

    def __post_init__(self) -> None:
        object.__setattr__(self, "operands", self.named(self.operands))

    def __reduce__(self) -> tuple[Any, ...]:
        return Problem, (self.op, tuple(self.operands), self.options, self.device)

    def named(self, values: Iterable[Any]) -> Any:
        """Packs one value for each operand into a named tuple."""
        return self.op.axes_for(self.options).named(values)

    @classmethod
    def of(
        cls, op: OpDefinition, operands: Sequence[View | None], options: Mapping[str, Any], device: Device
    ) -> Problem:
        abstract = lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x))
        return cls(op, jax.tree.map(abstract, tuple(operands)), dict(options), device)

    @functools.cached_property
    def _identity(self) -> tuple[Any, ...]:
        leaves, tree = jax.tree.flatten(self.operands)
        return self.op, tree, tuple(leaves), tag(sorted(self.options.items())), self.device

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._identity)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Problem) and self._identity == other._identity

    @property
    def key(self) -> str:
        """The exact key: shapes, dtypes, strides and options."""
        operands = {name: _exact(x) for name, x in self.operands._asdict().items() if x is not None}
        return self._text(operands, self.options)

    @functools.cached_property
    def tuning_key(self) -> str:
        """The key in a store. Token counts are rounded up to a power of two; strides give their order."""
        return self._tuning_key(self.op.untuned)

    @property
    def tuning_keys(self) -> list[str]:
        """The keys whose entries apply: its own, then for the op's `special_case` the general call's."""
        if not self.op.special_case:
            return [self.tuning_key]
        general = self._tuning_key((*self.op.untuned, *self.op.special_case))
        return list(dict.fromkeys([self.tuning_key, general]))

    def _tuning_key(self, untuned: Sequence[str]) -> str:
        op, inputs = self.op, self.op.axes_for(self.options).inputs
        operands = {
            name: _bucketed(x, dims, op.bucketed)
            for name, x, dims in zip(self.operands._fields, self.operands, inputs)
            if x is not None and name not in untuned
        }
        options = {
            name: value is not None if name in op.switches else value
            for name, value in self.options.items()
            if name not in untuned
        }
        return self._text(operands, options)

    def _text(self, operands: Mapping[str, str], options: Mapping[str, Any]) -> str:
        """Prints a key. None and False are left out, so that a new operand or option changes no old key."""
        given = {name: describe(x) for name, x in sorted(options.items()) if x is not None and x is not False}
        lists = (" ".join(f"{name}={text}" for name, text in part.items()) for part in (operands, given))
        return " | ".join(filter(None, (f"{self.op.name} v{self.op.version}", self.device.name, *lists)))

    def reference(self, *operands: View | None) -> Any:
        """Runs the op's plain-JAX form on these operands."""
        return self.op.reference(*map(materialize, operands), **self.options)


def _exact(x: View) -> str:
    layout = "" if x.is_whole else "@" + "+".join(layout_key(x))
    return f"{x.dtype.name}{list(x.shape)}{layout}".replace(" ", "")


def _bucketed(x: View, names: Sequence[str], bucketed: Sequence[str]) -> str:
    extents = [
        pl.next_power_of_2(n) if name.lstrip("*") in bucketed and n > 1 else n
        for n, name in zip(x.shape, names, strict=True)
    ]
    text = f"{x.dtype.name}[{','.join(map(str, extents))}]"
    if x.base_slice is None:
        return text + "/strided"
    dims = [d for d in range(x.ndim) if x.shape[d] > 1 and x.strides[d]]
    order = sorted(dims, key=lambda d: -x.strides[d])
    return text if order == dims else f"{text}/{''.join(map(str, order))}"


def _no_reason(*_: object) -> None:
    return None


@dataclasses.dataclass(frozen=True)
class Heuristics:
    """A kernel's configs and cost model for one problem. Each method is the `Kernel` field of its name."""

    problem: Problem

    def space(self) -> Mapping[str, Sequence[Any]]:
        return {}

    def blocks(self, config: Config) -> Mapping[str, TensorDesc]:
        return {}

    def illegal(self, config: Config) -> str | None:
        return None

    def cost(self, config: Config) -> float:
        return 0.0

    def unsupported(self) -> str | None:
        return None

    def slower(self) -> str | None:
        return None


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Kernel:
    """An implementation of an op on one backend.

    Attributes:
      backend: "mosaic", "triton" or "cudnn".
      name: Tells it from the op's other kernels, in stores and reports. By default, the backend.
      run: `run(problem, config, *views)` returns what the op's reference does, to the last element.
      space: The values of each config field that are worth trying, in order, so that the tuner can
        step to a neighbour. Values are ints, bools or strings.
      blocks: The descriptors that a config gives the operands and results, by name, for reports.
      illegal: Why a config cannot run, or None.
      cost: A model's estimate in seconds, which only ranks configs. Ties keep the order of `space`.
      unsupported: Why no config can serve a problem, or None.
      slower: Why automatic selection should pass this kernel over until a tuning run says otherwise.
        An empty text passes it over with no word in `explain`.
      missing: What to install before it can run, or None.
      architectures: The major compute capabilities that it runs on. Empty means 8 and later.
      poisons: Whether `run` itself returns NaN when a view's traced index is out of range (`View.valid`).
        If not, that takes a pass over its results.
    """

    backend: str
    name: str = ""
    run: Callable[..., Any]
    space: Callable[[Problem], Mapping[str, Sequence[Any]]] = lambda _: {}
    blocks: Callable[[Problem, Config], Mapping[str, TensorDesc]] = lambda *_: {}
    illegal: Callable[[Problem, Config], str | None] = _no_reason
    cost: Callable[[Problem, Config], float] = lambda *_: 0.0
    unsupported: Callable[[Problem], str | None] = _no_reason
    slower: Callable[[Problem], str | None] = _no_reason
    missing: Callable[[], str | None] = _no_reason
    architectures: tuple[int, ...] = ()
    poisons: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", (self.name or self.backend).lower())

    @classmethod
    def of(cls, heuristics: Callable[[Problem], Heuristics], **fields: Any) -> Self:
        """Builds a kernel whose configs, legality and ranking come from `heuristics(problem)`."""
        of_problem = cached(maxsize=256)(lambda problem: heuristics(problem))
        method = lambda name: lambda problem, *config: getattr(of_problem(problem), name)(*config)
        names = ("space", "blocks", "illegal", "cost", "unsupported", "slower")
        methods: dict[str, Any] = {name: method(name) for name in names}
        return cls(**methods | fields)

    def serves(self, backend: str) -> bool:
        """Whether it may run under `ps.backend(backend)`."""
        return backend in ("auto", self.backend)

    def why_unsupported(self, problem: Problem) -> str | None:
        """Returns why this kernel cannot serve `problem` at all, or None."""
        major, minor = problem.device.capability
        if major < 8 or (self.architectures and major not in self.architectures):
            return f"it is not written for sm_{major}{minor}"
        if any(x is not None and x.dtype == jnp.float64 for x in problem.operands):
            return "it takes no float64"
        return self.unsupported(problem)

    def rank(self, problem: Problem) -> int:
        """Orders the kernels of an op: 0 if it expects to win, 1 if not, and 2 if it is for other calls."""
        return {None: 0, "": 2}.get(self.slower(problem), 1)

    def why_invalid(self, problem: Problem, config: Config) -> str | None:
        """Like `illegal`, but first checks a config from a user or a store against the space."""
        space = self.space(problem)
        if set(config) != set(space):
            return f"its fields are {', '.join(space) or 'none'}"
        for name, values in space.items():
            if tag(config[name]) not in map(tag, values):
                return f"{name} is one of {tuple(values)} here, not {config[name]!r}"
        return self.illegal(problem, config)

    def configs(self, problem: Problem) -> Iterator[Config]:
        """Yields every config of the space, legal or not."""
        space = self.space(problem)
        return (Config(zip(space, values)) for values in itertools.product(*space.values()))

    @cached(maxsize=1024)
    def ranked(self, problem: Problem) -> tuple[Config, ...]:
        """Returns the legal configs, cheapest first by the cost model."""
        legal = [config for config in self.configs(problem) if self.illegal(problem, config) is None]
        return tuple(sorted(legal, key=lambda config: self.cost(problem, config)))

    def seeds(self, problem: Problem) -> tuple[Config, ...]:
        """Returns the configs that a search starts from. The first is the untuned default."""
        return self.ranked(problem)[:SEEDS]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Composite(Kernel):
    """An op made of ops: `run` calls other ops, and each of those chooses its own backend and config."""

    backend: str = "composite"

    def serves(self, backend: str) -> bool:
        return backend != "xla"


@dataclasses.dataclass(frozen=True)
class Context:
    """What `Op.forward` and `Op.backward` know of a call.

    Attributes:
      options: The call's static options.
      wanted: A named tuple that says for each operand whether its gradient is asked for.
      launch: `launch(*operands, **changed_options)` runs the op itself, with the caller's `config=`.
      unused: In `backward`, for each result, whether its cotangent is zeros because nothing depends on it.
    """

    options: Mapping[str, Any]
    wanted: Any
    launch: Callable[..., Any]
    unused: Any = None


def _keep_operands(context: Context, *operands: View | None) -> tuple[Any, Any]:
    return context.launch(*operands), operands


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class OpDefinition:
    """The fields of `Op`, which adds the call itself. Dispatch is built on these.

    Attributes:
      name: Its name in keys and reports.
      version: Raise it when stored configs no longer apply.
      reference: `reference(*arrays, **options)` in plain JAX: the `xla` backend, and in float64
        what kernels are checked against.
      kernels: In order of preference.
      axes: Names the operands and all dimensions, as in "x: *rows _width, scale: _width -> *rows _width",
        or is a function of the options that does. See `Axes`.
      bucketed: The names that count tokens. One tuning serves all extents up to the same power of two.
      untuned: The options and operands that do not affect speed, and are left out of the tuning key.
      switches: The options of which the tuning key holds only whether they are None.
      special_case: Values of options, with which more kernels can serve a call. Such a call has a tuning
        key of its own, and until that is tuned takes the entry of the same call without them.
      essential: Whether the reference is so much slower that a kernel's missing extra deserves a warning.
      forward: `forward(context, *views)` returns the result and the residuals for `backward`.
      backward: `backward(context, residuals, cotangent)` returns a gradient or None for each operand,
        in the shape of its view.
      across: `across(launch, mesh_axes, *views, **options)` runs on each shard when a name that some
        result lacks, or an `@name`, is split over devices. `mesh_axes` maps each split name to its mesh
        axes. The default sums the results of `launch(*views, **options)`.
      sample: `sample(problem, views, rng)` turns random floats and zero integers into operands that
        are valid and typical, for the tuner.
      causal: `causal(**options)` gives the unsplit names along which no result depends on a later
        position, so that `specialize` may pad them. It maps each to the name of the results' positions.
      finite: `finite(**options)` is False if finite operands may give NaN, as zeros do in a norm with no
        epsilon. `specialize` then does not count on a weight of 0 to hide the padding in its results.
      lazy_reference: Whether a call that a kernel serves traces the reference only for a platform other than
        CUDA. That saves time, but then nothing holds the kernel's result types to the reference's.
      checked: The part of a result that is held to the accuracy contract.
      gradient_tile: For an op whose results are gradients, `Workload.gradient_tile` of a problem.
    """

    name: str
    reference: Callable[..., Any]
    axes: str | Callable[..., str]
    kernels: Sequence[Kernel] = ()
    version: int = 1
    bucketed: Sequence[str] = ()
    untuned: Sequence[str] = ()
    switches: Sequence[str] = ()
    special_case: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    essential: bool = False
    forward: Callable[..., tuple[Any, Any]] = _keep_operands
    backward: Callable[[Context, Any, Any], Sequence[Any]] | None = None
    across: Callable[..., Any] | None = None
    sample: Callable[..., Sequence[Any]] = lambda problem, views, rng: views
    causal: Callable[..., Mapping[str, str]] = lambda **_: {}
    finite: Callable[..., bool] = lambda **_: True
    lazy_reference: bool = False
    checked: Callable[[Any], Any] = lambda result: result
    gradient_tile: Callable[[Problem], int] = lambda _: 0

    def axes_for(self, options: Mapping[str, Any]) -> Axes:
        axes = Axes.parse(self.axes if isinstance(self.axes, str) else self.axes(**options))
        names = {name.lstrip("*") for names in axes.inputs for name in names}
        if unknown := set(self.bucketed) - names:
            raise ValueError(
                f"{self.name}: `bucketed` names {min(unknown)!r}, but its operands have the dimensions "
                f"{', '.join(sorted(names))}."
            )
        return axes

    def __repr__(self) -> str:
        return f"Op({self.name})"
