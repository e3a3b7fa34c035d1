"""The GPU command, with stand-ins, from a copy of the checkout that is not installed."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
import types
import venv

import gpu_checks
import pytest

from checkout import ROOT
from harness.gpu import probe
from harness.gpu.ledger import Assignment, Ledger
from harness.gpu.stages import Benchmark, Commands, Run, Tests
from pallas_spec.device import local_gpu
from pallas_spec.tuning.cli import bench

pytestmark = pytest.mark.host

SOME_TESTS = """
import importlib.util, os, pathlib, time
import pytest

@pytest.fixture(autouse=True)
def counted(request):
    with open(pathlib.Path(__file__).with_name("ran"), "a") as file:
        print(request.node.name, file=file)

def test_imports():
    import pallas_spec.kernels
    assert "copy" in pathlib.Path(pallas_spec.__file__).resolve().parts
    theirs = importlib.util.find_spec("kernels")  # Which transformers would import.
    assert theirs is None or "copy" not in pathlib.Path(theirs.origin).parts

def test_wrong():
    assert 1 == 2, "a wrong number"

def test_hangs():
    time.sleep(600)

def test_spoils_its_process():
    os.environ["SPOILT"] = "1"
    raise RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS")

def test_gets_a_new_process():
    assert "SPOILT" not in os.environ

def test_skips():
    pytest.skip("it needs two GPUs")
