"""Ops on scattered descriptors: gather, scatter and embedding."""

from pallas_spec.kernels.indexing.chunked import gather, scatter
from pallas_spec.kernels.indexing.lookup import embedding

__all__ = ["embedding", "gather", "scatter"]
