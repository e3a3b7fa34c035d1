"""Launches the Triton attention kernels on the ops' operands. Importing this module imports Triton."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import cdiv

from pallas_spec.descriptors.quantized import FLOAT8
from pallas_spec.descriptors.tensor import TensorDesc
from pallas_spec.descriptors.view import View, materialize, view
from pallas_spec.kernels.flash import remainder
from pallas_spec.kernels.flash.masks import Mask
from pallas_spec.kernels.flash.operands import Operands
from pallas_spec.kernels.flash.reference import sum_to, usable_logsumexp
from pallas_spec.kernels.flash.split_kv import LEAST_KEYS, Partial, combine
from pallas_spec.kernels.flash.triton import backward
from pallas_spec.kernels.flash.triton.forward import attention_forward
from pallas_spec.kernels.flash.triton.params import (
    AttentionArgs,
    AttentionTiling,
    BlockMask,
    DropoutMask,
    Scoring,
    token_blocks,
)
from pallas_spec.notes import after_kernel, copied
from pallas_spec.op import Config, Problem
from pallas_spec.triton_bridge import triton_call
from pallas_spec.triton_bridge.codegen import Result


def forward(problem: Problem, config: Config, *operands: View | None) -> tuple[Array, ...]:
    x = Operands(*operands)
    return attend(problem, config, x, x.full_mask())


def attend(
    problem: Problem,
    config: Config,
    x: Operands,
    mask: Mask,
    table: View | None = None,
    scales: Sequence[View | None] = (None, None),
    usable: Array | None = None,
) -> tuple[Array, ...]:
    """Returns out [B, T, N, V], lse [B, N, 2, T] and any remainder. With a `table`, k and v are pages."""
    (batch, length, heads, _), width, splits = x.q.shape, x.v.shape[3], config.splits
    out = Result((splits * batch, length, heads, width), x.q.dtype if splits == 1 else jnp.float32)
    lse = Result((splits * batch, heads, 2, length), jnp.float32)
    keep_remainder, words, scale = problem.options.get("keep_remainder"), None, None
    if keep_remainder and splits == 1:
        words = Result((batch, length, heads, remainder.Format.of(x.q.dtype).words(width)), jnp.int32)
        scale = Result((batch, heads, 1, length), jnp.float32)
    tiling, scoring = AttentionTiling.of(problem, config, x), Scoring.of(problem, x)
    if table is None and not tiling.mask_all:
        x, scoring = _rounded(x, scoring, "k", "v")
    results = _launcher(problem, config)(
        attention_forward,
        _args(problem, x, scoring, tiling, mask, table=table, scales=scales),
        *(usable, x.sinks if splits == 1 else None, out, lse, words, scale),
        least_steps=LEAST_KEYS // tiling.columns,
        results=(out, lse) if words is None else (out, lse, words, scale),
        grid=(tiling.programs, splits),
    )
    if splits == 1:
        return (*results[:3], results[3][:, :, 0]) if keep_remainder else results

    def by_kv_head(y: Array) -> Array:
        y = y.reshape(splits, batch, length, -1, x.group, y.shape[3]).transpose(1, 3, 0, 2, 4, 5)
        return lax.collapse(y, 3, 5)

    def join(parts: Array, lse: Array, sinks: Array | None) -> tuple[Array, ...]:
        tops, rests = jnp.split(by_kv_head(lse.transpose(0, 3, 1, 2)), 2, axis=4)
        wide, lse = combine(Partial(by_kv_head(parts), tops, rests), sinks, length, scoring.unit)
        out = wide.astype(x.q.dtype)
        return (out, lse, *remainder.pack(wide, out)) if keep_remainder else (out, lse)

    return after_kernel(f"joining {splits} splits of the keys", join)(*results, materialize(x.sinks))


def gradients(problem: Problem, config: Config, *operands: View | None) -> tuple[Array, ...]:
    """Returns dQ, dK and dV."""
    x, scoring, delta = _backward_operands(problem, Operands(*operands))

    def run(kernel: Callable[..., None], mask: Mask, *of: View, transposed: bool) -> tuple[Array, ...]:
        tiling = AttentionTiling.of(problem, config, x, transposed)
        results = tuple(Result(y.shape, x.gradient_dtype(problem.options)) for y in of)
        args = _args(problem, x, scoring, tiling, mask, delta)
        descs = (token_blocks(y.view, tiling.rows) for y in results)
        return _launcher(problem, config)(kernel, args, *descs, results=results, grid=tiling.programs)

    mask = x.full_mask()
    dq = run(backward.attention_query_gradient, mask, x.q, transposed=False)
    return dq + run(backward.attention_key_gradients, mask.transposed(), x.k, x.v, transposed=True)


def row_sums(problem: Problem, config: Config, x: Operands, delta: Array) -> Array:
    """Returns the logits' gradient, summed over the keys: float32 [B, N, T]."""
    x, scoring, delta = _backward_operands(problem, x, delta)
    args = _args(problem, x, scoring, AttentionTiling.of(problem, config, x), x.full_mask(), delta)
    sums, launch = Result(delta.shape, jnp.float32), _launcher(problem, config)
    return launch(backward.attention_row_sums, args, sums, results=sums, grid=args.tiling.programs)[:, :, 0]


