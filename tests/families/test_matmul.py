import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_spec as ps
from harness import BOTH, assert_accurate, compiler, explained, forced, run
from harness.arrays import shaped
from harness.meshes import collectives, make_mesh
from harness.products import BF16, F32, assert_lean, check, dot, footprint, normal, two_sms
from pallas_spec.kernels import matmul
from pallas_spec.kernels.gemm.activation import fuse, with_slope
from pallas_spec.tuning.measure import hlo

NAMES = "relu silu gelu tanh sigmoid elu softplus mish leaky_relu hard_swish"
EXACT_GELU = functools.partial(jax.nn.gelu, approximate=False)


@pytest.mark.parametrize(
    "config",
    [
        dict(block_m=128, block_n=64, consumers="rows", cluster="columns"),
        dict(block_m=64, block_n=128, consumers="columns", cluster="none"),
        dict(block_m=64, block_n=128, consumers="tiles", cluster="rows"),
    ],
    ids=lambda config: config["consumers"],
)
def test_ring_wraps_across_tiles_with_overhanging_edges(config):
    fn = lambda a, b, bias, r: matmul(
        a, b, bias=bias, activation=jax.nn.gelu, residual=r, config=dict(config, stages=3, splits=1)
    )
    reference = lambda a, b, bias, r: (jax.nn.gelu(dot(a, b) + bias) + r).astype(a.dtype)
    args = (
        normal(0, (136, 128)),
        normal(1, (128, 192), scale=0.1),
        normal(2, (192,), F32),
        normal(3, (136, 192)),
    )
    with two_sms():
        check("mosaic", fn, reference, *args)


@pytest.mark.parametrize(
    "activation, stages", [(jax.nn.relu, 4), (jax.nn.silu, 3)], ids=["unrolled", "rolled"]
)
def test_epilogue_inputs_stream_through_fewer_buffers_than_chunks(activation, stages):
    config = dict(block_m=128, block_n=256, consumers="columns", stages=stages, cluster="none")
    fn = lambda a, b, bias, r: matmul(
        a, b, bias=bias, activation=activation, residual=r, out_dtype=F32, config=config
    )
    reference = lambda a, b, bias, r: (activation(dot(a, b) + bias) + r).astype(F32)
    args = normal(0, (128, 64)), normal(1, (64, 256)), normal(2, (256,)), normal(3, (128, 256))
    check("mosaic", fn, reference, *args)


def test_costly_activation_is_compiled_once_for_all_chunks():
    fn = functools.partial(matmul, activation=jax.nn.gelu, config=dict(block_m=128, block_n=256))
    with ps.backend("mosaic"):
        assert str(jax.make_jaxpr(fn)(shaped(128, 64), shaped(64, 256))).count("= rsqrt") == 1


@pytest.mark.parametrize(
    "a, b",
    [
        ((0, 8), (8, 4)),
        ((4, 0), (0, 4)),
        ((8,), (3, 8, 4)),
        ((2, 3, 8), (8,)),
        ((2, 1, 3, 8), (4, 8, 5)),
        ((2, 4, 3, 8), (2, 1, 8, 5)),
    ],
    ids=str,
)
def test_shapes_and_gradients_follow_jnp_matmul(a, b):
    check("auto", matmul, jnp.matmul, normal(0, a), normal(1, b), grad=(0, 1))


def test_empty_contraction_still_has_its_epilogue(backend):
    fn = lambda a, b: matmul(a, b, bias=jnp.array([-1.0, 2.0]), activation=jax.nn.relu, residual=jnp.ones(1))
    np.testing.assert_array_equal(run(backend, fn, jnp.ones((1, 0), BF16), jnp.ones((0, 2), BF16)), [[1, 3]])


@pytest.mark.parametrize("m, k, n, dtype", [(1, 1, 1, BF16), (67, 100, 35, F32)])
def test_odd_shapes_are_padded(m, k, n, dtype):
    fn = lambda a, b, bias: matmul(a, b, bias=bias)
    reference = lambda a, b, bias: (dot(a, b) + bias).astype(a.dtype)
    check("mosaic", fn, reference, normal(0, (m, k), dtype), normal(1, (k, n), dtype), normal(2, (n,), dtype))


