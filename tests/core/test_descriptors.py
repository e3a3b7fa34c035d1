"""Descriptors count in bits, describe results, and account for all of a kernel's shared memory."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_spec as ps
from harness import compiler, run
from pallas_spec import kernels


@pytest.mark.parametrize(
    ("dtype", "size", "swizzle"), [(jnp.int4, 8192, 64), (jnp.int8, 16384, 128), (jnp.bfloat16, 32768, 128)]
)
def test_blocks_are_counted_in_bits(dtype, size, swizzle):
    desc = ps.TensorDesc(jax.ShapeDtypeStruct((256, 256), dtype), (128, 128))
    assert (desc.block_bytes, desc.swizzle, desc.obstacle) == (size, swizzle, None)
    assert ps.smem_bytes([desc.smem(3), plgpu.Barrier(num_barriers=3)]) == 3 * (size + 8)


def test_an_abstract_view_is_described_as_its_copy_will_be():
    describe = lambda x: ps.TensorDesc(ps.view(x)[:, 1:51], (64, 64)).addressable()
    x = jnp.zeros((70, 100), jnp.bfloat16)
    real, abstract = describe(x), describe(jax.ShapeDtypeStruct(x.shape, x.dtype))
    assert (real.shape, real.swizzle) == (abstract.shape, abstract.swizzle) == ((72, 64), 128)


def test_a_result_is_written_through_its_descriptor():
    def swap_halves(x):
        def body(source, result, buffer, ready):
            for i in range(2):
                plgpu.copy_gmem_to_smem(source.at(i, 0), buffer, ready)
                plgpu.barrier_wait(ready)
                plgpu.copy_smem_to_gmem(buffer, result.blocks(lambda i: (1 - i, 0)).at(i))
                plgpu.wait_smem_to_gmem(0)

        source = ps.TensorDesc(x, (64, 64))
        result = source.replace(x=jax.ShapeDtypeStruct(x.shape, x.dtype))
        return plgpu.kernel(body, out_type=result, scratch_types=[source.smem(), plgpu.Barrier()])(
            source
        ).array

    x = jnp.arange(128 * 64).reshape(128, 64).astype(jnp.bfloat16)
    np.testing.assert_array_equal(run("mosaic", swap_halves, x), np.roll(x, 64, axis=0))


@pytest.mark.parametrize("name", ["attention", "matmul", "gated_linear_unit"])
def test_the_sum_of_the_scratch_is_what_mosaic_allocates(name):
    workload = kernels.suites()[name].small[0]
    jax.clear_caches()
    with ps.backend("mosaic"), mock.patch.object(plgpu, "kernel", wraps=plgpu.kernel) as kernel:
        allocated = compiler.allocated_smem(workload.step(), *jax.eval_shape(workload.inputs))
    launches = [call.kwargs for call in kernel.call_args_list]
    summed = {
        ps.smem_bytes(x["scratch_types"]) + x["compiler_params"].reduction_scratch_bytes for x in launches
    }
    assert allocated and set(allocated) <= summed  # Under grad, the primal is traced but not lowered.
