"""The persistent, warp-specialized kernel under every product of this family.

Each block has a producer warpgroup, which feeds a ring by TMA, and two consumers, which multiply with
`wgmma` and run the epilogue. All three walk the same tiles and count the same steps.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec import TensorDesc
from pallas_spec.descriptors.tensor import TILE_ROWS, round_up
from pallas_spec.kernels.common.in_place import updated
from pallas_spec.kernels.common.indices import unravel
from pallas_spec.kernels.common.pipeline import Pipeline
from pallas_spec.kernels.gemm.mosaic_sm90.epilogue import Epilogue, Share
from pallas_spec.kernels.gemm.mosaic_sm90.heuristics import Tiling
from pallas_spec.kernels.gemm.mosaic_sm90.scheduler import Schedule, Tile

_PRODUCER = 2
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232

Term = tuple[TensorDesc, ...]  # A left operand, then the right operands that it multiplies.


def launch(
    name: str, terms: Sequence[Term], schedule: Schedule, epilogue: Epilogue, *, sms: int, staging_depth: int
) -> list[jax.Array]:
    """Runs `epilogue` on the sum over `terms` of left @ right, with one such sum for each right operand."""
    tiling = schedule.tiling
    batch, m, n = schedule.shape
    clusters = min(schedule.limit, sms // tiling.cluster_size)
    ring = Pipeline.scratch(
        [desc.smem(tiling.stages) for desc in terms[0]],
        tiling.stages,
        readers=1 if tiling.ping_pong else 2,
        teams=2 if tiling.ping_pong else 1,
        cluster="pair" if tiling.cluster_size > 1 else None,
    )
    # Ping-pong consumers pass the tensor cores to each other; the others meet when they have masked a step.
    handshake = plgpu.Barrier(num_barriers=2) if tiling.ping_pong else plgpu.Barrier(num_arrivals=2)

    def body(
        total: Any,
        terms: Any,
        schedule: Any,
        operands: Any,
        *outputs: Any,
        ring: Pipeline,
        handshake: Any,
        staging: Any,
    ) -> None:
        warpgroup = lax.axis_index("warpgroup")
        block = _Block(terms, schedule, ring, handshake, clusters)

        def share(*where: Any) -> Share:
            return Share(epilogue, operands, staging, outputs or [total], warpgroup, *where)

        pl.when(warpgroup == _PRODUCER)(block.produce)
        pl.when(warpgroup != _PRODUCER)(lambda: block.consume(warpgroup, share))

    operands = epilogue.operands(tiling.share[1])
    staging = epilogue.scratch(tiling.share[1], staging_depth)
    scratch: Any = {"ring": ring, "handshake": handshake, "staging": staging}

    def call(total: Any, out_type: Sequence[jax.ShapeDtypeStruct] = ()) -> Any:
        return plgpu.kernel(
            functools.partial(body, total),
            out_type=out_type,
            scratch_types=scratch,
            grid=(clusters,),
            grid_names=("cluster",),
            cluster=(2,) * (tiling.cluster_size - 1),
            cluster_names=("pair",) * (tiling.cluster_size - 1),
            num_threads=3,
            thread_name="warpgroup",
            kernel_name=name,
            compiler_params=plgpu.CompilerParams(approx_math=True),
        )(terms, schedule, operands)

    if epilogue.add_to is not None:
        return [updated(lambda ref: call(ref) or None, epilogue.add_to.materialize().reshape(batch, m, n))]
    shape = (batch, m, round_up(n, 8))  # TMA needs rows of a multiple of 16 bytes.
    return [x[..., :n] for x in call(None, [jax.ShapeDtypeStruct(shape, dtype) for dtype in epilogue.dtypes])]


@dataclasses.dataclass(frozen=True)
class _Block:
    terms: Sequence[Term]
    schedule: Schedule
    ring: Pipeline
    handshake: Any
    clusters: int

    @property
    def tiling(self) -> Tiling:
        return self.schedule.tiling

    @property
    def block_k(self) -> int:
        return self.terms[0][0].tile_shape[1]

    def for_each_tile(self, visit: Callable[[Tile, jax.Array, jax.Array, jax.Array], None]) -> jax.Array:
        """Calls visit(tile, its turn, whether another follows, the ring's step). Returns the steps taken."""
        cluster = lax.axis_index("cluster")
        turns = lax.div(self.schedule.count() - cluster + self.clusters - 1, jnp.int32(self.clusters))

        def turn(index: jax.Array, step: jax.Array) -> jax.Array:
            tile = self.schedule.tile(index * self.clusters + cluster)
            if self.tiling.cluster == "rows":
                tile = tile._replace(row=tile.row + lax.axis_index("pair") * self.tiling.block_m)
            elif self.tiling.cluster == "columns":
                tile = tile._replace(column=tile.column + lax.axis_index("pair") * self.tiling.block_n)
            visit(tile, index, index + 1 < turns, step)
            return step + tile.steps * len(self.terms)

        return lax.fori_loop(jnp.int32(0), turns, turn, jnp.int32(0))

    def team(self, turn: jax.Array) -> Any:
        return turn & 1 if self.tiling.ping_pong else 0

    def produce(self) -> None:
        plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
        left_shared = "pair" if self.tiling.cluster == "columns" else None
        right_shared = "pair" if self.tiling.cluster == "rows" else None

        def visit(tile: Tile, turn: jax.Array, _more: jax.Array, first: jax.Array) -> None:
            @pl.loop(jnp.int32(0), tile.steps)
            def _(step: jax.Array) -> None:
                depth = tile.depth + step * self.block_k
                for index, (left, *rights) in enumerate(self.terms):
                    tiles, ready = self.ring.acquire(first + step * len(self.terms) + index, self.team(turn))
                    source = left.starting_at(*unravel(tile.batch, left.shape[:-2]), tile.row, depth)
                    plgpu.copy_gmem_to_smem(source, tiles[0], ready, collective_axes=left_shared)
                    for right, destination in zip(rights, tiles[1:], strict=True):
                        source = right.starting_at(*unravel(tile.batch, right.shape[:-2]), depth, tile.column)
                        plgpu.copy_gmem_to_smem(source, destination, ready, collective_axes=right_shared)

        self.ring.drain(self.for_each_tile(visit))

    def consume(self, consumer: jax.Array, make_share: Callable[..., Share]) -> None:
        plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
        tiling = self.tiling
        top = consumer * tiling.share[0] if tiling.consumers == "rows" else 0
        left = consumer * tiling.share[1] if tiling.consumers == "columns" else 0

        def visit(tile: Tile, turn: jax.Array, more: jax.Array, first: jax.Array) -> None:
            share = make_share((tile.out, tile.row + top, tile.column + left), tiling.share, tile.owned_rows)
            steps = jnp.int32(tile.steps * len(self.terms))

            def multiply(*accumulators: Any) -> list[jax.Array]:
                @pl.loop(jnp.int32(0), steps)
                def _(step: jax.Array) -> None:
                    tiles = self.ring.wait(first + step, self.team(turn))
                    if tile.owned_depth is not None:
                        self.mask(tiles, tile, step, consumer)
                    a, *bs = map(TensorDesc.oriented, self.terms[0], tiles)
                    for accumulator, b in zip(accumulators, bs, strict=True):
                        plgpu.wgmma(
                            accumulator,
                            a.at[pl.ds(top, tiling.share[0])],
                            b.at[:, pl.ds(left, tiling.share[1])],
                        )
                    # This step's products stay in flight, and the step before has let go of its slot.
                    plgpu.wgmma_wait(len(accumulators))
                    self.ring.release(first + step - 1, step > 0)

                if tiling.ping_pong:
                    plgpu.barrier_arrive(self.handshake.at[1 - consumer], predicate=more)
                products = [accumulator[...] for accumulator in accumulators]
                self.ring.release(first + steps - 1, steps > 0)
                return products

            def compute() -> None:
                share.prefetch()
                if tiling.ping_pong:
                    pl.when(turn > 0)(lambda: plgpu.barrier_wait(self.handshake.at[consumer]))
                share.store(
                    pl.run_scoped(
                        multiply, *[plgpu.ACC(tiling.share, jnp.float32) for _ in self.terms[0][1:]]
                    )
                )

            def skip() -> None:
                @pl.loop(first, first + steps)
                def _(step: jax.Array) -> None:
                    self.ring.wait(step)
                    # In a cluster one thread releases for all, so first every warp must have seen the phase.
                    plgpu.commit_smem()
                    self.ring.release(step)

            if tiling.ping_pong:
                pl.when(self.team(turn) == consumer)(compute)
            elif tile.owned_rows is not None and tile.owned_depth is None:
                # Past its group's end, a consumer leaves the tensor cores to the other.
                lax.cond(tile.row + top < tile.owned_rows[1], compute, skip)
            else:
                compute()

        self.for_each_tile(visit)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def mask(self, tiles: Sequence[Any], tile: Tile, step: jax.Array, consumer: jax.Array) -> None:
        """Zeroes what a step holds from outside the tile's contraction, in both operands: it may be NaN."""
        assert tile.owned_depth is not None
        depth = tile.depth + lax.div(step, jnp.int32(len(self.terms))) * self.block_k
        start, stop = (edge - depth for edge in tile.owned_depth)
        part, parts = (0, 1) if self.tiling.ping_pong else (consumer, 2)

        @pl.when((start > 0) | (stop < self.block_k))
        def _() -> None:
            for index, (desc, buffer) in enumerate(zip(self.terms[0], tiles, strict=True)):
                _zero_outside(
                    buffer, desc.swizzle, int((index == 0) != desc.transposed), start, stop, part, parts
                )
            plgpu.commit_smem()
            if parts > 1:
                plgpu.barrier_arrive(self.handshake)
                plgpu.barrier_wait(self.handshake)


def _zero_outside(
    buffer: Any, swizzle: Any, axis: int, start: jax.Array, stop: jax.Array, part: Any, parts: int
) -> None:
    """Goes through every `parts`-th strip of 8 rows, leaving out those that lie within [start, stop)."""
    width = swizzle // buffer.dtype.itemsize
    tiling = plgpu.Tiling(((TILE_ROWS, width), (2, width), (width // 16,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)

    @pl.loop(jnp.int32(0), jnp.int32(buffer.shape[0] // TILE_ROWS // parts))
    def _(index: jax.Array) -> None:
        row = pl.multiple_of((index * parts + part) * TILE_ROWS, TILE_ROWS)

        def clear() -> None:
            strip = buffer.at[pl.ds(row, TILE_ROWS)]
            position = plgpu.broadcasted_iota(jnp.int32, strip.shape, axis, layout=layout) + (
                0 if axis else row
            )
            values = plgpu.load(strip, layout=layout, optimized=False)
            strip[...] = jnp.where((position >= start) & (position < stop), values, 0)

        pl.when(axis == 1 or (row < start) | (row + TILE_ROWS > stop))(clear)
