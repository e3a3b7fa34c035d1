"""Example calls of the functions on a paged KV cache."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_spec import quantize, view
from pallas_spec.kernels.flash import attention
from pallas_spec.kernels.paged import append_pages, paged_attention, rope_and_append
from pallas_spec.kernels.paged.ops import typical_sequences, typical_starts
from pallas_spec.kernels.rows import rope
from pallas_spec.workload import Suite, Workload, normal


def _cache(
    batch: int, context: int, kv_heads: int, size: int, page: int, dtype: Any
) -> tuple[Any, np.ndarray]:
    """Returns a function that builds key pages, value pages, table and lengths; and the lengths."""
    max_pages = -(-context // page)
    table, lengths = typical_sequences(np.random.default_rng(0), batch * max_pages, page, batch, max_pages)
    lengths = lengths.clip(max=context)
    pages = lambda seed: normal(seed, (batch * max_pages, page, kv_heads, size), dtype)
    return lambda: (pages(1), pages(2), jnp.asarray(table), jnp.asarray(lengths)), lengths


def _gather_then_attend(backend: Any, q: Array, k: Array, v: Array, table: Array, lengths: Array) -> Array:
    k, v = (jax.lax.collapse(pages[table], 1, 3) for pages in (k, v))
    limits: Any = {"query_seq_lengths": jnp.ones_like(lengths), "key_value_seq_lengths": lengths}
    return jax.nn.dot_product_attention(q, k, v, implementation=backend, **limits)


def _decode(
    *shape: int, dtype: Any = jnp.bfloat16, queries: int = 1, grad: tuple[int, ...] = (), **options: Any
) -> Workload:
    batch, context, heads, kv_heads, size, page = shape
    cache, lengths = _cache(batch, context, kv_heads, size, page, dtype)
    live = int(lengths.clip(max=options.get("local_window_size", context) + queries).sum())
    peers = {f"gather+{name}": functools.partial(_gather_then_attend, name) for name in ("xla", "cudnn")}
    return Workload(
        name="-".join(["x".join(map(str, shape)), f"q{queries}", *options, jnp.dtype(dtype).name]),
        fn=functools.partial(paged_attention, **options),
        args=lambda: (normal(0, (batch, queries, heads, size), dtype), *cache()),
        grad=grad,
        flops=4 * live * queries * heads * size,
        bytes=2 * live * kv_heads * size * jnp.dtype(dtype).itemsize,
        peers=peers if queries == 1 and not options else {},
        target="85% of copy; 2x gathering the pages for XLA or cuDNN",
    )


def _float8(*shape: int) -> Workload:
    wide = _decode(*shape)

    def args() -> tuple[Any, ...]:
        q, k, v, *sequences = wide.args()
        return q, *(quantize(x, jnp.float8_e4m3fn, (None, None, 1, None)) for x in (k, v)), *sequences

    name = f"{'x'.join(map(str, shape))}-float8"
    return dataclasses.replace(
        wide, name=name, args=args, bytes=wide.bytes / 2, peers={}, target="85% of copy"
    )


def _latent(batch: int, context: int, heads: int, page: int = 64) -> Workload:
    """Keys of 576 and values of 512 in one cache, as DeepSeek's models have."""
    cache, lengths = _cache(batch, context, 1, 576, page, jnp.bfloat16)
    return Workload(
        name=f"latent-{batch}x{context}x{heads}",
        fn=lambda q, pages, *sequences: paged_attention(q, pages, view(pages)[..., :512], *sequences),
        args=lambda: (normal(0, (batch, heads, 576)), *cache()[1:]),
        flops=2 * int(lengths.sum()) * heads * (576 + 512),
        bytes=2 * int(lengths.sum()) * 576,
        target="85% of copy",
    )


