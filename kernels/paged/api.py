"""`paged_attention` and `append_pages`: the public functions and their checks."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from pallas_spec import settings
from pallas_spec.descriptors.scatter import as_array
from pallas_spec.descriptors.view import Operand, View, keeping_sharding, view
from pallas_spec.dispatch.deferred import deferred
from pallas_spec.dispatch.entry import entry
from pallas_spec.dispatch.partitioning import replicated
from pallas_spec.dispatch.sharding import is_split, mesh_of, mesh_with, sharded_like
from pallas_spec.dtypes import cast, require_floats, require_integers
from pallas_spec.kernels.flash.api import logit_options, require_shape
from pallas_spec.kernels.paged.ops import append_op, paged_attention_op
from pallas_spec.kernels.paged.reference import Placement
from pallas_spec.sizes import INT32_MAX, is_symbolic, narrowed

_FAR = 2**30  # Past any sequence.

type Pages = tuple[Operand, Operand]  # Of keys and of values.
type Sequences = tuple[Array, Array, Array | None]  # The page table, the lengths and the query lengths.


def paged_attention(
    query: Operand,
    key_pages: Operand,
    value_pages: Operand,
    page_table: Any,
    lengths: Any,
    *,
    scale: float | None = None,
    query_lengths: Any = None,
    local_window_size: Any = None,
    soft_cap: float | None = None,
    sinks: Operand | None = None,
    return_residual: bool = False,
    config: Mapping[str, Any] | None = None,
) -> Any:
    """Causal attention of each sequence's last tokens to its keys and values in a paged KV cache.

    Slots and table entries past a length, or before a window, may hold anything. A query that sees no key
    gives zeros. One that sees a page that does not exist gives NaN, as do all of a sequence whose length,
    query length or traced window is out of range.

    Args:
      query: [B, N, H], or [B, T, N, H] for several tokens of each sequence.
      key_pages: [pages, page_size, K, H], where K divides N (GQA).
      value_pages: [pages, page_size, K, V].
      page_table: Integers [B, max_pages]. Token j is in page `page_table[b, j // page_size]`.
      lengths: Integers [B]. The cached tokens of each sequence, the queries' own included.
      scale: Multiplies the scores. The default is 1 / sqrt(H).
      query_lengths: Integers [B]. The number of valid queries in each sequence. The rest are padding.
      local_window_size: How many keys before its own a query sees. Of a pair, as `attention` takes it,
        the second number has no effect.
      soft_cap: Turns each scaled score x into `soft_cap * tanh(x / soft_cap)`.
      sinks: [N]. One more logit for each head, whose share of the softmax is dropped.
      return_residual: Also return the float32 logsumexp, [B, N] or [B, T, N].
      config: Values for the kernel's config, in place of the tuned ones.

    Returns:
      [B, N, V] or [B, T, N, V] in the query's dtype, and the logsumexp if it is asked for.
    """
    sequences, window = _sequences(page_table, lengths, query_lengths), _keys_before(local_window_size)
    options: Any = {"sinks": sinks, "scale": scale, "soft_cap": soft_cap, "config": config}
    out, lse = _paged_attention(query, (key_pages, value_pages), sequences, window, **options)
    return (out, lse) if return_residual else out


@entry("scale", "soft_cap", "config")
def _paged_attention(
    query: Operand, pages: Pages, sequences: Sequences, window: Any, sinks: Any, *, config: Any, **logits: Any
) -> tuple[Array, Array]:
    name = "paged_attention"
    require_floats(name, query=query, key_pages=pages[0], value_pages=pages[1])
    k, v = _pages(name, *pages)
    q = _tokens(name, "query", query, k)
    _require_dtype(name, "value_pages", v, k)
    sequences = _as_int32(name, q.shape[0], k.shape[1], sequences)
    window = None if window is None else _int32(name, "local_window_size", window, ()).clip(-1, _FAR)[None]
    options = logit_options(name, q, k, sinks=sinks, **logits)
    out, lse = paged_attention_op(q, k, v, *sequences, window, sinks, **options, config=config)
    return (out, lse) if query.ndim == 4 else (out[:, 0], lse[:, 0])


def append_pages(
    key_pages: Operand,
    value_pages: Operand,
    key: Operand,
    value: Operand,
    page_table: Any,
    lengths: Any,
    *,
    query_lengths: Any = None,
    config: Mapping[str, Any] | None = None,
) -> tuple[Array, Array]:
    """Writes each sequence's last tokens into the cache, in place where the pages are donated.

    It takes the same table and lengths as the `paged_attention` call that follows it. A token whose length
    or table entry is out of range is not written, and that call gives NaN for it.

    Args:
      key_pages: [pages, page_size, K, H]. It may be a view, such as one layer of a stacked cache.
      value_pages: [pages, page_size, K, V].
      key: [B, K, H], or [B, T, K, H] for several tokens of each sequence.
      value: [B, K, V] or [B, T, K, V].
      page_table: Integers [B, max_pages].
      lengths: Integers [B]. The length of each sequence with the new tokens.
      query_lengths: Integers [B]. The number of valid tokens in each sequence. The rest are not written.
      config: Values for the kernel's config, in place of the tuned ones.

    Returns:
      The updated key pages and value pages. For a view that is its whole base. For two parts of one base,
      both results are that base, with both updates.
    """
    sequences = _sequences(page_table, lengths, query_lengths)
    shared = _parts_of_one_cache(view(key_pages), view(value_pages))
    return _append_pages((key_pages, value_pages), key, value, sequences, shared=shared, config=config)


@entry("shared", "config")
def _append_pages(
    pages: Pages, key: Operand, value: Operand, sequences: Sequences, *, shared: bool, config: Any
) -> tuple[Array, Array]:
    name = "append_pages"
    k, v = _pages(name, *pages)
    if all(jnp.issubdtype(x.dtype, jnp.floating) for x in (k, v, key, value)):
        key, value = cast(key, k.dtype), cast(value, v.dtype)
    new_k, new_v = _tokens(name, "key", key, k), _tokens(name, "value", value, v)
    if new_k.shape[:3] != new_v.shape[:3] or new_k.shape[2] != k.shape[2]:
        raise ValueError(
            f"{name}: key and value need the same tokens and the pages' {k.shape[2]} heads, but got shapes "
            f"{key.shape} and {value.shape}. Pass them before any repeat for grouped heads."
        )
    sequences = _as_int32(name, new_k.shape[0], k.shape[1], sequences)
    sequences = _needed_entries(sequences, new_k.shape[1], k.shape[1])
    keys = _append(k, new_k, sequences, config)
    values = _append(dataclasses.replace(v, base=keys) if shared else v, new_v, sequences, config)
    return values if shared else keys, values


def _needed_entries(sequences: Sequences, tokens: int, page_size: int) -> Sequences:
    """On a mesh, every device writes every sequence. It gets only the table entries of the new tokens."""
    table = sequences[0]
    if is_symbolic(tokens, *table.shape) or not table.size * page_size:
        return sequences
    needed = pl.cdiv(tokens - 1, page_size) + 1
    if not 0 < needed < table.shape[1]:
        return sequences

    def first_column(lengths: Array, counts: Array | None) -> Array:
        return jnp.maximum(lengths - (tokens if counts is None else counts), 0)[:, None] // page_size

    def through(
        gather: Callable[[Sequences], Sequences], table: Array, lengths: Array, counts: Any
    ) -> Sequences:
        entries = jnp.take_along_axis(
            table, first_column(lengths, counts) + jnp.arange(needed), 1, mode="clip"
        )
        entries, lengths, counts = gather((entries, lengths, counts))
        columns = jnp.arange(table.shape[1]) - first_column(lengths, counts)
        return jnp.take_along_axis(entries, jnp.maximum(columns, 0), 1, mode="clip"), lengths, counts

    on = lambda *batch: NamedSharding(mesh_of([table]), PartitionSpec(*batch))
    if mesh_with(AxisType.Auto, [table]):
        return through(lambda arrays: lax.with_sharding_constraint(arrays, on()), *sequences)
    if is_split([view(table)]):
        alike = jax.sharding.reshard(sequences, on(jax.typeof(table).sharding.spec[0]))
        return through(lambda arrays: jax.sharding.reshard(arrays, on()), *alike)
    if mesh_of([table]):
        return sequences
    now = settings.current()

    def on_devices(devices: int | None, *sequences: Any) -> Any:  # A mesh that only `in_shardings=` names.
        return through(lambda arrays: replicated(arrays, devices, now), *sequences) if devices else sequences

    return deferred(lambda *sequences: sequences, sequences, spread=lambda *_: on_devices)


def _append(pages: View, new: View, sequences: Sequences, config: Any) -> Array:
    """Returns the base of `pages`, with the new tokens written."""
    if pages.size == 0 or new.size == 0:
        return pages.base
    if (part := pages.base_slice) is None or any(a is None and n > 1 for a, n in zip(part.axes, pages.shape)):
        raise ValueError(
            f"append_pages: the pages must be a slice or a transpose of an array, but got {pages}. "
            f"Call materialize() on them."
        )
    head_axis = part.axes[2]
    whole_heads = head_axis is not None and part.storage[head_axis] == pages.shape[2]
    written = append_op(
        keeping_sharding(pages.base, part.storage),
        jnp.stack([idx.index for idx in pages.traced]) if pages.traced else None,
        new,
        *sequences,
        placement=Placement(part, pages.shape[0], pages.shape[1], tuple(p.extent for p in pages.traced)),
        head_axis=head_axis if whole_heads else None,
        config=config,
    )
    return sharded_like(keeping_sharding(written, pages.base.shape), pages.base)


def _keys_before(window: Any) -> Array | None:
    """Returns the left side of a window."""
    if (isinstance(window, Sequence) or np.ndim(window) == 1) and len(window) == 2:
        window = window[0]
    if isinstance(window, int | np.integer) and window < 0:
        raise ValueError(
            f"paged_attention: `local_window_size` must be at least 0, but got {window}. "
            f"For no window, pass None."
        )
    return None if window is None else as_array(min(window, _FAR) if type(window) is int else window)


def _parts_of_one_cache(k: View, v: View) -> bool:
    """Whether these are different parts of one array. The same part is two caches that start alike."""
    if k.base is not v.base:
        alike = jax.typeof(k.base) == jax.typeof(v.base) and k.is_static and v.is_static
        passed = k.passed or v.passed
        may_differ = k.offset != v.offset or (passed and (k.traced or v.traced))
        if alike and may_differ and (passed or isinstance(k.base, jax.core.Tracer)):
            raise ValueError(
                f"append_pages: {k} and {v} look like parts of one cache, but each has its own copy of it, "
                f"which would get one of the two updates. That happens to views that are passed into a jit, "
                f"scan or shard_map. Pass the cache and any traced index, and make the views inside."
            )
        return False
    if k.offset == v.offset and k.traced != v.traced:
        raise ValueError(
            f"append_pages: keys and values in one array must differ in a static index, but {k} and {v} "
            f"differ only in traced ones. Index them as view[layer, 0] and view[layer, 1], or give each "
            f"its own array."
        )
    return k.offset != v.offset


def _sequences(table: Any, lengths: Any, counts: Any) -> Sequences:
    return as_array(table), as_array(lengths), None if counts is None else as_array(counts)


def _pages(name: str, key_pages: Operand, value_pages: Operand) -> tuple[View, View]:
    k, v = view(key_pages), view(value_pages)
    if k.ndim != 4 or v.ndim != 4 or k.shape[:3] != v.shape[:3]:
        raise ValueError(
            f"{name}: the pages must be [pages, page_size, K, H] and [pages, page_size, K, V], but got "
            f"{k.shape} and {v.shape}. Pass a heads-first cache as ps.view(x).transpose(1, 2, 0, 3)."
        )
    _require_few_tokens(name, "the pages", k.shape[0] * k.shape[1], INT32_MAX)
    return k, v


def _require_few_tokens(name: str, what: str, tokens: Any, limit: int) -> None:
    if isinstance(tokens, int) and tokens > limit:
        raise ValueError(
            f"{name}: positions are int32, so {what} may hold {limit} tokens, but got room for {tokens}. "
            f"Split the cache."
        )


def _tokens(name: str, what: str, x: Operand, pages: View) -> View:
    """Returns `x` as [B, T, heads, size], where it may lack T."""
    x = view(x)
    _require_dtype(name, what, x, pages)
    if x.ndim not in (3, 4) or x.shape[-1] != pages.shape[3]:
        raise ValueError(
            f"{name}: `{what}` must be [batch, heads, {pages.shape[3]}] or [batch, tokens, heads, "
            f"{pages.shape[3]}] for pages of shape {pages.shape}, but got {x.shape}. Reshape it."
        )
    return x if x.ndim == 4 else x[:, None]


def _require_dtype(name: str, what: str, x: View, pages: View) -> None:
    if x.dtype != pages.dtype:
        raise TypeError(
            f"{name}: `{what}` must have the pages' dtype {pages.dtype}, but got {x.dtype}. "
            f"Cast it with astype."
        )


def _as_int32(name: str, batch: int, page_size: int, sequences: Sequences) -> Sequences:
    table, lengths, counts = sequences
    if table.ndim != 2 or table.shape[0] != batch:
        raise ValueError(
            f"{name}: `page_table` must be [{batch}, max_pages], but got shape {table.shape}. "
            f"Give each sequence a row, padded with anything."
        )
    _require_few_tokens(name, "a row of `page_table`", table.shape[1] * page_size, _FAR - 1)
    return (
        _int32(name, "page_table", table, table.shape),
        _int32(name, "lengths", lengths, (batch,)),
        None if counts is None else _int32(name, "query_lengths", counts, (batch,)),
    )


def _int32(name: str, what: str, x: Array, shape: tuple[int, ...]) -> Array:
    """Checks integers and casts them to int32, saturating."""
    require_integers(name, **{what: x})
    require_shape(name, what, x, shape)
    return narrowed(x)
