"""Dropout inside attention: the mask's statistics, that it is the same everywhere, and every gradient."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_spec as ps
from harness import BOTH, assert_accurate, explained, run, small_gpu
from harness.arrays import shaped
from harness.attention_calls import qkv, with_gradients
from harness.meshes import collectives, make_mesh
from pallas_spec.kernels import attention, layers
from pallas_spec.kernels.flash import chunks, dropout
from pallas_spec.kernels.flash.ops import TILE_TOKENS
from pallas_spec.workload import normal

KEY = np.array([3, 4], np.uint32)
SIGMAS = 4.5  # One normal draw in 150,000 is further out.


def probes(batch, queries, keys, heads, kv_heads=1, dtype=jnp.float32):
    """Operands whose output is the weights: these are equal, and the values are the identity."""
    v = np.broadcast_to(np.eye(keys, dtype=dtype)[:, None], (batch, keys, kv_heads, keys))
    return np.zeros((batch, queries, heads, 16), dtype), np.zeros((batch, keys, kv_heads, 16), dtype), v


def kept(out):
    """The mask [..., N, T, S], from the output for `probes`."""
    return np.asarray(out).swapaxes(-3, -2) != 0


def mask_of(*sizes, rate=0.5, key=KEY, **options):
    return kept(attention(*probes(*sizes), dropout_rate=rate, dropout_key=key, **options))


# The generator.


def standardized(mask, rate):
    return (mask.astype(np.float32) - (1 - rate)) / math.sqrt(rate * (1 - rate))


def assert_centered(x):
    """For uncorrelated values of mean 0 and variance 1."""
    assert abs(x.mean(dtype=np.float64)) * math.sqrt(x.size) < SIGMAS


@pytest.mark.parametrize("rate", [1e-5, 0.003, 0.1, 0.5, 0.9, 1 - 1e-5])
def test_the_rate(rate):
    out = np.asarray(attention(*probes(4, 2048, 128, 8), dropout_rate=rate, dropout_key=KEY))
    assert_centered(standardized(out != 0, rate))
    np.testing.assert_allclose(out[out != 0], 1 / 128 / (1 - rate), rtol=1e-6)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_weights_are_dropped_independently(rate):
    keys = jax.random.key(0), jax.random.key(1), jax.random.fold_in(jax.random.key(0), 1)
    z = standardized(np.stack([mask_of(3, 512, 256, 4, rate=rate, key=key) for key in keys]), rate)
    for axis, size in enumerate(z.shape):  # PRNG keys, batch entries, heads, queries and keys.
        along = np.moveaxis(z, axis, 0)
        for lag in (n for n in (1, 2, 3, 8, 64, 128) if n < size):
            assert_centered(along[lag:] * along[:-lag])
    for i, j in (1, 1), (8, 1), (1, 8), (64, 64):  # Diagonals, then three and four corners of a rectangle.
        a, b, c, d = z[..., i:, j:], z[..., :-i, :-j], z[..., i:, :-j], z[..., :-i, j:]
        for product in a * b, c * d, a * b * c, a * b * c * d:
            assert_centered(product)
    square = z[..., :256, :]
    assert_centered((square * square.mT)[..., *np.triu_indices(256, 1)])
    for axis in 3, 4:  # The sums of columns and of rows have the binomial variance.
        squares = z.sum(axis=axis) ** 2 / z.shape[axis]
        assert_centered((squares - 1) / math.sqrt(2))


def test_the_mask_has_the_spectrum_of_a_random_matrix():
    """Any structure of low rank, such as a bias of all rectangles, would lift a singular value."""
    query_words, key_words = dropout.words(dropout.seeds_of(KEY, 1, 8, False), 256, 1024)
    mask = dropout.Dropout.of({"dropout_rate": 0.5}).keeps(query_words.reshape(-1, 1), key_words[0, 0])
    z = standardized(np.asarray(mask), 0.5)
    least, *_, greatest = np.sqrt(np.linalg.eigvalsh(z.T @ z))
    np.testing.assert_allclose([least, greatest], [2048**0.5 - 32, 2048**0.5 + 32], atol=0.6)


# One mask everywhere.


def test_a_key_draws_the_mask_that_it_always_has():
    """Users' seeded runs depend on it."""
    assert np.packbits(mask_of(2, 2, 8, 2, key=jax.random.key(0))).tobytes().hex() == "099b7dfdb0e3ba04"


