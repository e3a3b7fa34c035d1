"""How one warpgroup holds a tile of rows in registers, which rows a block visits, and the launch."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import vector as vectors

from pallas_spec import TensorDesc
from pallas_spec.kernels.common import layouts
from pallas_spec.kernels.common.indices import divide
from pallas_spec.kernels.common.simt import THREADS
from pallas_spec.kernels.common.types import Index, Ref

WARP = 32
PART = "part"


def powers_of_two(limit: int) -> tuple[int, ...]:
    return tuple(1 << i for i in range(limit.bit_length()))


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
        """The columns of one tile. An array in its layout has a multiple of them."""
        return self.lanes * self.vector

    @functools.cached_property
    def layout(self) -> Any:
        return self.arranged(split=False)

    def arranged(self, *, split: bool) -> Any:
        """Returns the layout of [rows, columns], or if `split` that of [rows, columns / vector, vector]."""
        rows = min(self.rows, THREADS // self.lanes)
        lanes_across = min(self.lanes, WARP)
        lanes_down = min(rows, WARP // lanes_across)
        warps = self.lanes // lanes_across * rows // lanes_down
        spare = lambda times: (plgpu.Replicated(times),) if times > 1 else ()
        across = lambda lanes: (lanes, self.vector) if split else (lanes * self.vector,)
        rank = 3 if split else 2
        tiled = mgpu.TiledLayout(
            plgpu.Tiling(((rows, *across(self.lanes)), (lanes_down, *across(lanes_across)), (self.vector,))),
            warp_dims=(*spare(THREADS // WARP // warps), -2 * rank - 1, -2 * rank),
            lane_dims=(*spare(WARP // (lanes_down * lanes_across)), -rank - 1, -rank),
            vector_dim=-1,
            _check_canonical=False,
        ).canonicalize()
        return plgpu.Layout.TILED(tiled.tiling, tiled.warp_dims, tiled.lane_dims, tiled.vector_dim)

    def count(self, leading: Sequence[int]) -> int:
        """Returns the number of whole tiles in rows of that shape."""
        return math.prod(leading[:-1]) * (leading[-1] // self.rows)

    def offset_overflow(self, stride: int) -> str | None:
        """Says why offsets within a tile overflow, or returns None. Mosaic computes them in 32 bits."""
        if self.rows > 1 and self.rows * stride >= 2**31:
            return f"{self.rows} rows at a stride of {stride} span 2**31 elements"
        return None

    def along(self, axis: int) -> Any:
        """Returns the layout of a vector with one value per row (axis 0) or per column (axis 1)."""
        return self.layout.reduce(1 - axis)

    def load(self, ref: Ref, axis: int | None = None) -> Array:
        """Loads a tile, or with `axis` a vector along that axis."""
        return layouts.load(ref, self.layout if axis is None else self.along(axis))

    def spread(self, vector: Array, axis: int, columns: int) -> Array:
        """Broadcasts a vector along `axis` to a tile."""
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, (self.rows, columns), (axis,)), self.layout)

    def iota(self, axis: int, size: int) -> Array:
        return plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=self.along(axis))

    def zeros(self, columns: int) -> Array:
        return plgpu.layout_cast(jnp.zeros((self.rows, columns), jnp.float32), self.layout)

    def regrouped(self, values: Array, other: "Tile") -> Array:
        """Returns each thread's own float32 values in the layout of `other`, which differs in its `vector`.

        Nothing moves, so this permutes the columns. Regrouping back restores them.
        """
        if other == self:
            return values
        result = plgpu.ShapeDtypeStruct(values.shape, values.dtype, layout=other.layout)

        @plgpu.inline_mgpu(arg_types=(self.layout,), return_type=result)
        def regroup(_: Any, x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
            layout = other.layout.to_mgpu()
            kind = layout.registers_element_type(x.mlir_dtype)
            own = (vectors.extract(old, [], [i]) for old in x.registers.flat for i in range(self.vector))
            registers = np.empty(layout.registers_shape(x.shape), object)
            for index, elements in zip(np.ndindex(registers.shape), itertools.batched(own, other.vector)):
                registers[index] = vectors.from_elements(kind, elements)
            return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

        return regroup(values)


def store(ref: Ref, value: Array) -> None:
    """Rounds `value` to the dtype of `ref` and writes it."""
    if value.size > 1:
        layouts.store(ref, value.astype(ref.dtype))
        return
    for _ in value.shape:  # Mosaic stores a single element only as a scalar.
        value = jnp.sum(value, axis=0)
    ref[(0,) * len(ref.shape)] = value.astype(ref.dtype)


def poisoner(operands: Iterable[TensorDesc]) -> Callable[[Array], Array]:
    """Returns a function that makes a result NaN if a view's traced index was out of range."""
    checks = [valid for x in operands if (valid := x.valid) is not None]
    if not checks:
        return lambda value: value
    factor = jnp.where(functools.reduce(jnp.logical_and, checks), jnp.float32(1), jnp.float32(jnp.nan))
    return lambda value: value * factor


class TileOrigin(NamedTuple):
    """The indices of a tile's first row, and how many of its rows the tile before had as well, if any."""

    indices: Sequence[Index]
    repeated: Index | None = None

    @classmethod
    def of(cls, index: Index, leading: Sequence[int], rows: int) -> "TileOrigin":
        """Locates whole tile number `index`. Tiles run along the last of the `leading` dimensions."""
        indices = [index]
        for extent in reversed((*leading[:-1], leading[-1] // rows)[1:]):
            indices[:1] = divide(indices[0], extent)  # `unravel` would also wrap the first, in a hot loop.
        return cls((*indices[:-1], indices[-1] * rows))


def visit_tile[T](
    index: Index, leading: Sequence[int], rows: int, visit: Callable[[TileOrigin, T], T], state: T
) -> T:
    """Visits whole tile number `index`, and after the last one a tile moved back over the rows left over.

    One block does both, so that the rows that they share are written in a fixed order.
    """
    origin, left = TileOrigin.of(index, leading, rows), leading[-1] % rows
    if not left:
        return visit(origin, state)
    *outer, first = origin.indices
    step = lambda i, state: visit(TileOrigin((*outer, first + i * left), i * (rows - left)), state)
    is_last = first == leading[-1] - left - rows
    return lax.fori_loop(jnp.int32(0), jnp.where(is_last, jnp.int32(2), jnp.int32(1)), step, state)


def make_kernel[T](
    name: str,
    body: Callable[..., None],
    grid: int,
    results: T,
    approx_math: bool = False,
    scratch: Any = (),
    cluster: int = 1,
) -> Callable[..., tuple[T]]:
    """Makes a kernel of `body(block, *operands, results, *scratch)`, in `grid` blocks of one warpgroup.

    With a `cluster`, so many thread blocks share each number `block`, and the axis `PART` tells them apart.
    """
    clustered: Any = {"cluster": (cluster,), "cluster_names": (PART,)} if cluster > 1 else {}
    semantics = plgpu.LoweringSemantics.Lane  # It accepts replicated threads, and we spell out every layout.
    return plgpu.kernel(
        lambda *refs: body(lax.axis_index("block"), *refs),
        out_type=(results,),
        scratch_types=scratch,
        grid=(grid,),
        grid_names=("block",),
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(approx_math=approx_math, lowering_semantics=semantics),
        **clustered,
    )
