"""The worker process's side of measuring: it compiles, checks and times programs."""

import contextlib
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from absl import flags
from jax.typing import DTypeLike

from pallas_spec import settings
from pallas_spec.descriptors.view import poison
from pallas_spec.device import Device
from pallas_spec.dispatch.selection import NotInstalled
from pallas_spec.explanation import explain
from pallas_spec.store import Store
from pallas_spec.tuning.formatting import one_line
from pallas_spec.tuning.measure import accuracy
from pallas_spec.tuning.measure.timer import Timer, device_time, memcpy_bytes, wall_time

SLOW_FACTOR = 4  # A slow program that takes this many times the fastest's time is timed only twice.
TIMING_SECONDS = 1.5  # Slow programs get fewer repeats than were asked for, but at least three.
_INPUTS, _EXACT, _COMPARISON = ("inputs",), ("exact",), ("comparison",)  # Compiled beside the programs.

type Job = tuple[str, Hashable]  # The name of a case, and the label of one of its programs.


@dataclasses.dataclass(frozen=True)
class Program:
    """One way to compute a case. Without a `store`, its calls are untuned."""

    fn: Callable[..., Any]
    backend: str = "auto"
    store: Path | None = None
    jit: bool = True
    foreign: bool = False  # Not JAX, so it cannot be traced, let alone jitted.
    compiler_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Case:
    """Inputs, and programs that should all give the same result on them.

    Attributes:
      name: Unique within a run.
      inputs: Builds the arguments, under jit.
      finish: Adjusts them outside jit.
      program: The program that a label stands for.
      reference: The label of the plain-JAX program.
      donate: The arguments that the programs update in place.
      tile: As in `Workload`.
      wall: Whether it is timed by the wall clock.
      model: Whether it is a layer or a whole model, to which the contract of one op does not apply.
    """

    name: str
    inputs: Callable[[], tuple[Any, ...]]
    program: Callable[[Any], Program]
    reference: Hashable
    finish: Callable[[tuple[Any, ...]], tuple[Any, ...]] = lambda inputs: inputs
    donate: tuple[int, ...] = ()
    tile: Any = 0
    wall: bool = False
    model: bool = False


@dataclasses.dataclass(frozen=True)
class Outcome:
    """`error` says why a program did not run, and `wrong` how its result differs from the reference's.

    `not_installed` says that the error is only the lack of a backend's extra.
    """

    seconds: float | None = None
    error: str | None = None
    wrong: str | None = None
    not_installed: bool = False
    compile_seconds: float | None = None
    temporary_bytes: int | None = None
    memcpy_bytes: int = 0
    served: str | None = None  # The backends of its pallas_spec calls.


@dataclasses.dataclass(frozen=True)
class _Compiled:
    """Runs as `call(*inputs, outputs)`. Donated leaf `i`, inputs first, becomes result `sources[i]`."""

    call: Callable[..., Any]
    outcome: Outcome
    outputs: Sequence[jax.ShapeDtypeStruct] = ()
    sources: Sequence[int] = ()


