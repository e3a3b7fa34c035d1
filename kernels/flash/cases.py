"""Attention's workloads."""

import dataclasses
import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_spec.kernels.flash.api import attention
from pallas_spec.kernels.flash.ops import TILE_TOKENS
from pallas_spec.triton_bridge import import_cleanly
from pallas_spec.workload import Suite, Workload, normal

SPAN = 512  # Of a window, and of the mean document.
TARGETS = {
    "packed": "3x the best JAX peer, 1.25x FlexAttention",
    "causal": "level with cuDNN, ahead of Tokamax",
    "full": "level with cuDNN, ahead of Tokamax",
    "window": "level with cuDNN, ahead of Tokamax",
}
DROPOUT_RATE = 0.1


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


def with_dropout(batch: int, length: int, heads: int, size: int) -> Workload:
    """Causal self-attention as in GPT-2. Peers draw other masks, so their results could not be checked."""
    base = training(batch, length, heads, heads, size)

    def fn(q: Any, k: Any, v: Any, key: Array) -> Any:
        return base.fn(q, k, v, dropout_rate=DROPOUT_RATE, dropout_key=key)

    return dataclasses.replace(
        base,
        name=base.name.replace("causal", "dropout"),
        fn=fn,
        args=lambda: (*base.args(), jax.random.PRNGKey(0)),
        peers={},
        forms={},
        target="",
    )


def peers(is_causal: bool, window: int | None, sparse: bool) -> dict[str, Callable[..., Any]]:
    """`window` counts the keys that a query sees, its own included. FlexAttention is for `sparse` masks."""
    masks = {"is_causal": is_causal, "local_window_size": window and (window - 1, 0)}

    def cudnn(q: Array, k: Array, v: Array, ids: Array | None = None) -> Array:
        return jax.nn.dot_product_attention(q, k, v, mask=_dense(ids), implementation="cudnn", **masks)  # type: ignore[call-overload]

    def tokamax(q: Array, k: Array, v: Array, ids: Array | None = None) -> Array:
        attend = import_cleanly("tokamax").dot_product_attention
        return attend(q, k, v, mask=_dense(ids), implementation="mosaic", **masks)

    return {"cudnn": cudnn, "tokamax": tokamax, **({"flex": _Flex(is_causal, window)} if sparse else {})}


def _dense(ids: Array | None) -> Array | None:
    return None if ids is None else ids[:, None, :, None] == ids[:, None, None, :]


class _Flex:
    """PyTorch's FlexAttention, forward and backward. Its block mask is built once, outside the timing."""

    whole_step = True

    def __init__(self, is_causal: bool, window: int | None) -> None:
        self.is_causal, self.window = is_causal, window
        self.block_masks: dict[Any, Any] = {}

    @functools.cached_property
    def modules(self) -> tuple[Any, Any, Any]:
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # No pool of processes beside JAX.
        torch, flex = map(importlib.import_module, ("torch", "torch.nn.attention.flex_attention"))
        return torch, flex, torch.compile(flex.flex_attention, dynamic=False)

    def __call__(self, *inputs: Array) -> Any:
        torch, flex, attend = self.modules
        q, k, v, *ids, cotangent = map(torch.from_dlpack, inputs)

        def visible(b: Any, _: Any, i: Any, j: Any) -> Any:
            seen = j <= i if self.is_causal else j >= 0
            seen = seen & (i - j < self.window) if self.window else seen
            return seen & (ids[0][b, i] == ids[0][b, j]) if ids else seen

        if q.shape not in self.block_masks:
            batch = q.shape[0] if ids else None
            self.block_masks[q.shape] = flex.create_block_mask(visible, batch, None, q.shape[1], k.shape[1])
        operands = [x.requires_grad_() for x in (q, k, v)]
        heads_first = (x.transpose(1, 2) for x in operands)
        out = attend(*heads_first, block_mask=self.block_masks[q.shape], enable_gqa=True).transpose(1, 2)
        gradients = torch.autograd.grad(out, operands, cotangent)
        torch.cuda.synchronize()  # JAX does not wait for PyTorch's stream, and nor would the timer.
        out, *gradients = (jax.dlpack.from_dlpack(x.detach().contiguous()) for x in (out, *gradients))
        return out, tuple(gradients)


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
            with_dropout(8, 1024, 12, 64),
        ],
    ),
)
