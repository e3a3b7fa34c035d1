"""`append_pages`: the public function, and from its arguments to those of its op."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from pallas_spec import settings
from pallas_spec.descriptors.slicing import BaseSlice
from pallas_spec.descriptors.view import Operand, View, is_view, keeping_sharding, materialize, view
from pallas_spec.dispatch.deferred import deferred
from pallas_spec.dispatch.entry import entry
from pallas_spec.dispatch.partitioning import replicated
from pallas_spec.dispatch.sharding import is_split, mesh_of, mesh_with, sharded_like, unsplit
from pallas_spec.dtypes import cast, wide
from pallas_spec.kernels.flash.split_kv import causal_bounds
from pallas_spec.kernels.paged.arguments import (
    Cached,
    Pages,
    Sequences,
    checked_pages,
    checked_tokens,
)
from pallas_spec.kernels.paged.flat import Tokens
from pallas_spec.kernels.paged.ops import append_op
from pallas_spec.kernels.paged.reference import Placement, narrowed_to
from pallas_spec.quantization import quantize
from pallas_spec.sizes import is_symbolic

type Shared = tuple[bool, bool]  # Whether keys and values lie in one array, and whether their scales do.


def append_pages(
    key_pages: Cached,
    value_pages: Cached | None,
    key: Operand,
    value: Operand | None,
    page_table: Any,
    lengths: Any,
    *,
    query_lengths: Any = None,
    query_starts: Any = None,
    config: Mapping[str, Any] | None = None,
) -> tuple[Any, Any]:
    """Writes each sequence's last tokens into the cache, in place where the pages are donated.

    It takes the same table and lengths as the `paged_attention` call that follows it. A token whose length
    or table entry is out of range is not written, and that call gives NaN for it.

    Args:
      key_pages: [pages, page_size, K, H]. It may be a view, such as one layer of a stacked cache.
        Float8 and `Quantized` pages take floats, and saturate.
      value_pages: [pages, page_size, K, V]. For a latent cache, None, as `value` and the second result are.
      key: [B, K, H], or [B, T, K, H] for several tokens of each sequence.
      value: [B, K, V] or [B, T, K, V].
      page_table: Integers [B, max_pages].
      lengths: Integers [B]. The length of each sequence with the new tokens.
      query_lengths: Integers [B]. The number of valid tokens in each sequence. The rest are not written.
      query_starts: Integers [B + 1], for a flat batch, whose `key` and `value` are [tokens, K, _].
      config: Values for the kernel's config, in place of the tuned ones.

    Returns:
      The updated key pages and value pages. For a view that is its whole base. For two parts of one base,
      both results are that base, with both updates.
    """
    sequences = Sequences.of("append_pages", page_table, lengths, query_lengths, query_starts, key)
    if (value_pages is None) != (value is None):
        raise ValueError(
            "append_pages: for a latent cache, `value_pages` and `value` are both None, but got one."
        )
    shared = (False, False) if value_pages is None else shared_bases(key_pages, value_pages)
    return append((key_pages, value_pages), key, value, sequences, shared=shared, config=config)


@entry("shared", "config")
def append(
    pages: tuple[Cached, Any], key: Operand, value: Any, sequences: Sequences, *, shared: Shared, config: Any
) -> tuple[Any, Any]:
    """Is `append_pages`, once it is known which of the pages' arrays are one."""
    name, caches = "append_pages", [x for x in pages if x is not None]
    both = checked_pages(name, caches[0], caches[-1])
    tokens = checked_new_tokens(
        name, both, key, key if value is None else value, sequences.starts is not None
    )
    page_size = both[0].values.shape[1]
    sequences = sequences.checked(name, tokens[0].shape[0], page_size)
    if sequences.starts is None:
        sequences = Sequences(*_needed_entries(sequences[:3], tokens[0].shape[1], page_size))
    else:  # Each token is a sequence of one page.
        position, page = token_slots(sequences, tokens[0].shape[:1], page_size)
        sequences = Sequences(page[:, None], position % page_size + 1, None)
        tokens = [x[:, None] for x in tokens]

    # Of the keys and of the values: the base of the pages, and that of their scales.
    bases: list[list[Any]] = [[], []]
    for side, (cache, new) in enumerate(zip(both, tokens[: len(caches)])):
        for i, (old, written) in enumerate(zip(cache, _stored(cache, new))):
            if side and shared[i] and old:
                old = dataclasses.replace(old, base=bases[0][i])
            bases[side].append(
                old and (old.base if written is None else _append(old, written, sequences, config))
            )
            if side and shared[i]:
                bases[0][i] = bases[1][i]
    return like_pages(pages[0], *bases[0]), None if value is None else like_pages(pages[1], *bases[1])


def like_pages(pages: Cached, values: Array, scale: Array | None) -> Any:
    """Returns updated bases in the form in which the pages were given."""
    given = view(pages)
    return (
        jax.tree.unflatten(jax.tree.structure(given, is_view), (values, scale))
        if scale is not None
        else values
    )


def checked_new_tokens(
    name: str, pages: Sequence[Pages], key: Operand, value: Operand, flat: bool
) -> list[View]:
    tokens = []
    for what, x, cache in zip(("key", "value"), (key, value), pages):
        are_floats = all(jnp.issubdtype(view(y).dtype, jnp.floating) for y in (x, cache.values))
        if cache.narrow and view(x).dtype == cache.values.dtype and cache.scale is None:
            x = cast(x, jnp.float32)
        elif are_floats and not cache.narrow:
            x = cast(x, cache.values.dtype)
        elif cache.values.dtype == jnp.int8 != view(x).dtype and not cache.narrow:
            raise TypeError(
                f"{name}: int8 pages need scales to take `{what}`. Pass ps.Quantized(pages, scale)."
            )
        tokens.append(checked_tokens(name, what, x, cache, flat))
    if tokens[0].shape[:-1] != tokens[1].shape[:-1] or tokens[0].shape[-2] != pages[0].values.shape[2]:
        raise ValueError(
            f"{name}: key and value need the same tokens and the pages' {pages[0].values.shape[2]} heads, "
            f"but got shapes {key.shape} and {value.shape}. Pass them before any repeat for grouped heads."
        )
    return tokens


