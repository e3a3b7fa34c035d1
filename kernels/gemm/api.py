"""The public matrix products and the checks of their arguments."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pallas_spec import View, entry, settings, view
from pallas_spec.descriptors.view import Operand, materialize
from pallas_spec.dispatch.deferred import with_training_form
from pallas_spec.dispatch.launch import poisoned
from pallas_spec.dtypes import require_floats, require_integers, wide
from pallas_spec.kernels.gemm.across import mlp_shardings
from pallas_spec.kernels.gemm.activation import Activation, Function, NotFusable, fuse
from pallas_spec.kernels.gemm.gated_ops import DOWN, GATED, recomputes
from pallas_spec.kernels.gemm.operands import (
    Factor,
    Layout,
    Precision,
    any_quantized,
    product_dtype,
    promoted_factors,
    resolved_precision,
    result_dtype,
)
from pallas_spec.kernels.gemm.ops import MATMUL, RAGGED_DOT
from pallas_spec.notes import after_kernel

type Fields = Mapping[str, Any] | None  # Of a config.
type Sharding = jax.sharding.PartitionSpec | jax.sharding.NamedSharding | None


def matmul(
    a: Factor,
    b: Factor,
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
        It may be `Quantized`, and then takes the dtype of `a`. So may `a`, for a product in float8.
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
        dtype = product_dtype(a, b)
        out_dtype = result_dtype("matmul", out_dtype, dtype)
        linear = _matmul(a, b, bias, None, None, out_dtype, precision, config, out_sharding)
        _check_residual("matmul", residual, linear.shape)

        def finish(x: jax.Array) -> jax.Array:
            assert activation is not None
            x = activation(x.astype(wide(dtype)))
            x = poisoned(x, (a, b, bias))  # The activation may drop NaN.
            with settings.standard_promotion():
                return (x if residual is None else x + materialize(residual)).astype(out_dtype or dtype)

        return after_kernel(f"the activation, because {reason}", finish)(linear)
    return _matmul(a, b, bias, residual, fused, out_dtype, precision, config, out_sharding)


@entry("activation", "out_dtype", "precision", "config", "out_sharding")
def _matmul(
    a: Factor,
    b: Factor,
    bias: Operand | None,
    residual: Operand | None,
    activation: Activation | None,
    out_dtype: DTypeLike | None,
    precision: Precision,
    config: Fields,
    out_sharding: Sharding,
) -> jax.Array:
    a, b = promoted_factors("matmul", a=a, b=b)
    layout, operands, options = _matmul_call("matmul", a, b, bias, residual, activation, out_dtype, precision)
    return MATMUL.placed(layout.shape, out_sharding)(*operands, config=config, **options)


def _matmul_call(
    op: str,
    a: View,
    b: View,
    bias: Operand | None,
    residual: Operand | None,
    activation: Activation | None,
    out_dtype: DTypeLike | None,
    precision: Precision,
) -> tuple[Layout, tuple[View | None, ...], dict[str, Any]]:
    """Checks a product's arguments, and returns the `matmul` op's operands and options."""
    require_floats(op, bias=bias)
    layout = Layout.of(op, a, b)
    _check_residual(op, residual, layout.shape)
    if bias is not None and bias.shape != (layout.columns,):
        raise ValueError(
            f"{op}: `bias` has one value for each of the {layout.columns} columns, but got shape "
            f"{bias.shape}. Pass anything else as `residual`, which is added after the activation."
        )
    out_dtype, precision = result_dtype(op, out_dtype, a.dtype), resolved_precision(precision, a.dtype)
    bias = None if bias is None else view(bias).reshape(*[1] * (len(layout.batch) + 1), layout.columns)
    residual = None if residual is None else layout.like_result(view(residual))
    options = {"activation": activation, "out_dtype": out_dtype, "slope": None, "precision": precision}
    return (
        layout,
        (layout.left(a), layout.right(b), bias, residual),
        options | {"batch_dims": len(layout.batch)},
    )


def _check_residual(op: str, residual: Operand | None, shape: tuple[int, ...]) -> None:
    require_floats(op, residual=residual)
    if residual is None:
        return
    extents = zip(residual.shape[::-1], shape[::-1], strict=False)
    if residual.ndim > len(shape) or any(have not in (1, want) for have, want in extents):
        raise ValueError(
            f"{op}: `residual` must broadcast to the result's shape {shape}, but got {residual.shape}."
        )


def gated_linear_unit(
    x: Factor,
    w_gate: Factor,
    w_up: Factor,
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
      w_up: Of the same shape. The two may be views of one array. Weights may be `Quantized`.
      activation: Any function. An elementwise one is fused; `ps.explain` says when one is not, and why.
      precision: For float32 operands, in place of `jax.default_matmul_precision`.
      out_sharding: The result's, on explicit mesh axes, as in `lax.dot_general`.
      config: Fields of the forward kernel's config, in place of the tuned or the modelled choice.
    """
    _check_gate_and_up("gated_linear_unit", w_gate, w_up)
    try:
        fused = fuse(activation, "gated_linear_unit", x, w_gate)
    except NotFusable as reason:
        x, w_gate, w_up = promoted_factors("gated_linear_unit", x=x, w_gate=w_gate, w_up=w_up)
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
    x: Factor,
    w_gate: Factor,
    w_up: Factor,
    activation: Activation,
    precision: Precision,
    config: Fields,
    out_sharding: Sharding,
) -> jax.Array:
    layout, operands, options = _gated_call("gated_linear_unit", x, w_gate, w_up, activation, precision)
    return GATED.placed(layout.shape, out_sharding)(*operands, None, config=config, **options)


