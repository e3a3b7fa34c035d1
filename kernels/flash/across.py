"""Attention where devices share a sequence: each attends its own queries to all the keys."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from pallas_spec.descriptors.view import View, view
from pallas_spec.dispatch.across import Across, MeshAxes

_BOUNDS = 5  # Its position among the operands.


def _own_queries(launch: Callable[..., Any], mesh: MeshAxes, *operands: View | None, **options: Any) -> Any:
    """Counts the queries' limit and the diagonals from this device's first query."""
    q, bounds = operands[0], operands[_BOUNDS]
    if "@t" in mesh and q is not None and bounds is not None:
        first = lax.axis_index(mesh["@t"]) * q.shape[1]
        moved = view(bounds.materialize() + first * jnp.array([-1, 0, 1, 1], jnp.int32))
        operands = (*operands[:_BOUNDS], moved, *operands[_BOUNDS + 1 :])
        pattern = dataclasses.replace(options["pattern"], offset=True)
        options |= {"pattern": pattern, "diagonals": None, "causal": False}
    return mesh.totals(launch(*operands, **options))


# cuDNN takes no offset, so it gets all the queries.
attention_across = Across(_own_queries, lambda *_, on_cudnn, **__: {} if on_cudnn else {"_t": "@t"})
