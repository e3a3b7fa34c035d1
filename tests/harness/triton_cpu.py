"""Runs Triton kernels on the CPU: jax-triton's call gets a CPU lowering that is Triton's interpreter.

Results start out as NaN, and every load, store and atomic is checked against the arrays' bounds. The stock
interpreter treats bfloat16 as integers and fails on run-time loop bounds, which is put right here.
"""

import contextlib
import functools
import itertools
import threading
from unittest import mock

import jax
import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from jax.interpreters import mlir
from jax_triton import triton_lib
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from pallas_spec.views import poison

_LOCK = threading.Lock()  # The interpreter patches `tl` while it runs, and devices call back in parallel.
_stock_dtype = interpreter._get_np_dtype


def _numpy_dtype(dtype):
    is_bfloat16 = not dtype.scalar.is_ptr() and dtype.scalar == tl.bfloat16
    return np.dtype(ml_dtypes.bfloat16) if is_bfloat16 else _stock_dtype(dtype)


def _cast(x, dtype, *_):
    return TensorHandle(x.data.astype(_numpy_dtype(dtype)), dtype.scalar)


def _dot(a, b, total, precision, _):
    a, b = (np.ascontiguousarray(x.data) for x in (a, b))
    if a.dtype == np.float32 and precision.name == "TF32":  # As the tensor cores do.
        a, b = ((x.view(np.int32) & -0x2000).view(np.float32) for x in (a, b))
    dtype = total.data.dtype
    return TensorHandle(a.astype(dtype) @ b.astype(dtype) + total.data, total.dtype.scalar)


def _assembly(text, constraints, operands, dtype, **_):
    """The one instruction that our kernels ask for by name."""
    assert text.startswith("cvt.rna.tf32.f32"), text
    (x,) = operands
    rounded = ((np.ascontiguousarray(x.handle.data).view(np.int32) + 0x1000) & -0x2000).view(np.float32)
    return tl.tensor(TensorHandle(np.where(np.isnan(x.handle.data), x.handle.data, rounded), dtype), x.type)


def _checked(name, arrays, pointers_at, mask_at):
    spans = [(x.ctypes.data, x.ctypes.data + x.nbytes) for x in arrays]

    def access(*args):
        pointers = args[pointers_at].data
        touched = pointers[np.broadcast_to(args[mask_at].data, pointers.shape)]
        if touched.size and not any(start <= touched.min() and touched.max() < end for start, end in spans):
            raise IndexError("OUT OF BOUNDS: an access is not within one array")
        return getattr(interpreter.InterpreterBuilder, name)(interpreter_builder, *args)

    return access


@functools.cache
def _as_python(fn):
    return interpreter.FunctionRewriter(fn).rewrite_ast()


def _call(function, *args, **kwargs):
    plain = lambda x: x.value if isinstance(x, tl.constexpr) else x
    return _as_python(function.fn)(*map(plain, args), **kwargs)


@contextlib.contextmanager
def _interpreting(arrays):
    builder = interpreter_builder
    patches = [
        (interpreter, "_get_np_dtype", _numpy_dtype),
        (triton.JITFunction, "__call__", _call),
        (builder, "cast_impl", _cast),
        (builder, "create_fp_to_fp", _cast),
        (builder, "create_dot", _dot),
        (builder, "get_bf16", lambda x: TensorHandle(np.array([x], ml_dtypes.bfloat16), tl.bfloat16)),
        (builder, "create_masked_load", _checked("create_masked_load", arrays, 0, 1)),
        (builder, "create_masked_store", _checked("create_masked_store", arrays, 0, 2)),
        (builder, "create_atomic_rmw", _checked("create_atomic_rmw", arrays, 1, 3)),
    ]
    with _LOCK, contextlib.ExitStack() as stack, np.errstate(all="ignore"):
        for owner, name, value in patches:
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        scope = interpreter._patch_lang(mock.Mock(__globals__={"tl": tl, "core": tl.core}))
        stack.callback(scope.restore)
        scope.set_attr(tl.tensor, "__index__", lambda self: self.handle.data.item())
        scope.set_attr(tl, "inline_asm_elementwise", _assembly)
        yield


def _pointer(array):
    dtype = tl.str_to_ty(triton_lib.get_triton_type(jax.core.ShapedArray((), array.dtype)), None)
    return tl.tensor(TensorHandle(np.array([array.ctypes.data], np.uint64), dtype), dtype)


def _launch(*inputs, fn, scalar_args, out_shapes, grid, zeroed_outputs, **params):
    inputs = [np.array(x, order="C") for x in inputs]
    results = [
        np.full(x.shape, 0 if i in zeroed_outputs else poison(x.dtype), x.dtype)
        for i, x in enumerate(out_shapes)
    ]
    args = [*map(_pointer, inputs + results)]
    for position, _, value in scalar_args:
        args.insert(position, interpreter._implicit_cvt(value))
    constants = {name: value for name, value in params.items() if name in fn.arg_names}
    grid = triton_lib.normalize_grid(grid, constants)
    with _interpreting(inputs + results):
        interpreter_builder.set_grid_dim(*grid)
        for index in itertools.product(*map(range, grid)):
            interpreter_builder.set_grid_idx(*index)
            fn(*args, **constants)
    return results


def _callback(*inputs, **params):
    return jax.pure_callback(functools.partial(_launch, **params), list(params["out_shapes"]), *inputs)


mlir.register_lowering(triton_lib.triton_kernel_call_p, mlir.lower_fun(_callback), platform="cpu")
