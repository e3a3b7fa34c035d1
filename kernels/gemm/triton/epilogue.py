"""Translates an epilogue, which is an elementwise JAX function, into the source of a Triton function."""

from collections.abc import Callable, Sequence

import jax

from pallas_spec.kernels.gemm.activation import ElementwiseProgram
from pallas_spec.triton_bridge.codegen import literal

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# Every operation that is left once an activation is in its form for kernels.
_FORMS = {
    **{name: f"{{0}} {operator} {{1}}" for name, operator in _OPERATORS.items()},
    **{name: f"tl.{name}({{0}})" for name in ("abs", "exp", "exp2", "log", "rsqrt", "sqrt")},
    "clamp": "tl.clamp({1}, {0}, {2}, tl.PropagateNan.ALL)",
    "max": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "min": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "neg": "{0} * -1.0",
    "select_n": "tl.where({0}, {2}, {1})",
    "square": "{0} * {0}",
}


def source_of(fn: Callable[..., Sequence[jax.Array]], inputs: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the parameters and lines of a function from float32 blocks to a tuple of them."""
    program, lines = ElementwiseProgram.trace(fn, (), inputs), []
    for value, (operation, arguments, parameter) in enumerate(program.steps, inputs):
        names = [f"v{i}" for i in arguments]
        if operation == "constant":
            expression = f"tl.full((), {literal(float.fromhex(parameter))}, tl.float32)"
        elif operation == "integer_pow":  # Its rule leaves only exponents above 1.
            expression = " * ".join(names * parameter)
        else:
            expression = _FORMS[operation].format(*names)
        lines.append(f"v{value} = {expression}")
    results = ", ".join(f"v{i}" for i in program.results)
    return tuple(f"v{i}" for i in range(inputs)), (*lines, f"return ({results},)")
