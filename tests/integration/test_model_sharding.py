"""Every op with its gradients, and Flax's layers, on 8 CPU devices, read from the compiled collectives.

An H100 is assumed, and each device executes the kernels that its shard would get there.
"""

import contextlib
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_spec as ps
from harness import compiler, executor
from harness.arrays import (
    assert_close,
    normal,
    random_like,
)
from harness.meshes import collectives, make_mesh
from harness.op_calls import CALLS, LENGTHS, TABLE, TOLERANCE, expected, with_gradients
from pallas_spec import kernels
from pallas_spec.kernels import layers, suites

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("exact_products")]
D, M, WHOLE = "data", "model", P()
ROWS, HEADS, KV_HEADS = P(D), P(D, None, M), P(None, None, M)

# The op, how its arguments are sharded, and the kinds of axes on which its kernels are executed. A shard gets
# the same kernels on both, so each layout has one. test_traffic.py covers both, with XLA serving the shards.
EXPLICIT, AUTO = AxisType.Explicit, AxisType.Auto
LAYOUTS = {
    "matmul, column-parallel": ("matmul", (ROWS, P(None, M), P(M)), AUTO),
    "matmul, row-parallel and FSDP": ("matmul", (HEADS, P(M, D), WHOLE), EXPLICIT),
    "gated_linear_unit, columns and FSDP": ("gated_linear_unit", (ROWS, P(D, M), P(D, M)), AUTO),
    "gated_mlp, hidden features and FSDP": ("gated_mlp", (ROWS, P(D, M), P(D, M), P(M, D)), EXPLICIT),
    "ragged_dot, rows and columns": ("ragged_dot", (ROWS, P(None, None, M), WHOLE), EXPLICIT),
    "ragged_dot, contraction and experts": ("ragged_dot", (P(D, M), P(D, M), WHOLE), AUTO),
    "moe, tokens and FSDP": ("moe", (*[ROWS] * 3, *[P(None, D)] * 3), AUTO),
    "attention": ("attention", (HEADS, HEADS, HEADS, ROWS), EXPLICIT),
    "attention, queries and shared key heads": ("attention", (P(None, M, D), WHOLE, WHOLE, WHOLE), AUTO),
    "paged_attention": ("paged_attention", (P(D, M), KV_HEADS, KV_HEADS, ROWS, ROWS), AUTO),
    "paged_attention, shared key heads": ("paged_attention", (P(M, D), WHOLE, WHOLE, P(M), P(M)), EXPLICIT),
    "append_pages": ("append_pages", (KV_HEADS, KV_HEADS, P(None, M), P(None, M), WHOLE, WHOLE), AUTO),
    "append_pages, pages and batch": ("append_pages", (ROWS,) * 6, EXPLICIT),
    "rope_and_append": ("rope_and_append", (*[P(None, M)] * 3, KV_HEADS, KV_HEADS, WHOLE, WHOLE), EXPLICIT),
    "rms_norm, FSDP": ("rms_norm", (ROWS, ROWS, P(D)), EXPLICIT),
    "layer_norm, batch and sequence": ("layer_norm", (P(D, M), WHOLE, WHOLE), AUTO),
    "softmax": ("softmax", (ROWS,), EXPLICIT),
    "rope": ("rope", (HEADS, ROWS), AUTO),
    "cross_entropy": ("cross_entropy", (HEADS, ROWS), AUTO),
    "linear_cross_entropy, vocabulary and FSDP": ("linear_cross_entropy", (ROWS, P(D, M), ROWS), EXPLICIT),
    "linear_log_probs": ("linear_log_probs", (ROWS, P(None, M), ROWS, P(M)), AUTO),
    "embedding, vocabulary and tokens": ("embedding", (P(M), ROWS), AUTO),
    "gather": ("gather", (P(M), ROWS), EXPLICIT),
    "scatter": ("scatter", (P(M), ROWS, ROWS), AUTO),
}
# By default XLA would serve shards as small as these.
SMALL = {"attention, queries and shared key heads", "append_pages, pages and batch", "gather", "scatter"}
SILENT = {"attention", "append_pages", "rope_and_append", "softmax", "rope"}  # These need no collective.


