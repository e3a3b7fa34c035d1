"""The grouped products that a mixture is made of. With `tokens`, row r of an operand is `x[tokens[r]]`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_spec import Composite, Config, Op, Problem, View, view
from pallas_spec.kernels.experts import reference
from pallas_spec.kernels.gemm.groups import gathering
from pallas_spec.kernels.gemm.mosaic_sm90.heuristics import mosaic_kernel
from pallas_spec.kernels.gemm.ops import uneven_sizes
from pallas_spec.kernels.gemm.problem import Epilogue, Product
from pallas_spec.kernels.gemm.triton.heuristics import ragged_kernel
from pallas_spec.notes import before_kernel


def _product(x: View, tokens: View | None, w: View, bias: View | None, sizes: View, **_: Any) -> Product:
    epilogue = dataclasses.replace(Epilogue.plain(x.dtype), bias=bias)
    return gathering(Product(((x, w),), epilogue, sizes, "rows"), 0, tokens)


def _gated(x: View, tokens: View | None, *operands: Any, **options: Any) -> Product:
    w_gate, w_up, b_gate, b_up, sizes = operands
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


def _from_a_copy(problem: Problem, config: Config, x: View, tokens: View, *rest: View | None) -> Any:
    reason = f"copy of {x.dtype.name}{list(x.shape)}, with a row for each of {tokens.size} choices"
    rows = before_kernel(reason, reference.permuted)(x, tokens)
    return problem.op(rows, None, *rest, **problem.options)  # type: ignore[operator]


# For tokens that no kernel reads in place, and for the tuner to time against those that do.
_PERMUTED_COPY = Composite(
    name="permuted_copy",
    run=_from_a_copy,
    slower=lambda problem: "" if problem.operands.tokens is None else None,
    unsupported=lambda problem: "the rows are in order" if problem.operands.tokens is None else None,
)


def _sample(problem: Problem, views: Sequence[View | None], rng: np.random.Generator) -> Sequence[View]:
    x = problem.named(views)
    rows = x[0].shape[0]
    if getattr(x, "tokens", None) is not None:
        x, rows = x._replace(tokens=view(jnp.int32(rng.integers(rows, size=x.tokens.size)))), x.tokens.size
    return x._replace(sizes=view(jnp.asarray(uneven_sizes(rng, rows, x.sizes.size))))


def _grouped_op(name: str, axes: Any, plain: Callable[..., Any], describe: Callable[..., Product]) -> Op:
    """These run on one device's shard, so no dimension is split."""
    gathers = describe is not _input_gradient
    return Op(
        name=name,
        axes=axes,
        reference=plain,
        lazy_reference=True,
        kernels=(mosaic_kernel(describe), ragged_kernel(describe), *[_PERMUTED_COPY] * gathers),
        bucketed=("_t", "_m") if gathers else ("_m",),
        essential=True,
        sample=_sample,
    )


PRODUCT = _grouped_op(
    "moe_product",
    "x: _t _k, tokens: _m, w: _groups _k _n, bias: _groups _n, sizes: _groups -> _m _n",
    reference.product,
    _product,
)
GATED = _grouped_op(
    "moe_gated_unit",
    "x: _t _k, tokens: _m, w_gate: _groups _k _n, w_up: _groups _k _n, b_gate: _groups _n, b_up: _groups _n, "
    "sizes: _groups -> _m _n, _m _n, _m _n",
    reference.gated,
    _gated,
)
INPUT_GRADIENT = _grouped_op(
    "moe_input_gradient",
    "d_gate: _m _k, w_gate: _groups _k _n, d_up: _m _k, w_up: _groups _k _n, sizes: _groups -> _m _n",
    reference.input_gradient,
    _input_gradient,
)
WEIGHT_GRADIENT = _grouped_op(
    "moe_weight_gradient",
    lambda transposed, **_: (
        "x: _t _k, tokens: _m, first: _m _n, second: _m _n, sizes: _groups -> "
        + ("_groups _n _k" if transposed else "_groups _k _n, _groups _k _n")
    ),
    reference.weight_gradient,
    _weight_gradient,
)
