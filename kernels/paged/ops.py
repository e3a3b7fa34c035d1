"""The paged attention op. `reference` lists its operands."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_spec import Op
from pallas_spec.descriptors.view import View, materialize, view
from pallas_spec.kernels.flash.checks import scaled_sinks
from pallas_spec.kernels.flash.mosaic_sm90 import decode, decode_heuristics
from pallas_spec.kernels.flash.operands import Scaling
from pallas_spec.kernels.flash.split_kv import causal_bounds
from pallas_spec.kernels.paged import reference, triton_decode
from pallas_spec.op import Config, Context, Problem

_TYPICAL_WINDOW = 1024


def _run(problem: Problem, config: Config, q: View, k: View, v: View, *rest: View | None) -> Any:
    table, *scalars, sinks = map(materialize, rest)
    limits = {"max_queries": q.shape[1], "capacity": decode_heuristics.Decoding(problem).capacity}

    def mask_of(sequence: Array, refs: Any) -> decode.SequenceMask:
        lengths, counts, window = refs
        queries, window = (None if ref is None else ref[i] for ref, i in ((counts, sequence), (window, 0)))
        return decode.SequenceMask(*causal_bounds(lengths[sequence], queries, window, **limits))

    scaling = Scaling.of(problem.options)
    out, lse = decode.attend(
        q, k, v, scaled_sinks(sinks, q, scaling), mask_of, scalars, config, scaling, table=table
    )
    return out, scaling.logsumexp(lse)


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