@pytest.fixture(params=[AxisType.Explicit, AxisType.Auto], ids=lambda kind: kind.name)
def mesh(request):
    return make_mesh(request.param)


def sharded(mesh, fn, args, specs, kernel_path=True):
    """The result of `fn`, and its collectives."""
    on_cpus = kernel_path and mesh.devices.flat[0].platform == "cpu"
    with contextlib.ExitStack() as stack:
        for context in (ps.assume_device("h100"), executor.executing()) if on_cpus else ():
            stack.enter_context(context)
        stack.enter_context(jax.set_mesh(mesh))
        placed = jax.tree.map(lambda spec, x: jax.device_put(x, NamedSharding(mesh, spec)), specs, args)
        compiled = jax.jit(fn).lower(*placed).compile()
        return compiled(*placed), collectives(compiled)


def assert_only_sums(found):
    assert set(found) <= {"all-reduce", "reduce-scatter"}, found


def test_every_op_is_here():
    assert set(suites()) == set(CALLS) == {name for name, *_ in LAYOUTS.values()} == set(MANUAL)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ops_run_on_their_shards(layout):
    name, specs, kind = LAYOUTS[layout]
    with ps.backend("mosaic" if layout in SMALL else "auto"):
        got, found = sharded(make_mesh(kind), with_gradients(CALLS[name].fn), CALLS[name].args, specs)
    assert_close(got, expected(name), TOLERANCE)
    assert not (found and layout in SILENT), found


@pytest.mark.gpus(2)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=lambda kind: kind.name)
def test_ops_run_on_two_gpus(kind, layout):
    (name, specs, *_), mesh = (
        LAYOUTS[layout],
        jax.make_mesh((1, 2), (D, M), (kind,) * 2, devices=jax.devices()[:2]),
    )
    got, _ = sharded(mesh, with_gradients(CALLS[name].fn), CALLS[name].args, specs)
    assert_close(got, expected(name), TOLERANCE)


@pytest.mark.parametrize("name", ["append_pages", "embedding"])
def test_the_xla_backend_serves_shards_where_its_own_partitioner_would_gather(name):
    specs = {"embedding": (P(None, M), ROWS)}.get(name) or LAYOUTS[name][1]
    with ps.backend("xla"):
        got, found = sharded(make_mesh(AUTO), *CALLS[name], specs, kernel_path=False)
    assert_close(got, expected(name)[0], TOLERANCE)
    assert not found


def test_kernels_run_on_shards_of_a_mesh_that_only_in_shardings_names():
    mesh, (fn, args) = make_mesh(AUTO), CALLS["layer_norm"]
    shardings = [NamedSharding(mesh, spec) for spec in LAYOUTS["layer_norm, batch and sequence"][1]]
    with ps.assume_device("h100"), executor.executing() as reports:
        compiled = jax.jit(with_gradients(fn), in_shardings=shardings).lower(*args).compile()
        assert_close(compiled(*args), expected("layer_norm"), TOLERANCE)
    assert len(reports) >= 2 * mesh.size
    assert_only_sums(collectives(compiled))


def _mean_over_shards(x, w, labels):
    total = kernels.linear_cross_entropy(x, w, labels, reduction="sum", axis_name=M)
    return lax.psum(total, D) / lax.psum((labels != -100).sum(), D)


