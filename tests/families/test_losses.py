"""cross_entropy, linear_cross_entropy and linear_log_probs."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_spec as ps
from harness import assert_accurate, compiler, exact, is_left_to_cublas, plain_jax, run
from harness.meshes import collectives, make_mesh
from pallas_spec.device import DEVICES
from pallas_spec.kernels import cross_entropy, linear_cross_entropy, linear_log_probs
from pallas_spec.kernels.losses.cases import EVERY_TERM, random_labels
from pallas_spec.kernels.losses.chunked import TokenChunks
from pallas_spec.kernels.losses.objective import Objective, Statistics, token_entropies
from pallas_spec.kernels.losses.ops import FUSED, GRADIENT, STATISTICS
from pallas_spec.tuning.measure import hlo
from pallas_spec.tuning.measure.accuracy import widened
from pallas_spec.workload import normal

pytestmark = pytest.mark.usefixtures("exact_products")

F32, BF16 = jnp.float32, jnp.bfloat16
MESH_KINDS = [AxisType.Explicit, AxisType.Auto]
EXTRAS = {"return_argmax": True, "return_logsumexp": True}
BIAS = np.linspace(-1, 1, 40, dtype=np.float32)


def textbook(logits, labels, label_smoothing=0.0, z_loss=0.0, soft_cap=None):
    logits = logits.astype(jnp.promote_types(logits.dtype, F32))
    logits = logits if soft_cap is None else soft_cap * jnp.tanh(logits / soft_cap)
    target = (1 - label_smoothing) * jax.nn.one_hot(
        labels, logits.shape[-1]
    ) + label_smoothing / logits.shape[-1]
    loss = -(target * jax.nn.log_softmax(logits)).sum(-1) + z_loss * jax.nn.logsumexp(logits, -1) ** 2
    return jnp.where(labels == -100, 0, loss)


def textbook_linear(x, w, labels, weights, bias=0, reduction="mean", **options):
    losses = weights * textbook(x @ w + bias, labels, **options)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / (weights * (labels != -100)).sum()}[
        reduction
    ]


def linear(x, w, labels, weights, bias=None, **options):
    return linear_cross_entropy(x, w, labels, weights=weights, bias=bias, **options)


def log_probs(x, w, labels, temperature, bias=None, **options):
    return jnp.stack(linear_log_probs(x, w, labels, temperature=temperature, bias=bias, **options))


def textbook_log_probs(x, w, labels, temperature, bias=None, soft_cap=None):
    both = plain_jax.linear_log_probs(x, w, jnp.maximum(labels, 0), bias, temperature[..., None], soft_cap)
    return jnp.where(labels == -100, 0, jnp.stack(both))


def textbook_extras(x, w, labels, bias=0, soft_cap=None):
    logits = x @ w + bias if soft_cap is None else soft_cap * jnp.tanh((x @ w + bias) / soft_cap)
    return jnp.where(labels < 0, -1, logits.argmax(-1)), jnp.where(
        labels < 0, 0, jax.nn.logsumexp(logits, -1)
    )


def with_gradients(fn, *argnums):
    """The cotangent differs from token to token."""

    def objective(*args):
        result = fn(*args)
        return jnp.sum(result * jnp.cos(jnp.arange(result.size)).reshape(result.shape)), result

    return jax.grad(objective, argnums, has_aux=True)


def problem(tokens=24, width=16, classes=40, dtype=F32):
    labels = random_labels(tokens, classes).at[1].set(-100)
    weights = 0.5 + jnp.abs(normal(2, (tokens,), F32))
    return normal(0, (tokens, width), dtype), normal(1, (width, classes), dtype, 0.3), labels, weights


def assert_close(got, want):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), got, want)


@pytest.mark.parametrize("name", ["auto", "xla"])
@pytest.mark.parametrize("options", [{}, EVERY_TERM], ids=["plain", "every-term"])
def test_cross_entropy_is_the_textbooks(name, options):
    args = normal(0, (2, 3, 11), F32, 3.0), random_labels(6, 11).at[2].set(-100).reshape(2, 3)
    got = run(name, with_gradients(functools.partial(cross_entropy, **options), 0), *args)
    assert_close(got, jax.jit(with_gradients(functools.partial(textbook, **options), 0))(*args))


@pytest.mark.parametrize("name", ["auto", "xla"])
@pytest.mark.parametrize(("reduction", "tokens"), [("mean", 24), ("none", 21)])
def test_linear_is_the_textbooks_over_chunks_that_overlap(name, reduction, tokens):
    args, options = (*problem(tokens), BIAS), {"reduction": reduction, **EVERY_TERM}
    fn = functools.partial(linear, chunk_bytes=8 * 40 * 8, **options)
    got = run(name, with_gradients(fn, 0, 1, 3, 4), *args)
    assert_close(
        got, jax.jit(with_gradients(functools.partial(textbook_linear, **options), 0, 1, 3, 4))(*args)
    )


@pytest.mark.parametrize(("name", "cap"), [("auto", None), ("auto", 3.0), ("xla", 3.0)])
def test_log_probs_are_the_textbooks(name, cap):
    """The weights serve as temperatures, which only JAX's own gradient reaches."""
    args, argnums = (*problem(21), BIAS), (0, 1, 3, 4) if name == "xla" else (0, 1, 4)
    fn, plain = (functools.partial(f, soft_cap=cap) for f in (log_probs, textbook_log_probs))
    got = run(name, with_gradients(functools.partial(fn, chunk_bytes=8 * 40 * 8), *argnums), *args)
    assert_close(got, jax.jit(with_gradients(plain, *argnums))(*args))


