"""Calls on a mesh that must give just what they give on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import pallas_spec as ps
from harness.arrays import assert_close, normal
from harness.meshes import make_mesh, received_bytes
from pallas_spec import kernels

pytestmark = pytest.mark.host

rows = lambda x: kernels.gather(ps.ScatterDesc(x, np.int32([1, 6]), 4, stride=4))
CALLS = {
    "booleans": (rows, np.ones((8, 4), bool), jax.P("data")),
    "no rows": (lambda x: kernels.rms_norm(x, None), np.ones((0, 8), np.float32), jax.P(None, "model")),
    "the gradient of vmap of a slice of a reshape": (
        jax.grad(
            lambda x: jax.vmap(lambda x: kernels.softmax(ps.view(x).reshape(4, 2, 4)[:, 1, :2]))(x)[
                ..., 0
            ].sum()
        ),
        np.ones((4, 4, 8), np.float32),
        jax.P("data"),
    ),
    "sinks on the batch's axis": (
        lambda x: kernels.attention(
            *[x[:, None, None, None] * np.ones((1, 2, 4, 8))] * 3, sinks=x, return_residual=True
        )[1],
        np.zeros(4, np.float32),
        jax.P("data"),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_edge_case_on_explicit_axes(name):
    fn, x, spec = CALLS[name]
    want = jax.jit(fn)(x)
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        np.testing.assert_array_equal(jax.jit(fn)(jax.device_put(x, spec)), want, strict=True)


@pytest.mark.parametrize(
    ("spec", "summed"), [(jax.P("data", "model"), 64), (jax.P("data", None, "model"), 16)]
)
def test_a_reduce_scatter_under_vmap_over_a_split_axis(exact_products, spec, summed):
    """The first is that of a gathered weight's gradient, and the second that of a split contraction."""
    x, w = normal(0, (4, 4, 8)), normal(1, (8, 8))

    def gradients(**options):
        mapped = jax.vmap(lambda x, w: kernels.matmul(x, w, **options), (0, None))
        return jax.jit(jax.grad(lambda x, w: jnp.sin(mapped(x, w)).sum(), (0, 1)))

    with jax.set_mesh(make_mesh(AxisType.Explicit, (2, 4))):
        placed = jax.device_put((x, w), (spec, jax.P("model")))
        compiled = gradients(out_sharding=jax.P("model")).lower(*placed).compile()
        got = compiled(*placed)
    assert_close(got, gradients()(x, w), 1e-5)
    # A gather and a reduce-scatter of 64 floats over "model", and the weight gradient's sum over "data".
    assert received_bytes(compiled) == 4 * (2 * 3 / 4 * 64 + summed)


@pytest.mark.parametrize("order", ["data model", "model other data", "other data model"])
def test_vmap_over_a_split_axis_beside_an_auto_one(exact_products, order):
    """XLA aborts on the nested shard_maps that the third order would take."""
    names, (x, w) = order.split(), (normal(0, (4, 4, 8)), normal(1, (8, 8)))
    auto = "other" if "other" in names else "model"
    kinds = tuple(AxisType.Auto if name == auto else AxisType.Explicit for name in names)
    mesh = jax.make_mesh((2, 2, 2) if len(names) == 3 else (4, 2), names, kinds, devices=jax.devices("cpu"))
    mapped = jax.vmap(lambda x, w: kernels.softmax(kernels.matmul(x, w)), (0, None))
    gradients = jax.jit(jax.grad(lambda x, w: jnp.sin(mapped(x, w)).sum(), (0, 1)))
    with jax.set_mesh(mesh):
        got = gradients(*jax.device_put((x, w), (jax.P("data"), jax.P(None, "model"))))
    assert_close(got, gradients(x, w), 1e-5)


