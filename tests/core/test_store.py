"""The store: damaged files, several writers, and which entries apply."""

import contextlib
import dataclasses
import json
import signal
import subprocess
import sys
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

import pallas_spec as ps
from harness import compiler, toy_op
from llama import targets
from llama.config import LLAMA3_1B, SMOLLM2_135M
from pallas_spec import store
from pallas_spec.store import Entry, Store, StoreError
from pallas_spec.tuning import discovery
from pallas_spec.tuning.cli import tune

pytestmark = pytest.mark.host
KEY = "scale v1 | h100 | x0=float32[8,128] x1=float32[128]"
TUNED = Entry("mosaic", ps.Config(block=256, stages=2), {"us": 5.0})
X, W = np.ones((8, 128), np.float32), np.full(128, 3, np.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.json"


def chosen(path, op=toy_op.scale):
    with ps.assume_device("h100"), ps.use_store(path):
        return ps.explain(op, X, W)[0]


def test_a_written_entry_is_used(tmp_path):
    path = tmp_path / "new folder" / "store.json"
    store.update(path, {KEY: TUNED})
    assert (chosen(path).config, chosen(path).source) == (TUNED.config, str(path))
    assert store.update(path, {KEY: None}).entries == {}


@pytest.mark.parametrize(
    ("key", "entry"),
    [
        (KEY.replace("h100", "h200"), TUNED),
        (KEY.replace("v1", "v2"), TUNED),
        (KEY, dataclasses.replace(TUNED, kernel="another")),
        (KEY, Entry("mosaic", ps.Config(block=256, stages=4))),
        (KEY, Entry("mosaic", ps.Config(block=256))),
    ],
    ids=["device", "version", "kernel", "illegal", "other fields"],
)
def test_an_entry_made_for_something_else_is_not_used(path, key, entry):
    store.update(path, {key: entry})
    assert chosen(path).source == "first seed"


GOOD = Store(store.EMPTY.path, {KEY: TUNED}).text()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (GOOD[:70], "line 2"),
        ('{"name": "another tool"}', "pallas_spec_store"),
        (GOOD.replace(": 2,", ": 3,", 1), "its format is 3"),
        (GOOD.replace("256", "[256]"), "integers and strings"),
        (f"<<<<<<< HEAD\n{GOOD}=======\n{GOOD}>>>>>>> theirs\n", "merge conflict"),
        (GOOD.replace("scale", "s" * 5000), "longer than"),
        ("[" * 100_000, "not a readable"),
    ],
    ids=["truncated", "foreign", "newer", "bad config", "conflict", "long key", "deep"],
)
def test_an_unreadable_store_is_named_and_never_overwritten(path, text, words):
    path.write_text(text)
    with pytest.warns(UserWarning, match=words) as caught, ps.backend("mosaic"), ps.use_store(path):
        np.testing.assert_array_equal(toy_op.scale(jnp.asarray(X), W), X * 3)
    assert str(path) in str(caught[0].message)
    with pytest.raises(StoreError, match=words):
        store.update(path, {KEY: TUNED})
    assert path.read_text() == text


