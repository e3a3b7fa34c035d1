"""The products on a mesh: what each device does where the contraction or the groups' rows are split."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_spec import View
from pallas_spec.descriptors.view import Operand, materialize
from pallas_spec.kernels.gemm import reference
from pallas_spec.kernels.gemm.operands import checked_sizes, unrounded
from pallas_spec.kernels.gemm.reference import Results
from pallas_spec.notes import after_kernel

type Launch = Callable[..., Array]
type MeshAxes = Mapping[str, tuple[str, ...]]


def matmul_across(
    launch: Launch, mesh: MeshAxes, a: View, b: View, bias: View | None, residual: View | None, **options: Any
) -> Results:
    """Sums the products of the devices that share the contraction, and only then runs the epilogue."""
    linear = {**options, "activation": None, "slope": None, "out_dtype": unrounded(a)}
    total = lax.psum(launch(a, b, None, None, **linear), mesh["k"])
    if bias is not None:  # Here the rows may still be several dimensions.
        bias = bias.reshape(*bias.shape[:-1], *[1] * (total.ndim - bias.ndim - 1), bias.shape[-1])
    epilogue = reference.matmul_epilogue(a.dtype, bias, residual, **options)
    finish = functools.partial(reference.apply_epilogue, epilogue)
    return after_kernel("the epilogue, because devices share the contraction", finish)(total)


def ragged_across(
    summed: str, launch: Launch, mesh: MeshAxes, lhs: View, rhs: View, sizes: Operand, **options: Any
) -> Array:
    """Gives a shard of the rows its part of each group, and adds up the shards of `summed` in float32."""
    if over := mesh.get("@m"):
        rows = lhs.shape[0]
        whole, valid = checked_sizes(materialize(sizes), rows * lax.axis_size(over))
        stops = jnp.clip(jnp.cumsum(whole) - lax.axis_index(over) * rows, 0, rows)
        sizes = jnp.where(valid, jnp.diff(stops, prepend=0), -1)
    if summed not in mesh:
        return launch(lhs, rhs, sizes, **options)
    total = lax.psum(launch(lhs, rhs, sizes, **{**options, "out_dtype": unrounded(lhs)}), mesh[summed])
    return total.astype(options["out_dtype"] or lhs.dtype)
