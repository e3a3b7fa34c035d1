"""The checks and the broadcasting that the matrix products share."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_spec import Quantized, View, view
from pallas_spec.descriptors.quantized import FLOAT8, FORMATS, spread
from pallas_spec.descriptors.view import Operand
from pallas_spec.dtypes import FLOATS, cast, common_dtype, require_floats, wide
from pallas_spec.notes import before_kernel

type Precision = str | lax.Precision | lax.DotAlgorithmPreset | None
type Factor = Operand | Quantized


def product_dtype(*factors: Factor) -> Any:
    """Returns the dtype that these factors are multiplied in. A quantized one takes that of the others."""
    views = [view(x) for x in factors]
    plain = [x for x in views if isinstance(x, View)]
    return common_dtype(*plain or (jax.ShapeDtypeStruct((), x.dtype) for x in views))


def promoted_factors(op: str, **factors: Factor) -> list[Any]:
    """Checks a left factor and its weights, and casts them to their common dtype."""
    views: dict[str, Any] = {name: view(x) for name, x in factors.items()}
    for name, x in views.items():
        if isinstance(x, View) and x.dtype in FORMATS:
            raise TypeError(
                f"{op}: `{name}` must be bfloat16, float16, float32 or quantized, but got {x.dtype}. "
                f"Give it its scales with ps.Quantized(values, scale)."
            )
    require_floats(op, **{name: x for name, x in views.items() if isinstance(x, View)})
    dtype = product_dtype(*views.values())
    left, *weights = (cast(x, dtype) if isinstance(x, View) else x.astype(dtype) for x in views.values())
    return [_with_a_scale_for_each_row(left) if isinstance(left, Quantized) else left, *weights]


def _with_a_scale_for_each_row(x: Quantized) -> Quantized:
    """Its rows can then be merged, split and grouped as any array's."""
    rows = (*x.shape[:-1], x.scale.shape[-1])
    if x.scale.shape == rows:
        return x
    scale = spread(x.scale.materialize(), jax.ShapeDtypeStruct(rows, x.scale.dtype))
    return Quantized.unchecked(x.values, view(jnp.broadcast_to(scale, rows)), x.dtype)


def float8_depth(x: Quantized, *weights: Any) -> int:
    """Returns how much of k the float8 tensor cores may sum under one scale, or 0 if they cannot serve."""
    if not all(isinstance(y, Quantized) and y.values.dtype in FLOAT8 for y in (x, *weights)):
        return 0
    blocks = [(x.block[-1], x.scale.shape[-1]), *((w.block[-2], w.scale.shape[-2]) for w in weights)]
    depth = math.gcd(128, *(block for block, count in blocks if count > 1))
    return depth if depth >= 32 and x.block[-2] == 1 else 0


def any_quantized(*factors: Any) -> bool:
    return any(isinstance(x, Quantized) for x in factors)


def dequantized(x: Quantized, reason: str) -> View:
    """Widens `x` in memory, which `explain` reports."""
    text = f"copy of {x.values.dtype.name}{list(x.shape)} as {x.dtype.name}, because {reason}"
    return view(before_kernel(text, Quantized.dequantize)(x))


def result_dtype(op: str, out_dtype: DTypeLike | None, dtype: DTypeLike) -> str | None:
    """Returns `out_dtype` as a static option, which is None for the operands' own `dtype`."""
    if out_dtype is None:
        return None
    out_dtype = jax.dtypes.canonicalize_dtype(out_dtype)
    if out_dtype not in FLOATS or (out_dtype == jnp.float64 != dtype):
        raise TypeError(f"{op}: `out_dtype` must be bfloat16, float16 or float32, but got {out_dtype}.")
    return None if out_dtype == dtype else out_dtype.name


def resolved_precision(precision: Precision, dtype: DTypeLike) -> str | None:
    """Fixes the precision of float32 products now, as the backward is traced outside the caller's context."""
    if isinstance(precision, lax.Precision):
        precision = precision.name.lower()
    elif isinstance(precision, lax.DotAlgorithmPreset):
        precision = precision.name
    elif precision is not None and not isinstance(precision, str):
        raise TypeError(f"`precision` is one name or lax.Precision for both operands, but got {precision!r}.")
    precision = precision or jax.config.jax_default_matmul_precision or "default"
    if precision not in lax.DotAlgorithmPreset.__members__:
        lax.Precision(precision)  # Raises for an unknown name.
    return precision if dtype == jnp.float32 else None


