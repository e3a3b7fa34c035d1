"""The tuner, with real worker processes, stand-in kernels and an injected timer."""

import dataclasses
import functools
import json
import pickle
import random
import re
import subprocess
import sys
import textwrap
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_spec as ps
from harness import fake_ops, toy_op
from harness.fake_ops import TINY, Valley, double
from pallas_spec import kernels, store
from pallas_spec.descriptors.view import DynamicStride
from pallas_spec.device import DEVICES, local_gpu
from pallas_spec.op import Problem
from pallas_spec.tuning import discovery, tune
from pallas_spec.tuning.autotune import search, tuner
from pallas_spec.tuning.autotune.search import XLA
from pallas_spec.tuning.autotune.search_quality import study
from pallas_spec.tuning.cli import common
from pallas_spec.tuning.cli.tune import run
from pallas_spec.tuning.measure import inputs, worker

pytestmark = pytest.mark.host
BUILT_IN = kernels.suites()
no_gpu = pytest.mark.skipif(bool(local_gpu()), reason="is about machines with no GPU")


def array(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def block(n):
    return store.Entry("mosaic", ps.Config(block=n))


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    """The default store of one test. Workers keep to the CPU, where the stand-ins run."""
    monkeypatch.setenv(store.STORE_VARIABLE, str(tmp_path / "store.json"))
    monkeypatch.setattr(kernels, "suites", lambda: {"double": fake_ops.SUITE})
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setattr(tuner, "KEY_SECONDS", 1e4)  # No outcome depends on the machine's speed.
    monkeypatch.setattr(tuner, "RUN_SECONDS", 1e5)
    monkeypatch.setattr("pallas_spec.tuning.autotune.search_quality.KEY_SECONDS", 1e4)
    ps.reload_store()
    with ps.assume_device(TINY):
        yield tmp_path / "store.json"
    monkeypatch.undo()
    ps.reload_store()


def test_descent_passes_the_seeds_and_the_next_call_uses_the_winner(path):
    jitted = jax.jit(double)
    assert ps.explain(jitted, array(100, 128))[0].config.block == 8
    (result,) = report = tune(jitted, array(100, 128), timer=Valley(best=256))
    assert [entry.config.get("block") for entry in result.trials] == [8, None, 16, 32, 64, 128, 256, 512]
    entry = store.Store.read(path).entries["double v1 | tiny | x=float32[128,128]"]
    assert (entry, entry.details) == (block(256), {"us": 10, "default_us": 60, "xla_us": 100})
    assert " ".join(str(report).split()).endswith("1 60.0 10.0 100.0 - 7 mosaic block=256")
    (call,) = ps.explain(jitted, array(120, 128))
    assert (call.config.block, call.source) == (256, str(path))
    (again,) = tune(jitted, array(100, 128), timer=Valley())
    assert (again.status, again.trials, again.winner) == ("already tuned", {}, block(256))


def test_wrong_and_unwritten_outputs_are_rejected():
    """Each follows a good candidate whose right answer is still in memory, and would be the fastest."""
    faults = ((16, "silent"), (64, "partial"), (128, "wrong"), (256, "refuse"))
    (result,) = tune(
        lambda x: double(x, faults=faults), array(64, 128), timer=Valley(64), search="exhaustive"
    )
    assert {entry.config.block for entry, x in result.trials.items() if x.wrong} == {16, 64, 128}
    assert result.wrong == 3 and "is inf" in result.trials[block(16)].wrong
    assert "no layout" in result.trials[block(256)].error
    assert result.winner == block(32)


def test_a_hang_or_a_crash_costs_only_that_candidate():
    faults = ((16, "hang"), (32, "crash"), (128, "abort"))
    lines = []
    options = dict(timer=Valley(512), timeout_s=8, progress=lines.append, search="exhaustive")
    (result,) = tune(lambda x: double(x, faults=faults), array(8, 128), **options)
    errors = {entry.config.block: x.error for entry, x in result.trials.items() if x.error}
    assert errors.keys() == {16, 32, 128}
    for n, words in {16: "hung", 32: "crashed (Killed)", 128: "exit status 3"}.items():
        assert words in errors[n]
    assert result.winner == block(512)
    assert sum("rejected" in line for line in lines) == 3


def test_one_run_over_keys_that_end_differently(path):
    """XLA wins one, no kernel runs for another, all are wrong for a third, and one has no reference."""
    lock = threading.Lock()
    unsendable = dataclasses.replace(double, name="local", reference=lambda x: lock and x * 2)

    def model(x):
        every = lambda fault: tuple((n, fault) for n in fake_ops.BLOCKS)
        return double(x), double(x, faults=every("oom")), double(x, faults=every("wrong")), unsendable(x)

    fast, broken, wrong, local = tune(model, array(8, 128), timer=Valley(xla=1e-6), max_trials=1)
    assert (fast.winner, fast.configs_tried, wrong.winner) == (XLA, 1, XLA)
    assert broken.status.startswith("failed: no kernel ran") and "out of memory" in broken.status
    assert "top level of an importable module" in local.status
    assert store.Store.read(path).entries.keys() == {fast.task.key, wrong.task.key}
    assert ps.explain(double, array(8, 128))[0].reason == "it won the tuning run"


def test_interrupt_and_resume(path, tmp_path, capsys):
    log, flags = tmp_path / "timed", ["--op=double", "--dtype=fp32", "--shapes=8x128"]
    assert run(flags, timer=Valley(best=8)) == 0
    flags[-1] += ",16x256"
    assert run(flags, timer=Valley(best=1024, interrupt_at=256)) == 130
    assert len(store.Store.read(path).entries) == 1
    assert "the same command goes on" in capsys.readouterr().err

    plot = tmp_path / "search.svg"
    assert run([*flags, f"--plot={plot}"], timer=Valley(best=1024, log=str(log))) == 0
    timed = list(dict.fromkeys(log.read_text().splitlines()))
    assert timed == [f"x=float32[16,256] {n}" for n in (256, 512, 1024, 8, "xla")]
    assert [entry.config.block for entry in store.Store.read(path).entries.values()] == [1024, 8]
    assert "already tuned" in capsys.readouterr().out
    assert "<svg" in plot.read_text() and not list(tmp_path.glob("*.unfinished"))


def test_the_checkpoint_of_an_interrupted_format_1_run_resumes(path, tmp_path):
    trial = lambda n: f"scale v1 | tiny | float32[8,128] float32[128] tried with mosaic block={n} stages=2"
    entries = {
        trial(n): {"backend": "mosaic", "config": {"block": n, "stages": 2}, "us": us}
        for n, us in {128: 21, 64: 31}.items()
    }
    checkpoint = path.with_name("store.json.unfinished")
    checkpoint.write_text(json.dumps({"pallas_spec_store": 1, "entries": entries}))
    (result,) = tune(toy_op.scale, array(8, 128), array(128), timer=Valley(best=256))
    saved = [store.Entry("mosaic", ps.Config(block=n, stages=2)) for n in (128, 64)]
    assert [result.trials[entry].seconds for entry in saved] == pytest.approx([21e-6, 31e-6])  # Not 20, 30.
    assert result.winner.config.block == 256 and not checkpoint.exists()


def test_a_short_budget_goes_to_the_costliest_key():
    def model(x, y):
        return double(x), jax.lax.fori_loop(0, 50, lambda _, y: double(y), y)

    once, often = tune(model, array(16, 128), array(8, 128), timer=Valley(), budget_s=1e-3)
    assert (often.task.count, often.status, often.configs_tried) == (50, "tuned", 1)
    assert (once.status, once.winner) == ("out of time", None)


def test_a_scripts_own_ops_and_triton_kernels_are_tuned(path, tmp_path):
    """They live in __main__, which the worker does not run again."""
    pytest.importorskip("triton")
    script = """
        import jax, triton, pallas_spec as ps, harness.fake_ops
        from pallas_spec.tuning import tune
        print("started")

        @triton.jit
        def kernel(x):
            pass

        def run(problem, config, x):
            assert isinstance(kernel, triton.JITFunction) and kernel.arg_names == ["x"]
            return problem.options["activation"](x.materialize())

        def reference(x, activation):
            assert activation is jax.nn.silu
            return activation(x)

        space = lambda problem: {"block": (64, 128)}
        kernels = [ps.Kernel(backend="mosaic", run=run), ps.Kernel(backend="triton", run=run, space=space)]
        op = ps.Op(name="mine", reference=reference, axes="r w -> r w", kernels=kernels)
        with ps.assume_device("a100"):
            x = jax.ShapeDtypeStruct((8, 128), "bfloat16")
            transposed = lambda x: op(ps.view(x).T, activation=jax.nn.silu)
            tune(transposed, x, timer=harness.fake_ops.Valley(128), budget_s=1e4)
    """
    (tmp_path / "script.py").write_text(f"import sys; sys.path += {sys.path}\n" + textwrap.dedent(script))
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "started\n"), done.stderr
    assert "rejected" not in done.stderr and "failed" not in done.stderr
    assert list(store.Store.read(path).entries.values()) == [store.Entry("triton", ps.Config(block=128))]