def bias_gradient(problem: Problem, config: Config, *operands: View | None) -> Array:
    x, scoring, delta = _backward_operands(problem, Operands(*operands))
    tiling, bias = AttentionTiling.of(problem, config, x, pack=False), x.bias
    args = _args(problem, x, scoring, tiling, x.full_mask(), delta, list_blocks=False)
    # Along a dimension that the bias lacks, each block leaves its own sum.
    counts = tiling.tiles, cdiv(x.k.shape[1], tiling.columns)
    shape = (*bias.shape[:2], *(count if n == 1 else n for n, count in zip(bias.shape[2:], counts)))
    block = [1 if n == 1 else size for n, size in zip(bias.shape[2:], (tiling.rows, tiling.columns))]
    out = Result(shape, bias.dtype if shape == bias.shape else jnp.float32)
    desc, launch = TensorDesc(out.view, (None, None, *block), "direct"), _launcher(problem, config)
    sums = launch(backward.attention_bias_gradient, args, desc, results=out, grid=math.prod(desc.grid))
    return sum_to(sums, bias.shape).astype(bias.dtype)


def _args(
    problem: Problem,
    x: Operands,
    scoring: Scoring,
    tiling: AttentionTiling,
    mask: Mask,
    delta: Array | None = None,
    table: View | None = None,
    scales: Sequence[View | None] = (None, None),
    list_blocks: bool = True,
) -> AttentionArgs:
    """Describes the operands and plans the mask for `tiling`."""
    queries, keys = (tiling.columns, tiling.rows) if tiling.transposed else (tiling.rows, tiling.columns)
    q, k, v = token_blocks(x.q, queries), *(token_blocks(_as_bytes(y), keys) for y in (x.k, x.v))
    narrow = None if x.k.dtype == x.q.dtype else x.k.dtype.name
    dout = None if x.dout is None else token_blocks(x.dout, queries)
    block_mask, drops = (
        BlockMask.of(mask, tiling, x.q.shape[2], list_blocks),
        DropoutMask.of(problem, x, tiling),
    )
    return AttentionArgs(
        q,
        k,
        v,
        table,
        scales[0],
        scales[1],
        dout,
        x.lse,
        delta,
        block_mask,
        scoring,
        drops,
        tiling,
        narrow,
        x.group,
    )


def _as_bytes(x: View) -> View:
    """Triton has no float8_e4m3fn before sm_89."""
    return dataclasses.replace(x, base=lax.bitcast_convert_type(x.base, jnp.int8)) if x.dtype in FLOAT8 else x


def _backward_operands(
    problem: Problem, x: Operands, delta: Array | None = None
) -> tuple[Operands, Scoring, Array]:
    """Returns the operands as the gradient kernels read them, their scoring, and delta [B, N, 1, T]."""
    given, (x, scoring) = x, _rounded(x, Scoring.of(problem, x), "q", "k", "v", "dout")
    if (
        delta is None
    ):  # From the same dO as dP, or its rounding to tf32 would not cancel. A correction has it.
        delta = (x if x.correction is None else given).delta()
    delta = delta[:, :, None]
    return x._replace(lse=usable_logsumexp(x.lse.materialize(), delta)), scoring, delta


def _rounded(x: Operands, scoring: Scoring, *names: str) -> tuple[Operands, Scoring]:
    """Rounds these float32 operands once. In the kernel each warp would, and no load would be pipelined."""
    if x.k.dtype != jnp.float32 or scoring.precision != "tf32":
        return x, scoring
    copies = {name: copied(getattr(x, name), "float32 is rounded to tf32").materialize() for name in names}
    rounded = {name: view(lax.reduce_precision(copy, 8, 10)) for name, copy in copies.items()}
    return x._replace(**rounded), scoring._replace(precision="rounded")


def _launcher(problem: Problem, config: Config) -> Callable[..., Any]:
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
    return functools.partial(triton_call, device=problem.device, **options)
