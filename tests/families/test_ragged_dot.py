import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_spec as ps
from harness import HAS_TRITON, assert_accurate, assert_within_contract, executor, explained, forced, run
from harness.arrays import assert_close, shaped
from harness.meshes import collectives, make_mesh
from harness.op_calls import with_gradients
from harness.products import BF16, F32, check, dot, normal, two_sms
from pallas_spec.kernels import ragged_dot
from pallas_spec.kernels.gemm import ragged_reference
from pallas_spec.kernels.gemm.mosaic_sm90.scheduler import RaggedRows, Tiling
from pallas_spec.kernels.gemm.ops import RAGGED_OUTER


def by_slices(sizes):
    """One product per group, for sizes that are known beforehand."""
    edges = np.cumsum([0, *sizes])

    def product(lhs, rhs):
        parts = [dot(lhs[start:stop], matrix) for start, stop, matrix in zip(edges, edges[1:], rhs)]
        return jnp.pad(jnp.concatenate(parts), ((0, len(lhs) - edges[-1]), (0, 0))).astype(lhs.dtype)

    return product


def test_empty_groups_get_zero_gradients(any_backend):
    loss = lambda rhs, lhs, sizes: ragged_dot(lhs, rhs, sizes).astype(F32).sum()
    args = jnp.ones((4, 64, 64), BF16), jnp.ones((16, 64), BF16), jnp.array([8, 0, 8, 0])
    want = np.broadcast_to(np.array([8, 0, 8, 0])[:, None, None], (4, 64, 64))
    with two_sms():
        np.testing.assert_array_equal(run(any_backend, jax.grad(loss), *args), want)


@pytest.mark.parametrize(
    "backend, config",
    [
        ("xla", None),
        ("mosaic", dict(block_m=128, block_n=64, consumers="rows", cluster="columns", stages=4)),
        ("mosaic", dict(block_m=128, block_n=128, consumers="tiles", cluster="none", stages=4)),
        ("triton", dict(block_m=64, block_n=64, block_k=32)),
    ],
)
def test_rows_after_the_groups_are_zero_and_nan_stays_in_its_group(backend, config):
    sizes = [13, 0, 150, 2]
    lhs = normal(0, (184, 64), nan=[np.s_[165:]])
    rhs = normal(1, (4, 64, 128), nan=[1, 3])
    fn = lambda lhs, rhs: ragged_dot(lhs, rhs, jnp.array(sizes), config=config)
    with two_sms():
        got = np.float32(check(backend, fn, by_slices(sizes), lhs, rhs))
    assert not got[165:].any() and np.isfinite(got[:163]).all()


@pytest.mark.parametrize(
    "backend, config",
    [
        ("xla", None),
        ("mosaic", dict(block_m=128, block_n=64, consumers="rows", cluster="columns", stages=3)),
        ("mosaic", dict(block_m=64, block_n=128, consumers="tiles", cluster="none", stages=3)),
        ("triton", dict(block_m=64, block_n=64, block_k=32, num_stages=3)),
    ],
)
def test_weight_gradient_takes_in_no_row_of_another_group(backend, config):
    sizes, hidden = jnp.array([3, 2, 0, 140], jnp.int32), np.r_[3:5, 145:152]
    lhs, cotangent = (normal(i, (152, 128), nan=[hidden]) for i in range(2))
    fn = lambda lhs, dy: RAGGED_OUTER(lhs, dy, sizes, out_dtype=None, precision=None, config=config)
    spans = (slice(0, 3), slice(3, 5), slice(0), slice(5, 145))
    with two_sms():
        check(backend, fn, lambda lhs, dy: jnp.stack([lhs[s].T @ dy[s] for s in spans]), lhs, cotangent)


@pytest.mark.parametrize(
    "backend, dtype, grad", [("auto", BF16, (0, 1)), ("mosaic", F32, (1,)), ("triton", jnp.float16, (0, 1))]
)
def test_odd_shapes_and_transposed_weights(backend, dtype, grad):
    sizes = [35, 1, 9]
    fn = lambda lhs, rhs: ragged_dot(lhs, ps.view(rhs).mT, jnp.array(sizes, jnp.uint8))
    args = normal(0, (45, 20), dtype), normal(1, (3, 30, 20), dtype)
    # By itself, a group of one row would be no product, and so escape the GPU's rounding to tf32.
    reference = fn if dtype == F32 else lambda lhs, rhs: by_slices(sizes)(lhs, rhs.mT)
    with two_sms():
        check(backend, fn, reference, *args, grad=grad)


