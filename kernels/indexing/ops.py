"""The records and gradients of the gather, scatter and embedding ops.

Each op describes its operands as a flat `ScatterDesc`, which its reference and its kernels both take.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_spec import Op
from pallas_spec.cache_key import Static
from pallas_spec.descriptors.scatter import ScatterDesc
from pallas_spec.descriptors.view import Operand, View, materialize, view
from pallas_spec.kernels.indexing import reference
from pallas_spec.kernels.indexing.across import embedding_across, from_row, gather_across, scatter_across
from pallas_spec.kernels.indexing.mosaic_sm80 import copy, segment_sum
from pallas_spec.kernels.indexing.mosaic_sm80.heuristics import CopyHeuristics, SegmentSumHeuristics
from pallas_spec.kernels.indexing.segments import survivors, write_sorted
from pallas_spec.op import Config, Context, Problem
from pallas_spec.sizes import at_least_int32

type Views = Sequence[View | None]


def _desc(x: Operand, offsets: Operand, mask: Any, *values: Operand, **options: Any) -> ScatterDesc:
    """Describes the operands of a gather, or with `values` those of a scatter."""
    chunk_size = values[0].shape[1] if values else options["chunk"]
    x, offsets, mask = map(materialize, (x, offsets, mask))
    return ScatterDesc.unchecked(x, offsets, mask, chunk_size, options["stride"])


def _gather(*operands: Any, fill: complex, deterministic: bool, **options: Any) -> Array:
    return reference.gather(_desc(*operands, **options), fill, deterministic)


def _scatter(x: Array, offsets: Array, mask: Any, values: Array, *, stride: int, **how: Any) -> Array:
    return reference.scatter(_desc(x, offsets, mask, values, stride=stride), values, **how)


def _run_gather(problem: Problem, config: Config, desc: ScatterDesc, operands: Any) -> Array:
    _, offsets, _ = operands  # Of an embedding's view, `desc` may have several lanes for each.
    return copy.gather(desc, problem.options.get("fill", 0), **config).reshape(offsets.size, -1)


def _run_scatter(problem: Problem, config: Config, desc: ScatterDesc, operands: Any) -> Array:
    write = copy.scatter_set if problem.options["mode"] == "set" else segment_sum.scatter_add
    return write_sorted(functools.partial(write, **config), desc, operands.values.materialize())


def _forward(context: Context, x: View, offsets: View, mask: View | None, *values: View) -> Any:
    """Runs the op, and keeps only the data's shapes. More would cost a copy of an array updated in place."""
    shapes = Static(tuple(operand.shape for operand in (x, *values)))
    return context.launch(x, offsets, mask, *values), (shapes, offsets, mask)


def _gather_backward(context: Context, residuals: Any, cotangent: Array) -> tuple[Array, None, None]:
    shapes, offsets, mask = residuals
    zeros = jnp.zeros(shapes.value[0], cotangent.dtype)
    options = {name: context.options[name] for name in ("stride", "deterministic")}
    return scatter_op(zeros, offsets, mask, cotangent, mode="add", **options), None, None


def _scatter_backward(context: Context, residuals: Any, cotangent: Array) -> tuple[Array | None, ...]:
    shapes, offsets, mask = residuals
    geometry = {"chunk": shapes.value[1][-1], "stride": context.options["stride"]}
    desc = _desc(cotangent, offsets, mask, **geometry)
    overwrites, dx, dvalues = context.options["mode"] == "set", cotangent, None
    if context.wanted.values:
        options = {"fill": 0, "deterministic": False, "mask_is_range": mask is None, **geometry}
        dvalues = gather_op(cotangent, desc.offsets, desc.live, **options)
        dvalues = (
            jnp.where(survivors(desc.flattened()).reshape(desc.shape), dvalues, 0) if overwrites else dvalues
        )
    if context.wanted.x and overwrites:
        zeros = jnp.zeros(desc.shape, desc.dtype)
        dx = scatter_op(cotangent, desc.offsets, desc.mask, zeros, **context.options)
    return dx, None, None, dvalues


