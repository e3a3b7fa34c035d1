"""What the Triton attention kernels share: a program's tile, the main loop, loads, masking and logits.

A weight of 0 does not stop a masked NaN in a matmul. Each kernel first runs as if there were none. A tile
whose sums then are not finite runs again in *NaN-safe* steps, which zero the rows that are not finite.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from pallas_spec.kernels.common import tanh
from pallas_spec.kernels.flash import masks, operands
from pallas_spec.kernels.flash.triton.params import AttentionArgs, BlockMask, Scoring
from pallas_spec.triton_bridge.codegen import Tensor
from pallas_spec.triton_tiles import NAN, block_pointers

LOG2E = tl.constexpr(operands.LOG2E)
EXACT_BELOW = tl.constexpr(operands.EXACT_BELOW)
WORD_BITS = tl.constexpr(masks.WORD_BITS)
NEAR_ZERO, SERIES = tl.constexpr(tanh.NEAR_ZERO), tl.constexpr(tanh.SERIES)


class RowTile(NamedTuple):
    """The rows of S that a program computes, and the blocks of columns that it visits."""

    batch: tl.tensor
    pack: tl.tensor
    index: tl.tensor
    steps: tl.tensor
    masked_steps: tl.tensor
    first_block: tl.tensor
    first_unmasked: tl.tensor
    token: tl.tensor  # This and the rest have a value for each row.
    head: tl.tensor
    live: tl.tensor
    lo: tl.tensor  # The row attends to no column outside [lo, hi).
    hi: tl.tensor
    ids: tl.tensor
    word: tl.tensor  # For dropout.


class LoopStep(NamedTuple):
    """One iteration of `mainloop`."""

    block: tl.tensor
    repeat: tl.tensor
    columns: tl.constexpr
    masked: tl.constexpr
    nan_safe: tl.constexpr


@triton.jit
def program_tile(args: AttentionArgs) -> RowTile:
    """Returns this program's tile. Under a causal mask, the longest tiles come first."""
    program, tiles = tl.program_id(0), args.tiling.tiles
    pack = program // (args.tiling.band * tiles) * args.tiling.band + program % args.tiling.band
    index = program // args.tiling.band % tiles
    if not args.tiling.transposed:
        index = tiles - 1 - index
    return tile_at(args, pack // args.tiling.packs, pack % args.tiling.packs, index)


@triton.jit
def tile_at(args: AttentionArgs, batch: tl.tensor, pack: tl.tensor, index: tl.tensor) -> RowTile:
    """Returns the tile at these indices, with its entries of the `BlockMask`."""
    heads: tl.constexpr = args.tiling.heads
    row = tl.arange(0, args.tiling.rows)
    token, head = index * args.tiling.tokens + row // heads, pack * heads + row % heads
    live = (row < args.tiling.tokens * heads) & (token < args.tiling.length)
    at = _pointer(args.mask.schedule, batch, pack, index)
    interval = args.mask.intervals.ptr + batch * args.mask.intervals.strides[0] + token
    steps, masked_steps, first, unmasked = tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)
    lo, hi = tl.load(interval, live, 0), tl.load(interval + args.mask.intervals.strides[1], live, 0)
    ids = 0 if args.mask.row_ids is None else _ids(args.mask.row_ids, batch, token)
    word = (
        0 if args.dropout is None else tl.load(_pointer(args.dropout.row_words, batch, head, token), live, 0)
    )
    return RowTile(
        batch, pack, index, steps, masked_steps, first, unmasked, token, head, live, lo, hi, ids, word
    )


