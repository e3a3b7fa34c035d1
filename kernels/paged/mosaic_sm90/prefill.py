"""Prefill from a paged KV cache: attention's forward consumers, with a producer that reads pages.

Each strip of queries is one batch entry of that kernel. The strips lie in one array, each from a multiple of
8 rows, and so do their results.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.descriptors.tensor import TILE_ROWS, TensorDesc
from pallas_spec.descriptors.view import View
from pallas_spec.kernels.common import layouts, tma_store, warp_specialized
from pallas_spec.kernels.common.layouts import WARPGROUP_ROWS
from pallas_spec.kernels.common.types import Barrier, Ref
from pallas_spec.kernels.common.warp_specialized import Progress, Registers
from pallas_spec.kernels.flash.masks import Mask
from pallas_spec.kernels.flash.mosaic_sm90 import forward, nan_guard, tiles
from pallas_spec.kernels.flash.mosaic_sm90.masking import Rows, TileMask
from pallas_spec.kernels.flash.mosaic_sm90.pages import Buffers, Cache, Pages, Piece
from pallas_spec.kernels.flash.mosaic_sm90.scheduler import TileScheduler, WorkTile
from pallas_spec.kernels.flash.operands import Operands, Scaling
from pallas_spec.kernels.flash.split_kv import Bounds, share

CONSUMERS, STAGES = 2, 2
BLOCK_Q = CONSUMERS * WARPGROUP_ROWS
# By whether the producer widens a quantized cache.
REGISTERS = {False: Registers(232, 40), True: Registers(208, 88)}


class Place(NamedTuple):
    """Of one strip, or as arrays of all."""

    sequence: Array
    offset: Array  # Of its first row.
    rows: Array
    start: Array  # Some row sees the keys [start, stop).
    stop: Array


class Params(NamedTuple):
    scheduler: TileScheduler
    mask: TileMask
    q: TensorDesc
    pages: Pages
    places: Any  # int32 [strips, fields of `Place`]
    sinks: Any
    bias: None = None
    dropout: None = None

    def place(self, work: WorkTile) -> Place:
        return Place(*(self.places[work.batch, i] for i in range(len(Place._fields))))


class Scratch(NamedTuple):
    forward: forward.Scratch
    stored: Sequence[Ref]  # Two blocks each of quantized keys and values, which only the producer sees.
    ready: Barrier | None


class Descs(NamedTuple):
    q: TensorDesc
    pages: Pages
    buffers: Buffers
    results: forward.Results

    @classmethod
    def of(cls, q: View, cache: Cache, strips: int, block_k: int) -> "Descs":
        """`q` is [1, rows, N, H]."""
        out = forward.Results.describe(Operands(q, cache.k, cache.v), BLOCK_Q).out
        lse = tiles.row_values(jax.ShapeDtypeStruct((strips, q.shape[2], 2, BLOCK_Q), jnp.float32))
        return cls(*Pages.of(cache, tiles.head_tiles(q, BLOCK_Q), block_k), forward.Results(out, lse))

    def scratch(self) -> Scratch:
        (stored, (k, v)), pieces = self.buffers, self.pages.block_k // self.pages.piece
        inputs, take_turns = forward.Inputs(self.q, k, v, []), k.tile_shape[1] + v.tile_shape[1] > 128
        own = lambda pieces: forward.Scratch.of(inputs, self.results, STAGES, 1, take_turns, pieces)
        if not self.buffers.narrow:
            return Scratch(own(pieces), [], None)
        ready = plgpu.Barrier(num_arrivals=2 * pieces, num_barriers=2)
        return Scratch._make([own(1), [x.smem(2) for x in stored], ready])


def attend(
    q: View,
    cache: Cache,
    mask: Mask,
    places: Place,
    used: Array,
    sinks: Array | None,
    block_k: int,
    scaling: Scaling,
    sms: int,
) -> tuple[Array, Array]:
    """Returns the output [rows, N, V], of which only the strips' are written, and `lse` [strips, N, 2, _]."""
    heads, group = q.shape[2], q.shape[2] // cache.k.shape[2]
    descs = Descs.of(q, cache, mask.batch, block_k)
    scheduler = _scheduler(mask, used, heads, block_k, sms)
    masks, table = TileMask.plan(mask, BLOCK_Q, block_k), jnp.stack(places, axis=1)

    def consume(warpgroup: Array, p: Params, results: forward.Results, smem: Scratch) -> None:
        forward.consume(scaling, warpgroup, p, smem.forward, functools.partial(_epilogue, p, results))

    out, lse, _, _ = warp_specialized.launch(
        "paged_prefill",
        functools.partial(_produce, group),
        consume,
        Params(scheduler, masks, descs.q, descs.pages, table, sinks),
        descs.results,
        descs.scratch(),
        consumers=CONSUMERS,
        registers=REGISTERS[descs.buffers.narrow],
        grid=scheduler.grid,
    )
    return out.array[0, ..., : cache.v.shape[3]], lse.array


