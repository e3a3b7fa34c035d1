"""`kernels.moe` and its Flax layers on one device, against a form that has no routing."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import pallas_spec as ps
from harness import EARLY, assert_accurate, compiler, executor, explained, forced, run, small_gpu
from harness.arrays import assert_close, normal, shaped
from harness.mixtures import dense, moe, operands
from harness.op_calls import with_gradients
from pallas_spec import kernels
from pallas_spec.kernels import layers, suites
from pallas_spec.kernels.experts import RESIDUAL_NAMES
from pallas_spec.kernels.experts.products import PRODUCT, WEIGHT_GRADIENT
from pallas_spec.tuning.measure import hlo

F32 = np.float32
pytestmark = pytest.mark.usefixtures("exact_products")


def assert_like_dense(backend, fn, args, reference=dense, **schedule):
    assert_accurate(
        backend,
        with_gradients(fn),
        *args,
        reference=with_gradients(reference),
        tile=256,
        schedules=[schedule],
    )


@pytest.mark.numbers
@pytest.mark.parametrize("backend", ["mosaic", "triton"])
def test_biases_and_a_skew_that_leaves_experts_empty(backend):
    args = operands((2, 20), 2, 4, 72, 64, biases=True)
    args[1] = np.where(args[1] == 1, 1, 3).astype(np.int32)
    with ps.assume_device(small_gpu()):
        assert_like_dense(backend, moe, args, **EARLY)


@pytest.mark.numbers
@pytest.mark.parametrize(
    ("op", "config"),
    [
        (PRODUCT, dict(block_m=64, block_n=64, consumers="tiles", stages=4, cluster="rows")),
        (WEIGHT_GRADIENT, dict(block_m=64, block_n=128, consumers="columns", stages=4, cluster="columns")),
    ],
    ids=["rows", "k"],
)
def test_gathered_rows_beside_a_multicast_operand(op, config):
    """The rows are a slice, NaN surrounds them, and their last step is partly past their end."""
    x = np.pad(normal(0, (50, 264), np.float16), ((0, 0), (8, 16)), constant_values=np.nan)
    tokens, sizes = np.random.default_rng(0).integers(50, size=200, dtype=np.int32), np.int32([3, 190])
    other = normal(1, (2, 264, 64) if op is PRODUCT else (200, 64), np.float16)
    options = {} if op is PRODUCT else {"transposed": True, "out_dtype": None}

    def call(x, other, config=None):
        return op(
            ps.view(x)[:, 8:-16],
            *(other, tokens)[:: 1 if op is PRODUCT else -1],
            None,
            sizes,
            precision=None,
            config=config,
            **options,
        )

    with ps.assume_device(small_gpu()):
        assert not ps.explain(call, x, other)[0].copies
        assert_accurate("mosaic", functools.partial(call, config=config), x, other, reference=call)


@pytest.mark.parametrize("backend", ["auto", "xla"])
@pytest.mark.parametrize("tokens", [1, 40])
def test_without_a_kernel(backend, tokens):
    """One token has fewer choices than there are experts. The activation has a derivative of its own."""
    straight = jax.custom_jvp(jnp.abs)
    straight.defjvps(lambda tangent, *_: tangent)
    ours, plain = (functools.partial(fn, activation=straight) for fn in (moe, dense))
    args = operands((tokens,), 2, 5, 16, 8, F32, biases=True)
    assert_close(run(backend, with_gradients(ours), *args), jax.jit(with_gradients(plain))(*args))


def test_a_lone_up_bias_and_weights_that_are_views_of_a_checkpoint():
    """Gate and up are one array, and all are stored as [E, out, in]."""

    def call(fn, take, x, experts, weights, gate_up, down, b_up):
        gate_up = take(gate_up)
        return fn(x, experts, weights, gate_up[:, :64].mT, gate_up[:, 64:].mT, take(down).mT, b_up=b_up)

    x, experts, weights, w_gate, w_up, w_down, _, b_up, _ = operands((24,), 2, 3, 128, 64, F32, biases=True)
    args = x, experts, weights, np.concatenate([w_gate.mT, w_up.mT], 1), w_down.mT.copy(), b_up
    ours = with_gradients(functools.partial(call, kernels.moe, ps.view))
    assert_close(
        jax.jit(ours)(*args), jax.jit(with_gradients(functools.partial(call, dense, jnp.asarray)))(*args)
    )
    halves = [x.astype(np.float16) if x.dtype == F32 else x for x in args]
    with compiler.without_bodies():
        assert not any(call.copies for call in explained(ours, *halves))


@pytest.mark.parametrize("tokens", [1, 20])
def test_quantized_experts_and_the_gradients_of_their_scales(tokens):
    x, experts, weights, *matrices = operands((tokens,), 2, 4, 16, 8, F32)
    formats = (jnp.int8, (1, None, 1)), (jnp.int4, (2, 4, 1)), (jnp.float8_e4m3fn, (1, 4, 8))
    quantized = [ps.quantize(w, *how) for w, how in zip(matrices, formats)]

    def call(fn, take, x, weights, *scales):
        return fn(x, experts, weights, *(take(ps.Quantized(w.values, s)) for w, s in zip(quantized, scales)))

    args = x, weights, *(w.scale for w in quantized)
    got = jax.jit(with_gradients(functools.partial(call, moe, lambda w: w)))(*args)
    assert_close(got, jax.jit(with_gradients(functools.partial(call, dense, ps.Quantized.dequantize)))(*args))


@pytest.mark.host
@pytest.mark.parametrize(("device", "backends"), [("h100", {"mosaic"}), ("a100", {"xla"})])
def test_decoding_never_widens_all_quantized_experts(device, backends):
    x, experts, weights, *matrices = jax.eval_shape(suites()["moe"].at((4, 2048, 768, 128, 8)).args)
    quantized = [jax.eval_shape(lambda w: ps.quantize(w, jnp.int4, (1, 128, 1)), w) for w in matrices]
    with compiler.without_bodies():
        calls = explained(moe, x, experts, weights, *quantized, device=device)
    assert {call.backend for call in calls if call.op.startswith("quantized_moe_")} == backends
    assert not any("int4" in copy for call in calls for copy in call.copies)


@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.int64])
def test_an_unknown_expert_gives_nan_for_its_token_alone(dtype):
    x, experts, *rest = operands((6,), 2, 3, 8, 8, F32)
    bad = experts.astype(dtype)
    bad[1, 0], bad[4, 1] = 3, np.iinfo(dtype).min or np.iinfo(dtype).max
    good = np.isin(np.arange(6), [1, 4], invert=True)

    def step(fn, experts, x, *rest):
        y, pullback = jax.vjp(lambda x, *rest: fn(x, experts, *rest), x, *rest)
        return y, pullback(jnp.broadcast_to(jnp.float32(good[:, None]), y.shape))

    y, gradients = jax.jit(functools.partial(step, moe, bad))(x, *rest)
    want, wanted_gradients = jax.jit(functools.partial(step, dense, experts))(x, *rest)
    assert np.isnan(y[~good]).all()
    assert_close((y[good], gradients), (want[good], wanted_gradients))


@pytest.mark.parametrize(
    "sizes", [((0,), 2, 3, 8, 8), ((4,), 0, 3, 8, 8), ((4,), 2, 3, 8, 0), ((), 2, 3, 8, 8)]
)
def test_empty_dimensions_and_a_single_vector(sizes):
    args = operands(*sizes, F32, biases=True)
    assert_close(jax.jit(with_gradients(moe))(*args), jax.jit(with_gradients(dense))(*args))


@pytest.mark.host
@pytest.mark.parametrize("backend", ["mosaic", "triton"])
def test_a_few_tokens_read_only_their_experts(backend):
    args = operands((1,), 2, 32, 64, 64)
    with forced(backend), executor.executing(counters=True) as reports:
        jax.block_until_ready(jax.jit(moe)(*args))
    moved = sum(
        x.bytes for report in reports for (space, _), x in report.traffic.items() if space == "global"
    )
    assert 2 <= moved / sum(w[0].nbytes for w in args[3:]) < 4


@pytest.mark.compiling
def test_xlas_form_reads_only_the_chosen_experts():
    args = jax.eval_shape(suites()["moe"].at((2, 512, 256, 64, 2)).args)
    with ps.backend("xla"):
        moved = sum(step.bytes for step in hlo.steps(compiler.compile_for(moe, *args).as_text()))
    chosen = 4 * 3 * 512 * 256 * 2
    assert chosen < moved < 3 * chosen  # All would be 16 times that. XLA stores the terms of a short sum.


@pytest.mark.host
def test_the_board_saves_two_hidden_states_and_copies_no_token():
    (workload,) = suites()["moe"].board
    args = jax.eval_shape(workload.args)
    with ps.assume_device("h100"), compiler.without_bodies():
        calls = ps.explain(workload.step(), *jax.eval_shape(workload.inputs))
        pullback = jax.eval_shape(
            lambda x, experts, *rest: jax.vjp(lambda x, *rest: moe(x, experts, *rest), x, *rest)[1], *args
        )
    assert {call.backend for call in calls} == {"composite", "mosaic"}
    assert not any(call.copies for call in calls)
    assert [x.shape for x in jax.tree.leaves(pullback) if x.shape[:1] == (131072,)] == [(131072, 768)] * 2


def test_named_residuals_spare_the_second_forward_pass():
    def forward_passes(*names):
        policy = jax.checkpoint_policies.save_only_these_names(*names)
        step = with_gradients(jax.checkpoint(lambda *args: jnp.sin(moe(*args)), policy=policy))
        return sum(call.count for call in ps.explain(step, *operands((4,), 2, 3, 8, 8)) if call.op == "moe")

    assert (forward_passes(*RESIDUAL_NAMES), forward_passes()) == (1, 2)


def test_rows_that_no_kernel_gathers_are_copied_and_explain_says_so():
    with ps.backend("mosaic"), compiler.without_bodies():
        calls = explained(moe, *operands((40,), 2, 3, 68, 64))
    assert any("a row for each of 80 choices" in copy for call in calls for copy in call.copies)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"experts": shaped(4, dtype=jnp.int32)}, ValueError, r"pass experts\[\.\.\., None\]"),
        ({"experts": shaped(4, 2)}, TypeError, "`experts` must hold integers"),
        ({"weights": shaped(4, 1)}, ValueError, r"`weights` must have shape \(4, 2\)"),
        ({"w_down": shaped(3, 16, 8)}, ValueError, r"ps\.view\(w\)\.mT"),
        ({"b_down": shaped(16)}, ValueError, r"`b_down` must have shape \(3, 16\)"),
        ({"capacity_factor": 0}, ValueError, "must be positive"),
        ({"activation": jax.nn.softmax}, ValueError, "must be an elementwise function"),
    ],
)
def test_bad_arguments(changes, error, message):
    names = "x", "experts", "weights", "w_gate", "w_up", "w_down"
    arrays = {name: jnp.zeros(x.shape, x.dtype) if hasattr(x, "shape") else x for name, x in changes.items()}
    with pytest.raises(error, match=message):
        kernels.moe(**dict(zip(names, operands((4,), 2, 3, 16, 8))) | arrays)


@pytest.mark.parametrize("backend", ["auto", "mosaic"])
def test_a_scaled_float16_cotangent_does_not_overflow_before_its_weight_applies(backend):
    x, experts, weights, w_gate, w_up, w_down = operands((8,), 2, 2, 64, 64)
    args = x / 4, experts, weights / 64, w_gate, w_up, 8 * w_down
    dy = normal(9, x.shape, np.float16, 8192)
    step = lambda fn, dy, x, *rest: jax.vjp(lambda x: fn(x, *rest), x)[1](dy)
    assert np.abs(F32(dy) @ F32(args[5][0]).T).max() > 65504
    assert_accurate(
        backend, functools.partial(step, moe), dy, *args, reference=functools.partial(step, dense)
    )


@pytest.mark.parametrize("normalize", [False, True])
def test_both_layers_route_and_balance(normalize):
    x, mask = normal(0, (2, 6, 16)), np.arange(6) < np.array([[6], [2]])
    x, spoiled = (np.where(mask[..., None], x, padding).astype(F32) for padding in (0, np.nan))
    options = dict(normalize=normalize, use_bias=True, bias_init=jax.nn.initializers.normal(1))
    layer, twin = layers.MoE(16, 8, 4, 2, **options, rngs=nnx.Rngs(0)), layers.linen.MoE(8, 4, 2, **options)
    parameters = nnx.to_pure_dict(nnx.state(layer))
    assert jax.eval_shape(twin.init, jax.random.key(0), x) == jax.eval_shape(lambda: {"params": parameters})

    @jax.jit
    def plain(router, **matrices):
        probabilities = jax.nn.softmax(x @ router)
        weights, experts = jax.lax.top_k(probabilities, 2)
        shares = jnp.bincount(experts[mask].ravel(), length=4) / (2 * mask.sum())
        y = dense(x, experts, weights / weights.sum(-1, keepdims=True) if normalize else weights, **matrices)
        return y, 4 * shares @ probabilities[mask].mean(0)

    assert_close(jax.jit(lambda layer: layer(spoiled, mask=mask))(layer), plain(**parameters))
    assert_close(jax.jit(twin.apply)({"params": parameters}, x, mask=mask), plain(**parameters))


def test_a_layer_refuses_more_choices_than_experts():
    with pytest.raises(ValueError, match="from 1 to all 2 experts"):
        layers.MoE(16, 8, 2, 4, rngs=nnx.Rngs(0))


def test_a_layer_takes_quantized_experts():
    layer, x = layers.MoE(16, 8, 4, 2, rngs=nnx.Rngs(0)), normal(0, (6, 16))
    narrow, call = ps.quantize(layer.w_down[...], jnp.int8, (1, None, 1)), jax.jit(lambda layer: layer(x))
    layer.w_down = nnx.Param(narrow.dequantize())
    want = call(layer)
    layer.w_down = nnx.Param(narrow)
    assert_close(call(layer), want)
