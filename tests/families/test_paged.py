"""paged_attention, append_pages and attention's split decoding, against dense attention."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import pallas_spec as ps
from harness import assert_accurate, compiler, run
from harness.meshes import collectives, make_mesh
from harness.paged_cache import Cache, normal
from pallas_spec.kernels import append_pages, attention, paged_attention
from pallas_spec.kernels.flash import split_kv
from pallas_spec.tuning.measure import hlo

Shape = jax.ShapeDtypeStruct


def on(backend, **config):
    """A config for the Mosaic kernel only."""
    return config if backend == "mosaic" else None


CALLS = {
    "lengths around the edges": (Cache((0, 1, 64, 65)), 1, 2, {}, {"block_k": 64}),
    "splits and a pipeline that wraps": (
        Cache((700,), page=128),
        1,
        4,
        {},
        {"block_k": 64, "stages": 2, "splits": 4},
    ),
    "pages of 48, heads of 80": (
        Cache((150,), page=48, heads=2, size=80),
        1,
        6,
        {"scale": -0.1},
        {"block_k": 128},
    ),
    "ragged queries in two tiles": (
        Cache((130, 3), page=64),
        9,
        8,
        {"query_lengths": np.array([7, 9]), "sinks": np.linspace(-2, 4, 8, dtype=np.float32)},
        {"block_k": 64},
    ),
    "window and cap": (
        Cache((600,), page=32),
        2,
        1,
        {"local_window_size": 290, "soft_cap": 2.0},
        {"splits": 2},
    ),
}


@functools.cache
def definition(name):
    """One function for all backends, so that it is compiled once."""
    cache, _, _, options, _ = CALLS[name]
    return lambda q, *_: cache.dense(q, **options)


@pytest.mark.parametrize("name", CALLS)
def test_equals_dense_attention(any_backend, name):
    cache, queries, heads, options, config = CALLS[name]
    fn = functools.partial(paged_attention, **options, return_residual=True, config=on(any_backend, **config))
    assert_accurate(any_backend, fn, cache.query(queries, heads), *cache.operands, reference=definition(name))


def ragged(window, counts, *args):
    return paged_attention(*args, query_lengths=counts, local_window_size=window)


@functools.cache
def uniform(backend, window=20):
    """The outputs [sequence, query, size] of one batch, in caches of 128, that several tests look at.

    With q = k = 0 and v[j] = j + 1, an output is the mean of the visible values.
    """
    cache, counts = Cache((3, 17, 17, 17, 100, 3, 3, 3)), np.array([1, 2, 2, 2, 1, 1, 1, 3])
    cache.k[:], cache.v[:] = 0, np.arange(1, 129)[:, None, None]
    cache.v[1, 16, 0, 5], cache.table[2, 1], cache.table[3, 1] = np.inf, -1, cache.table.size
    cache.v[4, :79], cache.table[4, :4] = np.nan, -1
    k, v, table, lengths = cache.operands
    lengths[5:7] = 129, -1
    return np.asarray(run(backend, ragged, window, counts, 0 * cache.query(2, 1), k, v, table, lengths))[
        :, :, 0
    ]


def test_nan_in_unused_slots_is_never_seen(any_backend):
    assert (uniform(any_backend)[0, 0] == 2).all()


def test_a_later_token_or_page_poisons_only_the_queries_that_see_it(any_backend):
    out = uniform(any_backend)[1:4]
    assert (out[:, 0] == 8.5).all()
    assert np.isnan(out[:, 1]).all()


def test_what_lies_before_the_window_may_be_freed(any_backend):
    assert (uniform(any_backend)[4, 0] == 90).all()


def test_an_idle_slot_gives_zeros_whatever_its_query():
    q, pages = jnp.full((1, 1, 2, 16), jnp.nan), jnp.ones((1, 8, 2, 16))
    assert not paged_attention(q, pages, pages, jnp.zeros((1, 1), int), jnp.zeros(1, int)).any()


def test_lengths_out_of_range_give_nan(any_backend):
    assert np.isnan(uniform(any_backend)[5:]).all()


def test_a_negative_traced_window_gives_nan(any_backend):
    assert np.isnan(uniform(any_backend, window=-1)).all()


@pytest.mark.parametrize(("backend", "heads_first"), [("xla", False), ("mosaic", True)])
def test_append_then_attend_on_a_layer_of_a_stacked_cache(backend, heads_first):
    cache, counts = Cache((18, 5), heads=2), np.array([3, 1])
    k, v, table, lengths = cache.operands
    tail = lambda x: np.stack([x[0, 15:18], x[1, 4:7]])
    earlier = Cache((15, 4), heads=2)
    earlier.__dict__.update(k=cache.k, v=cache.v, order=cache.order)
    order = (2, 0, 1, 3) if heads_first else (0, 1, 2, 3)
    stack = lambda k, v: np.stack(
        [np.ones_like([k.transpose(order)] * 2), [k.transpose(order), v.transpose(order)]]
    )
    pages = lambda base, layer: (
        ps.view(base)[layer, i].transpose(np.argsort(order).tolist()) for i in (0, 1)
    )

    def step(base, layer, q, key, value):
        base, _ = append_pages(*pages(base, layer), key, value, table, lengths, query_lengths=counts)
        out = paged_attention(q, *pages(base, layer), table, lengths, query_lengths=counts)
        return base, out, cache.dense(q, query_lengths=counts)[0]

    q, before = cache.query(3, 2), stack(earlier.paged(cache.k), earlier.paged(cache.v))
    base, out, dense = run(backend, step, before, 1, q, tail(cache.k), tail(cache.v))
    np.testing.assert_array_equal(base, stack(k, v))
    np.testing.assert_allclose(out, dense, atol=2e-3)


def test_append_skips_bad_sequences_and_the_last_writer_wins(backend):
    pages, new = jnp.zeros((2, 16, 1, 64), jnp.float16), jnp.arange(1, 8, dtype=jnp.float16)
    new = jnp.broadcast_to(new[:, None, None], (7, 1, 64))
    table, lengths = jnp.array([[1], [1], [0], [0], [-1], [2], [2**28]]), jnp.array([4, 4, 0, 17, 1, 1, 1])
    for updated in run(backend, append_pages, pages, pages, new, new, table, lengths):
        np.testing.assert_array_equal(updated, pages.at[1, 3].set(2))


def test_one_array_of_zeros_may_start_both_caches():
    zeros, new = ps.view(jnp.zeros((2, 1, 8, 1, 8)))[1], jnp.ones((1, 1, 8))
    k, v = append_pages(zeros, zeros, new, 2 * new, [[0]], [1])
    assert (k.sum(), v.sum()) == (8, 16)


def test_append_refuses_halves_that_it_cannot_tell_apart():
    """Taken for two caches, each result would silently lack the other's update."""
    new = np.ones((1, 1, 8), np.float32)
    step = lambda cache, i: append_pages(cache[2 * i], cache[2 * i + 1], new, new, [[0]], [1])
    with pytest.raises(ValueError, match="must differ in a static index"):
        jax.eval_shape(step, ps.view(np.zeros((4, 1, 8, 1, 8), np.float32)), 1)


