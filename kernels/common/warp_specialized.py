"""The skeleton of the Hopper kernels: persistent thread blocks, each with a producer and some consumers.

The producer warpgroup feeds pipelines by TMA, and the consumer warpgroups multiply. All of them loop over the
same tiles and count the same pipeline steps.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec.kernels.common.layouts import WARPGROUP_ROWS
from pallas_spec.kernels.common.types import Accumulator, Index

CLUSTER_AXIS = "cluster"  # The position of a thread block within its cluster.
_GRID_AXIS, _WARPGROUP_AXIS = "block", "warpgroup"


class Registers(NamedTuple):
    """For each thread, after the producer has handed its surplus to the consumers. None moves none."""

    consumer: int
    producer: int | None


def launch[Operands, Results, Scratch](
    name: str,
    produce: Callable[[Operands, Scratch], None],
    consume: Callable[[Array, Operands, Results, Scratch], None],
    operands: Operands,
    results: Results,
    scratch: Scratch,
    *,
    consumers: int,
    registers: Registers,
    grid: int,
    cluster: int = 1,
    **params: Any,
) -> Results:
    """Runs `produce` beside `consume`, which also gets its warpgroup's number, in `grid` clusters.

    `params` go to Mosaic's `CompilerParams`.
    """

    def body(operands: Operands, results: Results, scratch: Scratch) -> None:
        warpgroup = lax.axis_index(_WARPGROUP_AXIS)

        def producer() -> None:
            if registers.producer:
                plgpu.set_max_registers(registers.producer, action="decrease")
            produce(operands, scratch)

        def consumer() -> None:
            if registers.producer:
                plgpu.set_max_registers(registers.consumer, action="increase")
            consume(warpgroup, operands, results, scratch)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # Shared memory must outlive the last stores.

        lax.cond(warpgroup == consumers, producer, consumer)

    clustered: dict[str, Any] = {"cluster": (cluster,), "cluster_names": (CLUSTER_AXIS,)}
    return plgpu.kernel(
        body,
        out_type=(results,),
        scratch_types=[scratch],  # type: ignore[list-item]
        grid=(grid,),
        grid_names=(_GRID_AXIS,),
        num_threads=consumers + 1,
        thread_name=_WARPGROUP_AXIS,
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0, **params),
        **(clustered if cluster > 1 else {}),
    )(operands)[0]


class Progress(NamedTuple):
    """How far a thread block has come."""

    tiles: Array  # Finished so far.
    steps: Array  # Pipeline steps so far.
    total: Array  # The tiles that it takes in all.


def for_each_tile(count: Index, grid: int, visit: Callable[[Array, Progress], Index]) -> Progress:
    """Deals `count` tiles round-robin to the `grid` clusters. `visit(index, progress)` returns its steps."""
    block, zero, one = lax.axis_index(_GRID_AXIS), jnp.int32(0), jnp.int32(1)
    one_each = isinstance(count, int) and count == grid
    total = one if one_each else lax.div(count - block + grid - 1, jnp.int32(grid))
    turn = lambda tiles, steps: steps + visit(tiles * grid + block, Progress(tiles, steps, total))
    return Progress(total, turn(zero, zero) if one_each else lax.fori_loop(zero, total, turn, zero), total)


def accumulator(width: int) -> Any:
    """The scratch type of one warpgroup's wgmma result."""
    return plgpu.ACC((WARPGROUP_ROWS, width), jnp.float32)


def wait_for(acc: Accumulator, pending: int = 0) -> Array:
    """Returns an accumulator's value, once all but the last `pending` wgmmas are done.

    The wait itself names no registers, so without the barrier their uses could be moved above it.
    """
    return lax.optimization_barrier(plgpu.wgmma_accumulator_load(acc, wait_n=pending))
