"""The tuner and the benchmark: `tune` and `bench`. They load on first use, which keeps `--help` quick."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pallas_spec.tuning.autotune.tuner import tune
    from pallas_spec.tuning.benchmark.run import bench

__all__ = ["bench", "tune"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    return getattr(
        importlib.import_module(f"{__name__}.{'autotune.tuner' if name == 'tune' else 'benchmark.run'}"), name
    )
