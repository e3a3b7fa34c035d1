"""The Triton backend: the bridge, its kernels' results, and their code for four GPUs.

test_attention.py and test_paged.py run their tests of semantics on these kernels too.
"""

import dataclasses
import functools
import importlib
import inspect
import os
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_spec as ps
from harness import HAS_TRITON, assert_accurate, compiler, executor, explained, on_gpu, run
from harness.arrays import shaped
from harness.attention_calls import assert_gradients_accurate, qkv, with_gradients
from harness.meshes import collectives, make_mesh
from pallas_spec import triton_bridge
from pallas_spec.descriptors.view import DynamicStride
from pallas_spec.device import DEVICES, local_gpu
from pallas_spec.kernels import attention, matmul, paged_attention, suites
from pallas_spec.kernels.gemm import activation
from pallas_spec.kernels.gemm.cases import strides
from pallas_spec.kernels.gemm.triton.epilogue import source_of
from pallas_spec.triton_bridge import missing
from pallas_spec.workload import normal

ROOT = pathlib.Path(__file__).parents[2]
GPUS = ("a100", "l40s", "h100", "b200")
F16, F32 = jnp.float16, jnp.float32
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="jax-triton is not installed")


def example(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples")
        return importlib.import_module(name)


def compiled(device, fn, *args):
    from harness.triton_compiler import compile_for

    with ps.backend("triton"):
        return compile_for(fn, *args, device=device)


def late_rows(x, multiple_of=16):
    """The view with a run-time stride between its rows, as `specialize` makes it."""
    x = ps.view(x)
    return dataclasses.replace(
        x, strides=(DynamicStride(jnp.int32(x.strides[0]), multiple_of), *x.strides[1:])
    )


# Without the extra.

ABSENT = """
import sys, jax, pallas_spec as ps
from pallas_spec.kernels import attention, matmul, paged_attention
q, w = jax.ShapeDtypeStruct((1, 256, 2, 64), "bfloat16"), jax.ShapeDtypeStruct((1024, 1024), "bfloat16")
with ps.assume_device("h100"):
    ps.explain(lambda q, w: (attention(q, q, q), matmul(w, w)), q, w)
assert not {"triton", "jax_triton"} & set(sys.modules)
sys.modules["jax_triton"] = None
with ps.assume_device("a100"):
    print(ps.explain(lambda q: attention(q, q, q, soft_cap=30), q))
with ps.backend("triton"):
    ps.explain(attention, q, q, q)
"""


def test_triton_is_imported_only_when_needed_and_may_be_absent():
    done = subprocess.run([sys.executable, "-c", ABSENT], capture_output=True, text=True, timeout=300)
    advice = r'jax-triton is not installed.*pip install "\.\[cuda,triton\]"'
    assert re.search(rf"backend: xla \(.*not flash_triton: {advice}", done.stdout), done.stderr
    assert re.search(rf"NotInstalled: The triton backend cannot run attention.*{advice}", done.stderr)


@needs_triton
def test_a_jax_triton_that_imports_but_cannot_lower_is_noticed(monkeypatch):
    def broken(*args, **kwargs):
        raise AttributeError("module 'jax.core' has no attribute 'ShapedArray'")

    monkeypatch.setattr("jax_triton.triton_call", broken)
    assert re.search(r"does not work with jax .*ShapedArray.*pip install", missing.__wrapped__())


@needs_triton
def test_a_fault_of_ours_is_raised_and_not_blamed_on_the_installation(monkeypatch):
    monkeypatch.setattr(triton_bridge, "EntryPoint", lambda *_: {}["typo"])
    assert missing.__wrapped__() is None
    with pytest.raises(KeyError, match="typo"):
        explained(lambda q: attention(q, q, q, soft_cap=30), shaped(1, 264, 7, 16), device="a100")


@needs_triton
@pytest.mark.parametrize("folder", [None, "/some/cache"])
def test_the_probe_leaves_tritons_cache_folder_alone(folder):
    code = "import os, pallas_spec as ps; print(ps.triton_bridge.missing(), os.getenv('TRITON_CACHE_DIR'))"
    environment = {k: v for k, v in (os.environ | {"TRITON_CACHE_DIR": folder}).items() if v is not None}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.stdout == f"None {folder}\n", done.stderr


# The bridge.


@functools.cache
def copy_op():
    """Copies a stack of matrices through descriptors."""
    from harness.triton_samples import copy_blocks

    describe = lambda config, x: ps.TensorDesc(x, (None, config.rows, 16))
    kernel = ps.triton_kernel(
        copy_blocks,
        arguments=lambda config, *views: [describe(config, x) for x in views],
        grid=lambda config, x, out: describe(config, out).grid,
        space={"rows": (2, 4, 8)},
    )
    reference = lambda x, *, factor: x * factor
    return ps.Op(name="copy", reference=reference, axes="b m n -> b m n", kernels=[kernel])


VIEWS = {
    "transposed and sliced": lambda x: x[1].transpose(2, 0, 1)[3:6, :, 1:],
    "steps, backwards": lambda x: x[:, 0, ::-1, 2::3],
    "broadcast": lambda x: x[2, 1, :1].broadcast_to((2, 5, 20)),
    "overlapping": lambda x: ps.as_strided(x.base, (2, 7, 18), (3, 5, 1), 4),
}


@needs_triton
@pytest.mark.parametrize("of", VIEWS.values(), ids=list(VIEWS))
def test_views_arrive_in_place(of):
    x, fn = normal(0, (3, 2, 5, 20)), lambda x: copy_op()(of(ps.view(x)), factor=-2.0)
    np.testing.assert_array_equal(run("triton", fn, x), -2 * of(ps.view(x)).materialize())
    assert explained(fn, x, device="a100")[0].notes == ()


@needs_triton
def test_a_traced_index_is_clamped_and_gives_nan_when_out_of_range():
    x, fn = normal(0, (3, 2, 5, 20)), lambda x, i: copy_op()(ps.view(x)[i], factor=1)
    np.testing.assert_array_equal(run("triton", fn, x, -1), x[2])
    for bad in (3, -4, 2**31 - 1):
        assert jnp.isnan(run("triton", fn, x, bad)).all()


@needs_triton
def test_run_time_strides_share_one_compilation():
    fn, x = ps.specialize(lambda x: copy_op()(x, factor=1), strides={"x": (-1,)}), normal(0, (4, 12, 32))
    with ps.backend("triton"), on_gpu():
        for part in (np.s_[:2, :5, :20], np.s_[::2, 2:12:2, :20], np.s_[:1:-1, 7:, :20]):
            np.testing.assert_array_equal(fn(ps.view(x)[part]), x[part])
    assert len(fn.variants()) == 1


@needs_triton
def test_seeds_start_in_the_middle_of_the_space():
    (call,) = explained(lambda x: copy_op()(x, factor=1), shaped(2, 64, 64), device="a100")
    assert (call.backend, dict(call.config)) == ("triton", dict(rows=4, num_warps=4, num_stages=3))
    for seed in call.choice.kernel.seeds(call.problem)[1:]:
        assert sum(seed[name] != value for name, value in call.config.items()) == 1


@needs_triton
def test_offsets_have_64_bits_only_in_a_large_base():
    from harness.triton_samples import reach

    def largest(base):
        """(n - 1) * stride, as the kernel's own arithmetic gives it."""
        x = ps.triton_tensor(shaped(*base))
        out = ps.Result((2,), jnp.int32)
        call = lambda: ps.triton_call(
            reach, x.shape, x.strides, out, results=out, grid=1, device=local_gpu() or DEVICES["a100"]
        )
        return run("triton", call).tolist()

    assert largest((2**10, 2**20)) == [(2**10 - 1) * 2**20 // 2**10, 32]
    assert largest((2**13, 2**20)) == [(2**13 - 1) * 2**20 // 2**10, 64]


@needs_triton
def test_zeroed_results_and_traced_scalars():
    from harness.triton_samples import add_at

    def fn(at):
        out = ps.Result((4,), F32, zeroed=True)
        return ps.triton_call(add_at, at, out, results=out, grid=3, device=local_gpu() or DEVICES["a100"])

    assert run("triton", fn, 2).tolist() == [0, 0, 3, 0]


@needs_triton
def test_refusals():
    import triton

    from harness.triton_samples import add_at

    out = ps.Result((4,), F32)

    def call(*args, kernel=add_at, grid=1):
        ps.triton_call(kernel, *args, results=out, grid=grid, device=DEVICES["a100"])

    for error, message, attempt in [
        (TypeError, r"pass its `\.fn`", lambda: call(0, out, kernel=triton.heuristics({})(add_at))),
        (TypeError, r"add_at takes \(at, out\), but got 1 arguments", lambda: call(out)),
        (TypeError, "but got {}", lambda: call({}, out)),
        (TypeError, "must end with a constant", lambda: call((1, jnp.ones(2)), out)),
        (ValueError, "Put the longest first", lambda: call(0, out, grid=(1, 2**16))),
        (ValueError, "only what `results` lists", lambda: call(0, ps.Result((4,), F32))),
    ]:
        with pytest.raises(error, match=message):
            attempt()


@needs_triton
@pytest.mark.host
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_a_users_op_shards_without_gathers(axis_type):
    swiglu, mesh = example("own_triton_kernel"), make_mesh(axis_type)
    x = np.asarray(normal(0, (8, 64)))
    with ps.backend("triton"), executor.executing() as reports:
        whole = swiglu.swiglu(x, x)
        with jax.set_mesh(mesh):
            sharded = jax.device_put(x, NamedSharding(mesh, P("data", "model")))
            program = jax.jit(swiglu.swiglu).lower(sharded, sharded).compile()
            np.testing.assert_array_equal(program(sharded, sharded), whole)
    assert not collectives(program)
    assert len(reports) == 1 + mesh.size


# The examples.


@needs_triton
def test_the_triton_example(capsys):
    module = example("own_triton_kernel")
    assert_accurate("triton", with_gradients(jax.vmap(module.layer), 1), normal(0, (2, 3, 1100)))
    module.main()
    text = capsys.readouterr().out
    assert "backend: triton" in text
    assert "copy" not in text
    assert float(re.search(r"by ([\d.]+)%", text)[1]) < 0.4


@needs_triton
@pytest.mark.compiling
def test_a_wrapped_kernel_is_the_code_of_a_direct_call():
    module = example("own_triton_kernel")
    args = jax.eval_shape(module.workloads().args)
    direct = functools.partial(module.direct, compute_capability=80)
    instructions = lambda fn: re.findall(
        r"^\s+(?:@\S+ )?([a-z][\w.:]+)\s.*;", compiled("a100", fn, *args)[0].ptx, re.M
    )
    assert instructions(module.swiglu) == instructions(direct) != []


def test_the_pallas_example(capsys):
    module = example("own_pallas_kernel")
    assert_accurate("mosaic", with_gradients(module.blend, 1), normal(0, (3, 40, 136)), *np.int32([2, 0]))
    workload = module.workloads()
    assert "mosaic_gpu" in compiler.lower(workload.fn, *jax.eval_shape(workload.args)).as_text()
    module.main()
    text = capsys.readouterr().out
    assert "backend: mosaic" in text
    assert "copy" not in text
    assert float(re.search(r"by ([\d.]+)%", text)[1]) < 0.4


# Attention.


def patchy_mask(*shape):
    """Blocks that are masked, unmasked and mixed."""
    rng = np.random.default_rng(0)
    kinds = np.kron(rng.choice([0, 0.7, 1], (*shape[:2], 4, 4)), np.ones((64, 64)))
    return rng.random(shape) < kinds[..., : shape[2], : shape[3]]


VARIANTS = {
    "groups of 3, odd sizes": ((1, 70, 197, 3, 1, 40, 24), None, None, dict(local_window_size=(50, 150))),
    "dense mask by head": ((1, 136, 150, 2, 1, 16), None, (1, 2, 136, 150), dict(soft_cap=2.0)),
    "shared bias": ((2, 40, 72, 2, 2, 16), (40, 72), None, dict(scale=-0.1, is_causal=True)),
    "vectors": ((2, 20, 70, 2, 1, 16), (2, 1, 70), (2, 1, 20, 1), {}),
    "split decoding": ((1, 2, 600, 4, 2, 16), None, (1, 1, 1, 600), dict(config=dict(splits=4))),
    "float32": ((1, 40, 40, 1, 1, 16, 16, F32), None, None, dict(is_causal=True, soft_cap=30.0)),
}


@pytest.mark.parametrize(("shape", "bias", "mask", "options"), VARIANTS.values(), ids=list(VARIANTS))
@pytest.mark.numbers
def test_attention_variants_match_float64(shape, bias, mask, options):
    def fn(q, k, v, bias, sinks, mask):
        return attention(q, k, v, bias, mask, sinks=sinks, return_residual=True, **options)

    mask = mask and (np.arange(600) % 7 > 0 if mask[3] == 600 else patchy_mask(*mask))
    args = *qkv(*shape), bias and normal(3, bias), normal(4, shape[3:4]), mask
    assert_gradients_accurate("triton", with_gradients(fn, 5), *args)


def test_a_masked_nan_changes_no_bit_of_the_output():
    """Key 70 is in a block that some queries of each tile see, on both sides of the unmasked blocks."""
    q, k, v = qkv(1, 160, 160, 1, 1, 16, dtype=F16)
    fn = functools.partial(attention, local_window_size=(60, 0), config=dict(block_rows=16, block_columns=16))
    clean, broken = (np.array(run("triton", fn, q, k, x)) for x in (v, v.at[0, 70, 0, 3].set(jnp.inf)))
    clean[0, 70:131] = np.nan
    np.testing.assert_array_equal(broken, clean)


def test_a_dense_mask_keeps_nan_from_every_gradient():
    """Keys 33 to 39 and queries 5 to 9 take no part, inside blocks that do."""
    mask = patchy_mask(1, 1, 40, 72) | np.tri(40, 72, 30, bool)
    mask[..., 33:40] = mask[..., 5:10, :] = False
    step = with_gradients(lambda q, k, v: attention(q, k, v, mask=mask), cotangent=lambda out: 1 + out)
    q, k, v = qkv(1, 40, 72, 2, 1, 16, dtype=F16)
    broken = q.at[0, 5:10].set(jnp.nan), k.at[0, 33:40].set(jnp.inf), v.at[0, 33:40].set(jnp.nan)
    for got, want in zip(*(jax.tree.leaves(run("triton", step, *x)) for x in (broken, (q, k, v)))):
        np.testing.assert_allclose(got, want, rtol=2**-10, atol=2**-20, equal_nan=False)


def test_nan_safe_steps_stay_inside_the_keys():
    """The keys end inside a block, on a multiple of 16, so some narrow steps lie wholly past them."""
    step = with_gradients(lambda q, k, v: attention(q, k, v, key_value_seq_lengths=jnp.array([70])))
    q, k, v = qkv(1, 16, 80, 1, 1, 16, dtype=F16)
    results = run("triton", step, q, k.at[0, 75].set(jnp.nan), v)
    assert all(jnp.isfinite(x).all() for x in jax.tree.leaves(results))


@pytest.mark.parametrize("queries", [1, 48])
def test_tf32_is_rounded_and_not_truncated(queries):
    """Truncation would turn every value into 1."""
    q, k, _ = qkv(1, queries, 32, 1, 1, 16, dtype=F32)
    v = jnp.full_like(k, 1 + 0.75 * 2**-10)
    with jax.default_matmul_precision("tensorfloat32"):
        out, product = run("triton", lambda: (attention(0 * q, k, v), matmul(v[0, :, 0], jnp.eye(16))))
    assert {*out.ravel().tolist(), *product.ravel().tolist()} == {1 + 2**-10}


def test_pages_of_any_size_in_a_stack():
    pages, table = normal(0, (2, 2, 9, 5, 2, 16), F16), jnp.array([[7, 2, 4, 99], [1, 0, -3, 8]])
    q = normal(1, (2, 4, 16), F16)
    fn = lambda q, pages, n, i: paged_attention(q, ps.view(pages)[0, i], ps.view(pages)[1, i], table, n)
    assert_accurate("triton", fn, q, pages, jnp.array([15, 7]), np.int32(1))
    assert jnp.isnan(run("triton", fn, q, pages, jnp.array([15, 7]), 2)).all()
    assert jnp.isnan(run("triton", fn, q, pages, jnp.array([16, 10]), 1)).all(axis=(1, 2)).tolist() == [
        True,
        False,
    ]


# The any-strides matmul.


def test_matmul_and_its_gradients_on_awkward_views():
    def fn(a, stack, bias, residual, layer):
        a, b = ps.view(a)[:, None, ::-1, 1::2], ps.view(stack)[layer, :, 3:].mT
        return matmul(a, b, bias=ps.view(bias)[::2], activation=jax.nn.gelu, residual=ps.view(residual).T)

    args = (
        normal(0, (2, 37, 150)),
        normal(1, (2, 3, 44, 75), scale=0.1),
        normal(2, (82,), F32),
        normal(3, (41, 37)),
    )
    assert_accurate("triton", with_gradients(fn, 4), *args, np.int32(1))
    assert jnp.isnan(run("triton", fn, *args, 2)).all()


def test_matmul_takes_each_tile_once_and_adds_to_a_float32_residual():
    config = dict(block_m=16, block_n=32, block_k=32)
    fn = lambda a, b, r: matmul(late_rows(a), b, residual=r, out_dtype=F32, config=config)
    a, b = (jnp.round(normal(i, shape, F16)) for i, shape in enumerate([(165, 48), (48, 72)]))
    residual = jnp.round(normal(2, (165, 72), F32))
    np.testing.assert_array_equal(run("triton", fn, a, b, residual), a.astype(F32) @ b + residual)


def many_operations(x):
    smooth = jax.nn.mish(x) + jax.nn.elu(x) + jax.nn.gelu(x, approximate=False) + (1 + x**2) ** -2
    return smooth + jax.nn.relu6(x) + jnp.where((x > 1) & ~(x > 2), jnp.sign(x), jnp.sqrt(jnp.abs(x)))


@pytest.mark.parametrize("name", activation._RULES)
def test_every_rule_of_an_activation_has_a_triton_form(name):
    """Selection does not run the translator, so it must never fail."""
    rule = activation._RULES[name]

    def fn(x):
        logic = {"and": (x > 0, x < 1), "or": (x > 0, x < 1), "not": (x > 0,), "select_n": (x > 0, x, -x)}
        arguments = {**logic, "clamp": (x, x, x), "integer_pow": (x, -3), "add_any": (x, x)}
        required = [p for p in inspect.signature(rule).parameters.values() if p.default is p.empty]
        return [rule(*arguments.get(name, [x] * len(required))).astype(F32)]

    assert source_of(fn, 1)[1][-1].startswith("return")


@needs_triton
def test_epilogues_translate():
    fn = functools.partial(matmul, activation=many_operations)
    a, b = normal(0, (16, 32)).at[3, 0].set(jnp.nan), normal(1, (32, 32), scale=0.4)
    assert explained(fn, a, b, device="h100")[0].notes == ()
    assert jnp.isnan(assert_accurate("triton", fn, a, b)[3]).all()
    (kernel,) = compiled("a100", fn, a, b)
    assert "ex2.approx" in kernel.ptx


@needs_triton
@pytest.mark.parametrize("device", ["a100", "h100"])
def test_matmul_reads_in_place_only_where_that_beats_a_copy(device):
    def choice(of, m):
        (call,) = explained(lambda x, w: matmul(x, of(w)), shaped(m, 4096), shaped(4096, 8192), device=device)
        return call

    every_other = lambda w: ps.view(w)[:, ::2]
    for of in (late_rows, every_other):
        assert (choice(of, 16).backend, choice(of, 16).notes) == ("triton", ())
    assert "copying the operand of shape" in choice(every_other, 8192).reason
    assert "triton" not in str(choice(ps.view, 16))


@needs_triton
@pytest.mark.compiling
def test_static_strides_keep_loads_wide():
    workload = strides(1024, 1024, 1024)
    args = jax.eval_shape(workload.args)
    static, rows, nothing = (compiled("a100", form, *args)[0].ptx for form in workload.forms.values())
    assert all(re.search(r"cp\.async\.cg.*0x10", ptx) for ptx in (static, rows))
    assert "cp.async" not in nothing


# Four GPUs.


def assert_fits(device, kernels, count):
    assert len(kernels) == count
    for kernel in kernels:
        assert kernel.smem_bytes <= DEVICES[device].smem_bytes, kernel
        assert kernel.hot_spills <= 16, kernel
        assert not kernel.serialized_wgmma, kernel


@needs_triton
@pytest.mark.compiling
@pytest.mark.parametrize("device", GPUS)
def test_default_configs_compile_and_fit(device):
    packed, paged = suites("flash")["attention"].board[0], suites("paged")["paged_attention"].board[0]
    strided = lambda a, b: matmul(late_rows(a), b, activation=jax.nn.silu)
    kernels = [
        *compiled(device, packed.step(), *jax.eval_shape(packed.inputs)),
        *compiled(device, paged.step(), *jax.eval_shape(paged.inputs)),
        *compiled(device, strided, shaped(4096, 4096), shaped(4096, 4096)),
    ]
    assert_fits(device, kernels, 5)
    assert all(re.search(r"cp\.async\.cg.*0x10", kernel.ptx) for kernel in kernels)
    assert {"h100": "wgmma", "b200": "tcgen05.mma"}.get(device, "mma.sync") in kernels[0].ptx


@needs_triton
@pytest.mark.compiling
def test_ragged_defaults_keep_loads_wide_and_do_not_spill():
    device = "b200"  # The executor cannot run its code.
    workload = suites("gemm")["ragged_dot"].board[1]
    kernels = compiled(device, workload.step(), *jax.eval_shape(workload.inputs))
    assert_fits(device, kernels, 3)
    assert all(re.search(r"cp\.async\.cg.*0x10", x.ptx) and not x.spill_bytes for x in kernels)


@needs_triton
@pytest.mark.compiling
def test_every_option_fits_the_least_shared_memory_past_2_to_the_31_elements():
    def fn(q, k, v, bias, mask, sinks):
        return attention(q, k, v, bias, mask, sinks=sinks, soft_cap=30.0)

    q, scores = shaped(2, 8192, 16, 64), (2, 16, 8192, 8192)
    args = q, q, q, shaped(*scores, dtype=F32), shaped(2, 1, *scores[2:], dtype=bool), shaped(16)
    assert_fits("l40s", compiled("l40s", with_gradients(fn, 4), *args), 5)


@needs_triton
def test_the_table_in_the_docs_is_what_explain_says():
    text = (ROOT / "docs" / "backends.md").read_text()
    table = {
        op: cells.split(" | ") for op, cells in re.findall(r"^\| `(\w+)` \| `[\dx]+` \| (.*) \|$", text, re.M)
    }
    names, expected = {"mosaic": "Mosaic", "triton": "Triton", "xla": "XLA"}, {}
    for suite in suites().values():
        workload = suite.build(*suite.example, dtype=jnp.bfloat16)
        inputs = jax.eval_shape(workload.inputs)
        served = [{call.backend for call in explained(workload.step(), *inputs, device=gpu)} for gpu in GPUS]
        expected[suite.name] = [", ".join(names[name] for name in names if name in each) for each in served]
        assert f"| `{suite.name}` | `{'x'.join(map(str, suite.example))}` |" in text, expected
    assert table == expected
