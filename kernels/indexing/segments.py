"""The order in which writers visit lanes. Every backend sorts them, and so needs no atomics."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_spec.descriptors.scatter import Chunks
from pallas_spec.sizes import index_dtype, is_symbolic

COUNTED = range(257, 8193)  # The sizes at which XLA sorts in one thread block, for 8 µs or much more.
# In bytes that an H100 moves meanwhile: summing a few sorted lanes, and sorting each up to a plateau.
SUMMING_BYTES, SORTING_BYTES, SORTING_PLATEAU = 66e6, 12e3, 8192


def atomics_are_faster(chunks: Chunks, lanes: int, dtype: Any) -> bool:
    """Whether XLA's atomic additions, to a float32 copy of a narrower array, beat sorting the lanes."""
    widening = 12 * chunks.size * (dtype.itemsize < 4 and jnp.issubdtype(dtype, jnp.floating))
    extra_bytes = widening + 4 * lanes * chunks.chunk
    return not is_symbolic(extra_bytes) and extra_bytes < SUMMING_BYTES + SORTING_BYTES * min(
        lanes, SORTING_PLATEAU
    )


def live_lanes(chunks: Chunks, offsets: jax.Array, mask: jax.Array | None) -> jax.Array:
    return chunks.inside(offsets) if mask is None else chunks.inside(offsets) & mask


def sort_keys(chunks: Chunks, offsets: jax.Array, mask: jax.Array | None) -> jax.Array:
    """The offsets, with `chunks.count` for the lanes that write nothing, so that those sort last."""
    keys = offsets.astype(index_dtype(chunks.count))
    return jnp.where(live_lanes(chunks, offsets, mask), keys, chunks.count)


def _sort(keys: jax.Array) -> Sequence[jax.Array]:
    return lax.sort((keys, lax.iota(jnp.int32, keys.size)), num_keys=1, is_stable=True)


def _sort_by_counting(keys: jax.Array) -> Sequence[jax.Array]:
    """`_sort` by comparing all pairs, which keeps the whole GPU busy. The keys are not negative."""
    lanes = lax.iota(jnp.int32, keys.size)
    before = keys[None] - (lanes[None] < lanes[:, None]).astype(keys.dtype) < keys[:, None]
    ranks = before.sum(axis=1, dtype=jnp.int32)
    unchecked: dict[str, Any] = {"wrap_negative_indices": False, "mode": "promise_in_bounds"}
    order = jnp.zeros_like(lanes).at[ranks].set(lanes, unique_indices=True, **unchecked)
    return keys.at[order].get(**unchecked), order


@dataclasses.dataclass(frozen=True)
class Runs:
    """Lanes sorted by key. Equal keys keep their order and form a run. Different keys share no element."""

    chunks: Chunks
    keys: jax.Array
    order: jax.Array  # The lane that each key came from.

    @classmethod
    def of(cls, chunks: Chunks, keys: jax.Array) -> "Runs":
        if is_symbolic(keys.size) or keys.size not in COUNTED:
            return cls(chunks, *_sort(keys))
        return cls(chunks, *lax.platform_dependent(keys, cuda=_sort_by_counting, default=_sort))

    @property
    def ends(self) -> jax.Array:
        """Marks the last lane of each run that writes."""
        return self.keys != jnp.append(self.keys[1:], jnp.full(1, self.chunks.count, self.keys.dtype))


type Writer = Callable[[jax.Array, Runs, jax.Array], jax.Array]  # (flat, runs, values) -> updated flat


def write_runs(
    write: Writer,
    flat: jax.Array,
    chunks: Chunks,
    offsets: jax.Array,
    mask: jax.Array | None,
    values: jax.Array,
    *,
    transposable: bool = False,
) -> jax.Array:
    """Calls `write` with chunks that either coincide or are disjoint.

    Only a stride below the chunk size lets two chunks share a part of their elements. If at run time two
    do, all are cut into units that cannot, which takes a sort of as many keys as there are units. That
    second way is a loop of one trip or none, since XLA copies `flat` through a conditional. Only the
    conditional is `transposable`, though.
    """
    if chunks.count == 0 or values.size == 0:
        return flat
    with chunks.arithmetic():
        keys = sort_keys(chunks, offsets, mask)
        runs = Runs.of(chunks, keys)
        if chunks.stride >= chunks.chunk or keys.size == 1:
            return write(flat, runs, values)

        def write_units(flat: jax.Array) -> jax.Array:
            unit = math.gcd(chunks.stride, chunks.chunk)
            units, parts = Chunks(chunks.size, unit, unit), chunks.chunk // unit
            cut = (chunks.start(keys) // unit)[:, None] + lax.iota(jnp.int32, parts)[None]
            unit_keys = sort_keys(units, cut, (keys < chunks.count)[:, None])
            return write(flat, Runs.of(units, unit_keys.ravel()), values.reshape(-1, unit))

        gaps = jnp.diff(runs.keys)
        crossing = (gaps > 0) & (gaps < -(-chunks.chunk // chunks.stride)) & (runs.keys[1:] < chunks.count)
        crossed = crossing.any()
        flat = write(
            flat, dataclasses.replace(runs, keys=jnp.where(crossed, chunks.count, runs.keys)), values
        )
        if transposable:
            return lax.cond(crossed, write_units, lambda flat: flat, flat)
        return lax.while_loop(lambda x: x[0], lambda x: (~x[0], write_units(x[1])), (crossed, flat))[1]


def survivors(chunks: Chunks, offsets: jax.Array, mask: jax.Array | None) -> jax.Array:
    """bool [lanes, chunk]: the values that a scatter in "set" mode leaves in the array."""

    def mark(_: jax.Array, runs: Runs, values: jax.Array) -> jax.Array:
        won = jnp.zeros_like(runs.ends).at[runs.order].set(runs.ends, unique_indices=True)
        return jnp.broadcast_to(won[:, None], values.shape).ravel()

    none = jnp.zeros_like(offsets, bool, shape=(offsets.size, chunks.chunk))
    return write_runs(mark, none.ravel(), chunks, offsets, mask, none).reshape(none.shape)
