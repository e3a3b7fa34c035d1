"""The paged attention op. `reference` lists its operands."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_spec import Op
from pallas_spec.caches import cached
from pallas_spec.descriptors.scatter import Chunks
from pallas_spec.descriptors.view import View, materialize, view
from pallas_spec.kernels.flash.mosaic_sm90 import decode_heuristics
from pallas_spec.kernels.indexing.mosaic_sm80 import heuristics
from pallas_spec.kernels.paged import reference, triton_decode
from pallas_spec.kernels.paged.mosaic_sm90.decode import _run
from pallas_spec.kernels.paged.reference import Placement, _append, _lanes, _reference
from pallas_spec.op import Config, Context, Problem

_TYPICAL_WINDOW = 1024


def reference_gradient(
    plain: Callable[..., Any], context: Context, operands: Any, cotangent: Any
) -> list[Any]:
    """A `backward` for the serving ops, whose gradients are for completeness and come from XLA."""
    arrays = list(map(materialize, operands))
    fn = lambda wanted: plain(*(wanted.get(i, x) for i, x in enumerate(arrays)), **context.options)
    (gradients,) = jax.vjp(fn, {i: x for i, x in enumerate(arrays) if context.wanted[i]})[1](cotangent)
    return [gradients.get(i) for i in range(len(arrays))]


def typical_sequences(
    rng: np.random.Generator, pages: int, page_size: int, batch: int, max_pages: int
) -> tuple[np.ndarray, np.ndarray]:
    """A table of shuffled pages and its lengths: the first sequence is full, the others an eighth or more."""
    capacity = max_pages * page_size
    lengths = np.append(capacity, rng.integers(capacity // 8, capacity + 1, batch - 1))
    table = np.resize(rng.permutation(pages), (batch, max_pages))
    return table.astype(np.int32), lengths.astype(np.int32)


def _sample(problem: Problem, views: Any, rng: np.random.Generator) -> list[Any]:
    q, k, v, table, lengths, query_lengths, window, sinks = views
    table, lengths = (view(jnp.asarray(x)) for x in typical_sequences(rng, *k.shape[:2], *table.shape))
    full = lambda x, value: x and view(jnp.full(x.shape, value, jnp.int32))
    return [q, k, v, table, lengths, full(query_lengths, q.shape[1]), full(window, _TYPICAL_WINDOW), sinks]


paged_attention_op = Op(
    name="paged_attention",
    reference=reference.attend,
    axes="q: b _t n _h, k: _pages _s n _h, v: _pages _s n _v, table: b _m, lengths: b, counts: b, "
    "window: _one, sinks: n -> b _t n _v, b _t n",
    kernels=(decode_heuristics.kernel(decode_heuristics.Decoding, run=_run), triton_decode.KERNEL),
    bucketed=("b", "_pages", "_m"),
    untuned=("scale",),
    switches=("soft_cap",),
    backward=functools.partial(reference_gradient, reference.attend),
    sample=_sample,
)


def _axes(placement: Placement, head_axis: int | None) -> str:
    base = " ".join("n" if axis == head_axis else f"_{axis}" for axis in range(len(placement.window.storage)))
    new = f"_b _t {'_n' if head_axis is None else 'n'} _h"
    return f"base: {base}, indices: _indices, new: {new}, table: _b _m, lengths: _b, counts: _b -> {base}"


def _run_append(problem: Problem, config: Config, *views: View | None) -> Array:
    return _append(heuristics.writer("set", config), *map(materialize, views), **problem.options)


@cached(maxsize=64)
def _work(problem: Problem) -> tuple[Chunks, int]:
    of_views = lambda *views: _lanes(problem.options["placement"], *map(materialize, views))
    lanes = jax.eval_shape(of_views, *problem.operands)
    return lanes.chunks, lanes.offsets.size


def _sample_append(problem: Problem, views: Any, rng: np.random.Generator) -> list[Any]:
    (base, picks, new, table, _, counts), placement = views, problem.options["placement"]
    sequences = typical_sequences(rng, placement.pages, placement.page_size, *table.shape)
    counts = counts and view(jnp.full(counts.shape, new.shape[1], jnp.int32))
    return [base, picks, new, *(view(jnp.asarray(x)) for x in sequences), counts]


append_op = Op(
    name="append_pages",
    reference=_reference,
    axes=_axes,
    kernels=(heuristics.kernel(_run_append, _work),),
    bucketed=("_b", "_t", "_m"),
    backward=functools.partial(reference_gradient, _reference),
    sample=_sample_append,
)
