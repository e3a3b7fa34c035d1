"""Operands for `kernels.moe`, and the same function with no routing: every expert sees every token."""

import jax
import jax.numpy as jnp
import numpy as np

from harness.arrays import normal
from pallas_spec import kernels

BIASES = "b_gate", "b_up", "b_down"


def moe(*args, **options):
    """`kernels.moe`, with the biases as further arguments."""
    return kernels.moe(*args[:6], **dict(zip(BIASES, args[6:])), **options)


def dense(x, experts, weights, w_gate, w_up, w_down, b_gate=0, b_up=0, b_down=0, activation=jax.nn.silu):
    gate, up = (jnp.einsum("...w,ewh->...eh", x, w) + b for w, b in ((w_gate, b_gate), (w_up, b_up)))
    outputs = jnp.einsum("...eh,eho->...eo", activation(gate) * up, w_down) + b_down
    return (jnp.take_along_axis(outputs, experts[..., None], -2) * weights[..., None]).sum(-2).astype(x.dtype)


def operands(tokens, k, count, width, hidden, dtype=np.float16, biases=False):
    """`tokens` is a shape. A token may choose an expert twice."""
    shapes = (count, width, hidden), (count, width, hidden), (count, hidden, width)
    return [
        normal(0, (*tokens, width), dtype),
        np.random.default_rng(1).integers(max(count, 1), size=(*tokens, k), dtype=np.int32),
        normal(2, (*tokens, k), np.float32, 0.5),
        *(normal(3 + i, shape, dtype, max(shape[1], 1) ** -0.5) for i, shape in enumerate(shapes)),
        *(normal(6 + i, shape[::2], dtype, 0.5) for i, shape in enumerate(shapes) if biases),
    ]
