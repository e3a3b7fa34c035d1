import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_spec as ps
from harness import assert_accurate, compiler, exact, run, small_gpu
from harness.attention_calls import assert_gradients_accurate, qkv, with_gradients
from harness.meshes import collectives, make_mesh
from pallas_spec.kernels.flash import RESIDUAL_NAMES, api, attention, chunks
from pallas_spec.kernels.flash import masks as plan
from pallas_spec.kernels.flash.masks import Mask
from pallas_spec.kernels.flash.mosaic_sm90.masking import TileMask
from pallas_spec.kernels.flash.mosaic_sm90.scheduler import TileScheduler, WorkTile, by_owner, longest_first
from pallas_spec.kernels.flash.operands import Operands
from pallas_spec.kernels.flash.ops import TILE_TOKENS
from pallas_spec.tuning.measure import hlo
from pallas_spec.tuning.measure.accuracy import mismatch
from pallas_spec.workload import normal

seeds = st.integers(0, 2**31)


def uniform(queries, keys):
    """Each output is then the mean of j + 1 over the visible keys j."""
    q, k = (jnp.zeros((1, n, 1, 32), jnp.float16) for n in (queries, keys))
    return q, k, k + jnp.arange(1, keys + 1, dtype=k.dtype)[None, :, None, None]


def abstract(*shapes, dtype=jnp.bfloat16):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def random_masks(seed, batch, queries, keys):
    """Arguments for `attention` that are all run-time values, each of them in force half of the time."""
    rng = np.random.default_rng(seed)
    either = lambda value, neutral: np.asarray(value if rng.random() < 0.5 else neutral, np.int32)
    ids = np.cumsum(rng.random((batch, max(queries, keys))) < 3 / keys, axis=1)
    relabelled = rng.choice([-7, 0, 3, 3 + keys, 2**31 - 1], ids.max() + 1)[ids]  # Repeats and collisions.
    ids = either(either(relabelled, ids), 0 * ids)
    return dict(
        is_causal=np.asarray(rng.random() < 0.5),
        query_seq_lengths=either(rng.integers(0, queries + 2, batch), [queries] * batch),
        key_value_seq_lengths=either(rng.integers(0, keys + 2, batch), [keys] * batch),
        local_window_size=tuple(either(rng.integers(0, keys), 2**31 - 1) for _ in range(2)),
        q_offset=either(rng.integers(-queries // 2, keys, batch), [0] * batch),
        segment_ids=(ids[:, -queries:], ids[:, :keys]),
    )


def visible_pairs(masks):
    """[B, T, S], from the documented meaning of each argument."""
    q_ids, kv_ids = masks["segment_ids"]
    i, j = np.arange(q_ids.shape[1])[:, None], np.arange(kv_ids.shape[1])
    each = lambda name: masks[name].astype(np.int64)[:, None, None]
    position, (left, right) = i + each("q_offset"), masks["local_window_size"]
    visible = (i < each("query_seq_lengths")) & (j < each("key_value_seq_lengths"))
    visible &= (j >= position - left) & (j <= position + right) & ((j <= position) | ~masks["is_causal"])
    return visible & (q_ids[:, :, None] == kv_ids[:, None])


# The definition.


def by_the_book(q, k, v, bias, sinks, visible, soft_cap=3.0):
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], axis=2) for x in (k, v))
    logits = soft_cap * jnp.tanh(jnp.einsum("btnh,bsnh->bnts", q, k) / q.shape[3] ** 0.5 / soft_cap) + bias
    weights = jnp.exp(logits) * visible[:, None]
    total = weights.sum(3) + jnp.exp(sinks)[:, None]
    return jnp.einsum("bnts,bsnv->btnv", weights / total[..., None], v), jnp.log(total).swapaxes(1, 2)


def with_everything(q, k, v, bias, sinks, masks):
    return attention(q, k, v, bias, sinks=sinks, soft_cap=3.0, return_residual=True, **masks)


BY_THE_BOOK, WITH_EVERYTHING = (with_gradients(fn, 5) for fn in (by_the_book, with_everything))


@pytest.mark.parametrize("choice", ["xla", "auto"])
@settings(max_examples=40)
@given(seed=seeds)
def test_plain_jax_follows_the_definition_in_float64(choice, seed):
    masks = random_masks(seed, 2, 11, 14)
    with jax.enable_x64(True):
        args = *qkv(2, 11, 14, 4, 2, 6, 5, jnp.float64), normal(3, (4, 11, 14), float), normal(4, (4,), float)
        got, want = (
            run(choice, WITH_EVERYTHING, *args, masks),
            run("xla", BY_THE_BOOK, *args, visible_pairs(masks)),
        )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-11), got, want)


