"""A paged KV cache for tests, and attention to it by the definition."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

GARBAGE = (-1, 2**31 - 1, -(2**31), 10**6)


def normal(seed, shape, dtype=jnp.bfloat16):
    """From NumPy, as JAX's generator is compiled anew for each shape."""
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


@dataclasses.dataclass
class Cache:
    """Random sequences, and the same in shuffled pages where every unused slot and entry is garbage."""

    lengths: tuple[int, ...]
    page: int = 16
    heads: int = 1
    size: int = 64
    dtype: type = jnp.float16

    def __post_init__(self):
        batch, max_pages = len(self.lengths), max(self.lengths) // self.page + 2
        shape = (batch, max_pages * self.page, self.heads, self.size)
        self.k, self.v = normal(0, (2, *shape), self.dtype)
        self.order = np.random.default_rng(0).permutation(batch * max_pages).reshape(batch, max_pages)
        used = np.arange(max_pages) * self.page < np.array(self.lengths)[:, None]
        self.table = np.where(used, self.order, np.resize(GARBAGE, used.shape)).astype(np.int32)

    def paged(self, x):
        live = np.arange(x.shape[1]) < np.array(self.lengths)[:, None]
        x = np.where(live[..., None, None], x, np.nan).astype(x.dtype)
        return x.reshape(-1, self.page, *x.shape[2:])[np.argsort(self.order.ravel())]

    @property
    def operands(self):
        return self.paged(self.k), self.paged(self.v), self.table, np.array(self.lengths, np.int32)

    def query(self, queries, heads):
        return normal(3, (len(self.lengths), queries, heads, self.size), self.dtype)

    def dense(self, q, *, query_lengths=None, local_window_size=None, scale=None, soft_cap=None, sinks=None):
        """The definition, written out apart from the library's own. Returns the output and the logsumexp."""
        wide = jnp.promote_types(q.dtype, jnp.float32)
        k, v = (
            jnp.repeat(jnp.asarray(x, q.dtype), q.shape[2] // self.heads, axis=2) for x in (self.k, self.v)
        )
        i, j = np.ogrid[: q.shape[1], : k.shape[1]]
        count = np.reshape(q.shape[1] if query_lengths is None else query_lengths, (-1, 1, 1, 1))
        back = np.reshape(self.lengths, (-1, 1, 1, 1)) - count + i - j
        visible = (i < count) & (back >= 0) & (back <= (local_window_size or 2**30))
        logits = jnp.einsum("btnh,bsnh->bnts", q, k, preferred_element_type=wide) * (scale or self.size**-0.5)
        logits = jnp.where(visible, soft_cap * jnp.tanh(logits / soft_cap) if soft_cap else logits, -jnp.inf)
        lse = jax.nn.logsumexp(logits, axis=3)
        lse = lse if sinks is None else jnp.logaddexp(lse, jnp.asarray(sinks, wide)[:, None])
        weights = jnp.where(visible, jnp.exp(logits - lse[..., None]), 0).astype(q.dtype)
        out = jnp.einsum("bnts,bsnh->btnh", weights, v, preferred_element_type=wide)
        return out.astype(q.dtype), lse.swapaxes(1, 2)
