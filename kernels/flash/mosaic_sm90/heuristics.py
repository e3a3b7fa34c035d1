"""The Mosaic GPU attention kernels as the ops see them: their configs, which are legal, and their ranking.

The cost models count a step's cycles on the tensor cores, in shared memory and in the softmax. They only
rank configs. Their rates come from the H100's data sheet, and their factors from timings on one.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from pallas_spec.descriptors.tensor import round_up
from pallas_spec.kernels.common.warp_specialized import REGISTERS
from pallas_spec.kernels.flash.mosaic_sm90 import backward, backward_kernel, forward, tiles
from pallas_spec.kernels.flash.mosaic_sm90.backward_step import POOL_STAGING_BYTES, pool_share
from pallas_spec.kernels.flash.mosaic_sm90.scheduler import WARPGROUP_ROWS
from pallas_spec.op import Config, Kernel, Problem

MAX_HEAD_SIZE = 256
SPARE_REGISTERS = 32  # Beside the tiles: addresses, counters and row statistics.
ALIGNMENT = 1024  # Of each allocation in shared memory.
TYPICAL_SPAN = 512  # Of a window or a document, whose real size is known only at run time.

# What one SM does in a cycle.
FLOPS, SMEM_BYTES, L2_BYTES, SCORES = 4096, 128, 32, 12
STEP_CYCLES, ITEM_CYCLES, LAUNCH_CYCLES = 100, 1500, 3000


@dataclasses.dataclass(frozen=True)
class _Sizes:
    batch: int
    queries: int
    keys: int
    heads: int
    group: int
    width: int  # Of q and k.
    v_width: int
    bias_bytes: int  # For each score, if the bias streams through shared memory.
    score_registers: float  # What a bias, soft cap or dense mask adds for each score of a thread.
    causal: bool
    local: bool

    @classmethod
    def of(cls, problem: Problem) -> "_Sizes":
        q, k, v, bias, _, _, ids = problem.operands[:7]
        pattern = problem.options["pattern"].split("+")
        return cls(
            q.shape[0],
            q.shape[1],
            k.shape[1],
            q.shape[2],
            q.shape[2] // k.shape[2],
            tiles.width_of(q),
            tiles.width_of(v),
            bias.dtype.itemsize if tiles.is_matrix(bias) else 0,
            0.5 * (bias is not None) + 0.5 * bool(problem.options["soft_cap"]),
            "causal" in pattern and "offset" not in pattern,
            "window" in pattern or ids is not None,
        )

    @property
    def both(self) -> int:
        return self.width + self.v_width

    def steps(self, columns: int, tile_rows: int, block: int) -> float:
        """For a typical tile."""
        everything = math.ceil(columns / block)
        if self.local:
            return min((TYPICAL_SPAN + tile_rows + block / 2) / block, everything)
        return min((columns + max(tile_rows, block)) / 2 / block, everything) if self.causal else everything


def _unsupported(problem: Problem) -> str | None:
    q, _, v = problem.operands[:3]
    if q.dtype == jnp.float32:
        return "it takes bfloat16 and float16, as wgmma cannot transpose float32 values"
    if max(q.shape[3], v.shape[3]) > MAX_HEAD_SIZE:
        return f"its heads have at most {MAX_HEAD_SIZE} elements"
    return None


def _overflow(problem: Problem, warpgroups: int, registers: float, buffers: Sequence[int]) -> str | None:
    if registers + SPARE_REGISTERS > (limit := REGISTERS[warpgroups][0]):
        return f"its tiles take {registers:.0f} of a thread's {limit} registers"
    used = ALIGNMENT + sum(round_up(size, ALIGNMENT) for size in buffers)
    if used > problem.device.smem_bytes:
        return f"it needs {used} bytes of shared memory, and the GPU has {problem.device.smem_bytes}"
    return None


def _cycles(problem: Problem, items: int, item_cycles: float, uneven: bool) -> float:
    """Uneven items fill the SMs' last round, but the longest still takes twice the mean."""
    rounds = items / problem.device.sms
    return item_cycles * (max(rounds + 0.25, 2) if uneven else math.ceil(rounds))


def _seconds(problem: Problem, cycles: float) -> float:
    return cycles * FLOPS * problem.device.sms / problem.device.flops


def _band_cost(band: int, share: int, wanted: int) -> float:
    """Bands should be just wide enough for `wanted` thread blocks to stream the same data."""
    return 1 + 0.01 * abs(math.log2(band * min(share, wanted) / wanted))


