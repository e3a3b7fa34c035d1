"""Paged attention on Hopper: the split-KV decode kernel, which finds each block through the page table."""

from typing import Any

from jax import Array

from pallas_spec.descriptors.view import View, materialize
from pallas_spec.kernels.flash.mosaic_sm90 import decode, decode_heuristics
from pallas_spec.kernels.flash.operands import Scaling, scaled_sinks
from pallas_spec.kernels.flash.split_kv import causal_bounds
from pallas_spec.op import Config, Problem


def _run(
    problem: Problem, config: Config, q: View, k: View, v: View, *rest: View | None
) -> tuple[Array, Array]:
    table, *scalars, sinks = map(materialize, rest)
    limits = {"max_queries": q.shape[1], "capacity": decode_heuristics.Decoding(problem).capacity}

    def mask_of(sequence: Array, refs: Any) -> decode.SequenceMask:
        lengths, counts, window = refs
        queries, window = (None if ref is None else ref[i] for ref, i in ((counts, sequence), (window, 0)))
        return decode.SequenceMask(*causal_bounds(lengths[sequence], queries, window, **limits))

    scaling = Scaling.of(problem.options)
    scaled = scaled_sinks(sinks, q, scaling)
    out, lse = decode.attend(q, k, v, scaled, mask_of, scalars, config, scaling, table=table)
    return out, scaling.logsumexp(lse, sinks)


KERNEL = decode_heuristics.kernel(decode_heuristics.Decoding, run=_run)
