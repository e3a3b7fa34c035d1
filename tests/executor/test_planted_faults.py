"""One small kernel, right as it stands, with one fault at a time."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from harness import executor

pytestmark = pytest.mark.host
TILE = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)
X = np.random.default_rng(0).integers(-3, 4, (256, 64)).astype(np.float16)
SQUARES = np.concatenate([x @ x.T for x in np.split(X, 4)])


@functools.cache
def squares(fault=None):
    """A producer loads tiles of X into one slot, and a consumer squares and stores them."""

    def unless(name, do, /, *args, **kwargs):
        if fault != name:
            do(*args, **kwargs)

    def body(x, out, tile, staging, full, empty):
        @pl.when(lax.axis_index("role") == 0)
        def produce():
            unless("give up registers", plgpu.set_max_registers, 40, action="decrease")

            @pl.loop(0, 4)
            def _(i):
                plgpu.copy_gmem_to_smem(x.at[pl.ds(64 * i, 64)], tile, full)
                unless("wait for the slot", plgpu.barrier_wait, empty)

        @pl.when(lax.axis_index("role") == 1)
        def consume():
            plgpu.set_max_registers(232, action="increase")

            @pl.loop(0, 4)
            def _(i):
                unless("wait for the load", plgpu.barrier_wait, full)

                def multiply(accumulator):
                    plgpu.wgmma(accumulator, tile, tile.transpose((1, 0)))
                    if fault == "wait for the product":
                        plgpu.barrier_arrive(empty)
                    return accumulator[...]

                product = pl.run_scoped(multiply, plgpu.ACC((64, 64), jnp.float32))
                if fault not in ("wait for the product", "release"):
                    plgpu.barrier_arrive(empty)
                unless("wait for the store", plgpu.wait_smem_to_gmem, 0, wait_read_only=True)
                if fault == "store out of bounds":
                    out[pl.ds(64 * i + 8, 64)] = product.astype(out.dtype)
                staging[...] = product.astype(out.dtype)
                unless("fence", plgpu.commit_smem)
                plgpu.copy_smem_to_gmem(staging, out.at[pl.ds(64 * i, 64)])

            plgpu.wait_smem_to_gmem(0)

    tile = plgpu.SMEM((64, 64), X.dtype, transforms=TILE)
    scratch = [tile, tile, plgpu.Barrier(), plgpu.Barrier()]
    shape = jax.ShapeDtypeStruct(X.shape, X.dtype)
    return jax.jit(
        plgpu.kernel(body, out_type=shape, scratch_types=scratch, num_threads=3, thread_name="role")
    )


schedules = pytest.mark.parametrize(
    "options", [dict(seed=0, timing="late"), dict(seed=1, timing="early")], ids=str
)


@schedules
def test_without_a_fault(options):
    with executor.executing(counters=True, **options) as reports:
        np.testing.assert_array_equal(squares()(X), SQUARES)
    assert reports[0].tensor_flops == 4 * 2 * 64**3
    assert sum(t.bytes for (space, _), t in reports[0].traffic.items() if space == "global") == 2 * X.nbytes


@schedules
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("wait for the load", "race in shared memory|deadlock|mbarrier for"),
        ("wait for the slot", "race in shared memory|deadlock|mbarrier for"),
        ("wait for the product", r"race in shared memory \((read, write|write, read)\)"),
        ("wait for the store", "race in shared memory"),
        ("fence", "no fence.proxy.async"),
        ("release", "deadlock"),
        ("give up registers", "deadlock"),
        ("store out of bounds", "out of bounds"),
    ],
)
def test_fault_is_found_on_any_schedule(fault, message, options):
    with pytest.raises(executor.Fault, match=message), executor.executing(**options):
        squares(fault)(X)


def test_a_late_store_gives_wrong_numbers():
    with pytest.raises(executor.Fault), executor.executing(timing="late") as reports:
        jax.block_until_ready(got := squares("wait for the store")(X))
    assert reports
    assert not np.array_equal(got, SQUARES)


def copy_of(x, index, rows, blocks=1):
    def body(x, out, buffer, barrier):
        plgpu.copy_gmem_to_smem(x.at[index], buffer, barrier)
        plgpu.barrier_wait(barrier)
        out[...] = buffer[...] + lax.axis_index("block").astype(x.dtype)

    shape = jax.ShapeDtypeStruct((rows, 64), x.dtype)
    scratch = [plgpu.SMEM(shape.shape, x.dtype), plgpu.Barrier()]
    with executor.executing():
        return plgpu.kernel(
            body, out_type=shape, scratch_types=scratch, grid=(blocks,), grid_names=("block",)
        )(x)


def test_the_step_of_a_slice_is_dropped():
    np.testing.assert_array_equal(
        copy_of(X, slice(0, 128, 2), 64), X[:64]
    )  # The interpreter gives X[:128:2].


def test_blocks_that_write_one_place():
    with pytest.raises(executor.Fault, match="race in buffer 1"):
        copy_of(X, slice(0, 64), 64, blocks=2)


def test_a_grid_that_the_driver_refuses():
    body = lambda out: None
    kernel = plgpu.kernel(body, out_type=X, grid=(2**16, 2**16), grid_names=("y", "x"))
    with pytest.raises(executor.Fault, match="grid"), executor.executing():
        jax.jit(kernel)()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shift", [0, 1])
def test_a_block_that_reads_what_another_updates_in_place(shift, seed):
    """Whichever of the two goes first."""

    def update(x):
        def body(x):
            block = lax.axis_index("block")
            row = x[block * (1 - shift)]
            pl.when(block == 0 if shift else True)(lambda: x.__setitem__(block, row + 1))
            pl.when(block == 1)(lambda: x.__setitem__(2, row))

        ref = jax.new_ref(x)
        plgpu.kernel(lambda: body(ref), out_type=(), grid=(2,), grid_names=("block",))()
        return jax.freeze(ref)

    racing = pytest.raises(executor.Fault, match="race in buffer 0") if shift else contextlib.nullcontext()
    with racing, executor.executing(seed=seed):
        got = jax.jit(update)(np.zeros((3, 128), np.float32))
    assert shift or got[:, 0].tolist() == [1, 1, 0]


def test_a_mistyped_schedule_is_refused():
    with pytest.raises(ValueError, match="'Early'"), executor.executing(timing="Early"):
        pass
