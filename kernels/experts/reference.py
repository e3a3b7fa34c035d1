"""The ops of a mixture in plain JAX, and the epilogue that they share with the kernels."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_spec import Quantized, View
from pallas_spec.descriptors.view import materialize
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
    return x if tokens is None else gather(row_lanes(materialize(x), tokens).flattened())


def are_few(rows: Any, experts: Any) -> bool:
    """Whether reading a matrix for each row is less than reading each expert's."""
    return not is_symbolic(rows, experts) and rows < experts


def _of_each_row(table: Array | Quantized, groups: Array) -> Array:
    """Returns each row's entry of `table`, widened first so that its gradient is summed wide."""
    if isinstance(table, Quantized):
        scale = _of_each_row(table.scale, groups // table.block[0])
        table = Quantized.unchecked(table.values.at[groups].get(mode="promise_in_bounds"), scale, table.dtype)
        return table.dequantize().astype(wide(table.dtype))
    return table.astype(wide(table.dtype)).at[groups].get(mode="promise_in_bounds")


def _linear(
    x: Array,
    w: Array | Quantized,
    bias: Array | None,
    sizes: Array,
    precision: str | None,
    out_dtype: str | None = None,
) -> Array:
    """Returns each row's product with its expert's matrix, plus its bias, in float32."""
    row = lax.iota(jnp.int32, x.shape[0])[:, None]
    groups, used = (sums_before(sizes, sizes.size)[None, 1:] <= row).sum(1), row < sizes.sum()
    if are_few(x.shape[0], sizes.size):  # XLA fuses the gather into the sum.
        matrices = jnp.where(used[..., None], _of_each_row(w, groups), 0)
        y = (jnp.where(used, x, 0)[..., None] * matrices).sum(1).astype(out_dtype or x.dtype)
    else:
        matrices = w.dequantize() if isinstance(w, Quantized) else w
        y = ragged_reference.ragged_dot(x, matrices, sizes, out_dtype=out_dtype, precision=precision)
    y = y.astype(wide(x.dtype))
    return y if bias is None else y + _of_each_row(bias, groups).astype(y.dtype)


def product(
    x: Array, w: Any, tokens: Array | None, bias: Array | None, sizes: Array, **options: Any
) -> Array:
    dtype = options.get("out_dtype")
    return _linear(permuted(x, tokens), w, bias, sizes, options["precision"], dtype).astype(dtype or x.dtype)


def gated(x: Array, w_gate: Any, w_up: Any, tokens: Array | None, *operands: Any, **options: Any) -> Results:
    rows, (b_gate, b_up, sizes) = permuted(x, tokens), operands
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


def by_choice(values: Array, places: Array) -> Array:
    """Takes a value for each row, and returns [tokens, k, ...] in float32, with zeros for a place of -1."""
    taken = values.astype(wide(values.dtype)).at[places].get(mode="clip", wrap_negative_indices=False)
    return jnp.where(jnp.expand_dims(places >= 0, range(2, taken.ndim)), taken, 0)


def combine(rows: Array, places: Array, weights: Array | None) -> Array:
    """Sums each token's rows. It gathers them, so the order is fixed, as a scatter's would not be."""
    terms = by_choice(rows, places)
    if weights is not None:
        terms *= weights.astype(terms.dtype)[..., None]
    return terms.sum(1).astype(rows.dtype)
