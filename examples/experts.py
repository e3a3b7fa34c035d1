"""A mixture-of-experts layer that drops no token, from gather, ragged_dot and scatter."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

import pallas_spec as ps
from pallas_spec import kernels

TOKENS, WIDTH, HIDDEN, EXPERTS, CHOSEN = 512, 128, 256, 8, 2


def route(x: Array, router: Array) -> tuple[Array, Array]:
    """Each token's experts [tokens, CHOSEN], and their shares of its output."""
    logits, experts = jax.lax.top_k(jnp.dot(x, router, preferred_element_type=jnp.float32), CHOSEN)
    return experts, jax.nn.softmax(logits)


def experts_layer(weights: dict[str, Array], x: Array) -> Array:
    """x plus the mixture of its experts' gated MLPs. x is [tokens, width]."""
    experts, shares = route(x, weights["router"])
    order = jnp.argsort(experts.ravel())  # One lane for each choice, grouped by expert.
    sizes = jnp.bincount(experts.ravel(), length=EXPERTS)
    lanes = ps.ScatterDesc(x, order // CHOSEN, chunk_size=WIDTH, stride=WIDTH)

    rows = kernels.gather(lanes)
    gate, up = jnp.split(kernels.ragged_dot(rows, weights["gate_up"], sizes).astype(jnp.float32), 2, axis=1)
    hidden = jax.nn.silu(gate) * up * shares.ravel()[order, None]
    outputs = kernels.ragged_dot(hidden.astype(x.dtype), weights["down"], sizes)
    return kernels.scatter(lanes, outputs, mode="add")


def dense_layer(weights: dict[str, Array], x: Array) -> Array:
    """The same in plain JAX, where every expert sees every token."""
    experts, shares = route(x, weights["router"])
    mixture = (jax.nn.one_hot(experts, EXPERTS) * shares[..., None]).sum(1)
    gate, up = jnp.split(jnp.einsum("tw,ewh->teh", x, weights["gate_up"]), 2, axis=2)
    return x + jnp.einsum("teh,ehw->tw", jax.nn.silu(gate) * up * mixture[..., None], weights["down"])


def main() -> None:
    shapes = {
        "router": (WIDTH, EXPERTS),
        "gate_up": (EXPERTS, WIDTH, 2 * HIDDEN),
        "down": (EXPERTS, HIDDEN, WIDTH),
    }
    normal = lambda seed, shape: jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)
    weights = {name: normal(i, shape) * shape[-2] ** -0.5 for i, (name, shape) in enumerate(shapes.items())}
    x = normal(len(shapes), (TOKENS, WIDTH))

    def step(layer: Callable[..., Array], weights: dict[str, Array], x: Array) -> dict[str, Array]:
        out, pullback = jax.vjp(layer, weights, x)
        d_weights, d_x = pullback(out)
        return {"output": out, "d x": d_x, **{f"d {name}": d for name, d in d_weights.items()}}

    print(f"{EXPERTS} experts, {CHOSEN} for each of {TOKENS} tokens, on {jax.devices()[0].device_kind}")
    print(ps.explain(step, experts_layer, weights, x))
    got = jax.jit(step, static_argnums=0)(experts_layer, weights, x)
    want = jax.jit(step, static_argnums=0)(dense_layer, *jax.tree.map(jnp.float32, (weights, x)))
    for name in want:
        error = jnp.linalg.norm(got[name] - want[name]) / jnp.linalg.norm(want[name])
        print(f"{name:10} differs from the dense float32 layer by {error:.2%}")


if __name__ == "__main__":
    main()
