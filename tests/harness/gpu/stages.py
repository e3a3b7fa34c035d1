"""The three kinds of stage, and how they run under a deadline."""

import contextlib
import dataclasses
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from checkout import ROOT

from .ledger import FAILED, PASSED, SKIPPED, WHOLE_STAGE, Assignment

PYTHON = (sys.executable, "-P")  # With the checkout on its path, transformers would import our `kernels`.
GRACE_SECONDS = 10  # For the benchmark to draw its chart after the deadline.
POLL_SECONDS = 0.05


@dataclasses.dataclass(frozen=True)
class Run:
    """What all stages of one run share."""

    folder: Path
    deadline: float
    environment: Mapping[str, str]

    @property
    def log(self):
        return self.folder / "log.txt"

    @property
    def seconds_left(self):
        return self.deadline - time.monotonic()

    @contextlib.contextmanager
    def started(self, command, output, folder, **environment):
        """Neither the process nor its children outlive the context."""
        process = subprocess.Popen(
            command,
            cwd=folder,
            env={**os.environ, **self.environment, **environment},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def child(self, assignment, command, folder, expected, grace=0):
        """Runs a process that records its own items. Any exit status but an `expected` one is a failure."""
        with tempfile.TemporaryDirectory() as scratch, open(self.log, "a") as log:
            start = log.tell()
            with self.started(command, log, folder, **assignment.environment(scratch)) as process:
                while (status := process.poll()) is None and self.seconds_left > 0:
                    time.sleep(POLL_SECONDS)
                if status is None:
                    process.send_signal(signal.SIGINT)
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(grace)
                    return
        failures = assignment.ledger.results(assignment.stage)
        explained = any(line["verdict"] == FAILED for item, line in failures.items() if item != WHOLE_STAGE)
        sound = status in expected or (status == 1 and explained)
        detail = f"exit status {status}: {_telling_line(self.log.read_bytes()[start:])}"
        assignment.record(WHOLE_STAGE, PASSED if sound else FAILED, "" if sound else detail)


def _telling_line(output):
    lines = output.decode(errors="replace").strip().splitlines() or ["no output"]
    return next((x for x in lines if re.match(r"=+ (Invalid|Error|Race)|FAILED|E  ", x)), lines[-1])


@dataclasses.dataclass(frozen=True)
class Tests:
    """A pytest run, in which each test is an item."""

    name: str
    arguments: Sequence[str]
    workers: int
    seconds_each: float = 240

    __test__ = False

    def run(self, run: Run, assignment: Assignment):
        options = ["-v", "--tb=short", f"-n{self.workers}", "--dist=worksteal", "--max-worker-restart=1000"]
        plugin = ["-p", "harness.gpu.plugin", f"--seconds-each={self.seconds_each}"]
        no_test_left = 5
        run.child(
            assignment, [*PYTHON, "-m", "pytest", *options, *plugin, *self.arguments], ROOT, (0, no_test_left)
        )


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """A run of the benchmark with these flags, in which each row is an item."""

    name: str
    flags: Sequence[str]
    module: str = "harness.gpu.bench"

    def run(self, run: Run, assignment: Assignment):
        run.child(assignment, [*PYTHON, "-m", self.module, *self.flags], run.folder, (0,), GRACE_SECONDS)


@dataclasses.dataclass(frozen=True)
class Commands:
    """Processes that are judged by their exit status, so many at a time."""

    name: str
    commands: Mapping[str, Sequence[str]]
    workers: int = 1
    seconds_each: float = 240

    def run(self, run: Run, assignment: Assignment):
        assignment.list(self.commands)
        waiting, running = [item for item in self.commands if item not in assignment.settled], {}
        with contextlib.ExitStack() as everything:
            while (waiting or running) and run.seconds_left > 0:
                while waiting and len(running) < self.workers:
                    command = self.commands[item := waiting.pop(0)]
                    if not shutil.which(command[0]):
                        assignment.record(item, SKIPPED, f"{command[0]} is not on PATH")
                        continue
                    stack = everything.enter_context(contextlib.ExitStack())
                    output = stack.enter_context(tempfile.TemporaryFile())
                    process = stack.enter_context(run.started(command, output, run.folder))
                    running[item] = process, output, stack, time.monotonic() + self.seconds_each
                for item, (process, output, stack, limit) in [*running.items()]:
                    if process.poll() is not None or time.monotonic() > limit:
                        self._finish(run, assignment, item, process.returncode, output)
                        stack.close()
                        del running[item]
                time.sleep(POLL_SECONDS)

    def _finish(self, run, assignment, item, status, output):
        output.seek(0)
        printed = output.read()
        with open(run.log, "ab") as log:
            log.write(f"\n--- {self.name}: {item}\n".encode() + printed)
        how = f"no end after {self.seconds_each:g} s" if status is None else f"exit status {status}"
        assignment.record(item, *((PASSED,) if status == 0 else (FAILED, f"{how}: {_telling_line(printed)}")))
