"""Cross entropy and log-probabilities, of logits and of the projection that makes them."""

from pallas_spec.kernels.losses.api import TokenExtras, cross_entropy, linear_cross_entropy, linear_log_probs
from pallas_spec.kernels.losses.ops import RESIDUAL_NAMES

__all__ = ["RESIDUAL_NAMES", "TokenExtras", "cross_entropy", "linear_cross_entropy", "linear_log_probs"]
