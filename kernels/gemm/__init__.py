"""Matrix products on one persistent Hopper kernel."""

from pallas_spec.kernels.gemm.dense import matmul
from pallas_spec.kernels.gemm.glu import gated_linear_unit
from pallas_spec.kernels.gemm.ragged import ragged_dot

__all__ = ["gated_linear_unit", "matmul", "ragged_dot"]
