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
from pallas_spec.kernels.flash.mosaic_sm90.tiles import width_of
from pallas_spec.kernels.flash.operands import MAX_HEAD_SIZE
from pallas_spec.op import Config, Heuristics, Kernel

# Fitted to timings on an H100.
_CLOCK_SHARE, _DRAM_SHARE = 0.93, 0.9
_COPY_LOADS = 0.86  # A copy's latency, in loads.
_START_LOADS = 4.29  # A length, a page number, the first copy, and the store at the end.


class Decoding(Heuristics):
    """For an op with the operands q, k and v, and a `table` if its KV cache is paged."""

    @property
    def paged(self) -> bool:
        return "table" in self.problem.operands._fields

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        x = self.problem.operands
        return x.k.shape[1] * (x.table.shape[1] if self.paged else 1)

    def space(self) -> dict[str, tuple[int, ...]]:
        return {"block_k": (64, 128), "stages": (2, 3, 4), "splits": split_kv.useful_splits(self.capacity)}

    def unsupported(self) -> str | None:
        x = self.problem.operands
        if x.q.dtype == jnp.float32:
            return "the tensor cores take float32 values only transposed"
        if max(x.q.shape[3], x.v.shape[3]) > MAX_HEAD_SIZE:
            return f"its heads have at most {MAX_HEAD_SIZE} elements"
        if self.paged and x.k.shape[1] % TILE_ROWS:
            return f"its pages are a multiple of {TILE_ROWS} tokens"
        return None

    def slower(self) -> str | None:
        for x in (self.problem.operands.k, self.problem.operands.v) if self.paged else ():
            desc = TensorDesc(x, (None, TILE_ROWS, None, width_of(x)), "wgmma")
            if desc.obstacle or desc.transposed:
                return f"it would copy every page, as {desc.obstacle or 'a head is not contiguous'}"
        return None

    @memoized
    def _descs(self, block_k: int, splits: int) -> tuple[tuple[TensorDesc, ...], decode.Results]:
        x = self.problem.operands
        return decode.describe(x.q, x.k, x.v, block_k, splits, self.paged)

    def blocks(self, config: Config) -> Mapping[str, TensorDesc]:
        inputs, results = self._descs(config.block_k, config.splits)
        return dict(zip("QKVO", (*inputs, results.out)))

    @memoized
    def _scratch(self, block_k: int, stages: int) -> object:
        """The larger of the two allocations, which the kernel makes one after the other."""
        (q, k, v), results = self._descs(block_k, 1)
        return max(decode.Scratch.of(q, k, v, block_k, stages), decode.staging(results.out), key=smem_bytes)

    def _registers(self, config: Config) -> int:
        return width_of(self.problem.operands.v) // 2 + config.block_k * 3 // 4 + 56

    def illegal(self, config: Config) -> str | None:
        if self._registers(config) > 255:
            return "the scores and the output do not fit in registers"
        return smem_overflow(self._scratch(config.block_k, config.stages), self.problem.device)

    def cost(self, config: Config) -> float:
        """Lengths are unknown, so one sequence is taken to be full and the others to be half full."""
        device, ((q, k, v), results) = self.problem.device, self._descs(config.block_k, config.splits)
        batch, kv_heads, row_tiles, _ = q.grid
        blocks, pieces = math.ceil(self.capacity / config.block_k), config.block_k // k.tile_shape[0]
        longest = max(math.ceil(blocks / config.splits), min(split_kv.LEAST_KEYS // config.block_k, blocks))
        steps = kv_heads * row_tiles * blocks * (batch + 1) / 2
        thread_blocks = batch * kv_heads * row_tiles * config.splits
        scratch = smem_bytes(self._scratch(config.block_k, config.stages))
        at_once = min(thread_blocks, device.sms * resident(device, scratch, 4, self._registers(config)))

        step_bytes = pieces * (k.block_bytes + v.block_bytes)
        width = k.tile_shape[1] + v.tile_shape[1]
        tensor = 2 * WARPGROUP_ROWS * config.block_k * width / device.tensor_rate
        computing = (tensor + 6 * config.block_k + 100 * pieces + 250) / (_CLOCK_SHARE * device.clock)
        step = max(computing, (computing + _COPY_LOADS * device.load_seconds) / config.stages)
        streaming = steps * step_bytes / (_DRAM_SHARE * device.bandwidth)
        issuing = (steps * step + thread_blocks * _START_LOADS * device.load_seconds) / at_once
        # Whichever thread block comes last runs almost alone, unless all start together and are equal.
        tail = 0 if batch == 1 and thread_blocks == at_once else 0.25 * longest * step
        combining = 2 * results.out.view.nbytes / device.bandwidth
        return max(smooth_max(streaming, issuing), longest * step) + tail + combining


kernel = functools.partial(
    Kernel.of, backend="mosaic", name="split_kv_sm90", architectures=(9,), poisons=True
)
