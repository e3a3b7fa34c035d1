"""Cross entropy, of logits and of the projection that makes them."""

from pallas_spec.kernels.losses.linear import GRADIENTS_NAME, linear_cross_entropy
from pallas_spec.kernels.losses.logits import STATISTICS_NAME, cross_entropy

RESIDUAL_NAMES = (STATISTICS_NAME, GRADIENTS_NAME)

__all__ = ["RESIDUAL_NAMES", "cross_entropy", "linear_cross_entropy"]
