"""Seeded random calls of every op, compiled for three GPUs, take no more than plain JAX.

A draw compiles each op once, forward or with gradients, for one of the GPUs. Six draws cover every pairing.
`--draws=N` runs more of them, and `-s` prints the counts. A test's number is its seed.
"""

import contextlib
import functools
import time

import pytest

from footprint import COMPILE_SECONDS
from harness import compared_calls, comparison
from pallas_spec.kernels import suites
from pallas_spec.tuning.measure.worker import Worker

GPUS = ("a100", "h100", "b200")


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("draws")))


def test_every_op_is_compared():
    assert set(compared_calls.CALLS) == set(suites())


@pytest.mark.compiling
@pytest.mark.parametrize("gpu", GPUS)
def test_no_call_takes_more_than_plain_jax(gpu, seed):
    worse = []
    with contextlib.closing(
        Worker(functools.partial(comparison.Comparer, gpu), {"JAX_PLATFORMS": "cpu"})
    ) as worker:
        for turn, name in enumerate(compared_calls.CALLS, seed):
            if GPUS[turn % 3] == gpu:
                worker.post(("compare", (name, seed, turn % 2 == 1)), COMPILE_SECONDS)
                report, holds = worker.wait(time.monotonic() + COMPILE_SECONDS)
                print(report)
                worse += [] if holds else [report]
    assert not worse, "\n".join(worse)
