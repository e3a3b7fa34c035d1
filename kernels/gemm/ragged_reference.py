"""The ragged products in plain JAX, with arithmetic that does not grow with the number of groups.

Each group gets the same capacity of rows, and one batched product serves those. A loop then takes the rows
that exceed it. Rows are selected and never multiplied by zero, so a NaN stays in its group.

JAX cannot transpose a loop with a run-time trip count. But both products are bilinear, and each one's
transposes are these two again, so one primitive gives them derivatives of any order.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pallas_spec.descriptors.tensor import round_up
from pallas_spec.dtypes import wide
from pallas_spec.kernels.gemm.operands import checked_sizes, product, sums_before
from pallas_spec.settings import standard_promotion
from pallas_spec.sizes import is_symbolic

type Multiply = Callable[..., Array]

CAPACITY_FACTOR = 1.5  # Over the mean size of a group.
FEW_ROWS = 256  # Up to about here, a product takes as long as reading its weights.
LITTLE_WORK = 2**32  # Multiply-adds that take about as long as the dozen launches around a batched product.


def ragged_dot(
    lhs: Array, rhs: Array, sizes: Array, *, out_dtype: str | None, precision: str | None
) -> Array:
    """[m, k] @ [groups, k, n] -> [m, n]."""
    return _bind(False, lhs, rhs, sizes, out_dtype or lhs.dtype, precision)


def ragged_outer(
    lhs: Array, rhs: Array, sizes: Array, *, out_dtype: str | None, precision: str | None
) -> Array:
    """[m, k].T @ [m, n] -> [groups, k, n]."""
    return _bind(True, lhs, rhs, sizes, out_dtype or lhs.dtype, precision)


def _capacity(m: Any, groups: Any, matrix: Any) -> int | None:
    """Returns the rows for each group, or None if it costs no more to give every group all rows."""
    if is_symbolic(m, groups, matrix) or m <= FEW_ROWS or groups * m * matrix <= LITTLE_WORK:
        return None
    capacity = round_up(math.ceil(CAPACITY_FACTOR * m / groups), 16)
    return capacity if groups * capacity + 2 * m <= groups * m else None  # The loops take at most 2m rows.


def _leading_rows(x: Array, starts: Array, count: int) -> Array:
    """Returns `count` rows from each start. Past the end of `x`, its last row repeats."""
    return jnp.take(x, starts[..., None] + jnp.arange(count, dtype=jnp.int32), axis=0, mode="clip")


def _blocks_past(skipped: int, sizes: Array, capacity: int) -> tuple[Array, Callable[..., Any]]:
    """Cuts the groups that exceed the capacity into blocks of it, and leaves out the first `skipped` of each.

    Returns their number, and a function from an index to the block's group and its first row in the group.
    """
    counts = jnp.where(sizes > capacity, (sizes - 1) // capacity + 1 - skipped, 0)
    before = sums_before(counts, len(sizes) + 1)

    def block(i: Array) -> tuple[Array, Array]:
        group = (before[1:] <= i).sum(dtype=jnp.int32)
        return group, (i - before[group] + skipped) * capacity

    return before[-1], block


def _dot(
    lhs: Array, rhs: Array, sizes: Array, fill: Array, capacity: int | None, multiply: Multiply
) -> Array:
    """Rows after the last group get `fill`."""
    m, starts = lhs.shape[0], sums_before(sizes, sizes.shape[0])
    row = jnp.arange(m, dtype=jnp.int32)
    owned = (row >= starts[:, None]) & (row < (starts + sizes)[:, None])
    if capacity is None:
        products = multiply(jnp.broadcast_to(lhs, (rhs.shape[0], *lhs.shape)), rhs)
        return jnp.where(owned[..., None], products, 0).sum(0, dtype=fill.dtype) + fill

    products = multiply(_leading_rows(lhs, starts, capacity), rhs).reshape(-1, rhs.shape[2])
    slots = row + (jnp.arange(len(sizes), dtype=jnp.int32) * capacity - starts)[:, None]
    out = jnp.take(products, jnp.where(owned, slots, 0).sum(0, dtype=jnp.int32), axis=0, mode="clip")
    count, block = _blocks_past(1, sizes, capacity)

    def overflow(i: Array, out: Array) -> Array:
        # A group's last block moves back to end with the group, so it holds no other group's rows.
        group, offset = block(i)
        first = starts[group] + jnp.minimum(offset, sizes[group] - capacity)
        rows = multiply(lax.dynamic_slice_in_dim(lhs, first, capacity), rhs[group])
        return lax.dynamic_update_slice_in_dim(out, rows, first, 0)

    return lax.fori_loop(jnp.int32(0), count, overflow, jnp.where((row < sizes.sum())[:, None], out, fill))


def _outer(
    lhs: Array, rhs: Array, sizes: Array, fill: Array, capacity: int | None, multiply: Multiply
) -> Array:
    """`fill` stands for the rows that a group lacks, so a NaN there reaches the whole result."""
    starts, length = sums_before(sizes, sizes.shape[0]), capacity or lhs.shape[0]

    def outer(first: Array, count: Array, **options: Any) -> Array:
        """Sums over `count` rows from `first`."""
        position = jnp.arange(length, dtype=jnp.int32) - (0 if capacity else first[:, None])
        owned = ((position >= 0) & (position < count[..., None]))[..., None]
        left, right = (_leading_rows(x, first, capacity) if capacity else x for x in (lhs, rhs))
        return multiply(
            jnp.where(owned, left, fill.astype(left.dtype)).mT, jnp.where(owned, right, 0), **options
        )

    out = outer(starts, sizes)
    if capacity is None:
        return out if length else out + fill
    count, block = _blocks_past(0, sizes, capacity)

    def overflow(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        # Such a group is summed again from its start, so that it is rounded only once.
        (out, total), (group, offset) = carry, block(i)
        part = outer(starts[group] + offset, sizes[group] - offset, dtype=total.dtype)
        total = jnp.where(offset > 0, total, 0) + part
        return lax.dynamic_update_index_in_dim(out, total.astype(out.dtype), group, 0), total

    return lax.fori_loop(jnp.int32(0), count, overflow, (out, jnp.zeros_like(out[0], wide(lhs.dtype))))[0]


@standard_promotion()  # It is traced when the program is lowered, outside the call.
def _compute(
    lhs: Array, rhs: Array, sizes: Array, *, outer: bool, dtype: Any, precision: str | None, all_rows: bool
) -> Array:
    """The primitive itself. Leading dimensions, which all operands share, come from vmap."""
    if sizes.ndim > 1:
        one = functools.partial(_compute, outer=outer, dtype=dtype, precision=precision, all_rows=all_rows)
        return jax.vmap(one)(lhs, rhs, sizes)
    sizes, valid = checked_sizes(sizes, lhs.shape[0])  # Bad sizes become zeros, so all rows get the fill.
    fill = jnp.where(valid, 0, jnp.nan).astype(dtype)
    multiply = lambda a, b, dtype=dtype: product(a, b, precision, dtype).astype(dtype)
    capacity = None if all_rows else _capacity(lhs.shape[0], sizes.shape[0], lhs.shape[1] * rhs.shape[-1])
    return (_outer if outer else _dot)(lhs, rhs, sizes, fill, capacity, multiply)


def _bind(outer: bool, lhs: Array, rhs: Array, sizes: Array, dtype: Any, precision: str | None) -> Array:
    return _ragged_p.bind(lhs, rhs, sizes, outer=outer, dtype=jnp.dtype(dtype), precision=precision)


def _lower(context: Any, *args: Any, **params: Any) -> Any:
    """Where XLA's partitioner may split the rows, it would gather them to fill the groups' capacities."""
    mesh = context.avals_in[0].sharding.mesh
    devices = getattr(context.module_context.axis_context, "num_devices", 1)  # A shard_map has no such field.
    split = devices > 1 or any(n > 1 for name, n in mesh.shape.items() if name not in mesh.manual_axes)
    compute = functools.partial(_compute, **params, all_rows=split)
    return mlir.lower_fun(compute, multiple_results=False)(context, *args)


def _run(*operands: Array, **params: Any) -> Array:
    with jax.disable_jit(False):
        return _jitted(*operands, **params)


def _result_type(lhs: Any, rhs: Any, sizes: Any, *, outer: bool, dtype: Any, **_: Any) -> Any:
    *batch, groups = sizes.shape
    shape = (groups, lhs.shape[-1], rhs.shape[-1]) if outer else (lhs.shape[-2], rhs.shape[-1])
    left, right = lhs.sharding.spec, rhs.sharding.spec
    spec = (*left[:-2], *((None, left[-1]) if outer else (left[-2],)), right[-1])
    sharding = lhs.sharding.update(spec=jax.P(*spec))
    return lhs.update(shape=(*batch, *shape), dtype=dtype, weak_type=False, sharding=sharding)


def _transpose(dy: Any, lhs: Any, rhs: Any, sizes: Array, *, outer: bool, dtype: Any, **params: Any) -> Any:
    if isinstance(dy, ad.Zero):
        return None, None, None
    dtype = (rhs if ad.is_undefined_primal(lhs) else lhs).dtype
    dy = dy.astype(dtype)
    bind = lambda a, b, outer=False: _ragged_p.bind(a, b, sizes, outer=outer, dtype=dtype, **params)
    if ad.is_undefined_primal(lhs):
        return bind(rhs, dy.mT) if outer else bind(dy, rhs.mT), None, None
    return None, bind(lhs, dy, outer=not outer), None


def _batch(operands: Sequence[Array], dims: Sequence[int | None], **params: Any) -> tuple[Array, int]:
    stacks = jax.vmap(lambda *xs: xs, tuple(dims))(*operands)  # Broadcasts, with the mapped axis's sharding.
    return _ragged_p.bind(*stacks, **params), 0


_ragged_p = Primitive("ragged_product")
_jitted = jax.jit(
    lambda *xs, **params: _ragged_p.bind(*xs, **params), static_argnames=("outer", "dtype", "precision")
)
_ragged_p.def_impl(_run)
_ragged_p.def_abstract_eval(_result_type)
mlir.register_lowering(_ragged_p, _lower)
ad.defjvp(
    _ragged_p,
    lambda tangent, lhs, rhs, sizes, **params: _ragged_p.bind(tangent, rhs, sizes, **params),
    lambda tangent, lhs, rhs, sizes, **params: _ragged_p.bind(lhs, tangent, sizes, **params),
    None,
)
ad.primitive_transposes[_ragged_p] = _transpose
batching.primitive_batchers[_ragged_p] = _batch
