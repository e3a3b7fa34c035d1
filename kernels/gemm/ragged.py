"""`ragged_dot`: consecutive groups of rows, each with its own matrix, as in a mixture of experts."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_spec import Context, Op, Problem, View, entry, view
from pallas_spec.descriptors.view import Operand, materialize
from pallas_spec.dtypes import promoted, require_integers, wide
from pallas_spec.kernels.gemm.mosaic_sm90.heuristics import mosaic_kernel
from pallas_spec.kernels.gemm.operands import (
    checked_sizes,
    is_transposed,
    resolved_precision,
    result_dtype,
    wide_product,
)
from pallas_spec.kernels.gemm.problem import Epilogue, Product


@entry("out_dtype", "precision", "config")
def ragged_dot(
    lhs: Operand,
    rhs: Operand,
    group_sizes: Operand,
    *,
    out_dtype: Any = None,
    precision: Any = None,
    config: Mapping[str, Any] | None = None,
) -> jax.Array:
    """As `jax.lax.ragged_dot`: the next `group_sizes[g]` rows of `lhs` are multiplied by `rhs[g]`.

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


def _groups(sizes: jax.Array, rows: int) -> tuple[Callable[[Any], jax.Array], Any, jax.Array]:
    """A function from one group's bounds to its rows' mask, all bounds, and 1, or NaN for bad sizes."""
    sizes, valid = checked_sizes(sizes, rows)
    row, stops = jnp.arange(rows)[:, None], jnp.cumsum(sizes)
    return (
        lambda bounds: (row >= bounds[0]) & (row < bounds[1]),
        (stops - sizes, stops),
        jnp.where(valid, 1, jnp.nan),
    )


def _reference(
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


def _outer_reference(
    lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, *, out_dtype: Any, precision: Any
) -> jax.Array:
    inside, bounds, scale = _groups(sizes, lhs.shape[0])
    dtype = out_dtype or lhs.dtype

    def outer(bounds: Any) -> jax.Array:
        left, right = (jnp.where(inside(bounds), x, 0) for x in (lhs, rhs))
        return (wide_product(left.T, right, precision, dtype) * scale).astype(dtype)

    return lax.map(outer, bounds)


def _describe(lhs: View, rhs: View, sizes: View, *, out_dtype: Any, **_: Any) -> Product:
    return Product(((lhs, rhs),), Epilogue.plain(out_dtype or lhs.dtype), sizes=sizes, ragged="rows")


def _outer_describe(lhs: View, rhs: View, sizes: View, *, out_dtype: Any, **_: Any) -> Product:
    return Product(((lhs.T, rhs),), Epilogue.plain(out_dtype or lhs.dtype), sizes=sizes, ragged="k")


def _across(
    summed: str,
    launch: Callable[..., Any],
    mesh_axes: Mapping[str, Any],
    lhs: View,
    rhs: View,
    sizes: Operand,
    **options: Any,
) -> jax.Array:
    """A shard of the rows takes its part of each group. Shards of `summed` add up in float32."""
    if over := mesh_axes.get("@m"):
        rows = lhs.shape[0]
        whole, valid = checked_sizes(materialize(sizes), rows * lax.axis_size(over))
        stops = jnp.clip(jnp.cumsum(whole) - lax.axis_index(over) * rows, 0, rows)
        sizes = jnp.where(valid, jnp.diff(stops, prepend=0), -1)
    if summed not in mesh_axes:
        return launch(lhs, rhs, sizes, **options)
    unrounded = {**options, "out_dtype": result_dtype("ragged_dot", wide(lhs.dtype), lhs.dtype)}
    total = lax.psum(launch(lhs, rhs, sizes, **unrounded), mesh_axes[summed])
    return total.astype(options["out_dtype"] or lhs.dtype)


def _backward(context: Context, saved: Any, cotangent: jax.Array) -> Sequence[Any]:
    lhs, rhs, sizes = saved
    cotangent, options = cotangent.astype(lhs.dtype), {**context.options, "out_dtype": None}
    d_lhs = RAGGED_DOT(cotangent, rhs.mT, sizes, **options) if context.wanted.lhs else None
    if not context.wanted.rhs:
        return d_lhs, None, None
    if is_transposed(rhs):
        return d_lhs, view(RAGGED_OUTER(cotangent, lhs, sizes, **options)).mT, None
    return d_lhs, RAGGED_OUTER(lhs, cotangent, sizes, **options), None


def uneven_sizes(rng: np.random.Generator, rows: int, groups: int) -> np.ndarray:
    """Sizes that add up to `rows`, spread as a trained router's are: the largest is a few times the mean."""
    return rng.multinomial(rows, rng.dirichlet(np.full(groups, 4.0))).astype(np.int32)


def _sample(problem: Problem, views: Sequence[View], rng: np.random.Generator) -> Sequence[Any]:
    lhs, rhs, sizes = views
    return lhs, rhs, view(jnp.asarray(uneven_sizes(rng, lhs.shape[0], sizes.size), sizes.dtype))


RAGGED_DOT = Op(
    name="ragged_dot",
    reference=_reference,
    axes="lhs: @m k, rhs: _groups k n, sizes: _groups -> @m n",
    kernels=(mosaic_kernel(_describe),),
    bucketed=("@m",),
    backward=_backward,
    across=functools.partial(_across, "k"),
    sample=_sample,
)
RAGGED_OUTER = Op(
    name="ragged_dot_weight_gradient",
    reference=_outer_reference,
    axes="lhs: @m k, rhs: @m n, sizes: _groups -> _groups k n",
    kernels=(mosaic_kernel(_outer_describe),),
    bucketed=("@m",),
    across=functools.partial(_across, "@m"),
    sample=_sample,
)
