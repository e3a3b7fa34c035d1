"""Fine-tuning over all devices of all processes: rows are split between them, and so are the weights."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from .model import Llama
from .plain import PlainLlama
from .text import Batch


def fine_tune(
    model: Llama, batches: Iterable[Batch], *, learning_rate: float, dtype: Any, remat: bool = False
) -> Llama:
    """Keeps the weights in float32 and computes in `dtype`. Every process passes the same arguments."""
    # The kernels take either kind of axis. Under explicit ones, plain JAX would need annotations.
    kind = AxisType.Auto if isinstance(model, PlainLlama) else AxisType.Explicit
    mesh = jax.sharding.Mesh(jax.devices(), ("data",), axis_types=(kind,))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(learning_rate))
    whole, split = NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))
    place = lambda x, sharding: jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)
    gather = jax.sharding.reshard if kind == AxisType.Explicit else jax.lax.with_sharding_constraint

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(model: Llama, state: optax.OptState, batch: Batch) -> tuple[Llama, optax.OptState, jax.Array]:
        loss_of = lambda model: gather(model.astype(dtype), whole).loss(batch, remat)
        loss, gradients = jax.value_and_grad(loss_of)(model)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(model, updates), state, loss

    with jax.set_mesh(mesh):
        divisible = lambda x: x.ndim > 1 and len(x) % mesh.size == 0
        model = jax.tree.map(lambda x: place(x.astype(jnp.float32), split if divisible(x) else whole), model)
        state = optimizer.init(model)
        for number, batch in enumerate(batches, 1):
            model, state, loss = step(model, state, Batch(*(place(x, split) for x in batch)))
            print(f"step {number}: loss {float(loss):.4f}", flush=True)
        return jax.device_get(jax.jit(lambda model: model, out_shardings=whole)(model))
