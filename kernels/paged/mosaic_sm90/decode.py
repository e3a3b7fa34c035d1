"""Paged attention on Hopper: the split-KV decode kernel, which finds each block through the page table."""

import functools
from collections.abc import Mapping
from typing import Any

from jax import Array

from pallas_spec.descriptors.view import View, materialize
from pallas_spec.dispatch.launch import poisoned
from pallas_spec.kernels.flash.mosaic_sm90 import decode, decode_heuristics
from pallas_spec.kernels.flash.mosaic_sm90.pages import Cache
from pallas_spec.kernels.flash.operands import Scaling, scaled_sinks
from pallas_spec.kernels.flash.split_kv import Partial, causal_bounds, combine
from pallas_spec.kernels.paged.operands import Paged
from pallas_spec.op import Config, Problem


def cache_of(x: Paged, options: Mapping[str, Any]) -> Cache:
    full = x.with_values(options)
    return Cache(full.k, full.v, full.table, full.k_scale, full.v_scale, latent=x.v is None)


def attend_in_splits(x: Paged, config: Config, options: Mapping[str, Any]) -> Partial:
    limits = {"max_queries": x.q.shape[1], "capacity": x.capacity}

    def mask_of(sequence: Array, refs: Any) -> decode.SequenceMask:
        lengths, counts, window = refs
        queries, window = (None if ref is None else ref[i] for ref, i in ((counts, sequence), (window, 0)))
        return decode.SequenceMask(*causal_bounds(lengths[sequence], queries, window, **limits))

    scalars = [*map(materialize, (x.lengths, x.counts, x.window))]
    return decode.attend(x.q, cache_of(x, options), mask_of, scalars, config, Scaling.of(options))


def _run(problem: Problem, config: Config, *views: View | None) -> tuple[Array, Array]:
    x, scaling = Paged(*views), Scaling.of(problem.options)
    splits = attend_in_splits(x, config, problem.options)
    out, lse = combine(splits, scaled_sinks(x.sinks, x.q, scaling), x.q.shape[1], scaling.unit)
    return poisoned((out.astype(x.q.dtype), scaling.logsumexp(lse, x.sinks)), (x.k_scale, x.v_scale))


class PagedDecoding(decode_heuristics.Decoding):
    @functools.cached_property
    def cache(self) -> Cache:
        return cache_of(Paged(*self.problem.operands), self.problem.options)


KERNEL = decode_heuristics.kernel(PagedDecoding, run=_run)
