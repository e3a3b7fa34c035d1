"""Every op under scan, remat, donation and export."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_spec as ps
from harness import compiler, run
from harness.arrays import assert_close, normal, shaped
from harness.meshes import make_mesh
from harness.op_calls import CALLS, TOLERANCE, expected, with_gradients
from pallas_spec import kernels
from pallas_spec.kernels import flash, losses, rows

pytestmark = pytest.mark.usefixtures("exact_products")

NAMES = (*flash.RESIDUAL_NAMES, *rows.RESIDUAL_NAMES, *losses.RESIDUAL_NAMES)
KEEP_NAMED = jax.checkpoint_policies.save_only_these_names(*NAMES)

every_op = pytest.mark.parametrize("name", CALLS)


@pytest.fixture(autouse=True)
def on_the_kernel_path():
    """With no GPU, each call still takes the path of a kernel, which ends in the op's reference."""
    if jax.default_backend() == "gpu":
        yield
        return
    with ps.assume_device("h100"):
        yield


def scanned(fn):
    """`fn` as the last of two steps. The first takes the arguments at half their size."""

    def loop(*args):
        floating = lambda x: jnp.issubdtype(x.dtype, jnp.floating)
        stacks = [jnp.stack([x / 2 if floating(x) else x, x]) for x in args]
        return jax.tree.map(lambda x: x[1], lax.scan(lambda _, args: (None, fn(*args)), None, stacks)[1])

    return loop


@every_op
def test_scan_of_remat_with_donation(name):
    fn, args = CALLS[name]
    step = with_gradients(scanned(jax.checkpoint(fn, policy=KEEP_NAMED)))
    floats = [i for i, x in enumerate(args) if jnp.issubdtype(x.dtype, jnp.floating)]
    got = jax.jit(step, donate_argnums=floats)(*jax.device_put(args, may_alias=False))
    assert_close(got, expected(name), TOLERANCE)


def test_kernels_run_on_stacked_weights_in_a_scan(backend):
    x, (_, w, _) = CALLS["matmul"].args[0][0], CALLS["matmul"].args
    stacked = np.stack(np.split(w, 2, axis=1))

    def network(product, x, stacked):
        layer = lambda x, i: (product(x, stacked, i), None)
        return lax.scan(layer, x, jnp.arange(2))[0]

    ours = lambda *args: network(lambda x, w, i: kernels.matmul(x, ps.view(w)[i]), *args)
    plain = lambda *args: network(lambda x, w, i: x @ w[i], *args)
    got = run(backend, with_gradients(ours), x, stacked)
    assert_close(got, jax.jit(with_gradients(plain))(x, stacked), TOLERANCE)


@pytest.mark.parametrize(
    "name", ["attention", "rms_norm", "softmax", "cross_entropy", "linear_cross_entropy"]
)
def test_named_residuals_spare_the_second_forward_pass(name):
    fn, args = CALLS[name]
    if name == "softmax":  # In float16 it saves its input.
        args = [x.astype(jnp.bfloat16) for x in args]

    def launches(fn):
        counts = collections.Counter()
        for call in ps.explain(with_gradients(fn), *args):
            counts[call.op] += call.count
        return counts

    assert launches(jax.checkpoint(fn, policy=KEEP_NAMED)) == launches(fn) < launches(jax.checkpoint(fn))


POLICIES = jax.checkpoint_policies


def _mlp(matmul, gated, x, w):
    """A fused activation, a gate, a batched product, and a product of constants, which has no gradient."""
    x = gated(matmul(x, w, jnp.tanh), w, w.T)
    scores = jax.vmap(lambda x: matmul(x, x.T, None))(x)
    return jnp.sin(matmul(scores, x, None) * matmul(lax.stop_gradient(x), lax.stop_gradient(w), None))


OUR_MLP = functools.partial(
    _mlp, lambda a, b, activation: kernels.matmul(a, b, activation=activation), kernels.gated_linear_unit
)
PLAIN_MLP = functools.partial(
    _mlp,
    lambda a, b, activation: activation(a @ b) if activation else a @ b,
    lambda x, w_gate, w_up: jax.nn.silu(x @ w_gate) * (x @ w_up),
)


def repeated_products(fn, policy, *args):
    """How many more products the compiled gradient has under `jax.checkpoint` than without."""

    def count(fn):
        step = jax.value_and_grad(lambda *args: fn(*args).astype(jnp.float32).sum(), (0, 1))
        lowered = jax.jit(step).lower(*args)  # For the CPU, where a kernel is its reference.
        return lowered.compile().as_text().count(" dot(")

    return count(jax.checkpoint(fn, policy=policy)) - count(fn)


@pytest.mark.host
@pytest.mark.parametrize(
    ("policy", "repeated"),
    [
        (POLICIES.nothing_saveable, 6),
        (POLICIES.dots_saveable, 0),
        (POLICIES.dots_with_no_batch_dims_saveable, 2),
    ],
    ids=["nothing", "dots", "no batch"],
)
def test_policies_treat_our_products_as_jaxs(policy, repeated):
    args = shaped(2, 64, 64), shaped(64, 64)
    with ps.assume_device("a100"):
        assert [repeated_products(fn, policy, *args) for fn in (OUR_MLP, PLAIN_MLP)] == [repeated] * 2


