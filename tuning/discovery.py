"""Finds the problems that can be tuned, in a model, a target or a shape. Nothing here runs a model."""

import dataclasses
import functools
import importlib
import inspect
import math
import os
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.typing import DTypeLike

from pallas_spec import settings
from pallas_spec.descriptors.view import View
from pallas_spec.device import Device
from pallas_spec.dispatch.call import Op
from pallas_spec.dispatch.launch import SHARDS
from pallas_spec.explanation import Call, explain
from pallas_spec.op import Composite, Problem
from pallas_spec.tracing import trace_references
from pallas_spec.tuning.autotune.search import Space
from pallas_spec.tuning.formatting import chosen, one_line
from pallas_spec.workload import Suite, Workload

FIXED = 128  # Random shapes keep smaller numbers as they are: those count heads, groups and the like.

_fresh = jax.make_user_context(None)


@dataclasses.dataclass(frozen=True)
class Task:
    """One tuning key: the problem that stands for it, and how often calls with that key run."""

    problem: Problem
    count: int

    @property
    def key(self) -> str:
        return self.problem.tuning_key

    @property
    def operands(self) -> list[View]:
        return [x for x in self.problem.operands if x is not None]

    @functools.cached_property
    def space(self) -> Space:
        return Space(self.problem)

    @functools.cached_property
    def work(self) -> tuple[float, float]:
        """The reference's matmul arithmetic, and the bytes of operands and results."""
        traced, _ = trace_references(self.problem.reference, *self.problem.operands)
        read = sum(min(x.size, x.base.size) * x.dtype.itemsize for x in self.operands)
        return _flops(traced.jaxpr), read + sum(x.size * x.dtype.itemsize for x in traced.out_avals)

    @property
    def floor(self) -> float:
        """The seconds that `work` takes at the data sheet's peaks."""
        flops, moved = self.work
        return max(flops / self.problem.device.flops, moved / self.problem.device.bandwidth)

    @property
    def dense(self) -> bool:
        """Whether all of `work` has to be done. Masks, lengths and ids let a kernel skip some."""
        return all(jnp.issubdtype(x.dtype, jnp.floating) for x in self.operands)


def _flops(jaxpr: Any) -> float:
    total = 0.0
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "dot_general":
            contracted = [eqn.invars[0].aval.shape[d] for d in eqn.params["dimension_numbers"][0][0]]
            total += 2 * eqn.outvars[0].aval.size * math.prod(contracted)
        elif eqn.primitive.name == "ragged_dot_general":
            total += 2 * eqn.invars[0].aval.size * eqn.outvars[0].aval.shape[-1]
        repeats = eqn.params["length"] if eqn.primitive.name == "scan" else 1
        total += repeats * sum(map(_flops, core.jaxprs_in_params(eqn.params)))
    return total


class _Traced:
    """A function that may return anything, in a form that JAX can trace."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn, self.result = fn, None

    def arrays(self, *args: Any) -> list[jax.Array]:
        self.result = self.fn(*args)
        return [x for x in jax.tree.leaves(self.result) if isinstance(x, jax.Array)]

    @property
    def gave_workloads(self) -> bool:
        items = self.result if isinstance(self.result, list | tuple) else [self.result]
        return bool(items) and all(isinstance(item, Workload) for item in items)


def calls_of(subject: Any, *args: Any) -> list[Call]:
    """Lists the calls in `subject(*args)`, a workload, or a list of either. Targets count as functions."""
    if isinstance(subject, Workload):
        return calls_of(subject.step(), *jax.eval_shape(subject.inputs))
    if isinstance(subject, Sequence):
        return [call for item in subject for call in calls_of(item)]
    if not callable(subject):
        raise TypeError(f"Expected a function, a ps.Workload or a list of them, but got {subject!r}.")
    traced = _Traced(subject)
    calls = list(explain(traced.arrays, *args))
    if traced.gave_workloads:  # Built again, since these may have closed over tracers.
        return calls_of(subject(*args))
    if not any(call.problem in SHARDS for call in calls):
        return calls
    # Over Auto mesh axes, only the compiler knows each shard's shape. It has to meet fresh traces.
    SHARDS.clear()
    with _fresh(object()):
        again = jax.jit(traced.arrays).trace(*args)
        if SHARDS:  # Else another program had the same problem under Auto axes.
            again.lower().compile()
    found = []
    for call in calls:
        shards = [x for x in SHARDS.get(call.problem, ()) if x.problem != call.problem]
        found += [Call(x.problem, x.choice, call.count, ()) for x in shards] or [call]
    return found


def call_op(problem: Problem, *operands: View | None) -> Any:
    """Calls the problem's op with its options, as a model would."""
    assert isinstance(problem.op, Op)
    return problem.op(*operands, **problem.options)


