"""The configs of the Hopper attention kernels: which are legal, and how they rank.

The cost models count a step's cycles on the tensor cores, in shared memory and in the softmax. They only
rank configs. Their factors are fitted to timings on an H100.
"""

import abc
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from pallas_spec.descriptors.shared_memory import smem_overflow
from pallas_spec.descriptors.tensor import TensorDesc
from pallas_spec.kernels.common.cost import memoized
from pallas_spec.kernels.common.layouts import WARPGROUP_ROWS
from pallas_spec.kernels.flash.mosaic_sm90 import backward, backward_kernel, forward, tiles
from pallas_spec.kernels.flash.mosaic_sm90.backward_kernel import BackwardPass, Output, dq_width
from pallas_spec.kernels.flash.operands import MAX_HEAD_SIZE, TYPICAL_SPAN, Operands, Pattern
from pallas_spec.op import Config, Heuristics, Kernel

SPARE_REGISTERS = 32  # Beside the tiles: addresses, counters and row statistics.
SCORE_RATE = 12  # Scores that an SM's softmax takes in a cycle.
L2_SHARE = 0.5  # Of its peak rate.
STEP_CYCLES, TILE_CYCLES, BLOCK_START_CYCLES = 100, 1500, 3000


class _Attention(Heuristics):
    @functools.cached_property
    def x(self) -> Operands:
        return Operands(*self.problem.operands)

    @property
    def widths(self) -> tuple[int, int]:
        """Of Q and K, and of V."""
        return tiles.width_of(self.x.q), tiles.width_of(self.x.v)

    @property
    def pattern(self) -> Pattern:
        return self.problem.options["pattern"]

    @property
    def local(self) -> bool:
        """Whether a query sees only keys near it."""
        return self.pattern.window or self.x.q_ids is not None

    def unsupported(self) -> str | None:
        if self.x.q.dtype == jnp.float32:
            return "it takes bfloat16 and float16, as wgmma cannot transpose float32 values"
        if max(self.widths) > MAX_HEAD_SIZE:
            return f"its heads have at most {MAX_HEAD_SIZE} elements"
        return None

    def _steps(self, columns: int, tile_rows: int, block: int) -> float:
        """The steps of a typical tile."""
        everything = math.ceil(columns / block)
        if self.local:
            return min((TYPICAL_SPAN + tile_rows + block / 2) / block, everything)
        if self.pattern.triangular:
            return min((columns + max(tile_rows, block)) / 2 / block, everything)
        return everything

    def _seconds(self, tiles: int, tile_cycles: float) -> float:
        """Uneven tiles fill the last wave, but the longest still takes twice the mean."""
        waves = tiles / self.problem.device.sms
        waves = max(waves + 0.25, 2) if self.pattern.triangular or self.local else math.ceil(waves)
        return waves * tile_cycles / self.problem.device.clock


def _register_overflow(consumers: int, registers: float) -> str | None:
    if registers + SPARE_REGISTERS > (limit := tiles.REGISTERS[consumers].consumer):
        return f"its tiles take {registers:.0f} of a thread's {limit} registers"
    return None


def _band_cost(band: int, share: int, wanted: int) -> float:
    """Bands should be just wide enough for `wanted` thread blocks to stream the same data."""
    return 1 + 0.01 * abs(math.log2(band * min(share, wanted) / wanted))


