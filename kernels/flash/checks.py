"""Checks of the arguments that `attention` and `paged_attention` have in common."""

import math
from typing import Any

import numpy as np
from jax import Array

from pallas_spec.descriptors.view import Operand, View, materialize
from pallas_spec.dtypes import require_floats, wide
from pallas_spec.kernels.common.tanh import SOFT_CAPS
from pallas_spec.kernels.flash.operands import Scaling


def require_shape(op: str, name: str, x: Any, *shapes: tuple[int, ...]) -> None:
    if x.shape not in shapes:
        allowed = " or ".join(map(str, dict.fromkeys(shapes)))
        raise ValueError(f"{op}: `{name}` must have shape {allowed}, but got {x.shape}. Reshape it.")


def logit_options(
    op: str, q: View, k: View, scale: Any, soft_cap: float | None, sinks: Operand | None
) -> dict[str, Any]:
    """Checks heads and sinks of q and k [_, _, heads, size], and returns the op's `scale` and `soft_cap`."""
    if k.shape[2] == 0 or q.shape[2] % k.shape[2]:
        raise ValueError(
            f"{op}: the query heads must be a multiple of the key heads, but got {q.shape[2]} and "
            f"{k.shape[2]}. Heads are the last dimension but one."
        )
    if sinks is not None:
        require_floats(op, sinks=sinks)
        require_shape(op, "sinks", sinks, (q.shape[2],))
    if soft_cap is not None and not SOFT_CAPS[0] <= float(soft_cap) <= SOFT_CAPS[1]:
        raise ValueError(
            f"{op}: `soft_cap` must be positive and finite, within {SOFT_CAPS}, but got {soft_cap}. "
            f"For no cap, pass None."
        )
    if np.ndim(scale):
        raise ValueError(f"{op}: `scale` must be one number, but got {scale}. Scale the query instead.")
    return {
        "scale": 1 / math.sqrt(max(q.shape[3], 1)) if scale is None else float(scale),
        "soft_cap": soft_cap and float(soft_cap),
    }


def scaled_sinks(sinks: Operand | None, q: Operand, scaling: Scaling) -> Array | None:
    """The ops' `sinks` operand."""
    return None if sinks is None else scaling.in_units(materialize(sinks).astype(wide(q.dtype)))
