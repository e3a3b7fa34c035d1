"""A mixture on a mesh. Each device takes the choices of its own experts, and the devices' terms are summed.

Where one mesh axis splits both the tokens and the experts, the plan gathers the tokens before this and the
sum is a reduce-scatter. Those bytes do not depend on the routing.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from pallas_spec import settings
from pallas_spec.descriptors.view import materialize
from pallas_spec.dispatch.across import Across, MeshAxes
from pallas_spec.kernels.experts.mixture import Operands

_COUNT = len(Operands._fields)


def _once(mesh: MeshAxes, x: Any) -> Any:
    """Keeps the output bias, or its gradient, on the first of the devices that split the hidden features."""
    if x is None or "hidden" not in mesh:
        return x
    return jnp.where(lax.axis_index(mesh["hidden"]) == 0, materialize(x), 0)


def _terms(launch: Callable[..., Any], mesh: MeshAxes, *views: Any, **options: Any) -> Any:
    operands, over = Operands(*views[:_COUNT]), mesh.get("@experts")
    if over:
        first = lax.axis_index(over) * operands.w_gate.shape[0]
        operands = operands._replace(experts=materialize(operands.experts) - first)
        if settings.current().backend != "xla":  # There, JAX would have to transpose the loop over rounds.
            options["share"] = min(options["capacity_factor"] / lax.axis_size(over), 1.0)
    return launch(*operands._replace(b_down=_once(mesh, operands.b_down)), *views[_COUNT:], **options)


def _result(launch: Callable[..., Any], mesh: MeshAxes, *views: Any, **options: Any) -> Any:
    return mesh.total(_terms(launch, mesh, *views, **options))


def _gradients(launch: Callable[..., Any], mesh: MeshAxes, *views: Any, **options: Any) -> Any:
    *others, d_bias = _terms(launch, mesh, *views, **options)
    return mesh.totals((*others, _once(mesh, d_bias)))


result_across, gradients_across = (Across(run, resident=("@experts",)) for run in (_result, _gradients))
