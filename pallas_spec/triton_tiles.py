"""Functions for use inside Triton kernels. Importing this module imports Triton."""

import triton
import triton.language as tl

from pallas_spec.triton_bridge.codegen import Tensor

INF = tl.constexpr(float("inf"))
NAN = tl.constexpr(float("nan"))


@triton.jit
def load_block(x: Tensor, index: tl.tuple, other: tl.constexpr = 0.0) -> tl.tensor:
    """The block of a descriptor at these indices of its `grid`, with `other` past the view's end."""
    pointers, inside = _block(x, index)
    return tl.load(pointers, inside, other)


@triton.jit
def store_block(x: Tensor, index: tl.tuple, values: tl.tensor) -> None:
    """Writes the part of a block that lies inside the view, in the view's dtype."""
    pointers, inside = _block(x, index)
    tl.store(pointers, values, inside)


@triton.jit
def _block(x: Tensor, index: tl.tuple) -> tl.tuple:
    pointers, inside = x.ptr, tl.full((), 1, tl.int1)
    for d in tl.static_range(x.ndim):
        at = index[d]
        if x.block[d] != 0:
            at = at * x.block[d] + tl.arange(0, x.block[d])
            pointers, inside = tl.expand_dims(pointers, -1), tl.expand_dims(inside, -1)
            if x.shape[d] % x.block[d] != 0:
                inside &= at < x.shape[d]
        pointers += at * x.strides[d]
    return pointers, inside


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    """a @ b + total in float32, where `total` may be None.

    For float32 operands, `precision` is "ieee", "tf32", or "rounded" if `b` holds tf32 values already.
    """
    if a.dtype == tl.float32 and precision != "ieee":
        a = _nearest_tf32(a)
        if precision == "tf32":
            b = _nearest_tf32(b)
    return tl.dot(a, b, total, input_precision="ieee" if precision == "ieee" else "tf32")


@triton.jit
def as_operand(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """float32 `x` as the tensor cores see it in a `dot` of `dtype` operands."""
    return _nearest_tf32(x) if dtype == tl.float32 else x.to(dtype).to(tl.float32)


@triton.jit
def _nearest_tf32(x: tl.tensor) -> tl.tensor:
    """The tensor cores would truncate, which biases every sum toward zero."""
    return tl.inline_asm_elementwise(
        "cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1
    )
