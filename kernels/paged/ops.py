"""The records of the paged attention and append ops. `Paged` lists attention's operands."""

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
from pallas_spec.kernels.paged.flat import on_strips
from pallas_spec.kernels.paged.mosaic_sm80 import rope_append
from pallas_spec.kernels.paged.mosaic_sm90 import decode, mixed
from pallas_spec.kernels.paged.operands import Paged, Rotating, Slots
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


def typical_starts(tokens: int, sequences: int) -> np.ndarray:
    """The first sequence is a chunk of prefill, and each other decodes one token."""
    return np.int32([0, *np.clip(np.arange(tokens - sequences + 1, tokens + 1), 0, None)])


def _sample_flat(problem: Problem, views: Views, rng: np.random.Generator) -> Views:
    x = Paged(*_sample(dataclasses.replace(problem, op=paged_attention_op), views, rng))
    return x._replace(counts=view(jnp.asarray(typical_starts(x.q.shape[0], x.table.shape[0]))))


def _attention_op(name: str, plain: Callable[..., Any], tokens: str, sequences: str, **fields: Any) -> Op:
    return Op(
        name=name,
        lazy_reference=True,
        reference=plain,
        axes=f"q: {tokens} n _h, k: _pages _s n _h, v: _pages _s n _v, {sequences}, window: _one, sinks: n, "
        f"k_scale: _pages _s n _one, v_scale: _pages _s n _one -> {tokens} n _v, {tokens} n",
        untuned=("scale",),
        switches=("soft_cap",),
        essential=True,
        backward=functools.partial(_xla_gradient, plain),
        **fields,
    )


paged_attention_op = _attention_op(
    "paged_attention",
    reference.attend,
    "b _t",
    "table: b _m, lengths: b, counts: b",
    kernels=(decode.KERNEL, triton_decode.KERNEL),
    bucketed=("b", "_pages", "_m"),
    sample=_sample,
)
flat_attention_op = _attention_op(
    "flat_paged_attention",
    reference.attend_flat,
    "_t",
    "table: _b _m, lengths: _b, starts: _b",
    kernels=(
        mixed.kernel(paged_attention_op),
        *(on_strips(x, paged_attention_op) for x in paged_attention_op.kernels),
    ),
    bucketed=("_t", "_b", "_pages", "_m"),
    sample=_sample_flat,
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


def _sample_rope_append(problem: Problem, views: Views, rng: np.random.Generator) -> Views:
    """Tokens lie as far apart as their heads reach, in as many slots as there are."""
    x = Rotating(*views)

    def offsets(new: Any, base: Any, at: Slots) -> Any:
        reach = (new.shape[1] - 1) * at.head_stride + new.shape[2] // at.unit
        ends = (1 + np.arange(new.shape[0])) * reach
        return view(
            jnp.asarray(np.where(at.start + ends <= base.size // at.unit, ends - reach, -1), jnp.int32)
        )

    k_offsets, v_offsets = map(offsets, x[1:3], (x.k_base, x.v_base or x.k_base), problem.options["layouts"])
    return x._replace(k_offsets=k_offsets, v_offsets=v_offsets if x.v_base else filled(x.v_offsets, -1))


rope_append_op = Op(
    name="rope_and_append",
    lazy_reference=True,
    reference=reference.rope_append,
    axes="q: _t _n _h, k: _t _k _h, v: _t _k _v, cos: _t _r, sin: _t _r, k_base: _keys, v_base: _values, "
    "k_offsets: _t, v_offsets: _t, k_scale: _k, v_scale: _k -> _t _n _h, _keys, _values",
    kernels=(rope_append.KERNEL,),
    bucketed=("_t", "_keys", "_values"),
    untuned=("layouts",),
    sample=_sample_rope_append,
)
