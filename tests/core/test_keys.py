"""A result never depends on an earlier call, or on when JAX traces a part of it."""

import dataclasses
import functools
import gc
import operator
import types
import weakref
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pallas_spec as ps
from harness.op_calls import CALLS, TOLERANCE, expected, with_gradients
from pallas_spec import kernels, store
from pallas_spec.dispatch import launch
from pallas_spec.tracing import substituted

pytestmark = pytest.mark.host

THREES = np.int8([3, 3])


@dataclasses.dataclass(frozen=True)
class Gain:
    value: object


@functools.partial(jax.tree_util.register_dataclass, data_fields=[], meta_fields=["value"])
@dataclasses.dataclass(frozen=True)
class StaticGain:
    value: object


class Model:
    value = None

    def gain(self):
        return self.value


MODEL, CELL, GLOBAL, OPTIONS = Model(), [None], None, types.ModuleType("options")


def closure(cell):
    return lambda: cell[0]


def read_global():
    return GLOBAL


def changed(holder, change):
    """The same object each time, which refers to the new value."""
    return lambda value: (change(value), holder)[1]


# How to wrap a number, and how to get it back.
HOLDERS = [
    (lambda value: value, lambda c: c),
    (lambda value: Gain(np.asarray(value).item()), lambda c: c.value),
    (lambda value: Gain((Gain(np.asarray(value).item()),)), lambda c: c.value[0].value),
    (lambda value: StaticGain(np.asarray(value).item()), lambda c: c.value),
    (lambda value: functools.partial(operator.getitem, (value,), 0), lambda c: c()),
    (changed(MODEL, lambda value: setattr(MODEL, "value", value)), lambda c: c.value),
    (changed(MODEL.gain, lambda value: setattr(MODEL, "value", value)), lambda c: c()),
    (changed(closure(CELL), lambda value: CELL.__setitem__(0, value)), lambda c: c()),
    (changed(lambda: Model.value, lambda value: setattr(Model, "value", value)), lambda c: c()),
    (changed(lambda: OPTIONS.value, lambda value: setattr(OPTIONS, "value", value)), lambda c: c()),
    (changed(read_global, lambda value: globals().update(GLOBAL=value)), lambda c: c()),
]
NUMBERS = [100, 100.0, 1, True, 0.0, -0.0, np.float32(100), np.int32(100), jnp.asarray(100), jnp.int32(100)]


@pytest.mark.parametrize(("wrap", "unwrap"), HOLDERS)
@settings(max_examples=2)
@given(st.permutations(range(len(NUMBERS))))
def test_a_specialized_call_is_the_same_whatever_came_before(wrap, unwrap, order):
    plain = lambda x, c: x * unwrap(c)
    fn = ps.specialize(plain, constants="c")
    for i in order:
        got, want = fn(THREES, wrap(NUMBERS[i])), plain(jnp.asarray(THREES), wrap(NUMBERS[i]))
        assert (got.dtype, got.tobytes()) == (want.dtype, want.tobytes())


@settings(max_examples=6)
@given(
    st.lists(st.tuples(st.sampled_from([0.25, 0.75]), st.booleans(), st.booleans()), min_size=3, max_size=6)
)
def test_an_activation_is_the_same_whatever_came_before(calls):
    x, w = -jnp.ones((2, 1)), jnp.ones((1, 1))
    for slope, gated, differentiated in calls:
        leaky = lambda z: jax.nn.leaky_relu(z, slope)  # noqa: B023 (the next slope must not reach this call)
        op = functools.partial(kernels.gated_linear_unit, w_up=w) if gated else kernels.matmul
        fn = lambda w: op(x, w, activation=leaky).sum()  # noqa: B023
        assert abs((jax.grad(fn) if differentiated else fn)(w)).item() == 2 * slope


@pytest.mark.parametrize("name", CALLS)
def test_a_gradient_is_the_same_whatever_other_calls_differentiate(name):
    fn, args = CALLS[name]
    floats = [i for i, x in enumerate(args) if jnp.issubdtype(x.dtype, jnp.floating)]
    some = np.random.default_rng(zlib.crc32(name.encode())).choice(floats)
    _, pullback = jax.vjp(lambda *xs: fn(*substituted(args, floats, xs)), *(args[i] for i in floats))
    jax.eval_shape(lambda x: jax.vjp(lambda x: fn(*substituted(args, [some], [x])), x)[0], args[some])
    result, (want,) = expected(name)
    for got, i in zip(pullback(result), floats):
        np.testing.assert_allclose(got, want[i], atol=TOLERANCE * np.abs(want[i]).max())


def test_no_cache_keeps_an_activations_model():
    model = Model()
    model.value, alive = 0.5, weakref.ref(model)
    kernels.matmul(
        jnp.ones((2, 2)), jnp.ones((2, 2)), activation=functools.partial(lambda m, z: z * m.value, model)
    )
    del model
    jax.clear_caches()
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("spread", [False, True])
def test_no_cache_keeps_an_ops_options(spread):
    kernel = ps.Kernel(backend="mosaic", run=lambda problem, config, x: problem.reference(x))
    op = ps.Op(name="own", reference=lambda x, model: x * model.value, axes="n -> n", kernels=[kernel])
    model, x = Model(), jnp.ones(8)
    model.value, alive = 0.5, weakref.ref(model)
    if spread:
        x = jax.device_put(x, jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "n"), jax.P("n")))
    with ps.assume_device("h100"):
        assert op(x, model=model).sum() == 4
    assert any(problem.op is op for problem in launch.SHARDS) == spread
    del model
    jax.clear_caches()
    gc.collect(), gc.collect()  # The first frees an entry's value, and so its key.
    assert alive() is None


def test_a_traced_program_keeps_its_launches():
    loss = lambda x: jax.vmap(kernels.softmax)(x)[0, 0, 0]
    traced = jax.make_jaxpr(jax.grad(loss))(x := jnp.ones((2, 3, 5)))
    keys = lambda: [call.key for call in ps.explain(jax.extend.core.jaxpr_as_fun(traced), x)]
    before = keys()
    jax.clear_caches()
    gc.collect()
    assert keys() == before and len(before) == 2


@pytest.mark.parametrize("choice", ["auto", "xla"])
@pytest.mark.parametrize("name", ["attention", "paged_attention", "linear_cross_entropy", "matmul"])
def test_the_backward_has_the_precision_of_the_call(name, choice):
    fn, args = CALLS[name]

    @jax.jit
    def inside(*args):
        with jax.default_matmul_precision("highest"), ps.backend(choice):
            return fn(*args)

    args = [x.astype("f") if x.dtype.kind == "f" else x for x in args]
    products = [
        x for x in jax.jit(with_gradients(inside)).lower(*args).as_text().split("\n") if "dot_general" in x
    ]
    assert len(products) >= 3 and all("HIGHEST" in product for product in products)


def test_a_store_that_is_entered_again_is_the_same_key(tmp_path):
    with pytest.warns(UserWarning, match="no tuning store at"):
        ps.use_store(tmp_path / "store.json")
    store.update(tmp_path / "store.json", {"key": store.Entry("xla", ps.Config())})

    def entered():
        with ps.use_store(tmp_path / "store.json"):
            return ps.settings.current().store

    assert entered() is entered()
