"""What the Triton attention kernels are told about a call, as named tuples that they read by field."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_spec.descriptors.tensor import round_up
from pallas_spec.descriptors.view import View, view
from pallas_spec.device import Device
from pallas_spec.kernels.common.cost import dot_precision, padded_width
from pallas_spec.kernels.flash.masks import WORD_BITS, Mask
from pallas_spec.kernels.flash.operands import LOG2E, Scaling, nearest_power_of_two

MAX_FAN = 16
FEW_ROWS = 32


class Tiling(NamedTuple):
    """How the work is divided among programs. All constants.

    A *section* is one batch entry and `fan` heads that share keys and values. A tile's rows are those heads
    for each of its tokens, so that a tile spans few tokens and wastes little at the edges of a mask.
    """

    rows: int
    columns: int  # In a block that streams past the tile.
    fan: int
    tokens: int  # In a tile.
    tiles: int  # In a section.
    band: int  # Sections whose tiles run side by side.
    width: int  # Of q and k, padded.
    v_width: int
    mask_all: bool  # With few rows masking is free, and a second loop would only stall the loads.

    @classmethod
    def of(
        cls, config: Mapping[str, int], kept: View, k: View, v: View, device: Device, max_fan: int = MAX_FAN
    ) -> "Tiling":
        """`kept` is the operand whose tiles stay while blocks stream past: q, or k for the key gradients."""
        batch, length, heads, _ = kept.shape
        fan = _largest_divisor(heads // k.shape[2], max_fan)
        tokens, sections = config["block_rows"] // fan, batch * heads // fan
        # The longest tiles of a whole band start first, as long as its keys and values stay in the L2 cache.
        fit = device.l2_bytes // 3 // (k.shape[1] * (k.shape[3] + v.shape[3]) * k.dtype.itemsize)
        band = _largest_divisor(sections, max(fit, heads // fan if length <= tokens else 1))
        widths = padded_width(k.shape[3]), padded_width(v.shape[3])
        return cls(
            config["block_rows"],
            config["block_columns"],
            fan,
            tokens,
            -(-length // tokens),
            band,
            *widths,
            length * fan <= FEW_ROWS,
        )

    def programs(self, kept: View) -> int:
        return kept.shape[0] * kept.shape[2] // self.fan * self.tiles


class Scoring(NamedTuple):
    """A `Scaling`, with the bias and what else the kernels need to turn scores into weights."""

    scale: float
    soft_cap: float | None
    factor: float
    unit: float
    bias: View | None  # [B, N, T, S]
    coarse_gain: float  # For rows past `softmax.EXACT_BELOW`.
    fused: bool  # As in `softmax.advance`.
    precision: str

    @classmethod
    def of(cls, q: View, k: View, bias: View | None, options: Mapping[str, Any]) -> "Scoring":
        scaling = Scaling.of(options, bias is not None)
        precision = dot_precision(q.dtype, jax.config.jax_default_matmul_precision)
        fused = bias is None and abs(scaling.factor) == 1 and precision != "ieee"
        bias = bias and bias.broadcast_to((q.shape[0], q.shape[2], q.shape[1], k.shape[1]))
        return cls(*scaling, bias, nearest_power_of_two(scaling.unit * LOG2E), fused, precision)


class BlockMask(NamedTuple):
    """A `Mask` as arrays. A tile takes its *partial* blocks, which hold a hidden pair, first.

    Parts that a call does not use are None.
    """

    intervals: Any  # [B, 2, rows]: lo and hi.
    routes: Any  # [B, lists, tiles, 4]: steps, partial steps, the first block and the first clear one.
    blocks: Any  # [B, lists, tiles, steps]: under a dense mask, the block of each step.
    row_ids: Any
    column_ids: Any
    words: Any  # [B, N, words, rows]: the dense mask's bits.
    hides: bool  # Whether any pair inside the arrays may be hidden.

    @classmethod
    def of(cls, visibility: Mask, cut: Tiling, heads: int, heads_per_list: int | None) -> "BlockMask":
        """With no `heads_per_list`, the blocks of a dense mask are not listed."""
        batch, lists = visibility.batch, heads // (heads_per_list or 1)
        for_each_list = lambda x: view(x).broadcast_to((batch, lists, *x.shape[2:]))
        first, steps, clear_lo, clear_hi, _ = (x[:, None] for x in visibility.tiles(cut.tokens, cut.columns))
        clear_lo = jnp.clip(clear_lo, first, first + steps)
        partial = steps - (jnp.clip(clear_hi, clear_lo, first + steps) - clear_lo)
        words = blocks = None
        if visibility.mask is not None:
            count = math.ceil(round_up(visibility.columns, cut.columns) / WORD_BITS)
            words = view(visibility.mask_words(1, cut.columns)).broadcast_to(
                (batch, heads, count, visibility.rows)
            )
            if heads_per_list is not None and visibility.lists_blocks:
                steps, entries = visibility.block_lists(cut.tokens, cut.columns, heads_per_list)
                live = lax.broadcasted_iota(jnp.int32, entries.shape, 3) < steps[..., None]
                turn = jnp.where(live, 1 - entries % 2, 2)
                partial = (turn == 0).sum(axis=3, dtype=jnp.int32)
                blocks = for_each_list(lax.sort((turn, entries // 2), is_stable=True, num_keys=1)[1])
        routes = for_each_list(jnp.stack(jnp.broadcast_arrays(steps, partial, first, clear_lo), axis=3))
        intervals = jnp.stack(visibility.intervals()[:2], axis=1)
        ids = visibility.row_ids, visibility.column_ids
        return cls(intervals, routes, blocks, *ids, words, visibility.hides_anything)


class Cache(NamedTuple):
    """The keys and values of the forward kernel."""

    k: Any
    v: Any
    table: Any  # [B, M] if k and v are pages, or None.
    group: int  # Query heads for each of their heads.


class BackwardInputs(NamedTuple):
    """What every gradient kernel reads."""

    q: Any
    k: Any
    v: Any
    dout: Any
    lse: Any  # [B, N, 2, T]
    delta: Any  # [B, N, 1, T]


def fan_of(group: int) -> int:
    """How many of the query heads that share keys go into one tile."""
    return _largest_divisor(group, MAX_FAN)


def _largest_divisor(n: int, limit: int) -> int:
    return next(d for d in range(min(n, limit), 0, -1) if n % d == 0)