def _linear(x, w):
    from flax import linen  # The lowering tests of this file also run without Flax.

    from pallas_spec.kernels import layers

    dense = linen.Dense(w.shape[1], use_bias=False, dot_general=layers.dot_general)
    return dense.apply({"params": {"kernel": w}}, x)


@pytest.mark.parametrize("name", ["matmul", "gated_linear_unit", "gated_mlp", "layer"])
def test_saved_products_spare_a_kernels_second_forward_pass(name):
    fn, args = (_linear, CALLS["matmul"].args[:2]) if name == "layer" else CALLS[name]
    used = lambda *args: jnp.sin(fn(*args))

    def launches(fn):
        with ps.backend("mosaic"):
            return sum(call.count for call in ps.explain(with_gradients(fn), *args))

    offloaded = POLICIES.offload_dot_with_no_batch_dims("device", "pinned_host")
    saved = {launches(jax.checkpoint(used, policy=policy)) for policy in (POLICIES.dots_saveable, offloaded)}
    assert saved == {launches(used)} == {launches(jax.checkpoint(used)) - (3 if name == "gated_mlp" else 1)}


@pytest.mark.parametrize(("names", "repeated"), [(["norm_sum"], ["rms_norm"]), ([], ["matmul", "rms_norm"])])
def test_a_norm_is_recomputed_from_its_saved_sum(names, repeated):
    (x, stream, scale), w = CALLS["rms_norm"].args, CALLS["matmul"].args[1][:, :128]
    block = lambda x, stream, scale: jnp.sin(
        kernels.rms_norm(kernels.matmul(x, w), scale, residual=stream)[0]
    )
    steps = [
        with_gradients(fn)
        for fn in (block, jax.checkpoint(block, policy=POLICIES.save_only_these_names(*names)))
    ]
    once, again = (
        collections.Counter(c.op for c in ps.explain(step, x, stream, scale) for _ in range(c.count))
        for step in steps
    )
    assert sorted((again - once).elements()) == repeated
    assert_close(*(jax.jit(step)(x, stream, scale) for step in steps), TOLERANCE)


@pytest.mark.parametrize("ragged_dot", [kernels.ragged_dot, lax.ragged_dot], ids=["ours", "jax"])
def test_a_policy_is_asked_about_a_ragged_product_as_about_jaxs(ragged_dot):
    lhs, rhs, sizes = CALLS["ragged_dot"].args
    policy = lambda primitive, *_, **__: primitive.name == "ragged_dot_general"

    def is_saved(policy):
        fn = jax.checkpoint(lambda lhs: jnp.sin(ragged_dot(lhs, rhs[..., :8], sizes)), policy=policy)
        pullback = jax.eval_shape(lambda lhs: jax.vjp(fn, lhs)[1], lhs)
        return (len(lhs), 8) in [x.shape for x in jax.tree.leaves(pullback)]

    assert is_saved(policy) and not is_saved(POLICIES.dots_saveable)


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_saved_products_in_a_scan_on_a_mesh_give_the_same_gradients(axis_type):
    (fn, args), mesh = CALLS["matmul"], make_mesh(axis_type)
    step = with_gradients(scanned(jax.checkpoint(fn, policy=POLICIES.dots_saveable)))
    with jax.set_mesh(mesh):
        specs = P("data"), P(None, "model"), P("model")
        got = jax.jit(step)(*jax.device_put(args, tuple(NamedSharding(mesh, spec) for spec in specs)))
    assert_close(got, expected("matmul"), TOLERANCE)


@pytest.mark.compiling
@pytest.mark.parametrize(("name", "donated"), [("append_pages", (0, 1)), ("scatter", (0,))])
def test_donated_arrays_are_updated_in_place_on_a_gpu(name, donated):
    fn, args = CALLS[name]
    large = [jax.ShapeDtypeStruct((2**17, *x.shape[1:]), x.dtype) for x in args[: len(donated)]]
    with ps.backend("mosaic"):
        executable = compiler.compile_for(fn, *large, *args[len(donated) :], donate=donated)
    memory, size = executable.memory_analysis(), sum(x.size * x.dtype.itemsize for x in large)
    assert "mosaic_gpu" in executable.as_text()
    assert memory.alias_size_in_bytes == size
    assert memory.temp_size_in_bytes < size / 16


def _accumulated(total, x, w):
    return kernels.matmul(x, w, residual=total, out_dtype=jnp.float32)


def _bias_gradient(bias, q):
    return jax.grad(lambda bias: kernels.attention(q, q, q, bias).astype(jnp.float32).sum())(bias)


IN_PLACE = {
    "append_pages": CALLS["append_pages"],
    "scatter": CALLS["scatter"],
    "matmul": (_accumulated, (normal(0, (64, 64)), *normal(1, (2, 64, 64), "e"))),
    "attention": (_bias_gradient, (normal(0, (1, 1, 128, 128)), normal(1, (2, 128, 1, 64), "e"))),
}