def test_a_store_past_the_limit_is_neither_read_nor_made(path, monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES", len(GOOD) - 1)
    with pytest.raises(StoreError, match="would be larger"):
        store.update(path, {KEY: TUNED})
    path.write_text(GOOD)
    with pytest.raises(StoreError, match="is larger"):
        Store.read(path)


@pytest.mark.parametrize(
    "data",
    [
        GOOD.replace("\n", "\r\n").encode("utf-8-sig"),
        GOOD.encode("utf-16"),
        json.dumps(json.loads(GOOD), indent="\t", sort_keys=True).encode(),
        GOOD.replace('"mosaic"', '"Mosaic "').encode(),
    ],
)
def test_stores_as_people_save_them(path, data):
    path.write_bytes(data)
    assert Store.read(path).entries == {KEY: TUNED}


def test_writing_keeps_links_modes_and_peoples_own_fields(path, tmp_path):
    path.write_text(json.dumps({"owner": "Zoë", **json.loads(GOOD)}))
    path.chmod(0o664)
    (link := tmp_path / "link.json").symlink_to(path)
    store.update(link, {"another": TUNED})
    data = json.loads(path.read_text())
    assert (data["owner"], data["entries"][KEY]["us"], len(data["entries"])) == ("Zoë", 5, 2)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o664


def python(code, *args):
    prelude = "import os, sys\nfrom pallas_spec.store import *\nentry = Entry('xla', Config())\n"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", prelude + code, *map(str, args)], **pipes)


def test_two_processes_write_at_once(path):
    code = (
        "print(flush=True); input()\nfor i in range(60): update(sys.argv[1], {f'{sys.argv[2]} {i}': entry})"
    )
    with python(code, path, "a") as a, python(code, path, "b") as b:
        for writer in (a, b):
            writer.stdout.readline()
        for writer in (a, b):
            writer.stdin.write(b"\n")
            writer.stdin.flush()
        while a.poll() is None or b.poll() is None:
            Store.read(path)  # Raises on half a file.
            with contextlib.suppress(subprocess.TimeoutExpired):
                (a if a.poll() is None else b).wait(0.005)
    assert (a.returncode, b.returncode, len(Store.read(path).entries)) == (0, 0, 120)


def test_a_kill_during_a_write_leaves_the_old_store_and_no_lock(path):
    store.update(path, {KEY: TUNED})
    with python(
        "os.fsync = lambda _: os.kill(os.getpid(), 9)\nupdate(sys.argv[1], {'lost': entry})", path
    ) as p:
        assert p.wait() == -signal.SIGKILL
    assert path.read_text() == GOOD
    assert store.update(path, {"next": TUNED}).entries.keys() == {KEY, "next"}


def test_a_failed_write_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(store.os, "fsync", mock.Mock(side_effect=OSError("No space left")))
    with pytest.raises(store.StoreError, match="No space left"):
        store.update(tmp_path / "store.json", {"key": store.Entry("xla", ps.Config())})
    assert [file.name for file in tmp_path.iterdir() if file.suffix != ".lock"] == []


def test_ten_thousand_entries(path):
    other = Entry("mosaic", ps.Config(block=64, stages=4))
    entries = {KEY.replace("128", str(n)): other for n in range(130, 10_129)}
    store.update(path, entries | {KEY.replace("128", "129"): TUNED})
    assert len(path.read_text().splitlines()) == 10_002
    assert (chosen(path).config, chosen(path).source) == (TUNED.config, f"nearest entry in {path}")


def test_merge_keeps_the_faster_entry(path, tmp_path):
    timed = lambda us: Entry("mosaic", ps.Config(block=us), {"us": us})
    store.update(path, {"a": timed(1), "b": timed(4)})
    store.update(tmp_path / "theirs.json", {"a": timed(2), "b": timed(3), "c": timed(5)})
    assert tune.run([f"--store={path}", f"--merge={tmp_path / 'theirs.json'}"]) == 0
    assert Store.read(path).entries == {"a": timed(1), "b": timed(3), "c": timed(5)}
    assert tune.run([f"--store={path}", f"--merge={tmp_path / 'absent.json'}"]) == 2


def test_where_the_store_is(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv(store.STORE_VARIABLE, " team.json ")
    assert str(store.default_path()) == "team.json"
    monkeypatch.setenv(store.STORE_VARIABLE, "")
    assert store.default_path() == tmp_path / "pallas_spec" / "store.json"


def test_every_shipped_entry_serves_a_call_and_only_its_own_key():
    wide = dataclasses.replace(LLAMA3_1B, hidden_size=4096, intermediate_size=14336, head_dim=128)
    small, medium, large = (
        dataclasses.replace(x, num_hidden_layers=2) for x in (SMOLLM2_135M, LLAMA3_1B, wide)
    )
    workloads = [
        targets.training("", small, 8, 4096),
        targets.training("", small, 4, 4096),
        targets.training("", medium, 4, 4096),
        targets.decoding("", medium, 32, 8192),
        targets.training("", dataclasses.replace(large, tie_word_embeddings=False), 2, 4096),
    ]
    with ps.assume_device("h100"), compiler.without_bodies():
        calls = discovery.calls_of(workloads)
        with ps.use_store(None):
            assert not any(call.choice.tuned for call in discovery.calls_of(workloads[3]))
    served = {call.problem.tuning_key for call in calls if str(store.shipped().path) in call.source}
    assert served == store.shipped().entries.keys()
