"""Keeps two of CPython's costs out of tracing and lowering a kernel, which are deep and allocate a lot."""

import functools
import gc
from collections.abc import Callable

STACK_WORDS = 2**16  # CPython rounds the chunk up to twice this, and touches only the pages that are used.


def with_stack_room[**P, R](fn: Callable[P, R]) -> Callable[P, R]:
    """Runs `fn` on one large chunk of CPython's frame stack.

    The stack grows by chunks of 16 KiB, each unmapped as soon as its first frame returns. A hot call at the
    end of a chunk thus costs an mmap, a page fault and a munmap. A large frame gets a larger chunk.
    """

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return fn(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_stacksize=STACK_WORDS)
    return functools.wraps(fn)(call)


def without_collections[**P, R](fn: Callable[P, R]) -> Callable[P, R]:
    """Puts off garbage collection until `fn` returns. A growing jaxpr would be scanned again and again."""

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not gc.isenabled():
            return fn(*args, **kwargs)
        gc.disable()
        try:
            return fn(*args, **kwargs)
        finally:
            gc.enable()

    return call
