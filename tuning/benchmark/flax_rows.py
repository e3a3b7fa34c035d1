"""Our NNX layers beside Flax's own, forward and backward, under the name of the op that each stands on."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from pallas_spec.kernels import layers
from pallas_spec.workload import Workload, normal

BATCH, LENGTH, WIDTH, HIDDEN, HEADS, VOCABULARY = 4, 2048, 2048, 8192, 16, 128256

type Make = Callable[..., nnx.Module]


def _built(make: Make) -> nnx.Module:
    return make(param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))


def _applied(make: Make, options: dict[str, Any], parameters: Any, x: jax.Array) -> jax.Array:
    graph, state = nnx.split(nnx.eval_shape(lambda: _built(make)))
    nnx.replace_by_pure_dict(state, parameters)
    module: Any = nnx.merge(graph, state)
    return module(x, **options)


def _layer(name: str, ours: Make, peers: dict[str, Make], ids: bool = False, **options: Any) -> Workload:
    def args() -> tuple[Any, ...]:
        tokens = jax.random.randint(jax.random.key(0), (BATCH, LENGTH), 0, VOCABULARY)
        return nnx.to_pure_dict(nnx.state(_built(ours))), tokens if ids else normal(1, (BATCH, LENGTH, WIDTH))

    return Workload(
        name=f"{name} {BATCH}x{LENGTH}x{WIDTH}",
        fn=functools.partial(_applied, ours, options),
        args=args,
        grad=(0,) if ids else (0, 1),
        peers={peer: functools.partial(_applied, make, options) for peer, make in peers.items()},
    )


def _twins(name: str, *sizes: int, ids: bool = False) -> Workload:
    ours, theirs = (functools.partial(getattr(library, name), *sizes) for library in (layers, nnx))
    return _layer(name, ours, {"flax": theirs}, ids)


class _PlainMLP(layers.GatedMLP):
    def __call__(self, x: jax.Array, **_: Any) -> jax.Array:
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))


def _cudnn(query: jax.Array, key: jax.Array, value: jax.Array, **_: Any) -> jax.Array:
    return jax.nn.dot_product_attention(query, key, value, is_causal=True, implementation="cudnn")


_linear = functools.partial(nnx.Linear, WIDTH, HIDDEN)
_attention = functools.partial(nnx.MultiHeadAttention, HEADS, WIDTH, decode=False, use_bias=False)

WORKLOADS = {
    "matmul": _layer("Linear", functools.partial(_linear, dot_general=layers.dot_general), {"flax": _linear}),
    "gated_mlp": _layer(
        "GatedMLP",
        functools.partial(layers.GatedMLP, WIDTH, HIDDEN),
        {"flax": functools.partial(_PlainMLP, WIDTH, HIDDEN)},
    ),
    "attention": _layer(
        "MultiHeadAttention",
        functools.partial(_attention, attention_fn=layers.attention_fn),
        {"flax": _attention, "cudnn": functools.partial(_attention, attention_fn=_cudnn)},
        is_causal=True,
    ),
    "rms_norm": _twins("RMSNorm", WIDTH),
    "layer_norm": _twins("LayerNorm", WIDTH),
    "embedding": _twins("Embed", VOCABULARY, WIDTH, ids=True),
}
