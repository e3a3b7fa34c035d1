"""Fills a tile in shared memory with the rows that a `ScatterDesc` names. Hopper's TMA cannot gather.

Each thread of the producer copies 16 bytes at a time with cp.async, to the places that TMA would have given
them. Eight adjacent threads take 128 bytes of a row, so a warpgroup takes 16 rows at once.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref, nvvm, vector

from pallas_spec import ScatterDesc
from pallas_spec.descriptors.tensor import TILE_ROWS, TensorDesc
from pallas_spec.kernels.common.simt import (
    ACCESS_BYTES,
    GLOBAL,
    READ_ONLY,
    THREADS,
    from_registers,
    layout_of,
)
from pallas_spec.kernels.common.types import Index, Ref
from pallas_spec.kernels.gemm.groups import GatheredProduct
from pallas_spec.kernels.gemm.problem import SWIZZLE

_ROW_THREADS = SWIZZLE // ACCESS_BYTES
_ROWS = THREADS // _ROW_THREADS
_COPY = f"cp.async.cg.shared.global [$0], [$1], {ACCESS_BYTES}, $2;"  # With 0 for $2, it writes zeros.
_SCALAR = plgpu.Layout.WG_SPLAT(())
_INPUT = plgpu.RefType(**READ_ONLY)


def obstacle(product: GatheredProduct) -> str | None:
    """Returns why the kernel cannot read the gathered rows where they lie, or None."""
    if product.source.dtype.itemsize != 2:
        return "float32 rows would have to be rounded to tf32 as they are gathered"
    flat = lambda source, rows: dataclasses.replace(product, source=source, rows=rows).lanes.flattened()
    lanes = jax.eval_shape(flat, product.source, product.rows)
    aligned = 2 * math.gcd(lanes.stride, lanes.chunk_size) % ACCESS_BYTES == 0
    if lanes.chunk_size != product.source.shape[1] or not aligned or lanes.offsets.dtype != jnp.int32:
        return f"the gathered rows are no contiguous multiples of {ACCESS_BYTES} bytes"
    return None


def _thread() -> mgpu.FragmentedArray:
    """The thread's number in its warpgroup, for arithmetic with the scalars that inline code receives."""
    return mgpu.FragmentedArray.splat(utils.thread_idx(), (), is_signed=False) % THREADS


def _value(x: mgpu.FragmentedArray) -> ir.Value:
    return x.registers.item()


def _unsigned(x: ir.Value) -> mgpu.FragmentedArray:
    return mgpu.FragmentedArray.splat(x, (), is_signed=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gather:
    """The flat descriptor of a term's operand at `position`. In a kernel, it holds refs."""

    lanes: ScatterDesc
    position: int = dataclasses.field(metadata={"static": True})

    def offsets(self, desc: TensorDesc, first: Index, start: Index, stop: Index) -> Array:
        """Loads each thread's offsets for a tile from row `first`. Outside [start, stop) they are -1."""
        count = desc.stored_shape[0] // _ROWS
        layout = layout_of(count)
        result = plgpu.ShapeDtypeStruct((THREADS * count,), jnp.int32, layout=layout)

        @plgpu.inline_mgpu(arg_types=(_INPUT, _SCALAR, _SCALAR, _SCALAR), return_type=result)
        def load(_: Any, table: ir.Value, first: Any, start: Any, stop: Any) -> mgpu.FragmentedArray:
            i32, loaded = ir.IntegerType.get_signless(32), []
            for i in range(count):
                row = first + _thread() // _ROW_THREADS + i * _ROWS
                owned = _value((row >= start) & (row < stop))
                index = arith.index_castui(
                    ir.IndexType.get(), arith.select(owned, _value(row), mgpu.c(0, i32))
                )
                loaded.append(arith.select(owned, memref.load(table, [index]), mgpu.c(-1, i32)))
            packed = vector.from_elements(ir.VectorType.get((count,), i32), loaded)
            return from_registers([packed], result.shape, jnp.int32, layout)

        return load(self.lanes.offsets, *(jnp.int32(x).astype(jnp.uint32) for x in (first, start, stop)))

    def copy(self, desc: TensorDesc, tile: Ref, offsets: Array, column: Index) -> None:
        """Starts a group of copies from `column` of the rows on. Zeros stand for what does not exist."""
        (rows, columns), swizzle, itemsize = desc.stored_shape, desc.swizzle, desc.dtype.itemsize
        width = self.lanes.chunk_size * itemsize
        stride = self.lanes.stride * itemsize
        limit = self.lanes.limit
        assert swizzle is not None
        layout = layout_of(rows // _ROWS)

        @plgpu.inline_mgpu(arg_types=(_INPUT, plgpu.RefType(desc.transforms), layout, _SCALAR))
        def start(_: Any, x: ir.Value, tile: ir.Value, offsets: Any, column: Any) -> None:
            i8, i32, i64 = map(ir.IntegerType.get_signless, (8, 32, 64))
            # Find the thread's place in the first 16 rows by 128 bytes. The swizzle repeats in all others.
            row, byte = _thread() // _ROW_THREADS, _thread() % _ROW_THREADS * ACCESS_BYTES
            place = (row // TILE_ROWS * columns * itemsize + byte // swizzle * swizzle) * TILE_ROWS
            place += row % TILE_ROWS * swizzle + byte % swizzle
            place ^= place // SWIZZLE % (swizzle // ACCESS_BYTES) * ACCESS_BYTES
            place += _unsigned(llvm.ptrtoint(i32, utils.memref_ptr(tile)))
            byte += column * itemsize
            base = llvm.addrspacecast(llvm.PointerType.get(GLOBAL), utils.memref_ptr(x))
            base = utils.getelementptr(base, [arith.extui(i64, _value(byte))], i8)
            for i in range(rows // _ROWS):
                offset = _unsigned(vector.extract(_value(offsets), [], [i]))
                moved = arith.muli(arith.extui(i64, _value(offset)), mgpu.c(stride, i64))
                for j in range(0, columns * itemsize, SWIZZLE):
                    exists = _value((offset < limit) & (byte + j < width))
                    operands = [
                        _value(place + (i * _ROWS * columns * itemsize + j * TILE_ROWS)),
                        utils.getelementptr(utils.getelementptr(base, [moved], i8), [j], i8),
                        arith.select(exists, mgpu.c(ACCESS_BYTES, i32), mgpu.c(0, i32)),
                    ]
                    llvm.inline_asm(
                        ir.Type.parse("!llvm.void"), operands, _COPY, "r,l,r", has_side_effects=True
                    )
            nvvm.cp_async_commit_group()

        start(self.lanes.x, tile, offsets, jnp.int32(column).astype(jnp.uint32))


def wait(pending: int) -> None:
    """Waits for all but the last `pending` groups of the warpgroup's copies, and shows them to `wgmma`."""

    @plgpu.inline_mgpu()
    def wait_group(_: Any) -> None:
        nvvm.cp_async_wait_group(pending)

    wait_group()
    plgpu.commit_smem()
