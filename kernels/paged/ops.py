"""The records of the paged attention and append ops. `reference` lists their operands."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_spec import Op
from pallas_spec.descriptors.scatter import ScatterDesc
from pallas_spec.descriptors.view import materialize, view
from pallas_spec.dispatch.across import Across, MeshAxes
from pallas_spec.kernels.indexing.mosaic_sm80.copy import scatter_set
from pallas_spec.kernels.indexing.mosaic_sm80.heuristics import CopyHeuristics
from pallas_spec.kernels.indexing.ops import Views, filled
from pallas_spec.kernels.indexing.segments import write_sorted
from pallas_spec.kernels.paged import reference
from pallas_spec.kernels.paged.mosaic_sm90 import decode
from pallas_spec.kernels.paged.triton import decode as triton_decode
from pallas_spec.op import Config, Context, Problem

_TYPICAL_WINDOW = 1024


def _xla_gradient(plain: Callable[..., Any], context: Context, operands: Views, cotangent: Any) -> list[Any]:
    """Differentiates the reference. These ops are for serving, and have gradients only for completeness."""
    arrays = list(map(materialize, operands))
    fn = lambda wanted: plain(*(wanted.get(i, x) for i, x in enumerate(arrays)), **context.options)
    (gradients,) = jax.vjp(fn, {i: x for i, x in enumerate(arrays) if context.wanted[i]})[1](cotangent)
    return [gradients.get(i) for i in range(len(arrays))]


def typical_sequences(
    rng: np.random.Generator, pages: int, page_size: int, batch: int, max_pages: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a shuffled page table and lengths: one sequence is full, the others an eighth or more."""
    capacity = max_pages * page_size
    lengths = np.append(capacity, rng.integers(capacity // 8, capacity + 1, batch - 1))
    table = np.resize(rng.permutation(pages), (batch, max_pages))
    return table.astype(np.int32), lengths.astype(np.int32)


def _with_sequences(x: Any, pages: int, page_size: int, tokens: int, rng: np.random.Generator) -> Any:
    """Returns the named operands `x` with a typical page table, lengths and counts."""
    table, lengths = (view(jnp.asarray(a)) for a in typical_sequences(rng, pages, page_size, *x.table.shape))
    return x._replace(table=table, lengths=lengths, counts=filled(x.counts, tokens))


def _sample(problem: Problem, views: Views, rng: np.random.Generator) -> Views:
    x = problem.named(views)
    x = x._replace(window=filled(x.window, _TYPICAL_WINDOW))
    return _with_sequences(x, x.k.shape[0], x.k.shape[1], x.q.shape[1], rng)


paged_attention_op = Op(
    name="paged_attention",
    lazy_reference=True,
    reference=reference.attend,
    axes="q: b _t n _h, k: _pages _s n _h, v: _pages _s n _v, table: b _m, lengths: b, counts: b, "
    "window: _one, sinks: n -> b _t n _v, b _t n",
    kernels=(decode.KERNEL, triton_decode.KERNEL),
    bucketed=("b", "_pages", "_m"),
    untuned=("scale",),
    switches=("soft_cap",),
    essential=True,
    backward=functools.partial(_xla_gradient, reference.attend),
    sample=_sample,
)


def _append_axes(placement: reference.Placement, head_axis: int | None) -> str:
    rank = len(placement.base_slice.storage)
    base = " ".join("n" if axis == head_axis else f"_{axis}" for axis in range(rank))
    new = f"_b _t {'_n' if head_axis is None else 'n'} _h"
    return f"base: {base}, indices: _indices, new: {new}, table: _b _m, lengths: _b, counts: _b -> {base}"


def _page_names(*_: Any, placement: reference.Placement, **__: Any) -> dict[str, str]:
    axis, storage = placement.base_slice.axes[0], placement.base_slice.storage
    return {f"_{axis}": "@pages"} if axis is not None and storage[axis] == placement.pages else {}


def _append_across(launch: Callable[..., Array], mesh: MeshAxes, *operands: Any, **options: Any) -> Array:
    """Writes this device's pages. The others' are out of range here, and so are left alone."""
    base, indices, new, table, *lengths = operands
    pages = options["placement"].pages // lax.axis_size(mesh["@pages"])
    options["placement"] = dataclasses.replace(options["placement"], pages=pages)
    own = table.materialize() - lax.axis_index(mesh["@pages"]) * pages
    return launch(base, indices, new, own, *lengths, **options)


def _run_append(problem: Problem, config: Config, desc: ScatterDesc, operands: Any) -> Array:
    new = operands.new.materialize().reshape(desc.shape)
    return write_sorted(functools.partial(scatter_set, **config), desc, new).reshape(operands.base.shape)


def _sample_append(problem: Problem, views: Views, rng: np.random.Generator) -> Views:
    x, placement = problem.named(views), problem.options["placement"]
    return _with_sequences(x, placement.pages, placement.page_size, x.new.shape[1], rng)


append_op = Op(
    name="append_pages",
    lazy_reference=True,
    reference=reference.append,
    axes=_append_axes,
    kernels=(CopyHeuristics.kernel(reference.slots, _run_append),),
    bucketed=("_b", "_t", "_m"),
    backward=functools.partial(_xla_gradient, reference.append),
    across=Across(_append_across, _page_names, shardwise=True),
    sample=_sample_append,
)
