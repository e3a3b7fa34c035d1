"""A model's loss on a text, read as a server reads a prompt. So the cache's format counts too."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from pallas_spec import kernels

from .generate import PAGE_SIZE, empty_cache
from .model import Llama, Sequences
from .text import IGNORED, pack


def mean_loss(model: Llama, tokens: Sequence[int], length: int, cache_dtype: Any = None) -> float:
    """In nats for each token. The text is cut into rows of `length`, none of which sees another."""
    table = np.arange(-(-length // PAGE_SIZE), dtype=np.int32)[None]
    sequences = Sequences(table, np.int32([length]), np.int32([0, length]))

    @jax.jit
    def summed(model: Llama, tokens: Array, labels: Array) -> Array:
        x, _ = model.read(empty_cache(model, table.size, cache_dtype), tokens, sequences)
        return kernels.cross_entropy(model.logits(x), labels).sum()

    rows = pack([tokens], length)
    return sum(float(summed(model, *row)) for row in zip(rows.tokens, rows.labels)) / int(
        (rows.labels != IGNORED).sum()
    )
