"""Checks and times the kernels on this machine's GPU, the most valuable work first, until the time is up.

Run it again on the same folder, and it goes on from there. The exit status is 0 when all has passed, 1 if
anything has failed, and 3 if something is left to run.
"""

if __name__ == "__main__":
    import checkout

    checkout.make_importable()

import argparse
import collections
import hashlib
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from checkout import ROOT
from harness import HAS_TRITON
from harness.gpu.ledger import FAILED, NOT_REACHED, OUTDATED, Assignment, Ledger
from harness.gpu.stages import GRACE_SECONDS, PYTHON, Benchmark, Commands, Run, Tests
from harness.op_calls import TRITON_OPS
from pallas_spec.kernels import suites
from pallas_spec.tuning.formatting import one_line

MAX_WORKERS, GIGABYTES_A_WORKER = 8, 6
UNFINISHED = 3
ENVIRONMENT = {
    "JAX_PLATFORMS": "cuda,cpu",  # If CUDA fails to start, no test may pass in the PTX executor instead.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "HF_HUB_OFFLINE": "1",  # Weights come from the cache, or are seeded.
    "PYTHONUNBUFFERED": "1",
}
PROBE = (*PYTHON, "-m", "harness.gpu.probe")
NEEDS_A_GPU = "(gpus or not (host or lowering or compiling))"


def workers_for(cores, gigabytes):
    return max(min(cores // 2, gigabytes // GIGABYTES_A_WORKER, MAX_WORKERS), 1)


def sanitized(tool):
    """It does not follow child processes such as ptxas, on which it crashes now and then."""
    sanitizer = ("compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no")
    launch = ("--target-processes=application-only", *PYTHON, "-m", "harness.gpu.launch")
    kernels = [
        *((name, "mosaic") for name in suites()),
        *((name, "triton") for name in TRITON_OPS if HAS_TRITON),
    ]
    return {" on ".join(kernel): (*sanitizer, *launch, *kernel) for kernel in kernels}


def plan(workers, timer):
    """The stages, in order of worth."""
    models = [
        f"--target=llama.targets:{name}"
        for name in ("train_135m", "train_1b", "decode_1b", "decode_1b_quantized")
    ]
    benchmark = lambda name, *flags: Benchmark(name, (*flags, f"--timer={timer}"))
    tests = lambda name, which, workers: Tests(name, ("-m", f"{NEEDS_A_GPU} and {which}"), workers)
    return [
        tests("numbers", "numbers", workers),
        benchmark("model steps", *models),
        benchmark("board", "--op=all"),
        Commands("whole model", {"30 layers": (*PYTHON, str(ROOT / "tests/real_model.py"))}),
        tests("other tests", "not (numbers or huge)", workers),
        Commands("memcheck", sanitized("memcheck"), workers),
        Commands("racecheck", sanitized("racecheck"), workers),
        tests("huge operands", "huge", 1),
        benchmark("eager and Flax", "--op=all", "--interfaces=eager,flax", "--random=1"),
        benchmark("random shapes", "--op=all", "--random=2", "--match=random"),
        benchmark("calls of the models", *models, "--calls"),
    ]


def fingerprint(machine):
    files = [
        x
        for folder in ("pallas_spec", "kernels", "tuning", "examples", "tests")
        for x in (ROOT / folder).rglob("*.py")
    ]
    digest = hashlib.sha256(json.dumps(machine).encode())
    for file in sorted(files):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def parse(argv):
    parser = argparse.ArgumentParser("python3 run.py gpu", description=__doc__)
    add = parser.add_argument
    add("folder", nargs="?", type=Path, default=ROOT / "build/gpu", help="for the results (build/gpu)")
    add("--minutes", type=float, default=8.0, help="after which it has stopped (%(default)s)")
    add("--stage", type=str.lower, action="append", help="only the stages whose name has this text")
    add(
        "--timer",
        type=str.lower,
        choices=("cupti", "wall"),
        default="cupti",
        help="wall where CUPTI is refused",
    )
    args = parser.parse_args(argv)
    if 0 < args.minutes < 1:
        parser.error("--minutes must be at least 1, or 0 to print the summary and run nothing")
    return args


def main(argv=None, plan=plan, probe=PROBE, environment=ENVIRONMENT):
    args, start = parse(argv), time.monotonic()
    run = Run(
        args.folder.expanduser().resolve(), start + 60 * args.minutes - 1.5 * GRACE_SECONDS, environment
    )
    probed = subprocess.run(probe, env={**os.environ, **environment}, capture_output=True, text=True)
    if probed.returncode:
        why = one_line(probed.stderr.strip().rpartition("\n")[2], 400)
        sys.exit(f"JAX finds no NVIDIA GPU. Without one, run `python3 run.py test`.\n{why}")
    machine = json.loads(probed.stdout.splitlines()[-1])
    stages = plan(workers_for(len(os.sched_getaffinity(0)), machine["gigabytes"]), args.timer)
    named = {part: [x for x in stages if part.strip() in x.name.lower()] for part in args.stage or [""]}
    if unknown := [part for part, found in named.items() if not found]:
        sys.exit(f"No stage is named {unknown[0]!r}. Choose from: {', '.join(x.name for x in stages)}.")
    chosen = [x for x in stages if any(x in found for found in named.values())]
    run.folder.mkdir(parents=True, exist_ok=True)
    ledger = Ledger(run.folder / "results.jsonl", fingerprint([machine, args.timer]))
    heading = ", ".join([machine["gpu"], *map(" ".join, machine["versions"].items())])
    summary = lambda: f"{heading}\n\n{ledger.summary([x.name for x in stages])}"

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for again, stage in itertools.product((False, True), chosen):  # What passed on other code comes last.
            settled = frozenset(ledger.settled(stage.name, thorough=again))
            wanted = ledger.verdicts(stage.name)[OUTDATED] if again else ledger.has_work(stage.name, settled)
            if wanted and run.seconds_left > 0:
                print(f"[{time.monotonic() - start:3.0f} s] {stage.name}", flush=True)
                stage.run(run, Assignment(ledger, stage.name, settled))
                (run.folder / "summary.txt").write_text(summary(), encoding="utf-8")
    except KeyboardInterrupt:
        print("Interrupted.")
    (run.folder / "summary.txt").write_text(summary(), encoding="utf-8")
    verdicts = sum((ledger.verdicts(stage.name) for stage in chosen), collections.Counter())
    unfinished = verdicts[NOT_REACHED] or verdicts[OUTDATED]
    outcome = "FAILED" if verdicts[FAILED] else "Unfinished" if unfinished else "Passed"
    print(f"\n{summary()}\n{outcome}. The results are in {run.folder}.")
    if unfinished:
        print("The same command goes on from here.")
    return 1 if verdicts[FAILED] else UNFINISHED if unfinished else 0


if __name__ == "__main__":
    sys.exit(main())
