"""The GEMM's epilogue: from a consumer's accumulators to global memory, a chunk at a time, through TMA."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.descriptors.tensor import TensorDesc, round_up
from pallas_spec.kernels.common.indices import divide, unravel
from pallas_spec.kernels.common.layouts import COLUMN, TILE, WARPGROUP_ROWS, along_columns, load
from pallas_spec.kernels.common.types import Barrier, Index, Ref
from pallas_spec.kernels.gemm.problem import SWIZZLE, Epilogue
from pallas_spec.notes import copied

CHUNK_ROWS = WARPGROUP_ROWS
_FEW_ROWS = 8
# From this many instructions an element, the chunks share one loop body. That costs a move for each
# element, and saves seconds of compilation.
_ROLLED_INSTRUCTIONS = 8


def chunked(epilogue: Epilogue, x: Any) -> TensorDesc:
    """`x` in the epilogue's chunks: one swizzle wide, or half that where many buffers need the room."""
    dtypes = (*epilogue.dtypes, *(view.dtype for view in epilogue.inputs))
    narrow = len(dtypes) <= 2 and all(jnp.dtype(dtype).itemsize == 2 for dtype in dtypes)
    block = (*[None] * (x.ndim - 2), CHUNK_ROWS, 64 if narrow else 32)
    return TensorDesc(x, block, access="swizzled", masked=(-2, -1))


def result_descs(epilogue: Epilogue, shape: tuple[int, int, int]) -> list[TensorDesc]:
    """The kernel's results [matrices, m, n], with rows padded to the 16 bytes that TMA needs."""
    padded = shape if epilogue.add_to is not None else (*shape[:2], round_up(shape[2], 8))
    return [chunked(epilogue, jax.ShapeDtypeStruct(padded, dtype)) for dtype in epilogue.dtypes]


class EpilogueDescs(NamedTuple):
    """What the epilogue reads."""

    inputs: Sequence[TensorDesc]
    bias: TensorDesc | None
    scale: Array | Ref | None  # float32 [1]: NaN if the results must be, and otherwise 1.

    @classmethod
    def of(cls, epilogue: Epilogue, shape: Sequence[int], width: int) -> "EpilogueDescs":
        """`shape` is that of the results, and `width` that of one consumer's tile."""
        inputs, bias, scale = [], None, None
        for x in epilogue.inputs:
            x = x.broadcast_to(shape)
            x = copied(x, "it is transposed") if chunked(epilogue, x).transposed else x
            inputs.append(chunked(epilogue, x).addressable())
        if epilogue.bias is not None:
            x = epilogue.bias.broadcast_to((*shape[:-2], shape[-1]))
            bias = TensorDesc(x, (*[None] * (x.ndim - 1), width), access="tma", masked=(-1,)).addressable()
        if epilogue.valid is not None:
            scale = jnp.where(epilogue.valid, 1, jnp.float32(jnp.nan)).reshape(1)
        return cls(inputs, bias, scale)


class Staging(NamedTuple):
    """The epilogue's shared memory, of which each of the two consumers has its own half."""

    results: Sequence[Ref]
    inputs: Sequence[Ref]
    inputs_ready: Barrier
    bias: Ref
    bias_ready: Barrier

    @classmethod
    def scratch(cls, x: EpilogueDescs, results: Sequence[TensorDesc], depth: int) -> "Staging":
        """`depth` chunks of each input and result. The parts that a call does not use are None."""
        ready = plgpu.Barrier(num_arrivals=len(x.inputs), num_barriers=2 * depth) if x.inputs else None
        bias = (None, None) if x.bias is None else (x.bias.smem(2), plgpu.Barrier(num_barriers=2))
        buffers = ([desc.smem(2, depth) for desc in descs] for descs in (results, x.inputs))
        return cls._make([*buffers, ready, *bias])