def find_tasks(device: Device, subject: Any, *args: Any) -> list[Task]:
    """Returns a task for each tuning key that a store can affect. Its largest problem stands for it."""
    with settings.assume_device(device), settings.backend("auto"):
        calls = calls_of(subject, *args)
    groups: dict[str, list[Task]] = {}
    tasks = [Task(call.problem, call.count) for call in calls if _is_open(call)]
    for task in [*tasks, *filter(None, map(_special_case, tasks))]:
        if all(x.size for x in task.operands) and task.space.kernels:
            groups.setdefault(task.key, []).append(task)
    size = lambda task: task.count * sum(x.size for x in task.operands)
    return [Task(max(group, key=size).problem, sum(x.count for x in group)) for group in groups.values()]


def _is_open(call: Call) -> bool:
    """Whether a choice is left to tune. A composite with no config only hands on to calls of its own."""
    kernel = call.choice.kernel
    settled = call.reason == "forced" or isinstance(kernel, Composite)
    return call.source != "config=" and not (settled and kernel and not kernel.space(call.problem))


def _special_case(task: Task) -> Task | None:
    """The task's entry serves this case too, so it is tuned if it has a kernel that could not compete."""
    problem = task.problem
    options = {**problem.options, **problem.op.special_case}
    special = Task(dataclasses.replace(problem, options=options), task.count)
    return special if set(special.space.kernels) - set(task.space.kernels) else None


def load_target(target: str) -> Callable[[], Any]:
    """Imports the function that "package.module:function" or "folder/file.py:function" names."""
    where, _, name = (part.strip() for part in target.rpartition(":"))
    name = name.removesuffix("()")
    if not where or not name.isidentifier():
        raise ValueError(f"A target reads module:function or file.py:function, but got {one_line(target)!r}.")
    folder = Path()
    if where.endswith(".py"):
        file = Path(where).expanduser()
        if not file.is_file():
            raise ValueError(f"The target's file {where} does not exist.")
        folder, where = file.parent, file.stem
    sys.path.insert(0, os.path.abspath(folder))
    try:
        module = importlib.import_module(where)
    except Exception as error:
        raise ValueError(f"The target's module {where} cannot be imported: {one_line(error)}") from error
    functions = [n for n, value in vars(module).items() if callable(value) and not n.startswith("__")]
    function = getattr(module, name if name in functions else chosen(name, functions, f"function in {where}"))
    try:
        inspect.signature(function).bind()
    except TypeError:
        raise ValueError(
            f"A target takes no arguments, but {name} takes {inspect.signature(function)}. Name a function "
            f"that builds them and calls it, or that returns a ps.Workload."
        ) from None
    return function


def target_workloads(target: Callable[[], Any], calling: bool = False) -> list[Workload]:
    """Returns a target's workloads. With `calling`, a target that returns arrays is a workload itself."""
    traced = _Traced(target)
    arrays = jax.eval_shape(traced.arrays)
    if traced.gave_workloads:
        result = target()
        return list(result) if isinstance(result, Sequence) else [result]
    if calling and arrays:
        return [Workload(name=getattr(target, "__name__", "target"), fn=traced.arrays, args=tuple)]
    raise ValueError(
        f"To be measured, a target returns a ps.Workload or a list of them, "
        f"but got {'arrays' if arrays else type(traced.result).__name__}."
    )


def random_workloads(suite: Suite, dtype: DTypeLike, seed: int) -> Iterator[Workload]:
    """Yields distinct shapes around the suite's example, by turns small and large, aligned and not."""
    rng, seen = random.Random(f"{seed} {suite.name}"), {suite.example}
    for _ in range(1000):
        low, high = (-5, -1) if len(seen) % 2 else (-1, 0.5)
        step = rng.choice((128, 64, 8, 1))
        draw = lambda n: max(round(n * 2 ** rng.uniform(low, high) / step), 1) * step  # noqa: B023
        shape = tuple(n if n <= FIXED else draw(n) for n in suite.example)
        if shape in seen:
            continue
        try:
            workload = suite.at(shape, dtype)
            with settings.backend("xla"):
                jax.eval_shape(workload.fn, *jax.eval_shape(workload.args))
        except ValueError:
            continue
        seen.add(shape)
        yield workload