def _check_gate_and_up(op: str, w_gate: Factor, w_up: Factor) -> None:
    if np.shape(w_gate) != np.shape(w_up):
        raise ValueError(
            f"{op}: `w_gate` and `w_up` need one shape, but got {view(w_gate).shape} and {view(w_up).shape}."
        )


def _gated_call(
    op: str, x: Factor, w_gate: Factor, w_up: Factor, activation: Activation, precision: Precision
) -> tuple[Layout, tuple[View, View, View], dict[str, Any]]:
    """Checks a gated unit's arguments, and returns its op's operands and options."""
    x, w_gate, w_up = promoted_factors(op, x=x, w_gate=w_gate, w_up=w_up)
    layout, precision = Layout.of(op, x, w_gate), resolved_precision(precision, x.dtype)
    options = {
        "activation": activation,
        "slopes": False,
        "precision": precision,
        "batch_dims": len(layout.batch),
    }
    return layout, (layout.left(x), layout.right(w_gate), layout.right(w_up)), options


def gated_mlp(
    x: Factor,
    w_gate: Factor,
    w_up: Factor,
    w_down: Factor,
    *,
    activation: Function = jax.nn.silu,
    residual: Operand | None = None,
    out_dtype: DTypeLike | None = None,
    precision: Precision = None,
    out_sharding: Sharding = None,
) -> jax.Array:
    """Computes `(activation(x @ w_gate) * (x @ w_up)) @ w_down + residual`.

    Its gradient saves less and takes fewer passes than that of `gated_linear_unit` and `matmul`.

    Args:
      x: [..., width], an array or a view.
      w_gate: [width, hidden], or with leading dimensions that broadcast as in `jnp.matmul`.
      w_up: Of the same shape. The two may be views of one array. Weights may be `Quantized`.
      w_down: [hidden, out], with the same leading dimensions.
      activation: Any function. An elementwise one is fused; `ps.explain` says when one is not, and why.
      residual: Broadcasts to the result.
      out_dtype: That of the operands by default.
      precision: For float32 operands, in place of `jax.default_matmul_precision`.
      out_sharding: The result's, on explicit mesh axes, as in `lax.dot_general`.
    """
    _check_gate_and_up("gated_mlp", w_gate, w_up)
    gate, down = np.shape(w_gate), np.shape(w_down)
    if len(gate) < 2 or down[:-1] != (*gate[:-2], gate[-1]):
        raise ValueError(
            f"gated_mlp takes w_gate [..., width, hidden] and w_down [..., hidden, out], but got {gate} and "
            f"{down}. For a weight stored as [out, in], pass ps.view(w).mT."
        )
    try:
        fused = fuse(activation, "gated_mlp", x, w_gate)
    except NotFusable:
        split, out_sharding = mlp_shardings(x, w_gate, w_down, out_sharding)
        hidden = gated_linear_unit(
            x, w_gate, w_up, activation=activation, precision=precision, out_sharding=split
        )
        return _matmul(hidden, w_down, None, residual, None, out_dtype, precision, None, out_sharding)
    return _gated_mlp(x, w_gate, w_up, w_down, residual, fused, out_dtype, precision, out_sharding)


