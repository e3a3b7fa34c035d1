"""Every op takes what its counterpart in `jnp` takes, and gives no plausible result for a bad value."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import pallas_spec as ps
from harness.arrays import (
    assert_close,
    normal,  # noqa: F401
)
from harness.op_calls import (
    CALLS,
    LABELS,
    LENGTHS,
    PAGES,
    TABLE,
    TOLERANCE,
    K,
    Q,
    W,
    X,
    expected,
    with_gradients,
)
from pallas_spec import kernels

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("exact_products")]

every_op = pytest.mark.parametrize("name", CALLS)
is_float = lambda x: x.dtype.kind == "f"
# `jax.nn.dot_product_attention` takes one dtype too.
MIXING = [name for name in CALLS if not name.endswith("attention")]


@every_op
def test_flax_parameters_and_numpy_integers_under_strict_promotion(name):
    fn, args = CALLS[name]

    def wrapped(*traced):
        return fn(*(nnx.Param(x) if is_float(x) else host.astype(np.int64) for x, host in zip(traced, args)))

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_close(jax.jit(with_gradients(wrapped))(*args), expected(name), TOLERANCE)
        with ps.backend("xla"):
            jax.jit(with_gradients(wrapped)).lower(*args)


@pytest.mark.parametrize("name", MIXING)
@settings(max_examples=2)
@given(first=st.integers(0, 1), wide=st.sampled_from([np.float32, np.float64]))
def test_mixed_floats(name, first, wide):
    fn, args = CALLS[name]
    mixed = [x.astype(wide) if is_float(x) and i % 2 == first else x for i, x in enumerate(args)]
    result, (gradients,) = got = jax.jit(with_gradients(fn))(*mixed)
    assert all(g.dtype == jnp.result_type(mixed[i]) for i, g in gradients.items())
    narrowed = jax.tree.map(lambda x, like: x.astype(like.dtype), got, expected(name))
    assert_close(narrowed, expected(name), TOLERANCE)
    if name in ("matmul", "gated_linear_unit", "ragged_dot"):
        assert result.dtype == jnp.float32


def test_float8_is_gathered_and_added():
    x = jnp.arange(4).astype(jnp.float8_e4m3fn)
    lanes = ps.ScatterDesc(x, np.int32([1, 1]))
    assert kernels.gather(lanes).tolist() == [[1], [1]]
    for deterministic in (False, True):
        assert kernels.scatter(lanes, x[2:, None], "add", deterministic=deterministic).tolist() == [
            0,
            6,
            2,
            3,
        ]


def test_attention_takes_an_implementation():
    served = lambda how: ps.explain(
        lambda q: kernels.attention(q, q, q, implementation=how), CALLS["attention"].args[0]
    )
    with ps.assume_device("h100"):
        assert [served(how)[0].backend for how in (None, "cudnn", "xla")] == ["mosaic", "cudnn", "xla"]


@pytest.mark.parametrize("name", ["ragged_dot", "cross_entropy", "linear_cross_entropy", "rope"])
def test_host_integers_do_not_wrap(name):
    fn, (*floats, integers) = CALLS[name]
    for operand in (integers + np.int64(2**32), ps.view(integers + np.int64(2**32))):
        with pytest.raises(ValueError, match="must fit int32"):
            fn(*floats, operand)


def test_host_segment_ids_may_be_hashes():
    ids = np.arange(32) // 8
    np.testing.assert_array_equal(*(kernels.attention(Q, K, K, segment_ids=x) for x in (ids << 32, ids)))


@pytest.mark.parametrize(
    "call",
    [
        lambda bad: kernels.attention(Q, K, K, segment_ids=bad(np.zeros(32, np.int32))),
        lambda bad: kernels.attention(Q, K, K, key_value_seq_lengths=bad(LENGTHS)),
        lambda bad: kernels.attention(Q, K, K, q_offset=bad(LENGTHS)),
        lambda bad: kernels.attention(Q, K, K, local_window_size=(jnp.int32(-1), 0)),
        lambda bad: kernels.paged_attention(Q[:, 0], *PAGES, bad(TABLE.astype(np.uint8)), LENGTHS),
        lambda bad: kernels.matmul(np.float32(X), bad(W), activation=lambda z: jnp.where(z > 0, z, 0)),
        lambda bad: kernels.gated_linear_unit(X, bad(W), W, activation=jnp.nan_to_num),
        lambda bad: kernels.rope(Q, bad(np.arange(32, dtype=np.int16))),
        lambda bad: kernels.cross_entropy(X, bad(np.zeros((4, 8), np.uint8))),
        lambda bad: kernels.embedding(W, bad(np.zeros(4, np.uint32))),
        lambda bad: kernels.gather(ps.ScatterDesc(W, LENGTHS, mask=bad(LENGTHS > 0))),
    ],
)
def test_a_bad_run_time_value_gives_nan(call):
    assert jnp.isnan(jax.jit(lambda i: call(lambda x: ps.view(x[None])[i]))(1)).all()


def test_views_of_one_cache_that_cross_a_jit_are_refused():
    cache = ps.view(jnp.stack(PAGES))
    with pytest.raises(ValueError, match="make the views inside"):
        jax.jit(kernels.append_pages)(cache[0], cache[1], K[:, 0], K[:, 0], TABLE, LENGTHS)


def test_a_cache_past_int32_is_refused():
    pages = jax.ShapeDtypeStruct((2**27, 16, 2, 64), Q.dtype)
    with pytest.raises(ValueError, match="positions are int32"):
        jax.eval_shape(kernels.append_pages, pages, pages, K[:, 0], K[:, 0], TABLE, LENGTHS)


@pytest.mark.parametrize("choice", ["auto", "xla"])
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_loss_scale_reaches_float16_gradients(choice, reduction):
    weights = np.full(LABELS.shape, 2.0**-16, np.float32)
    loss = lambda x, w: (
        2**15 * kernels.linear_cross_entropy(x, w, LABELS, weights=weights, reduction=reduction).sum()
    )
    with ps.backend(choice):
        got, want = (jax.jit(jax.grad(loss, (0, 1)))(X.astype(dtype), W.astype(dtype)) for dtype in "ef")
    for narrow, wide in zip(got, want):
        assert np.linalg.norm(np.float32(narrow) - wide) < 1e-3 * np.linalg.norm(wide)


def test_an_accessor_is_a_snapshot_of_a_numpy_array():
    x = np.zeros(3, np.float32)
    snapshot = ps.accessor(x)
    x[:] = 1
    assert snapshot[0] == 0 and snapshot.copy_from(np.float32([5])).tolist() == [5, 0, 0]


@pytest.mark.parametrize(
    ("fields", "use", "message"),
    [
        ({}, lambda op: jax.grad(lambda x: op(x).sum()), "no `backward`"),
        ({"reference": lambda x: (x, x)}, lambda op: op, "lists 1 and the op returns 2"),
        ({"bucketed": ("row",)}, lambda op: op, "`bucketed` names 'row'"),
    ],
)
def test_a_mistake_in_an_op_is_named(fields, use, message):
    op = ps.Op(**{"name": "mine", "reference": jnp.sin, "axes": "rows -> rows", **fields})
    with pytest.raises((TypeError, ValueError), match=message):
        use(op)(jnp.ones(3))


def test_an_unknown_keyword_is_named():
    with pytest.raises(TypeError, match="unexpected keyword argument 'mode'"):
        kernels.rms_norm(jnp.ones((2, 8)), None, mode="fast")
