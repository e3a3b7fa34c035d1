"""Caches whose keys may refer to a user's objects, as a problem's op and options do."""

import functools
from collections.abc import Callable
from typing import Any

from jax.extend.backend import register_backend_cache


def cached[R](maxsize: int) -> Callable[[Callable[..., R]], Callable[..., R]]:
    """An `lru_cache` that `jax.clear_caches()` empties."""
    return lambda fn: cleared_with_jax(functools.lru_cache(maxsize)(fn))


def cleared_with_jax(cache: Any) -> Any:
    register_backend_cache(cache, cache.__qualname__)
    return cache
