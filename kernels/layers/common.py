"""What the NNX and the Linen modules compute, once they have their parameters."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.nnx.nn.dtypes import promote_dtype
from jax import Array

from pallas_spec import Op, Problem, kernels, settings, view
from pallas_spec.device import DEVICES
from pallas_spec.dispatch.launch import Launch
from pallas_spec.dispatch.selection import Choice
from pallas_spec.dtypes import FLOATS

type Projection = tuple[Array, Array | None]  # A kernel and its bias.


def norm_obstacle(module: Any, x: Array, mask: Array | None) -> str | None:
    """Why a norm layer of either kind needs Flax's own code, or None."""
    is_last = lambda axes: set(np.ravel(axes) % x.ndim) == {x.ndim - 1}
    if mask is not None:
        return "no kernel takes a mask"
    if module.axis_name is not None:
        return f"the statistics span the axis {module.axis_name!r}"
    if not (is_last(module.reduction_axes) and is_last(module.feature_axes)):
        return "the kernel norms only the last dimension"
    if any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in (x.dtype, module.param_dtype)):
        return "no kernel takes complex numbers"
    return None


def norm(
    x: Array, residual: Array | None, scale: Any, bias: Any, *, dtype: Any, epsilon: float, centred: bool
) -> Any:
    """The norm in `dtype`; with `residual`, that of the sum, and the sum."""
    if residual is not None and not (
        (x.shape, x.dtype) == (residual.shape, residual.dtype) and x.dtype == dtype
    ):
        total = x + residual
        return norm(total, None, scale, bias, dtype=dtype, epsilon=epsilon, centred=centred), total
    common = jnp.promote_types(x.dtype, dtype)  # The kernel's result has the dtype of its input.
    x = x.astype(common if common in FLOATS else jnp.float32)
    if centred:
        result = kernels.layer_norm(x, scale, bias, eps=epsilon, residual=residual)
    else:
        result = kernels.rms_norm(x, scale, eps=epsilon, residual=residual)
    return result.astype(dtype) if residual is None else result


def embed(table: Array, ids: Array, promote: Callable[[Array], Array], elementwise: bool) -> Array:
    """`jnp.take` from the promoted table. An elementwise promotion need only touch the rows looked up."""
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"Embed takes integers, but got {ids.dtype}. Cast them with astype.")
    if jnp.issubdtype(ids.dtype, jnp.signedinteger):
        ids = jnp.asarray(ids, int)  # The table's length may not fit a narrower type.
        ids = jnp.where(ids < 0, ids + len(table), ids)
    return promote(kernels.embedding(table, ids)) if elementwise else kernels.embedding(promote(table), ids)


def embed_obstacle(table: Array) -> str | None:
    if table.dtype not in FLOATS:
        return f"no kernel takes a table of {table.dtype}"
    return "a table of one row is broadcast" if len(table) == 1 else None


def gated_mlp(module: Any, x: Array, projections: Sequence[Projection], residual: Array | None) -> Array:
    """The projections are gate, up and down."""
    flat = (array for projection in projections for array in projection)
    promoted: Any = promote_dtype((x, *flat), dtype=module.dtype)
    x, w_gate, b_gate, w_up, b_up, w_down, b_down = promoted
    matmul = functools.partial(kernels.matmul, precision=module.precision)
    if b_gate is None:
        hidden = kernels.gated_linear_unit(
            x, w_gate, w_up, activation=module.activation, precision=module.precision
        )
    else:
        hidden = matmul(x, w_gate, bias=b_gate, activation=module.activation) * matmul(x, w_up, bias=b_up)
    out_dtype = None if residual is None else jnp.result_type(x, residual)
    return matmul(hidden, w_down, bias=b_down, residual=residual, out_dtype=out_dtype)


def served_by_xla(name: str, reason: str, result: jax.Array) -> jax.Array:
    """`result`, passed through a launch that does nothing but carry the reason."""
    operand = view(result)
    device = settings.current().device or DEVICES["h100"]
    return Launch(Problem.of(_marker(name, result.ndim), [operand], {}, device), Choice(None, reason))(
        operand
    )


@functools.cache
def _marker(name: str, ndim: int) -> Op:
    dims = " ".join(f"d{d}" for d in range(ndim))
    return Op(name=name, reference=lambda result: result, axes=f"{dims} -> {dims}")