@pytest.mark.parametrize(("dtype", "width"), [(np.float32, 4), (np.float16, 4), (np.float16, 3)])
def test_rows_of_a_split_array_keep_their_bits(dtype, width):
    stack = np.resize(np.array([-0.0, 1, -np.inf, 6e-8, 0], dtype), (2, 8, width))
    ids = np.int32([1, 6, 8, 0])

    def lookups(stack, layer):
        table = ps.view(stack)[layer]
        return kernels.embedding(table, ids), kernels.gather(
            ps.ScatterDesc(stack[1], ids, width, stride=width)
        )

    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        fn = functools.partial(jax.jit(lookups), jax.device_put(stack, jax.P(None, "data")))
        found, (no_layer, _) = jax.device_get((fn(1), fn(2)))
    for rows in found:
        assert rows[[0, 1, 3]].tobytes() == stack[1, [1, 6, 0]].tobytes()
        assert np.isnan(rows[2]).all()
    assert np.isnan(no_layer).all()


def test_calls_that_differ_in_an_option_differ_for_the_persistent_cache():
    """It goes by the module, in which a shard's program is only an address."""
    x = jax.device_put(normal(0, (8, 8)), jax.NamedSharding(make_mesh(AxisType.Auto), jax.P("data")))

    def functions(activation):
        text = jax.jit(lambda x: kernels.matmul(x, x, activation=activation)).lower(x).as_text()
        return [line for line in text.splitlines() if "func.func" in line]

    assert functions(jax.nn.relu) == functions(jax.nn.relu) != functions(jnp.tanh)


def test_the_gradient_of_an_empty_contraction():
    loss = lambda x, w, bias: kernels.matmul(x, w, bias=bias).sum()
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        x, w = (
            jnp.zeros((8, 0), out_sharding=jax.P("data")),
            jnp.zeros((0, 4), out_sharding=jax.P(None, "model")),
        )
        dx, dw, d_bias = jax.jit(jax.grad(loss, (0, 1, 2)))(x, w, jnp.ones(4))
    assert (dx.shape, dw.shape, d_bias.tolist()) == (x.shape, w.shape, [8] * 4)


def test_dots_saveable_saves_a_products_sum_between_devices():
    layer = lambda x, w: jnp.sin(kernels.matmul(x, w, activation=jnp.tanh)).sum()
    saving = jax.checkpoint(layer, policy=jax.checkpoint_policies.dots_saveable)
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        args = jax.device_put(
            (normal(0, (8, 8)), normal(1, (8, 4))), (jax.P("data", "model"), jax.P("model"))
        )
        steps = (jax.jit(jax.value_and_grad(fn, (0, 1))).lower(*args).compile() for fn in (layer, saving))
        assert len(set(map(received_bytes, steps))) == 1


