"""The Flax adapters against Flax's own layers, on the same parameters."""

import dataclasses
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax

import pallas_spec as ps
from harness import assert_accurate, is_left_to_cublas, run
from harness.arrays import assert_close, normal, random_like
from pallas_spec.kernels import layers

pytestmark = pytest.mark.usefixtures("exact_products")

BF16, F32 = jnp.bfloat16, jnp.float32
KEY = jax.random.key(0)
X = normal(0, (2, 8, 16), F32)
CAUSAL = linen.make_causal_mask(X[..., 0])
OURS = dict(
    attention_fn=layers.attention_fn, qkv_dot_general=layers.dot_general, out_dot_general=layers.dot_general
)


def assert_same(ours, theirs, *args, grad=True, backend="auto"):
    """Results, dtypes and gradients, to a few roundings of the coarsest dtype in the result's making."""

    def work(fn, *args):
        if not grad:
            return fn(*args)
        result, pullback = jax.vjp(fn, *args)
        return result, pullback(jax.tree.map(lambda x: normal(9, x.shape, x.dtype), result))

    got, want = (
        run(backend, functools.partial(work, ours), *args),
        jax.jit(functools.partial(work, theirs))(*args),
    )
    assert_close(got, want, 3e-2 if any(x.dtype == BF16 for x in jax.tree.leaves(want)) else 2e-5)


def served(fn, *args):
    """For each op that would run on an H100, its backend, or the reason if that is XLA."""
    with ps.assume_device("h100"), jax.default_matmul_precision("default"):
        calls = ps.explain(fn, *args)
    return {call.op: call.reason if call.backend == "xla" else call.backend for call in calls}


def parameters_of(module, *args, **kwargs):
    return random_like(jax.eval_shape(functools.partial(module.init, **kwargs), KEY, *args))


def built(make):
    return random_like(nnx.eval_shape(make))


def assert_nnx_replaces(make_ours, make_theirs, call, *args, **options):
    """Loads the state of Flax's module into ours, as from a checkpoint."""
    (ours, shapes), (theirs, state) = nnx.split(nnx.eval_shape(make_ours)), nnx.split(built(make_theirs))
    assert jax.tree.map(jnp.shape, shapes) == jax.tree.map(jnp.shape, state)
    apply = lambda graph: lambda state, *args: call(nnx.merge(graph, state), *args)
    assert_same(apply(ours), apply(theirs), state, *args, **options)
    return functools.partial(apply(ours), state)


def assert_linen_replaces(ours, theirs, x, grad=True, **kwargs):
    variables = parameters_of(theirs, x, **kwargs)
    jax.tree.map(np.testing.assert_array_equal, parameters_of(ours, x, **kwargs), variables)
    apply = lambda module: functools.partial(module.apply, rngs={"dropout": KEY}, **kwargs)
    assert_same(apply(ours), apply(theirs), variables, x, grad=grad)
    return functools.partial(apply(ours), variables)


# Attention


def test_attention_fn_names_every_parameter_of_flax():
    named = inspect.signature(layers.attention_fn).parameters
    assert not any(p.kind == p.VAR_KEYWORD for p in named.values())
    for fn in (linen.dot_product_attention, nnx.dot_product_attention, nnx.dot_product_attention_with_rope):
        assert set(inspect.signature(fn).parameters) - {"kwargs"} <= set(named)


def doubled_einsum():
    return lambda *args: 2 * jnp.einsum(*args)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({}, None),
        ({"dtype": BF16, "force_fp32_for_softmax": True, "precision": "highest"}, None),
        ({"dropout_rate": 0.5, "deterministic": True}, None),
        ({"precision": lax.Precision.HIGHEST, "dropout_rate": 0.5, "deterministic": False}, "precision"),
        (
            {"qk_attn_weights_einsum_cls": doubled_einsum, "attn_weights_value_einsum_cls": doubled_einsum},
            "einsum",
        ),
    ],
    ids=lambda x: "-".join(x) if isinstance(x, dict) else "",
)
def test_linen_attention(fields, reason):
    theirs = linen.MultiHeadDotProductAttention(2, use_bias=False, **fields)
    apply = assert_linen_replaces(dataclasses.replace(theirs, **OURS), theirs, X, mask=CAUSAL)
    found = served(apply, X)
    assert reason in found["attention_fn"] if reason else "attention" in found


