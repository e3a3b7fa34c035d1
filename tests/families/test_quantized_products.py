"""The products on quantized operands, against plain JAX on what those stand for."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_spec as ps
from harness import BOTH, assert_accurate, explained, run
from harness.arrays import assert_close, shaped
from harness.meshes import collectives, make_mesh
from harness.products import BF16, F32, dot, footprint, normal, two_sms
from pallas_spec import kernels
from pallas_spec.kernels import layers, matmul

E4M3 = jnp.float8_e4m3fn


def weight(seed, shape, dtype, block, wide=BF16):
    """Its blocks differ in magnitude, so that a wrong scale shows."""
    narrow = ps.quantize(normal(seed, shape, wide, shape[-2] ** -0.5), dtype, block)
    factors = np.random.default_rng(seed).uniform(0.25, 2, narrow.scale.shape)
    return ps.Quantized(narrow.values, (narrow.scale * factors).astype(narrow.scale.dtype))


def abstract(shape, dtype, block):
    return jax.eval_shape(lambda w: ps.quantize(w, dtype, block), shaped(*shape))


def plain(x, w):
    x = x.dequantize() if isinstance(x, ps.Quantized) else x
    return dot(x, w.astype(x.dtype).dequantize()).astype(x.dtype)


@pytest.mark.parametrize(
    ("dtype", "block", "config"),
    [
        (jnp.int8, (None, 1), dict(block_m=16, stages=2, cluster="none", splits=1)),
        (jnp.int4, (128, 1), dict(block_m=32, cluster="splits", splits=2)),
        (jnp.int4, (32, 2), dict(block_m=32, cluster="none", splits=2)),
    ],
    ids=["on the total", "on each step", "on the weights"],
)
def test_scales_apply_wherever_their_blocks_allow(dtype, block, config):
    args = normal(0, (24, 512)), weight(1, (512, 192), dtype, block)
    assert_accurate(
        "mosaic", functools.partial(matmul, config=config), *args, reference=plain, schedules=BOTH
    )


def test_float8_factors_go_to_the_float8_tensor_cores():
    x, w = weight(0, (72, 256), E4M3, (1, 128)), weight(1, (256, 256), E4M3, (128, 128))
    with two_sms():
        assert_accurate("mosaic", matmul, x, w, reference=plain)
    [call] = explained(matmul, x, w)
    assert call.kernel == "quantized_sm90" and call.problem.operands[0].dtype == E4M3


def test_a_run_time_layer_is_read_in_place_and_a_bad_one_is_nan():
    x, stack = normal(0, (8, 128)), weight(1, (2, 128, 128), jnp.int4, (1, 1, 64))
    fn = lambda x, stack, i: matmul(x, stack[i].T)
    assert_accurate("mosaic", fn, x, stack, np.int32(1), reference=lambda x, w, i: plain(x, w[i].T))
    assert explained(fn, x, stack, np.int32(1))[0].copies == ()
    assert np.isnan(run("mosaic", fn, x, stack, np.int32(2))).all()


def test_an_adapter_trains_over_frozen_weights_that_are_never_widened_in_memory():
    def step(product, x, a, w, dy):
        y, pullback = jax.vjp(lambda x, a: product(x + x @ a, w), x, a)
        return y, pullback(dy)

    ours, theirs = (functools.partial(step, product) for product in (matmul, plain))
    x = normal(0, (16, 128))
    a = normal(1, (128, 128), scale=0.05)
    w = weight(2, (128, 128), jnp.int4, (64, 1))
    assert_accurate("mosaic", ours, x, a, w, normal(3, (16, 128)), reference=theirs)
    assert [(call.kernel, call.copies) for call in explained(ours, x, a, w, x)] == [
        ("quantized_sm90", ())
    ] * 2


@pytest.mark.host
def test_scales_get_the_gradient_of_dequantize():
    x, w = normal(0, (8, 64), F32), weight(1, (64, 16), jnp.int8, (32, 1), F32)
    loss = lambda product, scale: jnp.tanh(product(x, ps.Quantized(w.values, scale))).sum()
    assert_close(*(jax.grad(loss, 1)(product, w.scale) for product in (matmul, plain)))


@pytest.mark.host
@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
def test_vmap(axes):
    both = normal(0, (3, 8, 64), F32), weight(1, (3, 64, 16), jnp.int4, (1, 32, 1), F32)
    args = [x if axis == 0 else jax.tree.map(lambda y: y[0], x) for x, axis in zip(both, axes)]
    assert_close(jax.vmap(matmul, axes)(*args), jax.vmap(plain, axes)(*args))


@pytest.mark.host
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
def test_tensor_parallel_weights_stay_split_and_narrow(axis_type):
    mesh, x = make_mesh(axis_type), normal(0, (8, 64), F32)
    gate, up = (weight(i, (64, 128), jnp.int4, (32, 1), F32) for i in (1, 2))
    down = weight(3, (128, 64), jnp.int8, (None, 1), F32)
    specs = P("data"), P(None, "model"), P(None, "model"), ps.Quantized(P("model"), P())
    args = jax.device_put((x, gate, up, down), jax.tree.map(lambda s: NamedSharding(mesh, s), specs))
    with jax.set_mesh(mesh):
        step = jax.jit(kernels.gated_mlp).lower(*args).compile()
    assert_close(step(*args), plain(jax.nn.silu(plain(x, gate)) * plain(x, up), down))
    assert collectives(step) == {"all-reduce": ["f32[1,2,64]"]}


@pytest.mark.compiling
@pytest.mark.parametrize(("dtype", "block"), [(jnp.int8, (None, 1)), (jnp.int4, (128, 1))])
def test_weights_are_widened_in_memory_no_more_than_by_plain_jax(dtype, block):
    args = shaped(16, 4096), abstract((4096, 14336), dtype, block)
    assert footprint(matmul, *args, device="h100").temporary_bytes < 2**21
    ours, theirs = (footprint(fn, *args, device="a100") for fn in (matmul, lambda x, w: x @ w.dequantize()))
    assert ours.temporary_bytes <= theirs.temporary_bytes
    assert sum(ours.bytes.values()) <= sum(theirs.bytes.values())


@pytest.mark.host
def test_flax_layers_take_quantized_kernels():
    hooks = dict(dot_general=layers.dot_general, promote_dtype=layers.promote_dtype)
    x, rngs = normal(0, (2, 4, 64), F32), nnx.Rngs(0)
    narrowed = lambda w: ps.quantize(w, jnp.int8, (32, *[1] * (w.ndim - 1))) if w.ndim > 1 else w
    widened = lambda w: narrowed(w).dequantize() if w.ndim > 1 else w
    modules = (
        nnx.Linear(64, 32, rngs=rngs, **hooks),
        nnx.LinearGeneral(64, (2, 32), use_bias=False, rngs=rngs, **hooks),
        layers.GatedMLP(64, 32, rngs=rngs),
    )
    for module in modules:
        narrow, wide = (jax.tree.map(change, module) for change in (narrowed, widened))
        assert_close(narrow(x), wide(x))
        assert all(call.op.startswith("quantized_") for call in explained(lambda m, x: m(x), narrow, x))
    dense = linen.Dense(32, dot_general=layers.dot_general, promote_dtype=layers.linen.promote_dtype)
    params = dense.init(jax.random.key(0), x)
    assert_close(*(dense.apply(jax.tree.map(change, params), x) for change in (narrowed, widened)))