def test_log_probs_with_forbidden_classes_nan_and_extreme_temperatures(backend):
    x, w = normal(0, (8, 64)).at[0].set(jnp.nan), normal(1, (64, 64))
    bias = jnp.where(jnp.arange(64) < 32, 0, -jnp.inf).astype(BF16)
    best = (x @ w + bias).argmax(1)
    labels, heat = best.at[0].set(-100), jnp.array([jnp.nan, 1e-9, 1e9, 1, 1, 1, 1, 1])
    fn = with_gradients(log_probs, 0, 1, 4)
    both = lambda heats: jax.lax.map(lambda heat: fn(x, w, labels, heat, bias), heats)
    gradients, results = run(backend, both, jnp.stack([heat, heat.at[3].set(-1)]))
    np.testing.assert_allclose(results[0, :, :3], np.log(32) * np.array([[0, 0, -1], [0, 0, 1]]), atol=1e-6)
    assert all(np.isfinite(g[0].astype(F32)).all() for g in gradients)
    assert not gradients[2][0, 32:].any()
    np.testing.assert_array_equal(np.isnan(results[1]), [np.arange(8) == 3] * 2)


@pytest.mark.parametrize(("name", "reduction"), [("auto", "mean"), ("auto", "none"), ("xla", "sum")])
def test_argmax_and_logsumexp(name, reduction):
    x, w, labels, weights = problem(21)
    options = {"reduction": reduction, "soft_cap": 3.0}

    def fn(w, factor=None):
        loss, extras = linear(x, w, labels, weights, BIAS, chunk_bytes=8 * 40 * 8, **options, **EXTRAS)
        return loss.sum() + (0 if factor is None else factor * extras.logsumexp.sum()), tuple(extras)

    def plain(w, factor=0):
        extras = textbook_extras(x, w, labels, BIAS, 3.0)
        return textbook_linear(x, w, labels, weights, BIAS, **options).sum() + factor * extras[
            1
        ].sum(), extras

    step = lambda fn: jax.value_and_grad(fn, has_aux=True)
    args = (w, 0.5) if reduction == "none" else (w,)
    with ps.backend(name):
        got, want = step(fn)(*args), jax.jit(step(plain))(*args)
        assert_close((got, fn(*args)), (want, want[0]))
        assert got[0][1][0].dtype == jnp.int32
        if reduction != "none":
            with pytest.raises(TypeError, match='gradient only with reduction="none"'):
                jax.eval_shape(step(fn), w, 0.5)


@pytest.mark.numbers
@pytest.mark.parametrize(
    ("dtype", "classes", "config"), [(F32, 200, {"lanes": 8}), (BF16, 4229, {"chunk": 16, "vector": 4})]
)
def test_the_kernel_finds_the_first_maximum_and_the_digits_of_a_tiny_entropy(dtype, classes, config):
    logits, labels = with_peak(16, classes, 30, dtype)
    # Ties among the first, the last and a middle column, which odd widths visit out of order.
    for row, columns in enumerate([(0, -1), (1, 99), (-2, -1), (150, -1), (-70, 99)]):
        logits = logits.at[row, np.array(columns)].set(50)
    objective = Objective(classes, -100, 0.0, 0.0, None, entropy=True, argmax=True)

    def fn(logits, scale):
        options = {"objective": objective, "padding": 0, "leading": 1, "config": config}
        found = Statistics(*STATISTICS(logits, labels, None, scale, **options))
        return found.best, token_entropies(objective, found.tempered(scale), labels)

    best, entropies = run("mosaic", fn, logits, jnp.full(16, 1.25))
    gaps = np.asarray(logits, np.float64) * 1.25
    np.testing.assert_array_equal(best, gaps.argmax(1))
    gaps -= gaps.max(1, keepdims=True)
    odds = np.where(np.arange(classes) == gaps.argmax(1)[:, None], 0, np.exp(gaps)).sum(1)
    np.testing.assert_allclose(
        entropies, np.log1p(odds) - (gaps * np.exp(gaps)).sum(1) / (1 + odds), rtol=2e-5
    )


