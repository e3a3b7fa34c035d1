"""How thread blocks share a chunk, and move its parts between global memory and registers.

These are plain loads and stores, so the kernels built on them run on every architecture.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.descriptors.scatter import ScatterDesc
from pallas_spec.descriptors.tensor import TensorDesc
from pallas_spec.kernels.common import layouts
from pallas_spec.kernels.common.indices import divide
from pallas_spec.kernels.common.types import Index, Ref
from pallas_spec.kernels.rows.mosaic_sm80.layout import ACCESS_BYTES, THREADS, Tile


@dataclasses.dataclass(frozen=True)
class Fragment:
    """`size` adjacent elements of a chunk, from `column` on, that make one register array."""

    column: Index
    size: int
    vector: int

    @functools.cached_property
    def layout(self) -> Any:
        if self.size < THREADS:
            return Tile(rows=1, lanes=self.size, vector=1).along(1)
        return plgpu.Layout.WG_STRIDED((self.size,), vec_size=self.vector)

    def of(self, chunk: Ref) -> Ref:
        return chunk.at[pl.ds(self.column, self.size)]

    def full(self, value: Any, dtype: Any) -> Array:
        return plgpu.layout_cast(jnp.full((self.size,), value, dtype), self.layout)


def load(chunk: Ref, span: Sequence[Fragment]) -> list[Array]:
    return [layouts.load(fragment.of(chunk), fragment.layout) for fragment in span]


def store(chunk: Ref, span: Sequence[Fragment], parts: Sequence[Array]) -> None:
    for fragment, part in zip(span, parts):
        layouts.store(fragment.of(chunk), part.astype(chunk.dtype))


def select(flag: Array, if_true: Array, if_false: Array) -> Array:
    if if_true.dtype.itemsize == 1:  # Mosaic computes nothing on bytes.
        return select(flag, if_true.astype(jnp.int32), if_false.astype(jnp.int32)).astype(if_true.dtype)
    return lax.select(jnp.broadcast_to(flag, if_true.shape), if_true, if_false)


def dense_rows(x: Any) -> TensorDesc:
    """Describes the values [lanes, chunk_size] of a gather or scatter, with a block for each lane."""
    return TensorDesc(x, (None, x.shape[1]), "direct")


class Spans:
    """Splits chunks into spans, one for each thread block, of one 16-byte access per thread at most."""

    def __init__(self, desc: ScatterDesc) -> None:
        self.chunk_size, widest = desc.chunk_size, ACCESS_BYTES // desc.dtype.itemsize
        self.vector = math.gcd(desc.chunk_size, desc.stride, widest)  # What every chunk is aligned to.
        self.width = min(desc.chunk_size, THREADS * widest)
        self.count = pl.cdiv(desc.chunk_size, self.width)

    def fragments(self, column: Index, width: int) -> list[Fragment]:
        """Covers a span with the widest accesses first, then ever narrower ones for what they leave."""
        span, unit = [], THREADS * self.vector
        while width:
            if size := width // unit * unit:
                span.append(Fragment(column, size, max(unit // THREADS, 1)))
                column, width = column + size, width - size
            unit //= 2
        return span

    def kernel(
        self, name: str, body: Callable[..., None], tiles: int, *results: TensorDesc, barriers: bool = False
    ) -> Callable[..., Any]:
        """Returns a kernel that runs `body(tile, span, *operands, *results)` for each tile and span.

        `barriers` makes each store wait for the loads of all threads.
        """
        whole, rest = divmod(self.chunk_size, self.width)

        def block(*refs: Any) -> None:
            tile, span = divide(lax.axis_index("block"), self.count)
            visit = lambda index, width: body(tile, self.fragments(index * self.width, width), *refs)
            if rest:
                lax.cond(span < whole, lambda: visit(span, self.width), lambda: visit(whole, rest))
            else:
                visit(span, self.width)

        params = plgpu.CompilerParams(unsafe_no_auto_barriers=not barriers, reduction_scratch_bytes=0)
        grid: Any = {"grid": (tiles * self.count,), "grid_names": ("block",)}
        return plgpu.kernel(block, out_type=results, kernel_name=name, compiler_params=params, **grid)
