"""`ps.Quantized` and `ps.quantize`, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pallas_spec as ps
from harness.arrays import normal
from pallas_spec import kernels
from pallas_spec.descriptors.quantized import FORMATS

pytestmark = pytest.mark.host
SHAPE, BLOCK = (2, 12, 8), (1, 4, 2)


def dense(x):
    values, scale = (np.asarray(ps.view(y).materialize()).astype(np.float64) for y in (x.values, x.scale))
    return values * np.kron(scale, np.ones(x.block))


def example():
    values = np.random.default_rng(0).integers(-128, 128, SHAPE, np.int8)
    return ps.Quantized(values, normal(1, np.floor_divide(SHAPE, BLOCK)))


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_quantize_rounds_to_nearest_and_puts_each_blocks_largest_at_the_end(dtype):
    x = normal(0, SHAPE) * np.float32(10.0) ** np.arange(-12, 12, 3, dtype=np.float32)
    narrow = ps.quantize(x, dtype, (1, 4, 1))
    is_float = jnp.issubdtype(dtype, jnp.floating)
    most = float((jnp.finfo if is_float else jnp.iinfo)(dtype).max)
    assert (np.abs(np.float64(narrow.values)).reshape(2, 3, 4, 8).max(2) == most).all()
    every = np.arange(256, dtype=np.uint8).view(dtype) if is_float else np.arange(-most, most + 1)
    nearest = np.nanmin(
        np.abs(np.float64(every) * np.repeat(narrow.scale, 4, 1)[..., None] - x[..., None]), -1
    )
    np.testing.assert_allclose(np.abs(dense(narrow) - x) / np.abs(x), nearest / np.abs(x), rtol=0, atol=1e-6)
    np.testing.assert_allclose(narrow.dequantize(), dense(narrow), rtol=1e-7)


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.float8_e4m3fn])
def test_a_block_of_zeros_stays_so_and_one_that_is_not_finite_becomes_nan(dtype):
    x = np.float32([[0, 0], [np.nan, 1], [1, -np.inf], [3.5, -3.5]])
    expected = [[0, 0], [np.nan] * 2, [np.nan] * 2, [3.5, -3.5]]
    np.testing.assert_allclose(ps.quantize(x, dtype, (1, None)).dequantize(), expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_the_largest_float_stays_finite(dtype):
    x = np.array([jnp.finfo(dtype).max], dtype)
    for narrow in FORMATS:
        np.testing.assert_allclose(np.float64(ps.quantize(x, narrow).dequantize()), np.float64(x), rtol=0.02)


@pytest.mark.parametrize(
    "take",
    [
        lambda x: x[1],
        lambda x: x[-1, 4:, 2:6].T,
        lambda x: x[:, 5:7, None, 3],
        lambda x: x[..., 6:].mT,
        lambda x: x.transpose(2, 0, 1)[:, ::-1],
        lambda x: x[:, 3:3],
    ],
)
def test_a_view_stands_for_that_part(take):
    x = example()
    assert take(x).values.base.shape == SHAPE
    np.testing.assert_allclose(take(x).dequantize(), take(dense(x)), rtol=1e-7)


@given(st.permutations([2, 2, 2, 2, 2, 2, 3]), st.sets(st.integers(1, 6)))
@settings(max_examples=60)
def test_a_reshape_keeps_each_elements_scale_or_raises(factors, cuts):
    x, shape = example(), [int(part.prod()) for part in np.split(np.array(factors), sorted(cuts))]
    if (reshaped := x.try_reshape(shape)) is None:
        with pytest.raises(ValueError, match="in one piece"):
            x.reshape(shape)
    else:
        np.testing.assert_array_equal(dense(reshaped), dense(x).reshape(shape))


def test_a_stack_is_scanned_or_indexed_and_a_bad_index_is_nan():
    x = example()
    scanned = jax.lax.map(lambda layer: layer.dequantize(), x)
    indexed = jax.lax.map(lambda i: x[i].dequantize(), jnp.arange(3))
    np.testing.assert_allclose(scanned, dense(x), rtol=1e-7)
    np.testing.assert_array_equal(indexed[:2], scanned)
    assert np.isnan(indexed[2]).all()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda x: ps.Quantized(x.values, x.scale[0]), ValueError, "has the rank of `values`"),
        (lambda x: ps.Quantized(x.values, x.scale[..., :3]), ValueError, "divides theirs"),
        (lambda x: ps.Quantized(x.values, 0.5), TypeError, r"pass jnp.full\(\(1, 1, 1\)"),
        (lambda x: ps.Quantized(x.values.view(np.uint8), x.scale), TypeError, "must be one of int8"),
        (lambda x: ps.quantize(x.scale, jnp.int8, (1, 2, 1)), ValueError, "which divides it"),
        (lambda x: x[:, 2:6], ValueError, "whole blocks of 4"),
        (lambda x: kernels.matmul(np.ones((1, 12), np.float32), x.values), TypeError, "Give it its scales"),
        (
            lambda x: kernels.matmul(np.ones((1, 5), np.float32), jax.tree.map(lambda y: y[:, :5], x)),
            ValueError,
            "divides theirs",
        ),
        (
            lambda x: jax.grad(lambda y: ps.quantize(y, jnp.int8).dequantize().sum())(x.scale),
            Exception,
            "quantize has no gradient",
        ),
    ],
)
def test_what_does_not_fit_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        make(example())


def test_qwix_arrays_are_taken_unless_they_mean_something_else():
    qwix = pytest.importorskip("qwix")
    x, w = normal(0, (4, 64)), jnp.asarray(normal(1, (64, 16)) + 1)
    for qtype in (jnp.int4, jnp.float8_e4m3fn):
        narrow = qwix.quantize(w, qtype, channelwise_axes=[1], tiled_axes={0: 32})
        np.testing.assert_allclose(kernels.matmul(x, narrow), x @ qwix.dequantize(narrow), atol=1e-5)
    with pytest.raises(ValueError, match="zero point"):
        kernels.matmul(x, qwix.quantize(w, jnp.int8, calibration_method="minmax"))
    with pytest.raises(TypeError, match="nf4"):
        kernels.matmul(x, qwix.quantize(w, "nf4"))
