"""Matrix products, on one persistent Hopper kernel and on Triton kernels for any strides and for groups."""

from pallas_spec.kernels.gemm.api import gated_linear_unit, gated_mlp, matmul, ragged_dot

__all__ = ["gated_linear_unit", "gated_mlp", "matmul", "ragged_dot"]
