"""Operands past 2³¹ elements, where a 32-bit offset would wrap.

Each is zeros with a small array at its very end, and must give what that array gives by itself. With no GPU,
the zeros take no memory, and where the result is huge too, only the last blocks of the grid are executed.
"""

import contextlib
import dataclasses
import functools
import math
import mmap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_spec as ps
from harness import assert_within_contract, checked, forced, run, small_gpu
from harness.arrays import normal
from harness.op_calls import CALLS, TRITON_OPS, with_gradients
from pallas_spec import kernels
from pallas_spec.descriptors.view import DynamicIndex
from pallas_spec.device import local_gpu
from pallas_spec.tuning.measure import inputs

pytestmark = pytest.mark.huge
BF16 = jnp.bfloat16


def ending_in(tail):
    """An array whose last rows are `tail`, all of which lie past element 2³¹."""
    before = math.ceil(2**31 / tail.size) * len(tail)
    memory = mmap.mmap(-1, (before + len(tail)) * tail[0].nbytes, mmap.MAP_PRIVATE)
    whole = np.frombuffer(memory, tail.dtype).reshape(-1, *tail.shape[1:])
    whole[before:] = tail
    return jax.device_put(whole, may_alias=True)


def like(x, *shape):
    """Another operand, which has the same values when `x` is widened for the reference."""
    return normal(shape, shape, BF16, 0.5).astype(x.dtype)


def assert_as_on_the_tail(backend, fn, huge_args, reference, args, tile=0, **schedule):
    """`fn(*huge_args)` is held to the contract of `reference(*args)`."""
    with forced(backend):
        calls = ps.explain(fn, *huge_args)
    assert {(call.backend, call.copies) for call in calls} == {(backend, ())}
    got = run(backend, fn, *huge_args, **schedule)
    assert_within_contract(got, reference, *args, tile=tile)


# The last layer of a huge stack, at a traced index.


def in_a_stack(x):
    if x is None or x.dtype.itemsize != 2 or x.ndim < 2:
        return x
    stack = ending_in(np.asarray(x.base)[None])
    last = DynamicIndex(jnp.int32(len(stack) - 1), len(stack), x.base.size)
    return dataclasses.replace(x, base=stack, base_size=stack.size, traced=(*x.traced, last))


INDEXED = ("gather", "scatter", "embedding", "append_pages")  # The tests below are for these.
STACKED = [name for name in CALLS if name not in (*INDEXED, "linear_cross_entropy", "linear_log_probs")]


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "mosaic") for name in STACKED), *((name, "triton") for name in TRITON_OPS)]
)
def test_each_kernel_reads_the_last_layer_of_a_stack(name, backend):
    with forced(backend):
        calls = {call.op: call for call in ps.explain(with_gradients(CALLS[name].fn), *CALLS[name].args)}
    for call in (x for x in calls.values() if x.backend != "composite"):
        problem = call.problem
        with ps.backend("xla"):
            operands = inputs.sampled(problem, 0, inputs.random_operands(problem, 0))
        fn, stacked = (
            checked(problem, functools.partial(problem.op, **problem.options)),
            [*map(in_a_stack, operands)],
        )
        assert_as_on_the_tail(
            backend,
            fn,
            stacked,
            checked(problem, problem.reference),
            operands,
            problem.op.gradient_tile(problem),
        )


# Run-time indices into the end of a huge operand.

TAIL, IDS = normal(0, (8, 1024), BF16), np.int32([7, 0, 3, 7, 5])
PAGES, TABLE, LENGTHS = normal(1, (4, 16, 2, 64), BF16), np.int32([[3, 1], [0, 2]]), np.int32([20, 32])
WEIGHTS, SIZES = normal(2, (2, 1024, 512), BF16, 0.03), np.int32([3, 2])


def rows(table, ids):
    return ps.ScatterDesc(table, len(table) - len(TAIL) + ids, 1024, stride=1024)


def last_pages(pages):
    return len(pages) - len(PAGES) + TABLE


def gathered(table):
    return kernels.gather(rows(table, IDS)), kernels.embedding(table, len(table) - len(TAIL) + IDS)


def decoded(pages):
    return kernels.paged_attention(like(pages, 2, 4, 64), pages, pages, last_pages(pages), LENGTHS)


def last_experts(weights):
    return kernels.ragged_dot(like(weights, 8, 1024), weights, jnp.pad(SIZES, (len(weights) - 2, 0)))


