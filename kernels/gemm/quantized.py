"""Gives a product op a twin for quantized factors, whose values and scales are operands of their own.

The scales come after the op's own operands, with the dimension names of their values. So they are keyed,
sharded, mapped and tuned as any operand is. The twin runs the op's own `forward`, `backward` and `across` on
`Quantized` operands, and whatever those call goes to a twin in turn.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_spec import Composite, Context, Problem, Quantized, View
from pallas_spec.descriptors.view import materialize
from pallas_spec.dispatch.across import Across, MeshAxes
from pallas_spec.dispatch.remat import ProductOp
from pallas_spec.kernels.gemm.operands import any_quantized, dequantized, float8_depth
from pallas_spec.kernels.gemm.problem import Product
from pallas_spec.kernels.gemm.quantized_sm90.heuristics import quantized_kernel

_DTYPE = "factor_dtype"  # The option that names what a quantized left factor stands for.


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class QuantizableOp(ProductOp):
    """An op whose first `factors` operands, a left one and its weights, may be `Quantized`.

    `describe(*operands, **options)` gives its `Product`, of one term.
    """

    describe: Callable[..., Product]
    factors: int = 2

    def _call(self, operands: Sequence[Any], static: Any) -> Any:
        left, *weights = operands[: self.factors]
        if isinstance(left, Quantized) and not float8_depth(left, *weights):
            operands = dequantized(left, "only float8 is multiplied as it is, in blocks of 32"), *operands[1:]
        if not any_quantized(*operands):
            return super()._call(operands, static)
        flat, options = self.unpacked(operands, static[0])
        return self.twin._call(flat, (options, *static[1:]))

    def unpacked(
        self, operands: Sequence[Any], options: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Returns the twin's operands and options."""
        scales = [x.scale if isinstance(x, Quantized) else None for x in operands[: self.factors]]
        dtype = None if scales[0] is None else operands[0].dtype.name
        return [*(x.values if isinstance(x, Quantized) else x for x in operands), *scales], {
            **options,
            _DTYPE: dtype,
        }

    def packed(self, operands: Sequence[Any], options: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Undoes `unpacked`. In float64, as references are checked, a left factor stands for that."""
        own, scales, options = list(operands[: -self.factors]), operands[-self.factors :], dict(options)
        named = options.pop(_DTYPE)
        dtype = named if named and own[0].dtype != jnp.float64 else own[0].dtype
        for i, scale in enumerate(scales):
            own[i] = own[i] if scale is None else Quantized.unchecked(own[i], scale, dtype)
        return own, options

    def on_packed(self, fn: Callable[..., Any], convert: Callable[[Quantized], Any] = lambda x: x) -> Any:
        """Makes a function of the op's operands and options into one of the twin's."""

        def call(*operands: Any, **options: Any) -> Any:
            own, options = self.packed(operands, options)
            return fn(*(convert(x) if isinstance(x, Quantized) else x for x in own), **options)

        return call

    def on_unpacked(self, launch: Callable[..., Any]) -> Callable[..., Any]:
        """The reverse of `on_packed`."""

        def call(*operands: Any, **options: Any) -> Any:
            flat, options = self.unpacked(operands, options)
            return launch(*flat, **options)

        return call

    @functools.cached_property
    def twin(self) -> ProductOp:
        through_memory = self.on_packed(self, lambda x: dequantized(x, "no kernel widens it for this call"))
        composite = Composite(
            run=lambda problem, config, *views: through_memory(*views, **problem.options),
            slower=lambda _: None if self.essential else "",
        )
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(ProductOp)}
        fields.update(
            name=f"quantized_{self.name}",
            axes=self._axes,
            reference=self.on_packed(self.reference, Quantized.dequantize),
            like=lambda *xs: self.like(*(x.astype(jnp.float32) for x in xs[:2]), *xs[2:]),
            kernels=(quantized_kernel(self.on_packed(self.describe)), composite),
            forward=self._forward,
            backward=self.backward and self._backward,
            across=self.across and self._across(),
            sample=self._sample,
        )
        return ProductOp(**fields)

    def _axes(self, **options: Any) -> str:
        options.pop(_DTYPE)
        text = self.axes if isinstance(self.axes, str) else self.axes(**options)
        operands, results = text.split("->")
        scales = (part.replace(":", "_scale:") for part in operands.split(",")[: self.factors])
        return f"{operands}, {','.join(scales)} -> {results}"

    def _own_context(self, context: Context) -> Context:
        options = {name: x for name, x in context.options.items() if name != _DTYPE}
        own, scales = list(context.wanted[: -self.factors]), context.wanted[-self.factors :]
        own[: self.factors] = map(any, zip(own, scales))
        wanted, launch = self.axes_for(options).named(own), self.on_unpacked(context.launch)
        return dataclasses.replace(context, options=options, wanted=wanted, launch=launch)

    def _forward(self, context: Context, *operands: View | None) -> tuple[Any, Any]:
        own, _ = self.packed(operands, context.options)
        result, saved = self.forward(self._own_context(context), *own)
        return result, (saved, [x if isinstance(x, Quantized) else None for x in own[: self.factors]])

    def _backward(self, context: Context, residuals: Any, cotangent: Any) -> list[Any]:
        """A factor's gradient goes on to its scales and float8 values, as it does through `dequantize`."""
        assert self.backward is not None
        gradients = list(self.backward(self._own_context(context), residuals[0], cotangent))
        scales: list[Any] = []
        for i, x in enumerate(residuals[1]):
            if x is None or gradients[i] is None:
                scales.append(None)
                continue
            arrays = Quantized.unchecked(materialize(x.values), materialize(x.scale), x.dtype)
            (found,) = jax.vjp(Quantized.dequantize, arrays)[1](materialize(gradients[i]).astype(x.dtype))
            gradients[i] = found.values if context.wanted[i] else None
            scales.append(found.scale)
        return gradients + scales

    def _across(self) -> Across:
        own = Across.of(self.across)

        def run(launch: Callable[..., Any], mesh: MeshAxes, *operands: Any, **options: Any) -> Any:
            return self.on_packed(functools.partial(own, self.on_unpacked(launch), mesh))(
                *operands, **options
            )

        backward_names = lambda saved: own.backward_names(saved[0])
        return dataclasses.replace(
            own, run=run, names=self.on_packed(own.names), stepwise=False, backward_names=backward_names
        )

    def _sample(self, problem: Problem, views: Sequence[Any], rng: np.random.Generator) -> list[Any]:
        """Integers come as zeros, which would hide a wrong config."""
        own, scales = list(views[: -self.factors]), views[-self.factors :]
        for i, x in enumerate(own[: self.factors]):
            if jnp.issubdtype(x.dtype, jnp.integer):
                values = rng.integers(-8, 8, x.base.shape, np.int8).astype(x.dtype)
                own[i] = dataclasses.replace(x, base=jnp.asarray(values))
        return [*self.sample(problem, own, rng), *scales]
