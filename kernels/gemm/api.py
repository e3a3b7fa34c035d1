"""The public matrix products and the checks of their arguments."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from pallas_spec import entry, view
from pallas_spec.descriptors.view import Operand, materialize
from pallas_spec.dispatch.launch import poisoned
from pallas_spec.dtypes import common_dtype, promoted, require_floats, require_integers, wide
from pallas_spec.kernels.gemm.activation import Activation, Function, NotFusable, fuse
from pallas_spec.kernels.gemm.operands import Layout, Precision, resolved_precision, result_dtype
from pallas_spec.kernels.gemm.ops import GATED, MATMUL, RAGGED_DOT
from pallas_spec.notes import after_kernel
from pallas_spec.settings import standard_promotion

type Fields = Mapping[str, Any] | None  # Of a config.
type Sharding = jax.sharding.PartitionSpec | jax.sharding.NamedSharding | None


def matmul(
    a: Operand,
    b: Operand,
    *,
    bias: Operand | None = None,
    activation: Function | None = None,
    residual: Operand | None = None,
    out_dtype: DTypeLike | None = None,
    precision: Precision = None,
    out_sharding: Sharding = None,
    config: Fields = None,
) -> jax.Array:
    """Computes `activation(a @ b + bias) + residual` in float32, and rounds it once.

    Args:
      a: [..., m, k] or [k], an array or a view.
      b: [..., k, n] or [k]. Dtypes are promoted and leading dimensions broadcast, as in `jnp.matmul`.
      bias: [n].
      activation: Any function. An elementwise one is fused; `ps.explain` says when one is not, and why.
      residual: Broadcasts to the result.
      out_dtype: That of the operands by default.
      precision: For float32 operands, in place of `jax.default_matmul_precision`.
      out_sharding: The result's, on explicit mesh axes, as in `lax.dot_general`.
      config: Fields of the kernel's config, in place of the tuned or the modelled choice.
    """
    try:
        fused = None if activation is None else fuse(activation, "matmul", a, b)
    except NotFusable as reason:
        dtype = common_dtype(a, b)
        out_dtype = result_dtype("matmul", out_dtype, dtype)
        linear = _matmul(a, b, bias, None, None, out_dtype, precision, config, out_sharding)
        _check_residual(residual, linear.shape)

        def finish(x: jax.Array) -> jax.Array:
            assert activation is not None
            x = activation(x.astype(wide(dtype)))
            x = poisoned(x, (a, b, bias))  # The activation may drop NaN.
            with standard_promotion():
                return (x if residual is None else x + materialize(residual)).astype(out_dtype or dtype)

        return after_kernel(f"the activation, because {reason}", finish)(linear)
    return _matmul(a, b, bias, residual, fused, out_dtype, precision, config, out_sharding)


@entry("activation", "out_dtype", "precision", "config", "out_sharding")
def _matmul(
    a: Operand,
    b: Operand,
    bias: Operand | None,
    residual: Operand | None,
    activation: Activation | None,
    out_dtype: DTypeLike | None,
    precision: Precision,
    config: Fields,
    out_sharding: Sharding,
) -> jax.Array:
    a, b = promoted("matmul", a=a, b=b)
    require_floats("matmul", bias=bias)
    layout = Layout.of("matmul", a, b)
    _check_residual(residual, layout.shape)
    if bias is not None and bias.shape != (layout.columns,):
        raise ValueError(
            f"matmul: `bias` has one value for each of the {layout.columns} columns, but got shape "
            f"{bias.shape}. Pass anything else as `residual`, which is added after the activation."
        )
    out_dtype, precision = result_dtype("matmul", out_dtype, a.dtype), resolved_precision(precision, a.dtype)
    bias = None if bias is None else view(bias).reshape(*[1] * (len(layout.batch) + 1), layout.columns)
    residual = None if residual is None else layout.like_result(view(residual))
    options = {"activation": activation, "out_dtype": out_dtype, "slope": None, "precision": precision}
    operands = layout.left(a), layout.right(b), bias, residual
    product = MATMUL.placed(layout.shape, out_sharding)
    return product(*operands, batch_dims=len(layout.batch), config=config, **options)


def _check_residual(residual: Operand | None, shape: tuple[int, ...]) -> None:
    require_floats("matmul", residual=residual)
    if residual is None:
        return
    extents = zip(residual.shape[::-1], shape[::-1], strict=False)
    if residual.ndim > len(shape) or any(have not in (1, want) for have, want in extents):
        raise ValueError(
            f"matmul: `residual` must broadcast to the result's shape {shape}, but got {residual.shape}."
        )


def gated_linear_unit(
    x: Operand,
    w_gate: Operand,
    w_up: Operand,
    *,
    activation: Function = jax.nn.silu,
    precision: Precision = None,
    out_sharding: Sharding = None,
    config: Fields = None,
) -> jax.Array:
    """Computes `activation(x @ w_gate) * (x @ w_up)` in float32, and rounds it once.

    Args:
      x: [..., k], an array or a view.
      w_gate: [k, n], or with leading dimensions that broadcast as in `jnp.matmul`.
      w_up: Of the same shape. The two may be views of one array.
      activation: Any function. An elementwise one is fused; `ps.explain` says when one is not, and why.
      precision: For float32 operands, in place of `jax.default_matmul_precision`.
      out_sharding: The result's, on explicit mesh axes, as in `lax.dot_general`.
      config: Fields of the forward kernel's config, in place of the tuned or the modelled choice.
    """
    if np.shape(w_gate) != np.shape(w_up):
        raise ValueError(
            f"gated_linear_unit: `w_gate` and `w_up` need one shape, but got {view(w_gate).shape} and "
            f"{view(w_up).shape}."
        )
    try:
        fused = fuse(activation, "gated_linear_unit", x, w_gate)
    except NotFusable as reason:
        x, w_gate, w_up = promoted("gated_linear_unit", x=x, w_gate=w_gate, w_up=w_up)
        gate, up = (
            _matmul(x, w, None, None, None, None, precision, config, out_sharding) for w in (w_gate, w_up)
        )

        def finish(gate: jax.Array, up: jax.Array) -> jax.Array:
            gate, up = (y.astype(wide(x.dtype)) for y in (gate, up))
            return (poisoned(activation(gate), [w_gate]) * up).astype(x.dtype)

        return after_kernel(f"the activation, because {reason}", finish)(gate, up)
    return _gated_linear_unit(x, w_gate, w_up, fused, precision, config, out_sharding)


@entry("activation", "precision", "config", "out_sharding")
def _gated_linear_unit(
    x: Operand,
    w_gate: Operand,
    w_up: Operand,
    activation: Activation,
    precision: Precision,
    config: Fields,
    out_sharding: Sharding,
) -> jax.Array:
    x, w_gate, w_up = promoted("gated_linear_unit", x=x, w_gate=w_gate, w_up=w_up)
    layout, precision = Layout.of("gated_linear_unit", x, w_gate), resolved_precision(precision, x.dtype)
    operands = layout.left(x), layout.right(w_gate), layout.right(w_up), None
    options = {"activation": activation, "slopes": False, "precision": precision}
    return GATED.placed(layout.shape, out_sharding)(
        *operands, batch_dims=len(layout.batch), config=config, **options
    )


@entry("out_dtype", "precision", "config")
def ragged_dot(
    lhs: Operand,
    rhs: Operand,
    group_sizes: Operand,
    *,
    out_dtype: DTypeLike | None = None,
    precision: Precision = None,
    config: Fields = None,
) -> jax.Array:
    """Multiplies the next `group_sizes[g]` rows of `lhs` by `rhs[g]`, as `jax.lax.ragged_dot` does.

    Rows after the last group give zeros, whatever they hold. If a size is negative, or the sizes add up to
    more than the rows, the whole result is NaN.

    Args:
      lhs: [m, k], an array or a view.
      rhs: [groups, k, n]. Dtypes are promoted.
      group_sizes: [groups] integers, known at run time.
      out_dtype: That of the operands by default.
      precision: For float32 operands, in place of `jax.default_matmul_precision`.
      config: Fields of the forward kernel's config, in place of the tuned or the modelled choice.
    """
    lhs, rhs = promoted("ragged_dot", lhs=lhs, rhs=rhs)
    require_integers("ragged_dot", group_sizes=group_sizes)
    if lhs.ndim != 2 or rhs.ndim != 3 or lhs.shape[1] != rhs.shape[1] or group_sizes.shape != rhs.shape[:1]:
        raise ValueError(
            f"ragged_dot takes lhs [m, k], rhs [groups, k, n] and group_sizes [groups], but got {lhs.shape}, "
            f"{rhs.shape} and {group_sizes.shape}. For weights stored as [groups, n, k], pass ps.view(w).mT."
        )
    out_dtype = result_dtype("ragged_dot", out_dtype, lhs.dtype)
    precision = resolved_precision(precision, lhs.dtype)
    return RAGGED_DOT(lhs, rhs, group_sizes, out_dtype=out_dtype, precision=precision, config=config)
