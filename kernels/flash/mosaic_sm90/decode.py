"""The split-KV decoding kernel for Hopper, over a paged or a contiguous KV cache.

A thread block is one warpgroup with one split of one key head. It keeps `stages` blocks of keys and values
in flight by TMA, and looks up a block's pages one step before it asks for them. The work is bound by memory,
so nothing overlaps within a thread block: an SM holds several, and one computes while another waits.

Values that are too wide for one accumulator take two warpgroups. Both find the scores, and each has half of
the output's columns.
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

from pallas_spec.descriptors.tensor import TILE_ROWS, TensorDesc, round_up
from pallas_spec.descriptors.view import View
from pallas_spec.kernels.common import tma_store
from pallas_spec.kernels.common.indices import broadcast_index, unravel
from pallas_spec.kernels.common.layouts import ROW, TILE, WARPGROUP_ROWS, along_rows, load
from pallas_spec.kernels.common.types import Accumulator, Barrier, Index, Ref
from pallas_spec.kernels.common.warp_specialized import accumulator, wait_for
from pallas_spec.kernels.flash import split_kv
from pallas_spec.kernels.flash.masks import WORD_BITS
from pallas_spec.kernels.flash.mosaic_sm90 import softmax, tiles
from pallas_spec.kernels.flash.mosaic_sm90.pages import Buffers, Cache, Pages, Piece
from pallas_spec.kernels.flash.operands import MAX_HEAD_SIZE, Scaling
from pallas_spec.kernels.flash.split_kv import Bounds, KeyRange
from pallas_spec.op import Config

_WARPGROUP_AXIS = "warpgroup"


class SequenceMask(NamedTuple):
    """What a sequence's queries see."""

    bounds: Bounds
    valid: Array | bool = True  # Otherwise the sequence's result is NaN.
    holes: Array | bool = False  # Whether the mask's words hide anything inside the bounds.


class Params(NamedTuple):
    q: TensorDesc
    pages: Pages
    words: Ref  # int32 [B, K, words, rows], as `Mask.mask_words` gives them, or None.
    scalars: Any


class Results(NamedTuple):
    """Of each split: its normalized output [B, K, splits, rows, V], and the two parts of its logsumexp."""

    out: TensorDesc
    top: TensorDesc
    rest: TensorDesc


class Scratch(NamedTuple):
    q: Ref
    stored: Sequence[Ref]  # A stage holds a whole block of keys, and one of values.
    wide: Sequence[Ref]  # One of each, if the cache is quantized.
    q_ready: Barrier
    ready: Barrier
    meeting: Barrier | None  # Of two warpgroups.


class Descs(NamedTuple):
    q: TensorDesc
    pages: Pages
    buffers: Buffers
    results: Results

    @classmethod
    def of(cls, q: View, cache: Cache, block_k: int, splits: int) -> "Descs":
        rows = split_kv.grouped_rows(q, cache.k.shape[2])
        q_tiles = tiles.row_major(rows, (None, None, WARPGROUP_ROWS, tiles.width_of(q)), masked=(2,))
        outer, width = (*rows.shape[:2], splits), tiles.width_of(cache.v)
        block = (None, None, None, WARPGROUP_ROWS, tma_store.chunk_width([width], jnp.float32))
        out = TensorDesc(jax.ShapeDtypeStruct((*outer, rows.shape[2], width), jnp.float32), block, "swizzled")
        padded = round_up(rows.shape[2], WARPGROUP_ROWS)
        lse = tiles.row_values(jax.ShapeDtypeStruct((*outer, padded), jnp.float32))
        return cls(*Pages.of(cache, q_tiles, block_k), Results(out, lse, lse))

    @property
    def warpgroups(self) -> int:
        return pl.cdiv(self.results.out.shape[4], MAX_HEAD_SIZE)

    def scratch(self, stages: int) -> Scratch:
        stored, wide = self.buffers
        copies = len(stored) * self.pages.block_k // self.pages.piece
        return Scratch._make(
            [
                self.q.smem(),
                [x.smem(stages) for x in stored],
                [x.smem() for x in wide] if self.buffers.narrow else [],
                plgpu.Barrier(),
                plgpu.Barrier(num_arrivals=copies, num_barriers=stages),
                plgpu.Barrier(num_arrivals=self.warpgroups) if self.warpgroups > 1 else None,
            ]
        )

    def staging(self) -> Ref:
        """The output's scratch, which takes the memory of `Scratch` once all copies have reached that."""
        return tma_store.staging(
            self.results.out, self.warpgroups, self.results.out.shape[4] // self.warpgroups
        )


