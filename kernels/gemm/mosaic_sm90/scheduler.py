"""The GEMM's tile schedulers: which tiles it computes, and in what order.

A scheduler is a pytree whose tables become refs in the kernel. `count()` tiles are dealt to the clusters
in turn, and `tile(index)` describes one; `limit` is a static bound on the count.
"""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.kernels.common import warp_specialized
from pallas_spec.kernels.common.indices import divide
from pallas_spec.kernels.common.types import Index, Ref
from pallas_spec.kernels.common.warp_specialized import CLUSTER_AXIS, Progress
from pallas_spec.kernels.gemm.groups import largest_first, strip_table

MAX_CLUSTER, _GPCS = 8, 8

type KRange = tuple[int, int] | None


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The config of every kernel in this family.

    Attributes:
      consumers: What the two consumer warpgroups divide between them: a tile's "rows" or its "columns".
        "tiles" is ping-pong: they take whole tiles in turn, so one's epilogue overlaps the other's main loop.
      cluster: "rows" or "columns" pairs thread blocks along that axis, to multicast the other operand.
        With "splits", a tile's splits form a cluster, which adds them up without a second pass.
      splits: The split-K factor. The partial sums are added in a fixed order.
      band: Tiles are rasterized in bands of this many rows, to share operands in the L2 cache.
    """

    block_m: int
    block_n: int
    consumers: str
    stages: int
    cluster: str
    splits: int
    band: int

    @property
    def ping_pong(self) -> bool:
        return self.consumers == "tiles"

    @property
    def consumer_tile(self) -> tuple[int, int]:
        """The part of a tile that one consumer computes."""
        rows, columns = _two_along(self.consumers)
        return self.block_m // rows, self.block_n // columns

    @property
    def cluster_size(self) -> int:
        return {"none": 1, "splits": self.splits}.get(self.cluster, 2)

    @property
    def multicasts(self) -> bool:
        return self.cluster in ("rows", "columns")

    @property
    def partial_sums(self) -> int:
        """How many the kernel stores for each element. More than one take a second pass."""
        return 1 if self.cluster == "splits" else self.splits

    def grid(self, tiles: int, sms: int) -> int:
        """The clusters to launch. They are persistent, unless they split k."""
        return tiles if self.cluster == "splits" else min(tiles, resident_clusters(self.cluster_size, sms))

    def illegal_cluster(self, sms: int) -> str | None:
        if self.cluster == "splits" and not 1 < self.splits <= MAX_CLUSTER:
            return f"a cluster has 2 to {MAX_CLUSTER} splits"
        return "a cluster needs two SMs" if self.cluster != "none" and sms < 2 else None

    @property
    def cluster_tile(self) -> tuple[int, int]:
        """The part of the result that one cluster computes at a time."""
        rows, columns = _two_along(self.cluster)
        return self.block_m * rows, self.block_n * columns


def resident_clusters(size: int, sms: int) -> int:
    """How many run at once. A cluster lies in one GPC, and each GPC's pairs of SMs may leave a remainder."""
    return max((sms - (_GPCS * (size - 1) if size > 2 else 0)) // size, 1)


def cluster_splits(tiles: int, most: int, sms: int) -> int:
    """The most splits, up to `most`, with which a cluster for each tile runs in one wave."""
    sizes = range(2, min(most, MAX_CLUSTER) + 1)
    return max((size for size in sizes if tiles <= resident_clusters(size, sms)), default=1)


def _two_along(axis: str) -> tuple[int, int]:
    return 2 if axis == "rows" else 1, 2 if axis == "columns" else 1


class WorkTile(NamedTuple):
    """Flat indices into the operands' and the result's leading axes, the corner, and the range of k."""

    batch: Index
    out: Index
    row: Index
    column: Index
    k: Index
    steps: Index
    owned_rows: tuple[Index, Index] | None = None  # The only rows to store, if the tile holds others.
    owned_k: tuple[Index, Index] | None = None  # The only range of k to add up.


def _with_table[T: type](cls: T) -> T:
    """Makes a pytree whose only leaf is the field `table`."""
    static = [name for name in cls.__annotations__ if name != "table"]
    return jax.tree_util.register_dataclass(cls, ["table"], static)


def _banded(index: Array, rows: Any, columns: int, tiling: Tiling) -> tuple[Array, Array]:
    """Snakes through bands of tile rows, so that the tiles of one wave share operands in the L2 cache."""
    band = 1 << (pl.cdiv(tiling.band, tiling.cluster_tile[0]) - 1).bit_length()
    return plgpu.planar_snake(index, (rows, columns), 0, band)


class _Matrices(abc.ABC):
    """Covers a result of `shape` [matrices, m, n] with tiles, one matrix after the other."""

    tiling: Tiling

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int, int]: ...

    @property
    def _grid(self) -> tuple[int, int]:
        height, width = self.tiling.cluster_tile
        return pl.cdiv(self.shape[1], height), pl.cdiv(self.shape[2], width)

    @property
    def limit(self) -> int:
        return self.shape[0] * math.prod(self._grid)

    def count(self) -> Index:
        return self.limit

    def corner(self, index: Array) -> tuple[Array, Array, Array]:
        matrix, index = divide(index, math.prod(self._grid))
        i, j = _banded(index, *self._grid, self.tiling)
        return matrix, i * self.tiling.cluster_tile[0], j * self.tiling.cluster_tile[1]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Dense(_Matrices):
    """[batch, m, k] @ [batch, k, n]. Partial sum s of batch b goes to result s * batch + b."""

    batch: int
    m: int
    k: int
    n: int
    block_k: int
    tiling: Tiling
    owned_k: KRange  # Set if the last step would take in a slice's neighbours.

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.tiling.partial_sums * self.batch, self.m, self.n

    def tile(self, index: Array) -> WorkTile:
        out, row, column = self.corner(index)
        batch = out
        first: Any = 0
        steps: Any = pl.cdiv(self.k, self.block_k)
        if (splits := self.tiling.splits) > 1:
            clustered = self.tiling.cluster == "splits"
            split, batch = (lax.axis_index(CLUSTER_AXIS), out) if clustered else divide(out, self.batch)
            first, last = (divide(s * steps, splits)[0] for s in (split, split + 1))
            steps = last - first
        return WorkTile(batch, out, row, column, first * self.block_k, steps, owned_k=self.owned_k)


