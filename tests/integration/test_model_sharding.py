"""Every op with its gradients, and Flax's layers, on 8 CPU devices, read from the compiled collectives.

An H100 is assumed, and each device executes the kernels that its shard would get there.
"""

import contextlib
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

# The op, how its arguments are sharded, and the sizes of what may be gathered: only ever weights.
LAYOUTS = {
    "matmul, column-parallel": ("matmul", (ROWS, P(None, M), P(M))),
    "matmul, row-parallel and FSDP": ("matmul", (HEADS, P(M, D), WHOLE), 64 * 256),
    "gated_linear_unit, columns and FSDP": ("gated_linear_unit", (ROWS, P(D, M), P(D, M)), 128 * 128),
    "ragged_dot, rows and columns": ("ragged_dot", (ROWS, P(None, None, M), WHOLE)),
    "ragged_dot, contraction and experts": ("ragged_dot", (P(D, M), P(D, M), WHOLE), 4 * 64 * 128),
    "attention": ("attention", (HEADS, HEADS, HEADS, ROWS)),
    "paged_attention": ("paged_attention", (P(D, M), KV_HEADS, KV_HEADS, ROWS, ROWS)),
    "append_pages": ("append_pages", (KV_HEADS, KV_HEADS, P(None, M), P(None, M), WHOLE, WHOLE)),
    "rms_norm, FSDP": ("rms_norm", (ROWS, ROWS, P(D)), 128),
    "layer_norm, batch and sequence": ("layer_norm", (P(D, M), WHOLE, WHOLE)),
    "softmax": ("softmax", (ROWS,)),
    "rope": ("rope", (HEADS, ROWS)),
    "cross_entropy": ("cross_entropy", (HEADS, ROWS)),
    "linear_cross_entropy, vocabulary and FSDP": ("linear_cross_entropy", (ROWS, P(D, M), ROWS), 128 * 128),
    "embedding, vocabulary and FSDP": ("embedding", (P(M, D), ROWS), 128 * 128),
    # A whole array that is written to needs every lane: in the gradient of a gather, and in a scatter.
    "gather": ("gather", (WHOLE, ROWS), 32, 32 * 128),
    "scatter": ("scatter", (WHOLE, ROWS, ROWS), 32, 32 * 128),
}
# Where the tokens and a weight's columns both lie on "data", XLA would follow whichever array is larger.
RESULTS = {
    "matmul, row-parallel and FSDP": ROWS,
    "gated_linear_unit, columns and FSDP": HEADS,
    "embedding, vocabulary and FSDP": ROWS,
}
SILENT = {"attention", "append_pages", "softmax", "rope"}  # These need no collective at all.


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


def assert_gathers_only(found, sizes):
    """Sums are the only other traffic."""
    assert set(found) <= {"all-reduce", "reduce-scatter", "all-gather"}, found
    size = lambda text: math.prod(map(int, re.findall(r"(?<=[\[,])\d+", text)))
    assert set(map(size, found.get("all-gather", ()))) <= set(sizes), found


def test_every_op_is_here():
    assert set(suites()) == set(CALLS) == {name for name, *_ in LAYOUTS.values()} == set(MANUAL)


def check_layout(mesh, layout, kernel_path):
    """Auto axes are pinned as a model pins them: the result's rows, and gradients like their arguments."""
    name, specs, *weights = LAYOUTS[layout]
    fn, args = CALLS[name]
    pin = lax.with_sharding_constraint if mesh.auto_axes else lambda x, _: x
    pinned = lambda *args: pin(fn(*args), RESULTS[layout]) if layout in RESULTS else fn(*args)

    def step(*args):
        result, (gradients,) = with_gradients(pinned)(*args)
        return result, {i: pin(gradient, specs[i]) for i, gradient in gradients.items()}

    got, found = sharded(mesh, step, args, specs, kernel_path)
    assert_close(got, expected(name), TOLERANCE)
    if name == "append_pages" and mesh.auto_axes:  # Its gradient is XLA's own, which gathers the cache.
        _, found = sharded(mesh, fn, args, specs, kernel_path)
    assert_gathers_only(found, weights)
    assert not (found and name in SILENT), found


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ops_run_on_their_shards(mesh, layout):
    check_layout(mesh, layout, kernel_path=True)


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


@pytest.mark.parametrize("layout", ["append_pages", "embedding, vocabulary and FSDP"])
def test_xla_serves_shards_too_where_its_own_partitioner_would_gather(layout):
    check_layout(make_mesh(AxisType.Auto), layout, kernel_path=False)


def _mean_over_shards(x, w, labels):
    total = kernels.linear_cross_entropy(x, w, labels, reduction="sum", axis_name=M)
    return lax.psum(total, D) / lax.psum((labels != -100).sum(), D)


# The arguments' specs, the result's, and the function of one shard if it is not the op itself.
MANUAL = {
    "matmul": ((ROWS, P(None, M), P(M)), HEADS),
    "gated_linear_unit": ((ROWS, P(None, M), P(None, M)), HEADS),
    "ragged_dot": ((WHOLE, P(None, None, M), WHOLE), P(None, M)),
    "attention": ((HEADS, HEADS, HEADS, ROWS), HEADS),
    "paged_attention": ((P(D, M), KV_HEADS, KV_HEADS, ROWS, ROWS), P(D, M)),
    "append_pages": ((KV_HEADS, KV_HEADS, P(None, M), P(None, M), WHOLE, WHOLE), KV_HEADS),
    "rms_norm": ((ROWS, ROWS, WHOLE), ROWS),
    "layer_norm": ((P(D, M), WHOLE, WHOLE), P(D, M)),
    "softmax": ((ROWS,), ROWS),
    "rope": ((HEADS, ROWS), HEADS),
    "cross_entropy": ((HEADS, ROWS), ROWS, lambda x, labels: kernels.cross_entropy(x, labels, axis_name=M)),
    "linear_cross_entropy": ((ROWS, P(None, M), ROWS), WHOLE, _mean_over_shards),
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
    assert_gathers_only(found, ())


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
    got, found = sharded(mesh, lambda *args: step(*args, rows), (model, ids), specs)
    assert_close(got, jax.jit(step)(model, ids), TOLERANCE)
    assert_gathers_only(found, ())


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
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), compiler.target("h100"):
        compiled = jax.jit(append).trace(*args).lower(lowering_platforms=("cuda",)).compile()
    assert "mosaic_gpu" in compiled.as_text()
    assert not collectives(compiled)
