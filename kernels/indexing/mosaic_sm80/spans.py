"""How a warpgroup moves a part of one chunk between global memory and registers.

These are plain loads and stores, so the kernels built on them run on every architecture.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.descriptors.scatter import Chunks
from pallas_spec.kernels.rows.mosaic_sm80.layout import ACCESS_BYTES, THREADS, Tile


@dataclasses.dataclass(frozen=True)
class Piece:
    """`size` adjacent elements of a chunk, from `column` on, that make one register array."""

    column: Any
    size: int
    vector: int

    @functools.cached_property
    def layout(self) -> Any:
        if self.size < THREADS:
            return Tile(rows=1, lanes=self.size, vector=1).along(1)
        return plgpu.Layout.WG_STRIDED((self.size,), vec_size=self.vector)

    def at(self, start: Any = 0) -> Any:
        """This piece of the chunk that begins at element `start`."""
        return pl.ds(start + self.column, self.size)

    def load(self, ref: Any) -> jax.Array:
        return plgpu.load(ref, layout=self.layout, optimized=False)

    def full(self, value: Any, dtype: Any) -> jax.Array:
        return plgpu.layout_cast(jnp.full((self.size,), value, dtype), self.layout)

    def select(self, flag: jax.Array, if_true: jax.Array, if_false: jax.Array) -> jax.Array:
        if if_true.dtype.itemsize == 1:  # Mosaic computes nothing on bytes.
            return self.select(flag, if_true.astype(jnp.int32), if_false.astype(jnp.int32)).astype(
                if_true.dtype
            )
        return lax.select(jnp.broadcast_to(flag, (self.size,)), if_true, if_false)


@dataclasses.dataclass(frozen=True)
class Columns:
    """Cuts chunks into spans, one for each thread block, of one 16-byte access per thread at most."""

    chunks: Chunks
    itemsize: int

    @property
    def vector(self) -> int:
        """The elements per access that the alignment of every chunk allows."""
        return math.gcd(self.chunks.chunk, self.chunks.stride, ACCESS_BYTES // self.itemsize)

    @property
    def span(self) -> int:
        return min(self.chunks.chunk, THREADS * ACCESS_BYTES // self.itemsize)

    @property
    def spans(self) -> int:
        return pl.cdiv(self.chunks.chunk, self.span)

    @property
    def replicated(self) -> bool:
        """Whether some piece is narrower than a warpgroup, so that several threads hold one element."""
        return self.chunks.chunk % THREADS != 0

    @property
    def accesses(self) -> int:
        """The loads per thread for one span."""
        return sum(pl.cdiv(p.size, THREADS * p.vector) for p in self._pieces(0, self.span))

    def launch(
        self, name: str, body: Callable[..., None], tiles: int, out_type: Any = (), *, barriers: bool = False
    ) -> Callable[..., Any]:
        """A kernel that runs `body(tile, pieces, *refs)` for each tile of lanes and each span.

        `barriers` makes each store wait for the loads of all threads.
        """
        whole, rest = divmod(self.chunks.chunk, self.span)

        def block(*refs: Any) -> None:
            index, spans = lax.axis_index("block"), jnp.int32(self.spans)
            tile, span = lax.div(index, spans), lax.rem(index, spans)
            run = lambda column, width: body(tile, self._pieces(column, width), *refs)
            if rest:
                lax.cond(
                    span < whole,
                    lambda: run(span * self.span, self.span),
                    lambda: run(whole * self.span, rest),
                )
            else:
                run(span * self.span, self.span)

        return plgpu.kernel(
            block,
            out_type=out_type,
            grid=(tiles * self.spans,),
            grid_names=("block",),
            kernel_name=name,
            compiler_params=plgpu.CompilerParams(
                unsafe_no_auto_barriers=not barriers, reduction_scratch_bytes=0
            ),
        )

    def _pieces(self, column: Any, width: int) -> list[Piece]:
        """The widest accesses first, then ever narrower ones for what they leave."""
        pieces, unit = [], THREADS * self.vector
        while width:
            if size := width // unit * unit:
                pieces.append(Piece(column, size, max(unit // THREADS, 1)))
                column, width = column + size, width - size
            unit //= 2
        return pieces
