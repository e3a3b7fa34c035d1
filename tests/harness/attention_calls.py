"""What the tests of attention's Mosaic and Triton kernels share."""

import jax
import jax.numpy as jnp

import pallas_spec as ps
from harness import assert_accurate, small_gpu
from pallas_spec.kernels.flash.ops import TILE_TOKENS
from pallas_spec.workload import normal


def qkv(batch, queries, keys, heads, kv_heads, size, v_size=None, dtype=jnp.bfloat16):
    shapes = (queries, heads, size), (keys, kv_heads, size), (keys, kv_heads, v_size or size)
    return tuple(normal(i, (batch, *shape), dtype) for i, shape in enumerate(shapes))


def with_gradients(fn, count=3, cotangent=None):
    def step(*args):
        result, pullback = jax.vjp(lambda *xs: fn(*xs, *args[count:]), *args[:count])
        pattern = lambda x: (jnp.arange(x.size, dtype=jnp.int32) * 7919 % 61 - 30).reshape(x.shape) / 16
        return result, pullback(jax.tree.map(lambda x: (cotangent or pattern)(x).astype(x.dtype), result))

    return step


def assert_gradients_accurate(backend, fn, *args):
    with ps.assume_device(small_gpu()):
        assert_accurate(backend, fn, *args, tile=(0, TILE_TOKENS * args[0][0, 0].size))
