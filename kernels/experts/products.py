"""The ops that a mixture is made of. With `tokens`, row r of a product's `x` is `x[tokens[r]]`.

They run on one device's shard, so no dimension is split.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_spec import Composite, Config, Kernel, Op, Problem, View, view
from pallas_spec.dispatch.remat import ProductOp
from pallas_spec.kernels.experts import reference
from pallas_spec.kernels.experts.mosaic_sm80 import combine
from pallas_spec.kernels.gemm.groups import gathering
from pallas_spec.kernels.gemm.mosaic_sm90.heuristics import mosaic_kernel
from pallas_spec.kernels.gemm.operands import any_quantized
from pallas_spec.kernels.gemm.ops import uneven_sizes
from pallas_spec.kernels.gemm.problem import Epilogue, Product
from pallas_spec.kernels.gemm.quantized import QuantizableOp
from pallas_spec.kernels.gemm.triton.heuristics import ragged_kernel
from pallas_spec.notes import before_kernel


def _like_ragged_dot(x: Array, w: Array) -> Array:
    rows = jnp.zeros((1, w.shape[1]), w.dtype)
    return lax.ragged_dot(rows, w, jnp.zeros(w.shape[0], jnp.int32))


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ExpertsOp(QuantizableOp):
    """An op on the experts' matrices. Its reference takes quantized ones, to widen only those in use."""

    like: Callable[..., Array] = _like_ragged_dot

    @functools.cached_property
    def twin(self) -> ProductOp:
        twin = super().twin
        reference, kernels = self.on_packed(self.reference), self.twin_kernels(*twin.kernels)
        return dataclasses.replace(twin, reference=reference, kernels=kernels)

    def twin_kernels(self, quantized: Kernel, through_memory: Kernel) -> Sequence[Kernel]:
        def slower(problem: Problem) -> str | None:
            few = reference.are_few(problem.operands.x.shape[0], problem.operands.sizes.size)
            return "it would widen every expert for a few rows" if few else None

        return quantized, dataclasses.replace(through_memory, slower=slower)


class _RowsOp(ExpertsOp):
    """A product with ragged rows. The quantized kernel reads only rows that are in order."""

    def _call(self, operands: Sequence[Any], static: Any) -> Any:
        if any_quantized(*operands):
            operands = _in_order(self.axes_for(static[0]).named(operands))
        return super()._call(operands, static)


def _in_order(operands: Any) -> Any:
    """Replaces `x` and `tokens` with a permuted copy, which `explain` reports."""
    x, tokens = operands.x, operands.tokens
    if tokens is None:
        return operands
    reason = f"copy of {x.dtype.name}{list(x.shape)}, with a row for each of {tokens.size} choices"
    return operands._replace(x=before_kernel(reason, reference.permuted)(x, tokens), tokens=None)


def _from_a_copy(problem: Problem, config: Config, *views: View | None) -> Any:
    return problem.op(*_in_order(problem.named(views)), **problem.options)  # type: ignore[operator]


# For tokens that no kernel reads in place, and for the tuner to time against those that do.
_PERMUTED_COPY = Composite(
    name="permuted_copy",
    run=_from_a_copy,
    unsupported=lambda problem: "the rows are in order" if problem.operands.tokens is None else None,
)


def _product(
    x: View, w: View, tokens: View | None, bias: View | None, sizes: View, **options: Any
) -> Product:
    epilogue = dataclasses.replace(Epilogue.plain(options.get("out_dtype") or x.dtype), bias=bias)
    return gathering(Product(((x, w),), epilogue, sizes, "rows"), 0, tokens)


def _gated(x: View, w_gate: View, w_up: View, tokens: View | None, *operands: Any, **options: Any) -> Product:
    b_gate, b_up, sizes = operands
    epilogue = reference.gated_epilogue(x.dtype, b_gate, b_up, **options)
    return gathering(Product(((x, w_gate, w_up),), epilogue, sizes, "rows"), 0, tokens)


