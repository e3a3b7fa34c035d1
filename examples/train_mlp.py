"""Trains a small Flax model inside jax.jit. One argument puts its matmuls on the kernels."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import pallas_spec as ps
from pallas_spec.kernels import layers

BATCH, FEATURES, HIDDEN, CLASSES, STEPS = 512, 64, 256, 8, 200
OPTIMIZER = optax.adam(3e-3)


class MLP(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(
            FEATURES, HIDDEN, dtype=jnp.bfloat16, dot_general=layers.dot_general, rngs=rngs
        )
        self.out = nnx.Linear(HIDDEN, CLASSES, dtype=jnp.bfloat16, dot_general=layers.dot_general, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.out(nnx.gelu(self.hidden(x))).astype(jnp.float32)


def examples(seed: int | jax.Array) -> tuple[jax.Array, jax.Array]:
    """Random points, each labelled with the largest of its first few coordinates."""
    x = jax.random.normal(jax.random.key(seed), (BATCH, FEATURES))
    return x, x[:, :CLASSES].argmax(1)


@jax.jit
def train_step(model: MLP, state: optax.OptState, step: jax.Array) -> tuple[MLP, optax.OptState, jax.Array]:
    x, labels = examples(step)
    loss_of = lambda model: optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()
    loss, gradients = jax.value_and_grad(loss_of)(model)
    updates, state = OPTIMIZER.update(gradients, state)
    return optax.apply_updates(model, updates), state, loss


@jax.jit
def accuracy(model: MLP) -> jax.Array:
    x, labels = examples(STEPS)
    return (model(x).argmax(1) == labels).mean()


def main() -> None:
    device = jax.devices()[0]
    print(f"Training on the {device.platform.upper()}: {device.device_kind}")
    model = MLP(nnx.Rngs(0))
    state = OPTIMIZER.init(model)
    print(ps.explain(train_step, model, state, 0))
    for step in range(STEPS):
        model, state, loss = train_step(model, state, step)
        if step % 50 == 0:
            print(f"step {step:3}: loss {loss:.3f}")
    print(f"accuracy on new examples: {accuracy(model):.1%}")


if __name__ == "__main__":
    main()
