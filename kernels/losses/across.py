"""The losses on a mesh: what each device does where the vocabulary or the tokens are split."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_spec import View, view
from pallas_spec.dispatch.across import Across, MeshAxes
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
    return tuple(local.across(mesh["@vocab"], logits.shape[-1]))


def _linear(launch: Launch, mesh: MeshAxes, x: View, w: View, *rest: Any, **options: Any) -> Any:
    """Sums the loss, or the losses and both gradients. Those are summed in the operands' dtype."""
    options["vocab_axes"] += mesh.get("@vocab", ())
    terms = launch(x, w, *rest[:-1], _class_ids(mesh, rest[-1], w.shape[1]), **options)
    if "summed" in options:
        return mesh.total(terms)
    gradients = (g if g is None else _narrow_total(mesh, g, i, x.dtype) for i, g in enumerate(terms[1:], 1))
    return mesh.total(terms[0]), *gradients


def _narrow_total(mesh: MeshAxes, term: Array, result: int, dtype: Any) -> Array:
    if not (over := mesh.sums[result].over):
        return term
    scale: Any = 1
    if dtype == jnp.float16:  # The loss's cotangent comes later, so a power of two keeps the sum in range.
        largest = jnp.abs(term).max(initial=2.0**-100, where=jnp.isfinite(term))
        scale = jnp.ldexp(jnp.float32(1), 15 - jnp.frexp(lax.pmax(largest, over) * lax.axis_size(over))[1])
    return mesh.total((term * scale).astype(dtype), result).astype(term.dtype) / scale


statistics_across, gradient_across, linear_across = (
    Across(run, names=lambda *_, **__: {"vocab": "@vocab"}) for run in (_statistics, _rows, _linear)
)
