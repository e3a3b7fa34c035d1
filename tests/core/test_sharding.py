"""The core's per-shard launch, on 8 CPU devices, read from the collectives in the compiled program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_spec as ps
from harness.meshes import collectives, make_mesh
from harness.toy_op import scale

pytestmark = pytest.mark.host
X, W = jnp.arange(8 * 4 * 16.0).reshape(8, 4, 16) / 500, jnp.arange(16.0) / 16
step = lambda f: jax.jit(jax.value_and_grad(lambda x, w: jnp.sin(f(x, w)).sum(), (0, 1)))


def check(mesh, ours, plain, specs, args=(X, W), backend="mosaic"):
    """The collectives that `ours` needs, after comparing its value and gradients."""
    want = step(plain)(*args)
    with jax.set_mesh(mesh), ps.backend(backend), ps.assume_device("h100"):
        placed = [jax.device_put(np.asarray(x), NamedSharding(mesh, spec)) for x, spec in zip(args, specs)]
        compiled = step(ours).lower(*placed).compile()
        got = compiled(*placed)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5), got, want)
    return collectives(compiled)


@pytest.fixture(params=[AxisType.Explicit, AxisType.Auto], ids=str)
def mesh(request):
    return make_mesh(request.param)


@pytest.mark.parametrize(
    "specs", [(P("data"), P()), (P(("data", "model")), P()), (P("data", None, "model"), P("model"))], ids=str
)
def test_no_operand_is_gathered(mesh, specs):
    assert set(check(mesh, scale, jnp.multiply, specs)) == {"all-reduce"}


def test_batch_and_sequence_may_both_be_sharded():
    mesh = make_mesh(AxisType.Explicit)
    assert set(check(mesh, scale, jnp.multiply, (P("data", "model"), P()))) == {"all-reduce"}


def test_weights_sharded_over_the_batch_axis_are_gathered_and_activations_are_not(mesh):
    assert check(mesh, scale, jnp.multiply, (P("data"), P("data")))["all-gather"] in (
        ["f32[16]"],
        ["f32[16]"] * 2,
    )


def test_views_of_sharded_bases(mesh):
    ours = lambda x, ws: scale(ps.view(x)[:, 1, 8:], ps.view(ws)[jnp.int32(1), :8])
    plain = lambda x, ws: x[:, 1, 8:] * ws[1, :8]
    assert set(check(mesh, ours, plain, (P("data"), P()), (X, X[0]))) == {"all-reduce"}


def test_a_transposed_view_of_a_base_sharded_both_ways(mesh):
    ours, plain = lambda x, w: scale(ps.view(x).T, w), lambda x, w: x.T * w
    found = check(mesh, ours, plain, (P("model", "data"), P("model")), (X[:, 0].T, W))
    assert set(found) == {"all-reduce"}


def test_a_slice_across_shards_is_still_right(mesh):
    ours, plain = lambda x, w: scale(ps.view(x)[1:7], w), lambda x, w: x[1:7] * w
    assert check(mesh, ours, plain, (P("data"), P()))


def test_vmap_over_a_sharded_axis(mesh):
    found = check(mesh, jax.vmap(scale, (0, None)), jnp.multiply, (P("data"), P()))
    assert set(found) == {"all-reduce"}


def test_inside_a_callers_shard_map(mesh):
    ours = jax.shard_map(scale, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))
    assert set(check(mesh, ours, jnp.multiply, (P("data"), P()))) == {"all-reduce"}


def test_inside_a_shard_map_over_some_axes(mesh):
    ours = jax.shard_map(
        scale, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"), axis_names={"data"}
    )
    found = check(mesh, ours, jnp.multiply, (P("data", None, "model"), P("model")), backend="auto")
    assert set(found) == {"all-reduce"}


def test_eager_calls_without_set_mesh(mesh, backend):
    x = jax.device_put(np.asarray(X), NamedSharding(mesh, P("data")))
    with ps.backend(backend):
        got = scale(x, np.asarray(W))
    np.testing.assert_array_equal(got, X * W)
    assert got.sharding.is_equivalent_to(x.sharding, 3)


def test_explain_gives_per_shard_shapes():
    mesh = make_mesh(AxisType.Explicit)
    with jax.set_mesh(mesh):
        x = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=NamedSharding(mesh, P("data", None, "model")))
        [call] = ps.explain(scale, x, np.asarray(W))
    assert call.problem.operands[0].shape == (8, 8)
