"""Which bucketed functions are refused. Each that is not must give its unpadded result."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_spec as ps
from harness.arrays import normal
from pallas_spec import kernels

pytestmark = pytest.mark.host

W, TABLE, CAUSAL = normal(1, (8, 8)), normal(2, (16, 8)), np.tri(16, dtype=bool)
positions = lambda x: jnp.arange(x.shape[1])
heads = lambda x: x.reshape(2, -1, 2, 4)
length = lambda x: jnp.linalg.norm(x, axis=-1, keepdims=True)
labels = lambda x: x.argmax(-1)


def attend(x, hide):
    return jax.nn.softmax(hide(x @ x.mT)) @ x


def lower_triangle(x, k=0):
    return jnp.tril(jnp.ones((x.shape[1],) * 2, bool), k)


def recurrence(x, **options):
    return lax.scan(
        lambda h, row: (jnp.tanh(h @ W + row),) * 2, jnp.zeros((2, 8)), x.swapaxes(0, 1), **options
    )


def linear_recurrence(x, **options):
    join = lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1])
    return lax.associative_scan(join, (jax.nn.sigmoid(x), x), axis=1, **options)[1]


def convolved(x, padding):
    return lax.conv_general_dilated(
        x + 1, jnp.ones((3, 8, 8)), (1,), padding, dimension_numbers=("NWC", "WIO", "NWC")
    )


def causally(x, visible=True):
    return attend(x, lambda s: jnp.where(lower_triangle(x) & visible, s, -jnp.inf))


def transformer(x):
    x += jnp.take(TABLE, positions(x), 0)
    for norm in (nn.LayerNorm(), nn.RMSNorm(), nn.LayerNorm(use_fast_variance=False)):
        x += jax.nn.gelu(causally(norm.init_with_output(jax.random.key(0), x)[0]))
        x += causally(x / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5) / jnp.maximum(length(x), 1e-6))
    return jax.nn.softmax(x @ x.mT, where=lower_triangle(x)) @ x


def block(x):
    qkv = ps.view(kernels.matmul(kernels.rms_norm(x, None), jnp.tile(W, (1, 3)))).reshape(2, -1, 3, 2, 4)
    q, k = (kernels.rope(qkv[:, :, i], positions(x)) for i in range(2))
    out = kernels.attention(q, k, qkv[:, :, 2], is_causal=True, segment_ids=(x[..., 0] > 0).astype(int))
    return kernels.gated_linear_unit(out.reshape(x.shape), W, W.T)


SAFE = {
    "a layer": lambda x: jax.nn.gelu(jax.nn.standardize(x) @ W),
    "merged rows": lambda x: (x.reshape(-1, 8) @ W).reshape(x.shape),
    "positions": lambda x: x + jnp.sin(positions(x))[:, None] + np.arange(x.shape[1])[:, None],
    "a table of positions": lambda x: x + jnp.asarray(TABLE)[: x.shape[1]] + jnp.asarray(TABLE)[positions(x)],
    "a table as long as the bucket": lambda x: x + jnp.asarray(TABLE[:8])[: x.shape[1]],
    "the first token": lambda x: x[:, 0],
    "a shift": lambda x: jnp.concatenate([jnp.ones((2, 1, 8)), x[:, :-1]], 1) + x.at[:, 0].set(3),
    "cumsum": lambda x: jnp.cumsum(x, 1) / (1 + positions(x))[:, None],
    "scan": lambda x: recurrence(x)[1],
    "associative scan": linear_recurrence,
    "a scan over layers": lambda x: lax.scan(
        jax.checkpoint(lambda x, w: (x @ w, None)), x, jnp.stack([W, W])
    )[0],
    "cond and while": lambda x: lax.while_loop(
        lambda x: x[0, 0, 0] < 3, lambda x: lax.cond(x[1, 0, 0] > 0, jnp.exp, lambda x: x + 1, x), x
    ),
    "causal convolution": lambda x: convolved(x, [(2, 0)]),
    "labels": lambda x: (
        jnp.take_along_axis(x, labels(x)[..., None], 2)[0, :, 0] + x[0][positions(x), labels(x)[0]]
    ),
    "tril": lambda x: attend(x, lambda s: jnp.where(lower_triangle(x), s, -jnp.inf)),
    "compared positions": lambda x: attend(
        x, lambda s: jnp.where(positions(x)[:, None] >= positions(x), s, -1e9)
    ),
    "an additive mask": lambda x: attend(x, lambda s: s + (1 - lower_triangle(x)) * -1e9),
    "GPT-2's mask": lambda x: attend(x, lambda s: s * jnp.tri(s.shape[1]) - 1e10 * (1 - jnp.tri(s.shape[1]))),
    "triu": lambda x: attend(x, lambda s: s + jnp.triu(jnp.full(s.shape[1:], -jnp.inf), 1)),
    "a NumPy mask": lambda x: attend(x, lambda s: jnp.where(np.tri(x.shape[1], dtype=bool), s, -1e30)),
    "a stored mask": lambda x: attend(
        x, lambda s: jnp.where(jnp.asarray(CAUSAL)[: x.shape[1], : x.shape[1]], s, -1e9)
    ),
    "softmax where": lambda x: jax.nn.softmax(x @ x.mT, where=lower_triangle(x)) @ x,
    "jax.nn": lambda x: jax.nn.dot_product_attention(
        *[heads(x)] * 3, is_causal=True, local_window_size=(2, 0)
    ),
    "flax": lambda x: nn.dot_product_attention(*[heads(x)] * 3, mask=nn.make_causal_mask(x[..., 0])),
    "a transformer": transformer,
    "a router": lambda x: causally(x / lax.top_k(jax.nn.softmax(x), 2)[0].sum(-1, keepdims=True)),
    "our rope": lambda x: causally(kernels.rope(jnp.tile(x, 2)[..., None, :12], positions(x))[:, :, 0]),
    "clamped positions": lambda x: causally(x + jnp.take(TABLE[:6], jnp.minimum(positions(x), 5), 0)),
    "a mask of tokens": lambda x: causally(x, x.any(-1)[:, None]),
    "our block": block,
    "our losses": lambda x: kernels.cross_entropy(ps.view(x)[:, :-1], labels(x)[:, 1:]),
    "our embedding": lambda x: kernels.embedding(W, labels(x)),
    "cross attention": lambda x: kernels.attention(heads(x), *[heads(TABLE)] * 2),
}
UNSAFE = {
    "reduce_sum": lambda x: kernels.cross_entropy(x, labels(x)).mean(),
    "padded size": lambda x: x / x.shape[1],
    "operand of": lambda x: x + np.linspace(0, 1, x.shape[1])[:, None],
    "reduce_max": lambda x: attend(x, lambda s: jnp.where(lower_triangle(x, 1), s, -jnp.inf)),
    "reduce_max` at": lambda x: attend(x, lambda s: jnp.where(lower_triangle(x).T, s, -jnp.inf)),
    "`reduce_max": lambda x: attend(x, lambda s: jnp.where(lower_triangle(x) & (s > 0), s, -1e9)),
    "`reduce_max`": lambda x: attend(x, lambda s: s * lower_triangle(x)),
    "max": lambda x: attend(x, lambda s: jnp.where(lower_triangle(x), jnp.where(s > 0, s, -1e9), -1e9)),
    "_max": lambda x: attend(x, lambda s: jnp.where(lower_triangle(x), s, -1e4) / 1e4),
    "dot_general": lambda x: x.mT @ x,
    "slice": lambda x: x[:, -1],
    "rev": lambda x: x[:, ::-1],
    "cumsum": lambda x: lax.cumsum(x, 1, reverse=True),
    "last carry": lambda x: recurrence(x)[0],
    "`scan`": lambda x: recurrence(x, reverse=True)[1],
    "associative_scan": lambda x: linear_recurrence(x, reverse=True),
    "conv": lambda x: convolved(x, "SAME"),
    "concatenate": lambda x: jnp.concatenate([x[:, 1:], jnp.ones((2, 1, 8))], 1),
    "sort": lambda x: jnp.sort(x, 1),
    "gather|size": lambda x: x[0][labels(x)[0]],
    "scatter": lambda x: jnp.zeros(8).at[labels(x)].add(1),
    "dynamic_update_slice": lambda x: lax.dynamic_update_slice(jnp.ones((2, 16, 8)), x, (0, 0, 0)),
    "no rule": lambda x: jnp.fft.fft(x, axis=1),
    "reshape": lambda x: x.reshape(-1, 8),
    "code that differs": lambda x: jnp.sin(x) if x.shape[1] > 7 else jnp.cos(x),
    "`attention`": lambda x: kernels.attention(*[heads(x)] * 3),
    "through `attention`": lambda x: kernels.attention(*[heads(x)] * 3, is_causal=True, q_offset=1),
    "`softmax`": lambda x: kernels.softmax(x, 1),
    "`matmul`": lambda x: kernels.matmul(ps.view(x).mT, x),
    "linear_cross_entropy": lambda x: kernels.linear_cross_entropy(x, W, labels(x), reduction="sum"),
}


NAN_IN_THE_PADDING = {
    "div": lambda x: causally(x / length(x)),
    "log": lambda x: causally(jnp.log(jnp.abs(x))),
    "rsqrt": lambda x: causally(
        lax.map(lambda row: row * lax.rsqrt(row**2), x.swapaxes(0, 1)).swapaxes(0, 1)
    ),
    "gather": lambda x: causally(x + jnp.take(TABLE[:6], positions(x), 0)),
    "_take": lambda x: causally(
        x + jnp.take(TABLE[:3].T, (jnp.cumsum(jnp.ones(x.shape[1], int)) - 1) // 2, 1).T
    ),
    "select_n": lambda x: causally(jax.nn.softmax(jnp.where(x != 0, x, -jnp.inf))),
    "rms_norm": lambda x: causally(kernels.rms_norm(x, None, eps=0.0)),
    "embedding": lambda x: causally(x + kernels.embedding(TABLE[:6], positions(x))),
    "empty": lambda x: causally(causally(x, x.any(-1)[..., None])),
}


@pytest.mark.parametrize("cause", NAN_IN_THE_PADDING)
def test_a_call_whose_padding_may_be_nan_behind_a_mask_runs_unpadded(cause):
    fn, x = NAN_IN_THE_PADDING[cause], normal(0, (2, 5, 8))
    with pytest.warns(UserWarning, match=f"unpadded.*{cause}"):
        got = ps.specialize(fn, buckets={"x": {1: 8}})(x)
    np.testing.assert_array_equal(got, jnp.pad(jax.jit(fn)(x), [(0, 0), (0, 3), (0, 0)]))
    assert np.isfinite(got).all()
    assert np.isnan(jax.jit(fn)(jnp.pad(x, [(0, 0), (0, 3), (0, 0)]))[:, :5]).any()


@pytest.mark.filterwarnings("error:This bucketed call")
@pytest.mark.parametrize("name", SAFE)
def test_what_padding_cannot_reach_is_served(name):
    fn = ps.specialize(SAFE[name], buckets={"x": {1: 8}})
    for n in (5, 1 + (name in ("our losses", "a shift"))):
        x = normal(n, (2, n, 8))
        want = jax.jit(SAFE[name])(x)
        np.testing.assert_allclose(fn(x)[tuple(map(slice, want.shape))], want, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("cause", UNSAFE)
def test_what_padding_can_reach_is_refused_whatever_the_values(cause):
    fn = ps.specialize(UNSAFE[cause], buckets={"x": {1: "pow2"}})
    with pytest.raises(ValueError, match=f"({cause}).*x_length"):
        fn(np.zeros((2, 5, 8), np.float32))


def test_each_length_is_checked():
    fn = ps.specialize(
        lambda x: lax.reduce_window(x, 0.0, lax.add, (4,), (4,), "SAME"), buckets={"x": {0: 8}}
    )
    assert fn(np.ones(4, np.float32))[0] == 4
    with pytest.raises(ValueError, match="reduce_window"):
        fn(np.ones(6, np.float32))


def test_a_short_call_with_a_program_of_its_own_runs_unpadded():
    fn = ps.specialize(lambda x: 2 * x if len(x) == 1 else x, buckets={"x": {0: 4}})
    assert fn(np.ones(1)).tolist() == [2, 0, 0, 0]


def test_a_length_serves_all_that_are_as_long_and_must_be_read():
    buckets, x = {"x": {0: 8}, "y": {0: 8}}, np.ones(5, np.float32)
    dot = lambda x, y, x_length: jnp.where(jnp.arange(len(x)) < x_length, (x + 1) * (y + 1), 0).sum()
    assert ps.specialize(dot, buckets=buckets)(x, x) == 20
    with pytest.raises(ValueError, match="reduce_sum"):
        ps.specialize(lambda x, y, x_length: (x + 1).sum(), buckets=buckets)(x, x)
    with pytest.raises(ValueError, match="y_length"):
        ps.specialize(lambda x, y, x_length: x_length * y.mean(), buckets=buckets)(x, x[:3])


def test_cut_keeps_no_padding():
    with pytest.raises(ValueError, match="`cut`"):
        ps.specialize(lambda x: x[1:], buckets={"x": {0: 8}}, cut={"x": 0})(np.ones(5))
