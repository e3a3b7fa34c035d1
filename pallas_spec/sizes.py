"""Arithmetic on sizes, which under `jax.export` may be symbolic."""

import math
from typing import Any

import jax
import jax.numpy as jnp

INT32_MAX = 2**31 - 1


def is_symbolic(*sizes: Any) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))


def is_wide(size: Any) -> bool:
    """Whether indexing `size` elements needs 64 bits. For a symbolic size, whether JAX's integers have 64."""
    return jnp.result_type(int) == jnp.int64 if is_symbolic(size) else size > INT32_MAX


def index_dtype(size: Any) -> Any:
    return jnp.int64 if is_wide(size) else jnp.int32


def common_divisor(*sizes: Any) -> Any:
    """Returns the greatest common divisor. With symbolic sizes, a divisor that provably divides them all."""
    known = math.gcd(*(n for n in sizes if not is_symbolic(n)))
    if not is_symbolic(*sizes):
        return known
    return next(d for d in (*sizes, known, 1) if d != 0 and all(n % d == 0 for n in sizes))
