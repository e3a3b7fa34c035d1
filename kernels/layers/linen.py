"""Linen modules. Each has the fields, parameters and automatic name of the Flax module it replaces."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from flax.linen import dtypes
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_spec.dispatch.fallback import served_by_xla
from pallas_spec.kernels.experts.api import CAPACITY_FACTOR
from pallas_spec.kernels.layers import common, dot, experts


def promote_dtype(*args: Any, dtype: Any = None, inexact: bool = True) -> list[Any]:
    """Is `layers.promote_dtype` with Linen's signature."""
    return list(common.promote_dtype(args, dtype=dtype, inexact=inexact))


def _norm(module: Any, plain: Callable[..., Array], x: Array, mask: Any, residual: Any, centred: bool) -> Any:
    total = x if residual is None else x + residual
    if reason := common.norm_obstacle(module, total, mask):
        normed = served_by_xla(type(module).__name__, reason, plain(total, mask=mask))
        return normed if residual is None else (normed, total)
    parameter = lambda name, init: module.param(name, init, total.shape[-1:], module.param_dtype)
    parameters = [parameter("scale", module.scale_init) if module.use_scale else None]
    if centred:
        parameters.append(parameter("bias", module.bias_init) if module.use_bias else None)
    dtype = dtypes.canonicalize_dtype(total, *parameters, dtype=module.dtype)
    return common.norm(module, x, residual, dtype, *parameters)


class RMSNorm(linen.RMSNorm):
    """Norms `x`. With `residual`, it norms `x + residual` in the same pass and returns `(normed, sum)`."""

    @linen.compact
    def __call__(self, x: Array, *, mask: Array | None = None, residual: Array | None = None) -> Any:
        return _norm(self, super().__call__, x, mask, residual, centred=False)


class LayerNorm(linen.LayerNorm):
    """Norms `x`. With `residual`, it norms `x + residual` in the same pass and returns `(normed, sum)`."""

    @linen.compact
    def __call__(self, x: Array, *, mask: Array | None = None, residual: Array | None = None) -> Any:
        return _norm(self, super().__call__, x, mask, residual, centred=True)


class Embed(linen.Embed):
    """Looks up rows, and sums their gradient in float32. `attend` reads the table in place."""

    def __call__(self, inputs: Array) -> Array:
        promote: Any = lambda x: self.promote_dtype(x, dtype=self.dtype, inexact=False)[0]
        elementwise = self.promote_dtype is dtypes.promote_dtype
        return common.embed(self.embedding, inputs, promote, elementwise, super().__call__)

    def attend(self, query: Array) -> Array:
        promoted: Any = self.promote_dtype(query, self.embedding, dtype=self.dtype)
        return dot.attend(*promoted)


class _Projection(linen.Dense):
    """Returns the parameters of a `Dense` in place of its product."""

    @linen.compact
    def __call__(self, inputs: int) -> common.KernelAndBias:  # type: ignore[override]
        kernel = self.param("kernel", self.kernel_init, (inputs, self.features), self.param_dtype)
        if not self.use_bias:
            return kernel, None
        return kernel, self.param("bias", self.bias_init, (self.features,), self.param_dtype)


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
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: lax.PrecisionLike = None
    kernel_init: linen.initializers.Initializer = linen.linear.default_kernel_init
    down_kernel_init: linen.initializers.Initializer | None = None
    bias_init: linen.initializers.Initializer = linen.initializers.zeros

    @linen.compact
    def __call__(self, x: Array, *, residual: Array | None = None) -> Array:
        """Applies the MLP, and adds `residual` in the last matmul's epilogue."""

        def projection(name: str, inputs: int, outputs: int, init: Any) -> common.KernelAndBias:
            fields: Any = {"param_dtype": self.param_dtype, "kernel_init": init, "bias_init": self.bias_init}
            return _Projection(outputs, self.use_bias, name=name, **fields)(inputs)

        width, hidden = x.shape[-1], self.hidden_features
        projections = [
            projection("gate_proj", width, hidden, self.kernel_init),
            projection("up_proj", width, hidden, self.kernel_init),
            projection("down_proj", hidden, width, self.down_kernel_init or self.kernel_init),
        ]
        return common.gated_mlp(self, x, projections, residual)


class MoE(linen.Module):
    """A router and `num_experts` gated MLPs, of which each token takes `num_chosen`. See `layers.MoE`.

    Attributes:
      kernel_init: For `w_gate` and `w_up`, whose first dimension is the experts'.
      down_kernel_init: For `w_down`, where its partitioning differs. By default `kernel_init`.
    """

    hidden_features: int
    num_experts: int
    num_chosen: int
    activation: Callable[[Array], Array] = jax.nn.silu
    normalize: bool = True
    use_bias: bool = False
    capacity_factor: float = CAPACITY_FACTOR
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: lax.PrecisionLike = None
    router_init: linen.initializers.Initializer = linen.linear.default_kernel_init
    kernel_init: linen.initializers.Initializer = experts.default_expert_init
    down_kernel_init: linen.initializers.Initializer | None = None
    bias_init: linen.initializers.Initializer = linen.initializers.zeros

    @linen.compact
    def __call__(self, x: Array, *, mask: Array | None = None) -> tuple[Array, Array]:
        """Returns the output and the balance loss, which leaves out the tokens whose `mask` is False."""
        inits = {"router": self.router_init, "w_gate": self.kernel_init, "w_up": self.kernel_init}
        inits["w_down"] = self.down_kernel_init or self.kernel_init
        parameters = {
            name: self.param(name, inits.get(name, self.bias_init), shape, self.param_dtype)
            for name, shape in experts.parameter_shapes(self, x.shape[-1]).items()
        }
        return experts.mixture(self, x, parameters, mask)