@pytest.mark.parametrize("indices", [(0, 1), (jnp.int32(0), jnp.int32(1)), (0, jnp.int32(1))])
def test_append_refuses_halves_that_have_a_copy_of_the_cache_each(indices):
    new, cache = np.ones((1, 1, 8), np.float32), ps.view(jnp.zeros((2, 1, 8, 1, 8)))
    step = lambda k, v: append_pages(k, v, new, new, [[0]], [1])
    halves = [cache[i] for i in indices]
    for call in (jax.jit(step), lambda *halves: step(*jax.tree.map(jnp.copy, halves))):
        with pytest.raises(ValueError, match="own copy"):
            call(*halves)


def test_two_caches_may_be_indexed_inside_a_jit():
    new, zeros = np.ones((1, 1, 8), np.float32), ps.view(jnp.zeros((2, 1, 8, 1, 8)))
    k, v = jax.jit(lambda k, v, i: append_pages(k[i], v[i], new, 2 * new, [[0]], [1]))(zeros, zeros, 1)
    assert (k[1].sum(), v[1].sum(), k[0].any(), v[0].any()) == (8, 16, False, False)


@jax.default_matmul_precision("highest")
def test_gradients_equal_those_of_dense_attention():
    cache = Cache((20, 3), size=8, dtype=jnp.float32)
    q = cache.query(2, 2)
    got = jax.jit(jax.grad(lambda q, *args: paged_attention(q, *args).sum(), (0, 1, 2)))(q, *cache.operands)

    def dense(q, k, v):
        other = dataclasses.replace(cache)
        other.k, other.v = k, v
        return other.dense(q)[0].sum()

    dq, dk, dv = jax.jit(jax.grad(dense, (0, 1, 2)))(q, cache.k, cache.v)
    for mine, wanted in zip(got, (dq, np.nan_to_num(cache.paged(dk)), np.nan_to_num(cache.paged(dv)))):
        np.testing.assert_allclose(mine, wanted, atol=1e-5)


@jax.default_matmul_precision("highest")
def test_vmap_and_symbolic_batches_equal_a_plain_call():
    cache = Cache((20, 3), size=8, dtype=jnp.float32)
    q, (k, v, table, lengths) = cache.query(1, 2), cache.operands
    step = jax.jit(lambda q, table, lengths: paged_attention(q, k, v, table, lengths))
    want = step(q, table, lengths)
    np.testing.assert_allclose(
        jax.vmap(step)(q[:, None], table[:, None], lengths[:, None])[:, 0], want, atol=1e-6
    )
    exported = jax.export.export(step)(*jax.export.symbolic_args_specs((q, table, lengths), "b, ..."))
    np.testing.assert_allclose(exported.call(q, table, lengths), want, atol=1e-6)


