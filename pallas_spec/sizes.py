"""Arithmetic on sizes, which under `jax.export` may be symbolic, and the integer types of indices."""

import contextlib
import math
from typing import Any

import jax
import jax.numpy as jnp

INT32_MAX = 2**31 - 1


def is_symbolic(*sizes: Any) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))


def floor_power_of_two(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


def needs_int64(size: Any) -> bool:
    """Whether indices into `size` elements need 64 bits. A symbolic size has as many as JAX's integers."""
    return jnp.result_type(int) == jnp.int64 if is_symbolic(size) else size > INT32_MAX


def index_dtype(size: Any) -> Any:
    return jnp.int64 if needs_int64(size) else jnp.int32


def index_arithmetic(size: Any) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which `index_dtype(size)` exists, whatever the caller's x64 setting."""
    return jax.enable_x64(True) if needs_int64(size) else contextlib.nullcontext()


def at_least_int32(x: jax.Array) -> jax.Array:
    return x.astype(jnp.int32) if x.dtype.itemsize < 4 else x


def narrowed(x: Any, low: float = -math.inf, high: float = math.inf, dtype: Any = jnp.int32) -> Any:
    """Casts a JAX or NumPy array of integers to `dtype`, saturating there and at `low` and `high`."""
    old, new = jnp.iinfo(x.dtype), jnp.iinfo(dtype)
    limits = max(low, old.min, new.min), min(high, old.max, new.max)
    return (x if limits == (old.min, old.max) else x.clip(*limits)).astype(dtype)


def common_divisor(*sizes: Any) -> Any:
    """Returns the greatest common divisor, or for symbolic sizes one that can be shown to divide them."""
    known = math.gcd(*(n for n in sizes if not is_symbolic(n)))
    if not is_symbolic(*sizes):
        return known
    return next(d for d in (*sizes, known, 1) if d != 0 and all(n % d == 0 for n in sizes))


def prime_factors(n: int) -> list[int]:
    """Returns them in rising order, with repeats."""
    least = next((p for p in range(2, n + 1) if n % p == 0), None)
    return [least, *prime_factors(n // least)] if least else []