def test_it_replaces_jax_nn():
    args = *(x[0] for x in qkv(1, 12, 12, 4, 2, 8, dtype=jnp.float32)), normal(3, (12, 12), jnp.float32)
    options = dict(
        mask=np.tri(12, k=3, dtype=bool), scale=0.3, local_window_size=(4, 2), return_residual=True
    )
    got, want = (
        jax.jit(functools.partial(fn, **options))(*args) for fn in (attention, jax.nn.dot_product_attention)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-3), got, want)


@pytest.mark.parametrize(("choice", "bias_rows"), [("xla", 21), ("auto", 21), ("auto", 1)])
def test_plain_jax_in_chunks_equals_one_piece(monkeypatch, choice, bias_rows):
    # No other test has these shapes, so that the patch meets no cached trace.
    keys = 13 + bias_rows
    args = *qkv(2, 21, keys, 2, 1, 4, dtype=jnp.float32), normal(3, (2, bias_rows, keys), jnp.float32)
    args, masks = (*args, jnp.zeros(2)), random_masks(1, 2, 21, keys)
    monkeypatch.setattr(chunks, "QUERIES", 8)
    monkeypatch.setattr(chunks, "LEAST_SCORES", 0)
    with jax.default_matmul_precision("highest"):
        got, want = (
            run(choice, WITH_EVERYTHING, *args, masks),
            run("xla", BY_THE_BOOK, *args, visible_pairs(masks)),
        )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5), got, want)


@pytest.mark.parametrize(
    "masks", [{"is_causal": True}, {"local_window_size": (9, 3)}, {"local_window_size": (70, 40)}]
)
def test_plain_jax_skips_what_a_static_mask_hides(monkeypatch, exact_products, masks):
    for name, value in dict(QUERIES=16, LEAST_SCORES=0, BAND_SCORES=1, ALIGNMENT=8).items():
        monkeypatch.setattr(chunks, name, value)  # No other test has these shapes.
    args = *qkv(1, 139, 131, 2, 1, 4, dtype=jnp.float32), normal(3, (139, 131), jnp.float32)
    (left, right), distance = (
        masks.get("local_window_size", (139, 0)),
        np.arange(131) - np.arange(139)[:, None],
    )
    dense = {"mask": (distance >= -left) & (distance <= right)}
    got, want = (
        run("auto", with_gradients(functools.partial(attention, **x), 4), *args) for x in (masks, dense)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5), got, want)
    (call,) = ps.explain(functools.partial(attention, **masks), *args)
    bands = chunks.plan(Operands(*args), call.problem.options).bands
    assert sum(band.whole.height * band.width for band in bands) < 0.9 * distance.size


def test_wide_segment_ids_and_a_traced_scale():
    q, k, v = uniform(4, 4)
    with jax.enable_x64(True):
        out = attention(q, k, v, segment_ids=jnp.array([0, 2**32, 0, 2**32]))
    np.testing.assert_array_equal(out[0, :, 0, 0], [2, 3, 2, 3])
    q, k, v = qkv(1, 4, 4, 1, 1, 8, dtype=jnp.float32)
    np.testing.assert_allclose(
        jax.jit(attention)(q, k, v, scale=0.5), attention(q, k, v, scale=0.5), atol=1e-5
    )


@pytest.mark.parametrize("shape", [(0, 4, 4), (1, 0, 4), (1, 4, 0)])
def test_empty_operands(shape):
    out, gradients = run(
        "auto", with_gradients(functools.partial(attention, is_causal=True)), *qkv(*shape, 2, 1, 8)
    )
    assert out.shape == (*shape[:2], 2, 8)
    assert not any(x.any() for x in (out, *gradients))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (dict(key=jnp.zeros((2, 6, 2, 8))), TypeError, "one dtype"),
        (dict(key=jnp.zeros((2, 6, 2, 4), jnp.bfloat16)), ValueError, r"\[B, S, K, H\]"),
        (dict(query=jnp.zeros((2, 4, 3, 8), jnp.bfloat16)), ValueError, "multiple of the key heads"),
        (dict(query=jnp.zeros((4, 8), jnp.bfloat16)), ValueError, "tokens, heads, size"),
        (dict(mask=jnp.ones((4, 6))), TypeError, "must be bool"),
        (dict(bias=jnp.ones((2, 4, 6))), ValueError, "must broadcast"),
        (dict(key_value_seq_lengths=[1.0, 2.0]), TypeError, "integers"),
        (dict(query_seq_lengths=[1, 2, 3]), ValueError, r"shape \(2,\)"),
        (dict(local_window_size=(1, 2, 3)), ValueError, "a pair"),
        (dict(local_window_size=(-1, 0)), ValueError, "at least 0"),
        (dict(implementation="flash"), ValueError, '"xla" or "cudnn"'),
        (dict(segment_ids=jnp.zeros((2, 4), int)), ValueError, "query_ids, key_ids"),
        (dict(sinks=jnp.zeros(2)), ValueError, r"shape \(4,\)"),
        (dict(soft_cap=0.0), ValueError, "positive"),
        (dict(soft_cap=3e38), ValueError, "For no cap"),
    ],
)
def test_refusals(changes, error, message):
    with pytest.raises(error, match=message):
        attention(**dict(zip(("query", "key", "value"), qkv(2, 4, 6, 4, 2, 8))) | changes)


