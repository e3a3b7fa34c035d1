"""Attention's gradients in Triton: kernels for dQ, for dK and dV, for the bias, and for an exact delta.

No two programs add to one place, so the gradients are the same bits on every run.
"""

import triton
import triton.language as tl

from pallas_spec.kernels.flash.triton import common
from pallas_spec.kernels.flash.triton.common import (
    LOG2E,
    LoopStep,
    RowTile,
    apply_mask,
    dropped,
    load_tokens,
    rescaled,
)
from pallas_spec.kernels.flash.triton.params import AttentionArgs, Scoring
from pallas_spec.triton_bridge.codegen import Tensor
from pallas_spec.triton_tiles import dot, store_block

NARROW = tl.constexpr(16)  # The columns of a NaN-safe step: the depth of one tensor core instruction.


@triton.jit
def attention_query_gradient(args: AttentionArgs, dq: Tensor) -> None:
    """Computes one tile of dQ = dS K."""
    tile = common.program_tile(args)
    start = (tl.zeros((args.tiling.rows, args.q.block[3]), tl.float32),)
    sums = common.mainloop(_dq_step, start, _load_queries(args, tile), args, tile, 0, tile.steps, 1, NARROW)
    common.store_tile(dq, tile.batch, tile, sums[0] * args.scoring.scale)


@triton.jit
def _dq_step(dq: tl.tuple, fixed: tl.tuple, args: AttentionArgs, tile: RowTile, step: LoopStep) -> tl.tuple:
    k, dlogits, slope = _logit_gradient(fixed, args, tile, step, step.nan_safe)
    ds = dlogits * slope
    if step.masked:
        ds = apply_mask(ds, 0.0, args.mask, tile, tile.head, step.block)
    return (dot(ds.to(k.dtype), k, dq[0], args.scoring.precision),)


@triton.jit
def attention_row_sums(args: AttentionArgs, out: Tensor) -> None:
    """Sums the logits' gradient over the keys for one tile: the dQ kernel without its last matmul."""
    tile, start = common.program_tile(args), (tl.zeros((args.tiling.rows, 1), tl.float32),)
    sums = common.mainloop(_sum_step, start, _load_queries(args, tile), args, tile, 0, tile.steps, 1, NARROW)
    tl.store(common.statistic_pointers(out, tile.batch, tile.head, tile.token), tl.sum(sums[0], 1), tile.live)


@triton.jit
def _sum_step(acc: tl.tuple, fixed: tl.tuple, args: AttentionArgs, tile: RowTile, step: LoopStep) -> tl.tuple:
    _, dlogits, _ = _logit_gradient(fixed, args, tile, step, False)
    if step.masked:
        dlogits = apply_mask(dlogits, 0.0, args.mask, tile, tile.head, step.block)
    return (acc[0] + tl.sum(dlogits, 1, keep_dims=True),)


@triton.jit
def attention_key_gradients(args: AttentionArgs, dk: Tensor, dv: Tensor) -> None:
    """Computes one tile of dK and dV from the transpose of S, over every query head of its GQA group."""
    tile = common.program_tile(args)
    # This tile is a block, but with `load_block` ptxas puts more instructions into the main loop.
    k, v = common.load_tile(args.k, tile), common.load_tile(args.v, tile)
    start = (tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32))
    sums = common.mainloop(_dkv_step, start, (k, v), args, tile, 0, tile.steps, args.group, NARROW)
    common.store_tile(dk, tile.batch, tile, sums[0] * args.scoring.scale)
    common.store_tile(
        dv, tile.batch, tile, sums[1] if args.dropout is None else sums[1] * args.dropout.value_gain
    )


@triton.jit
def _dkv_step(state: tl.tuple, kv: tl.tuple, args: AttentionArgs, tile: RowTile, step: LoopStep) -> tl.tuple:
    # Load Q, dO and their statistics.
    head, query = tile.pack * args.group + step.repeat, step.block * step.columns + tl.arange(0, step.columns)
    q, _ = load_tokens(args.q, tile, head, step, step.nan_safe)
    dout, _ = load_tokens(args.dout, tile, head, step, step.nan_safe)
    top, rest, delta = _load_statistics(args, tile.batch, head, query)

    # S = K Q^T and dP = V dO^T, then P and dS.
    s = dot(kv[0], tl.trans(q), None, args.scoring.precision)
    dp = dot(kv[1], tl.trans(dout), None, args.scoring.precision)
    dp = rescaled(dropped(dp, args, tile, head, step), args)
    s, slope = common.logits_of(s, args.scoring, tile.batch, head, query[None, :], tile.token[:, None])
    p = _probabilities(s, top[None, :], rest[None, :], args.scoring)
    if step.masked:
        p = apply_mask(p, 0.0, args.mask, tile, head, step.block)
    ds = p * (dp - delta[None, :]) * slope
    if step.nan_safe:
        ds = apply_mask(ds, 0.0, args.mask, tile, head, step.block)

    # dV += P dO and dK += dS Q.
    dv = dot(dropped(p, args, tile, head, step).to(dout.dtype), dout, state[1], args.scoring.precision)
    return dot(ds.to(q.dtype), q, state[0], args.scoring.precision), dv


