"""The bytes that each op moves between devices, and its values, beside plain JAX's on 8 CPU devices.

XLA serves the shards here. test_model_sharding.py executes their kernels.
"""

import functools
import itertools
import random

import jax
import numpy as np
import pytest

from harness import traffic
from harness.arrays import assert_close
from harness.meshes import collectives, received_bytes
from harness.op_calls import TOLERANCE
from harness.traffic import CASES, LAYOUTS, MODES
from pallas_spec import kernels
from pallas_spec.kernels import suites

pytestmark = pytest.mark.host
SCALARS = 16  # A mean's denominator, and the scale of a float16 sum.


def allowance(name, layout, mode):
    """The factor on plain JAX's bytes. Each that is not 1 is under "More than plain JAX" in sharding.md."""
    shares_rows = name in ("rms_norm", "layer_norm", "softmax") and "width" in LAYOUTS[layout]
    return 5 / 3 if shares_rows and mode != "explicit" else 1


def test_every_op_is_here():
    assert set(suites()) <= {name.partition(",")[0] for name in CASES}


@pytest.mark.parametrize("name", CASES)
def test_no_more_bytes_than_plain_jax(name, request):
    """The layout "sequence" has FSDP and tensor parallelism too. `--draws=15` adds all the others."""
    case, others = CASES[name], [x for x in itertools.product(LAYOUTS, MODES) if x[0] != "sequence"]
    drawn = random.Random(name).sample(others, min(request.config.getoption("draws"), len(others)))
    chosen = sorted([*(("sequence", mode) for mode in MODES), *drawn])
    for layout, group in itertools.groupby(chosen, lambda x: x[0]):
        plain = traffic.compiled(case, layout, "plain")
        want = jax.device_get(plain(*case.args()))
        for _, mode in group:
            ours = traffic.compiled(case, layout, mode)
            assert_close(ours(*case.args()), want, TOLERANCE)
            limit = allowance(name, layout, mode) * received_bytes(plain) + SCALARS
            assert received_bytes(ours) <= limit, (layout, mode)


def test_a_table_is_narrowed_on_a_mesh_that_only_in_shardings_names():
    compiled = traffic.compiled(CASES["layers.Embed"], "data", "in_shardings")
    assert collectives(compiled) == {"all-reduce": ["f16[96,64]"]}


@pytest.mark.parametrize("mode", MODES)
def test_append_pages_gathers_only_the_entries_that_it_needs(mode, monkeypatch):
    for name, size in (("table", 64), ("pages", 512)):
        monkeypatch.setitem(traffic.SIZES, name, size)
    gathered = collectives(traffic.compiled(CASES["append_pages"], "data", mode, gradients=False))[
        "all-gather"
    ]
    assert {x for x in gathered if x.startswith("s32")} == {"s32[8]", "s32[8,1]"}


def test_an_axis_moves_between_dimensions_by_an_all_to_all():
    """With few rows, the experts' contraction stays split, and the rows follow it."""
    case = CASES["ragged_dot, up"]._replace(
        dims="batch width, groups embed hidden -> batch hidden",
        ours=lambda x, w: kernels.ragged_dot(x, w, np.int32([3, 0, 1, 4])),
    )
    assert set(collectives(traffic.compiled(case, "sequence", "auto", gradients=False))) == {
        "all-to-all",
        "reduce-scatter",
    }


@pytest.mark.parametrize("name", ["attention", "paged_attention"])
def test_devices_that_share_a_key_head_need_no_collective(name):
    for mode in MODES[:2]:
        assert received_bytes(traffic.compiled(CASES[name], "tensor", mode, gradients=False)) == 0


@pytest.mark.parametrize("mode", MODES)
def test_weights_are_gathered_once_and_sums_are_scattered(mode):
    """For a GPU, XLA makes these reduce-scatters for plain JAX too. For a CPU it all-reduces."""
    tokens, width, hidden = 4 * 16, 64, 128 // 4  # Of one device, once gathered.
    rows, weights = 2 * tokens * width * 3 / 4, 2 * width * hidden / 2
    activated = functools.partial(kernels.matmul, activation=jax.nn.relu)
    down = traffic.Case("batch time hidden, hidden embed -> batch seq width", activated, None, placed=True)
    assert received_bytes(traffic.compiled(down, "sequence", mode)) == 2 * (rows + weights)
    gated = CASES["gated_linear_unit, contraction"]
    assert received_bytes(traffic.compiled(gated, "sequence", mode)) == 4 * (rows + weights)
