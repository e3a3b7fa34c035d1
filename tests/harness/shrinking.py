"""Turns a kernel call at a real size into one that is quick to execute, with the same config and layouts.

What a config depends on stays, such as a row's width and a head's size. What only repeats work shrinks, to
where each block still takes several tiles, each pipeline wraps, and the last tile overhangs.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp

import pallas_spec as ps
from harness import small_gpu
from pallas_spec.descriptors.tensor import round_up
from pallas_spec.kernels.gemm.mosaic_sm90.scheduler import Tiling
from pallas_spec.op import Problem

SMS = 2


def shrunken(call):
    """The problem of an `explain` call, on a GPU with `SMS` SMs."""
    problem, axes = call.problem, call.problem.op.axes_for(call.problem.options)
    family = next(rule for start, rule in _RULES.items() if call.op.startswith(start))
    limits = {_bare(name): limit for name, limit in family(problem, call.config, axes).items()}

    def extent(name, n):
        limit = limits.get(_bare(name), n)
        return limit(n) if callable(limit) else min(n, limit)

    operands = [
        x and _laid_out_like(x, [*map(extent, names, x.shape)])
        for x, names in zip(problem.operands, axes.inputs, strict=True)
    ]
    options = dict(problem.options)
    if "placement" in options:
        options["placement"] = dataclasses.replace(options["placement"], pages=operands[0].shape[0])
    return Problem.of(problem.op, operands, options, small_gpu(SMS, problem.device.name))


def layout(x):
    """The order of a view's dimensions in memory, whether it is a slice, and its traced indices."""
    order = sorted(range(x.ndim), key=lambda d: -x.strides[d] if x.shape[d] > 1 else -math.inf)
    sliced = x.size * math.prod(idx.extent for idx in x.traced) < x.base.size
    return tuple(order), sliced, len(x.traced)


def _bare(name):
    return name.lstrip("*@_")


def _laid_out_like(x, shape):
    order, sliced, traced = layout(x)
    stored = [shape[d] for d in order]
    part = [slice(None)] * x.ndim
    if sliced:  # Along the outermost dimension whose neighbour's stride leaves a gap.
        gaps = (
            i for i in range(1, x.ndim) if x.strides[order[i - 1]] > x.strides[order[i]] * x.shape[order[i]]
        )
        at = next((i for i in gaps if x.shape[order[i - 1]] > 1), 0)
        part[at], stored[at] = slice(stored[at], None), 2 * stored[at]

    def make(base, *indices):
        return ps.view(base)[(*indices, *part)].transpose(*map(order.index, range(x.ndim)))

    base = jax.ShapeDtypeStruct((*[2] * traced, *stored), x.dtype)
    return jax.eval_shape(make, base, *[jnp.int32(0)] * traced)


def _product(problem, config, axes):
    *_, rows, columns = axes.outputs[0]
    grouped_k = "weight_gradient" in problem.op.name and "groups" in axes.outputs[0][0]
    (contraction,) = {"m"} if grouped_k else {*axes.inputs[0]} - {*axes.outputs[0], "_t"}
    if "block_k" in config:  # Triton's.
        (height, width), depth = (config.block_m, config.block_n), config.block_k * config.num_stages
    else:
        tiling = Tiling(**config)
        steps = tiling.stages + 1 if tiling.splits == 1 else 3 * tiling.splits + 1
        (height, width), depth = tiling.cluster_tile, 64 * steps
    limits = {
        "groups": 3,
        rows: 2 * height + 72,
        columns: width + 64,
        contraction: depth * (1 + 2 * grouped_k),
    }
    in_order = getattr(problem.operands, "tokens", 0) is None  # Then the rows of `x` are the product's.
    return {**limits, "t": limits.get("_m", limits.get("m")) if in_order else 100}


def _quantized_product(problem, config, axes):
    """A block of scales keeps its size."""
    limits = _product(problem, {"block_n": 128, "consumers": "columns", "band": 1, **config}, axes)
    (*_, k, n), weight = axes.inputs[1], problem.operands[1]
    limits[k], limits[n] = 2 * limits[k], round_up(limits[n], 128)
    kept = lambda limit, full: lambda extent: max(extent * min(limit, full) // full, 1)
    return limits | {k: kept(limits[k], weight.shape[-2]), n: kept(limits[n], weight.shape[-1])}


def _attention(problem, config, axes):
    q, k = problem.operands[:2]
    heads = {q.shape[2]: min(q.shape[2] // k.shape[2], 2 * config.get("splits", 1)), k.shape[2]: 1}
    tokens = 392 if "block_q" in config else 200  # Triton's blocks are smaller.
    return {"b": 1, "n": heads.get, "t": tokens, "s": tokens}


def _paged(problem, config, axes):
    page, kv_heads = problem.operands[1].shape[1:3]
    pages, heads = (1024 // page, 2) if "block_k" in config else (512 // page, 1)  # Triton takes longer.
    return {
        "b": 2,
        "n": lambda n: max(n // kv_heads * min(heads, kv_heads), 1),
        "m": pages,
        "pages": 2 * pages,
    }


def _flat(problem, config, axes):
    return _paged(problem, config, axes) | {
        "b": lambda n: n - problem.named(problem.operands).table.shape[0] + 3,
        "t": 140,
    }


def _append(problem, config, axes):
    return {"b": 5, "m": 3, "0": 15}


def _lanes(problem, config, axes):
    lanes = 2 * config.get("tile", config.lanes) + 3
    return {"lanes": lanes, "tokens": lanes, "vocabulary": 40, "x": 40 * problem.options.get("stride", 1)}


def _rows(problem, config, axes):
    tile = max(128 // config.lanes, 1) * config.depth
    if "norm_backward" not in problem.op.name:
        return {"rows": 2 * tile + 1}
    return {"rows": 2 * SMS * config.blocks * tile + (tile if config.prefetch else 1)}  # It is persistent.


# For ops whose name starts so: the most that each of their axes keeps, or a function of its extent.
_RULES = {
    "moe_combine": lambda problem, config, axes: {"t": 3, "m": 20},
    **dict.fromkeys(("matmul", "gated_", "ragged_dot", "moe_"), _product),
    "quantized_": _quantized_product,
    "attention": _attention,
    "paged_attention": _paged,
    "flat_paged_attention": _flat,
    "append_pages": _append,
    "rope_and_append": lambda problem, config, axes: {"t": 5, "keys": 2**14, "values": 2**14},
    **dict.fromkeys(("gather", "scatter", "embedding"), _lanes),
    **dict.fromkeys(("rms_norm", "layer_norm", "softmax", "cross_entropy"), _rows),
    "rope": lambda problem, config, axes: {"rows": 2 * (128 // config.lanes) + 1},
}
