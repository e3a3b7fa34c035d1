"""The norms, softmax and rope, and the kernel under them."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_spec as ps
from harness import BOTH, assert_accurate, compiler, exact, run
from harness.arrays import shaped
from harness.executor.ops import arithmetic
from harness.meshes import collectives, make_mesh
from pallas_spec.device import DEVICES
from pallas_spec.kernels import layer_norm, rms_norm, rope, softmax
from pallas_spec.kernels.rows import RESIDUAL_NAMES
from pallas_spec.tuning.measure import hlo
from pallas_spec.workload import normal

F32, F16, BF16 = jnp.float32, jnp.float16, jnp.bfloat16
# On this, persistent loops wrap and shared memory runs out at sizes that are quick to execute.
TINY = dataclasses.replace(DEVICES["h100"], name="tiny", sms=1, smem_bytes=48 * 1024)


def summed(fn):
    return lambda *args: sum(jnp.sum(y.astype(F32) ** 2) for y in jax.tree.leaves(fn(*args)))


def calls_of(fn, *args, device="h100", backend="auto"):
    with ps.assume_device(device), ps.backend(backend):
        return ps.explain(fn, *args)


def test_references_match_the_definitions():
    x, residual, scale, offset = (
        np.asarray(normal(i, s, F32)) for i, s in enumerate([(3, 4, 10)] * 2 + [(10,)] * 2)
    )
    total = x + residual
    close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6)
    close(rms_norm(x, scale, eps=0.1), x / np.sqrt((x**2).mean(-1, keepdims=True) + 0.1) * scale)
    normed, returned = layer_norm(x, scale, offset, residual=residual)
    close(normed, jax.nn.standardize(total, epsilon=1e-6) * scale + offset)
    np.testing.assert_array_equal(returned, total)
    close(softmax(x, 1), np.exp(x) / np.exp(x).sum(1, keepdims=True))
    phases = np.exp(1j * np.arange(3)[:, None, None] * 500.0 ** -(np.arange(4) / 4))
    for interleaved, (a, b) in {False: (np.s_[:4], np.s_[4:8]), True: (np.s_[0:8:2], np.s_[1:8:2])}.items():
        y = np.asarray(rope(x, np.arange(3), theta=500.0, rotary_dim=8, interleaved=interleaved))
        close(y[..., a] + 1j * y[..., b], (x[..., a] + 1j * x[..., b]) * phases)
        np.testing.assert_array_equal(y[..., 8:], x[..., 8:])
    apart = rope(x[:, :2], np.arange(3)), rope(x[:, 2:3], np.arange(3)), x[:, 3:]
    jax.tree.map(close, rope(x, np.arange(3), kv_heads=1), apart)


def test_variance_does_not_cancel(backend):
    got = run(backend, lambda x: layer_norm(x, None, None), 10000 + jnp.arange(4.0))
    np.testing.assert_allclose(got, [-1.342, -0.447, 0.447, 1.342], atol=1e-3)


@pytest.mark.numbers
def test_float32_layer_norm_does_not_inherit_the_rounding_of_its_mean():
    x = 1000 + normal(0, (8, 100), F32)
    norm = lambda x: layer_norm(x, None, None)
    np.testing.assert_allclose(run("mosaic", norm, x), exact(norm, x), atol=1e-6, rtol=0)


@pytest.mark.numbers
def test_the_scales_gradient_does_not_inherit_the_error_of_rsqrt(monkeypatch):
    monkeypatch.setitem(arithmetic._ROUNDED, "rsqrt", lambda x: (1 + 2**-21) / np.sqrt(x))
    x, scale = normal(0, (2, 136)), normal(1, (136,), F32)
    assert_accurate("mosaic", jax.grad(lambda scale, x: layer_norm(x, scale, None).sum()), scale, x)


@pytest.mark.numbers
@pytest.mark.parametrize(("dtype", "height", "rtol"), [(F32, 12, 1e-5), (F16, 18, 2**-9), (BF16, 24, 2**-6)])
def test_softmax_gradient_keeps_its_relative_accuracy_at_a_peak(dtype, height, rtol):
    x, dy = normal(0, (8, 100), dtype).at[:, 7].set(height), 64 * (100 + normal(1, (8, 100), dtype))
    dy = dy if dtype == F32 else dy.at[:, 7].add(200)  # Rounded probabilities cannot cancel exactly.
    gradient = lambda x, dy: jax.vjp(softmax, x)[1](dy)[0].astype(F32)
    want = np.asarray(exact(gradient, x, dy))
    for backend in ("mosaic", "auto") if dtype == BF16 else ("mosaic",):  # XLA shares the 16-bit formula.
        error = np.abs(run(backend, gradient, x, dy) - want)
        np.testing.assert_array_less(error.max(1), rtol * np.abs(want).max(1))


@pytest.mark.numbers
@pytest.mark.parametrize("config", [{"chunk": 0}, {"chunk": 16}], ids=["resident", "streamed"])
def test_a_peak_rounds_nothing_out_of_the_sum_of_float32_softmax(config):
    x = normal(0, (16, 4096), F32, 2.0).at[:, 5].add(16)
    fn = functools.partial(softmax, config=config)
    np.testing.assert_allclose(run("mosaic", fn, x).max(1), np.max(np.asarray(exact(fn, x)), 1), rtol=2**-23)


def test_softmax_of_masked_and_huge_logits(backend):
    x = jnp.full((2, 4200), -jnp.inf).at[0, 4199].set(-1e30).at[1, :2].set(3e38)
    got = run(backend, functools.partial(softmax, config={"chunk": 16, "vector": 4}), x)
    np.testing.assert_array_equal(got, jnp.zeros(x.shape).at[0, 4199].set(1).at[1, :2].set(0.5))


BACKWARD_PATHS = {
    "rows left over, and a tail": ((21, 200), {"vector": 8, "lanes": 16, "depth": 1, "prefetch": False}),
    "the next tile prefetched": ((40, 200), {"vector": 8, "lanes": 16, "depth": 1, "prefetch": True}),
    "the next row prefetched into the stash": ((3, 2696), {"vector": 4, "chunk": 16, "prefetch": True}),
    "part of the row read again": ((2, 4104), {"vector": 8, "chunk": 16, "blocks": 1}),
    "column sums in global memory": ((3, 6152), {"vector": 8, "chunk": 32, "blocks": 1}),
    "a cluster that takes row after row": ((5, 2624), {"vector": 4, "lanes": 256, "prefetch": True}),
}


@pytest.mark.parametrize(("shape", "config"), BACKWARD_PATHS.values(), ids=list(BACKWARD_PATHS))
def test_each_path_of_the_backward_kernel(shape, config):
    x, dy, scale = normal(0, shape), normal(1, shape), normal(2, shape[1:], F32)
    gradient = jax.grad(summed(layer_norm), (0, 1, 2))
    problem = calls_of(gradient, x, scale, scale)[-1].problem
    fn = lambda x, scale, dy: problem.op(x, scale, dy, None, config=config, **problem.options)
    with ps.assume_device(TINY):
        assert_accurate("mosaic", fn, x, scale, dy)


@pytest.mark.numbers
@pytest.mark.parametrize(("dtype", "chunk"), [(BF16, 16), (F32, 0)], ids=["streamed", "resident"])
def test_a_cluster_shares_each_row_of_softmax(dtype, chunk):
    """One block has nothing but -inf, and the maximum of the other row is in the last one's tail."""
    x = normal(0, (2, 4 * 3120), dtype, 2.0).at[0, :3120].set(-jnp.inf).at[1, -1].set(20)
    fn = functools.partial(softmax, config={"lanes": 512, "vector": 4, "chunk": chunk})
    with ps.assume_device(TINY):
        assert_accurate("mosaic", fn, x, schedules=BOTH)


