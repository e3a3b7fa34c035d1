"""`gather`, `scatter` and `embedding`: the public functions and their checks."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_spec.descriptors.scatter import ScatterDesc, as_array
from pallas_spec.descriptors.view import Operand, view
from pallas_spec.dispatch.entry import entry
from pallas_spec.dtypes import cast, require_floats, require_integers
from pallas_spec.kernels.indexing.ops import embedding_op, gather_op, scatter_op
from pallas_spec.notes import reshaped
from pallas_spec.sizes import index_arithmetic


@entry("fill", "deterministic", "out_sharding", "config")
def gather(
    desc: ScatterDesc,
    fill: float = 0,
    *,
    deterministic: bool = False,
    out_sharding: Any = None,
    config: Mapping[str, Any] | None = None,
) -> Array:
    """Reads each lane's chunk: [*lanes, chunk_size].

    A chunk that does not lie wholly inside the array reads NaN, or the minimum for integers.

    Args:
      desc: The lanes.
      fill: What masked lanes read.
      deterministic: Sum the gradient in a fixed order on every backend. The kernel always does.
      out_sharding: The result's, on explicit mesh axes.
      config: Values for the kernel's config, in place of the tuned ones.
    """
    _require_desc("gather", desc)
    _require_representable(fill, desc.dtype)
    with _on_base(desc) as base:
        options = {"chunk": base.chunk_size, "stride": base.stride, "deterministic": bool(deterministic)}
        lookup = gather_op.placed(desc.shape, out_sharding)
        return lookup(base.x, base.offsets, base.mask, fill=fill, config=config, **options)


@entry("mode", "deterministic", "config")
def scatter(
    desc: ScatterDesc,
    values: Operand,
    mode: str = "set",
    *,
    deterministic: bool = False,
    config: Mapping[str, Any] | None = None,
) -> Array:
    """Writes each lane's chunk, and returns the updated array: for a view, its whole base.

    It works in place where the array is donated. A masked lane writes nothing, and nor does one whose
    chunk does not lie wholly inside the array.

    Args:
      desc: The lanes.
      values: [*lanes, chunk_size], in the array's dtype. Floats are cast to it.
      mode: With "set", the last lane that covers an element wins it. With "add", all are summed in
        float32 and rounded once.
      deterministic: Sum in a fixed order on every backend. The kernel always does.
      config: Values for the kernel's config, in place of the tuned ones.
    """
    _require_desc("scatter", desc)
    values = view(values)
    if mode not in ("set", "add"):
        raise ValueError(f'scatter: `mode` is "set" or "add", but got {mode!r}.')
    if values.shape != desc.shape:
        raise ValueError(
            f"scatter: `values` must have shape [*lanes, chunk_size] = {desc.shape}, but got {values.shape}. "
            f"Reshape or broadcast it."
        )
    if all(jnp.issubdtype(x.dtype, jnp.floating) for x in (values, desc)):
        values = cast(values, desc.dtype)
    if values.dtype != desc.dtype:
        raise TypeError(
            f"scatter: `values` must have the array's dtype {desc.dtype}, but got {values.dtype}. "
            f"Cast it with astype."
        )
    if mode == "add" and desc.dtype == jnp.bool_:
        raise TypeError('scatter: mode "add" needs numbers, but got bool. Cast the array and the values.')
    with _on_base(desc) as base:
        options = {"mode": mode, "stride": base.stride, "deterministic": bool(deterministic)}
        values = reshaped(values, base.shape)
        return scatter_op(base.x, base.offsets, base.mask, values, config=config, **options)


def embedding(
    table: Operand,
    ids: Any,
    *,
    deterministic: bool = False,
    out_sharding: Any = None,
    config: Mapping[str, Any] | None = None,
) -> Array:
    """Looks up rows: [*ids.shape, width]. The gradient is summed in float32 and rounded once.

    Args:
      table: [vocabulary, width]. Either dimension may be sharded.
      ids: Integers of any shape. One that is negative or too large gives NaN, and no gradient.
      deterministic: Sum the gradient in a fixed order on every backend. The kernel always does.
      out_sharding: The result's, on explicit mesh axes.
      config: Values for the forward kernel's config, in place of the tuned ones.
    """
    return _embedding(
        table, as_array(ids), deterministic=deterministic, out_sharding=out_sharding, config=config
    )


@entry("deterministic", "out_sharding", "config")
def _embedding(table: Operand, ids: Array, *, deterministic: bool, out_sharding: Any, config: Any) -> Array:
    require_floats("embedding", table=table)
    require_integers("embedding", ids=ids)
    if table.ndim != 2:
        raise ValueError(
            f"embedding: `table` must be [vocabulary, width], but got shape {table.shape}. "
            f"Merge further dimensions into the width."
        )
    lookup = embedding_op.placed((*ids.shape, table.shape[1]), out_sharding)
    return lookup(table, ids, None, deterministic=bool(deterministic), config=config)


@contextlib.contextmanager
def _on_base(desc: ScatterDesc) -> Iterator[ScatterDesc]:
    """Yields `desc.on_base()`, in a context where its offsets may have 64 bits."""
    with index_arithmetic(0 if view(desc.x).is_whole else view(desc.x).base.size):
        yield desc.on_base()


def _require_desc(name: str, desc: Any) -> None:
    if not isinstance(desc, ScatterDesc):
        raise TypeError(
            f"{name} takes a ScatterDesc, but got {type(desc).__name__}. "
            f"Build one with ps.ScatterDesc(x, offsets, chunk_size)."
        )


def _require_representable(fill: Any, dtype: np.dtype) -> None:
    if not isinstance(fill, int | float | complex):
        raise TypeError(f"gather: `fill` must be one number, but got {fill!r}. For more, use jnp.where.")
    if jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype)
        if isinstance(fill, complex) or not (limits.min <= fill <= limits.max and fill == math.floor(fill)):
            raise ValueError(f"gather: `fill` must be a value of {dtype}, but got {fill}. Pass an integer.")
