"""Seeded ways to write attention, norms, MLPs, losses and embeddings, and near misses that are none.

Each function takes a `Draw`, and returns a `Spelling`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

MIN = float(np.finfo(np.float32).min)
stop = lax.stop_gradient


class Spelling(NamedTuple):
    """`fn(*args)`, all of which are floats, and the kinds of site that must be replaced in it."""

    fn: Any
    args: tuple
    replaced: set
    choices: dict


class Choices(dict):
    """Picks by name, and remembers the names for a failure's message."""

    def __init__(self, draw):
        self.draw = draw

    def __call__(self, what, options):
        self[what] = self.draw.pick(*options)
        return options[self[what]] if isinstance(options, dict) else self[what]

    def floats(self, *shape, scale=1.0):
        return np.float32(self.draw.rng.normal(0, scale, shape))

    def near_miss(self, options):
        """One of the options, in a quarter of the draws."""
        return self("miss", options) if self.draw.rng.random() < 0.25 else None


@jax.custom_vjp
def halved_gradient(x):
    return x


halved_gradient.defvjp(lambda x: (x, None), lambda _, dy: (dy / 2,))


def _masks(pick, batch, length, keys):
    """Functions that give arrays which broadcast to [batch, heads, queries, keys]."""
    rng, shift = pick.draw.rng, keys - length
    i, j = (lambda: jnp.arange(length)[:, None]), (lambda: jnp.arange(keys))
    at_run_time = lambda x: lax.optimization_barrier(jnp.asarray(x, jnp.int32))
    ids, counts = np.sort(rng.integers(3, size=(batch, keys))), rng.integers(keys + 1, size=(batch, 1, 1, 1))
    scattered, offset = rng.random((batch, 1, length, keys)) < 0.6, int(rng.integers(-2, keys))

    def segments():
        x = at_run_time(ids)
        return x[:, None, shift:, None] == x[:, None, None, :]

    def sliding():
        back = i() + at_run_time(counts) - j()
        return (back >= 0) & (back < 3)

    return {
        "tril": lambda: jnp.tril(jnp.ones((length, keys), bool), shift),
        "tri of floats": lambda: jnp.tri(length, keys) > 0,
        "numpy": lambda: np.tri(length, keys, shift) == 1,
        "not triu": lambda: ~jnp.triu(jnp.ones((length, keys), bool), 1),
        "cut from a buffer": lambda: jnp.tri(40, dtype=bool)[None, None, shift:keys, :keys],
        "cut from numpy": lambda: jnp.asarray(np.tri(40, dtype=bool))[1 : length + 1, :keys],
        "offset": lambda: i() + offset > j(),
        "run-time offset": lambda: j() <= i() + at_run_time(counts),
        "window": lambda: (i() + shift >= j()) & (i() + shift - j() < 3),
        "run-time window": sliding,
        "both sides": lambda: jnp.abs(i() - j()) <= 2,
        "future": lambda: j() >= i() + 1,
        "lengths": lambda: j() < at_run_time(counts),
        "query lengths": lambda: i() < at_run_time(counts),
        "left padding": lambda: j() >= at_run_time(counts),
        "padding": lambda: at_run_time(ids)[:, None, None] != 0,
        "outer product": lambda: (
            ((x := at_run_time(ids) > 0)[:, None, shift:, None] * 1.0 * x[:, None, None]) != 0
        ),
        "segments": segments,
        "prefix": lambda: (i() >= j()) | (j() < 3),
        "strided": lambda: 2 * i() >= j(),
        "scattered": lambda: scattered,
    }


