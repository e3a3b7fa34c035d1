"""The split-KV decoding kernel for Hopper, over a paged or a contiguous KV cache.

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

from pallas_spec.descriptors.tensor import TensorDesc, round_up, with_common_swizzle
from pallas_spec.descriptors.view import View
from pallas_spec.kernels.common import tma_store
from pallas_spec.kernels.common.indices import broadcast_index, unravel
from pallas_spec.kernels.common.layouts import ROW, TILE, WARPGROUP_ROWS, along_rows, load
from pallas_spec.kernels.common.types import Accumulator, Barrier, Index, Ref
from pallas_spec.kernels.common.warp_specialized import accumulator, wait_for
from pallas_spec.kernels.flash import split_kv
from pallas_spec.kernels.flash.masks import WORD_BITS
from pallas_spec.kernels.flash.mosaic_sm90 import softmax, tiles
from pallas_spec.kernels.flash.mosaic_sm90.nan_guard import zero_non_finite
from pallas_spec.kernels.flash.operands import Scaling
from pallas_spec.kernels.flash.split_kv import Bounds, KeyRange
from pallas_spec.op import Config


class SequenceMask(NamedTuple):
    """What a sequence's queries see."""

    bounds: Bounds
    valid: Array | bool = True  # Otherwise the sequence's result is NaN.
    holes: Array | bool = False  # Whether the mask's words hide anything inside the bounds.


class Params(NamedTuple):
    q: TensorDesc
    k: TensorDesc
    v: TensorDesc
    table: Ref  # int32 [B, pages], or None if page b holds all of sequence b.
    words: Ref  # int32 [B, K, words, rows], as `Mask.mask_words` gives them, or None.
    scalars: Any


class Results(NamedTuple):
    """Of each split: its normalized output [B, K, splits, rows, V], and the two parts of its logsumexp."""

    out: TensorDesc
    top: TensorDesc
    rest: TensorDesc


