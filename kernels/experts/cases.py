"""Workloads for the mixture of experts."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_spec import Suite, Workload
from pallas_spec.kernels.experts import moe
from pallas_spec.kernels.experts.ops import typical_experts
from pallas_spec.kernels.gemm import ragged_dot
from pallas_spec.kernels.gemm.cases import tokamax_ragged
from pallas_spec.workload import normal


def sorted_block(
    dot: Callable[..., Array], x: Array, experts: Array, weights: Array, *matrices: Array
) -> Array:
    """The usual dropless block on a grouped product `dot`: it permutes the tokens, and the outputs back."""
    (w_gate, w_up, w_down), order = matrices, jnp.argsort(experts.ravel())
    rows, sizes = x[order // experts.shape[1]], jnp.bincount(experts.ravel(), length=len(w_gate))
    hidden = jax.nn.silu(dot(rows, w_gate, sizes)) * dot(rows, w_up, sizes)
    outputs = dot(hidden, w_down, sizes)[jnp.argsort(order).reshape(experts.shape)]
    return (outputs * weights[..., None]).sum(1).astype(x.dtype)


def _moe(
    tokens: int,
    width: int,
    hidden: int,
    count: int,
    k: int,
    dtype: DTypeLike = jnp.bfloat16,
    grad: bool = True,
) -> Workload:
    def args() -> tuple[Any, ...]:
        experts = jnp.asarray(typical_experts(np.random.default_rng(0), (tokens, k), count))
        shapes = (count, width, hidden), (count, width, hidden), (count, hidden, width)
        matrices = (normal(2 + i, shape, dtype, shape[1] ** -0.5) for i, shape in enumerate(shapes))
        weights = jax.nn.softmax(normal(1, (tokens, k), jnp.float32))
        return normal(0, (tokens, width), dtype), experts, weights, *matrices

    passes, read = 3 if grad else 1, 3 * min(count, tokens * k) * width * hidden
    return Workload(
        name=f"{tokens}x{width}x{hidden}x{count}x{k}",
        fn=moe,
        args=args,
        grad=(0, 2, 3, 4, 5) if grad else (),
        flops=passes * 6 * tokens * k * width * hidden,
        bytes=(passes * read + (5 if grad else 2) * tokens * width) * jnp.dtype(dtype).itemsize,
        peers={
            "xla": functools.partial(sorted_block, lax.ragged_dot),
            "tokamax": functools.partial(sorted_block, tokamax_ragged),
        },
        forms={"on ragged_dot": functools.partial(sorted_block, ragged_dot)},
        gradient_tile=256,  # A token has only k routing weights.
        target="1.5x the best JAX peer" if grad else "85% of copy over the chosen experts",
    )


SUITES = (
    Suite(
        name="moe",
        dims="TOKENSxWIDTHxHIDDENxEXPERTSxCHOSEN",
        example=(4096, 2048, 768, 32, 4),
        build=_moe,
        small=(_moe(36, 128, 64, 3, 2),),
        board=(_moe(16384, 2048, 768, 128, 8),),
    ),
)
