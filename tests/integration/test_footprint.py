"""The command that counts what a workload compiles to, and the reading of HLO under it."""

import json
import textwrap

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import footprint
from harness import compiler
from pallas_spec.tuning.measure import hlo

pytestmark = pytest.mark.compiling

X, SIZE = jax.ShapeDtypeStruct((1024, 1024), jnp.float32), 4 * 1024 * 1024


def counted(fn, *args, **options):
    return footprint.Footprint.of(compiler.compile_for(fn, *args, **options))


def test_a_fusion_reads_and_writes_once():
    found = counted(lambda x, y: jnp.sin(x) * y + x, X, X)
    assert (found.launches, found.bytes, found.certain) == ({"xla": 1}, {"xla": 3 * SIZE}, True)


def test_a_slice_and_an_update_in_place_count_for_their_part():
    assert counted(lambda x: -x[:8], X).bytes == {"xla": 2 * SIZE // 128}
    update = lambda x, rows: lax.dynamic_update_slice(x, -rows, (8, 0))
    assert counted(update, X, X.update(shape=(8, 1024)), donate=(0,)).bytes["xla"] == pytest.approx(
        2 * SIZE // 128, abs=64
    )


def test_loops_count_for_each_trip_or_say_that_they_cannot():
    loop = lambda x, trips=7: lax.fori_loop(0, trips, lambda _, x: jnp.sin(x), x)
    known, unknown = counted(loop, X, donate=(0,)), counted(loop, X, jnp.int32(7), donate=(0,))
    assert (known.bytes["xla"] // SIZE, known.certain) == (14, True)
    assert (unknown.bytes["xla"] // SIZE, unknown.certain) == (2, False)


def test_a_loops_condition_counts():
    loop = lambda x: lax.while_loop(lambda x: (x @ x).max() < 1, jnp.sin, x)
    assert counted(loop, X).launches["gemm"] == 1


def test_the_larger_branch_counts():
    def branching(*trips):
        loop = lambda count: lambda x: lax.fori_loop(0, count, lambda _, x: jnp.sin(x), x)
        return counted(lambda flag, x: lax.cond(flag, *map(loop, trips), x), jnp.bool_(True), X)

    first, second, small = branching(7, 3), branching(3, 7), branching(3, 4)
    assert first == second and not first.certain
    assert (first.bytes["xla"] - small.bytes["xla"]) // SIZE == 2 * (7 - 4)


@pytest.mark.parametrize("generated", [False, True], ids=["cublas", "triton"])
def test_a_product_is_told_from_a_fusion(generated):
    x = X.update(
        shape=(1024, 256), sharding=jax.sharding.SingleDeviceSharding(*compiler.absent_gpus("h100", 1))
    )
    executable = jax.jit(lambda a, b: a.T @ b).lower(x, x).compile({"xla_gpu_enable_triton_gemm": generated})
    (step,) = (step for step in hlo.steps(executable.as_text()) if step.kind == "gemm")
    assert step.flops == 2 * 256 * 1024 * 256
    assert generated or step.bytes == 4 * (2 * 1024 + 256) * 256


TARGETS = """
import jax, jax.numpy as jnp
import pallas_spec as ps
from pallas_spec import kernels
from pallas_spec.workload import normal

def sharded():
    def one(kind):
        mesh = jax.make_mesh((jax.device_count(),), ("model",), (kind,))
        put = lambda x, *spec: jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))
        args = lambda: (put(normal(0, (256, 512)), "model"), put(normal(1, (512,), jnp.float32)))
        return ps.Workload(name=kind.name, fn=kernels.rms_norm, args=args, grad=(1,))
    return [one(jax.sharding.AxisType.Explicit), one(jax.sharding.AxisType.Auto)]

def ragged():
    mesh = jax.make_mesh((jax.device_count(),), ("x",))
    def exchange(x):
        sizes = jnp.full(mesh.size, len(x) // mesh.size)
        starts = sizes * jnp.arange(mesh.size)
        return jax.lax.ragged_all_to_all(x, -x, starts, sizes, starts, sizes, axis_name="x")
    fn = jax.shard_map(exchange, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"), check_vma=False)
    args = lambda: (jax.device_put(normal(0, (64, 128)), jax.NamedSharding(mesh, jax.P("x"))),)
    return ps.Workload(name="ragged", fn=fn, args=args)

def calling():
    return kernels.softmax(jnp.ones((2**20, 2**12)))  # 16 GB, if it ran.

def broken():
    return ps.Workload(name="broken", fn=lambda x: kernels.softmax(x, 5), args=lambda: (jnp.ones(3),))
"""


@pytest.fixture
def command(tmp_path, capsys):
    (tmp_path / "my_targets.py").write_text(textwrap.dedent(TARGETS))

    def run(*flags):
        flags = [x.replace("FILE", str(tmp_path / "my_targets.py")) for x in flags]
        status, printed = footprint.main([*flags, f"--json={tmp_path / 'out.json'}"]), capsys.readouterr()
        records = json.loads((tmp_path / "out.json").read_text()) if status != 2 else []
        return status, records, printed

    return run


def test_an_op_beside_xla_and_its_peers(command):
    status, records, printed = command("--op=Paged_Attention", "--shapes=4x1024x8x2x64x64")
    found = {x["program"]: x for x in records}
    assert (status, [*found]) == (0, ["pallas_spec", 'backend("xla")', "gather+xla", "gather+cudnn"])
    assert (found["pallas_spec"]["launches"]["kernel"], found["gather+cudnn"]["launches"]["library"]) == (
        1,
        1,
    )
    cache = 2 * 4 * 1024 * 2 * 64 * 2
    assert found["pallas_spec"]["temporary_bytes"] < cache <= found["gather+cudnn"]["temporary_bytes"]
    assert all(x["cpu_seconds"] > 0 for x in records)
    assert "Nothing ran" in printed.out and len(printed.out.splitlines()) == 6


def test_collectives_on_either_kind_of_mesh(command):
    status, records, printed = command("--target=FILE:sharded", "--devices=4")
    assert (status, len(records)) == (0, 4)
    assert [x["collectives"] for x in records] == [{"all-reduce": {"count": 1, "bytes": 4 * 512}}] * 4
    assert printed.out.count("1 all-reduce") == 4


def test_a_ragged_exchange_is_a_collective(command):
    _, records, _ = command("--target=FILE:ragged", "--devices=4")
    assert records[0]["collectives"]["ragged-all-to-all"] == {"count": 1, "bytes": 2 * 16 * 128}


def test_a_target_that_calls_its_model_and_one_that_fails(command):
    status, records, printed = command("--target=FILE:calling", "--target=FILE:broken")
    assert (status, records[0]["launches"]["kernel"]) == (1, 1)
    assert "FAILED: IndexError: softmax" in printed.out


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--device=h900", "Unknown device"),
        ("--op=atention", "mean attention?"),
        ("--devices=2", "lie on 1"),
        ("--interfaces=eager", "under jit"),
    ],
)
def test_mistakes_get_one_line(command, flag, words):
    status, _, printed = command(flag)
    assert (status, printed.out, len(printed.err.splitlines())) == (2, "", 1) and words in printed.err
