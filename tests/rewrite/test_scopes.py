"""`accelerate` inside control flow, on meshes, and around users' own derivatives and effects."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import pallas_spec as ps
from harness.arrays import assert_close, normal
from harness.meshes import make_mesh, received_bytes
from harness.plain_models import IDS, LM_SITES, attend, gradients, kinds, lm_loss, lm_weights, rms
from pallas_spec.kernels import accelerate

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("exact_products")]
X, W = normal(0, (4, 8, 2, 8)), normal(1, (3, 8, 8), scale=0.3)


def causal():
    return jnp.tri(8, dtype=bool)


def layer(x, w, mask):
    y = rms(x) @ w
    return x + attend(y, y, x, mask)


def scanned(x, w):
    mask = causal()  # It is built outside the loop.
    return lax.scan(lambda x, w: (layer(x, w, mask), x.sum()), x, w, reverse=True)


def looped(x, w):
    mask = causal()
    return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, layer(c[1], w[c[0]], mask)), (0, x))[1]


def branched(x, w):
    return lax.cond(x.sum() > 0, jnp.sin, lambda x: layer(x, w[0], causal()), -jnp.abs(x))


def rematerialized(x, w):
    return jax.checkpoint(layer, policy=jax.checkpoint_policies.dots_saveable)(x, w[0], causal())


def jitted(x, w):
    return jax.jit(lambda x: jax.jit(layer)(x, w[0], jax.jit(causal)()))(x)


@pytest.mark.parametrize("fn", [scanned, looped, branched, rematerialized, jitted])
def test_sites_in_a_body_are_replaced(fn):
    step = (lambda fn: fn) if fn is looped else gradients
    assert_close(jax.jit(step(accelerate(fn)))(X, W), jax.jit(step(fn))(X, W))
    sites = ps.explain(accelerate(fn), X, W).sites
    assert kinds(sites) == dict.fromkeys(["rms_norm", "attention"], 3 if fn is scanned else 1)
    assert sites[-1].reason == "is_causal"


def test_a_mask_that_a_loop_changes_is_not_taken_for_its_first_value():
    def fn(x, w):
        return lax.scan(lambda c, w: ((layer(c[0], w, c[1]), c[1].T), None), (x, causal()), w)[0][0]

    assert_close(jax.jit(accelerate(fn))(X, W), jax.jit(fn)(X, W))
    assert kinds(ps.explain(accelerate(fn), X, W).sites)["attention"] == 3


def test_a_users_own_derivative_is_kept():
    @jax.custom_jvp
    def fn(x):
        return rms(x)

    fn.defjvp(lambda primals, tangents: (rms(*primals), 3 * tangents[0]))
    np.testing.assert_array_equal(jax.grad(lambda x: accelerate(fn)(x).sum())(X), np.full(X.shape, 3))
    (site,) = ps.explain(accelerate(fn), X).sites
    assert not site.replaced and "custom_jvp" in site.reason


@pytest.mark.parametrize("wrapped", [jax.nn.relu, jnp.tanh])
def test_a_users_derivative_of_one_of_jaxs_functions_is_kept(wrapped):
    straight_through = jax.custom_jvp(wrapped)
    straight_through.defjvps(lambda tangent, *_: tangent)
    fn = lambda x, w: (straight_through(x @ w[0]) * (x @ w[1])) @ w[2]
    assert_close(jax.jit(gradients(accelerate(fn)))(X, W), jax.jit(gradients(fn))(X, W))


def test_effects_run_once_and_in_order():
    seen = []

    def fn(x):
        jax.debug.callback(lambda x: seen.append(float(x)), x.max(), ordered=True)
        y = rms(x)
        jax.debug.callback(lambda y: seen.append(float(y)), y.max(), ordered=True)
        return y

    jax.jit(accelerate(fn))(X)
    jax.effects_barrier()
    np.testing.assert_allclose(seen, [X.max(), rms(X).max()], rtol=1e-6)


def test_python_values_stay_python_values():
    @accelerate
    def fn(x, repeats, *, name):
        return {name: functools.reduce(lambda x, _: rms(x), range(repeats), x), "repeats": repeats}

    result = fn(X, 2, name="y")
    assert type(result["repeats"]) is int
    assert_close(result["y"], rms(rms(X)))


def test_vmap_outside_gives_each_example_its_gradient():
    each = lambda fn: jax.jit(jax.vmap(jax.grad(fn), (None, 0)))(lm_weights(), IDS.reshape(2, 2, -1))
    assert_close(each(accelerate(lm_loss)), each(lm_loss))


def in_shard_map(weights, ids):
    loss = lambda weights, ids: lax.pmean(lm_loss(weights, ids), "data")
    return jax.shard_map(loss, in_specs=(P(), P("data")), out_specs=P())(weights, ids)


def in_sharded_jit(weights, ids):
    return jax.jit(lm_loss, in_shardings=(P(), P("data")))(weights, ids)


@pytest.mark.parametrize(
    ("fn", "axes"),
    [
        (in_shard_map, AxisType.Explicit),
        (in_sharded_jit, AxisType.Auto),
        (functools.partial(lm_loss, rows=P("data")), AxisType.Explicit),
    ],
)
def test_shardings_are_kept(fn, axes):
    with jax.set_mesh(mesh := make_mesh(axes)):
        args = jax.device_put((lm_weights(), IDS), (NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))))
        ours, plain = (jax.jit(jax.value_and_grad(f)).lower(*args).compile() for f in (accelerate(fn), fn))
        assert_close(ours(*args), plain(*args))
        assert kinds(ps.explain(accelerate(fn), *args).sites) == LM_SITES
    assert received_bytes(ours) <= received_bytes(plain) + 8  # Whether any row is empty, and a constant.
