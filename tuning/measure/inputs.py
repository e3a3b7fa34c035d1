"""Random operands for one kernel call, and the case that measures its candidates on them."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from pallas_spec.descriptors.view import DynamicStride, View, contiguous_strides, map_present, view
from pallas_spec.dispatch.launch import Launch
from pallas_spec.dispatch.selection import Choice
from pallas_spec.op import Problem
from pallas_spec.store import EMPTY, Entry
from pallas_spec.tuning.autotune.search import XLA, Space
from pallas_spec.tuning.measure.runner import Case, Program
from pallas_spec.workload import normal


def random_operands(problem: Problem, seed: int) -> tuple[View | None, ...]:
    """Builds random floats and zero integers. Run-time strides are a contiguous array's, if those fit."""

    def fill(x: View, i: int) -> View:
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), x)
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        base = normal(seed + i, x.base.shape, x.dtype) if is_float else zeros.base
        packed = [
            pl.align_to(tight, s.multiple_of) if isinstance(s, DynamicStride) else s
            for s, tight in zip(x.strides, contiguous_strides(x.shape))
        ]
        start = 0 if isinstance(x.offset, DynamicStride) else x.offset
        fits = start + sum((n - 1) * max(s, 0) for n, s in zip(x.shape, packed)) < x.base.size
        strides = tuple(
            DynamicStride(s.value + step, s.multiple_of) if fits and isinstance(s, DynamicStride) else s
            for s, step in zip(zeros.strides, packed)
        )
        return dataclasses.replace(zeros, base=base, strides=strides)

    return map_present(fill, problem.operands, itertools.count())


def sampled(problem: Problem, seed: int, operands: Sequence[View | None]) -> tuple[View | None, ...]:
    """Applies the op's `sample` to `operands`, and puts the values back into the problem's own views."""
    made = problem.op.sample(problem, operands, np.random.default_rng(seed))

    def placed(old: View, new: View) -> View:
        if len({jax.tree.structure(old), jax.tree.structure(new)}) == 1 and old.base.shape == new.base.shape:
            return new
        at = dataclasses.replace(old, base=jnp.arange(old.base.size).reshape(old.base.shape)).materialize()
        base = old.base.ravel().at[at].set(new.materialize().astype(old.dtype))
        return dataclasses.replace(old, base=base.reshape(old.base.shape))

    return tuple(None if x is None else placed(x, view(new)) for x, new in zip(operands, made, strict=True))


def case_of(problem: Problem, seed: int) -> Case:
    """Returns the case that runs the problem on random operands. Its labels are store entries."""
    return Case(
        name=problem.key,
        inputs=functools.partial(random_operands, problem, seed),
        finish=functools.partial(sampled, problem, seed),
        program=functools.partial(_program, problem),
        reference=XLA,
        tile=problem.op.gradient_tile(problem),
    )


def _program(problem: Problem, entry: Entry) -> Program:
    launch = Launch(problem, Choice(Space(problem).kernel(entry), "it is being tuned", entry.config))
    run = lambda *operands: problem.op.checked(launch(*operands))
    return Program(run, "xla" if entry == XLA else "auto", EMPTY.path)