def attention(draw):
    pick = Choices(draw)
    batch, kv, group = (pick(name, (1, 2, 4)) for name in ("batch", "kv heads", "group"))
    length, size = pick("queries", (1, 4, 7)), pick("size", (4, 6))
    keys, heads = length + pick("more keys", (0, 0, 3)) if length > 1 else 4, kv * group
    masks = _masks(pick, batch, length, keys)
    chosen = [pick(f"mask {n}", masks) for n in range(pick("masks", (0, 1, 1, 2, 2)))]
    fill = pick("fill", (-np.inf, MIN, -1e30, -1e9, -1e4, -3.0))
    how = pick("masking", ("where", "where not", "added", "added product", "product", "where=", "twice"))
    if fill == -np.inf and "product" in how:
        fill = MIN
    bias = pick("bias", (None, None, "before", "after", "hiding"))
    cap, spread = (
        pick("cap", (None, None, 2.0)),
        pick("spread", (1.0, 1.0, 1.0, 150.0 if fill == -1e4 else 1.0)),
    )
    scale = pick("scale", ("scores", "queries", "learned", "none"))
    softmax = pick("softmax", ("jax", "by hand", "reciprocal", "log", "last"))
    layout = pick("layout", ("einsum", "transposed", "merged", "vmap"))
    miss = pick.near_miss(
        ("plus one", "other axis", "stopped", "custom_vjp", "returned", "squared", "cap last")
    )
    after = pick("after the softmax", (None, None, None, "head mask", "same mask"))
    hidden_keys = np.where(draw.rng.random((batch, 1, 1, keys)) < 0.5, np.float32(MIN / 4), 0)

    def weights(s, b):
        s = s if cap is None else cap * jnp.tanh(s / cap)
        s = s + {"before": b, "hiding": hidden_keys}[bias] if bias in ("before", "hiding") else s
        parts = [jnp.asarray(mask()) for mask in chosen]
        seen = functools.reduce(jnp.logical_and, parts) if parts else None
        if seen is not None and how != "where=":
            s = {
                "where": lambda: jnp.where(seen, s, fill),
                "where not": lambda: jnp.where(~seen, fill, s),
                "added": lambda: s + jnp.where(seen, 0, fill),
                "added product": lambda: s + (1 - seen.astype(s.dtype)) * fill,
                "product": lambda: s * seen + fill * (1 - seen.astype(s.dtype)),
                "twice": lambda: functools.reduce(lambda s, part: jnp.where(part, s, fill), parts, s),
            }[how]()
        s = s + b if bias == "after" else s
        s = {"custom_vjp": halved_gradient, "cap last": lambda s: jnp.sin(s / 1e38)}.get(miss, lambda s: s)(s)
        if seen is not None and how == "where=" and not miss:
            return jax.nn.softmax(s, where=seen), None
        e = jnp.exp(s - stop(s.max(-1, keepdims=True)))
        total = e.sum(-2 if miss == "other axis" else -1, keepdims=True)
        if miss in ("plus one", "stopped", "squared", "other axis"):
            return e / {"plus one": total + 1, "stopped": stop(total), "squared": total**2}.get(
                miss, total + 0
            ), None
        if softmax == "last" and not miss:
            return e, total
        forms = {"jax": lambda: jax.nn.softmax(s), "reciprocal": lambda: e * (1 / total)}
        # The logsumexp of a row of huge fills loses its small part, which a quotient keeps.
        forms["log"] = lambda: jnp.exp(jax.nn.log_softmax(s))
        return forms.get(softmax, lambda: e / total)(), None

    def fn(q, k, v, b, gain):
        k, v = (jnp.repeat(x, group, 2) for x in (k, v))
        q = q / size**0.5 if scale == "queries" else q
        first = lambda x: x.transpose(0, 2, 1, 3)
        merged = lambda x: x.reshape(batch * heads, *x.shape[2:])
        s = {
            "einsum": lambda: jnp.einsum("btnh,bsnh->bnts", q, k),
            "transposed": lambda: first(q) @ first(k).mT,
            "merged": lambda: (merged(first(q)) @ merged(first(k)).mT).reshape(batch, heads, length, keys),
            "vmap": lambda: jax.vmap(jax.vmap(lambda q, k: (k @ q.T).T, 1))(q, k),
        }[layout]()
        p, total = weights(s * {"scores": 0.3, "learned": gain[:, None, None]}.get(scale, 1), b)
        if after == "head mask":
            p = jnp.einsum("...nts,n->...nts", p, jnp.cos(gain))
        if after == "same mask":
            p = functools.reduce(lambda p, mask: jnp.where(mask(), p, 0), chosen, p)
        out = jnp.einsum("bsnh,bnts->bnth", v, p) if layout == "einsum" else p @ first(v)
        out = first(out if total is None else out / total).reshape(batch, length, -1)
        return (out, p) if miss == "returned" else out

    q, k = pick.floats(batch, length, heads, size), pick.floats(batch, keys, kv, size)
    if spread > 1 and cap is None:  # All scores are then far below the fill.
        q, k = spread * (1 + 1e-4 * q), -spread * (1 + 1e-4 * k)
    args = q, k, pick.floats(batch, keys, kv, 5), pick.floats(heads, length, keys), pick.floats(heads)
    unsure = after == "same mask" and chosen  # A bias or a small fill keeps such a site as it is.
    return Spelling(fn, args, set() if miss else None if unsure else {"attention"}, pick)


