"""Linen modules. Each has the fields, parameters and automatic name of the Flax module it replaces."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from flax.linen import dtypes
from jax import Array

from pallas_spec.kernels.layers import common, dot
from pallas_spec.kernels.layers.common import served_by_xla


def _norm(module: Any, plain: Callable[..., Array], x: Array, mask: Any, residual: Any, centred: bool) -> Any:
    total = x if residual is None else x + residual
    if reason := common.norm_obstacle(module, total, mask):
        normed = served_by_xla(type(module).__name__, reason, plain(total, mask=mask))
        return normed if residual is None else (normed, total)
    parameter = lambda name, init: module.param(name, init, total.shape[-1:], module.param_dtype)
    scale = parameter("scale", module.scale_init) if module.use_scale else None
    bias = parameter("bias", module.bias_init) if centred and module.use_bias else None
    dtype = dtypes.canonicalize_dtype(total, scale, bias, dtype=module.dtype)
    return common.norm(x, residual, scale, bias, dtype=dtype, epsilon=module.epsilon, centred=centred)


class RMSNorm(linen.RMSNorm):
    """With `residual`, it norms `x + residual` in the same pass, and returns `(normed, sum)`."""

    @linen.compact
    def __call__(self, x: Array, *, mask: Array | None = None, residual: Array | None = None) -> Any:
        return _norm(self, super().__call__, x, mask, residual, centred=False)


class LayerNorm(linen.LayerNorm):
    """With `residual`, it norms `x + residual` in the same pass, and returns `(normed, sum)`."""

    @linen.compact
    def __call__(self, x: Array, *, mask: Array | None = None, residual: Array | None = None) -> Any:
        return _norm(self, super().__call__, x, mask, residual, centred=True)


class Embed(linen.Embed):
    """Its gradient is summed in float32. `attend` reads the table in place."""

    def __call__(self, inputs: Array) -> Array:
        if reason := common.embed_obstacle(self.embedding):
            return served_by_xla("Embed", reason, super().__call__(inputs))
        promote: Any = lambda x: self.promote_dtype(x, dtype=self.dtype, inexact=False)[0]
        return common.embed(self.embedding, inputs, promote, self.promote_dtype is dtypes.promote_dtype)

    def attend(self, query: Array) -> Array:
        promoted: Any = self.promote_dtype(query, self.embedding, dtype=self.dtype)
        return dot.attend(*promoted)


class _Projection(linen.Dense):
    """Gives the parameters of a `Dense` in place of its product."""

    @linen.compact
    def __call__(self, inputs: int) -> Any:  # type: ignore[override]
        kernel = self.param("kernel", self.kernel_init, (inputs, self.features), self.param_dtype)
        bias = (
            self.param("bias", self.bias_init, (self.features,), self.param_dtype) if self.use_bias else None
        )
        return kernel, bias


class GatedMLP(linen.Module):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`, with the parameters of three `Dense`s.

    Attributes:
      hidden_features: The width between the projections. The output is as wide as the input.
      activation: Any function. An elementwise one is fused.
      down_kernel_init: For `down_proj`, where its partitioning differs. By default `kernel_init`.

    The others are as in `Dense`.
    """

    hidden_features: int
    activation: Callable[[Array], Array] = jax.nn.silu
    use_bias: bool = False
    dtype: Any = None
    param_dtype: Any = jnp.float32
    precision: Any = None
    kernel_init: linen.initializers.Initializer = linen.linear.default_kernel_init
    down_kernel_init: linen.initializers.Initializer | None = None
    bias_init: linen.initializers.Initializer = linen.initializers.zeros

    @linen.compact
    def __call__(self, x: Array, *, residual: Array | None = None) -> Array:
        """`residual` is added in the last product's epilogue."""

        def projection(name: str, inputs: int, outputs: int, init: Any) -> common.Projection:
            fields: Any = {"param_dtype": self.param_dtype, "kernel_init": init, "bias_init": self.bias_init}
            return _Projection(outputs, self.use_bias, name=name, **fields)(inputs)

        width, hidden = x.shape[-1], self.hidden_features
        projections = [
            projection("gate_proj", width, hidden, self.kernel_init),
            projection("up_proj", width, hidden, self.kernel_init),
            projection("down_proj", hidden, width, self.down_kernel_init or self.kernel_init),
        ]
        return common.gated_mlp(self, x, projections, residual)
