"""The dtypes that ops take."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_spec.views import Operand, view

# float64 exists only under jax_enable_x64, where the xla backend serves it.
FLOATS = tuple(map(jnp.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)))


def wide(dtype: Any) -> np.dtype:
    """The dtype that sums run in."""
    return jnp.promote_types(dtype, jnp.float32)


def require_floats(op: str, **operands: Operand | None) -> None:
    for name, x in operands.items():
        if x is not None and view(x).dtype not in FLOATS:
            raise TypeError(
                f"{op}: `{name}` must be bfloat16, float16 or float32, but got {x.dtype}. "
                f"Cast it with astype."
            )


def require_integers(op: str, **operands: Operand | None) -> None:
    for name, x in operands.items():
        if x is not None and not jnp.issubdtype(view(x).dtype, jnp.integer):
            raise TypeError(f"{op}: `{name}` must hold integers, but got {x.dtype}. Cast it with astype.")
