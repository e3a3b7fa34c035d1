"""The matrix products in plain JAX, and the epilogues that they share with the kernels."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_spec import view
from pallas_spec.descriptors.view import Operand
from pallas_spec.dtypes import wide
from pallas_spec.kernels.gemm.activation import Activation
from pallas_spec.kernels.gemm.operands import checked_sizes
from pallas_spec.kernels.gemm.problem import Epilogue

type Results = Array | tuple[Array, ...]
type Bounds = tuple[Array, Array]  # The first row of a group, and its end.


def _product(a: Array, b: Array, precision: str | None, dtype: DTypeLike | None = None) -> Array:
    """Returns a @ b, summed in float32 or wider. Asking for the operands' `dtype` keeps XLA to one kernel."""
    result = a.dtype if dtype == a.dtype else wide(a.dtype)
    return jnp.matmul(a, b, precision=precision, preferred_element_type=result)


def apply_epilogue(epilogue: Epilogue, *products: Array) -> Results:
    """Runs an epilogue on whole products."""
    results = epilogue.unfused(products)
    return results[0] if len(results) == 1 else tuple(results)


def matmul_epilogue(
    dtype: DTypeLike, bias: Operand | None, residual: Operand | None, fused: bool = False, **options: Any
) -> Epilogue:
    """Describes matmul's epilogue. If `slope` names a dtype, the activation's derivative is a result too."""
    activation, slope, dtype = options["activation"], options["slope"], options["out_dtype"] or dtype

    def results(x: Array, *residual: Array) -> list[Array]:
        value, *rest = (x,) if activation is None else activation(x, slope=slope is not None, fused=fused)
        return [value + residual[0] if residual else value, *rest]

    dtypes, inputs = (dtype, slope) if slope else (dtype,), () if residual is None else (view(residual),)
    instructions = 0 if activation is None else activation.instructions(slope is not None)
    return Epilogue(results, dtypes, inputs, None if bias is None else view(bias), instructions=instructions)


def matmul(a: Array, b: Array, bias: Array | None, residual: Array | None, **options: Any) -> Results:
    plain = bias is None and residual is None and options["activation"] is None
    product = _product(a, b, options["precision"], (options["out_dtype"] or a.dtype) if plain else None)
    return apply_epilogue(matmul_epilogue(a.dtype, bias, residual, **options), product)


def glu_epilogue(
    dtype: DTypeLike, dy: Operand | None, activation: Activation, slopes: bool, fused: bool = False, **_: Any
) -> Epilogue:
    """Describes the gate. `slopes` adds its derivatives by gate and up, and `dy` gives their gradients."""

    def results(gate: Array, up: Array, *dy: Array) -> list[Array]:
        if not (slopes or dy):
            return [activation(gate, slope=False, fused=fused)[0] * up]
        value, slope = activation(gate, slope=True, fused=fused)
        return [slope * up * dy[0], value * dy[0]] if dy else [value * up, slope * up, value]

    inputs, count = ((), 3 if slopes else 1) if dy is None else ((view(dy),), 2)
    instructions = activation.instructions(count > 1) + count
    return Epilogue(results, (dtype,) * count, inputs, instructions=instructions)


def glu(x: Array, w_gate: Array, w_up: Array, dy: Array | None, **options: Any) -> Results:
    gate, up = (_product(x, w, options["precision"]) for w in (w_gate, w_up))
    return apply_epilogue(glu_epilogue(x.dtype, dy, **options), gate, up)


def glu_input_gradient(d_gate: Array, w_gate: Array, d_up: Array, w_up: Array, **options: Any) -> Array:
    total = _product(d_gate, w_gate, options["precision"]) + _product(d_up, w_up, options["precision"])
    return total.astype(options["out_dtype"] or d_gate.dtype)


def glu_weight_gradients(x: Array, d_gate: Array, d_up: Array, **options: Any) -> Results:
    return tuple(_product(x, d, options["precision"], x.dtype) for d in (d_gate, d_up))


def _groups(sizes: Array, rows: int) -> tuple[Callable[[Bounds], Array], Bounds, Array]:
    """Returns a function from a group's bounds to its rows' mask, all bounds, and 1 (NaN for bad sizes)."""
    sizes, valid = checked_sizes(sizes, rows)
    row, stops = jnp.arange(rows)[:, None], jnp.cumsum(sizes)
    inside = lambda bounds: (row >= bounds[0]) & (row < bounds[1])
    return inside, (stops - sizes, stops), jnp.where(valid, 1, jnp.nan)


def ragged_dot(
    lhs: Array, rhs: Array, sizes: Array, *, out_dtype: str | None, precision: str | None
) -> Array:
    """Selects each group's rows and never multiplies by zero, so a NaN stays in its group and gradient."""
    inside, bounds, scale = _groups(sizes, lhs.shape[0])
    lhs, dtype = lhs * scale.astype(lhs.dtype), out_dtype or lhs.dtype

    @jax.checkpoint
    def add_group(out: Array, group: tuple[Array, Bounds]) -> tuple[Array, None]:
        matrix, mask = group[0] * scale.astype(lhs.dtype), inside(group[1])
        product = _product(jnp.where(mask, lhs, 0), matrix, precision, dtype)
        return jnp.where(mask, product.astype(dtype), out), None

    zeros = _product(lhs[:, :0], rhs[:, :0].sum(0), precision) + 0 * scale  # Varies as the result does.
    return lax.scan(add_group, zeros.astype(dtype), (rhs, bounds))[0]


def ragged_outer(
    lhs: Array, rhs: Array, sizes: Array, *, out_dtype: str | None, precision: str | None
) -> Array:
    inside, bounds, scale = _groups(sizes, lhs.shape[0])
    dtype = out_dtype or lhs.dtype

    def outer(bounds: Bounds) -> Array:
        left, right = (jnp.where(inside(bounds), x, 0) for x in (lhs, rhs))
        return (_product(left.T, right, precision, dtype) * scale).astype(dtype)

    return lax.map(outer, bounds)
