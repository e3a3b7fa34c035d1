"""Norms, softmax and rotary embeddings, at the speed of memory."""

from pallas_spec.kernels.rows.api import layer_norm, rms_norm, rope, softmax
from pallas_spec.kernels.rows.ops import RESIDUAL_NAMES

__all__ = ["RESIDUAL_NAMES", "layer_norm", "rms_norm", "rope", "softmax"]
