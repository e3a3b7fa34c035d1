"""How threads share chunks, and loads and stores at an address of each thread's own.

A thread takes one vector of columns, up to 16 bytes, from each lane of a tile of lanes. Adjacent threads take
adjacent vectors and go on into the next tile, so a warp serves several narrow chunks and none of it is idle.
Pallas addresses a ref for a whole warpgroup and cannot mask an access, so these accesses are inline PTX.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_spec.descriptors.scatter import ScatterDesc
from pallas_spec.kernels.common.types import Ref
from pallas_spec.kernels.rows.mosaic_sm80.layout import ACCESS_BYTES, THREADS

_PTX_TYPES = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}  # By the bytes of an access.
_GLOBAL = 1  # LLVM's address space.
# From jax 0.12 on, inline code must say that it only reads a kernel's input.
_READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}


def _layout(size: int) -> Any:
    """Returns the layout of an array of which each thread has `size` adjacent elements."""
    return plgpu.Layout.WG_STRIDED((THREADS * size,), vec_size=size)


def full(size: int, value: Any, dtype: Any) -> Array:
    """Gives each thread `size` copies of `value`."""
    return plgpu.layout_cast(jnp.full((THREADS * size,), value, dtype), _layout(size))


def _in_each_thread(emit: Callable[..., Any], *args: Any, size: int = 0, dtype: Any = None) -> Any:
    """Runs `emit` on the MLIR values of `args`: a memref for a ref, and a thread's vector for an array.

    It returns a vector of `size` elements of `dtype`, or if `size` is 0, writes to the ref.
    """
    ref_type = plgpu.RefType(**_READ_ONLY) if size else plgpu.RefType()
    kind = lambda x: _layout(x.size // THREADS) if isinstance(x, Array) else ref_type
    kinds = [None if x is None else kind(x) for x in args]
    result = plgpu.ShapeDtypeStruct((THREADS * size,), dtype, layout=_layout(size)) if size else None

    @plgpu.inline_mgpu(arg_types=kinds, return_type=result)
    def inlined(_: Any, *values: Any) -> Any:
        value = emit(*(x.registers.item() if isinstance(x, mgpu.FragmentedArray) else x for x in values))
        if not size:
            return None
        registers = np.empty(1, object)
        registers[0] = value
        layout, is_signed = _layout(size).to_mgpu(), utils.is_signed(dtype)
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=is_signed)

    return inlined(*args)


def _element(value: ir.Value, index: int = 0) -> ir.Value:
    return vector.extract(value, [], [index])


def select(flags: Array, if_true: Array, if_false: Array) -> Array:
    """Chooses each thread's whole vector by its flag."""
    emit = lambda flag, a, b: arith.select(_element(flag), a, b)
    return _in_each_thread(emit, flags, if_true, if_false, size=if_true.size // THREADS, dtype=if_true.dtype)


@dataclasses.dataclass(frozen=True)
class Rows:
    """A ref, in rows that start `stride` elements apart. Each thread sees its vector number `column` of them.

    A vector of more than 16 bytes lies in pieces, each in an equal part of the ref, so that a warp's accesses
    stay contiguous. Only memory that is private to these kernels has such vectors.
    """

    ref: Ref
    stride: int = 1
    size: int = 1  # The elements in a vector.
    column: Array | None = None

    @property
    def _pieces(self) -> int:
        return pl.cdiv(self.size * self.ref.dtype.itemsize, ACCESS_BYTES)

    @property
    def _bytes(self) -> int:
        """The bytes of one access."""
        return self.size * self.ref.dtype.itemsize // self._pieces

    def _pointers(
        self, ref: ir.Value, row: ir.Value, column: ir.Value | None, signed: bool
    ) -> list[ir.Value]:
        i8, i64 = map(ir.IntegerType.get_signless, (8, 64))
        itemsize, pieces = self.ref.dtype.itemsize, self._pieces

        def moved(pointer: ir.Value, index: ir.Value, step: int) -> ir.Value:
            index = index if index.type == i64 else (arith.extsi if signed else arith.extui)(i64, index)
            return utils.getelementptr(pointer, [arith.muli(index, mgpu.c(step, i64))], i8)

        first = llvm.addrspacecast(llvm.PointerType.get(_GLOBAL), utils.memref_ptr(ref))
        first = first if column is None else moved(first, _element(column), self._bytes)
        first = moved(first, _element(row), min(self.stride, self.ref.size) * itemsize // pieces)
        part = self.ref.size * itemsize // pieces
        return [first, *(moved(first, mgpu.c(i, i64), part) for i in range(1, pieces))]

    def load(self, rows: Array, where: Array | None = None) -> Array:
        """Loads each thread's vector of its row, or zeros where its flag is False."""
        dtype, words, signed = (
            self.ref.dtype,
            pl.cdiv(self._bytes, 4),
            jnp.issubdtype(rows.dtype, jnp.signedinteger),
        )
        ptx = f"ld.global.{_PTX_TYPES[self._bytes]} {_registers(0, words)}, [${words}];"
        if where is not None:
            ptx = "".join(f"mov.b32 ${i}, 0;\n" for i in range(words)) + f"@${words + 1} {ptx}"
        constraints = ",".join(["=&r"] * words + ["l"] + ["b"] * (where is not None))

        def emit(ref: ir.Value, row: ir.Value, column: ir.Value | None, flag: ir.Value | None) -> ir.Value:
            i32 = ir.IntegerType.get_signless(32)
            result = i32 if words == 1 else llvm.StructType.get_literal([i32] * words)
            loaded = []
            for pointer in self._pointers(ref, row, column, signed):
                operands = [pointer] if flag is None else [pointer, _element(flag)]
                got = llvm.inline_asm(result, operands, ptx, constraints, has_side_effects=True)
                loaded += [got] if words == 1 else [llvm.extractvalue(i32, got, [i]) for i in range(words)]
            if self._bytes < 4:
                loaded = [arith.trunci(ir.IntegerType.get_signless(8 * self._bytes), *loaded)]
            packed = vector.from_elements(ir.VectorType.get((len(loaded),), loaded[0].type), loaded)
            return vector.bitcast(ir.VectorType.get((self.size,), utils.dtype_to_ir_type(dtype)), packed)

        return _in_each_thread(emit, self.ref, rows, self.column, where, size=self.size, dtype=dtype)

    def store(self, rows: Array, values: Array, where: Array) -> None:
        """Rounds each thread's vector to the ref's dtype, and writes it to its row if its flag is True."""
        words, signed = pl.cdiv(self._bytes, 4), jnp.issubdtype(rows.dtype, jnp.signedinteger)
        ptx = f"@$0 st.global.{_PTX_TYPES[self._bytes]} [$1], {_registers(2, words)};"
        constraints = ",".join(["b", "l"] + ["r"] * words)

        def emit(
            ref: ir.Value, row: ir.Value, column: ir.Value | None, value: ir.Value, flag: ir.Value
        ) -> None:
            i32, word = (ir.IntegerType.get_signless(8 * n) for n in (4, min(self._bytes, 4)))
            packed = vector.bitcast(ir.VectorType.get((words * self._pieces,), word), value)
            for piece, pointer in enumerate(self._pointers(ref, row, column, signed)):
                data = [_element(packed, piece * words + i) for i in range(words)]
                data = data if word == i32 else [arith.extui(i32, *data)]
                operands = [_element(flag), pointer, *data]
                llvm.inline_asm(
                    ir.Type.parse("!llvm.void"), operands, ptx, constraints, has_side_effects=True
                )

        _in_each_thread(emit, self.ref, rows, self.column, values.astype(self.ref.dtype), where)


def adjacent(ref: Ref, first: Array, count: int, where: Array) -> list[Array]:
    """Loads `count` elements of a flat ref for each thread, from `first`, a multiple of `count`."""
    size = math.gcd(count, ACCESS_BYTES // ref.dtype.itemsize)
    vectors = [Rows(ref, size=size).load(first + i if i else first, where) for i in range(0, count, size)]

    def pick(values: Array, i: int) -> Array:
        emit = lambda x: vector.broadcast(ir.VectorType.get((1,), x.type.element_type), _element(x, i))
        return _in_each_thread(emit, values, size=1, dtype=values.dtype)

    return [pick(values, i) for values in vectors for i in range(size)]


def _registers(first: int, count: int) -> str:
    names = ", ".join(f"${first + i}" for i in range(count))
    return names if count == 1 else f"{{{names}}}"


class Thread(NamedTuple):
    """Each thread's tile of lanes, and its vector of their chunks. The last block may pass the last tile."""

    tile: Array
    column: Array
    size: int

    def chunks(self, desc: ScatterDesc) -> Rows:
        """Returns the descriptor's array, with a row for each offset."""
        return Rows(desc.x, desc.stride, self.size, self.column)

    def dense(self, ref: Ref) -> Rows:
        """Returns an array of shape [lanes, chunk_size]."""
        return Rows(ref, ref.shape[1], self.size, self.column)


class Threads:
    """The threads of a descriptor's kernel: `columns` for each tile, with vectors of `size` elements."""

    def __init__(self, desc: ScatterDesc) -> None:
        widest = ACCESS_BYTES // desc.dtype.itemsize
        self.size = math.gcd(desc.chunk_size, desc.stride, widest)  # What every chunk is aligned to.
        self.columns = desc.chunk_size // self.size

    def blocks(self, tiles: int) -> int:
        return pl.cdiv(tiles * self.columns, THREADS)

    def kernel(self, name: str, body: Callable[..., None], tiles: int, results: Sequence[Any] = ()) -> Any:
        """Returns a kernel that runs `body(thread, *operands, *results)`."""

        def block(*refs: Any) -> None:
            index = plgpu.broadcasted_iota(jnp.int32, (THREADS,), 0, layout=_layout(1))
            index += lax.axis_index("block") * THREADS
            tile = lax.div(index, jnp.int32(self.columns))
            body(Thread(tile, index - tile * self.columns, self.size), *refs)

        params = plgpu.CompilerParams(
            unsafe_no_auto_barriers=True,
            reduction_scratch_bytes=0,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        )
        grid: Any = {"grid": (self.blocks(tiles),), "grid_names": ("block",)}
        return plgpu.kernel(block, out_type=tuple(results), kernel_name=name, compiler_params=params, **grid)
