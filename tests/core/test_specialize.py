import concurrent.futures
import dataclasses
import enum
import functools
import os
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_spec as ps
from pallas_spec import kernels

pytestmark = pytest.mark.host

X = jnp.arange(24.0).reshape(4, 6)


@pytest.fixture
def compilations():
    """Every XLA compilation from here on, of any function."""
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


def is_traced(x):
    return isinstance(x, jax.core.Tracer)


@pytest.mark.parametrize(
    ("values", "count"),
    [
        ([(2,), (2.0,)], 2),
        ([0.0, -0.0], 2),
        ([float("nan"), float("nan")], 1),
        ([1, True, 1.0], 3),
        ([np.arange(2), np.arange(2), jnp.arange(3)], 2),
    ],
)
def test_constants_are_keyed_by_type_and_bits(values, count):
    fn = ps.specialize(lambda x, c: 1 / (x[:1] * jnp.asarray(c).ravel()[-1]), constants=("c",))
    for value in values:
        np.testing.assert_array_equal(fn(X + 1, value), fn.__wrapped__(X + 1, value))
    assert len(fn.variants()) == count


def test_a_parameter_is_the_same_however_it_is_passed():
    @ps.specialize(constants="eps")
    def shift(x, /, y, eps=0.5, *rest, **more):
        assert not is_traced(eps)
        return x + y * eps + sum(rest) + sum(more.values())

    for result in (shift(X, X), shift(X, X, 0.5), shift(X, eps=0.5, y=X)):
        np.testing.assert_array_equal(result, 1.5 * X)
    assert [variant.hits for variant in shift.variants()] == [3]
    np.testing.assert_array_equal(shift(X, X, 1.0, 2, 3, b=4, a=5), 2 * X + 14)


def test_tracers_among_constants_stay_traced_leaf_by_leaf():
    seen = []

    @ps.specialize(constants=("c",))
    def fn(x, c):
        seen.append(jax.tree.map(is_traced, c))
        return (x ** c["power"] * c["scale"]).sum()

    gradient = jax.grad(lambda scale: fn(X, {"power": 2, "scale": scale}))(3.0)
    assert (gradient, seen) == ((X**2).sum(), [{"power": False, "scale": True}])


def test_a_constant_array_is_copied():
    fn, c = ps.specialize(lambda x, c: x * c, constants=("c",)), np.float32([2])
    fn(X, c)
    c[0] = 3
    np.testing.assert_array_equal(fn(X[0], np.float32([2])), 2 * X[0])


def test_binding_twice_equals_binding_once():
    fn = lambda x, a, b: x[:a, :b]
    twice = ps.specialize(ps.specialize(fn, constants=("a",)), constants=("b",))
    once = ps.specialize(fn, constants=("a", "b"))
    np.testing.assert_array_equal(functools.partial(twice, a=2)(X, b=3), once(X, 2, 3))
    assert twice.variants()[0].key == once.variants()[0].key


def test_nests_under_transformations_and_serves_as_a_method():
    plain = lambda x, n: jnp.sin(x) ** n
    whole = lambda f: jax.jit(
        jax.grad(
            lambda x: jax.lax.scan(lambda c, r: (c + jax.vmap(lambda e: f(e, 2))(r).sum(), 0), 0.0, x)[0]
        )
    )(X)
    np.testing.assert_allclose(whole(ps.specialize(plain, constants=("n",))), whole(plain), rtol=1e-6)

    class Model:
        @ps.specialize(constants=("self",))
        def apply(self, x):
            return 2 * x

    np.testing.assert_array_equal(Model().apply(X), 2 * X)


def test_past_max_variants_one_general_variant_serves(compilations):
    fn = ps.specialize(
        lambda x, eps, rows, mode: x[:rows] + eps, constants=("eps", "rows", "mode"), max_variants=2
    )
    x = np.asarray(X)
    for eps in [0.0, 1.0, 2.0, 3.0, 4.0, 0.0]:
        np.testing.assert_array_equal(fn(x, eps, 3, "fast"), x[:3] + eps)
    assert [(v.general, v.hits) for v in fn.variants()] == [(False, 2), (False, 1), (True, 3)]
    assert len(compilations) == 3
    for name, args in [("rows", (2, "fast")), ("mode", (3, "slow"))]:
        with pytest.raises(TypeError, match=f"max_variants=2.*`{name}`"):
            fn(x, 0.0, *args)


