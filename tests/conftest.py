import gc
import os
import shutil
import signal
import tempfile

os.environ["PALLAS_SPEC_STORE"] = os.path.join(tempfile.mkdtemp(), "store.json")  # Never the user's own.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")

import hypothesis
import jax
import pytest

# A shell starts background jobs with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

jax.config.update("jax_num_cpu_devices", 8)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    """Tracing makes many short-lived objects, and collecting them as often as Python does is slow."""
    gc.freeze()
    gc.set_threshold(100_000, 20, 100)


@pytest.fixture(autouse=True)
def unoptimized_on_the_cpu(request):
    """LLVM takes longer to optimize these small programs than they take to run."""
    quick = jax.default_backend() == "cpu" and not request.node.get_closest_marker("compiling")
    jax.config.update("jax_disable_most_optimizations", quick)


@pytest.fixture(params=["xla", "mosaic"])
def backend(request):
    return request.param


@pytest.fixture(params=["xla", "mosaic", "triton"])
def any_backend(request):
    """For the ops that have a Triton kernel too."""
    return request.param
