"""JAX's own Hopper kernels are right on hardware, so they must be right here, with no hazard."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas.ops.gpu import attention_mgpu, hopper_matmul_mgpu, ragged_dot_mgpu

from harness import executor

pytestmark = pytest.mark.host
M, N = hopper_matmul_mgpu.MatmulDimension.M, hopper_matmul_mgpu.MatmulDimension.N


def normal(seed, *shape, dtype=jnp.float16):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_matches(fn, reference, *args, error):
    """`error` is relative to each result's largest element."""
    wanted, jitted = jax.jit(reference)(*(x.astype(np.float32) for x in args)), jax.jit(fn)
    for seed, timing in enumerate(("late", "early", "mixed")):
        with executor.executing(seed=seed, timing=timing) as reports:
            got = jitted(*args)
        assert reports
        for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
            assert np.abs(np.asarray(x, np.float32) - y).max() <= error * np.abs(y).max()


@pytest.mark.parametrize(
    "config",
    [
        dict(tile_m=64, tile_n=64, tile_k=64),
        dict(tile_m=64, tile_n=128, tile_k=32, wg_dimension=M, cluster_dimension=M),
        dict(tile_m=128, tile_n=64, tile_k=16, epi_tile_n=32, cluster_dimension=N),
    ],
    ids=["swizzle128", "swizzle64-cluster", "swizzle32-cluster"],
)
def test_matmul(config):
    config = hopper_matmul_mgpu.TuningConfig(max_concurrent_steps=2, **config)
    with mock.patch.object(hopper_matmul_mgpu, "get_num_sms", lambda: 2):
        matmul = lambda a, b: hopper_matmul_mgpu.matmul(a, b, None, config)
        assert_matches(matmul, jnp.matmul, normal(0, 256, 256), normal(1, 256, 256), error=1e-3)


@pytest.mark.parametrize("causal", [False, True], ids=["with-gradients", "causal"])
def test_attention(causal):
    blocks = dict(block_q_dkv=64, block_kv_dkv=64, block_q_dq=64, block_kv_dq=64, compute_wgs_bwd=2)
    config = attention_mgpu.TuningConfig(64, 64, 2, causal=causal, **blocks)

    def step(attend):
        def run(q, k, v, cotangent):
            result, pullback = (attend(q, k, v), None) if causal else jax.vjp(attend, q, k, v)
            return result, pullback and pullback(cotangent)

        return run

    ours = step(lambda *xs: attention_mgpu.attention(*xs, config))
    reference = step(lambda *xs: attention_mgpu.attention_reference(*xs, causal=causal))
    args = [normal(i, 1, 256, heads, 64) * np.float16(0.5) for i, heads in enumerate((2, 1, 1, 2))]
    with mock.patch.object(
        attention_mgpu, "cuda_versions", mock.Mock(cuda_runtime_get_version=lambda: 13000)
    ):
        assert_matches(ours, reference, *args, error=3e-3)


def check_ragged_dot(transposed):
    sizes = jnp.array([37, 0, 130, 89], jnp.int32)
    config = dict(block_m=64, block_n=64, block_k=64, max_concurrent_steps=2, grid_block_n=1)

    def ours(a, b):
        b = b.mT if transposed else b
        return ragged_dot_mgpu.ragged_dot(a, b, group_sizes=sizes, transpose_rhs=transposed, **config)

    reference = lambda a, b: jax.lax.ragged_dot(a, b, sizes)
    assert_matches(ours, reference, normal(0, 256, 192), normal(1, 4, 192, 128), error=1e-3)


def test_ragged_dot_refills_a_slot_that_wgmma_may_still_read():
    """In jax 0.11.2 its loop has no wgmma.wait_group, so only the latency of the copy keeps it right."""
    with pytest.raises(executor.Fault, match="race in shared memory"):
        check_ragged_dot(False)


@pytest.mark.parametrize("transposed", [False, True])
def test_ragged_dot_with_the_wait_that_matmul_has(transposed):
    wgmma = plgpu.wgmma
    with mock.patch.object(plgpu, "wgmma", lambda *args: (wgmma(*args), plgpu.wgmma_wait(1))[0]):
        check_ragged_dot(transposed)
