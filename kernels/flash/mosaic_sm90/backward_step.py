"""What a computing warpgroup does in one step of attention's backward.

A pass keeps a tile of two operands in shared memory, and streams blocks of the other two past it:

                 kept     streamed
    by key       k, v     q, dout
    by query     q, dout  k, v

Either way a step computes the same things, the one being the transpose of the other:

    probs   = exp(kept[0] @ streamed[0].T - lse)
    dscores = probs * (kept[1] @ streamed[1].T - delta)
    FIRST  += dscores @ streamed[0]      dk, or dq
    SECOND += probs @ streamed[1]        dv
    CROSS  += dscores.T @ kept[0]        dq, added into global memory
"""

import dataclasses
import enum
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.descriptors.tensor import round_up
from pallas_spec.kernels.common.warp_specialized import accumulator, product
from pallas_spec.kernels.flash.mosaic_sm90 import tiles
from pallas_spec.kernels.flash.mosaic_sm90.scheduler import WARPGROUP_ROWS, Rows, TileScheduler, load, static
from pallas_spec.kernels.flash.mosaic_sm90.softmax import (
    COLUMN,
    LOG2E,
    along_columns,
    along_rows,
    capped,
    times,
)
from pallas_spec.kernels.flash.operands import Scaling

POOL_STAGING_BYTES = 16384  # For each warpgroup's part of dq.


class Want(enum.Flag):
    FIRST = enum.auto()
    SECOND = enum.auto()
    CROSS = enum.auto()
    BIAS = enum.auto()  # The logits' gradient, added into global memory.
    ROW_SUMS = enum.auto()  # The same, summed over each row.


@dataclasses.dataclass(frozen=True)
class BackwardPass:
    """What a pass computes.

    Attributes:
        by_key: Whether the rows are keys.
        roles: The results of the warpgroups. With several roles, each has one warpgroup and they share
            64 rows, for heads whose dk and dv do not both fit in one's registers.
        group: Query heads for each key head.
        fan: Query heads that one item sums over.
        ordered: Whether a thread block's additions to global memory must land in order.
    """

    by_key: bool
    roles: tuple[Want, ...]
    group: int
    fan: int
    stages: int
    scaling: Scaling
    ordered: bool = False

    @property
    def wants(self) -> Want:
        return functools.reduce(Want.__or__, self.roles)


@dataclasses.dataclass(frozen=True)
class Step:
    """One warpgroup's rows against one block of columns."""

    sweep: BackwardPass
    wants: Want
    walk: TileScheduler
    bias: tiles.Bias
    rows: Rows
    head: Array
    block: Array
    needs_masking: Array
    kept: list[Any]
    streamed: list[Any]  # The two operands, then any bias, then the statistics if they go by column.
    by_row: list[Array]  # The statistics otherwise.

    def parts(self) -> Iterator["Step"]:
        """The same work in square pieces, whose tiles take fewer registers."""
        count = self.walk.block_columns // WARPGROUP_ROWS
        walk = dataclasses.replace(self.walk, block_columns=WARPGROUP_ROWS)
        for i in range(count):
            part = pl.ds(i * WARPGROUP_ROWS, WARPGROUP_ROWS)
            streamed = [ref.at[part] for ref in self.streamed[:2]] + [
                r.at[:, part] for r in self.streamed[2:]
            ]
            yield dataclasses.replace(self, walk=walk, block=self.block * count + i, streamed=streamed)

    def left_operands(self) -> dict[Want, Array]:
        """Those of SECOND and FIRST. If no product is wanted, the logits' gradient stands under FIRST."""
        scaling = self.sweep.scaling
        keys = [Want.SECOND] * (Want.SECOND in self.wants) + [Want.FIRST] * (self.wants != Want.SECOND)
        for_matmul = bool(self.wants & (Want.FIRST | Want.SECOND))

        def multiply(*products: Any) -> list[Array]:
            for acc, left, right in zip(products, self.kept, self.streamed):
                plgpu.wgmma(acc, left.at[self.rows.within_tile], right.transpose((1, 0)))
            return [product(acc, 0) for acc in products]

        products = pl.run_scoped(
            multiply, *[accumulator(self.walk.block_columns)] * (1 + (Want.FIRST in keys))
        )

        def compute(keep: Any) -> list[Array]:
            scores = capped(products[0], scaling)
            logits = times(scores, scaling.factor)
            if self.bias.present:
                logits += self.bias.read(self.walk, self.rows, self.head, self.block, self.streamed[2:])
            probs = jnp.exp2((logits - self._statistic(0)) * (scaling.unit * LOG2E) - self._statistic(1))
            values = {Want.SECOND: probs}
            if Want.FIRST in keys:
                dlogits = probs * (products[1] - self._statistic(2))
                values[Want.FIRST] = (
                    dlogits * (1.0 - scores * scores) if scaling.soft_cap and for_matmul else dlogits
                )
            return [
                keep(values[key]).astype(self.kept[0].dtype if for_matmul else jnp.float32) for key in keys
            ]

        return dict(
            zip(keys, self.walk.hide(self.rows, self.head, self.block, self.needs_masking, 0.0, compute))
        )

    def accumulate(self, accumulators: Mapping[Want, Any], left: Mapping[Want, Array], want: Want) -> None:
        plgpu.wgmma(accumulators[want], left[want], self.streamed[want is Want.SECOND])

    def _statistic(self, i: int) -> Array:
        shape = (WARPGROUP_ROWS, self.walk.block_columns)
        if self.by_row:
            return along_rows(self.by_row[i], shape)
        return along_columns(load(self.streamed[-1].at[i], COLUMN), shape)


