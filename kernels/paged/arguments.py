"""The checks of the arguments that the functions on a paged KV cache share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_spec.descriptors.quantized import FLOAT8, Quantized
from pallas_spec.descriptors.scatter import as_array
from pallas_spec.descriptors.view import Operand, View, map_present, materialize, view
from pallas_spec.dtypes import FLOATS, require_floats, require_integers
from pallas_spec.kernels.flash.api import require_shape
from pallas_spec.sizes import INT32_MAX, is_symbolic, narrowed

FAR = 2**30  # Past any sequence.

type Cached = Operand | Quantized


class Sequences(NamedTuple):
    table: Array
    lengths: Array
    counts: Array | None
    starts: Array | None = None  # Of a flat batch.

    @classmethod
    def of(
        cls, name: str, table: Any, lengths: Any, counts: Any, starts: Any, tokens: Operand
    ) -> "Sequences":
        """Converts a caller's arguments. Starts that are on the host are checked at once."""
        if starts is not None and counts is not None:
            raise ValueError(
                f"{name}: `query_lengths` is for a padded batch and `query_starts` for a flat one, but got "
                f"both. Leave one out."
            )
        on_host = not any(isinstance(x, jax.Array | jax.ShapeDtypeStruct) for x in jax.tree.leaves(starts))
        if starts is not None and on_host and np.ndim(known := np.asarray(materialize(starts))) == 1:
            edges = [0, *known.tolist(), *(n for n in np.shape(tokens)[:1] if not is_symbolic(n))]
            if edges != sorted(edges):
                raise ValueError(
                    f"{name}: `query_starts` must rise from 0 to at most the {np.shape(tokens)[0]} tokens, "
                    f"but got {known}. Pass 0 and then the cumulative sums of the sequences' new tokens."
                )
        return cls(as_array(table), as_array(lengths), *map_present(as_array, (counts, starts)))

    def checked(self, name: str, batch: int, page_size: int) -> "Sequences":
        """Casts all to int32. A flat batch has as many sequences as its table has rows."""
        table, flat = self.table, self.starts is not None
        if table.ndim != 2 or not (flat or table.shape[0] == batch):
            raise ValueError(
                f"{name}: `page_table` must be [{'batch' if flat else batch}, max_pages], but got shape "
                f"{table.shape}. Give each sequence a row, padded with anything."
            )
        _require_few_tokens(name, "a row of `page_table`", table.shape[1] * page_size, FAR - 1)
        batch, names = table.shape[0], ("page_table", "lengths", "query_lengths", "query_starts")
        shapes = table.shape, (batch,), (batch,), (batch + 1,)
        checked: Any = map_present(lambda x, what, shape: as_int32(name, what, x, shape), self, names, shapes)
        return Sequences(*checked)


class Pages(NamedTuple):
    """Keys or values [pages, page_size, K, _], and their scales if they have any."""

    values: View
    scale: View | None

    @classmethod
    def of(cls, x: Cached) -> "Pages":
        x = view(x)
        return cls(x.values, x.scale) if isinstance(x, Quantized) else cls(x, None)

    @property
    def narrow(self) -> bool:
        return self.scale is not None or self.values.dtype in FLOAT8


def is_latent(key_pages: Cached, value_pages: Cached) -> bool:
    """Whether the values are a view of the keys' first columns."""
    keys, values = Pages.of(key_pages), Pages.of(value_pages)
    start = lambda x: x and (id(x.base), x.strides, x.offset, x.traced, x.shape[:3])
    k, v = keys.values.shape[3:], values.values.shape[3:]
    return [*map(start, keys)] == [*map(start, values)] and not is_symbolic(*k, *v) and v < k


def checked_pages(name: str, key_pages: Cached, value_pages: Cached) -> tuple[Pages, Pages]:
    both = Pages.of(key_pages), Pages.of(value_pages)
    k, v = (x.values for x in both)
    if k.ndim != 4 or v.ndim != 4 or k.shape[:3] != v.shape[:3]:
        raise ValueError(
            f"{name}: the pages must be [pages, page_size, K, H] and [pages, page_size, K, V], but got "
            f"{k.shape} and {v.shape}. Pass a heads-first cache as ps.view(x).transpose(1, 2, 0, 3)."
        )
    _require_few_tokens(name, "the pages", k.shape[0] * k.shape[1], INT32_MAX)
    for values, scale in both:
        if jnp.issubdtype(values.dtype, jnp.floating) and values.dtype not in (*FLOATS, *FLOAT8):
            raise TypeError(
                f"{name}: a float8 cache is float8_e4m3fn or float8_e5m2, but got {values.dtype}. Cast it."
            )
        if scale is not None and (scale.shape[3] != 1 or values.dtype == jnp.int4):
            raise ValueError(
                f"{name}: a quantized cache holds float8 or int8, with one scale for all of a head's "
                f"elements, but got {values.dtype}{list(values.shape)} with scales {list(scale.shape)}. Give "
                f"those a last extent of 1."
            )
    return both


def _require_few_tokens(name: str, what: str, tokens: Any, limit: int) -> None:
    if isinstance(tokens, int) and tokens > limit:
        raise ValueError(
            f"{name}: positions are int32, so {what} may hold {limit} tokens, but got room for {tokens}. "
            f"Split the cache."
        )


def checked_tokens(name: str, what: str, x: Operand, pages: Pages, flat: bool) -> View:
    """Returns `x` as [B, T, heads, size], where it may lack T. A flat batch stays [T, heads, size]."""
    x, size = view(x), pages.values.shape[3]
    if pages.narrow:
        require_floats(name, **{what: x})
    else:
        require_dtype(name, what, x, pages.values)
    if x.ndim not in (3, 4 - flat) or x.shape[-1] != size:
        padded = f"[batch, heads, {size}] or [batch, tokens, heads, {size}]"
        raise ValueError(
            f"{name}: `{what}` must be "
            f"{f'[tokens, heads, {size}] beside `query_starts`' if flat else padded} for pages of shape "
            f"{pages.values.shape}, but got {x.shape}. Reshape it."
        )
    return x if x.ndim == 4 or flat else x[:, None]


def require_dtype(name: str, what: str, x: View, pages: View) -> None:
    if x.dtype != pages.dtype:
        raise TypeError(
            f"{name}: `{what}` must have the pages' dtype {pages.dtype}, but got {x.dtype}. "
            f"Cast it with astype."
        )


def as_int32(name: str, what: str, x: Array, shape: tuple[int, ...]) -> Array:
    """Checks integers and casts them to int32, saturating."""
    require_integers(name, **{what: x})
    require_shape(name, what, x, shape)
    return narrowed(x)
