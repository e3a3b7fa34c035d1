"""Rounds a model's matrices to a narrow format, with no calibration."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_spec as ps

from .model import Linear, Llama

FORMATS = {"int8": jnp.int8, "int4": jnp.int4, "float8": jnp.float8_e4m3fn}
GROUP = 64  # Inputs that share a scale in int4. In 8 bits, all of a channel's do.


def quantized(model: Llama, name: str) -> Llama:
    """The head keeps 8 bits. A tied one becomes a copy of the embedding table, whose lookups stay exact."""

    def rounded(weight: Any, dtype: Any) -> nnx.Param:
        group = math.gcd(weight.shape[0], GROUP) if dtype == jnp.int4 else None
        return nnx.Param(ps.quantize(weight, dtype, (group, 1)))

    model, head = jax.tree.map(lambda x: x, model), model.head()
    for _, module in nnx.iter_modules(model.layers):
        if isinstance(module, nnx.Linear):
            module.kernel = rounded(module.kernel[...], FORMATS[name])
    model.lm_head = nnx.data(nnx.eval_shape(lambda: Linear(*head.shape, rngs=nnx.Rngs(0))))
    model.lm_head.kernel = rounded(head, FORMATS["int8" if name == "int4" else name])
    return model
