"""Lowers and compiles kernels for a GPU that is not there.

`python -m harness.compiler DEVICE [FAMILY ...]`, from tests/, prints what ptxas reports for the default
config of every kernel on the board. The CUDA plugin keeps the first architecture that it sees, so each
device takes a process of its own.
"""

import contextlib
import dataclasses
import functools
import os
import re
import sys
from unittest import mock

import jax
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import core, utils
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_spec as ps
from harness import is_left_to_cublas, mosaic_dump
from pallas_spec.device import DEVICES
from pallas_spec.dispatch.launch import Launch
from pallas_spec.kernels import suites

_TARGET = """
platform_name: "CUDA" device_description_str: "NVIDIA {d.name}"
gpu_device_info {{
  cuda_compute_capability {{ major: {d.capability[0]} minor: {d.capability[1]} }}
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {d.smem_bytes}
  shared_memory_per_core: {d.smem_bytes}
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536 core_count: {d.sms} fpus_per_core: 128
  memory_bandwidth: {d.bandwidth:.0f} l2_cache_size: {d.l2_bytes} clock_rate_ghz: 1.98
  device_memory_size: 84978434048
}}"""


@contextlib.contextmanager
def target(device):
    """Without a GPU, Mosaic assumes an H100. Anything else takes two private hooks."""
    gpu = DEVICES[device]
    with contextlib.ExitStack() as stack:
        stack.enter_context(ps.assume_device(gpu))
        if gpu.capability != (9, 0):
            jax.clear_caches()  # The architecture is in no cache key.
            stack.callback(jax.clear_caches)
            stack.enter_context(mock.patch.object(utils, "_infer_arch", lambda: gpu.capability))
            stack.enter_context(mock.patch.object(core, "_SMEM_SIZE_BOUND", gpu.smem_bytes))
        yield


def lower(fn, *args, device="h100"):
    """`args` may be ShapeDtypeStructs."""
    with target(device):
        return jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",))


def allocated_smem(fn, *args):
    """The bytes of shared memory that Mosaic allocates for each kernel that it lowers for `fn`."""
    sizes, size_of = [], core._smem_tree_size
    with mock.patch.object(core, "_smem_tree_size", lambda tree: sizes.append(size_of(tree)) or sizes[-1]):
        lower(fn, *args)
    return sizes


@dataclasses.dataclass(frozen=True)
class Compiled:
    """What ptxas made of one Mosaic kernel."""

    registers: int
    spill_bytes: int
    serialized_wgmma: bool
    ptx: str = dataclasses.field(repr=False)

    @classmethod
    def read(cls, text):
        """From the PTX followed by ptxas's log."""
        ptx, log = re.split(r"(?m)^(?=ptxas)", text, maxsplit=1)
        number = lambda pattern: int(re.search(pattern, log)[1])
        return cls(
            number(r"Used (\d+) registers"), number(r"(\d+) bytes spill stores"), "serialized" in log, ptx
        )


@functools.cache
def absent_gpus(device, count):
    """Devices that programs can be compiled for, but not run on."""
    jax.devices()  # Loads the plugin.
    config = _TARGET.format(d=DEVICES[device])
    try:
        topology = topologies.get_topology_desc("gpu", "cuda", target_config=config, topology=f"1x1x{count}")
    except NotImplementedError:
        raise RuntimeError("JAX's CUDA plugin did not load. Without a GPU, set JAX_PLATFORMS=cpu.") from None
    return topology.devices


def compile_for(fn, *args, device="h100", donate=()):
    """The executable, which can be read but not run."""
    sharding = jax.sharding.SingleDeviceSharding(*absent_gpus(device, 1))
    specs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    with target(device):
        return jax.jit(fn, donate_argnums=donate).lower(*specs).compile()


def mosaic_kernels(fn, *args, device="h100"):
    """A `Compiled` for each distinct Mosaic kernel that `fn` launches."""
    dumps = []

    def record(ctx, *args, **params):
        results = mosaic_dump.lower_for_cuda(ctx, *args, **params)
        dumps.append(mosaic_dump.dump(*absent_gpus(device, 1), ctx, params))
        return results

    with mosaic_dump.replacing_the_lowering(record):
        lower(lambda *args: fn(*args), *args, device=device)  # A new function meets no cached lowering.
    return [*map(Compiled.read, dumps)]


_bodies_are_empty = jax.make_user_context(False)  # In jit's key, so that no such trace is ever lowered.


@contextlib.contextmanager
def without_bodies():
    """For `explain`, which spends most of its time on the bodies of Mosaic kernels and does not read them."""
    kernel = plgpu.kernel
    empty = lambda _, **options: kernel(lambda *_, **__: None, **options)
    with _bodies_are_empty(True), mock.patch.object(plgpu, "kernel", empty):
        yield


def kernel_calls(workload, device="h100"):
    """The calls of a workload that a kernel serves by default on that device. A lone product's is forced."""
    calls_now = lambda: ps.explain(workload.step(), *jax.eval_shape(workload.inputs))
    with ps.assume_device(device), without_bodies():
        calls = calls_now()
        if all(map(is_left_to_cublas, calls)):
            with ps.backend("mosaic"):
                calls = calls_now()
    return [call for call in calls if call.choice.kernel]


def launch_of(call, config=None):
    """The call by itself, as a function of `call.problem.operands`."""
    return Launch(call.problem, dataclasses.replace(call.choice, config=config or call.config))


def main(device, *families):
    seen, faults = set(), 0
    for suite in suites(*families).values():
        for call in (call for workload in suite.board for call in kernel_calls(workload, device)):
            if call.backend != "mosaic" or call.problem in seen:
                continue
            seen.add(call.problem)
            for kernel in mosaic_kernels(launch_of(call), *call.problem.operands, device=device):
                print(call.key, call.config, kernel, sep="\n    ", flush=True)
                faults += kernel.spill_bytes > 0 or kernel.serialized_wgmma
    print(f"{len(seen)} calls, {faults} with spills or serialized wgmma")
    return faults or not seen


if __name__ == "__main__":
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
    sys.exit(main(*sys.argv[1:]))
