"""Cross entropy, of logits and of the projection that makes them."""

from pallas_spec.kernels.losses.api import cross_entropy, linear_cross_entropy
from pallas_spec.kernels.losses.linear import GRADIENTS_NAME
from pallas_spec.kernels.losses.ops import STATISTICS_NAME

RESIDUAL_NAMES = (STATISTICS_NAME, GRADIENTS_NAME)

__all__ = ["RESIDUAL_NAMES", "cross_entropy", "linear_cross_entropy"]
