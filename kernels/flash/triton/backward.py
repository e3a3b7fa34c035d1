"""Attention's gradients in Triton: one kernel for dq, one for dk and dv, and one for the bias.

No two programs add to one place, so the gradients are the same bits on every run.
"""

import triton
import triton.language as tl

from pallas_spec.kernels.flash.triton import common as steps
from pallas_spec.kernels.flash.triton.common import LOG2E, Route, Tile
from pallas_spec.kernels.flash.triton.params import BackwardInputs, BlockMask, Scoring, Tiling
from pallas_spec.triton_bridge.codegen import Tensor
from pallas_spec.triton_tiles import dot, store_block

NARROW = tl.constexpr(16)  # The depth of one tensor core instruction.


@triton.jit
def attention_query_gradient(
    given: BackwardInputs, dq: Tensor, walk: BlockMask, scoring: Scoring, cut: Tiling
) -> None:
    tile = steps.locate(tl.program_id(0), given.q, cut, True)
    route, held = steps.route_of(walk, tile), _hold_queries(given, tile, cut)
    start = (tl.zeros((cut.rows, cut.width), tl.float32),)
    sums = steps.sweep(
        _query_step, start, held, given, walk, tile, route, scoring, cut, 0, route.steps, 1, NARROW
    )
    steps.store_tile(dq, tile, sums[0] * scoring.scale)


@triton.jit
def _hold_queries(given: BackwardInputs, tile: Tile, cut: Tiling) -> tl.tuple:
    lse, rest, delta = _statistics(given, tile.batch, tile.head, tile.token)
    return (
        steps.load_tile(given.q, tile, cut.width),
        steps.load_tile(given.dout, tile, cut.v_width),
        lse,
        rest,
        delta,
    )


@triton.jit
def _query_step(
    state: tl.tuple,
    block: tl.tensor,
    repeat: tl.tensor,
    held: tl.tuple,
    given: BackwardInputs,
    walk: BlockMask,
    tile: Tile,
    route: Route,
    scoring: Scoring,
    cut: Tiling,
    columns: tl.constexpr,
    partial: tl.constexpr,
    careful: tl.constexpr,
) -> tl.tuple:
    keys, dlogits, slope = _logit_gradient(held, given, tile, block, scoring, cut, columns, careful)
    dscores = dlogits * slope
    if partial:
        dscores = steps.hide(dscores, 0.0, walk, tile, route, tile.head, block)
    return (dot(dscores.to(keys.dtype), keys, state[0], scoring.precision),)


@triton.jit
def _logit_gradient(
    held: tl.tuple,
    given: BackwardInputs,
    tile: Tile,
    block: tl.tensor,
    scoring: Scoring,
    cut: Tiling,
    columns: tl.constexpr,
    careful: tl.constexpr,
) -> tl.tuple:
    """A block's keys, the gradient of its logits before masking, and the slope of the soft cap."""
    queries, dout, lse, rest, delta = held
    head = tile.pack * cut.fan // (given.q.shape[2] // given.k.shape[2])
    keys, _ = steps.load_tokens(given.k, tile.batch, head, block, columns, cut.width, careful)
    values, _ = steps.load_tokens(given.v, tile.batch, head, block, columns, cut.v_width, False)
    key = block * columns + tl.arange(0, columns)[None, :]
    scores = dot(queries, tl.trans(keys), None, scoring.precision)
    dprobs = dot(dout, tl.trans(values), None, scoring.precision)
    x, slope = steps.logits_of(scores, scoring, tile.batch, tile.head[:, None], tile.token[:, None], key)
    return keys, _probabilities(x, lse[:, None], rest[:, None], scoring) * (dprobs - delta[:, None]), slope


@triton.jit
def attention_key_gradients(
    given: BackwardInputs, dk: Tensor, dv: Tensor, walk: BlockMask, scoring: Scoring, cut: Tiling
) -> None:
    """Works on the transposed scores: a tile of keys meets the queries of every head in its group."""
    group: tl.constexpr = given.q.shape[2] // given.k.shape[2]
    tile = steps.locate(tl.program_id(0), given.k, cut, False)
    route = steps.route_of(walk, tile)
    held = (steps.load_tile(given.k, tile, cut.width), steps.load_tile(given.v, tile, cut.v_width))
    start = (tl.zeros((cut.rows, cut.width), tl.float32), tl.zeros((cut.rows, cut.v_width), tl.float32))
    sums = steps.sweep(
        _key_step, start, held, given, walk, tile, route, scoring, cut, 0, route.steps, group, NARROW
    )
    steps.store_tile(dk, tile, sums[0] * scoring.scale)
    steps.store_tile(dv, tile, sums[1])


