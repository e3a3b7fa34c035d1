"""Takes plain-JAX attention through the score matrix in chunks of queries, so that its memory is linear.

A causal mask or a window that is known while tracing narrows each chunk to the keys that it can see.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import align_to, cdiv, next_power_of_2

from pallas_spec.dtypes import wide
from pallas_spec.kernels.common.wide_gradient import through
from pallas_spec.kernels.flash.masks import Block
from pallas_spec.kernels.flash.operands import Operands
from pallas_spec.sizes import is_symbolic

QUERIES = 512  # In a chunk, as long as its scores stay between the next two.
LEAST_SCORES, MOST_SCORES = 2**24, 2**27
BANDS = 4  # Each is compiled by itself. Four visit 5/8 of a causal call's scores, and two 3/4.
BAND_SCORES = 2**20  # Fewer take less time to compute than a band's launches.
ALIGNMENT = 64


class Band(NamedTuple):
    """Queries whose chunks have one shape. If they are narrower than `whole`, they follow the window."""

    whole: Block
    height: int
    width: int
    lowest: int = 0

    def chunk(self, start: Array | int, count: int) -> Block:
        first, spare = self.whole.first, self.whole.width - self.width
        if spare:
            first = jnp.clip(start + self.lowest, first, first + spare)
        return Block(start, count, first, self.width)


class Plan(NamedTuple):
    bands: list[Band]
    recomputes: bool  # Whether a gradient computes the scores again, as they are too many to keep.

    @property
    def is_one_chunk(self) -> bool:
        return len(self.bands) == 1 and self.bands[0].height == self.bands[0].whole.height


def plan(x: Operands, options: Mapping[str, Any]) -> Plan:
    (batch, length, heads, _), keys = x.q.shape, x.k.shape[1]
    if is_symbolic(*x.q.shape, *x.k.shape) or not (scores := batch * length * heads * keys):
        return Plan([Band(Block(0, length, 0, keys), length, keys)], False)
    diagonals = options.get("diagonals") or (-length, 0 if options.get("causal") else keys)
    return Plan(list(_bands(x, *diagonals)), scores > max(LEAST_SCORES, 2 * x.k.size))


def _bands(x: Operands, lowest: int, highest: int) -> Iterator[Band]:
    (batch, length, heads, _), keys = x.q.shape, x.k.shape[1]
    # A chunk passes over its keys and their gradients, which its scores should outweigh.
    scores = min(max(QUERIES * batch * heads * keys, LEAST_SCORES), max(MOST_SCORES, 2 * x.k.size))
    every = batch * heads * length * keys
    bands = BANDS if every > LEAST_SCORES else 2 if every > BAND_SCORES else 1

    def queries(total: int, width: int) -> int:
        """A power of two of chunks mostly leaves no last one of another size, which is compiled apart."""
        count = cdiv(total, next_power_of_2(cdiv(total * batch * heads * width, scores)))
        return min(align_to(count, 8) if count > ALIGNMENT else count, total)

    count = max(align_to(highest - lowest + 1, ALIGNMENT), QUERIES // 2)
    width = align_to(highest - lowest + count, ALIGNMENT)
    if bands > 1 and width <= keys // BANDS:
        yield Band(Block(0, length, 0, keys), queries(min(count, length), width), width, lowest)
        return
    skips = highest + length // 2 < keys or lowest + length // 2 > 0
    step = align_to(cdiv(length, bands if skips else 1), ALIGNMENT)
    for start in range(0, length, step):
        count = min(step, length - start)
        first = min(max(start + lowest, 0), keys - 1) // ALIGNMENT * ALIGNMENT
        width = min(align_to(start + count + highest, ALIGNMENT), keys) - first
        yield Band(Block(start, count, first, width), queries(count, width), width)


def over(plan: Plan, compute: Callable[[Block], Any]) -> Any:
    """Joins the results [B, queries, ...] of `compute` on each chunk."""

    def one(band: Band, count: int, start: Array | int) -> Any:
        run = lambda: compute(band.chunk(start, count))
        return jax.checkpoint(run)() if plan.recomputes else run()

    parts = []
    for band in plan.bands:
        start, count, *_ = band.whole
        loops, rest = (0, count) if count == band.height else divmod(count, band.height)
        if loops:
            starts = start + band.height * lax.iota(jnp.int32, loops)
            rows = lax.map(functools.partial(one, band, band.height), starts)
            parts.append(jax.tree.map(lambda x: lax.collapse(x.swapaxes(0, 1), 1, 3), rows))
        if not loops or rest:
            parts.append(one(band, rest, start + count - rest))
    return jax.tree.map(lambda *xs: jnp.concatenate(xs, axis=1), *parts)


def reader(plan: Plan, x: Array) -> Callable[[Block], Array]:
    """Returns a function from a chunk to its part of K or V. The chunks' gradients are summed in float32."""
    if plan.is_one_chunk:
        return lambda block: block.columns(x)
    narrow, widened = lax.stop_gradient(x), x.astype(wide(x.dtype))
    return lambda block: through(block.columns(narrow), block.columns(widened))
