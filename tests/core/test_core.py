"""What every op gets from the core: gradients, vmap, remat, backend choice, configs and explain."""

import dataclasses
import json
import pkgutil
import subprocess
import sys
import tomllib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_spec as ps
from checkout import ROOT
from harness import compiler
from harness.toy_op import scale
from pallas_spec import kernels
from pallas_spec.cache_key import tag
from pallas_spec.device import DEVICES, identify, local_gpu
from pallas_spec.store import Entry, Store

pytestmark = pytest.mark.host
X, W = jnp.arange(120.0).reshape(3, 5, 8) / 50, jnp.arange(8.0)
plain = lambda x, w: x * w
loss = lambda f: lambda x, w: jnp.sin(f(x, w)).sum()
grads = lambda f: jax.grad(loss(f), (0, 1))

TRANSFORMS = {
    "eager": lambda f: f(X, W),
    "grad": lambda f: grads(f)(X, W),
    "vmap of grad": lambda f: jax.vmap(grads(f), (0, None))(X, W),
    "grad of vmap": lambda f: grads(jax.vmap(f, (0, None)))(X, W),
    "nested vmap": lambda f: jax.vmap(jax.vmap(grads(f), (0, None)), (1, None))(X, W),
    "vmap over weights": lambda f: jax.vmap(grads(f), (None, 0))(X, X[0]),
    "empty vmap": lambda f: jax.vmap(grads(f), (0, None))(X[:0], W),
    "remat": lambda f: jax.jit(grads(jax.checkpoint(f)))(X, W),
    "scan": lambda f: grads(lambda x, ws: jax.lax.scan(lambda x, w: (f(x, w), None), x, ws)[0])(X, X[0]),
    "no rows": lambda f: grads(f)(X[:0], W),
}


def assert_close(got, want):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5, strict=True), got, want)


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("chosen", ["auto", "mosaic", "xla"])
def test_transforms(name, chosen):
    with ps.backend(chosen):
        assert_close(TRANSFORMS[name](scale), TRANSFORMS[name](plain))


def test_gradients_reach_the_base_of_a_view(backend):
    ours = lambda x, ws, i: loss(scale)(ps.view(x).transpose(1, 0, 2)[1:], ps.view(ws)[i])
    theirs = lambda x, ws, i: loss(plain)(x.transpose(1, 0, 2)[1:], ws[i])
    mapped = lambda f: jax.vmap(jax.grad(f, (0, 1)), (None, None, 0))(X, X[0], jnp.array([3, 0]))
    with ps.backend(backend):
        assert_close(mapped(ours), mapped(theirs))
        assert jnp.isnan(ours(X, X[0], jnp.int32(5)))


def test_vmap_is_one_launch_over_more_rows():
    with ps.backend("mosaic"):
        [call] = ps.explain(jax.vmap(scale, (0, None)), X, W)
    assert (call.count, call.problem.operands[0].shape) == (1, (15, 8))


def test_grad_of_vmap_holds_no_weight_gradient_for_each_example():
    with ps.assume_device("h100"):
        calls = ps.explain(grads(jax.vmap(jax.vmap(scale, (0, None)), (0, None))), X, W)
    assert [(c.backend, c.count, c.problem.operands[0].shape) for c in calls] == [("mosaic", 1, (15, 8))] * 2


def test_small_examples_that_cannot_fold_go_to_xla():
    with ps.assume_device("h100"):
        forward, backward = ps.explain(jax.vmap(grads(scale), (0, None)), X, W)
    assert (forward.backend, backward.backend) == ("mosaic", "xla")
    assert "for each example" in backward.reason


@pytest.mark.parametrize(
    "derive",
    [
        lambda f: jax.jvp(f, (X, W), (X, W))[1],
        lambda f: jax.jit(lambda x: jax.jvp(f, (x, W), (x, W))[1])(X),
        lambda f: jax.grad(lambda w: grads(f)(X, w)[1].sum())(W),
    ],
)
def test_other_derivatives_need_xla_and_say_so(derive):
    with pytest.raises(TypeError, match=r'ps.backend\("xla"\)'):
        derive(scale)
    with ps.backend("xla"):
        assert_close(derive(scale), derive(plain))


def test_explain_counts_forward_and_backward_calls_in_a_scan():
    with ps.assume_device("h100"):
        calls = ps.explain(lambda: TRANSFORMS["scan"](scale))
    assert [(c.op, c.count, c.backend, c.source) for c in calls] == [
        ("scale", 5, "mosaic", "first seed"),
        ("scale_backward", 5, "mosaic", "first seed"),
    ]
    assert "block=128 stages=2" in str(calls)


