"""Attention's forward pass in Triton, over dense keys or a paged KV cache, with optional split-KV."""

import jax.numpy as jnp
import triton
import triton.language as tl

from pallas_spec.kernels.flash import remainder
from pallas_spec.kernels.flash.triton import common
from pallas_spec.kernels.flash.triton.common import LoopStep, RowTile, load_pages, load_tokens, logits_of
from pallas_spec.kernels.flash.triton.params import AttentionArgs
from pallas_spec.triton_bridge.codegen import Tensor
from pallas_spec.triton_tiles import INF, NAN, as_operand, dot

WORDS, EXPONENT = map(tl.constexpr, (remainder.WORDS, remainder.EXPONENT))
NEGLIGIBLE, ROUNDER = map(tl.constexpr, (remainder.NEGLIGIBLE, remainder.ROUNDER))
FLOAT16, BFLOAT16 = (tl.constexpr(remainder.Format.of(jnp.dtype(x))) for x in ("float16", "bfloat16"))


@triton.jit
def attention_forward(
    args: AttentionArgs,
    usable: "Tensor | None",
    sinks: "Tensor | None",
    out: Tensor,
    lse: Tensor,
    words: "Tensor | None",
    remainder_scale: "Tensor | None",
    least_steps: tl.constexpr,
) -> None:
    """Computes one tile of queries over one split of its keys, which has `least_steps` or more, or none.

    out is [splits * B, T, N, V] and lse [splits * B, N, 2, T]. Queries that are not `usable` [B, T] give NaN.
    """
    splits: tl.constexpr = out.shape[0] // args.q.shape[0]
    tile, split = common.program_tile(args), tl.program_id(1)
    begin, end = 0, tile.steps
    if splits > 1:
        each = tl.maximum(tl.cdiv(tile.steps, splits), least_steps)
        begin, end = split * each, tl.minimum(split * each + each, tile.steps)

    # Main loop. Its NaN-safe blocks are as wide: others would round differently under a masked NaN.
    q, zeros = common.load_tile(args.q, tile), tl.zeros((args.tiling.rows,), tl.float32)
    start = (tl.zeros((args.tiling.rows, args.v.block[3]), tl.float32), zeros - INF, zeros)
    acc, top, total = common.mainloop(_step, start, (q,), args, tile, begin, end, 1, args.tiling.columns)
    total += common.nan_unless_finite(acc)
    if usable is not None:
        at = usable.ptr + tile.batch * usable.strides[0] + tile.token * usable.strides[1]
        total = tl.where(tl.load(at, tile.live, 0) & args.q.valid & args.k.valid & args.v.valid, total, NAN)

    # Normalize. A fused exponent leaves the largest weight off 1, so count it as the tensor cores rounded it.
    applied = total
    if args.scoring.fused:
        peak = common.exp_of_difference(_finite(top), _finite(top), args.scoring)
        applied, total = total + (as_operand(peak, q.dtype) - peak), total / peak
    factor = 1 / tl.where(applied == 0, 1.0, applied)
    if sinks is not None:
        sink = tl.load(sinks.ptr + tile.head * sinks.strides[0])
        keys_top, top = top, tl.maximum(top, sink)
        of_keys = total * tl.exp((keys_top - _finite(top)) * args.scoring.unit)
        total = of_keys + tl.exp((sink - _finite(top)) * args.scoring.unit)
        factor *= of_keys / tl.where(total == 0, 1.0, total)
    total = tl.where(total == 0, 1.0, total)

    # Store O, its remainder and the two parts of the logsumexp.
    batch = split * args.q.shape[0] + tile.batch
    acc *= common.rescaled(factor, args)[:, None]
    common.store_tile(out, batch, tile, acc)
    if words is not None:
        packed, scale = _remainder(acc, out.ptr.dtype.element_ty)
        common.store_tile(words, batch, tile, packed)
        tl.store(common.statistic_pointers(remainder_scale, batch, tile.head, tile.token), scale, tile.live)
    first_part = common.statistic_pointers(lse, batch, tile.head, tile.token)
    tl.store(first_part, top, tile.live)
    tl.store(first_part + lse.strides[2], tl.log(total), tile.live)


