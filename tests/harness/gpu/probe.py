"""Prints, as JSON, the GPU that JAX finds and the state of what the results depend on."""

import importlib.metadata
import json
import shutil

import jax
from huggingface_hub import try_to_load_from_cache

from llama.config import SHAPES

PACKAGES = ("jax", "jaxlib", "triton", "jax-triton", "tokamax", "torch", "flax")


def describe(gpu, memory_bytes):
    found = {name: [*importlib.metadata.distributions(name=name)] for name in PACKAGES}
    versions = {name: x[0].version if x else "absent" for name, x in found.items()}
    versions["compute-sanitizer"] = "present" if shutil.which("compute-sanitizer") else "absent"
    cached = isinstance(try_to_load_from_cache(next(iter(SHAPES)), "model.safetensors"), str)
    versions["SmolLM2's weights"] = "real" if cached else "seeded"
    return json.dumps({"gpu": gpu, "gigabytes": round(memory_bytes / 1e9), "versions": versions})


if __name__ == "__main__":
    gpu = jax.local_devices(backend="cuda")[0]
    print(describe(gpu.device_kind, gpu.memory_stats()["bytes_limit"]))