def test_calls_that_only_the_winner_makes_are_tuned_too():
    @functools.cache
    def sizes(problem):
        return {"block": (8, 16)}

    def in_chunks(problem, config, x):
        return jnp.concatenate(list(map(double, x.materialize().reshape(-1, config.block, 128))))

    outer = dataclasses.replace(
        double, name="outer", kernels=[ps.Kernel(backend="mosaic", run=in_chunks, space=sizes)]
    )
    report = tune(outer, array(32, 128), timer=Valley(best=16), max_trials=2)
    assert [(result.task.key[-8:], result.task.count, result.winner) for result in report] == [
        ("[32,128]", 1, block(16)),
        ("2[8,128]", 4, block(16)),
        ("[16,128]", 2, block(16)),
    ]


def test_study(path):
    (finding,) = found = study([fake_ops.workload(8, 128)], timer=Valley(best=128))
    assert (finding.first, finding.guided) == (pytest.approx(5), 1)
    assert (finding.configs, finding.trials, finding.trials_to_result, finding.unseeded) == (8, 6, 5, 4.5)
    assert "missed" in str(found) and not path.exists()


def toy_space():
    return discovery.find_tasks(TINY, toy_op.scale, array(8, 128), array(128))[0].space


def test_a_step_that_is_illegal_alone_moves_another_field_too():
    around = toy_space().neighbours(store.Entry("mosaic", ps.Config(block=128, stages=4)))
    assert [tuple(entry.config.values()) for entry in around] == [(128, 2), (64, 4), (256, 2)]