def _mixed(chunk: int, batch: int, context: int, heads: int, kv_heads: int, size: int, page: int) -> Workload:
    """One sequence has a chunk of prefill at the end of its context, and the others decode a token each."""
    cache, lengths = _cache(batch, context, kv_heads, size, page, jnp.bfloat16)
    starts = typical_starts(chunk + batch - 1, batch)

    def apart(q: Array, k: Array, v: Array, table: Array, lengths: Array, _: Array) -> Array:
        """`attention` needs the chunk's pages gathered."""
        own = (jax.lax.collapse(pages[table[:1]], 1, 3) for pages in (k, v))
        read = attention(q[None, :chunk], *own, is_causal=True, q_offset=context - chunk)
        return jnp.concatenate([read[0], paged_attention(q[chunk:], k, v, table[1:], lengths[1:])])

    return Workload(
        name=f"mixed-{chunk}+{batch - 1}x{context}x{heads}x{kv_heads}x{size}x{page}",
        fn=lambda q, *rest: paged_attention(q, *rest[:-1], query_starts=rest[-1]),
        args=lambda: (normal(0, (int(starts[-1]), heads, size)), *cache(), jnp.asarray(starts)),
        flops=4 * (int(lengths[1:].sum()) + chunk * (context - chunk // 2)) * heads * size,
        bytes=4 * int(lengths.sum()) * kv_heads * size,
        forms={"the two apart": apart},
        target="within 10% of the two apart",
    )


def _rope_and_append(*shape: int, dtype: Any = jnp.bfloat16) -> Workload:
    batch, context, heads, kv_heads, size, page = shape
    cache, _ = _cache(batch, context, kv_heads, size, page, dtype)
    split = lambda x: (view(x)[:, :heads], view(x)[:, heads:-kv_heads], view(x)[:, -kv_heads:])

    def apart(qkv: Array, k: Array, v: Array, table: Array, lengths: Array) -> tuple[Array, ...]:
        q, key, value = rope(qkv, lengths - 1, kv_heads=kv_heads)
        return q, *append_pages(k, v, key, value, table, lengths)

    return Workload(
        name=f"{'x'.join(map(str, shape))}-{jnp.dtype(dtype).name}",
        fn=lambda qkv, *rest: rope_and_append(*split(qkv), *rest),
        args=lambda: (normal(0, (batch, heads + 2 * kv_heads, size), dtype), *cache()),
        donate=(1, 2),
        bytes=2 * batch * (heads + 2 * kv_heads) * size * jnp.dtype(dtype).itemsize,
        forms={"rope, then append_pages": apart},
    )


def _append(*shape: int, dtype: Any = jnp.bfloat16) -> Workload:
    batch, context, tokens, kv_heads, size, page = shape
    cache, _ = _cache(batch, context, kv_heads, size, page, dtype)
    new = lambda seed: normal(seed, (batch, tokens, kv_heads, size), dtype)
    return Workload(
        name=f"{'x'.join(map(str, shape))}-{jnp.dtype(dtype).name}",
        fn=lambda key, value, k, v, table, lengths: append_pages(k, v, key, value, table, lengths),
        args=lambda: (new(3), new(4), *cache()),
        donate=(2, 3),
        bytes=4 * batch * tokens * kv_heads * size * jnp.dtype(dtype).itemsize,
    )


SUITES = (
    Suite(
        name="paged_attention",
        dims="BATCHxCONTEXTxHEADSxKV_HEADSxSIZExPAGE",
        example=(32, 8192, 32, 8, 128, 64),
        build=_decode,
        small=[
            _decode(2, 400, 4, 1, 64, 16, grad=(0, 1, 2)),
            _decode(
                1, 512, 6, 2, 128, 256, dtype=jnp.float16, queries=3, soft_cap=3.0, local_window_size=300
            ),
        ],
        board=[
            _decode(32, 8192, 32, 8, 128, 64),
            _decode(32, 8192, 32, 8, 128, 16),
            _decode(32, 8192, 32, 8, 64, 256),
            _decode(1, 32768, 32, 8, 128, 64),
            _decode(8, 8192, 16, 8, 256, 32, queries=4, soft_cap=50.0, local_window_size=4095),
            _float8(32, 8192, 32, 8, 128, 64),
            _mixed(512, 64, 8192, 32, 8, 128, 64),
            _latent(64, 8192, 16),
        ],
    ),
    Suite(
        name="append_pages",
        dims="BATCHxCONTEXTxTOKENSxKV_HEADSxSIZExPAGE",
        example=(32, 8192, 512, 8, 128, 64),
        build=_append,
        small=[_append(2, 32, 3, 2, 64, 16)],
        board=[_append(32, 4096, 512, 8, 128, 64)],
    ),
    Suite(
        name="rope_and_append",
        dims="BATCHxCONTEXTxHEADSxKV_HEADSxSIZExPAGE",
        example=(32, 8192, 32, 8, 128, 64),
        build=_rope_and_append,
        small=[_rope_and_append(3, 32, 4, 2, 64, 16)],
        board=[_rope_and_append(256, 4096, 32, 8, 128, 64)],
    ),
)
