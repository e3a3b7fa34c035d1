"""The configs of the split decoding kernel, and a model that ranks them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from pallas_spec.descriptors.tensor import TILE_ROWS, TensorDesc
from pallas_spec.descriptors.view import View
from pallas_spec.kernels.flash import split_kv
from pallas_spec.kernels.flash.mosaic_sm90.decode import piece_rows
from pallas_spec.kernels.flash.mosaic_sm90.scheduler import WARPGROUP_ROWS
from pallas_spec.kernels.flash.mosaic_sm90.tiles import width_of
from pallas_spec.op import Config, Kernel, Problem

MAX_HEAD = 256
_BLOCK_OVERHEAD_BYTES = 1024 + 128  # What CUDA reserves for each thread block, and our barriers.
_CLOCK = 1.7e9
_COPY_LATENCY = 0.6e-6
_START = 3.0e-6  # A length, a page number, the first copy, and the store at the end.


@dataclasses.dataclass(frozen=True)
class Decoding:
    """The sizes of a problem whose first operands are q, k and v."""

    problem: Problem
    capacity: int  # The most keys that a sequence can have.
    paged: bool

    @property
    def qkv(self) -> tuple[View, ...]:
        return self.problem.operands[:3]

    def space(self) -> dict[str, tuple[int, ...]]:
        return {"block_k": (64, 128), "stages": (2, 3, 4), "splits": split_kv.useful_splits(self.capacity)}

    def unsupported(self) -> str | None:
        q, k, v = self.qkv
        if q.dtype == jnp.float32:
            return "the tensor cores take float32 values only transposed"
        if max(q.shape[3], v.shape[3]) > MAX_HEAD:
            return f"its heads have at most {MAX_HEAD} elements"
        if self.paged and k.shape[1] % TILE_ROWS:
            return f"its pages are a multiple of {TILE_ROWS} tokens"
        return None

    def slower(self) -> str | None:
        for x in self.qkv[1:] if self.paged else ():
            desc = TensorDesc(x, (None, TILE_ROWS, None, width_of(x)), "wgmma")
            if desc.obstacle or desc.transposed:
                return f"it would copy every page, as {desc.obstacle or 'a head is not contiguous'}"
        return None

    def illegal(self, config: Config) -> str | None:
        if (needed := self._smem_bytes(config)) > self.problem.device.smem_bytes:
            return f"it needs {needed} bytes of shared memory"
        if self._registers(config) > 255:
            return "the scores and the output do not fit in registers"
        return None

    def cost(self, config: Config) -> float:
        """Lengths are unknown, so one sequence is taken to be full and the others to be half full."""
        (q, k, v), device = self.qkv, self.problem.device
        batch, rows = q.shape[0], q.shape[1] * q.shape[2] // k.shape[2]
        width = width_of(k) + width_of(v)
        jobs = k.shape[2] * math.ceil(rows / WARPGROUP_ROWS)  # For each split of a sequence.
        blocks = math.ceil(self.capacity / config.block_k)
        longest = max(math.ceil(blocks / config.splits), min(split_kv.LEAST_KEYS // config.block_k, blocks))
        steps = jobs * blocks * (batch + 1) / 2
        thread_blocks = batch * jobs * config.splits
        resident = min(
            (device.smem_bytes + 1024) // self._smem_bytes(config),
            device.registers // 128 // self._registers(config),
        )
        at_once = min(thread_blocks, device.sms * resident)

        copies = 2 * config.block_k // piece_rows(k, config.block_k, self.paged)
        tensor_cycles = config.block_k * width / 32
        computing = (tensor_cycles + 6 * config.block_k + 50 * copies + 250) / _CLOCK
        step = max(computing, (computing + _COPY_LATENCY) / config.stages)
        streaming = steps * config.block_k * width * k.dtype.itemsize / (0.9 * device.bandwidth)
        issuing = (steps * step + thread_blocks * _START) / at_once
        # Whichever thread block comes last runs almost alone, unless all start together and are equal.
        tail = 0 if batch == 1 and thread_blocks == at_once else 0.25 * longest * step
        joining = 8 * q.size // q.shape[3] * v.shape[3] * config.splits / device.bandwidth
        return max((streaming**4 + issuing**4) ** 0.25, longest * step) + tail + joining

    def _smem_bytes(self, config: Config) -> int:
        q, k, v = self.qkv
        tiles = WARPGROUP_ROWS * width_of(q) + config.stages * config.block_k * (width_of(k) + width_of(v))
        return max(tiles * q.dtype.itemsize, 4 * WARPGROUP_ROWS * width_of(v)) + _BLOCK_OVERHEAD_BYTES

    def _registers(self, config: Config) -> int:
        return width_of(self.qkv[2]) // 2 + config.block_k * 3 // 4 + 56


def kernel(
    run: Callable[..., Any],
    decoding: Callable[[Problem], Decoding],
    unsupported: Callable[[Problem], str | None] = lambda _: None,
) -> Kernel:
    return Kernel(
        backend="mosaic",
        name="split_kv_sm90",
        architectures=(9,),
        run=run,
        space=lambda problem: decoding(problem).space(),
        illegal=lambda problem, config: decoding(problem).illegal(config),
        cost=lambda problem, config: decoding(problem).cost(config),
        unsupported=lambda problem: unsupported(problem) or decoding(problem).unsupported(),
        slower=lambda problem: decoding(problem).slower(),
        poisons=True,
    )
