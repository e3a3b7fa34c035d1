"""The kernel that sums each token's rows, times their weights, in the order of its choices.

A thread takes up to 16 bytes of one token. It starts the loads of all the token's rows before its first sum,
and none for a choice that has no row here.
"""

import dataclasses
import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from pallas_spec import Config, Heuristics, Kernel, Problem, ScatterDesc, TensorDesc, View
from pallas_spec.kernels.common import simt
from pallas_spec.kernels.common.types import Ref
from pallas_spec.kernels.gemm.groups import row_lanes
from pallas_spec.kernels.indexing.mosaic_sm80.threads import Thread, Threads
from pallas_spec.kernels.rows.ties import copy_tie

MOST_CHOICES = 16  # Each holds five registers while its load is in flight.


def _lanes(rows: View, places: View) -> ScatterDesc:
    return row_lanes(rows, places).flattened()


def _run(problem: Problem, config: Config, rows: View, places: View, weights: View | None) -> Array:
    tokens, k = places.shape

    def body(thread: Thread, source: ScatterDesc, weights: Ref | None, out: Ref) -> None:
        exists, first = thread.tile < tokens, thread.tile * k
        offsets = simt.adjacent(source.offsets, first, k, exists)
        factors = None if weights is None else simt.adjacent(weights, first, k, exists)
        loaded = [thread.chunks(source).load(x, exists & source.replace(offsets=x).live) for x in offsets]
        total = simt.full(thread.size, 0, jnp.float32)
        for j, row in enumerate(loaded):
            row = row.astype(jnp.float32)
            total += row if factors is None else row * _repeated(factors[j], thread.size)
        thread.dense(out).store(thread.tile, total, exists)

    lanes, out = _lanes(rows, places), jax.ShapeDtypeStruct((tokens, rows.shape[1]), rows.dtype)
    factors = None if weights is None else weights.materialize().astype(jnp.float32).ravel()
    return Threads(lanes).kernel("moe_combine", body, tokens, [out])(lanes, factors)[0]


def _repeated(x: Array, size: int) -> Array:
    """Gives each thread `size` copies of its one value."""
    return simt.rearranged([x], simt.layout_of(1), [0] * size, (simt.THREADS * size,), simt.layout_of(size))


@dataclasses.dataclass(frozen=True)
class _Heuristics(Heuristics):
    @functools.cached_property
    def lanes(self) -> ScatterDesc:
        return jax.eval_shape(_lanes, *self.problem.operands[:2])

    def blocks(self, config: Config) -> Mapping[str, TensorDesc]:
        threads = Threads(self.lanes)
        block = 1, min(threads.columns, simt.THREADS) * threads.size
        return {"rows": TensorDesc(self.problem.operands.rows, block, "direct")}

    def unsupported(self) -> str | None:
        rows, (tokens, k) = self.problem.operands.rows, self.problem.operands.places.shape
        if self.lanes.chunk_size != rows.shape[1]:
            return "its rows are not contiguous"
        return (
            "it counts threads in 32 bits" if tokens * max(Threads(self.lanes).columns, k) >= 2**31 else None
        )

    def slower(self) -> str | None:
        rows, places, _ = self.problem.operands
        if places.shape[1] > MOST_CHOICES:
            return f"the rows of more than {MOST_CHOICES} choices would not fit in its registers"
        if 2 * rows.shape[0] <= places.size:  # XLA would load a row for each of the other choices too.
            return None
        return copy_tie(self.problem.device, rows.nbytes)


KERNEL = Kernel.of(_Heuristics, backend="mosaic", name="combine", run=_run)
