"""Under the executor, a whole program takes the paths that it would take on a GPU, and only there."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_spec as ps
from harness import executor
from pallas_spec import kernels

pytestmark = pytest.mark.host


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def test_automatic_selection_reaches_the_kernel():
    fn, x = jax.jit(kernels.softmax), np.zeros((4, 128), np.float32)
    with ps.assume_device("h100"):
        before = fn(x)
        with executor.executing() as reports:
            during = fn(x)
        after = fn(x)
    assert [report.launch.program.name for report in reports] == ["softmax_mosaic_gpu_kernel"]
    np.testing.assert_array_equal([before, during, after], 1 / 128)


@pytest.mark.parametrize(("precision", "wanted"), [(None, 1 + 2**-10), ("highest", 1 + 0.75 * 2**-10)])
def test_xla_multiplies_float32_as_on_a_gpu(precision, wanted):
    with executor.executing(), jax.default_matmul_precision(precision):
        assert jnp.matmul(jnp.full((1, 2), 1 + 0.75 * 2**-10), jnp.eye(2)).tolist() == [[wanted] * 2]


def test_what_no_block_writes_is_nan():
    with ps.backend("mosaic"), executor.executing(clusters=slice(-1, None)):
        got = kernels.softmax(np.zeros((3, 1024), np.float32), config={"lanes": 128, "depth": 1})
    assert np.isnan(got).all(axis=1).tolist() == [True, True, False]
