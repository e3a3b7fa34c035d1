"""What `explain` says of each site, and what accelerated functions run and hold on an H100."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_spec as ps
from harness import compiler, exact, explained, run, small_gpu
from harness.arrays import assert_close, normal, shaped
from harness.plain_models import IDS, LM_SITES, attend, gradients, kinds, lm_loss, lm_shapes, lm_weights, rms
from pallas_spec.kernels import accelerate
from pallas_spec.tuning.cli import tune

Q = shaped(2, 512, 4, 64)


def test_a_site_has_its_line_its_reason_and_the_edit():
    def fn(q):
        weights = jax.nn.softmax(q @ q.mT)
        return rms(weights @ q), weights

    explanation, line = ps.explain(accelerate(fn), shaped(8, 8)), inspect.getsourcelines(fn)[1] + 1
    assert str(explanation).splitlines()[:3] == [
        "Sites: 2. Replaced: 1.",
        f"1 x attention at {__file__}:{line}: left alone, because its softmax is also used elsewhere",
        "    Do not return or reuse the attention weights.",
    ]


def test_each_declined_site_is_listed_once():
    def fn(x, w, b):
        return (jax.nn.silu(x @ w + b) * (x @ w.T + b)) @ w + w[jnp.zeros(8, int)]

    sites = ps.explain(accelerate(fn), shaped(8, 8), shaped(8, 8), shaped(8)).sites
    assert [(site.kind, site.replaced) for site in sites if site.kind != "matmul"] == [
        ("gated_mlp", False),
        ("embedding", False),
    ]


def test_a_result_is_refused_with_the_fix():
    with pytest.raises(TypeError, match=r"accelerate\(fn\)\(x\)"):
        accelerate(jnp.ones(3))


@pytest.mark.parametrize("device", ["h100", "a100"])
def test_an_epilogue_is_replaced_only_where_a_kernel_fuses_it(device):
    fn = accelerate(lambda x, w, b: x + jax.nn.gelu(x @ w.T + b))
    found = explained(gradients(fn), shaped(4096, 1024), shaped(1024, 1024), shaped(1024), device=device)
    (site,) = found.sites
    assert (site.kind, site.replaced) == ("matmul", device == "h100")
    assert site.reason == "bias, residual" if site.replaced else "XLA would serve" in site.reason


def test_cudnn_is_replaced_only_where_it_would_read_a_mask(monkeypatch):
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(
        "jax._src.cudnn.fused_attention_stablehlo.check_is_flash_attention", lambda *_, **__: None
    )
    cudnn = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")

    def fn(q, ids):
        return cudnn(q, q, q, mask=ids[:, None, :, None] == ids[:, None, None]), cudnn(q, q, q)

    packed, plain = explained(accelerate(fn), Q, shaped(2, 512, dtype=jnp.int32)).sites
    assert packed.replaced and packed.reason == "is_causal, segment_ids"
    assert not plain.replaced and "cuDNN serves it" in plain.reason


@pytest.mark.parametrize("padding", ["right", "left"])
def test_an_added_mask_is_skipped_unless_it_hides_a_whole_row(padding, exact_products):
    def fn(q, k, v, real):
        return attend(q, k, v, jnp.tri(8, dtype=bool) & real[:, None, None], add=True)

    qkv, real = [normal(i, (2, 8, 2, 8)) for i in range(3)], jnp.arange(8) < jnp.array([[5], [8]])
    real = real if padding == "right" else real[:, ::-1]
    step = lambda fn: jax.jit(lambda real, *qkv: gradients(lambda *qkv: fn(*qkv, real))(*qkv))(real, *qkv)
    assert_close(step(accelerate(fn)), step(fn))
    (site,) = ps.explain(accelerate(fn), *qkv, real).sites
    assert site.reason == "is_causal, segment_ids, a slower call where a row sees no key"


@pytest.mark.numbers
def test_a_model_runs_on_the_kernels_with_no_copy():
    weights, step = lm_weights(dtype=jnp.bfloat16), lambda fn: lambda w: jax.value_and_grad(fn)(w, IDS)
    with ps.assume_device(small_gpu()):
        ours = run("mosaic", step(accelerate(lm_loss)), weights)
        with ps.backend("mosaic"):
            calls = ps.explain(step(accelerate(lm_loss)), weights)
    plain, truth = run("xla", step(lm_loss), weights), exact(step(lm_loss), weights)
    np.testing.assert_allclose(ours[0], truth[0], rtol=1e-3)
    for name, want in truth[1].items():
        error = lambda x, want=want, name=name: np.linalg.norm(np.float64(x[1][name]) - np.asarray(want))
        print(name, error(ours) / error(plain))
        assert error(ours) < 2 * error(plain)
    assert kinds(calls.sites) == LM_SITES
    assert not any(call.copies for call in calls)


@pytest.mark.compiling
def test_memory_is_below_plain_jaxs_even_with_a_slower_call():
    fn, ids = functools.partial(lm_loss, add=True), shaped(4, 2049, dtype=jnp.int32)
    programs = (
        compiler.compile_for(jax.grad(f), lm_shapes(256, 8192, jnp.bfloat16), ids)
        for f in (accelerate(fn), fn)
    )
    ours, plain = (program.memory_analysis().temp_size_in_bytes for program in programs)
    assert ours < plain / 2


def test_the_tuner_finds_the_calls_that_replace_sites(tmp_path, capsys):
    flags = [
        "--target=harness.plain_models:training",
        "--check",
        "--device=h100",
        f"--store={tmp_path}/s.json",
    ]
    assert tune.run(flags) == 1
    untuned = {line.split()[0] for line in capsys.readouterr().out.splitlines()}
    assert untuned >= {"attention", "attention_backward", "rms_norm", "gated_linear_unit", "embedding"}
