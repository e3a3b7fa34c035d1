"""A KV cache inside a kernel: finds a block's pages, copies them by TMA, and widens quantized ones.

Keys come in *pieces*, which never cross a page's end.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.descriptors.tensor import TensorDesc, with_common_swizzle
from pallas_spec.descriptors.view import View, map_present, view
from pallas_spec.kernels.common import simt
from pallas_spec.kernels.common.layouts import WARPGROUP_ROWS, load, store, strip_layout, widen
from pallas_spec.kernels.common.simt import Strided
from pallas_spec.kernels.common.types import Barrier, Index, Ref
from pallas_spec.kernels.flash.mosaic_sm90 import nan_guard, tiles
from pallas_spec.kernels.flash.operands import MAX_HEAD_SIZE

_PASS = 16  # The rows that a warpgroup widens with one vector for each thread.


class Cache(NamedTuple):
    """Views [pages, page size, K, _]. Without a table, page b holds all of sequence b."""

    k: View
    v: View
    table: View | None = None
    k_scale: View | None = None
    v_scale: View | None = None
    latent: bool = False  # Whether the values are the keys' first columns.

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        return self.k.shape[1] * (1 if self.table is None else self.table.shape[1])

    @property
    def copied(self) -> tuple[View, ...]:
        """What a kernel loads. It finds wide latent values in its block of keys."""
        sizes = self.k.shape[3], self.v.shape[3]
        in_keys = self.latent and sizes[0] > max(sizes[1], MAX_HEAD_SIZE) and math.gcd(*sizes) % 64 == 0
        return (self.k,) if in_keys else (self.k, self.v)


class Piece(NamedTuple):
    key: Array  # Its first key's position in the sequence.
    page: Array  # As the table has it, so perhaps out of range.


class Buffers(NamedTuple):
    """Descriptors of a whole block of each of `Cache.copied`, for shared memory."""

    stored: Sequence[TensorDesc]  # As the cache holds it.
    wide: Sequence[TensorDesc]  # As the tensor cores read it.

    @property
    def narrow(self) -> bool:
        return self.stored[0].dtype != self.wide[0].dtype


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pages:
    """Built outside a kernel and passed to it. Its methods are for the body."""

    pieces: Sequence[TensorDesc]
    scales: Sequence[Strided | None]
    table: Ref | None
    block_k: int = dataclasses.field(metadata={"static": True})
    width: int = dataclasses.field(metadata={"static": True})  # Of the swizzle that the tensor cores read.

    @classmethod
    def of(cls, cache: Cache, q: TensorDesc, block_k: int) -> tuple[TensorDesc, "Pages", Buffers]:
        """Also returns `q` with the swizzle of the keys."""
        piece = block_k if cache.table is None else math.gcd(cache.k.shape[1], block_k)
        pieces: Sequence[TensorDesc] = [tiles.head_tiles(x, piece) for x in cache.copied]
        blocks = lambda descs: [x.replace(block=(None, block_k, None, x.tile_shape[1])) for x in descs]
        if block_k < q.swizzle_width:  # A wgmma contracts whole swizzles, and P V contracts the block.
            q = q.replace(max_swizzle=block_k * q.dtype.itemsize)
        if cache.k.dtype == q.dtype:
            q, *pieces = with_common_swizzle(q, *pieces)
            wide = blocks(pieces)
        else:
            shapes = (jax.ShapeDtypeStruct((1, block_k, 1, x.tile_shape[1]), q.dtype) for x in pieces)
            q, *wide = with_common_swizzle(q, *(tiles.head_tiles(view(x), block_k) for x in shapes))
            pieces = [x.replace(max_swizzle=q.swizzle_width) for x in pieces]
        scales = map_present(Strided.of, (cache.k_scale, cache.v_scale)[: len(pieces)])
        table: Any = cache.table and cache.table.base
        if cache.table is not None and not isinstance(table, jax.ShapeDtypeStruct):
            table = cache.table.materialize()
        return q, cls(pieces, scales, table, block_k, q.swizzle_width), Buffers(blocks(pieces), wide)

    @property
    def piece(self) -> int:
        return self.pieces[0].tile_shape[0]

    @property
    def count(self) -> int:
        """Of pages."""
        return self.pieces[0].shape[0]

    @property
    def page_size(self) -> int:
        return self.pieces[0].shape[1]

    def look_up(self, sequence: Array, block: Array, start: Array, stop: Array) -> list[Piece]:
        """A piece outside the keys [start, stop) repeats the nearest inside: other entries are never read."""
        first, last = (key - lax.rem(key, jnp.int32(self.piece)) for key in (start, stop - 1))
        keys = [jnp.clip(block * self.block_k + at, first, last) for at in range(0, self.block_k, self.piece)]
        if self.table is None:
            return [Piece(key, sequence) for key in keys]
        return [Piece(key, self.table[sequence, lax.div(key, jnp.int32(self.page_size))]) for key in keys]

    def copy(self, pieces: Sequence[Piece], head: Array, targets: Sequence[tuple[Ref, Barrier]]) -> None:
        """Starts copying a block into each of `targets`, whose barrier sees one arrival for each piece."""
        copies = []  # Addresses first: a view's traced index would be loaded again after each copy.
        for i, (key, page) in enumerate(pieces):
            page = jnp.clip(page, 0, self.count - 1)
            within = key if self.table is None else lax.rem(key, jnp.int32(self.page_size))
            for desc, (buffer, ready) in zip(self.pieces, targets, strict=True):
                source = desc.starting_at(page, pl.multiple_of(within, self.piece), head, 0)
                copies.append((source, buffer.at[pl.ds(i * self.piece, self.piece)], ready))
        for copy in copies:
            plgpu.copy_gmem_to_smem(*copy)

    def row_scales(self, sequence: Array, head: Array, key: Index, rows: int) -> list[list[Array]]:
        """Starts loading, for keys and for values, the scales of a thread's rows among those from `key`."""
        places: list[tuple[Any, Any]] = [(0, 0)]
        if any(x is not None and x.shape[:2] != (1, 1) for x in self.scales):
            assert self.table is not None
            table, size = simt.Rows(self.table), jnp.int32(self.page_size)
            keys = [key + at + (simt.thread_index() >> 3) for at in range(0, rows, _PASS)]
            entries = [jnp.minimum(lax.div(x, size), self.table.shape[1] - 1) for x in keys]
            pages = [table.load(sequence * self.table.shape[1] + entry) for entry in entries]
            places = [(jnp.clip(page, 0, self.count - 1), lax.rem(x, size)) for page, x in zip(pages, keys)]

        def of(desc: TensorDesc, scale: Strided) -> list[Array]:
            blocks = [jnp.int32(n // count) for n, count in zip(desc.shape, scale.shape[:3])]
            offset = lambda *at: scale.offset(*(lax.div(jnp.int32(i), n) for i, n in zip(at, blocks)))
            return [simt.Rows(scale.ref).load(offset(*place, head)) for place in places]

        return [[] if scale is None else of(desc, scale) for desc, scale in zip(self.pieces, self.scales)]

    def widen(self, stored: Ref, wide: Ref, scales: Sequence[Array]) -> None:
        """Dequantizes rows from one buffer into another, and rounds once."""
        layout, height = strip_layout(self.width, _PASS), min(stored.shape[0], WARPGROUP_ROWS)
        scales = [x.astype(jnp.float32) for x in scales]
        for row in range(0, stored.shape[0], height):
            for column in range(0, stored.shape[1], self.width):
                at = pl.ds(row, height), pl.ds(column, self.width)
                x = widen(load(stored.at[at], layout), jnp.float32 if scales else wide.dtype)
                if scales:
                    passes = range(row // _PASS, (row + height) // _PASS)
                    order = [i % len(scales) for i in passes for _ in range(self.width // 8)]
                    x *= simt.rearranged(scales, simt.layout_of(1), order, x.shape, layout)
                store(wide.at[at], x.astype(wide.dtype))

    def guard(self, k: Ref, v: Ref, rows: int) -> None:
        """Keeps masked values that are not finite out of the product. It takes `rows` at a time."""
        marked = k if len(self.pieces) > 1 else k.at[:, pl.ds(v.shape[1], self.width)]
        nan_guard.zero_non_finite(v, self.width, marked=marked, rows=rows)
