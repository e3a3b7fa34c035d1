"""The benchmark, with real worker processes, stand-in kernels and an injected timer."""

import dataclasses
import functools
import itertools
import json
import os
import signal
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.mosaic.gpu import profiler

import pallas_spec as ps
from harness import compiler, fake_ops
from harness.fake_ops import TINY, ByName, double, reference
from pallas_spec import kernels, store
from pallas_spec.device import DEVICES, local_gpu
from pallas_spec.tuning import bench, discovery, formatting
from pallas_spec.tuning.benchmark.report import Report
from pallas_spec.tuning.benchmark.rows import Row, ceiling_rows
from pallas_spec.tuning.cli.bench import run
from pallas_spec.tuning.measure import accuracy, timer
from pallas_spec.tuning.measure.runner import Outcome

pytestmark = pytest.mark.host
HOSTILE = "<b>a|b</b> $x^$ \x1b[2J [c](http://d)"


def absent(x):
    import a_library_that_is_not_installed  # noqa: F401


def numpy_step(x):
    return jnp.asarray(np.asarray(x) * 2)


numpy_step.whole_step = True


def crashing(x):
    return fake_ops.BEHAVIOURS["crash"](x)


def rows():
    work = functools.partial(fake_ops.workload, 8, 128)
    peers = {"natural": reference, "absent": absent, "numpy": numpy_step, "sloppy": lambda x: x * 2.01}
    return [
        work(name="full", peers=peers, forms={"deterministic": double}, target="1.5x"),
        fake_ops.workload(8, 4096, name=HOSTILE, fn=reference),
        work(name="wrong", forms={"deterministic": fake_ops.BEHAVIOURS["partial"]}),
        work(name="crashing peer", peers={"crashing": crashing, "natural": reference}),
        work(name="no reference", fn=fake_ops.refuse),
        fake_ops.workload(64, 64, name="gradient", fn=jnp.tanh, grad=(0,)),
    ]


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """One run of the command over every kind of row."""
    folder = tmp_path_factory.mktemp("bench")
    store.update(
        folder / "store", {"double v1 | tiny | x=float32[8,128]": store.Entry("mosaic", ps.Config(block=64))}
    )
    micros = {"untuned": 40, "tuned": 20, "deterministic": 30, "natural": 50, "sloppy": 60, "plain": 10}
    files = {"store": "store", "json": "out.json", "markdown": "out.md", "plot": "out.svg"}
    flags = [
        "--op=all",
        "--target=harness.fake_ops:small_model",
        "--repeats=3",
        "--jobs=4",
        "--interfaces=jit,Eager",
    ]
    with pytest.MonkeyPatch.context() as patch, ps.assume_device(TINY):
        patch.setenv("JAX_PLATFORMS", "cpu")  # For the workers: the stand-ins run there.
        patch.setattr(
            kernels, "suites", lambda: {"double": dataclasses.replace(fake_ops.SUITE, board=rows())}
        )
        status = run(
            flags + [f"--{flag}={folder / name}" for flag, name in files.items()],
            timer=ByName(micros, str(folder / "log")),
        )
    data = json.loads((folder / "out.json").read_text())
    by_name = {(row["workload"], row["interface"]): row for row in data["rows"]}
    return types.SimpleNamespace(status=status, folder=folder, data=data, rows=by_name)


def test_a_row_has_ours_apart_and_the_best_peer_that_ran(measured):
    row = measured.rows["full", "jit"]
    assert {name: (x["served"], round(x["speedup"], 2)) for name, x in row["ours"].items()} == {
        "untuned": ("mosaic", 1.25),
        "tuned": ("mosaic", 2.5),
        "deterministic": ("mosaic", 1.67),
    }
    assert (row["best_peer"], row["verdict"]) == ("natural", "ahead")
    assert row["ours"]["untuned"]["compile_seconds"] > 0 and row["ours"]["untuned"]["temporary_bytes"] >= 0
    peers = row["peers"]
    assert peers["absent"]["seconds"] is None and "No module named" in peers["absent"]["error"]
    assert peers["sloppy"]["seconds"] and peers["sloppy"]["wrong"]
    assert peers["numpy"]["seconds"] and not peers["numpy"]["wrong"]
    assert "ahead; missing: absent" in (measured.folder / "out.md").read_text()


def test_ceilings(measured):
    assert measured.data["ceilings"] == pytest.approx(
        {"copy": 40 * 4096 / 100e-6, "matmul": 2 * 256**3 / 100e-6}
    )
    assert measured.rows["full", "jit"]["share_of_ceiling"] == pytest.approx(8192 / (40 * 4096) * 100 / 20)


def test_repeats_are_interleaved(measured):
    lines = [line.split("\t") for line in (measured.folder / "log").read_text().splitlines()]
    order = [label for case, label in lines if "crashing peer" in case]
    names = ["untuned", "tuned", "xla", "natural"]
    assert order == [*names, *names[1:], *names[:1], *names[2:], *names[:2]]