@pytest.mark.parametrize(
    ("fn", "tail", "backend"),
    [
        (gathered, TAIL, "mosaic"),
        (decoded, PAGES, "mosaic"),
        (decoded, PAGES, "triton"),
        (last_experts, WEIGHTS, "mosaic"),
        (last_experts, WEIGHTS, "triton"),
    ],
    ids=["gather", "pages", "pages on triton", "experts", "experts on triton"],
)
def test_indices_reach_the_end(fn, tail, backend):
    with ps.assume_device(small_gpu()):
        assert_as_on_the_tail(backend, fn, [ending_in(tail)], fn, [tail])


def scattered(mode, table):
    return kernels.scatter(rows(table, IDS), like(table, 5, 1024), mode)


def appended(pages):
    pair, new = ps.view(pages).transpose(2, 0, 1, 3)[:, :, :, None], like(pages, 2, 2, 1, 64)
    return kernels.append_pages(pair[0], pair[1], *new, last_pages(pages), LENGTHS)[0]


def written_at_both_ends(shape, tail):
    """Starts with zeros and ends in `tail`. XLA would also write the gigabytes between them."""
    rows, total = tail.size // 128, math.prod(shape) // 128

    def body(source, out):
        out[:rows] = jnp.zeros(source.shape, source.dtype)
        out[total - rows :] = source[...]

    kernel = plgpu.kernel(body, out_type=jax.ShapeDtypeStruct((total, 128), tail.dtype))
    return kernel(tail.reshape(rows, 128)).reshape(shape)


@pytest.mark.parametrize(
    ("update", "tail"),
    [
        (functools.partial(scattered, "set"), TAIL),
        (functools.partial(scattered, "add"), TAIL),
        (appended, PAGES),
    ],
    ids=["set", "add", "append"],
)
def test_writes_reach_the_end_and_nothing_else(update, tail):
    shape = (2**31 // tail[0].size + len(tail), *tail.shape[1:])

    def step(tail):
        whole = update(written_at_both_ends(shape, tail))
        return whole[-len(tail) :], whole[: len(tail)]

    end, start = run("mosaic", step, tail)
    assert_within_contract(end, update, tail)
    assert not start.any()


# Huge results.


def self_attention(x):
    """One tile for each sequence. The masks are run-time values, as XLA takes a minute to fold its plan."""
    lengths, ids = jax.lax.optimization_barrier((jnp.full(len(x), 100), jnp.zeros(x.shape[:2], jnp.int32)))
    config = {"block_rows": 128} if ps.settings.current().backend == "triton" else {"block_q": 128}
    return kernels.attention(x, x, x, key_value_seq_lengths=lengths, segment_ids=ids, config=config)


LABELS = np.int32([5, 1000, 0, 77] * 16)
EVERY_ROW = {
    "rms_norm": (lambda x: kernels.rms_norm(x, like(x, 1024)), (64, 1024)),
    "layer_norm": (lambda x: kernels.layer_norm(x, *like(x, 2, 1024)), (64, 1024)),
    "softmax": (kernels.softmax, (8, 4099)),
    "cross_entropy": (lambda x: kernels.cross_entropy(x, jnp.tile(LABELS, len(x) // 64)), (64, 1024)),
    "rope": (lambda x: kernels.rope(x, jnp.arange(len(x)) % 16), (16, 8, 128)),
    "matmul": (lambda x: kernels.matmul(x, like(x, 128, 128)), (128, 128)),
    "gated_linear_unit": (lambda x: kernels.gated_linear_unit(x, *like(x, 2, 128, 128)), (128, 128)),
    "attention": (self_attention, (1, 128, 1, 128)),
}


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, "mosaic") for name in EVERY_ROW), ("attention", "triton"), ("matmul", "triton")],
)
def test_the_last_rows_of_a_huge_result(name, backend):
    jax.config.update("jax_disable_most_optimizations", False)  # XLA's own passes over the operand are long.
    fn, shape = EVERY_ROW[name]
    tail = normal(7, shape, BF16)
    # With an SM for each tile, the last blocks of a persistent kernel have the last tiles and no others.
    with contextlib.nullcontext() if local_gpu() else ps.assume_device(small_gpu(2**24)):
        last_rows = lambda x: fn(x)[-len(tail) :]
        assert_as_on_the_tail(
            backend, last_rows, [ending_in(tail)], fn, [tail], clusters=slice(-min(4 * len(tail), 64), None)
        )