def bf16(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def test_explain_leads_with_a_summary_for_a_model(tmp_path):
    def model(x, w):
        copied = scale(ps.view(x).transpose(1, 0, 2), w)
        return copied, scale(x[0], w), scale(x[0], w), scale(x[0, :1], w), scale(x[0, :0], w)

    with ps.assume_device("h100"), ps.use_store(stored(tmp_path / "store.json", KEY, block=64, stages=4)):
        calls, few = ps.explain(model, X, W), ps.explain(scale, X, W)
    summary = "Calls: 5. Tuned: 1. Operands copied: 1.\n    mosaic: 4 scale\n    xla: 1 scale"
    assert calls.summary() == summary and str(calls).startswith(f"{summary}\n\n1 x scale v1")
    assert str(few).startswith("1 x scale v1")


@pytest.mark.parametrize(("queries", "kernel"), [(4096, "flash_sm90"), (1, "split_kv_sm90")])
def test_explain_names_the_kernel_and_never_denies_its_backend(queries, kernel):
    q, kv = bf16(1, queries, 8, 128), bf16(1, 4096, 8, 128)
    with ps.assume_device("h100"):
        [call] = ps.explain(kernels.attention, q, kv, kv)
    assert (call.backend, call.kernel) == ("mosaic", kernel)
    assert f"kernel: {kernel}" in str(call) and "mosaic (not " not in str(call)


def test_an_op_made_of_ops_is_composite_whatever_serves_its_parts():
    labels = jax.ShapeDtypeStruct((4096,), jnp.int32)
    with ps.assume_device("a100"):
        calls = ps.explain(kernels.linear_cross_entropy, bf16(4096, 1024), bf16(1024, 32768), labels)
    backends = {call.op: call.backend for call in calls}
    assert (backends["linear_cross_entropy"], backends["matmul"]) == ("composite", "xla")


def tuning_keys(fn, *args, **options):
    with ps.assume_device("h100"):
        return [call.problem.tuning_key for call in ps.explain(fn, *args, **options)]


@pytest.mark.parametrize(
    ("op", "option", "shapes"),
    [
        ("rms_norm", "eps", [(8, 256), (256,)]),
        ("layer_norm", "eps", [(8, 256), (256,), (256,)]),
        ("attention", "scale", [(1, 128, 2, 64)] * 3),
        ("attention", "soft_cap", [(1, 128, 2, 64)] * 3),
    ],
)
def test_a_value_that_does_not_affect_speed_is_not_in_the_tuning_key(op, option, shapes):
    def keys(**options):
        loss = lambda *args: getattr(kernels, op)(*args, **options).sum()
        return tuning_keys(jax.grad(loss), *(bf16(*shape) for shape in shapes))

    assert keys(**{option: 0.5}) == keys(**{option: 0.25}) != []
    assert (keys(**{option: 0.5}) == keys()) == (option != "soft_cap")  # Having a cap at all does.


def test_a_new_operand_or_option_changes_no_tuning_key_while_it_is_absent():
    old = dataclasses.replace(scale, axes="x: rows width, w: width -> rows width")
    new = dataclasses.replace(
        scale,
        axes="x: rows width, bias: width, w: width -> rows width",
        reference=lambda x, bias, w, activation, exact: x * w,
        kernels=(),
    )
    keys = lambda bias: tuning_keys(new, X[0], bias, W, activation=None, exact=False)
    assert keys(None) == tuning_keys(old, X[0], W) == ["scale v1 | h100 | x=float32[8,8] w=float32[8]"]
    assert keys(W) != keys(None)


def test_explain_reports_copies():
    [call] = ps.explain(lambda x, w: scale(ps.view(x).transpose(1, 0, 2), w), X, W)
    assert call.copies == ("copy of float32[5, 3, 8], because its strides do not merge into shape [15, 8]",)


def test_auto_follows_the_platform_that_is_lowered_for():
    fn = lambda x, w: scale(x, w)
    assert "optimization_barrier" in compiler.lower(fn, X, W).as_text()
    with ps.assume_device("h100"):
        assert (
            "optimization_barrier" not in jax.jit(fn).trace(X, W).lower(lowering_platforms=("cpu",)).as_text()
        )


def test_symbolic_shapes_use_xla():
    with ps.assume_device("h100"):
        x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 8"), X.dtype)
        exported = jax.export.export(jax.jit(grads(scale)))(x, W)
    assert_close(exported.call(X, W), grads(plain)(X, W))


def test_a_forced_backend_without_a_kernel_raises():
    with ps.backend("triton"), pytest.raises(ValueError, match="no kernel"):
        scale(X, W)
    with pytest.raises(ValueError, match="auto, mosaic, triton, cudnn, xla"):
        ps.backend("cuda")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"block": 100}, r"block is one of \(64, 128, 256\)"),
        ({"blok": 64}, "its fields are block, stages"),
        ({"block": 256, "stages": 4}, "too much shared memory"),
    ],
)
def test_bad_configs_are_refused_on_any_machine(config, words):
    with pytest.raises(ValueError, match=words):
        scale(X, W, config=config)


