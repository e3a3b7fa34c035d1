"""The losses on a mesh: what each device does where the vocabulary or the tokens are split."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_spec import View, view
from pallas_spec.descriptors.view import materialize
from pallas_spec.dispatch.across import Across, MeshAxes
from pallas_spec.dispatch.sharding import known_equal
from pallas_spec.kernels.losses.objective import Statistics

type Launch = Callable[..., Any]


def _class_ids(mesh: MeshAxes, given: View | None, classes: int) -> View | None:
    """Returns the ids of this device's classes. A call that was traced with no mesh in sight has none."""
    if given is not None or "@vocab" not in mesh:
        return given
    return view(lax.axis_index(mesh["@vocab"]) * classes + jnp.arange(classes, dtype=jnp.int32))


def _rows(
    launch: Launch, mesh: MeshAxes, logits: View, labels: View, ids: Any, *rest: Any, **options: Any
) -> Any:
    return launch(logits, labels, _class_ids(mesh, ids, logits.shape[-1]), *rest, **options)


def _statistics(launch: Launch, mesh: MeshAxes, logits: View, *rest: Any, **options: Any) -> Any:
    local = Statistics(*_rows(launch, mesh, logits, *rest, **options))
    return tuple(local.across(mesh["@vocab"], logits.shape[-1], materialize(rest[-1])))


def _projected(launch: Launch, mesh: MeshAxes, *views: Any, **options: Any) -> Any:
    x, w, labels, weights, ids, *rest = views
    options["vocab_axes"] += mesh.get("@vocab", ())
    return launch(x, w, labels, weights, _class_ids(mesh, ids, w.shape[1]), *rest, **options)


def _linear(launch: Launch, mesh: MeshAxes, *views: Any, **options: Any) -> Any:
    (_, w, *_, scale), over = views, mesh.get("@vocab", ())
    results = _projected(launch, mesh, *views, **options)
    if options["summed"]:
        return mesh.total(results[0]), *known_equal(results[1:], over)
    return tuple(Statistics(*results).across(over, w.shape[1], materialize(scale)))


def _linear_gradients(launch: Launch, mesh: MeshAxes, x: View, *rest: Any, **options: Any) -> Any:
    """Sums the gradients, in the operands' dtype. The values of each token are whole already."""
    results = _projected(launch, mesh, x, *rest, **options)
    gradients = (g if g is None else _narrow_total(mesh, g, i, x.dtype) for i, g in enumerate(results[3:], 3))
    return *known_equal(results[:3], mesh.get("@vocab", ())), *gradients


def _narrow_total(mesh: MeshAxes, term: Array, result: int, dtype: Any) -> Array:
    if not (over := mesh.sums[result].over):
        return term
    scale: Any = 1
    if dtype == jnp.float16:  # The loss's cotangent comes later, so a power of two keeps the sum in range.
        largest = jnp.abs(term).max(initial=2.0**-100, where=jnp.isfinite(term))
        scale = jnp.ldexp(jnp.float32(1), 15 - jnp.frexp(lax.pmax(largest, over) * lax.axis_size(over))[1])
    return mesh.total((term * scale).astype(dtype), result).astype(term.dtype) / scale


statistics_across, gradient_across, linear_across, linear_gradients_across = (
    Across(run, names=lambda *_, **__: {"vocab": "@vocab"})
    for run in (_statistics, _rows, _linear, _linear_gradients)
)
