"""Specialized, tuned Pallas GPU kernels for JAX. The ops are in `pallas_spec.kernels`."""

from pallas_spec.descriptors.accessor import accessor
from pallas_spec.descriptors.quantized import Quantized
from pallas_spec.descriptors.scatter import ScatterDesc
from pallas_spec.descriptors.shared_memory import smem_bytes
from pallas_spec.descriptors.tensor import TensorDesc
from pallas_spec.descriptors.view import View, as_strided, view
from pallas_spec.device import Device
from pallas_spec.dispatch.call import Op
from pallas_spec.dispatch.entry import entry
from pallas_spec.explanation import explain
from pallas_spec.notes import copied
from pallas_spec.op import Composite, Config, Context, Heuristics, Kernel, Problem
from pallas_spec.quantization import quantize
from pallas_spec.settings import assume_device, backend, reload_store, use_store
from pallas_spec.specialization.function import specialize
from pallas_spec.triton_bridge import triton_call, triton_kernel
from pallas_spec.triton_bridge.codegen import Result, triton_tensor
from pallas_spec.workload import Suite, Workload

__all__ = [
    "Composite",
    "Config",
    "Context",
    "Device",
    "Heuristics",
    "Kernel",
    "Op",
    "Problem",
    "Quantized",
    "Result",
    "ScatterDesc",
    "Suite",
    "TensorDesc",
    "View",
    "Workload",
    "accessor",
    "as_strided",
    "assume_device",
    "backend",
    "copied",
    "entry",
    "explain",
    "quantize",
    "reload_store",
    "smem_bytes",
    "specialize",
    "triton_call",
    "triton_kernel",
    "triton_tensor",
    "use_store",
    "view",
]