def test_batches_broadcast_both_ways_without_a_copy():
    args = normal(0, (2, 1, 64, 64)), normal(1, (2, 64, 64))
    fn = lambda a, b: matmul(ps.view(a).mT, b)
    check("mosaic", fn, lambda a, b: a.mT @ b, *args)
    assert explained(fn, *args)[0].copies == ()


@pytest.mark.parametrize("width, consumers", [(128, "rows"), (96, "tiles")])
def test_slice_that_ends_in_a_block_leaves_out_its_neighbours(width, consumers):
    a = normal(0, (128, width), nan=[np.s_[:, 72:]])
    b = normal(1, (128, 128), nan=[np.s_[72:], np.s_[:, 40:]])
    fn = lambda a, b: matmul(ps.view(a)[:, :72], ps.view(b)[:72, :40], config=dict(consumers=consumers))
    check("mosaic", fn, lambda a, b: a[:, :72] @ b[:72, :40], a, b)
    assert explained(fn, a, b)[0].copies == ()


@pytest.mark.numbers
@pytest.mark.parametrize("stacked", ["left", "right"])
def test_slice_of_a_traced_layer_leaves_out_its_neighbours(stacked):
    sliced, whole = normal(0, (2, 64, 128)), normal(1, (72, 64))
    sliced = sliced.at[..., 72:].set(jnp.nan)

    def fn(sliced, whole, layer, product=matmul, take=ps.view):
        a = take(sliced)[layer, :, :72]
        return product(a, whole) if stacked == "left" else product(take(whole).T, a.T)

    args = sliced, whole, np.int32(1)
    check("mosaic", fn, functools.partial(fn, product=jnp.matmul, take=jnp.asarray), *args)
    assert explained(fn, *args)[0].copies == ()


def test_layer_out_of_range_is_nan_even_behind_an_activation_that_drops_nan(backend):
    fn = lambda x, w, i: matmul(x, ps.view(w)[i], activation=lambda z: jnp.where(z > 0, z, 0))
    args = normal(0, (8, 64)), normal(1, (2, 64, 64)), jnp.int32(2)
    assert jnp.isnan(run(backend, fn, *args)).all()
    assert explained(fn, *args)[0].notes == ()


def test_few_rows_split_the_contraction():
    [call] = explained(
        functools.partial(matmul, activation=jax.nn.silu), shaped(32, 8192), shaped(8192, 2048)
    )
    assert call.config.splits > 1
    fn = lambda a, b, bias: matmul(a, b, bias=bias, activation=jnp.tanh, config=dict(splits=2))
    reference = lambda a, b, bias: jnp.tanh(dot(a, b) + bias).astype(a.dtype)
    check("mosaic", fn, reference, normal(0, (3, 576)), normal(1, (576, 64), scale=0.05), normal(2, (64,)))


@pytest.mark.parametrize(("consumers", "block_n"), [("tiles", 64), ("columns", 128)])
def test_a_cluster_sums_its_splits_without_a_second_pass(consumers, block_n):
    config = dict(cluster="splits", splits=3, consumers=consumers, block_n=block_n, stages=4)
    fn = lambda a, b, skip: matmul(ps.view(a)[:, :840], ps.view(b)[:840], residual=skip, config=config)
    reference = lambda a, b, skip: (dot(a[:, :840], b[:840]) + skip).astype(a.dtype)
    args = normal(0, (24, 896)), normal(1, (896, 192), scale=0.05), normal(2, (24, 192))
    assert_accurate("mosaic", fn, *args, reference=reference, schedules=BOTH)
    assert explained(fn, *args)[0].notes == ()


def test_the_kernel_serves_a_few_rows_where_xla_would_split_them_in_two_launches():
    backend = lambda m, n: explained(matmul, shaped(m, 2048), shaped(2048, n))[0].backend
    assert [backend(32, 2048), backend(1, 2048), backend(32, 16384)] == ["mosaic", "xla", "xla"]


def test_float32_residual_accumulates_in_its_own_buffer():
    fn = lambda x, dy, total: matmul(ps.view(x).T, dy, residual=total, out_dtype=F32)
    args = normal(0, (64, 128)), normal(1, (64, 96)), normal(2, (128, 96), F32)
    check("mosaic", fn, lambda x, dy, total: (dot(x.T, dy) + total).astype(F32), *args)
    assert "output_operand_alias" in compiler.lower(forced("mosaic")(fn), *args).as_text()


