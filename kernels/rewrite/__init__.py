"""`accelerate`: finds attention, norms, MLPs, losses and embeddings in a traced function."""

from pallas_spec.kernels.rewrite.api import accelerate

__all__ = ["accelerate"]
