"""Turns an activation into a straight-line program that a kernel's epilogue can run.

The callable is traced afresh on each call and compared by what it computes. So equal lambdas share one
compilation and one tuning, and a closure over a changed number does not reuse a stale kernel.
"""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.typing import DTypeLike

from pallas_spec import settings
from pallas_spec.descriptors.view import view
from pallas_spec.dtypes import wide
from pallas_spec.kernels.common.tanh import tanh
from pallas_spec.kernels.gemm.operands import Factor, Layout, product_dtype

Function = Callable[[jax.Array], jax.Array]
type _Step = tuple[str, tuple[int, ...], Any]


def _logistic(x: jax.Array) -> jax.Array:
    """Computes the sigmoid in two special-function instructions. An IEEE division would branch."""
    root = lax.rsqrt(1 + jnp.exp2(x * -math.log2(math.e)))
    return root * root


def _one_minus_logistic(x: jax.Array, logistic: jax.Array) -> jax.Array:
    """Avoids the cancellation in 1 - logistic at a large x, which a slope multiplies by a power of x."""
    return jnp.where(x > 0, jnp.exp2(x * -math.log2(math.e)) * logistic, 1 - logistic)


def _polynomial(series: Sequence[Any], x: jax.Array) -> Any:
    return functools.reduce(lambda total, term: total * x + term, series[::-1])


def _near_zero(x: jax.Array, series: Sequence[float], variable: jax.Array, elsewhere: jax.Array) -> jax.Array:
    """Returns x * polynomial(variable) where `elsewhere` would cancel and lose its relative accuracy."""
    return jnp.where(jnp.abs(x) < 0.25, x * _polynomial(series, variable), elsewhere)


def _expm1(x: jax.Array) -> jax.Array:
    return _near_zero(x, [1 / math.factorial(n) for n in range(1, 8)], x, jnp.exp(x) - 1)


def _log1p(x: jax.Array) -> jax.Array:
    return _near_zero(x, [(-1) ** n / (n + 1) for n in range(11)], x, jnp.log(1 + x))


def _erfc(x: jax.Array) -> jax.Array:
    """Interpolates log(erfc(a)) / a, which is nearly straight. Mosaic lowers no error function."""
    exponent = np.vectorize(lambda a: math.log2(math.erfc(a)) / a)
    series = np.polynomial.Chebyshev.interpolate(exponent, 9, (0, 4)).convert(kind=np.polynomial.Polynomial)
    size = jnp.abs(x)
    tail = jnp.exp2(size * _polynomial(series.coef.tolist(), jnp.minimum(size, 4)))
    return jnp.where(x < 0, 2 - tail, tail)


def _erf(x: jax.Array) -> jax.Array:
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(5)]
    return _near_zero(x, series, x * x, 1 - _erfc(x))


def _integer_pow(x: jax.Array, y: int) -> jax.Array:
    power = x ** abs(y) if abs(y) > 1 else x if y else jnp.ones_like(x)
    return power if y >= 0 else 1 / power


def _tanh_gelu(x: jax.Array) -> jax.Array:
    return x * jax.nn.sigmoid(x * (math.sqrt(8 / math.pi) + math.sqrt(8 / math.pi) * 0.044715 * (x * x)))


_ARITHMETIC = "add sub mul div neg abs square sqrt rsqrt exp exp2"
_COMPARISONS = "eq ne lt le gt ge max min clamp select_n"
# What each elementwise primitive becomes in a kernel.
_RULES: dict[str, Callable[..., Any]] = {
    **{name: getattr(lax, name) for name in f"{_ARITHMETIC} {_COMPARISONS}".split()},
    "add_any": lax.add,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "not": lambda x: jnp.where(x, np.float32(1), 0) == 0,  # Mosaic's own rule fails on booleans.
    "sign": lambda x: jnp.where(x > 0, 1, jnp.where(x < 0, -1, x)),
    "integer_pow": _integer_pow,
    "erf": _erf,
    "erfc": _erfc,
    "exp_neg_sq": lambda x: jnp.exp(-x * x),
    "expm1": _expm1,
    "log": lambda x: jnp.where(jnp.abs(x - 1) < 0.25, _log1p(x - 1), jnp.log(x)),
    "log1p": _log1p,
    "logistic": _logistic,
    "one_minus_logistic": _one_minus_logistic,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "tanh": tanh,
}

# The same for plain JAX, which has these to the precision of any dtype.
_PLAIN_RULES = _RULES | {
    name: getattr(lax, name) for name in ("erf", "erfc", "expm1", "log", "log1p", "logistic", "tanh")
}

