"""`workload.normal` for a CPU, where compiling the generator for each shape takes far longer than drawing."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from pallas_spec import workload

POOLS = 2**12, 2**16, 2**19, 2**22
compiled_normal = workload.normal


def normal(seed, shape, dtype=jnp.bfloat16, scale=1.0):
    """The same values, as an element depends only on the seed and on its position in the flat array."""
    key, size = jax.random.key(seed), math.prod(shape)
    if isinstance(key, jax.core.Tracer) or size > POOLS[-1] or not jax.sharding.get_abstract_mesh().empty:
        return compiled_normal(seed, shape, dtype, scale)
    pool = np.asarray(jax.random.normal(key, (next(n for n in POOLS if n >= size),), jnp.float32))
    values = pool[:size].reshape(shape) * np.float32(scale)
    return jax.device_put(values.astype(jax.dtypes.canonicalize_dtype(dtype)))