@triton.jit
def attention_bias_gradient(args: AttentionArgs, out: Tensor) -> None:
    """Sums one block of the logits' gradient over the batch entries and heads that share it.

    `out` is a descriptor of [B or 1, N or 1, T, S]. A block of extent 1 takes the sum over that dimension.
    """
    columns: tl.constexpr = args.tiling.columns
    heads: tl.constexpr = args.q.shape[2] // out.shape[1]
    program, blocks, tiles = tl.program_id(0), (args.k.shape[1] + columns - 1) // columns, args.tiling.tiles
    block, index, matrix = program % blocks, program // blocks % tiles, program // (blocks * tiles)
    batch, head = matrix // out.shape[1], matrix % out.shape[1]
    acc = tl.zeros((args.tiling.rows, columns), tl.float32)
    for i in range(args.q.shape[0] // out.shape[0] * heads):
        tile = common.tile_at(args, batch + i // heads, head + i % heads, index)
        if (block >= tile.first_block) & (block < tile.first_block + tile.steps):
            rows = _load_queries(args, tile)
            _, dlogits, _ = _logit_gradient(rows, args, tile, LoopStep(block, 0, columns, True, False), False)
            acc += apply_mask(dlogits, 0.0, args.mask, tile, tile.head, block)
    for d in tl.static_range(2):
        if out.block[2 + d] == 1:
            acc = tl.sum(acc, d, keep_dims=True)
    store_block(out, (batch, head, index, block), acc)


@triton.jit
def _logit_gradient(
    fixed: tl.tuple, args: AttentionArgs, tile: RowTile, step: LoopStep, safe: tl.constexpr
) -> tl.tuple:
    """Returns a block of K, the unmasked P * (dP - delta), and the soft cap's slope, which makes that dS."""
    q, dout, top, rest, delta = fixed
    head = tile.pack * args.tiling.heads // args.group
    k, _ = load_tokens(args.k, tile, head, step, safe)
    v, _ = load_tokens(args.v, tile, head, step, False)
    # S = Q K^T and dP = dO V^T.
    key = step.block * step.columns + tl.arange(0, step.columns)[None, :]
    s = dot(q, tl.trans(k), None, args.scoring.precision)
    dp = dot(dout, tl.trans(v), None, args.scoring.precision)
    dp = rescaled(dropped(dp, args, tile, head, step), args)
    s, slope = common.logits_of(s, args.scoring, tile.batch, tile.head[:, None], tile.token[:, None], key)
    return k, _probabilities(s, top[:, None], rest[:, None], args.scoring) * (dp - delta[:, None]), slope


@triton.jit
def _load_queries(args: AttentionArgs, tile: RowTile) -> tl.tuple:
    """Loads a tile's Q, dO and statistics."""
    top, rest, delta = _load_statistics(args, tile.batch, tile.head, tile.token)
    return common.load_tile(args.q, tile), common.load_tile(args.dout, tile), top, rest, delta


@triton.jit
def _load_statistics(args: AttentionArgs, batch: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tuple:
    """Loads the largest logit, the rest of the logsumexp in base 2, and delta."""
    inside = token < args.q.shape[1]
    lse = common.statistic_pointers(args.lse, batch, head, token)
    delta = common.statistic_pointers(args.delta, batch, head, token)
    rest = tl.load(lse + args.lse.strides[2], inside, 0.0)
    return tl.load(lse, inside, 0.0), rest * LOG2E, tl.load(delta, inside, 0.0)


@triton.jit
def _probabilities(logits: tl.tensor, top: tl.tensor, rest: tl.tensor, scoring: Scoring) -> tl.tensor:
    return tl.exp2((logits - top) * (scoring.unit * LOG2E) - rest)