@triton.jit
def _step(state: tl.tuple, fixed: tl.tuple, args: AttentionArgs, tile: RowTile, step: LoopStep) -> tl.tuple:
    """Adds a block of keys to the state: the unnormalized O, the largest logit and the row sums of P."""
    acc, earlier, total = state
    # Load K and V.
    head = tile.pack * args.tiling.heads // args.group
    key = step.block * step.columns + tl.arange(0, step.columns)
    if args.table is None:
        k, _ = load_tokens(args.k, tile, head, step, False)
        v, v_nans = load_tokens(args.v, tile, head, step, step.nan_safe)
    else:
        page = _page_of(args.table, tile.batch, key // args.k.shape[1], args.k.shape[0])
        k, _ = load_pages(args, args.k, args.k_scale, page, key % args.k.shape[1], head, False)
        v, v_nans = load_pages(args, args.v, args.v_scale, page, key % args.k.shape[1], head, step.nan_safe)

    # S = Q K^T, masked.
    s = dot(fixed[0], tl.trans(k), None, args.scoring.precision)
    s, _ = logits_of(s, args.scoring, tile.batch, tile.head[:, None], tile.token[:, None], key[None, :])
    if step.nan_safe:  # A NaN in V moves to S, where the mask can drop it.
        s += v_nans[None, :]
    if step.masked:
        s = common.apply_mask(s, -INF, args.mask, tile, tile.head, step.block)

    # Online softmax, and O += P V.
    top = tl.maximum(earlier, tl.max(s, 1))
    p = common.exp_of_difference(s, _finite(top)[:, None], args.scoring)
    decay = tl.exp2((earlier - _finite(top)) * (args.scoring.unit * common.LOG2E))
    kept = common.dropped(p, args, tile, head, step)
    acc = dot(kept.to(v.dtype), v, acc * decay[:, None], args.scoring.precision)
    return acc, top, total * decay + tl.sum(p, 1)


@triton.jit
def _remainder(wide: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """Returns the words and the scales for what rounding to `dtype` loses, as `remainder.pack` does."""
    fields: tl.constexpr = FLOAT16 if dtype == tl.float16 else BFLOAT16
    rounded = wide.to(dtype).to(tl.float32)
    lost = wide - rounded
    largest = tl.max(tl.abs(lost), 1)
    kept = largest > NEGLIGIBLE
    own = fields.per_half_ulp - (rounded.to(tl.int32, bitcast=True) & EXPONENT)
    reciprocal = tl.where(kept, fields.levels / largest, 0.0)
    levels = lost * tl.maximum(own.to(tl.float32, bitcast=True), reciprocal[:, None]) + ROUNDER
    rows: tl.constexpr = wide.shape[0]
    groups: tl.constexpr = (wide.shape[1] + fields.group - 1) // fields.group
    count: tl.constexpr = wide.shape[1] // groups // WORDS
    grouped = tl.reshape(
        levels.to(tl.int32, bitcast=True) & (2 * fields.levels + 1), (rows, groups, count, WORDS)
    )
    packed = tl.sum(grouped << fields.bits * tl.arange(0, count)[None, None, :, None], 2)
    return tl.reshape(packed, (rows, groups * WORDS)), tl.where(kept, largest / fields.levels, 0.0)


@triton.jit
def _page_of(table: Tensor, batch: tl.tensor, position: tl.tensor, pages: tl.constexpr) -> tl.tensor:
    """Looks up pages, clamped: a query that attends to a missing page is not `usable`."""
    at = table.ptr + batch * table.strides[0] + tl.minimum(position, table.shape[1] - 1) * table.strides[1]
    return tl.minimum(tl.maximum(tl.load(at), 0), pages - 1)


@triton.jit
def _finite(top: tl.tensor) -> tl.tensor:
    """Replaces -inf by 0, which keeps -inf - -inf out of rows that are wholly masked."""
    return tl.where(top == -INF, 0.0, top)
