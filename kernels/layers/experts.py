"""A mixture of experts with its router and balance loss: what both kinds of module compute, and NNX's."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_spec import kernels
from pallas_spec.dtypes import wide
from pallas_spec.kernels.experts.api import CAPACITY_FACTOR
from pallas_spec.kernels.layers.common import promote_dtype

default_expert_init = jax.nn.initializers.lecun_normal(batch_axis=0)


def parameter_shapes(module: Any, features: int) -> dict[str, tuple[int, ...]]:
    """Checks the module's sizes. But for the router, the names are those of `kernels.moe`'s arguments."""
    count, hidden = module.num_experts, module.hidden_features
    if not 1 <= module.num_chosen <= count:
        raise ValueError(
            f"MoE: a token takes from 1 to all {count} experts, but `num_chosen` is {module.num_chosen}. "
            f"The order of the arguments is hidden_features, num_experts, num_chosen."
        )
    inward = count, features, hidden
    shapes = {
        "router": (features, count),
        "w_gate": inward,
        "w_up": inward,
        "w_down": (count, hidden, features),
    }
    biases = {"b_gate": (count, hidden), "b_up": (count, hidden), "b_down": (count, features)}
    return {**shapes, **(biases if module.use_bias else {})}


def balance_loss(probabilities: Array, experts: Array, mask: Array | None = None) -> Array:
    """Returns E times the sum over the experts of their share of the choices times their mean probability.

    That is the Switch Transformer's loss. It is 1 if either is uniform.
    """
    count, tokens = probabilities.shape[-1], tuple(range(experts.ndim - 1))
    counted = True if mask is None else mask.astype(bool)[..., None]
    choices = jax.nn.one_hot(experts, count, dtype=probabilities.dtype).sum(-2)
    choices, probabilities = (jnp.where(counted, x, 0).sum(tokens) for x in (choices, probabilities))
    total = jnp.maximum(choices.sum(), 1)
    return count * experts.shape[-1] * (choices / total * probabilities / total).sum()


def mixture(
    module: Any, x: Array, parameters: Mapping[str, Array], mask: Array | None, out_sharding: Any = None
) -> tuple[Array, Array]:
    """Routes the tokens in float32, and returns their experts' output and the balance loss."""
    if mask is not None:
        if mask.shape != x.shape[:-1]:
            raise ValueError(
                f"MoE: `mask` needs the tokens' shape {x.shape[:-1]}, but got {mask.shape}. Broadcast it."
            )
        x = jnp.where(mask.astype(bool)[..., None], x, 0)
    x, *values = promote_dtype((x, *parameters.values()), dtype=module.dtype)
    operands: dict[str, Any] = dict(zip(parameters, values, strict=True))
    logits = kernels.matmul(x, operands.pop("router"), out_dtype=wide(x.dtype), precision=module.precision)
    probabilities = jax.nn.softmax(logits)
    # For `lax.top_k`, XLA would gather the tokens of all devices.
    experts = jnp.argsort(-logits, axis=-1)[..., : module.num_chosen]
    weights = jnp.take_along_axis(probabilities, experts, axis=-1)
    weights = weights / weights.sum(-1, keepdims=True) if module.normalize else weights
    options = {name: getattr(module, name) for name in ("activation", "capacity_factor", "precision")}
    y = kernels.moe(x, experts, weights, **operands, **options, out_sharding=out_sharding)
    return y, balance_loss(probabilities, experts, mask)


class MoE(nnx.Module):
    """A router and `num_experts` gated MLPs, of which each token takes the `num_chosen` likeliest.

    Args:
      features: The width of the input and of the output.
      hidden_features: The width inside an expert.
      activation: An elementwise function.
      normalize: Whether a token's chosen probabilities are scaled to add up to 1.
      use_bias: Whether the experts have biases. The router has none.
      capacity_factor: As in `kernels.moe`. It sizes buffers, and drops no token.
      kernel_init: For the experts' matrices, whose first dimension is the experts'.
      kernel_metadata: For `w_gate` and `w_up`, such as their sharding.
      down_kernel_metadata: For `w_down`. By default `kernel_metadata`.

    The others are as in `nnx.Linear`.
    """

    def __init__(
        self,
        features: int,
        hidden_features: int,
        num_experts: int,
        num_chosen: int,
        *,
        activation: Callable[[Array], Array] = jax.nn.silu,
        normalize: bool = True,
        use_bias: bool = False,
        capacity_factor: float = CAPACITY_FACTOR,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        router_init: nnx.Initializer = nnx.nn.linear.default_kernel_init,
        kernel_init: nnx.Initializer = default_expert_init,
        bias_init: nnx.Initializer = nnx.nn.linear.default_bias_init,
        kernel_metadata: Mapping[str, Any] | None = None,
        down_kernel_metadata: Mapping[str, Any] | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.features, self.hidden_features, self.use_bias = features, hidden_features, use_bias
        self.num_experts, self.num_chosen, self.normalize = num_experts, num_chosen, normalize
        self.activation, self.capacity_factor = activation, capacity_factor
        self.dtype, self.precision = dtype, precision
        down = kernel_metadata if down_kernel_metadata is None else down_kernel_metadata
        metadata = {"w_gate": kernel_metadata, "w_up": kernel_metadata, "w_down": down}
        for name, shape in parameter_shapes(self, features).items():
            init = router_init if name == "router" else kernel_init if name in metadata else bias_init
            setattr(
                self, name, nnx.Param(init(rngs.params(), shape, param_dtype), **metadata.get(name) or {})
            )

    def __call__(
        self, x: Array, *, mask: Array | None = None, out_sharding: Any = None
    ) -> tuple[Array, Array]:
        """Returns the output and the balance loss. That leaves out masked tokens, which count as zeros."""
        parameters = {name: getattr(self, name)[...] for name in parameter_shapes(self, self.features)}
        return mixture(self, x, parameters, mask, out_sharding)
