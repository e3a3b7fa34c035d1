"""Attention's forward pass in Triton, over dense or paged keys, whole or split along the keys."""

import triton
import triton.language as tl

from pallas_spec.kernels.flash import remainder
from pallas_spec.kernels.flash.triton import common as steps
from pallas_spec.kernels.flash.triton.common import Route, Tile
from pallas_spec.kernels.flash.triton.params import BlockMask, Cache, Scoring, Tiling
from pallas_spec.triton_bridge.codegen import Tensor
from pallas_spec.triton_tiles import INF, NAN, as_operand, dot

GROUP, WORDS, FIELD_BITS, STEPS, LEVELS = map(
    tl.constexpr, (remainder.GROUP, remainder.WORDS, remainder.FIELD_BITS, remainder.STEPS, remainder.LEVELS)
)
LEVEL_SHIFT, HALF_ULP, LEAST_LEVEL, ROUNDER = map(
    tl.constexpr, (remainder.LEVEL_SHIFT, remainder.HALF_ULP, remainder.LEAST_LEVEL, remainder.ROUNDER)
)


@triton.jit
def attention_forward(
    q: Tensor,
    cache: Cache,
    usable: "Tensor | None",
    sinks: "Tensor | None",
    out: Tensor,
    lse: Tensor,
    words: "Tensor | None",
    walk: BlockMask,
    scoring: Scoring,
    cut: Tiling,
    least_steps: tl.constexpr,
) -> None:
    """One program takes one tile of queries through one split of its blocks of keys.

    Queries that are not `usable` [B, T] give NaN.
    out is [splits * B, T, N, V] and lse [splits * B, N, 2, T]. A split has `least_steps` or more, or none.
    """
    splits: tl.constexpr = out.shape[0] // q.shape[0]
    tile, split = steps.locate(tl.program_id(0), q, cut, True), tl.program_id(1)
    route = steps.route_of(walk, tile)
    begin, end = 0, route.steps
    if splits > 1:
        each = tl.maximum(tl.cdiv(route.steps, splits), least_steps)
        begin, end = split * each, tl.minimum(split * each + each, route.steps)
    held = (steps.load_tile(q, tile, cut.width),)
    zeros = tl.zeros((cut.rows,), tl.float32)
    start = (tl.zeros((cut.rows, cut.v_width), tl.float32), zeros - INF, zeros)
    # Narrower blocks would round differently, and a hidden NaN must not change a bit.
    acc, top, total = steps.sweep(
        _step, start, held, cache, walk, tile, route, scoring, cut, begin, end, 1, cut.columns
    )
    total += steps.taint(acc)
    if usable is not None:
        at = usable.ptr + tile.batch * usable.strides[0] + tile.token * usable.strides[1]
        total = tl.where(tl.load(at, tile.live, 0) & q.valid & cache.k.valid & cache.v.valid, total, NAN)

    # As in `softmax.finish`.
    applied = total
    if scoring.fused:
        peak = steps.exp_of_difference(_finite(top), _finite(top), scoring)
        applied, total = total + (as_operand(peak, q.ptr.dtype.element_ty) - peak), total / peak
    factor = 1 / tl.where(applied == 0, 1.0, applied)
    if sinks is not None:
        sink = tl.load(sinks.ptr + tile.head * sinks.strides[0])
        keys_top, top = top, tl.maximum(top, sink)
        of_keys = total * tl.exp((keys_top - _finite(top)) * scoring.unit)
        total = of_keys + tl.exp((sink - _finite(top)) * scoring.unit)
        factor *= of_keys / tl.where(total == 0, 1.0, total)
    total = tl.where(total == 0, 1.0, total)

    place = Tile(split * q.shape[0] + tile.batch, tile.pack, tile.index, tile.token, tile.head, tile.live)
    acc *= factor[:, None]
    steps.store_tile(out, place, acc)
    if words is not None:
        steps.store_tile(words, place, _remainder(acc, out.ptr.dtype.element_ty))
    first_part = steps.statistic_pointers(lse, place.batch, tile.head, tile.token)
    tl.store(first_part, top, tile.live)
    tl.store(first_part + lse.strides[2], tl.log(total), tile.live)


