"""`lax.dot_general` on the matmul kernel. Its operands are rearranged as views, not as copies."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AxisType

from pallas_spec import Quantized, settings, view
from pallas_spec.descriptors.quantized import is_quantized
from pallas_spec.dispatch.across import Entry
from pallas_spec.dispatch.either import either, may_hide_mesh
from pallas_spec.dispatch.fallback import served_by_xla
from pallas_spec.dispatch.plan import entries_of, spec_of
from pallas_spec.dispatch.remat import saved_like
from pallas_spec.dispatch.sharding import mesh_with
from pallas_spec.dtypes import FLOATS
from pallas_spec.kernels.gemm import matmul
from pallas_spec.kernels.gemm.operands import dequantized
from pallas_spec.notes import reshaped
from pallas_spec.sizes import is_symbolic


def dot_general(
    lhs: Array,
    rhs: Any,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: jax.typing.DTypeLike | None = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Computes `jax.lax.dot_general`, for Flax's `dot_general` arguments. `rhs` may be `Quantized`."""
    lhs, quantized = jnp.asarray(lhs), is_quantized(rhs)
    given, dense = (view(rhs), Quantized.dequantize) if quantized else (jnp.asarray(rhs), lambda x: x)
    rhs = jax.make_jaxpr(dense)(given).out_avals[0] if quantized else jax.typeof(given)
    product = functools.partial(
        lax.dot_general,
        dimension_numbers=dimension_numbers,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
    plain = lambda lhs, rhs: product(lhs, dense(rhs))
    wanted = jax.make_jaxpr(plain)(lhs, given).out_avals[0]  # JAX checks the call, and gives its type.
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimension_numbers
    lhs_summed, rhs_summed = _in_memory_order(lhs, rhs, lhs_summed, rhs_summed)
    rows, columns = _others(lhs, lhs_batch, lhs_summed), _others(rhs, rhs_batch, rhs_summed)
    kept = len(lhs_batch) + len(rows)
    merged = (lhs, lhs_summed), (rhs, rhs_summed), (rhs, columns), (wanted, range(kept, wanted.ndim))
    inner, (leaves, tree) = _inner_entries(merged), jax.tree.flatten((lhs, given))
    may_split = bool(inner) and settings.current().backend == "auto"
    reason = _obstacle(jax.typeof(lhs), rhs, wanted, precision)
    if not reason and any(inner):
        reason = "a split dimension would be merged into an outer one"
    if not reason and may_split and mesh_with(AxisType.Auto, leaves):
        reason = "on Auto axes, XLA may split a dimension that a kernel would merge into an outer one"
    if reason:
        return served_by_xla("dot_general", reason, plain(lhs, given))

    batch, leading = _extents(lhs, lhs_batch), _extents(lhs, rows) or [1]
    depth, width = math.prod(_extents(lhs, lhs_summed)), math.prod(_extents(rhs, columns))

    def as_matmul(lhs: Array, rhs: Any) -> Array:
        a = reshaped(view(lhs).transpose(*lhs_batch, *rows, *lhs_summed), (*batch, *leading, depth))
        shared = [1] * (len(leading) - 1) if batch else []
        b, shape = view(rhs).transpose(*rhs_batch, *rhs_summed, *columns), (*batch, *shared, depth, width)
        if quantized:
            b = b.try_reshape(shape) or dequantized(
                b, f"its strides or blocks do not merge into shape {list(shape)}"
            )
        b = b if is_quantized(b) else reshaped(b, shape)
        options: Any = {"out_dtype": wanted.dtype, "precision": precision}
        if not wanted.sharding.mesh.explicit_axes:
            return matmul(a, b, **options).reshape(wanted.shape)
        entries = entries_of(wanted.sharding.spec, wanted.ndim)
        spec = spec_of((*entries[:kept], *[()] * (not rows), sum(entries[kept:], ())))
        result = matmul(a, b, out_sharding=wanted.sharding.update(spec=spec), **options)
        return jnp.reshape(result, wanted.shape, out_sharding=wanted.sharding)

    if not (may_split and may_hide_mesh(leaves)):
        return as_matmul(lhs, given)
    flat = lambda form: lambda *leaves: form(*jax.tree.unflatten(tree, leaves))
    return saved_like(product, (lhs, rhs), either("dot_general", flat(as_matmul), flat(plain), *leaves))


def _in_memory_order(lhs: Array, rhs: Array, *summed: Sequence[int]) -> list[list[int]]:
    """Orders the contracted dimensions as the larger operand stores them, so that they merge in place."""
    larger = int(not is_symbolic(lhs.size, rhs.size) and lhs.size < rhs.size)
    pairs = sorted(zip(*summed), key=lambda pair: pair[larger])
    return [[pair[side] for pair in pairs] for side in (0, 1)]


def _inner_entries(merged: Iterable[tuple[Any, Sequence[int]]]) -> list[Entry]:
    """Returns the explicit axes of each dimension that a merge would gather: all but a group's outermost."""
    spec = lambda x: (jax.typeof(x) if isinstance(x, Array) else x).sharding.spec.partitions
    inner = lambda x, dims: [d for d in dims if x.shape[d] != 1][1:]
    return [entries_of(spec(x), x.ndim)[d] for x, dims in merged for d in inner(x, dims)]


def _others(x: Array, batch: Sequence[int], summed: Sequence[int]) -> list[int]:
    return [d for d in range(x.ndim) if d not in (*batch, *summed)]


def _extents(x: Array, dims: Sequence[int]) -> list[int]:
    return [x.shape[d] for d in dims]


def _obstacle(lhs: Any, rhs: Any, result: Any, precision: lax.PrecisionLike) -> str | None:
    if lhs.dtype != rhs.dtype or lhs.dtype not in FLOATS or result.dtype not in FLOATS:
        return f"no kernel multiplies {lhs.dtype} by {rhs.dtype} into {result.dtype}"
    if result.dtype == jnp.float64 != lhs.dtype:
        return "no kernel sums in float64"
    if names_an_algorithm(precision):
        return f"no kernel follows precision={precision}"
    if any(x.sharding.spec.unreduced or x.sharding.spec.reduced for x in (lhs, rhs, result)):
        return "a sharding has reduced or unreduced axes"
    return None


def names_an_algorithm(precision: lax.PrecisionLike) -> bool:
    """Whether `precision` is more than one `lax.Precision`, and so may matter for 16-bit operands too."""
    if isinstance(precision, str):
        return precision in lax.DotAlgorithmPreset.__members__
    return not (precision is None or isinstance(precision, lax.Precision))


def attend(query: Array, table: Array, out_sharding: Any = None) -> Array:
    return dot_general(query, table, (((query.ndim - 1,), (1,)), ((), ())), out_sharding=out_sharding)