def test_odd_rows_use_wide_accesses_in_every_phase():
    fn = functools.partial(softmax, config={"vector": 8, "chunk": 16, "prefetch": True, "blocks": 3})
    with ps.assume_device(TINY):
        assert_accurate("mosaic", fn, normal(0, (8, 7201), F16))


VIEWS = {
    "heads of a fused projection": (lambda x: rms_norm(ps.view(x)[:, :2, 1:4], None), (2, 3, 6, 64)),
    "all but the last token": (lambda x: softmax(ps.view(x)[:, :-1]), (2, 4, 40)),
    "columns at an odd offset": (lambda x: layer_norm(ps.view(x)[:, 3:70], None, None), (3, 80)),
    "one element": (softmax, (1, 1)),
}


@pytest.mark.parametrize(("fn", "shape"), VIEWS.values(), ids=list(VIEWS))
def test_views_are_read_in_place_and_hide_their_surroundings(fn, shape):
    x = normal(0, shape)
    unseen = jax.jit(jax.grad(lambda x: jnp.sum(jnp.sin(fn(x)))))(x.astype(F32)) == 0
    got = assert_accurate("mosaic", fn, jnp.where(unseen & (x.size > 1), jnp.nan, x))
    assert np.isfinite(got).all()
    assert [(call.backend, call.copies) for call in calls_of(fn, x)] == [("mosaic", ())]


