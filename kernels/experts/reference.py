"""The experts' grouped products in plain JAX, and the epilogues that they share with the kernels."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_spec import View
from pallas_spec.dtypes import wide
from pallas_spec.kernels.gemm import ragged_reference
from pallas_spec.kernels.gemm.groups import row_lanes
from pallas_spec.kernels.gemm.operands import sums_before
from pallas_spec.kernels.gemm.problem import Epilogue
from pallas_spec.kernels.gemm.reference import Results, apply_epilogue, glu_epilogue
from pallas_spec.kernels.indexing.reference import gather
from pallas_spec.sizes import is_symbolic


def gated_epilogue(dtype: DTypeLike, b_gate: View | None, b_up: View | None, **options: Any) -> Epilogue:
    return dataclasses.replace(glu_epilogue(dtype, None, fused=True, **options), bias=b_gate, up_bias=b_up)


def permuted(x: Any, tokens: Any) -> Array:
    return x if tokens is None else gather(row_lanes(x, tokens).flattened())


def _of_each_row(table: Array, sizes: Array, rows: int) -> Array:
    """Returns each row's entry of `table`, widened so that its gradient is summed wide."""
    groups = (sums_before(sizes, len(sizes))[1:] <= lax.iota(jnp.int32, rows)[:, None]).sum(1)
    return table.astype(wide(table.dtype)).at[groups].get(mode="promise_in_bounds")


def _linear(x: Array, w: Array, bias: Array | None, sizes: Array, precision: str | None) -> Array:
    """Returns each row's product with its expert's matrix, plus its bias, in float32."""
    rows, experts = x.shape[0], w.shape[0]
    if not is_symbolic(rows, experts) and rows < experts:  # XLA fuses this gather, and reads no other expert.
        used = (lax.iota(jnp.int32, rows) < sizes.sum())[:, None]
        terms = jnp.where(used, x, 0)[..., None] * jnp.where(used[..., None], _of_each_row(w, sizes, rows), 0)
        y = terms.sum(1).astype(x.dtype)
    else:
        y = ragged_reference.ragged_dot(x, w, sizes, out_dtype=None, precision=precision)
    y = y.astype(wide(x.dtype))
    return y if bias is None else y + _of_each_row(bias, sizes, rows).astype(y.dtype)


def product(
    x: Array, tokens: Array | None, w: Array, bias: Array | None, sizes: Array, **options: Any
) -> Array:
    return _linear(permuted(x, tokens), w, bias, sizes, options["precision"]).astype(x.dtype)


def gated(x: Array, tokens: Array | None, *operands: Any, **options: Any) -> Results:
    rows, (w_gate, w_up, b_gate, b_up, sizes) = permuted(x, tokens), operands
    gate, up = (_linear(rows, w, b, sizes, options["precision"]) for w, b in ((w_gate, b_gate), (w_up, b_up)))
    return apply_epilogue(glu_epilogue(x.dtype, None, **options), gate, up)


def input_gradient(
    d_gate: Array, w_gate: Array, d_up: Array, w_up: Array, sizes: Array, **options: Any
) -> Array:
    terms = (_linear(d, w, None, sizes, options["precision"]) for d, w in ((d_gate, w_gate), (d_up, w_up)))
    return jnp.add(*terms).astype(d_gate.dtype)


def weight_gradient(
    x: Array, tokens: Array | None, first: Array, second: Array | None, sizes: Array, **options: Any
) -> Results:
    def outer(other: Array) -> Array:
        left, right = (other, permuted(x, tokens)) if options["transposed"] else (permuted(x, tokens), other)
        shared = {name: options[name] for name in ("out_dtype", "precision")}
        return ragged_reference.ragged_outer(left, right, sizes, **shared)

    return outer(first) if second is None else (outer(first), outer(second))
