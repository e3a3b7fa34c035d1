"""The exact sum(out * dout) of each query in Triton: the walk of the dq kernel, less its last matmul."""

import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from pallas_spec.kernels.flash.operands import Operands
from pallas_spec.kernels.flash.triton import common as steps
from pallas_spec.kernels.flash.triton.backward import NARROW, _hold_queries, _logit_gradient
from pallas_spec.kernels.flash.triton.common import Route, Tile
from pallas_spec.kernels.flash.triton.launch import _given, _launch
from pallas_spec.kernels.flash.triton.params import BackwardInputs, BlockMask, Scoring, Tiling
from pallas_spec.op import Config, Problem
from pallas_spec.triton_bridge import triton_call
from pallas_spec.triton_bridge.codegen import Result, Tensor


def row_sums(problem: Problem, config: Config, x: Operands, delta: Array) -> Array:
    """The logits' gradient, summed over the keys: float32 [B, N, T]."""
    given, scoring = _given(problem, x, delta)
    q, k, v = given[:3]
    cut = Tiling.of(config, q, k, v, problem.device)
    sums = Result(given.delta.shape, jnp.float32)
    walk = BlockMask.of(x.full_mask(), cut, q.shape[2], cut.fan)
    launch = {"results": sums, "grid": cut.programs(q), **_launch(problem, config)}
    return triton_call(attention_row_sums, given, sums, walk, scoring, cut, **launch)[:, :, 0]


@triton.jit
def attention_row_sums(
    given: BackwardInputs, out: Tensor, walk: BlockMask, scoring: Scoring, cut: Tiling
) -> None:
    tile = steps.locate(tl.program_id(0), given.q, cut, True)
    route, held = steps.route_of(walk, tile), _hold_queries(given, tile, cut)
    start = (tl.zeros((cut.rows, 1), tl.float32),)
    sums = steps.sweep(_step, start, held, given, walk, tile, route, scoring, cut, 0, route.steps, 1, NARROW)
    tl.store(steps.statistic_pointers(out, tile.batch, tile.head, tile.token), tl.sum(sums[0], 1), tile.live)


@triton.jit
def _step(
    state: tl.tuple,
    block: tl.tensor,
    repeat: tl.tensor,
    held: tl.tuple,
    given: BackwardInputs,
    walk: BlockMask,
    tile: Tile,
    route: Route,
    scoring: Scoring,
    cut: Tiling,
    columns: tl.constexpr,
    partial: tl.constexpr,
    careful: tl.constexpr,
) -> tl.tuple:
    _, dlogits, _ = _logit_gradient(held, given, tile, block, scoring, cut, columns, False)
    if partial:
        dlogits = steps.hide(dlogits, 0.0, walk, tile, route, tile.head, block)
    return (state[0] + tl.sum(dlogits, 1, keep_dims=True),)