# The issue slots of the operations that take more than one.
_SLOTS = dict(logistic=10, one_minus_logistic=3, tanh=20, erf=26, erfc=18, expm1=16, log1p=20, div=12)
_IDENTITIES = ("broadcast_in_dim", "convert_element_type", "copy", "stop_gradient", "name")
_LOGIC = ("and", "or", "not", "select_n")
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}


def _operation(eqn: core.JaxprEqn) -> str:
    """Names an equation's rule. From jax 0.12.2, erfc's derivative calls a helper that works on bits."""
    if eqn.primitive.name == "custom_jvp_call":
        callee = eqn.params["call_jaxpr"].jaxpr.debug_info
        if callee.func_name == "exp_neg_sq" and "/jax/_src/" in (callee.func_filename or ""):
            return callee.func_name
    return eqn.primitive.name


class NotFusable(Exception):
    """The message says why the activation has to run after the kernel."""


@dataclasses.dataclass(frozen=True)
class ElementwiseProgram:
    """A function as steps of (operation, arguments, parameter). Values count the inputs, then the steps."""

    steps: tuple[_Step, ...]
    results: tuple[int, ...]

    @classmethod
    def trace(cls, fn: Callable[..., Any], shape: tuple[int, ...], inputs: int = 1) -> Self:
        """Flattens the jaxpr of a function of float32 arrays, or raises `NotFusable`."""
        steps: dict[_Step, int] = {}

        def emit(operation: str, arguments: Sequence[int], parameter: Any = None) -> int:
            if operation == "sub":
                left, right = ([*[("input", (), None)] * inputs, *steps][i] for i in arguments)
                if left == ("constant", (), (1.0).hex()) and right[0] == "logistic":
                    operation, arguments = "one_minus_logistic", [*right[1], arguments[1]]
            return steps.setdefault((operation, tuple(arguments), parameter), len(steps) + inputs)

        def constant(value: Any, dtype: DTypeLike) -> int:
            if isinstance(value, jax.core.Tracer):
                raise NotFusable("it closes over a traced value")
            if np.ndim(value):
                raise NotFusable(f"it closes over an array of shape {np.shape(value)}")
            number = emit("constant", (), float(value).hex())  # Unlike ==, this tells 0.0 from -0.0.
            return emit("ne", [number, constant(0, np.float32)]) if dtype == np.bool_ else number

        def inline(closed: Any, arguments: Sequence[int]) -> list[int]:
            values = dict(zip(closed.jaxpr.invars, arguments, strict=True))
            for var, value in zip(closed.jaxpr.constvars, closed.consts, strict=True):
                values[var] = constant(value, var.aval.dtype)

            def read(atom: Any) -> int:
                aval = atom.aval
                return constant(atom.val, aval.dtype) if isinstance(atom, core.Literal) else values[atom]

            for eqn in closed.jaxpr.eqns:
                name, args, out = _operation(eqn), [read(atom) for atom in eqn.invars], eqn.outvars[0].aval
                was_bool = any(atom.aval.dtype == np.bool_ for atom in eqn.invars[:1])
                if name in _CALLS:
                    args = inline(eqn.params[_CALLS[name]], args)
                elif out.shape not in ((), shape) or name not in (*_RULES, *_IDENTITIES):
                    raise NotFusable(f"it uses {name}, which an epilogue cannot compute element by element")
                elif out.dtype not in (np.float32, np.bool_):
                    raise NotFusable(f"it computes in {out.dtype.name}")
                elif name == "convert_element_type" and was_bool != (out.dtype == np.bool_):
                    zero, one = constant(0, np.float32), constant(1, np.float32)
                    args = [emit("select_n", [*args, zero, one]) if was_bool else emit("ne", [*args, zero])]
                elif name in _RULES:
                    if was_bool != (name in _LOGIC):
                        raise NotFusable(f"it applies {name} to {eqn.invars[0].aval.dtype.name}")
                    args = [emit(name, args, eqn.params.get("y"))]
                values.update(zip(eqn.outvars, args, strict=True))
            return [read(atom) for atom in closed.jaxpr.outvars]

        # The lambda is new each time, which keeps JAX from serving a closure's earlier trace.
        closed: Any = jax.make_jaxpr(lambda *xs: fn(*xs))(
            *[jax.ShapeDtypeStruct(shape, jnp.float32)] * inputs
        )
        if any((out.shape, out.dtype) != (shape, jnp.float32) for out in closed.out_avals):
            raise NotFusable("it changes the shape or dtype of its input")
        results = inline(closed, range(inputs))
        return cls(tuple(steps), tuple(results))

    @property
    def is_chain(self) -> bool:
        """Whether no value is used twice, as in relu or tanh. Only then does XLA fuse it into a product."""
        constants = {i for i, step in enumerate(self.steps, 1) if step[0] == "constant"}
        used = [i for _, arguments, _ in self.steps for i in arguments if i not in constants]
        return len(used) == len(set(used)) and all(
            step[0] not in ("integer_pow", "square") for step in self.steps
        )

    def __call__(self, x: jax.Array, rules: Mapping[str, Callable[..., Any]] = _RULES) -> list[jax.Array]:
        values = [x]
        for operation, arguments, parameter in self.steps:
            if operation == "constant":
                values.append(jnp.full_like(x, float.fromhex(parameter)))
            else:
                extra = () if parameter is None else (parameter,)
                values.append(rules[operation](*(values[i] for i in arguments), *extra))
        return [values[i] for i in self.results]