def test_empty_operands():
    q, pages, table = jnp.ones((2, 2, 8)), jnp.ones((3, 16, 1, 8)), jnp.zeros((2, 1), jnp.int32)
    assert paged_attention(q[:0], pages, pages, table[:0], table[:0, 0]).shape == (0, 2, 8)
    assert (paged_attention(q, pages[:0], pages[:0], table[:, :0], [0, 0]) == 0).all()
    assert (append_pages(pages, pages, 0 * q[:, :1], 0 * q[:, :1], table[:, :0], [1, 1])[0] == 1).all()


FEW_QUERIES = {
    "lengths and window": dict(
        key_value_seq_lengths=np.array([3, 272]),
        query_seq_lengths=np.array([2, 1]),
        q_offset=np.array([1, 270]),
        local_window_size=(70, 5),
        sinks=np.ones(4, np.float32),
    ),
    "live part as a mask": dict(mask=(np.arange(300) < np.array([0, 140])[:, None])[:, None, None]),
    "mask for each head": dict(
        mask=np.random.default_rng(0).random((1, 4, 2, 300)) < np.linspace(-2, 0.5, 300)
    ),
}


@pytest.mark.parametrize("options", FEW_QUERIES.values(), ids=list(FEW_QUERIES))
@pytest.mark.numbers
def test_attention_with_few_queries(options):
    q, k, v = normal(0, (2, 2, 4, 64)), normal(1, (2, 300, 1, 64)), normal(2, (2, 300, 1, 64))
    config = {"block_k": 128, "splits": 2}
    fn = functools.partial(attention, **options, return_residual=True, config=config)
    if "mask" not in options:
        v[:, 295] = np.nan
    assert_accurate("mosaic", fn, q, k, v)


def test_decoding_steps_take_the_split_kernel_with_no_copy():
    q, cache = Shape((4, 1, 32, 128), jnp.bfloat16), Shape((16, 4, 8192, 8, 128), jnp.bfloat16)
    step = lambda q, k, v, layer: attention(
        q, ps.view(k)[layer], ps.view(v)[layer], q_offset=layer, is_causal=True
    )
    with ps.assume_device("h100"):
        (call,) = ps.explain(step, q, cache, cache, Shape((), jnp.int32))
    assert call.config.splits > 1
    assert not call.copies


@settings(max_examples=30)
@given(st.integers(0, 4000), st.integers(0, 5), st.integers(-1, 2000), st.sampled_from([1, 4]))
def test_splits_cover_each_visible_block_once(length, count, window, splits):
    bounds, _ = split_kv.causal_bounds(*map(jnp.int32, (length, count, window)), max_queries=5, capacity=4000)
    share = split_kv.share(bounds, 0, 7, block=64, splits=splits, split=jnp.arange(splits))
    share = jax.tree.map(np.asarray, share)
    seen = [set(range(max(at - window, 0), at + 1)) for at in range(length - count, length)]
    visited = [block for first, last in zip(share.first, share.last) for block in range(first, last)]
    assert len(visited) == len(set(visited))
    assert {key // 64 for keys in seen for key in keys} <= set(visited)
    assert all(set(range(share.clear_start, share.clear_stop)) <= keys for keys in seen)


def test_many_splits_are_joined_in_two_rounds():
    rng = np.random.default_rng(0)
    lse = np.where(rng.random(64) < 0.5, rng.standard_normal(64), -np.inf).astype(np.float32)
    parts = np.where(lse == -np.inf, np.nan, rng.standard_normal(64)).astype(np.float32)
    splits = split_kv.Partial(*(x.reshape(1, 1, 64, 1, 1) for x in (parts, lse, np.zeros_like(lse))))
    out, total = jax.jit(lambda splits: split_kv.combine(splits, None, 1, 1.0))(splits)
    np.testing.assert_allclose(out.item(), np.nansum(parts * jax.nn.softmax(lse)), rtol=1e-5)
    np.testing.assert_allclose(total.sum().item(), jax.nn.logsumexp(lse), rtol=1e-5)


@jax.default_matmul_precision("highest")
def test_heads_sharded_over_devices_need_no_collective():
    mesh, cache = make_mesh(AxisType.Explicit), Cache((17, 3, 9, 1), heads=2, size=8, dtype=jnp.float32)
    heads = lambda x: jax.device_put(x, NamedSharding(mesh, PartitionSpec(None, None, "model")))
    k, v, table, lengths = cache.operands

    @jax.jit
    def step(q, new, k, v):
        k, v = append_pages(k, v, new, new, table, lengths)
        return paged_attention(q, k, v, table, lengths), k

    args = cache.query(1, 4), cache.query(1, 2), k, v
    with jax.set_mesh(mesh):
        compiled = step.lower(*map(heads, args)).compile()
    assert not collectives(compiled)
    got = compiled(*map(heads, args))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), got, step(*args))


