"""How threads share chunks.

A thread takes one vector of columns, up to 16 bytes, from each lane of a tile of lanes. Adjacent threads take
adjacent vectors and go on into the next tile, so a warp serves several narrow chunks and none of it is idle.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_spec.descriptors.scatter import ScatterDesc
from pallas_spec.kernels.common import simt
from pallas_spec.kernels.common.simt import ACCESS_BYTES, THREADS, Rows
from pallas_spec.kernels.common.types import Ref


class Thread(NamedTuple):
    """Each thread's tile of lanes, and its vector of their chunks. The last block may pass the last tile."""

    tile: Array
    column: Array
    size: int

    def chunks(self, desc: ScatterDesc) -> Rows:
        """Returns the descriptor's array, with a row for each offset."""
        return Rows(desc.x, desc.stride, self.size, self.column)

    def dense(self, ref: Ref) -> Rows:
        """Returns an array of shape [lanes, chunk_size]."""
        return Rows(ref, ref.shape[1], self.size, self.column)


class Threads:
    """The threads of a descriptor's kernel: `columns` for each tile, with vectors of `size` elements."""

    def __init__(self, desc: ScatterDesc) -> None:
        widest = ACCESS_BYTES // desc.dtype.itemsize
        self.size = math.gcd(desc.chunk_size, desc.stride, widest)  # What every chunk is aligned to.
        self.columns = desc.chunk_size // self.size

    def blocks(self, tiles: int) -> int:
        return pl.cdiv(tiles * self.columns, THREADS)

    def kernel(self, name: str, body: Callable[..., None], tiles: int, results: Sequence[Any] = ()) -> Any:
        """Returns a kernel that runs `body(thread, *operands, *results)`."""

        def thread(index: Array, *refs: Any) -> None:
            tile = lax.div(index, jnp.int32(self.columns))
            body(Thread(tile, index - tile * self.columns, self.size), *refs)

        return simt.kernel(name, thread, self.blocks(tiles), results)