class Scratch(NamedTuple):
    q: Ref
    k: Ref
    v: Ref
    q_ready: Barrier
    ready: Barrier

    @classmethod
    def of(cls, q: TensorDesc, k: TensorDesc, v: TensorDesc, block_k: int, stages: int) -> "Scratch":
        """A stage holds a whole block of keys and values, which may come in several pieces."""
        blocks = (x.replace(block=(None, block_k, None, x.tile_shape[1])).smem(stages) for x in (k, v))
        ready = plgpu.Barrier(num_arrivals=2 * block_k // k.tile_shape[0], num_barriers=stages)
        return cls._make([q.smem(), *blocks, plgpu.Barrier(), ready])


def staging(out: TensorDesc) -> Ref:
    """The scratch for the output, which takes the memory of `Scratch` once all copies have reached that."""
    return tma_store.staging(out, 1, out.shape[4])


def describe(
    q: View, k: View, v: View, block_k: int, splits: int, paged: bool
) -> tuple[tuple[TensorDesc, ...], Results]:
    """The descriptors of q, k, v and the results. Keys come in *pieces*, which never cross a page's end."""
    piece, rows = math.gcd(k.shape[1], block_k) if paged else block_k, split_kv.grouped_rows(q, k.shape[2])
    q_tiles = tiles.row_major(rows, (None, None, WARPGROUP_ROWS, tiles.width_of(q)), masked=(2,))
    inputs = with_common_swizzle(q_tiles, tiles.head_tiles(k, piece), tiles.head_tiles(v, piece))
    outer, width = (*rows.shape[:2], splits), tiles.width_of(v)
    block = (None, None, None, WARPGROUP_ROWS, tma_store.chunk_width([width], jnp.float32))
    out = TensorDesc(jax.ShapeDtypeStruct((*outer, rows.shape[2], width), jnp.float32), block, "swizzled")
    padded = round_up(rows.shape[2], WARPGROUP_ROWS)
    lse = tiles.row_values(jax.ShapeDtypeStruct((*outer, padded), jnp.float32))
    return inputs, Results(out, lse, lse)


def attend(
    q: View,
    k: View,
    v: View,
    sinks: Array | None,
    mask_of: Callable[[Array, Any], SequenceMask],
    scalars: Any,
    config: Config,
    scaling: Scaling,
    *,
    table: Array | None = None,
    words: Array | None = None,
) -> tuple[Array, Array]:
    """Returns the output and `lse` [B, N, 2, T]. The kernel calls `mask_of(sequence, refs of scalars)`."""
    (batch, queries, heads, _), kv_heads = q.shape, k.shape[2]
    inputs, results = describe(q, k, v, config.block_k, config.splits, table is not None)
    rows = results.out.shape[3]
    grid = (batch, config.splits, results.out.grid[3], kv_heads)  # Neighbouring blocks read the same pages.

    def body(x: Params, results: Results) -> None:
        # Find this thread block's keys. A one-dimensional grid has no limit of 65,535 on any axis.
        sequence, split, tile, head = map(jnp.int32, unravel(lax.axis_index("block"), grid))
        seen = mask_of(sequence, x.scalars)
        group = jnp.int32(heads // kv_heads)
        first_row = tile * WARPGROUP_ROWS
        ends = (lax.div(row, group) for row in (first_row, first_row + WARPGROUP_ROWS - 1))
        share = split_kv.share(seen.bounds, *ends, block=config.block_k, splits=config.splits, split=split)
        row = first_row + plgpu.broadcasted_iota(jnp.int32, (WARPGROUP_ROWS,), 0, layout=ROW)
        lo, hi = seen.bounds.interval(lax.div(row, group))
        work = _Split(x, config, scaling, sequence, head, tile, seen, share, lo, hi)

        # Attend to them, if there are any.
        corner = (sequence, head, split, first_row)
        empty = lambda: (_rows(-jnp.inf), _rows(0.0))
        top, rest = lax.cond(share.first < share.last, lambda: work.run(results.out, corner), empty)
        valid = functools.reduce(jnp.logical_and, [d.valid for d in x[:3] if d.valid is not None], seen.valid)
        results.top.starting_at(*corner)[...] = top + jnp.where(valid, jnp.float32(0), jnp.float32(math.nan))
        results.rest.starting_at(*corner)[...] = rest

    ((out, top, rest),) = plgpu.kernel(
        body,
        out_type=(results,),
        grid=(math.prod(grid),),
        grid_names=("block",),
        kernel_name="split_decode",
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
    )(Params._make([*inputs, table, words, scalars]))
    splits = split_kv.Partial(out.array[..., : v.shape[3]], *(x.array[..., :rows, None] for x in (top, rest)))
    out, lse = split_kv.combine(splits, sinks, queries, scaling.unit)
    return out.astype(q.dtype), lse


class _Piece(NamedTuple):
    key: Array  # Its first key's position in the sequence.
    page: Array  # As the table has it, so perhaps out of range.


@dataclasses.dataclass(frozen=True)
class _Split:
    """One thread block's work, inside the kernel. Row r of its tile sees the keys [lo[r], hi[r])."""

    x: Params
    config: Config
    scaling: Scaling
    sequence: Array
    head: Array
    tile: Array
    mask: SequenceMask
    share: KeyRange
    lo: Array
    hi: Array

    @property
    def piece(self) -> int:
        return self.x.k.tile_shape[0]

    @property
    def fused(self) -> bool:
        return abs(self.scaling.factor) == 1

    def run(self, result: TensorDesc, corner: tuple[Array, ...]) -> tuple[Array, Array]:
        """Stores the normalized output from `corner` on, and returns the two parts of the logsumexp."""
        x, out_type = self.x, accumulator(result.shape[4])
        scratch = Scratch.of(x.q, x.k, x.v, self.config.block_k, self.config.stages)
        mainloop = lambda *smem: pl.run_scoped(functools.partial(self._mainloop, Scratch(*smem)), out_type)
        out, logsumexp = pl.run_scoped(mainloop, *scratch)

        def store(buffer: Ref) -> None:
            tma_store.store(out, buffer.at[0], result.blocks(lambda column: (*corner, column), elements=True))
            plgpu.wait_smem_to_gmem(0)

        pl.run_scoped(store, staging(result))
        return logsumexp

    def _mainloop(self, smem: Scratch, out: Accumulator) -> tuple[Array, tuple[Array, Array]]:
        x, share, stages, (q, keys, values, q_ready, ready) = self.x, self.share, self.config.stages, smem

        def fetch(block: Array, slot: Index, pieces: Sequence[_Piece]) -> None:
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
            state = self._attend_block(block, q, keys.at[slot], values.at[slot], out, carry[0])
            # Each warp has waited for its own wgmmas, and a copy begins with a barrier among the warps.
            fetch(block + stages, slot, ahead)
            return state, self._mark_bad_pages(carry[1], ahead)

        # Load Q, and fill the pipeline.
        plgpu.copy_gmem_to_smem(x.q.at(self.sequence, self.head, self.tile, 0), q, q_ready)
        marks, first_pieces = _rows(0.0), [self._look_up(share.first + slot) for slot in range(stages)]
        for slot, pieces in enumerate(first_pieces):
            fetch(share.first + slot, slot, pieces)
            marks = self._mark_bad_pages(marks, pieces)
        plgpu.barrier_wait(q_ready)
        state, marks = lax.fori_loop(share.first, share.last, step, (softmax.start(WARPGROUP_ROWS), marks))
        factor, top, rest = softmax.finish(state, self.scaling.unit, self.fused, q.dtype)
        live = self.lo < self.hi
        logsumexp = jnp.where(live, top + marks, -jnp.inf), jnp.where(live, rest, 0.0)
        return wait_for(out, 0) * along_rows(factor, out.shape), logsumexp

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

    def _mark_bad_pages(self, marks: Array, pieces: Sequence[_Piece]) -> Array:
        """NaN for the rows that see a page that does not exist."""
        for key, page in pieces if self.x.table is not None else ():
            missing = (page < 0) | (page >= self.x.k.shape[0])
            end = jnp.where(missing, key + self.piece, 0)
            marks = jnp.where((self.lo < end) & (self.hi > key), jnp.float32(math.nan), marks)
        return marks

    def _attend_block(
        self, block: Array, q: Ref, k: Ref, v: Ref, out: Accumulator, state: softmax.State
    ) -> softmax.State:
        start, share = block * self.config.block_k, self.share
        at_an_edge = (start < share.clear_start) | (start + k.shape[0] > share.clear_stop)
        needs_masking = at_an_edge | self.mask.holes

        @pl.when(needs_masking)
        def _() -> None:
            zero_non_finite(v, self.x.v.swizzle_width, marked=k, rows=WARPGROUP_ROWS)
            plgpu.commit_smem()

        # S = Q Kᵀ.
        def multiply(scores: Accumulator) -> Array:
            plgpu.wgmma(scores, q, k.transpose((1, 0)))
            return wait_for(scores, 0)

        scores = pl.run_scoped(multiply, accumulator(k.shape[0]))
        # P = softmax(S).
        scores = softmax.times(softmax.capped(scores, self.scaling), self.scaling.factor)
        scores = lax.cond(needs_masking, functools.partial(self._apply_mask, block), lambda s: s, scores)
        state, weights, decay = softmax.advance(state, scores, self.scaling.unit, self.fused)
        # O += P V.
        out[...] = wait_for(out, 0) * along_rows(decay, out.shape)
        plgpu.wgmma(out, weights.astype(v.dtype), v)
        plgpu.wgmma_wait(0)
        return state

    def _apply_mask(self, block: Array, scores: Array) -> Array:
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
