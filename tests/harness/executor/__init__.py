"""Executes the compiled PTX of JAX's GPU kernels on the CPU.

    with executor.executing(seed=1, timing="early") as reports:
        result = jax.block_until_ready(jax.jit(fn)(*args))

The block raises `Fault` when it ends if a kernel faulted, deadlocked or raced, and `Unsupported` if one uses
something that is not modelled. It needs JAX's CUDA plugin, ptxas and llvmlite, but no GPU.
docs/testing.md says what is modelled, and how to add an instruction.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from .faults import Fault, Unsupported
from .machine import Options
from .report import Report

__all__ = ["Fault", "Options", "Report", "Unsupported", "executing"]


@contextlib.contextmanager
def executing(**options: Any) -> Iterator[list[Report]]:
    """Takes the fields of `Options`, which need no new compilation. Yields a list that gains each launch."""
    from .lowering import as_for_a_gpu  # These use private parts of the one jax that the test extra installs.
    from .session import running

    with as_for_a_gpu(), running(Options(**options)) as reports:
        yield reports
