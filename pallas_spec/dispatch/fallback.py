"""Lists in `explain` the calls that plain JAX serves outside any op."""

import functools
from typing import Any

from pallas_spec import settings
from pallas_spec.descriptors.view import view
from pallas_spec.device import DEVICES
from pallas_spec.dispatch.call import Op
from pallas_spec.dispatch.launch import Launch
from pallas_spec.dispatch.selection import Choice
from pallas_spec.op import Problem


def served_by_xla(name: str, reason: str, result: Any) -> Any:
    """Returns `result` through a launch that only carries the reason. Of a tuple, the first does."""
    if isinstance(result, tuple):
        return served_by_xla(name, reason, result[0]), *result[1:]
    operand, device = view(result), settings.current().device or DEVICES["h100"]
    problem = Problem.of(_marker(name, result.ndim), [operand], {}, device)
    return Launch(problem, Choice(None, reason))(operand)


@functools.cache
def _marker(name: str, ndim: int) -> Op:
    dims = " ".join(f"d{d}" for d in range(ndim))
    return Op(name=name, reference=lambda result: result, axes=f"{dims} -> {dims}")