@pytest.mark.parametrize("backend", ["mosaic", "triton"])
def test_sliced_contraction_leaves_out_its_neighbours(backend):
    lhs, rhs = (normal(i, shape, nan=[np.s_[:, 72:]]) for i, shape in enumerate([(24, 128), (2, 128, 64)]))
    fn = lambda lhs, rhs: ragged_dot(ps.view(lhs)[:, :72], ps.view(rhs)[:, :72], jnp.array([9, 15]))
    with two_sms():
        check(backend, fn, lambda lhs, rhs: by_slices([9, 15])(lhs[:, :72], rhs[:, :72]), lhs, rhs)


@pytest.mark.parametrize("m, groups", [(0, 2), (4, 0)])
def test_no_rows_or_no_groups(backend, m, groups):
    loss = lambda lhs, rhs: ragged_dot(lhs, rhs, jnp.zeros(groups, jnp.int32)).sum()
    results = run(backend, jax.value_and_grad(loss, (0, 1)), jnp.ones((m, 8)), jnp.ones((groups, 8, 8)))
    assert not any(x.any() for x in jax.tree.leaves(results))


def test_sizes_that_do_not_fit_give_nan(any_backend):
    sizes = jnp.array([[9, -1, 0], [8, 8, 1], [2**31 - 1, 2**31 - 1, 4]], jnp.int32)
    fn = lambda lhs, rhs: jax.vmap(functools.partial(ragged_dot, lhs, rhs))(sizes)
    with two_sms():
        assert jnp.isnan(run(any_backend, fn, normal(0, (16, 64)), normal(1, (3, 64, 64)))).all()


def test_triton_reads_any_strides_and_gives_nan_for_a_bad_layer_or_size():
    def fn(lhs, stack, sizes, layer):
        return ragged_dot(ps.view(lhs)[::2].T, ps.view(stack)[layer, ::-1], sizes, out_dtype=F32)

    lhs, stack, sizes = normal(0, (32, 21)), normal(1, (2, 3, 16, 24)), np.int32([4, 0, 14])
    step = with_gradients(fn)
    assert_accurate("triton", step, lhs, stack, sizes, np.int32(1))
    assert jnp.isnan(run("triton", step, lhs, stack, sizes, np.int32(2))[0]).all()
    result, (gradients,) = run("triton", step, lhs, stack, sizes + 2, np.int32(1))
    assert all(jnp.isnan(x).all() for x in (result, gradients[0][::2], gradients[1][1]))


def test_triton_keeps_all_of_float32_at_the_highest_precision():
    lhs, rhs = jnp.full((8, 16), 1 + 2.0**-20), jnp.stack([jnp.eye(16), 2 * jnp.eye(16)])
    fn = functools.partial(ragged_dot, group_sizes=np.int32([3, 5]), precision="highest")
    np.testing.assert_array_equal(run("triton", fn, lhs, rhs), lhs.at[3:].multiply(2))
    assert explained(fn, lhs, rhs)[0].backend == "triton"


@pytest.mark.host
def test_triton_multiplies_each_row_once_however_many_groups_there_are():
    args = normal(0, (256, 32)), normal(1, (40, 32, 32)), np.int32([128, *[0] * 38, 128])
    with forced("triton"), ps.assume_device("a100"), executor.executing() as reports:
        jax.block_until_ready(jax.jit(with_gradients(ragged_dot))(*args))
    assert [report.tensor_flops for report in reports] == [2 * 256 * 32 * 32] * 3


@pytest.fixture
def capacities(monkeypatch):
    """XLA's form then gives each of 8 groups 64 of 300 rows, however narrow they are."""
    monkeypatch.setattr(ragged_reference, "LITTLE_WORK", 0)


@pytest.mark.usefixtures("capacities")
@pytest.mark.parametrize(
    "sizes", [[64, 0, 65, 1, 0, 20, 130, 9], [0, 0, 0, 0, 0, 0, 0, 300], [0] * 8], ids=str
)
def test_xla_takes_groups_past_their_capacity_and_keeps_nan_in_its_group(sizes):
    hidden = np.r_[129 : 130 if sizes[3] else 129, sum(sizes) : 300]
    lhs, rhs = normal(0, (300, 16), nan=[hidden]), normal(1, (8, 16, 8), nan=[1, 3])
    ours = jax.jit(with_gradients(ragged_dot))
    with ps.backend("xla"):
        got = ours(lhs, rhs, np.int32(sizes))
        assert all(jnp.isnan(x).all() for x in jax.tree.leaves(ours(lhs, rhs, np.int32(sizes) - 1)))
    assert_within_contract(got, with_gradients(by_slices(sizes)), lhs, rhs)


