"""Gather and scatter in plain JAX: the definition that the kernels are held to, and the xla backend."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_spec.descriptors.scatter import Chunks
from pallas_spec.descriptors.view import poison
from pallas_spec.dtypes import wide
from pallas_spec.kernels.indexing.segments import Runs, Writer, atomics_are_faster, live_lanes, write_runs
from pallas_spec.sizes import common_divisor, is_symbolic

_READ = lax.GatherDimensionNumbers(offset_dims=(1, 2), collapsed_slice_dims=(), start_index_map=(0,))
_WRITE = lax.ScatterDimensionNumbers(
    update_window_dims=(1, 2), inserted_window_dims=(), scatter_dims_to_operand_dims=(0,)
)


def _sum_dtype(dtype: Any) -> Any:
    return wide(dtype) if jnp.issubdtype(dtype, jnp.floating) else dtype


def gather(
    flat: Array,
    offsets: Array,
    mask: Array | None,
    *,
    chunk: int,
    stride: int,
    fill: Any = 0,
    deterministic: bool = False,
) -> Array:
    chunks = Chunks(flat.size, chunk, stride)
    live = live_lanes(chunks, offsets, mask)
    if chunks.count == 0 or chunk == 0:
        rows = jnp.zeros((offsets.size, chunk), flat.dtype)
    elif deterministic:
        rows = _read_with_ordered_gradient(chunks, flat, offsets, live)
    else:  # XLA fuses the casts away. They make the gradient sum wide.
        rows = _read(chunks, flat.astype(_sum_dtype(flat.dtype)), offsets, live).astype(flat.dtype)
    rows = jnp.where(live[:, None], rows, poison(flat.dtype))
    return rows if mask is None else jnp.where(mask[:, None], rows, jnp.asarray(fill, flat.dtype))


def scatter(
    flat: Array,
    offsets: Array,
    mask: Array | None,
    values: Array,
    *,
    stride: int,
    mode: str,
    deterministic: bool = False,
) -> Array:
    chunks = Chunks(flat.size, values.shape[1], stride)
    if mode == "set":
        return _write(set_runs, chunks, flat, offsets, mask, values)
    dtype = _sum_dtype(flat.dtype)
    atomic = dtype == flat.dtype or atomics_are_faster(chunks, offsets.size, flat.dtype)
    if deterministic or not atomic or chunks.count == 0:
        return _write(functools.partial(_add, deterministic), chunks, flat, offsets, mask, values)
    live = live_lanes(chunks, offsets, mask)
    return _update(lax.scatter_add, chunks, flat.astype(dtype), offsets, live, values).astype(flat.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _write(write: Writer, chunks: Chunks, flat: Array, *lanes: Any) -> Array:
    return write_runs(write, flat, chunks, *lanes)


@_write.defjvp
def _write_jvp(write: Writer, chunks: Chunks, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (_, offsets, mask, _), (flat, _, _, values) = primals, tangents
    tangent = write_runs(write, flat, chunks, offsets, mask, values, transposable=True)
    return _write(write, chunks, *primals), tangent


def _unit(chunks: Chunks) -> int:
    """The array is addressed as rows of this width. In a flat one, XLA moves one element per access."""
    return common_divisor(chunks.size, chunks.chunk, chunks.stride)


def _starts(chunks: Chunks, offsets: Array, live: Array, otherwise: int) -> Array:
    return jnp.where(live, chunks.start(offsets), otherwise)[:, None] // _unit(chunks)


def _read(chunks: Chunks, flat: Array, offsets: Array, live: Array) -> Array:
    unit = _unit(chunks)
    with chunks.arithmetic():
        starts, window = _starts(chunks, offsets, live, 0), (chunks.chunk // unit, unit)
        rows = lax.gather(flat.reshape(-1, unit), starts, _READ, window, mode="promise_in_bounds")
    return lax.collapse(rows, 1)


def _update(
    how: Callable[..., Array], chunks: Chunks, flat: Array, offsets: Array, live: Array, rows: Array
) -> Array:
    unit = _unit(chunks)
    rows = rows.astype(flat.dtype).reshape(offsets.size, chunks.chunk // unit, unit)
    with chunks.arithmetic():
        starts = _starts(chunks, offsets, live, chunks.size)
        return how(flat.reshape(-1, unit), starts, rows, _WRITE, mode="drop").ravel()


_read_with_ordered_gradient = jax.custom_jvp(_read, nondiff_argnums=(0,))


@_read_with_ordered_gradient.defjvp
def _read_jvp(chunks: Chunks, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The tangent is written as the transpose of an ordered sum, so reverse mode gives that sum."""
    flat, offsets, live = primals
    rows = _read_with_ordered_gradient(chunks, *primals)
    add = functools.partial(
        scatter, jnp.zeros_like(flat), offsets, live, stride=chunks.stride, mode="add", deterministic=True
    )
    return rows, jax.vjp(add, jnp.zeros_like(rows))[1](tangents[0])[0]