@pytest.mark.parametrize(
    ("fields", "arguments"),
    [
        ({}, {"mask": CAUSAL}),
        ({"num_kv_heads": 2}, {"is_causal": True, "mask": (np.arange(8) < [[[[5]]], [[[8]]]]).astype(F32)}),
        ({"num_kv_heads": 2, "dropout_rate": 0.5}, {"is_causal": True, "deterministic": True}),
    ],
    ids=["float mask", "grouped and padded", "grouped with dropout off"],
)
def test_nnx_attention(fields, arguments):
    make = lambda **more: nnx.MultiHeadAttention(
        4, 16, decode=False, keep_rngs=False, rngs=nnx.Rngs(0), **fields, **more
    )
    call = lambda module, x: module(x, rngs=nnx.Rngs(1), **arguments)
    assert_nnx_replaces(functools.partial(make, **OURS), make, call, X)


def test_float_masks_reach_the_kernel(backend):
    q, k, v = (normal(i, (1, 32, 1, 64), BF16) for i in range(3))
    mask = linen.make_causal_mask(q[..., 0, 0])
    assert mask.dtype == F32
    ours, theirs = (
        functools.partial(fn, mask=mask) for fn in (layers.attention_fn, linen.dot_product_attention)
    )
    assert_accurate(backend, ours, q, k, v, reference=theirs)
    longer = jax.ShapeDtypeStruct((1, 1024, 1, 64), BF16)
    causal = functools.partial(layers.attention_fn, mask=linen.make_causal_mask(jnp.ones((1, 1024))))
    assert served(causal, longer, longer, longer) == {"attention": "mosaic"}


def test_nnx_decoding_equals_flax(backend):
    def decode(x, **more):
        module = built(
            lambda: nnx.MultiHeadAttention(1, 64, dtype=BF16, decode=True, rngs=nnx.Rngs(0), **more)
        )
        module.init_cache((1, 16, 64), BF16)
        return [module(token, is_causal=True) for token in x]

    ours = functools.partial(decode, attention_fn=layers.attention_fn)
    assert_same(ours, decode, normal(0, (2, 1, 1, 64), BF16), grad=False, backend=backend)


def test_linen_decoding_equals_flax():
    def decode(x, **more):
        module = linen.MultiHeadDotProductAttention(2, decode=True, **more)
        variables = parameters_of(module, x)

        def step(cache, token):
            out, cache = module.apply({**variables, **cache}, token[:, None], mutable="cache")
            return cache, out

        return lax.scan(step, {"cache": jax.tree.map(jnp.zeros_like, variables["cache"])}, x.swapaxes(0, 1))

    assert_same(functools.partial(decode, **OURS), decode, X, grad=False)


def test_attention_weights_are_sown():
    def sown(x, **more):
        first = linen.MultiHeadDotProductAttention(2, **more)
        second = built(lambda: nnx.MultiHeadAttention(2, 16, decode=False, rngs=nnx.Rngs(0), **more))
        _, kept = first.apply(
            parameters_of(first, x), x, mask=CAUSAL, sow_weights=True, mutable="intermediates"
        )
        _, state = nnx.capture(second, nnx.Intermediate)(x, is_causal=True, sow_weights=True)
        assert len(jax.tree.leaves((kept, state))) == 2
        return kept, state

    assert_same(functools.partial(sown, **OURS), sown, X, grad=False)


