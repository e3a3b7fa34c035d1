"""Ops on scattered descriptors: gather, scatter and embedding."""

from pallas_spec.kernels.indexing.api import embedding, gather, scatter

__all__ = ["embedding", "gather", "scatter"]