@pytest.mark.parametrize("axes", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("spec", [jax.P(), jax.P(None, "data", "model")])
def test_a_view_of_one_layer_moves_only_that_layer(exact_products, axes, spec):
    x, stack = normal(0, (64, 16)), normal(1, (4, 16, 32))

    def step(pick):
        loss = lambda stack, x, i: kernels.matmul(x, pick(stack)[i], activation=jnp.tanh).sum()
        return jax.jit(jax.value_and_grad(loss), out_shardings=(jax.P(), spec))

    with jax.set_mesh(make_mesh(axes)):
        placed = *jax.device_put((stack, x), (spec, jax.P("data"))), 2
        viewed, sliced = (step(pick).lower(*placed).compile() for pick in (ps.view, jnp.asarray))
        assert_close(viewed(*placed), sliced(*placed))
    assert received_bytes(viewed) <= received_bytes(sliced)


@pytest.mark.parametrize("index", ["same", "by device", "by example"])
def test_the_gradient_of_a_shared_stack_in_a_shard_map(exact_products, index):
    def gradient(product):
        def shard(stack, x):
            if index == "by example":
                return jax.vmap(lambda x, i: product(x, stack, i))(x[:, None], jnp.int32([1, 1, 2, 1]))[:, 0]
            return product(x, stack, 1 if index == "same" else jax.lax.axis_index("data") // 2)

        mapped = jax.shard_map(shard, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data"))
        return jax.jit(jax.grad(lambda *args: jnp.sin(mapped(*args)).sum(), (0, 1)))

    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        args = jax.device_put((normal(0, (3, 8, 8)), normal(1, (16, 8))), (jax.P(), jax.P("data")))
        ours = gradient(lambda x, stack, i: kernels.matmul(x, ps.view(stack)[i]))(*args)
        assert_close(ours, gradient(lambda x, stack, i: x @ stack[i])(*args))


@pytest.mark.parametrize("axes", [AxisType.Explicit, AxisType.Auto])
def test_a_bad_index_into_a_gathered_mask_gives_nan(axes):
    fn = jax.jit(lambda q, masks, i: kernels.attention(q, q, q, mask=ps.view(masks)[i]))
    with jax.set_mesh(make_mesh(axes)):
        specs = jax.P("data"), jax.P(None, "data", None, None, "model")
        placed = jax.device_put((normal(0, (4, 8, 2, 8)), np.ones((3, 4, 1, 8, 8), bool)), specs)
        assert np.isnan(fn(*placed, 7)).all() and np.isfinite(fn(*placed, 2)).all()


def test_a_bad_index_into_a_shared_mask_gives_nan_on_the_xla_backend():
    fn = jax.jit(lambda q, masks, i: kernels.attention(q, q, q, mask=ps.view(masks)[i]))
    with jax.set_mesh(make_mesh(AxisType.Explicit)), ps.backend("xla"):
        args = jax.device_put(normal(0, (4, 8, 2, 8)), jax.P("data")), np.ones((3, 1, 1, 8, 8), bool)
        assert np.isnan(fn(*args, 7)).all() and np.isfinite(fn(*args, 2)).all()


def test_views_that_cut_split_heads_keep_the_batch_split(exact_products):
    fn = jax.jit(
        lambda x: kernels.attention(*(ps.view(x)[:, :, a:b] for a, b in ((0, 8), (8, 10), (10, 12))))
    )
    x = normal(0, (8, 4, 12, 8))
    with jax.set_mesh(make_mesh(AxisType.Auto)):
        placed = jax.device_put(x, jax.P("data", None, "model"))
        compiled = fn.lower(placed).compile()
        got = compiled(placed)
    assert_close(got, fn(x))
    assert received_bytes(compiled) <= 3 * x.nbytes / 8  # The other heads of its own rows, for each view.


def test_a_gradient_beside_a_manual_axis_has_its_operands_sharding(exact_products):
    def gradient(product):
        specs = dict(in_specs=(jax.P("data"), jax.P()), out_specs=jax.P("data"), axis_names={"data"})
        return jax.jit(jax.grad(lambda x, w: jnp.sin(jax.shard_map(product, **specs)(x, w)).sum(), (0, 1)))

    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        args = jax.device_put((normal(0, (8, 16)), normal(1, (16, 32))), (jax.P("data"), jax.P("model")))
        assert_close(gradient(kernels.matmul)(*args), gradient(jnp.matmul)(*args))


def test_an_append_to_a_reshaped_cache_keeps_its_heads_split():
    def append(cache, new):
        pages = (ps.view(cache)[1, j].reshape(4, 8, 4, 8) for j in (0, 1))
        return kernels.append_pages(*pages, new, 2 * new, np.int32([[2, 0], [1, 3]]), np.int32([3, 9]))[0]

    args = normal(0, (3, 2, 32, 4, 8)), normal(1, (2, 4, 8))
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        placed = jax.device_put(args, (jax.P(None, None, None, "model"), jax.P(None, "model")))
        compiled = jax.jit(append).lower(*placed).compile()
        got = compiled(*placed)
    np.testing.assert_array_equal(got, jax.jit(append)(*args))
    assert received_bytes(compiled) == 0


def test_labels_and_weights_may_be_split_in_other_ways_than_the_tokens(exact_products):
    def losses(x, w, labels, weights):
        each = kernels.linear_cross_entropy(x, w, labels, weights=weights, reduction="none")
        return (
            each,
            kernels.cross_entropy(x, labels, label_smoothing=0.1),
            kernels.linear_log_probs(x, w, labels),
        )

    args = normal(0, (8, 8, 16)), normal(1, (16, 16)), np.arange(64).reshape(8, 8) % 16, normal(2, (8, 8))
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        specs = jax.P("data"), jax.P(), jax.P(None, "data"), jax.P(("data", "model"))
        got = jax.jit(losses)(*jax.device_put(args, specs))
    assert_close(got, jax.jit(losses)(*args))
