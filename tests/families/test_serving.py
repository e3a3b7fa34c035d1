"""Flat batches, quantized and latent caches, and `rope_and_append`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_spec as ps
from footprint import Footprint
from harness import assert_accurate, compiler, explained, run
from harness.arrays import assert_close, normal, shaped
from harness.meshes import collectives, make_mesh
from harness.paged_cache import Cache
from pallas_spec.kernels import append_pages, paged_attention, rope, rope_and_append

E4M3, BF16 = jnp.float8_e4m3fn, jnp.bfloat16
COUNTS = np.int32([1, 70, 0, 3])  # A decode, a chunk of prefill, an idle sequence and speculated tokens.
STARTS, TOKENS = np.int32([0, *COUNTS.cumsum()]), 80
CACHE = Cache((33, 90, 20, 3))
QUERY = normal(0, (TOKENS, 2, 64), jnp.float16)
QUERY[STARTS[-1] :] = np.nan


def flat(q, k, v, table, lengths, starts):
    return paged_attention(q, k, v, table, lengths, query_starts=starts, local_window_size=60)


def test_a_flat_batch_equals_dense_attention(any_backend):
    def reference(q, *_):
        padded = q[np.minimum(STARTS[:-1, None] + np.arange(COUNTS.max()), STARTS[-1] - 1)]
        out = CACHE.dense(padded, query_lengths=COUNTS, local_window_size=60)[0]
        return jnp.concatenate([*(x[:n] for x, n in zip(out, COUNTS)), jnp.zeros_like(q[STARTS[-1] :])])

    assert_accurate(any_backend, flat, QUERY, *CACHE.operands, STARTS, reference=reference)


def test_what_is_out_of_range_at_run_time_spoils_only_what_depends_on_it(backend):
    k, v, table, lengths = CACHE.operands
    spoiled = lambda *sequences: np.isnan(run(backend, flat, QUERY, k, v, *sequences)).any((1, 2))
    assert spoiled(table, lengths, np.int32([0, 5, 4, 6, 7])).all()
    missing, negative = table.copy(), np.int32([-1, *lengths[1:]])
    missing[1, 4] = len(k)  # The chunk's tokens from position 64 on see it.
    assert np.flatnonzero(spoiled(missing, negative, STARTS)).tolist() == [0, *range(45, 71)]


@pytest.mark.host
@pytest.mark.parametrize("starts", [[0, 5, 4, 6, 7], [-1, 0, 1, 2, 3], [0, 1, 2, 3, TOKENS + 1]])
def test_starts_out_of_order_are_refused_on_the_host_and_append_nothing_at_run_time(starts):
    with pytest.raises(ValueError, match="must rise from 0 to at most the 80 tokens"):
        flat(QUERY, *CACHE.operands, starts)
    (k, v, *sequences), new = CACHE.operands, QUERY[:, :1]
    np.testing.assert_array_equal(
        append_pages(k, v, new, new, *sequences, query_starts=jnp.int32(starts))[0], k
    )


@pytest.mark.compiling
def test_a_mixed_batch_is_not_padded():
    pages, ints = shaped(8192, 64, 8, 128), functools.partial(shaped, dtype=jnp.int32)
    args = shaped(575, 32, 128), pages, pages, ints(64, 128), ints(64), ints(65)
    assert [call.kernel for call in explained(flat, *args)] == ["mixed_sm90"]
    assert Footprint.of(compiler.compile_for(flat, *args)).temporary_bytes < 64 * 512 * 32 * 128 * 2 / 4


@pytest.mark.parametrize(("dtype", "block"), [(E4M3, (1, 1, 1, None)), (jnp.int8, (None, None, 1, None))])
def test_a_quantized_cache_equals_its_dequantized_pages(any_backend, dtype, block):
    """With a scale for each slot, those of unused slots are NaN."""
    k, v, *sequences = Cache((70, 5), heads=2).operands
    narrow = [ps.quantize(x if dtype == E4M3 else np.nan_to_num(x), dtype, block) for x in (k, v)]
    reference = lambda q, k, v, *rest: paged_attention(
        q, *(x.astype(q.dtype).dequantize() for x in (k, v)), *rest
    )
    q = normal(0, (2, 4, 64), jnp.float16)
    assert_accurate(any_backend, paged_attention, q, *narrow, *sequences, reference=reference)


def one_slot(pages, new, fn=append_pages):
    """The value pages, with `new` in the first slot of the second page."""
    operands = (pages, pages, new, new) if fn is append_pages else (new, new, new, pages, pages)
    return fn(*operands, np.int32([[1]]), np.int32([1]))[-1]


@pytest.mark.parametrize("fn", [append_pages, rope_and_append])
@pytest.mark.parametrize("dtype", [E4M3, jnp.float8_e5m2])
def test_an_append_saturates(backend, fn, dtype):
    most = float(jnp.finfo(dtype).max)
    new = np.resize([np.inf, -np.inf, 1e6, -1.1 * most, np.nan, 1.5], (1, 1, 32)).astype(BF16)
    pages = run(backend, functools.partial(one_slot, fn=fn), np.zeros((2, 8, 1, 32), dtype), new)
    np.testing.assert_array_equal(np.float32(pages[1, 0]), np.clip(np.float32(new[0]), -most, most))


@pytest.mark.host
def test_an_append_writes_a_slots_own_scale():
    values, new = np.zeros((2, 8, 2, 32), np.int8), normal(0, (1, 2, 32)) * np.float32([[1e-3], [1e4]])
    pages = one_slot(ps.Quantized(values, np.ones((2, 8, 2, 1), np.float32)), new)
    assert (np.abs(pages.dequantize()[1, 0] - new[0]) <= np.abs(new[0]).max(1, keepdims=True) / 253).all()
    assert (pages.scale != 1).sum() == 2


def latent(q, pages, *sequences):
    return paged_attention(q, pages, ps.view(pages)[..., :512], *sequences)


def test_a_latent_cache_equals_dense_attention(backend):
    cache = Cache((70, 5), size=576)
    cache.v = cache.k[..., :512]
    k, _, *sequences = cache.operands
    assert_accurate(
        backend, latent, cache.query(1, 4), k, *sequences, reference=lambda q, *_: cache.dense(q)[0]
    )


@pytest.mark.compiling
@pytest.mark.parametrize(("device", "caches"), [("h100", 0.05), ("a100", 2.5)])
def test_a_latent_cache_takes_little_memory(device, caches):
    pages = shaped(8192, 64, 1, 576)
    sequences = (shaped(64, 128, dtype=jnp.int32), shaped(64, dtype=jnp.int32))
    compiled = compiler.compile_for(latent, shaped(64, 16, 576), pages, *sequences, device=device)
    assert Footprint.of(compiled).temporary_bytes < caches * 2 * pages.size


@pytest.mark.host
def test_rope_and_append_refuses_a_latent_cache_whose_values_would_overwrite_its_keys():
    pages, new = ps.view(np.zeros((1, 8, 1, 48), np.float32)), normal(0, (1, 1, 48))
    with pytest.raises(ValueError, match="takes no latent cache"):
        rope_and_append(new, new, new[..., :32], pages, pages[..., :32], [[0]], [1])


def fused(qkv, cache, layer, table, lengths):
    """On a joint projection, and one array for all layers' keys and values."""
    qkv, cache = ps.view(qkv), ps.view(cache)[layer]
    return rope_and_append(qkv[:, :4], qkv[:, 4:6], qkv[:, 6:], cache[0], cache[1], table, lengths)[:2]