@pytest.mark.compiling
def test_a_loop_over_layers_never_copies_the_cache():
    def step(cache, new, table, lengths):
        def layer(i, carry):
            cache, x = carry
            pages = lambda cache: (ps.view(cache)[i, 0], ps.view(cache)[i, 1])
            cache, _ = append_pages(*pages(cache), x, x, table, lengths)
            return cache, paged_attention(x, *pages(cache), table, lengths, config={"block_k": 64})

        return jax.lax.fori_loop(0, 20, layer, (-cache, new))

    cache, new = Shape((20, 2, 1024, 64, 8, 128), jnp.bfloat16), Shape((8, 8, 128), jnp.bfloat16)  # Past 2³¹.
    executable = compiler.compile_for(step, cache, new, Shape((8, 16), jnp.int32), Shape((8,), jnp.int32))
    large = [step for step in hlo.steps(executable.as_text()) if step.kind == "xla" and step.bytes > 2**21]
    assert len(large) == 1  # The minus.
    assert executable.memory_analysis().temp_size_in_bytes < 2**21


@pytest.mark.lowering
@pytest.mark.parametrize(("size", "value_size", "page", "x64"), [(32, 32, 8, True), (192, 128, 48, False)])
def test_odd_sizes_lower(size, value_size, page, x64):
    small = {"block_k": 64, "stages": 2}

    def step(q, k, v, table, lengths, mask):
        paged = paged_attention(
            q, k, v, table, lengths, query_lengths=lengths, local_window_size=7, config=small
        )
        return paged, attention(q, k[:2], v[:2], mask=mask, key_value_seq_lengths=lengths, config=small)

    q, k, v = (Shape(s, jnp.float16) for s in [(2, 5, 6, size), (9, page, 2, size), (9, page, 2, value_size)])
    with ps.backend("mosaic"), jax.enable_x64(x64):
        rest = Shape((2, 4), jnp.int32), Shape((2,), jnp.uint8), Shape((5, page), bool)
        assert compiler.lower(step, q, k, v, *rest).as_text().count("split_decode") >= 2


PAGES = jnp.zeros((4, 16, 2, 8), jnp.float16)
GOOD = dict(query=PAGES[0, :2], key_pages=PAGES, value_pages=PAGES, page_table=[[0], [1]], lengths=[1, 1])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(query=PAGES[0, :2, :, :4]), ValueError, r"`query` must be \[batch, heads, 8\]"),
        (dict(query=PAGES[0, :2, :1]), ValueError, "multiple of the key heads"),
        (dict(query=jnp.zeros((2, 2, 8))), TypeError, "the pages' dtype float16"),
        (dict(value_pages=PAGES[:2]), ValueError, "the pages must be"),
        (dict(page_table=[0, 1]), ValueError, r"`page_table` must be \[2, max_pages\]"),
        (dict(page_table=[[0.0], [1.0]]), TypeError, "`page_table` must hold integers"),
        (dict(lengths=[1]), ValueError, r"`lengths` must have shape \(2,\)"),
        (dict(local_window_size=1.5), TypeError, "`local_window_size` must hold integers"),
        (dict(local_window_size=-1), ValueError, "For no window, pass None"),
        (dict(local_window_size=np.array([-1, 0])), ValueError, "at least 0"),
        (dict(soft_cap=0.0), ValueError, "positive and finite"),
        (dict(config={"splits": 3}), ValueError, "splits is one of"),
    ],
)
def test_refusals(change, error, message):
    with pytest.raises(error, match=message):
        paged_attention(**{**GOOD, **change})


def test_append_refuses_repeated_heads():
    new = jnp.zeros((2, 4, 8), jnp.float16)
    with pytest.raises(ValueError, match="the pages' 2 heads"):
        append_pages(PAGES, PAGES, new, new, [[0], [1]], [1, 1])


def test_append_to_a_symbolic_number_of_pages():
    new = jnp.ones((2, 1, 8))
    step = jax.jit(lambda x: append_pages(*(ps.view(x)[i] for i in (0, 1)), new, 2 * new, [[2], [3]], [2, 1]))
    cache = jnp.zeros((2, 3, 8, 1, 8))
    exported = jax.export.export(step)(*jax.export.symbolic_args_specs((cache,), "_, pages, ..."))
    np.testing.assert_array_equal(exported.call(cache)[0], cache.at[0, 2, 1].set(1).at[1, 2, 1].set(2))
