"""Lets the scripts here, and the processes that they start, import a checkout that is not installed."""

import atexit
import os
import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def make_importable():
    """The checkout itself stays off the path: transformers would import our `kernels` in place of its own."""
    links = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, links)
    (links / "pallas_spec").symlink_to(ROOT / "pallas_spec")
    folders = [*map(str, (links, ROOT / "tests", ROOT / "examples"))]
    sys.path[:0] = folders
    os.environ["PYTHONPATH"] = os.pathsep.join([*folders, *filter(None, [os.environ.get("PYTHONPATH")])])
