"""Code for single threads in a Mosaic GPU kernel: each has its own values, addresses and predicates.

Pallas addresses a ref for a whole warpgroup and cannot mask an access, so these accesses are inline PTX.
A thread's values are its part of a flat array: one element, or a vector of adjacent ones.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_spec.descriptors.view import View
from pallas_spec.kernels.common.types import Ref
from pallas_spec.notes import copied

THREADS = 128  # Of a warpgroup.
ACCESS_BYTES = 16  # The most that a thread loads or stores at once.
_PTX_TYPES = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}  # By the bytes of an access.
GLOBAL = 1  # LLVM's address space.
# From jax 0.12 on, inline code must say that it only reads a kernel's input.
READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}


def layout_of(size: int) -> Any:
    """Returns the layout of an array of which each thread has `size` adjacent elements."""
    return plgpu.Layout.WG_STRIDED((THREADS * size,), vec_size=size)


def full(size: int, value: Any, dtype: Any) -> Array:
    """Gives each thread `size` copies of `value`."""
    return plgpu.layout_cast(jnp.full((THREADS * size,), value, dtype), layout_of(size))


def _in_each_thread(
    emit: Callable[..., Any], *args: Any, size: int = 0, dtype: Any = None, writes: bool = False
) -> Any:
    """Runs `emit` on the MLIR values of `args`: a memref for a ref, and a thread's vector for an array.

    It returns a vector of `size` elements of `dtype`, or nothing if `size` is 0.
    """
    ref_type = plgpu.RefType() if writes else plgpu.RefType(**READ_ONLY)
    kind = lambda x: layout_of(x.size // THREADS) if isinstance(x, Array) else ref_type
    kinds = [None if x is None else kind(x) for x in args]
    result = plgpu.ShapeDtypeStruct((THREADS * size,), dtype, layout=layout_of(size)) if size else None

    @plgpu.inline_mgpu(arg_types=kinds, return_type=result)
    def inlined(_: Any, *values: Any) -> Any:
        value = emit(*(x.registers.item() if isinstance(x, mgpu.FragmentedArray) else x for x in values))
        if not size:
            return None
        return from_registers([value], (THREADS * size,), dtype, layout_of(size))

    return inlined(*args)


def from_registers(
    values: Sequence[ir.Value], shape: tuple[int, ...], dtype: Any, layout: Any
) -> mgpu.FragmentedArray:
    """In inline code, returns the array whose registers have the bits of `values`, in order."""
    layout, registers = layout.to_mgpu(), np.empty(len(values), object)
    kind = layout.registers_element_type(utils.dtype_to_ir_type(dtype))
    for i, value in enumerate(values):
        registers[i] = utils.bitcast(value, kind)
    registers = registers.reshape(layout.registers_shape(shape))
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=utils.is_signed(dtype))


def elements(x: mgpu.FragmentedArray) -> list[ir.Value]:
    """In inline code, returns a thread's elements of an array, in the order of its registers."""
    return [_element(register, i) for register in x.registers.flat for i in range(register.type.shape[0])]


def rearranged(
    arrays: Sequence[Array], given: Any, order: Sequence[int], shape: tuple[int, ...], layout: Any
) -> Array:
    """Returns an array in `layout`, for which `order` picks among each thread's elements of `arrays`.

    That only renames registers. `given` is the layout of `arrays`.
    """
    dtype = arrays[0].dtype
    result = plgpu.ShapeDtypeStruct(shape, dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=[given] * len(arrays), return_type=result)
    def rename(_: Any, *arrays: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        own = [*itertools.chain(*map(elements, arrays))]
        kind = layout.to_mgpu().registers_element_type(arrays[0].mlir_dtype)
        vectors = [
            vector.from_elements(kind, [own[i] for i in at]) for at in itertools.batched(order, kind.shape[0])
        ]
        return from_registers(vectors, shape, dtype, layout)

    return rename(*arrays)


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

        first = llvm.addrspacecast(llvm.PointerType.get(GLOBAL), utils.memref_ptr(ref))
        first = first if column is None else moved(first, _element(column), self._bytes)
        first = moved(first, _element(row), min(self.stride, self.ref.size) * itemsize // pieces)
        part = self.ref.size * itemsize // pieces
        return [first, *(moved(first, mgpu.c(i, i64), part) for i in range(1, pieces))]

    def load(self, rows: Array, where: Array | None = None) -> Array:
        """Loads each thread's vector of its row, or zeros where its flag is False."""
        dtype = self.ref.dtype
        words = pl.cdiv(self._bytes, 4)
        signed = jnp.issubdtype(rows.dtype, jnp.signedinteger)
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

    def prefetch(self, rows: Array) -> None:
        """Asks the L2 cache for each thread's row."""

        def emit(ref: ir.Value, row: ir.Value) -> None:
            operands, ptx = self._pointers(ref, row, None, True), "prefetch.global.L2 [$0];"
            llvm.inline_asm(ir.Type.parse("!llvm.void"), operands, ptx, "l", has_side_effects=True)

        _in_each_thread(emit, self.ref, rows)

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

        _in_each_thread(emit, self.ref, rows, self.column, values.astype(self.ref.dtype), where, writes=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Strided:
    """A view of any static strides, for threads that work out their own offsets in its flat base."""

    ref: Ref
    moved: Ref | None  # int32 [1]: what traced indices add to every offset.
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    strides: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    start: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, x: View, unit: int = 1) -> "Strided":
        """Offsets, and indices into the last dimension, count vectors of `unit` adjacent elements."""
        x = x if x.is_static else copied(x, "its strides or offset are run-time values")
        strides = (*(s // unit for s in x.strides[:-1]), x.strides[-1])
        if isinstance(x.base, jax.ShapeDtypeStruct):
            return cls(x.base, None, x.shape, strides, x.offset // unit)  # type: ignore[arg-type]
        moves = [idx.clamped * (idx.stride // unit) for idx in x.traced if idx.stride]
        moved: Any = sum(moves[1:], moves[0])[None] if moves else None
        return cls(x.base.ravel(), moved, x.shape, strides, x.offset // unit)

    def offset(self, *indices: Any) -> Array:
        terms = (i * stride for i, stride, n in zip(indices, self.strides, self.shape) if n > 1)
        start = self.start if self.moved is None else self.start + self.moved[0]
        return sum(terms, full(1, 0, jnp.int32) + start)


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


def thread_index() -> Array:
    """Returns each thread's number in its warpgroup."""
    return plgpu.broadcasted_iota(jnp.int32, (THREADS,), 0, layout=layout_of(1))


def kernel(name: str, body: Callable[..., None], blocks: int, results: Sequence[Any] = ()) -> Any:
    """Returns a kernel that runs `body(index, *operands, *results)`, with each thread's index in the grid."""
    block = lambda *refs: body(thread_index() + lax.axis_index("block") * THREADS, *refs)
    params = plgpu.CompilerParams(
        unsafe_no_auto_barriers=True,
        reduction_scratch_bytes=0,
        lowering_semantics=plgpu.LoweringSemantics.Lane,
    )
    grid: Any = {"grid": (blocks,), "grid_names": ("block",)}
    return plgpu.kernel(block, out_type=tuple(results), kernel_name=name, compiler_params=params, **grid)