@pytest.mark.numbers
def test_the_fused_kernel_finds_the_argmax_beside_padding():
    """All logits are below the zeros that pad them."""
    x, w, labels = jnp.eye(32, 64, dtype=BF16), -1 - jnp.abs(normal(0, (64, 100))), random_labels(32, 100)
    fn = lambda x: linear_cross_entropy(x, w, labels, return_argmax=True, chunk_bytes=16 * 100 * 4)
    _, extras = run("mosaic", jax.grad(fn, has_aux=True), x)
    np.testing.assert_array_equal(extras.argmax, w[:32].argmax(1))
    assert extras.logsumexp is None


@pytest.mark.numbers
def test_a_cluster_merges_every_statistic():
    """Two blocks share each row. Maxima tie between them or lie in either, and the second has the padding."""
    classes, padding = 4500, 44
    logits, labels = with_peak(4, classes, 3, F32)
    for row, columns in enumerate([(7, 4000), (2271, 2272), (4499,), (0,)]):
        logits = logits.at[row, np.array(columns)].set(12)
    objective = Objective(classes, -100, 0.1, 0.0, None, entropy=True, argmax=True)
    options = {"objective": objective, "padding": padding, "leading": 1, "dtype": "float32"}
    fn = functools.partial(FUSED, **options, config={"lanes": 256, "chunk": 0})
    args = jnp.pad(logits, ((0, 0), (0, padding))), labels, jnp.ones(4)
    with ps.assume_device(dataclasses.replace(DEVICES["h100"], name="tiny", smem_bytes=48 * 1024)):
        (gradient, *found), (wanted, *statistics) = (run(name, fn, *args) for name in ("mosaic", "xla"))
    np.testing.assert_allclose(gradient[:, :classes], wanted[:, :classes], rtol=1e-5, atol=1e-10)
    np.testing.assert_allclose(found, statistics, rtol=1e-5)
    assert Statistics(*found).best.tolist() == [7, 2271, 4499, 0]


def with_peak(tokens, classes, height, dtype=F32):
    """Logits that give their label about this height."""
    labels = random_labels(tokens, classes)
    logits = normal(0, (tokens, classes), F32, 2.0).at[jnp.arange(tokens), labels].add(height)
    return logits.astype(dtype), labels


@pytest.mark.numbers
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(("classes", "config"), [(128, None), (4224, {"chunk": 16, "vector": 4})])
def test_the_gradient_of_a_likely_label_does_not_cancel(backend, dtype, classes, config):
    logits, labels = with_peak(8, classes, 30, dtype)
    fn = jax.grad(lambda x: cross_entropy(x, labels, config=config).sum())
    want = exact(jax.grad(lambda x: textbook(x, labels).sum()), logits)
    np.testing.assert_allclose(
        run(backend, fn, logits).astype(F32), want, rtol=max(float(jnp.finfo(dtype).eps), 1e-4)
    )


@pytest.mark.numbers
def test_the_gradient_of_a_likely_label_does_not_cancel_in_linear(backend):
    (x, labels), w = with_peak(64, 64, 25, BF16), jnp.eye(64, dtype=BF16)
    got = run(backend, jax.grad(lambda x: linear_cross_entropy(x, w, labels, reduction="sum")), x)
    want = exact(jax.grad(lambda x: textbook(x, labels).sum()), x)
    np.testing.assert_allclose(got.astype(F32), want, rtol=2**-7)


@pytest.mark.numbers
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("cap", [None, 30.0])
def test_the_loss_of_a_likely_label_keeps_its_digits(backend, dtype, cap):
    logits, labels = with_peak(64, 128, 40, dtype)
    x = np.asarray(logits, np.float64)
    x = x if cap is None else cap * np.tanh(x / cap)
    odds = np.where(np.arange(128) == labels[:, None], 0, np.exp(x - x.max(1, keepdims=True))).sum(1)
    got = run(backend, functools.partial(cross_entropy, soft_cap=cap), logits, labels)
    np.testing.assert_allclose(got, np.log1p(odds), rtol=2e-5)