def test_random_search_is_seeded_and_complete():
    space = toy_space()
    order = lambda seed: [x for batch in search.unseeded(space, [], {}, random.Random(seed)) for x in batch]
    assert order(0) == order(0) != order(1)
    assert sorted(order(0), key=space.all.index) == space.all and len(space.all) == 5


def keys(subject, *args):
    return {
        task.key.replace(" v1 | tiny |", ""): task.count
        for task in discovery.find_tasks(TINY, subject, *args)
    }


def test_targets_are_neither_run_nor_allocated():
    before = sum(x.nbytes for x in jax.live_arrays())
    assert keys([fake_ops.huge_model]) == {"double x=float32[1024,128]": 5}
    assert keys([fake_ops.small_model]) == {"double x=float32[8,128]": 2}
    assert sum(x.nbytes for x in jax.live_arrays()) <= before + 1024


def test_discovery_finds_backward_calls_and_skips_explicit_configs():
    def loss(x, w):
        return toy_op.scale(toy_op.scale(x, w, config={"block": 64})[:3], w).sum()

    assert keys(jax.grad(loss), array(8, 128), array(128)) == {
        "scale x0=float32[4,128] x1=float32[128]": 1,
        "scale_backward x0=float32[3,128] x1=float32[128] x2=float32[3,128]": 1,
        "scale_backward x0=float32[8,128] x1=float32[128] x2=float32[8,128]": 1,
    }


def test_discovery_of_shards_needs_no_devices():
    def target():
        with jax.sharding.use_abstract_mesh(AbstractMesh((16,), ("data",), (AxisType.Explicit,))):
            return toy_op.scale(jnp.zeros((1024, 128), out_sharding=P("data")), jnp.zeros(128))

    assert keys(target) == {"scale x0=float32[64,128] x1=float32[128]": 1}


def test_discovery_of_shards_under_auto_axes():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu")[:4])
    x = jax.ShapeDtypeStruct((1024, 128), jnp.float32, sharding=NamedSharding(mesh, P("data")))
    assert keys(toy_op.scale, x, array(128)) == {"scale x0=float32[256,128] x1=float32[128]": 1}
    assert keys(toy_op.scale, array(1024, 128), array(128)) == {
        "scale x0=float32[1024,128] x1=float32[128]": 1
    }

    def target():
        rows = jax.lax.with_sharding_constraint(jax.random.normal(jax.random.key(0), (64, 128)), x.sharding)
        return toy_op.scale(rows, jnp.ones(128))

    assert keys(target) == {"scale x0=float32[16,128] x1=float32[128]": 1}
    test_discovery_of_shards_needs_no_devices()  # Whose shards have the shape of these whole rows.


