"""Gather and scatter on flat descriptors in plain JAX: what the kernels are held to, and the xla backend."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_spec.descriptors.scatter import ScatterDesc
from pallas_spec.descriptors.view import poison
from pallas_spec.dtypes import wide
from pallas_spec.kernels.indexing.segments import (
    Segments,
    Writer,
    atomics_beat_sorting_in_xla,
    last_lanes,
    may_overlap,
    write_sorted,
)
from pallas_spec.sizes import common_divisor, index_arithmetic, is_symbolic

_READ = lax.GatherDimensionNumbers(offset_dims=(1, 2), collapsed_slice_dims=(), start_index_map=(0,))
_WRITE = lax.ScatterDimensionNumbers(
    update_window_dims=(1, 2), inserted_window_dims=(), scatter_dims_to_operand_dims=(0,)
)


def gather(desc: ScatterDesc, fill: complex = 0, deterministic: bool = False) -> Array:
    """Returns each lane's chunk: `fill` if it is masked, and NaN if it is out of range."""
    if desc.limit == 0 or desc.chunk_size == 0:
        rows = jnp.zeros(desc.shape, desc.dtype)
    elif deterministic or not atomics_beat_sorting_in_xla(desc):
        rows = _read_with_sorted_gradient(deterministic, desc)
    else:  # XLA fuses the casts away. They make the gradient sum wide.
        rows = _read(_widened(desc)).astype(desc.dtype)
    rows = jnp.where(desc.live[:, None], rows, poison(desc.dtype))
    return rows if desc.mask is None else jnp.where(desc.mask[:, None], rows, jnp.asarray(fill, desc.dtype))


def scatter(desc: ScatterDesc, values: Array, mode: str, deterministic: bool = False) -> Array:
    """Returns the array with `values` written or added to the live lanes."""
    if desc.limit == 0 or values.size == 0:
        return desc.x
    if mode == "set" and may_overlap(desc):
        return _write(_set, desc, values)
    if mode == "set":
        with index_arithmetic(desc.x.size):
            return _overwrite(desc.replace(mask=last_lanes(desc)), values)
    if deterministic:
        return _write(functools.partial(_add, True), desc, values)
    return (_add_atomically if atomics_beat_sorting_in_xla(desc) else _add_sorted)(desc, values)


def _sum_dtype(dtype: np.dtype) -> np.dtype:
    return wide(dtype) if jnp.issubdtype(dtype, jnp.floating) else dtype


def _widened(desc: ScatterDesc) -> ScatterDesc:
    return desc.replace(x=jnp.asarray(desc.x, _sum_dtype(desc.dtype)))


def _as_rows(desc: ScatterDesc, dead: int) -> tuple[Array, Array]:
    """Returns the array as rows, and each lane's first row. A lane that is not live starts at `dead`.

    In a flat array, XLA would move one element per access.
    """
    width = common_divisor(desc.x.size, desc.chunk_size, desc.stride)
    return desc.x.reshape(-1, width), jnp.where(desc.live, desc.start(desc.offsets), dead)[:, None] // width


def _read(desc: ScatterDesc) -> Array:
    with index_arithmetic(desc.x.size):
        rows, starts = _as_rows(desc, 0)
        window = (desc.chunk_size // rows.shape[1], rows.shape[1])
        return lax.collapse(lax.gather(rows, starts, _READ, window, mode="promise_in_bounds"), 1)


def _update(how: Callable[..., Array], desc: ScatterDesc, values: Array) -> Array:
    with index_arithmetic(desc.x.size):
        rows, starts = _as_rows(desc, desc.x.size)
        values = values.reshape(starts.shape[0], desc.chunk_size // rows.shape[1], rows.shape[1])
        return how(rows, starts, values.astype(desc.dtype), _WRITE, mode="drop").ravel()


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _read_with_sorted_gradient(ordered: bool, desc: ScatterDesc) -> Array:
    return _read(desc)


@_read_with_sorted_gradient.defjvp
def _read_jvp(
    ordered: bool, primals: tuple[ScatterDesc], tangents: tuple[ScatterDesc]
) -> tuple[Array, Array]:
    """Writes the tangent as the transpose of a sorted sum, so that reverse mode gives that sum."""
    (desc,), rows = primals, _read_with_sorted_gradient(ordered, *primals)
    add = functools.partial(_write, functools.partial(_add, ordered), desc.replace(x=jnp.zeros_like(desc.x)))
    return rows, jax.vjp(add, jnp.zeros_like(rows))[1](tangents[0].x)[0]


def _add_atomically(desc: ScatterDesc, values: Array) -> Array:
    return _update(lax.scatter_add, _widened(desc), values).astype(desc.dtype)


@jax.custom_jvp
def _add_sorted(desc: ScatterDesc, values: Array) -> Array:
    return write_sorted(functools.partial(_add, False), desc, values)


@_add_sorted.defjvp
def _add_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Gives the tangent in the form whose transpose is a bare gather."""
    return _add_sorted(*primals), _add_atomically(primals[0].replace(x=tangents[0].x), tangents[1])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _write(write: Writer, desc: ScatterDesc, values: Array) -> Array:
    return write_sorted(write, desc, values)


@_write.defjvp
def _write_jvp(write: Writer, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (desc, _), (ddesc, dvalues) = primals, tangents
    return _write(write, *primals), write_sorted(write, desc.replace(x=ddesc.x), dvalues, transposable=True)


def _sorted(segments: Segments, values: Array) -> Array:
    return values.at[segments.order].get(unique_indices=True, mode="promise_in_bounds")


_overwrite = functools.partial(_update, functools.partial(lax.scatter, unique_indices=True))


def _set(segments: Segments, values: Array) -> Array:
    return _overwrite(segments.desc.replace(mask=segments.ends), _sorted(segments, values))


def _add(ordered: bool, segments: Segments, values: Array) -> Array:
    """Sums each segment wide and rounds once. Only the rows that are written are widened."""
    keys, ends = segments.desc.offsets, segments.ends
    rows = _sorted(segments, values).astype(_sum_dtype(segments.desc.dtype))

    def join(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return right[0], jnp.where((left[0] == right[0])[:, None], left[1], 0) + right[1]

    if not ordered:
        segment = jnp.cumsum(ends, dtype=jnp.int32) - ends
        sums = jnp.zeros_like(rows).at[segment].add(rows, indices_are_sorted=True)[segment]
    elif is_symbolic(keys.size):  # A tree of sums needs a known depth.
        step = lambda total, row: (join(total, row),) * 2
        start = keys[:1], jnp.zeros_like(rows[:1])
        sums = lax.scan(step, start, (keys[:, None], rows[:, None]))[1][1][:, 0]
    else:
        _, sums = lax.associative_scan(join, (keys, rows))
    last = segments.desc.replace(mask=ends)
    return _overwrite(last, _read(last).astype(sums.dtype) + sums)
