"""The default kernels' accesses at the widths of real models: how wide, and on how many sectors."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

import pallas_spec as ps
from harness import compiler, executor, explained, shrinking
from harness.arrays import shaped
from pallas_spec.dispatch.launch import Launch
from pallas_spec.kernels import embedding, layer_norm, rms_norm, rope, softmax
from pallas_spec.kernels.rows.mosaic_sm80 import heuristics, norm
from pallas_spec.kernels.rows.mosaic_sm80 import softmax as softmax_kernels
from pallas_spec.kernels.rows.mosaic_sm80.tiling import RowTiling
from pallas_spec.tuning.measure import inputs

pytestmark = pytest.mark.host
HEADS = 64, 80, 96, 128
WIDTHS = (
    576,
    768,
    896,
    960,
    1152,
    1280,
    1536,
    1600,
    2048,
    2304,
    2560,
    2880,
    3072,
    3584,
    4096,
    5120,
    7168,
    8192,
    16384,
)
VOCABULARIES = 32000, 49152, 50257, 128256, 151936, 262144
TOKENS, SECTOR = 32768, 32
IDS = shaped(TOKENS, dtype=jnp.int32)


def both_directions(fn, x, *others):
    """The forward and the backward call that an H100 gets with no store."""

    def step(x, *others):
        result, pullback = jax.vjp(fn, x, *others)
        return result, pullback(result)

    with ps.use_store(None), compiler.without_bodies():
        calls = explained(step, x, *others)
    assert {call.backend for call in calls} == {"mosaic"}
    return calls


def tiling_of(call, describe):
    return RowTiling(heuristics.RowHeuristics(call.problem, describe).rows, call.config, call.problem.device)


def assert_lean(tiling):
    """Whole sectors, each read from memory once, by two warpgroups or more on an SM."""
    spans = [span for span in tiling.held + tiling.streamed if span.kind in ("whole", "tail")]
    edges = [tiling.tile.columns] + [span.start for span in spans if not tiling.shifted]
    assert not any(2 * columns % SECTOR for columns in edges)
    assert sum(span.columns * span.chunks for span in spans) <= 1.2 * tiling.width  # A tail overlaps.
    assert all(span.stashed for span in tiling.streamed)
    assert heuristics._occupancy(tiling) >= 2


def test_norms_at_every_width():
    for width in HEADS + WIDTHS:
        forward, backward = both_directions(rms_norm, shaped(TOKENS, width), shaped(width))
        assert_lean(tiling_of(forward, norm._describe_forward))
        assert_lean(tiling_of(backward, norm._describe_backward))
        # The backward holds column sums too. Below 4,096 columns, narrower vectors may suit its registers.
        assert forward.config.vector == 8 and (backward.config.vector == 8 or width < 4096), width


def test_softmax_at_every_vocabulary():
    for width in VOCABULARIES:
        forward, backward = both_directions(softmax, shaped(4096, width))
        assert forward.config.vector == backward.config.vector == 8
        assert_lean(tiling_of(forward, softmax_kernels._describe_forward))
        if width not in (50257, 262144):  # No cluster divides the first, and none holds the second twice.
            assert_lean(tiling_of(backward, softmax_kernels._describe_backward))


COUNTED = {
    "norm of heads of 80": (0, rms_norm, shaped(8 * TOKENS, 80), None),
    "norm's gradient at 16384": (1, layer_norm, shaped(8192, 16384), shaped(16384), shaped(16384)),
    "fused rope's gradient": (1, functools.partial(rope, kv_heads=1), shaped(TOKENS, 4, 128), IDS),
    "gather at 128": (0, embedding, shaped(2**20, 128), shaped(2**20, dtype=jnp.int32)),
    "embedding's gradient at 576": (1, embedding, shaped(49152, 576), IDS),
}


@pytest.mark.numbers
@pytest.mark.parametrize("case", COUNTED.values(), ids=list(COUNTED))
def test_executed_accesses_are_wide_and_waste_no_sectors(case):
    call = both_directions(*case[1:])[case[0]]
    problem = shrinking.shrunken(call)
    with ps.backend("xla"):
        operands = inputs.sampled(problem, 0, inputs.random_operands(problem, 0))
    with ps.backend("mosaic"), executor.executing(counters=True) as reports:
        jax.block_until_ready(jax.jit(Launch(problem, call.choice))(*operands))
    launch, traffic = reports[0].launch, reports[0].traffic
    assert all(counts.cost == counts.least for (space, _), counts in traffic.items() if space == "shared")
    accesses = {ins: counts for (space, ins), counts in traffic.items() if space == "global"}
    # Beside the data there are only offsets and positions. rope was timed faster with 8 bytes than with 16.
    wide = "v[24].b32" if call.op.startswith("rope") else "v4.b32"
    narrow = sum(counts.bytes for ins, counts in accesses.items() if not re.search(wide, ins.opcode))
    assert narrow <= 0.01 * sum(counts.bytes for counts in accesses.values())
    # A persistent block's last act is to store its float32 sums, which takes two stores to a sector.
    sums = len(problem.options.get("sums", ())) * problem.operands[0].shape[-1] * 4 // SECTOR
    wasted = sum(counts.cost - counts.least for counts in accesses.values())
    wasted -= sums * launch.grid[0] // launch.cluster[0]
    assert 0 <= wasted <= 0.02 * sum(counts.least for counts in accesses.values())
