"""A matmul that reads operands of any strides where they lie."""

# ruff: noqa: RUF005 (Triton has no * in a tuple)

import triton
import triton.language as tl

from pallas_spec.triton_bridge.codegen import Tensor
from pallas_spec.triton_tiles import NAN, dot, load_block, store_block

GROUP = tl.constexpr(8)  # Rows of tiles that advance together, and so share their columns in the L2 cache.


@triton.jit
def strided_matmul(
    a: Tensor,
    b: Tensor,
    bias: "Tensor | None",
    inputs: tl.tuple,
    outputs: tl.tuple,
    epilogue: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    """Computes one tile of each output. All tensors are descriptors with the same batch dimensions."""
    # Tile scheduler.
    rank: tl.constexpr = a.ndim - 2
    tile_rows: tl.constexpr = (a.shape[rank] + a.block[rank] - 1) // a.block[rank]
    tile_columns: tl.constexpr = (b.shape[rank + 1] + b.block[rank + 1] - 1) // b.block[rank + 1]
    tile, rest = tl.program_id(0) % (tile_rows * tile_columns), tl.program_id(0) // (tile_rows * tile_columns)
    batch = ()  # type: tuple
    for d in tl.static_range(rank):
        batch, rest = batch + (rest % a.shape[d],), rest // a.shape[d]
    first_row, tile = tile // (GROUP * tile_columns) * GROUP, tile % (GROUP * tile_columns)
    height = tl.minimum(tile_rows - first_row, GROUP)
    i, j = first_row + tile % height, tile // height

    # Main loop.
    acc = tl.zeros((a.block[rank], b.block[rank + 1]), tl.float32)
    for k in range(tl.cdiv(a.shape[rank + 1], a.block[rank + 1])):
        acc = dot(load_block(a, batch + (i, k)), load_block(b, batch + (k, j)), acc, precision)

    # Epilogue. A traced index out of range makes every result NaN.
    valid = tl.full((), 1, tl.int1) & a.valid & b.valid
    if bias is not None:
        acc += load_block(bias, batch + (j,)).to(tl.float32)[None, :]
        valid &= bias.valid
    values = (acc,)  # type: tuple
    for n in tl.static_range(len(inputs)):
        values += (load_block(inputs[n], batch + (i, j)).to(tl.float32),)
        valid &= inputs[n].valid
    results = epilogue(*values)
    for n in tl.static_range(len(outputs)):
        store_block(outputs[n], batch + (i, j), tl.where(valid, results[n], NAN))
