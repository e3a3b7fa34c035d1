"""The matrix products in plain JAX, and the epilogues that they share with the kernels."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_spec import View, view
from pallas_spec.kernels.gemm.activation import Activation
from pallas_spec.kernels.gemm.operands import checked_sizes, wide_product
from pallas_spec.kernels.gemm.problem import Epilogue


def matmul_epilogue(
    dtype: Any,
    bias: View | None,
    residual: View | None,
    *,
    activation: Activation | None,
    out_dtype: str | None,
    slope: str | None,
    fused: bool,
    **_: Any,
) -> Epilogue:
    """With `slope`, the activation's derivative is a second result, of that dtype."""

    def results(x: jax.Array, *residual: jax.Array) -> list[jax.Array]:
        value, *rest = activation(x, slope=slope is not None, fused=fused) if activation else (x,)
        return [value + residual[0] if residual else value, *rest]

    dtypes = (out_dtype or dtype, slope) if slope else (out_dtype or dtype,)
    instructions = activation.instructions(slope is not None) if activation else 0
    return Epilogue(results, dtypes, (residual,) if residual else (), bias, instructions=instructions)


def finish_matmul(product: jax.Array, dtype: Any, bias: Any, residual: Any, **options: Any) -> Any:
    bias, residual = (None if x is None else view(x) for x in (bias, residual))
    results = matmul_epilogue(dtype, bias, residual, fused=False, **options).unfused([product])
    return tuple(results) if options["slope"] else results[0]


def matmul_reference(a: jax.Array, b: jax.Array, bias: Any, residual: Any, **options: Any) -> Any:
    plain = bias is None and residual is None and options["activation"] is None
    product = wide_product(a, b, options["precision"], (options["out_dtype"] or a.dtype) if plain else None)
    return finish_matmul(product, a.dtype, bias, residual, **options)


def glu_epilogue(
    dtype: Any, cotangent: View | None, activation: Activation, slopes: bool, fused: bool
) -> Epilogue:
    """The result; with `slopes` also its derivatives by gate and up; with a cotangent their gradients."""

    def results(gate: jax.Array, up: jax.Array, *scale: jax.Array) -> list[jax.Array]:
        if not (slopes or scale):
            return [activation(gate, slope=False, fused=fused)[0] * up]
        value, slope = activation(gate, slope=True, fused=fused)
        return [slope * up * scale[0], value * scale[0]] if scale else [value * up, slope * up, value]

    inputs, count = ((), 3 if slopes else 1) if cotangent is None else ((cotangent,), 2)
    instructions = activation.instructions(count > 1) + count
    return Epilogue(results, (dtype,) * count, inputs, instructions=instructions)


def glu_reference(
    x: jax.Array,
    w_gate: jax.Array,
    w_up: jax.Array,
    cotangent: Any,
    *,
    activation: Activation,
    slopes: bool,
    precision: Any,
    **_: Any,
) -> Any:
    epilogue = glu_epilogue(
        x.dtype, None if cotangent is None else view(cotangent), activation, slopes, fused=False
    )
    results = epilogue.unfused([wide_product(x, w, precision) for w in (w_gate, w_up)])
    return results[0] if len(results) == 1 else tuple(results)


def input_reference(
    a: jax.Array, b: jax.Array, c: jax.Array, d: jax.Array, *, out_dtype: Any, precision: Any, **_: Any
) -> jax.Array:
    return jnp.astype(wide_product(a, b, precision) + wide_product(c, d, precision), out_dtype or a.dtype)


def weight_reference(a: jax.Array, *rights: jax.Array, precision: Any, **_: Any) -> tuple[jax.Array, ...]:
    return tuple(wide_product(a, b, precision, a.dtype) for b in rights)


def _groups(sizes: jax.Array, rows: int) -> tuple[Callable[[Any], jax.Array], Any, jax.Array]:
    """A function from one group's bounds to its rows' mask, all bounds, and 1, or NaN for bad sizes."""
    sizes, valid = checked_sizes(sizes, rows)
    row, stops = jnp.arange(rows)[:, None], jnp.cumsum(sizes)
    return (
        lambda bounds: (row >= bounds[0]) & (row < bounds[1]),
        (stops - sizes, stops),
        jnp.where(valid, 1, jnp.nan),
    )


def ragged_reference(
    lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, *, out_dtype: Any, precision: Any
) -> jax.Array:
    """Unlike `lax.ragged_dot` it never multiplies by zero, so a NaN stays in its group, in gradients too."""
    inside, bounds, scale = _groups(sizes, lhs.shape[0])
    lhs, dtype = lhs * scale.astype(lhs.dtype), out_dtype or lhs.dtype

    @jax.checkpoint
    def add_group(out: jax.Array, group: Any) -> tuple[jax.Array, None]:
        matrix, mask = group[0] * scale.astype(lhs.dtype), inside(group[1])
        product = wide_product(jnp.where(mask, lhs, 0), matrix, precision, dtype)
        return jnp.where(mask, product.astype(dtype), out), None

    zeros = wide_product(lhs[:, :0], rhs[:, :0].sum(0), precision) + 0 * scale  # Varies as the result does.
    return lax.scan(add_group, zeros.astype(dtype), (rhs, bounds))[0]


def outer_reference(
    lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, *, out_dtype: Any, precision: Any
) -> jax.Array:
    inside, bounds, scale = _groups(sizes, lhs.shape[0])
    dtype = out_dtype or lhs.dtype

    def outer(bounds: Any) -> jax.Array:
        left, right = (jnp.where(inside(bounds), x, 0) for x in (lhs, rhs))
        return (wide_product(left.T, right, precision, dtype) * scale).astype(dtype)

    return lax.map(outer, bounds)
