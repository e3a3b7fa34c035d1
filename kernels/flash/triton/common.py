"""The parts that the Triton attention kernels share: a tile's place, its walk over blocks, loads and logits.

A weight of 0 does not stop a hidden NaN in a matmul. Each kernel first runs as if there were none. A tile
whose sums then are not finite runs again, `careful`ly, with what is not finite taken out of its blocks.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from pallas_spec.kernels.common import tanh
from pallas_spec.kernels.flash import masks, operands
from pallas_spec.kernels.flash.triton.params import BlockMask, Scoring, Tiling
from pallas_spec.triton_bridge.codegen import Tensor

LOG2E = tl.constexpr(math.log2(math.e))
EXACT_BELOW = tl.constexpr(operands.EXACT_BELOW)
WORD_BITS = tl.constexpr(masks.WORD_BITS)
NEAR_ZERO, SERIES = tl.constexpr(tanh.NEAR_ZERO), tl.constexpr(tanh.SERIES)


class Tile(NamedTuple):
    batch: tl.tensor
    pack: tl.tensor  # Which `fan` heads.
    index: tl.tensor
    token: tl.tensor  # This and the rest: for each row.
    head: tl.tensor
    live: tl.tensor


class Route(NamedTuple):
    """A tile's entries of the plan."""

    steps: tl.tensor
    partial: tl.tensor
    first: tl.tensor
    first_clear: tl.tensor
    lo: tl.tensor  # This and the rest: for each row.
    hi: tl.tensor
    ids: tl.tensor


