"""Sets up the process of a script here, and those that it starts. It does not import JAX."""

import atexit
import gc
import os
import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def make_importable():
    """Whether it is installed or not.

    The checkout itself stays off the path: transformers would import our `kernels` in place of its own.
    """
    links = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, links)
    (links / "pallas_spec").symlink_to(ROOT / "pallas_spec")
    folders = [*map(str, (links, ROOT / "tests", ROOT / "examples"))]
    sys.path[:0] = folders
    os.environ["PYTHONPATH"] = os.pathsep.join([*folders, *filter(None, [os.environ.get("PYTHONPATH")])])


def choose_platforms():
    """With no GPU, JAX loads the CUDA plugin's compiler only if it is told not to start CUDA."""
    if not shutil.which("nvidia-smi"):
        os.environ.setdefault("JAX_PLATFORMS", "cpu")


def collect_garbage_less_often():
    """Tracing and the executor make many short-lived objects. Call it once the imports are done."""
    gc.freeze()
    gc.set_threshold(100_000, 20, 100)