def by_hand(qkv, cache, layer, table, lengths):
    q, k, v = rope(qkv, lengths - 1, kv_heads=2)
    page, slot = table[np.arange(3), (lengths - 1) // 8], (lengths - 1) % 8
    return q, jnp.asarray(cache).at[layer, :, page, slot].set(jnp.stack([k, v], 1))


STEP = (
    normal(0, (3, 8, 32)),
    normal(1, (2, 2, 6, 8, 2, 32)),
    np.int32(1),
    np.int32([[3, 0], [5, 1], [2, 4]]),
    np.int32([1, 16, 9]),
)


def test_rope_and_append_is_one_kernel_that_writes_in_place():
    assert_accurate("mosaic", fused, *STEP, reference=by_hand)
    assert [call.op for call in explained(fused, *STEP)] == ["rope_and_append"]
    large = STEP[0], shaped(2, 2, 4096, 8, 2, 32, dtype=jnp.float32), *STEP[2:]
    compiled = Footprint.of(compiler.compile_for(fused, *large, donate=1))
    assert compiled.launches["kernel"] == 1 and compiled.temporary_bytes < 2**16


@pytest.mark.parametrize(
    "transformed",
    [
        lambda fn: jax.grad(lambda *xs: sum((y**3).sum() for y in fn(*xs)), (0, 1)),
        lambda fn: lambda qkv, *rest: jax.vmap(lambda x: fn(x, *rest))(jnp.stack([qkv, -qkv])),
    ],
    ids=["grad", "vmap"],
)
def test_rope_and_append_is_transformed_as_the_two_ops(transformed):
    with ps.assume_device("h100"):
        assert_close(jax.jit(transformed(fused))(*STEP), jax.jit(transformed(by_hand))(*STEP))


@pytest.mark.host
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
def test_a_flat_step_on_a_quantized_cache_with_split_heads_needs_no_collective(axis_type):
    def step(x, pages):
        sequences, starts = (STEP[3], STEP[4] + np.int32([2, 0, 0])), np.int32([0, 3, 4, 6])
        q, *pages = rope_and_append(x, x, x, pages, pages, *sequences, query_starts=starts)
        return paged_attention(q, *pages, *sequences, query_starts=starts)

    mesh = make_mesh(axis_type)
    args = normal(0, (8, 2, 32)), ps.quantize(normal(1, (6, 8, 2, 32)), E4M3, (None, None, 1, None))
    placed = jax.device_put(args, tuple(NamedSharding(mesh, P(*[None] * n, "model")) for n in (1, 2)))
    with jax.set_mesh(mesh):
        compiled = jax.jit(step).lower(*placed).compile()
    assert_close(compiled(*placed), jax.jit(step)(*args))
    assert not collectives(compiled)


@pytest.mark.host
def test_a_batch_that_is_split_over_an_explicit_axis():
    def steps(x, pages, table, lengths):
        args = x, x, x, pages, pages, table, lengths
        return rope_and_append(*args), rope_and_append(*args, query_starts=np.int32([0, 0, 3, 3, 4]))

    table, lengths = np.arange(4, dtype=np.int32)[:, None], np.int32([1, 8, 3, 5])
    args = normal(0, (4, 2, 32)), normal(1, (4, 8, 2, 32)), table, lengths
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        got = jax.jit(steps)(*jax.device_put(args, (P("data"), P(), P("data"), P("data"))))
    assert_close(got, jax.jit(steps)(*args))


VALUES = np.zeros((2, 2, 8, 2, 32), np.int8)


@pytest.mark.host
@pytest.mark.parametrize(
    ("pages", "error", "message"),
    [
        (ps.Quantized(VALUES[0], np.ones((2, 1, 2, 1), np.float32)), ValueError, "would have to change"),
        (ps.Quantized(VALUES, np.ones((1, 2, 8, 2, 1), np.float32))[1], ValueError, "what lies outside"),
        (
            ps.Quantized(VALUES[0].repeat(2, 3), np.ones((2, 8, 2, 1), np.float32))[..., :32],
            ValueError,
            "outside",
        ),
        (VALUES[0], TypeError, "int8 pages need scales"),
        (VALUES[0].astype(jnp.float8_e4m3fnuz), TypeError, "float8_e4m3fn or float8_e5m2"),
    ],
)
def test_an_append_that_would_spoil_the_cache_is_refused(pages, error, message):
    with pytest.raises(error, match=message):
        one_slot(pages, normal(0, (1, 2, 32)))
