"""Sorts the tokens' choices by expert. A choice is then a row of the grouped products."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_spec import ScatterDesc
from pallas_spec.descriptors.tensor import round_up
from pallas_spec.dtypes import wide
from pallas_spec.kernels.indexing.segments import Segments
from pallas_spec.sizes import is_symbolic

ROW_TILE = 128


class Round(NamedTuple):
    """Some consecutive rows, which the products take at once."""

    choices: Array  # [rows]: each row's flat index into [tokens, k].
    sizes: Array  # [experts]: how many of the rows each has. Those after the last expert's are unused.
    places: Array  # [tokens, k]: each choice's row, or -1 if it is in another round or on another device.

    @property
    def tokens(self) -> Array:
        return self.choices // self.places.shape[1]


def round_rows(choices: int, share: float) -> int:
    """Returns the rows of a round that holds at least this share of all choices."""
    return choices if is_symbolic(choices) else min(round_up(math.ceil(choices * share), ROW_TILE), choices)


class Routing(NamedTuple):
    """All choices of the experts that are here, in rounds of `rows`. The fields are those of a `Round`."""

    choices: Array
    sizes: Array
    places: Array
    rows: int

    @classmethod
    def of(cls, experts: Array, count: int, share: float) -> "Routing":
        """The experts from 0 to `count` - 1 are here. The sort is stable, so rows keep the tokens' order."""
        ids = ScatterDesc.unchecked(jax.ShapeDtypeStruct((count,), jnp.int32), experts.ravel(), None, 1, 1)
        order, ranks = Segments.of(ids).order, lax.iota(jnp.int32, experts.size)
        places = jnp.zeros_like(order).at[order].set(ranks, unique_indices=True, mode="promise_in_bounds")
        places = jnp.where(ids.live, places, -1).reshape(experts.shape)
        sizes = (ids.offsets[None] == lax.iota(jnp.int32, count)[:, None]).sum(1, dtype=jnp.int32)
        return cls(order, sizes, places, round_rows(experts.size, share))

    def round(self, index: Array | int) -> Round:
        if self.rows == self.choices.size:
            return Round(self.choices, self.sizes, self.places)
        start, rows = index * self.rows, self.rows
        return Round(
            lax.dynamic_slice_in_dim(jnp.pad(self.choices, (0, -self.choices.size % rows)), start, rows),
            jnp.diff(jnp.clip(jnp.cumsum(self.sizes) - start, 0, rows), prepend=0),
            jnp.where((self.places >= start) & (self.places - start < rows), self.places - start, -1),
        )

    def add_later_rounds(
        self, first: Sequence[Any], visit: Callable[[Round], Sequence[Any]], by_expert: Sequence[bool]
    ) -> tuple[Any, ...]:
        """Adds `visit` of each further round that has rows. Devices may differ in how many they take.

        `by_expert` marks the results with an entry for each expert. Only a round's first expert has earlier
        terms, and it may span any number of rounds, so its sum alone is carried in float32.
        """
        if self.rows == self.choices.size:
            return tuple(first)
        expert_of = lambda i: (jnp.cumsum(self.sizes)[:-1] <= i * self.rows).sum(dtype=jnp.int32)
        entry = lambda x, expert: lax.dynamic_index_in_dim(x, expert).astype(wide(x.dtype))

        def add(i: Array, carry: Any) -> Any:
            (before, sums), terms, expert = carry, visit(self.round(i)), expert_of(i)
            totals, sums = jax.tree.map(jnp.add, before, tuple(terms)), dict(sums)
            for j, wide_sum in sums.items():
                earlier = jnp.where(expert == expert_of(i - 1), wide_sum, entry(before[j], expert))
                sums[j] = earlier + entry(terms[j], expert)
            put = lambda x, y: lax.dynamic_update_index_in_dim(x, y.astype(x.dtype), expert, 0)
            return tuple(put(x, sums[j]) if j in sums else x for j, x in enumerate(totals)), sums

        start = tuple(first), {j: entry(x, expert_of(0)) for j, x in enumerate(first) if by_expert[j]}
        return lax.fori_loop(jnp.int32(1), -(-self.sizes.sum(dtype=jnp.int32) // self.rows), add, start)[0]
