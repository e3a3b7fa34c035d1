"""Norms, softmax and rotary embeddings, at the speed of memory."""

from pallas_spec.kernels.rows.exponentials import RESULT_NAME, softmax
from pallas_spec.kernels.rows.norm import SUM_NAME, layer_norm, rms_norm
from pallas_spec.kernels.rows.rotary import rope

RESIDUAL_NAMES = (SUM_NAME, RESULT_NAME)

__all__ = ["RESIDUAL_NAMES", "layer_norm", "rms_norm", "rope", "softmax"]
