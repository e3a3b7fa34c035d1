"""Functions for use inside Triton kernels. Importing this module imports Triton."""

import triton
import triton.language as tl

from pallas_spec.triton_bridge.codegen import Tensor

INF = tl.constexpr(float("inf"))
NAN = tl.constexpr(float("nan"))


@triton.jit
def load_block(x: Tensor, index: tl.tuple, other: tl.constexpr = 0.0) -> tl.tensor:
    """Loads the block of a descriptor at these indices of its `grid`, with `other` past the view's end."""
    pointers, inside = block_pointers(x, index, x.block)
    return tl.load(pointers, inside, other)


@triton.jit
def store_block(x: Tensor, index: tl.tuple, values: tl.tensor) -> None:
    """Writes the part of a block that lies inside the view, in the view's dtype."""
    pointers, inside = block_pointers(x, index, x.block)
    tl.store(pointers, values, inside)


@triton.jit
def block_pointers(x: Tensor, index: tl.tuple, block: tl.tuple) -> tl.tuple:
    """Returns a block's pointers, and which lie inside the view. `block` is `x.block` or divides it."""
    pointers, inside = x.ptr, tl.full((), 1, tl.int1)
    # The block's start is a scalar, so a loop over blocks reuses the offsets within them.
    for d in tl.static_range(x.ndim):
        if block[d] == 0:
            pointers += index[d] * x.strides[d]
    for d in tl.static_range(x.ndim):
        if block[d] != 0:
            pointers += index[d] * block[d] * x.strides[d]
    for d in tl.static_range(x.ndim):
        if block[d] != 0:
            offsets = tl.arange(0, block[d])
            pointers = tl.expand_dims(pointers, -1) + offsets * x.strides[d]
            inside = tl.expand_dims(inside, -1)
            if x.shape[d] % x.block[d] != 0:
                inside &= index[d] * block[d] + offsets < x.shape[d]
    return pointers, inside


@triton.jit
def ragged_pointers(
    x: Tensor, index: tl.tuple, dim: tl.constexpr, start: tl.tensor, stop: tl.tensor
) -> tl.tuple:
    """Like `block_pointers`, in the part of a matrix from a run-time `start` to `stop` along `dim`."""
    pointers, inside = block_pointers(x, index, x.block)
    offsets = index[dim] * x.block[dim] + tl.arange(0, x.block[dim])
    return pointers + start * x.strides[dim], inside & tl.expand_dims(offsets < stop - start, 1 - dim)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    """Returns a @ b + total in float32, where `total` may be None.

    For float32 operands, `precision` is "ieee", "tf32", or "rounded" if `b` holds tf32 values already.
    """
    if a.dtype == tl.float32 and precision != "ieee":
        a = _nearest_tf32(a)
        if precision == "tf32":
            b = _nearest_tf32(b)
    return tl.dot(a, b, total, input_precision="ieee" if precision == "ieee" else "tf32")


@triton.jit
def as_operand(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds float32 `x` as the tensor cores do in a `dot` of `dtype` operands."""
    return _nearest_tf32(x) if dtype == tl.float32 else x.to(dtype).to(tl.float32)


@triton.jit
def _nearest_tf32(x: tl.tensor) -> tl.tensor:
    """Rounds to tf32. The tensor cores would truncate, which biases every sum toward zero."""
    return tl.inline_asm_elementwise(
        "cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1
    )