@triton.jit
def locate(program: tl.tensor, kept: Tensor, cut: Tiling, last_first: tl.constexpr) -> Tile:
    """The tile of a program. Under a causal mask, the order starts with the longest."""
    section = program // (cut.band * cut.tiles) * cut.band + program % cut.band
    index = program // cut.band % cut.tiles
    if last_first:
        index = cut.tiles - 1 - index
    packs: tl.constexpr = kept.shape[2] // cut.fan
    return tile_at(section // packs, section % packs, index, kept, cut)


@triton.jit
def tile_at(batch: tl.tensor, pack: tl.tensor, index: tl.tensor, kept: Tensor, cut: Tiling) -> Tile:
    row = tl.arange(0, cut.rows)
    token = index * cut.tokens + row // cut.fan
    live = (row < cut.tokens * cut.fan) & (token < kept.shape[1])
    return Tile(batch, pack, index, token, pack * cut.fan + row % cut.fan, live)


@triton.jit
def route_of(walk: BlockMask, tile: Tile) -> Route:
    fields = _list_of(walk.routes, tile)
    lo = walk.intervals.ptr + tile.batch * walk.intervals.strides[0] + tile.token
    return Route(
        tl.load(fields),
        tl.load(fields + 1),
        tl.load(fields + 2),
        tl.load(fields + 3),
        tl.load(lo, tile.live, 0),
        tl.load(lo + walk.intervals.strides[1], tile.live, 0),
        0 if walk.row_ids is None else _ids(walk.row_ids, tile.batch, tile.token),
    )


@triton.jit
def sweep(
    step: tl.constexpr,
    start: tl.tuple,
    held: tl.tuple,
    given: tl.tuple,
    walk: BlockMask,
    tile: Tile,
    route: Route,
    scoring: Scoring,
    cut: Tiling,
    begin: tl.tensor,
    end: tl.tensor,
    repeats: tl.constexpr,
    careful_columns: tl.constexpr,
) -> tl.tuple:
    """Folds `step` over the steps [begin, end) of a route, `repeats` times for each block.

    Partial and clear blocks have a loop each: across a branch, Triton loses the layout that chains two dots.
    The state's first item must show any fault. The careful run keeps the order, in blocks that may be
    narrower, so that it does not decide how many registers the kernel needs.
    """
    parts: tl.constexpr = cut.columns // careful_columns
    middle = end if cut.mask_all else tl.minimum(tl.maximum(route.partial, begin), end)
    state = start
    for i in range(begin * repeats, middle * repeats):
        block = _block_at(walk, tile, route, i // repeats)
        state = step(
            state, block, i % repeats, held, given, walk, tile, route, scoring, cut, cut.columns, True, False
        )
    if not cut.mask_all:
        for i in range(middle * repeats, end * repeats):
            block = _block_at(walk, tile, route, i // repeats)
            state = step(
                state,
                block,
                i % repeats,
                held,
                given,
                walk,
                tile,
                route,
                scoring,
                cut,
                cut.columns,
                False,
                False,
            )
    if walk.hides:  # noqa: SIM102 (one test is made when compiling, and one when running)
        if tl.max(tl.where(taint(state[0]) == 0, 0, 1)) != 0:
            state = start
            for j in tl.range(begin * repeats * parts, end * repeats * parts, num_stages=1):
                i = j // parts
                block = _block_at(walk, tile, route, i // repeats) * parts + j % parts
                state = step(
                    state,
                    block,
                    i % repeats,
                    held,
                    given,
                    walk,
                    tile,
                    route,
                    scoring,
                    cut,
                    careful_columns,
                    True,
                    True,
                )
    return state


@triton.jit
def _block_at(walk: BlockMask, tile: Tile, route: Route, step: tl.tensor) -> tl.tensor:
    if walk.blocks is None:
        block = route.first + step
        block = tl.where(block < route.first_clear, block, block + route.steps - route.partial)
        block = tl.where(step < route.partial, block, route.first_clear + step - route.partial)
    else:
        block = tl.load(_list_of(walk.blocks, tile) + step * walk.blocks.strides[3])
    return block


@triton.jit
def _list_of(x: Tensor, tile: Tile) -> tl.tensor:
    return x.ptr + tile.batch * x.strides[0] + tile.pack * x.strides[1] + tile.index * x.strides[2]


@triton.jit
def hide(
    x: tl.tensor,
    fill: tl.constexpr,
    walk: BlockMask,
    tile: Tile,
    route: Route,
    head: tl.tensor,
    block: tl.tensor,
) -> tl.tensor:
    """A block of scores with `fill` at the hidden pairs. `head` is one query head, or one for each row."""
    columns: tl.constexpr = x.shape[1]
    offset = tl.arange(0, columns)[None, :]
    start = block * columns
    visible = (offset >= (route.lo - start)[:, None]) & (offset < (route.hi - start)[:, None])
    if walk.row_ids is not None:
        visible &= (
            route.ids[:, None] == _ids(walk.column_ids, tile.batch, start + tl.arange(0, columns))[None, :]
        )
    if walk.words is not None:
        words = walk.words.ptr + tile.batch * walk.words.strides[0] + head * walk.words.strides[1]
        words += tile.token * walk.words.strides[3] + start // WORD_BITS * walk.words.strides[2]
        bits = tl.load(words, tile.live, 0)[:, None]
        if columns < WORD_BITS:
            bits >>= start % WORD_BITS
        for i in tl.static_range(1, columns // WORD_BITS):
            word = tl.load(words + i * walk.words.strides[2], tile.live, 0)
            bits = tl.where(offset >= i * WORD_BITS, word[:, None], bits)
        visible &= (bits >> (offset % WORD_BITS)) & 1 != 0
    return tl.where(visible, x, fill)


@triton.jit
def _ids(ids: Tensor, batch: tl.tensor, token: tl.tensor) -> tl.tensor:
    return tl.load(ids.ptr + batch * ids.strides[0] + token * ids.strides[1], token < ids.shape[1], 0)


@triton.jit
def tile_pointers(x: Tensor, tile: Tile, width: tl.constexpr) -> tl.tuple:
    """Where a tile's rows lie in x [B, T, N, H], and which of those places exist."""
    rows = x.ptr + tile.batch * x.strides[0] + tile.token * x.strides[1] + tile.head * x.strides[2]
    return _along_head(x, rows[:, None], tile.live[:, None], width)


@triton.jit
def load_tile(x: Tensor, tile: Tile, width: tl.constexpr) -> tl.tensor:
    pointers, inside = tile_pointers(x, tile, width)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store_tile(x: Tensor, tile: Tile, values: tl.tensor) -> None:
    pointers, inside = tile_pointers(x, tile, values.shape[1])
    tl.store(pointers, values, inside)


@triton.jit
def load_tokens(
    x: Tensor,
    batch: tl.tensor,
    head: tl.tensor,
    block: tl.tensor,
    count: tl.constexpr,
    width: tl.constexpr,
    careful: tl.constexpr,
) -> tl.tuple:
    """A block of tokens of one head of x [B, T, N, H], with zeros past its ends. See `_load_rows`."""
    token = tl.arange(0, count)[:, None]
    first = x.ptr + batch * x.strides[0] + head * x.strides[2] + block * count * x.strides[1]
    exist = block * count + token < x.shape[1] if careful else within(x.shape[1], block, token, count)
    return _load_rows(x, first + token * x.strides[1], exist, width, careful)


@triton.jit
def load_pages(
    x: Tensor, page: tl.tensor, slot: tl.tensor, head: tl.tensor, width: tl.constexpr, careful: tl.constexpr
) -> tl.tuple:
    """The tokens at these places in x [pages, page size, K, H]. See `_load_rows`."""
    rows = x.ptr + head * x.strides[2] + (page * x.strides[0] + slot * x.strides[1])
    return _load_rows(x, rows[:, None], tl.full((1, 1), 1, tl.int1), width, careful)


@triton.jit
def _load_rows(
    x: Tensor, rows: tl.tensor, exist: tl.tensor, width: tl.constexpr, careful: tl.constexpr
) -> tl.tuple:
    """The rows and their `taint`. If `careful`, a tainted row reads as zeros. If not, no taint is looked for.

    Loading twice takes few registers. A select would run where each warp holds the whole block.
    """
    pointers, inside = _along_head(x, rows, exist, width)
    taints = tl.zeros((rows.shape[0],), tl.float32)
    if careful:
        taints = taint(tl.load(pointers, inside, 0.0))
        inside &= (taints == 0)[:, None]
    return tl.load(pointers, inside, 0.0), taints


@triton.jit
def _along_head(x: Tensor, rows: tl.tensor, inside: tl.tensor, width: tl.constexpr) -> tl.tuple:
    element = tl.arange(0, width)[None, :]
    return rows + element * x.strides[3], inside & within(x.shape[3], 0, element, width)


@triton.jit
def within(extent: tl.constexpr, block: tl.tensor, offsets: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """Which offsets into a block exist. Where blocks divide the extent, a constant that costs nothing."""
    inside = tl.full(offsets.shape, 1, tl.int1)
    if extent % count != 0:
        inside = block * count + offsets < extent
    return inside


@triton.jit
def logits_of(
    scores: tl.tensor, scoring: Scoring, batch: tl.tensor, head: tl.tensor, query: tl.tensor, key: tl.tensor
) -> tl.tuple:
    """The logits over `scoring.unit`, and the slope of the soft cap. The indices broadcast to the block."""
    slope = 1.0
    if scoring.soft_cap is not None:
        scores = _tanh(scores * (scoring.scale / scoring.soft_cap))
        slope = 1 - scores * scores
    if scoring.factor != 1:
        scores *= scoring.factor
    if scoring.bias is not None:
        scores += _bias(scoring.bias, batch, head, query, key)
    return scores, slope


@triton.jit
def _bias(bias: Tensor, batch: tl.tensor, head: tl.tensor, query: tl.tensor, key: tl.tensor) -> tl.tensor:
    rows = bias.ptr + batch * bias.strides[0] + head * bias.strides[1] + query * bias.strides[2]
    inside = (query < bias.shape[2]) & (key < bias.shape[3])
    return tl.load(rows + key * bias.strides[3], inside, 0.0).to(tl.float32)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """`kernels.tanh.tanh` in Triton."""
    square = x * x
    series = SERIES[0] + square * (SERIES[1] + square * (SERIES[2] + square * SERIES[3]))
    far = 1 - 2 / (tl.exp2(x * (2 * LOG2E)) + 1)
    return tl.where(square < NEAR_ZERO * NEAR_ZERO, x + x * (square * series), far)


@triton.jit
def exp_of_difference(x: tl.tensor, shift: tl.tensor, scoring: Scoring) -> tl.tensor:
    """exp(unit * (x - shift)), as in `softmax.advance`."""
    gain: tl.constexpr = scoring.unit * LOG2E
    if scoring.fused:
        own = tl.where(tl.abs(shift) < EXACT_BELOW / gain, gain, scoring.coarse_gain)
        power = tl.fma(x, own, -(shift * own))
    else:
        power = (x - shift) * gain
    return tl.exp2(power)


@triton.jit
def taint(x: tl.tensor) -> tl.tensor:
    """For each row, 0 if it is finite and NaN if not."""
    return tl.sum(x.to(tl.float32) * 0.0, 1)


@triton.jit
def statistic_pointers(x: Tensor, batch: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Into the first part of x [B, N, P, T]."""
    return x.ptr + batch * x.strides[0] + head * x.strides[1] + token * x.strides[3]
