"""The dtypes that ops take."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_spec.descriptors.view import Operand, View, view
from pallas_spec.notes import before_kernel

# float64 exists only under jax_enable_x64, where the xla backend serves it.
FLOATS = tuple(map(jnp.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)))


def wide(dtype: DTypeLike) -> np.dtype:
    """Returns the dtype that sums of `dtype` accumulate in."""
    dtype = jnp.dtype(dtype)
    return dtype if dtype.kind in "fc" and dtype.itemsize >= 4 else jnp.dtype(jnp.float32)


def common_dtype(*operands: Operand | jax.ShapeDtypeStruct) -> np.dtype:
    """Returns the dtype that `jnp` would promote these operands to."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*(view(x).base for x in operands))


def cast(x: Operand, dtype: DTypeLike) -> View:
    """Casts `x` to `dtype`. If that takes a copy, `explain` reports it."""
    x = view(x)
    if x.dtype == dtype:
        return x
    reason = f"copy of {x.dtype.name}{list(x.shape)}, because it is used as {jnp.dtype(dtype).name}"
    copy = view(before_kernel(reason, lambda x: x.materialize().astype(dtype))(x))
    # A bad traced index must still reach the result, whatever the op does with NaN.
    return dataclasses.replace(copy, traced=tuple(dataclasses.replace(idx, stride=0) for idx in x.traced))


def promoted(op: str, **operands: Operand) -> list[View]:
    """Checks that the operands are floats, and casts them to their common dtype."""
    require_floats(op, **operands)
    dtype = common_dtype(*operands.values())
    return [cast(x, dtype) for x in operands.values()]


def require_floats(op: str, **operands: Operand | None) -> None:
    for name, x in operands.items():
        if x is not None and not isinstance(view(x), View):
            raise TypeError(
                f"{op}: `{name}` cannot be quantized, but got {view(x)}. Call dequantize() on it."
            )
        if x is not None and view(x).dtype not in FLOATS:
            raise TypeError(
                f"{op}: `{name}` must be bfloat16, float16 or float32, but got {x.dtype}. "
                f"Cast it with astype."
            )


def require_integers(op: str, **operands: Operand | None) -> None:
    for name, x in operands.items():
        if x is not None and not jnp.issubdtype(view(x).dtype, jnp.integer):
            raise TypeError(f"{op}: `{name}` must hold integers, but got {x.dtype}. Cast it with astype.")
