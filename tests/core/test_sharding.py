"""The core's per-shard launch, on 8 CPU devices, read from the collectives in the compiled program."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_spec as ps
from harness.meshes import collectives, make_mesh
from harness.toy_op import scale
from pallas_spec import kernels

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


def test_batch_and_sequence_may_both_be_sharded(mesh):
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
    found = check(mesh, jax.vmap(scale, (0, None)), jnp.multiply, (P("data", "model"), P()))
    assert set(found) == {"all-reduce"}


@pytest.mark.parametrize("over", ["data", ("data", "model")], ids=str)
def test_vmap_that_cannot_fold_over_an_explicit_axis(over):
    ragged = jax.vmap(lambda x, w: kernels.ragged_dot(x, w, np.int32([4])), (0, None))
    args = X, jnp.outer(W, W)[None] / 16
    found = check(make_mesh(AxisType.Explicit), ragged, jnp.matmul, (P(over), P()), args, "auto")
    assert set(found) == {"all-reduce"}


def test_a_shared_key_head_is_summed_among_the_devices_that_read_it():
    """A head's 9 elements do not split evenly over its 2 devices."""
    args = [jnp.sin(jnp.arange(9.0 * heads)).reshape(1, 3, heads, 3) for heads in (4, 2)]
    ours, plain = (lambda q, k, f=f: f(q, k, k) for f in (kernels.attention, jax.nn.dot_product_attention))
    found = check(make_mesh(AxisType.Explicit), ours, plain, (P(None, None, "data"), P()), args, "auto")
    assert set(found["reduce-scatter"]) == {"f32[5]"}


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


def test_explain_lists_a_gather_once():
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        calls = ps.explain(step(scale), *jax.device_put((np.asarray(X), np.asarray(W)), P("data")))
    assert [call.notes for call in calls] == [("between devices: `x1` is gathered over data",), ()]


@pytest.mark.parametrize("shape", [(4, 2), (2, 3)], ids=str)
def test_a_mesh_that_only_in_shardings_names(shape):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu")[: math.prod(shape)], shape), ("data", "model"))
    args = np.asarray(X).reshape(4, 8, 16)[:, :6], np.asarray(W)
    shardings = NamedSharding(mesh, P("data", "model")), NamedSharding(mesh, P())
    with ps.assume_device("h100"):
        compiled = jax.jit(step(scale), in_shardings=shardings).lower(*args).compile()
        alone = step(scale).lower(*args).as_text()
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-5), compiled(*args), step(jnp.multiply)(*args)
    )
    assert set(collectives(compiled)) == {"all-reduce"}
    assert "CustomSPMDPartitioning" not in alone


def test_an_export_on_auto_axes_holds_the_reference():
    mesh = make_mesh(AxisType.Auto)
    with jax.set_mesh(mesh), ps.assume_device("h100"):
        args = jax.device_put((np.asarray(X), np.asarray(W)), (P("data"), P()))
        got = jax.export.export(jax.jit(scale))(*args).call(*args)
    np.testing.assert_array_equal(got, X * W)


@pytest.mark.parametrize(
    "kind, wanted, error, text",
    [
        (AxisType.Explicit, "data", TypeError, "is a PartitionSpec or a NamedSharding"),
        (
            AxisType.Explicit,
            P(None, ("data", "model")),
            ValueError,
            r"split the result's shape \(8, 4, 16\) evenly",
        ),
        (AxisType.Auto, P("data"), ValueError, "with_sharding_constraint"),
    ],
)
def test_a_bad_out_sharding_is_refused(kind, wanted, error, text):
    with jax.set_mesh(make_mesh(kind)), pytest.raises(error, match=text):
        kernels.matmul(np.asarray(X), np.eye(16, dtype=np.float32), out_sharding=wanted)


def test_masked_and_stray_lanes_of_a_split_array(mesh):
    """Each is answered by one device, though all hold a part of the array."""
    x, offsets = np.arange(8 * 4 * 4, dtype=np.int32).reshape(8, 4, 4), np.int32([31, -1, 6, 32, 9, 17])
    desc = lambda x: ps.ScatterDesc(x, offsets, 2, offsets != 9, stride=4)
    both = jax.jit(
        lambda x: (kernels.gather(desc(x), fill=7), kernels.scatter(desc(x), np.ones((6, 2), np.int32)))
    )
    want = both(x)
    with jax.set_mesh(mesh):
        compiled = both.lower(placed := jax.device_put(x, P("data", "model"))).compile()
    jax.tree.map(np.testing.assert_array_equal, compiled(placed), jax.device_get(want))
    assert collectives(compiled) == {"all-reduce": ["s32[6,2]"]}
