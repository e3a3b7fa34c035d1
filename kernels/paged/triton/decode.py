"""Paged attention on Triton: attention's forward kernel, which finds each key through the page table."""

import functools

import jax.numpy as jnp
from jax import Array

from pallas_spec.descriptors.view import View, materialize
from pallas_spec.kernels.flash.masks import Mask
from pallas_spec.kernels.flash.operands import Operands, Scaling, scaled_sinks
from pallas_spec.kernels.flash.split_kv import causal_bounds
from pallas_spec.kernels.flash.triton import heuristics
from pallas_spec.op import Config, Problem


def _run(problem: Problem, config: Config, *views: View | None) -> tuple[Array, Array]:
    from pallas_spec.kernels.flash.triton.launch import attend

    x, scaling = problem.named(views), Scaling.of(problem.options)
    (batch, length), (pages, page_size) = x.q.shape[:2], x.k.shape[:2]
    capacity, scalars = x.table.shape[1] * page_size, (x.lengths, x.counts, x.window)
    bounds, valid = causal_bounds(*map(materialize, scalars), max_queries=length, capacity=capacity)
    mask = Mask(batch, length, capacity, jnp.stack(bounds[:4], axis=1))

    # A query gives NaN if it attends to a page that does not exist, or if a traced index is out of range.
    lo, hi = (ends[:, :, None] for ends in mask.intervals()[:2])
    entries, start = x.table.materialize()[:, None], page_size * jnp.arange(x.table.shape[1], dtype=jnp.int32)
    missing = ((entries < 0) | (entries >= pages)) & (start < hi) & (start + page_size > lo)
    usable = valid[:, None] & ~missing.any(axis=2)
    for operand in (x.table, *scalars, x.sinks):  # The kernel itself checks q, k and v.
        if operand is not None and (in_range := operand.valid) is not None:
            usable &= in_range
    operands = Operands(x.q, x.k, x.v, sinks=scaled_sinks(x.sinks, x.q, scaling))
    out, lse = attend(problem, config, operands, mask, x.table, usable)
    return out, scaling.logsumexp(lse, x.sinks)


class TritonDecode(heuristics.TritonAttention):
    # A page's address takes a pipeline stage of its own, and Triton shares out the stages evenly.
    stages, stages_per_block = (3, 5, 7), 2

    @functools.cached_property
    def x(self) -> Operands:
        return Operands(self.problem.operands.q, self.problem.operands.k, self.problem.operands.v)

    def key_counts(self) -> tuple[int, float]:
        """Takes one sequence to be full and the others half full, as their lengths are unknown."""
        batch, pages = self.problem.operands.table.shape
        capacity = pages * self.x.k.shape[1]
        return capacity, capacity * (batch + 1) / (2 * batch)


KERNEL = heuristics.kernel(TritonDecode, run=_run, poisons=True)