"""


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """A Python that has our dependencies but not the package, and a copy of the checkout."""
    folder = tmp_path_factory.mktemp("machine")
    for name in ("pallas_spec", "kernels", "tuning", "examples", "tests"):
        shutil.copytree(ROOT / name, folder / "copy" / name, symlinks=True)
    shutil.copy(ROOT / "pyproject.toml", folder / "copy")
    venv.create(folder / "bare", symlinks=True)
    (packages,) = (folder / "bare").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    (folder / "test_some.py").write_text(SOME_TESTS)
    (folder / "test_broken.py").write_text("import a_library_that_is_absent")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHONPATH", "PYTEST"))}

    def python(*args):
        return subprocess.run(
            [folder / "bare/bin/python", *args],
            cwd=folder / "copy",
            env=environment | {"STAND_INS": str(folder)},
            capture_output=True,
            text=True,
            timeout=600,
        )

    assert python("-P", "-c", "import pallas_spec").returncode
    return types.SimpleNamespace(folder=folder, python=python)


def table_of(text):
    return {x[1]: x[2].split() for x in re.finditer(r"^(\S+) +((?:(?:\d+|all) *){5})$", text, re.M)}


def test_a_run_in_three_parts(machine):
    out, ran = machine.folder / "out", lambda: (machine.folder / "ran").read_text().split()
    checks = lambda *flags: machine.python("tests/stand_in_gpu.py", out, *flags)

    nothing = checks("--minutes=0")
    assert nothing.returncode == gpu_checks.UNFINISHED, nothing.stderr
    assert [row[-1] for row in table_of(nothing.stdout).values()] == ["all"] * 4

    first = checks("--stage=TESTS")
    assert (first.returncode, table_of(first.stdout)["tests"]) == (1, ["2", "3", "1", "0", "0"]), first.stdout
    for words in (
        "a wrong number",
        "test_hangs: it hung",
        "CUDA_ERROR_ILLEGAL",
        "1, because it needs two GPUs",
    ):
        assert words in first.stdout

    second = checks()
    assert len(ran()) == 6
    assert table_of(second.stdout) == {
        "tests": ["2", "3", "1", "0", "0"],
        "rows": ["1", "1", "0", "0", "0"],
        "sanitizer": ["1", "2", "1", "0", "0"],
        "broken": ["0", "1", "0", "0", "0"],
    }
    for words in (
        "wrong (jit): bad: result 0",
        "Race reported",
        "no end after 3 s",
        "a_library_that_is_absent",
    ):
        assert words in second.stdout
    assert (second.returncode, "FAILED. The results" in second.stdout) == (1, True)
    assert (out / "summary.txt").read_text() in second.stdout
    rows = json.loads((out / "bench.json").read_text())["rows"]
    assert [(row["workload"], row["verdict"]) for row in rows] == [("right", "ahead"), ("wrong", "WRONG")]
    assert "missing: absent" in (out / "bench.md").read_text()
    assert {x.name for x in out.iterdir()} == {
        *("results.jsonl", "summary.txt", "log.txt", "bench.json", "bench.md", "bench.png")
    }


@pytest.mark.skipif(bool(local_gpu()), reason="is about machines with no GPU")
def test_without_a_gpu_it_says_so_and_checks_nothing(machine):
    done = machine.python("tests/gpu_checks.py", machine.folder / "none")
    assert done.returncode == 1 and done.stderr.startswith("JAX finds no NVIDIA GPU")
    assert not (machine.folder / "none").exists()


def appending(word, seconds=0):
    code = f"import time; print({word!r}, file=open('ran', 'a'), flush=True); time.sleep({seconds})"
    return sys.executable, "-S", "-c", code


def test_after_a_change_what_failed_comes_first_and_what_passed_last(tmp_path, monkeypatch, capsys):
    def checks(source, second):
        monkeypatch.setattr(gpu_checks, "fingerprint", lambda _: source)
        stages = [Commands("one", {"a": appending("a")}), Commands("two", {"b": second})]
        machine = json.dumps({"gpu": "Stand-in", "gigabytes": 80, "versions": {}})
        return gpu_checks.main([str(tmp_path)], lambda *_: stages, ("echo", machine), {})

    monkeypatch.setattr(gpu_checks.signal, "signal", lambda *_: None)
    assert (checks("old", ("false",)), checks("new", appending("b")), checks("new", ("false",))) == (1, 0, 0)
    assert (tmp_path / "ran").read_text().split() == ["a", "b", "a"]
    assert capsys.readouterr().out.count("Passed. The results") == 2


@pytest.mark.parametrize("kind", ["commands", "tests"])
def test_what_the_deadline_cuts_off_is_not_reached(kind, tmp_path):
    (tmp_path / "test_slow.py").write_text("import time\ndef test_a(): pass\ndef test_b(): time.sleep(600)")
    stage = {
        "commands": Commands("stage", {"a": appending("a"), "b": appending("b", 600)}),
        "tests": Tests("stage", (f"--rootdir={tmp_path}", str(tmp_path / "test_slow.py")), 1),
    }[kind]
    ledger = Ledger(tmp_path / "results.jsonl", "source")

    class UntilTheFirstPasses(Run):
        @property
        def seconds_left(self):
            return 0 if ledger.verdicts("stage")["passed"] else 600

    run = UntilTheFirstPasses(tmp_path, time.monotonic(), {"PYTHONPATH": os.pathsep.join(sys.path)})
    stage.run(run, Assignment(ledger, "stage", frozenset()))
    assert ledger.verdicts("stage") == {"passed": 1, "not reached": 1}
    assert re.search(r"Not reached:\n  stage: \S*b$", ledger.summary(["stage"]))


def test_a_line_that_a_kill_cut_short_loses_no_other(tmp_path):
    assignment = Assignment(Ledger(tmp_path / "results.jsonl", "source"), "stage", frozenset())
    assignment.list("ab")
    with open(assignment.ledger.path, "a") as file:
        file.write('\n{"stage": "stage", "item": "a", "verd')
    assignment.record("b", "passed")
    assert assignment.ledger.verdicts("stage") == {"passed": 1, "not reached": 1}


@pytest.mark.parametrize(
    ("cores", "gigabytes", "workers"), [(16, 60, 8), (224, 140, 8), (64, 18, 3), (1, 60, 1)]
)
def test_workers_are_capped(cores, gigabytes, workers):
    assert gpu_checks.workers_for(cores, gigabytes) == workers


def test_a_sanitizer_that_appears_outdates_its_skips(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    ledger = lambda: Ledger(tmp_path / "results.jsonl", gpu_checks.fingerprint(probe.describe("gpu", 0)))
    before = Assignment(ledger(), "memcheck", frozenset())
    before.list(["op"])
    before.record("op", "skipped")
    assert ledger().settled("memcheck", thorough=False) == ["op"]
    (tmp_path / "compute-sanitizer").touch(0o755)
    assert ledger().settled("memcheck", thorough=False) == []


def test_one_mistyped_stage_among_several_is_refused(tmp_path):
    machine = ("echo", probe.describe("gpu", 80e9))
    with pytest.raises(SystemExit, match="No stage is named 'racechek'"):
        gpu_checks.main([str(tmp_path), "--stage=memcheck", "--stage=racechek"], probe=machine)


PLAN = {stage.name: stage for stage in gpu_checks.plan(8, "cupti")}


def test_the_plan_goes_by_worth():
    assert [*PLAN][:3] == ["numbers", "model steps", "board"]
    for tool in ("memcheck", "racecheck"):
        assert {command[1] for command in PLAN[tool].commands.values()} == {f"--tool={tool}"}


def test_the_plan_spends_no_time_on_tests_that_need_no_gpu():
    def files(*arguments):
        command = [sys.executable, "-m", "pytest", "--collect-only", "-qq", *arguments]
        listed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
        return dict(re.findall(r"^tests/\w+/(\S+)\.py: (\d+)", listed, re.M))

    assert files(*PLAN["numbers"].arguments).keys() >= {
        "test_kernels",
        "test_real_configs",
        "test_real_model",
    }
    others = files(*PLAN["other tests"].arguments)
    assert {"test_matmul", "test_random_calls"} <= others.keys()
    assert not others.keys() & {"test_tuner", "test_store", "test_gpu_checks", "test_known_good"}
    assert others["test_bench"] == "1"  # CUPTI's.


@pytest.mark.parametrize(
    "stage", [x for x in PLAN.values() if isinstance(x, Benchmark)], ids=lambda x: x.name
)
def test_the_plans_flags_choose_rows(stage):
    values = bench.row_flags()
    values(["bench", *(flag for flag in stage.flags if flag != "--calls")])
    names = [row.name for row in bench.chosen_rows(values)]
    assert len(set(names)) == len(names) >= 3


@pytest.mark.skipif(bool(local_gpu()), reason="the sanitizer itself runs it there")
def test_the_sanitizer_gets_a_program_that_launches_kernels(tmp_path):
    command = PLAN["racecheck"].commands["gather on mosaic"]
    program = command[command.index("--target-processes=application-only") + 1 :]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "PALLAS_SPEC_PTX_CACHE": str(tmp_path)}
    subprocess.run(program, env=environment, check=True)
    assert len([*tmp_path.glob("*.txt")]) >= 2