@pytest.mark.numbers
@pytest.mark.parametrize(("classes", "config"), [(192, None), (4229, {"chunk": 16, "vector": 4})])
def test_label_smoothing_ignores_what_the_logits_share(backend, classes, config):
    logits, labels = normal(0, (8, classes), F32) - 1e4, random_labels(8, classes)
    got = run(backend, functools.partial(cross_entropy, label_smoothing=0.1, config=config), logits, labels)
    want = exact(functools.partial(textbook, label_smoothing=0.1), logits, labels)
    np.testing.assert_allclose(got, want, rtol=5e-7)


@pytest.mark.numbers
def test_the_gradient_at_the_optimum_of_label_smoothing_has_a_tenth_of_plain_jaxs_error():
    logits, labels = with_peak(64, 128, -jnp.inf)
    logits = jnp.where(logits == -jnp.inf, jax.nn.logsumexp(logits, 1, keepdims=True) + math.log(9), logits)
    gradient = lambda loss: jax.grad(lambda x: loss(x, labels, label_smoothing=0.1).sum())
    want = np.asarray(exact(gradient(cross_entropy), logits))
    ours, plain = (np.asarray(run("mosaic", gradient(loss), logits)) for loss in (cross_entropy, textbook))
    assert np.linalg.norm(ours - want) < 0.1 * np.linalg.norm(plain - want)


FLOAT32_ROWS = {
    "a likely label": (lambda x, labels: (x, labels), None),
    "a likely wrong class": (lambda x, labels: (x, 127 - labels), None),
    "a likely label under a cap": (lambda x, labels: (x, labels), 30.0),
    "logits beyond the cap": (lambda x, labels: (5 * x, 127 - labels), 5.0),
}


@pytest.mark.numbers
@pytest.mark.parametrize(("change", "cap"), FLOAT32_ROWS.values(), ids=list(FLOAT32_ROWS))
def test_every_row_of_a_float32_gradient_is_accurate(change, cap):
    fn = with_gradients(functools.partial(cross_entropy, soft_cap=cap), 0)
    assert_accurate("mosaic", fn, *change(*with_peak(256, 128, 12)))


@pytest.mark.numbers
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("cap", [None, 1e30])
def test_huge_tied_logits_share_the_gradient(backend, dtype, cap):
    logits = jnp.zeros((2, 128), dtype).at[:, :4].set(jnp.array([[1e7], [7e29]], dtype))
    fn = jax.grad(lambda x: cross_entropy(x, jnp.array([0, 1]), soft_cap=cap).sum())
    x = np.asarray(logits, np.float64)
    want = ((x > 0) / 4 - np.eye(2, 128)) / np.cosh(x / (cap or np.inf)) ** 2
    np.testing.assert_allclose(
        run(backend, fn, logits).astype(F32), want, rtol=4 * float(jnp.finfo(dtype).eps)
    )


def test_one_finite_logit_among_100000(backend):
    logits = jnp.full((1, 100_000), -jnp.inf, BF16).at[0, 77_777].set(-3)
    (gradient,), loss = run(backend, with_gradients(cross_entropy, 0), logits, jnp.array([77_777]))
    assert loss == 0
    assert not gradient.any()


def test_ignored_tokens_hide_nan_and_bad_labels_give_it(backend):
    logits = jnp.zeros((8, 16)).at[0].set(jnp.nan).at[1].set(1e30)
    labels = jnp.array([-100, 3, 16, -1, 2**31 - 1, 0, 15, 7])
    fn = functools.partial(cross_entropy, config={"lanes": 4})
    (gradient,), losses = run(backend, with_gradients(fn, 0), logits, labels)
    np.testing.assert_allclose(
        losses, np.log(16) * np.array([0, 1, np.nan, np.nan, np.nan, 1, 1, 1]), rtol=1e-6
    )
    assert not gradient[0].any()
    np.testing.assert_array_equal(np.isnan(gradient).all(1), np.isnan(losses))


