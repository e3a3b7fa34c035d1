"""The tests' quick random numbers are the library's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from harness import random_pool

pytestmark = pytest.mark.host


@pytest.mark.parametrize(
    ("shape", "dtype"), [((), jnp.float32), ((3, 5, 7), jnp.float16), ((70, 99), jnp.bfloat16)]
)
def test_a_pool_gives_the_values_of_a_draw(shape, dtype):
    with jax.default_device(jax.devices("cpu")[0]):
        got, wanted = (fn(3, shape, dtype, 0.3) for fn in (random_pool.normal, random_pool.compiled_normal))
    np.testing.assert_array_equal(got, wanted, strict=True)
