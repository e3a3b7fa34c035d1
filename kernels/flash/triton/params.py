"""The arguments of the Triton attention kernels, as named tuples that they read by field."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import cdiv

from pallas_spec.descriptors.tensor import TensorDesc, round_up
from pallas_spec.descriptors.view import View, view
from pallas_spec.kernels.common.cost import dot_precision, padded_width
from pallas_spec.kernels.flash import dropout
from pallas_spec.kernels.flash.masks import WORD_BITS, Mask
from pallas_spec.kernels.flash.operands import LOG2E, Operands, nearest_power_of_two
from pallas_spec.op import Config, Problem

type Buffer = Any  # An array, a view or a descriptor on the host, which is a `Tensor` in the kernel.

MAX_PACKED_HEADS = 16
FEW_ROWS = 32


def token_blocks(x: View, tokens: int) -> TensorDesc:
    """Describes x [B, T, N, H] in blocks of `tokens` rows, with H padded for `tl.dot`."""
    return TensorDesc(x, (None, tokens, None, padded_width(x.shape[3])), "direct")


def largest_divisor(n: int, limit: int) -> int:
    return next(d for d in range(min(n, limit), 0, -1) if n % d == 0)


class AttentionTiling(NamedTuple):
    """How S is divided among programs: each keeps a tile of rows, and streams blocks of columns.

    Under GQA a tile's rows are a *pack* of query heads for each of its tokens, so that it reads K and V once
    for all of them, spans few tokens, and wastes little at the edges of a mask.
    """

    rows: int
    columns: int
    heads: int  # In a pack.
    packs: int  # In a batch entry.
    tokens: int  # In a tile.
    length: int  # The tokens of all tiles.
    tiles: int  # For each pack.
    band: int  # Packs whose tiles run side by side.
    programs: int
    transposed: bool  # Rows are keys and columns are queries, as for dK and dV.
    mask_all: bool  # With few rows masking is free, and a second loop would only stall the loads.

    @classmethod
    def of(
        cls, problem: Problem, config: Config, x: Operands, transposed: bool = False, pack: bool = True
    ) -> "AttentionTiling":
        batch, length, all_heads, _ = (x.k if transposed else x.q).shape
        heads = largest_divisor(x.group, MAX_PACKED_HEADS) if pack and not transposed else 1
        packs, tokens = all_heads // heads, config.block_rows // heads
        # The longest tiles of a whole band start first, as long as its K and V stay in the L2 cache.
        head_bytes = x.k.shape[1] * (x.k.shape[3] + x.v.shape[3]) * x.k.dtype.itemsize
        fit = max(problem.device.l2_bytes // 3 // head_bytes, packs if length <= tokens else 1)
        tiles, band = cdiv(length, tokens), largest_divisor(batch * packs, fit)
        sizes = config.block_rows, config.block_columns, heads, packs, tokens, length, tiles, band
        return cls(*sizes, batch * packs * tiles, transposed, length * heads <= FEW_ROWS)


class Scoring(NamedTuple):
    """A `Scaling`, with the bias and what else the kernels need to turn S into P."""

    scale: float
    soft_cap: float | None
    factor: float
    unit: float
    bias: Buffer  # [B, N, T, S] or None.
    coarse_gain: float  # For rows past `EXACT_BELOW`.
    fused: bool  # Whether the exponent is one multiply-add.
    precision: str

    @classmethod
    def of(cls, problem: Problem, x: Operands) -> "Scoring":
        scaling, (batch, length, heads, _) = x.scaling(problem.options), x.q.shape
        precision = dot_precision(x.q.dtype, jax.config.jax_default_matmul_precision)
        fused = x.bias is None and abs(scaling.factor) == 1 and precision != "ieee"
        bias = None if x.bias is None else x.bias.broadcast_to((batch, heads, length, x.k.shape[1]))
        return cls(*scaling, bias, nearest_power_of_two(scaling.unit * LOG2E), fused, precision)


class BlockMask(NamedTuple):
    """A `Mask` as arrays, with None for unused parts. A tile visits its blocks that need masking first."""

    intervals: Buffer  # [B, 2, rows]: lo and hi.
    schedule: Buffer  # [B, lists, tiles, 4]: the fields of `RowTile` from `steps` to `first_unmasked`.
    blocks: Buffer  # [B, lists, tiles, steps]: under a dense mask, the block of each step.
    row_ids: Buffer
    column_ids: Buffer
    words: Buffer  # [B, N, words, rows]: the dense mask's bits.
    active: bool  # Whether any score inside the arrays may be masked.

    @classmethod
    def of(cls, mask: Mask, tiling: AttentionTiling, heads: int, list_blocks: bool) -> "BlockMask":
        """Plans each tile's blocks. With `list_blocks`, those that a dense mask empties are skipped."""
        for_each_pack = lambda x: view(x).broadcast_to((mask.batch, tiling.packs, *x.shape[2:]))
        first, steps, clear_lo, clear_hi, _ = (x[:, None] for x in mask.tiles(tiling.tokens, tiling.columns))
        clear_lo = jnp.clip(clear_lo, first, first + steps)
        masked_steps = steps - (jnp.clip(clear_hi, clear_lo, first + steps) - clear_lo)
        words = blocks = None
        if mask.mask is not None:
            shape = mask.batch, heads, cdiv(round_up(mask.columns, tiling.columns), WORD_BITS), mask.rows
            words = view(mask.mask_words(1, tiling.columns)).broadcast_to(shape)
        if list_blocks and mask.lists_blocks:
            steps, entries = mask.block_lists(tiling.tokens, tiling.columns, heads // tiling.packs)
            live = lax.broadcasted_iota(jnp.int32, entries.shape, 3) < steps[..., None]
            order = jnp.where(live, 1 - entries % 2, 2)  # Masked blocks, unmasked ones, skipped ones.
            masked_steps = (order == 0).sum(axis=3, dtype=jnp.int32)
            blocks = for_each_pack(lax.sort((order, entries // 2), is_stable=True, num_keys=1)[1])
        schedule = jnp.stack(jnp.broadcast_arrays(steps, masked_steps, first, clear_lo), axis=3)
        intervals, ids = jnp.stack(mask.intervals()[:2], axis=1), (mask.row_ids, mask.column_ids)
        return cls(intervals, for_each_pack(schedule), blocks, *ids, words, mask.hides_anything)


class DropoutMask(NamedTuple):
    """A `Dropout`, with the words of the rows and of the columns, each [B, N or K, tokens]."""

    row_words: Buffer
    column_words: Buffer
    threshold: int
    gain: float
    value_gain: float

    @classmethod
    def of(cls, problem: Problem, x: Operands, tiling: AttentionTiling) -> "DropoutMask | None":
        if (drops := dropout.Dropout.of(problem.options)) is None:
            return None
        counts = (round_up(y.shape[1], tiling.columns) for y in (x.q, x.k))  # Whole blocks load unmasked.
        queries, keys = dropout.words(x.seeds.materialize(), *counts)
        keys = keys[:, :: x.group]
        return cls(keys, queries, *drops) if tiling.transposed else cls(queries, keys, *drops)


class AttentionArgs(NamedTuple):
    """What every kernel reads. q, k, v and dout are descriptors from `token_blocks`."""

    q: Buffer
    k: Buffer
    v: Buffer
    table: Buffer  # [B, M] if k and v are the pages of a KV cache.
    k_scale: Buffer  # Of a quantized cache, if it has any.
    v_scale: Buffer
    dout: Buffer  # This and the next two are None in the forward pass.
    lse: Buffer  # [B, N, 2, T]
    delta: Buffer  # [B, N, 1, T]
    mask: BlockMask
    scoring: Scoring
    dropout: DropoutMask | None
    tiling: AttentionTiling
    cache_format: str | None  # The dtype of a quantized cache. Its float8 comes as int8.
    group: int  # Query heads for each KV head.
