"""Paged attention on Triton: attention's forward kernel, which finds each key through the page table."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_spec.descriptors.view import View, materialize
from pallas_spec.kernels.flash.checks import scaled_sinks
from pallas_spec.kernels.flash.masks import Mask
from pallas_spec.kernels.flash.operands import Scaling
from pallas_spec.kernels.flash.split_kv import causal_bounds
from pallas_spec.kernels.flash.triton import heuristics
from pallas_spec.op import Config, Problem


def _run(
    problem: Problem, config: Config, q: View, k: View, v: View, table: View, *rest: Any
) -> tuple[Array, Array]:
    from pallas_spec.kernels.flash.triton.launch import attend

    *scalars, sinks = rest
    (batch, length), (pages, page_size) = q.shape[:2], k.shape[:2]
    capacity = table.shape[1] * page_size
    bounds, valid = causal_bounds(*map(materialize, scalars), max_queries=length, capacity=capacity)
    visibility = Mask(batch, length, capacity, jnp.stack(bounds[:4], axis=1))

    lo, hi = (x[:, :, None] for x in visibility.intervals()[:2])
    entries, start = table.materialize()[:, None], page_size * jnp.arange(table.shape[1], dtype=jnp.int32)
    sees_no_page = ((entries < 0) | (entries >= pages)) & (start < hi) & (start + page_size > lo)
    usable = valid[:, None] & ~sees_no_page.any(axis=2)
    for x in (table, *rest):  # The kernel itself checks the traced indices of q, k and v.
        if x is not None and (in_range := x.valid) is not None:
            usable &= in_range
    scaling = Scaling.of(problem.options)
    sinks = scaled_sinks(sinks, q, scaling)
    out, lse = attend(problem, config, q, k, v, sinks, visibility, table=table, usable=usable)
    return out, scaling.logsumexp(lse)


def _describe(problem: Problem) -> heuristics.Pass:
    """Lengths are unknown, so one sequence is taken to be full and the others to be half full."""
    _, k, _, table, *_ = problem.operands
    batch, capacity = table.shape[0], table.shape[1] * k.shape[1]
    return heuristics.Pass(problem, "forward", capacity, capacity * (batch + 1) / (2 * batch), paged=True)


KERNEL = heuristics.kernel(_run, _describe, poisons=True)
