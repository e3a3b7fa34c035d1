"""The tuner and the benchmark: `tune` and `bench`. They load on first use, which keeps `--help` quick."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pallas_spec.tuning.autotune.tuner import tune
    from pallas_spec.tuning.benchmark.run import bench

__all__ = ["bench", "tune"]
_MODULES = {"bench": "benchmark.run", "tune": "autotune.tuner"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
