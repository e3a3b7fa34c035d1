"""`embedding`: a gather of whole rows, from a table that may be sharded, and the op for its gradient."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_spec import Op
from pallas_spec.cache_key import Static
from pallas_spec.caches import cached
from pallas_spec.descriptors.scatter import Chunks, ScatterDesc, as_array
from pallas_spec.descriptors.view import Operand, View, materialize, view
from pallas_spec.dispatch.entry import entry
from pallas_spec.dtypes import require_floats, require_integers
from pallas_spec.kernels.indexing import reference
from pallas_spec.kernels.indexing.mosaic_sm80 import copy, heuristics
from pallas_spec.kernels.indexing.segments import write_runs
from pallas_spec.op import Config, Context, Problem


def embedding(
    table: Operand, ids: Any, *, deterministic: bool = False, config: Mapping[str, Any] | None = None
) -> Array:
    """Looks up rows: [*ids.shape, width]. The gradient is summed in float32 and rounded once.

    Args:
      table: [vocabulary, width]. Either dimension may be sharded.
      ids: Integers of any shape. One that is negative or too large gives NaN, and no gradient.
      deterministic: Sum the gradient in a fixed order on every backend. The kernel always does.
      config: Values for the forward kernel's config, in place of the tuned ones.
    """
    return _embedding(table, as_array(ids), deterministic=deterministic, config=config)


@entry("deterministic", "config")
def _embedding(table: Operand, ids: Array, *, deterministic: bool, config: Any) -> Array:
    require_floats("embedding", table=table)
    require_integers("embedding", ids=ids)
    if table.ndim != 2:
        raise ValueError(
            f"embedding: `table` must be [vocabulary, width], but got shape {table.shape}. "
            f"Merge further dimensions into the width."
        )
    return embedding_op(table, ids, None, deterministic=bool(deterministic), config=config)


def zipf_ids(rng: np.random.Generator, vocabulary: int, count: int) -> np.ndarray:
    """Ids as skewed as those of text: the n-th most frequent has a share proportional to 1 / n."""
    ranks = np.floor((vocabulary + 1) ** rng.random(count)).astype(np.int64) - 1
    return rng.permutation(vocabulary)[ranks].astype(np.int32)


def _rows(vocabulary: int, width: int) -> Chunks:
    return Chunks(vocabulary * width, width, jax.core.max_dim(width, 1))


def _from_row(ids: Array, first: Array) -> Array:
    """Ids counted from `first`. What wraps around here is far outside any table."""
    return ids.astype(jnp.int32 if ids.dtype.itemsize <= 4 else jnp.int64) - first


def _lookup(table: Array, ids: Array, mask: Array | None, *, deterministic: bool) -> Array:
    rows = _rows(*table.shape)
    return reference.gather(
        table.ravel(), ids, mask, chunk=rows.chunk, stride=rows.stride, deterministic=deterministic
    )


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


def _forward(context: Context, table: View, ids: View, mask: View | None) -> tuple[Array, Any]:
    return context.launch(table, ids, mask), (Static(table.shape[0]), ids)


def _backward(context: Context, residuals: Any, cotangent: Array) -> tuple[Any, ...]:
    """The only lanes that are ever masked are outside the table, and so dropped without the mask."""
    vocabulary, ids = residuals
    row_ids = lax.iota(jnp.int32, vocabulary.value)
    return embedding_backward_op(cotangent, ids, row_ids, **context.options), None, None


def _sum_rows(cotangent: Array, ids: Array, row_ids: Array, *, deterministic: bool) -> Array:
    """`row_ids` counts the table's rows. A shard of it tells a shard of the result where that begins."""
    table = jnp.zeros((row_ids.size, cotangent.shape[1]), cotangent.dtype)
    if table.size == 0:
        return table
    options: Any = {"stride": table.shape[1], "mode": "add", "deterministic": deterministic}
    flat = reference.scatter(table.ravel(), _from_row(ids, row_ids[0]), None, cotangent, **options)
    return flat.reshape(table.shape)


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
    forward=_forward,
    backward=_backward,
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
