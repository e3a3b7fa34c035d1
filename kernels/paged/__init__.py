"""Attention for serving, over a paged KV cache."""

from pallas_spec.kernels.paged.api import paged_attention
from pallas_spec.kernels.paged.append import append_pages
from pallas_spec.kernels.paged.rope_append import rope_and_append

__all__ = ["append_pages", "paged_attention", "rope_and_append"]
