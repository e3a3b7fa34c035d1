"""One device's part of a mixture of experts and of its gradients, for ops and for plain JAX alike."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_spec import Op, settings, view
from pallas_spec.descriptors.view import is_view, materialize
from pallas_spec.dispatch.plan import as_tuple
from pallas_spec.dtypes import wide
from pallas_spec.kernels.experts.products import COMBINE, GATED, INPUT_GRADIENT, PRODUCT, WEIGHT_GRADIENT
from pallas_spec.kernels.experts.reference import by_choice
from pallas_spec.kernels.experts.routing import Round, Routing
from pallas_spec.kernels.gemm.activation import Activation
from pallas_spec.kernels.gemm.operands import any_quantized, is_transposed, unrounded
from pallas_spec.kernels.gemm.reference import gate_gradient_epilogue

BIAS_COLUMNS = 64  # A bias's gradient is a product with this many equal columns: one tile's.


class Operands(NamedTuple):
    """A mixture's operands, or something for each. The matrices may be `Quantized`, the biases None."""

    x: Any
    w_gate: Any
    w_up: Any
    w_down: Any
    experts: Any
    weights: Any
    b_gate: Any
    b_up: Any
    b_down: Any


def as_op(op: Op, *operands: Any, **options: Any) -> Any:
    return op(*operands, **options)


def in_plain_jax(op: Op, *operands: Any, **options: Any) -> Any:
    return op.reference(*jax.tree.map(materialize, operands, is_leaf=is_view), **options)