def has_fixed_scales(pages: Pages) -> bool:
    return pages.scale is None or pages.scale.shape[:2] == (1, 1)


def _shares_scales(pages: Pages) -> bool:
    """Whether a block of the bases is larger than one of the views."""
    values, scale = pages.values, pages.scale
    if scale is None or values.base.ndim != scale.base.ndim:
        return False
    return values.base.size * scale.size != values.size * scale.base.size


def _stored(pages: Pages, new: View) -> tuple[View, View | None]:
    """Returns new tokens as the cache holds them, and their scales if each slot has its own."""
    values, scale = pages
    if not pages.narrow:
        return new, None
    if scale is None or has_fixed_scales(pages):
        return view(narrowed_to(values.dtype, new.materialize(), materialize(scale))), None
    if scale.shape[:2] != values.shape[:2] or scale.dtype == jnp.float16:
        raise ValueError(
            f"append_pages: scales are fixed, [1, 1, _, 1], or float32 or bfloat16 with one for each slot, "
            f"[{values.shape[0]}, {values.shape[1]}, _, 1], but got {scale.dtype}{list(scale.shape)}. Any "
            f"other would have to change under tokens that are stored."
        )
    if _shares_scales(pages):
        raise ValueError(
            f"append_pages: a slot's scale is written with it, but scales {list(scale.base.shape)} for "
            f"{list(values.base.shape)} also serve what lies outside the pages {list(values.shape)}. Give "
            f"each layer, and keys and values, scales of their own. For a latent cache, pass None as values."
        )
    x, most = new.materialize().astype(wide(new.dtype)), float(jnp.finfo(jnp.bfloat16).max) / 2
    found = quantize(
        x.clip(-most, most).astype(scale.dtype), values.dtype, (1, 1, x.shape[2] // scale.shape[2], None)
    )
    return view(found.values), view(found.scale)


def token_slots(sequences: Sequences, tokens: tuple[int, ...], page_size: int) -> tuple[Array, Array]:
    """Returns each new token's position, [B, T] or flat, and its page, or -1 if it is not written."""
    table, lengths, counts, starts = unsplit(sequences)  # Any token may belong to any sequence.
    capacity = table.shape[1] * page_size
    if not table.size * page_size:
        return jnp.zeros(tokens, jnp.int32), jnp.full(tokens, -1, jnp.int32)
    if starts is None:
        bounds = causal_bounds(lengths, counts, None, max_queries=tokens[1], capacity=capacity)[0]
        sequence, token = (lax.broadcasted_iota(jnp.int32, tokens, d) for d in (0, 1))
        position, live = bounds.highest[:, None] + token, token < bounds.queries[:, None]
    else:
        sequence, position, live = Tokens.of(starts, lengths, tokens[0], capacity)[3:6]
    page = table.at[sequence, jnp.maximum(position, 0) // page_size].get(mode="clip")
    return position, jnp.where(live & (position >= 0), page, -1)


def _needed_entries(sequences: Any, tokens: int, page_size: int) -> Any:
    """On a mesh, every device writes every sequence. It gets only the table entries of the new tokens."""
    table = sequences[0]
    if is_symbolic(tokens, *table.shape) or not table.size * page_size:
        return sequences
    needed = pl.cdiv(tokens - 1, page_size) + 1
    if not 0 < needed < table.shape[1]:
        return sequences

    def first_column(lengths: Array, counts: Array | None) -> Array:
        return jnp.maximum(lengths - (tokens if counts is None else counts), 0)[:, None] // page_size

    def through(gather: Callable[[Any], Any], table: Array, lengths: Array, counts: Any) -> Any:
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


def writable_slice(pages: View) -> BaseSlice:
    if (part := pages.base_slice) is None or any(a is None and n > 1 for a, n in zip(part.axes, pages.shape)):
        raise ValueError(
            f"append_pages: the pages must be a slice or a transpose of an array, but got {pages}. "
            f"Call materialize() on them."
        )
    return part


def _append(pages: View, new: View, sequences: Sequences, config: Any) -> Array:
    """Returns the base of `pages`, with the new tokens written."""
    if pages.size == 0 or new.size == 0:
        return pages.base
    part = writable_slice(pages)
    head_axis = part.axes[2]
    whole_heads = head_axis is not None and part.storage[head_axis] == pages.shape[2]
    written = append_op(
        keeping_sharding(pages.base, part.storage),
        jnp.stack([idx.index for idx in pages.traced]) if pages.traced else None,
        new,
        *sequences[:3],
        placement=Placement(part, pages.shape[0], pages.shape[1], tuple(p.extent for p in pages.traced)),
        head_axis=head_axis if whole_heads else None,
        config=config,
    )
    return sharded_like(keeping_sharding(written, pages.base.shape), pages.base)


def shared_bases(key_pages: Cached, value_pages: Cached) -> Shared:
    k, v = Pages.of(key_pages), Pages.of(value_pages)
    of_scales = k.scale and v.scale and not has_fixed_scales(k) and _parts_of_one_cache(k.scale, v.scale)
    return _parts_of_one_cache(k.values, v.values), bool(of_scales)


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
    return k.offset != v.offset or k.shape != v.shape