@triton.jit
def mainloop(
    body: tl.constexpr,
    start: tl.tuple,
    fixed: tl.tuple,
    args: AttentionArgs,
    tile: RowTile,
    begin: tl.tensor,
    end: tl.tensor,
    repeats: tl.constexpr,
    safe_columns: tl.constexpr,
) -> tl.tuple:
    """Folds `body` over the steps [begin, end), `repeats` times each. `fixed` is what the tile loads once.

    Masked and unmasked blocks have a loop each: across a branch, Triton loses the layout that chains two
    dots. The state's first item must show any NaN. The NaN-safe loop keeps the order, in blocks that may be
    narrower, so that it does not decide how many registers the kernel needs.
    """
    columns: tl.constexpr = args.tiling.columns
    parts: tl.constexpr = columns // safe_columns
    middle = end if args.tiling.mask_all else tl.minimum(tl.maximum(tile.masked_steps, begin), end)
    state = start
    for i in range(begin * repeats, middle * repeats):
        block = _block_at(args.mask, tile, i // repeats)
        state = body(state, fixed, args, tile, LoopStep(block, i % repeats, columns, True, False))
    if not args.tiling.mask_all:
        for i in range(middle * repeats, end * repeats):
            block = _block_at(args.mask, tile, i // repeats)
            state = body(state, fixed, args, tile, LoopStep(block, i % repeats, columns, False, False))
    if args.mask.active:  # noqa: SIM102 (one test is made when compiling, and one when running)
        if tl.max(tl.where(nan_unless_finite(state[0]) == 0, 0, 1)) != 0:
            state = start
            for j in tl.range(begin * repeats * parts, end * repeats * parts, num_stages=1):
                i = j // parts
                block, repeat = _block_at(args.mask, tile, i // repeats) * parts + j % parts, i % repeats
                state = body(state, fixed, args, tile, LoopStep(block, repeat, safe_columns, True, True))
    return state


@triton.jit
def _block_at(mask: BlockMask, tile: RowTile, step: tl.tensor) -> tl.tensor:
    """Returns a step's block: first the masked ones on either side, then the unmasked ones between."""
    if mask.blocks is None:
        block = tile.first_block + step
        block = tl.where(block < tile.first_unmasked, block, block + tile.steps - tile.masked_steps)
        block = tl.where(step < tile.masked_steps, block, tile.first_unmasked + step - tile.masked_steps)
    else:
        listed = _pointer(mask.blocks, tile.batch, tile.pack, tile.index)
        block = tl.load(listed + step * mask.blocks.strides[3])
    return block


@triton.jit
def _pointer(x: Tensor, i: tl.tensor, j: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Returns the address of x[i, j, k, 0]."""
    return x.ptr + i * x.strides[0] + j * x.strides[1] + k * x.strides[2]


@triton.jit
def apply_mask(
    x: tl.tensor, fill: tl.constexpr, mask: BlockMask, tile: RowTile, head: tl.tensor, block: tl.tensor
) -> tl.tensor:
    """Puts `fill` at the masked scores of a block. `head` is one query head, or one for each row."""
    columns: tl.constexpr = x.shape[1]
    offset = tl.arange(0, columns)[None, :]
    start = block * columns
    keep = (offset >= (tile.lo - start)[:, None]) & (offset < (tile.hi - start)[:, None])
    if mask.row_ids is not None:
        keep &= tile.ids[:, None] == _ids(mask.column_ids, tile.batch, start + tl.arange(0, columns))[None, :]
    if mask.words is not None:
        words = mask.words.ptr + tile.batch * mask.words.strides[0] + head * mask.words.strides[1]
        words += tile.token * mask.words.strides[3] + start // WORD_BITS * mask.words.strides[2]
        bits = tl.load(words, tile.live, 0)[:, None]
        if columns < WORD_BITS:
            bits >>= start % WORD_BITS
        for i in tl.static_range(1, columns // WORD_BITS):
            word = tl.load(words + i * mask.words.strides[2], tile.live, 0)
            bits = tl.where(offset >= i * WORD_BITS, word[:, None], bits)
        keep &= (bits >> (offset % WORD_BITS)) & 1 != 0
    return tl.where(keep, x, fill)


@triton.jit
def dropped(x: tl.tensor, args: AttentionArgs, tile: RowTile, head: tl.tensor, step: LoopStep) -> tl.tensor:
    """Zeroes a block where `Dropout.keeps` is False. `head` is that of the columns."""
    if args.dropout is not None:
        column = step.block * step.columns + tl.arange(0, step.columns)
        words = tl.load(_pointer(args.dropout.column_words, tile.batch, head, column))
        x = tl.where(
            tile.word[:, None] * words[None, :] > tl.full((), args.dropout.threshold, tl.uint32), x, 0.0
        )
    return x


@triton.jit
def rescaled(x: tl.tensor, args: AttentionArgs) -> tl.tensor:
    """Makes up for what dropout took."""
    return x if args.dropout is None else x * args.dropout.gain


@triton.jit
def _ids(ids: Tensor, batch: tl.tensor, token: tl.tensor) -> tl.tensor:
    return tl.load(ids.ptr + batch * ids.strides[0] + token * ids.strides[1], token < ids.shape[1], 0)


@triton.jit
def load_tile(x: Tensor, tile: RowTile) -> tl.tensor:
    """Loads a tile's rows of x [B, T, N, H]. A pack may have any number of heads, which no block allows."""
    rows = _pointer(x, tile.batch, tile.token, tile.head)
    pointers, inside = _along_head(x, rows, tile.live[:, None], x.block[3])
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store_tile(x: Tensor, batch: tl.tensor, tile: RowTile, values: tl.tensor) -> None:
    rows = _pointer(x, batch, tile.token, tile.head)
    pointers, inside = _along_head(x, rows, tile.live[:, None], values.shape[1])
    tl.store(pointers, values, inside)


@triton.jit
def load_tokens(x: Tensor, tile: RowTile, head: tl.tensor, step: LoopStep, safe: tl.constexpr) -> tl.tuple:
    """Loads a step's block of one head of x [B, T, N, H], with zeros past its ends. See `_load_rows`."""
    pointers, inside = block_pointers(x, (tile.batch, step.block, head, 0), (0, step.columns, 0, x.block[3]))
    if safe:  # Redundant, but without it ptxas puts more instructions into the other two loops.
        inside &= step.block * step.columns + tl.arange(0, step.columns)[:, None] < x.shape[1]
    return _load_rows(pointers, inside, safe)


@triton.jit
def load_pages(
    args: AttentionArgs,
    x: Tensor,
    scale: "Tensor | None",
    page: tl.tensor,
    slot: tl.tensor,
    head: tl.tensor,
    safe: tl.constexpr,
) -> tl.tuple:
    """Gathers the tokens at these places in x [pages, page size, K, H], dequantized. See `_load_rows`."""
    rows = x.ptr + head * x.strides[2] + (page * x.strides[0] + slot * x.strides[1])
    pointers, inside = _along_head(x, rows, tl.full((1, 1), 1, tl.int1), x.block[3])
    if args.cache_format is None:
        values, nans = _load_rows(pointers, inside, safe)
    else:
        wide = _widened(tl.load(pointers, inside, 0), args.cache_format)
        if scale is not None:
            page, slot = page // (x.shape[0] // scale.shape[0]), slot // (x.shape[1] // scale.shape[1])
            own = tl.load(_pointer(scale, page, slot, head // (x.shape[2] // scale.shape[2])))
            wide *= own.to(tl.float32)[:, None]
        values, nans = wide.to(args.q.ptr.dtype.element_ty), tl.zeros((pointers.shape[0],), tl.float32)
        if safe:
            nans = nan_unless_finite(values)
            values = tl.where((nans == 0)[:, None], values, 0.0).to(values.dtype)
    return values, nans


@triton.jit
def _widened(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Returns the float32 values of bytes that hold `dtype`. Float8's fields fit into those of float16."""
    bits = x.to(tl.int16)
    if dtype == "int8":
        wide = x.to(tl.float32)
    elif dtype == "float8_e5m2":
        wide = (bits << 8).to(tl.float16, bitcast=True).to(tl.float32)
    else:  # The sign fills the two top bits, and the second belongs to the exponent.
        wide = ((bits << 7) & ~0x4000).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
        wide = tl.where(bits & 0x7F == 0x7F, NAN, wide)
    return wide


@triton.jit
def _load_rows(pointers: tl.tensor, inside: tl.tensor, safe: tl.constexpr) -> tl.tuple:
    """Returns the rows and a 0 for each. If `safe`, a row that is not finite gives zeros and a NaN.

    Loading twice takes few registers. A select would run where each warp holds the whole block.
    """
    nans = tl.zeros((pointers.shape[0],), tl.float32)
    if safe:
        nans = nan_unless_finite(tl.load(pointers, inside, 0.0))
        inside &= (nans == 0)[:, None]
    return tl.load(pointers, inside, 0.0), nans


@triton.jit
def _along_head(x: Tensor, rows: tl.tensor, inside: tl.tensor, width: tl.constexpr) -> tl.tuple:
    """Returns the pointers to `width` elements from each of `rows`, and which of them exist."""
    element = tl.arange(0, width)[None, :]
    if x.shape[3] % width != 0:
        inside &= element < x.shape[3]
    return rows[:, None] + element * x.strides[3], inside


@triton.jit
def logits_of(
    scores: tl.tensor, scoring: Scoring, batch: tl.tensor, head: tl.tensor, query: tl.tensor, key: tl.tensor
) -> tl.tuple:
    """Returns the logits over `scoring.unit`, and the soft cap's slope. The indices broadcast to S."""
    slope = 1.0
    if scoring.soft_cap is not None:
        scores = _tanh(scores * (scoring.scale / scoring.soft_cap))
        slope = 1 - scores * scores
    if scoring.factor != 1:
        scores *= scoring.factor
    if scoring.bias is not None:
        pointers = _pointer(scoring.bias, batch, head, query) + key * scoring.bias.strides[3]
        inside = (query < scoring.bias.shape[2]) & (key < scoring.bias.shape[3])
        scores += tl.load(pointers, inside, 0.0).to(tl.float32)
    return scores, slope


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Computes tanh as `kernels.common.tanh` does."""
    square = x * x
    series = SERIES[0] + square * (SERIES[1] + square * (SERIES[2] + square * SERIES[3]))
    far = 1 - 2 / (tl.exp2(x * (2 * LOG2E)) + 1)
    return tl.where(square < NEAR_ZERO * NEAR_ZERO, x + x * (square * series), far)


@triton.jit
def exp_of_difference(x: tl.tensor, shift: tl.tensor, scoring: Scoring) -> tl.tensor:
    """Returns exp(unit * (x - shift)). `EXACT_BELOW` explains the coarse gain."""
    gain: tl.constexpr = scoring.unit * LOG2E
    if scoring.fused:
        own = tl.where(tl.abs(shift) < EXACT_BELOW / gain, gain, scoring.coarse_gain)
        power = tl.fma(x, own, -(shift * own))
    else:
        power = (x - shift) * gain
    return tl.exp2(power)


@triton.jit
def nan_unless_finite(x: tl.tensor) -> tl.tensor:
    """Returns 0 for each row that is finite, and NaN for the others."""
    return tl.sum(x.to(tl.float32) * 0.0, 1)


@triton.jit
def statistic_pointers(x: Tensor, batch: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Returns pointers into the first part of x [B, N, parts, T]."""
    return x.ptr + batch * x.strides[0] + head * x.strides[1] + token * x.strides[3]