@dataclasses.dataclass(frozen=True)
class Mixture:
    """One call. A choice of an expert that is not among the operands adds zero times its weight.

    Attributes:
      run: `as_op` or `in_plain_jax`.
      share: The part of all choices that one round holds.
    """

    run: Callable[..., Any]
    operands: Operands
    activation: Activation
    precision: str | None
    share: float

    def result(self, saves: bool) -> Array | tuple[Array, ...]:
        """With `saves`, the result is followed by the first round's gate and up."""
        o = self.operands
        if self._is_empty:
            zeros = jnp.zeros_like(materialize(o.x), shape=(o.x.shape[0], o.w_down.shape[2]))
            return zeros * materialize(o.weights).sum(1, keepdims=True).astype(zeros.dtype)

        def down(rows: Round, hidden: Array) -> Array:
            outputs = self._product(PRODUCT, hidden, o.w_down, None, o.b_down, rows.sizes)
            return self._combine(outputs, rows, o.weights)

        routing = self._routing()
        first = routing.round(0)
        hidden, *products = as_tuple(self._gated(first, saves))
        later = lambda rows: [down(rows, self._gated(rows, False))]
        (total,) = routing.add_later_rounds([down(first, hidden)], later, [False])
        return (total, *products) if saves else total

    def gradients(self, dy: Any, saved: Sequence[Any], wanted: Operands) -> tuple[Array | None, ...]:
        """Returns those of the operands. `saved` is the first round's gate and up, or empty."""
        if self._is_empty:
            return tuple(jnp.zeros(x.shape, x.dtype) if w else None for x, w in zip(self.operands, wanted))

        def visit(rows: Round, *saved: Any) -> tuple[Array | None, ...]:
            gate, up = map(materialize, saved) if saved else self._gated(rows, True)[1:]
            found = self._round_gradients(rows, dy, gate, up, wanted)
            return tuple(g.astype(x.dtype) if w else None for g, x, w in zip(found, self.operands, wanted))

        routing = self._routing()
        by_expert = [w and name.startswith(("w_", "b_")) for name, w in zip(Operands._fields, wanted)]
        return routing.add_later_rounds(visit(routing.round(0), *saved), visit, by_expert)

    @property
    def _is_empty(self) -> bool:
        return 0 in (self.operands.experts.size, self.operands.w_gate.shape[0])

    def _routing(self) -> Routing:
        return Routing.of(materialize(self.operands.experts), self.operands.w_gate.shape[0], self.share)

    def _round_gradients(self, rows: Round, dy: Any, gate: Array, up: Array, wanted: Operands) -> Operands:
        """The routing weights apply to the hidden state here, so the experts' outputs need not be saved."""
        o, dtype = self.operands, self.operands.x.dtype
        roomy = "float32" if dtype == jnp.float16 else None  # Without the weights, it could overflow.
        d_hidden = self._product(PRODUCT, dy, o.w_down.mT, rows.tokens, None, rows.sizes, out_dtype=roomy)
        d_hidden, *inputs = (y.astype(wide(dtype)) for y in (d_hidden, gate, up))
        unweighted = gate_gradient_epilogue(gate, up, self.activation, hidden=True).results(d_hidden, *inputs)
        weights = materialize(o.weights).ravel().at[rows.choices].get(mode="promise_in_bounds")[:, None]
        d_gate, d_up, hidden = ((y * weights.astype(y.dtype)).astype(dtype) for y in unweighted)

        d_weights = by_choice((d_hidden * unweighted[2]).sum(1), rows.places)
        if o.b_down is not None:
            biases = jnp.take(materialize(o.b_down), materialize(o.experts), axis=0, mode="clip")
            terms = biases.astype(d_weights.dtype) * materialize(dy).astype(d_weights.dtype)[:, None]
            d_weights += jnp.where(rows.places >= 0, terms.sum(2), 0)

        def outer(x: Any, tokens: Array | None, *others: Array | None, **options: Any) -> Any:
            options = {"transposed": False, "out_dtype": None} | options
            return self._product(WEIGHT_GRADIENT, x, tokens, *(*others, None)[:2], rows.sizes, **options)

        def like(w: Any, x: Any, other: Array, transposed: bool) -> Array:
            """The gradient of `w`, written in the layout of its base."""
            stored = is_transposed(view(w))
            gradient = outer(x, rows.tokens, other, transposed=transposed != stored)
            return gradient.mT if stored else gradient

        def of_bias(d: Any, tokens: Array | None, factors: Array) -> Array:
            columns = jnp.broadcast_to(factors.astype(dtype), (len(factors), BIAS_COLUMNS))
            return outer(d, tokens, columns, transposed=True, out_dtype=unrounded(view(d)))[:, 0]

        dx = self._input_gradient(rows, d_gate, d_up) if wanted.x else None
        ones = jnp.ones_like(weights)
        if wanted.w_gate and wanted.w_up and not is_transposed(view(o.w_gate)):
            dw_gate, dw_up = outer(o.x, rows.tokens, d_gate, d_up)
        else:
            dw_gate = like(o.w_gate, o.x, d_gate, False) if wanted.w_gate else None
            dw_up = like(o.w_up, o.x, d_up, False) if wanted.w_up else None
        return Operands(
            x=dx,
            w_gate=dw_gate,
            w_up=dw_up,
            experts=None,
            weights=d_weights,
            w_down=like(o.w_down, dy, hidden, True) if wanted.w_down else None,
            b_gate=of_bias(d_gate, None, ones) if wanted.b_gate else None,
            b_up=of_bias(d_up, None, ones) if wanted.b_up else None,
            b_down=of_bias(dy, rows.tokens, weights) if wanted.b_down else None,
        )

    def _input_gradient(self, rows: Round, d_gate: Array, d_up: Array) -> Array:
        w_gate, w_up = self.operands.w_gate.mT, self.operands.w_up.mT
        if not any_quantized(w_gate, w_up):
            return self._combine(self._product(INPUT_GRADIENT, d_gate, w_gate, d_up, w_up, rows.sizes), rows)
        pairs = (d_gate, w_gate), (d_up, w_up)  # The quantized kernel takes one term.
        terms = (self._product(PRODUCT, d, w, None, None, rows.sizes) for d, w in pairs)
        return jnp.add(*(self._combine(term, rows) for term in terms))

    def _combine(self, values: Array, rows: Round, weights: Any = None) -> Array:
        run = self.run if COMBINE.kernels[0].serves(settings.current().backend) else in_plain_jax
        return run(COMBINE, values, rows.places, weights)

    def _gated(self, rows: Round, slopes: bool) -> Any:
        o, options = self.operands, {"activation": self.activation, "slopes": slopes}
        return self._product(
            GATED, o.x, o.w_gate, o.w_up, rows.tokens, o.b_gate, o.b_up, rows.sizes, **options
        )

    def _product(self, op: Op, *operands: Any, **options: Any) -> Any:
        return self.run(op, *operands, precision=self.precision, **options)
