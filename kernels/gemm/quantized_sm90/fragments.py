"""From a tile of quantized weights in shared memory to wgmma's left operand in registers.

A fragment is 64 channels by one step of k. Thread `t` of quad `g` in warp `w` holds two of its rows. Any
channel may stand in any row, so each storage order takes the one that needs no shuffle:

    Contiguous      Read with         Row h of the thread is channel
    k               16-byte loads     16 w + 8 h + g
    n, 8 bits       ldmatrix.trans    16 w + 2 g + h
    n, 4 bits       ldmatrix.trans    32 (w / 2) + 4 g + 2 (w % 2) + h

`transposed` undoes that order in the accumulator, by naming a layout and moving nothing.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_spec.descriptors.quantized import FLOAT8
from pallas_spec.descriptors.tensor import TensorDesc
from pallas_spec.kernels.common import simt
from pallas_spec.kernels.common.layouts import TILE, WARPGROUP_ROWS, widen
from pallas_spec.kernels.common.types import Ref

CHANNELS = WARPGROUP_ROWS
_CHUNK = 16  # The bytes that a swizzle keeps together.

type Words = list[list[ir.Value]]  # The four registers from each of a thread's loads.


@dataclasses.dataclass(frozen=True)
class Fragments:
    """How the consumers read tiles [k, channels] of a descriptor."""

    desc: TensorDesc

    @property
    def depth(self) -> int:
        return self.desc.tile_shape[0]

    @property
    def row_distance(self) -> int:
        """Between a thread's two channels."""
        return 8 if self.desc.transposed else 1

    @property
    def layout(self) -> Any:
        """That of the transposed accumulator, [tokens, channels]."""
        warps: tuple[int, ...]
        tiles, warps, quad, thread = [(16,), (2,)], (-4,), -3, -7
        if self.desc.transposed:
            tiles, quad = [(16,), (8,)], -2
        elif self.desc.bits == 4:
            tiles, warps, quad, thread = [(32,), (4,), (2,)], (-5, -3), -4, -8
        tiling = plgpu.Tiling(((8, CHANNELS), (2, CHANNELS), *tiles, (1,)))
        return plgpu.Layout.TILED(tiling, warp_dims=warps, lane_dims=(quad, thread), vector_dim=-1)

    def first_channel(self) -> Array:
        """Returns that of each thread's first row."""
        warp, quad = simt.thread_index() >> 5, simt.thread_index() >> 2 & 7
        if self.desc.transposed:
            return 16 * warp + quad
        return 16 * warp + 2 * quad if self.desc.bits == 8 else 32 * (warp >> 1) + 4 * quad + 2 * (warp & 1)

    def transposed(self, accumulator: Array) -> Array:
        tokens = accumulator.shape[1]
        order = [4 * octet + 2 * row + e for octet in range(tokens // 8) for e in (0, 1) for row in (0, 1)]
        return simt.rearranged([accumulator], TILE, order, (tokens, CHANNELS), self.layout)

    def widened(self, tile: Ref, consumer: Array, dtype: Any) -> Array:
        """Returns a consumer's fragment in a 16-bit float, which holds every value exactly."""
        lane, warp, octets = simt.thread_index() & 31, simt.thread_index() >> 5, range(self.depth // 8)
        is_float, bits = self.desc.dtype in FLOAT8, self.desc.bits
        # Each register gets two values: in its first two bytes for float8, else at the bottom of each half.
        second = 4 if is_float else 8
        if not self.desc.transposed:
            offsets = [self._offset(k + lane, self._chunk(consumer)) for k in range(0, self.depth, 32)]
            instruction, own = "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16", 8 * (warp & 1)

            def pair(words: Words, own: ir.Value, octet: int, row: int) -> ir.Value:
                word = words[octet // 4][octet % 4]
                if is_float:
                    return utils.prmt(word, word, _i32(0x20 + 0x11 * row))
                return arith.shrui(word, _i32(8 * row) if bits == 8 else arith.addi(own, _i32(4 * row)))

        else:  # A quad's threads load the same 16 bytes, and each picks its own.
            first, chunks = CHANNELS * consumer + self.first_channel(), self.depth * bits // 8 // _CHUNK
            offsets = [self._offset(first + 8 * row, chunk) for chunk in range(chunks) for row in (0, 1)]
            instruction, place = "ld.shared.v4.b32", lane & 3
            own = 0x4440 + place if bits == 4 else 2 * place | (2 * place + 1) << second

            def pair(words: Words, own: ir.Value, octet: int, row: int) -> ir.Value:
                if bits == 8:
                    low, high = words[octet // 2 * 2 + row][octet % 2 * 2 :][:2]
                    return utils.prmt(low, high, own)
                return arith.muli(
                    utils.prmt(words[octet // 4 * 2 + row][octet % 4], _i32(0), own), _i32(0x1001)
                )

        def registers(words: Words, own: ir.Value) -> list[ir.Value]:
            pairs = [pair(words, own, octet, row) for octet in octets for row in (0, 1)]
            if is_float:
                return [arith.trunci(ir.IntegerType.get_signless(16), x) for x in pairs]
            return [_integers_to_floats(x, bits, dtype) for x in pairs]

        fragment = self._load(
            tile, instruction, offsets, own, registers, self.desc.dtype if is_float else dtype
        )
        return widen(fragment, dtype)

    def float8(self, tile: Ref, consumer: Array) -> Array:
        """Returns a consumer's fragment as it is, for the float8 tensor cores. A register holds four of k."""
        lane, warp, steps = simt.thread_index() & 31, simt.thread_index() >> 5, range(0, self.depth, 32)
        matrix, line, instruction = lane >> 3, lane & 7, "ldmatrix.sync.aligned.m8n8.x4.shared.b16"
        if self.desc.transposed:
            row = CHANNELS * consumer + 16 * warp + 8 * (matrix & 1) + line
            offsets = [self._offset(row, k // _CHUNK + (matrix >> 1)) for k in steps]
            registers: Callable[..., Any] = lambda words, _: [word for load in words for word in load]
            return self._load(
                tile, instruction, offsets, lane, registers, self.desc.dtype, plgpu.Layout.WGMMA_8BIT
            )
        # Two matrices each give a thread two of its four. Half of the threads swap them, to use all banks.
        k = 16 * (matrix >> 1) + 4 * (line >> 1) + 2 * (matrix & 1 ^ line >> 2) + (line & 1)
        offsets = [self._offset(first + k, self._chunk(consumer)) for first in steps]
        registers = lambda words, selector: [
            utils.prmt(load[i], load[i + 1], arith.addi(selector, _i32(0x1111 * row)))
            for load in words
            for i in (0, 2)
            for row in (0, 1)
        ]
        selector, instruction = 0x6420 ^ (lane >> 1 & 1) * 0x4444, instruction.replace("x4", "x4.trans")
        return self._load(
            tile, instruction, offsets, selector, registers, self.desc.dtype, plgpu.Layout.WGMMA_8BIT
        )

    def _chunk(self, consumer: Array) -> Array:
        """Where channels are contiguous, the 16 bytes of a row that hold a warp's."""
        return (4 * consumer + (simt.thread_index() >> 5)) >> (self.desc.bits == 4)

    def _offset(self, row: Array, chunk: Array | int) -> Array:
        """Returns where a chunk of a stored row lies. Tiles of 8 rows by one swizzle follow each other."""
        assert self.desc.swizzle is not None
        swizzle, row_bytes = self.desc.swizzle, self.desc.stored_shape[1] * self.desc.bits // 8
        column = _CHUNK * chunk
        start = (row & -8) * row_bytes + (column & -swizzle) * 8 + (row & 7) * swizzle
        return start + (column & swizzle - 1 ^ start >> 3 & swizzle - _CHUNK)

    def _load(
        self,
        tile: Ref,
        instruction: str,
        offsets: Sequence[Array],
        own: Array,
        registers: Callable[[Words, ir.Value], Sequence[ir.Value]],
        dtype: Any,
        layout: Any = TILE,
    ) -> Array:
        """Loads four words at each offset, in bytes, and makes a fragment of `registers(words, own)`."""
        shape, scalars = (CHANNELS, self.depth), [simt.layout_of(1)] * (len(offsets) + 1)
        arg_types = (plgpu.RefType(self.desc.transforms), *scalars)

        @plgpu.inline_mgpu(
            arg_types=arg_types, return_type=plgpu.ShapeDtypeStruct(shape, dtype, layout=layout)
        )
        def load(_: Any, tile: ir.Value, *arrays: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
            i32, (own, *offsets) = ir.IntegerType.get_signless(32), (simt.elements(x)[0] for x in arrays)
            base = llvm.ptrtoint(i32, utils.memref_ptr(tile))
            four = llvm.StructType.get_literal([i32] * 4)
            words = []
            for offset in offsets:
                ptx, address = f"{instruction} {{$0, $1, $2, $3}}, [$4];", arith.addi(base, offset)
                loaded = llvm.inline_asm(four, [address], ptx, "=r,=r,=r,=r,r", has_side_effects=True)
                words.append([llvm.extractvalue(i32, loaded, [i]) for i in range(4)])
            return simt.from_registers(registers(words, own), shape, dtype, layout)

        return load(tile, own, *offsets)


def _i32(value: int) -> ir.Value:
    return mgpu.c(value, ir.IntegerType.get_signless(32))


def _integers_to_floats(pair: ir.Value, bits: int, dtype: Any) -> ir.Value:
    """Puts each integer in the mantissa of a float whose last bit is worth 1, and subtracts that float."""
    kind, unit = ("f16", 0x6400) if dtype == jnp.float16 else ("bf16", 0x4300)
    sign, both = 1 << bits - 1, lambda half: _i32(half * 0x10001)
    field = lambda mask, flipped: arith.xori(arith.andi(pair, both(mask)), both(flipped))
    if bits == 8 and kind == "bf16":  # Its mantissa has 7 bits, so the sign doubles what is subtracted.
        operands = [field(sign - 1, unit), field(sign, unit)]
    else:
        operands = [field(2 * sign - 1, unit | sign), both(unit | sign)]
    return llvm.inline_asm(pair.type, operands, f"sub.rn.{kind}x2 $0, $1, $2;", "=r,r,r")
