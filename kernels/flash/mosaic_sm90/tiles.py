"""How the Mosaic GPU attention kernels get tiles of q, k, v and the bias in, and results out."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.descriptors.tensor import SWIZZLES, TILE_ROWS, TensorDesc, round_up
from pallas_spec.descriptors.view import View
from pallas_spec.kernels.flash.masks import pad_to
from pallas_spec.kernels.flash.mosaic_sm90.scheduler import (
    WARPGROUP_ROWS,
    Rows,
    TileScheduler,
    broadcast_index,
    load,
)
from pallas_spec.kernels.flash.mosaic_sm90.softmax import COLUMN, ROW, TILE, along_columns, along_rows
from pallas_spec.notes import copied

WGMMA_DEPTH = 16


def width_of(x: View) -> int:
    """The head size as the kernels see it."""
    return round_up(x.shape[3], WGMMA_DEPTH)


def row_major(x: View, block: Sequence[int | None], masked: Sequence[int]) -> TensorDesc:
    desc = TensorDesc(x, block, "wgmma", masked).addressable()
    if desc.transposed:
        return row_major(copied(x, "its last dimension is not contiguous"), block, masked)
    return desc


def head_tiles(x: View, rows: int) -> TensorDesc:
    """[B, T, N, H] in tiles of `rows` tokens of one head."""
    return row_major(x, (None, rows, None, width_of(x)), masked=(1,))


def shared_swizzle(*descs: TensorDesc) -> int:
    """Both operands of a wgmma must have the same swizzle."""
    return min(desc.swizzle or SWIZZLES[-1] for desc in descs)


def wgmma_smem(shape: Sequence[int], dtype: Any, swizzle: int) -> Any:
    tiling = plgpu.TilingTransform((TILE_ROWS, swizzle // jnp.dtype(dtype).itemsize))
    return plgpu.SMEM(tuple(shape), dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)))


def staging_smem(warpgroups: int, widths: Sequence[int], dtype: Any, budget: int, divisor: int = 0) -> Any:
    """Room for `store` of values of these widths: at most `budget` bytes for each warpgroup.

    Each copy's width also divides `divisor`.
    """
    size = jnp.dtype(dtype).itemsize
    swizzle = math.gcd(SWIZZLES[0], divisor * size, *(width * size for width in widths))
    chunks = min(max(widths) * size, budget // WARPGROUP_ROWS) // swizzle
    shape = (warpgroups, chunks, WARPGROUP_ROWS, swizzle // size)
    return plgpu.SMEM(shape, dtype, transforms=(plgpu.SwizzleTransform(swizzle),))


def store(
    value: Array, staging: Any, target: Any, column: Any = 0, *, add: bool = False, skip: Any = None
) -> None:
    """Writes a warpgroup's tile to `target[:, column:]` by TMA, which drops what overhangs the array.

    Returns with the copies in flight. The first `skip` columns of the tile are left out.
    """
    room, _, width = staging.shape
    starts = range(0, value.shape[1], width)
    value = value.astype(staging.dtype)
    for first in range(0, len(starts), room):
        group = list(enumerate(starts[first : first + room]))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for i, start in group:
            staging[i] = value[:, start : start + width]
        plgpu.commit_smem()
        for i, start in group:
            plgpu.copy_smem_to_gmem(
                staging.at[i],
                target.at[:, pl.ds(column + start, width)],
                predicate=None if skip is None else start >= skip,
                reduction_op="add" if add else None,
            )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bias:
    """A bias [B, N, rows, columns]. A matrix streams through shared memory; a vector is read directly."""

    matrix: TensorDesc | None
    by_row: Any  # [B, N, rows], or None.
    by_column: Any

    @classmethod
    def of(cls, bias: View | None, rows: int, tile_rows: int, block_columns: int) -> "Bias":
        if bias is None:
            return cls(None, None, None)
        if is_matrix(bias):
            return cls(row_major(bias, (None, None, tile_rows, block_columns), masked=(2, 3)), None, None)
        vector = bias.materialize().astype(jnp.float32)
        if bias.shape[3] > 1:
            return cls(None, None, pad_to(vector[:, :, 0], 2, block_columns))
        vector = jnp.broadcast_to(vector[..., 0], (*bias.shape[:2], rows))
        return cls(None, pad_to(vector, 2, tile_rows), None)

    @property
    def present(self) -> bool:
        return not (self.matrix is None and self.by_row is None and self.by_column is None)

    def buffers(self, stages: int) -> list[Any]:
        return [] if self.matrix is None else [self.matrix.smem(stages)]

    def sources(self, batch: Array, head: Array, tile: Array, block: Array) -> list[Any]:
        if self.matrix is None:
            return []
        return [self.matrix.at(*broadcast_index(self.matrix, batch, head), tile, block)]

    def read(
        self, walk: TileScheduler, rows: Rows, head: Array, block: Array, streamed: Sequence[Any]
    ) -> Array:
        """A warpgroup's part of a block, in float32. `streamed` are this step's `buffers`."""
        shape = (WARPGROUP_ROWS, walk.block_columns)
        if self.matrix is not None:
            return load(streamed[0].at[rows.within_tile], TILE).astype(jnp.float32)
        if self.by_row is not None:
            where = broadcast_index(self.by_row, rows.item.batch, head)
            return along_rows(load(self.by_row.at[*where, rows.slice], ROW), shape)
        where = broadcast_index(self.by_column, rows.item.batch, head)
        return along_columns(load(self.by_column.at[*where, walk.columns(block)], COLUMN), shape)


def is_matrix(bias: View | None) -> bool:
    return bias is not None and min(bias.shape[2:]) > 1
