"""The configs of the split-KV decoding kernel: which are legal, and how they rank."""

import functools
import math
from collections.abc import Mapping

import jax.numpy as jnp

from pallas_spec.descriptors.shared_memory import smem_bytes, smem_overflow
from pallas_spec.descriptors.tensor import TILE_ROWS, TensorDesc
from pallas_spec.kernels.common.cost import memoized, resident, smooth_max
from pallas_spec.kernels.common.layouts import WARPGROUP_ROWS
from pallas_spec.kernels.flash import split_kv
from pallas_spec.kernels.flash.mosaic_sm90 import decode
from pallas_spec.kernels.flash.mosaic_sm90.pages import Cache
from pallas_spec.kernels.flash.mosaic_sm90.tiles import width_of
from pallas_spec.kernels.flash.operands import MAX_HEAD_SIZE
from pallas_spec.op import Config, Heuristics, Kernel
from pallas_spec.sizes import needs_int64

# Fitted to timings on an H100.
_CLOCK_SHARE, _DRAM_SHARE = 0.93, 0.9
_COPY_LOADS = 0.86  # A copy's latency, in loads.
_START_LOADS = 4.29  # A length, a page number, the first copy, and the store at the end.
_WIDENED_BYTES = 16  # By a warpgroup in a cycle, from its instructions. This one is not fitted.


class Decoding(Heuristics):
    """For an op with the operands q, k and v. One whose KV cache is paged overrides `cache`."""

    @functools.cached_property
    def cache(self) -> Cache:
        return Cache(self.problem.operands.k, self.problem.operands.v)

    def space(self) -> dict[str, tuple[int, ...]]:
        wide = max(map(width_of, self.cache[:2])) > MAX_HEAD_SIZE
        splits = split_kv.useful_splits(self.cache.capacity)
        return {"block_k": (32, 64) if wide else (64, 128), "stages": (2, 3, 4), "splits": splits}

    def unsupported(self) -> str | None:
        cache, values = self.cache, width_of(self.cache.v)
        if self.problem.operands.q.dtype == jnp.float32:
            return "the tensor cores take float32 values only transposed"
        if values > 2 * MAX_HEAD_SIZE or (values > MAX_HEAD_SIZE and values % 128):
            return f"its values have at most {MAX_HEAD_SIZE} elements, or else 384 or 512"
        if cache.table is not None and cache.k.shape[1] % TILE_ROWS:
            return f"its pages are a multiple of {TILE_ROWS} tokens"
        if cache.k.dtype.itemsize == 1 and (width_of(cache.k) % 32 or values % 32):
            return "its quantized heads are a multiple of 32 elements"
        if any(x is not None and needs_int64(x.base.size) for x in (cache.k_scale, cache.v_scale)):
            return "it addresses scales in 32 bits"
        return None

    def slower(self) -> str | None:
        for x in self.cache.copied if self.cache.table is not None else ():
            desc = TensorDesc(x, (None, TILE_ROWS, None, width_of(x)), "wgmma")
            if desc.obstacle or desc.transposed:
                return f"it would copy every page, as {desc.obstacle or 'a head is not contiguous'}"
        return None

    @memoized
    def _descs(self, block_k: int, splits: int) -> decode.Descs:
        return decode.Descs.of(self.problem.operands.q, self.cache, block_k, splits)

    def blocks(self, config: Config) -> Mapping[str, TensorDesc]:
        descs = self._descs(config.block_k, config.splits)
        return {**dict(zip("QKV", (descs.q, *descs.pages.pieces))), "O": descs.results.out}

    @memoized
    def _scratch(self, block_k: int, stages: int) -> object:
        """The larger of the two allocations, which the kernel makes one after the other."""
        descs = self._descs(block_k, 1)
        return max(descs.scratch(stages), descs.staging(), key=smem_bytes)

    def _registers(self, config: Config) -> int:
        warpgroups = self._descs(config.block_k, 1).warpgroups
        return width_of(self.cache.v) // warpgroups // 2 + config.block_k * 3 // 4 + 56

    def illegal(self, config: Config) -> str | None:
        if self._registers(config) > 255:
            return "the scores and the output do not fit in registers"
        return smem_overflow(self._scratch(config.block_k, config.stages), self.problem.device)

    def cost(self, config: Config) -> float:
        """Lengths are unknown, so one sequence is taken to be full and the others to be half full."""
        device, descs = self.problem.device, self._descs(config.block_k, config.splits)
        batch, kv_heads, row_tiles, _ = descs.q.grid
        blocks, pieces = math.ceil(self.cache.capacity / config.block_k), config.block_k // descs.pages.piece
        longest = max(math.ceil(blocks / config.splits), min(split_kv.LEAST_KEYS // config.block_k, blocks))
        steps = kv_heads * row_tiles * blocks * (batch + 1) / 2
        thread_blocks = batch * kv_heads * row_tiles * config.splits
        scratch = smem_bytes(self._scratch(config.block_k, config.stages))
        at_once = min(
            thread_blocks,
            device.sms * resident(device, scratch, 4 * descs.warpgroups, self._registers(config)),
        )

        step_bytes = sum(x.block_bytes for x in descs.buffers.stored)
        width = descs.warpgroups * width_of(self.cache.k) + width_of(self.cache.v)
        tensor = 2 * WARPGROUP_ROWS * config.block_k * width / device.tensor_rate
        widening = step_bytes / _WIDENED_BYTES / descs.warpgroups if descs.buffers.narrow else 0
        computing = (tensor + widening + 6 * config.block_k + 100 * pieces + 250) / (
            _CLOCK_SHARE * device.clock
        )
        step = max(computing, (computing + _COPY_LOADS * device.load_seconds) / config.stages)
        streaming = steps * step_bytes / (_DRAM_SHARE * device.bandwidth)
        issuing = (steps * step + thread_blocks * _START_LOADS * device.load_seconds) / at_once
        # Whichever thread block comes last runs almost alone, unless all start together and are equal.
        tail = 0 if batch == 1 and thread_blocks == at_once else 0.25 * longest * step
        combining = 2 * descs.results.out.view.nbytes / device.bandwidth
        return max(smooth_max(streaming, issuing), longest * step) + tail + combining


kernel = functools.partial(
    Kernel.of, backend="mosaic", name="split_kv_sm90", architectures=(9,), poisons=True
)
