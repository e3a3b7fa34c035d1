"""The dense products in plain JAX, and the epilogues that they share with the kernels.

A product is rounded to the result's dtype before its epilogue, as in code written with `@`. In float32
it would take twice the memory, and XLA could not leave a bias or a residual to cuBLAS.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_spec import view
from pallas_spec.descriptors.view import Operand
from pallas_spec.dtypes import wide
from pallas_spec.kernels.gemm.activation import Activation
from pallas_spec.kernels.gemm.operands import product
from pallas_spec.kernels.gemm.problem import Epilogue

type Results = Array | tuple[Array, ...]


def apply_epilogue(epilogue: Epilogue, *products: Array) -> Results:
    """Runs an epilogue on whole products."""
    results = epilogue.unfused(products)
    return results[0] if len(results) == 1 else tuple(results)


def matmul_epilogue(
    dtype: DTypeLike, bias: Operand | None, residual: Operand | None, fused: bool = False, **options: Any
) -> Epilogue:
    """Describes matmul's epilogue. If `slope` names a dtype, the activation's derivative is a result too."""
    activation, slope, dtype = options["activation"], options["slope"], options["out_dtype"] or dtype

    def results(x: Array, *residual: Array) -> list[Array]:
        value, *rest = (x,) if activation is None else activation(x, slope=slope is not None, fused=fused)
        return [value + residual[0] if residual else value, *rest]

    dtypes, inputs = (dtype, slope) if slope else (dtype,), () if residual is None else (view(residual),)
    instructions = 0 if activation is None else activation.instructions(slope is not None)
    bias = None if bias is None else view(bias)
    addends = all(x.dtype == dtype and x.is_whole for x in (bias, *inputs) if x is not None)
    xla_fuses = addends and (activation is None or (activation.value.is_chain and not slope))
    return Epilogue(results, dtypes, inputs, bias, instructions=instructions, xla_fuses=xla_fuses)


def matmul(a: Array, b: Array, bias: Array | None, residual: Array | None, **options: Any) -> Results:
    linear = product(a, b, options["precision"], options["out_dtype"] or a.dtype)
    return apply_epilogue(matmul_epilogue(a.dtype, bias, residual, **options), linear)


def glu_epilogue(
    dtype: DTypeLike, dy: Operand | None, activation: Activation, slopes: bool, fused: bool = False, **_: Any
) -> Epilogue:
    """Describes the gate. `slopes` adds gate and up to its results, and `dy` gives their gradients."""

    def results(gate: Array, up: Array, *dy: Array) -> list[Array]:
        if dy:
            return _gate_gradients(activation, fused, dy[0], gate, up)[:2]
        return [activation(gate, slope=False, fused=fused)[0] * up, *((gate, up) if slopes else ())]

    inputs, count = ((), 3 if slopes else 1) if dy is None else ((view(dy),), 2)
    instructions = activation.instructions(dy is not None) + (1 if dy is None else 2)
    return Epilogue(results, (dtype,) * count, inputs, instructions=instructions)


def _gate_gradients(activation: Activation, fused: bool, dy: Array, gate: Array, up: Array) -> list[Array]:
    """Returns the gradients of gate and up, and the gate's result."""
    value, slope = activation(gate, slope=True, fused=fused)
    return [slope * (up * dy), value * dy, value * up]


def gate_gradient_epilogue(
    gate: Operand, up: Operand, activation: Activation, hidden: bool, fused: bool = False, **_: Any
) -> Epilogue:
    """Turns the gradient of the gate's result into those of gate and up. `hidden` adds that result."""
    count = 3 if hidden else 2
    results = lambda *values: _gate_gradients(activation, fused, *values)[:count]
    instructions = activation.instructions(True) + count + 1
    return Epilogue(results, (gate.dtype,) * count, (view(gate), view(up)), instructions=instructions)


def gate_gradients(dy: Array, gate: Array, up: Array, **options: Any) -> Results:
    return apply_epilogue(gate_gradient_epilogue(gate, up, **options), _widened(dy, **options))


def _widened(x: Array, activation: Activation, **_: Any) -> Array:
    """In float32, XLA makes one pass of all that follows, and shares the hidden state between the directions.

    A chain stays in bfloat16, or XLA would keep its tanh in float32 for the backward. float16 could overflow.
    """
    return x if activation.value.is_chain and x.dtype == jnp.bfloat16 else x.astype(wide(x.dtype))


def hidden_gradients(dy: Array, w_down: Array, gate: Array, up: Array, **options: Any) -> Results:
    return gate_gradients(product(dy, w_down, options["precision"], dy.dtype), gate, up, **options)


def glu(x: Array, w_gate: Array, w_up: Array, dy: Array | None, **options: Any) -> Results:
    gate, up = (_widened(product(x, w, options["precision"], x.dtype), **options) for w in (w_gate, w_up))
    return apply_epilogue(glu_epilogue(x.dtype, dy, **options), gate, up)


def glu_input_gradient(d_gate: Array, w_gate: Array, d_up: Array, w_up: Array, **options: Any) -> Array:
    dtype, terms = options["out_dtype"] or d_gate.dtype, ((d_gate, w_gate), (d_up, w_up))
    return jnp.add(*(product(d, w, options["precision"], dtype) for d, w in terms)).astype(dtype)


def glu_weight_gradients(x: Array, d_gate: Array, d_up: Array, **options: Any) -> Results:
    return tuple(product(x, d, options["precision"], x.dtype) for d in (d_gate, d_up))
