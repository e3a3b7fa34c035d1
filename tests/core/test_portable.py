"""A call whose kernel is chosen for CUDA, in programs for CUDA and for other platforms."""

import gc
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_spec as ps
from harness.arrays import assert_close, normal
from pallas_spec import kernels
from pallas_spec.dispatch.launch import Launch

pytestmark = pytest.mark.host


@pytest.fixture(autouse=True)
def on_the_cpu_with_an_h100_assumed():
    with jax.default_device(jax.devices("cpu")[0]), ps.assume_device("h100"):
        yield


def test_only_a_program_for_another_platform_traces_the_reference():
    x = normal(0, (3, 136))
    with mock.patch.object(Launch, "_reference", autospec=True, side_effect=Launch._reference) as reference:
        traced = jax.jit(kernels.softmax).trace(x)
        assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
        assert not reference.called
        np.testing.assert_allclose(traced.lower().compile()(x), jax.nn.softmax(x), rtol=1e-5)
        assert reference.call_count == 1


def test_a_late_reference_is_traced_under_the_settings_of_its_call():
    def fn(q):
        with jax.default_matmul_precision("bfloat16"):
            return kernels.attention(q, q, q)

    seen, original = [], Launch._reference

    def reference(*args):
        seen.append((jax.config.jax_default_matmul_precision, jax.config.jax_enable_x64))
        return original(*args)

    with mock.patch.object(Launch, "_reference", reference):
        with jax.enable_x64(True):
            traced = jax.jit(fn).trace(jax.ShapeDtypeStruct((1, 256, 2, 64), jnp.bfloat16))
        assert not seen
        traced.lower()
    assert seen == [("bfloat16", True)]


def doubling(run):
    kernel = ps.Kernel(backend="mosaic", run=lambda problem, config, x: run(x.materialize()))
    return ps.Op(name="double", reference=lambda x: 2 * x, axes="x: rows -> rows", kernels=[kernel])


def test_a_users_kernel_is_held_to_its_references_types_when_it_is_traced():
    with pytest.raises(TypeError, match=r"what its reference does, float32\[4\], but got float16\[4\]"):
        jax.eval_shape(doubling(lambda x: x.astype(jnp.float16)), jnp.ones(4))


@pytest.mark.parametrize("collecting", [True, False])
def test_garbage_collection_pauses_for_a_kernel_and_is_left_as_it_was(collecting):
    def fail(x):
        raise ZeroDivisionError(f"collecting: {gc.isenabled()}")

    (gc.enable if collecting else gc.disable)()
    try:
        with pytest.raises(ZeroDivisionError, match="collecting: False"):
            jax.eval_shape(doubling(fail), jnp.ones(4))
        assert gc.isenabled() == collecting
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_late_references_run_on_a_mesh(kind):
    axis = getattr(jax.sharding.AxisType, "Explicit" if kind == "Manual" else kind)
    mesh = jax.make_mesh((2,), ("data",), (axis,), devices=jax.devices("cpu")[:2])
    x, scale = normal(0, (2, 256, 2, 64), jnp.bfloat16), normal(1, (64,))
    layer = lambda x, scale: kernels.attention(kernels.rms_norm(x, scale), x, x, is_causal=True)
    gradients = lambda fn: jax.jit(jax.grad(lambda *args: fn(*args).astype(jnp.float32).sum(), (0, 1)))
    with ps.backend("xla"):
        wanted = gradients(layer)(x, scale)
    with jax.set_mesh(mesh):
        rows = jax.P("data")
        fn = jax.shard_map(layer, in_specs=(rows, jax.P()), out_specs=rows) if kind == "Manual" else layer
        args = jax.device_put(x, rows), scale
        assert {call.backend for call in ps.explain(gradients(fn), *args)} == {"mosaic"}
        assert_close(gradients(fn)(*args), wanted, 2e-2)