class Runner:
    """Compiles on demand and keeps what it compiled, but holds the arrays of one case at a time."""

    def __init__(self, device: Device, timer: Timer, jobs: int, config: Mapping[str, Any]) -> None:
        flags.FLAGS.mark_as_parsed()  # Some peers read absl flags.
        for name, value in config.items():
            jax.config.update(name, value)
        if timer in (device_time, wall_time):
            jax.local_devices(backend="cuda")  # Raises why CUDA did not start. JAX would go on with the CPU.
        self.device, self.timer, self.jobs = device, timer, jobs
        self.cases: dict[str, Case] = {}
        self.shapes: dict[str, Any] = {}
        self.lowered: dict[Job, Callable[[], Any]] = {}  # Each finishes the compilation.
        self.built: dict[str, dict[Hashable, Any]] = {}  # An Outcome stands for an error.
        self.arrays: dict[tuple[str, str], Any] = {}

    def add(self, case: Case) -> None:
        self.cases[case.name], self.built[case.name] = case, {}

    def forget(self, name: str) -> None:
        del self.cases[name], self.built[name]
        self.arrays.clear()

    def lower(self, wanted: Sequence[Job]) -> None:
        """Does the part of compiling that holds the GIL. Unlike XLA's autotuner, it leaves the GPU alone."""
        list(self._lowering(wanted))

    def compile(self, wanted: Sequence[Job]) -> None:
        """Compiles these programs and what their checks need, in parallel. Errors wait until use."""

        def finish(name: str, part: Hashable) -> None:
            try:
                self.built[name][part] = self.lowered.pop((name, part))()
            except Exception as error:
                self.built[name][part] = _failure(error)

        with ThreadPoolExecutor(self.jobs) as pool:
            for job in self._lowering(wanted):
                pool.submit(finish, *job)

    def warm_up(self, wanted: Sequence[Job]) -> None:
        """Calls the programs that are not jitted once, which is when they compile. Errors wait until use."""
        for name, label in wanted:
            if not (program := self.cases[name].program(label)).jit:
                with contextlib.suppress(Exception):
                    inputs = self._inputs(self.cases[name])
                    with self._within(program):
                        program.fn(*inputs)
        self.arrays.clear()

    def _lowering(self, wanted: Sequence[Job]) -> Iterator[Job]:
        """Lowers in this thread alone, since contexts are thread-local. Yields each part once lowered."""
        needs = lambda name, label: (self.cases[name].reference, _EXACT, _INPUTS, label, _COMPARISON)
        jobs = dict.fromkeys((name, part) for name, label in wanted for part in needs(name, label))
        for name, part in jobs:
            if part in self.built[name]:
                continue
            try:
                if (name, part) not in self.lowered:
                    self.lowered[name, part] = self._lower(self.cases[name], part)
            except Exception as error:
                self.built[name][part] = _failure(error)
            else:
                yield name, part

    @contextlib.contextmanager
    def _within(self, program: Program) -> Iterator[None]:
        with (
            settings.assume_device(self.device),
            settings.backend(program.backend),
            settings.using(settings.UNTUNED if program.store is None else Store.read(program.store)),
        ):
            yield

    def _lower(self, case: Case, part: Hashable) -> Callable[[], Any]:
        reference = case.program(case.reference)
        if case.model and part in (_EXACT, _COMPARISON):
            return lambda: None
        with self._within(reference):
            if case.name not in self.shapes:
                self.shapes[case.name] = jax.eval_shape(case.inputs)
            inputs = self.shapes[case.name]
            if part == _INPUTS:
                return jax.jit(case.inputs).lower().compile
            if part == _EXACT:
                with jax.enable_x64(True):
                    exact = jax.jit(lambda *x: reference.fn(*accuracy.widened(x))).lower(*inputs)
                return lambda: exact.compile({"xla_gpu_autotune_level": 0})  # Its speed is of no interest.
            results = part == _COMPARISON and jax.eval_shape(reference.fn, *inputs)
        if part == _COMPARISON:  # Outside the contexts, as `check` calls it.
            comparisons = accuracy.lower_comparisons(results, case.tile)
            return lambda: [comparison.compile() for comparison in comparisons]
        with self._within(program := case.program(part)):
            return self._lower_program(case, program, inputs)

    def _lower_program(self, case: Case, program: Program, inputs: Any) -> Callable[[], _Compiled]:
        start, fn = time.perf_counter(), jax.jit(program.fn)
        calls = () if program.foreign else explain(fn, *inputs)
        served = "+".join(sorted({call.backend for call in calls} - {"composite"})) or "xla"
        if not program.jit:
            return lambda: _Compiled(lambda *args: program.fn(*args[:-1]), Outcome(served=served))
        results = jax.tree.leaves(fn.eval_shape(*inputs))
        outputs, sources = _reuse(jax.tree.leaves([inputs[i] for i in case.donate]), results, case.model)
        donated = (*case.donate, len(inputs))
        whole = jax.jit(lambda *args: fn(*args[:-1]), donate_argnums=donated, keep_unused=True)
        lowered, lowering = whole.lower(*inputs, outputs), time.perf_counter() - start
        by_cupti = self.timer is device_time and not case.wall
        no_graphs = {"xla_gpu_enable_command_buffer": ""} if by_cupti else {}

        def finish() -> _Compiled:
            start = time.perf_counter()
            executable = lowered.compile({**no_graphs, **program.compiler_options})
            seconds, memory = lowering + time.perf_counter() - start, executable.memory_analysis()
            outcome = Outcome(
                served=served,
                compile_seconds=seconds,
                temporary_bytes=memory and memory.temp_size_in_bytes,
                memcpy_bytes=memcpy_bytes(executable.as_text() or "") if by_cupti else 0,
            )
            return _Compiled(executable, outcome, outputs, sources)

        return finish

    def _part(self, case: Case, part: Hashable) -> Any:
        if isinstance(built := self.built[case.name][part], Outcome):
            raise RuntimeError(built.error)
        return built

    def _cached_arrays(self, case: Case, what: str, make: Callable[[], Any]) -> Any:
        if any(name != case.name for name, _ in self.arrays):
            self.arrays.clear()
        if (case.name, what) not in self.arrays:
            self.arrays[case.name, what] = jax.block_until_ready(make())
        return self.arrays[case.name, what]

    def _inputs(self, case: Case) -> list[Any]:
        def make() -> Any:
            with self._within(case.program(case.reference)):
                return case.finish(self._part(case, _INPUTS)())

        return list(make() if case.donate else self._cached_arrays(case, "inputs", make))

    def _result(self, case: Case, label: Hashable) -> Any:
        """Runs a program once, on poisoned memory, so that what it fails to write cannot pass as right."""
        run = _BoundProgram(case, label, self._part(case, label), self._inputs(case), self.device)
        if size := run.built.outcome.temporary_bytes:
            # The allocator gives the same block to the next request of this size. All ones is NaN.
            jnp.full(size, 0xFF, jnp.uint8).block_until_ready().delete()
        with self._within(case.program(label)):
            result = jax.block_until_ready(run())
        return accuracy.digest(result) if case.model else result

    def _references(self, case: Case) -> tuple[Any, Any]:
        def make() -> tuple[Any, Any]:
            exact = None if case.model else self._part(case, _EXACT)(*self._inputs(case))
            jax.block_until_ready(exact)
            return self._result(case, case.reference), exact

        return self._cached_arrays(case, "references", make)

    def compute_references(self, name: str) -> None:
        """Computes the references."""
        self._references(self.cases[name])

    def check(self, name: str, label: Hashable) -> Outcome:
        case, built = self.cases[name], self.built[name][label]
        if isinstance(built, Outcome):
            return built
        plain, exact = self._references(case)
        try:
            got = self._result(case, label)
        except ImportError as error:  # An unjitted peer that is not installed. The process is still sound.
            return _failure(error)
        if case.model:
            return dataclasses.replace(built.outcome, wrong=accuracy.divergence(got, plain))
        return dataclasses.replace(built.outcome, wrong=accuracy.mismatch(got, plain, exact, case.tile))

    def time_interleaved(self, name: str, labels: Sequence[Hashable], repeats: int) -> list[float]:
        """Returns median times. Each round runs every program once, starting one later than the last."""
        case = self.cases[name]
        timer = wall_time if case.wall and self.timer is device_time else self.timer
        inputs = self._inputs(case)
        runs = [_BoundProgram(case, label, self._part(case, label), inputs, self.device) for label in labels]
        programs = list(map(case.program, labels))
        samples: list[list[float]] = [[] for _ in labels]
        start = time.monotonic()
        for repeat in range(repeats):
            for step in range(len(runs)):
                i = (repeat + step) % len(runs)
                if repeat >= 2 and min(samples[i]) > max(SLOW_FACTOR * min(map(max, samples)), 5e-3):
                    continue
                with contextlib.nullcontext() if programs[i].jit else self._within(programs[i]):
                    samples[i].append(timer(runs[i]))
            if repeat >= 2 and time.monotonic() - start > TIMING_SECONDS:
                break
        return list(map(statistics.median, samples))


