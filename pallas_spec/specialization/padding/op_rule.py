"""Where the padding of an op's operands ends up, from the op's description and not from its code."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pallas_spec.axes import Names, splittable
from pallas_spec.caches import cached
from pallas_spec.op import Problem
from pallas_spec.specialization.padding.rules import restrided
from pallas_spec.specialization.padding.value import (
    Diverged,
    Leak,
    Pair,
    Run,
    Value,
    extents,
    growing,
    joined,
)


def through_op(problems: Sequence[Any], xs: Sequence[Value], shapes: Sequence[Pair]) -> list[Value]:
    """Follows padding through an op, whose `axes` say along which dimensions its parts are independent."""
    where = f"`{problems[1].op.name}`"
    if not problems[0] or (problems[0].op, problems[0].options) != (problems[1].op, problems[1].options):
        raise Diverged(where)
    op, options, leaves = problems[1].op, problems[1].options, iter(xs)
    axes, causal = op.axes_for(options), op.causal(**options)
    found = []
    for views, names in zip(zip(*(problem.operands for problem in problems)), axes.inputs):
        if views[1] is not None:
            base, *_ = (next(leaves) for _ in jax.tree.leaves(views[1]))
            found += [{names[d]: run} for d, run in _through_view(base, views).items()]
    by_name: dict[Any, Run] = joined(found)
    for name, run in by_name.items():
        is_causal = name in causal and run.is_plain and by_name.get(causal[name]) == run
        if not (splittable(name) or is_causal):
            raise Leak
    outputs = axes.outputs if len(shapes) == len(axes.outputs) else _outputs_present(problems[1])
    results = []
    for shape, names in zip(shapes, outputs):
        dims = list(enumerate(names))
        runs = {d: by_name[name] for d, name in dims if name in by_name and d in growing(shape)}
        complete = {causal.get(name, name) for name in by_name} <= {name for d, name in dims if d in runs}
        results.append(Value(shape, runs, leak=None if complete else where))
    return results


@cached(maxsize=256)
def _outputs_present(problem: Problem) -> list[Names]:
    """Returns the axis names of the results that are not None, cached for all lengths of a bucket."""
    results = jax.eval_shape(problem.reference, *problem.operands)
    outputs = problem.op.axes_for(problem.options).outputs
    results = results if isinstance(results, tuple) else [results]
    return [names for names, x in zip(outputs, results) if x is not None]


def _through_view(base: Value, views: Pair) -> dict[int, Run]:
    """Returns the runs of a view's dimensions."""
    shapes, strides = (views[0].shape, views[1].shape), (views[0].strides, views[1].strides)
    if views[0].size == 0 or not views[1].is_static:
        if base.padded or shapes[0] != shapes[1]:
            raise Leak
        return {}
    if len({np.unravel_index(x.offset, x.base.shape) for x in views}) > 1:
        raise Leak
    runs = restrided(base, shapes, strides) if base.runs else {}
    for d in set(growing(shapes)) - set(runs):
        if strides[0][d] != strides[1][d] and base.runs:
            raise Leak
        if strides[1][d] and not base.padded:  # The leading part of an array of a fixed size.
            runs[d] = Run(extents(shapes, d))
    return runs
