"""NNX modules. Each has the arguments and the parameters of the Flax module of its name."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_spec.dispatch.fallback import served_by_xla
from pallas_spec.kernels.layers import common, dot


def _value(parameter: nnx.Variable | None) -> Any:
    return None if parameter is None else parameter[...]


def _norm(module: Any, plain: Callable[..., Array], x: Array, mask: Any, residual: Any, centred: bool) -> Any:
    total = x if residual is None else x + residual
    if reason := common.norm_obstacle(module, total, mask):
        normed = served_by_xla(type(module).__name__, reason, plain(total, mask=mask))
        return normed if residual is None else (normed, total)
    parameters = (module.scale, module.bias) if centred else (module.scale,)
    promoted, *values = module.promote_dtype((total, *map(_value, parameters)), dtype=module.dtype)
    dtype = dtypes.canonicalize_dtype(promoted, *values, dtype=module.dtype)
    if (
        residual is not None
        and promoted.dtype == total.dtype
        and module.promote_dtype is dtypes.promote_dtype
    ):
        return common.norm(module, x, residual, dtype, *values)
    normed = common.norm(module, promoted, None, dtype, *values)
    return normed if residual is None else (normed, total)


class RMSNorm(nnx.RMSNorm):
    """Norms `x`. With `residual`, it norms `x + residual` in the same pass and returns `(normed, sum)`."""

    def __call__(self, x: Array, mask: Array | None = None, *, residual: Array | None = None) -> Any:
        return _norm(self, super().__call__, x, mask, residual, centred=False)


class LayerNorm(nnx.LayerNorm):
    """Norms `x`. With `residual`, it norms `x + residual` in the same pass and returns `(normed, sum)`."""

    def __call__(self, x: Array, *, mask: Array | None = None, residual: Array | None = None) -> Any:
        return _norm(self, super().__call__, x, mask, residual, centred=True)


class Embed(nnx.Embed):
    """Looks up rows, and sums their gradient in float32. `attend` reads the table in place."""

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        plain = functools.partial(super().__call__, out_sharding=out_sharding)
        promote = lambda x: self.promote_dtype((x,), dtype=self.dtype, inexact=False)[0]
        elementwise = self.promote_dtype is dtypes.promote_dtype
        return common.embed(self.embedding[...], inputs, promote, elementwise, plain, out_sharding)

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
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: nnx.Initializer = nnx.nn.linear.default_kernel_init,
        bias_init: nnx.Initializer = nnx.nn.linear.default_bias_init,
        kernel_metadata: Mapping[str, Any] | None = None,
        down_kernel_metadata: Mapping[str, Any] | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        types: Any = {"dtype": dtype, "param_dtype": param_dtype, "precision": precision}
        inits: Any = {"kernel_init": kernel_init, "bias_init": bias_init, "rngs": rngs}
        linear: Callable[..., nnx.Linear] = functools.partial(nnx.Linear, use_bias=use_bias, **types, **inits)
        self.gate_proj = linear(features, hidden_features, kernel_metadata=kernel_metadata or {})
        self.up_proj = linear(features, hidden_features, kernel_metadata=kernel_metadata or {})
        self.down_proj = linear(hidden_features, features, kernel_metadata=down_kernel_metadata or {})
        self.activation, self.dtype, self.precision = activation, dtype, precision

    def __call__(self, x: Array, *, residual: Array | None = None, out_sharding: Any = None) -> Array:
        """Applies the MLP, and adds `residual` in the last matmul's epilogue."""
        layers = (self.gate_proj, self.up_proj, self.down_proj)
        projections = [(layer.kernel[...], _value(layer.bias)) for layer in layers]
        return common.gated_mlp(self, x, projections, residual, out_sharding)