def _failure(error: Exception) -> Outcome:
    return Outcome(error=one_line(error), not_installed=isinstance(error, NotInstalled))


def _reuse(donated: Sequence[Any], results: Sequence[Any], model: bool) -> tuple[list[Any], list[int]]:
    """Pairs results with donated buffers as JAX does: in order, by shape and dtype. The rest get new ones."""
    free, sources = dict(enumerate(results)), []
    for x in donated:
        match = next((i for i, y in free.items() if (y.shape, y.dtype) == (x.shape, x.dtype)), None)
        if match is None:
            raise ValueError(f"the donated {x.dtype}{list(x.shape)} does not come back among the results")
        sources.append(match)
        del free[match]
    if model:
        free = {}
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in free.values()], [*sources, *free]


class _BoundProgram:
    """A timer's `Runnable`. The results are written into donated buffers, which start out full of NaN."""

    def __init__(
        self, case: Case, label: Hashable, built: _Compiled, inputs: list[Any], device: Device
    ) -> None:
        self.case, self.label, self.device = case.name, label, device
        self.built, self.inputs, self.memcpy_bytes = built, inputs, built.outcome.memcpy_bytes
        self.donate = case.donate if built.sources else ()
        self.tree = jax.tree.structure(([inputs[i] for i in self.donate], list(built.outputs)))
        self.outputs = jax.block_until_ready([_poisoned(x.shape, x.dtype) for x in built.outputs])

    def __call__(self) -> Any:
        result = self.built.call(*self.inputs, self.outputs)
        if self.built.sources:
            leaves = jax.tree.leaves(result)
            updated, self.outputs = jax.tree.unflatten(self.tree, [leaves[i] for i in self.built.sources])
            for i, x in zip(self.donate, updated):
                self.inputs[i] = x
        return result


@functools.partial(jax.jit, static_argnums=(0, 1))
def _poisoned(shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    return jnp.full(shape, poison(dtype))
