"""The configs of the Triton attention kernels: which are legal, and how they rank.

Triton allocates registers and shared memory itself, so both are estimates, fitted to what it and ptxas
report. The cost model only ranks configs. Its scale is fitted to published timings.
"""

import functools
import math
from collections.abc import Mapping

import jax
from jax.experimental.pallas import cdiv

from pallas_spec.descriptors.tensor import TensorDesc
from pallas_spec.descriptors.view import view
from pallas_spec.kernels.common.cost import (
    TRITON_L2_SHARE,
    dot_precision,
    flops_per_cycle,
    memoized,
    padded_width,
    reads_smem,
    resident,
)
from pallas_spec.kernels.flash.operands import MAX_HEAD_SIZE, TYPICAL_SPAN, Operands
from pallas_spec.kernels.flash.split_kv import useful_splits
from pallas_spec.kernels.flash.triton.params import MAX_PACKED_HEADS, largest_divisor, token_blocks
from pallas_spec.op import Config, Heuristics, Kernel
from pallas_spec.triton_bridge import lazy, missing

TILE_REGISTERS = 192  # Of a thread's 255, what tiles may take before ptxas spills.
TENSOR_MEMORY = 512  # Words for each row on Blackwell.
SCORE_RATE = 12  # Scores that an SM's softmax takes in a cycle.
STEP_CYCLES = 250
LATENCY_SHARE = 0.9375  # Of a load from busy DRAM.


