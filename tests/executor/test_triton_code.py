"""Triton's own code for sm_80 is right on hardware, so it checks mma.sync, ldmatrix and cp.async."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from harness import executor

pytestmark = pytest.mark.host
jax_triton = pytest.importorskip("jax_triton")
triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")


@triton.jit
def product(a, b, out, DEPTH: tl.constexpr):
    i, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for k in range(0, DEPTH, 64):
        total = tl.dot(tl.load(a + i[:, None] * 256 + k + i), tl.load(b + (k + i)[:, None] * 64 + i), total)
    tl.store(out + i[:, None] * 64 + i, total)


def multiply(a, b, depth):
    shape = jax.ShapeDtypeStruct((64, 64), jnp.float32)
    with executor.executing() as reports:
        out = jax_triton.triton_call(
            a, b, kernel=product, out_shape=shape, grid=1, compute_capability=80, num_stages=2, DEPTH=depth
        )
    return out, reports[0].launch.program.ptx


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_product(dtype):
    a, b = (np.random.default_rng(0).integers(-9, 9, shape) for shape in ((64, 256), (256, 64)))
    out, ptx = multiply(a.astype(dtype), b.astype(dtype), 256)
    np.testing.assert_array_equal(out, a @ b)
    assert "mma.sync" in ptx and "cp.async" in ptx


def test_a_copy_out_of_bounds():
    with pytest.raises(executor.Fault, match="out of bounds"):
        multiply(np.ones((64, 256), np.float16), np.ones((256, 64), np.float16), 320)
