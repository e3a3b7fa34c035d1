"""Sets up .venv, and runs one of the project's tasks in it. See BUILD.md."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PYTHON = str(ROOT / ".venv/bin/python")

# For each task, the extras that it needs and the arguments for Python.
TASKS = {
    "example": ("flax", ["examples/train_mlp.py"]),
    "test": ("test", ["-P", "-m", "pytest", "-n", "auto", "--maxprocesses=8", "--dist=worksteal"]),
    "model": ("test", ["tests/real_model.py"]),
    "footprint": ("test", ["tests/footprint.py"]),
    "gpu": ("test", ["tests/gpu_checks.py"]),
}


def set_up(extras: str) -> None:
    if not Path(PYTHON).exists():
        found = (shutil.which(f"python3.{minor}") for minor in range(12, 20))
        python = sys.executable if sys.hexversion >= 0x030C0000 else next(filter(None, found), None)
        if python is None:
            sys.exit("pallas_spec needs Python 3.12 or later, and none is on PATH.")
        subprocess.run([python, "-m", "venv", ROOT / ".venv"], check=True)
    extras += ",cuda,triton" if shutil.which("nvidia-smi") else ""
    print(f"Installing pallas_spec[{extras}] into .venv", flush=True)
    subprocess.run([PYTHON, "-m", "pip", "install", "-q", "-e", f".[{extras}]"], cwd=ROOT, check=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("more", nargs=argparse.REMAINDER, help="passed on to the task")
    args = parser.parse_args()
    extras, command = TASKS[args.task]
    set_up(extras)
    return subprocess.run([PYTHON, *command, *args.more], cwd=ROOT).returncode


if __name__ == "__main__":
    sys.exit(main())
