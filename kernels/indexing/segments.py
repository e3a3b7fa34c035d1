"""Sorts the lanes of a scatter into segments of equal offsets, so that no backend needs atomics."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_spec.descriptors.scatter import ScatterDesc
from pallas_spec.sizes import index_arithmetic, index_dtype, is_symbolic

COUNTED = range(257, 8193)  # The sizes at which XLA sorts in one thread block, for 8 µs or much more.
# In bytes that an H100 moves meanwhile: summing a few sorted lanes, and sorting each up to a plateau.
SUMMING_BYTES, SORTING_BYTES, SORTING_PLATEAU = 66e6, 12e3, 8192
TIE = 1.1  # Where the estimates are this close, the form with fewer launches wins.


def _widens(desc: ScatterDesc) -> bool:
    return desc.dtype.itemsize < 4 and jnp.issubdtype(desc.dtype, jnp.floating)


def _atomics_move_less(desc: ScatterDesc, bytes_per_value: int) -> bool:
    """Whether the float32 copy that atomic additions need is cheaper than sorting the lanes.

    Args:
      desc: The lanes.
      bytes_per_value: How much more the sorted sum moves for each added element.
    """
    lanes = desc.offsets.size
    extra = 12 * desc.x.size - bytes_per_value * lanes * desc.chunk_size
    if not _widens(desc) or is_symbolic(extra, lanes):
        return not _widens(desc)
    return extra < TIE * (SUMMING_BYTES + SORTING_BYTES * min(lanes, SORTING_PLATEAU))


atomics_beat_the_kernel = functools.partial(_atomics_move_less, bytes_per_value=-4)
atomics_beat_sorting_in_xla = functools.partial(_atomics_move_less, bytes_per_value=20)


def _sort(keys: Array) -> Sequence[Array]:
    return lax.sort((keys, lax.iota(jnp.int32, keys.size)), num_keys=1, is_stable=True)


def _sort_by_counting(keys: Array) -> Sequence[Array]:
    """Sorts keys that are not negative by comparing all pairs, which keeps the whole GPU busy."""
    lanes = lax.iota(jnp.int32, keys.size)
    before = keys[None] - (lanes[None] < lanes[:, None]).astype(keys.dtype) < keys[:, None]
    ranks = before.sum(axis=1, dtype=jnp.int32)
    unchecked: dict[str, Any] = {"wrap_negative_indices": False, "mode": "promise_in_bounds"}
    order = jnp.zeros_like(lanes).at[ranks].set(lanes, unique_indices=True, **unchecked)
    return keys.at[order].get(**unchecked), order


class Segments(NamedTuple):
    """The lanes of a flat descriptor, stably sorted by offset. Those of one offset are a segment."""

    desc: ScatterDesc  # It has no mask. Lanes that are not live come last, with the offset `desc.limit`.
    order: Array  # For each sorted lane, its place before the sort.

    @classmethod
    def of(cls, desc: ScatterDesc) -> "Segments":
        keys = jnp.where(desc.live, desc.offsets.astype(index_dtype(desc.limit)), desc.limit)
        if is_symbolic(keys.size) or keys.size not in COUNTED:
            keys, order = _sort(keys)
        else:
            keys, order = lax.platform_dependent(keys, cuda=_sort_by_counting, default=_sort)
        return cls(desc.replace(offsets=keys, mask=None), order)

    @property
    def ends(self) -> Array:
        """Marks the last lane of each live segment."""
        keys = self.desc.offsets
        return keys != jnp.append(keys[1:], jnp.full(1, self.desc.limit, keys.dtype))

    @property
    def overlap(self) -> Array:
        """Whether two segments share an element."""
        desc, gaps = self.desc, jnp.diff(self.desc.offsets)
        near = (gaps > 0) & (gaps < -(-desc.chunk_size // desc.stride))
        return (near & (desc.offsets[1:] < desc.limit)).any()


type Writer = Callable[[Segments, Array], Array]  # Writes values to disjoint segments. Returns the array.


def write_sorted(write: Writer, desc: ScatterDesc, values: Array, *, transposable: bool = False) -> Array:
    """Scatters by calling `write` with segments that share no element, and returns the updated array.

    If at run time two chunks partly overlap, all are split into units that cannot, which takes a sort of as
    many keys as there are units. That second way is a loop of one trip or none, since XLA copies the array
    through a conditional. Only the conditional is `transposable`, though.
    """
    if desc.limit == 0 or values.size == 0:
        return desc.x

    def write_units(x: Array) -> Array:
        units = _units(desc.replace(x=x))
        return write(Segments.of(units), values.reshape(units.shape))

    with index_arithmetic(desc.x.size):
        segments = Segments.of(desc)
        if not may_overlap(desc):
            return write(segments, values)
        overlap = segments.overlap
        offsets = jnp.where(overlap, desc.limit, segments.desc.offsets)
        x = write(Segments(segments.desc.replace(offsets=offsets), segments.order), values)
        if transposable:
            return lax.cond(overlap, write_units, lambda x: x, x)
        return lax.while_loop(lambda s: s[0], lambda s: (~s[0], write_units(s[1])), (overlap, x))[1]


def last_lanes(desc: ScatterDesc) -> Array:
    """Marks each live lane whose offset no later live lane has."""

    def by_comparing() -> Array:
        lanes = lax.iota(jnp.int32, desc.offsets.size)
        hides = (
            desc.live[None] & (desc.offsets[None] == desc.offsets[:, None]) & (lanes[None] > lanes[:, None])
        )
        return desc.live & ~hides.any(axis=1)

    def by_sorting() -> Array:
        segments = Segments.of(desc)
        return jnp.zeros_like(segments.ends).at[segments.order].set(segments.ends, unique_indices=True)

    if is_symbolic(desc.offsets.size) or desc.offsets.size >= COUNTED.stop:
        return by_sorting()
    if desc.offsets.size < COUNTED.start:
        return by_comparing()
    return lax.platform_dependent(cuda=by_comparing, default=by_sorting)


def survivors(desc: ScatterDesc) -> Array:
    """Returns bool [lanes, chunk_size]: the values that a scatter in "set" mode leaves in the array."""

    def last_of(lanes: ScatterDesc) -> Array:
        return jnp.broadcast_to(last_lanes(lanes)[:, None], lanes.shape).reshape(desc.shape)

    with index_arithmetic(desc.x.size):
        if not may_overlap(desc):
            return last_of(desc)
        return lax.cond(Segments.of(desc).overlap, lambda: last_of(_units(desc)), lambda: last_of(desc))


def may_overlap(desc: ScatterDesc) -> bool:
    return not (desc.stride >= desc.chunk_size or desc.offsets.size == 1)


def _units(desc: ScatterDesc) -> ScatterDesc:
    """Splits each lane into chunks so small that any two either coincide or are disjoint."""
    unit = math.gcd(desc.stride, desc.chunk_size)
    offsets = (desc.start(desc.offsets) // unit)[:, None] + lax.iota(jnp.int32, desc.chunk_size // unit)[None]
    live = jnp.broadcast_to(desc.live[:, None], offsets.shape)
    return ScatterDesc.unchecked(desc.x, offsets.ravel(), live.ravel(), unit, unit)
