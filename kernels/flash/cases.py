"""Attention's workloads."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_spec.kernels.flash.api import attention
from pallas_spec.kernels.flash.ops import TILE_TOKENS
from pallas_spec.kernels.flash.peers import peers
from pallas_spec.workload import Suite, Workload, normal

SPAN = 512  # Of a window, and of the mean document.
TARGETS = {
    "packed": "3x the best JAX peer, 1.25x FlexAttention",
    "causal": "level with cuDNN, ahead of Tokamax",
    "full": "level with cuDNN, ahead of Tokamax",
    "window": "level with cuDNN, ahead of Tokamax",
}


def documents(batch: int, length: int, mean: int) -> np.ndarray:
    """Segment ids for documents of random lengths."""
    return np.cumsum(np.random.default_rng(0).random((batch, length)) < 1 / mean, axis=1, dtype=np.int32)


def training(
    batch: int,
    length: int,
    heads: int,
    kv_heads: int,
    size: int,
    dtype: Any = jnp.bfloat16,
    kind: str = "causal",
    span: int = SPAN,
) -> Workload:
    """Self-attention with gradients. `kind` is a key of `TARGETS`."""
    if heads % kv_heads:
        raise ValueError(f"The heads must be a multiple of the key heads, but got {heads} and {kv_heads}.")
    is_causal, window = kind != "full", span if kind == "window" else None
    ids = documents(batch, length, span) if kind == "packed" else None

    def fn(q: Any, k: Any, v: Any, ids: Any = None, **options: Any) -> Any:
        sides = window and (window - 1, 0)
        return attention(q, k, v, is_causal=is_causal, local_window_size=sides, segment_ids=ids, **options)

    def args() -> tuple[Any, ...]:
        qkv = (normal(i, (batch, length, n, size), dtype) for i, n in enumerate((heads, kv_heads, kv_heads)))
        return *qkv, *(() if ids is None else (jnp.asarray(ids),))

    if ids is not None:
        pairs = sum(int(n) * (int(n) + 1) // 2 for row in ids for n in np.bincount(row))
    else:
        seen = np.minimum(np.arange(1, length + 1), window or length)
        pairs = batch * (int(seen.sum()) if is_causal else length**2)
    return Workload(
        name=f"{kind}-{batch}x{length}x{heads}x{kv_heads}x{size}",
        fn=fn,
        args=args,
        grad=(0, 1, 2),
        flops=14 * pairs * heads * size,  # Two matmuls forward, and five backward.
        bytes=6 * batch * length * (heads + kv_heads) * size * jnp.dtype(dtype).itemsize,
        peers=peers(is_causal, window, sparse=kind in ("packed", "window")),
        forms={"deterministic": functools.partial(fn, deterministic=True)},
        gradient_tile=TILE_TOKENS * heads * size,
        target=TARGETS[kind],
    )


SUITES = (
    Suite(
        name="attention",
        dims="BxTxNxKxH",
        example=(4, 4096, 32, 8, 128),
        build=training,
        small=[training(1, 264, 2, 1, 128, kind="packed", span=100)],
        board=[
            *(
                training(4, 4096, *heads, kind=kind)
                for kind in TARGETS
                for heads in ((32, 8, 128), (9, 3, 64))
            ),
            training(32, 512, 32, 8, 128),
            training(1, 32768, 32, 8, 128),
        ],
    ),
)