def norm(draw):
    pick = Choices(draw)
    centred, axes = pick("centred", (False, True)), pick("axes", (-1, -1, (-2, -1)))
    shape = pick("shape", ((3, 4, 8), (8, 8, 8), (1, 5, 6)))
    mean = lambda x: x.mean(axes, keepdims=True)
    miss = pick.near_miss(
        ("eps outside", "uncentred", "other input", "stopped", "first axis", "cubed", "variance returned")
    )
    of_centred = {
        "var": lambda x, y: x.var(axes, keepdims=True, ddof=1),
        "fast": lambda x, y: jnp.maximum(0, mean(x**2) - mean(x) ** 2),
    }
    variance = pick("variance", {
        "square": lambda x, y: mean(jnp.square(y)),
        "product": lambda x, y: (y * y).sum(axes, keepdims=True) / y[0, 0].size,
        "power": lambda x, y: mean(y**2.0),
        "broadcast": lambda x, y: jnp.broadcast_to(mean(y**2), shape),
        **(of_centred if centred else {}),
    })  # fmt: skip
    apply = pick("apply", {
        "rsqrt": lambda y, v, w: y * lax.rsqrt(v) * w,
        "sqrt": lambda y, v, w: w * (y / jnp.sqrt(v)),
        "scale first": lambda y, v, w: y * (lax.rsqrt(v) * w),
        "scaled input": lambda y, v, w: (w * y) * v**-0.5,
        "reciprocal": lambda y, v, w: y * (1 / jnp.sqrt(v)) * w,
    })  # fmt: skip
    scale = pick(
        "scale",
        {
            "plain": lambda w, x: w,
            "one plus": lambda w, x: 1 + w,
            "none": lambda w, x: 1,
            "adaptive": lambda w, x: x[:, :1],
        },
    )
    source = pick(
        "input",
        {
            "plain": lambda x, y: x,
            "sum": jnp.add,
            "product": jnp.multiply,
            "broadcast": lambda x, y: x + y[0],
        },
    )
    shifted = pick("offset", (False, True))

    def fn(x, other, w, b):
        x = source(x, other)
        y = x - mean(x) if centred else x
        v = variance(*((other, other - mean(other)) if miss == "other input" else (x, y)))
        v = {
            "stopped": lambda: stop(v),
            "cubed": lambda: mean(jnp.abs(y) ** 3),
            "first axis": lambda: (y * y).mean(0, keepdims=True) if shape[0] > 1 else stop(v),
        }.get(miss, lambda: v)()
        y = x - 0.5 * mean(x) if miss == "uncentred" else y
        out = y / (jnp.sqrt(v) + 0.1) if miss == "eps outside" else apply(y, v + 1e-2, scale(w, other))
        return (
            out + b if shifted else out,
            jnp.sin(x),
            lax.rsqrt(v + 1e-2) + jnp.sqrt(v + 1e-2) + (v + 1e-2) ** -0.5
            if miss == "variance returned"
            else None,
        )

    args = pick.floats(*shape), pick.floats(*shape), pick.floats(shape[-1]), pick.floats(shape[-1])
    return Spelling(fn, args, set() if miss else {"layer_norm" if centred else "rms_norm"}, pick)


