"""Every op beside plain JAX, with named dimensions that the usual parallel layouts map to mesh axes."""

import contextlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_spec as ps
from harness import plain_jax
from harness.arrays import normal
from pallas_spec import kernels
from pallas_spec.kernels import layers

D, M = "data", "model"
MESH = 2, 4
# `width` and `embed` are the model's width in activations and in weights. `seq` is the sequence between
# blocks, and `time` the same within one.
SIZES = dict(
    batch=8, seq=16, time=16, width=64, embed=64, hidden=128, vocab=96, heads=8, kv=2, size=16, groups=4,
    tokens=128, pages=32, slot=4, table=4,
)  # fmt: skip
_DATA = dict(batch=D, tokens=D)
_TENSOR = dict(_DATA, hidden=M, vocab=M, heads=M)
LAYOUTS = {
    "data": dict(batch=(D, M), tokens=(D, M)),
    "fsdp": dict(batch=(D, M), tokens=(D, M), embed=(D, M)),
    "tensor": _TENSOR,
    "sequence": dict(_TENSOR, embed=D, seq=M),
    "split tokens": dict(_DATA, seq=M, time=M, embed=D),
    "split width": dict(_TENSOR, embed=D, width=M),
}
MODES = "explicit", "auto", "in_shardings"


class Case(NamedTuple):
    """`dims` reads "operand, ... -> result". One that ends in `<name` holds integers below that size."""

    dims: str
    ours: Any
    plain: Any
    placed: bool = False  # Whether `ours` takes `out_sharding`.

    def args(self):
        def draw(i, text):
            names, _, limit = text.partition("<")
            shape = tuple(SIZES[name] for name in names.split())
            if limit:
                return np.random.default_rng(i).integers(SIZES[limit.strip()], size=shape, dtype=np.int32)
            return normal(i, shape, np.float16, 0.3)

        return [draw(*x) for x in enumerate(self.dims.replace("->", ",").split(","))]

    def specs(self, layout):
        def spec(text):  # Where two dimensions want one axis, the last has it, as in Megatron.
            axes = [LAYOUTS[layout].get(name) for name in text.partition("<")[0].split()]
            return P(*(None if a in axes[d + 1 :] else a for d, a in enumerate(axes)))

        return [*map(spec, self.dims.replace("->", ",").split(","))]


def compiled(case, layout, mode, gradients=True, devices=None):
    """The step of `case`. The mode "plain" stands for plain JAX on Auto axes."""
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh = jax.sharding.Mesh(np.reshape(devices or jax.devices("cpu"), MESH), (D, M), axis_types=(kind,) * 2)
    args, shardings = case.args(), [NamedSharding(mesh, spec) for spec in case.specs(layout)]
    floats = [i for i, x in enumerate(args[:-1]) if gradients and x.dtype.kind == "f"]

    def fn(*args):
        if mode != "explicit":
            return (case.plain if mode == "plain" else case.ours)(*args)
        placed = {"out_sharding": shardings[-1].spec} if case.placed else {}
        return jax.sharding.reshard(case.ours(*args, **placed), shardings[-1].spec)

    def step(*args):
        of_floats = lambda xs: fn(*(xs.get(i, x) for i, x in enumerate(args[:-1])))
        result, pullback = jax.vjp(of_floats, {i: args[i] for i in floats})
        return result, *pullback(args[-1].astype(result.dtype))[0].values()

    hidden = mode == "in_shardings"
    jitted = jax.jit(
        step, in_shardings=shardings, out_shardings=(shardings[-1], *(shardings[i] for i in floats))
    )
    types = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=None if hidden else s)
        for x, s in zip(args, shardings)
    ]
    with contextlib.nullcontext() if hidden else jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jitted.trace(*types).lower(lowering_platforms=devices and ("cuda",)).compile()


def _wide(x):
    return x.astype(jnp.float32)


def _rms_norm(x, scale):
    return (_wide(x) * lax.rsqrt(jnp.square(_wide(x)).mean(-1, keepdims=True) + 1e-6) * scale).astype(x.dtype)


def _layer_norm(x, scale, offset):
    return (_rms_norm(_wide(x) - _wide(x).mean(-1, keepdims=True), scale) + offset).astype(x.dtype)


