"""Checks that hold for every op, driven by the suites in each family's `cases` module."""

import jax
import pytest

import pallas_spec as ps
from harness import BOTH, assert_accurate, compiler, is_left_to_cublas
from harness.op_calls import TRITON_OPS
from pallas_spec.device import local_gpu
from pallas_spec.kernels import suites


def cases(kind, names=None):
    chosen = [suites()[name] for name in names or suites()]
    return [pytest.param(w, id=f"{s.name}-{w.name}") for s in chosen for w in getattr(s, kind)]


@pytest.mark.parametrize("workload", cases("small"))
@pytest.mark.numbers
def test_kernels_match_float64(workload):
    assert_accurate("mosaic", workload.step(), *workload.inputs(), tile=workload.tile, schedules=BOTH)


@pytest.mark.parametrize("workload", cases("small", TRITON_OPS))
@pytest.mark.numbers
def test_triton_kernels_match_float64(workload):
    assert_accurate("triton", workload.step(), *workload.inputs(), tile=workload.tile, schedules=BOTH)


@pytest.mark.parametrize("workload", [x for x in cases("small") if x.values[0].grad or local_gpu()])
def test_automatic_choice_matches_float64(workload):
    """With no GPU this checks each backward op's reference against JAX's own gradient."""
    assert_accurate("auto", workload.step(), *workload.inputs(), tile=workload.tile)


_lowered, _compiled = set(), set()


@pytest.mark.compiling
@pytest.mark.parametrize("workload", cases("board"))
def test_defaults_neither_spill_nor_serialize(workload):
    calls = [call for call in compiler.kernel_calls(workload) if call.backend == "mosaic"]
    assert calls
    for call in calls:
        if (call.problem, call.config) not in _compiled:
            kernels = compiler.mosaic_kernels(compiler.launch_of(call), *call.problem.operands)
            assert {(x.spill_bytes, x.serialized_wgmma) for x in kernels} == {(0, False)}, call
            _compiled.add((call.problem, call.config))


@pytest.mark.lowering
@pytest.mark.parametrize("workload", cases("board"))
def test_every_seed_lowers(workload, pytestconfig):
    calls = compiler.kernel_calls(workload)
    assert calls, "XLA serves the whole workload"
    for call in calls:
        for config in call.choice.kernel.seeds(call.problem)[: pytestconfig.getoption("seeds")]:
            if call.backend == "mosaic" and (call.problem, config) not in _lowered | _compiled:
                _lowered.add((call.problem, config))
                lowered = compiler.lower(compiler.launch_of(call, config), *call.problem.operands)
                assert "mosaic_gpu" in lowered.as_text()


@pytest.mark.parametrize("suite", suites().values(), ids=list(suites()))
def test_example_shape_reaches_a_kernel(suite):
    workload = suite.build(*suite.example, dtype=jax.numpy.bfloat16)
    with ps.assume_device("h100"):
        calls = ps.explain(workload.step(), *jax.eval_shape(workload.inputs))
    assert any(call.backend == "mosaic" or is_left_to_cublas(call) for call in calls), calls