def mlp(draw):
    pick = Choices(draw)
    width, hidden, rows = (
        pick("width", (6, 8)),
        pick("hidden", (8, 12)),
        pick("rows", ((8,), (2, 8), (1, 1), ())),
    )
    activation = pick("activation", {
        "silu": jax.nn.silu,
        "by hand": lambda x: x / (1 + jnp.exp(-x)),
        "gelu": jax.nn.gelu,
        "exact gelu": functools.partial(jax.nn.gelu, approximate=False),
        "squared relu": lambda x: jax.nn.relu(x) ** 2,
        "leaky": jax.nn.leaky_relu,
        "sigmoid": jax.nn.sigmoid,
        "softplus": jax.nn.softplus,
    })  # fmt: skip
    project = pick("weights", {
        "separate": lambda x, w: (x @ w[0], x @ w[1]),
        "transposed": lambda x, w: tuple(jnp.einsum("hd,...d->...h", y.T, x) for y in w),
        "split": lambda x, w: jnp.split(x @ jnp.concatenate(list(w), -1), 2, -1),
        "stacked": lambda x, w: ((y := jnp.einsum("...d,cdh->...ch", x, w))[..., 1, :], y[..., 0, :]),
        "interleaved": lambda x, w: ((y := x @ w.reshape(width, -1))[..., ::2], y[..., 1::2]),
        "layer": lambda x, w: (x @ w[lax.optimization_barrier(jnp.int32(5))], x @ w[0]),
    })  # fmt: skip
    miss = pick.near_miss(("other input", "gate returned", "custom_vjp", "rolled", "hidden returned"))
    swap, mapped = pick("up first", (False, True)), pick("experts", (False, False, True))

    def one(x, w, w_down):
        gate, up = project(x, w)
        up = {"other input": lambda: jnp.sin(x) @ w[1], "rolled": lambda: jnp.roll(up, 1, -1)}.get(
            miss, lambda: up
        )()
        gated = activation(halved_gradient(gate) if miss == "custom_vjp" else gate)
        y = up * gated if swap else gated * up
        return x + y @ w_down, {"gate returned": gate, "hidden returned": y}.get(miss)

    lead = (3,) * mapped
    args = (
        pick.floats(*lead, *rows, width),
        pick.floats(*lead, 2, width, hidden, scale=0.4),
        pick.floats(*lead, hidden, width),
    )
    replaced = {None: {"gated_mlp"}, "hidden returned": {"gated_linear_unit"}}.get(miss, set())
    return Spelling(jax.vmap(one) if mapped else one, args, replaced, pick)


