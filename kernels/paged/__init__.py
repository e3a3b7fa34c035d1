"""Attention for serving, over a cache of pages."""

# First, as it lists `few_queries.KERNEL`: it must not begin to load while one of our modules is half done.
import pallas_spec.kernels.flash  # noqa: F401
from pallas_spec.kernels.paged.api import append_pages, paged_attention

__all__ = ["append_pages", "paged_attention"]
