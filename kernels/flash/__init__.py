"""Attention that visits only the blocks that its masks leave live."""

from pallas_spec.kernels.flash.api import attention
from pallas_spec.kernels.flash.ops import RESIDUAL_NAMES

__all__ = ["RESIDUAL_NAMES", "attention"]
