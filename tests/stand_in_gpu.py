"""gpu_checks.py with stand-ins for the GPU, for its tests, for the benchmark's rows and for the sanitizer.

The stages, their processes and the ledger are the real ones. The variable STAND_INS names a folder of tests.
"""

if __name__ == "__main__":
    import checkout

    checkout.make_importable()

import os
import sys

import pallas_spec as ps
from harness import fake_ops

PROBE = "from harness.gpu.probe import describe; print(describe('Stand-in', 8e10))"


def rows():
    work = lambda name, **fields: fake_ops.workload(8, 128, name=name, **fields)
    return [
        work("right", peers={"absent": lambda x: __import__("tokamax_that_is_absent")}),
        work("wrong", forms={"bad": fake_ops.BEHAVIOURS["wrong"]}),
    ]


def plan(workers, timer):
    from harness.gpu.stages import Benchmark, Commands, Tests

    python = lambda code: (sys.executable, "-S", "-c", code)
    commands = {
        "clean": python("print('========= ERROR SUMMARY: 0 errors')"),
        "racy": python("print('========= Error: Race reported\\nmore'); raise SystemExit(1)"),
        "stuck": python("import signal, time; signal.signal(2, signal.SIG_IGN); time.sleep(600)"),
        "absent": ("no-such-sanitizer",),
    }
    folder = os.environ["STAND_INS"]
    return [
        Tests("tests", (f"--rootdir={folder}", f"{folder}/test_some.py"), 1, seconds_each=5),
        Benchmark("rows", ("--op=double",), module="stand_in_gpu"),
        Commands("sanitizer", commands, 4, seconds_each=3),
        Tests("broken", (f"--rootdir={folder}", f"{folder}/test_broken.py"), 1),
    ]


def benchmark():
    import dataclasses

    from harness.gpu import bench
    from pallas_spec import kernels

    kernels.suites = lambda: {"double": dataclasses.replace(fake_ops.SUITE, board=rows())}
    with ps.assume_device(fake_ops.TINY):
        return bench.main(timer=fake_ops.ByName({"untuned": 50}), repeats=1)


if __name__ == "__main__":
    import gpu_checks

    if "--op=double" in sys.argv:
        sys.exit(benchmark())
    probe = (sys.executable, "-P", "-c", PROBE)
    sys.exit(gpu_checks.main(plan=plan, probe=probe, environment={"JAX_PLATFORMS": "cpu"}))
