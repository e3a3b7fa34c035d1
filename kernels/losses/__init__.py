"""Cross entropy, of logits and of the projection that makes them."""

from pallas_spec.kernels.losses.api import cross_entropy, linear_cross_entropy
from pallas_spec.kernels.losses.ops import RESIDUAL_NAMES

__all__ = ["RESIDUAL_NAMES", "cross_entropy", "linear_cross_entropy"]