def test_other_axes_go_to_xla_unless_forced():
    fn, x = functools.partial(softmax, axis=0), normal(0, (6, 5))
    assert [call.backend for call in calls_of(jax.grad(summed(fn)), x)] == ["xla", "xla"]
    assert calls_of(fn, x, backend="mosaic")[0].copies
    assert_accurate("mosaic", fn, x)


def test_a_traced_layer_index(backend):
    x, scales = normal(0, (2, 32)), normal(1, (3, 32))
    fn = lambda x, scales, layers: jax.lax.map(lambda layer: rms_norm(x, ps.view(scales)[layer]), layers)
    inside, outside = run(backend, fn, x, scales, jnp.array([2, 3]))
    np.testing.assert_allclose(inside.astype(F32), rms_norm(x, scales[2]).astype(F32), rtol=2**-7)
    assert np.isnan(outside).all()


ROPES = {
    "interleaved": ((5, 2, 64), {"interleaved": True, "rotary_dim": 48, "config": {"vector": 8}}),
    "interleaved in an odd head": ((3, 1, 7), {"interleaved": True, "rotary_dim": 4}),
    "little of a wide head": ((3, 1, 256), {"rotary_dim": 16, "config": {"vector": 8}}),
    "fewer key heads than blocks": ((5, 6, 64), {"kv_heads": 1, "rotary_dim": 32, "config": {"heads": 2}}),
}


@pytest.mark.parametrize(("shape", "options"), ROPES.values(), ids=list(ROPES))
def test_rope_variants_at_far_positions(shape, options):
    fn, args = functools.partial(rope, **options), (normal(0, shape), 1_000_003 * jnp.arange(shape[0]))
    assert_accurate("mosaic", fn, *args)


@pytest.mark.lowering
def test_narrow_and_ragged_shapes_lower():
    def ops(x):
        turned = [rope(x, jnp.arange(len(x)), rotary_dim=2, interleaved=i) for i in (False, True)]
        return layer_norm(x, x[0, 0], x[0, 0]), softmax(x[..., :1]), turned

    with ps.backend("mosaic"):
        for shape in [(1, 1, 3), (21, 3, 1001)]:
            assert "mosaic_gpu" in compiler.lower(jax.value_and_grad(summed(ops)), shaped(*shape)).as_text()