@triton.jit
def _step(
    state: tl.tuple,
    block: tl.tensor,
    repeat: tl.tensor,
    held: tl.tuple,
    cache: Cache,
    walk: BlockMask,
    tile: Tile,
    route: Route,
    scoring: Scoring,
    cut: Tiling,
    columns: tl.constexpr,
    partial: tl.constexpr,
    careful: tl.constexpr,
) -> tl.tuple:
    """The online softmax. The state is the weighted values, the largest logit and the sum of the weights."""
    acc, earlier, total = state
    head, key = tile.pack * cut.fan // cache.group, block * columns + tl.arange(0, columns)
    if cache.table is None:
        keys, _ = steps.load_tokens(cache.k, tile.batch, head, block, columns, cut.width, False)
        values, bad_values = steps.load_tokens(
            cache.v, tile.batch, head, block, columns, cut.v_width, careful
        )
    else:
        page = _page_of(cache.table, tile.batch, key // cache.k.shape[1], cache.k.shape[0])
        keys, _ = steps.load_pages(cache.k, page, key % cache.k.shape[1], head, cut.width, False)
        values, bad_values = steps.load_pages(
            cache.v, page, key % cache.k.shape[1], head, cut.v_width, careful
        )

    scores = dot(held[0], tl.trans(keys), None, scoring.precision)
    x, _ = steps.logits_of(scores, scoring, tile.batch, tile.head[:, None], tile.token[:, None], key[None, :])
    if careful:  # The fault moves to the scores, where the mask selects.
        x += bad_values[None, :]
    if partial:
        x = steps.hide(x, -INF, walk, tile, route, tile.head, block)

    top = tl.maximum(earlier, tl.max(x, 1))
    weights = steps.exp_of_difference(x, _finite(top)[:, None], scoring)
    decay = tl.exp2((earlier - _finite(top)) * (scoring.unit * steps.LOG2E))
    acc = dot(weights.to(values.dtype), values, acc * decay[:, None], scoring.precision)
    return acc, top, total * decay + tl.sum(weights, 1)


@triton.jit
def _remainder(wide: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`remainder.pack` in Triton."""
    rows: tl.constexpr = wide.shape[0]
    groups: tl.constexpr = (wide.shape[1] + GROUP - 1) // GROUP
    fields: tl.constexpr = wide.shape[1] // groups // WORDS
    wide = tl.reshape(wide, (rows, groups, fields, WORDS))
    rounded = wide.to(dtype).to(tl.float32)
    lost = wide - rounded
    largest = tl.max(tl.abs(lost), 2)
    ceiling = tl.maximum(_level(tl.max(tl.abs(rounded), 2)) & -2, LEAST_LEVEL) - HALF_ULP
    below = tl.minimum(tl.maximum(ceiling - 1 - _level(largest), 0), LEVELS)
    per_step = STEPS / _value(ceiling - below)
    steps = (lost * per_step[:, :, None, :] + ROUNDER).to(tl.int32, bitcast=True) & (1 << FIELD_BITS) - 1
    word = tl.sum(steps << FIELD_BITS * tl.arange(0, fields)[None, None, :, None], 2)
    word = tl.where(largest <= _value(ceiling), word | below << 4 * FIELD_BITS, 0)
    return tl.reshape(word, (rows, groups * WORDS))


@triton.jit
def _level(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True) >> LEVEL_SHIFT & 0x1FF


@triton.jit
def _value(level: tl.tensor) -> tl.tensor:
    return (level << LEVEL_SHIFT).to(tl.float32, bitcast=True)


@triton.jit
def _page_of(table: Tensor, batch: tl.tensor, position: tl.tensor, pages: tl.constexpr) -> tl.tensor:
    """Clamped, as whoever sees a page that does not exist is not `usable`."""
    at = table.ptr + batch * table.strides[0] + tl.minimum(position, table.shape[1] - 1) * table.strides[1]
    return tl.minimum(tl.maximum(tl.load(at), 0), pages - 1)


@triton.jit
def _finite(top: tl.tensor) -> tl.tensor:
    """Keeps -inf - -inf out of rows that have seen nothing."""
    return tl.where(top == -INF, 0.0, top)
