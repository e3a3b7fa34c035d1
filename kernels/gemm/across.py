"""The products on a mesh: what each device does where the contraction or the groups' rows are split."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_spec import View
from pallas_spec.descriptors.view import Operand, materialize
from pallas_spec.dispatch.across import Across, MeshAxes
from pallas_spec.dispatch.sharding import vary, varying_axes
from pallas_spec.dtypes import wide
from pallas_spec.kernels.gemm import reference
from pallas_spec.kernels.gemm.operands import checked_sizes
from pallas_spec.kernels.gemm.problem import Epilogue
from pallas_spec.kernels.gemm.reference import Results
from pallas_spec.notes import after_kernel

type Launch = Callable[..., Array]

_BARE = {"activation": None, "slope": None}


def _finish(epilogue: Epilogue, *totals: Array) -> Results:
    finish = lambda *totals: reference.apply_epilogue(epilogue, *(x.astype(wide(x.dtype)) for x in totals))
    return after_kernel("the epilogue, because devices share the contraction", finish)(*totals)


def _matmul(
    launch: Launch, mesh: MeshAxes, a: View, b: View, bias: View | None, residual: View | None, **options: Any
) -> Results:
    """Sums the products of the devices that share the contraction, and only then runs the epilogue."""
    total = mesh.total(launch(a, b, None, None, **{**options, **_BARE}))
    if bias is None and residual is None and options["activation"] is None:
        return total
    if bias is not None:  # Here the rows may still be several dimensions.
        bias = bias.reshape(*bias.shape[:-1], *[1] * (total.ndim - bias.ndim - 1), bias.shape[-1])
    # Their gradients are then summed over devices in their own dtypes, and not in the epilogue's.
    bias, residual = vary((bias, residual), varying_axes(total))
    return _finish(reference.matmul_epilogue(a.dtype, bias, residual, **options), total)


matmul_across = Across(
    _matmul, addends=("bias", "residual"), shardwise=True, stepwise=True, results_first=True
)


def glu_across(matmul: Launch) -> Across:
    """A split contraction takes both products through the `matmul` op, and gates their sums."""

    def run(
        _: Launch, mesh: MeshAxes, x: View, w_gate: View, w_up: View, dy: None, **options: Any
    ) -> Results:
        shared = {name: options[name] for name in ("batch_dims", "precision")}
        terms = (matmul(x, w, None, None, out_dtype=None, **_BARE, **shared) for w in (w_gate, w_up))
        return _finish(reference.glu_epilogue(x.dtype, dy, **options), *map(mesh.total, terms))

    # A backward that saved no derivatives multiplies again, for which it needs the whole contraction.
    backward_names = lambda saved: {} if saved[-1] is None else {"_k": "k"}
    return Across(
        run,
        lambda *_, **__: {"_k": "@k"},
        shardwise=True,
        stepwise=True,
        backward_names=backward_names,
        results_first=True,
    )


def _ragged(launch: Launch, mesh: MeshAxes, lhs: View, rhs: View, sizes: Operand, **options: Any) -> Array:
    """Gives a shard of the rows its part of each group."""
    if over := mesh.get("@m"):
        rows = lhs.shape[0]
        whole, valid = checked_sizes(materialize(sizes), rows * lax.axis_size(over))
        stops = jnp.clip(jnp.cumsum(whole) - lax.axis_index(over) * rows, 0, rows)
        sizes = jnp.where(valid, jnp.diff(stops, prepend=0), -1)
    return mesh.total(launch(lhs, rhs, sizes, **options))


ragged_across = Across(_ragged)
