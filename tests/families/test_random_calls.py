"""Every op and its gradients, on seeded random shapes, options, views, configs and schedules.

`--draws=N` runs more of them. A test's number is its seed.
"""

import pytest

import pallas_spec as ps
from harness import assert_accurate, forced, random_calls, small_gpu
from harness.op_calls import TRITON_OPS
from pallas_spec.kernels import suites

CALLS = random_calls.CALLS | random_calls.VARIANTS
KERNELS = [
    *((name, "mosaic") for name in CALLS),
    *((name, "triton") for name in (*TRITON_OPS, "flat paged_attention")),
]


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("draws")))


def test_every_op_is_drawn():
    assert set(random_calls.CALLS) == set(suites())


@pytest.mark.parametrize(("name", "backend"), KERNELS)
def test_a_random_call_matches_float64(name, backend, seed, tmp_path):
    draw = random_calls.Draw(f"{name} {backend}", seed)
    workload = CALLS[name](draw, backend).workload()
    gpu = small_gpu(
        draw.pick(2, 4, 132), draw.pick("a100", "l40s", "h100") if backend == "triton" else "h100"
    )
    with ps.backend("xla"):
        step, inputs = workload.step(), workload.inputs()
    print(workload.name)
    with ps.assume_device(gpu), forced(backend):
        path = random_calls.store_of_random_configs(draw, tmp_path / "store.json", step, *inputs)
        with ps.use_store(path):
            print(calls := ps.explain(step, *inputs))
            assert any(call.choice.tuned for call in calls)
            schedule = {"timing": draw.pick("late", "early", "mixed"), "seed": seed}
            assert_accurate(backend, step, *inputs, tile=workload.tile, schedules=[schedule])
