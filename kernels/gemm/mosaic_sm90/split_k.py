"""Split-K within a cluster, which needs no second pass over partial sums in global memory.

Each thread block takes one range of k. The others store their accumulators into the first block's shared
memory, and that one adds them in order and runs the epilogue. A cluster takes a single tile, so no buffer is
used twice.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.descriptors.tensor import TILE_ROWS
from pallas_spec.device import Device
from pallas_spec.kernels.common.layouts import TILE, load
from pallas_spec.kernels.common.types import Barrier, Index, Ref
from pallas_spec.kernels.common.warp_specialized import CLUSTER_AXIS
from pallas_spec.kernels.gemm.mosaic_sm90.epilogue import EpilogueTile
from pallas_spec.kernels.gemm.mosaic_sm90.scheduler import Tiling

_COLUMNS = 8  # Of a tile in the inbox. A warp then writes 256 adjacent bytes at a time.
_BYTES_A_CYCLE, _LATENCY = 32, 200  # Into one SM from its cluster. Neither is fitted to timings.


class Inbox(NamedTuple):
    """The other blocks' partial sums, for each consumer that has a part of the tile."""

    sums: Sequence[Ref]  # For each product: [consumers, other blocks, *accumulator].
    full: Barrier  # One for all, as Mosaic adds a barrier's index twice when it addresses another block.

    @classmethod
    def scratch(cls, tiling: Tiling, shape: tuple[int, int], products: int) -> "Inbox | None":
        """`shape` is that of an accumulator. Returns None unless the cluster splits k."""
        if tiling.cluster != "splits":
            return None
        consumers, others = 1 if tiling.ping_pong else 2, tiling.splits - 1
        transforms = plgpu.TilingTransform((TILE_ROWS, _COLUMNS)), plgpu.SwizzleTransform(4 * _COLUMNS)
        sums = plgpu.SMEM((consumers, others, *shape), jnp.float32, transforms=transforms)
        return cls._make([[sums] * products, plgpu.Barrier(num_arrivals=consumers * others * products)])

    def send(self, consumer: Index, block: Array, products: Sequence[Array]) -> None:
        first: dict[str, Any] = {"cluster_idx": jnp.int32(0), "cluster_dim": CLUSTER_AXIS}
        for buffer, product in zip(self.sums, products, strict=True):
            plgpu.async_store_smem(
                product, buffer.at[consumer, block - 1], self.full, optimized=False, **first
            )

    def totals(self, consumer: Index, products: Sequence[Array]) -> list[Array]:
        plgpu.barrier_wait(self.full)
        add = lambda other, sums: [x + load(b.at[consumer, other], TILE) for x, b in zip(sums, self.sums)]
        return lax.fori_loop(jnp.int32(0), jnp.int32(self.sums[0].shape[1]), add, list(products))


def complete_tile(
    inbox: Inbox | None,
    epilogue: EpilogueTile,
    multiply: Callable[[], Sequence[Array]],
    arranged: Callable[[Sequence[Array]], Sequence[Array]] = lambda products: products,
) -> None:
    """Runs a consumer's main loop, and its epilogue on the `arranged` sums over all of k."""
    if inbox is None:
        epilogue.prefetch()
        return epilogue.store(arranged(multiply()))
    block, consumer = lax.axis_index(CLUSTER_AXIS), epilogue.consumer
    pl.when(block == 0)(epilogue.prefetch)
    products = multiply()
    finish = lambda: epilogue.store(arranged(inbox.totals(consumer, products)))
    lax.cond(block == 0, finish, lambda: inbox.send(consumer, block, products))


def exchange_seconds(tiling: Tiling, products: int, device: Device) -> float:
    """Estimates how long the first block waits for the others' sums."""
    received = 4 * (tiling.splits - 1) * products * tiling.block_m * tiling.block_n
    return (_LATENCY + received / _BYTES_A_CYCLE) / device.clock if tiling.cluster == "splits" else 0
