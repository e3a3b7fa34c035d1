"""Prints, as JSON, the GPU that JAX finds and the versions of what the results depend on."""

import importlib.metadata
import json

import jax

PACKAGES = ("jax", "jaxlib", "triton", "jax-triton", "tokamax", "torch", "flax")


def describe(gpu, memory_bytes):
    found = {name: [*importlib.metadata.distributions(name=name)] for name in PACKAGES}
    versions = {name: x[0].version if x else "absent" for name, x in found.items()}
    return json.dumps({"gpu": gpu, "gigabytes": round(memory_bytes / 1e9), "versions": versions})


if __name__ == "__main__":
    gpu = jax.local_devices(backend="cuda")[0]
    print(describe(gpu.device_kind, gpu.memory_stats()["bytes_limit"]))
