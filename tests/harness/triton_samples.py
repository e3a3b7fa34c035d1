"""Small Triton kernels for the tests of the bridge."""

import triton
import triton.language as tl

from pallas_spec.triton_tiles import load_block, store_block


@triton.jit
def copy_blocks(x, out, factor):
    index = (tl.program_id(0), tl.program_id(1), tl.program_id(2))
    store_block(out, index, load_block(x, index).to(tl.float32) * factor)


@triton.jit
def reach(shape, strides, out):
    """The last row's offset over 1,024, and the bits that it was computed in."""
    offset = (tl.program_id(0) + shape[0] - 1) * strides[0]
    tl.store(out.ptr, offset // 1024)
    tl.store(out.ptr + 1, offset.dtype.primitive_bitwidth)


@triton.jit
def add_at(at, out):
    tl.atomic_add(out.ptr + at, 1.0)