def chosen(store, rows=15, **options):
    with ps.assume_device("h100"), ps.use_store(store):
        [call] = ps.explain(lambda x, w: scale(x, w, **options), jnp.ones((rows, 8)), W)
    return call


def stored(path, key, backend="mosaic", **config):
    path.write_text(Store(path, {key: Entry(backend, ps.Config(config))}).text())
    return path


KEY = "scale v1 | h100 | x0=float32[16,8] x1=float32[8]"


def test_lookup_order(tmp_path):
    path = stored(tmp_path / "store.json", KEY, block=64, stages=4)
    summary = lambda call: (dict(call.config), call.source)
    assert summary(chosen(path, config={"block": 256})) == ({"block": 256, "stages": 2}, "config=")
    assert summary(chosen(path)) == summary(chosen(path, rows=9)) == ({"block": 64, "stages": 4}, str(path))
    assert summary(chosen(path, rows=40)) == ({"block": 64, "stages": 4}, f"nearest entry in {path}")
    assert summary(chosen(path, rows=4096)) == ({"block": 128, "stages": 2}, "first seed")
    assert chosen(stored(path, KEY, "xla")).backend == "xla"


@pytest.mark.parametrize(
    ("key", "backend", "block"),
    [
        (KEY.replace("h100", "a100"), "mosaic", 64),
        (KEY.replace("v1", "v2"), "mosaic", 64),
        (KEY, "triton", 64),
        (KEY, "mosaic", 256),
    ],
)
def test_foreign_or_illegal_entries_are_not_used(tmp_path, key, backend, block):
    assert chosen(stored(tmp_path / "store.json", key, backend, block=block, stages=4)).source == "first seed"


@pytest.mark.parametrize(
    "text", ['{"pallas_spec_store": 1, "entr', "[]", json.dumps({"pallas_spec_store": 99})]
)
def test_an_unreadable_store_is_named_and_calls_go_on(tmp_path, text):
    path = tmp_path / "broken.json"
    path.write_text(text)
    with pytest.warns(UserWarning, match=r"broken\.json"), ps.use_store(path), ps.backend("mosaic"):
        assert_close(scale(X, W), X * W)


def test_tags_tell_apart_what_equality_does_not():
    assert len({tag(v) for v in [(2,), (2.0,), 0.0, -0.0, True, 1, float("nan"), float("nan")]}) == 7


def test_gpus_are_identified_by_model_and_size():
    assert identify("NVIDIA H100 80GB HBM3", (9, 0), 132) is DEVICES["h100"]
    pcie = identify("NVIDIA H100 PCIe", (9, 0), 114)
    assert (pcie.name, pcie.sms, pcie.smem_bytes) == ("h100-pcie-114sm", 114, DEVICES["h100"].smem_bytes)
    assert (pcie.bandwidth, pcie.flops) == (2.0e12, 756e12)
    assert identify("NVIDIA H20", (9, 0), 78).flops == 148e12
    b300, mig = (
        identify("NVIDIA B300", (10, 3), 148),
        identify("NVIDIA A100-SXM4-80GB MIG 3g.40gb", (8, 0), 42),
    )
    assert (b300.smem_bytes, b300.bandwidth) == (DEVICES["b200"].smem_bytes, DEVICES["b200"].bandwidth)
    assert (mig.l2_bytes, mig.bandwidth, round(mig.flops / 1e12)) == (20 * 2**20, 1.02e12, 121)
    assert identify("NVIDIA GeForce RTX 5090", (12, 0), 170).smem_bytes == DEVICES["l40s"].smem_bytes
    assert (local_gpu() is None) == (jax.default_backend() == "cpu")


def test_import_starts_no_backend():
    code = """if True:
        import sys, pallas_spec
        assert "jax.experimental.pallas.mosaic_gpu" not in sys.modules
        import pallas_spec.kernels, jax._src.xla_bridge as bridge
        assert not bridge.backends_are_initialized() and "triton" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {
        "pallas_spec",
        *(m.name for m in pkgutil.walk_packages(ps.__path__, "pallas_spec.") if m.ispkg),
    }