@pytest.mark.usefixtures("exact_products", "capacities")
def test_xlas_form_has_derivatives_of_higher_order_under_vmap():
    sizes = np.int32([100, 0, 30, 150, 1, 2, 3, 4])
    args = normal(0, (2, 300, 4), F32), normal(1, (8, 4, 4), F32)

    def curvature(product):
        loss = lambda lhs, rhs: jnp.sin(jax.vmap(product, (0, None))(lhs, rhs)).sum()
        size = lambda *args: sum((x**2).sum() for x in jax.grad(loss, (0, 1))(*args))
        return lambda *args: (jax.grad(size, (0, 1))(*args), jax.jvp(size, args, args)[1])

    got = run("xla", curvature(lambda lhs, rhs: ragged_dot(lhs, rhs, sizes)), *args)
    assert_close(got, run("xla", curvature(by_slices(sizes)), *args), 1e-5)


def test_xlas_arithmetic_does_not_grow_with_the_groups():
    def flops(groups):
        args = shaped(16384, 2048), shaped(groups, 2048, 2048), shaped(groups, dtype=jnp.int32)
        with ps.backend("xla"):
            return jax.jit(with_gradients(ragged_dot)).lower(*args).cost_analysis()["flops"]

    dense = 3 * 2 * 16384 * 2048 * 2048
    assert dense < flops(128) < flops(8) < 2 * dense  # Each loop counts for one trip.


@functools.partial(jax.jit, static_argnums=1)
def strips(sizes, alignment):
    return RaggedRows.of(sizes, 300, 1, 64, alignment, Tiling(64, 64, "tiles", 4, "none", 1, 2048)).table


@hypothesis.given(st.lists(st.integers(0, 300), min_size=5, max_size=5), st.sampled_from([8, 64]))
@hypothesis.example([7, 71, 135, 199, 263], 8)
@hypothesis.example([63, 65, 127, 129, 255], 64)
def test_strips_own_every_row_once(stops, alignment):
    sizes = np.diff([0, *sorted(stops)]).astype(np.int32)
    table = np.asarray(strips(sizes, alignment))
    assert table[0, 4] <= len(table)
    owners = []
    for group, row, start, stop, _ in table[: table[0, 4]]:
        assert row % alignment == 0
        owners += [(r, group) for r in range(max(row, start), min(row + 64, stop))]
    assert owners == list(enumerate(np.repeat(range(6), [*sizes, 300 - sizes.sum()])))


@pytest.mark.parametrize("device, backend", [("h100", "mosaic"), ("a100", "triton"), ("b200", "triton")])
def test_layer_of_stacked_experts_is_read_in_place(device, backend):
    loss = lambda lhs, stack, sizes, i: ragged_dot(lhs, ps.view(stack)[i], sizes).astype(F32).sum()
    args = shaped(4096, 512), shaped(3, 8, 512, 1024), shaped(8, dtype=jnp.int32), shaped(dtype=jnp.int32)
    if backend == "triton" and not HAS_TRITON:
        pytest.skip("jax-triton is not installed")
    calls = explained(jax.grad(loss, (0, 1)), *args, device=device)
    assert [(call.backend, call.notes) for call in calls] == [(backend, ())] * 3


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_sharded_tokens_and_experts_split_by_columns_then_rows_need_no_gather(axis_type):
    sizes = [5, 0, 20]
    # Small integers, whose sums are exact in any order.
    args = [normal(i, shape, F32).round() for i, shape in enumerate([(32, 64), (3, 64, 128), (3, 128, 64)])]
    step = lambda product: jax.grad(
        lambda x, up, down: product(product(x, up), down).astype(F32).sum(), (0, 1, 2)
    )
    mesh = make_mesh(axis_type)
    specs = P("data"), P(None, None, "model"), P(None, "model")
    placed = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(args, specs)]
    with jax.set_mesh(mesh), ps.assume_device("h100"):
        ours = step(lambda lhs, rhs: ragged_dot(lhs, rhs, jnp.array(sizes)))
        compiled = jax.jit(ours).lower(*placed).compile()
    assert set(collectives(compiled)) == {"all-reduce"}
    jax.tree.map(np.testing.assert_array_equal, compiled(*placed), jax.jit(step(by_slices(sizes)))(*args))


@pytest.mark.parametrize(
    "rhs, sizes, error",
    [
        (shaped(2, 32, 8), shaped(2, dtype=jnp.int32), ValueError),
        (shaped(2, 16, 8), shaped(3, dtype=jnp.int32), ValueError),
        (shaped(2, 16, 8), shaped(2), TypeError),
    ],
)
def test_bad_arguments_are_refused_at_trace_time(rhs, sizes, error):
    with pytest.raises(error, match="ragged_dot"):
        jax.eval_shape(ragged_dot, shaped(8, 16), rhs, sizes)
