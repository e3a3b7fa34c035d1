"""Norms, softmax and rotary embeddings, at the speed of memory."""

from pallas_spec.kernels.rows.api import layer_norm, rms_norm, rope, softmax
from pallas_spec.kernels.rows.ops import RESULT_NAME, SUM_NAME

RESIDUAL_NAMES = (SUM_NAME, RESULT_NAME)

__all__ = ["RESIDUAL_NAMES", "layer_norm", "rms_norm", "rope", "softmax"]