def test_a_wrong_result_gets_no_time_and_fails_the_run(measured):
    row = measured.rows["wrong", "jit"]
    assert (row["verdict"], row["ours"]["deterministic"]["seconds"], measured.status) == ("WRONG", None, 1)


def test_faults_stay_in_their_row(measured):
    assert "crashed" in measured.rows["crashing peer", "jit"]["peers"]["crashing"]["error"]
    assert measured.rows["crashing peer", "jit"]["verdict"] == "ahead"
    assert "no layout" in measured.rows["no reference", "jit"]["problem"]


def test_a_row_that_xla_served_is_no_win(measured):
    row = measured.rows["gradient", "jit"]
    assert (row["verdict"], list(row["ours"])) == ("xla served", ["untuned"])


def test_eager_and_model_rows_and_the_gaps(measured):
    assert measured.rows["full", "eager"]["verdict"] == "ahead"
    assert measured.rows["step", "model"]["verdict"] == "behind"
    assert measured.rows["x=float32[8,128]", "call"]["count"] == 2
    first = measured.data["gaps"][0]
    assert (first["row"], first["peer"]) == ("model step (model)", pytest.approx(10e-6))


def test_names_stay_text(measured):
    markdown = (measured.folder / "out.md").read_text()
    assert r"\<b\>a\|b\</b\> \$x^\$ ?\[2J \[c\](http\://d)" in markdown and "\x1b" not in markdown
    assert "<b>" not in (measured.folder / "out.svg").read_text()
    assert formatting.escaped("rms_norm _x_") == r"rms_norm \_x\_"


def test_a_form_that_needs_an_absent_extra_is_missing_and_no_failure():
    forms = {"on triton": fake_ops.on_an_absent_backend}
    with ps.assume_device(TINY):
        report = bench([fake_ops.workload(8, 128, forms=forms)], timer=ByName({"untuned": 50}), repeats=1)
    assert (report.failed, report.rows[0].verdict) == (False, "ahead")
    assert "ahead; missing: on triton" in str(report) and "it is not installed" in str(report)


def test_a_target_that_calls_its_model_is_refused_without_running_it(capsys):
    assert run(["--target=harness.fake_ops:huge_model", "--dry_run"]) == 2
    assert "returns a ps.Workload or a list of them, but got arrays" in capsys.readouterr().err


def test_the_budget_ends_a_run_that_hangs():
    hanging = fake_ops.workload(8, 128, fn=fake_ops.BEHAVIOURS["hang"])
    with ps.assume_device(TINY):
        report = bench([hanging], timer=ByName({}), budget_s=5, timeout_s=1e4)
    assert report.rows[0].verdict == "out of time" and report.failed and "out of time" in str(report)


def test_a_worker_that_hangs_while_it_compiles_holds_up_no_other():
    stuck = fake_ops.workload(8, 128, name="stuck", peers={"sleeper": fake_ops.Sleeper()})
    lines = []

    def finished(row):
        if row.workload.name == "copy":
            raise KeyboardInterrupt

    with ps.assume_device(TINY):
        options = dict(timer=ByName({}), timeout_s=2, jobs=4, finished=finished, progress=lines.append)
        report = bench([fake_ops.workload(8, 128), stuck], **options)
    assert "stuck (jit) failed, as it hung: idle for 2 s" in lines[0]
    assert "copy" in report.ceilings


def test_ctrl_c_keeps_the_report():
    interrupt = lambda _: os.kill(os.getpid(), signal.SIGINT)
    with ps.assume_device(TINY):
        assert bench([fake_ops.workload(8, 128)], timer=ByName({}), progress=interrupt).interrupted


def test_gaps_count_how_often_a_call_runs():
    def row(name, count, ours, theirs):
        outcomes = {"untuned": Outcome(ours, served="mosaic"), "xla": Outcome(theirs)}
        work = fake_ops.workload(1, 1, name=name, bytes=0)
        return Row(op="op", workload=work, count=count, ours=["untuned"], outcomes=outcomes, problem=None)

    report = Report(TINY, "", "", [row("rare", 1, 9, 5), row("level", 99, 1.01, 1), row("often", 10, 2, 1)])
    assert [(gap["row"], gap["peer"]) for gap in report.gaps()] == [
        ("op often (jit)", 10),
        ("op rare (jit)", 4),
    ]


def test_random_shapes_are_seeded_valid_and_both_small_and_large():
    def draw(seed):
        drawn = itertools.islice(discovery.random_workloads(fake_ops.SUITE, jnp.float32, seed), 8)
        return [tuple(map(int, work.name.split("x"))) for work in drawn]

    shapes = draw(0)
    assert shapes == draw(0) != draw(1) and len(set(shapes)) == 8
    assert all(width % 2 == 0 for _, width in shapes)
    assert all(max(shape) <= 128 for shape in shapes[::2]) and all(
        min(shape) >= 128 for shape in shapes[1::2]
    )


