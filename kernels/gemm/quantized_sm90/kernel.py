"""The persistent GEMM kernel for quantized weights, which it widens in registers.

wgmma takes only its left operand from registers, so the kernel computes the transpose, Wᵀ Xᵀ. Tokens are then
the product's columns, of which a tile may have as few as 8. Each of two consumers takes 64 channels of a
tile, and widens its next fragment while the other's product runs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.descriptors.tensor import TensorDesc
from pallas_spec.kernels.common import warp_specialized
from pallas_spec.kernels.common.indices import divide, unravel
from pallas_spec.kernels.common.layouts import COLUMN, TILE, along_columns, load
from pallas_spec.kernels.common.pipeline import Pipeline
from pallas_spec.kernels.common.simt import THREADS
from pallas_spec.kernels.common.types import Accumulator
from pallas_spec.kernels.common.warp_specialized import CLUSTER_AXIS, Progress, accumulator, wait_for
from pallas_spec.kernels.gemm.mosaic_sm90.epilogue import EpilogueDescs, EpilogueTile, Staging
from pallas_spec.kernels.gemm.mosaic_sm90.kernel import REGISTERS
from pallas_spec.kernels.gemm.mosaic_sm90.scheduler import TileScheduler, Tiling, WorkTile, for_each_tile
from pallas_spec.kernels.gemm.mosaic_sm90.split_k import Inbox, complete_tile
from pallas_spec.kernels.gemm.problem import Epilogue
from pallas_spec.kernels.gemm.quantized_sm90.fragments import CHANNELS
from pallas_spec.kernels.gemm.quantized_sm90.weights import CONSUMERS, Weight

type Scratch = tuple[tuple[Pipeline, Inbox | None], Staging]


class Factors(NamedTuple):
    x: TensorDesc
    x_scale: TensorDesc | None  # Of float8 tokens: float32 [..., steps of k, m].
    weights: Sequence[Weight]

    @property
    def streamed(self) -> list[TensorDesc]:
        """What a stage of the pipeline holds."""
        return [self.x, *(w.values for w in self.weights), *([self.x_scale] if self.x_scale else [])]

    def scratch(self, tiling: Tiling) -> tuple[Pipeline, Inbox | None]:
        """That of the main loop."""
        cluster = CLUSTER_AXIS if tiling.multicasts else None
        pipeline = Pipeline.scratch(self.streamed, tiling.stages, readers=CONSUMERS, cluster=cluster)
        return pipeline, Inbox.scratch(tiling, (CHANNELS, tiling.block_m), len(self.weights))


class Params(NamedTuple):
    scheduler: TileScheduler
    factors: Factors
    epilogue: EpilogueDescs


def launch(
    name: str, p: Params, epilogue: Epilogue, results: Sequence[TensorDesc], staging: Staging, sms: int
) -> list[Array]:
    """Runs `epilogue` on the product of the tokens with each weight."""
    tiling = p.scheduler.tiling
    grid = tiling.grid(p.scheduler.limit, sms)

    def consume(warpgroup: Array, p: Params, results: Sequence[TensorDesc], smem: Scratch) -> None:
        tile = functools.partial(EpilogueTile, epilogue, p.epilogue, results, smem[1], warpgroup)
        for_each_tile(p.scheduler, grid, functools.partial(_compute, warpgroup, p, *smem[0], tile))

    written = warp_specialized.launch(
        name,
        lambda p, smem: _produce(grid, p, smem[0][0]),
        consume,
        *(p, results, (p.factors.scratch(tiling), staging)),
        consumers=CONSUMERS,
        registers=REGISTERS,
        grid=grid,
        cluster=tiling.cluster_size,
        # Layout inference would tile a float32 staging buffer, which TMA could then not clip.
        lowering_semantics=plgpu.LoweringSemantics.Lane,
    )
    return [result.array[..., : p.scheduler.shape[2]] for result in written]


def _produce(grid: int, p: Params, pipeline: Pipeline) -> None:
    (x, x_scale, weights), depth = p.factors, p.factors.x.tile_shape[1]

    def blocks(desc: TensorDesc, corner: Callable[[WorkTile, Array], tuple[Any, Any]]) -> Any:
        return desc.blocks(
            lambda tile, k: (*unravel(tile.batch, desc.shape[:-2]), *corner(tile, k)), elements=True
        )

    sources = [blocks(x, lambda tile, k: (tile.row, k))]
    sources += [blocks(w.values, lambda tile, k: (k, tile.column)) for w in weights]
    sources += [blocks(x_scale, lambda tile, k: (divide(k, depth)[0], tile.row))] if x_scale else []
    multicast = [CLUSTER_AXIS if p.scheduler.tiling.multicasts else None, *[None] * (len(sources) - 1)]

    def load_tile(tile: WorkTile, done: Progress) -> None:
        @pl.loop(jnp.int32(0), tile.steps)
        def _(step: Array) -> None:
            pipeline.load(done.steps + step, sources, tile, tile.k + step * depth, multicast=multicast)

    pipeline.drain(for_each_tile(p.scheduler, grid, load_tile).steps)


def _compute(
    consumer: Array,
    p: Params,
    pipeline: Pipeline,
    inbox: Inbox | None,
    epilogue_tile: Callable[..., EpilogueTile],
    tile: WorkTile,
    done: Progress,
) -> None:
    (x, x_scale, weights), (tokens, depth) = p.factors, p.factors.x.tile_shape
    shape, steps, by_step = (CHANNELS, tokens), jnp.int32(tile.steps), weights[0].scaled == "step"
    corner, layout = (tile.out, tile.row, tile.column + CHANNELS * consumer), weights[0].fragments.layout
    epilogue = epilogue_tile(corner, shape[::-1], tile.owned_rows, tile.batch, layout)
    scales, accumulators = [w.scales(tile, consumer) for w in weights], [accumulator(tokens)] * len(weights)

    def multiply(step: Array, loaded: Sequence[Any], *sums: Accumulator) -> Array | None:
        """Adds a step to the sums. Returns the tokens' scales, if they have any."""
        right, *tiles = pipeline.wait(done.steps + step)
        of_tokens = load(tiles[-1].at[:tokens], COLUMN) if x_scale else None
        for w, own, values, stored, total in zip(weights, scales, loaded, tiles, sums):
            if x_scale:
                left = w.fragments.float8(stored, consumer)
            else:
                left = w.fragments.widened(stored, consumer, x.dtype)
            plgpu.wgmma(
                total, own.applied(values, left) if w.scaled == "weights" else left, right.transpose((1, 0))
            )
        plgpu.wgmma_wait(0)  # The next fragment takes this one's registers.
        pipeline.release(done.steps + step)
        return of_tokens

    def ahead(step: Array, loaded: Sequence[Any]) -> list[Any]:
        """Starts loading the next step's scales."""
        k = tile.k + (step + 1) * depth
        return [old if w.scaled == "total" else own.load(k) for w, own, old in zip(weights, scales, loaded)]

    def promoting_step(step: Array, carry: Any) -> Any:
        """Scales the step's own sum, and adds it to the total in float32."""
        (totals, loaded), following = carry, ahead(step, carry[1])

        def scaled(*sums: Accumulator) -> list[Array]:
            of_tokens = multiply(step, loaded, *sums)
            factors = [own.of_sums(values, shape) for own, values in zip(scales, loaded)]
            factors = factors if of_tokens is None else [f * along_columns(of_tokens, shape) for f in factors]
            return [total + wait_for(part) * f for total, part, f in zip(totals, sums, factors)]

        return pl.run_scoped(scaled, *accumulators), following

    def accumulating(first: Sequence[Any], *sums: Accumulator) -> list[Array]:
        def one(step: Array, loaded: Sequence[Any]) -> list[Any]:
            following = ahead(step, loaded)
            multiply(step, loaded, *sums)
            return following

        lax.fori_loop(jnp.int32(0), steps, one, first)
        # A tile of no steps holds zeros, whatever the scales.
        live = jnp.broadcast_to(steps > 0, (THREADS,))
        factor = lambda own, values: own.of_sums([jnp.where(live, v, 0) for v in values], shape)
        return [
            wait_for(total) * factor(own, values) if w.scaled == "total" else wait_for(total)
            for w, own, values, total in zip(weights, scales, first, sums)
        ]

    def mainloop() -> list[Array]:
        first = [own.load(jnp.int32(tile.k)) for own in scales]
        if not by_step:
            return pl.run_scoped(functools.partial(accumulating, first), *accumulators)
        zeros = [plgpu.layout_cast(jnp.zeros(shape, jnp.float32), TILE) for _ in weights]
        return lax.fori_loop(jnp.int32(0), steps, promoting_step, (zeros, first))[0]

    transposed = lambda products: [w.fragments.transposed(x) for w, x in zip(weights, products)]
    complete_tile(inbox, epilogue, mainloop, transposed)