def in_a_scan_and_on_a_slice(fn):
    stacked = lambda x: lax.optimization_barrier(jnp.stack([-x, x]))
    return lambda x, *rest: (scanned(fn)(x, *rest), fn(stacked(x)[1], *rest))


@pytest.mark.compiling
@pytest.mark.parametrize("name", IN_PLACE)
def test_xla_gives_a_kernel_no_slice_to_update_in_place(name):
    """It would write to another buffer than it reads, which then holds only what the kernel changed."""
    fn, args = IN_PLACE[name]
    with ps.backend("mosaic"):
        module = compiler.compile_for(in_a_scan_and_on_a_slice(fn), *args).as_text()
    calls = list(re.finditer(r"custom-call\((.*?)\).*output_to_operand_aliasing=.*?: \((\d+),", module))
    assert calls
    for call in calls:
        computation = module[module.rindex("\n\n", 0, call.start()) : module.index("\n}", call.end())]
        if computation.lstrip().startswith("%dynamic-slice-fusion"):
            operand = re.findall(r"%[\w.-]+", call[1])[int(call[2])]
            assert re.search(rf"{re.escape(operand)} = \S+ parameter", computation)
            assert "dynamic-update-slice(" not in computation


@pytest.mark.gpus(1)
@pytest.mark.parametrize("name", IN_PLACE)
def test_an_update_in_a_scan_or_of_a_slice_keeps_the_rest(name):
    fn, args = IN_PLACE[name]
    assert_close(run("mosaic", in_a_scan_and_on_a_slice(fn), *args), [run("xla", fn, *args)] * 2, TOLERANCE)


@pytest.mark.lowering
@pytest.mark.parametrize("name", ["matmul", "attention", "rms_norm", "embedding"])
def test_kernels_lower_under_strict_promotion(name):
    fn, args = CALLS[name]
    with jax.numpy_dtype_promotion("strict"), ps.backend("mosaic"):
        assert "mosaic_gpu" in compiler.lower(with_gradients(fn), *args).as_text()


@pytest.mark.lowering
@every_op
def test_export_for_cuda_holds_the_kernels(name):
    fn, args = CALLS[name]
    is_small_copy = name in ("append_pages", "embedding", "gather", "scatter")  # XLA takes those by default.
    with ps.assume_device("h100"), ps.backend("mosaic" if is_small_copy else "auto"):
        exported = export.export(jax.jit(with_gradients(fn)), platforms=["cuda"])(*args)
    assert "mosaic_gpu" in exported.mlir_module()
    assert [x.shape for x in exported.out_avals] == [
        x.shape for x in jax.tree.leaves(jax.eval_shape(with_gradients(fn), *args))
    ]


@every_op
def test_export_for_several_platforms_uses_xla(name):
    fn, args = CALLS[name]
    exported = export.export(jax.jit(with_gradients(fn)), platforms=["cpu", "cuda", "tpu"])(*args)
    assert "mosaic_gpu" not in exported.mlir_module()
    if name in ("matmul", "attention"):
        assert_close(exported.call(*args), expected(name), TOLERANCE)


@every_op
def test_export_with_a_symbolic_batch_uses_xla(name):
    fn, args = CALLS[name]
    (batch,), size = export.symbolic_shape("batch"), 32 if name == "ragged_dot" else 4
    specs = [jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype) if len(x) == size else x for x in args]
    exported = export.export(jax.jit(with_gradients(fn)))(*specs)
    assert "mosaic_gpu" not in exported.mlir_module()
    assert_close(exported.call(*args), expected(name), TOLERANCE)


def test_export_under_explicit_sharding():
    (fn, args), mesh = CALLS["layer_norm"], make_mesh(AxisType.Explicit)
    with jax.set_mesh(mesh):
        placed = jax.device_put(args, tuple(NamedSharding(mesh, spec) for spec in (P("data"), P(), P())))
        step = jax.jit(with_gradients(fn))
        assert "mosaic_gpu" in export.export(step, platforms=["cuda"])(*placed).mlir_module()
        got = jax.jit(export.export(step, platforms=["cpu"])(*placed).call)(*placed)
    assert_close(got, expected("layer_norm"), TOLERANCE)


@pytest.mark.parametrize("mapped", [False, True])
def test_calls_of_one_shape_that_want_different_gradients(mapped):
    """They share one trace. Under vmap, `ragged_dot` is mapped and not folded."""
    x, w, sizes = np.ones((2, 4, 4), np.float32), np.ones((1, 4, 4), np.float32), np.int32([4])
    ragged = jax.vmap(lambda x, w: kernels.ragged_dot(x, w, sizes), (0, None))

    def gradients(product):
        return jax.jit(jax.grad(lambda a, b: (product(a, w) + product(x, b)).sum(), (0, 1)))(x, w)

    for got, want in zip(gradients(ragged if mapped else kernels.matmul), gradients(jnp.matmul)):
        np.testing.assert_array_equal(got, want)
