"""`accelerate` on Flax models: their state, and dropout's distribution."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import pallas_spec as ps
from harness.arrays import assert_close, normal
from harness.plain_models import attend, gradients, kinds
from pallas_spec.kernels import accelerate

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("exact_products")]
X = normal(0, (2, 8, 16))


class Stateful(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.batch_norm = nnx.LayerNorm(16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        x = self.attention(self.norm(x), mask=nnx.make_causal_mask(x[..., 0]))
        self.sow(nnx.Intermediate, "peak", x.max())
        return self.dropout(self.batch_norm(x))


@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
def test_an_nnx_model_keeps_its_state_over_steps():
    loss = lambda model, x: jnp.sin(model(x)).sum()
    results = []
    for fn in (accelerate(loss), loss):
        model, step = Stateful(nnx.Rngs(0)), nnx.jit(nnx.value_and_grad(fn))
        values = [step(model, X)[0] for _ in range(2)]
        results.append((values, jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngKey)))))
    assert_close(*results)
    assert values[0] != values[1]


def test_a_module_that_decodes_fills_its_cache():
    outputs = []
    for wrap in (accelerate, lambda module: module):
        module = nnx.MultiHeadAttention(2, 16, decode=True, rngs=nnx.Rngs(0))
        module.init_cache(X.shape)
        step = nnx.jit(lambda module, x, wrap=wrap: wrap(module)(x))
        outputs.append([step(module, X[:, i : i + 1]) for i in range(3)])
    assert_close(*outputs)


def test_a_linen_model_has_its_masks_read():
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, ids):
            mask = linen.combine_masks(
                linen.make_causal_mask(ids), linen.make_attention_mask(ids, ids, jnp.equal)
            )
            return linen.RMSNorm()(x + linen.MultiHeadAttention(2)(linen.LayerNorm()(x), mask=mask))

    ids = jnp.arange(16).reshape(2, 8) // 3
    weights, fn = jax.jit(Block().init)(jax.random.key(0), X, ids), lambda w, x: Block().apply(w, x, ids)
    got, want = (jax.jit(gradients(f))(weights, X) for f in (accelerate(fn), fn))
    for a, b in zip(*map(jax.tree.leaves, (got, want))):  # The key's bias has no gradient but rounding.
        np.testing.assert_allclose(a, b, atol=1e-4)
    sites = ps.explain(accelerate(fn), weights, X).sites
    assert [site.reason for site in sites] == ["", "is_causal, segment_ids", "residual"]


def dropped(key, shape):
    return lambda weights: jnp.where(jax.random.bernoulli(key, 0.75, shape), weights / 0.75, 0)


@pytest.mark.parametrize("draw", ["each", "broadcast", "for each head", "vmap"])
def test_dropout_keeps_its_distribution(draw):
    """With equal scores and the identity for values, the output is the matrix of weights."""
    zeros, eye = jnp.zeros((3, 64, 2, 64)), jnp.broadcast_to(jnp.eye(64)[:, None], (3, 64, 2, 64))
    shape = {"broadcast": (1, 1, 64, 64), "for each head": (1, 2, 64, 64)}.get(draw, (3, 2, 64, 64))

    def fn(q, v, key):
        if draw == "vmap":
            one = lambda q, v, key: attend(q[None], q[None], v[None], True, edit=dropped(key, (2, 64, 64)))[0]
            return jax.vmap(one)(q, v, jax.random.split(key, 3))
        return attend(q, q, v, True, edit=dropped(key, shape))

    args = zeros, eye, jax.random.key(0)
    assert kinds(ps.explain(accelerate(fn), *args).sites) == {"attention": 1}
    weights = np.asarray(jax.jit(accelerate(fn))(*args)).transpose(0, 2, 1, 3).reshape(6, -1)
    np.testing.assert_allclose(weights[weights != 0], 1 / 64 / 0.75, rtol=1e-6)
    np.testing.assert_allclose((weights != 0).mean(1), 0.75, atol=0.03)
    assert len(np.unique(weights != 0, axis=0)) == shape[0] * shape[1]


def test_a_hidden_row_keeps_its_dropout():
    zeros, eye = jnp.zeros((1, 64, 2, 64)), jnp.broadcast_to(jnp.eye(64)[:, None], (1, 64, 2, 64))
    fn = lambda q, v, real, key: attend(q, q, v, real[:, None] & real, edit=dropped(key, (1, 2, 64, 64)))
    args = zeros, eye, jnp.arange(64) < 16, jax.random.key(0)
    assert kinds(ps.explain(accelerate(fn), *args).sites) == {"attention": 1}
    real, hidden = np.split(np.asarray(jax.jit(accelerate(fn))(*args))[0], [16])
    assert not real[..., 16:].any()
    np.testing.assert_allclose(hidden[hidden != 0], 1 / 64 / 0.75, rtol=1e-6)
    np.testing.assert_allclose((hidden != 0).mean(), 0.75, atol=0.03)


def test_changes_to_a_modules_attributes_come_out():
    def prepare(module, x):
        module.eval()
        module.init_cache(x.shape)
        return module(x[:, :1])

    plain, ours = (nnx.MultiHeadAttention(2, 16, decode=True, rngs=nnx.Rngs(0)) for _ in range(2))
    assert_close(nnx.jit(accelerate(prepare))(ours, X), nnx.jit(prepare)(plain, X))
    assert ours.deterministic and nnx.graphdef(ours) == nnx.graphdef(plain)
    assert_close(nnx.state(ours), nnx.state(plain))


def test_a_module_of_an_outer_trace_is_only_read():
    norm = nnx.LayerNorm(16, rngs=nnx.Rngs(0))
    assert_close(jax.jit(lambda x: accelerate(norm)(x))(X), norm(X))


def test_a_returned_module_is_the_argument_itself():
    model = Stateful(nnx.Rngs(0))
    _, whole, part = nnx.jit(accelerate(lambda m, x: (m.batch_norm(x), m, m.norm)))(model, X)
    assert whole is model and part is model.norm and model.batch_norm.mean[...].any()
