"""From the attention ops' operands to launches of the Triton kernels. This imports Triton."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_spec.descriptors.tensor import TensorDesc
from pallas_spec.descriptors.view import View, materialize, view
from pallas_spec.kernels.flash import remainder
from pallas_spec.kernels.flash.masks import Mask
from pallas_spec.kernels.flash.operands import Operands
from pallas_spec.kernels.flash.reference import sum_to, usable_logsumexp
from pallas_spec.kernels.flash.split_kv import LEAST_KEYS, Partial, combine
from pallas_spec.kernels.flash.triton.backward import (
    attention_bias_gradient,
    attention_key_gradients,
    attention_query_gradient,
    attention_row_sums,
)
from pallas_spec.kernels.flash.triton.forward import attention_forward
from pallas_spec.kernels.flash.triton.params import BackwardInputs, BlockMask, Cache, Scoring, Tiling
from pallas_spec.notes import after_kernel, copied
from pallas_spec.op import Config, Problem
from pallas_spec.triton_bridge import triton_call
from pallas_spec.triton_bridge.codegen import Result


def forward(problem: Problem, config: Config, *operands: Any) -> tuple[Array, ...]:
    x = Operands(*operands)
    return attend(problem, config, x.q, x.k, x.v, x.sinks, x.full_mask(), bias=x.bias)


def attend(
    problem: Problem,
    config: Config,
    q: View,
    k: View,
    v: View,
    sinks: View | Array | None,
    visibility: Mask,
    *,
    bias: View | None = None,
    table: View | None = None,
    usable: Array | None = None,
) -> tuple[Array, ...]:
    """Returns out [B, T, N, V], lse [B, N, 2, T] and any remainder. With a `table`, k and v are pages."""
    (batch, length, heads, _), splits = q.shape, config.splits
    cut = Tiling.of(config, q, k, v, problem.device)
    out = Result((splits * batch, length, heads, v.shape[3]), q.dtype if splits == 1 else jnp.float32)
    lse = Result((splits * batch, heads, 2, length), jnp.float32)
    keeps, words = problem.options.get("keep_remainder"), None
    if keeps and splits == 1:
        words = Result((batch, length, heads, remainder.words(v.shape[3])), jnp.int32)
    scoring = Scoring.of(q, k, bias, problem.options)
    if table is None and not cut.mask_all:
        scoring, k, v = _rounded(scoring, k, v)
    results = triton_call(
        attention_forward,
        *(q, Cache(k, v, table, heads // k.shape[2]), usable, sinks if splits == 1 else None, out, lse),
        *(words, BlockMask.of(visibility, cut, heads, cut.fan), scoring, cut),
        least_steps=LEAST_KEYS // cut.columns,
        results=(out, lse) if words is None else (out, lse, words),
        grid=(cut.programs(q), splits),
        **_launch(problem, config),
    )
    if splits == 1:
        return results

    def join(parts: Array, lse: Array, sinks: Array | None) -> tuple[Array, ...]:
        def by_kv_head(x: Array) -> Array:
            x = x.reshape(splits, batch, length, k.shape[2], -1, x.shape[3]).transpose(1, 3, 0, 2, 4, 5)
            return x.reshape(*x.shape[:3], -1, x.shape[5])

        tops, rests = jnp.split(by_kv_head(lse.transpose(0, 3, 1, 2)), 2, axis=4)
        wide, lse = combine(Partial(by_kv_head(parts), tops, rests), sinks, length, scoring.unit)
        out = wide.astype(q.dtype)
        return out, lse, *([remainder.pack(wide, out)] if keeps else [])

    return after_kernel(f"joining {splits} splits of the keys", join)(*results, materialize(sinks))


def backward(problem: Problem, config: Config, *operands: Any) -> tuple[Array, ...]:
    x = Operands(*operands)
    (given, scoring), visibility = _given(problem, x), x.full_mask()
    q, k, v = given[:3]
    heads = q.shape[2]

    def run(kernel: Any, seen: Mask, *of: View) -> tuple[Array, ...]:
        cut, results = (
            Tiling.of(config, of[0], k, v, problem.device),
            tuple(Result(x.shape, x.dtype) for x in of),
        )
        walk = BlockMask.of(seen, cut, heads, cut.fan * heads // of[0].shape[2])
        launch = {"results": results, "grid": cut.programs(of[0]), **_launch(problem, config)}
        return triton_call(kernel, given, *results, walk, scoring, cut, **launch)

    return run(attention_query_gradient, visibility, q) + run(
        attention_key_gradients, visibility.transposed(), k, v
    )


def bias_backward(problem: Problem, config: Config, *operands: Any) -> Array:
    x = Operands(*operands)
    (given, scoring), bias = _given(problem, x), x.bias
    q, k, v = given[:3]
    cut = Tiling.of(config, q, k, v, problem.device, max_fan=1)
    blocks, steps = (cut.tiles, -(-k.shape[1] // cut.columns)), (cut.rows, cut.columns)
    # Along a dimension that the bias lacks, each block leaves its own sum.
    extents = [count if n == 1 else n for n, count in zip(bias.shape[2:], blocks)]
    block = [1 if n == 1 else step for n, step in zip(bias.shape[2:], steps)]
    shape = (*bias.shape[:2], *extents)
    out = Result(shape, bias.dtype if shape == bias.shape else jnp.float32)
    sums = triton_call(
        attention_bias_gradient,
        *(given, TensorDesc(out.view, (None, None, *block), "direct")),
        *(BlockMask.of(x.full_mask(), cut, q.shape[2], None), scoring, cut),
        results=out,
        grid=shape[0] * shape[1] * blocks[0] * blocks[1],
        **_launch(problem, config),
    )
    return sum_to(sums, bias.shape).astype(bias.dtype)


def _given(problem: Problem, x: Operands, delta: Array | None = None) -> tuple[BackwardInputs, Scoring]:
    scoring, q, k, v, dout = _rounded(Scoring.of(x.q, x.k, x.bias, problem.options), x.q, x.k, x.v, x.dout)
    if delta is None:  # From the same dout as dP, or its rounding to tf32 would not cancel.
        delta = x._replace(dout=dout).delta()
    return BackwardInputs(
        q, k, v, dout, usable_logsumexp(x.lse.materialize(), delta), delta[:, :, None]
    ), scoring


def _rounded(scoring: Scoring, *streamed: View) -> tuple[Any, ...]:
    """Rounds float32 once. In the kernel every warp would do it again, and no load would be pipelined."""
    if streamed[0].dtype != jnp.float32 or scoring.precision != "tf32":
        return scoring, *streamed
    copies = (copied(x, "float32 is rounded to tf32").materialize() for x in streamed)
    return scoring._replace(precision="rounded"), *(view(lax.reduce_precision(x, 8, 10)) for x in copies)


def _launch(problem: Problem, config: Config) -> dict[str, Any]:
    return {"device": problem.device, "num_warps": config.num_warps, "num_stages": config.num_stages}


def row_sums(problem: Problem, config: Config, x: Operands, delta: Array) -> Array:
    """The logits' gradient, summed over the keys: float32 [B, N, T]."""
    given, scoring = _given(problem, x, delta)
    q, k, v = given[:3]
    cut = Tiling.of(config, q, k, v, problem.device)
    sums = Result(given.delta.shape, jnp.float32)
    walk = BlockMask.of(x.full_mask(), cut, q.shape[2], cut.fan)
    launch = {"results": sums, "grid": cut.programs(q), **_launch(problem, config)}
    return triton_call(attention_row_sums, given, sums, walk, scoring, cut, **launch)[:, :, 0]