def test_wide_labels_do_not_wrap_into_the_vocabulary():
    with jax.enable_x64(True):
        assert np.isnan(cross_entropy(jnp.zeros((2, 4), F32), jnp.array([2**32 + 1, -(2**32) - 100]))).all()
    assert np.isnan(cross_entropy(jnp.zeros((1, 4)), jnp.array([2**32 - 100], jnp.uint32))).all()
    assert_close(cross_entropy(jnp.zeros((1, 200)), jnp.array([156], jnp.uint8)), math.log(200))


def test_shifted_logits_are_read_in_place():
    fn = lambda logits, labels: cross_entropy(ps.view(logits)[:, :-1, :50], labels[:, 1:])
    logits = normal(0, (2, 4, 64)).at[:, -1].set(jnp.nan).at[..., 50:].set(jnp.nan)
    args = logits, random_labels(8, 50).reshape(2, 4)
    assert np.isfinite(assert_accurate("mosaic", fn, *args)).all()
    with ps.assume_device("h100"):
        assert [call.copies for call in ps.explain(fn, *args)] == [()]


def test_tokens_that_do_not_count_add_nothing(backend):
    x, w, labels, weights = problem(8, 64, 64, BF16)
    weights, fn = weights.at[2].set(0), jax.value_and_grad(linear, (0, 1))
    dirty = x.at[1:3].set(jnp.nan), w, labels.at[2].set(999), weights
    inputs = jax.tree.map(
        lambda *xs: jnp.stack(xs), (x, w, labels, weights), dirty, (x, w, labels * 0 - 100, weights)
    )
    results = run(backend, lambda inputs: jax.lax.map(lambda args: fn(*args), inputs), inputs)
    for clean, hidden, all_ignored in jax.tree.leaves(results):
        np.testing.assert_array_equal(clean, hidden)
        assert clean.any()
        assert not all_ignored.any()
    assert not results[1][0][0, 1:3].any()


def test_a_bad_label_makes_only_its_own_loss_nan():
    x, w, labels, _ = problem()
    losses = linear_cross_entropy(x, w, labels.at[5].set(40), reduction="none")
    np.testing.assert_array_equal(np.isnan(losses), np.arange(24) == 5)


def test_small_cotangents_survive_float16():
    x, w, labels, _ = problem(dtype=jnp.float16)
    gradient = jax.grad(lambda x, w: 2.0**-22 * linear_cross_entropy(x, w, labels, reduction="none").sum(), 1)
    x, w = x * 1024, w / 1024
    got, want = gradient(x, w).astype(F32), gradient(x.astype(F32), w.astype(F32))
    assert jnp.linalg.norm(got - want) < 0.01 * jnp.linalg.norm(want)


@pytest.mark.parametrize("name", ["auto", "xla"])
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_the_weight_gradient_adds_up_in_float32(name, reduction):
    """512 chunks each add 1/2, and a bfloat16 sum would stop at 128."""
    x, w, labels = jnp.ones((512, 1), BF16), jnp.zeros((1, 2), BF16), jnp.zeros(512, int)
    loss = lambda w: linear_cross_entropy(x, w, labels, reduction=reduction, chunk_bytes=1).sum()
    np.testing.assert_array_equal(run(name, jax.grad(loss), w).astype(F32), [[-256, 256]])


def test_float32_logits_are_not_rounded():
    x, w, labels, _ = problem(dtype=BF16)
    got = linear_cross_entropy(x, w, labels, reduction="none", logits_dtype=F32)
    assert_close(got, textbook(x.astype(F32) @ w.astype(F32), labels))


def test_the_gradients_reference_runs_in_float64_with_the_same_options():
    """The tuner checks a kernel that way."""
    with ps.assume_device("h100"):
        call = ps.explain(jax.grad(linear, (0, 1)), *problem(dtype=BF16))[0].problem
    with jax.enable_x64(True):
        reference = functools.partial(call.op.reference, **call.options)
        results = jax.eval_shape(reference, *widened(problem()), *[None] * 8)
    assert [x.dtype for x in jax.tree.leaves(results)] == [jnp.float64] * 3


def test_xla_has_forward_mode_and_higher_orders():
    x, w, labels, weights = problem(8, 3, 5)
    hessian = lambda fn: jax.hessian(lambda w: fn(x, w, labels, weights, z_loss=0.1))
    assert_close(run("xla", hessian(linear), w), jax.jit(hessian(textbook_linear))(w))


def test_no_tokens(backend):
    x, w, labels, _ = problem()
    loss, dw = run(backend, jax.value_and_grad(lambda w: linear_cross_entropy(x[:0], w, labels[:0])), w)
    assert loss == 0
    assert not dw.any()
    assert run(backend, cross_entropy, jnp.zeros((0, 5)), labels[:0]).shape == (0,)