def test_a_larger_tile_forgives_a_lucky_row_but_not_a_wrong_one():
    exact = np.ones((4, 128)) * [[0], [1], [1], [1]]
    plain = exact.astype(np.float32)
    noisy, wrong = (plain + np.float32([[error], [0], [0], [0]]) for error in (1e-7, 1e-5))
    assert accuracy.mismatch(noisy, plain, exact) and accuracy.mismatch(wrong, plain, exact, tile=256)
    assert accuracy.mismatch(noisy, plain, exact, tile=256) is None


def test_a_model_is_compared_as_a_whole():
    plain = [np.array([1.0, -np.inf, 2.0]), np.array([1e-9, 0.0])]
    assert accuracy.divergence([plain[0] * 1.01, -plain[1]], plain) is None
    for bad in (plain[0] * 1.3, plain[0] * np.nan, plain[0][:2]):
        assert accuracy.divergence([bad, plain[1]], plain)


def test_flax_rows_compare_like_with_like():
    pytest.importorskip("flax")
    from pallas_spec.tuning.benchmark.flax_rows import WORKLOADS

    for op, work in WORKLOADS.items():
        inputs = jax.eval_shape(work.inputs)
        with ps.assume_device("h100"):
            assert op in [call.op for call in ps.explain(work.step(), *inputs)]
        with ps.backend("xla"):
            assert jax.eval_shape(work.step(), *inputs) == jax.eval_shape(
                work.step(work.peers["flax"]), *inputs
            )


def test_the_ceilings_are_large_on_an_h100():
    shapes = {
        x.workload.name: jax.eval_shape(x.workload.args)[0].shape for x in ceiling_rows(DEVICES["h100"])
    }
    assert shapes == {"copy": (128_000, 4096), "matmul": (8192, 8192)}


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ("--interfaces=eagre", 2, "Did you mean eager?"),
        ("--dtype=f32", 2, "needs --op and --shapes"),
        ("--match=nothing", 2, "No row is left"),
        ("--json=nowhere/out.json", 2, "a folder that exists"),
        ("--plot=out.txt", 2, ".png, .svg or .pdf"),
        ("--random=101", 2, "random=101"),
        ("--target=os:getcwd", 2, "returns a ps.Workload"),
        *([] if local_gpu() else [("--op=double", 1, "no NVIDIA GPU")]),
    ],
)
def test_mistakes_get_one_line(flags, status, words, capsys, monkeypatch):
    monkeypatch.setattr(kernels, "suites", lambda: {"double": fake_ops.SUITE})
    assert run(flags.split()) == status
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 1) and words in err


class Counting:
    device, memcpy_bytes, calls = TINY, 0, 0

    def __call__(self):
        self.calls += 1


def test_device_time_through_jaxs_own_profiler(monkeypatch):
    """Only the C++ extension is replaced. The run has a kernel of the same name as the eviction's."""
    timed, events = Counting(), []
    records = iter([[("reduce", 9.0)], [("reduce", 9.0), ("ours", 1.0), ("reduce", 0.5)]])
    extension = types.SimpleNamespace(
        _cupti_init=lambda: events.append(timed.calls),
        _cupti_get_timings=lambda finalize: events.append((timed.calls, finalize)) or next(records),
    )
    monkeypatch.setattr(profiler, "mosaic_gpu_lib", types.SimpleNamespace(_mosaic_gpu_ext=extension))
    monkeypatch.setattr(timer, "_evictor", timer._evictor.__wrapped__)
    timed.memcpy_bytes = 1_000_000
    assert timer.device_time(timed) == pytest.approx(1.5e-3 + 2e-3)
    assert events[2:] == [1, (2, False)]


def test_wall_time_is_the_mean_of_queued_calls(monkeypatch):
    timed = Counting()
    monkeypatch.setattr(timer, "time", types.SimpleNamespace(perf_counter=lambda: timed.calls * 0.003))
    assert (timer.wall_time(timed), timed.calls) == (pytest.approx(0.003), 8)


@pytest.mark.compiling
def test_memcpys_are_found_in_a_gpu_module():
    def fn(table, a, b):
        return table.at[a[0, 0].astype(int)].set(1), jax.lax.fori_loop(0, 5, lambda _, c: c[::-1], (a, b))

    x = jax.ShapeDtypeStruct((32, 32), jnp.bfloat16)
    hlo = compiler.compile_for(fn, jax.ShapeDtypeStruct((1024, 1024), jnp.float32), x, x).as_text()
    swaps = 5 * 3 * 2048
    assert 2**22 + swaps <= timer.memcpy_bytes(hlo) <= 2**22 + 2 * swaps


@pytest.mark.gpus(1)
def test_on_a_gpu_cupti_sees_both_ceilings():
    assert bench([]).ceilings.keys() == {"copy", "matmul"}
