"""The tables of a ragged product's groups, which the tile schedulers read, and its gathered operand.

Masked sums stand in for cumsum, sort and gather, so XLA builds a table in a few fusions.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from pallas_spec import ScatterDesc, View, view
from pallas_spec.descriptors.view import Operand, materialize
from pallas_spec.kernels.gemm.operands import sums_before
from pallas_spec.kernels.gemm.problem import Product


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatheredProduct(Product):
    """A ragged product with one term, whose operand at `position` is `source[rows]` and is never stored.

    The rows run along the ragged dimension. In `terms`, an abstract view stands for that operand.
    """

    source: View
    rows: View
    position: int

    @property
    def lanes(self) -> ScatterDesc:
        return row_lanes(self.source, self.rows)

    def terms_with(self, matrix: View) -> tuple[tuple[View, ...], ...]:
        """Returns the terms with `matrix`, which is oriented as `source` is, for the gathered operand."""
        return _with_operand(self, self.position, matrix)


def _with_operand(product: Product, position: int, matrix: View) -> tuple[tuple[View, ...], ...]:
    (term,) = product.terms
    return (tuple(_turned(product, position, matrix) if i == position else x for i, x in enumerate(term)),)


def _turned(product: Product, position: int, x: View) -> View:
    return x.T if product.ragged == "k" and position == 0 else x


def gathering(product: Product, position: int, rows: View | None) -> Product:
    """Returns `product` with these `rows` of one operand in place of the operand itself."""
    if rows is None:
        return product
    source = _turned(product, position, product.terms[0][position])
    gathered = view(jax.ShapeDtypeStruct((rows.size, source.shape[1]), source.dtype))
    fields = _with_operand(product, position, gathered), product.epilogue, product.sizes, product.ragged
    return GatheredProduct(*fields, source=source, rows=rows, position=position)


def row_lanes(x: Operand, rows: Operand) -> ScatterDesc:
    """Describes rows of a matrix, whose width may be zero or symbolic."""
    return ScatterDesc.unchecked(x, materialize(rows), None, x.shape[1], jax.core.max_dim(x.shape[1], 1))


def strip_table(sizes: Array, m: int, height: int, alignment: int = 1) -> Array:
    """Covers each group with strips of `height` rows, from its first row rounded down to `alignment`.

    The rows after the last group are one more group. The table has a row for as many strips as there can be:
    the group, the strip's first row, the group's start and stop, and the number of strips that are in use.
    The first four are zero for the others.
    """
    groups = sizes.shape[0]
    starts = sums_before(sizes, groups + 1)
    stops = jnp.append(starts[1:], jnp.int32(m))
    firsts = starts - starts % alignment
    counts = jnp.where(stops > starts, (stops - firsts + height - 1) // height, 0)
    before = sums_before(counts, groups + 1)
    most = (m + min(groups + 1, m) * (height + alignment - 2)) // height
    strip = jnp.arange(most, dtype=jnp.int32)[:, None] - before
    fields = (jnp.arange(groups + 1, dtype=jnp.int32), firsts + strip * height, starts, stops)
    inside = (strip >= 0) & (strip < counts)
    columns = [jnp.where(inside, field, 0) for field in fields] + [jnp.broadcast_to(counts, inside.shape)]
    return jnp.stack(columns, axis=1).sum(-1, dtype=jnp.int32)


def largest_first(sizes: Array) -> Array:
    """Lists each group with its start and stop, by decreasing size."""
    order = jnp.arange(sizes.shape[0], dtype=jnp.int32)
    starts = sums_before(sizes, sizes.shape[0])
    ahead = (sizes > sizes[:, None]) | ((sizes == sizes[:, None]) & (order < order[:, None]))
    placed = ahead.sum(-1, dtype=jnp.int32) == order[:, None, None]
    return jnp.where(placed, jnp.stack([order, starts, starts + sizes]), 0).sum(-1, dtype=jnp.int32)