def _rope(x, positions):
    angles = positions[..., None, None] * 10000.0 ** -np.linspace(0, 1, x.shape[-1] // 2, False)
    (a, b), cos, sin = jnp.split(_wide(x), 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def _cross_entropy(logits, labels):
    return (
        jax.nn.logsumexp(_wide(logits), -1)
        - jnp.take_along_axis(_wide(logits), labels[..., None], -1)[..., 0]
    )


def _attention(q, k, v, seen):
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
    scores = _wide(jnp.einsum("btkgh,bskh->bkgts", grouped, k)) / q.shape[3] ** 0.5
    weights = jax.nn.softmax(jnp.where(seen, scores, -1e30)).astype(q.dtype)
    return jnp.einsum("bkgts,bskh->btkgh", weights, v).reshape(q.shape)


def _paged_attention(q, k, v, table, lengths):
    k, v = (lax.collapse(x[table], 1, 3) for x in (k, v))
    return _attention(q[:, None], k, v, jnp.arange(k.shape[1]) <= lengths.reshape(-1, 1, 1, 1, 1))[:, 0]


def _own_pages(table):
    """A page table in which no two sequences share a page."""
    return np.arange(0, table.size, table.shape[1])[:, None] + table % table.shape[1]


def _append(pages, new, table, lengths):
    page = jnp.take_along_axis(_own_pages(table), lengths[:, None] // pages.shape[1], 1)[:, 0]
    return pages.at[page, lengths % pages.shape[1]].set(new)


def _rows(x, ids):
    return ps.ScatterDesc(x, ids, chunk_size=x.shape[1], stride=x.shape[1])


def _einsum(signature, ours):
    dot = {"_dot_general": layers.dot_general} if ours else {}
    return lambda x, w, **placed: jnp.einsum(signature, x, w, **dot, **placed)


def _projection(dims, signature):
    return Case(dims, _einsum(signature, True), _einsum(signature, False), placed=True)


def _embed(module):
    """Flax's usual set-up: a float32 table, and activations of 16 bits."""

    def call(table, ids, **placed):
        layer = nnx.eval_shape(lambda: module(*table.shape, dtype=jnp.float16, rngs=nnx.Rngs(0)))
        layer.embedding = nnx.Param(_wide(table))
        return layer(ids, **placed)

    return call


def _gated_mlp(x, *weights, **placed):
    layer = nnx.eval_shape(lambda: layers.GatedMLP(*weights[0].shape, rngs=nnx.Rngs(0)))
    layer.gate_proj.kernel, layer.up_proj.kernel, layer.down_proj.kernel = map(nnx.Param, weights)
    return layer(x, residual=x, **placed)


_SIZES = np.int32([40, 0, 70, 18])
_X, _H, _IDS = "batch seq width", "batch time hidden", "batch time <vocab"
_Q, _KV, _PAGES = "batch time heads size", "batch time kv size", "pages slot kv size"
_SEQUENCES = "batch table <pages, batch <seq"
CASES = {
    "matmul, up": Case(
        f"{_X}, embed hidden, hidden -> {_H}",
        lambda x, w, b, **kw: kernels.matmul(x, w, bias=b, activation=jnp.tanh, **kw),
        lambda x, w, b: jnp.tanh(x @ w + b),
        placed=True,
    ),
    "matmul, down": Case(
        f"{_H}, hidden embed, embed, {_X} -> {_X}",
        lambda x, w, b, r, **kw: kernels.matmul(x, w, bias=b, residual=r, **kw),
        lambda x, w, b, r: x @ w + b + r,
        placed=True,
    ),
    "gated_linear_unit": Case(
        f"{_X}, embed hidden, embed hidden -> {_H}",
        kernels.gated_linear_unit,
        lambda x, gate, up: jax.nn.silu(x @ gate) * (x @ up),
        placed=True,
    ),
    "gated_linear_unit, contraction": Case(
        f"{_H}, hidden embed, hidden embed -> {_X}",
        kernels.gated_linear_unit,
        lambda x, gate, up: jax.nn.silu(x @ gate) * (x @ up),
        placed=True,
    ),
    "gated_mlp": Case(
        f"{_X}, embed hidden, embed hidden, hidden embed -> {_X}",
        kernels.gated_mlp,
        lambda x, gate, up, down: (jax.nn.silu(x @ gate) * (x @ up)) @ down,
        placed=True,
    ),
    "ragged_dot, up": Case(
        "tokens width, groups embed hidden -> tokens hidden",
        lambda x, w: kernels.ragged_dot(x, w, _SIZES),
        lambda x, w: lax.ragged_dot(x, w, _SIZES),
    ),
    "ragged_dot, down": Case(
        "tokens hidden, groups hidden embed -> tokens width",
        lambda x, w: kernels.ragged_dot(x, w, _SIZES),
        lambda x, w: lax.ragged_dot(x, w, _SIZES),
    ),
    "moe": Case(
        "tokens width, tokens kv <groups, tokens kv, groups embed hidden, groups embed hidden, "
        "groups hidden embed -> tokens width",
        kernels.moe,
        plain_jax.moe,
        placed=True,
    ),
    "attention": Case(
        f"{_Q}, {_KV}, {_KV} -> {_Q}",
        lambda q, k, v: kernels.attention(q, k, v, is_causal=True),
        lambda q, k, v: _attention(q, k, v, np.tri(q.shape[1], dtype=bool)),
    ),
    "paged_attention": Case(
        f"batch heads size, {_PAGES}, {_PAGES}, {_SEQUENCES} -> batch heads size",
        lambda q, k, v, table, lengths: kernels.paged_attention(q, k, v, table, lengths + 1),
        _paged_attention,
    ),
    "append_pages": Case(
        f"pages slot heads size, batch heads size, {_SEQUENCES} -> pages slot heads size",
        lambda x, new, table, lengths: kernels.append_pages(x, x, new, new, _own_pages(table), lengths + 1)[
            0
        ],
        _append,
    ),
    "rope_and_append": Case(
        f"pages slot heads size, batch heads size, {_SEQUENCES} -> pages slot heads size",
        lambda x, new, table, lengths: kernels.rope_and_append(
            new, new, new, x, x, _own_pages(table), lengths + 1
        )[1],
        lambda x, new, table, lengths: _append(x, _rope(new, lengths), table, lengths),
    ),
    "rms_norm": Case(f"{_X}, embed -> {_X}", kernels.rms_norm, _rms_norm),
    "layer_norm": Case(f"{_X}, embed, embed -> {_X}", kernels.layer_norm, _layer_norm),
    "softmax": Case(f"{_X} -> {_X}", kernels.softmax, lambda x: jax.nn.softmax(_wide(x)).astype(x.dtype)),
    "rope": Case(f"{_Q}, {_IDS} -> {_Q}", kernels.rope, _rope),
    "cross_entropy": Case(f"batch time vocab, {_IDS} -> batch time", kernels.cross_entropy, _cross_entropy),
    "linear_cross_entropy": Case(
        f"{_X}, embed vocab, {_IDS} ->",
        kernels.linear_cross_entropy,
        lambda x, w, labels: _cross_entropy(x @ w, labels).mean(),
    ),
    "linear_log_probs": Case(
        f"{_X}, embed vocab, {_IDS}, vocab -> batch time",
        lambda x, w, labels, bias: sum(kernels.linear_log_probs(x, w, labels, bias=bias, temperature=0.7)),
        lambda *operands: sum(plain_jax.linear_log_probs(*operands, temperature=0.7)),
    ),
    "embedding": Case(f"vocab embed, {_IDS} -> {_X}", kernels.embedding, lambda x, ids: x[ids], placed=True),
    "gather": Case(
        f"vocab embed, {_IDS} -> {_X}",
        lambda x, ids, **placed: kernels.gather(_rows(x, ids), **placed),
        lambda x, ids: x[ids],
        placed=True,
    ),
    "scatter, add": Case(
        f"vocab embed, {_IDS}, {_X} -> vocab embed",
        lambda x, ids, rows: kernels.scatter(_rows(x, ids), rows, "add"),
        lambda x, ids, rows: x.at[ids].add(rows),
    ),
    "scatter, set": Case(
        "vocab embed, batch <groups, batch width -> vocab embed",
        lambda x, ids, rows: kernels.scatter(_rows(x, ids + np.arange(0, 96, 12)), rows),
        lambda x, ids, rows: x.at[ids + np.arange(0, 96, 12)].set(rows),
    ),
    "layers.dot_general, heads": _projection(f"{_X}, embed heads size -> {_Q}", "btd,dnh->btnh"),
    "layers.dot_general, fused": _projection(
        f"{_X}, embed table heads size -> batch time table heads size", "btd,dcnh->btcnh"
    ),
    "layers.dot_general, out": _projection(f"{_Q}, heads size embed -> {_X}", "btnh,nhd->btd"),
    "layers.dot_general, tied": _projection(f"{_X}, vocab embed -> batch time vocab", "btd,vd->btv"),
    "layers.Embed": Case(
        f"vocab embed, {_IDS} -> {_X}", _embed(layers.Embed), _embed(nnx.Embed), placed=True
    ),
    "layers.GatedMLP": Case(
        f"{_X}, embed hidden, embed hidden, hidden embed -> {_X}",
        _gated_mlp,
        lambda x, gate, up, down: x + (jax.nn.silu(x @ gate) * (x @ up)) @ down,
        placed=True,
    ),
}
