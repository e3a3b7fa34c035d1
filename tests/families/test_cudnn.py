"""The cuDNN backend. Without a GPU, a stand-in that promises as little as cuDNN takes its place."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.nn import functions

import footprint
import pallas_spec as ps
from harness import compiler, explained, run
from harness.attention_calls import qkv, with_gradients
from harness.meshes import make_mesh
from pallas_spec import store
from pallas_spec.device import DEVICES, local_gpu
from pallas_spec.kernels import attention
from pallas_spec.kernels.flash import ops as flash_ops
from pallas_spec.op import Config
from pallas_spec.tuning.discovery import find_tasks

Q, KV = (jax.ShapeDtypeStruct((2, 1024, heads, 64), jnp.bfloat16) for heads in (4, 2))
LENGTHS = np.array([700, 0], np.int32)
causal = functools.partial(attention, is_causal=True)


def careless(q, k, v, bias, mask, q_lengths, kv_lengths, *, scale, mask_type, sliding_window_length, **_):
    """Adds its mask, so that NaN passes it, and leaves garbage in the rows of padding."""
    i, j = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])
    seen = (j <= i if "CAUSAL" in mask_type.name else j >= 0) & (i - j < (sliding_window_length or 2**30))
    if "PADDING" in mask_type.name:
        seen &= j < kv_lengths[:, None, None, None]
    out = jax.nn.dot_product_attention(q, k, v, jnp.where(seen, 0, -jnp.inf), scale=scale)
    return out if q_lengths is None else jnp.where((i < q_lengths[:, None, None])[..., None], out, jnp.nan)


@pytest.mark.parametrize(
    "masks",
    [
        {"is_causal": True},
        {"local_window_size": (5, 0)},
        {"query_seq_lengths": [30, 40, 0], "key_value_seq_lengths": [18, 0, 40]},
        {"is_causal": True, "key_value_seq_lengths": [25, 1, 99], "scale": 0.3},
        {},
    ],
)
@pytest.mark.numbers
def test_the_guards_keep_nan_where_it_is_visible(monkeypatch, masks):
    if not local_gpu():
        monkeypatch.setattr(functions, "cudnn_dot_product_attention", careless)
    q, k, v = qkv(3, 40, 40, 4, 2, 16)
    if masks:
        q, k, v = q.at[0, 35, 1].set(jnp.nan), k.at[0, 20, 0, 3].set(jnp.inf), v.at[:2, 22, 1, 5].set(jnp.nan)
    fn = functools.partial(attention, **masks)
    cotangent = lambda out: (1 + out).at[2, 9, 0, 0].set(jnp.nan if masks else 1)
    for step in (fn, with_gradients(fn, cotangent=cotangent)):
        got, want = (jax.tree.leaves(run(backend, step, q, k, v)) for backend in ("cudnn", "xla"))
        for x, y in zip(got, want, strict=True):
            bad = np.isnan(y).any(3)
            np.testing.assert_array_equal(np.isnan(x).any(3), bad)
            np.testing.assert_allclose(np.float32(x)[~bad], np.float32(y)[~bad], atol=2**-4, rtol=2**-5)


@pytest.mark.parametrize(
    ("device", "options", "forward", "backward"),
    [
        ("a100", {}, "cudnn", "triton"),
        ("b200", {"is_causal": True, "key_value_seq_lengths": LENGTHS}, "cudnn", "triton"),
        ("l40s", {"local_window_size": (255, 0)}, "cudnn", "triton"),
        ("a100", {"local_window_size": 255}, "triton", "triton"),
        ("a100", {"segment_ids": np.zeros(1024, np.int32)}, "triton", "triton"),
        ("a100", {"return_residual": True}, "triton", "triton"),
        ("h100", {"is_causal": True}, "mosaic", "mosaic"),
        ("h100", {"is_causal": True, "implementation": "cudnn"}, "cudnn", "cudnn"),
        ("h100", {"soft_cap": 30, "implementation": "cudnn"}, "mosaic", "mosaic"),
    ],
)
def test_who_serves(device, options, forward, backward):
    fn = functools.partial(attention, **options)
    assert [call.backend for call in explained(fn, Q, KV, KV, device=device)] == [forward]
    assert {call.backend for call in explained(with_gradients(fn), Q, KV, KV, device=device)} == {backward}


def test_it_gets_all_the_queries_of_a_split_sequence():
    with jax.set_mesh(make_mesh(jax.sharding.AxisType.Explicit)):
        q = Q.update(sharding=jax.P(None, "data"))
        (call,) = explained(functools.partial(causal, implementation="cudnn"), q, KV, KV)
    assert (call.backend, call.problem.operands.q.shape) == ("cudnn", Q.shape)


def test_it_competes_in_a_tuning_run_but_never_for_gradients(tmp_path):
    tasks = find_tasks(DEVICES["h100"], with_gradients(causal), Q, KV, KV)
    competes = [any(entry.backend == "cudnn" for entry in task.space.seeds) for task in tasks]
    assert competes == [False, False, True]
    triton_entry = next(entry for entry in tasks[0].space.seeds if entry.backend == "triton")

    def served(entries):
        store.update(path := tmp_path / "store.json", entries)
        with ps.use_store(path):
            return [x.backend for fn in (causal, with_gradients(causal)) for x in explained(fn, Q, KV, KV)]

    assert served({tasks[0].key: triton_entry}) == ["triton", "triton", "mosaic"]
    won = store.Entry("cudnn", Config())
    assert served({tasks[1].key: won, tasks[2].key: won}) == ["cudnn", "triton", "mosaic"]


@pytest.mark.compiling
def test_the_binding_takes_its_calls_and_the_forward_runs_once():
    fn = functools.partial(causal, key_value_seq_lengths=LENGTHS, implementation="cudnn")
    with footprint.as_on(DEVICES["h100"], 1):
        counts = [
            footprint.Footprint.of(compiler.compile_for(step, Q, KV, KV)).launches["library"]
            for step in (fn, with_gradients(fn))
        ]
    assert counts == [1, 2]


@pytest.mark.host
def test_an_export_and_a_machine_without_cudnn_get_plain_jax(monkeypatch):
    def absent(*_, **__):
        raise RuntimeError("cuDNN is not detected.")

    monkeypatch.setattr(functions, "cudnn_dot_product_attention", absent)
    with ps.assume_device("a100"):
        assert (
            "dot_general" in jax.export.export(jax.jit(causal), platforms=["cuda"])(Q, KV, KV).mlir_module()
        )
        with pytest.warns(UserWarning, match="not detected"):
            jax.jit(attention).trace(Q, KV, KV).lower(lowering_platforms=("cuda",))


def test_one_warning_gives_the_command_for_a_missing_extra(monkeypatch):
    for op in (flash_ops.attention_forward, flash_ops.attention_backward):
        absent = [
            dataclasses.replace(k, missing=lambda: "pip install it") if k.backend == "triton" else k
            for k in op.kernels
        ]
        monkeypatch.setitem(vars(op), "kernels", absent)
    jax.clear_caches()
    with pytest.warns(UserWarning, match="pip install it") as caught:
        calls = explained(with_gradients(causal), Q, KV, KV, device="a100")
    jax.clear_caches()
    assert len(caught) == 1
    assert {call.backend for call in calls} == {"xla"}
