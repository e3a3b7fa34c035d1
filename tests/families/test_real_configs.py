"""The configs that the board and the Llama steps get by default, each on a shrunken problem."""

import functools

import pytest

import pallas_spec as ps
from harness import BOTH, HAS_TRITON, LATE, assert_accurate, checked, compiler, shrinking
from llama import targets
from pallas_spec.device import local_gpu
from pallas_spec.dispatch.launch import Launch
from pallas_spec.kernels import suites
from pallas_spec.kernels.flash import ops
from pallas_spec.tuning.measure import inputs

SOURCES = {
    **{name: lambda suite=suite: suite.board for name, suite in suites().items()},
    **{
        f.__name__: lambda f=f: [f()]
        for f in (targets.train_135m, targets.train_1b, targets.decode_1b, targets.decode_1b_quantized)
    },
}
RUN_TIME = (
    "pattern",
    "diagonals",
    "placement",
    "layouts",
    "scale",
    "eps",
)  # Options that change no path through a kernel.
PARTS = {"attention": 4, "train_135m": 4, "train_1b": 3}  # So that the longest tests can run side by side.


@functools.cache
def distinct_calls(source, device):
    """By what tells their kernels apart, sizes aside. A composite is made of calls that are listed too."""
    calls = [x for workload in SOURCES[source]() for x in compiler.kernel_calls(workload, device)]
    return {identity(x): x for x in calls if x.backend != "composite"}


def identity(call):
    options = {name: str(x) for name, x in call.problem.options.items() if name not in RUN_TIME}
    operands = [x and (x.dtype, x.shape[-1], shrinking.layout(x)) for x in shrinking.shrunken(call).operands]
    return f"{call.op} {call.backend} {call.config} {options} {operands}"


def check(call):
    problem = shrinking.shrunken(call)
    assert call.choice.kernel.illegal(problem, call.config) is None, problem.key
    with pytest.MonkeyPatch.context() as patch, ps.backend("xla"):
        patch.setattr(ops, "TYPICAL_SPAN", 150)  # Of documents and windows.
        operands = inputs.sampled(problem, 0, inputs.random_operands(problem, 0))
    pipelined = "stages" in call.config or "num_stages" in call.config  # Else nothing is early or late.
    try:
        schedules = BOTH if pipelined else [LATE]
        kernel, reference = (checked(problem, fn) for fn in (Launch(problem, call.choice), problem.reference))
        tile = problem.op.gradient_tile(problem)
        assert_accurate(call.backend, kernel, *operands, reference=reference, tile=tile, schedules=schedules)
    except Exception as error:
        error.add_note(f"In {problem.key} with {call.config}, which stands for {call.key}")
        raise


@pytest.mark.parametrize(
    ("source", "part"), [(source, part) for source in SOURCES for part in range(PARTS.get(source, 1))]
)
@pytest.mark.numbers
def test_default_configs_match_float64(source, part):
    device, earlier = local_gpu() or "h100", [*SOURCES][: [*SOURCES].index(source)]
    checked = {key for name in earlier for key in distinct_calls(name, device)}
    calls = [call for key, call in distinct_calls(source, device).items() if key not in checked]
    if local_gpu() and not calls[part:]:
        pytest.skip("XLA serves these calls on this GPU")
    assert calls[part:]
    for call in calls[part :: PARTS.get(source, 1)]:
        check(call)


@pytest.mark.skipif(not HAS_TRITON, reason="jax-triton is not installed")
@pytest.mark.host
@pytest.mark.parametrize("source", ["attention", "paged_attention", "ragged_dot"])
def test_tritons_default_configs_for_an_a100_match_float64(source):
    if local_gpu():
        pytest.skip("the test above covers this GPU's own choices")
    calls = distinct_calls(source, "a100").values()
    assert {call.backend for call in calls} == {"triton"}
    kind = lambda call: call.op if source == "ragged_dot" else (call.op, call.config)
    for call in {kind(call): call for call in [*calls][::-1]}.values():  # The first of each.
        check(call)


@pytest.mark.host
def test_the_configs_cover_what_small_problems_would_not_choose():
    sources = ("matmul", "gated_linear_unit", "ragged_dot")
    calls = [call for source in sources for call in distinct_calls(source, "h100").values()]
    assert {call.config.cluster for call in calls} == {"none", "rows", "columns"}
    assert {call.config.get("consumers") for call in calls} >= {"rows", "tiles"}
    assert any(call.config.splits > 1 for call in calls)
