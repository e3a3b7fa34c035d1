"""Example calls of the norms, softmax and rope."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_spec import Suite, Workload, view
from pallas_spec.kernels.rows import layer_norm, rms_norm, rope, softmax
from pallas_spec.triton_bridge import import_cleanly
from pallas_spec.workload import normal

NORM_SHAPES = ((32768, 4096), (131072, 576), (8192, 16384))
VOCABULARY_SHAPES = ((4096, 32768), (8192, 50257), (4096, 131072))
OF_COPY = "90% of copy"


def case_name(*numbers: int, grad: bool) -> str:
    return "x".join(map(str, numbers)) + ("-grad" if grad else "")


def _tokamax_norm(x: jax.Array, scale: jax.Array, offset: jax.Array | None = None) -> jax.Array:
    tokamax = import_cleanly("tokamax")
    return tokamax.layer_norm(x, scale, offset, subtract_mean=offset is not None, implementation="triton")


def _norm(
    fn: Callable[..., Any], rows: int, width: int, dtype: DTypeLike = jnp.bfloat16, grad: bool = True
) -> Workload:
    shapes = [(rows, width), (width,), (width,)] if fn is layer_norm else [(rows, width), (width,)]
    return Workload(
        name=case_name(rows, width, grad=grad),
        fn=fn,
        args=lambda: tuple(normal(seed, shape, dtype) for seed, shape in enumerate(shapes)),
        grad=tuple(range(len(shapes))) if grad else (),
        bytes=(5 if grad else 2) * rows * width * jnp.dtype(dtype).itemsize,
        peers={"tokamax": _tokamax_norm},
        target=f"{OF_COPY}; the backward 1.5x XLA" if grad else OF_COPY,
    )


def _norm_suite(fn: Callable[..., Any], small: Workload) -> Suite:
    return Suite(
        name=fn.__name__,
        dims="ROWSxWIDTH",
        example=(8192, 4096),
        build=functools.partial(_norm, fn),
        small=[small],
        board=[_norm(fn, *shape, grad=grad) for shape in NORM_SHAPES for grad in (False, True)],
    )


def _softmax(rows: int, width: int, dtype: DTypeLike = jnp.bfloat16, grad: bool = True) -> Workload:
    return Workload(
        name=case_name(rows, width, grad=grad),
        fn=softmax,
        args=lambda: (normal(0, (rows, width), dtype, 2.0),),
        grad=(0,) if grad else (),
        bytes=(5 if grad else 2) * rows * width * jnp.dtype(dtype).itemsize,
        target=f"{OF_COPY}; 2x XLA",
    )


def _rope(
    tokens: int, heads: int, head_dim: int, dtype: DTypeLike = jnp.bfloat16, interleaved: bool = False
) -> Workload:
    if head_dim % 2:
        raise ValueError(f"rope needs an even head_dim, but got {head_dim}.")
    return Workload(
        name=case_name(tokens, heads, head_dim, grad=False) + ("-interleaved" if interleaved else ""),
        fn=functools.partial(rope, interleaved=interleaved),
        args=lambda: (normal(0, (tokens, heads, head_dim), dtype), jnp.arange(tokens) % 4096),
        bytes=2 * tokens * heads * head_dim * jnp.dtype(dtype).itemsize,
        target=OF_COPY,
    )


def _rope_qkv(tokens: int, heads: int, kv_heads: int, head_dim: int) -> Workload:
    shape = tokens, heads + 2 * kv_heads, head_dim
    return Workload(
        name="qkv-" + case_name(tokens, heads, kv_heads, head_dim, grad=True),
        fn=functools.partial(rope, kv_heads=kv_heads),
        args=lambda: (normal(0, shape), jnp.arange(tokens) % 4096),
        grad=(0,),
        bytes=4 * math.prod(shape) * jnp.dtype(jnp.bfloat16).itemsize,
        target=OF_COPY,
    )


SUITES = [
    _norm_suite(
        rms_norm,
        Workload(
            name="residual-ragged-rows",
            fn=lambda x, skip, scale: rms_norm(x, scale, residual=skip, config={"vector": 8, "lanes": 32}),
            args=lambda: (normal(0, (13, 576)), normal(1, (13, 576)), normal(2, (576,), jnp.float32)),
            grad=(0, 1, 2),
        ),
    ),
    _norm_suite(layer_norm, _norm(layer_norm, 3, 1001, jnp.float32)),
    Suite(
        name="softmax",
        dims="ROWSxWIDTH",
        example=(2048, 32768),
        build=_softmax,
        small=[_softmax(3, 50257)],
        board=[*(_softmax(*shape, grad=False) for shape in VOCABULARY_SHAPES), _softmax(4096, 32768)],
    ),
    Suite(
        name="rope",
        dims="TOKENSxHEADSxHEAD_DIM",
        example=(8192, 32, 128),
        build=_rope,
        small=[
            Workload(
                name="heads-of-qkv",
                fn=lambda x, at: rope(view(x)[:, :, :2], at, config={"vector": 8, "lanes": 4, "heads": 2}),
                args=lambda: (normal(0, (2, 5, 4, 64)), 1000 * jnp.arange(10).reshape(2, 5)),
                grad=(0,),
            ),
            _rope_qkv(5, 4, 2, 64),
        ],
        board=[
            _rope(32768, 32, 128),
            _rope(131072, 9, 64),
            _rope(8192, 128, 128),
            _rope(32768, 32, 128, interleaved=True),
            _rope_qkv(32768, 32, 8, 128),
        ],
    ),
]
