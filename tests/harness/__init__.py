"""Runs kernels on the GPU if there is one, and otherwise executes their PTX on the CPU."""

import contextlib
import dataclasses
import importlib.util

import jax
import pytest

import pallas_spec as ps
from harness import executor
from pallas_spec.device import DEVICES, local_gpu
from pallas_spec.tuning.measure.accuracy import mismatch, widened

HAS_CUDA_PLUGIN = bool(importlib.util.find_spec("jax_cuda13_plugin"))
HAS_TRITON = bool(importlib.util.find_spec("jax_triton"))
# Copies and products take effect as late as they may, or at once. The seed orders the blocks and warps.
LATE, EARLY = dict(timing="late", seed=0), dict(timing="early", seed=1)
BOTH = LATE, EARLY


@contextlib.contextmanager
def on_gpu(**schedule):
    """Within it, programs run as on a GPU: on the real one, or in the executor on that schedule.

    Yields the executor's reports, or None on a GPU.
    """
    if local_gpu():
        yield None
    else:
        with executor.executing(**schedule) as reports:
            yield reports


def small_gpu(sms=2, like="h100"):
    """With so few SMs, a persistent block takes several tiles of a problem that is quick to execute."""
    return dataclasses.replace(local_gpu() or DEVICES[like], sms=sms)


@contextlib.contextmanager
def forced(backend):
    """`ps.backend`, in a test that skips where that backend is not installed or not written for the GPU."""
    if backend == "triton" and not HAS_TRITON:
        pytest.skip("jax-triton is not installed")
    try:
        with ps.backend(backend):
            yield
    except ValueError as error:
        if local_gpu() and "is not written for sm_" in str(error):
            pytest.skip(str(error))
        raise


def run(backend, fn, *args, **schedule):
    """`fn(*args)` under jit on that backend. With no GPU, "auto" chooses kernels only for an assumed one."""
    if backend == "mosaic" and not (local_gpu() or HAS_CUDA_PLUGIN):
        pytest.skip("JAX's CUDA plugin is not installed")
    with forced(backend), on_gpu(**schedule):
        return jax.block_until_ready(jax.jit(fn)(*args))


def is_left_to_cublas(call):
    """Whether a call from `ps.explain` is a bare product, which no kernel of ours would speed up."""
    return call.op == "matmul" and "cuBLAS is as fast" in call.reason


def checked(problem, fn):
    """`fn`, with only those of the op's results that the contract covers."""
    return lambda *operands: problem.op.checked(fn(*operands))


def exact(fn, *args):
    """`fn(*args)` in plain JAX and float64."""
    with jax.enable_x64(True):
        return run("xla", fn, *widened(args))


def assert_within_contract(got, reference, *args, tile=0):
    why = mismatch(got, run("xla", reference, *args), exact(reference, *args), tile)
    assert why is None, why


def assert_accurate(backend, fn, *args, reference=None, tile=0, schedules=(LATE,)):
    """Holds `fn` on that backend to the accuracy contract, on each schedule, and returns its result."""
    results = [run(backend, fn, *args, **schedule) for schedule in schedules]
    for got in results:
        assert_within_contract(got, reference or fn, *args, tile=tile)
    return results[0]


def explained(fn, *args, device="h100"):
    with ps.assume_device(device):
        return ps.explain(fn, *args)