@pytest.mark.compiling
def test_views_and_their_gradients_compile_without_moving_data():
    def step(x, w):
        y, pullback = jax.vjp(lambda x, w: matmul(x, ps.view(w).T), x, w)
        return pullback(y)

    args, step = (shaped(4, 1024, 2048), shaped(4096, 2048)), forced("mosaic")(step)
    calls = explained(step, *args)
    assert [(call.backend, call.notes) for call in calls] == [("mosaic", ())] * 3
    assert [x.shape for x in calls[2].problem.operands[:2]] == [(1, 4096, 4096), (1, 4096, 2048)]
    assert [x.kind for x in hlo.steps(compiler.compile_for(step, *args).as_text())] == ["kernel"] * 3


@pytest.mark.parametrize("fn", [*map(vars(jax.nn).get, NAMES.split()), EXACT_GELU, jax.lax.erf])
def test_kernel_form_of_an_activation_keeps_float32_accuracy(fn):
    x = np.float32([*np.linspace(-4, 12, 1001), 1e-9, -1e-5, 200, -200, np.nan])
    value, slope = jax.jit(
        fuse(fn, "matmul", shaped(*x.shape), shaped(x.shape[-1], x.shape[-1])).value_and_slope
    )(x)
    with jax.enable_x64(True):
        want = jax.jit(functools.partial(with_slope, fn))(x.astype(jnp.float64))
    np.testing.assert_allclose(value, want[0], rtol=4e-6, atol=1e-30)
    np.testing.assert_allclose(slope, want[1], rtol=1e-6, atol=1e-6)


@pytest.mark.lowering
def test_every_fusable_operation_lowers():
    def everything(x):
        x = EXACT_GELU(x) + jax.lax.erf(x) + jax.nn.elu(x) + jax.nn.mish(x) + jax.nn.hard_swish(x)
        x = jnp.where(
            (x > 0) & ~(x == 1) & True | (x <= -2), jnp.sign(x) * jnp.sqrt(jnp.abs(x)), x**3 + x**-2
        )
        return jax.lax.clamp(-1.0, jnp.exp2(jnp.square(x * x.astype(bool))), 2.0) * (x >= 0) + x**0

    fn = jax.grad(lambda a, b: matmul(a, b, activation=everything).astype(F32).sum())
    args = shaped(64, 64), shaped(64, 64)
    assert explained(fn, *args)[0].notes == ()
    assert "mosaic_gpu" in compiler.lower(fn, *args).as_text()


def test_activations_are_keyed_by_what_they_compute():
    key = lambda fn: (
        explained(functools.partial(matmul, activation=fn), shaped(64, 64), shaped(64, 64))[0].key
    )
    assert "activation=exact_gelu" in key(lambda x: jax.nn.gelu(x, approximate=False))
    slope = 2.0
    scaled = lambda x: x * slope
    before = key(scaled)
    assert before == key(lambda y: y * 2.0)
    slope = 3.0
    assert key(scaled) != before


@jax.custom_vjp
def clipped_gradient(x):
    return x


clipped_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))


@pytest.mark.parametrize(
    "make, reason",
    [
        (lambda s: jax.nn.softmax, "reduce_max"),
        (lambda s: jax.nn.glu, "changes the shape"),
        (lambda s: lambda x: x * s, "traced value"),
        (lambda s: lambda x: x * np.arange(8, dtype=np.float32), "array of shape"),
        (lambda s: lambda x: x / x.shape[-1], "depends on the shape"),
        (lambda s: clipped_gradient, "custom_vjp"),
    ],
)
def test_other_callables_run_after_the_kernel_and_say_why(make, reason):
    fn = lambda a, b, s: matmul(a, b, activation=make(s))
    args = normal(0, (16, 8), F32), normal(1, (8, 8), F32), jnp.float32(0.5)
    check("auto", fn, lambda a, b, s: make(s)(a @ b), *args, grad=(0, 2))
    [note] = explained(fn, *args)[0].notes
    assert note.startswith("after the kernel") and reason in note