def loss(draw):
    pick = Choices(draw)
    classes, tokens = pick("classes", (6, 11)), pick("tokens", ((2, 6), (6,), (1, 4)))
    y = draw.integers(classes, *tokens)
    odd = pick("odd label", (None, -100, -1, classes + 2))
    real = draw.rng.random(tokens) < 0.7
    real.flat[0] = True
    y = y if odd is None else np.where(real, y, odd).astype(np.int32)
    hot, lse = lambda y, z: jax.nn.one_hot(y, z.shape[-1]), lambda z: jax.nn.logsumexp(z, -1)
    take = lambda z, y, **mode: jnp.take_along_axis(z, y[..., None], -1, **mode)[..., 0]
    flat = lambda z, y: jax.nn.log_softmax(z.reshape(-1, z.shape[-1]))[jnp.arange(y.size), y.ravel()].reshape(
        y.shape
    )
    forms = {
        "optax": optax.softmax_cross_entropy_with_integer_labels,
        "take": lambda z, y: -take(jax.nn.log_softmax(z), y),
        "clipped": lambda z, y: lse(z) - take(z, y, mode="clip"),
        "filled": lambda z, y: -take(jax.nn.log_softmax(z), y, mode="fill", fill_value=0),
        "one-hot": lambda z, y: optax.softmax_cross_entropy(z, hot(y, z)),
        "one-hot logits": lambda z, y: lse(z) - (hot(y, z) * z).sum(-1),
        "einsum": lambda z, y: -jnp.einsum("...v,...v->...", hot(y, z), jax.nn.log_softmax(z)),
        "smoothed": lambda z, y: optax.softmax_cross_entropy(z, optax.smooth_labels(hot(y, z), 0.1)),
        "selected": lambda z, y: (
            -(jnp.where(y[..., None] == jnp.arange(z.shape[-1]), 0.9, 0.01) * jax.nn.log_softmax(z)).sum(-1)
            - 0.3
        ),
        "mixed": lambda z, y: -0.8 * take(p := jax.nn.log_softmax(z), y) - 0.2 * p.mean(-1),
        "z-loss": lambda z, y: lse(z) - take(z, y) + 0.01 * lse(z) ** 2,
        "log of softmax": lambda z, y: -take(jnp.log(jax.nn.softmax(z)), y),
        **({"indexed": lambda z, y: -flat(z, y)} if odd in (None, -1) else {}),
    }
    form = pick("form", forms)
    edits = {
        "none": lambda z, b: z,
        "bias": lambda z, b: z + b,
        "temperature": lambda z, b: (z + b) / 0.7,
        "cap": lambda z, b: 2 * jnp.tanh((z + b) / 2),
        "padded": lambda z, b: z[..., : classes - 1],
    }
    edit, shift = pick("logits", edits), pick("shifted", (False, True))
    reduce = pick("reduction", {
        "none": lambda x, real, u: jnp.where(real, x, 0),
        "mean": lambda x, real, u: jnp.where(real, x, 0).sum() / real.sum(),
        "weighted": lambda x, real, u: (jnp.where(real, x, 0) * u).mean(),
        "by sequence": lambda x, real, u: (jnp.where(real, x, 0).sum(-1) / (1 + real.sum(-1))).mean() + 1,
        "squared": lambda x, real, u: jnp.square(jnp.where(real, x, 0)).sum(),
        "unmasked": lambda x, real, u: x.sum(),
    })  # fmt: skip
    extra = pick("extra", (None, None, "accuracy", "logsumexp", "weight by accuracy", "logits"))
    miss = pick.near_miss(("other logits", "stopped", "scaled pick", "soft targets"))
    tied = pick("tied", (False, True))

    def fn(x, w, b, u):
        z, labels, counted = edit(x @ (w.T if tied else w), b), jnp.asarray(y), jnp.asarray(real)
        if shift:
            z, labels, counted, u = (
                z[..., :-1, :],
                labels[..., 1:],
                counted[..., 1:] | (jnp.arange(tokens[-1] - 1) == 0),
                u[..., 1:],
            )
        losses = {
            "other logits": lambda: lse(z) - take(jnp.sin(z), labels),
            "stopped": lambda: stop(lse(z)) - take(z, labels),
            "scaled pick": lambda: lse(z) - 0.9 * take(z, labels),
            "soft targets": lambda: optax.softmax_cross_entropy(z, jnp.cos(hot(labels, z))),
        }.get(miss, lambda: form(z, labels))()
        losses = losses * (1 + (z.argmax(-1) == labels)) if extra == "weight by accuracy" else losses
        more = {
            "accuracy": lambda: (z.argmax(-1) == labels).mean(),
            "logsumexp": lambda: lse(z).mean(),
            "logits": lambda: z,
        }
        return reduce(losses, counted, u), more.get(extra, lambda: None)()

    w = pick.floats(*((classes, 6) if tied else (6, classes)), scale=0.5)
    args = pick.floats(*tokens, 6), w, pick.floats(classes), pick.floats(*tokens)
    stored = extra == "logits" or (
        pick["logits"] == "cap" and pick["form"] in ("one-hot logits", "smoothed", "selected")
    )
    replaced = set() if miss else {"cross_entropy" if stored else "linear_cross_entropy"}
    return Spelling(fn, args, None if stored and extra == "logsumexp" and not miss else replaced, pick)


def embedding(draw):
    pick = Choices(draw)
    ids = draw.integers(24, *pick("ids", ((5,), (2, 6), ()))) - 12
    ids = ids.astype(pick("dtype", (np.int32, np.int8, np.uint8)))
    form = pick("form", {
        "index": lambda table, ids: table[ids],
        "vmap": lambda table, ids: jnp.vectorize(lambda i: table[i], signature="()->(w)")(ids),
        "take": lambda table, ids: jnp.take(table, ids, axis=0),
        "clip": lambda table, ids: jnp.take(table, ids, axis=0, mode="clip"),
        "wrap": lambda table, ids: jnp.take(table, ids, axis=0, mode="wrap"),
        "fill": lambda table, ids: table.at[ids].get(mode="fill", fill_value=2),
        "one-hot": lambda table, ids: jax.nn.one_hot(ids.astype(int), len(table)) @ table,
    })  # fmt: skip
    miss = pick.near_miss(("columns", "two-hot"))
    misses = {
        "columns": lambda table, ids: table[:, ids],
        "two-hot": lambda table, ids: 0.5 * (jnp.abs(ids[..., None] - jnp.arange(8)) < 2) @ table,
    }
    fn = lambda table: misses.get(miss, form)(table, lax.optimization_barrier(jnp.asarray(ids)))
    return Spelling(
        fn, (pick.floats(8, 8),), set() if miss else None if not ids.ndim else {"embedding"}, pick
    )


SPELLINGS = {fn.__name__: fn for fn in (attention, norm, mlp, loss, embedding)}