@entry("activation", "out_dtype", "precision", "out_sharding")
def _gated_mlp(
    x: Factor,
    w_gate: Factor,
    w_up: Factor,
    w_down: Factor,
    residual: Operand | None,
    activation: Activation,
    out_dtype: DTypeLike | None,
    precision: Precision,
    out_sharding: Sharding,
) -> jax.Array:
    split, out_sharding = mlp_shardings(x, w_gate, w_down, out_sharding)
    layout, factors, options = _gated_call("gated_mlp", x, w_gate, w_up, activation, precision)
    gated = GATED.placed(layout.shape, split)

    def down(w_down: Factor, residual: Operand | None, hidden: jax.Array, *products: jax.Array) -> jax.Array:
        a, b = promoted_factors("gated_mlp", hidden=hidden, w_down=w_down)
        layout, operands, options = _matmul_call(
            "gated_mlp", a, b, None, residual, None, out_dtype, precision
        )
        op, gating = (DOWN, {"gating": activation}) if products else (MATMUL, {})
        gate_and_up = (layout.left(view(y)) for y in products)
        return op.placed(layout.shape, out_sharding)(*operands, *gate_and_up, **options, **gating)

    def call(x: View, w_gate: View, w_up: View, w_down: Factor, residual: Any) -> jax.Array:
        return down(w_down, residual, gated(x, w_gate, w_up, None, **options))

    def training(x: View, w_gate: View, w_up: View, w_down: Factor, residual: Any) -> jax.Array:
        hidden, gate, up = gated(x, w_gate, w_up, None, **options | {"slopes": True})
        return down(w_down, residual, lax.stop_gradient(hidden), gate, up)

    promoted_factors("gated_mlp", x=factors[0], w_down=w_down)
    widened = product_dtype(factors[0], w_down) != factors[0].dtype
    two_calls = widened or any_quantized(*factors, view(w_down)) or recomputes(*factors, options)
    if settings.current().backend == "xla" or two_calls:
        return call(*factors, w_down, residual)
    return with_training_form(call, training, factors, (w_down, residual))


@entry("out_dtype", "precision", "config")
def ragged_dot(
    lhs: Factor,
    rhs: Factor,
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
      rhs: [groups, k, n], perhaps `Quantized`. Dtypes are promoted.
      group_sizes: [groups] integers, known at run time.
      out_dtype: That of the operands by default.
      precision: For float32 operands, in place of `jax.default_matmul_precision`.
      config: Fields of the forward kernel's config, in place of the tuned or the modelled choice.
    """
    lhs, rhs = promoted_factors("ragged_dot", lhs=lhs, rhs=rhs)
    require_integers("ragged_dot", group_sizes=group_sizes)
    if lhs.ndim != 2 or rhs.ndim != 3 or lhs.shape[1] != rhs.shape[1] or group_sizes.shape != rhs.shape[:1]:
        raise ValueError(
            f"ragged_dot takes lhs [m, k], rhs [groups, k, n] and group_sizes [groups], but got {lhs.shape}, "
            f"{rhs.shape} and {group_sizes.shape}. For weights stored as [groups, n, k], pass ps.view(w).mT."
        )
    out_dtype = result_dtype("ragged_dot", out_dtype, lhs.dtype)
    precision = resolved_precision(precision, lhs.dtype)
    return RAGGED_DOT(lhs, rhs, group_sizes, out_dtype=out_dtype, precision=precision, config=config)
