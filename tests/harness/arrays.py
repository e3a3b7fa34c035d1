"""For tests whose time would otherwise go into compiling: random numbers from NumPy."""

import jax
import jax.numpy as jnp
import numpy as np


def normal(seed, shape, dtype=jnp.float32, scale=1.0):
    return np.asarray(np.random.default_rng(seed).normal(0, scale, shape)).astype(dtype)


def random_like(tree, scale=0.3):
    """Random floats for a tree of shapes, such as a model from `eval_shape`."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(
        structure, [normal(50 + i, x.shape, x.dtype, scale) for i, x in enumerate(leaves)]
    )


def assert_close(got, want, tolerance=2e-5):
    """Same shapes and dtypes, and errors within `tolerance` of each array's largest element, or of 1."""
    got, want = jax.tree.leaves(got), jax.tree.leaves(want)
    assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in want]
    for a, b in zip(got, want):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max(initial=1), equal_nan=False)


def shaped(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)
