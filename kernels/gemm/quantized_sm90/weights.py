"""A quantized weight inside the kernel: its tiles, its scales, and where those are applied."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_spec.descriptors.quantized import Quantized
from pallas_spec.descriptors.tensor import Access, TensorDesc
from pallas_spec.kernels.common import simt
from pallas_spec.kernels.common.indices import unravel
from pallas_spec.kernels.common.layouts import ROW, TILE, along_rows
from pallas_spec.kernels.common.simt import Strided
from pallas_spec.kernels.gemm.mosaic_sm90.scheduler import WorkTile
from pallas_spec.kernels.gemm.quantized_sm90.fragments import CHANNELS, Fragments

CONSUMERS = 2
BLOCK_N = CONSUMERS * CHANNELS

# What the scales multiply: the whole sum, each step's sum in float32, or the weights before the product.
type Scaled = Literal["total", "step", "weights"]


def tile_desc(w: Quantized, depth: int) -> TensorDesc:
    access: Access = "swizzled" if w.values.dtype != jnp.int4 else "wgmma"  # Which takes only whole tiles.
    return TensorDesc(w.values, (*[None] * (w.ndim - 2), depth, BLOCK_N), access, masked=(-1,))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weight:
    """Scales go from global memory straight to the threads that need them, so they may have any strides."""

    values: TensorDesc
    scale: Strided
    block: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    scaled: Scaled = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, w: Quantized, depth: int, scaled: Scaled) -> "Weight":
        return cls(tile_desc(w, depth).addressable(), Strided.of(w.scale), w.block, scaled)

    @property
    def fragments(self) -> Fragments:
        return Fragments(self.values)

    @property
    def _rows(self) -> int:
        """How many scales a thread's two channels have between them."""
        together = self.scale.shape[-1] == 1 or self.block[-1] % (2 * self.fragments.row_distance) == 0
        return 1 if together else 2

    @property
    def _run(self) -> int:
        """So many of a step's k in a row share a scale."""
        depth = self.fragments.depth
        return math.gcd(self.block[-2], depth) if self.scaled == "weights" else depth

    @property
    def _offsets(self) -> list[int]:
        """The k within a step at which a thread needs a new scale. Under 8, they count from its own first."""
        if self._run >= 8:
            return [*range(0, self.fragments.depth, self._run)]
        return [k + e for k in range(0, self.fragments.depth, 8) for e in range(0, 2, self._run)]

    @property
    def loads(self) -> int:
        """The scales that a thread holds for one step."""
        return len(self._offsets) * self._rows

    def scales(self, tile: WorkTile, consumer: Array) -> "Scales":
        batch = [lax.div(jnp.int32(i), jnp.int32(n)) for i, n in zip(self.batch_of(tile), self.block)]
        first = tile.column + CHANNELS * consumer + self.fragments.first_channel()
        channels = (first + row * self.fragments.row_distance for row in range(self._rows))
        return Scales(self, [self.scale.offset(*batch, 0, self._block_of(n, -1)) for n in channels])

    def batch_of(self, tile: WorkTile) -> list[Array]:
        return unravel(tile.batch, self.values.shape[:-2])

    def _block_of(self, position: Array, dim: int) -> Array:
        """Past the end it is the last, as the values there are zeros or their products are not stored."""
        return jnp.minimum(lax.div(position, jnp.int32(self.block[dim])), self.scale.shape[dim] - 1)


@dataclasses.dataclass(frozen=True)
class Scales:
    """A thread's scales in one tile. `starts` are the offsets of its channels' first."""

    weight: Weight
    starts: Sequence[Array]

    def _at(self, k: Array) -> list[Array]:
        step = self.weight._block_of(k, -2) * self.weight.scale.strides[-2]
        return [start + step for start in self.starts]

    def load(self, k: Array) -> list[Array]:
        """Starts loading those of the step at `k`. A quad also asks the L2 cache for the next four steps'."""
        weight, place = self.weight, simt.thread_index() & 3
        scale = simt.Rows(weight.scale.ref)
        if weight.scaled != "total":
            scale.prefetch(self._at(k + (place + 1) * weight.fragments.depth)[0])
        own = k + 2 * place if weight._run < 8 else k
        return [scale.load(offset) for at in weight._offsets for offset in self._at(own + at)]

    def of_sums(self, loaded: Sequence[Array], shape: tuple[int, ...]) -> Array:
        """Spreads a step's scales over an accumulator."""
        floats = [x.astype(jnp.float32) for x in loaded]
        return along_rows(
            simt.rearranged(floats, simt.layout_of(1), [0, len(floats) - 1], shape[:1], ROW), shape
        )

    def applied(self, loaded: Sequence[Array], fragment: Array) -> Array:
        """Scales a fragment, and rounds it once, as `Quantized.dequantize` does."""
        weight, dtype = self.weight, fragment.dtype
        if loaded[0].dtype != dtype:
            loaded, fragment = [x.astype(jnp.float32) for x in loaded], fragment.astype(jnp.float32)
        last = lambda k: max(i for i, at in enumerate(weight._offsets) if at <= k)
        order = [
            last(k + e) * weight._rows + row % weight._rows
            for k in range(0, fragment.shape[1], 8)
            for row in (0, 1)
            for e in (0, 1)
        ]
        scales = simt.rearranged(loaded, simt.layout_of(1), order, fragment.shape, TILE)
        return (fragment * scales).astype(dtype)