@pytest.mark.parametrize("batch", [(), (2, 3)], ids=str)
def test_any_batch_dimensions_with_a_bias(batch):
    q, k, v = (normal(i, (*batch, 8, 2, 4), F32) for i in range(3))
    bias, mask = (
        normal(3, (*batch[:1], *[1] * len(batch[1:]), 2, 8, 8), F32),
        np.tri(8).reshape(*[1] * len(batch), 1, 8, 8),
    )
    with_mask = lambda fn: functools.partial(fn, mask=mask)
    assert_same(with_mask(layers.attention_fn), with_mask(linen.dot_product_attention), q, k, v, bias)


@pytest.mark.parametrize("precision", [None, "highest"])
def test_padded_queries_give_zeros(precision):
    real = np.arange(8) < np.array([[5], [8]])
    q = X.reshape(2, 8, 2, 8)
    options = dict(mask=linen.make_attention_mask(real, real), precision=precision)
    theirs = lambda q: linen.dot_product_attention(q, q, q, **options) * real[..., None, None]
    assert_same(lambda q: layers.attention_fn(q, q, q, **options), theirs, q, grad=False)


class DoubledRoPE(nnx.RoPE):
    def __call__(self, x, input_positions=None):
        return 2 * super().__call__(x, input_positions)


def rescaled_rope(theta):
    rope = nnx.RoPE(theta, embedding_size=8, max_seq_len=16)
    rope.cached_sin[...] *= 0.5
    return rope


@pytest.mark.parametrize("cls", [nnx.RoPE, DoubledRoPE, rescaled_rope])
def test_rope_and_its_positions(cls):
    rope = cls(theta=100.0)
    make = lambda fn: nnx.MultiHeadAttention(
        2, 16, decode=False, attention_fn=functools.partial(fn, rope=rope), rngs=nnx.Rngs(0)
    )
    ours, theirs = (
        built(functools.partial(make, fn))
        for fn in (layers.attention_fn, nnx.dot_product_attention_with_rope)
    )
    positions = np.arange(8) * 3
    rotated = lambda x: rope(x.swapaxes(1, 2), positions).swapaxes(1, 2)
    by_hand = lambda x: theirs.out(
        nnx.dot_product_attention(rotated(theirs.query(x)), rotated(theirs.key(x)), theirs.value(x))
    )
    both = lambda x: (ours(x), ours(x, input_positions=positions[None]))
    assert_same(both, lambda x: (theirs(x), by_hand(x)), X, grad=False)


def test_attention_refuses_what_it_would_otherwise_drop():
    q = X.reshape(2, 8, 2, 8)
    with pytest.raises(ValueError, match="got no `rope`"):
        layers.attention_fn(q, q, q, input_positions=np.arange(8))
    with pytest.raises(ValueError, match="one query and a cache of 8"):
        layers.attention_fn(q[:, :1], q, q, mask=np.ones((2, 1, 1, 8)), is_causal=True)


# dot_general


@pytest.mark.parametrize(
    ("left", "right", "dimensions"),
    [
        ((2, 3, 4), (4, 5, 6), (((2,), (0,)), ((), ()))),
        ((2, 3, 4), (4, 5, 3), (((1, 2), (2, 0)), ((), ()))),
        ((3, 2, 4, 5), (4, 6, 2), (((2,), (0,)), ((1,), (2,)))),
        ((2, 4), (2, 4), (((1,), (1,)), ((0,), (0,)))),
        ((3,), (2, 4), (((), ()), ((), ()))),
        ((), (), (((), ()), ((), ()))),
    ],
    ids=["heads", "crossed", "batched", "rows", "outer", "scalars"],
)
def test_dot_general_takes_any_dimensions(left, right, dimensions):
    of = lambda fn: lambda a, b: fn(a, b, dimensions)
    assert_same(of(layers.dot_general), of(lax.dot_general), normal(0, left, F32), normal(1, right, F32))