def attend(
    q: View,
    cache: Cache,
    mask_of: Callable[[Array, Any], SequenceMask],
    scalars: Any,
    config: Config,
    scaling: Scaling,
    words: Array | None = None,
) -> split_kv.Partial:
    """Returns what `split_kv.combine` joins. The kernel calls `mask_of(sequence, refs of scalars)`."""
    (batch, _, heads, _), kv_heads = q.shape, cache.k.shape[2]
    descs = Descs.of(q, cache, config.block_k, config.splits)
    rows, several = descs.results.out.shape[3], descs.warpgroups > 1
    grid = (batch, config.splits, descs.results.out.grid[3], kv_heads)  # Neighbours read the same pages.

    def body(x: Params, results: Results) -> None:
        # Find this thread block's keys. A one-dimensional grid has no limit of 65,535 on any axis.
        sequence, split, tile, head = map(jnp.int32, unravel(lax.axis_index("block"), grid))
        seen = mask_of(sequence, x.scalars)
        group, warpgroup = jnp.int32(heads // kv_heads), lax.axis_index(_WARPGROUP_AXIS) if several else 0
        first_row = tile * WARPGROUP_ROWS
        ends = (lax.div(row, group) for row in (first_row, first_row + WARPGROUP_ROWS - 1))
        share = split_kv.share(seen.bounds, *ends, block=config.block_k, splits=config.splits, split=split)
        row = first_row + plgpu.broadcasted_iota(jnp.int32, (WARPGROUP_ROWS,), 0, layout=ROW)
        lo, hi = seen.bounds.interval(lax.div(row, group))
        work = _Split(x, descs, config, scaling, sequence, head, tile, warpgroup, seen, share, lo, hi)

        # Attend to them, if there are any. Rows that are no query are not stored.
        corner = (sequence, head, split, first_row)
        live = seen.bounds.queries * group - first_row if rows > max(TILE_ROWS, heads // kv_heads) else None
        empty = lambda: (_rows(-jnp.inf), _rows(0.0))
        top, rest = lax.cond(share.first < share.last, lambda: work.run(results.out, corner, live), empty)
        checks = [desc.valid for desc in (x.q, *x.pages.pieces) if desc.valid is not None]
        valid = functools.reduce(jnp.logical_and, checks, seen.valid)

        @pl.when(warpgroup == 0)
        def _() -> None:
            results.top.starting_at(*corner)[...] = top + jnp.where(
                valid, jnp.float32(0), jnp.float32(math.nan)
            )
            results.rest.starting_at(*corner)[...] = rest

    threads: dict[str, Any] = {"num_threads": descs.warpgroups, "thread_name": _WARPGROUP_AXIS}
    ((out, top, rest),) = plgpu.kernel(
        body,
        out_type=(descs.results,),
        grid=(math.prod(grid),),
        grid_names=("block",),
        kernel_name="split_decode",
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
        **(threads if several else {}),
    )(Params._make([descs.q, descs.pages, words, scalars]))
    return split_kv.Partial(
        out.array[..., : cache.v.shape[3]], *(x.array[..., :rows, None] for x in (top, rest))
    )


@dataclasses.dataclass(frozen=True)
class _Split:
    """One warpgroup's work, inside the kernel. Row r of its tile sees the keys [lo[r], hi[r])."""

    x: Params
    descs: Descs  # For their shapes: they hold no refs.
    config: Config
    scaling: Scaling
    sequence: Array
    head: Array
    tile: Array
    warpgroup: Index
    mask: SequenceMask
    share: KeyRange
    lo: Array
    hi: Array

    @property
    def fused(self) -> bool:
        return abs(self.scaling.factor) == 1

    def _own(self, extent: int) -> Any:
        """This warpgroup's part of a dimension."""
        size = extent // self.descs.warpgroups
        return pl.Slice(self.warpgroup * size, size)

    def run(self, result: TensorDesc, corner: tuple[Array, ...], live: Array | None) -> tuple[Array, Array]:
        """Stores the normalized output from `corner` on, and returns the two parts of the logsumexp."""
        columns = self._own(result.shape[4])
        shared = functools.partial(
            pl.run_scoped, collective_axes=(_WARPGROUP_AXIS,) * (self.descs.warpgroups > 1)
        )
        mainloop = lambda smem: pl.run_scoped(
            functools.partial(self._mainloop, smem), accumulator(columns.size)
        )
        out, logsumexp = shared(mainloop, self.descs.scratch(self.config.stages))

        def store(buffer: Ref) -> None:
            target = result.blocks(lambda column: (*corner, columns.start + column), elements=True)
            tma_store.store(out, buffer.at[self.warpgroup], target, rows=live)
            plgpu.wait_smem_to_gmem(0)

        shared(store, self.descs.staging())
        return logsumexp

    def _mainloop(self, smem: Scratch, out: Accumulator) -> tuple[Array, tuple[Array, Array]]:
        pages, share, stages, leads = self.x.pages, self.share, self.config.stages, self.warpgroup == 0
        look_up = lambda block: pages.look_up(self.sequence, block, share.start, share.stop)

        def fetch(block: Array, slot: Index, pieces: Sequence[Piece]) -> None:
            targets = [(buffer.at[slot], smem.ready.at[slot]) for buffer in smem.stored]
            pl.when(leads & (block < share.last))(lambda: pages.copy(pieces, self.head, targets))

        def step(block: Array, carry: tuple[softmax.State, Array]) -> tuple[softmax.State, Array]:
            slot, ahead = lax.rem(block - share.first, jnp.int32(stages)), look_up(block + stages)
            rows, stored = self._own(pages.block_k), [buffer.at[slot] for buffer in smem.stored]
            scales = pages.row_scales(self.sequence, self.head, block * pages.block_k + rows.start, rows.size)
            plgpu.barrier_wait(smem.ready.at[slot])
            if smem.wide:  # That frees the stage at once.
                for source, target, own in zip(stored, smem.wide, scales, strict=True):
                    pages.widen(source.at[rows], target.at[rows], own)
                plgpu.commit_smem()
                _meet(smem)
                fetch(block + stages, slot, ahead)
            state = self._attend_block(block, smem, smem.wide or stored, out, carry[0])
            # Each warp has waited for its own wgmmas, and a copy begins with a barrier among the warps.
            _meet(smem)
            if not smem.wide:
                fetch(block + stages, slot, ahead)
            return state, self._mark_bad_pages(carry[1], ahead)

        # Load Q, and fill the pipeline.
        source = self.x.q.at(self.sequence, self.head, self.tile, 0)
        pl.when(leads)(lambda: plgpu.copy_gmem_to_smem(source, smem.q, smem.q_ready))
        marks, first_pieces = _rows(0.0), [look_up(share.first + slot) for slot in range(stages)]
        for slot, pieces in enumerate(first_pieces):
            fetch(share.first + slot, slot, pieces)
            marks = self._mark_bad_pages(marks, pieces)
        plgpu.barrier_wait(smem.q_ready)
        state, marks = lax.fori_loop(share.first, share.last, step, (softmax.start(WARPGROUP_ROWS), marks))
        factor, top, rest = softmax.finish(state, self.scaling.unit, self.fused, smem.q.dtype)
        live = self.lo < self.hi
        logsumexp = jnp.where(live, top + marks, -jnp.inf), jnp.where(live, rest, 0.0)
        return wait_for(out, 0) * along_rows(factor, out.shape), logsumexp

    def _mark_bad_pages(self, marks: Array, pieces: Sequence[Piece]) -> Array:
        """NaN for the rows that see a page that does not exist."""
        pages = self.x.pages
        for key, page in pieces if pages.table is not None else ():
            missing = (page < 0) | (page >= pages.count)
            end = jnp.where(missing, key + pages.piece, 0)
            marks = jnp.where((self.lo < end) & (self.hi > key), jnp.float32(math.nan), marks)
        return marks

    def _attend_block(
        self, block: Array, smem: Scratch, blocks: Sequence[Ref], out: Accumulator, state: softmax.State
    ) -> softmax.State:
        start, share, width = block * self.config.block_k, self.share, self.descs.results.out.shape[4]
        k, v = blocks[0], blocks[-1].at[:, :width]
        at_an_edge = (start < share.clear_start) | (start + k.shape[0] > share.clear_stop)
        needs_masking = at_an_edge | self.mask.holes

        @pl.when(needs_masking)
        def _() -> None:
            rows = self._own(k.shape[0])
            self.x.pages.guard(
                k.at[rows], v.at[rows], TILE_ROWS if rows.size % WARPGROUP_ROWS else WARPGROUP_ROWS
            )
            plgpu.commit_smem()
            _meet(smem)

        # S = Q Kᵀ.
        def multiply(scores: Accumulator) -> Array:
            plgpu.wgmma(scores, smem.q, k.transpose((1, 0)))
            return wait_for(scores, 0)

        scores = pl.run_scoped(multiply, accumulator(k.shape[0]))
        # P = softmax(S).
        scores = softmax.times(softmax.capped(scores, self.scaling), self.scaling.factor)
        scores = lax.cond(needs_masking, functools.partial(self._apply_mask, block), lambda s: s, scores)
        state, weights, decay = softmax.advance(state, scores, self.scaling.unit, self.fused)
        # O += P V.
        out[...] = wait_for(out, 0) * along_rows(decay, out.shape)
        plgpu.wgmma(out, weights.astype(v.dtype), v.at[:, self._own(width)])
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


def _meet(smem: Scratch) -> None:
    """Waits for the other warpgroup, if there is one."""
    if smem.meeting is not None:
        plgpu.barrier_arrive(smem.meeting)
        plgpu.barrier_wait(smem.meeting)


def _rows(value: float) -> Array:
    return plgpu.layout_cast(jnp.full((WARPGROUP_ROWS,), value, jnp.float32), ROW)