def _input_gradient(d_gate: View, w_gate: View, d_up: View, w_up: View, sizes: View, **_: Any) -> Product:
    return Product(((d_gate, w_gate), (d_up, w_up)), Epilogue.plain(d_gate.dtype), sizes, "rows")


def _weight_gradient(
    x: View, tokens: View | None, first: View, second: View | None, sizes: View, **options: Any
) -> Product:
    """`x.T @ first` and `x.T @ second` for each group, or if `transposed`, `first.T @ x`."""
    term = (first.T, x) if options["transposed"] else (x.T, first, *([] if second is None else [second]))
    epilogue = Epilogue.plain(*[options["out_dtype"] or x.dtype] * (len(term) - 1))
    return gathering(Product((term,), epilogue, sizes, "k"), int(options["transposed"]), tokens)


def with_samples(problem: Problem, views: Sequence[Any], **samples: Any) -> list[Any]:
    """Replaces the named operands. For a quantized twin, `views` lacks the scales."""
    named = zip(problem.operands._fields, views)
    return [view(jnp.asarray(samples[name], x.dtype)) if name in samples else x for name, x in named]


def _sample(problem: Problem, views: Sequence[Any], rng: np.random.Generator) -> Sequence[View]:
    rows, tokens, samples = views[0].shape[0], getattr(problem.operands, "tokens", None), {}
    if tokens is not None:
        samples["tokens"], rows = rng.integers(rows, size=tokens.size), tokens.size
    return with_samples(problem, views, sizes=uneven_sizes(rng, rows, problem.operands.sizes.size), **samples)


def _grouped(describe: Callable[..., Product], gathers: bool = True) -> dict[str, Any]:
    return {
        "lazy_reference": True,
        "kernels": (mosaic_kernel(describe), ragged_kernel(describe), *[_PERMUTED_COPY] * gathers),
        "bucketed": ("_t", "_m") if gathers else ("_m",),
        "essential": True,
        "sample": _sample,
    }


PRODUCT = _RowsOp(
    name="moe_product",
    axes="x: _t _k, w: _groups _k _n, tokens: _m, bias: _groups _n, sizes: _groups -> _m _n",
    reference=reference.product,
    describe=_product,
    **_grouped(_product),
)
GATED = _RowsOp(
    name="moe_gated_unit",
    axes="x: _t _k, w_gate: _groups _k _n, w_up: _groups _k _n, tokens: _m, b_gate: _groups _n, "
    "b_up: _groups _n, sizes: _groups -> _m _n, _m _n, _m _n",
    reference=reference.gated,
    describe=_gated,
    factors=3,
    **_grouped(_gated),
)
INPUT_GRADIENT = Op(
    name="moe_input_gradient",
    axes="d_gate: _m _k, w_gate: _groups _k _n, d_up: _m _k, w_up: _groups _k _n, sizes: _groups -> _m _n",
    reference=reference.input_gradient,
    **_grouped(_input_gradient, gathers=False),
)
WEIGHT_GRADIENT = Op(
    name="moe_weight_gradient",
    axes=lambda transposed, **_: (
        "x: _t _k, tokens: _m, first: _m _n, second: _m _n, sizes: _groups -> "
        + ("_groups _n _k" if transposed else "_groups _k _n, _groups _k _n")
    ),
    reference=reference.weight_gradient,
    **_grouped(_weight_gradient),
)


def _sample_places(problem: Problem, views: Sequence[Any], rng: np.random.Generator) -> Sequence[View]:
    rows, places, _ = views
    order = rng.permutation(places.size).reshape(places.shape)
    return with_samples(problem, views, places=np.where(order < rows.shape[0], order, -1))


COMBINE = Op(
    name="moe_combine",
    axes="rows: _m _n, places: _t _k, weights: _t _k -> _t _n",
    reference=reference.combine,
    lazy_reference=True,
    kernels=(combine.KERNEL,),
    bucketed=("_t", "_m"),
    sample=_sample_places,
)