@pytest.mark.parametrize("tokens", [1, 100, 2048, 2049, 16384, 1_000_003])
def test_chunks_cover_the_tokens_within_the_limit(tokens):
    chunks = TokenChunks.of(tokens, 2066)
    size = chunks.groups * chunks.step
    assert size <= min(2066, tokens) and (chunks.count - 1) * size < tokens <= chunks.count * size


def large(tokens, width=4096, classes=128256, dtype=BF16):
    shapes = [((tokens, width), dtype), ((classes, width), dtype), ((tokens,), jnp.int32)]
    return [jax.ShapeDtypeStruct(*shape) for shape in shapes]


def tied(x, table, labels, **options):
    return linear_cross_entropy(x, ps.view(table).T, labels, **options).sum()


@pytest.mark.parametrize(
    ("reduction", "argnums", "count"), [("mean", (0, 1), 3), ("sum", 0, 2), ("none", (0, 1), 4)]
)
def test_matmuls_for_each_chunk(reduction, argnums, count):
    fn = jax.value_and_grad(functools.partial(tied, reduction=reduction), argnums)
    with ps.assume_device("h100"):
        calls = ps.explain(fn, *large(16384))
    assert sum(call.count for call in calls if call.op == "matmul") == 8 * count
    assert all(call.backend in ("mosaic", "composite") or is_left_to_cublas(call) for call in calls)
    assert not any(call.copies for call in calls)
    with ps.backend("xla"):
        steps = hlo.steps(jax.jit(fn).lower(*large(16384, dtype=F32)).compile().as_text())
    assert sum(step.times * step.flops for step in steps) == count * 2 * 16384 * 4096 * 128256


@pytest.mark.compiling
def test_temporary_memory_is_the_weight_gradient_and_one_chunk():
    executable = compiler.compile_for(jax.value_and_grad(tied, (0, 1)), *large(262144))
    assert executable.memory_analysis().temp_size_in_bytes <= 4 * 4096 * 128256 + 1.1e9
    # XLA's only pass over a whole gradient rounds that of the table.
    steps = hlo.steps(executable.as_text())
    assert [step.bytes for step in steps if step.kind == "xla" and step.bytes > 2**27] == [6 * 4096 * 128256]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_xla_is_bounded_in_memory_too(reduction):
    fn = jax.grad(functools.partial(tied, reduction=reduction, chunk_bytes=2**24), (0, 1))
    with ps.backend("xla"):
        memory = jax.jit(fn).lower(*large(65536, 16, 32768)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**27  # All the logits take 2**32.


def sharded(axis_type, fn, args, specs, name="auto"):
    """The results, and the collectives that they take."""
    mesh = make_mesh(axis_type)
    with jax.set_mesh(mesh), ps.assume_device("h100"), ps.backend(name):
        args = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(args, specs)]
        compiled = jax.jit(fn).lower(*args).compile()
        return jax.device_get(compiled(*args)), collectives(compiled)


@pytest.mark.parametrize("axis_type", MESH_KINDS)
def test_a_label_at_the_start_of_the_second_shard(axis_type):
    args = jnp.ones((4, 8)), jnp.zeros((8, 2002)), jnp.full(4, 1001)
    fn = jax.value_and_grad(linear_cross_entropy, 1)
    (loss, dw), _ = sharded(axis_type, fn, args, [P(), P(None, "model"), P()])
    assert_close(loss, math.log(2002))
    np.testing.assert_array_equal(dw[0] < 0, np.arange(2002) == 1001)


@pytest.mark.parametrize(
    ("name", "axis_type", "reduction"),
    [
        ("auto", AxisType.Explicit, "mean"),
        ("auto", AxisType.Auto, "none"),
        ("xla", AxisType.Explicit, "none"),
        ("xla", AxisType.Auto, "mean"),
    ],
)
def test_tokens_and_a_tied_vocabulary_sharded(name, axis_type, reduction):
    x, w, labels, weights = problem(64)
    options = {"reduction": reduction, **EVERY_TERM}
    fn = lambda x, table, *rest: linear(x, ps.view(table).T, *rest, chunk_bytes=8 * 40 * 8, **options)
    args, specs = (x, w.T, labels, weights), [P("data"), P("model"), P("data"), P("data")]
    got, found = sharded(axis_type, with_gradients(fn, 0, 1, 3), args, specs, name)
    plain = lambda x, table, *rest: textbook_linear(x, table.T, *rest, **options)
    assert_close(got, jax.jit(with_gradients(plain, 0, 1, 3))(*args))
    assert set(found) == {"all-reduce"}


