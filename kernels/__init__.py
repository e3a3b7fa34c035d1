"""The ops. The Flax layers are in `pallas_spec.kernels.layers`."""

from pallas_spec.kernels.flash import attention
from pallas_spec.kernels.gemm import gated_linear_unit, matmul, ragged_dot
from pallas_spec.kernels.indexing import embedding, gather, scatter
from pallas_spec.kernels.losses import cross_entropy, linear_cross_entropy
from pallas_spec.kernels.paged import append_pages, paged_attention
from pallas_spec.kernels.rows import layer_norm, rms_norm, rope, softmax

__all__ = [
    "append_pages",
    "attention",
    "cross_entropy",
    "embedding",
    "gated_linear_unit",
    "gather",
    "layer_norm",
    "linear_cross_entropy",
    "matmul",
    "paged_attention",
    "ragged_dot",
    "rms_norm",
    "rope",
    "scatter",
    "softmax",
]