# The arguments' specs, the result's, and the function of one shard if it is not the op itself.
MANUAL = {
    "matmul": ((ROWS, P(None, M), P(M)), HEADS),
    "gated_linear_unit": ((ROWS, P(None, M), P(None, M)), HEADS),
    "gated_mlp": ((ROWS, WHOLE, WHOLE, WHOLE), ROWS),
    "ragged_dot": ((WHOLE, P(None, None, M), WHOLE), P(None, M)),
    "moe": ((ROWS, ROWS, ROWS, WHOLE, WHOLE, WHOLE), ROWS),
    "attention": ((HEADS, HEADS, HEADS, ROWS), HEADS),
    "paged_attention": ((P(D, M), KV_HEADS, KV_HEADS, ROWS, ROWS), P(D, M)),
    "append_pages": ((KV_HEADS, KV_HEADS, P(None, M), P(None, M), WHOLE, WHOLE), KV_HEADS),
    "rope_and_append": (
        (*[P(None, M)] * 3, KV_HEADS, KV_HEADS, WHOLE, WHOLE),
        (P(None, M), KV_HEADS, KV_HEADS),
    ),
    "rms_norm": ((ROWS, ROWS, WHOLE), ROWS),
    "layer_norm": ((P(D, M), WHOLE, WHOLE), P(D, M)),
    "softmax": ((ROWS,), ROWS),
    "rope": ((HEADS, ROWS), HEADS),
    "cross_entropy": ((HEADS, ROWS), ROWS, lambda x, labels: kernels.cross_entropy(x, labels, axis_name=M)),
    "linear_cross_entropy": ((ROWS, P(None, M), ROWS), WHOLE, _mean_over_shards),
    "linear_log_probs": ((ROWS, WHOLE, ROWS, WHOLE), ROWS),
    "embedding": ((P(None, M), ROWS), HEADS),
    "gather": ((P(None, M), ROWS), HEADS),
    "scatter": ((P(None, M), WHOLE, KV_HEADS), P(None, M)),
}


@pytest.mark.parametrize("name", MANUAL)
def test_ops_inside_a_callers_shard_map(name):
    mesh, (specs, out_specs, *own) = make_mesh(AxisType.Explicit), MANUAL[name]
    fn = jax.shard_map(*own or [CALLS[name].fn], mesh=mesh, in_specs=specs, out_specs=out_specs)
    got, found = sharded(mesh, with_gradients(fn), CALLS[name].args, specs)
    assert_close(got, expected(name), TOLERANCE)
    assert_only_sums(found)


def test_kernels_read_a_gathered_layer_and_check_its_index(mesh):
    def layer(x, scales, stack, i):
        x = kernels.rms_norm(x, ps.view(scales)[i])
        return kernels.matmul(x, ps.view(stack)[i, :, 64:], activation=jax.nn.gelu)

    shapes = (4, 64, 64), (3, 64), (3, 64, 128)
    args = tuple(normal(i, shape, np.float16, 0.3) for i, shape in enumerate(shapes))
    fn = lambda x, scales, stack, i: (layer(x, scales, stack, i), layer(x, scales, stack, i + 2))
    with ps.backend("mosaic"):
        (got, bad), _ = sharded(mesh, fn, (*args, np.int32(1)), (ROWS, P(None, D), P(None, D), WHOLE))
    with ps.backend("xla"):
        assert_close(got, layer(*args, 1), TOLERANCE)
    assert np.isnan(bad).all()


def test_a_label_at_the_start_of_the_second_shard(mesh):
    args = np.zeros((4, 64), np.float16), np.zeros((64, 2002), np.float16), np.full(4, 1001, np.int32)
    loss, _ = sharded(mesh, kernels.linear_cross_entropy, args, (ROWS, P(None, M), ROWS))
    np.testing.assert_allclose(loss, math.log(2002), rtol=1e-6)


def test_bad_group_sizes_reach_every_shard_of_the_rows(mesh):
    lhs, rhs, _ = CALLS["ragged_dot"].args
    got, _ = sharded(mesh, kernels.ragged_dot, (lhs, rhs, np.int32([3, 0, 18, 12])), (ROWS, WHOLE, WHOLE))
    assert np.isnan(got).all()


class Decoder(nnx.Module):
    """Tensor-parallel, as Flax's own layers are told to be."""

    def __init__(self):
        options = {"param_dtype": jnp.float16, "rngs": nnx.Rngs(0)}
        self.embed = layers.Embed(256, 128, **options)
        self.norm = layers.RMSNorm(128, **options)
        self.attention = nnx.MultiHeadAttention(
            *(2, 128),
            use_bias=False,
            decode=False,
            attention_fn=layers.attention_fn,
            qkv_dot_general=layers.dot_general,
            out_dot_general=layers.dot_general,
            **options,
        )
        self.mlp = layers.GatedMLP(128, 256, **options)

    def __call__(self, ids, rows):
        x = self.embed(ids, out_sharding=rows)
        x, stream = self.norm(
            self.attention(x, mask=nnx.make_causal_mask(ids), out_sharding=rows), residual=x
        )
        return self.embed.attend(self.mlp(x, residual=stream, out_sharding=rows))


