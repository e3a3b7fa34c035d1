"""The quantized GEMM's configs, and its launch from a `Product` whose right operands are `Quantized`."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import cdiv

from pallas_spec.descriptors.quantized import FORMATS, Quantized
from pallas_spec.descriptors.shared_memory import smem_bytes
from pallas_spec.descriptors.tensor import TILE_ROWS, TensorDesc, round_up
from pallas_spec.descriptors.view import View, view
from pallas_spec.kernels.common.cost import TF32_PRECISIONS, memoized, smooth_max
from pallas_spec.kernels.gemm.mosaic_sm90 import launch
from pallas_spec.kernels.gemm.mosaic_sm90.epilogue import EpilogueDescs, Staging, result_descs
from pallas_spec.kernels.gemm.mosaic_sm90.heuristics import SKINNY_ROWS, ProductHeuristics
from pallas_spec.kernels.gemm.mosaic_sm90.scheduler import (
    Dense,
    RaggedRows,
    Tiling,
    cluster_splits,
    resident_clusters,
)
from pallas_spec.kernels.gemm.mosaic_sm90.split_k import exchange_seconds
from pallas_spec.kernels.gemm.operands import float8_depth
from pallas_spec.kernels.gemm.problem import Epilogue, Product
from pallas_spec.kernels.gemm.quantized_sm90 import kernel
from pallas_spec.kernels.gemm.quantized_sm90.fragments import CHANNELS
from pallas_spec.kernels.gemm.quantized_sm90.weights import BLOCK_N, CONSUMERS, Scaled, Weight, tile_desc
from pallas_spec.notes import before_kernel, copied
from pallas_spec.op import Config, Kernel
from pallas_spec.sizes import needs_int64

DEPTH = 128  # Of a step.
FREE_REGISTERS = 200  # Of a consumer's 232, for its sums, fragments and scales.
_BAND = 2048
_SCALE_BOX = 32  # Of the tokens' scales. TMA writes to multiples of 128 bytes.

# From the instructions of a step, in SM cycles. None is fitted to timings.
_WIDENING = 4.5  # For each register of a fragment.
_STEP_LATENCY = 160  # The barrier, the loads from shared memory and the last wgmma.
_LEAST_WGMMA = 16
_L2_SHARE, _DRAM_SHARE = 0.6, 0.88


def quantized_kernel(describe: Callable[..., Product]) -> Kernel:
    return QuantizedHeuristics.kernel("quantized_sm90", describe)


def _tiling(config: Config) -> Tiling:
    return Tiling(block_n=BLOCK_N, consumers="columns", band=_BAND, **config)


def _factors(product: Product, block_m: int) -> kernel.Factors:
    x, *weights = _term(product)
    float8 = isinstance(x, Quantized)
    depth = float8_depth(x, *weights) if float8 else DEPTH
    whole_steps = all(w.block[-2] % depth == 0 or w.block[-2] == w.shape[-2] for w in weights)
    # A step's own sum takes as many registers again as the total.
    by_step = whole_steps and any(w.scale.shape[-2] > 1 for w in weights) and block_m * len(weights) <= 128

    def scaled(w: Quantized) -> Scaled:
        return "step" if float8 or by_step else "total" if w.scale.shape[-2] == 1 else "weights"

    values = x.values if float8 else x
    tiles = lambda x: TensorDesc(x, (*[None] * (x.ndim - 2), block_m, depth), "wgmma", masked=(-2,))
    if tiles(values).transposed:
        values = copied(values, "its contraction is not contiguous")
    batched = lambda x: x if product.ragged else x.broadcast_to((*product.batch, *x.shape[-2:]))
    x_scale = None
    if float8:
        scale = batched(_token_scales(x, depth))
        x_scale = TensorDesc(scale, (*[None] * (scale.ndim - 1), max(block_m, _SCALE_BOX)), "tma")
    weights = [Quantized.unchecked(batched(w.values), w.scale) for w in weights]
    return kernel.Factors(
        tiles(batched(values)).addressable(), x_scale, [Weight.of(w, depth, scaled(w)) for w in weights]
    )


def _term(product: Product) -> Sequence[Any]:
    (term,) = product.terms
    return term


def _token_scales(x: Quantized, depth: int) -> View:
    """Returns float32 [..., steps, m], so that one copy brings a tile's scales for a step."""
    (*batch, m), steps = x.shape[:-1], cdiv(x.shape[-1], depth)

    def arranged(scale: View) -> Array:
        rows = scale.materialize().astype(jnp.float32).mT
        rows = jnp.repeat(rows, steps // rows.shape[-2], axis=-2)
        return jnp.pad(jnp.broadcast_to(rows, (*batch, steps, m)), [(0, 0)] * (x.ndim - 1) + [(0, -m % 4)])

    if isinstance(x.scale.base, jax.ShapeDtypeStruct):
        return view(jax.ShapeDtypeStruct((*batch, steps, round_up(m, 4)), jnp.float32))
    reason = f"copy of the scales {list(x.scale.shape)}, because a tile of tokens reads them side by side"
    return view(before_kernel(reason, arranged)(x.scale))


class QuantizedHeuristics(ProductHeuristics):
    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """The number of matrices or groups, m, k and n."""
        x, w, *_ = _term(self.product)
        return math.prod(self.product.batch), *x.shape[-2:], w.shape[-1]

    @property
    def _weights(self) -> Sequence[Quantized]:
        return _term(self.product)[1:]

    def space(self) -> dict[str, tuple[Any, ...]]:
        batch, m, k, n = self.shape
        sizes, splits = [size for size in (8, 16, 32, 64, 128, 256) if size < max(2 * m, 16)], {1}
        if not self.product.ragged:
            tiles = batch * cdiv(m, min(sizes[-1], 128)) * cdiv(n, BLOCK_N)
            most = min(self.problem.device.sms // tiles, cdiv(k, DEPTH) // 2)
            splits |= {max(most // 2, 1), max(most, 1)}
            splits |= {cluster_splits(tiles, most, self.problem.device.sms)} if m <= SKINNY_ROWS else set()
        return {
            "block_m": tuple(sizes),
            "stages": (2, 3, 4, 6, 8, 12),
            "cluster": ("none", "columns") if m > SKINNY_ROWS else ("none", *["splits"] * (len(splits) > 1)),
            "splits": tuple(sorted(splits)),
        }

    def unsupported(self) -> str | None:
        x, precision = _term(self.product)[0], self.problem.options["precision"]
        if not all(isinstance(w, Quantized) and w.values.dtype in FORMATS for w in self._weights):
            return "it takes weights that are all quantized"
        if isinstance(x, Quantized) and precision not in (None, *TF32_PRECISIONS):
            return f"the float8 tensor cores keep fewer bits than the precision {precision!r} asks for"
        if isinstance(x, View) and x.dtype.itemsize > 2:
            return "it widens weights to bfloat16 or float16, and the activations are float32"
        if any(needs_int64(w.scale.base.size) for w in self._weights):
            return "it addresses scales in 32 bits"
        if len({(w.values.transposed, w.values.bits) for w in self._factors(8).weights}) > 1:
            return "its two weights need one width and one order in memory"
        return None

    def slower(self) -> str | None:
        for w in self._weights:
            if why := tile_desc(w, DEPTH).obstacle:
                return f"it would copy the weights, because {why}"
        return None

    @memoized
    def _factors(self, block_m: int) -> kernel.Factors:
        return _factors(self.product, block_m)

    def _epilogue(
        self, epilogue: Epilogue, block_m: int, partial_sums: int
    ) -> tuple[EpilogueDescs, Sequence[TensorDesc]]:
        (batch, m, _, n), rows = self.shape, min(block_m, 64)
        descs = EpilogueDescs.of(epilogue, self.product.result_shape, CHANNELS, rows)
        return descs, result_descs(epilogue, (1 if self.product.ragged else partial_sums * batch, m, n), rows)

    @memoized
    def _staging_depth(self, tiling: Tiling) -> int:
        """How many of the epilogue's chunks fit beside the pipeline, per consumer, up to two."""
        epilogue = launch.fused_epilogue(self.product, tiling.partial_sums > 1, self.product.epilogue)
        descs = self._epilogue(epilogue, tiling.block_m, tiling.partial_sums)
        free = self.problem.device.smem_bytes - smem_bytes(self._factors(tiling.block_m).scratch(tiling))
        fits = lambda depth: smem_bytes(Staging.scratch(*descs, depth)) <= free
        return sum(map(fits, (1, 2)[: cdiv(tiling.block_m, 64)]))

    def blocks(self, config: Config) -> Mapping[str, TensorDesc]:
        x, _, (w, *_) = self._factors(config.block_m)
        return {"A": x, "B": w.values, "C": self._epilogue(self.product.epilogue, config.block_m, 1)[1][0]}

    def illegal(self, config: Config) -> str | None:
        (x, x_scale, weights), sums = self._factors(config.block_m), config.block_m // 2
        registers = sum(sums * (1 + (w.scaled == "step")) + x.tile_shape[1] * x.bits // 64 for w in weights)
        registers += sum(2 * w.loads for w in weights) + (sums // 2 if x_scale else 0)
        if registers > FREE_REGISTERS and config.block_m > 8:
            return f"its sums, fragments and scales take {registers} registers, and {FREE_REGISTERS} are free"
        if why := _tiling(config).illegal_cluster(self.problem.device.sms):
            return why
        if not self._staging_depth(_tiling(config)):
            return f"{config.stages} stages and the epilogue exceed the shared memory"
        return None

    def cost(self, config: Config) -> float:
        """Estimated seconds: waves of tiles against the weights' way from DRAM, plus split-K's reduction."""
        (batch, m, k, n), device, factors = self.shape, self.problem.device, self._factors(config.block_m)
        x, weights, tiling = factors.x, factors.weights, _tiling(config)
        sharers = 1 + tiling.multicasts
        strips, matrices = batch * cdiv(m, config.block_m), batch
        if self.product.ragged:  # A group starts up to 7 rows into its first strip, and half fills its last.
            matrices = min(batch, m)
            strips = math.ceil(m / config.block_m + matrices * (0.5 + 4 / config.block_m))
        tiles = strips * cdiv(n, sharers * BLOCK_N) * tiling.partial_sums
        steps = cdiv(cdiv(k, x.tile_shape[1]), config.splits)

        # The consumers widen side by side, and take turns on the tensor cores.
        wgmma = max(2 * CHANNELS * config.block_m * 16 / device.tensor_rate, _LEAST_WGMMA)
        tensor = len(weights) * x.tile_shape[1] * x.bits // 256 * wgmma
        widening = sum(self._widening(w, config.block_m) for w in weights)
        stage = sum(desc.block_bytes for desc in factors.streamed)
        loading = (stage - x.block_bytes * (1 - 1 / sharers)) / (_L2_SHARE * device.l2_rate)
        # The consumers are half a step apart, and so hold a stage for a step and a half.
        waiting = device.load_cycles * (1 + sharers / 4) / (config.stages - 1.5)
        step = smooth_max(CONSUMERS * tensor, widening + tensor + _STEP_LATENCY, loading, waiting)
        waves = cdiv(tiles, resident_clusters(tiling.cluster_size, device.sms))
        cycles = waves * (steps * step + 400 + 8 * config.block_m) + device.load_cycles

        results = len(weights) * m * n * (1 if self.product.ragged else batch)
        moved = matrices * sum(k * n * w.values.bits / 8 for w in weights) + 2 * results
        seconds = smooth_max(cycles / device.clock, moved / (_DRAM_SHARE * device.bandwidth))
        seconds += exchange_seconds(tiling, len(weights), device)
        if tiling.partial_sums > 1:
            seconds += device.launch_seconds + 4 * config.splits * results / device.bandwidth
        return seconds + device.launch_seconds * (1.25 if tiling.cluster == "none" else 1.5)

    def _widening(self, w: Weight, block_m: int) -> float:
        registers = 0 if self._factors(block_m).x_scale else DEPTH // 4
        scaling = {"total": 0, "step": block_m // 2, "weights": 2 * registers}[w.scaled]
        return _WIDENING * registers + scaling + 6 * w.loads

    def run(self, config: Config, product: Product, checks: list[Array]) -> list[Array]:
        (batch, m, k, n), factors, tiling = self.shape, _factors(product, config.block_m), _tiling(config)
        depth, problem = factors.x.tile_shape[1], self.problem

        def start(sizes: Array | None, epilogue: Epilogue) -> list[Array]:
            scheduler: Any = Dense(batch, m, k, n, depth, tiling, None)
            if sizes is not None:
                scheduler = RaggedRows.of(sizes, m, cdiv(k, depth), n, TILE_ROWS, tiling)
            descs, results = self._epilogue(epilogue, config.block_m, tiling.partial_sums)
            staging = Staging.scratch(descs, results, self._staging_depth(tiling))
            operands = kernel.Params(scheduler, factors, descs)
            return kernel.launch(problem.op.name, operands, epilogue, results, staging, problem.device.sms)

        return launch.completed(product, tiling, checks, start)