Mode = enum.IntEnum("Mode", "FAST SLOW")


def decayed(x, decay):
    return jax.lax.scan(lambda state, row: (decay * state + row.sum(), None), 0.0, x)[0]


def on_shards(fn):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "x")
    return jax.shard_map(fn, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))


@pytest.mark.filterwarnings("ignore:.*past max_variants")
@pytest.mark.parametrize(
    ("fn", "values", "shared"),
    [
        (lambda x, n: x / (n * n * 1.0), [3, 100_000, 100_001], False),
        (lambda x, n: jax.lax.scan(lambda _, row: (0, row * (n**3 % 7)), 0, x)[1], [3, 5000, 5001], False),
        (lambda x, beta: x / (1 - beta), [0.5, 0.99999, 0.999999], False),
        (lambda x, c: x * (c.prod() / 8), [np.int64([1, 2]), np.int64([2**16, 2**16])], False),
        (lambda x, n: x * 2**-n, [0, 20], False),
        (lambda x, c: x * (c % 1.0), [0.25, 2**24 + 1.5], False),
        (lambda x, c: x * (c + c), [False, True], False),
        (lambda x, n: x * (n / 2**30), [3, 2**40], False),
        (lambda x, n: x * (2 * n // 3 + 0.5), [3, -7, 100_000], True),
        (lambda x, c: jnp.exp(1j * x * c), [1.0, 0.3], True),
        (lambda x, c: -x if c is True else x, [False, True], False),
        (lambda x, c: x * (2 if isinstance(c, int) else 3), [1, 2], False),
        (lambda x, c: x * (c + 6 if isinstance(c, int) and c < 0 else c), [1, 2, -1], True),
        (lambda x, c: x + isinstance(c, np.ndarray), [np.float32([1]), np.float32([2])], False),
        (lambda x, c: x * (c is Mode.SLOW), [Mode.FAST, Mode.SLOW], False),
        (lambda x, c: decayed(x, 2 * c if type(c) is float else c), [0.5, 0.25], False),
        (lambda x, c: decayed(x, 2 * c), [0.5, 0.25], True),
        (lambda x, c: jax.lax.fori_loop(0, 3, lambda _, x: x * c, x), [0.5, 0.3], True),
        (lambda x, c: jax.lax.cond(c > 1, lambda: x * c, lambda: jax.nn.relu(x - c)), [1, 2, 0], True),
        (lambda x, n: x**n + x[n] + jnp.sin(n), [1, 2, 3], True),
        (lambda x, c: x * (c.sum() - c[0]), [np.float32([1, 2]), np.float32([3, 5])], True),
        (lambda x, c: kernels.softmax(x * c) + jax.random.normal(jax.random.key(c)), [1, 2], True),
        (lambda x, c: jax.grad(lambda x: jax.checkpoint(jnp.sin)(x * c).sum())(x), [0.5, 0.25], True),
        (lambda x, c: on_shards(lambda x: x * (c + 1) + jax.lax.psum(x * c, "x"))(x), [0.5, 0.25], True),
    ],
)
def test_the_general_variant_serves_only_where_it_computes_as_python_does(fn, values, shared):
    fast = ps.specialize(lambda x, c: fn(x, c), constants="c", max_variants=1)
    for value in values:
        np.testing.assert_allclose(fast(X, value), fn(X, value), rtol=1e-6)
    assert any(variant.general for variant in fast.variants()) == shared


def test_threads_keep_to_the_limit():
    together = threading.Barrier(8)

    @ps.specialize(constants="c", max_variants=4)
    def fn(x, c):
        if not is_traced(c) and not fn.variants():
            together.wait(60)
        return x * c

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert [y[0, 1] for y in pool.map(functools.partial(fn, X), range(8))] == list(range(8))
    assert sum(not variant.general for variant in fn.variants()) == 4


@pytest.mark.parametrize(
    "wrap",
    [
        lambda fn: ps.specialize(fn, constants="c", donate_argnames="state"),
        lambda fn: ps.specialize(fn, static_argnums=0, donate_argnums=2),
        lambda fn: ps.specialize(jax.jit(fn, static_argnums=0, donate_argnums=2)),
        lambda fn: ps.specialize(ps.specialize(fn, donate_argnames="state"), constants="c"),
    ],
)
def test_donation(wrap):
    fn, x, state = wrap(lambda c, x, state: state + c * x), X + 0, X + 1
    assert fn.lower(2, x, state).compile().memory_analysis().alias_size_in_bytes == X.nbytes
    np.testing.assert_array_equal(fn(2, state=state, x=x), 3 * X + 1)
    assert state.is_deleted() and not x.is_deleted()


def test_shardings_and_a_lowered_call():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "x")
    rows, columns = (jax.NamedSharding(mesh, jax.P(*spec)) for spec in (["x"], [None, "x"]))
    fn = ps.specialize(lambda n, x: x**n, constants="n", in_shardings=(rows,), out_shardings=columns)
    assert fn(2, np.asarray(X)).sharding == columns
    compiled = fn.lower(2, np.asarray(X)).compile()
    assert compiled.input_shardings[0] == (rows,)
    np.testing.assert_array_equal(compiled(np.asarray(X)), X**2)


def test_a_storm_of_shapes_is_named():
    fn = ps.specialize(lambda tokens: tokens + 1, max_variants=1)
    fn(np.zeros(1)), fn(np.zeros(2))
    with pytest.warns(UserWarning, match="change in tokens.*buckets="):
        np.testing.assert_array_equal(fn(np.zeros(3)), np.ones(3))


def test_the_automatic_mode_keeps_only_variants_that_save_work():
    @ps.specialize(constants="auto")
    def fn(x, heavy, eps):
        return jax.lax.cond(heavy, lambda: jnp.tanh(x @ x) @ x, lambda: x) + eps

    x = jnp.eye(64)
    for heavy, eps in [(True, 1.0), (True, 2.0), (False, 1.0)]:
        np.testing.assert_allclose(fn(x, heavy, eps), fn.__wrapped__(x, heavy, eps))
    assert [(v.general, v.hits) for v in fn.variants()] == [(True, 2), (False, 1)]
    assert ps.specialize(lambda x, n: x[:n], constants="auto")(x, 3).shape == (3, 64)


BUFFER = jnp.arange(4096.0)
layout = lambda row, offset=0, column=1: ps.as_strided(BUFFER, (4, 8), (row, column), offset)


def test_strides_are_static_by_default():
    fn = ps.specialize(lambda x: x.materialize() * x.strides[0])
    fn(layout(16)), fn(layout(32)), fn(layout(16))
    assert [(v.hits, v.differs_in) for v in fn.variants()] == [(2, ()), (1, ("x.strides",))]
    assert "new x.strides" in str(fn.variants()) and all(v.compile_seconds > 0 for v in fn.variants())


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Batch:
    keys: object
    values: object


@pytest.mark.parametrize("static", [-1, (1,), [-1]])
def test_run_time_strides_keep_only_their_alignment(static):
    fn = ps.specialize(lambda batch: batch.keys[0][1:, ::2].T.materialize(), strides={"batch": static})
    for x in [layout(16), layout(48, 32), layout(160, 16), layout(24), layout(16, column=2)]:
        np.testing.assert_array_equal(fn(Batch([x], None)), x.materialize()[1:, ::2].T)
    assert [v.key["batch.keys[0].strides"] for v in fn.variants()] == ["(?*16,1)", "(?*8,1)", "(?*16,2)"]


def test_a_path_names_one_view_and_gradients_reach_the_base():
    fn = ps.specialize(lambda b: (b.keys.materialize() * b.values.strides[0]).sum(), strides={"b.keys": ()})
    gradient = jax.grad(fn)(Batch(layout(16), layout(32))).keys.base
    assert (gradient.sum(), gradient[16], gradient[8]) == (32 * 32, 32, 0)


def test_layouts_past_max_variants_share_the_general_variant():
    fn = ps.specialize(lambda x: x.materialize(), max_variants=1)
    for row in range(8, 14):
        np.testing.assert_array_equal(fn(layout(row, row)), layout(row, row).materialize())
    assert [v.hits for v in fn.variants()] == [1, 5]


def masked_mean(tokens, tokens_length):
    live = jnp.arange(tokens.shape[1]) < tokens_length
    return jnp.where(live, tokens, 0).sum(1) / tokens_length, 2 * tokens


def test_a_thousand_lengths_cost_13_compilations(compilations):
    fn = ps.specialize(masked_mean, buckets={"tokens": {1: "pow2"}}, cut={"tokens": (None, 1)})
    for n in [1, 2, 3, 4096, *np.random.default_rng(0).permutation(4096)[:996] + 1]:
        tokens = np.arange(n, dtype=np.float32)[None]
        mean, doubled = fn(tokens)
        assert np.asarray(mean)[0] == pytest.approx((n - 1) / 2)
        np.testing.assert_array_equal(doubled, 2 * tokens, strict=True)
    assert len(compilations) <= 13


@pytest.mark.parametrize(("rule", "size"), [("POW2 ", 8), (4, 8), ([20, 7, 3], 7)])
def test_results_stay_padded_without_cut(rule, size):
    mean, doubled = ps.specialize(masked_mean, buckets={"tokens": {-1: rule}})(X)
    np.testing.assert_allclose(mean, X.mean(1))
    assert doubled.shape == (4, size)


@pytest.mark.parametrize(
    "careless",
    [lambda x: x.mean(1), lambda x: jax.nn.softmax(x), lambda x: x[:, ::-1], lambda x: (x + 5).max(1)],
)
def test_padding_never_changes_a_result_silently(careless):
    fn = ps.specialize(careless, buckets={"x": {1: "pow2"}})
    fn(np.ones((4, 8), np.float32))
    for _ in range(2):
        with pytest.raises(ValueError, match="x_length"):
            fn(X / 24)
    for transformed in (jax.jit(fn)(X), jax.jit(lambda: fn(X))()):
        np.testing.assert_allclose(transformed, careless(X), rtol=1e-6)


def test_precompiled_variants_are_hit(compilations):
    fn = ps.specialize(masked_mean, buckets={"tokens": {1: "pow2"}})
    fn.precompile([(jax.ShapeDtypeStruct((2, n), jnp.float32),) for n in (5, 100)])
    assert len(compilations) == 2 and all(v.compile_seconds and not v.hits for v in fn.variants())
    fn(np.ones((2, 7), np.float32)), fn(np.ones((2, 128), np.float32))
    assert len(compilations) == 2 and [v.hits for v in fn.variants()] == [1, 1]


def test_the_persistent_cache_hits_in_another_process(tmp_path):
    code = """if True:
        import jax, numpy as np, pallas_spec as ps, harness.toy_op
        jax.monitoring.register_event_listener(lambda event, **_: print(event))
        with ps.backend("mosaic"):
            fn = ps.specialize(lambda x, c: harness.toy_op.scale(x * c, x[0]), constants=("c",))
            fn(np.ones((4, 4), "float32"), 2.0)
    """
    env = dict(
        os.environ, JAX_COMPILATION_CACHE_DIR=str(tmp_path), JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0"
    )
    here = os.path.dirname(os.path.dirname(__file__))  # Where `harness` is.
    first, second = (
        subprocess.check_output([sys.executable, "-c", code], env=env, cwd=here, text=True) for _ in "12"
    )
    assert "cache_misses" in first and "cache_hits" in second and "cache_misses" not in second


@pytest.mark.parametrize(
    ("options", "argument", "error", "words"),
    [
        (dict(constants=("y",)), X, ValueError, "names `y`.*takes x"),
        (dict(constants=("x",)), {1, 2}, TypeError, "hashable"),
        (dict(constants=("x",)), np.zeros(2**18), ValueError, "at most 1048576 bytes"),
        (dict(strides={"x": 2}), ps.view(X), IndexError, r"shape \(4, 6\)"),
        (dict(buckets={"x": {1: "pow3"}}), X, ValueError, "pow2"),
        (dict(buckets={"x": "pow2"}), X, TypeError, "maps dimensions"),
        (dict(buckets={"x": {1: [2, 4]}}), X, ValueError, "largest bucket is 4"),
        (dict(buckets={"x": {2: 8}}), X, IndexError, "dimensions"),
        (dict(buckets={"x": {1: 8}}), ps.view(X), TypeError, "must hold arrays"),
        (dict(cut={"x": 0}), X, ValueError, "not padded"),
    ],
)
def test_refusals(options, argument, error, words):
    with pytest.raises(error, match=words):
        ps.specialize(lambda x: 0, **options)(argument)
