"""Calls JAX's cuDNN binding when a program is lowered, and no sooner: it asks the machine for its cuDNN.

So `explain` works for an assumed GPU.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir

from pallas_spec.tracing import run_under_jit

type Program = Callable[..., Sequence[Array]]


def at_lowering(cudnn: Program, plain: Program | None, like: Sequence[Array], *arrays: Array) -> list[Array]:
    """Returns `cudnn(*arrays)`, whose results have the types of `like`.

    `plain` stands in for it in an export, which admits no cuDNN call, and on a machine without cuDNN.
    """
    from jax._src.dispatch import prim_requires_devices_during_lowering  # As the binding's own primitives do.

    prim_requires_devices_during_lowering.add(_cudnn_p)
    return _cudnn_p.bind(*arrays, cudnn=cudnn, plain=plain, types=tuple(map(jax.typeof, like)))


def _lower(context: Any, *args: Any, cudnn: Program, plain: Program | None, types: Any) -> Any:
    lower = lambda program: mlir.lower_fun(program)(context, *args)
    if plain and context.module_context.lowering_parameters.for_export:
        return lower(plain)
    try:
        return lower(cudnn)
    except (RuntimeError, NotImplementedError) as error:
        if plain is None:
            raise
        warnings.warn(f"XLA serves attention in the place of cuDNN: {error}", stacklevel=1)
        return lower(plain)


_cudnn_p = Primitive("cudnn_attention")
_cudnn_p.multiple_results = True
run_under_jit(_cudnn_p)
_cudnn_p.def_abstract_eval(lambda *_, types, **programs: types)
mlir.register_lowering(_cudnn_p, _lower)
