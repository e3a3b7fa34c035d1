"""The records and gradients of the gather, scatter and embedding ops."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_spec import Op
from pallas_spec.cache_key import Static
from pallas_spec.caches import cached
from pallas_spec.descriptors.scatter import Chunks, ScatterDesc
from pallas_spec.descriptors.view import View, materialize, view
from pallas_spec.kernels.indexing import reference
from pallas_spec.kernels.indexing.mosaic_sm80 import copy, heuristics
from pallas_spec.kernels.indexing.reference import _from_row, _lookup, _rows, _sum_rows
from pallas_spec.kernels.indexing.segments import live_lanes, survivors, write_runs
from pallas_spec.op import Config, Context, Kernel, Problem


def _chunks(flat: Any, options: Mapping[str, Any], values: Any = None) -> Chunks:
    return Chunks(flat.size, options["chunk"] if values is None else values.shape[1], options["stride"])


def _work(problem: Problem) -> tuple[Chunks, int]:
    flat, offsets, _, *values = problem.operands
    return _chunks(flat, problem.options, *values), offsets.size


def _sample(problem: Problem, views: Any, rng: np.random.Generator) -> list[Any]:
    """Chunks that lie side by side, in random order and with repeats."""
    (chunks, count), (flat, offsets, mask, *values) = _work(problem), views
    step = -(-chunks.chunk // chunks.stride)
    last = min(chunks.count - 1, jnp.iinfo(offsets.dtype).max) // step
    offsets = jnp.asarray(rng.integers(0, last + 1, count) * step, offsets.dtype)
    return [flat, view(offsets), mask and view(jnp.ones(count, bool)), *values]


def _run_gather(problem: Problem, config: Config, *views: View | None) -> Array:
    flat, offsets, mask = map(materialize, views)
    return copy.gather(_work(problem)[0], flat, offsets, mask, problem.options["fill"], **config)


def _run_scatter(problem: Problem, config: Config, *views: View | None) -> Array:
    flat, offsets, mask, values = map(materialize, views)
    write = heuristics.writer(problem.options["mode"], config)
    return write_runs(write, flat, _work(problem)[0], offsets, mask, values)


def _forward(context: Context, flat: View, offsets: View, mask: View | None, *values: View) -> Any:
    """Keeps no data: that would cost a copy of an array that is updated in place."""
    chunks = Static(_chunks(flat, context.options, *values))
    return context.launch(flat, offsets, mask, *values), (chunks, offsets, mask)


def _gather_backward(context: Context, residuals: Any, cotangent: Array) -> tuple[Any, ...]:
    chunks, offsets, mask = residuals
    zeros = jnp.zeros(chunks.value.size, cotangent.dtype)
    options = {name: context.options[name] for name in ("stride", "deterministic")}
    return scatter_op(zeros, offsets, mask, cotangent, mode="add", **options), None, None


def _scatter_backward(context: Context, residuals: Any, cotangent: Array) -> tuple[Any, ...]:
    chunks, (offsets, mask) = residuals[0].value, map(materialize, residuals[1:])
    overwrites, dflat, dvalues = context.options["mode"] == "set", cotangent, None
    if context.wanted.values:
        live = live_lanes(chunks, offsets, mask)
        options = {"chunk": chunks.chunk, "stride": chunks.stride, "fill": 0, "deterministic": False}
        dvalues = gather_op(cotangent, offsets, live, **options)
        dvalues = jnp.where(survivors(chunks, offsets, mask), dvalues, 0) if overwrites else dvalues
    if context.wanted.x and overwrites:
        zeros = jnp.zeros((offsets.size, chunks.chunk), cotangent.dtype)
        dflat = scatter_op(cotangent, offsets, mask, zeros, **context.options)
    return dflat, None, None, dvalues


def _scatter_kernel(mode: str) -> Kernel:
    kernel = heuristics.kernel(_run_scatter, _work, adds=mode == "add")

    def unsupported(problem: Problem) -> str | None:
        return kernel.unsupported(problem) if problem.options["mode"] == mode else f"it is for mode={mode}"

    return dataclasses.replace(kernel, unsupported=unsupported)


gather_op = Op(
    name="gather",
    reference=reference.gather,
    axes="x: *_x, offsets: *lanes, mask: *lanes -> *lanes _chunk",
    kernels=(heuristics.kernel(_run_gather, _work),),
    bucketed=("lanes",),
    untuned=("fill",),
    forward=_forward,
    backward=_gather_backward,
    sample=_sample,
)
scatter_op = Op(
    name="scatter",
    reference=reference.scatter,
    axes="x: *_x, offsets: *_lanes, mask: *_lanes, values: *_lanes _chunk -> *_x",
    kernels=(_scatter_kernel("set"), _scatter_kernel("add")),
    bucketed=("_lanes",),
    forward=_forward,
    backward=_scatter_backward,
    sample=_sample,
)


def zipf_ids(rng: np.random.Generator, vocabulary: int, count: int) -> np.ndarray:
    """Ids as skewed as those of text: the n-th most frequent has a share proportional to 1 / n."""
    ranks = np.floor((vocabulary + 1) ** rng.random(count)).astype(np.int64) - 1
    return rng.permutation(vocabulary)[ranks].astype(np.int32)


def _lanes(table: View, ids: Array, mask: Array | None) -> ScatterDesc:
    return ScatterDesc(table, ids, table.shape[1], mask, table.shape[1]).on_base()


@cached(maxsize=64)
def _lookup_work(problem: Problem) -> tuple[Chunks, int]:
    table, ids, _ = problem.operands
    lanes = jax.eval_shape(lambda table, ids: _lanes(table, ids.materialize(), None), table, ids)
    return lanes.chunks, lanes.offsets.size


def _run_lookup(problem: Problem, config: Config, table: View, ids: View, mask: View | None) -> Array:
    with Chunks(table.base.size, 1, 1).arithmetic():
        lanes = _lanes(table, ids.materialize(), materialize(mask))
        flat, offsets, flags = jax.tree.map(jnp.ravel, (lanes.x, lanes.offsets, lanes.mask))
        return copy.gather(lanes.chunks, flat, offsets, flags, 0, **config).reshape(ids.size, table.shape[1])


def _across(
    launch: Callable[..., Array],
    mesh_axes: Mapping[str, Any],
    table: View,
    ids: View,
    _: None,
    **options: Any,
) -> Array:
    """Each shard of the vocabulary gives its own rows and zeros for the others', so the sum is exact."""
    over, size = mesh_axes.get("vocabulary", ()), table.shape[0]
    everywhere = _from_row(ids.materialize(), jnp.int32(0))
    local = _from_row(everywhere, lax.axis_index(over) * size)
    nowhere = (everywhere < 0) | (everywhere >= size * lax.axis_size(over))
    mine = (local >= 0) & (local < size)
    return lax.psum(launch(table, local, mine | nowhere, **options), over)


