"""Makes a program for the CPU compute what the same program for a GPU would."""

import contextlib
import importlib.util
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax
from jax._src.interpreters import mlir
from jax._src.pallas import mpmd

from harness import mosaic_dump
from pallas_spec.dispatch import portable

from . import mosaic

_in_force = jax.make_user_context(False)  # In jit's key, so that no program is shared with the plain CPU.
_cpu_rules = mlir._platform_specific_lowerings["cpu"]
_cpu_dot = _cpu_rules[lax.dot_general_p].rule


@contextlib.contextmanager
def as_for_a_gpu() -> Iterator[None]:
    rules = {
        mpmd.mpmd_map_p: mpmd._mpmd_map_mgpu_lowering,
        portable._choose_p: lambda ctx, *args, kernel, **_: portable._lower(
            ctx, *args, kernel=kernel, reference=lambda: kernel
        ),
        lax.dot_general_p: _dot_in_tf32,
    }
    if importlib.util.find_spec("jax_triton"):
        from . import triton

        rules[triton.PRIMITIVE] = triton.lower
    with (
        _in_force(True),
        mock.patch.dict(_cpu_rules),
        mosaic_dump.replacing_the_lowering(mosaic.lower),
        jax.default_device(jax.devices("cpu")[0]),
    ):
        for primitive, rule in rules.items():
            mlir.register_lowering(primitive, rule, platform="cpu")
        yield


def _dot_in_tf32(ctx: Any, *args: Any, precision: Any, **params: Any) -> Any:
    """Below the highest precision, XLA rounds the operands of a float32 product to tf32 on a GPU.

    Kernels are held to plain JAX's error there, which is a thousand times its error on a CPU.
    """
    rounded = precision is None or precision in [(p, p) for p in (lax.Precision.DEFAULT, lax.Precision.HIGH)]
    if rounded and all(x.dtype == jnp.float32 for x in ctx.avals_in):
        args = tuple(mlir.hlo.reduce_precision(x, mlir.i32_attr(8), mlir.i32_attr(10)) for x in args)
    if precision == lax.DotAlgorithmPreset.BF16_BF16_F32:  # The CPU leaves a float32 operand as it is.
        args = tuple(mlir.hlo.reduce_precision(x, mlir.i32_attr(8), mlir.i32_attr(7)) for x in args)
    return _cpu_dot(ctx, *args, precision=precision, **params)
