"""Attention where devices share a sequence: each attends its own queries to all the keys."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from pallas_spec.descriptors.view import View, view
from pallas_spec.dispatch.across import Across, MeshAxes
from pallas_spec.kernels.flash import dropout
from pallas_spec.kernels.flash.operands import Operands


def _own_queries(launch: Callable[..., Any], mesh: MeshAxes, *operands: View | None, **options: Any) -> Any:
    """Counts the queries' limit, the diagonals and dropout's positions from this device's first query."""
    x = Operands(*operands)
    first = lax.axis_index(mesh["@t"]) * x.q.shape[1] if "@t" in mesh else None
    if first is not None and x.seeds is not None:
        x = x._replace(seeds=view(dropout.from_query(x.seeds.materialize(), first)))
    if first is not None and x.bounds is not None:
        x = x._replace(bounds=view(x.bounds.materialize() + first * jnp.array([-1, 0, 1, 1], jnp.int32)))
        pattern = dataclasses.replace(options["pattern"], offset=True)
        options |= {"pattern": pattern, "diagonals": None, "causal": False}
    return mesh.totals(launch(*x[: len(operands)], **options))


# cuDNN takes no offset, so it gets all the queries.
attention_across = Across(_own_queries, lambda *_, on_cudnn, **__: {} if on_cudnn else {"_t": "@t"})