def pool_share(block: int, width: int, unit: int) -> int:
    """The columns of a block's dq that each of two warpgroups computes. They split its rows if they can."""
    return width if block == 2 * WARPGROUP_ROWS else round_up(width // 2, unit)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SharedDq:
    """Computes CROSS: two warpgroups pool their dscores, and each takes a part of dq over all their keys."""

    dscores: Any
    ready: Any
    staging: Any
    share: int = static()

    @classmethod
    def scratch(cls, key_tile: tuple[int, ...], block: int, dtype: Any, swizzle: int) -> "SharedDq":
        keys, width = key_tile
        share = pool_share(block, width, swizzle // dtype.itemsize)
        return cls(
            tiles.wgmma_smem((2, keys, block), dtype, swizzle),
            plgpu.Barrier(num_arrivals=2),
            tiles.staging_smem(2, [share], jnp.float32, POOL_STAGING_BYTES, divisor=width),
            share,
        )

    def run(
        self, step: Step, warpgroup: Array, count: Array, accumulators: Mapping[Want, Any], total: Any
    ) -> None:
        """A whole step, the `count`th of this thread block. Returns with a wgmma in flight."""
        k, size, rows = step.kept[0], step.walk.block_columns, step.rows
        # Two buffers suffice: whoever has passed a step's barrier knows that both finished the step before.
        pooled = self.dscores.at[count & 1]
        for i, part in enumerate(step.parts()):
            left = part.left_operands()
            pooled[rows.within_tile, pl.ds(i * WARPGROUP_ROWS, WARPGROUP_ROWS)] = left[Want.FIRST]
            if (i + 1) * WARPGROUP_ROWS < size:
                part.accumulate(accumulators, left, Want.SECOND)
                part.accumulate(accumulators, left, Want.FIRST)
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.ready)

        by_rows, overlap = size > WARPGROUP_ROWS, 2 * self.share - k.shape[1]
        query = warpgroup * WARPGROUP_ROWS if by_rows else 0
        column = 0 if by_rows else warpgroup * (k.shape[1] - self.share)

        def compute(dq: Any) -> Array:
            part.accumulate(accumulators, left, Want.SECOND)
            plgpu.barrier_wait(self.ready)
            mine = pooled.at[:, pl.ds(query, WARPGROUP_ROWS)].transpose((1, 0))
            plgpu.wgmma(dq, mine, k.at[:, pl.ds(column, self.share)])
            part.accumulate(accumulators, left, Want.FIRST)
            return product(dq, 1)

        dq = pl.run_scoped(compute, accumulator(self.share))
        target = total.at[rows.item.batch, pl.ds(step.block * size + query, WARPGROUP_ROWS), step.head]
        skip = warpgroup * overlap if overlap and not by_rows else None
        tiles.store(dq, self.staging.at[warpgroup], target, column, add=True, skip=skip)
