"""ScatterDesc, gather, scatter and embedding, against loops in NumPy."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import pallas_spec as ps
from harness import compiler, run
from harness.meshes import collectives, make_mesh
from pallas_spec import ScatterDesc, kernels, sizes
from pallas_spec.kernels import embedding, gather, scatter
from pallas_spec.kernels.indexing import segments
from pallas_spec.kernels.indexing.mosaic_sm80 import copy

INT_MIN, INT_MAX = -(2**31), 2**31 - 1
Shape = jax.ShapeDtypeStruct


def whole_numbers(seed, shape, dtype=np.float32):
    """Their sums are exact in any order, so results can be compared bit for bit."""
    return jax.device_put(np.random.default_rng(seed).integers(-8, 9, shape).astype(dtype))


def spans(desc):
    """For each lane its slice of the flattened array, None if that is out of range, or False if masked."""
    for lane, offset in enumerate(np.ravel(desc.offsets).tolist()):
        start = offset * desc.stride
        if desc.mask is not None and not np.ravel(desc.mask)[lane]:
            yield False
        else:
            yield (
                slice(start, start + desc.chunk_size) if 0 <= start <= desc.x.size - desc.chunk_size else None
            )


def gathered(desc, fill=0, bad=np.nan):
    flat = np.ravel(ps.view(desc.x).materialize())
    rows = [flat[at] if at else np.full(desc.chunk_size, bad if at is None else fill) for at in spans(desc)]
    return np.array(rows, np.float64).reshape(desc.shape)


def scattered(desc, values, mode):
    x = ps.view(desc.x)
    places = np.ravel(ps.View(jnp.arange(x.base.size), x.shape, x.strides, x.offset, x.traced).materialize())
    flat = np.array(x.base, np.float64).ravel()
    for at, row in zip(spans(desc), np.array(values, np.float64).reshape(-1, desc.chunk_size)):
        if at:
            flat[places[at]] = row + (flat[places[at]] if mode == "add" else 0)
    return flat.reshape(x.base.shape)


def assert_equal(got, want):
    np.testing.assert_array_equal(np.asarray(got, np.float64), want)


@pytest.mark.parametrize(
    ("dtype", "bad"), [(jnp.bfloat16, np.nan), (jnp.float8_e4m3fn, np.nan), (jnp.int8, -128)], ids=str
)
def test_gather_fills_masked_lanes_and_poisons_bad_ones(backend, dtype, bad):
    offsets = [0, 6, 7, -1, 2**30, INT_MIN, INT_MAX, 3]  # 2**30 * 4 wraps to 0 in int32.
    desc = ScatterDesc(whole_numbers(0, (3, 10), dtype), offsets, 6, np.bool([1, 1, 1, 1, 1, 0, 0, 1]), 4)
    assert_equal(run(backend, lambda desc: gather(desc, fill=7), desc), gathered(desc, 7, bad))


@pytest.mark.numbers
def test_a_descriptor_in_a_kernel_of_ones_own():
    def body(desc, out):
        chunk, live = desc.chunk(jax.lax.axis_index("lane"))
        out[jax.lax.axis_index("lane")] = chunk[...] * live.astype(out.dtype)

    desc = ScatterDesc(whole_numbers(0, (3, 128)), [2, 3, 1, 0], 128, np.arange(4) != 2, 128)
    kernel = plgpu.kernel(body, out_type=Shape(desc.shape, desc.dtype), grid=(4,), grid_names=("lane",))
    got = run("mosaic", lambda desc: kernel(desc.flattened().replace(mask=desc.mask.astype(jnp.int8))), desc)
    assert_equal(got, gathered(desc, bad=0))


LANES = {
    "rows": dict(offsets=[2, 0, 2, 4, -1, 2, INT_MAX, 0], chunk_size=6, stride=9),
    "element offsets": dict(offsets=[33, 1, 9, 1, 33, 20, 20, 1], chunk_size=7),
    "overlapping": dict(offsets=[3, 5, 4, 18, 17, 3, 19, 1], chunk_size=4, stride=2),
}


@pytest.mark.parametrize("mode", ["set", "add"])
@pytest.mark.parametrize("lanes", LANES.values(), ids=list(LANES))
def test_scatter_equals_a_loop_over_the_lanes(backend, lanes, mode):
    desc = ScatterDesc(whole_numbers(0, (5, 8), jnp.bfloat16), mask=np.arange(8) != 5, **lanes)
    values = whole_numbers(1, desc.shape, jnp.bfloat16).at[5].set(jnp.nan)
    config = {"lanes": 2}
    got = run(backend, lambda desc, values: scatter(desc, values, mode, config=config), desc, values)
    assert_equal(got, scattered(desc, values, mode))


def test_integer_sums_wrap_as_integers_do(backend):
    desc = ScatterDesc(jnp.array([INT_MAX, 2**24], jnp.int32), [0, 1, 1])
    got = run(
        backend, lambda desc: scatter(desc, jnp.ones((3, 1), jnp.int32), "add", config={"lanes": 2}), desc
    )
    assert got.tolist() == [INT_MIN, 2**24 + 2]


@settings(max_examples=6)
@given(
    st.lists(st.integers(-2, 25), min_size=9, max_size=9),
    st.sampled_from([(1, 1), (5, 1), (6, 4), (3, 3)]),
    st.sampled_from([("set", False), ("add", False), ("add", True)]),
)
def test_plain_form_on_random_lanes(offsets, geometry, how):
    desc = ScatterDesc(whole_numbers(0, 24, jnp.float16), offsets, geometry[0], stride=geometry[1])
    values = whole_numbers(1, desc.shape, jnp.float16)
    assert_equal(scatter(desc, values, how[0], deterministic=how[1]), scattered(desc, values, how[0]))


def test_segments_that_cross_tiles_are_summed_once(backend):
    """Segments end at, before and after the edges of tiles of 32, and dead lanes fill a whole tile."""
    counts = {0: 1, 1: 30, 2: 1, 3: 32, 4: 70, 5: 1, 7: 26, -1: 35}
    offsets = np.random.default_rng(0).permutation(np.repeat(list(counts), list(counts.values())))
    desc = ScatterDesc(whole_numbers(0, (8, 128)), offsets, 128, stride=128)
    values = whole_numbers(1, desc.shape)
    add = lambda desc, values: scatter(desc, values, "add", config={"tile": 32, "lanes": 2})
    assert_equal(run(backend, add, desc, values), scattered(desc, values, "add"))


def test_ones_in_one_row_sum_past_256(backend):
    """256 is where a bfloat16 sum stops."""
    count = 4096
    table, ids = jnp.zeros((2, 128), jnp.bfloat16), jnp.ones(count, jnp.int32)
    gradient = lambda table, ids, ones: jax.vjp(lambda table: embedding(table, ids), table)[1](ones)[0]
    got = run(backend, gradient, table, ids, jnp.ones((count, 128), table.dtype))
    assert_equal(got, np.repeat([[0], [count]], 128, axis=1))


@pytest.mark.parametrize("deterministic", [False, True])
def test_plain_forms_sum_in_float32(deterministic):
    ids, values = np.zeros(3, np.int32), np.array([[256], [1], [1]], jnp.bfloat16)  # 256 + 1 rounds to 256.
    read = lambda x: gather(ScatterDesc(x, ids), deterministic=deterministic)
    add = lambda x: scatter(ScatterDesc(x, ids), values, "add", deterministic=deterministic)
    added, gradient = run(
        "xla", lambda x: (add(x), jax.vjp(read, x)[1](values)[0]), np.zeros(2, values.dtype)
    )
    assert added.tolist() == gradient.tolist() == [258, 0]


@pytest.mark.parametrize("name", ["xla", "auto"])
def test_deterministic_gradient_is_summed_as_a_tree(name):
    """In the order of the lanes, which is what an unordered scatter does on a CPU, each 1 would be lost."""
    ids, cotangent = jnp.zeros(4, jnp.int32), jnp.array([[2.0**24], [0], [1], [1]])
    gradient = lambda table: jax.vjp(lambda t: embedding(t, ids, deterministic=True), table)[1](cotangent)[0]
    assert run(name, gradient, jnp.zeros((1, 1))) == 2**24 + 2


@pytest.mark.parametrize("name", ["xla", "auto"])  # The second runs the backward rules of the kernels.
@pytest.mark.parametrize(("mode", "lanes"), [("set", "rows"), ("set", "overlapping"), ("add", "overlapping")])
def test_scatter_gradients_are_the_transpose_of_the_loop(name, mode, lanes):
    desc = lambda x: ScatterDesc(x, mask=np.arange(8) != 5, **LANES[lanes])
    x, weights = whole_numbers(0, 40), whole_numbers(2, 40)
    values = whole_numbers(1, desc(x).shape)
    loss = lambda x, values: scatter(desc(x), values, mode) @ weights
    dx, dvalues = run(name, jax.grad(loss, (0, 1)), x, values)
    zero_x, zero_values = np.zeros(x.shape, np.float32), np.zeros(values.shape)
    units = np.eye(values.size).reshape(-1, *values.shape)
    assert_equal(dx, scattered(desc(weights), zero_values, mode))
    assert_equal(dvalues.ravel(), [scattered(desc(zero_x), unit, mode) @ weights for unit in units])


VIEWS = {
    "layer": lambda x: x[jnp.int32(1)],
    "columns": lambda x: x[..., 4:],
    "heads first": lambda x: x.transpose(1, 0, 2)[::-1],
    "transposed": lambda x: x.T,
}


@pytest.mark.parametrize("take", VIEWS.values(), ids=list(VIEWS))
def test_views_are_addressed_in_place(take):
    desc = ScatterDesc(take(ps.view(whole_numbers(0, (3, 4, 8)))), [[3, 0], [50, 1]], 8, stride=4)
    values = whole_numbers(1, desc.shape)
    assert_equal(gather(desc), gathered(desc))
    assert_equal(scatter(desc, values), scattered(desc, values, "set"))
    assert desc.on_base().x is desc.x.base


def test_a_layer_out_of_range_reads_nan_and_writes_nothing(backend):
    x = whole_numbers(0, (2, 4, 8))

    def both(x, layer):
        desc = ScatterDesc(ps.view(x)[layer], [1], 8, stride=8)
        return gather(desc), scatter(desc, jnp.ones((1, 8))), embedding(ps.view(x)[layer], [1])

    rows, updated, embedded = run(backend, both, x, 2)
    assert np.isnan(rows).all() and np.isnan(embedded).all()
    assert_equal(updated, x)


def test_embedding_of_a_slice_with_bad_ids(backend):
    table, ids = whole_numbers(0, (5, 256)), jnp.array([[4, -1], [5, 4]], jnp.int8)

    def step(table):
        out, pullback = jax.vjp(lambda table: embedding(ps.view(table)[:, 128:], ids), table)
        return out, pullback(jnp.ones_like(out))[0]

    out, gradient = run(backend, step, table)
    assert_equal(out, np.where((ids == 4)[..., None], table[4, 128:], np.nan))
    assert_equal(gradient, jnp.zeros_like(table).at[4, 128:].set(2))


def test_with_a_stride_past_the_end_only_offset_0_is_inside():
    desc = ScatterDesc(ps.view(whole_numbers(0, 8))[1:], [0, 1], 2, stride=2**33)
    assert_equal(gather(desc), gathered(desc))


def test_host_integers_do_not_wrap_into_range():
    assert np.isnan(embedding(jnp.ones((2, 2)), np.array([2**32, -(2**32)]))).all()
    desc = ScatterDesc(jnp.ones(4), [INT_MIN, INT_MAX]).advance(np.array([INT_MIN, INT_MAX])).advance(3)
    assert np.isnan(gather(desc)).all()


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_narrowing_saturates(array, dtype):
    values = [int(np.iinfo(dtype).min), 5, int(np.iinfo(dtype).max)]
    with jax.enable_x64(True):
        for bounds in [(), (-1, 2**30)]:
            low, high = bounds or (INT_MIN, INT_MAX)
            got = sizes.narrowed(array(values, dtype), *bounds)
            assert got.dtype == np.int32 and got.tolist() == [min(max(n, low), high) for n in values]


def test_each_config_shows_its_block_of_values():
    add = lambda x, ids, values: scatter(ScatterDesc(x, ids, 4096, stride=4096), values, "add")
    rows = Shape((2**15, 4096), jnp.bfloat16)
    with ps.assume_device("h100"):
        (call,) = ps.explain(add, rows, Shape((2**15,), jnp.int32), rows)
    blocks = call.choice.kernel.blocks(call.problem, call.config)
    assert str(blocks["values"]) == f"bfloat16[{call.config.tile},1024]"


def test_empty_operands():
    x, none = jnp.ones((3, 4)), jnp.zeros(0, jnp.int32)
    assert gather(ScatterDesc(x, none, 4)).shape == (0, 4)
    assert_equal(scatter(ScatterDesc(x, none, 4), jnp.ones((0, 4)), "add"), x)
    assert np.isnan(gather(ScatterDesc(x[:0], [0], 4))).all()
    for target, ids in [(x, none), (x[:0], jnp.arange(2))]:
        loss = lambda values, target, ids: scatter(ScatterDesc(target, ids, 4), values).sum()
        assert not jax.grad(loss)(jnp.ones((ids.size, 4)), target, ids).any()
    for table, ids in [(x, none), (x[:, :0], [1]), (x[:0], [0])]:
        assert_equal(jax.grad(lambda table: embedding(table, ids).sum())(table), 0 * table)  # noqa: B023


def test_offsets_and_masks_do_not_retrace_but_chunk_sizes_do():
    traces = []
    read = jax.jit(lambda desc: traces.append(desc.chunk_size) or gather(desc))
    desc = ScatterDesc(jnp.arange(16.0), np.array([0, 4], np.int16), 2, [True, True])
    for delta in (1, jnp.int32(2), np.array([3, 3])):
        assert_equal(read(desc.advance(delta)), np.array([[0, 1], [4, 5]]) + np.max(delta))
    read(ScatterDesc(desc.x, desc.offsets, 3, desc.mask))
    assert traces == [2, 3]


def test_vmap_gives_one_gradient_for_each_example():
    table, ids = whole_numbers(0, (4, 8)), jnp.array([[0, 0], [3, 1]])
    each = jax.vmap(jax.grad(lambda table, ids: embedding(table, ids).sum()), (None, 0))(table, ids)
    assert_equal(each[..., 0], [[2, 0, 0, 0], [0, 1, 0, 1]])
    write = lambda ids: scatter(ScatterDesc(table, ids, 8, stride=8), table[:2])
    assert_equal(jax.vmap(write)(ids), np.stack([write(row) for row in ids]))


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
@pytest.mark.parametrize("spec", [("model", None), (None, "model")], ids=["vocabulary", "width"])
def test_a_sharded_table_is_never_gathered(spec, kind):
    mesh = make_mesh(kind)
    on_mesh = lambda *spec: NamedSharding(mesh, PartitionSpec(*spec))
    table, ids = whole_numbers(0, (10, 256)), jnp.array([[0, 4], [5, 9], [9, 10], [-1, 9]])
    cotangent = whole_numbers(1, (4, 2, 256))

    def step(table, ids, cotangent):
        out, pullback = jax.vjp(lambda table: embedding(table, ids), table)
        return out, pullback(cotangent)[0]

    shardings = on_mesh(*spec), on_mesh("data"), on_mesh("data", None, spec[1])
    sharded = jax.device_put((table, ids, cotangent), shardings)
    with jax.set_mesh(mesh), ps.assume_device("h100"):
        compiled = jax.jit(step, out_shardings=(shardings[2], shardings[0])).lower(*sharded).compile()
    assert set(collectives(compiled)) == {"all-reduce"}
    assert "f32[10,256]" not in compiled.as_text().split("\n", 1)[1]
    jax.tree.map(assert_equal, compiled(*sharded), jax.jit(step)(table, ids, cotangent))


def test_the_64_bit_path_gives_the_same_results(backend, monkeypatch):
    """No other test uses this shape, so no trace with the real limit is cached."""
    monkeypatch.setattr(sizes, "INT32_MAX", 3)
    x, values = whole_numbers(0, (3, 11)), whole_numbers(1, (4, 4))
    desc = ScatterDesc(ps.view(x)[1:], [2, 9, 3, 10], 4, stride=2)

    def step(desc, values):
        read, pullback = jax.vjp(lambda x: gather(ScatterDesc(ps.view(x)[1:], desc.offsets, 4, stride=2)), x)
        return read, scatter(desc, values), pullback(values)[0] + x

    wanted = gathered(desc), scattered(desc, values, "set"), scattered(desc, values, "add")
    jax.tree.map(assert_equal, run(backend, step, desc, values), wanted)


@pytest.mark.lowering
@pytest.mark.parametrize("device", ["a100", "l40s", "h100", "b200"])
def test_one_source_lowers_for_every_architecture(device):
    def step(x, offsets, mask):
        desc = ScatterDesc(x, offsets, 1160, mask, stride=1160)
        return scatter(desc, gather(desc), "add", config={"lanes": 2}), scatter(desc, gather(desc))

    args = Shape((9, 1160), jnp.bfloat16), Shape((3,), jnp.int32), Shape((3,), bool)
    with ps.backend("mosaic"):
        assert compiler.lower(step, *args, device=device).as_text().count("@mosaic_gpu") >= 3


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("dtype", "index", "chunk", "x64"),
    [("int8", "uint32", 131, False), ("uint16", "int8", 1, False), ("float16", "int64", 384, True)],
)
def test_odd_types_and_widths_lower(dtype, index, chunk, x64):
    def step(x, offsets):
        desc = ScatterDesc(x, offsets, chunk, offsets != 1, stride=chunk)
        return scatter(desc, gather(desc), "add", config={"lanes": 2}), scatter(desc, gather(desc))

    with ps.backend("mosaic"), jax.enable_x64(x64):
        assert "mosaic_gpu" in compiler.lower(step, Shape((9, chunk), dtype), Shape((70,), index)).as_text()


def huge_step(table, ids, values):
    desc = ScatterDesc(table, ids, 4096, stride=4096)
    return (
        gather(desc),
        scatter(desc, values, "add"),
        scatter(ScatterDesc(ps.view(table)[1:], ids, 4096), values),
    )


@pytest.mark.lowering
def test_xla_gets_64_bit_positions_past_2_to_the_31():
    """test_huge_operands.py runs the kernels there."""
    args = Shape((2**20, 4096), jnp.bfloat16), Shape((3,), jnp.int32), Shape((3, 4096), jnp.bfloat16)
    with ps.backend("xla"):
        text = compiler.lower(huge_step, *args).as_text()
    indices = re.findall(r"stablehlo.gather.*tensor<1048576x4096xbf16>, tensor<\w+x(i\d+)>", text)
    assert set(indices) == {"i64"}


@pytest.mark.parametrize("name", ["xla", "mosaic"])
def test_unsigned_offsets_may_pass_2_to_the_31(name):
    def step(x, offsets):
        desc = ScatterDesc(x, offsets, 4)
        return scatter(desc, gather(desc))

    x, offsets = Shape((3 * 2**30,), jnp.bfloat16), Shape((1,), jnp.uint32)
    with ps.backend(name):
        assert jax.eval_shape(step, x, offsets).shape == x.shape


@pytest.mark.compiling
@pytest.mark.parametrize(
    ("name", "mode", "stride"), [("mosaic", "add", 512), ("mosaic", "set", 1), ("xla", "set", 1)]
)
def test_a_buffer_that_xla_may_reuse_is_updated_in_place(name, mode, stride):
    args = Shape((2**16, 512), jnp.bfloat16), Shape((2,), jnp.int32), Shape((2, 512), jnp.bfloat16)
    update = lambda x, ids, values: scatter(ScatterDesc(-x, ids, 512, stride=stride), values, mode)
    with ps.backend(name):
        text = compiler.compile_for(update, *args).as_text()
    made = re.findall(r"%(\S+) = bf16\[(?:33554432|33554432,1|65536,512)\]\S* (?:copy|fusion)\(", text)
    assert len([name for name in made if "scatter" not in name]) == 1  # The minus.


x8, two = jnp.zeros(8), jnp.zeros(2, jnp.int32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gather(ps.TensorDesc(x8, (4,))), TypeError, "takes a ScatterDesc, but got TensorDesc"),
        (lambda: scatter(x8, x8), TypeError, "takes a ScatterDesc"),
        (lambda: ScatterDesc(ps.TensorDesc(x8, (4,)), two), TypeError, "but got a TensorDesc"),
        (lambda: ScatterDesc(x8, x8), TypeError, "`offsets` must hold integers"),
        (lambda: ScatterDesc(x8, two, 0), ValueError, "at least 1"),
        (lambda: ScatterDesc(x8, two, 9), ValueError, "must fit"),
        (lambda: jax.jit(functools.partial(ScatterDesc, x8, two))(2), TypeError, "Python integer"),
        (lambda: ScatterDesc(x8, two, mask=two), TypeError, "`mask` must be bool"),
        (lambda: ScatterDesc(x8, two, mask=x8 > 0), ValueError, r"offsets' shape \(2,\)"),
        (lambda: ScatterDesc(x8, two).advance(jnp.zeros(3, int)), ValueError, "`delta` must have shape"),
        (lambda: scatter(ScatterDesc(x8, two), x8[:2]), ValueError, r"\(2, 1\), but got \(2,\)"),
        (lambda: scatter(ScatterDesc(x8, two), two[:, None]), TypeError, "dtype float32"),
        (lambda: scatter(ScatterDesc(x8, two), x8[:2, None], "max"), ValueError, '"set" or "add"'),
        (lambda: gather(ScatterDesc(two, two), fill=np.nan), ValueError, "value of int32"),
        (lambda: embedding(x8, two), ValueError, r"\[vocabulary, width\]"),
        (lambda: embedding(x8[None], x8), TypeError, "`ids` must hold integers"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("count", [257, 1000])
def test_sorting_by_counting_is_a_stable_sort(count):
    keys = np.random.default_rng(0).choice(np.int32([0, 1, 7, 2**31 - 2, 2**31 - 1]), count)
    in_order, order = jax.jit(segments._sort_by_counting)(keys)
    np.testing.assert_array_equal(order, np.argsort(keys, kind="stable"))
    np.testing.assert_array_equal(in_order, np.sort(keys))


@pytest.mark.parametrize("size", [8192 + 8, 4096 + 3])
def test_the_fill_reaches_every_element(size, monkeypatch):
    monkeypatch.setattr(copy, "_LEAST_FILL", 4096)
    np.testing.assert_array_equal(
        run("mosaic", lambda: copy.zeros(size, jnp.dtype("bfloat16"))), np.zeros(size)
    )


@pytest.mark.parametrize(
    ("rows", "deterministic", "backend"),
    [(1000, False, "xla"), (1000, True, "mosaic"), (50257, False, "mosaic")],
)
def test_a_small_tables_gradient_is_left_to_atomics(rows, deterministic, backend):
    loss = lambda table, ids: kernels.embedding(table, ids, deterministic=deterministic).sum()
    with ps.assume_device("h100"):
        calls = ps.explain(jax.grad(loss), jax.ShapeDtypeStruct((rows, 768), jnp.bfloat16), np.arange(1000))
    assert calls[-1].backend == backend


@pytest.mark.parametrize(
    ("device", "lanes", "backend"), [("h100", 2**15, "mosaic"), ("h100", 32, "xla"), ("a100", 2**15, "xla")]
)
def test_a_copy_kernel_serves_only_where_it_was_timed_faster(device, lanes, backend):
    with ps.assume_device(device):
        (call,) = ps.explain(embedding, Shape((50257, 768), jnp.bfloat16), Shape((lanes,), jnp.int32))
    assert call.backend == backend


def test_xla_sums_into_a_large_table_without_a_float32_copy(monkeypatch):
    """No other test uses this shape, so no trace with the real limits is cached."""
    monkeypatch.setattr(segments, "SUMMING_BYTES", 0)
    monkeypatch.setattr(segments, "SORTING_BYTES", 0)
    x, ids = whole_numbers(0, (37, 2), jnp.bfloat16).at[3].set(0), np.array([3, 5, 3, -1, 3])
    values = jnp.array([[256, 1], [2, 3], [1, 4], [np.nan, 5], [1, 6]], x.dtype)  # 256 + 1 rounds to 256.
    rows = lambda x: ScatterDesc(x, ids, 2, stride=2)

    def step(x, values):
        added, pull = jax.vjp(lambda values: scatter(rows(x), values, "add"), values)
        return added, pull(x)[0], jax.vjp(lambda x: gather(rows(x)), x)[1](values)[0]

    wanted = (
        scattered(rows(x), values, "add"),
        gathered(rows(x), bad=0),
        scattered(rows(0 * x), values, "add"),
    )
    jax.tree.map(assert_equal, run("xla", step, x, values), wanted)
    with ps.backend("xla"):
        forward = jax.jit(lambda *args: step(*args)[0]).lower(x, values).as_text()
    assert "37x2xf32" not in forward


@pytest.mark.parametrize("count", [200, 300], ids=["compared", "sorted"])
def test_the_last_live_lane_of_each_offset_wins(count):
    rng = np.random.default_rng(0)
    desc = ScatterDesc(jnp.zeros(40), rng.integers(-2, 42, count), mask=rng.random(count) < 0.7)
    values = np.arange(count, dtype=np.float32)[:, None]
    assert_equal(run("xla", scatter, desc, values), scattered(desc, values, "set"))


@pytest.mark.parametrize("mode", ["set", "add"])
def test_complex_arrays_have_gradients(mode):
    def ours(z):
        return scatter(ScatterDesc(z, [1]), gather(ScatterDesc(z, [0])) ** 2, mode)

    plain = lambda z: getattr(z.at[1], mode)(z[0] ** 2)
    got, want = (jax.grad(lambda z, f: f(z).imag.sum())(jnp.array([1 + 2j, 3j]), f) for f in (ours, plain))
    np.testing.assert_array_equal(got, want)


def rows_of(x, ids):
    return ScatterDesc(x, ids, 4, stride=4)


SYMBOLIC = {
    "gather": lambda x, ids, values, **how: gather(rows_of(x, ids), **how),
    "gather of overlaps": lambda x, ids, values, **how: gather(ScatterDesc(x, ids, 9, ids != 0, 2), **how),
    "set": lambda x, ids, values, **how: scatter(rows_of(x, ids), values, **how),
    "add": lambda x, ids, values, **how: scatter(rows_of(x, ids), values, "add", **how),
    "set of overlaps": lambda x, ids, values, **how: scatter(ScatterDesc(x, ids, 4), values, **how),
    "embedding": lambda x, ids, values, **how: embedding(x, ids, **how),
    "gather of a view": lambda x, ids, values, **how: gather(ScatterDesc(ps.view(x).T, ids), **how),
    "set of a view": lambda x, ids, values, **how: scatter(rows_of(ps.view(x)[:, 1:3], ids), values, **how),
    "embedding of a view": lambda x, ids, values, **how: embedding(ps.view(x).T, ids, **how),
}


@pytest.mark.parametrize(("dtype", "deterministic"), [("float32", False), ("bfloat16", True)])
@pytest.mark.parametrize("name", SYMBOLIC)
def test_export_with_symbolic_sizes(name, dtype, deterministic):
    @jax.jit
    def step(x, ids, values):
        fn = lambda x, values: SYMBOLIC[name](x, ids, values, deterministic=deterministic)
        result, pull = jax.vjp(fn, x, values)
        return result, *pull(jnp.nan_to_num(result))

    operands = lambda rows: (
        whole_numbers(0, (rows, 4), dtype),
        jnp.array([1, 0, -1, 1, 5, 4, INT_MAX]),
        whole_numbers(1, (7, 4), dtype),
    )
    shapes = "rows, width" if name == "embedding" else "rows + 2, _", "lanes", "lanes, _"
    exported = jax.export.export(step)(*jax.export.symbolic_args_specs(operands(5), shapes))
    for rows in (5, 3):
        for got, want in zip(exported.call(*operands(rows)), step(*operands(rows))):
            np.testing.assert_array_equal(got.astype("f"), want.astype("f"))
