"""What the tests of `matmul`, `gated_linear_unit` and `ragged_dot` share."""

import jax
import jax.numpy as jnp
import numpy as np

import pallas_spec as ps
from footprint import Footprint
from harness import arrays, assert_accurate, compiler, small_gpu
from harness.op_calls import with_gradients
from pallas_spec.workload import Workload

BF16, F32 = jnp.bfloat16, jnp.float32


def two_sms():
    return ps.assume_device(small_gpu())


def normal(seed, shape, dtype=BF16, scale=1.0, nan=()):
    """Random numbers, with NaN at each index in `nan`."""
    x = arrays.normal(seed, shape, dtype, scale)
    for index in nan:
        x[index] = np.nan
    return jax.device_put(x)


def check(backend, fn, reference, *args, grad=()):
    """Compares `fn` and its gradients with `reference`, which is written in plain JAX."""
    workload = Workload(name="", fn=fn, args=lambda: args, grad=grad)
    if grad:
        result = jax.eval_shape(reference, *args)
        args = (*args, normal(100, result.shape, result.dtype))
    return assert_accurate(backend, workload.step(), *args, reference=workload.step(reference))


def dot(a, b):
    return jnp.matmul(a, b, preferred_element_type=jnp.promote_types(a.dtype, F32))


def footprint(fn, *args, device):
    return Footprint.of(compiler.compile_for(fn, *args, device=device))


def assert_lean(backends, fn, plain, *args):
    """With its gradients, on a GPU where XLA serves `fn`, it moves and holds about what `plain` does."""
    theirs = footprint(with_gradients(plain), *args, device="a100")
    for backend in backends:
        with ps.backend(backend):
            ours = footprint(with_gradients(fn), *args, device="a100")
        assert "kernel" not in ours.launches
        assert ours.launches["gemm"] <= theirs.launches["gemm"]
        assert sum(ours.bytes.values()) <= 1.1 * sum(theirs.bytes.values())
        assert ours.temporary_bytes <= 1.1 * theirs.temporary_bytes