class Forward(_Attention):
    def space(self) -> Mapping[str, Sequence[Any]]:
        return {
            "block_q": (64, 128, 192),
            "block_k": (64, 128, 192),
            "stages": (2, 3, 4),
            "q_stages": (1, 2),
            "take_turns": (True, False),
            "persistent": (True, False),
            "band": (1, 2, 4, 8),
        }

    @memoized
    def _descs(self, block_q: int, block_k: int) -> tuple[forward.Inputs, forward.Results]:
        return forward.Inputs.describe(self.x, block_q, block_k), forward.Results.describe(self.x, block_q)

    def blocks(self, config: Config) -> Mapping[str, TensorDesc]:
        x, results = self._descs(config.block_q, config.block_k)
        return {"Q": x.q, "K": x.k, "V": x.v, **dict(zip(["bias"], x.bias)), "O": results.out}

    @memoized
    def _smem_overflow(self, block_q: int, block_k: int, *depths: Any) -> str | None:
        return smem_overflow(forward.Scratch.of(*self._descs(block_q, block_k), *depths), self.problem.device)

    def illegal(self, config: Config) -> str | None:
        consumers = config.block_q // WARPGROUP_ROWS
        if config.take_turns and consumers == 1:
            return "one warpgroup has no other to take turns with"
        if config.q_stages > 1 and not config.persistent:
            return "only a persistent block has a next tile of queries to load"
        per_score = 1.5 + 0.5 * sum(map(bool, (self.x.bias, self.problem.options["soft_cap"], self.x.seeds)))
        return _register_overflow(
            consumers, (self.widths[1] + config.block_k * per_score) / 2
        ) or self._smem_overflow(
            config.block_q, config.block_k, config.stages, config.q_stages, config.take_turns
        )

    def cost(self, config: Config) -> float:
        (batch, _, heads, _), device = self.x.q.shape, self.problem.device
        rows, block, both = config.block_q, config.block_k, sum(self.widths)
        x, consumers = self._descs(rows, block)[0], rows // WARPGROUP_ROWS
        streamed = x.k.block_bytes + x.v.block_bytes
        tensor = 2 * rows * block * both / device.tensor_rate
        softmax = rows * (block + self.widths[1] / 8) / SCORE_RATE
        smem = ((consumers + 1) * streamed + x.q.block_bytes) / device.smem_rate
        step = max(tensor, softmax, smem, streamed / (L2_SHARE * device.l2_rate))
        # Ping-pong pays only where the wgmmas are the longer part. Otherwise it makes a warpgroup wait.
        exposed = 0.5 if consumers == 1 else 0.15 if config.take_turns == (both > 128) else 0.18
        step += min(tensor, softmax) * exposed + STEP_CYCLES
        step *= 1.02 if config.stages * block < 256 else 1
        step *= 0.95 if consumers == 3 and both <= 128 else 1  # A third hides more of a long softmax.
        step *= 1.25 if block > 128 else 1  # Not timed, so it is left to the tuner unless it saves padding.
        tile = self._steps(self.x.k.shape[1], rows, block) * step
        tile += TILE_CYCLES * (1.2 if config.q_stages == 1 else 1)
        tile += 0 if config.persistent else BLOCK_START_CYCLES
        return self._seconds(batch * heads * x.q.grid[1], tile) * _band_cost(config.band, self.x.group, 8)


