"""Stores a warpgroup's tile from registers, through a staging buffer in shared memory and TMA."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.descriptors.tensor import SWIZZLES, TILE_ROWS, Blocks, TensorDesc
from pallas_spec.kernels.common.types import Index, Ref


def chunk_width(widths: Sequence[int], dtype: Any) -> int:
    """The columns in one copy: the widest swizzle that divides all of `widths`."""
    return math.gcd(SWIZZLES[0] // jnp.dtype(dtype).itemsize, *widths)


def staging(desc: TensorDesc, warpgroups: int, width: int, budget: int | None = None) -> Ref:
    """Scratch for tiles `width` wide, in chunks of a "swizzled" descriptor, within `budget` bytes each."""
    chunks = width // desc.tile_shape[1]
    return desc.smem(warpgroups, chunks if budget is None else min(chunks, budget // desc.block_bytes))


def store(
    value: Array,
    staging: Ref,
    target: Blocks,
    *,
    add: bool = False,
    skip: Index | None = None,
    rows: Array | None = None,
) -> None:
    """Writes or adds `value` to `target`, whose index map takes a column of the tile. TMA clips any overhang.

    Returns with the copies in flight. The first `skip` columns of the tile are left out, and so are
    its strips of 8 rows after the first `rows`.
    """
    room, height, width = staging.shape
    starts = range(0, value.shape[1], width)
    value = value.astype(staging.dtype)

    def send(group: Sequence[tuple[int, int]], row: Index, count: int) -> None:
        part = lambda ref: ref if count == height else ref.at[pl.ds(row, count)]
        for i, start in group:
            plgpu.copy_smem_to_gmem(
                part(staging.at[i]),
                part(target.at(start)),
                predicate=None if skip is None else jnp.asarray(start >= skip),
                reduction_op="add" if add else None,
            )

    for first in range(0, len(starts), room):
        group = list(enumerate(starts[first : first + room]))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for i, start in group:
            staging[i] = value[:, start : start + width]
        plgpu.commit_smem()
        if rows is None:
            send(group, 0, height)
            continue
        pl.when(rows >= height)(functools.partial(send, group, 0, height))
        strips = pl.loop(jnp.int32(0), jnp.where(rows < height, rows, 0), step=TILE_ROWS)
        strips(functools.partial(send, group, count=TILE_ROWS))
