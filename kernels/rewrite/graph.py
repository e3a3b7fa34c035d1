"""A jaxpr as a graph that patterns can walk: jits are inlined, constants folded and equal work shared."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from pallas_spec.tracing import NUMPY, opened

CAST = "convert_element_type"
MOVES = frozenset({"reshape", "squeeze", "transpose", "broadcast_in_dim", "copy", "pvary"})
_ARITHMETIC = "add sub mul div neg abs sign max min clamp square integer_pow pow sqrt rsqrt"
_FUNCTIONS = "exp exp2 expm1 log log1p tanh logistic erf erfc"
POINTWISE = frozenset(f"{_ARITHMETIC} {_FUNCTIONS} eq ne lt le gt ge and or not select_n copy".split())
_SHARED = (
    MOVES | POINTWISE | {CAST, "iota", "slice", "reduce_sum", "reduce_max", "stop_gradient", "is_finite"}
)
_FOLDED = {
    **NUMPY,
    **dict.fromkeys((*MOVES, "slice"), lambda x: x),
    "rsqrt": lambda x: x**-0.5,
    "select_n": lambda which, *cases: cases[int(which)],
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
}
_DRAWS = {"_bernoulli": "bernoulli", "_uniform": "uniform"}  # These jits stay whole, under such names.


@functools.cache
def op_bits(*ops: str) -> int:
    """Returns a set of ops as a bit mask."""
    return functools.reduce(int.__or__, (1 << _BITS.setdefault(op, len(_BITS)) for op in ops), 0)


_BITS: dict[str, int] = {}


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One value, or an equation with several results, each of which is then an "item" node.

    Attributes:
      op: The primitive's name, or "input", "constant", "item", "opaque", or one of JAX's own functions.
      graph: None for a constant.
      index: Its place in the graph's order.
      value: A constant's array, or an item's position.
      const: The value of all its elements, if that is one known number.
      outer: For an input that is the same in every run of a body, its node in the enclosing graph.
      upstream: The `op_bits` of what it is computed from, back to the nearest products.
      users: The live nodes that read it, with None for each time that it is an output.
    """

    op: str
    aval: Any
    args: Sequence["Node"] = ()
    eqn: Any = None
    source: Any = None
    graph: "Graph | None" = None
    index: int = -1
    value: Any = None
    const: float | None = None
    outer: "Node | None" = None
    upstream: int = 0
    users: list["Node | None"] = dataclasses.field(default_factory=list)

    @property
    def params(self) -> Any:
        return self.eqn.params

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def dtype(self) -> Any:
        return getattr(self.aval, "dtype", np.dtype("V"))

    @property
    def is_float(self) -> bool:
        return _is_float(self.dtype)

    @functools.cached_property
    def array(self) -> np.ndarray | None:
        """Its value, if it is a part of an array that is known while tracing."""
        if self.op == "constant" and not isinstance(self.value, jax.core.Tracer) and _is_number(self.aval):
            return np.asarray(self.value)
        if self.op == "slice" and (whole := self.args[0].array) is not None:
            return whole[slices(self.params)]
        return self.outer.array if self.outer else None

    @functools.cached_property
    def is_binary(self) -> bool:
        """Whether it holds only zeros and ones."""
        if self.dtype == np.bool_ or self.const is not None:
            return self.const in (None, 0, 1)
        if self.op == "constant":
            return self.array is not None and all(
                np.isin(x, (0, 1)).all() for x in (self.array.flat[:64], self.array)
            )
        if self.op in (*MOVES, CAST, "slice", "stop_gradient", "mul", "min", "max", "select_n"):
            return all(x.is_binary for x in self.args)
        if self.op == "sub":
            return self.args[0].const == 1 and self.args[1].is_binary
        return self.outer is not None and self.outer.is_binary