@triton.jit
def _key_step(
    state: tl.tuple,
    block: tl.tensor,
    repeat: tl.tensor,
    held: tl.tuple,
    given: BackwardInputs,
    walk: BlockMask,
    tile: Tile,
    route: Route,
    scoring: Scoring,
    cut: Tiling,
    columns: tl.constexpr,
    partial: tl.constexpr,
    careful: tl.constexpr,
) -> tl.tuple:
    head = tile.pack * (given.q.shape[2] // given.k.shape[2]) + repeat
    query = block * columns + tl.arange(0, columns)
    queries, _ = steps.load_tokens(given.q, tile.batch, head, block, columns, cut.width, careful)
    dout, _ = steps.load_tokens(given.dout, tile.batch, head, block, columns, cut.v_width, careful)
    lse, rest, delta = _statistics(given, tile.batch, head, query)

    scores = dot(held[0], tl.trans(queries), None, scoring.precision)
    dprobs = dot(held[1], tl.trans(dout), None, scoring.precision)
    x, slope = steps.logits_of(scores, scoring, tile.batch, head, query[None, :], tile.token[:, None])
    probs = _probabilities(x, lse[None, :], rest[None, :], scoring)
    if partial:
        probs = steps.hide(probs, 0.0, walk, tile, route, head, block)
    dscores = probs * (dprobs - delta[None, :]) * slope
    if careful:
        dscores = steps.hide(dscores, 0.0, walk, tile, route, head, block)
    dvalues = dot(probs.to(dout.dtype), dout, state[1], scoring.precision)
    return dot(dscores.to(queries.dtype), queries, state[0], scoring.precision), dvalues


@triton.jit
def attention_bias_gradient(
    given: BackwardInputs, out: Tensor, walk: BlockMask, scoring: Scoring, cut: Tiling
) -> None:
    """One program sums one block over the batch entries and heads that share it.

    `out` is a descriptor of [B or 1, N or 1, T, S]. A block of extent 1 takes the sum over that dimension.
    """
    blocks: tl.constexpr = (given.k.shape[1] + cut.columns - 1) // cut.columns
    heads: tl.constexpr = given.q.shape[2] // out.shape[1]
    program = tl.program_id(0)
    block, index, section = program % blocks, program // blocks % cut.tiles, program // (blocks * cut.tiles)
    batch, head = section // out.shape[1], section % out.shape[1]
    acc = tl.zeros((cut.rows, cut.columns), tl.float32)
    for i in range(given.q.shape[0] // out.shape[0] * heads):
        tile = steps.tile_at(batch + i // heads, head + i % heads, index, given.q, cut)
        route = steps.route_of(walk, tile)
        if (block >= route.first) & (block < route.first + route.steps):
            _, dlogits, _ = _logit_gradient(
                _hold_queries(given, tile, cut), given, tile, block, scoring, cut, cut.columns, False
            )
            acc += steps.hide(dlogits, 0.0, walk, tile, route, tile.head, block)
    for d in tl.static_range(2):
        if out.block[2 + d] == 1:
            acc = tl.sum(acc, d, keep_dims=True)
    store_block(out, (batch, head, index, block), acc)


@triton.jit
def _statistics(given: BackwardInputs, batch: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tuple:
    """The largest logit, the rest of the logsumexp in base 2, and delta."""
    inside = token < given.q.shape[1]
    lse = steps.statistic_pointers(given.lse, batch, head, token)
    delta = steps.statistic_pointers(given.delta, batch, head, token)
    rest = tl.load(lse + given.lse.strides[2], inside, 0.0)
    return tl.load(lse, inside, 0.0), rest * LOG2E, tl.load(delta, inside, 0.0)


@triton.jit
def _probabilities(x: tl.tensor, lse: tl.tensor, rest: tl.tensor, scoring: Scoring) -> tl.tensor:
    return tl.exp2((x - lse) * (scoring.unit * LOG2E) - rest)


@triton.jit
def attention_row_sums(
    given: BackwardInputs, out: Tensor, walk: BlockMask, scoring: Scoring, cut: Tiling
) -> None:
    tile = steps.locate(tl.program_id(0), given.q, cut, True)
    route, held = steps.route_of(walk, tile), _hold_queries(given, tile, cut)
    start = (tl.zeros((cut.rows, 1), tl.float32),)
    sums = steps.sweep(
        _row_sum_step, start, held, given, walk, tile, route, scoring, cut, 0, route.steps, 1, NARROW
    )
    tl.store(steps.statistic_pointers(out, tile.batch, tile.head, tile.token), tl.sum(sums[0], 1), tile.live)


@triton.jit
def _row_sum_step(
    state: tl.tuple,
    block: tl.tensor,
    repeat: tl.tensor,
    held: tl.tuple,
    given: BackwardInputs,
    walk: BlockMask,
    tile: Tile,
    route: Route,
    scoring: Scoring,
    cut: Tiling,
    columns: tl.constexpr,
    partial: tl.constexpr,
    careful: tl.constexpr,
) -> tl.tuple:
    _, dlogits, _ = _logit_gradient(held, given, tile, block, scoring, cut, columns, False)
    if partial:
        dlogits = steps.hide(dlogits, 0.0, walk, tile, route, tile.head, block)
    return (state[0] + tl.sum(dlogits, 1, keep_dims=True),)
