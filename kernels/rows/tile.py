"""How one warpgroup holds a tile of rows in registers, and how such tiles reach memory."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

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
        ref[...] = value.astype(ref.dtype)
        return
    for _ in value.shape:  # Mosaic stores a single element only as a scalar.
        value = jnp.sum(value, axis=0)
    ref[(0,) * len(ref.shape)] = value.astype(ref.dtype)
