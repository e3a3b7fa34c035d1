"""The kernels as parts of Flax models. The modules here are NNX's; Linen's are in `layers.linen`."""

from pallas_spec.kernels.layers import linen, nnx
from pallas_spec.kernels.layers.attention import attention_fn
from pallas_spec.kernels.layers.common import promote_dtype
from pallas_spec.kernels.layers.dot import dot_general
from pallas_spec.kernels.layers.experts import MoE
from pallas_spec.kernels.layers.nnx import Embed, GatedMLP, LayerNorm, RMSNorm

__all__ = [
    "Embed",
    "GatedMLP",
    "LayerNorm",
    "MoE",
    "RMSNorm",
    "attention_fn",
    "dot_general",
    "linen",
    "nnx",
    "promote_dtype",
]