def test_flax_layers_with_tensor_parallelism(mesh):
    def spec(path, x):
        name = jax.tree_util.keystr(path)
        return WHOLE if x.ndim == 1 else P(M) if re.search(r"embed|\.out|down", name) else P(None, M)

    def step(model, ids, rows=None):
        logits, pullback = jax.vjp(lambda model: model(ids, rows), model)
        return logits, pullback(logits / 64)

    model, ids = random_like(nnx.eval_shape(Decoder), 0.1), np.arange(128, dtype=np.int32).reshape(4, 32)
    rows = ROWS if mesh.explicit_axes else None
    specs = jax.tree.map_with_path(spec, model), ROWS
    got, found = sharded(mesh, lambda *args: step(*args, rows), (model, ids), specs, kernel_path=bool(rows))
    assert_close(got, jax.jit(step)(model, ids), TOLERANCE)
    assert_only_sums(found)


def test_an_einsum_over_heads_copies_nothing_and_sums_once():
    mesh, args = (
        make_mesh(EXPLICIT),
        (normal(0, (4, 8, 4, 16), np.float16), normal(1, (4, 16, 32), np.float16)),
    )
    sums = {ROWS: {"all-reduce": ["f16[1,1,8,32]"]}, P(D, M): {"reduce-scatter": ["f16[1,1,4,32]"]}}
    for wanted, collective in sums.items():
        dot = functools.partial(
            layers.dot_general, dimension_numbers=(((3, 2), (1, 0)), ((), ())), out_sharding=wanted
        )
        got, found = sharded(mesh, dot, args, (HEADS, P(M)), kernel_path=False)
        assert_close(got, np.tensordot(*args, 2), TOLERANCE)
        assert found == collective
    with ps.assume_device("h100"), ps.backend("mosaic"):
        assert not ps.explain(functools.partial(dot, out_sharding=None), *args)[0].copies


def test_dot_general_gives_the_sharding_that_is_asked_for():
    mesh, args = make_mesh(AxisType.Explicit), (normal(0, (4, 8, 16)), normal(1, (16, 2, 4)))
    for wanted in (P(D, M), P(D, unreduced={M})):
        dot = lambda a, b: layers.dot_general(a, b, (((2,), (0,)), ((), ())), out_sharding=wanted)  # noqa: B023
        got, _ = sharded(mesh, dot, args, (HEADS, P(M)))
        assert got.sharding.spec == P(
            *wanted.partitions, *[None] * (4 - len(wanted)), unreduced=wanted.unreduced
        )
        assert_close(
            jax.jit(jnp.asarray, out_shardings=NamedSharding(mesh, WHOLE))(got), np.tensordot(*args, 1)
        )


@pytest.mark.compiling
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=lambda kind: kind.name)
def test_the_kernel_itself_compiles_on_shards_of_gpus(kind):
    mesh = jax.sharding.Mesh(compiler.absent_gpus("h100", 2), (M,), axis_types=(kind,))
    spec = lambda shape, dtype, *axes: jax.ShapeDtypeStruct(
        shape, dtype, sharding=NamedSharding(mesh, P(*axes))
    )
    args = spec((4, 16, 4, 64), jnp.float16, None, None, M), spec((4, 4, 64), jnp.float16, None, M)
    append = lambda pages, new: kernels.append_pages(pages, pages, new, new, TABLE // 2, LENGTHS)[0]
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), compiler.target("h100"), ps.backend("mosaic"):
        compiled = jax.jit(append).trace(*args).lower(lowering_platforms=("cuda",)).compile()
    assert "mosaic_gpu" in compiled.as_text()
    assert not collectives(compiled)
