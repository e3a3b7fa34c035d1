"""`moe` and the checks of its arguments."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_spec import backend, entry, settings
from pallas_spec.descriptors.quantized import is_quantized
from pallas_spec.descriptors.scatter import as_array
from pallas_spec.descriptors.view import Operand, materialize
from pallas_spec.dtypes import require_floats, require_integers
from pallas_spec.kernels.experts.mixture import Operands
from pallas_spec.kernels.experts.ops import MOE
from pallas_spec.kernels.gemm.activation import Activation, Function, NotFusable, fuse
from pallas_spec.kernels.gemm.operands import Factor, Precision, promoted_factors, resolved_precision
from pallas_spec.sizes import at_least_int32

CAPACITY_FACTOR = 1.5


def moe(
    x: Operand,
    experts: Any,
    weights: Operand,
    w_gate: Factor,
    w_up: Factor,
    w_down: Factor,
    *,
    activation: Function = jax.nn.silu,
    b_gate: Operand | None = None,
    b_up: Operand | None = None,
    b_down: Operand | None = None,
    capacity_factor: float = CAPACITY_FACTOR,
    precision: Precision = None,
    out_sharding: Any = None,
) -> Array:
    """Sums for each token the gated MLPs of its chosen experts, times their weights. No token is dropped.

    An expert gives `(activation(x @ w_gate + b_gate) * (x @ w_up + b_up)) @ w_down + b_down`.

    Args:
      x: [..., width], an array or a view.
      experts: [..., k] integers. One that is negative or too large makes its token's result NaN.
      weights: [..., k], of any float dtype.
      w_gate: [E, width, hidden]. The dtypes of `x` and the three matrices are promoted. Each matrix
        may be `Quantized`, and then takes the others' dtype.
      w_up: Of the same shape. The two may be views of one array.
      w_down: [E, hidden, out].
      activation: An elementwise function.
      b_gate: [E, hidden], of any float dtype.
      b_up: [E, hidden].
      b_down: [E, out].
      capacity_factor: With the experts sharded, a device's buffers hold this many times its even share of the
        choices. If it gets more, it takes further rounds.
      precision: For float32 operands, in place of `jax.default_matmul_precision`.
      out_sharding: The result's, on explicit mesh axes. By default that of the tokens.
    """
    operands = x, as_array(experts), weights, w_gate, w_up, w_down, b_gate, b_up, b_down
    options: Any = {"capacity_factor": capacity_factor, "precision": precision, "out_sharding": out_sharding}
    return _moe(*operands, activation=_elementwise(activation), **options)


@entry("activation", "capacity_factor", "precision", "out_sharding")
def _moe(
    x: Operand,
    experts: Array,
    weights: Operand,
    w_gate: Factor,
    w_up: Factor,
    w_down: Factor,
    b_gate: Operand | None,
    b_up: Operand | None,
    b_down: Operand | None,
    *,
    activation: Activation,
    capacity_factor: float,
    precision: Precision,
    out_sharding: Any,
) -> Array:
    require_integers("moe", experts=experts)
    require_floats("moe", weights=weights, b_gate=b_gate, b_up=b_up, b_down=b_down)
    if is_quantized(x):
        raise TypeError("moe: `x` must be floats, but is quantized. Pass x.dequantize().")
    x, w_gate, w_up, w_down = promoted_factors("moe", x=x, w_gate=w_gate, w_up=w_up, w_down=w_down)
    operands = Operands(x, w_gate, w_up, w_down, experts, weights, b_gate, b_up, b_down)
    _check_shapes(operands)
    if not (isinstance(capacity_factor, int | float) and capacity_factor > 0):
        raise ValueError(f"moe: `capacity_factor` must be positive, but got {capacity_factor}. Try 1.5.")

    experts = at_least_int32(experts)
    known = (experts >= 0) & (experts < w_gate.shape[0])
    operands = operands._replace(
        experts=jnp.where(known, experts.astype(jnp.int32), -1),
        weights=jnp.where(known, materialize(weights), jnp.nan),
        b_gate=jnp.zeros_like(materialize(b_up)) if b_gate is None and b_up is not None else b_gate,
    )
    options = {"precision": resolved_precision(precision, x.dtype), "capacity_factor": float(capacity_factor)}
    call = MOE.placed((*x.shape[:-1], w_down.shape[2]), out_sharding)
    return call(*operands, activation=activation, share=1.0, saves=False, **options)


def _check_shapes(o: Operands) -> None:
    if not o.x.ndim or o.experts.ndim != o.x.ndim or o.experts.shape[:-1] != o.x.shape[:-1]:
        raise ValueError(
            f"moe takes x [..., width] and experts [..., k], but got {o.x.shape} and {o.experts.shape}. "
            f"For one expert a token, pass experts[..., None]."
        )
    gate, down = o.w_gate.shape, o.w_down.shape
    if len(gate) != 3 or len(down) != 3 or gate[1] != o.x.shape[-1] or down[:2] != gate[::2]:
        raise ValueError(
            f"moe takes w_gate [E, width, hidden] and w_down [E, hidden, out] with width {o.x.shape[-1]}, "
            f"but got {gate} and {down}. For weights stored as [E, out, in], pass ps.view(w).mT."
        )
    shapes = {
        "weights": o.experts.shape,
        "w_up": gate,
        "b_gate": gate[::2],
        "b_up": gate[::2],
        "b_down": down[::2],
    }
    for name, shape in shapes.items():
        if (given := getattr(o, name)) is not None and given.shape != shape:
            raise ValueError(f"moe: `{name}` must have shape {shape}, but got {given.shape}. Broadcast it.")


def _elementwise(fn: Function) -> Activation:
    """Compiles the activation, for the xla backend and for float64 too: it must be an option of the op."""
    element: Any = jax.ShapeDtypeStruct((2, 2), jnp.float32)
    try:
        with backend("auto"):
            activation = fuse(fn, "moe", element, element)
    except NotFusable as reason:
        raise ValueError(
            f"moe: `activation` must be an elementwise function that a kernel can run, but {reason}. "
            f"For any other, build the block from gather and ragged_dot."
        ) from None
    if activation.fn is None and settings.current().backend == "xla":
        return dataclasses.replace(activation, fn=_WithSlope(activation))
    return activation


@dataclasses.dataclass(frozen=True)
class _WithSlope:
    """An activation for JAX to differentiate, with the derivative that its `custom_jvp` gave when traced."""

    activation: Activation

    def __call__(self, x: Array) -> Array:
        call = jax.custom_jvp(lambda x: self.activation(x, slope=False, fused=False)[0])
        call.defjvps(lambda tangent, _, x: tangent * self.activation(x, slope=True, fused=False)[1])
        return call(x)
