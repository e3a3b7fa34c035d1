"""The frame of the attention kernels: some warpgroups compute, and one more loads tiles for them."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.kernels.flash.mosaic_sm90.scheduler import LANE_AXIS, WARPGROUP_ROWS

# Computing warpgroups -> registers per thread for each of them, and for the loading one.
REGISTERS = {1: (255, None), 2: (240, 24), 3: (160, 32)}


def launch(
    name: str,
    produce: Callable[..., None],
    consume: Callable[..., None],
    operands: Any,
    results: Any,
    scratch: Any,
    *,
    warpgroups: int,
    lanes: int,
) -> Any:
    """Runs `produce(operands, scratch)` beside `consume(warpgroup, operands, results, scratch)`."""
    computing, loading = REGISTERS[warpgroups]

    def body(operands: Any, results: Any, scratch: Any) -> None:
        warpgroup: Array = lax.axis_index("warpgroup")

        def load() -> None:
            if loading:
                plgpu.set_max_registers(loading, action="decrease")
            produce(operands, scratch)

        def compute() -> None:
            if loading:
                plgpu.set_max_registers(computing, action="increase")
            consume(warpgroup, operands, results, scratch)
            plgpu.wait_smem_to_gmem(0)

        lax.cond(warpgroup == warpgroups, load, compute)

    return plgpu.kernel(
        body,
        out_type=(results,),
        scratch_types=[scratch],
        grid=(lanes,),
        grid_names=(LANE_AXIS,),
        num_threads=warpgroups + 1,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
    )(operands)[0]


def accumulator(width: int) -> Any:
    return plgpu.ACC((WARPGROUP_ROWS, width), jnp.float32)


def product(acc: Any, pending: int) -> Array:
    """An accumulator's value, once all but the last `pending` wgmmas are done.

    The wait itself names no registers, so without the barrier their uses could be moved above it.
    """
    return lax.optimization_barrier(plgpu.wgmma_accumulator_load(acc, wait_n=pending))
