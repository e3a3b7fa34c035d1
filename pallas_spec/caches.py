"""Caches whose keys may refer to a user's objects, as a problem's op and options do."""

import functools
from collections.abc import Callable

from jax.extend.backend import register_backend_cache


def cached[R](maxsize: int) -> Callable[[Callable[..., R]], Callable[..., R]]:
    """Decorates a function with an `lru_cache` that `jax.clear_caches()` empties."""

    def decorate(fn: Callable[..., R]) -> Callable[..., R]:
        cache = functools.lru_cache(maxsize)(fn)
        register_backend_cache(cache, fn.__qualname__)
        return cache

    return decorate