class Graph:
    """The nodes of one jaxpr, in order. `outer` has a node, or None, for each of its first inputs."""

    def __init__(self, jaxpr: Any, outer: Sequence[Node | None] = ()) -> None:
        self.nodes: list[Node] = []
        self._known: dict[Hashable, Node] = {}
        self.inputs = [Node("input", x.aval, graph=self) for x in opened(jaxpr)[0].invars]
        for node, same in zip(self.inputs, outer):
            node.outer, node.const = same, same.const if same else None
        self.outputs = self._inline(jaxpr, self.inputs, None)
        for node in self.outputs:
            node.users.append(None)
        for node in reversed(self.nodes):
            for x in node.args if node.users or has_effects(node) else ():
                x.users.append(node)

    def _inline(self, closed: Any, inputs: Sequence[Node], source: Any) -> list[Node]:
        """`source` is the caller's line inside JAX's own functions, whose jaxprs hold an earlier one."""
        jaxpr, constants = opened(closed)
        nodes = dict(zip(jaxpr.invars, inputs, strict=True))
        nodes |= {x: self._constant(value, x.aval) for x, value in zip(jaxpr.constvars, constants)}
        read = lambda x: self._constant(x.val, x.aval) if isinstance(x, core.Literal) else nodes[x]
        for eqn in jaxpr.eqns:
            nodes.update(zip(eqn.outvars, self._equation(eqn, [read(x) for x in eqn.invars], source)))
        return [read(x) for x in jaxpr.outvars]

    def _equation(self, eqn: Any, args: Sequence[Node], caller: Any) -> Sequence[Node]:
        op, source = eqn.primitive.name, caller or eqn.source_info
        if op in ("jit", "custom_jvp_call", "custom_vjp_call"):
            body = eqn.params["jaxpr" if op == "jit" else "call_jaxpr"]
            info = opened(body)[0].debug_info
            file = (info.func_filename or "").replace("\\", "/")
            own = info.func_name if "/jax/_src/" in file else None
            if op == "jit" and own in _DRAWS:
                op = _DRAWS[own]
            elif op == "jit" and "/pallas_spec/notes.py" in file:  # `explain` looks for these.
                op = "opaque"
            elif op == "jit" and not has_shardings(eqn):
                return self._inline(body, args, source if own else caller)
            elif op != "jit" and own in _TRUE_DERIVATIVES and not _wraps_a_derivative(body):
                if own == "_softmax":
                    return self._inline(body, args, source)
                op = own
        if op == "dot_general" and (body := _as_multiplication(eqn)):
            return self._inline(body, args, source)
        avals = [x.aval for x in eqn.outvars]
        if not all(map(_is_regular, (*avals, *(x.aval for x in args)))) and op not in _CALLS:
            op = "opaque"
        if len(avals) == 1:
            return [self._add(op, avals[0], args, eqn, source)]
        call = self._add(op, None, args, eqn, source)
        return [self._add("item", aval, [call], eqn, source, i) for i, aval in enumerate(avals)]

    def _add(
        self, op: str, aval: Any, args: Sequence[Node], eqn: Any, source: Any, value: Any = None
    ) -> Node:
        key = (op, aval, *args, *eqn.params.items(), eqn.ctx) if op in _SHARED else None
        if key and (known := self._known.get(key)):
            return known
        node = Node(op, aval, args, eqn, source, self, len(self.nodes), value)
        for x in args:
            node.upstream |= op_bits(x.op) | (0 if x.op == "dot_general" else x.upstream)
        if op in _FOLDED and all(x.const is not None for x in args):
            node.const = _folded(node)
        self.nodes.append(node)
        self._known[key] = node
        return node

    def _constant(self, value: Any, aval: Any) -> Node:
        is_scalar = _is_number(aval) and aval.shape == () and not isinstance(value, jax.core.Tracer)
        key = aval, np.asarray(value).tobytes() if is_scalar else id(value)
        if key not in self._known:
            self._known[key] = Node(
                "constant", aval, value=value, const=_exactly(value) if is_scalar else None
            )
        return self._known[key]


CUDNN = "_dot_product_attention"
_CALLS = ("scan", "while", "cond", "remat2", "shard_map", "jit", CUDNN)  # These may have empty operands.
# JAX gives these functions rules of their own.
ACTIVATIONS = {"relu": jax.nn.relu, "relu6": jax.nn.relu6, "logaddexp": jnp.logaddexp}
_TRUE_DERIVATIVES = ("_softmax", CUDNN, *ACTIVATIONS)