# The plan.


@jax.jit
def planned(bounds, ids, mask):
    both = Mask(2, 40, 56, bounds, *ids), Mask(2, 40, 56, bounds, *ids, mask)
    both = [(v, v.transposed()) for v in both]
    return [(v.dense(), v.intervals(), v.tiles(8, 8), m.dense(), m.block_lists(8, 8)) for v, m in zip(*both)]


@settings(max_examples=60)
@given(seeds)
def test_plans_visit_what_is_live_and_mask_what_is_not_whole(seed):
    rng = np.random.default_rng(seed)
    bounds = rng.integers([20, 20, -50, -5], [60, 70, 5, 70], (2, 4), np.int32)
    mask = np.kron(rng.random((1, 1, 10, 14)) < 0.7, np.ones((4, 4), bool))
    plans = jax.device_get(planned(bounds, random_masks(seed, 2, 40, 56)["segment_ids"], mask))
    np.testing.assert_array_equal(plans[0][3], plans[1][3].swapaxes(2, 3))
    for dense, (lo, hi, mixed), tiles, masked, lists in plans:
        column, block = np.arange(dense.shape[3]), np.arange(dense.shape[3] // 8)
        inside = (column >= lo[..., None]) & (column < hi[..., None])
        np.testing.assert_array_equal(np.where(mixed[..., None], inside & dense[:, 0], inside), dense[:, 0])

        in_blocks = lambda x: x.reshape(2, -1, 8, x.shape[3] // 8, 8)
        first, steps, clear_lo, clear_hi, _ = (x[..., None] for x in tiles)
        assert (in_blocks(dense).any((2, 4)) <= (block >= first) & (block < first + steps)).all()
        assert (in_blocks(dense).all((2, 4)) >= (block >= clear_lo) & (block < clear_hi)).all()

        listed = block < lists.steps[:, 0, :, None]
        entries = np.where(listed, lists.entries[:, 0], -2)[..., None]
        assert (in_blocks(masked).any((2, 4)) <= (entries // 2 == block).any(2)).all()
        assert (in_blocks(masked).all((2, 4)) >= (entries == 2 * block).any(2)).all()


def test_only_live_blocks_are_visited():
    ids = jnp.repeat(jnp.array([[5, 2, 9, 0]]), 256, axis=1)
    causal = jnp.array([[1024, 1024, -1024, 0]])
    tiles = jax.jit(lambda: Mask(1, 1024, 1024, causal, ids, ids).tiles(128, 128))()
    assert tiles.steps.tolist() == [[1, 2] * 4]
    assert not tiles.mixed.any()
    mask = np.kron(np.eye(4, dtype=bool) | np.eye(4, k=3, dtype=bool), np.ones((8, 8), bool))[None, None]
    lists = jax.jit(lambda mask: Mask(1, 32, 32, mask=mask).block_lists(8, 8))(mask)
    assert lists.steps.tolist() == [[[2, 1, 1, 1]]]


def test_each_warpgroup_skips_the_blocks_that_only_the_other_sees():
    ids = jnp.repeat(jnp.arange(2), np.array([192, 128]))[None]
    causal = Mask(1, 320, 320, jnp.array([[320, 320, -320, 0]]), ids, ids)
    scheduler = jax.jit(
        lambda: TileScheduler.plan(causal, 128, 64, by_owner(1, (False, False)), narrow=True)
    )()
    unseen = [
        [int(x) for x in scheduler.share(WorkTile(*scheduler.work[row // 128]), jnp.int32(row))[1:]]
        for row in range(0, 384, 64)
    ]
    assert unseen == [[0, 1], [0, 0], [0, 1], [3, 0], [0, 0], [0, 2]]


@pytest.mark.parametrize(("batch", "tiles", "heads", "share", "band"), [(4, 32, 32, 4, 2), (3, 45, 9, 3, 4)])
def test_the_schedule_takes_each_item_once_and_is_balanced(batch, tiles, heads, share, band):
    steps = np.tile(np.arange(1, tiles + 1, dtype=np.int32), (batch, 1))
    order = np.stack(jax.jit(lambda steps: longest_first(heads, share, band, 132)(steps)[0])(steps), 1)
    assert sorted(map(tuple, order)) == list(np.ndindex(batch, heads, tiles))
    loads = np.bincount(np.arange(len(order)) % 132, steps[order[:, 0], order[:, 2]])
    assert loads.max() < 1.06 * loads.mean()


# The kernels.


def masked(q, k, v, masks):
    return attention(q, k, v, return_residual=True, **masks)


MASKED = with_gradients(masked)


@pytest.mark.parametrize("kernel", ["mosaic", "triton"])
@settings(max_examples=3)
@given(seed=seeds)
@pytest.mark.numbers
def test_run_time_masks_match_float64(kernel, seed):
    args = qkv(1, 200, 264, 2, 1, 64, dtype=jnp.float16)
    assert_gradients_accurate(kernel, MASKED, *args, random_masks(seed, 1, 200, 264))


def sparse_mask(*shape):
    rng = np.random.default_rng(0)
    blocks = np.kron(rng.random((*shape[:2], 3, 3)) < 0.6, np.ones((128, 128), bool))
    return blocks[..., : shape[2], : shape[3]] & (rng.random(shape) < 0.9)


@pytest.mark.parametrize(
    ("shape", "bias", "mask", "options"),
    [
        pytest.param(
            (1, 70, 197, 1, 1, 80, 96), None, None, dict(local_window_size=(50, 90)), id="odd sizes"
        ),
        pytest.param((1, 72, 136, 1, 1, 256), None, None, dict(soft_cap=2.0), id="wide heads"),
        pytest.param(
            (1, 136, 300, 2, 1, 32), None, (1, 2, 136, 300), dict(deterministic=True), id="dense mask"
        ),
        pytest.param((2, 72, 72, 1, 1, 64), (72, 72), None, dict(deterministic=True, scale=-0.1), id="bias"),
        pytest.param((1, 40, 136, 2, 2, 40), (2, 1, 136), (1, 1, 1, 136), {}, id="vectors"),
    ],
)
@pytest.mark.numbers
def test_kernel_variants_match_float64(shape, bias, mask, options):
    def fn(q, k, v, bias, sinks, mask):
        return attention(q, k, v, bias, mask, sinks=sinks, return_residual=True, **options)

    sinks = normal(4, shape[3:4]) if shape[3] > 1 else None
    args = *qkv(*shape), bias and normal(3, bias), sinks, mask and sparse_mask(*mask)
    assert_gradients_accurate("mosaic", with_gradients(fn, 5), *args)


@pytest.mark.parametrize("kernel", ["mosaic", "triton"])
@pytest.mark.numbers
def test_a_soft_cap_far_above_the_scores_costs_no_accuracy(kernel):
    fn = functools.partial(attention, soft_cap=1e9, is_causal=True, return_residual=True)
    assert_accurate(kernel, fn, *qkv(1, 72, 72, 1, 1, 64))


def peaked(size, dtype, lead):
    """Key 0's logit is `lead` above the others'. At 10 it takes 98% of the weight, and at 15 99.99%."""
    q, k, v = qkv(1, 72, 264, 1, 1, size, dtype=dtype)
    k = k.at[..., 0].set(0).at[:, 0, :, 0].set(lead).at[:, 0, :, 1:].set(0)
    return q.at[..., 0].set(size**0.5), k, v


@pytest.mark.parametrize(
    ("choice", "size", "dtype", "config"),
    [
        ("auto", 64, jnp.bfloat16, None),
        ("auto", 64, jnp.float32, None),
        ("mosaic", 80, jnp.bfloat16, None),
        ("mosaic", 64, jnp.float16, None),
        ("triton", 64, jnp.bfloat16, {"splits": 1}),
        ("triton", 32, jnp.float16, {"splits": 1}),
        ("triton", 16, jnp.bfloat16, {"splits": 2}),
        ("triton", 32, jnp.float32, {"splits": 1}),
    ],
)
@pytest.mark.numbers
def test_gradients_hold_where_one_key_takes_nearly_all_the_weight(choice, size, dtype, config):
    fn = with_gradients(functools.partial(attention, config=config))
    if dtype != jnp.float32:
        with ps.assume_device(small_gpu()):
            assert_accurate(choice, fn, *peaked(size, dtype, 10))  # Row by row.
    assert_gradients_accurate(choice, fn, *peaked(size, dtype, 15 if dtype == jnp.bfloat16 else 13))


@pytest.mark.parametrize(
    ("choice", "queries", "config"),
    [("auto", 72, None), ("mosaic", 72, None), ("mosaic", 1, {"splits": 2}), ("triton", 72, {"splits": 2})],
)
@pytest.mark.parametrize("scale", [None, -0.3])
@pytest.mark.numbers
def test_huge_scores_give_the_output_and_dv_of_plain_jax(choice, queries, config, scale):
    """The first keys come again in the second split, so that some rows have a tie."""
    q, k, v = qkv(1, queries, 392, 1, 1, 64)
    k = jnp.concatenate([k[:, :132], k[:, :132], k[:, :128]], axis=1)
    fn = lambda v, q, k: attention(q, k, v, scale=scale, config=config, return_residual=True)
    step = with_gradients(fn, 1)
    for size in (2.0**8, 2.0**11, 2.0**17, 2.0**40):
        assert_accurate(choice, step, v, size * q, size * k)


@pytest.mark.parametrize("choice", ["mosaic", "triton"])
@pytest.mark.numbers
def test_a_component_that_all_keys_share_costs_no_more_than_in_jax_nn(choice):
    q, k, v = qkv(1, 72, 72, 1, 1, 64)
    ours, theirs = map(with_gradients, (attention, jax.nn.dot_product_attention))
    got, plain = run(choice, ours, q, k + 30, v), run("xla", theirs, q, k + 30, v)
    assert mismatch(got, plain, exact(ours, q, k + 30, v), (0, q.size)) is None


def test_the_largest_sink_is_the_logsumexp():
    sinks = jnp.array([1e38, -1e38])
    fn = lambda sinks: attention(*qkv(1, 8, 8, 2, 2, 64), sinks=sinks, return_residual=True)[1][0, 0]
    assert fn(sinks)[0] == sinks[0]
    assert fn(sinks)[1] == fn(jnp.full(2, -jnp.inf))[1]
    np.testing.assert_array_equal(jax.grad(lambda sinks: fn(sinks).sum())(sinks), [1, 0])


@pytest.mark.parametrize(("kernel", "heads"), [("mosaic", 1), ("triton", 2)])
@pytest.mark.numbers
def test_a_vector_mask_whose_blocks_are_not_listed(monkeypatch, kernel, heads):
    monkeypatch.setattr(plan, "MAX_LISTED_SCORES", 0)  # No other test has these shapes.
    key = np.arange(392)
    mask = np.stack([(key >= 70) & (key < 330), key != 200])[:, None, None].repeat(heads, 1)
    mask[0, 1:, :, 130] = False
    fn = with_gradients(lambda q, k, v, mask: attention(q, k, v, mask=mask))
    assert_gradients_accurate(kernel, fn, *qkv(2, 128, 392, heads, 1, 32), mask)


@pytest.mark.compiling
def test_a_vector_mask_takes_linear_memory():
    args = *abstract(*[(1, 2**20, 1, 64)] * 3), *abstract((1, 1, 1, 2**20), dtype=bool)
    executable = compiler.compile_for(lambda q, k, v, mask: attention(q, k, v, mask=mask), *args)
    assert executable.memory_analysis().temp_size_in_bytes < 2**26


def float32_extras(q, k, v, bias, sinks):
    """Differentiates only the last two. Key 0 is padding."""
    k, v = (x.at[:, 0].set(jnp.nan) for x in (k, v))
    fn = lambda bias, sinks: attention(q, k, v, bias, jnp.arange(k.shape[1]) > 0, sinks=sinks, is_causal=True)
    return with_gradients(fn, 2)(bias, sinks)


@pytest.mark.parametrize(("choice", "draws"), [("auto", 12), ("mosaic", 2), ("triton", 2)])
@pytest.mark.numbers
def test_float32_sinks_and_bias_do_not_inherit_the_outputs_rounding(choice, draws):
    for seed in range(draws):  # With one sink, a lucky draw hides the rounding.
        draw = np.random.default_rng(seed).standard_normal
        args = [draw((1, 72, 1, 32)).astype(jnp.bfloat16) for _ in range(3)]
        assert_gradients_accurate(choice, float32_extras, *args, draw((72, 72), "f"), draw(1, "f"))


@pytest.mark.parametrize("choice", ["mosaic", "triton"])
@pytest.mark.numbers
def test_the_exact_delta_leaves_a_float32_bias_no_trace_of_float16(choice):
    """Without that pass, the weights' rounding leaves an error of 1e-4."""
    args = *qkv(1, 72, 72, 1, 1, 32, dtype=jnp.float16), normal(3, (72, 72), jnp.float32), jnp.zeros(1)
    with ps.assume_device(small_gpu()):
        got = run(choice, float32_extras, *args)[1][0]
    np.testing.assert_allclose(got, exact(float32_extras, *args)[1][0], rtol=0, atol=4e-6)


@pytest.mark.parametrize("has_sinks", [False, True])
def test_a_bias_for_each_query_has_a_gradient_only_through_sinks_and_the_logsumexp(exact_products, has_sinks):
    sinks, lengths = jnp.array([0.5, -1]) if has_sinks else None, np.array([9])
    fn = lambda bias, *qkv: attention(
        *qkv, bias, sinks=sinks, query_seq_lengths=lengths, return_residual=True
    )
    args = normal(3, (1, 2, 12, 1), jnp.float32), *qkv(1, 12, 17, 2, 1, 16, dtype=jnp.float32)
    got, want = (run(choice, with_gradients(fn, 1), *args)[1][0] for choice in ("auto", "xla"))
    np.testing.assert_allclose(got, want, atol=1e-5)
    assert has_sinks or not run("auto", jax.grad(lambda *args: fn(*args)[0].sum()), *args).any()


@pytest.mark.parametrize("choice", ["xla", "auto"])
def test_a_nan_cotangent_reaches_only_what_its_query_sees(choice):
    fn = functools.partial(attention, is_causal=True)
    step = with_gradients(fn, cotangent=lambda out: jnp.ones_like(out).at[0, 2, 0, 1].set(jnp.nan))
    _, gradients = run(choice, step, *qkv(1, 8, 8, 1, 1, 8))
    assert [np.flatnonzero(np.isnan(x).any(3)).tolist() for x in gradients] == [[2], [0, 1, 2], [0, 1, 2]]


def test_float16_gradients_take_a_loss_scale():
    args, fn = qkv(1, 40, 40, 2, 2, 64, dtype=jnp.float16), functools.partial(attention, is_causal=True)
    step = lambda scale: with_gradients(fn, cotangent=lambda out: scale * normal(5, out.shape, jnp.float32))
    for got, want in zip(*(run("auto", step(scale), *args)[1] for scale in (4096, 1))):
        np.testing.assert_allclose(np.float32(got) / 4096, want, atol=4e-3)


def test_a_row_shift_takes_nothing_from_padding_or_from_no_keys():
    fn = lambda bias, *qkv: attention(*qkv, bias, sinks=jnp.zeros(1), query_seq_lengths=[3])
    step = with_gradients(fn, 1, cotangent=lambda out: jnp.ones_like(out).at[0, 3].set(jnp.nan))
    assert run("auto", step, jnp.zeros((4, 1)), *qkv(1, 4, 4, 1, 1, 8))[1][0][3] == 0
    assert run("auto", step, jnp.zeros((4, 0)), *qkv(1, 4, 0, 1, 1, 8))[1][0].shape == (4, 0)


def test_only_gradients_that_need_it_pay_for_an_exact_delta():
    def pays(count, bias_dtype):
        fn = with_gradients(lambda q, k, v, bias, sinks: attention(q, k, v, bias, sinks=sinks), count)
        args = abstract(*[(1, 512, 2, 64)] * 3) + abstract((512, 512), (2,), dtype=bias_dtype)
        with ps.assume_device("h100"):
            return "attention_delta" in {call.op for call in ps.explain(fn, *args)}

    assert not pays(3, jnp.float32)
    assert not pays(4, jnp.bfloat16)
    assert pays(4, jnp.float32)
    assert pays(5, jnp.bfloat16)


@pytest.mark.parametrize(
    ("device", "tokens", "want"), [("h100", 64, "xla"), ("a100", 64, "xla"), ("h100", 256, "mosaic")]
)
def test_tiny_calls_go_to_xla(device, tokens, want):
    with ps.assume_device(device):
        calls = ps.explain(with_gradients(attention), *abstract(*[(1, tokens, 4, 64)] * 3))
    assert [call.backend for call in calls] == [want] * 2


@pytest.mark.parametrize(
    ("choice", "deterministic"),
    [("xla", False), ("auto", False), ("mosaic", False), ("mosaic", True), ("triton", False)],
)
def test_nan_stays_where_it_is_visible(choice, deterministic):
    """Three documents in one block: clean, broken in every operand, and padding."""
    ids = np.repeat(np.array([4, 1, 7], np.int32), 24)[None]
    masks = dict(segment_ids=ids, query_seq_lengths=[48], is_causal=True, deterministic=deterministic)
    step = with_gradients(lambda q, k, v: attention(q, k, v, **masks), cotangent=lambda out: 1 + out)
    q, k, v = qkv(1, 72, 72, 1, 1, 32, dtype=jnp.float16)
    broken = q.at[0, 44, 0, 1].set(jnp.inf), k.at[0, 40, 0, 3].set(jnp.nan), v.at[0, 30, 0, 5].set(jnp.nan)
    out, gradients = run(choice, step, *(x.at[0, 48:].set(jnp.nan) for x in broken))
    clean_out, clean_gradients = run("xla", step, q, k, v)
    for got, want in zip((out, *gradients), (clean_out, *clean_gradients)):
        np.testing.assert_allclose(got[0, :24], want[0, :24], atol=2e-2)
        assert not got[0, 48:].any()
        assert jnp.isnan(got[0, 30:48]).any(axis=(1, 2)).all()
    np.testing.assert_allclose(out[0, 24:30], clean_out[0, 24:30], atol=2e-3)


def views(qkv, cache):
    """q from a fused projection, and k and v from a heads-first cache, which has NaN behind them."""
    k, v = (ps.view(cache)[i, :, :, :72].transpose(0, 2, 1, 3) for i in range(2))
    return attention(ps.view(qkv)[:, :, :2], k, v)


def test_views_are_read_in_place():
    args = normal(0, (1, 40, 4, 64)), normal(1, (2, 1, 1, 136, 64)).at[:, :, :, 72:].set(jnp.nan)
    assert_gradients_accurate("mosaic", with_gradients(views, 2), *args)
    with ps.assume_device("h100"), ps.backend("mosaic"):
        report = str(ps.explain(with_gradients(views, 2), *args))
    assert "mosaic" in report
    assert "copy" not in report


def test_a_bias_that_hides_a_whole_row_keeps_its_gradients(any_backend):
    q, k, v = uniform(24, 32)
    bias = jnp.full((24, 32), jnp.finfo(jnp.float32).min).at[0].set(-jnp.inf)
    out, (_, _, dv) = run(any_backend, with_gradients(attention, cotangent=jnp.ones_like), q, k, v, bias)
    np.testing.assert_array_equal(out[0, :, 0, 0], [0] + [16.5] * 23)
    np.testing.assert_allclose(dv, 23 / 32, rtol=1e-3)


def test_a_partial_block_leaves_no_nan(any_backend):
    q, k = (jnp.ones((1, n, 1, 32), jnp.float16) for n in (9, 8))
    _, (dq, dk, dv) = run(any_backend, with_gradients(attention, cotangent=jnp.ones_like), q, k, k)
    assert not dq.any()
    assert not dk.any()
    np.testing.assert_array_equal(dv, 1.125)


@pytest.mark.parametrize("queries", [1, 24])
def test_one_compilation_serves_a_cache_at_any_length(any_backend, queries):
    q, k, v = uniform(queries, 128)
    traces = []

    def fn(k, v, length, offset):
        traces.append(length)
        return attention(q, k, v, key_value_seq_lengths=length, q_offset=offset, is_causal=True)

    for length, offset, want in [(3, 127, 2), (128, 3, 2.5), (0, 127, 0), (1, 127, 1), (128, 127, 64.5)]:
        cache = (x.at[:, length:].set(jnp.nan) for x in (k, v))
        out = run(any_backend, fn, *cache, np.array([length], np.int32), offset)
        np.testing.assert_array_equal(out[0, 0], want)
    assert len(traces) == 1


def test_vmap_of_grad_equals_a_loop(any_backend):
    queries, k, v = qkv(3, 24, 24, 1, 1, 32, dtype=jnp.float16)
    gradient = jax.grad(lambda *args: attention(*args).astype(jnp.float32).var(), (0, 1, 2))
    scaled = lambda *args: [1024 * x for x in gradient(*args)]
    looped = lambda queries, k, v: [*map(jnp.stack, zip(*(scaled(q, k, v) for q in queries)))]
    mapped = jax.vmap(scaled, (0, None, None))
    assert_accurate(any_backend, mapped, queries, k[0], v[0], reference=looped, tile=TILE_TOKENS * 32)


# Transformations and memory.


def test_remat_can_keep_the_residuals():
    def forward_calls(*names):
        fn = jax.checkpoint(attention, policy=jax.checkpoint_policies.save_only_these_names(*names))
        with ps.assume_device("h100"):
            calls = ps.explain(with_gradients(fn), *abstract(*[(1, 256, 2, 64)] * 3))
        return sum(call.count for call in calls if call.problem.op.name == "attention")

    assert (forward_calls(), forward_calls(*RESIDUAL_NAMES)) == (2, 1)


@pytest.mark.parametrize("kv_heads", [2, 1])
def test_batch_and_heads_shard_without_gathers(kv_heads):
    mesh = make_mesh(AxisType.Explicit)
    kv_spec = P("data", None, "model" if kv_heads > 1 else None)
    specs = P("data", None, "model"), kv_spec, kv_spec, P("model"), P("model"), P("data"), P("data")
    args = *qkv(4, 8, 8, 4, kv_heads, 8, dtype=jnp.float32), normal(3, (4, 8, 8), jnp.float32), jnp.ones(4)
    args += (jnp.arange(32).reshape(4, 8) // 3, jnp.array([8, 5, 0, 7]))

    def fn(q, k, v, bias, sinks, ids, lengths):
        return attention(
            q, k, v, bias, sinks=sinks, segment_ids=ids, key_value_seq_lengths=lengths, is_causal=True
        )

    step = jax.jit(with_gradients(fn, 5, cotangent=jnp.sin))
    want = step(*jax.device_put(args, jax.devices("cpu")[0]))
    with jax.set_mesh(mesh):
        sharded = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(args, specs)]
        compiled = step.lower(*sharded).compile()
        got = compiled(*sharded)
    assert set(collectives(compiled)) == {"all-reduce"}
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), got, want)


def packed(q, k, v, ids):
    return attention(q, k, v, is_causal=True, segment_ids=ids)


def long_sequence(tokens):
    return *abstract((1, tokens, 8, 128), *[(1, tokens, 2, 128)] * 2), *abstract((1, tokens), dtype=jnp.int32)


def test_plain_jax_takes_bounded_memory():
    with ps.backend("xla"):
        compiled = jax.jit(with_gradients(packed)).lower(*long_sequence(2**17)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 6 * 2**30  # All scores would take 512 GiB.


@pytest.mark.compiling
def test_the_kernels_train_on_128k_tokens_in_linear_memory():
    args = long_sequence(2**17)
    executable = compiler.compile_for(with_gradients(packed), *args)
    assert executable.memory_analysis().temp_size_in_bytes < 4 * 2 * args[0].size


@pytest.mark.compiling
def test_layers_take_few_launches_and_share_one_buffer_for_dq():
    def layers(q, k, v):
        for _ in range(3):
            q = attention(q, k, v, is_causal=True)
        return q

    args = abstract((4, 4096, 32, 128), *[(4, 4096, 1, 128)] * 2)
    step = lambda q, k, v, dout: jax.vjp(layers, q, k, v)[1](dout)
    with compiler.without_bodies():
        executable = compiler.compile_for(step, *args, args[0])
    steps = hlo.steps(executable.as_text())
    kernels = [x for x in steps if x.kind == "kernel"]
    assert len(kernels) == 3 * 3
    # Two look for NaN in the one v, each layer rounds its dq, and two sum dk and dv over the layers.
    assert len(steps) - len(kernels) <= 2 + 3 + 2, [x.instruction.type for x in steps]
    # Each layer keeps 3 bytes for each element of q. Then come one cotangent and one float32 dq.
    assert executable.memory_analysis().temp_size_in_bytes < (3 * 3 + 2 + 4 + 1) * args[0].size


@pytest.mark.lowering
def test_every_feature_lowers():
    def fn(q, k, v, bias, sinks, mask, ids):
        options = dict(sinks=sinks, soft_cap=9.0, dropout_rate=0.1, dropout_key=jax.random.key(0))
        return attention(q, k, v, bias, mask, segment_ids=ids, deterministic=True, **options)

    args = abstract((2, 1000, 4, 80), (2, 1000, 2, 80), (2, 1000, 2, 96), (4, 1000, 1000), (4,))
    args += abstract((1000, 1000), dtype=bool) + abstract((2, 1000), dtype=jnp.int32)
    with ps.backend("mosaic"):
        assert compiler.lower(with_gradients(fn, 5), *args).as_text().count("@mosaic_gpu") == 6


@pytest.mark.parametrize(
    "masks",
    [
        {},
        {"is_causal": True},
        {"local_window_size": (70, 200)},
        {"is_causal": True, "local_window_size": 2**40},
    ],
)
def test_a_plan_made_on_the_host_equals_the_traced_one(masks):
    q, k = (jax.ShapeDtypeStruct((3, n, 2, 64), jnp.bfloat16) for n in (700, 450))
    (call,) = ps.explain(functools.partial(attention, **masks), q, k, k)
    causal, window = masks.get("is_causal") and jnp.bool_(True), api._window(masks.get("local_window_size"))
    traced = Mask(
        3, 700, 450, api._bounds(3, causal, None, None, None, window and tuple(map(jnp.asarray, window)))
    )
    on_host = traced.on_host(call.problem.options["diagonals"])
    assert on_host.xp is np

    def tables(mask):
        scheduler = TileScheduler.plan(mask, 128, 64, longest_first(2, 2, 2, 5), narrow=True)
        return scheduler, jnp.concatenate(TileMask.plan(mask, 128, 64).intervals, axis=1)

    both = lambda mask: (tables(mask), tables(mask.transposed()))
    jax.tree.map(np.testing.assert_array_equal, both(on_host), jax.jit(lambda: both(traced))())


def test_one_tuning_serves_every_window():
    q = jax.ShapeDtypeStruct((1, 1024, 2, 64), jnp.bfloat16)
    calls = [
        ps.explain(lambda q, w: attention(q, q, q, local_window_size=w), q, w)[0]
        for w in (5, 9, jnp.int32(5))
    ]
    assert len({call.key for call in calls}) == 3 and len({call.problem.tuning_key for call in calls}) == 1