@pytest.mark.parametrize("kv_heads", [None, 1])
def test_rope_has_gradients_for_learned_frequencies(kv_heads):
    x, frequencies = normal(0, (2, 3, 4, 8), F32), normal(1, (3,), F32)
    rotated = lambda x, f: jax.tree.leaves(rope(x, jnp.arange(3), frequencies=f, kv_heads=kv_heads))
    loss = lambda x, f: sum(jnp.sum(jnp.sin(y)) for y in rotated(x, f))
    assert_accurate("auto", jax.grad(loss, (0, 1)), x, frequencies)


def test_one_kernel_rotates_in_both_directions():
    (call,) = calls_of(jax.grad(summed(rope)), shaped(64, 2, 128), shaped(64, dtype=jnp.int32))
    assert (call.backend, call.count) == ("mosaic", 2)


@pytest.mark.compiling
def test_a_fused_projection_and_its_gradient_take_one_launch_each():
    def step(qkv, positions, *cotangents):
        results, pullback = jax.vjp(lambda qkv: rope(qkv, positions, kv_heads=3), qkv)
        return results, pullback(cotangents)

    args = shaped(2, 64, 15, 64), shaped(2, 64, dtype=jnp.int32), *(shaped(2, 64, n, 64) for n in (9, 3, 3))
    with compiler.without_bodies():
        steps = hlo.steps(compiler.compile_for(step, *args).as_text())
    assert [step.kind for step in steps] == ["kernel"] * 2


@pytest.mark.parametrize("shape", [(0, 2, 8), (3, 2, 0)])
def test_empty_inputs(backend, shape):
    def loss(x, scale):
        return summed(lambda: (layer_norm(x, scale, scale), softmax(x), rope(x, jnp.arange(len(x)))))()

    dx, d_scale = run(backend, jax.grad(loss, (0, 1)), jnp.ones(shape), jnp.ones(shape[-1]))
    assert dx.shape == shape
    np.testing.assert_array_equal(d_scale, np.zeros(shape[-1]))


def test_per_example_scale_gradients():
    x, scale = normal(0, (3, 4, 16), F32), normal(1, (16,), F32)
    assert_accurate("auto", jax.vmap(jax.grad(summed(rms_norm), 1), (0, None)), x, scale)


def test_a_frozen_scale_costs_no_column_sums():
    backward = calls_of(jax.grad(summed(rms_norm)), shaped(64, 256), shaped(256))[-1]
    assert backward.problem.options["sums"] == ()


def test_an_unused_sum_costs_no_cotangent():
    x, loss = shaped(64, 256), summed(lambda x, skip: rms_norm(x, None, residual=skip)[0])
    assert calls_of(jax.grad(loss), x, x)[-1].problem.operands.d_total is None


def test_a_remat_policy_can_keep_the_residual_sum():
    fn = lambda x, residual: rms_norm(jnp.sin(x), None, residual=residual)[0].sum()

    def forward_launches(*names):
        kept = jax.checkpoint(fn, policy=jax.checkpoint_policies.save_only_these_names(*names))
        calls = calls_of(jax.value_and_grad(kept), shaped(64, 256), shaped(64, 256))
        return sum(call.count for call in calls if call.op == "rms_norm")

    assert (forward_launches(), forward_launches(*RESIDUAL_NAMES)) == (2, 1)


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_sharded_rows_are_not_gathered(axis_type):
    x, scale = normal(0, (8, 4, 16), F32), normal(1, (16,), F32)
    fused = lambda x: rope(jnp.stack([x] * 3, -2), jnp.arange(4), kv_heads=1)
    gradient = jax.grad(summed(lambda x, scale: fused(rope(rms_norm(x, scale), jnp.arange(8)))), (0, 1))
    want = gradient(x, scale)
    mesh = make_mesh(axis_type)
    with jax.set_mesh(mesh), ps.assume_device("h100"):
        args = jax.device_put((x, scale), (NamedSharding(mesh, P("data", "model")), NamedSharding(mesh, P())))
        compiled = jax.jit(gradient).lower(*args).compile()
        got = compiled(*args)
    assert set(collectives(compiled)) == {"all-reduce"}
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), got, want)


