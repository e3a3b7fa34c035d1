"""Takes plain-JAX attention through the score matrix in chunks of queries, so that its memory is linear.

A causal mask or a window that is known while tracing narrows each chunk to the keys that it can see.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import align_to, cdiv

from pallas_spec.dtypes import wide
from pallas_spec.kernels.common.wide_gradient import through
from pallas_spec.kernels.flash.masks import Block
from pallas_spec.kernels.flash.operands import Operands
from pallas_spec.sizes import is_symbolic

QUERIES = 512  # In a chunk, as long as its scores stay between the next two.
LEAST_SCORES, MOST_SCORES = 2**24, 2**27
BANDS = 3  # Each is compiled by itself. Of a causal call's scores, two visit 3/4, three 2/3 and four 5/8.
BAND_SCORES = 2**20  # Fewer take less time to compute than a band's launches.
ALIGNMENT = 64


class Band(NamedTuple):
    """Queries whose chunks have one shape. If they are narrower than `whole`, they follow the window."""

    whole: Block
    height: int
    width: int
    lowest: int = 0

    def runs(self) -> list[tuple[int, int]]:
        """The first query and the count of those in whole chunks, and of the rest, if there are any."""
        start, count, *_ = self.whole
        rest = count % self.height
        return [run for run in ((start, count - rest), (start + count - rest, rest)) if run[1]]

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
        """It takes up to a third more chunks to leave no last one of another size, compiled apart."""
        least = cdiv(total * batch * heads * width, scores)
        even = (n for n in range(least, 4 * least // 3 + 1) if total % (8 * n) == 0)
        count = cdiv(total, next(even, least))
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


def over(plan: Plan, compute: Callable[..., Any], q: Array, k: Array, v: Array) -> Any:
    """Joins the results [B, queries, ...] of `compute(block, q, k, v)` on each chunk.

    k, v and the chunk's parts of all three have their heads first. The queries are split, not sliced, so
    that their gradient is joined and not summed. The gradients of k and v are summed in float32.
    """
    if plan.is_one_chunk:
        block = plan.bands[0].chunk(0, q.shape[1])
        run = lambda q, *kv: compute(block, q.swapaxes(1, 2), *(block.columns(x, 2) for x in kv))
        return (jax.checkpoint(run) if plan.recomputes else run)(q, k, v)
    copies = [(lax.stop_gradient(x), x.astype(wide(x.dtype))) for x in (k, v)]

    def part(band: Band, start: int, q: Array) -> Any:
        of_band = jax.tree.map(lambda x: band.whole.columns(x, 2), copies)

        def run(start: Array | int, q: Array) -> Any:
            block = band.chunk(start, q.shape[2])
            within = block._replace(first=block.first - band.whole.first)
            return compute(block, q, *(through(*(within.columns(x, 2) for x in pair)) for pair in of_band))

        def one(start: Array | int, q: Array) -> Any:
            return jax.checkpoint(lambda q: run(start, q))(q) if plan.recomputes else run(start, q)

        if q.shape[1] <= band.height:
            return one(start, q.swapaxes(1, 2))
        count = q.shape[1] // band.height
        q = q.reshape(len(q), count, band.height, *q.shape[2:]).transpose(1, 0, 3, 2, 4)
        rows = lax.map(lambda x: one(*x), (start + band.height * lax.iota(jnp.int32, count), q))
        return jax.tree.map(lambda x: lax.collapse(x.swapaxes(0, 1), 1, 3), rows)

    bands, starts, counts = zip(*((band, *run) for band in plan.bands for run in band.runs()))
    parts = map(part, bands, starts, lax.split(q, counts, axis=1))
    return jax.tree.map(lambda *xs: jnp.concatenate(xs, axis=1), *parts)
