"""A mixture of experts, made of grouped products."""

from pallas_spec.kernels.experts.api import moe
from pallas_spec.kernels.experts.ops import RESIDUAL_NAMES

__all__ = ["RESIDUAL_NAMES", "moe"]