def _forward_space(problem: Problem) -> Mapping[str, Sequence[Any]]:
    return {
        "block_q": (64, 128, 192),
        "block_k": (64, 128),
        "stages": (2, 3, 4),
        "q_stages": (1, 2),
        "take_turns": (True, False),
        "persistent": (True, False),
        "band": (1, 2, 4, 8),
    }


def _forward_illegal(problem: Problem, config: Config) -> str | None:
    n, warpgroups = _Sizes.of(problem), config.block_q // WARPGROUP_ROWS
    if config.take_turns and warpgroups == 1:
        return "one warpgroup has no other to take turns with"
    if config.q_stages > 1 and not config.persistent:
        return "only a persistent block has a next tile of queries to load"
    buffers = (
        config.q_stages * config.block_q * n.width * 2,
        config.stages * config.block_k * (n.both * 2 + config.block_q * n.bias_bytes),
        warpgroups * min(forward.STAGING_BYTES, WARPGROUP_ROWS * n.v_width * 2),
    )
    registers = n.v_width / 2 + config.block_k / 2 * (1.5 + n.score_registers)
    return _overflow(problem, warpgroups, registers, buffers)


def _forward_cost(problem: Problem, config: Config) -> float:
    n, rows, block = _Sizes.of(problem), config.block_q, config.block_k
    warpgroups = rows // WARPGROUP_ROWS
    tensor, softmax = 2 * rows * block * n.both / FLOPS, rows * (block + n.v_width / 8) / SCORES
    shared = 2 * ((warpgroups + 1) * block * n.both + rows * n.width) / SMEM_BYTES
    step = max(tensor, softmax, shared, 2 * block * n.both / L2_BYTES)
    # Taking turns pays only where the matmuls are the longer part. Otherwise it makes a warpgroup wait.
    exposed = 0.5 if warpgroups == 1 else 0.15 if config.take_turns == (n.both > 128) else 0.18
    step += min(tensor, softmax) * exposed + STEP_CYCLES
    step *= 1 + 0.02 * (config.stages * block < 256)
    step *= 0.95 if warpgroups == 3 and n.both <= 128 else 1  # A third hides more of a long softmax.
    item = n.steps(n.keys, rows, block) * step
    item += ITEM_CYCLES * (1.2 if config.q_stages == 1 else 1) + (0 if config.persistent else LAUNCH_CYCLES)
    cycles = _cycles(problem, n.batch * n.heads * math.ceil(n.queries / rows), item, n.causal or n.local)
    return _seconds(problem, cycles * _band_cost(config.band, n.group, 8))


def _sweep_overflow(
    problem: Problem,
    by_key: bool,
    rows: int,
    block: int,
    stages: int,
    held: int,
    *more: int,
    roles: int = 1,
    live: int | None = None,
) -> str | None:
    """`held` is the width of the results that a warpgroup keeps in registers, `live` that of its scores."""
    n, warpgroups = _Sizes.of(problem), roles * rows // WARPGROUP_ROWS
    buffers = (
        rows * n.both * 2,
        stages * block * (n.both * 2 + rows * n.bias_bytes),
        stages * block * 12 * by_key,
        warpgroups * backward_kernel.STAGING_BYTES,
        *more,
    )
    return _overflow(problem, warpgroups, held / 2 + (live or block) * 1.125, buffers)