@pytest.mark.parametrize(
    ("name", "axis_type"), [("auto", MESH_KINDS[0]), ("auto", MESH_KINDS[1]), ("xla", MESH_KINDS[0])]
)
def test_extras_and_log_probs_of_a_split_vocabulary(name, axis_type):
    def step(x, w, labels, weights, bias):
        loss = lambda bias: linear(x, w, labels, weights, bias, chunk_bytes=8 * 40 * 8, **EXTRAS)
        d_bias, extras = jax.grad(loss, has_aux=True)(bias)
        both = lambda *args: jnp.subtract(*log_probs(*args, chunk_bytes=8 * 40 * 8))
        return d_bias, tuple(extras), with_gradients(both, 0, 1, 4)(x, w, labels, weights, bias)

    def plain(x, w, labels, weights, bias):
        args, both = (x, w, labels, weights, bias), lambda *args: jnp.subtract(*textbook_log_probs(*args))
        d_bias = jax.grad(textbook_linear, 4)(*args)
        return d_bias, textbook_extras(x, w, labels, bias), with_gradients(both, 0, 1, 4)(*args)

    args, specs = (*problem(64), BIAS), [P("data"), P(None, "model"), P("data"), P("data"), P("model")]
    got, found = sharded(axis_type, step, args, specs, name)
    assert_close(got, jax.jit(plain)(*args))
    assert set(found) == {"all-reduce"}


def test_batch_and_sequence_sharded():
    x, w, labels, weights = problem(32)
    args = x.reshape(4, 8, -1), w, labels.reshape(4, 8), weights.reshape(4, 8)
    both = P("data", "model")
    got, found = sharded(AxisType.Auto, with_gradients(linear, 0, 1), args, [both, P(), both, both])
    assert_close(got, jax.jit(with_gradients(textbook_linear, 0, 1))(*args))
    assert set(found) == {"all-reduce"}


@pytest.mark.parametrize("axis_type", MESH_KINDS)
def test_logits_sharded_both_ways(axis_type):
    args = normal(0, (8, 22), F32, 3.0), random_labels(8, 22).at[1].set(-100)
    fn, plain = (with_gradients(functools.partial(f, **EVERY_TERM), 0) for f in (cross_entropy, textbook))
    got, found = sharded(axis_type, fn, args, [P("data", "model"), P("data")])
    assert_close(got, jax.jit(plain)(*args))
    assert set(found) == {"all-reduce"}


def test_a_vocabulary_split_by_the_callers_shard_map():
    def local(x, w, labels, weights):
        direct = cross_entropy(x @ w, labels, axis_name="model", **EVERY_TERM).sum()
        loss, extras = linear(x, w, labels, weights, axis_name="model", return_argmax=True, **EVERY_TERM)
        scores = log_probs(x, w, labels, 0.7, axis_name="model")
        return direct + loss + jnp.sum(scores * extras.argmax) / 100

    def plain(x, w, labels, weights):
        scores = textbook_log_probs(x, w, labels, np.float32(0.7)) * textbook_extras(x, w, labels)[0]
        loss = textbook_linear(x, w, labels, weights, **EVERY_TERM)
        return textbook(x @ w, labels, **EVERY_TERM).sum() + loss + scores.sum() / 100

    specs = (P(), P(None, "model"), P(), P())
    fn = with_gradients(jax.shard_map(local, in_specs=specs, out_specs=P()), 0, 1, 3)
    assert_close(
        sharded(AxisType.Explicit, fn, problem(), specs)[0],
        jax.jit(with_gradients(plain, 0, 1, 3))(*problem()),
    )


def test_the_kernels_find_a_label_in_their_own_shard():
    """A shard of 150 classes from number 150 on, with labels before, inside and after it."""
    logits, labels = normal(0, (4, 150)), jnp.array([149, 150, 299, 300])
    options = {"objective": Objective(450, -100, 0.0, 0.0, None, argmax=True), "padding": 0, "leading": 1}

    def both(logits, numbers):
        found = Statistics(*STATISTICS(logits, labels, numbers, None, config={"lanes": 128}, **options))
        slopes = found.top, 1 / found.others, found.top * 0 - 1, None, None
        return found, GRADIENT(logits, labels, numbers, *slopes, None, dtype="bfloat16", **options)

    (_, _, own, picked, *_, best), gradient = run("mosaic", both, logits, 150 + jnp.arange(150))
    np.testing.assert_array_equal(best, 150 + logits.argmax(1))
    np.testing.assert_array_equal(own > 0, [False, True, True, False])
    np.testing.assert_array_equal(picked, np.array([0, logits[1, 0], logits[2, 149], 0], np.float32))
    np.testing.assert_array_equal(np.argwhere(gradient < 0), [[1, 0], [2, 149]])