def product(a: jax.Array, b: jax.Array, precision: str | None, dtype: DTypeLike) -> jax.Array:
    """Returns a @ b, summed in float32 or wider. It is rounded only if `dtype` is the operands' own."""
    result = a.dtype if dtype == a.dtype else wide(a.dtype)
    return jnp.matmul(a, b, precision=precision, preferred_element_type=result)


def plain_product(a: jax.Array, b: jax.Array) -> jax.Array:
    """What remat policies take the dense ops for. The rows of `a` may still be several dimensions."""
    batch = b.ndim - 2
    return a.reshape(*a.shape[:batch], math.prod(a.shape[batch:-1]), a.shape[-1]) @ b


@dataclasses.dataclass(frozen=True)
class Layout:
    """How `a @ b` is put to an op: [1, *batch, *rows, k] @ [1, *batch, k, n], where extents of 1 broadcast.

    vmap folds its axis into the leading 1. Dimensions that only `a` has count as rows where memory allows,
    so that they share tiles and one weight gradient.
    """

    batch: tuple[int, ...]
    rows: tuple[int, ...]
    columns: int
    shape: tuple[int, ...]  # Of the result, as `jnp.matmul` has it.

    @classmethod
    def of(cls, op: str, a: View | Quantized, b: View | Quantized) -> "Layout":
        if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
            raise ValueError(
                f"{op} multiplies [..., m, k] by [..., k, n], but got {a.shape} and {b.shape}. "
                f"For a weight stored as [n, k], pass ps.view(w).mT."
            )
        try:
            batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        except ValueError:
            raise ValueError(
                f"{op}: batch dimensions must be equal or 1, but got {a.shape[:-2]} and {b.shape[:-2]}."
            ) from None
        columns = b.shape[-1:] if b.ndim > 1 else ()
        shape = (*batch, *a.shape[-2:-1], *columns)
        left, right = _padded(a.shape[:-1], len(batch) + 1), _padded(b.shape[:-2], len(batch))
        kept = next(
            d
            for d in range(len(batch) + 1)
            if all(n == 1 for n in right[d:])
            and a.try_reshape((*left[:d], math.prod(left[d:]), a.shape[-1])) is not None
        )
        return cls(batch[:kept], left[kept:], math.prod(columns), shape)

    def left(self, a: View) -> View:
        return a.reshape(_padded(a.shape, len(self.batch) + len(self.rows) + 2))

    def right(self, b: View) -> View:
        batch = _padded(b.shape[:-2], len(self.batch) + len(self.rows))[: len(self.batch) + 1]
        return b.reshape(*batch, b.shape[max(b.ndim - 2, 0)], self.columns)

    def like_result(self, x: View) -> View:
        return x.broadcast_to(self.shape).reshape(1, *self.batch, *self.rows, self.columns)


def _padded(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    return (1,) * (rank - len(shape)) + shape


def broadcast_dims(x: View, batch: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the batch dimensions over which the gradient of `x` is summed."""
    return tuple(d for d, n in enumerate(batch) if x.shape[d] != n)


def is_transposed(x: View | Quantized) -> bool:
    if isinstance(x, Quantized):
        return is_transposed(x.values)
    return x.strides[-2] == 1 != x.strides[-1] and x.shape[-2] > 1


def checked_sizes(sizes: jax.Array, total: int) -> tuple[jax.Array, jax.Array]:
    """Returns the sizes as int32, and whether they fit into `total`. If not, the sizes are all zero."""
    sizes = sizes.astype(jnp.promote_types(sizes.dtype, jnp.int32))
    small = jnp.clip(sizes, 0, total).astype(jnp.int32)
    # Every partial sum is checked, as the whole one may overflow.
    valid = jnp.all((sizes == small) & (sums_before(small, small.shape[0]) <= total - small))
    return jnp.where(valid, small, 0), valid


def sums_before(values: jax.Array, count: int) -> jax.Array:
    """Returns the first `count` exclusive prefix sums."""
    earlier = jnp.arange(values.shape[0]) < jnp.arange(count)[:, None]
    return jnp.where(earlier, values, 0).sum(-1, dtype=jnp.int32)


def unrounded(x: View) -> str | None:
    """Returns the `out_dtype` for a product of `x` that is summed further."""
    return result_dtype("matmul", wide(x.dtype), x.dtype)