def test_gradients_of_a_float32_bias_and_a_broadcast_residual():
    fn = lambda a, b, bias, r: matmul(a, b, bias=bias, activation=jax.nn.relu6, residual=r)
    reference = lambda a, b, bias, r: (jax.nn.relu6(dot(a, b) + bias) + r).astype(a.dtype)
    args = normal(0, (3, 16, 32)), normal(1, (32, 24)), normal(2, (24,), F32), normal(3, (16, 24))
    check("auto", fn, reference, *args, grad=(0, 1, 2, 3))


def test_vmap_is_one_call():
    [shared] = explained(jax.vmap(matmul, (0, None)), shaped(4, 64, 64), shaped(64, 128))
    [apart] = explained(jax.vmap(matmul), shaped(4, 2, 64, 64), shaped(4, 2, 64, 128))
    assert (shared.count, shared.problem.operands[0].shape) == (1, (1, 256, 64))
    assert (apart.count, apart.problem.operands[0].shape, apart.copies) == (1, (4, 2, 64, 64), ())


def test_precision_holds_for_the_backward_pass_too():
    def step(a, b):
        with jax.default_matmul_precision("highest"):
            y, pullback = jax.vjp(matmul, a, b)
        return pullback(y)

    args = shaped(64, 128, dtype=F32), shaped(128, 256, dtype=F32)
    assert all("precision is 'highest'" in call.reason for call in explained(step, *args))
    with ps.backend("mosaic"):
        assert "reduce_precision" in compiler.lower(matmul, *args).as_text()
        with pytest.raises(ValueError, match="tf32"):
            jax.eval_shape(functools.partial(matmul, precision=jax.lax.Precision.HIGHEST), *args)


@pytest.mark.parametrize(
    "m, k, n, dtype, reason",
    [
        (4097, 4096, 1024, BF16, "copy"),
        (64, 768, 50257, BF16, "copy"),
        (4096, 4096, 8, BF16, "empty"),
        (512, 512, 512, F32, "tf32"),
    ],
)
def test_xla_serves_what_the_kernel_would_lose(m, k, n, dtype, reason):
    fn = functools.partial(matmul, activation=jax.nn.silu)
    [call] = explained(fn, shaped(m, k, dtype=dtype), shaped(k, n, dtype=dtype))
    assert call.backend == "xla" and reason in call.reason


@pytest.mark.parametrize(
    "m, k, n",
    [(4096, 4096, 4096), (32, 2048, 8192), (16384, 768, 768), (768, 16384, 768), (2160, 2441, 2958)],
)
@pytest.mark.parametrize("device", ["h100", "a100"])
def test_a_bare_product_goes_to_cublas(m, k, n, device):
    [call] = explained(matmul, shaped(m, k), shaped(k, n), device=device)
    assert call.backend == "xla"


# The keywords of `matmul`, given a bias and a residual, and the part of a stack of weights that it takes.
TIES = {
    "bias and residual": (lambda b, r: dict(bias=b, residual=r), 0),
    "relu and residual": (lambda b, r: dict(activation=jax.nn.relu, residual=r), 1),
    "a chain": (lambda b, r: dict(bias=b, activation=lambda z: 30 * jnp.tanh(z / 30)), 0),
}
SAVINGS = {
    "gelu": (lambda b, r: dict(activation=jax.nn.gelu), 0),
    "squared relu": (lambda b, r: dict(activation=lambda z: jnp.square(jax.nn.relu(z))), 0),
    "columns": (lambda b, r: {}, np.s_[0, :, :512]),
    "traced layer": (lambda b, r: {}, None),
}


@pytest.mark.compiling
@pytest.mark.parametrize("name", TIES | SAVINGS)
def test_the_kernel_serves_where_xla_would_launch_more(name):
    keywords, part = (TIES | SAVINGS)[name]

    def fn(x, stack, bias, residual, layer):
        return matmul(x, ps.view(stack)[layer if part is None else part], **keywords(bias, residual))

    args = shaped(2048, 512), shaped(2, 512, 1024), shaped(1024), shaped(2048, 1024), shaped(dtype=jnp.int32)
    [call] = explained(fn, *args)
    # On an A100, XLA serves all of these.
    launches = sum(footprint(fn, *args, device="a100").launches.values())
    assert (call.backend, launches > 1) == (("xla", False) if name in TIES else ("mosaic", True))