@dataclasses.dataclass(frozen=True)
class EpilogueTile:
    """One consumer's part of one tile, inside the kernel. TMA clips what overhangs the result."""

    epilogue: Epilogue
    operands: EpilogueDescs
    results: Sequence[TensorDesc]
    staging: Staging
    consumer: Array
    corner: tuple[Index, Index, Index]  # Matrix, row and column.
    shape: tuple[int, int]
    owned_rows: tuple[Index, Index] | None

    @property
    def _columns(self) -> int:
        return self.results[0].tile_shape[1]

    @property
    def _chunks(self) -> int:
        return math.prod(self.shape) // (CHUNK_ROWS * self._columns)

    @property
    def _depth(self) -> int:
        return self.staging.results[0].shape[1]

    def prefetch(self) -> None:
        """Starts the epilogue's loads ahead of the main loop: to shared memory what fits, the rest to L2."""
        if (bias := self.operands.bias) is not None:
            source = bias.starting_at(*unravel(self.corner[0], bias.shape[:-1]), self.corner[2])
            buffer, ready = self.staging.bias.at[self.consumer], self.staging.bias_ready.at[self.consumer]
            plgpu.copy_gmem_to_smem(source, buffer, ready)
        for index in range(self._chunks):
            if index < self._depth:
                self._fetch(index)
            else:
                for source in self._sources(index):
                    plgpu.async_prefetch(source)

    def store(self, products: Sequence[Array]) -> None:
        """Applies the epilogue to the accumulators' values, and starts storing the results."""
        scale = None if self.operands.scale is None else self.operands.scale[0]
        if self.operands.bias is not None:
            plgpu.barrier_wait(self.staging.bias_ready.at[self.consumer])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The tile before may have ended in any slot.

        def chunk(index: int) -> list[Array]:
            row, column = self._offset(index)
            return [x[row : row + CHUNK_ROWS, column : column + self._columns] for x in products]

        if self.epilogue.instructions < _ROLLED_INSTRUCTIONS or self._chunks == 1:
            for index in range(self._chunks):
                self._store_chunk(index, chunk(index), scale)
            return

        def step(index: Array, values: list[Array]) -> list[Array]:
            self._store_chunk(index, values, scale)
            # Registers cannot be indexed, so the next chunk moves into those that this one has left.
            return lax.switch(index, [functools.partial(chunk, i) for i in range(1, self._chunks)])

        lax.fori_loop(jnp.int32(0), jnp.int32(self._chunks), step, chunk(0))

    def _store_chunk(self, index: Index, products: Sequence[Array], scale: Array | None) -> None:
        # Add the bias, and read the other inputs.
        values, slot, (row, column) = list(products), self._slot(index), self._offset(index)
        if self.operands.bias is not None:
            bias = self.staging.bias.at[self.consumer, pl.ds(column, self._columns)]
            values[0] += along_columns(load(bias, COLUMN).astype(jnp.float32), values[0].shape)
        if self.staging.inputs:
            plgpu.barrier_wait(self._ready(index))
            values += [buffer[slot].astype(jnp.float32) for buffer in self.staging.inputs]
        results = self.epilogue.results(*values)
        # Stage the results, once the slot's last store has read it. Each chunk commits one group of copies.
        pl.when(index >= self._depth)(lambda: plgpu.wait_smem_to_gmem(self._depth - 1, wait_read_only=True))
        for buffer, result in zip(self.staging.results, results, strict=True):
            result = plgpu.layout_cast(result, TILE)  # A constant slope has none of its own.
            buffer[slot] = (result if scale is None else result * scale).astype(buffer.dtype)
        plgpu.commit_smem()
        # Store them, and refill the inputs' slot.
        self._send(slot, self.corner[1] + row, self.corner[2] + column)
        if self.staging.inputs:
            pl.when(index + self._depth < self._chunks)(lambda: self._fetch(index + self._depth))

    def _offset(self, index: Index) -> tuple[Index, Index]:
        row, column = divide(index, self.shape[1] // self._columns)
        return row * CHUNK_ROWS, column * self._columns

    def _slot(self, index: Index) -> tuple[Index, Index]:
        return self.consumer, divide(index, self._depth)[1]

    def _sources(self, index: Index) -> list[Ref]:
        (batch, top, left), (row, column) = self.corner, self._offset(index)
        corner = top + row, left + column
        return [x.starting_at(*unravel(batch, x.shape[:-2]), *corner) for x in self.operands.inputs]

    def _ready(self, index: Index) -> Barrier:
        return self.staging.inputs_ready.at[self.consumer * self._depth + self._slot(index)[1]]

    def _fetch(self, index: Index) -> None:
        for source, buffer in zip(self._sources(index), self.staging.inputs, strict=True):
            plgpu.copy_gmem_to_smem(source, buffer.at[self._slot(index)], self._ready(index))

    def _send(self, slot: tuple[Index, Index], row: Index, column: Index) -> None:
        def copy(first: Index, rows: int) -> None:
            for buffer, out in zip(self.staging.results, self.results, strict=True):
                plgpu.copy_smem_to_gmem(
                    buffer.at[*slot, pl.ds(first, rows)],
                    out.starting_at(self.corner[0], row + first, column).at[:rows],
                    commit_group=False,
                    reduction_op=None if self.epilogue.add_to is None else "add",
                )

        if self.owned_rows is None:
            copy(0, CHUNK_ROWS)
        else:
            # TMA swizzles by shared-memory address, so a copy may start at any multiple of 128 bytes.
            assert all(x.swizzle == SWIZZLE for x in self.results)
            start, stop = (jnp.clip(edge - row, 0, CHUNK_ROWS) for edge in self.owned_rows)
            whole = stop - start == CHUNK_ROWS
            pl.when(whole)(lambda: copy(0, CHUNK_ROWS))

            @pl.when(~whole)
            def _() -> None:  # A copy's height is static, so a part of a chunk goes in small pieces.
                rest = stop - lax.rem(stop - start, jnp.int32(_FEW_ROWS))
                pl.loop(start, rest, step=_FEW_ROWS)(lambda first: copy(first, _FEW_ROWS))
                pl.loop(rest, stop)(lambda first: copy(first, 1))

        plgpu.commit_smem_to_gmem_group()
