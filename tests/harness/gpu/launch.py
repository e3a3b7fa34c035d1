"""Launches the kernels of one suite's small workloads and little else, for compute-sanitizer to watch.

Usage: python -m harness.gpu.launch SUITE BACKEND
"""

import os
import sys

import pytest

from harness import run
from pallas_spec.kernels import suites


def main(name, backend):
    for workload in suites()[name].small:
        try:
            run(backend, workload.step(), *workload.inputs())
        except pytest.skip.Exception as reason:
            print(f"{workload.name}: {reason}, so it runs on what this GPU gets by default")
            run("auto", workload.step(), *workload.inputs())


if __name__ == "__main__":
    # With XLA's own pool of memory, the sanitizer would not see where a buffer ends.
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
    main(*sys.argv[1:])
