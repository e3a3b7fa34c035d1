"""Lowers jax-triton's calls on the CPU. With no GPU to ask, each must name its `compute_capability`."""

import functools
import types
from collections.abc import Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax_triton import triton_lib

from .driver import Launch
from .faults import Unsupported
from .memory import buffer_address
from .parse import LANES, Program
from .session import emit

PRIMITIVE = triton_lib.triton_kernel_call_p
_SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227}
_SCALARS = {
    "i1": "?",
    "B": "?",
    "i32": "i4",
    "u32": "u4",
    "i64": "i8",
    "u64": "u8",
    "fp32": "f4",
    "fp64": "f8",
}
_program = functools.cache(Program)
_kernels: dict[Any, Any] = {}


def lower(ctx: Any, *args: Any, **params: Any) -> Sequence[Any]:
    """Runs the CUDA lowering, and records what that hands to the runtime."""
    if params["input_output_aliases"] or params["num_ctas"] != 1:
        raise Unsupported("a Triton call with aliases or clusters")
    calls = mock.Mock(return_value=mock.Mock(to_proto=lambda *_: b""))
    runtime = types.SimpleNamespace(
        TritonKernel=lambda *fields: fields,
        TritonKernelCall=calls,
        create_array_parameter=lambda zeroed_bytes, _: zeroed_bytes,
        create_scalar_parameter=lambda value, kind: np.array(value, _SCALARS[kind]).tobytes(),
    )
    on_cuda = types.SimpleNamespace(platforms=("cuda",))
    with (
        mock.patch.multiple(triton_lib, triton_kernel_call_lib=runtime, _COMPILED_KERNEL_CACHE=_kernels),
        mock.patch.object(jax.ffi, "ffi_lowering"),
    ):
        triton_lib.triton_kernel_call_lowering(
            triton_lib.get_cuda_backend, ctx.replace(module_context=on_cuda), **params
        )
    (_, warps, _, shared_bytes, ptx, _, capability), *grid, parameters = calls.call_args.args
    program, addresses = _program(ptx), map(buffer_address, range(len(parameters)))
    values = [x if isinstance(x, bytes) else next(addresses).to_bytes(8, "little") for x in parameters]
    values += [bytes(8)] * 2  # Triton's scratch buffers, which the runtime leaves null.
    # ptxas fits the registers to the block, so their number is left out.
    launch = Launch(
        program,
        tuple(grid),
        (warps * LANES, 1, 1),
        (1, 1, 1),
        shared_bytes,
        0,
        tuple(values),
        {},
        1024 * _SHARED_KIB[capability],
    )
    results = [x for x in parameters if not isinstance(x, bytes)][len(args) :]
    return emit(ctx, args, launch, zeroed=[i for i, zeroed in enumerate(results) if zeroed])