def test_operands_keep_their_views():
    base, late = array(4, 6), DynamicStride(jax.ShapeDtypeStruct((), jnp.int32), 2)
    sample = lambda problem, views, rng: (jnp.arange(12.0).reshape(3, 4), views[1])
    op = dataclasses.replace(double, axes="x: rows width, y: m n -> rows width", sample=sample)
    problem = ps.Problem(op, (ps.view(base).T[1:4], ps.View(base, (4, 5), (late, 1))), {}, TINY)
    x, y = inputs.sampled(problem, 0, inputs.random_operands(problem, 0))
    assert (x.strides, x.offset, int(y.strides[0].value)) == ((1, 6), 1, 6)
    np.testing.assert_array_equal(x.materialize(), np.arange(12).reshape(3, 4))


def command(capsys, *flags):
    status = run(list(flags))
    return status, *capsys.readouterr()


DRY = ("--dry_run", "--device=h100")


def test_dry_run_lists_seeds_and_objections(path, tmp_path, capsys):
    (tmp_path / "dry_model.py").write_text(
        "import jax.numpy as jnp\nfrom harness.toy_op import scale\n"
        "def step(): return scale(jnp.ones((8, 128)), jnp.ones(128))"
    )
    near = {
        "scale v1 | h100 | x0=float32[16,128] x1=float32[128]": store.Entry(
            "mosaic", ps.Config(block=256, stages=2)
        )
    }
    before = store.update(path, near).text()
    status, out, _ = command(capsys, f"--target={tmp_path}/dry_model.py:step", *DRY)
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert status == 0 and path.read_text() == before
    assert lines[3].startswith("1 mosaic block=128 stages=2") and lines[7].endswith("stored")
    assert lines[-2:] == [
        "mosaic: 5 of 6 configs are legal",
        "not block=256 stages=4: it needs too much shared memory",
    ]
    _, out, _ = command(capsys, "--op=double", "--shapes=8x8", "--seed_config={'block': 512}", *DRY)
    assert "block=512 512.0 given" in " ".join(out.split())


def test_dry_run_shows_the_blocks_of_each_seed(monkeypatch, capsys):
    monkeypatch.setattr(kernels, "suites", lambda: BUILT_IN)
    status, out, _ = command(capsys, "--op=matmul", "--shapes=4096x4096x4096", *DRY)
    seeds = re.findall(r"^ +(\d+) +gemm_sm90 (.*)", out, re.MULTILINE)
    blocks = dict(re.findall(r"blocks of (\d+): (.*)", out))
    assert status == 0 and len(seeds) >= 4
    for number, config in seeds:
        size = dict(re.findall(r"block_(\w)=(\d+)", config))
        assert f"bfloat16[{size['m']},64]/swizzle 128" in blocks[number]
        assert f"bfloat16[64,{size['n']}]/swizzle 128" in blocks[number]


def test_check(path, capsys):
    flags = ("--target=harness.fake_ops:huge_model", "--check", "--device=h100")
    status, out, _ = command(capsys, *flags)
    assert status == 1 and "double v1 | h100 | x=float32[1024,128]" in out
    store.update(path, {"double v1 | h100 | x=float32[1024,128]": block(64)})
    assert command(capsys, *flags)[:2] == (0, "")


@pytest.mark.parametrize("timer", ["wall", "cupti"])
def test_a_worker_in_which_cuda_does_not_start_times_nothing(timer, path, monkeypatch, capsys):
    """The parent sees a stand-in GPU, and its worker only the CPU."""
    for module in ("measure.supervisor", "cli.tune"):
        monkeypatch.setattr(f"pallas_spec.tuning.{module}.local_gpu", lambda: TINY)
    status, out, err = command(capsys, "--op=double", "--shapes=8x128", f"--timer={timer}")
    assert status == 1 and "Unknown backend cuda" in out + err
    assert not path.exists()


