"""The Triton attention kernels as the ops see them: their configs, which are legal, and their ranking.

The limits on registers and shared memory are fitted to what Triton and ptxas report. The cost model only
ranks configs, and its constants come from data sheets, not from measurements.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

import jax

from pallas_spec.kernels.common.cost import (
    CLOCK,
    L2_RATE,
    SMEM_RATE,
    dot_precision,
    flops_per_cycle,
    padded_width,
    reads_smem,
    resident,
)
from pallas_spec.kernels.flash.operands import MAX_HEAD_SIZE, TYPICAL_SPAN
from pallas_spec.kernels.flash.split_kv import useful_splits
from pallas_spec.kernels.flash.triton.params import fan_of
from pallas_spec.op import Config, Kernel, Problem
from pallas_spec.triton_bridge import late, on_triton

TILE_REGISTERS = 192  # Of a thread's 255, what tiles may take before ptxas spills.
TENSOR_MEMORY = 512  # Words for each row on Blackwell.
SCORE_RATE = 12  # Scores that an SM's softmax takes in a cycle.
STEP_CYCLES, LATENCY_CYCLES = 250, 1200


@dataclasses.dataclass(frozen=True)
class Pass:
    """The sizes of a problem whose first operands are q, k and v."""

    problem: Problem
    kind: Literal["forward", "backward", "bias"]
    keys: int
    seen: float  # How many of them a typical query sees.
    bias: Any = None
    masks: int = 0  # Vectors that a partial block loads: segment ids, and words of a dense mask.
    paged: bool = False

    @property
    def widths(self) -> tuple[int, int]:
        return padded_width(self.problem.operands[1].shape[3]), padded_width(
            self.problem.operands[2].shape[3]
        )

    def space(self) -> dict[str, tuple[int, ...]]:
        # A page's address takes a stage of its own, and Triton shares out the stages evenly.
        stages = (1,) if self.kind == "bias" else (3, 5, 7) if self.paged else (2, 3, 4)
        blocks = (16, 32, 64, 128)
        space = {"block_rows": blocks, "block_columns": blocks, "num_warps": (4, 8), "num_stages": stages}
        if self.kind != "forward":
            return space
        return {**space, "splits": useful_splits(self.keys) if self.bias is None else (1,)}

    def unsupported(self) -> str | None:
        return (
            f"its heads have at most {MAX_HEAD_SIZE} elements" if max(self.widths) > MAX_HEAD_SIZE else None
        )

    def slower(self) -> str | None:
        if dot_precision(self.problem.operands[0].dtype, jax.config.jax_default_matmul_precision) == "ieee":
            return "float32 at this matmul precision cannot use the tensor cores"
        return None

    def illegal(self, config: Config) -> str | None:
        if (needed := self.smem_bytes(config)) > (limit := self.problem.device.smem_bytes):
            return f"it needs {needed} bytes of shared memory, and the GPU has {limit}"
        if (needed := self.registers(config)) > TILE_REGISTERS + 64:
            return f"its tiles take {needed} registers of each thread"
        if self._blackwell and self._direct(config) and self._tensor_memory(config) > TENSOR_MEMORY:
            return "its tiles do not fit in tensor memory"
        return None

    @property
    def _blackwell(self) -> bool:
        return self.problem.device.capability[0] == 10

    def _tensor_memory(self, config: Config) -> int:
        """Words for each row. Beside the sums, Triton may put the left operands there."""
        return self._sums(config) + self._held_bytes(1) // 4 + config.block_columns * (self.kind == "forward")

    def _direct(self, config: Config) -> bool:
        return reads_smem(self.problem.device, config.block_rows)

    def _sums(self, config: Config) -> int:
        """float32 values for each row."""
        width, v_width = self.widths
        kept = {"forward": v_width, "backward": width + v_width, "bias": config.block_columns}[self.kind]
        return kept + config.block_columns * (1 if self.kind == "forward" else 2)

    def _ahead(self, config: Config) -> int:
        """Blocks that are loaded ahead of their use."""
        return (config.num_stages - 1) // (2 if self.paged else 1)

    def _held_bytes(self, rows: int) -> int:
        width = self.widths[0] if self.kind == "forward" else sum(self.widths)
        return rows * width * self.problem.operands[0].dtype.itemsize

    def smem_bytes(self, config: Config) -> int:
        rows, columns, itemsize = (
            config.block_rows,
            config.block_columns,
            self.problem.operands[0].dtype.itemsize,
        )
        block = columns * sum(self.widths) * itemsize + 4 * (self.masks * max(rows, columns) + 3 * columns)
        if self.bias is not None:
            block += rows * columns * self.bias.dtype.itemsize
        buffers = max(self._ahead(config) + self._direct(config), 1)
        # Weights pass through shared memory unless each warp has whole rows of both products.
        passing = rows < max(columns, *self.widths) or itemsize == 4 or self._blackwell
        weights = rows * columns * itemsize * passing * (1 if self.kind == "forward" else 2)
        if itemsize == 4 and rows < 64 and self.kind != "forward":
            weights += rows * max(self.widths) * itemsize
        return self._held_bytes(rows) + buffers * block + weights + (8192 if self._blackwell else 512)

    def registers(self, config: Config) -> int:
        rows, columns, itemsize = (
            config.block_rows,
            config.block_columns,
            self.problem.operands[0].dtype.itemsize,
        )
        extras = int(bool(self.problem.options["soft_cap"]))
        if self.bias is not None:  # If its rows are not aligned, each element has an address of its own.
            extras += 5 if self.keys * self.bias.dtype.itemsize % 16 else 1
        threads = 32 * config.num_warps
        if self._direct(config) or rows >= max(self.widths):  # Then a warp has 16 rows or more.
            threads = min(threads, 2 * rows)
        tiles = rows * (self._sums(config) + extras * columns / 2) / threads
        if self._direct(config):
            if (
                self._blackwell and self.kind != "forward"
            ):  # The sums stay in tensor memory, and scores do not.
                tiles += rows * (columns - sum(self.widths) / 2) / threads
            elif not self._blackwell:  # wgmma takes the weights from registers.
                tiles += rows * columns / threads / 2
            return math.ceil(tiles + max(self.widths) / 3 * (itemsize == 4))
        # mma.sync takes its operands from registers.
        along_rows = rows >= max(self.widths)
        operands = (
            columns * max(self.widths) / 128 if along_rows else (rows * 4 + columns) * max(self.widths) / 256
        )
        if along_rows and self.kind == "forward":
            operands += rows * self.widths[0] / threads / 4
        return math.ceil(tiles + operands * itemsize / 2)

    def cost(self, config: Config) -> float:
        (q, k, _), device = self.problem.operands[:3], self.problem.device
        rows, columns, splits = config.block_rows, config.block_columns, config.get("splits", 1)
        (batch, length, heads, _), both = q.shape, sum(self.widths)
        fan = fan_of(heads // k.shape[2])
        programs = batch * heads // fan * math.ceil(length / (rows // fan))
        edge = (min(rows // fan, length) + columns) * (self.seen < self.keys)
        steps = min((self.seen + edge) / columns, math.ceil(self.keys / columns))

        depth = both * (1 if self.kind == "forward" else 1.75)  # Of a step's products together.
        block_bytes = columns * both * q.dtype.itemsize
        tensor = 2 * rows * columns * depth / flops_per_cycle(device, rows, q.dtype)
        if self._direct(config):
            readers = max(rows // 64, config.num_warps // 4)
        else:
            readers = (
                config.num_warps if rows >= max(self.widths) else 1 + rows * config.num_warps / columns / 2
            )
        reading = (block_bytes * (1 + readers * depth / both) + self._held_bytes(rows)) / SMEM_RATE
        registers = self.registers(config)
        together = resident(device, self.smem_bytes(config), config.num_warps, registers + 63)
        softmax = rows * (columns + self.widths[1] / 6) / SCORE_RATE  # The sums are rescaled too.
        reading += block_bytes / L2_RATE / 2
        if rows < max(columns, *self.widths) and not self._direct(
            config
        ):  # The warps exchange their weights.
            softmax += STEP_CYCLES + rows * columns * q.dtype.itemsize * config.num_warps / SMEM_RATE
        step = max(tensor, reading) + min(tensor, reading) / 4 + softmax + STEP_CYCLES / together**0.5
        step *= 1 + 1 / (together * config.num_warps) + max(registers - TILE_REGISTERS, 0) / 64
        alone = max(
            step, (LATENCY_CYCLES + step) / max(self._ahead(config), 1)
        )  # With nothing to hide behind.
        start = (2 + self._ahead(config) / 4) * LATENCY_CYCLES

        busy = programs * (steps * max(step, alone / together) + splits * start / together) / device.sms
        longest = math.ceil(steps * (2 if self.seen < self.keys else 1) / splits) * alone + start
        streaming = batch * k.shape[2] * self.seen * both * q.dtype.itemsize / device.bandwidth * CLOCK
        streaming *= 1 + 0.1 * (self._ahead(config) < 2)  # Its loads pause while it computes.
        joining = 8 * q.size * splits / device.bandwidth * CLOCK + 3 * LATENCY_CYCLES if splits > 1 else 0
        return (max(busy, streaming, longest) + longest / 2 + busy / 10 + joining) / CLOCK


def kernel(run: Callable[..., Any], describe: Callable[[Problem], Pass], **fields: Any) -> Kernel:
    return on_triton(
        name="flash_triton",
        run=run,
        space=lambda problem: describe(problem).space(),
        illegal=lambda problem, config: describe(problem).illegal(config),
        cost=lambda problem, config: describe(problem).cost(config),
        unsupported=lambda problem: describe(problem).unsupported(),
        slower=lambda problem: describe(problem).slower(),
        **fields,
    )


def _dense(run: str, kind: Literal["forward", "backward", "bias"]) -> Kernel:
    def describe(problem: Problem) -> Pass:
        _, k, _, bias, mask, _, ids = problem.operands[:7]
        keys, pattern = k.shape[1], problem.options["pattern"]
        seen = keys / 2 if pattern.triangular else keys
        if pattern.window or ids is not None:
            seen = min(seen, TYPICAL_SPAN)
        return Pass(problem, kind, keys, seen, bias, (ids is not None) + 4 * (mask is not None))

    return kernel(late(f"pallas_spec.kernels.flash.triton.launch:{run}"), describe)


FORWARD = _dense("forward", "forward")
BACKWARD = _dense("backward", "backward")
BIAS_BACKWARD = _dense("bias_backward", "bias")