def test_typed_and_raw_keys_agree_and_sizes_do_not_matter():
    whole = mask_of(3, 24, 32, 4, 2)
    np.testing.assert_array_equal(
        mask_of(2, 9, 20, 3, key=jax.random.wrap_key_data(KEY)), whole[:2, :3, :9, :20]
    )
    np.testing.assert_array_equal(mask_of(3, 24, 32, 4, broadcast_dropout=True), whole[:1, :1] + 0 * whole)
    assert 0.45 < mask_of(3, 24, 32, 4, key=jax.random.key(0, impl="rbg")).mean() < 0.55


@pytest.mark.parametrize("masks", [{"is_causal": True}, {"local_window_size": (40, 0)}], ids=str)
def test_chunks_do_not_matter(masks, monkeypatch):
    sizes = 1, 520, 512, 2
    seen = mask_of(*sizes, rate=0, **masks)
    expected = mask_of(*sizes) & seen
    for name, value in {"QUERIES": 48, "LEAST_SCORES": 2**12, "BAND_SCORES": 2**10}.items():
        monkeypatch.setattr(chunks, name, value)
    np.testing.assert_array_equal(mask_of(*sizes, scale=0.3, **masks), expected)  # The scale retraces.


def test_vmap_gives_each_example_the_mask_of_its_key():
    operands, keys = probes(2, 16, 16, 2), jax.random.split(KEY, 3)
    fn = lambda key, q: attention(q, *operands[1:], dropout_rate=0.5, dropout_key=key)
    alone = np.stack([fn(key, operands[0]) for key in keys])
    np.testing.assert_array_equal(jax.vmap(fn, (0, None))(keys, operands[0]), alone)
    np.testing.assert_array_equal(
        jax.vmap(fn, (None, 0))(keys[0], np.stack([operands[0]] * 2)), alone[[0, 0]]
    )


@pytest.mark.filterwarnings("error")
def test_buckets_do_not_matter():
    fn = lambda q, k, v, key: attention(q, k, v, is_causal=True, dropout_rate=0.5, dropout_key=key)
    padded = ps.specialize(fn, buckets={name: {1: [32]} for name in "qkv"})
    args = *qkv(2, 20, 20, 2, 1, 16, dtype=jnp.float32), jax.random.key(1)
    assert padded(*args)[:, 20:].shape == (2, 12, 2, 16)
    np.testing.assert_allclose(padded(*args)[:, :20], fn(*args), atol=1e-5)


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("spec", [P("data", None, "model"), P("model", "data")], ids=["heads", "queries"])
def test_sharding_does_not_matter(axis_type, spec):
    fn = lambda q, k, v, key: attention(q, k, v, dropout_rate=0.5, dropout_key=key)
    step, operands = (
        jax.jit(with_gradients(fn, cotangent=jnp.sin)),
        qkv(4, 16, 16, 4, 2, 8, dtype=jnp.float32),
    )
    expected, mesh = step(*operands, KEY), make_mesh(axis_type)
    operands = jax.device_put(operands, NamedSharding(mesh, spec))
    with jax.set_mesh(mesh):
        compiled = step.lower(*operands, KEY).compile()
        got = compiled(*operands, KEY)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), got, expected)
    assert spec[1] or not collectives(compiled)


# Numbers.


def plain(q, k, v, bias=None, sinks=None, *, keep, rate, visible=True):
    """Attention and its logsumexp under a given mask, sharing no code with the library."""
    wide = jnp.promote_types(q.dtype, jnp.float32)
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], axis=2) for x in (k, v))
    logits = jnp.einsum("btnh,bsnh->bnts", q, k, preferred_element_type=wide) / math.sqrt(q.shape[3])
    logits = jnp.where(visible, logits if bias is None else logits + bias, -jnp.inf)
    lse = jax.nn.logsumexp(logits, axis=3, keepdims=True)
    lse = lse if sinks is None else jnp.logaddexp(lse, sinks[:, None, None])
    weights = jnp.where(keep, jnp.exp(logits - lse) / (1 - rate), 0).astype(q.dtype)
    return jnp.einsum("bnts,bsnh->btnh", weights, v), lse[..., 0].mT