@no_gpu
def test_a_real_run_without_a_gpu_stores_nothing(tmp_path, capsys):
    status, out, err = command(capsys, "--op=double", "--shapes=8x8")
    assert (status, out, list(tmp_path.iterdir())) == (1, "", [])
    assert err == "pallas-tune: JAX finds no NVIDIA GPU here, so nothing was measured or stored.\n"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--op=dubble --shapes=8x8", "Did you mean double?"),
        ("--op=double", "takes ROWSxWIDTH, as in --shapes=256x256"),
        ("--op=double --shapes=8x8x8", "'8x8x8' is no shape"),
        ("--op=double --shapes=4,096x4,096", "not thousands"),
        ("--op=double --shapes=0x8", "from 1 to"),
        ("--op=double --shapes=8x99999999999", "from 1 to"),
        ("--op=double --shapes=8x7", "must be even"),
        ("--op=double --shapes=" + "8x8," * 1001, "1 to 1000 shapes"),
        ("--op=double --shapes=8x8 --dtype=bflaot16", "Did you mean bfloat16?"),
        ("--op=double --shapes=8x8 --budget=5", "Did you mean budget_s?"),
        ("--op=double --shapes=8x8 --budget_s=nan", "budget_s"),
        ("--op=double --shapes=8x8 --search=best", "guided, exhaustive, random"),
        ("--op=double --shapes=8x8 --device=tpu", "Choose from h100"),
        ("--op=double --shapes=8x8 --plot=nowhere/a.png", "a folder that exists"),
        ("--op=double --shapes=8x8 --seed_config=block=7 --dry_run --device=h100", "block is one of"),
        ("--op=double --shapes=8x8 --seed_config=block", "reads like"),
        ("--op=double --shapes=8x8 --check --dry_run", "Give one"),
        ("--op=double --shapes=8x8 --store=/dev/null", "not a regular file"),
        ("--op=double --shapes=8 x 8", "in quotes"),
        ("--target=harness.fake_ops", "module:function"),
        ("--target=harness.fake_ops:huge_modle", "Did you mean huge_model?"),
        ("--target=harness.fake_ops:reference --dry_run --device=h100", "takes no arguments"),
        ("--target=absent_module:f", "No module named"),
        ("--flagfile=absent.flags", "cannot be read"),
        ("--retune", "Say what to tune"),
    ],
    ids=lambda text: text[-30:],
)
def test_mistakes_get_one_line(flags, words, capsys):
    status, out, err = command(capsys, *flags.split())
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert words in err


def test_a_foreign_store_is_refused_before_anything_else(path, capsys):
    path.write_text('{"name": "my package"}')
    status, _, err = command(capsys, "--op=double", "--shapes=8x8")
    assert status == 2 and str(path) in err and json.loads(path.read_text()) == {"name": "my package"}


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbf--op=double\r\n\r\n--shapes=8x16,32x64\r\n",
        "--op=double\n--shapes=8x16,32x64".encode("utf-16"),
        b"# ours\r  --OP = Double  # the op\r--shapes 8X16\r--shapes='32 x 64'\r",
        "--op double --shapes=“8 × 16; 32*64,” \\\n// end\n".encode(),
    ],
)
def test_flagfiles_as_people_save_them(data, tmp_path, capsys):
    (tmp_path / "my flags").write_bytes(data)
    plain = command(capsys, "--op=double", "--shapes=8x16,32x64", *DRY)
    assert plain[0] == 0 and command(capsys, "--flagfile", str(tmp_path / "my flags"), *DRY) == plain


def test_flagfile_limits(tmp_path, capsys):
    file = tmp_path / "flags"
    contents = {
        f"--flagfile={file}": "name each other",
        "#" * (common.MAX_FLAGFILE_BYTES + 1): "larger than 1 MiB",
        "--retune\n" * 20_000: "more than 10000 flags",
        "\nop: double": "line 2",
    }
    for text, words in contents.items():
        file.write_text(text)
        assert words in command(capsys, f"--flagfile={file}")[2]


def test_help(capsys):
    status, out, _ = command(capsys, "--help")
    assert status == 0 and "--dry_run" in out and "--flagfile" in out


@pytest.mark.parametrize("suite", BUILT_IN.values(), ids=list(BUILT_IN))
def test_each_built_in_op_reaches_a_worker_with_operands_that_make_sense(suite):
    """Only the reference runs, on what the op's `sample` makes of random operands."""
    tasks = discovery.find_tasks(DEVICES["h100"], list(suite.small))
    assert tasks
    for task in tasks:
        case = pickle.loads(worker._dumps(inputs.case_of(task.problem, 0)))
        with ps.backend("xla"):
            operands = case.finish(jax.jit(case.inputs)())
            results = jax.tree.leaves(jax.jit(case.program(case.reference).fn)(*operands))
        assert (
            Problem.of(task.problem.op, operands, task.problem.options, task.problem.device) == task.problem
        )
        assert all(np.isfinite(x).all() for x in results) and any(x.any() for x in results), task.key


def test_discovery_skips_calls_that_leave_no_choice():
    q, x, w = (jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in ((2, 1024, 4, 64), (1024, 1024), (1024, 1024)))
    on_cudnn = lambda q: kernels.attention(q, q, q, implementation="cudnn").sum()
    assert not keys(jax.grad(on_cudnn), q)
    ops = {key.split()[0] for key in keys(jax.grad(lambda x, w: kernels.gated_mlp(x, w, w, w).sum()), x, w)}
    assert "gated_mlp_backward" in ops and "gated_mlp" not in ops