def _wraps_a_derivative(body: Any) -> bool:
    """In `jax.custom_vjp(jax.nn.relu)` the name is JAX's, but the rule is a user's."""
    eqns = opened(body)[0].eqns
    inner = (x.params["jaxpr"] for x in eqns if x.primitive.name == "jit")
    return any(x.primitive.name.startswith("custom_") for x in eqns) or any(map(_wraps_a_derivative, inner))


def _as_multiplication(product: Any) -> Any:
    """Returns a jaxpr that broadcasts and multiplies, for an `einsum` that sums over nothing."""
    (summed, _), batch = product.params["dimension_numbers"]
    avals, result = [x.aval for x in product.invars], product.outvars[0].aval
    if summed or not result.sharding.mesh.empty or any(x.dtype != result.dtype for x in avals):
        return None
    if result.dtype == np.bool_ or not _is_regular(result):
        return None

    def multiply(*operands: jax.Array) -> jax.Array:
        free, spread = iter(range(len(batch[0]), result.ndim)), []
        for x, own in zip(operands, batch):
            x = x.transpose(*own, *(d for d in range(x.ndim) if d not in own))
            places = *range(len(own)), *(next(free) for _ in range(x.ndim - len(own)))
            spread.append(jax.lax.broadcast_in_dim(x, result.shape, places))
        return jax.lax.mul(*spread)

    return jax.make_jaxpr(multiply)(*avals)


def _folded(node: Node) -> float | None:
    if not _is_number(node.aval) or not all(_is_number(x.aval) for x in node.args):
        return None
    if (node.op in ("and", "or", "not") and node.dtype != np.bool_) or (
        node.op == "div" and not node.is_float
    ):
        return None
    with np.errstate(all="ignore"):
        exact = np.float64(_FOLDED[node.op](*(np.float64(x.const) for x in node.args)))
        rounded = _exactly(exact.astype(node.dtype))
    return rounded if node.is_float or rounded == exact else None


def _exactly(value: Any) -> float | None:
    """Returns None for an integer that a float may not hold."""
    value = np.asarray(value)
    return None if value.dtype.kind in "iu" and abs(int(value)) > 2**53 else float(value)


@functools.cache
def _is_float(dtype: Any) -> bool:
    return dtype in (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)


def _is_number(aval: Any) -> bool:
    dtype = getattr(aval, "dtype", None)
    return (
        isinstance(aval, jax.core.ShapedArray)
        and isinstance(dtype, np.dtype)
        and (dtype.kind in "biu" or _is_float(dtype))
    )


def _is_regular(aval: Any) -> bool:
    """Patterns pass over empty arrays and symbolic shapes."""
    return all(isinstance(n, int) and n > 0 for n in getattr(aval, "shape", ()))


def has_effects(node: Node) -> bool:
    return node.eqn is not None and bool(node.eqn.effects)


def has_shardings(jit: Any) -> bool:
    shardings = (*jit.params["in_shardings"], *jit.params["out_shardings"])
    return any(isinstance(x, jax.sharding.Sharding) for x in shardings)


def slices(params: Any) -> tuple[slice, ...]:
    """Returns the index of a `slice` equation."""
    strides = params["strides"] or [1] * len(params["start_indices"])
    return tuple(map(slice, params["start_indices"], params["limit_indices"], strides))


def rounded_dtype(node: Node) -> Any:
    """Returns the dtype in which a float is used: a narrower one than its own, if all users cast it first."""

    def used_as(user: Node | None) -> Any:
        if user and user.op == CAST and user.is_float:
            return user.dtype
        return rounded_dtype(user) if user and user.op in MOVES else node.dtype

    widest = functools.reduce(jnp.promote_types, map(used_as, node.users))
    return widest if widest.itemsize < node.dtype.itemsize else node.dtype


def rebind(node: Node, args: Sequence[Any]) -> Any:
    """Runs a node's equation on these operands."""
    eqn, names = node.eqn, source_info_util.current_name_stack() + node.source.name_stack
    with source_info_util.user_context(node.source.traceback, name_stack=names), eqn.ctx.manager:
        results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return results[0] if eqn.primitive.multiple_results and node.aval is not None else results
