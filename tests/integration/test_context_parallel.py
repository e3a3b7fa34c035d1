"""Attention with its tokens split over 8 CPU devices or two processes, and its programs for 8 H100s."""

import contextlib
import functools
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_spec as ps
from harness import assert_within_contract, attention_calls, compiler, executor, explained, small_gpu
from harness.arrays import assert_close, normal, shaped
from harness.meshes import collectives, make_mesh, received_bytes
from harness.processes import outputs_of_script
from pallas_spec.dispatch.across import Ring
from pallas_spec.kernels import attention, flash
from pallas_spec.kernels.flash import ring_schedule
from pallas_spec.kernels.flash.across import LEAST_TOKENS
from pallas_spec.kernels.flash.masks import Mask
from pallas_spec.kernels.flash.operands import Operands, Pattern
from pallas_spec.kernels.flash.ops import TILE_TOKENS
from pallas_spec.kernels.flash.ring import Circuit
from pallas_spec.tuning.discovery import calls_of

pytestmark = pytest.mark.host
D, M = "data", "model"
EXPLICIT, AUTO = AxisType.Explicit, AxisType.Auto
TOKENS, PERMUTES = P(None, M), {"collective-permute"}
causal = functools.partial(attention, is_causal=True)
# On explicit axes, a cotangent must be sharded as its result is.
with_gradients = functools.partial(
    attention_calls.with_gradients,
    cotangent=lambda x: jnp.zeros_like(x) + normal(9, x.shape, jnp.bfloat16).astype(x.dtype),
)


def qkv(devices, batch=1, heads=2, kv_heads=1, dtype=jnp.bfloat16):
    shape = lambda count: (batch, devices * LEAST_TOKENS, count, 16)
    return [normal(i, shape(count), dtype) for i, count in enumerate((heads, kv_heads, kv_heads))]


def line(devices, kind=EXPLICIT):
    return jax.sharding.Mesh(devices, (M,), axis_types=(kind,))


def on_mesh(mesh, step, args, specs, hidden=False):
    """The results and the kinds of collectives. If `hidden`, only `in_shardings=` names the mesh."""
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    with contextlib.nullcontext() if hidden else jax.set_mesh(mesh):
        args = args if hidden else jax.device_put(tuple(args), shardings)
        compiled = jax.jit(step, in_shardings=shardings).lower(*args).compile()
        return jax.device_get(compiled(*args)), set(collectives(compiled))


def assert_holds_the_contract(got, step, *args):
    assert_within_contract(got, step, *args, tile=(0, TILE_TOKENS * args[0][0, 0].size))


def notes(fn, *args, spec=TOKENS):
    with jax.set_mesh(make_mesh(EXPLICIT, (2, 4))):
        args = [shaped(*x.shape, dtype=x.dtype).update(sharding=spec) for x in args]
        with compiler.without_bodies():
            return [note for call in explained(fn, *args) for note in call.notes]


# Values.


def test_causal_with_dropout_on_axes_out_of_the_meshs_order():
    step = with_gradients(lambda *qkv: causal(*qkv, dropout_rate=0.1, dropout_key=jax.random.key(0)))
    got, found = on_mesh(make_mesh(EXPLICIT), step, args := qkv(8), P(None, (M, D)))
    assert_holds_the_contract(got, step, *args)
    assert found == PERMUTES


