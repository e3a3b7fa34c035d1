"""Seeded calls of every op at real sizes, each with plain JAX as its peer and the bounds to keep."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp

import pallas_spec as ps
from harness import plain_jax
from harness.random_calls import ACTIVATIONS, Draw
from pallas_spec import kernels
from pallas_spec.kernels.flash import chunks
from pallas_spec.kernels.flash.operands import Operands
from pallas_spec.kernels.gemm import ragged_reference
from pallas_spec.kernels.losses.api import CHUNK_BYTES
from pallas_spec.kernels.losses.chunked import TokenChunks
from pallas_spec.tuning.discovery import random_workloads

PLAIN = "plain JAX"


@dataclasses.dataclass
class Call:
    """`op(*operands, **options)`, where arrays are ShapeDtypeStructs, and what it may take beyond plain JAX.

    Attributes:
      donate: The operands that a forward call updates in place.
      launches: Further launches, for what the contract promises and plain JAX does not.
      bytes, flops: Factors on plain JAX's. Products may be padded to the tensor cores' tiles.
      more_bytes, more_memory: Further bytes, moved and temporary.
      for_gradients: Further bytes, moved and temporary, in a call with gradients.
      memory: A bound on temporary memory, in place of plain JAX's.
      rows: The bytes of the rows that it moves, where kernels touch only those of a larger array.
    """

    operands: tuple
    options: dict = dataclasses.field(default_factory=dict)
    _: dataclasses.KW_ONLY
    donate: tuple = ()
    launches: int = 0
    bytes: float = 1.1
    flops: float = 1.05
    more_bytes: int = 0
    more_memory: int = 0
    for_gradients: int = 0
    memory: int | None = None
    rows: int | None = None

    def kernel_bytes(self, gradients):
        """What kernels move, if that is less than their operands. A gradient also fills the array."""
        if self.rows is not None:
            return 4 * self.rows + nbytes(self.operands[0]) if gradients else 2 * self.rows

    def workload(self, name, gradients):
        leaves, tree = jax.tree.flatten((self.operands, self.options))
        arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.ShapeDtypeStruct)}

        def call(op, *args):
            given = dict(enumerate(leaves)) | dict(zip(arrays, args, strict=True))
            operands, options = jax.tree.unflatten(tree, given.values())
            return op(*operands, **options)

        text = lambda x: f"{x.dtype}{list(x.shape)}" if hasattr(x, "shape") else getattr(x, "__name__", x)
        floats = tuple(n for n, x in enumerate(arrays.values()) if jnp.issubdtype(x.dtype, jnp.floating))
        return ps.Workload(
            name=f"{name}{jax.tree.map(text, (*self.operands, self.options))}{' with gradients' * gradients}",
            fn=functools.partial(call, _ON_ROWS.get(name) or getattr(kernels, name)),
            args=lambda: tuple(jnp.zeros(x.shape, x.dtype) for x in arrays.values()),
            grad=floats if gradients else (),
            donate=() if gradients else self.donate,
            peers={PLAIN: functools.partial(call, getattr(plain_jax, name))},
        )


def nbytes(*arrays):
    return sum(x.size * x.dtype.itemsize for x in arrays)


def _rows(table, ids, mask):
    return ps.ScatterDesc(table, ids, table.shape[1], mask, table.shape[1])


_ON_ROWS = {
    "gather": lambda table, ids, mask: kernels.gather(_rows(table, ids, mask)),
    "scatter": lambda table, ids, values, mode, mask: kernels.scatter(_rows(table, ids, mask), values, mode),
}


def _matmul(d, a, b):
    options = {
        "bias": d.maybe(b.update(shape=b.shape[1:])),
        "activation": d.maybe(d.pick(*ACTIVATIONS)),
        "residual": d.maybe(a.update(shape=(a.shape[0], b.shape[1]))),
    }
    return Call((a, b), options)


def _attention(d, q, k, v):
    causal, lengths = d.pick(False, True), jax.ShapeDtypeStruct(q.shape[:1], jnp.int32)
    options = d.pick({}, {}, {"local_window_size": (255, 0)}, {"key_value_seq_lengths": lengths})
    # Linear memory takes the scores again in the backward pass: 7 products for 6.
    bounds = {
        "bytes": 1.5 if not causal else 1.1 if q.dtype == jnp.float16 else 1.0,
        "flops": 1.2,
        "memory": 8 * nbytes(q, k, v) + 2**31,
    }
    bands = chunks.plan(Operands(q, k, v), {"causal": causal or "local_window_size" in options}).bands
    return Call((q, k, v), {"is_causal": causal, **options}, launches=12 + 20 * (len(bands) - 1), **bounds)


def _ragged_dot(d, lhs, rhs, sizes):
    """To keep a NaN in its group, XLA's form stores each tile's product before it picks the rows."""
    result = nbytes(lhs) // lhs.shape[1] * rhs.shape[2]
    return Call((lhs, rhs, sizes), launches=36, more_bytes=3 * result, more_memory=3 * result)


def _moe(d, x, experts, weights, w_gate, *rest):
    """For little work, XLA's form multiplies every row by every expert, and stores gate's and up's."""
    little = experts.size * w_gate.size <= ragged_reference.LITTLE_WORK
    stored = 2 * experts.size * nbytes(w_gate) // x.shape[1] if little else 0
    return Call((x, experts, weights, w_gate, *rest), launches=3 * 36, more_bytes=stored, more_memory=stored)


