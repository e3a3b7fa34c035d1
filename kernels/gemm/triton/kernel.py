"""Matrix products that read operands of any strides where they lie. Each program computes one tile."""

# ruff: noqa: RUF005 (Triton has no * in a tuple)

import triton
import triton.language as tl

from pallas_spec.triton_bridge.codegen import Tensor
from pallas_spec.triton_tiles import NAN, dot, load_block, ragged_pointers, store_block

BAND = tl.constexpr(8)  # Rows of tiles that advance together, and so share their columns in the L2 cache.


@triton.jit
def _banded(tile_rows: tl.constexpr, tile_columns: tl.constexpr) -> tl.tuple:
    """The tile scheduler. Returns this program's matrix, and its tile's row and column there."""
    tile, matrix = (
        tl.program_id(0) % (tile_rows * tile_columns),
        tl.program_id(0) // (tile_rows * tile_columns),
    )
    first_row, tile = tile // (BAND * tile_columns) * BAND, tile % (BAND * tile_columns)
    height = tl.minimum(tile_rows - first_row, BAND)
    return matrix, first_row + tile % height, tile // height


@triton.constexpr_function
def _blocks(extent: int, block: int) -> int:
    return -(-extent // block)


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
    rank: tl.constexpr = a.ndim - 2
    rest, i, j = _banded(_blocks(a.shape[rank], a.block[rank]), _blocks(b.shape[rank + 1], b.block[rank + 1]))
    batch = ()  # type: tuple
    for d in tl.static_range(rank):
        batch, rest = batch + (rest % a.shape[d],), rest // a.shape[d]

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


@triton.jit
def ragged_rows(
    a: Tensor, b: Tensor, out: Tensor, strips: Tensor, valid: tl.tensor, precision: tl.constexpr
) -> None:
    """[m, k] @ [groups, k, n]. A tile lies in one row of `groups.strip_table`, and so in one group."""
    _, strip, j = _banded(strips.shape[0], _blocks(b.shape[2], b.block[2]))
    entry = strips.ptr + strip * strips.strides[0]
    group, row, stop = tl.load(entry), tl.load(entry + 1), tl.load(entry + 3)

    # Main loop. It has no steps in an unused strip, or after the last group.
    steps = tl.where((row < stop) & (group < b.shape[0]), _blocks(a.shape[1], a.block[1]), 0)
    acc = tl.zeros((a.block[0], b.block[2]), tl.float32)
    for k in range(steps):
        pointers, inside = ragged_pointers(a, (0, k), 0, row, stop)
        acc = dot(tl.load(pointers, inside, 0.0), load_block(b, (group, k, j)), acc, precision)

    pointers, inside = ragged_pointers(out, (0, j), 0, row, stop)
    tl.store(pointers, tl.where(valid, acc, NAN), inside)


@triton.jit
def ragged_k(
    a: Tensor, b: Tensor, out: Tensor, groups: Tensor, valid: tl.tensor, precision: tl.constexpr
) -> None:
    """[m, k] @ [k, n] -> [groups, m, n]. Each row of `groups.largest_first` contracts its own range of k."""
    place, i, j = _banded(_blocks(a.shape[0], a.block[0]), _blocks(b.shape[1], b.block[1]))
    entry = groups.ptr + place * groups.strides[0]
    group, start, stop = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)

    # Main loop. Both operands are masked, as zero times the next group's NaN would be NaN.
    acc = tl.zeros((a.block[0], b.block[1]), tl.float32)
    for k in range(tl.cdiv(stop - start, a.block[1])):
        left, in_left = ragged_pointers(a, (i, k), 1, start, stop)
        right, in_right = ragged_pointers(b, (k, j), 0, start, stop)
        acc = dot(tl.load(left, in_left, 0.0), tl.load(right, in_right, 0.0), acc, precision)

    store_block(out, (group, i, j), tl.where(valid, acc, NAN))