def _embedding_forward(context: Context, table: View, ids: View, mask: View | None) -> tuple[Array, Any]:
    return context.launch(table, ids, mask), (Static(table.shape[0]), ids)


def _embedding_backward(context: Context, residuals: Any, cotangent: Array) -> tuple[Any, ...]:
    """The only lanes that are ever masked are outside the table, and so dropped without the mask."""
    vocabulary, ids = residuals
    row_ids = lax.iota(jnp.int32, vocabulary.value)
    return embedding_backward_op(cotangent, ids, row_ids, **context.options), None, None


def _sum_work(problem: Problem) -> tuple[Chunks, int]:
    cotangent, ids, row_ids = problem.operands
    return _rows(row_ids.size, cotangent.shape[1]), ids.size


def _run_sum(problem: Problem, config: Config, *views: View) -> Array:
    (cotangent, ids, row_ids), (rows, _) = map(materialize, views), _sum_work(problem)
    write, zeros = heuristics.writer("add", config, zeros=True), copy.zeros(rows.size, cotangent.dtype)
    return write_runs(write, zeros, rows, _from_row(ids, row_ids[0]), None, cotangent).reshape(-1, rows.chunk)


def _typical_ids(ids: View, vocabulary: int, rng: np.random.Generator) -> View:
    vocabulary = min(vocabulary, jnp.iinfo(ids.dtype).max)
    return view(jnp.asarray(zipf_ids(rng, vocabulary, ids.size), ids.dtype))


def _sample_lookup(problem: Problem, views: Any, rng: np.random.Generator) -> list[Any]:
    table, ids, mask = views
    return [table, _typical_ids(ids, table.shape[0], rng), mask and view(jnp.ones(ids.size, bool))]


def _sample_sum(problem: Problem, views: Any, rng: np.random.Generator) -> list[Any]:
    cotangent, ids, row_ids = views
    return [cotangent, _typical_ids(ids, row_ids.size, rng), view(lax.iota(jnp.int32, row_ids.size))]


embedding_op = Op(
    name="embedding",
    reference=_lookup,
    axes="table: vocabulary width, ids: *tokens, mask: *tokens -> *tokens width",
    kernels=(heuristics.kernel(_run_lookup, _lookup_work),),
    bucketed=("tokens",),
    forward=_embedding_forward,
    backward=_embedding_backward,
    across=_across,
    sample=_sample_lookup,
)
embedding_backward_op = Op(
    name="embedding_backward",
    reference=_sum_rows,
    axes="dy: tokens width, ids: tokens, row_ids: vocabulary -> vocabulary width",
    kernels=(heuristics.kernel(_run_sum, _sum_work, adds=True),),
    bucketed=("tokens",),
    sample=_sample_sum,
)
