"""Types for the values inside a Mosaic GPU kernel, which Pallas has no public classes for.

They derive from `Any` because Pallas annotates its own functions with private classes.
"""

from typing import Any

import jax
import numpy as np

type Index = jax.Array | int  # An int32 scalar, or one that is known while tracing.


class Ref(Any):
    """A buffer in global or shared memory. `ref.at[...]` is a part of it, and `ref[...]` loads."""

    shape: tuple[int, ...]
    dtype: np.dtype


class Accumulator(Ref):
    """The registers that a wgmma adds into."""


class Barrier(Any):
    """An mbarrier in shared memory, or an array of them, of which `barrier.at[i]` is one."""
