"""The descriptors that the attention kernels share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from pallas_spec.descriptors.tensor import Access, Blocks, TensorDesc, round_up
from pallas_spec.descriptors.view import View
from pallas_spec.kernels.common.indices import broadcast_index
from pallas_spec.kernels.common.layouts import WARPGROUP_ROWS
from pallas_spec.kernels.common.warp_specialized import Registers
from pallas_spec.kernels.flash.operands import is_matrix
from pallas_spec.notes import copied

WGMMA_DEPTH = 16
# By the number of consumer warpgroups.
REGISTERS = {1: Registers(255, None), 2: Registers(240, 24), 3: Registers(160, 32)}


class Position(NamedTuple):
    """What a producer loads for, and so the argument of its index maps."""

    batch: Array
    head: Array
    kv_head: Array
    tile: Array  # Of the rows.
    block: Array | None = None  # Of the columns.


def width_of(x: View) -> int:
    """The head size as the kernels see it."""
    return round_up(x.shape[3], WGMMA_DEPTH)


def row_major(
    x: View, block: Sequence[int | None], masked: Sequence[int], access: Access = "wgmma"
) -> TensorDesc:
    """An addressable descriptor whose last dimension is contiguous."""
    desc = TensorDesc(x, block, access, masked).addressable()
    if desc.transposed:
        return row_major(copied(x, "its last dimension is not contiguous"), block, masked, access)
    return desc


def head_tiles(x: View, rows: int) -> TensorDesc:
    """[B, T, N, H] in tiles of `rows` tokens of one head."""
    return row_major(x, (None, rows, None, width_of(x)), masked=(1,))


def bias_tiles(bias: View | None, rows: int, columns: int) -> list[TensorDesc]:
    """The descriptor of a bias that is a matrix, and so streams through shared memory, or else none."""
    return [row_major(bias, (None, None, rows, columns), masked=(2, 3))] if bias and is_matrix(bias) else []


def result_tiles(shape: Sequence[int], dtype: Any, chunk: int) -> TensorDesc:
    """A result [B, T, N, H] in one warpgroup's chunks for `tma_store`."""
    return TensorDesc(jax.ShapeDtypeStruct(shape, dtype), (None, WARPGROUP_ROWS, None, chunk), "swizzled")


def row_values(x: View | jax.ShapeDtypeStruct) -> TensorDesc:
    """[..., T] in one warpgroup's rows, which go straight between registers and global memory."""
    return TensorDesc(x, (*[None] * (x.ndim - 1), WARPGROUP_ROWS), "direct")


def bias_blocks(desc: TensorDesc) -> Blocks:
    """Inside a kernel, the blocks of `bias_tiles` by `Position`."""
    return desc.blocks(lambda at: (*broadcast_index(desc, at.batch, at.head), at.tile, at.block))