@_with_table
@dataclasses.dataclass(frozen=True)
class RaggedRows:
    """[m, k] @ [groups, k, n]. Each group's tiles start at its own first row, rounded down to `alignment`.

    The rows after the last group are one more group, of no steps, which stores zeros.
    """

    table: Array | Ref  # From `strip_table`.
    groups: int
    m: int
    steps: int
    n: int
    alignment: int
    tiling: Tiling
    owned_k: KRange

    @classmethod
    def of(
        cls, sizes: Array, m: int, steps: int, n: int, alignment: int, tiling: Tiling, owned_k: KRange = None
    ) -> "RaggedRows":
        table = strip_table(sizes, m, tiling.cluster_tile[0], alignment)
        return cls(table, sizes.shape[0], m, steps, n, alignment, tiling, owned_k)

    @property
    def shape(self) -> tuple[int, int, int]:
        return 1, self.m, self.n

    @property
    def limit(self) -> int:
        return self.table.shape[0] * pl.cdiv(self.n, self.tiling.cluster_tile[1])

    def count(self) -> Index:
        return self.table[0, 4] * pl.cdiv(self.n, self.tiling.cluster_tile[1])

    def tile(self, index: Array) -> WorkTile:
        strip, j = _banded(index, self.table[0, 4], pl.cdiv(self.n, self.tiling.cluster_tile[1]), self.tiling)
        group, row, start, stop = (self.table[strip, field] for field in range(4))
        steps = jnp.where(group < self.groups, jnp.int32(self.steps), 0)
        group = jnp.minimum(group, self.groups - 1)
        row = pl.multiple_of(row, self.alignment)
        return WorkTile(group, 0, row, j * self.tiling.cluster_tile[1], 0, steps, (start, stop), self.owned_k)


@_with_table
@dataclasses.dataclass(frozen=True)
class RaggedK(_Matrices):
    """[m, k] @ [k, n] -> [groups, m, n], where each group contracts its own range of k.

    The largest groups go first, so that dealing tiles in turn gives every SM about the same work.
    """

    table: Array | Ref  # From `largest_first`.
    m: int
    n: int
    block_k: int
    alignment: int
    tiling: Tiling

    @classmethod
    def of(cls, sizes: Array, m: int, n: int, block_k: int, alignment: int, tiling: Tiling) -> "RaggedK":
        return cls(largest_first(sizes), m, n, block_k, alignment, tiling)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.table.shape[0], self.m, self.n

    def tile(self, index: Array) -> WorkTile:
        place, row, column = self.corner(index)
        group, start, stop = (self.table[place, field] for field in range(3))
        first = divide(start, self.alignment)[0] * self.alignment
        steps = jnp.where(stop > start, divide(stop - first + self.block_k - 1, self.block_k)[0], 0)
        return WorkTile(0, group, row, column, first, steps, owned_k=(start, stop))


type TileScheduler = Dense | RaggedRows | RaggedK


def for_each_tile(
    scheduler: TileScheduler, grid: int, visit: Callable[[WorkTile, Progress], None], terms: int = 1
) -> Progress:
    """Visits this thread block's tiles. Each step of k takes a stage for each of the `terms`."""
    tiling = scheduler.tiling

    def one(index: Array, done: Progress) -> Index:
        tile = scheduler.tile(index)
        if tiling.cluster == "rows":
            tile = tile._replace(row=tile.row + lax.axis_index(CLUSTER_AXIS) * tiling.block_m)
        elif tiling.cluster == "columns":
            tile = tile._replace(column=tile.column + lax.axis_index(CLUSTER_AXIS) * tiling.block_n)
        visit(tile, done)
        return tile.steps * terms

    return warp_specialized.for_each_tile(scheduler.count(), grid, one)