class _Passes(_Attention, abc.ABC):
    """A kernel that is made of backward passes."""

    @abc.abstractmethod
    def passes(self, config: Config) -> Sequence[BackwardPass]: ...

    @memoized
    def _descs(self, plan: BackwardPass) -> tuple[backward_kernel.Inputs, backward_kernel.Results]:
        return backward.describe(self.x, plan)

    def blocks(self, config: Config) -> Mapping[str, TensorDesc]:
        plan = self.passes(config)[0]
        x, results = self._descs(plan)
        names = ("K", "V", "Q", "dO") if plan.by_key else ("Q", "dO", "K", "V")
        descs = (*x.resident, *x.streamed, *results)
        named = zip((*names, f"d{names[0]}", "dV", "dQ", "dbias", "sums"), descs)
        return {name: desc for name, desc in named if desc is not None}

    def illegal(self, config: Config) -> str | None:
        return next(filter(None, map(self._overflow, self.passes(config))), None)

    @memoized
    def _overflow(self, plan: BackwardPass) -> str | None:
        x, results = self._descs(plan)
        widths = dict(zip((Output.DQ_OR_DK, Output.DV), self.widths))
        held = max(sum(width for output, width in widths.items() if output in role) for role in plan.roles)
        scores = plan.block_columns
        if Output.DQ_ATOMIC in plan.outputs:  # It takes 64 columns at a time, and dQ takes their registers.
            width, scores = dq_width(x.resident[0], plan.block_columns), WARPGROUP_ROWS
            if plan.block_columns == WARPGROUP_ROWS and width == self.widths[0]:
                return "dq is too narrow to split between two warpgroups: use block_q=128"
            held += max(width - WARPGROUP_ROWS, 0)
        scratch = backward_kernel.Scratch.of(plan, x, results)
        registers = held / 2 + scores * 1.125
        return _register_overflow(plan.consumers, registers) or smem_overflow(scratch, self.problem.device)

    def _pass_seconds(self, plan: BackwardPass, extra: int = 0) -> float:
        """`extra` is cycles for each work tile."""
        device, x, rows, block = self.problem.device, self._descs(plan)[0], plan.tile_rows, plan.block_columns
        width, v_width = self.widths
        products = {Output.DQ_OR_DK: width, Output.DV: v_width, Output.DQ_ATOMIC: width}
        depth = width + v_width + sum(n for output, n in products.items() if output in plan.outputs)
        tensor, softmax = 2 * rows * block * depth / device.tensor_rate, rows * block / SCORE_RATE
        tiles = sum(desc.block_bytes for desc in (*x.resident, *x.streamed))
        smem = (rows // WARPGROUP_ROWS * block * depth * x.streamed[0].bits / 8 + tiles) / device.smem_rate
        step = max(tensor, smem) + softmax * WARPGROUP_ROWS / rows * (1 if rows > WARPGROUP_ROWS else 1.5)
        steps = plan.fan * self._steps(x.streamed[0].shape[1], rows, block)
        return self._seconds(self._work_tiles(plan), steps * (step + 2 * STEP_CYCLES) + TILE_CYCLES + extra)

    def _work_tiles(self, plan: BackwardPass) -> int:
        return self.x.q.shape[0] * self.x.q.shape[2] // plan.fan * self._descs(plan)[0].resident[0].grid[1]


class Backward(_Passes):
    def space(self) -> Mapping[str, Sequence[Any]]:
        two_passes = self.problem.options["deterministic"] or backward.is_wide(self.x)
        return {
            "one_pass": (False,) if two_passes else (True, False),
            "block_k": (64, 128),
            "block_q": (64, 128),
            "stages": (1, 2, 3),
            "splits": tuple(n for n in range(1, self.x.group + 1) if self.x.group % n == 0),
            "persistent": (False, True),
            "band": (4, 8, 16),
            "dq_block_q": (64, 128),
            "dq_block_k": (64, 128),
        }

    def passes(self, config: Config) -> Sequence[BackwardPass]:
        return backward.gradient_passes(self.x, config, self.x.gradient_dtype(self.problem.options))

    def illegal(self, config: Config) -> str | None:
        if backward.is_wide(self.x) and config.block_k != WARPGROUP_ROWS:
            return f"with heads this wide, both warpgroups work on the same {WARPGROUP_ROWS} keys"
        if config.one_pass and (config.dq_block_q, config.dq_block_k) != (64, 64):
            return "one pass has no use for dq_block_q and dq_block_k, which stay at 64"
        if config.one_pass and config.block_k != 2 * WARPGROUP_ROWS:
            return f"one pass takes {2 * WARPGROUP_ROWS} keys at a time"
        return super().illegal(config)

    def cost(self, config: Config) -> float:
        (by_key, *by_query), device, wide = self.passes(config), self.problem.device, self.widths[0] > 64
        several_each = config.persistent and self._work_tiles(by_key) > device.sms
        seconds = self._pass_seconds(by_key, 0 if several_each else BLOCK_START_CYCLES)
        # A band's tiles share Q and dQ in the L2 cache only while they keep in step.
        if config.persistent and (self.local or (self.pattern.triangular and self.x.q.shape[1] > 2048)):
            seconds *= 1.25
        if config.one_pass and self.local and wide:
            seconds *= 1.3
        seconds += sum(map(self._pass_seconds, by_query))
        seconds *= {1: 1.5, 2: 1.02, 3: 1}[config.stages] * _band_cost(config.band, 1, 8 if wide else 4)
        partial_sums = [x for x in self._descs(by_key)[1] if x is not None and x.dtype == jnp.float32]
        return seconds + 2 * sum(x.view.nbytes for x in partial_sums) / device.bandwidth


class RowSums(_Passes):
    def space(self) -> Mapping[str, Sequence[Any]]:
        return {"block_rows": (64, 128), "block_columns": (64, 128), "stages": (1, 2)}

    def passes(self, config: Config) -> Sequence[BackwardPass]:
        return [backward.row_sums_pass(config)]

    def cost(self, config: Config) -> float:
        return self._pass_seconds(self.passes(config)[0]) * (1.5 if config.stages == 1 else 1)


class BiasBackward(RowSums):
    def passes(self, config: Config) -> Sequence[BackwardPass]:
        return [backward.bias_pass(self.x, config)]


_kernel = functools.partial(Kernel.of, backend="mosaic", name="flash_sm90", architectures=(9,))
FORWARD = _kernel(Forward, run=forward.run)
BACKWARD = _kernel(Backward, run=backward.gradients)
BIAS_BACKWARD = _kernel(BiasBackward, run=backward.bias_gradient)
ROW_SUMS = _kernel(RowSums, run=backward.row_sums)  # Its `run` takes `Operands` and delta.