def _store(flat: Array, runs: Runs, rows: Array) -> Array:
    """Writes the row at the end of each run."""
    overwrite = functools.partial(lax.scatter, unique_indices=True)
    return _update(overwrite, runs.chunks, flat, runs.keys, runs.ends, rows)


def _sorted(runs: Runs, values: Array) -> Array:
    return values.at[runs.order].get(unique_indices=True, mode="promise_in_bounds")


def set_runs(flat: Array, runs: Runs, values: Array) -> Array:
    return _store(flat, runs, _sorted(runs, values))


def _add(ordered: bool, flat: Array, runs: Runs, values: Array) -> Array:
    """Sums each run wide and rounds once. Only the rows that are written are widened."""
    rows = _sorted(runs, values).astype(_sum_dtype(flat.dtype))
    if ordered:

        def join(left: Any, right: Any) -> tuple[Array, Array]:
            return right[0], jnp.where((left[0] == right[0])[:, None], left[1], 0) + right[1]

        if is_symbolic(rows.shape[0]):  # A tree of sums needs a known depth.
            step = lambda total, row: (join(total, row),) * 2
            start = runs.keys[:1], jnp.zeros_like(rows[:1])
            sums = lax.scan(step, start, (runs.keys[:, None], rows[:, None]))[1][1][:, 0]
        else:
            _, sums = lax.associative_scan(join, (runs.keys, rows))
    else:
        run = jnp.cumsum(runs.ends, dtype=jnp.int32) - runs.ends
        sums = jnp.zeros_like(rows).at[run].add(rows, indices_are_sorted=True)[run]
    return _store(flat, runs, _read(runs.chunks, flat, runs.keys, runs.ends).astype(sums.dtype) + sums)


def _rows(vocabulary: int, width: int) -> Chunks:
    return Chunks(vocabulary * width, width, jax.core.max_dim(width, 1))


def _from_row(ids: Array, first: Array) -> Array:
    """Ids counted from `first`. What wraps around here is far outside any table."""
    return ids.astype(jnp.int32 if ids.dtype.itemsize <= 4 else jnp.int64) - first


def _lookup(table: Array, ids: Array, mask: Array | None, *, deterministic: bool) -> Array:
    rows = _rows(*table.shape)
    return gather(table.ravel(), ids, mask, chunk=rows.chunk, stride=rows.stride, deterministic=deterministic)


def _sum_rows(cotangent: Array, ids: Array, row_ids: Array, *, deterministic: bool) -> Array:
    """`row_ids` counts the table's rows. A shard of it tells a shard of the result where that begins."""
    table = jnp.zeros((row_ids.size, cotangent.shape[1]), cotangent.dtype)
    if table.size == 0:
        return table
    options: Any = {"stride": table.shape[1], "mode": "add", "deterministic": deterministic}
    flat = scatter(table.ravel(), _from_row(ids, row_ids[0]), None, cotangent, **options)
    return flat.reshape(table.shape)
