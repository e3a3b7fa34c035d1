"""Runs kernels on the GPU if there is one, and otherwise checks them without."""

import contextlib
import importlib

import jax
import pytest

import pallas_spec as ps
from harness.interpreter import interpret
from pallas_spec.device import local_gpu
from pallas_spec.triton_bridge import missing
from pallas_spec.tuning.accuracy import mismatch, widened


def run(backend, fn, *args):
    """`fn(*args)` under jit on that backend. With no GPU, kernels run in their interpreters."""
    with ps.backend(backend), _triton() if backend == "triton" else contextlib.nullcontext():
        if backend == "mosaic" and not local_gpu():
            return interpret(fn, *args)
        try:
            return jax.block_until_ready(jax.jit(fn)(*args))
        except ValueError as error:
            if local_gpu() and "is not written for sm_" in str(error):
                pytest.skip(str(error))
            raise


def _triton():
    """Skips without the extra. XLA's CPU backend multiplies float32 in full, so Triton does too."""
    if why := missing():
        pytest.skip(why)
    if local_gpu():
        return contextlib.nullcontext()
    importlib.import_module("harness.triton_cpu")
    return jax.default_matmul_precision(jax.config.jax_default_matmul_precision or "highest")


def exact(fn, *args):
    """`fn(*args)` in plain JAX and float64."""
    with jax.enable_x64(True):
        return run("xla", fn, *widened(args))


def assert_accurate(backend, fn, *args, reference=None, tile=0):
    """Holds `fn` on that backend to the accuracy contract, and returns its result."""
    reference = reference or fn
    got = run(backend, fn, *args)
    why = mismatch(got, run("xla", reference, *args), exact(reference, *args), tile)
    assert why is None, why
    return got
