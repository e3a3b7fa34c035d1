"""The kernel of `rope_and_append`. A thread takes one vector of one head of q, k or v, and its partner's."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_spec.descriptors.quantized import FLOAT8, saturated
from pallas_spec.descriptors.view import View, map_present, materialize
from pallas_spec.kernels.common import simt
from pallas_spec.kernels.common.in_place import updated_beside
from pallas_spec.kernels.common.simt import THREADS, Rows, Strided
from pallas_spec.kernels.common.types import Ref
from pallas_spec.kernels.paged.operands import Rotating, Slots
from pallas_spec.kernels.rows.ties import untimed_tie
from pallas_spec.notes import copied
from pallas_spec.op import Config, Heuristics, Kernel, Problem
from pallas_spec.sizes import needs_int64

_MOST = 4  # Elements in a vector, whose cosines are then one access.


class Part(NamedTuple):
    """What the threads of q, k or v read, beside the angles."""

    source: Strided
    offsets: Ref | None  # Of each token in the pages.
    scale: Strided | None


def _vector(x: Rotating, layouts: Sequence[Slots], interleaved: bool) -> int:
    sizes = (y.shape[2] for y in x[:3])
    return math.gcd(_MOST, x.cos.shape[1] // (1 if interleaved else 2), *sizes, *(at.unit for at in layouts))


def _is_aligned(x: View, vector: int) -> bool:
    steps = (x.offset, *x.strides[:2], *(idx.stride for idx in x.traced))
    return x.is_static and x.strides[2] == 1 and not any(step % vector for step in steps)


def _run(problem: Problem, config: Config, *views: View | None) -> tuple[Array | None, ...]:
    x, layouts, interleaved = Rotating(*views), problem.options["layouts"], problem.options["interleaved"]
    vector = _vector(x, layouts, interleaved)
    aligned = (y if _is_aligned(y, vector) else copied(y, "its heads are not aligned") for y in x[:3])
    offsets, scales = map(materialize, (None, x.k_offsets, x.v_offsets)), (None, x.k_scale, x.v_scale)
    parts = [*map(Part, (Strided.of(y, vector) for y in aligned), offsets, map_present(Strided.of, scales))]
    edges = [0, *itertools.accumulate(pl.cdiv(y.size // vector, THREADS) for y in x[:3])]

    def body(
        index: Array, parts: Sequence[Part], angles: Sequence[Ref], pages: Sequence[Ref], q: Ref
    ) -> None:
        block, targets = lax.axis_index("block"), zip((q, pages[0], pages[-1]), (None, *layouts))
        for i, (part, (target, layout)) in enumerate(zip(parts, targets)):
            rotation = functools.partial(_rotated, angles[0], angles[1], interleaved) if i < 2 else None
            own = functools.partial(_move, index - edges[i] * THREADS, vector, part, rotation, target, layout)
            pl.when((block >= edges[i]) & (block < edges[i + 1]))(own)

    rotated, angles = jax.ShapeDtypeStruct(x.q.shape, x.q.dtype), [x.cos.materialize(), x.sin.materialize()]
    launch = lambda pages: simt.kernel("rope_and_append", body, edges[-1], [rotated])(parts, angles, pages)[0]
    q, (k_base, *v_base) = updated_beside(
        launch, [y.materialize() for y in (x.k_base, x.v_base) if y], rotated
    )
    return q, k_base, v_base[0] if v_base else None


def _move(
    index: Array,
    vector: int,
    part: Part,
    rotation: Callable[..., Array] | None,
    target: Ref,
    layout: Slots | None,
) -> None:
    tokens, heads, size = part.source.shape
    row, column = lax.div(index, jnp.int32(size // vector)), lax.rem(index, jnp.int32(size // vector))
    token, head = lax.div(row, jnp.int32(heads)), lax.rem(row, jnp.int32(heads))
    exists, source = token < tokens, Rows(part.source.ref, vector, vector)
    read = lambda column, where: source.load(part.source.offset(token, head, column), where)
    values = read(column, exists)
    if rotation is not None:
        values = rotation(values, read, token, column, exists)
    if layout is None:
        Rows(target, size, vector, column).store(row, values, exists)
        return
    assert part.offsets is not None
    offset = Rows(part.offsets).load(token, exists)
    if target.dtype.itemsize == 1:
        values = values.astype(jnp.float32)
        if part.scale is not None:
            own = lax.div(head, jnp.int32(heads // part.scale.shape[0]))
            scale = Rows(part.scale.ref).load(part.scale.offset(own)).astype(jnp.float32)
            values /= simt.rearranged(
                [scale], simt.layout_of(1), [0] * vector, values.shape, simt.layout_of(vector)
            )
        values = saturated(values, target.dtype)
    slot = offset + head * layout.head_stride + layout.start
    Rows(target, layout.unit, vector, column).store(slot, values, exists & (offset >= 0))


def _rotated(
    cos: Ref,
    sin: Ref,
    interleaved: bool,
    values: Array,
    read: Any,
    token: Array,
    column: Array,
    exists: Array,
) -> Array:
    vector = values.size // THREADS
    columns, layout = cos.shape[1] // vector, simt.layout_of(vector)
    turns = exists & (column < columns)
    if interleaved:
        partner = simt.rearranged([values], layout, [i ^ 1 for i in range(vector)], values.shape, layout)
    else:
        partner = read(lax.rem(column + columns // 2, jnp.int32(columns)), turns)
    c, s = (Rows(table, table.shape[1], vector, column).load(token, turns) for table in (cos, sin))
    turned = values.astype(jnp.float32) * c + partner.astype(jnp.float32) * s
    return simt.select(turns, turned.astype(values.dtype), values)


class _Heuristics(Heuristics):
    def unsupported(self) -> str | None:
        x, options = Rotating(*self.problem.operands), self.problem.options
        if options["interleaved"] and _vector(x, options["layouts"], True) % 2:
            return "its interleaved pairs start at even elements"
        if x.k_base.dtype in FLOAT8 and self.problem.device.capability < (8, 9):
            return "this GPU has no conversion to float8"
        if any(needs_int64(y.base.size) for y in x[:3]):
            return "it addresses new tokens in 32 bits"
        return None

    def slower(self) -> str | None:
        return untimed_tie(self.problem.device)


KERNEL = Kernel.of(_Heuristics, backend="mosaic", name="rope_append", run=_run)
