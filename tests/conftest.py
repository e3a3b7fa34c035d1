import itertools
import os
import signal
import tempfile

import checkout

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
checkout.choose_platforms()
ON_THE_CPU = os.environ.get("JAX_PLATFORMS") == "cpu"
if ON_THE_CPU:  # The older emitters compile three times as fast, and each part of a module sets LLVM up anew.
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"
        " --xla_cpu_parallel_codegen_split_count=1",
    )
else:  # Autotuning XLA's own kernels would take most of the time.
    os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false")

import hypothesis
import jax
import pytest

from harness import HAS_CUDA_PLUGIN, mosaic_dump, random_pool
from pallas_spec import store, workload
from pallas_spec.device import local_gpu
from pallas_spec.dispatch.cpython import with_stack_room

TESTS_BETWEEN_CLEARINGS = 100
LONGEST = "test_two_layers_of_smollm2"

_finished = itertools.count(1)
_scratch = tempfile.TemporaryDirectory()
os.environ[store.STORE_VARIABLE] = os.path.join(_scratch.name, "store.json")  # Never the user's own.
os.environ.setdefault(mosaic_dump.CACHE_VARIABLE, _scratch.name)  # Workers inherit it.

# A shell starts background jobs with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

jax.config.update("jax_num_cpu_devices", 8)
if ON_THE_CPU:
    workload.normal = random_pool.normal

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--no-skips", action="store_true", help="fail a test that skips, unless it is `optional`"
    )
    parser.addoption("--draws", type=int, default=2, help="random calls of each op on each backend")
    parser.addoption("--seeds", type=int, help="lower only the first so many seed configs of each call")


def pytest_collection_modifyitems(items):
    """Started late, the longest test would leave the other workers idle at the end."""
    if ON_THE_CPU:
        items.sort(key=lambda item: item.name != LONGEST)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    pyfuncitem.obj = with_stack_room(pyfuncitem.obj)
    return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("compiling") and not HAS_CUDA_PLUGIN:
        pytest.skip("JAX's CUDA plugin is not installed")
    for marker in item.iter_markers("gpus"):
        if not local_gpu() or jax.local_device_count("cuda") < marker.args[0]:
            pytest.skip(f"it needs {marker.args[0]} or more GPUs")


def pytest_runtest_teardown():
    """Cached executables would pile up until the process has no memory mappings left."""
    if next(_finished) % TESTS_BETWEEN_CLEARINGS == 0:
        jax.clear_caches()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    excused = item.get_closest_marker("gpus") or item.get_closest_marker("optional")
    if report.skipped and item.config.getoption("no_skips") and not excused:
        report.outcome, report.longrepr = "failed", f"It skipped under --no-skips: {report.longrepr}"
    return report


def pytest_collection_finish():
    checkout.collect_garbage_less_often()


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


@pytest.fixture
def exact_products():
    """float32 products are exact on a GPU too."""
    with jax.default_matmul_precision("highest"):
        yield