def _sweep_cycles(
    problem: Problem, by_key: bool, rows: int, block: int, depth: int, fan: int, extra: int
) -> float:
    """`depth` sums the contracted or produced head sizes of a step's matmuls. `extra` is for each item."""
    n = _Sizes.of(problem)
    length, columns = (n.keys, n.queries) if by_key else (n.queries, n.keys)
    tensor, softmax = 2 * rows * block * depth / FLOPS, rows * block / SCORES
    shared = 2 * (rows // WARPGROUP_ROWS * block * depth + (rows + block) * n.both) / SMEM_BYTES
    step = max(tensor, shared) + softmax * WARPGROUP_ROWS / rows * (1 if rows > WARPGROUP_ROWS else 1.5)
    item = fan * n.steps(columns, rows, block) * (step + 2 * STEP_CYCLES) + ITEM_CYCLES + extra
    return _cycles(problem, n.batch * n.heads // fan * math.ceil(length / rows), item, n.causal or n.local)


def _backward_space(problem: Problem) -> Mapping[str, Sequence[Any]]:
    q, _, v = problem.operands[:3]
    group = _Sizes.of(problem).group
    return {
        "one_pass": (False,) if problem.options["deterministic"] or backward.is_wide(q, v) else (True, False),
        "block_k": (64, 128),
        "block_q": (64, 128),
        "stages": (1, 2, 3),
        "splits": tuple(n for n in range(1, group + 1) if group % n == 0),
        "persistent": (False, True),
        "band": (4, 8, 16),
        "dq_block_q": (64, 128),
        "dq_block_k": (64, 128),
    }


def _backward_illegal(problem: Problem, config: Config) -> str | None:
    n, wide = _Sizes.of(problem), backward.is_wide(problem.operands[0], problem.operands[2])
    by_key = (problem, True, config.block_k, config.block_q, config.stages)
    if wide and config.block_k != WARPGROUP_ROWS:
        return f"with heads this wide, both warpgroups work on the same {WARPGROUP_ROWS} keys"
    if not config.one_pass:
        held = max(n.width, n.v_width) if wide else n.both
        return _sweep_overflow(*by_key, held, roles=1 + wide) or _sweep_overflow(
            problem, False, config.dq_block_q, config.dq_block_k, config.stages, n.width
        )
    if (config.dq_block_q, config.dq_block_k) != (64, 64):
        return "one pass has no use for dq_block_q and dq_block_k, which stay at 64"
    if config.block_k != 2 * WARPGROUP_ROWS:
        return f"one pass takes {2 * WARPGROUP_ROWS} keys at a time"
    share = pool_share(config.block_q, n.width, math.gcd(n.width, n.v_width, 64))
    if config.block_q == WARPGROUP_ROWS and share == n.width:
        return "dq is too narrow to split between two warpgroups: use block_q=128"
    pooled = 2 * config.block_k * config.block_q * 2
    staging = 2 * min(POOL_STAGING_BYTES, WARPGROUP_ROWS * share * 4)
    held = n.both + max(share - WARPGROUP_ROWS, 0)
    return _sweep_overflow(*by_key, held, pooled, staging, live=WARPGROUP_ROWS)


def _backward_cost(problem: Problem, config: Config) -> float:
    n, fan = _Sizes.of(problem), _Sizes.of(problem).group // config.splits
    depth = 2 * n.both + n.width * config.one_pass
    several_each = n.batch * n.heads // fan * math.ceil(n.keys / config.block_k) > problem.device.sms
    extra = 0 if config.persistent and several_each else LAUNCH_CYCLES
    cycles = _sweep_cycles(problem, True, config.block_k, config.block_q, depth, fan, extra)
    # A band's tiles share queries and dq in the L2 cache only while they keep in step.
    if config.persistent and (n.local or (n.causal and n.queries > 2048)):
        cycles *= 1.25
    if config.one_pass and n.local and n.width > 64:
        cycles *= 1.3
    if not config.one_pass:
        cycles += _sweep_cycles(problem, False, config.dq_block_q, config.dq_block_k, n.both + n.width, 1, 0)
    cycles *= {1: 1.5, 2: 1.02, 3: 1}[config.stages] * _band_cost(config.band, 1, 8 if n.width > 64 else 4)
    partial_sums = 8 * n.batch * n.keys * n.heads // fan * n.both if config.splits > 1 else 0
    dq_buffer = 8 * n.batch * n.queries * n.heads * n.width * config.one_pass
    return _seconds(problem, cycles) + (partial_sums + dq_buffer) / problem.device.bandwidth


def _bias_illegal(problem: Problem, config: Config) -> str | None:
    return _sweep_overflow(problem, True, config.block_rows, config.block_columns, config.stages, 0)


def _bias_cost(problem: Problem, config: Config) -> float:
    cycles = _sweep_cycles(
        problem, False, config.block_rows, config.block_columns, _Sizes.of(problem).both, 1, 0
    )
    return _seconds(problem, cycles * (1.5 if config.stages == 1 else 1))


def _kernel(**fields: Any) -> Kernel:
    return Kernel(backend="mosaic", name="flash_sm90", architectures=(9,), unsupported=_unsupported, **fields)


FORWARD = _kernel(run=forward.run, space=_forward_space, illegal=_forward_illegal, cost=_forward_cost)
BACKWARD = _kernel(
    run=backward.gradients, space=_backward_space, illegal=_backward_illegal, cost=_backward_cost
)
BIAS_BACKWARD = _kernel(
    run=backward.bias_gradient,
    space=lambda _: {"block_rows": (64, 128), "block_columns": (64, 128), "stages": (1, 2)},
    illegal=_bias_illegal,
    cost=_bias_cost,
)
