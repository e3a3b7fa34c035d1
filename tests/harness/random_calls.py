"""Seeded random calls of every op: shapes, dtypes, options, views and configs."""

import dataclasses
import functools
import zlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import pallas_spec as ps
from pallas_spec import kernels, store
from pallas_spec.descriptors.quantized import FLOAT8, FORMATS
from pallas_spec.descriptors.view import materialize, poison
from pallas_spec.kernels.flash.ops import TILE_TOKENS

HALVES = (jnp.bfloat16, jnp.float16)
FLOATS = (*HALVES, jnp.float32)
ACTIVATIONS = (jax.nn.silu, jax.nn.gelu, jax.nn.relu, jnp.tanh)


@dataclasses.dataclass
class Operand:
    """An array, and how to take the operand from it as a view."""

    base: np.ndarray
    take: Callable = ps.view
    how: str = "whole"
    frozen: bool = False  # Whether it gets no gradient.


class Draw:
    """The random choices of one call."""

    def __init__(self, name, seed):
        self.rng = np.random.default_rng([zlib.crc32(name.encode()), seed])

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def maybe(self, value):
        return self.pick(None, value)

    def extent(self, most, multiples=(1, 8, 64)):
        """Small ones are as likely as large ones, and aligned ones as odd ones."""
        multiple = self.pick(*(n for n in multiples if n <= most))
        return multiple * round((most // multiple) ** self.rng.random())

    def integers(self, stop, *shape):
        return self.rng.integers(stop, size=shape, dtype=np.int32)

    def floats(self, shape, dtype, scale=1.0):
        """Values of that shape, perhaps transposed, sliced, or a layer of a stack. NaN surrounds them."""
        return self.laid_out(self.rng.normal(0, scale, shape).astype(dtype))

    def quantized(self, shape, block, dtype, size=1.0):
        """About `size` in magnitude. Each scale differs, and values and scales have a layout each."""
        most = 7 if dtype == jnp.int4 else 127
        values = self.rng.integers(-most - 1, most + 1, shape).astype(np.float32).astype(dtype)
        scale = self.rng.uniform(0.5, 2, [n // b for n, b in zip(shape, block)]) * size / most
        scale = self.laid_out(scale.astype(self.pick(*FLOATS)))
        parts = self.laid_out(values), scale
        return ps.Quantized.unchecked(*(dataclasses.replace(x, frozen=True) for x in parts))

    def laid_out(self, values):
        shape, dtype = values.shape, values.dtype
        if self.rng.random() < 0.4:
            return Operand(values)
        order = self.rng.permutation(len(shape)) if self.rng.random() < 0.3 else np.arange(len(shape))
        stored, extents, index = values.transpose(order), [], []
        for n in stored.shape:
            before, after, step = self.pick(
                (0, 0, 1), (0, 0, 1), (0, 64, 1), (64, 0, 1), (8, 8, 1), (3, 2, 1), (0, 0, 2)
            )
            before, after = (min(margin, 2 * n) for margin in (before, after))
            extents.append(before + n * step + after)
            index.append(slice(before, before + n * step, step))
        stacked = self.pick(False, False, True)
        base = np.full((1 + stacked, *extents), poison(dtype))
        base[(-1, *index)] = stored

        def take(base):
            layer = jax.lax.optimization_barrier(jnp.int32(1)) if stacked else 0
            return ps.view(base)[(layer, *index)].transpose(*np.argsort(order).tolist())

        return Operand(base, take, f"{index} of {base.shape} in the order {order}")


@dataclasses.dataclass
class Call:
    """`op(*operands, **options)`. An option that is an `Operand` is passed as one too."""

    op: Callable
    operands: tuple
    options: dict = dataclasses.field(default_factory=dict)
    gradient_tile: int = 0

    def workload(self):
        """With the gradient of every `Operand`."""
        leaves, tree = jax.tree.flatten((self.operands, self.options))
        arrays = [i for i, x in enumerate(leaves) if isinstance(x, Operand | np.ndarray)]

        def fn(*args):
            given = [*leaves]
            for i, x in zip(arrays, args, strict=True):
                given[i] = leaves[i].take(x) if isinstance(leaves[i], Operand) else x
            operands, options = jax.tree.unflatten(tree, given)
            return self.op(*operands, **options)

        return ps.Workload(
            name=str(jax.tree.map(_described, (self.operands, self.options))),
            fn=fn,
            args=lambda: tuple(
                leaves[i].base if isinstance(leaves[i], Operand) else leaves[i] for i in arrays
            ),
            grad=tuple(n for n, i in enumerate(arrays) if not getattr(leaves[i], "frozen", True)),
            gradient_tile=self.gradient_tile,
        )


def _described(x):
    if isinstance(x, Operand):
        return f"{x.base.dtype}{list(jax.eval_shape(x.take, x.base).shape)} ({x.how})"
    return f"{x.dtype}{list(x.shape)}" if isinstance(x, np.ndarray) else getattr(x, "__name__", x)


def store_of_random_configs(draw, path, fn, *args):
    """Writes a tuning store that gives each kernel call of `fn` one of its legal configs."""
    path.touch()
    for _ in range(2):  # The config of a fused loss decides which calls it makes.
        with ps.use_store(path):
            calls = [call for call in ps.explain(fn, *args) if call.choice.kernel and not call.choice.tuned]
        configs = {call: draw.pick(*call.choice.kernel.ranked(call.problem)) for call in calls}
        store.update(
            path,
            {call.problem.tuning_key: store.Entry.of(call.choice.kernel, x) for call, x in configs.items()},
        )
    return path


def _matmul(d, backend):
    dtype, batch = d.pick(*HALVES, *FLOATS), d.pick((), (), (2,), (2, 1))
    m, k, n = d.extent(400), d.extent(700), d.extent(400)
    options = {
        "bias": d.maybe(d.floats((n,), d.pick(dtype, jnp.float32))),
        "activation": d.maybe(d.pick(*ACTIVATIONS)),
        "residual": d.maybe(d.floats((*batch, m, n), d.pick(dtype, jnp.float32))),
        "out_dtype": d.pick(None, None, jnp.float32),
    }
    b = d.floats((*d.pick((), batch), k, n), dtype, k**-0.5)
    return Call(kernels.matmul, (d.floats((*batch, m, k), dtype), b), options)


def _gated_linear_unit(d, backend):
    dtype, (m, k, n) = d.pick(*HALVES), (d.extent(300), d.pick(d.extent(400), 832), d.extent(300))
    weights = (d.floats((k, n), dtype, k**-0.5) for _ in range(2))
    return Call(
        kernels.gated_linear_unit, (d.floats((m, k), dtype), *weights), {"activation": d.pick(*ACTIVATIONS)}
    )


def _gated_mlp(d, backend):
    dtype, (m, k, n, out) = (
        d.pick(*HALVES),
        (d.extent(300), d.pick(d.extent(400), 776, 832), d.extent(300), d.extent(300)),
    )
    weights = (d.floats(shape, dtype, max(shape[0], 1) ** -0.5) for shape in ((k, n), (k, n), (n, out)))
    options = {"activation": d.pick(*ACTIVATIONS), "residual": d.pick(None, d.floats((m, out), dtype))}
    return Call(kernels.gated_mlp, (d.floats((m, k), dtype), *weights), options)


def _ragged_dot(d, backend):
    dtype, groups, (m, k, n) = d.pick(*HALVES), d.extent(6), (d.extent(500), d.extent(300), d.extent(300))
    sizes = np.diff(np.sort(d.integers(m + 1, groups)), prepend=0).astype(np.int32)
    return Call(
        kernels.ragged_dot, (d.floats((m, k), dtype), d.floats((groups, k, n), dtype, k**-0.5), sizes)
    )


def _quantized_factors(d, m, *weights):
    """Tokens [m, k], and weights [..., k, n] of these shapes in one format. Tokens may be float8 too."""
    (*_, k, n), dtype = weights[0], d.pick(*FORMATS)
    divisor = lambda n, *choices: d.pick(n, *(x for x in choices if n % x == 0))
    blocks = divisor(k, 1, 2, 24, 32, 64, 128, 128, 256), divisor(n, 1, 1, 1, 2, 16, 128)
    quantized = [d.quantized(w, (*[1] * (len(w) - 2), *blocks), dtype, k**-0.5) for w in weights]
    if dtype in FLOAT8 and d.pick(False, True):
        x = d.quantized((m, k), (divisor(m, 1, 1, 8), divisor(k, 32, 128, 128)), d.pick(*FLOAT8))
        return x, *quantized
    return d.floats((m, k), d.pick(*HALVES)), *quantized


def _quantized_extents(d):
    return d.extent(300), d.extent(800, (8, 64, 128, 128)), d.extent(400, (1, 64, 128))


def _quantized_matmul(d, backend):
    (m, k, n), batch = _quantized_extents(d), d.pick((), (), (2,))
    options = {
        "bias": d.maybe(d.floats((n,), jnp.float32)),
        "activation": d.maybe(d.pick(*ACTIVATIONS)),
        "residual": d.maybe(d.floats((*batch, m, n), d.pick(*FLOATS))),
        "out_dtype": d.pick(None, None, jnp.float32),
    }
    return Call(kernels.matmul, _quantized_factors(d, m, (*batch, k, n)), options)


def _quantized_mlp(d, backend):
    m, k, n = _quantized_extents(d)
    x, gate, up = _quantized_factors(d, m, (k, n), (k, n))
    return Call(kernels.gated_mlp, (x, gate, up, _quantized_factors(d, m, (n, 64))[1]))


def _quantized_ragged_dot(d, backend):
    (m, k, n), groups = _quantized_extents(d), d.extent(6)
    sizes = np.diff(np.sort(d.integers(m + 1, groups)), prepend=0).astype(np.int32)
    return Call(kernels.ragged_dot, (*_quantized_factors(d, m, (groups, k, n)), sizes))


def _moe(d, backend):
    dtype, count, k, tokens = d.pick(*HALVES), d.extent(6), d.extent(3), d.extent(100)
    width, hidden, out = d.extent(200), d.extent(150), d.extent(150)
    shapes = (count, width, hidden), (count, width, hidden), (count, hidden, out)
    matrices = [d.floats(shape, dtype, shape[1] ** -0.5) for shape in shapes]
    names = ("b_gate", "b_up", "b_down")
    biases = {name: d.pick(None, None, d.floats(shape[::2], dtype)) for name, shape in zip(names, shapes)}
    routing = d.integers(count, tokens, k), d.floats((tokens, k), d.pick(dtype, jnp.float32))
    operands = d.floats((tokens, width), dtype), *routing, *matrices
    return Call(kernels.moe, operands, {"activation": d.pick(*ACTIVATIONS), **biases}, gradient_tile=256)


def _quantized_moe(d, backend):
    count, k, tokens, width, hidden = (
        d.extent(5),
        d.extent(3),
        d.extent(60),
        *(d.extent(256, (64,)) for _ in "wh"),
    )
    _, gate, up = _quantized_factors(d, tokens, *[(count, width, hidden)] * 2)
    down = _quantized_factors(d, tokens, (count, hidden, 64))[1]
    x = d.floats((tokens, width), d.pick(*HALVES))
    routing = d.integers(count, tokens, k), d.floats((tokens, k), jnp.float32)
    bias = {"b_up": d.maybe(d.floats((count, hidden), jnp.float32))}
    return Call(kernels.moe, (x, *routing, gate, up, down), bias, gradient_tile=256)


def _logit_options(d, heads):
    return {
        "scale": d.pick(None, None, 0.2),
        "soft_cap": d.pick(None, None, 3.0, 50.0),
        "sinks": d.pick(None, None, d.floats((heads,), jnp.float32)),
        "return_residual": d.pick(False, True),
    }


def _attention(d, backend):
    dtype = d.pick(*HALVES, *FLOATS) if backend == "triton" else d.pick(*HALVES)
    batch, kv_heads, group, size = (
        d.extent(2),
        d.extent(2),
        d.extent(3),
        d.pick(16, 32, 40, 64, 64, 80, 128, 256),
    )
    queries = d.extent(300)
    keys, heads = d.pick(queries, d.extent(400)), kv_heads * group
    scores = lambda: tuple(d.pick(1, n, n) for n in (batch, heads, queries, keys))
    ids = np.sort(d.integers(3, batch, max(queries, keys)))
    rarely = lambda value: d.pick(None, None, None, value)
    options = {
        "bias": rarely(d.floats(scores(), d.pick(dtype, jnp.float32))),
        "mask": rarely(d.rng.random(scores()) < 0.8),
        "is_causal": d.pick(False, True),
        "query_seq_lengths": rarely(d.integers(queries + 1, batch)),
        "key_value_seq_lengths": rarely(d.integers(keys + 1, batch)),
        "local_window_size": rarely((d.extent(200), d.extent(200))),
        "q_offset": rarely(d.integers(keys, batch)),
        "segment_ids": rarely((ids[:, -queries:], ids[:, :keys])),
        "deterministic": d.pick(False, False, True),
        **_logit_options(d, heads),
    }
    shapes = (queries, heads, size), (keys, kv_heads, size), (keys, kv_heads, d.pick(size, size, 64))
    operands = tuple(d.floats((batch, *shape), dtype) for shape in shapes)
    if rate := d.pick(0, 0, 0.1, 0.6):
        options |= {"dropout_rate": rate, "dropout_key": d.integers(1000, 2).astype(np.uint32)}
    return Call(kernels.attention, operands, options, TILE_TOKENS * heads * size)


def _sequences(d, batch, page, tokens):
    """The number of pages, a table, and lengths that hold at least `tokens`."""
    pages = max(d.extent(500) // page, 1) + -(-tokens // page)
    table = d.rng.permutation(batch * pages).astype(np.int32).reshape(batch, pages)
    return table.size, table, tokens + d.integers(pages * page - tokens + 1, batch)


def _paged_attention(d, backend):
    dtype, page = d.pick(*HALVES), d.pick(8, 16, 48, 64, 256, *([5] if backend == "triton" else []))
    batch, queries, kv_heads, size = d.extent(3), d.extent(9), d.extent(2), d.pick(32, 64, 80, 128, 256)
    heads, (pages, *sequences) = kv_heads * d.extent(8), _sequences(d, batch, page, queries)
    options = {
        "query_lengths": d.maybe(d.integers(queries + 1, batch)),
        "local_window_size": d.maybe(d.extent(300)),
        **_logit_options(d, heads),
    }
    cache = (d.floats((pages, page, kv_heads, size), dtype) for _ in range(2))
    operands = d.floats((batch, queries, heads, size), dtype), *cache, *sequences
    return Call(kernels.paged_attention, operands, options, TILE_TOKENS * heads * size)


def _cache(d, shape, dtype):
    """Keys and values in `dtype`, or narrow, with scales that are fixed, one for each slot, or none."""
    narrow = d.pick(None, jnp.int8, *FLOAT8)
    if narrow is None:
        return [d.floats(shape, dtype) for _ in range(2)]
    if narrow != jnp.int8 and d.pick(False, True):
        return [dataclasses.replace(d.floats(shape, narrow), frozen=True) for _ in range(2)]
    block = (*d.pick(shape[:2], (1, 1)), d.pick(1, shape[2]), shape[3])
    return [d.quantized(shape, block, narrow, 2.0) for _ in range(2)]


def _flat_batch(d, page, most):
    """The tokens, pages, table, lengths and starts of chunks, decodes and idle sequences."""
    counts = [d.pick(0, 1, 1, d.extent(6), d.extent(most), d.extent(most)) for _ in range(d.extent(5))]
    pages, table, lengths = _sequences(d, len(counts), page, max(counts))
    lengths = np.where(d.rng.random(len(counts)) < 0.3, counts, lengths).astype(np.int32)
    return (
        max(sum(counts) + d.pick(0, 3, 40), 1),
        pages,
        table,
        lengths,
        np.cumsum([0, *counts], dtype=np.int32),
    )


def _flat_attention(d, backend):
    dtype = d.pick(*HALVES)
    page = d.pick(8, 16, 48, 256)
    kv_heads = d.extent(2)
    size = d.pick(32, 64, 128, 256)
    heads, (tokens, pages, *sequences, starts) = kv_heads * d.extent(6), _flat_batch(d, page, 300)
    options = {
        "query_starts": starts,
        "local_window_size": d.maybe(d.extent(300)),
        **_logit_options(d, heads),
    }
    operands = (
        d.floats((tokens, heads, size), dtype),
        *_cache(d, (pages, page, kv_heads, size), dtype),
        *sequences,
    )
    return Call(kernels.paged_attention, operands, options, TILE_TOKENS * heads * size)


def _latent_attention(d, backend):
    dtype = d.pick(*HALVES)
    page = d.pick(16, 64)
    heads = d.pick(4, 16, 72)
    (size, values) = d.pick((576, 512), (320, 256), (128, 64))
    tokens, pages, *sequences, starts = _flat_batch(d, page, 6)
    flat, shared = d.pick(False, True), d.pick(True, True, False)
    q = d.floats((tokens if flat else len(starts) - 1, heads, size), dtype)

    def attend(q, pages, *sequences, **options):
        own = pages if shared else jax.tree.map(jax.lax.optimization_barrier, pages)
        return kernels.paged_attention(q, pages, ps.view(own)[..., :values], *sequences, **options)

    operands = q, _cache(d, (pages, page, 1, size), dtype)[0], *sequences
    return Call(
        attend,
        operands,
        {"query_starts": starts if flat else None, **_logit_options(d, heads)},
        TILE_TOKENS * heads * size,
    )


def _rope_and_append(d, backend):
    dtype, page, kv_heads, size = d.pick(*FLOATS), d.extent(64), d.extent(4), 2 * d.extent(64)
    tokens, pages, *sequences, starts = _flat_batch(d, page, 20)
    leading, batch = (tokens,), {"query_starts": starts}
    if d.pick(False, True):
        leading = (len(starts) - 1, max(*np.diff(starts).tolist(), 1))
        batch = {"query_lengths": np.diff(starts)}
    new = (d.floats((*leading, heads, size), dtype) for heads in (d.extent(8), kv_heads, kv_heads))
    shape, narrow = (pages, page, kv_heads, size), d.pick(None, None, jnp.int8, *FLOAT8)
    cache = [d.rng.normal(size=shape).astype(narrow or dtype) for _ in range(2)]
    if narrow == jnp.int8 or (narrow and d.pick(False, True)):
        cache = [
            ps.Quantized(x, d.rng.uniform(0.004, 0.1, (1, 1, kv_heads, 1)).astype(np.float32)) for x in cache
        ]
    options = {"interleaved": d.pick(False, True), "rotary_dim": d.maybe(2 * d.extent(size // 2)), **batch}

    def call(*operands, **options):  # Values that lie near a tie may round either way.
        q, *pages = kernels.rope_and_append(*operands, **options)
        return q, *(
            x.dequantize().astype(jnp.float8_e5m2) if isinstance(x, ps.Quantized) else x for x in pages
        )

    return Call(call, (*(dataclasses.replace(x, frozen=True) for x in new), *cache, *sequences), options)


def _append_pages(d, backend):
    dtype, page, (batch, tokens) = d.pick(*FLOATS), d.extent(64), (d.extent(3), d.extent(20))
    heads, (pages, *sequences) = (d.extent(4), d.extent(128)), _sequences(d, batch, page, tokens)
    cache = (d.rng.normal(size=(pages, page, *heads)).astype(dtype) for _ in range(2))
    new = (d.floats((batch, tokens, *heads), dtype) for _ in range(2))
    options = {"query_lengths": d.maybe(d.integers(tokens + 1, batch))}
    return Call(kernels.append_pages, (*map(Operand, cache), *new, *sequences), options)


def _rows(d, most=20_000):
    """A shape with one or two leading dimensions, and few rows where they are long."""
    width = d.extent(most)
    return (*d.pick((), (2,)), d.extent(min(70, max(40_000 // width, 2))), width)


def _norm(op, d, backend):
    dtype, shape = d.pick(*FLOATS), _rows(d)
    vectors = [
        d.maybe(d.floats(shape[-1:], d.pick(dtype, jnp.float32)))
        for _ in range(1 + (op is kernels.layer_norm))
    ]
    options = {"residual": d.maybe(d.floats(shape, dtype)), "eps": d.pick(1e-6, 1e-2)}
    return Call(op, (d.floats(shape, dtype), *vectors), options)


def _softmax(d, backend):
    return Call(kernels.softmax, (d.floats(_rows(d, 60_000), d.pick(*FLOATS), 2.0),))


def _rope(d, backend):
    tokens, size = (*d.pick((), (2,)), d.extent(70)), 2 * d.extent(128)
    options = {"interleaved": d.pick(False, True), "rotary_dim": d.maybe(2 * d.extent(size // 2))}
    kv_heads = d.maybe(d.extent(3))
    heads = kv_heads * (2 + d.extent(6)) if kv_heads else d.extent(9)
    return Call(
        kernels.rope,
        (d.floats((*tokens, heads, size), d.pick(*FLOATS)), d.integers(5000, *tokens)),
        {**options, "kv_heads": kv_heads},
    )


def _objective(d, shape):
    labels = np.where(d.rng.random(shape[:-1]) < 0.2, -100, d.integers(shape[-1], *shape[:-1]))
    return labels.astype(np.int32), {
        "label_smoothing": d.pick(0.0, 0.1),
        "z_loss": d.pick(0.0, 1e-3),
        "soft_cap": d.maybe(5.0),
    }


def _cross_entropy(d, backend):
    shape = _rows(d, 60_000)
    labels, options = _objective(d, shape)
    return Call(kernels.cross_entropy, (d.floats(shape, d.pick(*FLOATS), 2.0), labels), options)


def _projection(d):
    """The operands and options that the linear losses share."""
    dtype, (tokens, width, classes) = d.pick(*HALVES), (d.extent(200), d.extent(200), d.extent(1200))
    labels, options = _objective(d, (tokens, classes))
    options |= {
        "bias": d.maybe(d.floats((classes,), d.pick(dtype, jnp.float32))),
        "logits_dtype": d.maybe(jnp.float32),
        "chunk_bytes": d.pick(2**30, 4 * classes * 64),
    }
    return (d.floats((tokens, width), dtype), d.floats((width, classes), dtype, width**-0.5), labels), options


def _linear_cross_entropy(d, backend):
    operands, options = _projection(d)
    weights = d.maybe(Operand(d.rng.uniform(0.5, 2, operands[2].shape).astype(np.float32)))
    options |= {"reduction": d.pick("mean", "sum", "none"), "weights": weights}
    return Call(kernels.linear_cross_entropy, operands, options)


def _linear_log_probs(d, backend):
    operands, options = _projection(d)
    del options["label_smoothing"], options["z_loss"]
    options["temperature"] = d.pick(1.0, 0.6, d.rng.uniform(0.3, 2, operands[2].shape).astype(np.float32))
    return Call(kernels.linear_log_probs, operands, options)


def _embedding(d, backend):
    rows, width = d.extent(50), d.extent(2500)
    ids = d.integers(rows, *d.pick((), (2,)), d.extent(min(300, 100_000 // width)))
    return Call(kernels.embedding, (d.floats((rows, width), d.pick(*FLOATS)), ids))


def _chunks(d):
    """An array, offsets into it and a mask for them, and the fields of their ScatterDesc."""
    rows, width = d.extent(30), d.extent(1500)
    chunk, stride = d.pick((width, width), (width, width), (d.extent(width), width), (d.extent(width), 1))
    offsets = d.integers((rows * width - chunk) // stride + 1, d.extent(min(200, 60_000 // chunk)))
    mask = d.maybe(d.rng.random(offsets.shape) < 0.8)
    return (d.floats((rows, width), d.pick(*FLOATS)), offsets, mask), {"chunk_size": chunk, "stride": stride}


def _gather(d, backend):
    def gather(x, offsets, mask, **fields):
        return kernels.gather(ps.ScatterDesc(x, offsets, mask=mask, **fields))

    return Call(gather, *_chunks(d))


def _scatter(d, backend):
    def scatter(x, offsets, mask, values, mode, **fields):
        updated = kernels.scatter(ps.ScatterDesc(x, offsets, mask=mask, **fields), values, mode)
        return materialize(dataclasses.replace(x, base=updated))

    (x, offsets, mask), fields = _chunks(d)
    values = d.floats((len(offsets), fields["chunk_size"]), x.base.dtype)
    return Call(scatter, (x, offsets, mask, values), {"mode": d.pick("set", "add"), **fields})


CALLS = {
    "matmul": _matmul,
    "gated_linear_unit": _gated_linear_unit,
    "gated_mlp": _gated_mlp,
    "ragged_dot": _ragged_dot,
    "moe": _moe,
    "attention": _attention,
    "paged_attention": _paged_attention,
    "append_pages": _append_pages,
    "rope_and_append": _rope_and_append,
    "rms_norm": functools.partial(_norm, kernels.rms_norm),
    "layer_norm": functools.partial(_norm, kernels.layer_norm),
    "softmax": _softmax,
    "rope": _rope,
    "cross_entropy": _cross_entropy,
    "linear_cross_entropy": _linear_cross_entropy,
    "linear_log_probs": _linear_log_probs,
    "embedding": _embedding,
    "gather": _gather,
    "scatter": _scatter,
}
# Calls of the same functions that reach other ops.
VARIANTS = {
    "quantized matmul": _quantized_matmul,
    "quantized gated_mlp": _quantized_mlp,
    "quantized ragged_dot": _quantized_ragged_dot,
    "flat paged_attention": _flat_attention,
    "latent paged_attention": _latent_attention,
    "quantized moe": _quantized_moe,
}
