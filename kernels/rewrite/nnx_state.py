"""Carries the variables of NNX modules into a trace, and their changes back out."""

import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from pallas_spec.tracing import substituted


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
    graph, state = nnx.split(objects, graph=True)

    def call() -> Any:
        copies = nnx.merge(graph, state, copy=True)
        before = _values(copies)
        fn, args, kwargs = jax.tree.unflatten(tree, substituted(leaves, places, copies))
        result = fn(*args, **kwargs)
        after = nnx.to_flat_state(nnx.state(copies, graph=True))
        return result, {path: x for path, x in after if path not in before or _changed(before[path], x)}

    result, changes = run(call)
    if changes:
        nnx.update(objects, nnx.from_flat_state(changes.items()))
    return result


def _is_stateful(x: object) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _values(objects: Sequence[Any]) -> dict[Any, list[Any]]:
    return {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(nnx.state(objects, graph=True))}


def _changed(before: Sequence[Any], variable: Any) -> bool:
    return [*map(id, before)] != [*map(id, jax.tree.leaves(variable))]