def assert_matches_plain(backend, args, *, rate, visible=True, schedules=BOTH[:1], **options):
    (batch, queries, heads, size), keys = args[0].shape, args[1].shape[1]
    reference = functools.partial(
        plain, keep=mask_of(batch, queries, keys, heads, rate=rate), rate=rate, visible=visible
    )
    options |= {"dropout_rate": rate, "dropout_key": KEY, "return_residual": True}
    fn = lambda q, k, v, bias=None, sinks=None: attention(q, k, v, bias, sinks=sinks, **options)
    ours, theirs = (with_gradients(f, len(args)) for f in (fn, reference))
    tile = (0, TILE_TOKENS * heads * size)
    with ps.assume_device(small_gpu(like="a100" if backend == "triton" else "h100")):
        assert_accurate(backend, ours, *args, reference=theirs, tile=tile, schedules=schedules)


@pytest.mark.numbers
def test_causal_gradients_match_float64(any_backend):
    """In the second batch entry, key 0 takes 99.99% of the weight."""
    q, k, v = qkv(2, 136, 136, 2, 1, 64)
    args = q.at[1, ..., 0].set(8), k.at[1, ..., 0].set(0).at[1, 0].set(0).at[1, 0, :, 0].set(14), v
    assert_matches_plain(any_backend, args, rate=0.1, visible=np.tri(136, dtype=bool), is_causal=True)


@pytest.mark.parametrize("choice", ["auto", "mosaic", "triton"])
@pytest.mark.numbers
def test_float16_has_one_result_with_or_without_gradients_and_room_for_a_loss_scale(choice):
    q, k, v = qkv(1, 64, 64, 1, 1, 64, dtype=jnp.float16)
    args, fn = (0 * q, k, v / 128), functools.partial(attention, dropout_rate=0.1, dropout_key=KEY)
    step = with_gradients(fn, cotangent=lambda out: jnp.full_like(out, 38000))
    out, *_, dv = jax.tree.leaves(run(choice, step, *args))
    np.testing.assert_array_equal(out, run(choice, fn, *args))
    np.testing.assert_allclose(dv, jax.tree.leaves(run("xla", step, *args))[-1], rtol=2e-3)


@pytest.mark.numbers
def test_gradients_of_a_bias_and_sinks_match_float64(any_backend):
    args = *qkv(1, 40, 72, 3, 1, 32), normal(3, (3, 40, 72), jnp.float32), normal(4, (3,), jnp.float32)
    assert_matches_plain(any_backend, args, rate=0.7, deterministic=True)


@pytest.mark.numbers
@pytest.mark.parametrize(
    ("backend", "config"),
    [("mosaic", {"block_q": 64, "block_k": 64}), ("triton", {"block_columns": 32, "splits": 2})],
)
def test_kernels_draw_every_bit_of_the_mask_beside_masked_nan(backend, config):
    """The last 8 keys are padding. Four copies of the identity take 512 keys through heads of 128."""
    q, k, v = probes(1, 8, 128, 6, 2, jnp.bfloat16)
    k = np.tile(k, (1, 4, 1, 1))
    v = np.concatenate([v * 2**i for i in range(4)], axis=1).astype(v.dtype)
    v[:, 504:] = np.nan
    options = {"dropout_rate": 0.5, "dropout_key": KEY, "key_value_seq_lengths": [504], "config": config}
    out = run(backend, functools.partial(attention, **options), q, k, v)
    sums = np.rint(np.asarray(out, np.float32) * 252).astype(int)
    got = np.concatenate([kept(sums >> i & 1) for i in range(4)], axis=3)
    np.testing.assert_array_equal(got, mask_of(1, 8, 512, 6) & (np.arange(512) < 504))


