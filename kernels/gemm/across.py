"""The products on a mesh: what each device does where the contraction or the groups' rows are split."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_spec import Quantized, View, view
from pallas_spec.descriptors.view import Operand, materialize
from pallas_spec.dispatch.across import Across, MeshAxes
from pallas_spec.dispatch.plan import spec_of, view_entries
from pallas_spec.dispatch.remat import saved_like
from pallas_spec.dispatch.sharding import vary, varying_axes
from pallas_spec.dtypes import wide
from pallas_spec.kernels.gemm import reference
from pallas_spec.kernels.gemm.operands import checked_sizes, plain_product
from pallas_spec.kernels.gemm.problem import Epilogue
from pallas_spec.kernels.gemm.reference import Results
from pallas_spec.notes import after_kernel

type Launch = Callable[..., Array]

_BARE = {"activation": None, "slope": None}


def _finish(epilogue: Epilogue, *totals: Array) -> Results:
    finish = lambda *totals: reference.apply_epilogue(epilogue, *(x.astype(wide(x.dtype)) for x in totals))
    return after_kernel("the epilogue, because devices share the contraction", finish)(*totals)


def _total(mesh: MeshAxes, a: View, b: View, term: Array) -> Array:
    """Sums the devices' terms of a product. A policy that saves products saves this sum, as it does JAX's."""
    return saved_like(plain_product, (a, b), mesh.total(term))


def _matmul(
    launch: Launch, mesh: MeshAxes, a: View, b: View, bias: View | None, residual: View | None, **options: Any
) -> Results:
    """Sums the products of the devices that share the contraction, and only then runs the epilogue."""
    total = _total(mesh, a, b, launch(a, b, None, None, **{**options, **_BARE}))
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


def _down(launch: Launch, mesh: MeshAxes, *operands: Any, **options: Any) -> Results:
    with_gate_and_up = lambda *views, **options: launch(*views, *operands[4:], **options)
    return _matmul(with_gate_and_up, mesh, *operands[:4], **options)


down_across = dataclasses.replace(matmul_across, run=_down)


def glu_across(matmul: Launch) -> Across:
    """A split contraction takes both products through the `matmul` op, and gates their sums."""

    def run(
        _: Launch, mesh: MeshAxes, x: View, w_gate: View, w_up: View, dy: None, **options: Any
    ) -> Results:
        shared = {name: options[name] for name in ("batch_dims", "precision")}
        terms = (matmul(x, w, None, None, out_dtype=None, **_BARE, **shared) for w in (w_gate, w_up))
        return _finish(
            reference.glu_epilogue(x.dtype, dy, **options), *(_total(mesh, x, w_gate, y) for y in terms)
        )

    # A backward that did not save gate and up multiplies again, for which it needs the whole contraction.
    backward_names = lambda saved: {} if saved[-1] is None else {"_k": "k"}
    return Across(
        run,
        lambda *_, **__: {"_k": "@k"},
        shardwise=True,
        stepwise=True,
        backward_names=backward_names,
        results_first=True,
    )


def mlp_shardings(x: Any, w_gate: Any, w_down: Any, out_sharding: Any) -> tuple[Any, Any]:
    """Returns the `out_sharding` of an MLP's hidden state and of its result.

    They serve sequence parallelism, where an explicit axis splits both the tokens and the hidden features. By
    default the three weights would be gathered. If the tokens weigh less, they are gathered instead, and the
    result is reduce-scattered.
    """
    x, w_gate = (y.values if isinstance(y, Quantized) else y for y in (view(x), view(w_gate)))
    if not x.ndim or w_gate.ndim != 2:
        return None, out_sharding
    (*tokens, width), (_, features) = (view_entries(y, jax.typeof(y.base).sharding.spec) for y in (x, w_gate))
    if not set(features) & set(sum(tokens, ())):
        return None, out_sharding
    sharding = jax.typeof(x.base).sharding
    rest = [tuple(a for a in entry if a not in features) for entry in tokens]
    gathered = math.prod(x.shape[:-1]) // math.prod(sharding.mesh.shape[a] for a in sum(rest, ()))
    if 2 * gathered >= 3 * w_gate.shape[1]:
        return None, out_sharding
    like_x = sharding.update(spec=spec_of((*tokens, width if x.shape[-1] == w_down.shape[-1] else ())))
    return sharding.update(spec=spec_of((*rest, features))), like_x if out_sharding is None else out_sharding


def _ragged(launch: Launch, mesh: MeshAxes, lhs: View, rhs: View, sizes: Operand, **options: Any) -> Array:
    """Gives a shard of the rows its part of each group."""
    if over := mesh.get("@m"):
        rows = lhs.shape[0]
        whole, valid = checked_sizes(materialize(sizes), rows * lax.axis_size(over))
        stops = jnp.clip(jnp.cumsum(whole) - lax.axis_index(over) * rows, 0, rows)
        sizes = jnp.where(valid, jnp.diff(stops, prepend=0), -1)
    return mesh.total(launch(lhs, rhs, sizes, **options))


ragged_across = Across(_ragged)
