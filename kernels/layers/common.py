"""What the NNX and the Linen modules compute once they have their parameters, and their fallback to XLA."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.nnx.nn import dtypes
from jax import Array
from jax.sharding import AxisType
from jax.typing import DTypeLike

from pallas_spec import kernels, settings, view
from pallas_spec.descriptors.quantized import is_quantized
from pallas_spec.dispatch.either import either, may_hide_mesh
from pallas_spec.dispatch.fallback import served_by_xla
from pallas_spec.dispatch.sharding import mesh_with
from pallas_spec.dtypes import FLOATS
from pallas_spec.kernels.gemm.across import mlp_shardings

type ArrayFn = Callable[[Array], Array]
type KernelAndBias = tuple[Array, Array | None]


def promote_dtype(args: Sequence[Any], /, *, dtype: Any = None, inexact: bool = True) -> Any:
    """For NNX's `promote_dtype` arguments. A quantized parameter stays so, and stands for the new dtype."""
    stand_ins = [jnp.zeros((), view(x).dtype) if is_quantized(x) else x for x in args]
    promoted = dtypes.promote_dtype(tuple(stand_ins), dtype=dtype, inexact=inexact)
    return tuple(view(x).astype(y.dtype) if is_quantized(x) else y for x, y in zip(args, promoted))


def norm_obstacle(module: Any, x: Array, mask: Array | None) -> str | None:
    """Returns why a norm layer of either kind needs Flax's own code, or None."""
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


def norm(module: Any, x: Array, residual: Array | None, dtype: DTypeLike, *parameters: Array | None) -> Any:
    """Returns the norm in `dtype`; with `residual`, that of the sum, and the sum.

    The parameters are RMSNorm's scale, or LayerNorm's scale and bias.
    """
    if residual is not None and not (x.shape == residual.shape and x.dtype == residual.dtype == dtype):
        total = x + residual
        return norm(module, total, None, dtype, *parameters), total
    common = jnp.promote_types(x.dtype, dtype)  # The kernel's result has the dtype of its input.
    x = x.astype(common if common in FLOATS else jnp.float32)
    op: Callable[..., Any] = kernels.rms_norm if len(parameters) == 1 else kernels.layer_norm
    result = op(x, *parameters, eps=module.epsilon, residual=residual)
    return result.astype(dtype) if residual is None else result


def embed(
    table: Array, ids: Array, promote: ArrayFn, elementwise: bool, plain: ArrayFn, out_sharding: Any = None
) -> Array:
    """Looks up and promotes rows, or calls Flax's `plain`. Only an `elementwise` promotion may come last."""
    if table.dtype not in FLOATS:
        return served_by_xla("Embed", f"no kernel takes a table of {table.dtype}", plain(ids))
    if len(table) == 1:
        return served_by_xla("Embed", "a table of one row is broadcast", plain(ids))
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"Embed takes integers, but got {ids.dtype}. Cast them with astype.")
    if jnp.issubdtype(ids.dtype, jnp.signedinteger):
        ids = jnp.asarray(ids, int)  # The table's length may not fit a narrower type.
        ids = jnp.where(ids < 0, ids + len(table), ids)
    lookup = functools.partial(kernels.embedding, out_sharding=out_sharding)
    late = lambda table, ids: promote(lookup(table, ids))
    early = lambda table, ids: lookup(promote(table), ids)
    if not elementwise:
        return early(table, ids)
    dtype = jax.eval_shape(promote, table).dtype
    if dtype == table.dtype or dtype not in (jnp.bfloat16, jnp.float16):
        return late(table, ids)
    # On a mesh, rows and gradients travel between devices in the table's dtype, so it is narrowed first.
    if settings.current().backend != "xla" and may_hide_mesh([table, ids]):
        return either("embedding", late, early, table, ids)
    on_mesh = any(mesh_with(kind, [table, ids]) for kind in (AxisType.Explicit, AxisType.Auto))
    return (early if on_mesh else late)(table, ids)


def gated_mlp(
    module: Any,
    x: Array,
    projections: Sequence[KernelAndBias],
    residual: Array | None,
    out_sharding: Any = None,
) -> Array:
    """Applies the gate, up and down projections, and adds the residual."""
    flat = (array for projection in projections for array in projection)
    promoted: Any = promote_dtype((x, *flat), dtype=module.dtype)
    x, w_gate, b_gate, w_up, b_up, w_down, b_down = promoted
    out_dtype = None if residual is None else jnp.result_type(x, residual)
    last: Any = {"residual": residual, "out_dtype": out_dtype, "precision": module.precision}
    if b_gate is None:
        return kernels.gated_mlp(
            x, w_gate, w_up, w_down, activation=module.activation, out_sharding=out_sharding, **last
        )
    split, out_sharding = mlp_shardings(x, w_gate, w_down, out_sharding)
    first: Any = {"precision": module.precision, "out_sharding": split}
    hidden = kernels.matmul(x, w_gate, bias=b_gate, activation=module.activation, **first)
    hidden *= kernels.matmul(x, w_up, bias=b_up, **first)
    return kernels.matmul(hidden, w_down, bias=b_down, out_sharding=out_sharding, **last)