@pytest.mark.parametrize("device", ["h100", "l40s"])
def test_every_width_has_a_kernel_and_no_copy(device):
    for width in (1, 576, 1001, 50257, 262144):
        fn = jax.grad(summed(lambda x, scale: softmax(layer_norm(x, scale, scale))), (0, 1))
        calls = calls_of(fn, shaped(1001, width), shaped(width), device=device)
        assert [call.copies for call in calls] == [()] * 4
        # Where XLA takes one launch too, only a timing earns the default.
        ties = {"layer_norm", "softmax", "softmax_backward"} if device != "h100" and width < 50257 else set()
        assert {call.op for call in calls if call.backend != "mosaic"} == ties


def test_blocks_describe_operands_and_results():
    def blocks(call, **fields):
        kernel = call.problem.op.kernels[0]
        descs = kernel.blocks(call.problem, ps.Config(call.config, **fields))
        return {name: str(desc) for name, desc in descs.items()}

    backward = calls_of(jax.grad(summed(rms_norm), (0, 1)), shaped(64, 256), shaped(256))[-1]
    assert blocks(backward, lanes=32, depth=1) == {
        **dict.fromkeys(("x", "d_normed", "dx"), "bfloat16[4,256]"),
        "scale": "bfloat16[256]",
        "d_scale": "float32[4,256]",
    }
    (call,) = calls_of(rope, shaped(64, 2, 128), shaped(64, dtype=jnp.int32))
    assert blocks(call, vector=8, lanes=8) == dict.fromkeys(("x", "out"), "bfloat16[16,16,8]")


def test_offsets_within_a_tile_stay_below_two_to_the_31():
    fn = lambda x, config=None: rms_norm(ps.view(x)[:, 0], None, config=config)
    x = shaped(64, 2**23, 32)
    assert calls_of(fn, x)[0].backend == "mosaic"
    with pytest.raises(ValueError, match=r"span 2\*\*31"):
        calls_of(functools.partial(fn, config={"lanes": 4, "vector": 8}), x)


X, ROW, AT = jnp.ones((2, 3, 8)), jnp.ones(8), jnp.arange(2)
REFUSALS = [
    (TypeError, "`x` must be bfloat16", lambda: rms_norm(X.astype(int), ROW)),
    (ValueError, "scalar", lambda: rms_norm(jnp.ones(()), None)),
    (ValueError, "`scale` has one value", lambda: rms_norm(X, ROW[:4])),
    (ValueError, "`offset` has one value", lambda: layer_norm(X, ROW, X)),
    (ValueError, "`residual` has the shape", lambda: rms_norm(X, ROW, residual=X[0])),
    (ValueError, "`eps`", lambda: rms_norm(X, ROW, eps=float("nan"))),
    (IndexError, "`axis`", lambda: softmax(X, 3)),
    (TypeError, "one integer", lambda: softmax(X, (0, 1))),
    (ValueError, "heads, head_dim", lambda: rope(X[0], AT)),
    (ValueError, "must broadcast", lambda: rope(X, jnp.arange(3))),
    (ValueError, "even number", lambda: rope(X, AT, rotary_dim=3)),
    (ValueError, "even number", lambda: rope(X, AT, frequencies=ROW)),
    (ValueError, "kv_heads=2 for 3 heads", lambda: rope(X, AT, kv_heads=2)),
    (TypeError, "`kv_heads` counts", lambda: rope(X, AT, kv_heads=1.0)),
    (ValueError, "`theta`", lambda: rope(X, AT, theta=0)),
    (TypeError, "`positions` in float32", lambda: rope(X, AT.astype(jnp.bfloat16))),
    (TypeError, "`frequencies` in float32", lambda: rope(X, AT, frequencies=ROW[:4].astype(F16))),
]


@pytest.mark.parametrize(("error", "text", "call"), REFUSALS, ids=[text for _, text, _ in REFUSALS])
def test_refusals(error, text, call):
    with pytest.raises(error, match=text):
        call()
