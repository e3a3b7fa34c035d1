import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_spec as ps
from harness import assert_accurate, explained
from harness.arrays import shaped
from harness.meshes import collectives, make_mesh
from harness.op_calls import with_gradients
from harness.products import F32, assert_lean, check, dot, footprint, normal, two_sms
from pallas_spec.kernels import gated_linear_unit, gated_mlp
from pallas_spec.kernels.gemm import gated_ops as ops


def plain(x, w_gate, w_up, activation=jax.nn.silu):
    return (activation(dot(x, w_gate)) * dot(x, w_up)).astype(x.dtype)


def operands(*rows, k, n):
    return normal(0, (*rows, k)), normal(1, (k, n), scale=k**-0.5), normal(2, (k, n), scale=k**-0.5)


def test_wide_unit_saves_gate_and_up(monkeypatch):
    k = 192  # No other test has this width, so no trace is shared.
    monkeypatch.setattr(ops, "RECOMPUTED_WIDTH", k - 1)
    fn = functools.partial(gated_linear_unit, activation=jax.nn.gelu)
    with two_sms():
        check(
            "mosaic",
            fn,
            functools.partial(plain, activation=jax.nn.gelu),
            *operands(2, 8, k=k, n=64),
            grad=(2,),
        )
    check("auto", gated_linear_unit, plain, *operands(2, 8, k=k, n=64), grad=(0, 1, 2))


@pytest.mark.parametrize(
    "device, k, products",
    [("h100", ops.RECOMPUTED_WIDTH, 0), ("h100", ops.RECOMPUTED_WIDTH + 64, 2), ("a100", 64, 2)],
)
def test_narrow_unit_saves_only_its_operands_where_a_kernel_recomputes(device, k, products):
    args = shaped(4096, k), shaped(k, 2048), shaped(k, 2048)
    with ps.assume_device(device):
        pullback = jax.eval_shape(lambda *args: jax.vjp(gated_linear_unit, *args)[1], *args)
    assert sum(x.size > args[0].size for x in jax.tree.leaves(pullback)) == products


@pytest.mark.compiling
def test_xlas_form_is_as_lean_as_plain_jax():
    obvious = lambda x, w_gate, w_up: jax.nn.silu(x @ w_gate) * (x @ w_up)
    assert_lean(["auto", "xla"], gated_linear_unit, obvious, shaped(4, 4096, 576), *[shaped(576, 1536)] * 2)


@pytest.mark.parametrize(
    "shape, split",
    [
        ((512, 2, 1024), lambda w: (w[:, 0], w[:, 1])),
        ((2048, 512), lambda w: (w[:1024].T, w[1024:].T)),
    ],
)
def test_weights_may_be_views_of_one_array(shape, split):
    fn = lambda x, w: gated_linear_unit(x, *split(ps.view(w)))
    check(
        "auto",
        fn,
        lambda x, w: plain(x, *split(w)),
        normal(0, (8, 512)),
        normal(1, shape, scale=0.05),
        grad=(0, 1),
    )
    step = jax.grad(lambda x, w: fn(x, w).astype(F32).sum(), (0, 1))
    calls = explained(step, shaped(1024, 512), shaped(*shape))
    assert {c.backend for c in calls if c.op != "matmul"} == {"mosaic"} and not any(c.copies for c in calls)


def test_weights_of_different_orientation():
    x, w_gate, w_up = operands(8, k=64, n=64)
    fn = lambda x, w_gate, w_up: gated_linear_unit(x, w_gate, ps.view(w_up).T)
    check("mosaic", fn, lambda x, w_gate, w_up: plain(x, w_gate, w_up.T), x, w_gate, w_up, grad=(0,))


def test_vmap_of_grad_gives_each_example_its_own_weight_gradient(backend):
    per_example = lambda unit: jax.vmap(jax.grad(lambda *xs: unit(*xs).astype(F32).sum(), 1), (0, None, None))
    got = assert_accurate(
        backend, per_example(gated_linear_unit), *operands(2, 8, k=64, n=64), reference=per_example(plain)
    )
    assert got.shape == (2, 64, 64)


def test_batched_weights_and_empty_rows():
    x, weights = normal(0, (8, 16)), (normal(1, (3, 16, 8)), normal(2, (3, 16, 8)))
    check("auto", gated_linear_unit, plain, x, *weights, grad=(0, 1, 2))
    check("mosaic", gated_linear_unit, plain, x[:0], *weights, grad=(0, 1, 2))