def test_dot_general_on_the_kernel(backend):
    of = lambda fn: lambda a, b: fn(a, b, (((2, 3), (1, 2)), ((), ())), preferred_element_type=F32)
    args = normal(0, (2, 8, 2, 32), BF16), normal(1, (64, 2, 32), BF16)
    assert_accurate(
        backend,
        of(layers.dot_general),
        *args,
        reference=lambda a, b: jnp.einsum(
            "btnh,wnh->btw", a, b, preferred_element_type=jnp.promote_types(a.dtype, F32)
        ),
    )


def test_flax_attention_copies_nothing_around_its_kernels():
    module = linen.MultiHeadDotProductAttention(8, dtype=BF16, **OURS)
    x = jax.ShapeDtypeStruct((4, 1024, 1024), BF16)
    loss = lambda variables, x: module.apply(variables, x, mask=linen.make_causal_mask(x[..., 0])).sum()
    with ps.assume_device("h100"):
        calls = ps.explain(jax.grad(loss, (0, 1)), jax.eval_shape(module.init, KEY, x), x)
    assert {call.op for call in calls} == {"matmul", "attention", "attention_backward"}
    assert all((call.backend == "mosaic" or is_left_to_cublas(call)) and not call.copies for call in calls)


@pytest.mark.parametrize(
    ("dtypes", "options", "reason"),
    [
        ((jnp.int8, jnp.int8), {"preferred_element_type": jnp.int32}, "int8"),
        ((BF16, F32), {}, "bfloat16 by float32"),
        ((F32, F32), {"precision": ("highest", "default")}, "precision"),
        ((F32, F32), {"precision": lax.DotAlgorithmPreset.F32_F32_F32}, "precision"),
    ],
)
def test_dot_general_leaves_the_rest_to_xla(dtypes, options, reason):
    args = [(9 * X[i]).astype(dtype) for i, dtype in enumerate(dtypes)]
    of = lambda fn: lambda a, b: fn(a, b, (((1,), (1,)), ((), ())), **options)
    assert_same(of(layers.dot_general), of(lax.dot_general), *args, grad=False)
    assert reason in served(of(layers.dot_general), *args)["dot_general"]


def test_precision_reaches_the_product_and_its_gradients():
    dense = built(
        lambda: nnx.Linear(16, 16, precision="high", dot_general=layers.dot_general, rngs=nnx.Rngs(0))
    )
    calls = ps.explain(jax.grad(lambda dense, x: dense(x).sum(), (0, 1)), dense, X)
    assert [call.problem.options["precision"] for call in calls] == ["high"] * 3


# Norms

NORMS = {
    "plain": ({}, F32, None),
    "16-bit input": ({"epsilon": 0.1}, BF16, None),
    "16-bit output": ({"dtype": BF16, "use_scale": False}, F32, None),
    "two axes": ({"reduction_axes": (1, 2)}, F32, "last dimension"),
}


@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
@pytest.mark.parametrize(("fields", "dtype", "reason"), NORMS.values(), ids=NORMS)
def test_norms(name, fields, dtype, reason):
    x = X.astype(dtype)
    make = lambda space: lambda: getattr(space, name)(16, rngs=nnx.Rngs(0), **fields)
    for apply in (
        assert_nnx_replaces(make(layers), make(nnx), lambda module, x: module(x), x),
        assert_linen_replaces(getattr(layers.linen, name)(**fields), getattr(linen, name)(**fields), x),
    ):
        [(op, server)] = served(apply, x).items()
        assert reason in server if reason else op.endswith("_norm")