@pytest.mark.compiling
def test_xlas_form_is_as_lean_as_plain_jax():
    ours = lambda x, w, bias, r: matmul(x, w, bias=bias, activation=jax.nn.silu, residual=r)
    plain = lambda x, w, bias, r: jax.nn.silu(x @ w + bias) + r
    assert_lean(["auto"], ours, plain, shaped(8192, 512), shaped(512, 2048), shaped(2048), shaped(8192, 2048))


def test_a_config_for_a_bare_product_still_goes_to_mosaic():
    [call] = explained(
        functools.partial(matmul, config={"block_m": 128}), shaped(512, 4096), shaped(4096, 512)
    )
    assert call.backend == "mosaic"


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_column_then_row_parallel_layers_need_no_gather(axis_type):
    def layers(product, x, w1, w2, bias):
        hidden = product(x, w1, activation=jax.nn.gelu)
        return product(hidden, w2, bias=bias, activation=jnp.tanh, residual=x)

    def plain(a, b, bias=0, activation=None, residual=0):
        return (activation(dot(a, b) + bias) + residual).astype(a.dtype)

    args = (
        normal(0, (4, 8, 64)),
        normal(1, (64, 128), scale=0.1),
        normal(2, (128, 64), scale=0.1),
        normal(3, (64,)),
    )
    step = lambda product: jax.value_and_grad(
        lambda *xs: layers(product, *xs).astype(F32).sum(), (0, 1, 2, 3)
    )
    want = jax.jit(step(plain))(*args)
    mesh = make_mesh(axis_type)
    specs = P("data"), P(None, "model"), P("model"), P()
    placed = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(args, specs)]
    with jax.set_mesh(mesh), ps.assume_device("h100"):
        compiled = jax.jit(step(matmul)).lower(*placed).compile()
    assert set(collectives(compiled)) == {"all-reduce"}
    for got, wanted in zip(*map(jax.tree.leaves, (compiled(*placed), want))):
        got, wanted = np.asarray(got, np.float32), np.asarray(wanted, np.float32)
        assert np.abs(got - wanted).max() <= 4 * 2.0**-7 * np.abs(wanted).max()


@pytest.mark.parametrize(
    "changes, error, message",
    [
        (dict(b=shaped(32, 64)), ValueError, r"\(128, 64\) and \(32, 64\)"),
        (dict(a=shaped(2, 8, 64), b=shaped(3, 64, 8)), ValueError, "equal or 1"),
        (dict(a=shaped()), ValueError, "multiplies"),
        (dict(a=shaped(8, 64, dtype=jnp.int32)), TypeError, "int32"),
        (dict(bias=shaped(8)), ValueError, "64 columns"),
        (dict(residual=shaped(2, 128, 64)), ValueError, "broadcast"),
        (dict(activation="relu"), TypeError, "function"),
        (dict(out_dtype=jnp.int8), TypeError, "out_dtype"),
        (dict(precision="best"), ValueError, "best"),
        (dict(config=dict(block_m=64, consumers="rows")), ValueError, "multiple of 64x64"),
    ],
)
def test_bad_arguments_are_refused_at_trace_time(changes, error, message):
    with pytest.raises(error, match=message):
        ps.explain(matmul, **{"a": shaped(128, 64), "b": shaped(64, 64), **changes})


@pytest.mark.parametrize("activation", [None, jax.nn.softmax])
def test_a_residual_may_not_enlarge_the_result(activation):
    with pytest.raises(ValueError, match="must broadcast to the result's shape"):
        matmul(jnp.ones((8, 16)), jnp.ones((16, 4)), activation=activation, residual=jnp.ones((2, 8, 4)))


@pytest.mark.parametrize("kernel", ["mosaic", "triton"])
def test_an_activation_with_a_constant_slope(kernel):
    fn = lambda x, w: jax.vjp(lambda x: matmul(x, w, activation=lambda z: z * 0.125), x)[1](x)
    assert_accurate(kernel, fn, *jax.random.normal(jax.random.key(0), (2, 64, 64), jnp.bfloat16))
