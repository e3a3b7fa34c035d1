"""Example calls of gather, scatter and embedding."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_spec.descriptors.scatter import ScatterDesc
from pallas_spec.kernels.indexing import embedding, gather, scatter
from pallas_spec.kernels.indexing.ops import zipf_ids
from pallas_spec.workload import Suite, Workload, normal


def _table_and_ids(shape: Sequence[int], dtype: Any, skewed: bool) -> tuple[Array, Array]:
    (rows, width, count), rng = shape, np.random.default_rng(0)
    ids = zipf_ids(rng, rows, count) if skewed else rng.integers(0, rows, count)
    return normal(0, (rows, width), dtype), jnp.asarray(ids, jnp.int32)


def _rows(table: Array, ids: Array) -> ScatterDesc:
    return ScatterDesc(table, ids, table.shape[1], stride=table.shape[1])


def _fields(shape: Sequence[int], dtype: Any, skewed: bool, rows_moved: int, label: str = "") -> Any:
    """Returns a workload's name, operands and bytes."""
    name = f"{label}{'x'.join(map(str, shape))}-{'zipf' if skewed else 'uniform'}-{jnp.dtype(dtype).name}"
    args = functools.partial(_table_and_ids, shape, dtype, skewed)
    return {"name": name, "args": args, "bytes": rows_moved * shape[1] * jnp.dtype(dtype).itemsize}


def _gather(
    *shape: int, dtype: Any = jnp.bfloat16, skewed: bool = False, grad: tuple[int, ...] = ()
) -> Workload:
    return Workload(
        **_fields(shape, dtype, skewed, 2 * shape[2]),
        fn=lambda table, ids: gather(_rows(table, ids)),
        grad=grad,
        peers={"jnp.take": lambda table, ids: jnp.take(table, ids, axis=0)},
        target="90% of copy",
    )


def _scatter(
    *shape: int, dtype: Any = jnp.bfloat16, mode: str = "add", grad: tuple[int, ...] = ()
) -> Workload:
    def plain(table: Array, ids: Array, values: Array) -> Array:
        return table.astype(jnp.float32).at[ids].add(values.astype(jnp.float32)).astype(table.dtype)

    args = lambda: (*_table_and_ids(shape, dtype, True), normal(1, (shape[2], shape[1]), dtype))
    return Workload(
        **_fields(shape, dtype, True, 2 * shape[2], f"{mode}-") | {"args": args},
        fn=lambda table, ids, values: scatter(_rows(table, ids), values, mode),
        grad=grad,
        donate=() if grad else (0,),
        peers={"jnp.at.add": plain} if mode == "add" else {},
    )


def _embedding(*shape: int, dtype: Any = jnp.bfloat16, skewed: bool = True) -> Workload:
    fields = _fields(shape, dtype, skewed, 3 * shape[2] + shape[0])  # The gradient fills the whole table.
    target = "The gradient at 2x XLA, and as fast on skewed ids as on uniform ones"
    return Workload(**fields, fn=embedding, grad=(0,), target=target)


_LLAMA, _NARROW, _SMOL = (128256, 4096, 32768), (2**20, 128, 2**20), (49152, 576, 32767)
_suite = functools.partial(Suite, dims="ROWSxWIDTHxIDS", example=_LLAMA)

SUITES = (
    _suite(
        name="gather",
        build=_gather,
        small=[_gather(9, 1152, 5, grad=(0,)), _gather(7, 131, 3, dtype=jnp.float32)],
        board=[_gather(*_LLAMA, skewed=True), _gather(*_LLAMA), _gather(*_NARROW)],
    ),
    _suite(
        name="scatter",
        build=_scatter,
        small=[
            _scatter(6, 128, 9, mode="set", grad=(0, 2)),
            _scatter(6, 192, 9, dtype=jnp.float16, grad=(0, 2)),
        ],
        board=[_scatter(*_LLAMA, mode="set"), _scatter(*_LLAMA)],
    ),
    _suite(
        name="embedding",
        build=_embedding,
        small=[_embedding(20, 128, 70)],
        board=[
            _embedding(*_LLAMA),
            _embedding(*_LLAMA, skewed=False),
            _embedding(*_NARROW),
            _embedding(*_SMOL),
        ],
    ),
)
