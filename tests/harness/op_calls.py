"""One small call of every op, for the tests of sharding and of JAX's transformations.

They are in float16, which the kernels take and which is fine enough to show a missing or doubled term.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import pallas_spec as ps
from harness.arrays import normal
from pallas_spec import kernels

TOLERANCE = 4e-3
TRITON_OPS = ("attention", "paged_attention", "matmul", "ragged_dot", "moe")  # These have Triton kernels too.


class Call(NamedTuple):
    fn: Any
    args: tuple


def with_gradients(fn):
    """The result, and the gradients for all float arguments, with the result as its own cotangent."""

    def step(*args):
        floats = {i: x for i, x in enumerate(args) if jnp.issubdtype(x.dtype, jnp.floating)}
        result, pullback = jax.vjp(lambda floats: fn(*(floats.get(i, x) for i, x in enumerate(args))), floats)
        return result, pullback(result)

    return step


@functools.cache
def expected(name):
    with ps.backend("xla"):
        return jax.device_get(jax.jit(with_gradients(CALLS[name].fn))(*CALLS[name].args))


def _floats(*shapes, scale=1.0):
    return tuple(normal([*shape, i], shape, np.float16, scale) for i, shape in enumerate(shapes))


def _integers(high, *shape):
    return np.random.default_rng(0).integers(high, size=shape, dtype=np.int32)


def _rows(x, ids):
    return ps.ScatterDesc(x, ids, chunk_size=x.shape[1], stride=x.shape[1])


X, Y = _floats((4, 8, 128), (4, 8, 128))
W, V, BIAS, SCALE = _floats((128, 256), (128, 256), (256,), (128,), scale=0.1)
Q, K, VALUES = _floats((4, 32, 4, 64), (4, 32, 2, 64), (4, 32, 2, 64))
PAGES = _floats((8, 16, 2, 64), (8, 16, 2, 64))
TABLE, LENGTHS = np.int32([[5, 2], [0, 7], [3, 6], [1, 4]]), np.int32([1, 17, 32, 9])
IDS = _integers(256, 4, 8)
LABELS = np.where(IDS % 5, IDS, -100).astype(np.int32)

CALLS = {
    "matmul": Call(lambda x, w, bias: kernels.matmul(x, w, bias=bias, activation=jnp.tanh), (X, W, BIAS)),
    "gated_linear_unit": Call(kernels.gated_linear_unit, (X, W, V)),
    # It is wide enough to save gate and up.
    "gated_mlp": Call(
        lambda x, *weights: kernels.gated_mlp(x, *weights, residual=x),
        (*_floats((4, 8, 832)), *_floats((832, 128), (832, 128), (128, 832), scale=0.04)),
    ),
    "ragged_dot": Call(
        kernels.ragged_dot, (*_floats((32, 128), (4, 128, 128), scale=0.3), np.int32([3, 0, 18, 6]))
    ),
    "moe": Call(
        kernels.moe,
        (X[..., :64], _integers(3, 4, 8, 2), *_floats((4, 8, 2), *[(3, 64, 64)] * 3, scale=0.2)),
    ),
    "attention": Call(
        lambda q, k, v, ids: kernels.attention(q, k, v, is_causal=True, segment_ids=ids),
        # With fewer tokens, automatic selection prefers XLA.
        (
            *(normal(i, (4, 96, n, 64), Q.dtype) for i, n in enumerate((4, 2, 2))),
            np.sort(_integers(3, 4, 96)),
        ),
    ),
    "paged_attention": Call(kernels.paged_attention, (Q[:, 0], *PAGES, TABLE, LENGTHS)),
    "append_pages": Call(kernels.append_pages, (*PAGES, K[:, 0], VALUES[:, 0], TABLE, LENGTHS)),
    "rope_and_append": Call(
        kernels.rope_and_append, (Q[:, 0], K[:, 0], VALUES[:, 0], *PAGES, TABLE, LENGTHS)
    ),
    "rms_norm": Call(lambda x, y, scale: kernels.rms_norm(x, scale, residual=y), (X, Y, SCALE)),
    "layer_norm": Call(kernels.layer_norm, (X, 1 + SCALE, SCALE)),
    "softmax": Call(kernels.softmax, (4 * X,)),
    "rope": Call(kernels.rope, (Q, _integers(99, 4, 32))),
    "cross_entropy": Call(kernels.cross_entropy, (*_floats((4, 8, 256)), LABELS)),
    "linear_cross_entropy": Call(kernels.linear_cross_entropy, (X, W, LABELS)),
    "linear_log_probs": Call(
        lambda x, w, labels, bias: kernels.linear_log_probs(x, w, labels, bias=bias, temperature=0.7),
        (X, W, LABELS, BIAS),
    ),
    "embedding": Call(kernels.embedding, (W.T.copy(), IDS)),
    "gather": Call(lambda x, ids: kernels.gather(_rows(x, ids)), (W.T.copy(), IDS)),
    "scatter": Call(lambda x, ids, rows: kernels.scatter(_rows(x, ids), rows, "add"), (W.T.copy(), IDS, X)),
}
