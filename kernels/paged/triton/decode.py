"""Paged attention on Triton: attention's forward kernel, which finds each key through the page table."""

import functools

import jax.numpy as jnp
from jax import Array

from pallas_spec.descriptors.view import View, materialize
from pallas_spec.kernels.flash.masks import Mask
from pallas_spec.kernels.flash.operands import Operands, Scaling, scaled_sinks
from pallas_spec.kernels.flash.split_kv import causal_bounds
from pallas_spec.kernels.flash.triton import heuristics
from pallas_spec.kernels.paged.operands import Paged
from pallas_spec.op import Config, Problem


def _run(problem: Problem, config: Config, *views: View | None) -> tuple[Array, Array]:
    from pallas_spec.kernels.flash.triton.launch import attend

    x, scaling = Paged(*views).with_values(problem.options), Scaling.of(problem.options)
    (batch, length), scalars, scales = x.q.shape[:2], (x.lengths, x.counts, x.window), (x.k_scale, x.v_scale)
    bounds, valid = causal_bounds(*map(materialize, scalars), max_queries=length, capacity=x.capacity)
    mask = Mask(batch, length, x.capacity, jnp.stack(bounds[:4], axis=1))

    # A query gives NaN if it attends to a page that does not exist, or if a traced index is out of range.
    usable = valid[:, None] & ~x.sees_missing_page(x.table.materialize()[:, None], *mask.intervals()[:2])
    for operand in (x.table, *scalars, x.sinks, *scales):  # The kernel itself checks q, k and v.
        if operand is not None and (in_range := operand.valid) is not None:
            usable &= in_range
    operands = Operands(x.q, x.k, x.v, sinks=scaled_sinks(x.sinks, x.q, scaling))
    out, lse = attend(problem, config, operands, mask, x.table, scales, usable)
    return out, scaling.logsumexp(lse, x.sinks)


class TritonDecode(heuristics.TritonAttention):
    # A page's address takes a pipeline stage of its own, and Triton shares out the stages evenly.
    stages, stages_per_block = (3, 5, 7), 2

    @functools.cached_property
    def x(self) -> Operands:
        return Operands(*Paged(*self.problem.operands).with_values(self.problem.options)[:3])

    def key_counts(self) -> tuple[int, float]:
        """Takes one sequence to be full and the others half full, as their lengths are unknown."""
        batch, capacity = self.x.q.shape[0], Paged(*self.problem.operands).capacity
        return capacity, capacity * (batch + 1) / (2 * batch)


KERNEL = heuristics.kernel(TritonDecode, run=_run, poisons=True)
