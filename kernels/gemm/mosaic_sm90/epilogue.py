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

from pallas_spec.descriptors.tensor import Access, TensorDesc, round_up
from pallas_spec.kernels.common.indices import divide, unravel
from pallas_spec.kernels.common.layouts import TILE, WARPGROUP_ROWS, along_columns, load, store
from pallas_spec.kernels.common.types import Barrier, Index, Ref
from pallas_spec.kernels.gemm.problem import SWIZZLE, Epilogue
from pallas_spec.notes import copied

CHUNK_ROWS = WARPGROUP_ROWS
_FEW_ROWS = 8
# From this many instructions an element, the chunks share one loop body. That costs a move for each
# element, and saves seconds of compilation.
_ROLLED_INSTRUCTIONS = 8


def chunked(epilogue: Epilogue, x: Any, rows: int | None = None) -> TensorDesc:
    """`x` in the epilogue's chunks: one swizzle wide, or half that where many buffers need the room.

    Transposed accumulators give the `rows` of a chunk. Their 64 columns span the warps, and so stay together.
    """
    dtypes = (*epilogue.dtypes, *(view.dtype for view in epilogue.inputs))
    narrow = len(dtypes) <= 2 and all(jnp.dtype(dtype).itemsize == 2 for dtype in dtypes)
    columns = 64 if narrow or rows else 32
    access: Access = "swizzled" if columns * x.dtype.itemsize <= SWIZZLE else "tma"
    return TensorDesc(x, (*[None] * (x.ndim - 2), rows or CHUNK_ROWS, columns), access, masked=(-2, -1))


def result_descs(
    epilogue: Epilogue, shape: tuple[int, int, int], rows: int | None = None
) -> list[TensorDesc]:
    """The kernel's results [matrices, m, n], with rows padded to the 16 bytes that TMA needs."""
    columns = shape[2] if epilogue.add_to is not None else round_up(shape[2], 8)
    describe = lambda dtype, n: chunked(epilogue, jax.ShapeDtypeStruct((*shape[:2], n), dtype), rows)
    # Mosaic does not clip a store that is contiguous and not swizzled. So only a single row may be, and
    # whole.
    unclipped = lambda dtype: describe(dtype, max(round_up(columns, 64), 128))
    return [
        desc if (desc := describe(dtype, columns)).swizzle else unclipped(dtype) for dtype in epilogue.dtypes
    ]


class EpilogueDescs(NamedTuple):
    """What the epilogue reads."""

    inputs: Sequence[TensorDesc]
    biases: Sequence[TensorDesc]
    scale: Array | Ref | None  # float32 [1]: NaN if the results must be, and otherwise 1.

    @classmethod
    def of(
        cls, epilogue: Epilogue, shape: Sequence[int], width: int, rows: int | None = None
    ) -> "EpilogueDescs":
        """`shape` is that of the results, and `width` that of one consumer's tile."""
        inputs, biases, scale = [], [], None
        for x in epilogue.inputs:
            x = x.broadcast_to(shape)
            x = copied(x, "it is transposed") if chunked(epilogue, x).transposed else x
            inputs.append(chunked(epilogue, x, rows).addressable())
        for x in epilogue.biases:
            x = x.broadcast_to(jnp.broadcast_shapes(x.shape, (*shape[:-2], shape[-1])))
            biases.append(TensorDesc(x, (*[None] * (x.ndim - 1), width), "tma", masked=(-1,)).addressable())
        if epilogue.valid is not None:
            scale = jnp.where(epilogue.valid, 1, jnp.float32(jnp.nan)).reshape(1)
        return cls(inputs, biases, scale)