def _sample(problem: Problem, views: Views, rng: np.random.Generator) -> Views:
    """Picks chunks that lie side by side, in random order and with repeats."""
    x = problem.named(views)
    desc = _desc(*x, **problem.options)
    step = -(-desc.chunk_size // desc.stride)
    last = min(desc.limit - 1, jnp.iinfo(x.offsets.dtype).max) // step
    offsets = jnp.asarray(rng.integers(0, last + 1, x.offsets.size) * step, x.offsets.dtype)
    return x._replace(offsets=view(offsets), mask=filled(x.mask, True))


def filled(x: View | None, value: int) -> View | None:
    """Returns a sample for an optional operand, with `value` in every element."""
    return None if x is None else view(jnp.full(x.shape, value, x.dtype))


gather_op = Op(
    name="gather",
    lazy_reference=True,
    reference=_gather,
    axes="x: **_x, offsets: **lanes, mask: **lanes -> **lanes _chunk",
    kernels=(CopyHeuristics.kernel(_desc, _run_gather),),
    bucketed=("lanes",),
    untuned=("fill", "mask_is_range"),
    forward=_forward,
    backward=_gather_backward,
    across=gather_across,
    sample=_sample,
)
scatter_op = Op(
    name="scatter",
    lazy_reference=True,
    reference=_scatter,
    axes="x: **_x, offsets: **_lanes, mask: **_lanes, values: **_lanes _chunk -> **_x",
    kernels=[kind.kernel(_desc, _run_scatter) for kind in (CopyHeuristics, SegmentSumHeuristics)],
    bucketed=("_lanes",),
    forward=_forward,
    backward=_scatter_backward,
    across=scatter_across,
    sample=_sample,
)


def _rows(table: Operand, ids: Operand, mask: Operand | None, **_: Any) -> ScatterDesc:
    """Describes rows of a table, whose width may be zero or symbolic."""
    ids, mask, width = at_least_int32(materialize(ids)), materialize(mask), table.shape[1]
    return ScatterDesc.unchecked(table, ids, mask, width, jax.core.max_dim(width, 1)).flattened()


def _embedding(table: Array, ids: Array, mask: Array | None, *, deterministic: bool) -> Array:
    return reference.gather(_rows(table, ids, mask), 0, deterministic)


def _embedding_forward(context: Context, table: View, ids: View, mask: View | None) -> tuple[Array, Any]:
    return context.launch(table, ids, mask), (Static(table.shape[0]), ids)


def _embedding_backward(context: Context, residuals: Any, cotangent: Array) -> tuple[Array, None, None]:
    """Sums the table's gradient. It needs no mask, as only lanes outside the table are ever masked."""
    vocabulary, ids = residuals
    row_ids = lax.iota(jnp.int32, vocabulary.value)
    return embedding_backward_op(cotangent, ids, row_ids, **context.options), None, None


def _gradient_desc(dy: Operand, ids: Operand, row_ids: Operand, **_: Any) -> ScatterDesc:
    """Describes the rows of a table of zeros. A shard of `row_ids` tells where that of the table begins."""
    table = jnp.zeros((row_ids.size, dy.shape[1]), dy.dtype)
    return _rows(table, from_row(materialize(ids), materialize(row_ids)[0]), None)


def _gradient(dy: Array, ids: Array, row_ids: Array, *, deterministic: bool) -> Array:
    shape = row_ids.size, dy.shape[1]
    if 0 in shape:
        return jnp.zeros(shape, dy.dtype)
    return reference.scatter(_gradient_desc(dy, ids, row_ids), dy, "add", deterministic).reshape(shape)


def _run_gradient(problem: Problem, config: Config, desc: ScatterDesc, operands: Any) -> Array:
    write = functools.partial(segment_sum.scatter_add, **config, zeros=True)
    desc = desc.replace(x=copy.zeros(desc.x.size, desc.dtype))
    return write_sorted(write, desc, operands.dy.materialize()).reshape(-1, desc.chunk_size)


def zipf_ids(rng: np.random.Generator, vocabulary: int, count: int) -> np.ndarray:
    """Returns ids as skewed as those of text: the n-th most frequent has a share proportional to 1 / n."""
    ranks = np.floor((vocabulary + 1) ** rng.random(count)).astype(np.int64) - 1
    return rng.permutation(vocabulary)[ranks].astype(np.int32)


def _typical_ids(ids: View, vocabulary: int, rng: np.random.Generator) -> View:
    return view(jnp.asarray(zipf_ids(rng, min(vocabulary, jnp.iinfo(ids.dtype).max), ids.size), ids.dtype))


def _sample_embedding(problem: Problem, views: Any, rng: np.random.Generator) -> Views:
    table, ids, mask = views
    return [table, _typical_ids(ids, table.shape[0], rng), filled(mask, True)]


def _sample_gradient(problem: Problem, views: Any, rng: np.random.Generator) -> Views:
    dy, ids, row_ids = views
    return [dy, _typical_ids(ids, row_ids.size, rng), view(lax.iota(jnp.int32, row_ids.size))]


embedding_op = Op(
    name="embedding",
    lazy_reference=True,
    reference=_embedding,
    axes="table: vocabulary width, ids: **tokens, mask: **tokens -> **tokens width",
    kernels=(CopyHeuristics.kernel(_rows, _run_gather),),
    bucketed=("tokens",),
    forward=_embedding_forward,
    backward=_embedding_backward,
    across=embedding_across,
    sample=_sample_embedding,
)
embedding_backward_op = Op(
    name="embedding_backward",
    lazy_reference=True,
    reference=_gradient,
    axes="dy: *tokens width, ids: *tokens, row_ids: vocabulary -> vocabulary width",
    kernels=(SegmentSumHeuristics.kernel(_gradient_desc, _run_gradient),),
    bucketed=("tokens",),
    sample=_sample_gradient,
)
