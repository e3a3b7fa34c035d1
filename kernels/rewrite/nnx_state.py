"""Carries the variables of NNX modules into a trace, and their changes back out."""

import dataclasses
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from pallas_spec.tracing import substituted

_TAG = "pallas_spec.accelerate"


def with_state(
    run: Callable[..., Any], fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Returns `run(lambda: fn(*args, **kwargs))`. `run` traces, and a trace may change only copies."""
    if isinstance(fn, types.MethodType):
        args, fn = (fn.__self__, *args), fn.__func__
    leaves, tree = jax.tree.flatten((fn, args, kwargs), _is_stateful)
    places = [i for i, x in enumerate(leaves) if _is_stateful(x)]
    if not places:
        return run(lambda: fn(*args, **kwargs))
    objects = [leaves[i] for i in places]

    def call() -> Any:
        with nnx.merge_context(_TAG, True) as context:
            copies = context.merge(graph, jax.tree.map(lambda x: x, state))
        before = _contents(copies)
        fn, args, kwargs = jax.tree.unflatten(tree, substituted(leaves, places, copies))
        result = fn(*args, **kwargs)
        paths = {id(x): _Path(path) for path, x in nnx.iter_graph(copies, graph=True) if _is_stateful(x)}
        result = jax.tree.map(lambda x: paths.get(id(x), x), result, is_leaf=lambda x: id(x) in paths)
        after = _contents(copies)
        with nnx.split_context(_TAG) as context:
            new_graph, new_state = context.split(copies)
        if after[0] != before[0]:  # An attribute has changed, as in `eval()`.
            return result, new_graph, new_state
        changed = (x for x in nnx.to_flat_state(new_state) if not _same(before[1][x[0]], after[1][x[0]]))
        return result, None, nnx.from_flat_state(changed)

    with nnx.update_context(_TAG):
        with nnx.split_context(_TAG) as context:
            graph, state = context.split(objects)
        result, new_graph, changes = run(call)
        with nnx.merge_context(_TAG, False) as context:
            if new_graph is not None:
                context.merge(new_graph, changes)
            elif changes:  # The others may belong to an outer trace, which forbids setting them.
                nnx.update(objects, changes)
    original = lambda x: dict(nnx.iter_graph(objects, graph=True))[x.path] if isinstance(x, _Path) else x
    return jax.tree.map(original, result)


@dataclasses.dataclass
class _Path:
    """Stands in the result for a part of the arguments, so that the original is returned and not its copy."""

    path: tuple[Any, ...]


def _is_stateful(x: object) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _contents(objects: Sequence[Any]) -> tuple[Any, dict[Any, list[Any]]]:
    graph, state = nnx.split(objects, graph=True)
    return graph, {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(state)}


def _same(before: Sequence[Any], after: Sequence[Any]) -> bool:
    return [*map(id, before)] == [*map(id, after)]
