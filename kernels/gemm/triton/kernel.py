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
def _row_numbers(rows: "Tensor | None", first: tl.tensor, count: tl.constexpr, stop: tl.tensor) -> tl.tensor:
    """Returns where `count` rows from `first` lie in a gathered operand. With no `rows`, they go unused."""
    numbers = first + tl.arange(0, count)
    if rows is not None:
        numbers = tl.load(rows.ptr + numbers * rows.strides[0], numbers < stop, 0)
    return numbers


@triton.jit
def _load_ragged(
    x: Tensor,
    gathered: tl.constexpr,
    numbers: tl.tensor,
    index: tl.tuple,
    dim: tl.constexpr,
    start: tl.tensor,
    stop: tl.tensor,
) -> tl.tensor:
    """Loads a block of the part from `start` to `stop` along `dim`, or if `gathered` of rows `numbers`."""
    if gathered:  # A group may have more rows than `x`, so the shape bounds only the other dimension.
        along = index[dim] * x.block[dim] + tl.arange(0, x.block[dim])
        across = index[1 - dim] * x.block[1 - dim] + tl.arange(0, x.block[1 - dim])
        pointers = x.ptr + tl.expand_dims(numbers * x.strides[dim], 1 - dim)
        pointers += tl.expand_dims(across * x.strides[1 - dim], dim)
        inside = tl.expand_dims(along < stop - start, 1 - dim)
        if x.shape[1 - dim] % x.block[1 - dim] != 0:
            inside &= tl.expand_dims(across < x.shape[1 - dim], dim)
    else:
        pointers, inside = ragged_pointers(x, index, dim, start, stop)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def ragged_rows(
    terms: tl.tuple,
    biases: tl.tuple,
    outputs: tl.tuple,
    strips: Tensor,
    valid: tl.tensor,
    rows: "Tensor | None",
    epilogue: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    """[m, k] @ [groups, k, n]. A tile lies in one row of `groups.strip_table`, and so in one group."""
    groups: tl.constexpr = terms[0][1].shape[0]
    _, strip, j = _banded(strips.shape[0], _blocks(outputs[0].shape[1], outputs[0].block[1]))
    entry = strips.ptr + strip * strips.strides[0]
    group, row, stop = tl.load(entry), tl.load(entry + 1), tl.load(entry + 3)

    # Main loop, for one or two right operands. It has no steps in an unused strip, or after the last group.
    steps = tl.where((row < stop) & (group < groups), _blocks(terms[0][0].shape[1], terms[0][0].block[1]), 0)
    first = tl.zeros(outputs[0].block, tl.float32)
    second = first
    numbers = _row_numbers(rows, row, outputs[0].block[0], stop)
    for t in tl.static_range(len(terms)):
        for k in range(steps):
            left = _load_ragged(terms[t][0], rows is not None, numbers, (0, k), 0, row, stop)
            first = dot(left, load_block(terms[t][1], (group, k, j)), first, precision)
            if len(terms[t]) > 2:
                second = dot(left, load_block(terms[t][2], (group, k, j)), second, precision)

    # Epilogue.
    group = tl.minimum(group, groups - 1)
    if len(biases) > 0:
        first += load_block(biases[0], (group, j)).to(tl.float32)[None, :]
    if len(biases) > 1:
        second += load_block(biases[1], (group, j)).to(tl.float32)[None, :]
    results = epilogue(first, second)
    for n in tl.static_range(len(outputs)):
        pointers, inside = ragged_pointers(outputs[n], (0, j), 0, row, stop)
        tl.store(pointers, tl.where(valid, results[n], NAN), inside)


@triton.jit
def ragged_k(
    a: Tensor,
    bs: tl.tuple,
    outputs: tl.tuple,
    groups: Tensor,
    valid: tl.tensor,
    rows: "Tensor | None",
    gathered: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    """[m, k] @ [k, n] -> [groups, m, n]. Each row of `groups.largest_first` contracts its own range of k.

    `gathered` is the position of the operand that has its `rows` along k, or -1.
    """
    place, i, j = _banded(_blocks(a.shape[0], a.block[0]), _blocks(bs[0].shape[1], bs[0].block[1]))
    entry = groups.ptr + place * groups.strides[0]
    group, start, stop = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)

    # Main loop. All operands are masked, as zero times the next group's NaN would be NaN.
    first = tl.zeros((a.block[0], bs[0].block[1]), tl.float32)
    second = first
    numbers = _row_numbers(rows, start, a.block[1], stop)
    for k in range(tl.cdiv(stop - start, a.block[1])):
        left = _load_ragged(a, gathered == 0, numbers, (i, k), 1, start, stop)
        right = _load_ragged(bs[0], gathered == 1, numbers, (k, j), 0, start, stop)
        first = dot(left, right, first, precision)
        if len(bs) > 1:
            second = dot(left, _load_ragged(bs[1], False, numbers, (k, j), 0, start, stop), second, precision)
        # Loaded in the step that uses them, they would take half of the pipeline's stages.
        numbers = _row_numbers(rows, start + (k + 1) * a.block[1], a.block[1], stop)

    for n in tl.static_range(len(outputs)):
        store_block(outputs[n], (group, i, j), tl.where(valid, (first, second)[n], NAN))
