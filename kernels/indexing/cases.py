"""Example calls of gather, scatter and embedding."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_spec.descriptors.scatter import ScatterDesc
from pallas_spec.kernels.indexing import embedding, gather, scatter
from pallas_spec.kernels.indexing.ops import zipf_ids
from pallas_spec.workload import Suite, Workload, normal


def _table_and_ids(shape: tuple[int, ...], dtype: Any, skewed: bool) -> tuple[Array, Array]:
    (rows, width, count), rng = shape, np.random.default_rng(0)
    ids = zipf_ids(rng, rows, count) if skewed else rng.integers(0, rows, count)
    return normal(0, (rows, width), dtype), jnp.asarray(ids, jnp.int32)


def _lanes(table: Array, ids: Array) -> ScatterDesc:
    return ScatterDesc(table, ids, table.shape[1], stride=table.shape[1])


def _workload(
    fn: Callable[..., Array],
    shape: tuple[int, int, int],
    dtype: Any,
    skewed: bool,
    label: str = "",
    **more: Any,
) -> Workload:
    """`more` has `row_passes` and `table_passes`: how often the ids' rows and the whole table must move."""
    rows, width, count = shape
    fields = {"args": functools.partial(_table_and_ids, shape, dtype, skewed), **more}
    moved = fields.pop("row_passes") * count + fields.pop("table_passes", 0) * rows
    return Workload(
        name=f"{label}{rows}x{width}x{count}-{'zipf' if skewed else 'uniform'}-{jnp.dtype(dtype).name}",
        fn=fn,
        bytes=moved * width * jnp.dtype(dtype).itemsize,
        **fields,
    )


def _gather(
    *shape: Any, dtype: Any = jnp.bfloat16, skewed: bool = False, grad: tuple[int, ...] = ()
) -> Workload:
    return _workload(
        lambda table, ids: gather(_lanes(table, ids)),
        shape,
        dtype,
        skewed,
        grad=grad,
        row_passes=2,
        peers={"jnp.take": lambda table, ids: jnp.take(table, ids, axis=0)},
        target="90% of copy",
    )


def _scatter(
    *shape: Any, dtype: Any = jnp.bfloat16, mode: str = "add", grad: tuple[int, ...] = ()
) -> Workload:
    def plain(table: Array, ids: Array, values: Array) -> Array:
        return table.astype(jnp.float32).at[ids].add(values.astype(jnp.float32)).astype(table.dtype)

    return _workload(
        lambda table, ids, values: scatter(_lanes(table, ids), values, mode),
        shape,
        dtype,
        True,
        f"{mode}-",
        args=lambda: (*_table_and_ids(shape, dtype, True), normal(1, (shape[2], shape[1]), dtype)),
        grad=grad,
        donate=() if grad else (0,),
        row_passes=2,
        peers={"jnp.at.add": plain} if mode == "add" else {},
    )


def _embedding(*shape: Any, dtype: Any = jnp.bfloat16, skewed: bool = True) -> Workload:
    return _workload(
        embedding,
        shape,
        dtype,
        skewed,
        grad=(0,),
        row_passes=3,
        table_passes=1,
        target="The gradient at 2x XLA, and as fast on skewed ids as on uniform ones",
    )


_LLAMA, _NARROW, _SMOL = (128256, 4096, 32768), (2**20, 128, 2**20), (49152, 576, 32767)
_SHARED: Any = {"dims": "ROWSxWIDTHxIDS", "example": _LLAMA}

SUITES = (
    Suite(
        name="gather",
        build=_gather,
        small=[_gather(9, 1152, 5, grad=(0,)), _gather(7, 131, 3, dtype=jnp.float32)],
        board=[_gather(*_LLAMA, skewed=True), _gather(*_LLAMA), _gather(*_NARROW)],
        **_SHARED,
    ),
    Suite(
        name="scatter",
        build=_scatter,
        small=[
            _scatter(6, 128, 9, mode="set", grad=(0, 2)),
            _scatter(6, 192, 9, dtype=jnp.float16, grad=(0, 2)),
        ],
        board=[_scatter(*_LLAMA, mode="set"), _scatter(*_LLAMA)],
        **_SHARED,
    ),
    Suite(
        name="embedding",
        build=_embedding,
        small=[_embedding(20, 128, 70)],
        board=[
            _embedding(*_LLAMA),
            _embedding(*_LLAMA, skewed=False),
            _embedding(*_NARROW),
            _embedding(*_SMOL),
        ],
        **_SHARED,
    ),
)
