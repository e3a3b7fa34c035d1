"""Attention for serving, over a paged KV cache."""

from pallas_spec.kernels.paged.api import append_pages, paged_attention

__all__ = ["append_pages", "paged_attention"]
