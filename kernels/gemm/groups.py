"""The tables of a ragged product's groups, which the tile schedulers read.

Masked sums stand in for cumsum, sort and gather, so XLA builds a table in a few fusions.
"""

import jax.numpy as jnp
from jax import Array

from pallas_spec.kernels.gemm.operands import sums_before


def strip_table(sizes: Array, m: int, height: int, alignment: int = 1) -> Array:
    """Covers each group with strips of `height` rows, from its first row rounded down to `alignment`.

    The rows after the last group are one more group. The table has a row for as many strips as there can be:
    the group, the strip's first row, the group's start and stop, and the number of strips that are in use.
    The first four are zero for the others.
    """
    groups = sizes.shape[0]
    starts = sums_before(sizes, groups + 1)
    stops = jnp.append(starts[1:], jnp.int32(m))
    firsts = starts - starts % alignment
    counts = jnp.where(stops > starts, (stops - firsts + height - 1) // height, 0)
    before = sums_before(counts, groups + 1)
    most = (m + min(groups + 1, m) * (height + alignment - 2)) // height
    strip = jnp.arange(most, dtype=jnp.int32)[:, None] - before
    fields = (jnp.arange(groups + 1, dtype=jnp.int32), firsts + strip * height, starts, stops)
    inside = (strip >= 0) & (strip < counts)
    columns = [jnp.where(inside, field, 0) for field in fields] + [jnp.broadcast_to(counts, inside.shape)]
    return jnp.stack(columns, axis=1).sum(-1, dtype=jnp.int32)


def largest_first(sizes: Array) -> Array:
    """Lists each group with its start and stop, by decreasing size."""
    order = jnp.arange(sizes.shape[0], dtype=jnp.int32)
    starts = sums_before(sizes, sizes.shape[0])
    ahead = (sizes > sizes[:, None]) | ((sizes == sizes[:, None]) & (order < order[:, None]))
    placed = ahead.sum(-1, dtype=jnp.int32) == order[:, None, None]
    return jnp.where(placed, jnp.stack([order, starts, starts + sizes]), 0).sum(-1, dtype=jnp.int32)
