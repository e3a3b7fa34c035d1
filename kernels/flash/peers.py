"""Other libraries' attention, for the benchmark. Each takes q, k, v and perhaps segment ids."""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from pallas_spec.triton_bridge import import_cleanly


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
