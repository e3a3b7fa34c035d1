"""A mixture-of-experts layer that drops no token, with its experts spread over all devices."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

import pallas_spec as ps
from pallas_spec.kernels import layers

TOKENS, WIDTH, HIDDEN, EXPERTS_PER_DEVICE, CHOSEN = 512, 128, 256, 8, 2


def dense(layer: layers.MoE, x: Array) -> tuple[Array, Array]:
    """The same layer in plain JAX and float32, where every expert sees every token."""
    p = jax.tree.map(jnp.float32, nnx.to_pure_dict(nnx.state(layer)))
    probabilities = jax.nn.softmax(jnp.matmul(x, p["router"], precision="highest"))
    chosen = jax.nn.one_hot(jax.lax.top_k(probabilities, CHOSEN)[1], layer.num_experts).sum(1)
    shares = chosen * probabilities / (chosen * probabilities).sum(1, keepdims=True)
    gate, up = (jnp.einsum("tw,ewh->teh", x, p[name]) for name in ("w_gate", "w_up"))
    y = jnp.einsum("teh,ehw->tw", jax.nn.silu(gate) * up * shares[..., None], p["w_down"])
    return y, layer.num_experts * (chosen.mean(0) / CHOSEN * probabilities.mean(0)).sum()


def step(call: Callable[..., tuple[Array, Array]], layer: layers.MoE, x: Array) -> dict[str, Array]:
    """Returns the layer's results, and the gradients of a loss that includes the balance loss."""

    def loss(layer: layers.MoE, x: Array) -> tuple[Array, dict[str, Array]]:
        y, balance = call(layer, x)
        return jnp.square(y.astype(jnp.float32)).mean() + 0.01 * balance, {"output": y, "balance": balance}

    (d_layer, d_x), results = jax.grad(loss, (0, 1), has_aux=True)(layer, x)
    return {**results, "d x": d_x, **{f"d {name}": d[...] for name, d in nnx.state(d_layer).items()}}


def main() -> None:
    count = EXPERTS_PER_DEVICE * jax.device_count()
    print(f"{count} experts, {CHOSEN} for each of {TOKENS} tokens")
    print(f"Devices: {jax.device_count()} x {jax.devices()[0].device_kind}")
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("experts",), (jax.sharding.AxisType.Auto,))):
        placement = {"out_sharding": ("experts", None, None)}
        layer = layers.MoE(
            WIDTH,
            HIDDEN,
            count,
            CHOSEN,
            param_dtype=jnp.bfloat16,
            kernel_metadata=placement,
            rngs=nnx.Rngs(0),
        )
        x = jax.device_put(
            jax.random.normal(jax.random.key(1), (TOKENS, WIDTH), jnp.bfloat16), jax.P("experts")
        )
        print(ps.explain(lambda layer, x: step(layers.MoE.__call__, layer, x), layer, x))
        got, want = (jax.jit(step, static_argnums=0)(call, layer, x) for call in (layers.MoE.__call__, dense))
        for name in want:
            error = jnp.linalg.norm(jnp.float32(got[name]) - want[name]) / jnp.linalg.norm(
                jnp.float32(want[name])
            )
            print(f"{name:10} differs from the dense float32 layer by {error:.2%}")


if __name__ == "__main__":
    main()