@pytest.mark.parametrize(("dtype", "stream"), [(BF16, BF16), (BF16, F32)])
def test_norms_of_a_sum(dtype, stream):
    first, second = layers.LayerNorm(16, dtype=dtype, rngs=nnx.Rngs(0)), layers.linen.RMSNorm(dtype=dtype)
    second = second.bind(parameters_of(second, X))
    ours = lambda x, y: [norm(x, residual=y) for norm in (first, second)]
    args = X.astype(dtype), X[::-1].astype(stream)
    assert_same(ours, lambda x, y: [(norm(x + y), x + y) for norm in (first, second)], *args)
    assert all(
        (call.problem.operands[1] is not None) == (dtype == stream) for call in ps.explain(ours, *args)
    )


def test_norm_masks_and_axis_names_go_to_flax():
    def norms(space, linen_space, x):
        masked = space.LayerNorm(16, rngs=nnx.Rngs(0))(x, mask=np.arange(16) < 9)
        across = linen_space.RMSNorm(use_scale=False, axis_name="batch").bind({})
        return masked, jax.vmap(across, axis_name="batch")(x)

    ours = functools.partial(norms, layers, layers.linen)
    assert_same(ours, functools.partial(norms, nnx, linen), X)
    found = served(ours, X)
    assert "mask" in found["LayerNorm"]
    assert "batch" in found["RMSNorm"]


# Embeddings and the gated MLP


@pytest.mark.parametrize(("rows", "dtype"), [(200, None), (200, BF16), (1, None)])
def test_embed_and_attend(rows, dtype):
    ids = np.int8([[0, 127, -1], [5, 5, -128]])
    call = lambda module: (module(ids), module.attend(X))
    make = lambda space: lambda: space.Embed(rows, 16, dtype=dtype, rngs=nnx.Rngs(0))
    theirs = lambda module: (module(np.int32(ids)), module.attend(X))
    found = served(
        assert_nnx_replaces(
            make(layers), make(nnx), lambda m: (call if isinstance(m, layers.Embed) else theirs)(m)
        )
    )
    assert ("embedding" if rows > 1 else "Embed") in found
    ours, flax = (space.Embed(rows, 16, dtype=dtype) for space in (layers.linen, linen))
    variables = parameters_of(flax, np.int32(ids))
    assert_same(lambda v: call(ours.bind(v)), lambda v: theirs(flax.bind(v)), variables)


def test_an_id_past_the_table_gives_nan_as_in_flax():
    assert np.isnan(
        layers.Embed(4, 8, embedding_init=nnx.initializers.ones, rngs=nnx.Rngs(0))(np.int32([4, -5]))
    ).all()


class ThreeDenses(linen.Module):
    use_bias: bool

    @linen.compact
    def __call__(self, x, residual):
        dense = lambda name, width: linen.Dense(width, self.use_bias, name=name)
        return (
            dense("down_proj", 16)(linen.gelu(dense("gate_proj", 24)(x)) * dense("up_proj", 24)(x)) + residual
        )


@pytest.mark.parametrize("use_bias", [False, True])
def test_gated_mlp_loads_three_dense_layers(use_bias):
    theirs = ThreeDenses(use_bias)
    apply = assert_linen_replaces(
        layers.linen.GatedMLP(24, linen.gelu, use_bias), theirs, X, residual=X[::-1]
    )
    assert ("gated_linear_unit" in served(apply, X)) != use_bias

    def ours(parameters, x):
        mlp = built(
            lambda: layers.GatedMLP(16, 24, activation=linen.gelu, use_bias=use_bias, rngs=nnx.Rngs(0))
        )
        nnx.update(mlp, parameters)
        return mlp(x, residual=x)

    parameters = parameters_of(theirs, X, X)["params"]
    assert_same(ours, lambda parameters, x: theirs.apply({"params": parameters}, x, x), parameters, X)


def test_linen_checkpoints_keep_their_automatic_names():
    def shapes(space):
        class Model(linen.Module):
            @linen.compact
            def __call__(self, ids):
                return space.RMSNorm()(space.LayerNorm()(space.Embed(8, 16)(ids)))

        return jax.eval_shape(Model().init, KEY, np.int32([1]))

    assert shapes(layers.linen) == shapes(linen)
