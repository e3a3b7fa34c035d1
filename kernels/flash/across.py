"""Attention where devices share a sequence: keys pass around a ring, or each device gathers them all."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jax import lax

from pallas_spec import settings
from pallas_spec.descriptors.view import View, map_present, materialize, view
from pallas_spec.dispatch.across import Across, Entry, MeshAxes, Passing, Ring, all_gather
from pallas_spec.kernels.flash.operands import Operands
from pallas_spec.kernels.flash.ring import KEY_AXES, travelling
from pallas_spec.notes import GATHER, named_jit

LEAST_TOKENS = 128  # On each device. Fewer do not fill one tile, so a step would be all launches.


def across(on_ring: Callable[..., Any] | None) -> Across:
    """How an attention op is split. `on_ring` is its `Passing.run`."""
    # cuDNN takes no offset, so it gets all the queries.
    names = lambda *_, on_cudnn, **__: {} if on_cudnn else {"_t": "@t"}
    return Across(_on_all_keys, names, passing=on_ring and Passing("_s", "@t", on_ring, _refusal, ("reach",)))


def _on_all_keys(launch: Callable[..., Any], mesh: MeshAxes, *operands: View | None, **options: Any) -> Any:
    own = functools.partial(_own_queries, launch, mesh["@t"]) if "@t" in mesh else launch
    return mesh.totals(own(*operands, **options))


def _own_queries(launch: Callable[..., Any], axes: Entry, *operands: Any, **options: Any) -> Any:
    """Counts the queries' limit, the diagonals and dropout's positions from this device's first query."""
    x = Operands(*operands)
    x = x.at(lax.axis_index(axes) * x.q.shape[1], 0)
    if x.bounds is not None:
        pattern = dataclasses.replace(options["pattern"], offset=True)
        options |= {"pattern": pattern, "diagonals": None, "causal": False}
    return launch(*map_present(view, x[: len(operands)]), **options)


def _refusal(devices: int, *operands: View | None, on_cudnn: bool, **_: Any) -> str | None:
    x = Operands(*operands)
    if on_cudnn:
        return "cuDNN cannot join partial results"
    if why := ring_refusal(x):
        return why
    if (tokens := min(x.q.shape[1], x.k.shape[1]) // devices) < LEAST_TOKENS:
        return f"a ring takes at least {LEAST_TOKENS} queries and keys on each device, not {tokens}"
    return None


def ring_refusal(x: Operands) -> str | None:
    """Returns why no ring can serve these operands, however many tokens they have, or None."""
    if settings.current().backend == "xla":
        return "the xla backend has no ring"
    if has_all_keys(x):
        return "a ring takes no bias, and no mask with a row for each query"
    return None if x.q.size and x.v.size else "an operand is empty"


def has_all_keys(x: Operands) -> bool:
    """Whether a query's row of an operand has a value for each key, and so cannot travel with them."""
    return x.bias is not None or (x.mask is not None and x.mask.shape[2] > 1)


def gathering(launch: Callable[..., Any], ring: Ring, *operands: Any, **options: Any) -> Any:
    """Stands in for the ring inside a caller's shard_map, where `ring_refusal` gives a reason."""
    x = Operands(*map(materialize, operands))
    note = f"{GATHER}keys are gathered over {ring}, because {ring_refusal(x)}"
    gather = lambda keys: {name: all_gather(y, ring.axes, KEY_AXES[name]) for name, y in keys.items()}
    x = x._replace(**named_jit(note, gather)(travelling(x)))
    return _own_queries(launch, ring.axes, *x.inputs, **options)