def _paged_attention(d, q, k, v, *sequences):
    """With several queries, dq takes a copy of the keys without the NaN that only some of them see."""
    queries, options = d.pick(1, 1, 4), {"local_window_size": d.maybe(1023)}
    q = q.update(shape=(q.shape[0], queries, *q.shape[2:]))
    return Call((q, k, v, *sequences), options, launches=12, for_gradients=nbytes(k) if queries > 1 else 0)


def _append_pages(d, key, value, k, v, table, lengths):
    if d.pick(False, True):  # Decoding.
        key = value = key.update(shape=(key.shape[0], 1, *key.shape[2:]))
    return Call((k, v, key, value, table, lengths), donate=(0, 1), launches=5, rows=nbytes(key, value))


def _rope_and_append(d, qkv, k, v, *sequences):
    key = qkv.update(shape=(qkv.shape[0], *k.shape[2:]))
    query = qkv.update(shape=(qkv.shape[0], qkv.shape[1] - 2 * k.shape[2], qkv.shape[2]))
    return Call((query, key, key, k, v, *sequences), donate=(3, 4), launches=3, rows=nbytes(qkv))


def _objective(d):
    return d.pick({}, {}, {"label_smoothing": 0.1}, {"z_loss": 1e-4}, {"soft_cap": 30.0, "z_loss": 1e-4})


def _chunked(x, w, labels, options, per_token):
    """To bound its memory, each further chunk reads `w` again and adds to its float32 gradient."""
    size = w.dtype.itemsize
    more = TokenChunks.of(labels.size, CHUNK_BYTES // (2 * size * w.shape[1])).count - 1
    return Call(
        (x, w, labels),
        options,
        launches=6 + 24 * more,
        more_bytes=more * w.size * (2 * size + 8),
        flops=1.05 * (4 / 3 if more and per_token else 1),
    )


def _linear_cross_entropy(d, *operands):
    reduction = d.pick("mean", "mean", "sum", "none")
    return _chunked(*operands, {"reduction": reduction, **_objective(d)}, per_token=reduction == "none")


def _linear_log_probs(d, *operands):
    return _chunked(*operands, {"temperature": d.pick(1.0, 0.7), "soft_cap": d.maybe(30.0)}, per_token=True)


def _norm(d, x, *parameters):
    dtype = d.pick(x.dtype, jnp.float32)
    return Call((x, *(p.update(dtype=dtype) for p in parameters)), {"residual": d.maybe(x)})


def _rope(d, x, positions):
    """XLA may keep the sines and cosines in a table, or find them again for each head."""
    options = {"interleaved": d.pick(False, True), "rotary_dim": d.maybe(64)}
    return Call((x, positions), options, memory=4 * positions.size * x.shape[-1])


def _mask(d, ids):
    return {"mask": d.maybe(ids.update(dtype=bool))}


def _lookup(table, ids, options):
    return Call((table, ids), options, launches=1, rows=ids.size * nbytes(table) // len(table))


def _scatter(d, table, ids, values):
    options = {"mode": d.pick("set", "add"), **_mask(d, ids)}
    return Call((table, ids, values), options, donate=(0,), launches=5, rows=nbytes(values))


# Each takes a `Draw` and the arguments of a workload from the op's suite.
CALLS = {
    "matmul": _matmul,
    "gated_linear_unit": lambda d, *x: Call(x, {"activation": d.pick(*ACTIVATIONS)}),
    "gated_mlp": lambda d, *x: Call(x, {"activation": d.pick(*ACTIVATIONS), "residual": d.maybe(x[0])}),
    "ragged_dot": _ragged_dot,
    "moe": _moe,
    "attention": _attention,
    "paged_attention": _paged_attention,
    "append_pages": _append_pages,
    "rope_and_append": _rope_and_append,
    "rms_norm": _norm,
    "layer_norm": _norm,
    "softmax": lambda d, x: Call((x,), {"axis": d.pick(-1, -1, 0)}),
    "rope": _rope,
    "cross_entropy": lambda d, *x: Call(x, _objective(d), launches=3),
    "linear_cross_entropy": _linear_cross_entropy,
    "linear_log_probs": _linear_log_probs,
    "embedding": lambda d, table, ids: _lookup(table, ids, {}),
    "gather": lambda d, table, ids: _lookup(table, ids, _mask(d, ids)),
    "scatter": _scatter,
}


def drawn(name, seed):
    """A call of that op, at a shape around its suite's example."""
    d = Draw(name, seed)
    dtype = d.pick(jnp.bfloat16, jnp.bfloat16, jnp.float16, jnp.float32)
    shapes = random_workloads(kernels.suites()[name], dtype, seed)  # Small and large by turns.
    typical = d.pick(*itertools.islice(shapes, 2))
    return CALLS[name](d, *jax.eval_shape(typical.args))
