"""The split decoding kernel for Hopper, over pages or over a contiguous cache.

A thread block is one warpgroup with one split of one key head. It keeps `stages` blocks of keys and values
in flight by TMA, and looks up a block's pages one step before it asks for them. The work is bound by memory,
so nothing overlaps within a thread block: an SM holds several, and one computes while another waits.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.descriptors.tensor import TensorDesc
from pallas_spec.descriptors.view import View
from pallas_spec.kernels.common.warp_specialized import product
from pallas_spec.kernels.flash import split_kv
from pallas_spec.kernels.flash.masks import WORD_BITS
from pallas_spec.kernels.flash.mosaic_sm90 import softmax, tiles
from pallas_spec.kernels.flash.mosaic_sm90.nan_guard import scrub
from pallas_spec.kernels.flash.mosaic_sm90.scheduler import WARPGROUP_ROWS, broadcast_index, load
from pallas_spec.kernels.flash.mosaic_sm90.softmax import ROW, TILE, along_rows
from pallas_spec.kernels.flash.operands import Scaling
from pallas_spec.kernels.flash.split_kv import Bounds, Share
from pallas_spec.op import Config


class Sight(NamedTuple):
    """What a sequence's queries see."""

    bounds: Bounds
    valid: Any = True  # Otherwise the sequence's result is NaN.
    holes: Any = False  # Whether the mask's words hide anything inside the bounds.


class Operands(NamedTuple):
    q: TensorDesc
    k: TensorDesc
    v: TensorDesc
    table: Any  # int32 [B, pages], or None if page b holds all of sequence b.
    words: Any  # int32 [B, K, words, rows], as `Visibility.mask_words` gives them, or None.
    scalars: Any


def piece_rows(k: View, block: int, paged: bool) -> int:
    """The keys in one copy, which never crosses the end of a page."""
    return math.gcd(k.shape[1], block) if paged else block


