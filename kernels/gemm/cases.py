"""Workloads for the matrix products."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_spec import Quantized, Suite, Workload, backend, quantize, specialize, view
from pallas_spec.kernels.gemm import gated_linear_unit, gated_mlp, matmul, ragged_dot
from pallas_spec.kernels.gemm.gated_ops import RECOMPUTED_WIDTH
from pallas_spec.kernels.gemm.ops import uneven_sizes
from pallas_spec.triton_bridge import import_cleanly
from pallas_spec.workload import normal


def _product(
    label: str,
    fn: Callable[..., Any],
    shape: tuple[int, int, int],
    args: Callable[[], tuple[Any, ...]],
    *,
    dtype: DTypeLike,
    products: int = 1,
    elements: int = 0,
    grad: tuple[int, ...] = (),
    **fields: Any,
) -> Workload:
    """Makes a workload that reads `elements` beside the operands. Gradients read all again and write it."""
    m, k, n = shape
    passes = 3 if grad else 1
    return Workload(
        name=f"{label}{m}x{k}x{n}",
        fn=fn,
        args=args,
        grad=grad,
        flops=passes * 2 * products * m * k * n,
        bytes=(passes * (m * k + products * k * n + elements) + (1 + bool(grad)) * m * n)
        * jnp.dtype(dtype).itemsize,
        **fields,
    )


def _operands(m: int, k: int, dtype: DTypeLike, *weights: tuple[int, ...]) -> tuple[jax.Array, ...]:
    return normal(0, (m, k), dtype), *(normal(1 + i, w, dtype, k**-0.5) for i, w in enumerate(weights))


def _plain(m: int, k: int, n: int, dtype: DTypeLike = jnp.bfloat16) -> Workload:
    args = functools.partial(_operands, m, k, dtype, (k, n))
    return _product(
        "", matmul, (m, k, n), args, dtype=dtype, peers={"cublas": jnp.matmul}, target="level with cuBLAS"
    )


def _stacked(m: int, k: int, n: int, dtype: DTypeLike = jnp.bfloat16, **fields: Any) -> Workload:
    """A layer of weights that are stacked and stored transposed, at a run-time index."""
    return _product(
        "layer-",
        lambda x, stack, layer: matmul(x, view(stack)[layer].T),
        (m, k, n),
        lambda: (*_operands(m, k, dtype, (3, n, k)), jnp.int32(1)),
        dtype=dtype,
        peers={"xla": lambda x, stack, layer: x @ stack[layer].T},
        target="level with cuBLAS, with no copy",
        **fields,
    )


def _fused(m: int, k: int, n: int, dtype: DTypeLike = jnp.bfloat16, **fields: Any) -> Workload:
    return _product(
        "epilogue-",
        lambda x, w, bias, residual: matmul(x, w, bias=bias, activation=jax.nn.silu, residual=residual),
        (m, k, n),
        functools.partial(_operands, m, k, dtype, (k, n), (n,), (m, n)),
        dtype=dtype,
        elements=m * n,
        peers={"xla": lambda x, w, bias, residual: jax.nn.silu(x @ w + bias) + residual},
        target="1.2x XLA",
        **fields,
    )


def _quantized(
    m: int, k: int, n: int, dtype: DTypeLike, block: tuple[int | None, int], both: bool = False
) -> Workload:
    """Weights in a narrow format, or `both` factors, beside cuBLAS on the same numbers in bfloat16."""

    def args() -> tuple[Any, ...]:
        x, w = _operands(m, k, jnp.bfloat16, (k, n))
        narrow = quantize(x, dtype, (1, 128)) if both else x, quantize(w, dtype, block)
        return *narrow, *(y.dequantize() if isinstance(y, Quantized) else y for y in narrow)

    weights = k * n * jax.dtypes.itemsize_bits(dtype) // 8 + 2 * k * n // ((block[0] or k) * block[1])
    return Workload(
        name=f"{jnp.dtype(dtype).name}-{m}x{k}x{n}",
        fn=lambda x, w, *_: matmul(x, w),
        args=args,
        flops=2 * m * k * n,
        bytes=weights + (2 - both) * m * k + 2 * m * n,
        peers={"cublas in bfloat16": lambda x, w, wide_x, wide_w: wide_x @ wide_w},
        target="1.6x cuBLAS in bfloat16" if both else "85% of copy",
    )


def _tokamax_gated(x: jax.Array, w_gate: jax.Array, w_up: jax.Array) -> jax.Array:
    tokamax = import_cleanly("tokamax")
    return tokamax.gated_linear_unit(x, (w_gate, w_up), activation=jax.nn.silu, implementation="mosaic")


def _gated(m: int, k: int, n: int, dtype: DTypeLike = jnp.bfloat16) -> Workload:
    return _product(
        "",
        gated_linear_unit,
        (m, k, n),
        functools.partial(_operands, m, k, dtype, (k, n), (k, n)),
        dtype=dtype,
        products=2,
        grad=(0, 1, 2),
        peers={"xla": lambda x, gate, up: jax.nn.silu(x @ gate) * (x @ up), "tokamax": _tokamax_gated},
        target="1.25x XLA, and ahead of Tokamax" if k <= 1024 else "ahead of XLA and Tokamax",
    )


def _mlp(m: int, k: int, n: int, dtype: DTypeLike = jnp.bfloat16) -> Workload:
    def tokamax(x: jax.Array, w_gate: jax.Array, w_up: jax.Array, w_down: jax.Array) -> jax.Array:
        return _tokamax_gated(x, w_gate, w_up) @ w_down

    return Workload(
        name=f"{m}x{k}x{n}",
        fn=gated_mlp,
        args=lambda: (*_operands(m, k, dtype, (k, n), (k, n)), normal(3, (n, k), dtype, n**-0.5)),
        grad=(0, 1, 2, 3),
        flops=18 * m * k * n,
        bytes=(5 * m * k + 9 * k * n) * jnp.dtype(dtype).itemsize,
        peers={
            "xla": lambda x, gate, up, down: (jax.nn.silu(x @ gate) * (x @ up)) @ down,
            "tokamax": tokamax,
        },
        target=_gated(m, k, n).target,
    )


def tokamax_ragged(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
    tokamax = import_cleanly("tokamax")
    return tokamax.ragged_dot(lhs, rhs, sizes, implementation="mosaic")


def _ragged(groups: int, m: int, k: int, n: int, dtype: DTypeLike = jnp.bfloat16) -> Workload:
    def args() -> tuple[jax.Array, ...]:
        sizes = uneven_sizes(np.random.default_rng(0), m, groups)
        return *_operands(m, k, dtype, (groups, k, n)), jnp.asarray(sizes)

    return _product(
        f"{groups}x",
        ragged_dot,
        (m, k, n),
        args,
        dtype=dtype,
        elements=(groups - 1) * k * n,
        grad=(0, 1),
        peers={"xla": jax.lax.ragged_dot, "tokamax": tokamax_ragged},
        target="1.25x the best JAX peer",
    )


def strides(m: int, k: int, n: int) -> Workload:
    """Shows what static strides gain. The operands are parts of wider arrays, and each form knows less."""
    parts = lambda x, w: (view(x)[:, k:], view(w)[:, n:])

    def knowing(*static: int) -> Callable[..., jax.Array]:
        specialized = specialize(lambda a, b: matmul(a, b), strides={"a": static, "b": static})

        def form(x: jax.Array, w: jax.Array) -> jax.Array:
            with backend("triton"):
                return specialized(*parts(x, w))

        return form

    return _product(
        "strides-",
        lambda x, w: matmul(*parts(x, w)),
        (m, k, n),
        lambda: (normal(0, (m, 2 * k)), normal(1, (k, 2 * n), scale=k**-0.5)),
        dtype=jnp.bfloat16,
        forms={
            "triton, static strides": knowing(0, 1),
            "triton, run-time row strides": knowing(1),
            "triton, run-time strides": knowing(),
        },
        target="level with cuBLAS, with no copy",
    )


SUITES = (
    Suite(
        name="matmul",
        dims="MxKxN",
        example=(4096, 4096, 4096),
        build=_plain,
        small=(_fused(72, 128, 192, jnp.float16, grad=(0, 1, 2, 3)), _stacked(1, 128, 64)),
        board=(
            _plain(4096, 4096, 4096),
            _plain(8192, 4096, 14336),
            _plain(16, 4096, 14336),
            _stacked(8192, 4096, 14336),
            _fused(16384, 576, 1536),
            _fused(8192, 768, 3072),
            strides(4096, 4096, 4096),
            _quantized(16, 4096, 14336, jnp.int8, (None, 1)),
            _quantized(16, 4096, 14336, jnp.int4, (128, 1)),
            _quantized(8192, 4096, 14336, jnp.float8_e4m3fn, (128, 128), both=True),
        ),
    ),
    Suite(
        name="gated_linear_unit",
        dims="MxKxN",
        example=(16384, 576, 1536),
        build=_gated,
        small=(_gated(72, 64, 128),),
        board=(_gated(16384, 576, 1536), _gated(8192, 4096, 14336)),
    ),
    Suite(
        name="gated_mlp",
        dims="TOKENSxWIDTHxHIDDEN",
        example=(16384, 2048, 8192),
        build=_mlp,
        small=(_mlp(40, RECOMPUTED_WIDTH + 64, 64),),
        board=(_mlp(16384, 576, 1536), _mlp(8192, 4096, 14336)),
    ),
    Suite(
        name="ragged_dot",
        dims="GROUPSxMxKxN",
        example=(8, 16384, 4096, 4096),
        build=_ragged,
        small=(_ragged(2, 104, 64, 64),),
        board=(_ragged(8, 16384, 4096, 4096), _ragged(64, 32768, 2048, 1024)),
    ),
)
