"""Everything that needs a GPU, in under 8 minutes: the tests, compute-sanitizer and the benchmark.

Usage: python tests/gpu_checks.py [FOLDER]. Logs and reports go to FOLDER, build/gpu by default.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

CHECK_SECONDS, BENCH_SECONDS, GRACE_SECONDS = 200, 240, 15
PYTEST = [sys.executable, "-m", "pytest", "-v", "--tb=short", "--dist=worksteal"]
BENCH = [sys.executable, "-c", "from pallas_spec.tuning.bench_command import run; run()"]


def run_together(commands, seconds, folder):
    """Whether each passed. What is still running after `seconds` is interrupted, and then killed."""
    processes, verdicts = {}, {}
    for name, command in commands.items():
        if shutil.which(command[0]) is None:
            verdicts[name] = f"not run: {command[0]} is not on PATH"
            continue
        with open(folder / f"{name}.log", "w") as log:
            processes[name] = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
    deadline = time.monotonic() + seconds
    for stop, until in ((signal.SIGINT, deadline), (signal.SIGKILL, deadline + min(GRACE_SECONDS, seconds))):
        while time.monotonic() < until and any(p.poll() is None for p in processes.values()):
            time.sleep(0.1)
        for name, process in processes.items():
            if process.poll() is None:
                verdicts[name] = "out of time"
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, stop)
    return {name: "failed" if p.wait() else "passed" for name, p in processes.items()} | verdicts


def main(folder="build/gpu"):
    if not shutil.which("nvidia-smi"):
        sys.exit("These checks need an NVIDIA GPU. Without one, run `python3 run.py test`.")
    folder = Path(folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(Path(__file__).parent.parent)
    os.environ["PYTHONUNBUFFERED"] = "1"
    workers = max(os.cpu_count() // 4, 1)
    # With XLA's own pool of memory, the sanitizer would not see where a buffer ends.
    sanitizer = [
        "compute-sanitizer",
        "--target-processes=all",
        "--error-exitcode=1",
        "--report-api-errors=no",
    ]
    sanitizer += ["env", "XLA_PYTHON_CLIENT_ALLOCATOR=platform"]
    checks = {
        "tests": [*PYTEST, f"-n{3 * workers}", "-m", "not lowering and not compiling"],
        "sanitizer": [
            *sanitizer,
            *PYTEST,
            f"-n{workers}",
            "tests/test_kernels.py::test_kernels_match_float64",
        ],
    }
    reports = [
        f"--{flag}={folder}/bench.{end}" for flag, end in dict(json="json", markdown="md", plot="png").items()
    ]
    bench = {"bench": [*BENCH, "--full", f"--budget_s={BENCH_SECONDS - GRACE_SECONDS}", *reports]}
    verdicts = run_together(checks, CHECK_SECONDS, folder) | run_together(bench, BENCH_SECONDS, folder)
    for name, verdict in verdicts.items():
        print(f"{name}: {verdict} ({folder / name}.log)")
    sys.exit(set(verdicts.values()) != {"passed"})


if __name__ == "__main__":
    main(*sys.argv[1:])
