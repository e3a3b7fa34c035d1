"""From a consumer's accumulators to global memory, a chunk at a time, through shared memory and TMA."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec import TensorDesc, View
from pallas_spec.kernels.common.indices import divide, unravel
from pallas_spec.kernels.gemm.mosaic_sm90.heuristics import CHUNK_ROWS, SWIZZLE, chunk_columns
from pallas_spec.notes import copied

_FEW_ROWS = 8
# From this many instructions an element, the chunks share one loop body. That costs a move for each
# element, and saves seconds of compilation.
_ROLLED_INSTRUCTIONS = 8


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """`results(*products, *inputs)` maps float32 arrays, element by element, to one array per dtype.

    `bias` [*batch, n] is added to the first product beforehand. With `add_to`, the only result is added to
    that array in its own buffer. The results are NaN where the scalar `valid` is false. `instructions`
    is about how many issue slots `results` takes for one element.
    """

    results: Callable[..., Sequence[jax.Array]]
    dtypes: tuple[Any, ...]
    inputs: tuple[View, ...] = ()
    bias: View | None = None
    add_to: View | None = None
    valid: jax.Array | None = None
    instructions: int = 0

    @classmethod
    def plain(cls, *dtypes: Any, add_to: View | None = None) -> "Epilogue":
        return cls(lambda *products: products, dtypes, add_to=add_to)

    @property
    def columns(self) -> int:
        dtypes = (*self.dtypes, *(view.dtype for view in self.inputs))
        return chunk_columns(tuple(jnp.dtype(dtype).itemsize for dtype in dtypes))

    def chunked(self, x: Any) -> TensorDesc:
        block = (*[None] * (x.ndim - 2), CHUNK_ROWS, self.columns)
        return TensorDesc(x, block, access="swizzled", masked=(-2, -1))

    def unfused(self, products: Sequence[jax.Array]) -> list[jax.Array]:
        """The same results from whole products, in plain JAX."""
        first, *others = products
        if self.bias is not None:
            first += self.bias.materialize()[..., None, :]
        results = self.results(first, *others, *(x.materialize().astype(first.dtype) for x in self.inputs))
        if self.add_to is not None:
            results = [results[0] + self.add_to.materialize()]
        if self.valid is not None:
            results = [jnp.where(self.valid, result, jnp.nan) for result in results]
        return [result.astype(dtype) for result, dtype in zip(results, self.dtypes, strict=True)]

    def operands(self, width: int) -> "Operands":
        """`width` is that of one consumer's share of a tile."""
        inputs = [
            self.chunked(copied(x, "it is transposed") if self.chunked(x).transposed else x).addressable()
            for x in self.inputs
        ]
        bias = (
            self.bias
            and TensorDesc(
                self.bias, (*[None] * (self.bias.ndim - 1), width), access="tma", masked=(-1,)
            ).addressable()
        )
        scale = None if self.valid is None else jnp.where(self.valid, 1, jnp.float32(jnp.nan)).reshape(1)
        return Operands(inputs, bias, scale)

    def scratch(self, width: int, depth: int) -> "Staging":
        def chunks(dtype: Any) -> Any:
            return self.chunked(jax.ShapeDtypeStruct((CHUNK_ROWS, self.columns), dtype)).smem(2, depth)

        return Staging(
            [chunks(dtype) for dtype in self.dtypes],
            [chunks(view.dtype) for view in self.inputs],
            plgpu.Barrier(num_arrivals=len(self.inputs), num_barriers=2 * depth) if self.inputs else None,
            self.bias and plgpu.SMEM((2, width), self.bias.dtype),
            self.bias and plgpu.Barrier(num_barriers=2),
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operands:
    inputs: Any
    bias: Any
    scale: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Staging:
    """Shared memory, of which each of the two consumers has its own half."""

    outputs: Any
    inputs: Any
    inputs_ready: Any
    bias: Any
    bias_ready: Any


@dataclasses.dataclass(frozen=True)
class Share:
    """One consumer's part of one tile, inside the kernel. TMA clips what overhangs the result."""

    epilogue: Epilogue
    operands: Operands
    staging: Staging
    outputs: Sequence[Any]
    consumer: jax.Array
    corner: tuple[Any, Any, Any]
    shape: tuple[int, int]
    owned_rows: tuple[Any, Any] | None

    @property
    def _chunks(self) -> int:
        return math.prod(self.shape) // (CHUNK_ROWS * self.epilogue.columns)

    @property
    def _depth(self) -> int:
        return self.staging.outputs[0].shape[1]

    def prefetch(self) -> None:
        """Starts the epilogue's loads ahead of the products: to shared memory what fits, the rest to L2."""
        if (bias := self.operands.bias) is not None:
            source = bias.starting_at(*unravel(self.corner[0], bias.shape[:-1]), self.corner[2])
            plgpu.copy_gmem_to_smem(
                source, self.staging.bias.at[self.consumer], self.staging.bias_ready.at[self.consumer]
            )
        for index in range(self._chunks):
            if index < self._depth:
                self._fetch(index)
            else:
                for source in self._sources(index):
                    plgpu.async_prefetch(source)

    def store(self, products: Sequence[jax.Array]) -> None:
        scale = None if self.operands.scale is None else self.operands.scale[0]
        if self.operands.bias is not None:
            plgpu.barrier_wait(self.staging.bias_ready.at[self.consumer])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The tile before may have ended in any slot.

        def chunk(index: int) -> list[jax.Array]:
            row, column = self._offset(index)
            return [x[row : row + CHUNK_ROWS, column : column + self.epilogue.columns] for x in products]

        if self.epilogue.instructions < _ROLLED_INSTRUCTIONS or self._chunks == 1:
            for index in range(self._chunks):
                self._store_chunk(index, chunk(index), scale)
            return

        def step(index: jax.Array, values: list[jax.Array]) -> list[jax.Array]:
            self._store_chunk(index, values, scale)
            # Registers cannot be indexed, so the next chunk moves into those that this one has left.
            return lax.switch(index, [functools.partial(chunk, i) for i in range(1, self._chunks)])

        lax.fori_loop(jnp.int32(0), jnp.int32(self._chunks), step, chunk(0))

    def _store_chunk(self, index: Any, products: Sequence[jax.Array], scale: jax.Array | None) -> None:
        values, slot, (row, column) = list(products), self._slot(index), self._offset(index)
        if self.operands.bias is not None:
            bias = self.staging.bias.at[self.consumer, pl.ds(column, self.epilogue.columns)]
            bias = plgpu.load(bias, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
            values[0] += lax.broadcast_in_dim(bias.astype(jnp.float32), values[0].shape, (1,))
        if self.staging.inputs:
            plgpu.barrier_wait(self._ready(index))
            values += [buffer[slot].astype(jnp.float32) for buffer in self.staging.inputs]
        results = self.epilogue.results(*values)
        # The slot's last store must have read it. Each chunk commits one group of copies.
        pl.when(index >= self._depth)(lambda: plgpu.wait_smem_to_gmem(self._depth - 1, wait_read_only=True))
        for buffer, result in zip(self.staging.outputs, results, strict=True):
            result = plgpu.layout_cast(result, plgpu.Layout.WGMMA)  # A constant slope has none of its own.
            buffer[slot] = (result if scale is None else result * scale).astype(buffer.dtype)
        plgpu.commit_smem()
        self._send(slot, self.corner[1] + row, self.corner[2] + column)
        if self.staging.inputs:
            pl.when(index + self._depth < self._chunks)(lambda: self._fetch(index + self._depth))

    def _offset(self, index: Any) -> tuple[Any, Any]:
        row, column = divide(index, self.shape[1] // self.epilogue.columns)
        return row * CHUNK_ROWS, column * self.epilogue.columns

    def _slot(self, index: Any) -> tuple[Any, Any]:
        return self.consumer, divide(index, self._depth)[1]

    def _sources(self, index: Any) -> list[Any]:
        (batch, top, left), (row, column) = self.corner, self._offset(index)
        return [
            desc.starting_at(*unravel(batch, desc.shape[:-2]), top + row, left + column)
            for desc in self.operands.inputs
        ]

    def _ready(self, index: Any) -> Any:
        return self.staging.inputs_ready.at[self.consumer * self._depth + self._slot(index)[1]]

    def _fetch(self, index: Any) -> None:
        for source, buffer in zip(self._sources(index), self.staging.inputs, strict=True):
            plgpu.copy_gmem_to_smem(source, buffer.at[self._slot(index)], self._ready(index))

    def _send(self, slot: tuple[Any, Any], row: jax.Array, column: jax.Array) -> None:
        def copy(first: Any, rows: int) -> None:
            for buffer, out in zip(self.staging.outputs, self.outputs, strict=True):
                plgpu.copy_smem_to_gmem(
                    buffer.at[*slot, pl.ds(first, rows)],
                    out.at[self.corner[0], pl.ds(row + first, rows), pl.ds(column, self.epilogue.columns)],
                    commit_group=False,
                    reduction_op=None if self.epilogue.add_to is None else "add",
                )

        if self.owned_rows is None:
            copy(0, CHUNK_ROWS)
        else:
            # TMA swizzles by shared-memory address, so a copy may start at any multiple of 128 bytes.
            assert all(self.epilogue.columns * x.dtype.itemsize == SWIZZLE for x in self.staging.outputs)
            start, stop = (jnp.clip(edge - row, 0, CHUNK_ROWS) for edge in self.owned_rows)
            whole = stop - start == CHUNK_ROWS
            pl.when(whole)(lambda: copy(0, CHUNK_ROWS))

            @pl.when(~whole)
            def _() -> None:  # A copy's height is static, so a part of a chunk goes in small pieces.
                rest = stop - lax.rem(stop - start, jnp.int32(_FEW_ROWS))
                pl.loop(start, rest, step=_FEW_ROWS)(lambda first: copy(first, _FEW_ROWS))
                pl.loop(rest, stop)(lambda first: copy(first, 1))

        plgpu.commit_smem_to_gmem_group()
