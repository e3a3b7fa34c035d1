"""NNX modules. Each has the arguments and the parameters of the Flax module of its name."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jax import Array

from pallas_spec.kernels.layers import common, dot
from pallas_spec.kernels.layers.common import served_by_xla


def _value(parameter: nnx.Variable | None) -> Any:
    return None if parameter is None else parameter[...]


def _norm(module: Any, plain: Callable[..., Array], x: Array, mask: Any, residual: Any, centred: bool) -> Any:
    total = x if residual is None else x + residual
    if reason := common.norm_obstacle(module, total, mask):
        normed = served_by_xla(type(module).__name__, reason, plain(total, mask=mask))
        return normed if residual is None else (normed, total)
    parameters = (module.scale, module.bias) if centred else (module.scale,)
    promoted, scale, *bias = module.promote_dtype((total, *map(_value, parameters)), dtype=module.dtype)
    dtype = dtypes.canonicalize_dtype(promoted, scale, *bias, dtype=module.dtype)
    norm = lambda x, residual: common.norm(
        x, residual, scale, bias[0] if bias else None, dtype=dtype, epsilon=module.epsilon, centred=centred
    )
    if residual is None:
        return norm(promoted, None)
    fusable = promoted.dtype == total.dtype and module.promote_dtype is dtypes.promote_dtype
    return norm(x, residual) if fusable else (norm(promoted, None), total)


class RMSNorm(nnx.RMSNorm):
    """With `residual`, it norms `x + residual` in the same pass, and returns `(normed, sum)`."""

    def __call__(self, x: Array, mask: Array | None = None, *, residual: Array | None = None) -> Any:
        return _norm(self, super().__call__, x, mask, residual, centred=False)


class LayerNorm(nnx.LayerNorm):
    """With `residual`, it norms `x + residual` in the same pass, and returns `(normed, sum)`."""

    def __call__(self, x: Array, *, mask: Array | None = None, residual: Array | None = None) -> Any:
        return _norm(self, super().__call__, x, mask, residual, centred=True)


class Embed(nnx.Embed):
    """Its gradient is summed in float32. `attend` reads the table in place."""

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        table = self.embedding[...]
        if reason := common.embed_obstacle(table):
            return served_by_xla("Embed", reason, super().__call__(inputs, out_sharding))
        promote = lambda x: self.promote_dtype((x,), dtype=self.dtype, inexact=False)[0]
        return _placed(
            common.embed(table, inputs, promote, self.promote_dtype is dtypes.promote_dtype), out_sharding
        )

    def attend(self, query: Array, out_sharding: Any = None) -> Array:
        return dot.attend(*self.promote_dtype((query, self.embedding[...]), dtype=self.dtype), out_sharding)


class GatedMLP(nnx.Module):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`, with the parameters of three `nnx.Linear`s.

    Args:
      features: The width of the input and of the output.
      hidden_features: The width between the projections.
      activation: Any function. An elementwise one is fused.
      kernel_metadata: For `gate_proj` and `up_proj`, such as their sharding.
      down_kernel_metadata: For `down_proj`.

    The others are as in `nnx.Linear`.
    """

    def __init__(
        self,
        features: int,
        hidden_features: int,
        *,
        activation: Callable[[Array], Array] = jax.nn.silu,
        use_bias: bool = False,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        precision: Any = None,
        kernel_init: nnx.Initializer = nnx.nn.linear.default_kernel_init,
        bias_init: nnx.Initializer = nnx.nn.linear.default_bias_init,
        kernel_metadata: Mapping[str, Any] | None = None,
        down_kernel_metadata: Mapping[str, Any] | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        linear = lambda inputs, outputs, metadata: nnx.Linear(
            inputs,
            outputs,
            use_bias=use_bias,
            dtype=dtype,
            param_dtype=param_dtype,
            precision=precision,
            kernel_init=kernel_init,
            bias_init=bias_init,
            kernel_metadata=metadata or {},
            rngs=rngs,
        )
        self.gate_proj = linear(features, hidden_features, kernel_metadata)
        self.up_proj = linear(features, hidden_features, kernel_metadata)
        self.down_proj = linear(hidden_features, features, down_kernel_metadata)
        self.activation, self.dtype, self.precision = activation, dtype, precision

    def __call__(self, x: Array, *, residual: Array | None = None, out_sharding: Any = None) -> Array:
        """`residual` is added in the last product's epilogue."""
        layers = (self.gate_proj, self.up_proj, self.down_proj)
        projections = [(layer.kernel[...], _value(layer.bias)) for layer in layers]
        return _placed(common.gated_mlp(self, x, projections, residual), out_sharding)


def _placed(x: Array, out_sharding: Any) -> Array:
    return x if out_sharding is None else jax.sharding.reshard(x, out_sharding)
