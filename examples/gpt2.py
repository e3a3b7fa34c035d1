"""GPT-2 in plain JAX, run as it is and through `kernels.accelerate`. The model calls none of our ops.

python examples/gpt2.py
pallas-tune --target=examples/gpt2.py:training
"""

import argparse
import dataclasses
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

import pallas_spec as ps
from llama import checkpoint
from pallas_spec import kernels
from pallas_spec.workload import normal

type Weights = dict[str, Any]  # By their names in Hugging Face's files.


@dataclasses.dataclass(frozen=True)
class GPT2:
    """The fields are those of config.json, and the defaults are the model with 124M parameters."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    layer_norm_epsilon: float = 1e-5

    def norm(self, w: Weights, name: str, x: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        y = (y - y.mean(-1, keepdims=True)) / jnp.sqrt(y.var(-1, keepdims=True) + self.layer_norm_epsilon)
        return (y * w[f"{name}.weight"] + w[f"{name}.bias"]).astype(x.dtype)

    def attention(self, qkv: jax.Array) -> jax.Array:
        rows, length, _ = qkv.shape
        q, k, v = (x.reshape(rows, length, self.n_head, -1).swapaxes(1, 2) for x in jnp.split(qkv, 3, -1))
        scores = q @ k.swapaxes(2, 3) / math.sqrt(q.shape[-1])
        scores = jnp.where(jnp.tril(jnp.ones((length, length), bool)), scores, -jnp.inf)
        probabilities = jax.nn.softmax(scores.astype(jnp.float32)).astype(v.dtype)
        return (probabilities @ v).swapaxes(1, 2).reshape(rows, length, -1)

    def logits(self, w: Weights, tokens: jax.Array) -> jax.Array:
        linear = lambda name, x: x @ w[f"{name}.weight"] + w[f"{name}.bias"]
        x = w["wte.weight"][tokens] + w["wpe.weight"][: tokens.shape[1]]
        for i in range(self.n_layer):
            qkv = linear(f"h.{i}.attn.c_attn", self.norm(w, f"h.{i}.ln_1", x))
            x = x + linear(f"h.{i}.attn.c_proj", self.attention(qkv))
            hidden = jax.nn.gelu(linear(f"h.{i}.mlp.c_fc", self.norm(w, f"h.{i}.ln_2", x)))
            x = x + linear(f"h.{i}.mlp.c_proj", hidden)
        return self.norm(w, "ln_f", x) @ w["wte.weight"].T

    def loss(self, w: Weights, tokens: jax.Array) -> jax.Array:
        log_probs = jax.nn.log_softmax(self.logits(w, tokens[:, :-1]).astype(jnp.float32))
        return -jnp.take_along_axis(log_probs, tokens[:, 1:, None], -1).mean()

    def shapes(self) -> dict[str, tuple[int, ...]]:
        d = self.n_embd
        block = {"ln_1": (d,), "attn.c_attn": (d, 3 * d), "attn.c_proj": (d, d)}
        block |= {"ln_2": (d,), "mlp.c_fc": (d, 4 * d), "mlp.c_proj": (4 * d, d)}
        layers = {f"h.{i}.{name}": shape for i in range(self.n_layer) for name, shape in block.items()}
        shapes: dict[str, tuple[int, ...]] = {
            "wte.weight": (self.vocab_size, d),
            "wpe.weight": (self.n_positions, d),
        }
        for name, shape in (layers | {"ln_f": (d,)}).items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
        return shapes


def load(folder: Path) -> tuple[GPT2, Weights]:
    config = json.loads((folder / "config.json").read_bytes())
    if config.get("model_type") != "gpt2":
        raise ValueError(
            f"This example needs model_type='gpt2', but {folder} has {config.get('model_type')!r}."
        )
    model = GPT2(**{x.name: config[x.name] for x in dataclasses.fields(GPT2)})
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors = {name.removeprefix("transformer."): x for name, x in tensors.items()}
    return model, {name: jnp.asarray(tensors[name], jnp.float32) for name in model.shapes()}


def generate(logits: Callable[..., jax.Array], w: Weights, prompt: Sequence[int], count: int) -> list[int]:
    """Greedy, and with no cache: each step reads the whole padded row, so there is one program."""
    best = jax.jit(lambda w, tokens, last: logits(w, tokens[None])[0, last].argmax())
    tokens = np.array([*prompt, *[0] * count], np.int32)
    for i in range(len(prompt), len(tokens)):
        tokens[i] = best(w, tokens, i - 1)
    return tokens.tolist()


def training(model: GPT2 = GPT2(), rows: int = 8) -> ps.Workload:
    """The loss and its gradients in bfloat16, on random weights and Zipf-distributed tokens."""
    tokens = (np.random.default_rng(0).zipf(1.2, (rows, model.n_positions + 1)) - 1) % model.vocab_size
    draw = lambda i, name, shape: normal(i, shape, scale=0.02) + ("ln_" in name and "weight" in name)
    weights = lambda: {name: draw(i, name, shape) for i, (name, shape) in enumerate(model.shapes().items())}
    return ps.Workload(
        name=f"GPT-2 training, {rows} x {model.n_positions}",
        fn=jax.value_and_grad(kernels.accelerate(model.loss)),
        args=lambda: (weights(), jnp.asarray(tokens, jnp.int32)),
        peers={"plain": jax.value_and_grad(model.loss)},
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Runs GPT-2 with and without kernels.accelerate.")
    parser.add_argument("--model", default="openai-community/gpt2", help="a Hugging Face name or a folder")
    parser.add_argument("--prompt", default="The fastest way to train a language model is")
    parser.add_argument("--tokens", type=int, default=16, help="how many to generate")
    parser.add_argument("--rows", type=int, default=8, help="the batch size of the training step")
    options = parser.parse_args(argv)
    try:
        folder = checkpoint.find(options.model)
        (model, weights), tokenizer = load(folder), checkpoint.tokenizer(folder)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot load {options.model}: {error}") from None
    prompt = tokenizer.encode(options.prompt).ids
    if not 0 < len(prompt) <= len(prompt) + options.tokens <= model.n_positions:
        parser.error(
            f"The prompt needs at least one token, and at most {model.n_positions} with --tokens, "
            f"but they are {len(prompt)} and {options.tokens}."
        )

    with jax.default_matmul_precision("highest"):  # TF32's rounding could decide a close call.
        plain = generate(model.logits, weights, prompt, options.tokens)
        accelerated = generate(kernels.accelerate(model.logits), weights, prompt, options.tokens)
    print(f"plain:       {tokenizer.decode(plain)!r}\naccelerated: {tokenizer.decode(accelerated)!r}")
    print("The text is the same." if plain == accelerated else "The text DIFFERS.")

    step = training(model, options.rows)
    shapes, ours = jax.eval_shape(step.args), jax.jit(step.fn)
    print(f"\n{step.name}, in bfloat16 on {jax.devices()[0].device_kind}")
    for name, fn in (("plain:", jax.jit(step.peers["plain"])), ("accelerated:", ours)):
        memory: Any = fn.lower(*shapes).compile().memory_analysis()
        print(f"{name:12} {memory.temp_size_in_bytes / 1e6:,.1f} MB of temporary memory")
    print("", *ps.explain(ours, *shapes).sites, sep="\n")


if __name__ == "__main__":
    main()
