"""Lowers Triton kernels through jax-triton for a GPU that is not there, and hands their PTX to ptxas.

`python -m harness.triton_compiler DEVICE [FAMILY ...]`, from tests/, prints what comes out for the default
config of every Triton kernel on the board.
"""

import dataclasses
import pathlib
import re
import subprocess
import sys
import tempfile
from unittest import mock

import jax
import triton
from jax_triton import triton_lib

import pallas_spec as ps
from harness import compiler
from pallas_spec import triton_bridge
from pallas_spec.device import DEVICES
from pallas_spec.kernels import suites


@dataclasses.dataclass(frozen=True)
class Compiled:
    name: str
    smem_bytes: int
    hot_spills: int
    registers: int
    spill_bytes: int
    serialized_wgmma: bool
    ptx: str = dataclasses.field(repr=False)


def compile_for(fn, *args, device):
    """A `Compiled` for each kernel that `fn` launches. `args` may be ShapeDtypeStructs."""
    assert triton_bridge.missing() is None  # Its trial kernel must not be recorded.
    found, stock = [], triton_lib.compile_ttir_inplace

    def record(*args):
        found.append(stock(*args))
        return found[-1]

    with (
        ps.assume_device(device),
        mock.patch.object(triton_lib, "compile_ttir_inplace", record),
        mock.patch.object(triton_lib, "_COMPILED_KERNEL_CACHE", {}),
    ):
        lowered = jax.jit(lambda *args: fn(*args)).trace(*args).lower(lowering_platforms=("cuda",))
    assert "triton_kernel_call" in lowered.as_text()
    return [_assembled(result) for result in found]


def _assembled(result):
    architecture = re.search(r"\.target (\w+)", result.binary)[1]
    ptxas = (
        triton.knobs.nvidia.ptxas_blackwell
        if int(architecture[3:].rstrip("a")) >= 100
        else triton.knobs.nvidia.ptxas
    )
    output = lambda *command: subprocess.run(command, capture_output=True, text=True, check=True)
    with tempfile.TemporaryDirectory() as folder:
        ptx, cubin = pathlib.Path(folder, "kernel.ptx"), pathlib.Path(folder, "kernel.cubin")
        ptx.write_text(result.binary)
        log = output(ptxas.path, "-v", f"--gpu-name={architecture}", ptx, "-o", cubin).stderr
        report = compiler.Compiled.read(f"{result.binary}\n{log}")
        sass = output(triton.knobs.nvidia.nvdisasm.path, "-c", cubin).stdout if report.spill_bytes else ""
    return Compiled(result.name, result.shared_mem_bytes, _spills_in_pipelines(sass), **vars(report))


def _spills_in_pipelines(sass):
    """The most accesses to local memory in one loop that copies asynchronously, as the hot ones do."""
    counts = [0]
    for label in re.finditer(r"^(\.L_x_\d+):", sass, re.MULTILINE):
        end = sass.rfind(f"`({label[1]})")
        if "LDGSTS" in (loop := sass[label.end() : max(end, 0)]):
            counts.append(len(re.findall(r"\b(LDL|STL)\b", loop)))
    return max(counts)


def main(device, *families):
    seen, faults = set(), 0
    for suite in suites(*families).values():
        for call in (call for workload in suite.board for call in compiler.kernel_calls(workload, device)):
            if call.backend != "triton" or call.problem in seen:
                continue
            seen.add(call.problem)
            kernels = compile_for(compiler.launch_of(call), *call.problem.operands, device=device)
            print(call.key, call.config, *kernels, sep="\n    ", flush=True)
            faults += any(kernel.smem_bytes > DEVICES[device].smem_bytes for kernel in kernels)
    print(f"{len(seen)} calls, {faults} with too much shared memory")
    return faults or not seen


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    sys.exit(main(*sys.argv[1:]))