def with_slope(fn: Function, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns an elementwise function's value and derivative."""
    return jax.jvp(fn, (x,), (jnp.ones_like(x),))


@dataclasses.dataclass(frozen=True)
class Activation:
    """An elementwise callable as two programs. Only one of JAX's own is kept as `fn`: a user's may change."""

    name: str
    value: ElementwiseProgram
    value_and_slope: ElementwiseProgram
    fn: Function | None = None

    def __repr__(self) -> str:
        return self.name

    def __call__(self, x: jax.Array, *, slope: bool, fused: bool) -> Sequence[jax.Array]:
        """Returns the value, and with `slope` the derivative. `fused` picks the form for kernels."""
        if fused or self.fn is None:
            if slope or not self.value.is_chain:  # A conversion would keep XLA from fusing a chain.
                x = x.astype(wide(x.dtype))
            return (self.value_and_slope if slope else self.value)(x, _RULES if fused else _PLAIN_RULES)
        return with_slope(self.fn, x) if slope else (self.fn(x),)

    def instructions(self, slope: bool) -> int:
        """Estimates the issue slots that one element takes, for the cost model."""
        steps = (self.value_and_slope if slope else self.value).steps
        return sum(_SLOTS.get(operation, 1) for operation, _, _ in steps if operation != "constant")


NAMED_ACTIVATIONS: dict[Function, str] = {
    jax.nn.relu: "relu",
    jax.nn.silu: "silu",
    jax.nn.gelu: "gelu",
    functools.partial(jax.nn.gelu, approximate=False): "exact_gelu",
    jnp.tanh: "tanh",
}


def _compile(fn: Function, shape: tuple[int, ...]) -> Activation:
    value = ElementwiseProgram.trace(fn, shape)
    both = ElementwiseProgram.trace(functools.partial(with_slope, fn), shape)
    text = f"_Program(steps={both.steps}, results={both.results})"  # Stored tuning keys hold its digest.
    return Activation(f"custom_{hashlib.sha256(text.encode()).hexdigest()[:8]}", value, both)


@functools.cache
def _well_known(fn: Function) -> tuple[Activation, Activation]:
    """Returns a usual activation as it traces, and under its name in its cheapest form."""
    cheapest = _compile(_tanh_gelu if fn is jax.nn.gelu else fn, (1,))
    return _compile(fn, (1,)), dataclasses.replace(cheapest, name=NAMED_ACTIVATIONS[fn], fn=fn)


def fuse(fn: Function, op: str, a: Factor, b: Factor) -> Activation:
    """Compiles `fn` for the product `a @ b` of `op`, or raises `NotFusable`."""
    if not callable(fn):
        raise TypeError(f"`activation` must be a function, but got {fn!r}. Pass one such as jax.nn.silu.")
    if any(fn is known for known in NAMED_ACTIVATIONS):
        return _well_known(fn)[1]
    shape = Layout.of(op, view(a), view(b)).shape
    if product_dtype(a, b) == jnp.float64:
        raise NotFusable("epilogues compute in float32")
    if settings.current().backend == "xla":  # Gradients of any order need the function itself.
        raise NotFusable("the xla backend is forced")
    activation = _compile(fn, shape)
    if ElementwiseProgram.trace(fn, (2, *(n + 1 for n in shape))) != activation.value:
        raise NotFusable("it depends on the shape of its input")
    return next(
        (named for traced, named in map(_well_known, NAMED_ACTIVATIONS) if traced == activation), activation
    )
