"""Stores that were written in format 1 open whole, and their entries go on serving the same calls."""

import functools
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import pallas_spec as ps
from harness import HAS_TRITON, toy_op
from harness.arrays import shaped
from pallas_spec import kernels, store
from pallas_spec.store import Entry, Store

pytestmark = pytest.mark.host
FORMAT_1 = Path(__file__).with_name("stores") / "format-1.json"
OLD = json.loads(FORMAT_1.read_text())["entries"]


def int32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def trained(fn, count):
    loss = lambda *args: fn(*args).astype(jnp.float32).sum()
    return jax.value_and_grad(loss, range(count))


def stored_calls():
    """What the store's entries were tuned for, with another `eps` and `scale`."""
    q, kv, rows, wide = (
        shaped(4, 4096, 32, 128),
        shaped(4, 4096, 8, 128),
        shaped(8192, 4096),
        shaped(2048, 32768),
    )
    table, pages, vector = shaped(128256, 4096), shaped(4096, 64, 8, 128), shaped(4096)
    sequences = int32(32, 128), int32(32)
    norm = functools.partial(kernels.rms_norm, eps=1e-5)
    attention = trained(functools.partial(kernels.attention, is_causal=True, scale=0.1), 3)
    chunks = lambda table, ids: ps.ScatterDesc(table, ids, 4096, stride=4096)
    yield "a100", attention, q, kv, kv
    yield "a100", trained(norm, 2), rows, vector
    for call in [
        (attention, q, kv, kv),
        (kernels.append_pages, pages, pages, shaped(32, 1, 8, 128), shaped(32, 1, 8, 128), *sequences),
        (kernels.paged_attention, shaped(32, 1, 32, 128), pages, pages, *sequences),
        (trained(kernels.cross_entropy, 1), wide, int32(2048)),
        (trained(kernels.linear_cross_entropy, 2), shaped(4096, 1024), shaped(1024, 32768), int32(4096)),
        (
            trained(functools.partial(kernels.linear_cross_entropy, chunk_bytes=2**30), 2),
            *(shaped(4096, 1024), shaped(1024, 32768), int32(4096)),
        ),
        (trained(kernels.embedding, 1), table, int32(32768)),
        (lambda *args: kernels.gather(chunks(*args)), table, int32(32768)),
        (
            lambda x, ids, values: kernels.scatter(chunks(x, ids), values, mode="add"),
            *(table, int32(32768), shaped(32768, 4096)),
        ),
        (trained(kernels.gated_linear_unit, 3), shaped(16384, 576), shaped(576, 1536), shaped(576, 1536)),
        (
            lambda x, dy, dw: kernels.matmul(ps.view(x).T, dy, residual=dw, out_dtype=jnp.float32),
            *(shaped(4096, 1024), shaped(4096, 32768), jax.ShapeDtypeStruct((1024, 32768), jnp.float32)),
        ),
        (kernels.matmul, shaped(16, 512), shaped(512, 512)),
        (kernels.matmul, shaped(4096, 4096), shaped(4096, 4096)),
        (trained(kernels.ragged_dot, 2), shaped(16384, 4096), shaped(8, 4096, 4096), int32(8)),
        (trained(kernels.layer_norm, 3), rows, vector, vector),
        (trained(norm, 2), rows, vector),
        (norm, shaped(8, 256), shaped(256)),
        (kernels.rope, shaped(8192, 32, 128), int32(8192)),
        (trained(kernels.softmax, 1), wide),
        (kernels.softmax, shaped(8, 256)),
    ]:
        yield "h100", *call


@pytest.mark.skipif(not HAS_TRITON, reason="jax-triton is not installed")
def test_every_entry_serves_its_call_with_its_config():
    entries, served = Store.read(FORMAT_1).entries, {}
    for device, fn, *args in stored_calls():
        with ps.assume_device(device), ps.use_store(FORMAT_1):
            calls = [call for call in ps.explain(fn, *args) if call.choice.tuned]
        served |= {x.problem.tuning_key: x.choice.entry for x in calls if x.source in (str(FORMAT_1), "")}
    assert served == entries
    summary = lambda config, details: json.dumps([dict(config), details["us"], details["default_us"]])
    assert sorted(summary(x.config, x.details) for x in entries.values()) == sorted(
        summary(x["config"], x) for x in OLD.values()
    )


def test_reading_changes_no_file_and_writing_keeps_every_entry(tmp_path):
    path = Path(shutil.copy(FORMAT_1, tmp_path))
    before = Store.read(path).entries
    assert path.read_bytes() == FORMAT_1.read_bytes()
    store.update(path, {"new": Entry("xla", ps.Config())})
    assert json.loads(path.read_text())["pallas_spec_store"] == 2
    after = Store.read(path).entries
    assert len(after) == len(OLD) + 1
    assert all((after[key], after[key].details) == (entry, entry.details) for key, entry in before.items())


def format_1(path, entries):
    path.write_text(json.dumps({"pallas_spec_store": 1, "entries": entries}))
    return path


def test_entries_that_now_share_a_key_are_all_kept_and_the_faster_serves(tmp_path):
    key = "rms_norm v1 | h100 | bfloat16[8,256] - bfloat16[256] - | eps={} leading=1"
    timed = lambda us: {"backend": "xla", "config": {}, "us": us}
    path = format_1(tmp_path / "store.json", {key.format(1e-5): timed(3), key.format(1e-6): timed(2)})
    (entry,) = Store.read(path).entries.values()
    assert entry.details == {"us": 2, "merged": {key.format(1e-5): timed(3)}}


def test_the_entry_of_a_users_own_op_still_serves(tmp_path):
    entry = {"backend": "mosaic", "config": {"block": 256, "stages": 2}}
    path = format_1(tmp_path / "store.json", {"scale v1 | h100 | float32[8,128] float32[128]": entry})
    with ps.assume_device("h100"), ps.use_store(path):
        (call,) = ps.explain(toy_op.scale, jnp.ones((8, 128)), jnp.ones(128))
    assert (call.source, dict(call.config)) == (str(path), entry["config"])


def test_decoding_sinks_and_a_soft_cap_carry_over(tmp_path):
    q, kv = "bfloat16[1,1,8,64]", "bfloat16[1,4096,8,64]"
    key = (
        f"attention v1 | h100 | {q} {kv} {kv} - - - - - bfloat16[8] | "
        "deterministic=False pattern=plain scale=0.125 soft_cap=30.0"
    )
    entry = {"backend": "mosaic", "config": {"block_k": 128, "stages": 4, "splits": 2}}
    fn = lambda q, k, sinks: kernels.attention(q, k, k, sinks=sinks, soft_cap=50)
    with ps.assume_device("h100"), ps.use_store(format_1(tmp_path / "store.json", {key: entry})):
        (call,) = ps.explain(fn, shaped(1, 1, 8, 64), shaped(1, 4096, 8, 64), shaped(8))
    assert (call.kernel, dict(call.config)) == ("split_kv_sm90", entry["config"])
