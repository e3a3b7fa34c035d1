"""Gather, scatter and embedding on a mesh: what each device does where the array or the lanes are split."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_spec.descriptors.view import View, materialize, poison, view
from pallas_spec.dispatch.across import Across, MeshAxes
from pallas_spec.dispatch.launch import poisoned
from pallas_spec.sizes import is_symbolic, needs_int64

type Launch = Callable[..., Array]


def _array_names(x: View, chunk: int, stride: int) -> dict[str, str]:
    """Names the dimensions of the array along which it may stay split.

    Those are the leading ones, so far as no chunk spans two of their positions. If the chunks are exactly the
    remaining dimensions, the first of those splits each chunk.
    """
    if is_symbolic(*x.shape) or chunk > stride or not x.size or needs_int64(x.size // stride):
        return {}
    indexed = [d for d in range(x.ndim) if math.prod(x.shape[d + 1 :]) % stride == 0]
    names = {f"_x.{d}": f"@x{d}" for d in indexed}
    if len(indexed) < x.ndim and chunk == stride == math.prod(x.shape[len(indexed) :]):
        names |= {f"_x.{len(indexed)}": "@chunk", "_chunk": "@chunk"}
    return names


def _own_lanes(
    mesh: MeshAxes, shape: tuple[int, ...], lanes: View, mask: Any, stride: int
) -> tuple[Any, ...]:
    """Returns the offsets into this device's part of the array, the lanes that lie there, and all live lanes.

    `shape` and `stride` are those of the part.
    """
    offsets, mask = lanes.materialize(), materialize(mask)
    split = [d for d in range(len(shape)) if f"@x{d}" in mesh]
    total = math.prod(shape) // stride * math.prod(lax.axis_size(mesh[f"@x{d}"]) for d in split)
    live = (offsets >= 0) & (offsets <= min(total - 1, jnp.iinfo(offsets.dtype).max))
    live = mine = live if mask is None else live & mask
    offsets = offsets.astype(jnp.int32)
    for d in reversed(split):
        over, span = mesh[f"@x{d}"], math.prod(shape[d:]) // stride
        owner, within = jnp.divmod(offsets, span)
        outer, owner = jnp.divmod(owner, lax.axis_size(over))
        offsets, mine = outer * span + within, mine & (owner == lax.axis_index(over))
    return offsets, mine, live


def _is_indexed(mesh: MeshAxes) -> bool:
    return any(name.startswith("@x") for name in mesh)


def _merged(mesh: MeshAxes, rows: Array) -> Array:
    """Sums rows of which all but one device have zeros. Floats go as integers, as 0.0 + -0.0 is 0.0."""
    if not jnp.issubdtype(rows.dtype, jnp.floating):
        return mesh.total(rows).astype(rows.dtype)
    packed = max(32 // jax.dtypes.itemsize_bits(rows.dtype), 1)
    fits = rows.shape[-1] // lax.axis_size(mesh.sums[0].scattered[-1]) % packed == 0

    @jax.custom_jvp
    def total(rows: Array) -> Array:  # NCCL adds no 16-bit integers.
        words = mesh.total(rows.view(jnp.uint32 if fits and rows.dtype.itemsize <= 4 else jnp.uint8))
        return words.view(rows.dtype)

    total.defjvp(lambda rows, tangents: (total(*rows), mesh.total(*tangents)))
    return total(rows)


def _gather(launch: Launch, mesh: MeshAxes, x: View, offsets: View, mask: Any, **options: Any) -> Array:
    """Sums the parts of the array. Each gives zeros for the others' chunks."""
    for name in ("chunk", "stride"):
        options[name] //= lax.axis_size(mesh.get("@chunk", ()))
    if options.get("mask_is_range"):  # Finding it again here spares gathering it.
        mask = view(_own_lanes(mesh, x.shape, offsets, None, options["stride"])[2])
    if not _is_indexed(mesh):
        return launch(x, offsets, mask, **options)
    own, mine, live = _own_lanes(mesh, x.shape, offsets, mask, options["stride"])
    rows = launch(x, own, mine, **{**options, "fill": 0})
    dead: Any = poison(x.dtype)
    if mask is not None:
        dead = jnp.where(mask.materialize()[..., None], dead, jnp.asarray(options["fill"], x.dtype))
    speaks = ~live[..., None] & (lax.axis_index(mesh.sums[0].over) == 0)  # For a lane that lies in no part.
    return poisoned(_merged(mesh, jnp.where(speaks, dead, rows)), (x, offsets, mask))


def _scatter(
    launch: Launch, mesh: MeshAxes, x: View, offsets: Any, mask: Any, values: View, **options: Any
) -> Array:
    """Writes the lanes that lie in this device's part. Devices that share the lanes add theirs up."""
    options["stride"] //= lax.axis_size(mesh.get("@chunk", ()))
    shape = mesh.term_shape(x.shape)
    if _is_indexed(mesh):
        offsets, mask, _ = _own_lanes(mesh, shape, offsets, mask, options["stride"])
    if "lanes" not in mesh:
        return launch(x, offsets, mask, values, **options)
    return x.materialize() + mesh.total(launch(jnp.zeros(shape, x.dtype), offsets, mask, values, **options))


def _scatter_names(
    x: View, offsets: View, mask: Any, values: View, *, mode: str, stride: int, **_: Any
) -> Any:
    lanes = {f"_lanes.{d}": f"lanes.{d}" for d in range(offsets.ndim)} if mode == "add" else {}
    return _array_names(x, values.shape[-1], stride) | lanes


def from_row(ids: Array, first: Array) -> Array:
    """Counts ids from `first`. What wraps around here is far outside any table."""
    return ids.astype(jnp.int32 if ids.dtype.itemsize <= 4 else jnp.int64) - first


def _embedding(launch: Launch, mesh: MeshAxes, table: View, ids: View, _: None, **options: Any) -> Array:
    """Sums the vocabulary's shards, as `_gather` does. An id outside all of them reads NaN in the first."""
    over, size = mesh["vocabulary"], table.shape[0]
    everywhere = from_row(ids.materialize(), jnp.int32(0))
    local = from_row(everywhere, lax.axis_index(over) * size)
    nowhere = (everywhere < 0) | (everywhere >= size * lax.axis_size(over))
    mine = (local >= 0) & (local < size)
    rows = launch(table, local, mine | (nowhere & (lax.axis_index(over) == 0)), **options)
    return poisoned(_merged(mesh, rows), (table, ids))


gather_across = Across(_gather, lambda x, *_, chunk, stride, **__: _array_names(x, chunk, stride))
scatter_across = Across(_scatter, _scatter_names, addends=("x",))
embedding_across = Across(_embedding)
