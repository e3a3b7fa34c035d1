"""What the tests of `matmul`, `gated_linear_unit` and `ragged_dot` share."""

import jax
import jax.numpy as jnp
import numpy as np

import pallas_spec as ps
from harness import arrays, assert_accurate, small_gpu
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