def test_activation_with_a_learned_parameter():
    swish = lambda beta: lambda z: z * jax.nn.sigmoid(beta * z)
    fn = lambda x, w_gate, w_up, beta: gated_linear_unit(x, w_gate, w_up, activation=swish(beta))
    reference = lambda x, w_gate, w_up, beta: swish(beta)(x @ w_gate) * (x @ w_up)
    args = *operands(16, k=32, n=16), jnp.bfloat16(1.5)
    check("auto", fn, reference, *args, grad=(0, 1, 2, 3))
    assert any("traced value" in note for call in explained(fn, *args) for note in call.notes)


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_sharded_rows_and_columns_need_no_gather(axis_type):
    mesh = make_mesh(axis_type)
    specs = P("data"), P(None, "model"), P(None, "model")
    args = operands(4, 8, k=64, n=128)
    placed = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(args, specs)]
    step = lambda unit: jax.grad(lambda *xs: unit(*xs).astype(F32).sum(), (0, 1, 2))
    with jax.set_mesh(mesh), ps.assume_device("h100"):
        compiled = jax.jit(step(gated_linear_unit)).lower(*placed).compile()
    assert set(collectives(compiled)) == {"all-reduce"}
    got = jax.device_get(compiled(*placed))
    assert_accurate("xla", lambda *_: got, *args, reference=step(plain))


def test_weights_must_match():
    with pytest.raises(ValueError, match=r"one shape, but got \(64, 64\) and \(64, 32\)"):
        jax.eval_shape(gated_linear_unit, shaped(8, 64), shaped(64, 64), shaped(64, 32))


def plain_mlp(x, w_gate, w_up, w_down, activation=jax.nn.silu):
    return dot(plain(x, w_gate, w_up, activation), w_down).astype(x.dtype)


def mlp_operands(*rows, k, n):
    return *operands(*rows, k=k, n=n), normal(3, (n, 24), scale=n**-0.5)


@pytest.mark.parametrize(
    "device, k, wanted, saved, backward",
    [
        ("h100", 2048, (0, 1, 2, 3), 2, "gated_mlp_backward"),
        ("h100", 2048, (0,), 2, "gated_mlp_backward"),
        ("h100", 2048, (3,), 1, None),
        ("h100", 576, (0, 1, 2, 3), 1, "gated_linear_unit_backward"),
        ("a100", 576, (0, 1, 2, 3), 2, "gated_mlp_backward"),
    ],
)
def test_what_the_mlp_saves(device, k, wanted, saved, backward):
    args = shaped(16384, k), shaped(k, 4096), shaped(k, 4096), shaped(4096, k)

    def vjp(*args):
        return jax.vjp(lambda xs: gated_mlp(*map(xs.get, range(4), args)), {i: args[i] for i in wanted})

    with ps.assume_device(device):
        pullback = jax.eval_shape(lambda *args: vjp(*args)[1], *args)
        calls = ps.explain(lambda *args: vjp(*args)[1](args[0]), *args)
        forward = ps.explain(gated_mlp, *args)
    assert sum(x.size == 16384 * 4096 for x in jax.tree.leaves(pullback)) == saved
    assert [call.op for call in calls if call.op.endswith("backward")] == [backward] * bool(backward)
    assert [call.op for call in forward] == ["gated_linear_unit", "matmul"] and "slopes" not in forward[0].key


@pytest.mark.compiling
def test_a_wide_mlp_leaves_no_pass_to_xla():
    args = shaped(16384, 1024), shaped(1024, 4096), shaped(1024, 4096), shaped(4096, 1024)
    assert "xla" not in footprint(with_gradients(gated_mlp), *args, device="h100").launches


def test_mlp_with_a_frozen_and_transposed_w_down():
    x, w_gate, w_up, w_down = mlp_operands(8, k=64, n=64)
    fn = lambda x, w: gated_mlp(x, w_gate, w_up, ps.view(w).T, activation=jax.nn.gelu)
    reference = lambda x, w: plain_mlp(x, *(y.astype(x.dtype) for y in (w_gate, w_up)), w.T, jax.nn.gelu)
    for grad in ((0,), (1,), (0, 1)):
        check("auto", fn, reference, x, w_down.T, grad=grad)


def test_mlp_of_batched_weights_and_with_an_activation_that_is_not_fused():
    x, weights = (
        normal(0, (8, 16)),
        [normal(i, (3, *s), scale=0.3) for i, s in enumerate([(16, 8)] * 2 + [(8, 5)])],
    )
    check("auto", gated_mlp, plain_mlp, x, *weights, grad=(0, 1, 2, 3))
    ours, theirs = (functools.partial(fn, activation=jax.nn.softmax) for fn in (gated_mlp, plain_mlp))
    check("auto", ours, theirs, x, *weights, grad=(0, 1, 2, 3))


def test_grad_of_vmap_of_the_mlp_holds_one_weight_gradient():
    args = shaped(8, 256, 1024), shaped(1024, 512), shaped(1024, 512), shaped(512, 1024)
    mapped = jax.vmap(gated_mlp, (0, None, None, None))
    keys = [[call.key for call in explained(with_gradients(fn), *args)] for fn in (mapped, gated_mlp)]
    assert keys[0] == keys[1]


def test_w_down_must_match():
    with pytest.raises(ValueError, match=r"but got \(64, 32\) and \(64, 32\). For a weight stored"):
        jax.eval_shape(gated_mlp, shaped(8, 64), *[shaped(64, 32)] * 3)