def test_rate_one_drops_everything_and_rate_zero_nothing():
    args = qkv(1, 16, 16, 2, 1, 16)
    step = lambda **options: with_gradients(functools.partial(attention, **options))(*args)
    assert not any(x.any() for x in jax.tree.leaves(step(dropout_rate=1, dropout_key=KEY)))
    jax.tree.map(np.testing.assert_array_equal, step(dropout_rate=0.0, dropout_key=KEY), step())


# Dispatch and errors.


def test_one_tuning_serves_all_rates_and_cudnn_declines():
    def call(rate, **options):
        fn = lambda q: attention(q, q, q, dropout_rate=rate, dropout_key=KEY, **options)
        return explained(fn, shaped(2, 1024, 4, 64), device="a100")[0]

    keys = [call(rate).problem.tuning_key for rate in (0, 0.1, 0.2)]
    assert keys[0] == keys[1].replace("dropout_rate=True ", "") != keys[1] == keys[2]
    asked = call(0.1, implementation="cudnn")
    assert asked.backend != "cudnn" and "draws another mask" in asked.reason


@pytest.mark.parametrize(
    ("rate", "key", "error", "message"),
    [
        (-0.1, KEY, ValueError, "from 0 to 1, but got -0.1"),
        (10, KEY, ValueError, "from 0 to 1, but got 10"),
        (math.nan, KEY, ValueError, "from 0 to 1, but got nan"),
        (None, KEY, TypeError, "must be one number"),
        (np.array([0.1, 0.2]), KEY, TypeError, "must be one number"),
        (0.1, None, ValueError, "needs a `dropout_key`"),
        (0.1, 42, TypeError, r"got .*int32.*jax.random.key\(seed\)"),
        (0.1, KEY[[0, 1, 1]], TypeError, r"got uint32\[3\].*jax.random.key\(seed\)"),
        (0.1, np.stack([KEY] * 3), ValueError, r"one key, but got keys of shape \(3,\)"),
    ],
)
def test_bad_arguments(rate, key, error, message):
    with pytest.raises(error, match=message):
        mask_of(1, 4, 4, 1, rate=rate, key=key)


def test_a_traced_rate_is_refused():
    with pytest.raises(TypeError, match="`dropout_rate` is compiled into the kernel"):
        jax.jit(lambda rate: mask_of(1, 4, 4, 1, rate=rate))(0.1)


# Flax.


@pytest.mark.parametrize("broadcast", [True, False])
def test_attention_fn_shares_a_mask_as_flax_does(broadcast):
    operands = [np.stack([x] * 3) for x in probes(2, 32, 32, 2, 2)]
    options = {"dropout_rate": 0.25, "dropout_rng": KEY, "broadcast_dropout": broadcast}
    ours, theirs = (fn(*operands, **options) for fn in (layers.attention_fn, linen.dot_product_attention))
    masks = lambda out: np.unique(kept(out).reshape(12, -1), axis=0)
    assert len(masks(ours)) == len(masks(theirs))
    assert_centered(standardized(masks(ours), 0.25))
    np.testing.assert_allclose(np.unique(ours), np.unique(theirs), rtol=1e-6)
    assert kept(layers.attention_fn(*operands, **options, deterministic=True)).all()


def test_a_flax_layer_trains_on_the_kernels():
    layer = nnx.MultiHeadAttention(
        2, 16, dropout_rate=0.5, decode=False, attention_fn=layers.attention_fn, rngs=nnx.Rngs(0)
    )
    x = normal(0, (1, 8, 16), jnp.float32)
    call = lambda seed: layer(x, deterministic=False, rngs=nnx.Rngs(seed))
    assert (call(1) == call(1)).all() and (call(1) != call(2)).any()
    (served,) = explained(lambda: call(1))
    assert served.op == "attention" and "dropout_rate=0.5" in served.key
    with pytest.raises(ValueError, match="needs a `dropout_rng`"):
        layers.attention_fn(*probes(1, 4, 4, 1), dropout_rate=0.5)