class Staging(NamedTuple):
    """The epilogue's shared memory, of which each of the two consumers has its own half."""

    results: Sequence[Ref]
    inputs: Sequence[Ref]
    inputs_ready: Barrier
    biases: Sequence[Ref]
    biases_ready: Barrier

    @classmethod
    def scratch(cls, x: EpilogueDescs, results: Sequence[TensorDesc], depth: int) -> "Staging":
        """`depth` chunks of each input and result. The barriers that a call does not use are None."""
        ready = lambda descs, n: plgpu.Barrier(num_arrivals=len(descs), num_barriers=2 * n) if descs else None
        buffers = ([desc.smem(2, depth) for desc in descs] for descs in (results, x.inputs))
        biases = [desc.smem(2) for desc in x.biases]
        return cls._make([*buffers, ready(x.inputs, depth), biases, ready(x.biases, 1)])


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
    batch: Index  # Of the biases.
    layout: Any = TILE  # Of the products.

    @property
    def _rows(self) -> int:
        return self.results[0].tile_shape[0]

    @property
    def _columns(self) -> int:
        return self.results[0].tile_shape[1]

    @property
    def _chunks(self) -> int:
        return math.prod(self.shape) // (self._rows * self._columns)

    @property
    def _depth(self) -> int:
        return self.staging.results[0].shape[1]

    def prefetch(self) -> None:
        """Starts the epilogue's loads ahead of the main loop: to shared memory what fits, the rest to L2."""
        for bias, buffer in zip(self.operands.biases, self.staging.biases, strict=True):
            source = bias.starting_at(*unravel(self.batch, bias.shape[:-1]), self.corner[2])
            ready = self.staging.biases_ready.at[self.consumer]
            plgpu.copy_gmem_to_smem(source, buffer.at[self.consumer], ready)
        for index in range(self._chunks):
            if index < self._depth:
                self._fetch(index)
            else:
                for source in self._sources(index):
                    plgpu.async_prefetch(source)

    def store(self, products: Sequence[Array]) -> None:
        """Applies the epilogue to the accumulators' values, and starts storing the results."""
        scale = None if self.operands.scale is None else self.operands.scale[0]
        if self.operands.biases:
            plgpu.barrier_wait(self.staging.biases_ready.at[self.consumer])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The tile before may have ended in any slot.

        def chunk(index: int) -> list[Array]:
            row, column = self._offset(index)
            return [x[row : row + self._rows, column : column + self._columns] for x in products]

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
        # Add the biases, and read the other inputs.
        values, slot, (row, column) = list(products), self._slot(index), self._offset(index)
        for i, buffer in enumerate(self.staging.biases):
            bias = load(buffer.at[self.consumer, pl.ds(column, self._columns)], self.layout.reduce(0))
            values[i] += plgpu.layout_cast(
                along_columns(bias.astype(jnp.float32), values[i].shape), self.layout
            )
        if self.staging.inputs:
            plgpu.barrier_wait(self._ready(index))
            values += [self._read(buffer.at[slot]).astype(jnp.float32) for buffer in self.staging.inputs]
        results = self.epilogue.results(*values)
        # Stage the results, once the slot's last store has read it. Each chunk commits one group of copies.
        pl.when(index >= self._depth)(lambda: plgpu.wait_smem_to_gmem(self._depth - 1, wait_read_only=True))
        for buffer, result in zip(self.staging.results, results, strict=True):
            result = plgpu.layout_cast(result, self.layout)  # A constant slope has none of its own.
            self._write(buffer.at[slot], (result if scale is None else result * scale).astype(buffer.dtype))
        plgpu.commit_smem()
        # Store them, and refill the inputs' slot.
        self._send(slot, self.corner[1] + row, self.corner[2] + column)
        if self.staging.inputs:
            pl.when(index + self._depth < self._chunks)(lambda: self._fetch(index + self._depth))

    def _read(self, chunk: Ref) -> Array:
        return chunk[...] if self.layout is TILE else load(chunk, self.layout)

    def _write(self, chunk: Ref, value: Array) -> None:
        if self.layout is TILE:
            chunk[...] = value
        else:
            store(chunk, value)

    def _offset(self, index: Index) -> tuple[Index, Index]:
        row, column = divide(index, self.shape[1] // self._columns)
        return row * self._rows, column * self._columns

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
                    predicate=None if out.swizzle else jnp.asarray(column < out.shape[2]),
                    commit_group=False,
                    reduction_op=None if self.epilogue.add_to is None else "add",
                )

        if self.owned_rows is None:
            copy(0, self._rows)
        else:
            # TMA swizzles by shared-memory address, so a copy may start at any multiple of 128 bytes.
            assert all(x.block_bytes // self._rows % SWIZZLE == 0 for x in self.results)
            start, stop = (jnp.clip(edge - row, 0, self._rows) for edge in self.owned_rows)
            whole = stop - start == self._rows
            pl.when(whole)(lambda: copy(0, self._rows))

            @pl.when(~whole)
            def _() -> None:  # A copy's height is static, so a part of a chunk goes in small pieces.
                rest = stop - lax.rem(stop - start, jnp.int32(_FEW_ROWS))
                pl.loop(start, rest, step=_FEW_ROWS)(lambda first: copy(first, _FEW_ROWS))
                pl.loop(rest, stop)(lambda first: copy(first, 1))

        plgpu.commit_smem_to_gmem_group()