def _scheduler(mask: Mask, used: Array, heads: int, block_k: int, sms: int) -> TileScheduler:
    """Takes the `used` strips backwards, and so a chunk's longest first. A sort would take launches."""
    assert mask.bounds is not None
    used, index = used[None], jnp.arange(mask.batch * heads, dtype=jnp.int32)
    strip = jnp.maximum(used - 1 - index // heads, 0)
    keys = share(
        Bounds(*jnp.unstack(mask.bounds[strip], axis=1)), 0, BLOCK_Q - 1, block=block_k, splits=1, split=0
    )
    clear = -(-keys.clear_start // block_k), keys.clear_stop // block_k
    work = WorkTile(
        strip, index % heads, 0 * strip, keys.first, jnp.maximum(keys.last - keys.first, 1), *clear, 0 * strip
    )
    return TileScheduler(jnp.stack(work, axis=1), None, None, min(sms, index.size), used * heads)


def _produce(group: int, p: Params, scratch: Scratch) -> None:
    smem, pages = scratch.forward, p.pages
    q = p.q.blocks(lambda row, head: (0, pl.multiple_of(row, TILE_ROWS), head, 0), elements=True)

    def load_tile(work: WorkTile, done: Progress) -> Array:
        place, head = p.place(work), lax.div(work.head, jnp.int32(group))
        look_up = lambda step: pages.look_up(place.sequence, work.first + step, place.start, place.stop)
        smem.q.load(done.tiles, [q], place.offset, work.head)

        def copying(step: Array, pieces: list[Piece]) -> list[Piece]:
            """A block at a mask's edge goes to the producer first, as its masked values may be NaN."""
            dirty, following = p.scheduler.block(work, step)[1].astype(jnp.int32), look_up(step + 1)
            ((k,), k_ready), ((v,), v_ready) = (x.acquire(done.steps + step, dirty) for x in (smem.k, smem.v))
            pages.copy(pieces, head, [(k, k_ready), (v, v_ready)])
            clean = lambda: pages.guard(k, v, TILE_ROWS)
            nan_guard.hand_on_clean([smem.k, smem.v], done.steps + step, dirty, clean)
            return following

        def fetch(step: Array) -> None:
            assert scratch.ready is not None
            slot = done.steps + step & 1
            targets = [(buffer.at[slot], scratch.ready.at[slot]) for buffer in scratch.stored]
            pl.when(step < work.steps)(lambda: pages.copy(look_up(step), head, targets))

        def widening(step: Array) -> None:
            assert scratch.ready is not None
            slot, (block, needs_masking) = done.steps + step & 1, p.scheduler.block(work, step)
            scales = pages.row_scales(place.sequence, head, block * pages.block_k, pages.block_k)
            plgpu.barrier_wait(scratch.ready.at[slot])
            (k,), (v,) = (x.acquire(done.steps + step)[0] for x in (smem.k, smem.v))
            for stored, wide, own in zip(scratch.stored, (k, v), scales, strict=True):
                pages.widen(stored.at[slot], wide, own)
            pl.when(needs_masking)(lambda: pages.guard(k, v, TILE_ROWS))
            plgpu.commit_smem()
            for pipeline in (smem.k, smem.v):
                pipeline.publish(done.steps + step)
            fetch(step + 2)

        if scratch.stored:
            pl.loop(jnp.int32(0), jnp.int32(2))(fetch)
            pl.loop(jnp.int32(0), work.steps)(widening)
        else:
            lax.fori_loop(jnp.int32(0), work.steps, copying, look_up(jnp.int32(0)))
        return work.steps

    done = p.scheduler.for_each(load_tile)
    for pipeline, count in ((smem.q, done.tiles), (smem.k, done.steps), (smem.v, done.steps)):
        pipeline.drain(count)


def _epilogue(
    p: Params, results: forward.Results, staging: Ref, rows: Rows, out: Array, lse: list[Array]
) -> None:
    place, head = p.place(rows.work), rows.work.head
    target = results.out.blocks(lambda column: (0, place.offset + rows.offset, head, column), elements=True)
    tma_store.store(out, staging, target, rows=place.rows - rows.offset)
    for i, part in enumerate(lse):
        layouts.store(results.lse.starting_at(rows.work.batch, head, i, rows.start), part)