X, W, Y = jnp.ones((3, 4)), jnp.ones((4, 5)), jnp.arange(3)
REFUSALS = [
    (TypeError, "`logits` must be bfloat16", lambda: cross_entropy(Y, Y[0])),
    (TypeError, "must hold integers", lambda: cross_entropy(X, Y * 1.0)),
    (ValueError, "one class index for each token", lambda: cross_entropy(X, Y[:, None])),
    (TypeError, "`ignore_index`", lambda: cross_entropy(X, Y, ignore_index=None)),
    (ValueError, "`label_smoothing`", lambda: cross_entropy(X, Y, label_smoothing=1.5)),
    (ValueError, "`z_loss`", lambda: cross_entropy(X, Y, z_loss=-1.0)),
    (ValueError, "`soft_cap`", lambda: cross_entropy(X, Y, soft_cap=0.0)),
    (ValueError, "`soft_cap`", lambda: cross_entropy(X, Y, soft_cap=3e38)),
    (ValueError, r"view\(table\).T", lambda: linear_cross_entropy(X, W.T, Y)),
    (ValueError, "`weights`", lambda: linear_cross_entropy(X, W, Y, weights=W[0])),
    (ValueError, "`reduction`", lambda: linear_cross_entropy(X, W, Y, reduction="average")),
    (TypeError, "`logits_dtype`", lambda: linear_cross_entropy(X, W, Y, logits_dtype=BF16)),
    (ValueError, "`bias` has one value for each class", lambda: linear_cross_entropy(X, W, Y, bias=X[0])),
    (TypeError, "`bias` must be", lambda: linear_log_probs(X, W, Y, bias=jnp.arange(5))),
    (ValueError, "`temperature` is positive", lambda: linear_log_probs(X, W, Y, temperature=0)),
    (ValueError, "`temperature` must broadcast", lambda: linear_log_probs(X, W, Y, temperature=W[0])),
    (
        TypeError,
        "no gradient for `temperature`",
        lambda: jax.grad(lambda t: log_probs(X, W, Y, t).sum())(2.0),
    ),
    (
        ValueError,
        "`return_argmax`",
        lambda: jax.eval_shape(functools.partial(tied, **EXTRAS), *large(1, 1, 2**25)),
    ),
    (ValueError, "`chunk_bytes`", lambda: linear_cross_entropy(X, W, Y, chunk_bytes=0)),
]


@pytest.mark.parametrize(("error", "text", "call"), REFUSALS, ids=[text for _, text, _ in REFUSALS])
def test_refusals(error, text, call):
    with pytest.raises(error, match=text):
        call()


def test_overlapping_chunks_have_the_second_derivatives_of_one():
    x, w, labels = normal(0, (37, 8), jnp.float32), normal(1, (8, 50), jnp.float32), jnp.arange(37)

    def penalty(weights, chunk_bytes):
        loss = lambda x: linear_cross_entropy(
            x, w, labels, weights=weights, reduction="sum", chunk_bytes=chunk_bytes
        )
        return (jax.grad(loss)(x) ** 2).sum()

    with ps.backend("xla"):
        got, want = (jax.jit(jax.grad(penalty), static_argnums=1)(jnp.ones(37), n) for n in (4000, 2**30))
    np.testing.assert_allclose(got, want, rtol=1e-2)


@pytest.mark.numbers
def test_a_float32_bias_keeps_its_precision_and_so_does_its_gradient(backend):
    x, w, labels = normal(0, (40, 64), BF16), normal(1, (64, 128), BF16, 0.1), np.arange(40, dtype=np.int32)

    def plain(bias, x, w):
        log_probs = jax.nn.log_softmax(jnp.dot(x, w, preferred_element_type=bias.dtype) + bias)
        return -jnp.trace(log_probs) / len(labels)

    ours = jax.value_and_grad(lambda bias, x, w: linear_cross_entropy(x, w, labels, bias=bias))
    assert_accurate(backend, ours, 30 + normal(2, (128,), F32), x, w, reference=jax.value_and_grad(plain))