def test_lengths_segments_and_masked_nan_beside_a_split_batch_on_auto_axes():
    def fn(q, k, v, ids, lengths):
        padding = dict(query_seq_lengths=lengths, key_value_seq_lengths=lengths)
        return causal(q, k, v, segment_ids=ids, soft_cap=4.0, return_residual=True, **padding)

    args, lengths = qkv(4, batch=2), np.int32([500, 150])
    for x, (entry, length) in itertools.product(args, enumerate(lengths)):
        x[entry, length:] = np.nan
    args += [np.int32([np.arange(512) // 200, np.arange(512) // 90 % 2]), lengths]
    got, found = on_mesh(make_mesh(AUTO, (2, 4)), step := with_gradients(fn), args, (*[P(D, M)] * 4, P(D)))
    assert_holds_the_contract(got, step, *args)
    assert found == PERMUTES


def test_a_window_and_a_key_mask_with_shared_key_heads_through_in_shardings():
    step = with_gradients(lambda q, k, v, mask: attention(q, k, v, mask=mask, local_window_size=(150, 20)))
    args = *qkv(4, heads=4, dtype=jnp.float16), np.arange(512) % 5 != 0
    args[2][:, ::5] = np.nan
    specs = P(None, D, M), P(None, D), P(None, D), P(D)
    got, found = on_mesh(make_mesh(AUTO), step, args, specs, hidden=True)
    assert_holds_the_contract(got, step, *args)
    assert found == {"collective-permute", "all-reduce"}  # The key head's gradient is summed.


@pytest.mark.parametrize("kind", [EXPLICIT, AUTO], ids=lambda kind: kind.name)
def test_sinks_and_a_traced_offset_into_more_keys(kind):
    step = with_gradients(lambda q, k, v, sinks, at: causal(q, k, v, sinks=sinks, q_offset=at), count=4)
    args = qkv(2, heads=4)[0], *qkv(3)[1:], normal(3, (4,), jnp.bfloat16), np.int32(100)
    got, found = on_mesh(make_mesh(kind), step, args, (P(None, M, D), TOKENS, TOKENS, P(D), P()))
    assert_holds_the_contract(got, step, *args)
    assert "collective-permute" in found


@pytest.mark.parametrize("backend", ["auto", pytest.param("mosaic", marks=pytest.mark.compiling)])
def test_blocks_terms_are_not_rounded_where_they_cancel(backend):
    """Key 0 takes 99% of one head's weight. In the other, keys share a component and the values drift."""
    q, k, v = (normal(i, (1, 256, 2, 64)) for i in range(3))
    q[:, :, 0, 0], k[:, :, 0, 0], k[:, 0, 0, 0] = 8, 0, 11
    k[:, :, 1] += normal(3, (64,), scale=2)
    v[:, :, 1] += np.repeat(normal(4, (4, 64), scale=3), 64, axis=0)
    args = [x.astype(jnp.bfloat16) for x in (q, k, v)]
    swings = np.repeat([30, -30, 30, -30], 64)[:, None, None] * [[1], [0]]  # These cancel in key 0's dV.
    cotangent = lambda x: jnp.zeros_like(x) + (normal(9, x.shape) + swings).astype(jnp.bfloat16)
    step = with_gradients(functools.partial(causal, deterministic=True), cotangent=cotangent)
    with contextlib.ExitStack() as stack:
        if backend == "mosaic":
            for context in (ps.backend(backend), ps.assume_device(small_gpu())):
                stack.enter_context(context)
            reports = stack.enter_context(executor.executing())
        got, _ = on_mesh(line(jax.devices("cpu")[:2]), step, args, TOKENS)
    assert_holds_the_contract(got, step, *args)
    assert backend == "auto" or len(reports) >= 2 * 2 * 5  # Each device has 5 blocks in each direction.


def test_huge_scores_are_the_same_in_both_directions():
    args, step = qkv(2), with_gradients(functools.partial(causal, scale=1e6), count=3)
    got, _ = on_mesh(line(jax.devices("cpu")[:2]), step, args, TOKENS)
    assert_close(jax.tree.leaves(got)[-1], jax.tree.leaves(jax.jit(step)(*args))[-1], 2**-7)


def test_axis_name_inside_a_callers_shard_map(exact_products):
    """On the xla backend it gathers, and has derivatives of any order."""

    def split(fn):
        return jax.shard_map(functools.partial(fn, axis_name=M), in_specs=TOKENS, out_specs=TOKENS)

    windowed = functools.partial(causal, local_window_size=5, q_offset=-3)
    on_xla = functools.partial(windowed, implementation="xla")
    second = lambda fn: lambda *args: jax.jvp(with_gradients(fn, cotangent=jnp.sin), args, args)[1]
    mesh, args = make_mesh(EXPLICIT, (2, 4)), [x[:, :28] for x in qkv(1, dtype=jnp.float32)]
    for of, fn, moves in ((with_gradients, windowed, "collective-permute"), (second, on_xla, "all-gather")):
        got, found = on_mesh(mesh, of(split(fn)), args, TOKENS)
        assert_close(got, jax.jit(of(fn))(*args))
        assert moves in found and ("all-gather" in found) == (fn is on_xla)


def test_odd_numbers_of_tokens_on_three_devices():
    step = with_gradients(functools.partial(causal, return_residual=True))
    args = attention_calls.qkv(1, 3 * 129, 3 * 131, 2, 1, 16)
    assert ring_schedule.plan(3, 129, 131, *[(-(2**29), 0)] * 2).zigzag
    got, found = on_mesh(line(jax.devices("cpu")[:3]), step, args, TOKENS)
    assert_holds_the_contract(got, step, *args)
    assert found == PERMUTES


def test_an_offset_past_all_keys_hides_none():
    fn = functools.partial(causal, q_offset=2**31 - 1)
    got, found = on_mesh(line(jax.devices("cpu")[:3]), fn, args := qkv(3), TOKENS)
    assert_within_contract(got, attention, *args)
    assert found == PERMUTES


def test_eager_calls_compile_an_offset_in_only_for_a_ring(monkeypatch):
    reaches = []
    monkeypatch.setattr(flash.api, "_attention", lambda *_, reach, **__: [reaches.append(reach)])
    with jax.set_mesh(make_mesh(EXPLICIT)):
        for spec in (P(None, None, M), TOKENS):
            causal(*jax.device_put(qkv(2, kv_heads=2), spec), q_offset=7, local_window_size=5)
    assert reaches == [None, (2, 7)]


@pytest.mark.parametrize("own_shard_map", [False, True])
def test_64_bit_segment_ids_mean_the_same_on_every_device(own_shard_map):
    fn = lambda q, k, v, ids, **options: attention(q, k, v, segment_ids=ids, **options)
    split = jax.shard_map(functools.partial(fn, axis_name=M), in_specs=TOKENS, out_specs=TOKENS)
    args = *qkv(2, dtype=jnp.float32), np.arange(256)[None] // 100 << 32
    with jax.enable_x64(True):
        got, _ = on_mesh(line(jax.devices("cpu")[:2]), split if own_shard_map else fn, args, TOKENS)
        assert_close(got, jax.jit(fn)(*args))


def test_vmap_over_a_split_axis_with_a_length_for_each_example():
    fn = jax.vmap(lambda q, k, v, length: causal(q, k, v, key_value_seq_lengths=length))
    args = *qkv(2, batch=4, dtype=jnp.float32), np.int32([0, 5, 130, 256])
    assert_close(on_mesh(make_mesh(EXPLICIT), fn, args, (*[P(D, M)] * 3, P(D)))[0], jax.jit(fn)(*args))


def test_two_processes():
    outputs = outputs_of_script(__file__, JAX_DISABLE_MOST_OPTIMIZATIONS="1")
    assert all("8 shards agree" in output for output in outputs), outputs


def one_of_two_processes(address, index):
    jax.distributed.initialize(address, 2, int(index), cluster_detection_method="deactivate")
    step, args, mesh = jax.jit(with_gradients(causal)), qkv(4, dtype=jnp.float32), line(jax.devices())
    want = jax.tree.leaves(jax.device_get(step(*args)))
    with jax.set_mesh(mesh):
        placed = jax.device_put(args, TOKENS)
        compiled = step.lower(*placed).compile()
        got = jax.tree.leaves(compiled(*placed))
    pairs = [
        (shard.data, whole[shard.index]) for x, whole in zip(got, want) for shard in x.addressable_shards
    ]
    assert_close(*zip(*pairs))
    assert set(collectives(compiled)) == PERMUTES
    print(len(pairs), "shards agree")


# The schedule.


@pytest.mark.parametrize("seed", range(4))
def test_a_schedule_holds_each_visible_score_once(seed):
    rng = np.random.default_rng(seed)
    for _ in range(10):
        devices, (queries, keys) = int(rng.integers(1, 7)), rng.choice([6, 65, 130, 200], 2).tolist()
        reach = tuple(sorted(rng.choice([-(2**29), -300, -70, -1, 0, 0, 5, 250, 2**29], 2).tolist()))
        distance = np.arange(devices * keys) - np.arange(devices * queries)[:, None]
        visible, visits = (reach[0] <= distance) & (distance <= reach[1]), np.zeros_like(distance)
        for step in ring_schedule.plan(devices, queries, keys, reach, reach).steps:
            for (shape, at), d in itertools.product(step.blocks, step.receivers):
                unpadded = visits[: at.query_end[d], : at.key_end[d]]
                unpadded[at.query[d] :, at.key[d] :][: shape.height, : shape.width] += 1
        assert (visits[visible] == 1).all(), (devices, queries, keys, reach)


@pytest.mark.parametrize("known, each", [(True, 8192), (False, 8191)], ids=["known", "traced offset, odd"])
def test_causal_work_is_balanced_at_every_step(known, each):
    """It counts the tiles of 128 x 128 that each block's kernel visits, and at least one for each row."""
    tokens, steps = 8 * each, []
    visited = lambda mask: jnp.maximum(mask.tiles(128, 128).steps, 1).sum()
    bounds = np.int32([[tokens, tokens, -tokens, 0]])

    def count(x):
        options = dict(pattern=Pattern(True, False, not known), causal=known, diagonals=None)
        circuit = Circuit.of(Ring((M,), (M,)), Operands(x, x, x, bounds=jnp.asarray(bounds)), options)
        steps.extend(len(step.blocks) for step in circuit.schedule.steps)
        counts = []
        circuit.fold(lambda rows, block, _: (counts.append(visited(block.full_mask())) or rows, ()), ())
        return jnp.stack(counts)[None]

    fn = jax.shard_map(count, in_specs=TOKENS, out_specs=P(M))
    blocks, _ = on_mesh(line(jax.devices("cpu")), fn, [np.zeros((1, tokens, 1, 1), np.float32)], TOKENS)
    work = np.add.reduceat(blocks, np.cumsum([0, *steps[:-1]]), axis=1)
    assert work.shape == (8, 8) and (work.max(axis=0) <= 1.01 * work.min(axis=0)).all()
    assert 1 <= work.max(axis=0).sum() / (visited(Mask(1, tokens, tokens, bounds)) / 8) <= 1.1


# What is reported and refused.


def test_explain_says_what_moves_and_why():
    q, k, v = qkv(4)
    assert notes(causal, q, k, v) == [
        "between devices: a ring over model passes 384 keys in 3 steps, after devices trade half their "
        "tokens to balance the work"
    ]
    packed = lambda q, k, v, ids: causal(q, k, v, segment_ids=ids, local_window_size=130, q_offset=0)
    ids = np.zeros((1, 512), np.int32)
    assert notes(packed, q, k, v, ids) == ["between devices: a ring over model passes 192 keys in 2 steps"]
    for fn, length, why in [
        (functools.partial(causal, bias=np.zeros(512, np.float32)), 512, "a ring takes no bias"),
        (functools.partial(causal, implementation="xla"), 512, "the xla backend has no ring"),
        (causal, 256, "a ring takes at least 128 queries and keys on each device, not 64"),
    ]:
        found = notes(fn, *(x[:, :length] for x in (q, k, v)))
        assert any(f"`k` is gathered over model, because {why}" in note for note in found), found


def test_a_policy_that_saves_the_residuals_sends_the_keys_around_twice():
    def trips(*names):
        policy = jax.checkpoint_policies.save_only_these_names(*names)
        step = with_gradients(jax.checkpoint(attention, policy=policy))
        with jax.set_mesh(make_mesh(EXPLICIT)):
            calls = ps.explain(step, *jax.device_put(qkv(2), TOKENS))
        return {op: sum(x.count for x in calls if x.op == op) // 2 for op in {x.op for x in calls}}

    assert trips(*flash.RESIDUAL_NAMES) == {"attention": 1, "attention_backward": 1}
    assert trips() == {"attention": 2, "attention_backward": 1}


def test_the_tuner_finds_each_kind_of_block_on_auto_axes():
    with jax.set_mesh(make_mesh(AUTO)):
        calls = calls_of(causal, *jax.device_put(qkv(2), TOKENS))
    assert {(x.problem.operands.q.shape[1], str(x.problem.options["pattern"])) for x in calls} == {
        (64, "causal"),
        (64, "plain"),
    }


def test_axis_name_is_checked():
    with pytest.raises(ValueError, match=r"enclosing shard_map, here \(\), but got 'model'"):
        attention(*qkv(1), axis_name=M)
    biased = functools.partial(attention, bias=np.zeros(64, np.float32), axis_name=M)
    with jax.set_mesh(make_mesh(AUTO)), pytest.raises(ValueError, match="there is no `bias`"):
        jax.eval_shape(jax.shard_map(biased, in_specs=TOKENS, out_specs=TOKENS), *qkv(1))


# Programs for 8 H100s.

MILLION = 2**20
SHARD = MILLION // 8 * 8 * 128 * 2  # The bytes of one device's keys. Its queries have four times as many.


def for_h100s(fn, kind):
    mesh = line(compiler.absent_gpus("h100", 8), kind)
    sharding = NamedSharding(mesh, TOKENS)
    args = [shaped(1, MILLION, heads, 128).update(sharding=sharding) for heads in (32, 8, 8)]
    step = jax.jit(with_gradients(fn, cotangent=jnp.negative), out_shardings=sharding)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), compiler.target("h100"):
        compiled = step.trace(*args).lower(lowering_platforms=("cuda",)).compile()
    assert "mosaic_gpu" in compiled.as_text() and set(collectives(compiled)) == PERMUTES
    return compiled


@pytest.mark.compiling
def test_a_million_causal_tokens_fit():
    compiled = for_h100s(causal, EXPLICIT)
    assert compiled.memory_analysis().temp_size_in_bytes < 20e9
    assert f"[1,{MILLION}," not in compiled.as_text()  # No array has the whole sequence's length.
    # k and v go around twice, and their float32 gradients once. Half is traded of q, k and v twice, of the
    # output, its remainder and its cotangent, and of the three gradients.
    around, traded = (2 + 2) * 7 * 2, (2 * 6 + (4 + 2 + 4) + 6) / 2
    assert 1 <= received_bytes(compiled) / ((around + traded) * SHARD) < 1.01


@pytest.mark.compiling
def test_a_window_fetches_only_the_keys_that_it_sees():
    compiled = for_h100s(functools.partial(causal, local_window_size=4096), AUTO)
    assert collectives(compiled)["collective-permute"] == [*["bf16[1,4096,8,256]"] * 2, "f32[1,4096,8,256]"]
    assert "source_target_pairs={{0,1},{1,2},{2,3},{3,4},{4,5},{5,6},{6,7}}" in compiled.as_text()


if __name__ == "__main__":
    one_of_two_processes(*sys.argv[1:])
