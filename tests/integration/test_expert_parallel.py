"""`kernels.moe` with its experts sharded: values on 8 CPU devices and in two processes, bytes for 8 H100s.

Run as a script, this file is one of those two processes.
"""

import contextlib
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_spec as ps
from harness import compiler, executor, small_gpu
from harness.arrays import assert_close, random_like
from harness.meshes import collectives, make_mesh, received_bytes
from harness.mixtures import dense, moe, operands
from harness.op_calls import TOLERANCE, with_gradients
from harness.processes import outputs_of_script
from pallas_spec.kernels import layers, suites

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("exact_products")]
D, M = "data", "model"
MODES = "explicit", "auto", "in_shardings"


def specs(tokens, experts, hidden=None):
    inward = P(experts, None, hidden)
    return [*[P(*tokens)] * 3, inward, inward, *[P(experts, hidden)] * 3, P(experts)]


# With the mode that `--draws=1` takes. More draws take all.
LAYOUTS = {
    "tokens on the experts' axes": (specs([(D, M)], (D, M)), "in_shardings"),
    "tokens on another axis": (specs([M], D), "auto"),
    "replicated tokens": (specs([], (D, M)), "explicit"),
    "sequence on the experts' axis": (specs([M, D], D), "auto"),
    "tensor parallelism, whole biases": ([*specs([D], D, M)[:6], P(), P(), P()], "explicit"),
    "tensor parallelism on Auto axes": (specs([D], D, M), "auto"),
}
# The tokens weigh more than the experts, so gathering the experts would move fewer bytes.
ARGS = operands((8, 32), 2, 8, 12, 6, np.float32, biases=True)


def skewed(args):
    """Every choice is of one expert, so its device takes all rounds, and the others have no row."""
    return [args[0], np.full_like(args[1], len(args[3]) - 1), *args[2:]]


def compiled_step(mesh, mode, layout, args, **lowering):
    shardings = [NamedSharding(mesh, spec) for spec in layout[: len(args)]]
    hidden = mode == "in_shardings"
    types = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=None if hidden else s)
        for x, s in zip(args, shardings)
    ]
    with contextlib.nullcontext() if hidden else jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(with_gradients(moe), in_shardings=shardings).trace(*types).lower(**lowering).compile()


def kind_of(mode):
    return AxisType.Explicit if mode == "explicit" else AxisType.Auto


expected = jax.jit(with_gradients(dense))


@pytest.mark.parametrize("name", LAYOUTS)
def test_tokens_travel_and_experts_stay_at_any_skew(name, pytestconfig):
    layout, first = LAYOUTS[name]
    for mode in MODES if pytestconfig.getoption("draws") > 1 else [first]:
        step = compiled_step(make_mesh(kind_of(mode)), mode, layout, ARGS)
        for args in (ARGS, skewed(ARGS)):
            assert_close(step(*args), expected(*args))
        found = collectives(step)
        assert set(found) <= {"all-gather", "all-reduce", "reduce-scatter"}
        gathered = [array for array in found.get("all-gather", ()) if array.count(",") > 1]  # No bias.
        assert all(",32," in array for array in gathered), found  # Only tokens have a sequence.


def test_an_experts_gradient_is_not_rounded_again_in_each_round():
    """Two experts of one device take 32 rounds each."""
    args = operands((8, 1024), 1, 16, 8, 8, jnp.bfloat16)
    args[1] %= 2
    shardings = [NamedSharding(make_mesh(AxisType.Explicit), spec) for spec in specs([], (D, M))[:6]]
    step = lambda factor: with_gradients(functools.partial(moe, capacity_factor=factor))
    many, one = (jax.jit(step(factor))(*jax.device_put(args, shardings)) for factor in (0.1, 8))
    for a, b in zip(*(jax.tree.leaves(x)[-3:] for x in (many, one))):
        assert np.linalg.norm(np.float32(a) - np.float32(b)) < 2**-8 * np.linalg.norm(np.float32(b))


def test_the_kernels_take_further_rounds():
    mesh = jax.make_mesh((1, 2), (D, M), (AxisType.Explicit,) * 2, devices=jax.devices("cpu")[:2])
    args = skewed(operands((2, 34), 2, 2, 64, 64))
    with ps.assume_device(small_gpu()), executor.executing() as reports:
        got = jax.block_until_ready(compiled_step(mesh, "explicit", specs([M], M), args)(*args))
    assert_close(got, expected(*args), TOLERANCE)
    assert sum("moe_gated_unit" in str(report) for report in reports) == 2 + 2  # The later round runs twice.


def test_per_example_gradients_on_a_mesh_that_only_in_shardings_names():
    """What one device would save is in an order that no shard has, so it must not reach the backward."""
    per_example = lambda fn: jax.vmap(with_gradients(fn), (0, 0, 0, *[None] * 6))
    shardings = [NamedSharding(make_mesh(AxisType.Auto), spec) for spec in specs([None, M], D)]
    assert_close(jax.jit(per_example(moe), in_shardings=shardings)(*ARGS), jax.jit(per_example(dense))(*ARGS))


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=lambda kind: kind.name)
def test_the_layers_router_gathers_nothing(kind):
    layer = nnx.eval_shape(lambda: layers.MoE(12, 6, 8, 2, rngs=nnx.Rngs(0)))
    loss = lambda layer, x: sum(result.sum() for result in layer(x))
    with jax.set_mesh(make_mesh(kind)):
        step = jax.jit(jax.grad(loss)).lower(random_like(layer), jax.device_put(ARGS[0], P(D))).compile()
    assert set(collectives(step)) == {"all-reduce"}


@pytest.mark.compiling
def test_the_boards_bytes_on_eight_h100s():
    mesh = jax.sharding.Mesh(compiler.absent_gpus("h100", 8), (D,), axis_types=(AxisType.Explicit,))
    x, experts, weights, *_ = args = jax.eval_shape(suites()["moe"].board[0].args)
    with compiler.target("h100"), compiler.without_bodies():
        step = compiled_step(mesh, "explicit", specs([D], D), args, lowering_platforms=("cuda",))
    assert set(collectives(step)) == {"all-gather", "reduce-scatter"}
    assert received_bytes(step) == 7 / 8 * (4 * 2 * x.size + 4 * experts.size + 2 * 4 * weights.size)
    assert step.memory_analysis().temp_size_in_bytes < 700e6


def test_two_processes():
    outputs = outputs_of_script(__file__)
    assert all("4 devices agree" in output for output in outputs), outputs


def one_of_two_processes(address, process):
    jax.distributed.initialize(address, 2, int(process))
    mesh, layout = jax.make_mesh((4,), (D,), (AxisType.Auto,)), specs([D], D)
    step = compiled_step(mesh, "auto", layout, ARGS)
    for args in (ARGS, skewed(ARGS)):
        placed = [
            jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), x.__getitem__)
            for x, spec in zip(args, layout)
        ]
        for got, want in zip(jax.tree.leaves(step(*placed)), jax.tree.leaves(expected(*args)), strict=True):
            for shard in got.addressable_shards:
                assert_close(shard.data, np.asarray(want)[shard.index])
    print(f"{jax.device_count()} devices agree")


if __name__ == "__main__":
    one_of_two_processes(*sys.argv[1:])
