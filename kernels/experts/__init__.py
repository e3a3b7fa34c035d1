"""A mixture of experts, made of grouped products."""

from pallas_spec.kernels.experts.api import moe

__all__ = ["moe"]
