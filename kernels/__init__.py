"""The ops. The Flax layers are in `pallas_spec.kernels.layers`."""

import importlib
import pkgutil

from pallas_spec.kernels.experts import moe
from pallas_spec.kernels.flash import attention
from pallas_spec.kernels.gemm import gated_linear_unit, gated_mlp, matmul, ragged_dot
from pallas_spec.kernels.indexing import embedding, gather, scatter
from pallas_spec.kernels.losses import cross_entropy, linear_cross_entropy, linear_log_probs
from pallas_spec.kernels.paged import append_pages, paged_attention, rope_and_append
from pallas_spec.kernels.rewrite import accelerate
from pallas_spec.kernels.rows import layer_norm, rms_norm, rope, softmax
from pallas_spec.workload import Suite

__all__ = [
    "accelerate",
    "append_pages",
    "attention",
    "cross_entropy",
    "embedding",
    "gated_linear_unit",
    "gated_mlp",
    "gather",
    "layer_norm",
    "linear_cross_entropy",
    "linear_log_probs",
    "matmul",
    "moe",
    "paged_attention",
    "ragged_dot",
    "rms_norm",
    "rope",
    "rope_and_append",
    "scatter",
    "softmax",
]


def suites(*families: str) -> dict[str, Suite]:
    """The `SUITES` in the `cases` module of each folder under `pallas_spec.kernels`, or of those named."""
    package = importlib.import_module("pallas_spec.kernels")
    found = families or [
        m.name for m in pkgutil.iter_modules(package.__path__) if m.ispkg and m.name != "layers"
    ]
    modules = [f"{package.__name__}.{family}.cases" for family in found]
    present = filter(importlib.util.find_spec, modules)
    return {suite.name: suite for name in present for suite in importlib.import_module(name).SUITES}
