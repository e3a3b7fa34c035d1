"""Accelerated functions keep their results on inputs at the edge of what a model meets."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pallas_spec as ps
from harness.arrays import assert_close, normal
from harness.plain_models import attend, gradients, kinds
from pallas_spec.kernels import accelerate

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("exact_products")]
X, W, QKV = normal(0, (2, 4, 8)), normal(1, (8, 10)), normal(2, (3, 2, 11, 2, 8))


def check(kind, fn, *args, step=gradients, count=1):
    assert kinds(ps.explain(accelerate(fn), *args).sites)[kind] == count
    assert_close(jax.jit(step(accelerate(fn)))(*args), jax.jit(step(fn))(*args))


def at_run_time(x):
    return jax.lax.optimization_barrier(jnp.asarray(x))


def test_a_guarded_mean_over_no_tokens_stays_finite():
    def loss(x, w, mask):
        losses = optax.softmax_cross_entropy_with_integer_labels(x @ w, jnp.ones((2, 4), int))
        return jnp.where(mask.sum(-1) > 0, (losses * mask).sum(-1) / mask.sum(-1), 0).mean()

    mask = np.float32([[1, 1, 0, 1], [0, 0, 0, 0]])
    check("linear_cross_entropy", loss, X, W, mask, step=lambda fn: fn)  # Plain JAX's gradient is NaN.


@pytest.mark.parametrize("kind", ["linear_cross_entropy", "cross_entropy"])
def test_a_label_that_is_no_class_beside_a_class_that_is_ruled_out(kind):
    def loss(x, w):
        logits = x[0] @ w + jnp.zeros(10).at[0].set(-1e9)
        losses = jax.nn.logsumexp(logits, -1) - (
            logits * jax.nn.one_hot(at_run_time([3, -100, 1, 9]), 10)
        ).sum(-1)
        return losses, logits[:, 1:] if kind == "cross_entropy" else None

    check(kind, loss, X, W)


def test_the_largest_integer_is_no_limit():
    fn = lambda qkv: attend(
        *qkv, jnp.arange(11) <= at_run_time(np.int32([2**31 - 1, 3]))[:, None, None, None]
    )
    check("attention", fn, QKV)


@pytest.mark.parametrize("fill", [-np.inf, -1e30, -3.0])
def test_an_appended_sink_takes_its_share_even_of_hidden_rows(fill):
    def fn(qkv, sinks):
        q, k, v = qkv
        scores = jnp.where(jnp.tri(11, k=-2, dtype=bool), jnp.einsum("btnh,bsnh->bnts", q, k), fill)
        scores = jnp.concatenate([scores, jnp.broadcast_to(sinks[:, None, None], (2, 2, 11, 1))], -1)
        return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(scores)[..., :-1], v)

    check("attention", fn, QKV, normal(3, (2,)))


def test_a_shift_that_cancels_only_for_real_labels_is_kept():
    def loss(x, w):
        shifted = (logits := x[0] @ w) - logits.max(-1, keepdims=True)
        picked = (jax.nn.one_hot(at_run_time([1, -1, 5, -100]), 10) * shifted).sum(-1)
        return jnp.log(jnp.exp(shifted).sum(-1)) - picked

    check("linear_cross_entropy", loss, X, W, count=0)


@pytest.mark.parametrize(("classes", "count"), [(128, 1), (256, 0)])
def test_one_hot_ids_that_fill_their_dtype(classes, count):
    fn = lambda table: jax.nn.one_hot(at_run_time(np.int8([0, 127, -3])), classes) @ table
    check("embedding", fn, normal(0, (classes, 8)), count=count)


def test_two_losses_that_take_each_others_argmax():
    def loss(x, w):
        a, b, cross_entropy = x[0] @ w, x[1] @ w, optax.softmax_cross_entropy_with_integer_labels
        return cross_entropy(a, b.argmax(-1)).mean() + cross_entropy(b, a.argmax(-1)).mean()

    check("linear_cross_entropy", loss, X, W)


def test_a_subtracted_mask_of_queries_keeps_its_rounding():
    def fn(qkv):
        q, k, v = qkv[:, 0, :, 0]
        return jax.nn.softmax(q @ k.T - 1e9 * at_run_time(np.arange(11) % 2)[:, None]) @ v

    check("attention", fn, QKV, step=lambda fn: fn)


def test_equal_results_have_buffers_of_their_own():
    a, b = accelerate(lambda x: (jnp.zeros_like(x), jnp.zeros_like(x)))(X)
    assert a.unsafe_buffer_pointer() != b.unsafe_buffer_pointer()