class TritonAttention(Heuristics):
    """The forward kernel's heuristics. Subclasses change what differs for the other kernels."""

    forward, scale = True, 0.71
    stages: tuple[int, ...] = (2, 3, 4)
    stages_per_block = 1

    @functools.cached_property
    def x(self) -> Operands:
        return Operands(*self.problem.operands)

    @functools.cached_property
    def widths(self) -> tuple[int, int]:
        """The padded head sizes of Q and K, and of V."""
        return padded_width(self.x.k.shape[3]), padded_width(self.x.v.shape[3])

    def key_counts(self) -> tuple[int, float]:
        """Returns the keys of a sequence, and how many of them a typical query attends to."""
        keys, pattern = self.x.k.shape[1], self.problem.options["pattern"]
        attended = keys / 2 if pattern.triangular else keys
        return keys, min(attended, TYPICAL_SPAN) if pattern.window or self.x.q_ids is not None else attended

    def accumulators(self, config: Config) -> int:
        """Returns the float32 values for each row: O and S."""
        return self.widths[1] + config.block_columns

    def space(self) -> dict[str, tuple[int, ...]]:
        sizes = (16, 32, 64, 128)
        space = {"block_rows": sizes, "block_columns": sizes, "num_warps": (4, 8), "num_stages": self.stages}
        if self.forward:
            space["splits"] = useful_splits(self.key_counts()[0]) if self.x.bias is None else (1,)
        return space

    def blocks(self, config: Config) -> Mapping[str, TensorDesc]:
        return self._blocks(config.block_rows, config.block_columns)

    @memoized
    def _blocks(self, rows: int, columns: int) -> Mapping[str, TensorDesc]:
        x = self.x
        out = view(jax.ShapeDtypeStruct((*x.q.shape[:3], x.v.shape[3]), x.q.dtype))
        q, k, v = token_blocks(x.q, rows), token_blocks(x.k, columns), token_blocks(x.v, columns)
        blocks = {"Q": q, "K": k, "V": v, "O" if self.forward else "dO": token_blocks(out, rows)}
        if x.bias is not None:
            blocks["bias"] = TensorDesc(x.bias, (None, None, rows, columns), "direct")
        return blocks

    def _bytes(self, config: Config, *names: str) -> int:
        """Adds up the bytes of those of these blocks that the kernel has."""
        return sum(desc.block_bytes for name, desc in self.blocks(config).items() if name in names)

    def unsupported(self) -> str | None:
        too_wide = max(self.widths) > MAX_HEAD_SIZE
        return f"its heads have at most {MAX_HEAD_SIZE} elements" if too_wide else None

    def slower(self) -> str | None:
        if dot_precision(self.x.q.dtype, jax.config.jax_default_matmul_precision) == "ieee":
            return "float32 at this matmul precision cannot use the tensor cores"
        return None

    def illegal(self, config: Config) -> str | None:
        if (needed := self._smem_bytes(config)) > (limit := self.problem.device.smem_bytes):
            return f"it needs {needed} bytes of shared memory, and the GPU has {limit}"
        if (needed := self._registers(config)) > TILE_REGISTERS + 64:
            return f"its tiles take {needed} registers of each thread"
        if self._blackwell and reads_smem(self.problem.device, config.block_rows):
            # Beside the accumulators, Triton may put the left operands in tensor memory.
            words = self._bytes(config, "Q", "dO") // config.block_rows // 4
            words += config.block_columns if self.forward else 0
            if self.accumulators(config) + words > TENSOR_MEMORY:
                return "its tiles do not fit in tensor memory"
        return None

    @property
    def _blackwell(self) -> bool:
        return self.problem.device.capability[0] == 10

    def _prefetched(self, config: Config) -> int:
        """Returns how many blocks the pipeline loads ahead of their use."""
        return (config.num_stages - 1) // self.stages_per_block

    def _smem_bytes(self, config: Config) -> int:
        rows, columns, itemsize = config.block_rows, config.block_columns, self.x.q.dtype.itemsize
        # A stage also has 32-bit vectors: segment ids, words of a dense mask or dropout, and 3 statistics.
        vectors = (0 if self.x.q_ids is None else 1) + (0 if self.x.mask is None else 4)
        vectors += 0 if self.x.seeds is None else 1
        stage = self._bytes(config, "K", "V", "bias") + 4 * (vectors * max(rows, columns) + 3 * columns)
        stages = max(self._prefetched(config) + reads_smem(self.problem.device, rows), 1)
        total = self._bytes(config, "Q", "dO") + stages * stage + (8192 if self._blackwell else 512)
        # P and dS pass through shared memory unless each warp has whole rows of both matmuls.
        if rows < max(columns, *self.widths) or itemsize == 4 or self._blackwell:
            total += rows * columns * itemsize * (1 if self.forward else 2)
        if self.x.k.dtype != self.x.q.dtype:  # The widened blocks.
            total += itemsize * self._bytes(config, "K", "V")
        if itemsize == 4 and rows < 64 and not self.forward:
            total += rows * max(self.widths) * itemsize
        return total

    def _registers(self, config: Config) -> int:
        rows, columns, itemsize = config.block_rows, config.block_columns, self.x.q.dtype.itemsize
        width, from_smem = max(self.widths), reads_smem(self.problem.device, rows)
        extras = 1 if self.problem.options["soft_cap"] else 0
        if self.x.bias is not None:  # If its rows are not aligned, each element has an address of its own.
            extras += 5 if self.x.k.shape[1] * self.x.bias.dtype.itemsize % 16 else 1
        threads = 32 * config.num_warps
        if from_smem or rows >= width:  # Then a warp has 16 rows or more.
            threads = min(threads, 2 * rows)
        tiles = rows * (self.accumulators(config) + extras * columns / 2) / threads
        if from_smem:
            if not self._blackwell:  # wgmma takes P from registers.
                tiles += rows * columns / threads / 2
            elif not self.forward:  # The gradients stay in tensor memory, and S does not.
                tiles += rows * (columns - sum(self.widths) / 2) / threads
            return math.ceil(tiles + (width / 3 if itemsize == 4 else 0))
        # mma.sync takes its operands from registers.
        operands = columns * width / 128 if rows >= width else (rows * 4 + columns) * width / 256
        if rows >= width and self.forward:
            operands += rows * self.widths[0] / threads / 4
        return math.ceil(tiles + operands * itemsize / 2)

    def _step_cycles(self, config: Config, occupancy: int) -> float:
        """Estimates one step of the main loop, on an SM that runs `occupancy` programs."""
        rows, columns, warps = config.block_rows, config.block_columns, config.num_warps
        device, dtype, streamed = self.problem.device, self.x.q.dtype, self._bytes(config, "K", "V")
        matmuls = 1 if self.forward else 1.75  # As a multiple of the forward's.
        tensor = 2 * rows * columns * sum(self.widths) * matmuls / flops_per_cycle(device, rows, dtype)
        softmax = rows * (columns + self.widths[1] / 6) / SCORE_RATE  # O is rescaled too.
        if reads_smem(device, rows):
            readers: float = max(rows // 64, warps // 4)
        else:
            readers = warps if rows >= max(self.widths) else 1 + rows * warps / columns / 2
            if rows < max(columns, *self.widths):  # The warps exchange P.
                softmax += STEP_CYCLES + rows * columns * dtype.itemsize * warps / device.smem_rate
        reading = (streamed * (1 + readers * matmuls) + self._bytes(config, "Q", "dO")) / device.smem_rate
        reading += streamed / (TRITON_L2_SHARE * device.l2_rate) / 2
        step = max(tensor, reading) + min(tensor, reading) / 4 + softmax + STEP_CYCLES / occupancy**0.5
        return step * (1 + 1 / (occupancy * warps) + max(self._registers(config) - TILE_REGISTERS, 0) / 64)

    def cost(self, config: Config) -> float:
        """Estimates seconds from the SMs' work, the longest program and DRAM, plus split-KV's reduction."""
        device, (batch, length, heads, _) = self.problem.device, self.x.q.shape
        columns, splits, (keys, attended) = config.block_columns, config.get("splits", 1), self.key_counts()
        packed = largest_divisor(self.x.group, MAX_PACKED_HEADS)
        tokens = config.block_rows // packed
        programs = batch * heads // packed * cdiv(length, tokens)
        edge = min(tokens, length) + columns if attended < keys else 0
        steps = min((attended + edge) / columns, cdiv(keys, columns))

        smem, registers = self._smem_bytes(config), self._registers(config)
        occupancy = resident(device, smem, config.num_warps, registers + 63)
        step, latency = self._step_cycles(config, occupancy), LATENCY_SHARE * device.load_cycles
        prefetched = self._prefetched(config)
        alone = max(step, (latency + step) / max(prefetched, 1))  # With no other program to overlap with.
        start = (2 + prefetched / 4) * latency
        busy = programs * (steps * max(step, alone / occupancy) + splits * start / occupancy) / device.sms
        longest = math.ceil(steps * (2 if attended < keys else 1) / splits) * alone + start

        dram_rate = device.bandwidth / device.clock
        streaming = batch * self.x.k.shape[2] * attended / columns * self._bytes(config, "K", "V") / dram_rate
        if prefetched < 2:  # Its loads pause while it computes.
            streaming *= 1.1
        reduction = 8 * self.x.q.size * splits / dram_rate + 3 * latency if splits > 1 else 0
        cycles = max(busy, streaming, longest) + longest / 2 + busy / 10 + reduction
        return self.scale * cycles / device.clock


class TritonGradients(TritonAttention):
    forward, scale = False, 0.95

    def accumulators(self, config: Config) -> int:
        """Returns the float32 values for each row: dK, dV, S and dP."""
        return sum(self.widths) + 2 * config.block_columns


class TritonBiasGradient(TritonAttention):
    forward, stages = False, (1,)

    def accumulators(self, config: Config) -> int:
        """Returns the float32 values for each row: the bias's gradient, S and dP."""
        return 3 * config.block_columns


kernel = functools.partial(Kernel.of, backend="triton", name="flash_triton", missing=missing)
_LAUNCH = "pallas_spec.kernels.flash.triton.launch"
FORWARD = kernel(TritonAttention, run=lazy(f"{_LAUNCH}:forward"))
BACKWARD = kernel(TritonGradients, run=lazy(f"{_LAUNCH}:gradients"))
BIAS_BACKWARD = kernel(TritonBiasGradient, run=lazy(f"{_LAUNCH}:bias_gradient"))
