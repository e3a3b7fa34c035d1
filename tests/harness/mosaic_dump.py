"""What Mosaic's compiler makes of one kernel for an absent GPU: its PTX, ptxas's log and its host code."""

import functools
import hashlib
import os
import pathlib
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
from filelock import FileLock
from jax.experimental.mosaic.gpu import core
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxlib.mlir import ir

CACHE_VARIABLE = "PALLAS_SPEC_PTX_CACHE"  # Names a folder in which processes share compiled kernels.
# MOSAIC_GPU_DUMP_TO would also dump every MLIR pass, which takes several times as long as compiling.
_DUMPS = dict.fromkeys(("MOSAIC_GPU_DUMP_PTX", "MOSAIC_GPU_DUMP_PTXAS", "MOSAIC_GPU_DUMP_HOST_LLVM"), "1")

lower_for_cuda = core._mosaic_gpu_lowering_rule
_dumps = {}


def replacing_the_lowering(rule):
    """Within this context, Pallas hands each kernel's module to `rule` in place of `lower_for_cuda`."""
    return mock.patch.object(core, "_mosaic_gpu_lowering_rule", rule)


def dump(gpu, ctx, params):
    """`ctx` and `params` are those of the lowering rule."""
    # The plugin dumps a kernel only when it first sees it, so ours must differ from what others compile.
    params["module"].operation.attributes["mosaic_gpu.dumped"] = ir.UnitAttr.get()
    module = params["module"].operation.get_asm(enable_debug_info=False)
    key = hashlib.sha256(f"{jax.__version__} {params['input_output_aliases']} {module}".encode()).hexdigest()
    if key not in _dumps:
        _dumps[key] = _shared(key, functools.partial(_compile, gpu, ctx, params))
    return _dumps[key]


def _shared(key, make):
    if not (folder := os.environ.get(CACHE_VARIABLE)):
        return make()
    path = pathlib.Path(folder, f"{key[:24]}.txt")
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            path.write_text(make())
        return path.read_text()


def _compile(gpu, ctx, params):
    kernel = Primitive("kernel")
    kernel.multiple_results = True
    kernel.def_abstract_eval(lambda *_: [jax.core.ShapedArray(x.shape, x.dtype) for x in ctx.avals_out])
    mlir.register_lowering(kernel, functools.partial(lower_for_cuda, **params))
    sharding = jax.sharding.SingleDeviceSharding(gpu)
    specs = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in ctx.avals_in]

    def compile_alone():
        with jax.enable_x64(True):
            jax.jit(kernel.bind, out_shardings=sharding).lower(*specs).compile()

    sys.stdout.flush()
    with tempfile.TemporaryFile("w+") as file, mock.patch.dict(os.environ, _DUMPS):
        os.environ.pop("MOSAIC_GPU_DUMP_TO", None)
        stdout = os.dup(1)
        os.dup2(file.fileno(), 1)
        try:
            with ThreadPoolExecutor(1) as thread:  # Which is outside the caller's trace and mesh.
                thread.submit(compile_alone).result()
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
        file.seek(0)
        text = file.read()
    if not re.search(r"\.entry.*Used \d+ registers.*; ModuleID", text, re.DOTALL):
        raise RuntimeError(f"The compiler's dump is incomplete: {text[-300:]}")
    return text
