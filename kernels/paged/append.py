"""The op that writes new tokens into their pages.

Its first operand is the *base* of the pages' view, since that is what gets updated. The view itself
travels as its static window and its run-time indices, so that the heads can be sharded.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_spec import Op
from pallas_spec.caches import cached
from pallas_spec.descriptors.scatter import Chunks, ScatterDesc
from pallas_spec.descriptors.slicing import BaseSlice
from pallas_spec.descriptors.view import DynamicIndex, View, contiguous_strides, materialize, view
from pallas_spec.kernels.flash.split_kv import causal_bounds
from pallas_spec.kernels.indexing import reference
from pallas_spec.kernels.indexing.mosaic_sm80 import heuristics
from pallas_spec.kernels.indexing.segments import write_runs
from pallas_spec.kernels.paged.ops import reference_gradient, typical_sequences
from pallas_spec.op import Config, Problem


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where pages [P, S, K, H] lie in their base, whatever part of the heads a shard has."""

    window: BaseSlice
    pages: int
    page_size: int
    pick_extents: tuple[int, ...]

    def view(self, base: Array, picks: Array | None, heads: tuple[int, ...]) -> View:
        strides = contiguous_strides(base.shape)
        steps = [0 if axis is None else strides[axis] for axis in self.window.axes]
        offset = sum(start * stride for start, stride in zip(self.window.starts, strides))
        indices = () if picks is None else jnp.unstack(picks)
        chosen = tuple(map(DynamicIndex, indices, self.pick_extents, steps[4:]))
        return View(base, (self.pages, self.page_size, *heads), tuple(steps[:4]), offset, chosen)

    def __str__(self) -> str:
        return f"{self.pages}x{self.page_size}@" + ",".join(map(str, self.window.axes))


def append(pages: View, new: View, *sequences: Array | None, config: Any) -> Array:
    """Returns the base of `pages`. `sequences` are the table, the lengths and the counts of new tokens."""
    if pages.size == 0 or new.size == 0:
        return pages.base
    if (window := pages.window) is None or any(a is None and n > 1 for a, n in zip(window.axes, pages.shape)):
        raise ValueError(
            f"append_pages: the pages must be a slice or a transpose of an array, but got {pages}. "
            f"Call materialize() on them."
        )
    head_axis = window.axes[2]
    whole_heads = head_axis is not None and window.storage[head_axis] == pages.shape[2]
    return append_op(
        pages.base.reshape(window.storage),
        jnp.stack([pick.index for pick in pages.picks]) if pages.picks else None,
        new,
        *sequences,
        placement=Placement(window, pages.shape[0], pages.shape[1], tuple(p.extent for p in pages.picks)),
        head_axis=head_axis if whole_heads else None,
        config=config,
    ).reshape(pages.base.shape)


def _axes(placement: Placement, head_axis: int | None) -> str:
    base = " ".join("n" if axis == head_axis else f"_{axis}" for axis in range(len(placement.window.storage)))
    new = f"_b _t {'_n' if head_axis is None else 'n'} _h"
    return f"base: {base}, indices: _indices, new: {new}, table: _b _m, lengths: _b, counts: _b -> {base}"


def _lanes(
    placement: Placement,
    base: Array,
    picks: Array | None,
    new: Array,
    table: Array,
    lengths: Array,
    counts: Array | None,
) -> ScatterDesc:
    """A lane for each new token. It is masked where a length or its table entry is out of range."""
    size, token = placement.page_size, lax.iota(jnp.int32, new.shape[1])[None]
    bounds, _ = causal_bounds(lengths, counts, None, max_queries=new.shape[1], capacity=table.shape[1] * size)
    position = bounds.highest[:, None] + token
    page = jnp.take_along_axis(table, position // size, axis=1, mode="fill", fill_value=-1)
    live = (token < bounds.queries[:, None]) & (position >= 0) & (page >= 0) & (page < placement.pages)
    width = new.shape[2] * new.shape[3]
    pages = placement.view(base, picks, new.shape[2:])
    return ScatterDesc(pages, page * size + position % size, width, live, width).on_base()


def _append(
    write: Callable[..., Array], base: Array, *operands: Any, placement: Placement, **_: Any
) -> Array:
    with Chunks(base.size, 1, 1).arithmetic():
        lanes = _lanes(placement, base, *operands)
        flat, offsets, mask = jax.tree.map(jnp.ravel, (base, lanes.offsets, lanes.mask))
        flat = write_runs(write, flat, lanes.chunks, offsets, mask, operands[1].reshape(-1, lanes.chunk_size))
    return flat.reshape(base.shape)


def _run(problem: Problem, config: Config, *views: View | None) -> Array:
    return _append(heuristics.writer("set", config), *map(materialize, views), **problem.options)


@cached(maxsize=64)
def _work(problem: Problem) -> tuple[Chunks, int]:
    of_views = lambda *views: _lanes(problem.options["placement"], *map(materialize, views))
    lanes = jax.eval_shape(of_views, *problem.operands)
    return lanes.chunks, lanes.offsets.size


def _sample(problem: Problem, views: Any, rng: np.random.Generator) -> list[Any]:
    (base, picks, new, table, _, counts), placement = views, problem.options["placement"]
    sequences = typical_sequences(rng, placement.pages, placement.page_size, *table.shape)
    counts = counts and view(jnp.full(counts.shape, new.shape[1], jnp.int32))
    return [base, picks, new, *(view(jnp.asarray(x)) for x in sequences), counts]


_reference = functools.partial(_append, reference.set_runs)

append_op = Op(
    name="append_pages",
    reference=_reference,
    axes=_axes,
    kernels=(heuristics.kernel(_run, _work),),
    bucketed=("_b", "_t", "_m"),
    backward=functools.partial(reference_gradient, _reference),
    sample=_sample,
)
