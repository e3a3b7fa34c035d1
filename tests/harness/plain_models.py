"""Parts of a transformer in plain JAX, for `accelerate` to find."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax

import pallas_spec as ps
from harness.arrays import random_like, shaped
from harness.attention_calls import with_gradients
from pallas_spec import kernels

IDS = np.random.default_rng(0).integers(128, size=(4, 17), dtype=np.int32)
LM_SITES = {"embedding": 1, "rms_norm": 3, "attention": 1, "gated_mlp": 1, "linear_cross_entropy": 1}


def rms(x):
    y = x.astype(jnp.float32)
    return (y * jax.lax.rsqrt((y * y).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


def attend(q, k, v, mask, add=False, edit=lambda weights: weights):
    scores = jnp.einsum("btnh,bsnh->bnts", q, k, preferred_element_type=jnp.float32) / q.shape[-1] ** 0.5
    fill = jnp.finfo(jnp.float32).min
    scores = scores + jnp.where(mask, 0, fill) if add else jnp.where(mask, scores, fill)
    return jnp.einsum("bnts,bsnh->btnh", edit(jax.nn.softmax(scores)).astype(v.dtype), v)


def lm_shapes(width=64, vocabulary=128, dtype=jnp.float32):
    shapes = {"table": (vocabulary, width), "qkv": (width, 3 * width), "out": (width, width)}
    shapes |= {"fused": (width, 4 * width), "down": (2 * width, width)}
    return {name: shaped(*x, dtype=dtype) for name, x in shapes.items()}


def lm_weights(**sizes):
    return random_like(lm_shapes(**sizes), 0.1)


def lm_loss(w, ids, rows=None, **how):
    """One layer. Id 0 is padding."""
    x = w["table"].at[ids[:, :-1]].get(out_sharding=rows)
    q, k, v = (y.reshape(*x.shape[:2], -1, 64) for y in jnp.split(rms(x) @ w["qkv"], 3, -1))
    mask = jnp.tri(x.shape[1], dtype=bool) & (ids[:, None, None, :-1] != 0)
    x = x + attend(q, k, v, mask, **how).reshape(x.shape) @ w["out"]
    gate, up = jnp.split(rms(x) @ w["fused"], 2, -1)
    x = x + (jax.nn.silu(gate) * up) @ w["down"]
    logits = (rms(x) @ w["table"].T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()


def training():
    """A target for the commands."""
    step = jax.grad(kernels.accelerate(lm_loss))
    return ps.Workload(
        name="lm", fn=step, args=lambda: (lm_weights(), IDS), peers={"plain": jax.grad(lm_loss)}
    )


def gradients(fn):
    """Gives the results of `fn`, and its gradients for a cotangent that is nowhere constant."""
    cotangent = lambda x: jnp.cos(jnp.arange(x.size, dtype=jnp.float32)).reshape(x.shape)
    return lambda *args: with_gradients(fn, len(args), cotangent)(*args)


def kinds(sites):
    """How often each op replaces a site."""
    return collections.Counter(site.kind for site in sites if site.replaced for _ in range(site.count))
