"""How one warpgroup holds a tile of rows in registers, and which rows a block visits."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec import TensorDesc
from pallas_spec.kernels.common import layouts

THREADS = 128
WARP = 32
ACCESS_BYTES = 16


def compiler_params(*, approx_math: bool = False) -> plgpu.CompilerParams:
    """Every layout is spelled out, so Lane semantics serve, and they accept replicated threads."""
    return plgpu.CompilerParams(approx_math=approx_math, lowering_semantics=plgpu.LoweringSemantics.Lane)


@dataclasses.dataclass(frozen=True)
class Tile:
    """`lanes` threads share each of `rows` rows, and each takes `vector` adjacent elements at a time.

    All three are powers of two. Threads left over repeat the work of others, so a tile can be one element.
    """

    rows: int
    lanes: int
    vector: int

    @property
    def columns(self) -> int:
        """Arrays in this layout have a multiple of this many columns."""
        return self.lanes * self.vector

    @functools.cached_property
    def layout(self) -> Any:
        return self.arranged(split=False)

    def arranged(self, *, split: bool) -> Any:
        """The layout of [rows, columns], or if `split` that of [rows, columns / vector, vector]."""
        rows = min(self.rows, THREADS // self.lanes)
        lanes_across = min(self.lanes, WARP)
        lanes_down = min(rows, WARP // lanes_across)
        warps = self.lanes // lanes_across * rows // lanes_down

        def spare(times: int) -> tuple[Any, ...]:
            return (plgpu.Replicated(times),) if times > 1 else ()

        def across(lanes: int) -> tuple[int, ...]:
            return (lanes, self.vector) if split else (lanes * self.vector,)

        rank = 2 + split
        canonical = mgpu.TiledLayout(
            plgpu.Tiling(((rows, *across(self.lanes)), (lanes_down, *across(lanes_across)), (self.vector,))),
            warp_dims=(*spare(THREADS // WARP // warps), -2 * rank - 1, -2 * rank),
            lane_dims=(*spare(WARP // (lanes_down * lanes_across)), -rank - 1, -rank),
            vector_dim=-1,
            _check_canonical=False,
        ).canonicalize()
        return plgpu.Layout.TILED(
            canonical.tiling, canonical.warp_dims, canonical.lane_dims, canonical.vector_dim
        )

    def overreach(self, stride: int) -> str | None:
        """Mosaic finds a tile's address in 64 bits, but the offsets within it in 32."""
        return (
            f"{self.rows} rows at a stride of {stride} span 2**31 elements"
            if self.rows > 1 and self.rows * stride >= 2**31
            else None
        )

    def along(self, axis: int) -> Any:
        """The layout of a vector with one value per row (axis 0) or per column (axis 1)."""
        return self.layout.reduce(1 - axis)

    def load(self, ref: Any, axis: int | None = None) -> jax.Array:
        """A tile, or with `axis` a vector along that axis."""
        return plgpu.load(ref, layout=self.layout if axis is None else self.along(axis), optimized=False)

    def spread(self, vector: jax.Array, axis: int, columns: int) -> jax.Array:
        """Broadcasts a vector along `axis` to a tile."""
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, (self.rows, columns), (axis,)), self.layout)

    def iota(self, axis: int, size: int) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=self.along(axis))

    def zeros(self, columns: int) -> jax.Array:
        return plgpu.layout_cast(jnp.zeros((self.rows, columns), jnp.float32), self.layout)


def store(ref: Any, value: jax.Array) -> None:
    """Rounds `value` to the dtype of `ref` and writes it."""
    if value.size > 1:
        layouts.store(ref, value.astype(ref.dtype))
        return
    for _ in value.shape:  # Mosaic stores a single element only as a scalar.
        value = jnp.sum(value, axis=0)
    ref[(0,) * len(ref.shape)] = value.astype(ref.dtype)


def poisoner(operands: Sequence[TensorDesc]) -> Callable[[jax.Array], jax.Array]:
    """Inside a kernel: a function that makes a result NaN if a view's traced index was out of range."""
    checks = [valid for x in operands if (valid := x.valid) is not None]
    if not checks:
        return lambda value: value
    factor = jnp.where(functools.reduce(jnp.logical_and, checks), jnp.float32(1), jnp.float32(jnp.nan))
    return lambda value: value * factor


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a tile's rows begin, and how many of them the tile before it had as well (None for none)."""

    outer: Sequence[Any]
    first: Any
    repeated: Any = None

    @classmethod
    def of(cls, index: Any, leading: Sequence[int], rows: int) -> "Place":
        """That of whole tile number `index`. Tiles run along the last of the `leading` dimensions."""
        indices: list[Any] = []
        for extent in reversed((*leading[:-1], leading[-1] // rows)[1:]):
            indices.insert(0, lax.rem(index, jnp.int32(extent)))
            index = lax.div(index, jnp.int32(extent))
        *outer, last = index, *indices
        return cls(outer, last * rows)


def visit_tile[T](
    index: Any, leading: Sequence[int], rows: int, visit: Callable[[Place, T], T], state: T
) -> T:
    """Visits whole tile number `index`, and after the last one a tile moved back over the rows left over.

    One block does both, so that the rows that they share are written in a fixed order.
    """
    place, left = Place.of(index, leading, rows), leading[-1] % rows
    if not left:
        return visit(place, state)
    step = lambda i, state: visit(Place(place.outer, place.first + i * left, i * (rows - left)), state)
    is_last = place.first == leading[-1] - left - rows
    return lax.fori_loop(jnp.int32(0), jnp.where(is_last, jnp.int32(2), jnp.int32(1)), step, state)