def attend(
    q: View,
    k: View,
    v: View,
    sinks: Array | None,
    sight: Callable[[Array, Any], Sight],
    scalars: Any,
    config: Config,
    scaling: Scaling,
    *,
    table: Array | None = None,
    words: Array | None = None,
) -> tuple[Array, Array]:
    """Returns the output and `lse` [B, N, 2, T]. The kernel calls `sight(sequence, refs of scalars)`."""
    (batch, queries, heads, _), kv_heads = q.shape, k.shape[2]
    rows, piece = queries * heads // kv_heads, piece_rows(k, config.block_k, table is not None)
    row_tiles = pl.cdiv(rows, WARPGROUP_ROWS)
    q_block = (None, None, WARPGROUP_ROWS, tiles.width_of(q))
    q_tiles = tiles.row_major(split_kv.grouped_rows(q, kv_heads), q_block, masked=(2,))
    operands = Operands(
        q_tiles, tiles.head_tiles(k, piece), tiles.head_tiles(v, piece), table, words, scalars
    )
    outer = (batch, kv_heads, config.splits)
    grid = (batch, config.splits, row_tiles, kv_heads)  # Neighbouring blocks read the same pages.

    def body(x: Operands, parts: Any, tops: Any, rests: Any) -> None:
        sequence, split, tile, head = _unravel(lax.axis_index("block"), grid)
        seen, group, first_row = (
            sight(sequence, x.scalars),
            jnp.int32(heads // kv_heads),
            tile * WARPGROUP_ROWS,
        )
        ends = (lax.div(row, group) for row in (first_row, first_row + WARPGROUP_ROWS - 1))
        share = split_kv.share(seen.bounds, *ends, block=config.block_k, splits=config.splits, split=split)
        row = first_row + plgpu.broadcasted_iota(jnp.int32, (WARPGROUP_ROWS,), 0, layout=ROW)
        lo, hi = seen.bounds.interval(lax.div(row, group))
        job = _Job(x, config, scaling, sequence, head, tile, seen, share, lo, hi)
        mine = (sequence, head, split, pl.ds(first_row, WARPGROUP_ROWS))
        top, rest = lax.cond(
            share.first < share.last, lambda: job.run(parts.at[mine]), lambda: (_rows(-jnp.inf), _rows(0.0))
        )
        valid = functools.reduce(jnp.logical_and, [d.valid for d in x[:3] if d.valid is not None], seen.valid)
        tops[mine], rests[mine] = top + jnp.where(valid, jnp.float32(0), jnp.float32(math.nan)), rest

    parts, tops, rests = plgpu.kernel(
        body,
        out_type=(
            jax.ShapeDtypeStruct((*outer, rows, tiles.width_of(v)), jnp.float32),
            *[jax.ShapeDtypeStruct((*outer, row_tiles * WARPGROUP_ROWS), jnp.float32)] * 2,
        ),
        grid=(math.prod(grid),),
        grid_names=("block",),
        kernel_name="split_decode",
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
    )(operands)
    splits = split_kv.Partial(parts[..., : v.shape[3]], tops[..., :rows, None], rests[..., :rows, None])
    out, lse = split_kv.combine(splits, sinks, queries, scaling.unit)
    return out.astype(q.dtype), lse


class _Piece(NamedTuple):
    key: Array  # Its first key's position in the sequence.
    page: Array  # As the table has it, so perhaps out of range.


@dataclasses.dataclass(frozen=True)
class _Job:
    """One thread block's work, inside the kernel. Row r of its tile sees the keys [lo[r], hi[r])."""

    x: Operands
    config: Config
    scaling: Scaling
    sequence: Array
    head: Array
    tile: Array
    sight: Sight
    share: Share
    lo: Array
    hi: Array

    @property
    def swizzle(self) -> int:
        return tiles.shared_swizzle(*self.x[:3])

    @property
    def piece(self) -> int:
        return self.x.k.tile_shape[0]

    @property
    def fused(self) -> bool:
        return abs(self.scaling.factor) == 1

    def run(self, target: Any) -> tuple[Array, Array]:
        """Stores the normalized output in `target`, and returns the two parts of the logsumexp."""
        x, stages, block = self.x, self.config.stages, self.config.block_k
        width = x.v.tile_shape[1]
        smem = lambda *shape: tiles.wgmma_smem(shape, x.q.dtype, self.swizzle)
        out_type = plgpu.ACC((WARPGROUP_ROWS, width), jnp.float32)
        out, logsumexp = pl.run_scoped(
            lambda *refs: pl.run_scoped(functools.partial(self._stream, *refs), out_type),
            smem(*x.q.tile_shape),
            smem(stages, block, x.k.tile_shape[1]),
            smem(stages, block, width),
            plgpu.Barrier(),
            plgpu.Barrier(num_arrivals=2 * block // self.piece, num_barriers=stages),
        )

        def store(staging: Any) -> None:  # In the memory of the tiles, which all copies have reached by now.
            tiles.store(out, staging.at[0], target)
            plgpu.wait_smem_to_gmem(0)

        pl.run_scoped(store, tiles.staging_smem(1, [width], jnp.float32, 4 * WARPGROUP_ROWS * width))
        return logsumexp

    def _stream(
        self, q: Any, keys: Any, values: Any, q_ready: Any, ready: Any, out: Any
    ) -> tuple[Array, tuple[Array, Array]]:
        x, share, stages = self.x, self.share, self.config.stages

        def fetch(block: Array, slot: Any, pieces: Sequence[_Piece]) -> None:
            @pl.when(block < share.last)
            def _() -> None:
                copies = []  # Addresses first: a view's traced index would be loaded again after each copy.
                for i, (key, page) in enumerate(pieces):
                    page = jnp.clip(page, 0, x.k.shape[0] - 1)
                    within = key if x.table is None else lax.rem(key, jnp.int32(x.k.shape[1]))
                    for desc, buffer in ((x.k, keys), (x.v, values)):
                        source = desc.starting_at(page, pl.multiple_of(within, self.piece), self.head, 0)
                        copies.append((source, buffer.at[slot, pl.ds(i * self.piece, self.piece)]))
                for source, part in copies:
                    plgpu.copy_gmem_to_smem(source, part, ready.at[slot])

        def step(block: Array, carry: tuple[softmax.State, Array]) -> tuple[softmax.State, Array]:
            slot, ahead = lax.rem(block - share.first, jnp.int32(stages)), self._look_up(block + stages)
            plgpu.barrier_wait(ready.at[slot])
            state = self._absorb(block, q, keys.at[slot], values.at[slot], out, carry[0])
            # Each warp has waited for its own wgmmas, and a copy begins with a barrier among the warps.
            fetch(block + stages, slot, ahead)
            return state, self._taint(carry[1], ahead)

        plgpu.copy_gmem_to_smem(x.q.at(self.sequence, self.head, self.tile, 0), q, q_ready)
        taint, first_pieces = _rows(0.0), [self._look_up(share.first + slot) for slot in range(stages)]
        for slot, pieces in enumerate(first_pieces):
            fetch(share.first + slot, slot, pieces)
            taint = self._taint(taint, pieces)
        plgpu.barrier_wait(q_ready)
        state, taint = lax.fori_loop(share.first, share.last, step, (softmax.start(WARPGROUP_ROWS), taint))
        factor, top, rest = softmax.finish(state, self.scaling.unit, self.fused, q.dtype)
        logsumexp = (
            jnp.where(self.lo < self.hi, top + taint, -jnp.inf),
            jnp.where(self.lo < self.hi, rest, 0.0),
        )
        return product(out, 0) * along_rows(factor, out.shape), logsumexp

    def _look_up(self, block: Array) -> list[_Piece]:
        """A piece that no row sees repeats the nearest that one does: unused table entries are never read."""
        x, size = self.x, jnp.int32(self.piece)
        first, last = (key - lax.rem(key, size) for key in (self.share.start, self.share.stop - 1))
        pieces = []
        for offset in range(0, self.config.block_k, self.piece):
            key = jnp.clip(block * self.config.block_k + offset, first, last)
            entry = lax.div(key, jnp.int32(x.k.shape[1]))
            pieces.append(_Piece(key, self.sequence if x.table is None else x.table[self.sequence, entry]))
        return pieces

    def _taint(self, taint: Array, pieces: Sequence[_Piece]) -> Array:
        """NaN for the rows that see a page that does not exist."""
        for key, page in pieces if self.x.table is not None else ():
            missing = (page < 0) | (page >= self.x.k.shape[0])
            end = jnp.where(missing, key + self.piece, 0)
            taint = jnp.where((self.lo < end) & (self.hi > key), jnp.float32(math.nan), taint)
        return taint

    def _absorb(self, block: Array, q: Any, k: Any, v: Any, out: Any, state: softmax.State) -> softmax.State:
        start, share = block * self.config.block_k, self.share
        partly_hidden = (
            (start < share.clear_start) | (start + k.shape[0] > share.clear_stop) | self.sight.holes
        )

        @pl.when(partly_hidden)
        def _() -> None:
            scrub(v, self.swizzle, witness=k, rows=WARPGROUP_ROWS)
            plgpu.commit_smem()

        def multiply(scores: Any) -> Array:
            plgpu.wgmma(scores, q, k.transpose((1, 0)))
            return product(scores, 0)

        scores = pl.run_scoped(multiply, plgpu.ACC((WARPGROUP_ROWS, k.shape[0]), jnp.float32))
        scores = softmax.times(softmax.capped(scores, self.scaling), self.scaling.factor)
        scores = lax.cond(partly_hidden, functools.partial(self._hide, block), lambda s: s, scores)
        state, weights, decay = softmax.advance(state, scores, self.scaling.unit, self.fused)
        out[...] = product(out, 0) * along_rows(decay, out.shape)
        plgpu.wgmma(out, weights.astype(v.dtype), v)
        plgpu.wgmma_wait(0)
        return state

    def _hide(self, block: Array, scores: Array) -> Array:
        words, shape = self.x.words, scores.shape
        column = plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=TILE)
        lo, hi = (along_rows(end - block * shape[1], shape) for end in (self.lo, self.hi))
        scores = jnp.where((column >= lo) & (column < hi), scores, -jnp.inf)
        for i in range(shape[1] // WORD_BITS) if words is not None else ():
            where = broadcast_index(words, self.sequence, self.head, block * (shape[1] // WORD_BITS) + i)
            word = load(words.at[*where, pl.ds(self.tile * WARPGROUP_ROWS, WARPGROUP_ROWS)], ROW)
            bit = (along_rows(word, shape) >> (column & WORD_BITS - 1)) & 1
            scores = jnp.where((column >> 5 == i) & (bit == 0), -jnp.inf, scores)
        return scores


def _rows(value: float) -> Array:
    return plgpu.layout_cast(jnp.full((WARPGROUP_ROWS,), value, jnp.float32), ROW)


def _unravel(index: Array, shape: Sequence[int]) -> list[Array]:
    """A one-dimensional grid has no limit of 65,535 on any axis."""
    positions = []
    for extent in map(jnp.int32, reversed(shape)):
        positions.append(lax.rem(index, extent))
        index = lax.div(index, extent)
    return positions[::-1]
