"""Takes a real Llama in bfloat16 through the compiled kernels: on the GPU, or else in the PTX executor.

It prefills a prompt, decodes from the paged cache and takes one packed training step. Each result must be
within twice plain JAX's error in bfloat16, both measured against the same weights in float32.
"""

if __name__ == "__main__":
    import checkout

    checkout.make_importable()
    checkout.choose_platforms()

import argparse
import collections
import dataclasses
import functools
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import pallas_spec as ps
from harness import on_gpu
from llama import __main__ as example
from llama import generate, text
from llama.config import SHAPES
from llama.model import Llama, Sequences
from llama.plain import PlainLlama
from llama.quantize import FORMATS, quantized
from pallas_spec import kernels
from pallas_spec.device import local_gpu
from pallas_spec.tuning.formatting import one_line, table

FACTOR = 2
ROW_LENGTH = 128  # With fewer tokens, XLA would serve attention.
DOCUMENTS = [
    "A river carries water from the hills to the sea. On its way it wears down rock, moves sand and mud, and "
    "spreads them over the plain whenever it floods. Many of the oldest cities stand on such plains.",
    "To bake bread, mix flour, water, salt and yeast, knead the dough, and leave it in a warm place until it "
    "has doubled in size.",
    "The Moon goes round the Earth about once a month, and it always shows us the same side, because it "
    "turns on its axis in exactly the same time. It has no air and no weather, so footprints there can last "
    "for millions of years. Twelve people have walked there, the last of them in 1972.",
]
PROMPT = f"{' '.join(DOCUMENTS)} The capital of France is"
# Sequences are decoded from these starts of the prompt, some across the end of a page. One would not do: a
# token's logits share the error of a few large activations, in which either side may be lucky.
LENGTHS = np.int32([*range(2, ROW_LENGTH, 12), 63, 64, 65, 127, ROW_LENGTH])


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Root mean square errors, relative to the float32 result's root mean square."""

    name: str
    ours: float
    plain: float

    @classmethod
    def of(cls, name, ours, plain, exact):
        exact = np.asarray(exact, np.float64)
        size = np.linalg.norm(exact) or 1.0
        error = lambda x: float(np.linalg.norm(np.asarray(x, np.float64) - exact) / size)
        return cls(name, error(ours), error(plain))

    @property
    def ratio(self):
        return np.nan_to_num(self.ours and np.divide(self.ours, self.plain), nan=np.inf)

    @property
    def passed(self):
        return self.ratio <= FACTOR


def gradient_comparisons(ours, plain, exact):
    """One for each matrix, and one for the scales of all norms, in which each counts the same.

    One channel with massive activations holds most of a scale's error, so a single scale would compare two
    random numbers. Plain JAX, rounded another way, is up to 4.6 times as far off as itself in some layer.
    """
    each = [Comparison.of(f"gradient of {name}", ours[name], plain[name], exact[name]) for name in exact]
    scales = [x for x in each if x.name.endswith(".scale")]
    errors = np.sqrt(np.mean(np.square([(x.ours, x.plain) for x in scales]), axis=0))
    return [*(x for x in each if x not in scales), Comparison("gradient of the norms' scales", *errors)]


def parse(argv):
    parser = argparse.ArgumentParser("python3 run.py model", description=__doc__)
    add = parser.add_argument
    add("--model", default=next(iter(SHAPES)), help="a Hugging Face name or a folder (%(default)s)")
    add("--random", action="store_true", help="download nothing, and use seeded weights of the model's shape")
    add("--layers", type=example.at_least(1), help="keep only the first so many")
    add("--tokens", type=example.at_least(1), default=3, help="to decode (%(default)s)")
    add("--quantize", type=str.lower, choices=FORMATS, help="the format of the weights that serve")
    add("--float8-cache", action="store_true", help="keep keys and values in float8")
    add("--backend", type=str.lower, choices=("auto", "mosaic"), default="auto", help="(%(default)s)")
    return parser.parse_args(argv)


def with_layers(model, cls, count):
    """The model's first layers as a model of class `cls`, in bfloat16."""
    config = dataclasses.replace(model.config, num_hidden_layers=len(model.layers[:count]))
    weights = dict(nnx.to_flat_state(nnx.state(model)))
    cut = nnx.eval_shape(lambda: cls(config, nnx.Rngs(0)))
    for path, parameter in nnx.to_flat_state(nnx.state(cut)):
        parameter.set_value(jnp.asarray(weights[path].get_value(), jnp.bfloat16))
    return cut


def prefill(model, tokens, cache_dtype):
    table = np.arange(ROW_LENGTH // generate.PAGE_SIZE, dtype=np.int32)[None]
    sequences = Sequences(table, np.int32([ROW_LENGTH]), np.int32([0, ROW_LENGTH]))
    x, cache = model.read(generate.empty_cache(model, table.size, cache_dtype), tokens, sequences)
    return model.logits(x[LENGTHS - 1]), cache


def serve(model, prompt, count, cache_dtype, given=None, watch=lambda fn: fn):
    """The logits after each start of the prompt and after `count` more tokens, and those tokens.

    They are the greedy ones, unless they are `given`.
    """
    logits, cache = watch(jax.jit(functools.partial(prefill, cache_dtype=cache_dtype)))(
        model, np.int32(prompt)
    )
    each = -(-(ROW_LENGTH + count) // generate.PAGE_SIZE)
    table = np.arange(len(LENGTHS) * each, dtype=np.int32).reshape(-1, each)
    cache = jax.tree.map(lambda x: x.take(table.ravel() % each, 0, mode="clip"), cache)  # A copy for each.
    steps, tokens, step = [logits], [], watch(jax.jit(generate.next_logits, donate_argnums=1))
    for i in range(count):
        tokens.append(given[i] if given else np.int32(logits.argmax(-1)))
        logits, cache = step(model, cache, tokens[-1], Sequences(table, LENGTHS + i + 1))
        steps.append(logits)
    return jax.device_get(steps), tokens


class Ours(Llama):
    def cross_entropy(self, x, labels):
        """Also each token's loss: in a single number, plain JAX's errors may cancel by luck."""
        each = kernels.linear_cross_entropy(
            *jax.lax.stop_gradient((x, self.head())), labels, reduction="none"
        )
        return super().cross_entropy(x, labels), each


class Plain(PlainLlama):
    def cross_entropy(self, x, labels):
        each = optax.softmax_cross_entropy_with_integer_labels(self.logits(x), jnp.maximum(labels, 0))
        return super().cross_entropy(x, labels), jnp.where(labels == text.IGNORED, 0, each)


@jax.jit
def train(model, batch):
    (loss, each), gradients = jax.value_and_grad(lambda model: model.loss(batch), has_aux=True)(model)
    named = {".".join(map(str, path)): x[...] for path, x in nnx.to_flat_state(nnx.state(gradients))}
    return loss, each, named


def counting(served, fn):
    """`fn`, which adds its calls of each op to `served`, by backend."""

    def watched(*args):
        for call in ps.explain(fn, *args):
            served[call.backend][call.op] += call.count
        return fn(*args)

    return watched


@dataclasses.dataclass
class Findings:
    """`losses` are ours, plain JAX's and that in float32. `mean` is of our own loss for each token."""

    comparisons: list[Comparison]
    served: dict[str, collections.Counter]
    losses: list[float]
    mean: float

    @property
    def faults(self):
        found = [f"{x.name}: {x.ratio:.2f} times plain JAX's error" for x in self.comparisons if not x.passed]
        if not np.isclose(self.losses[0], self.mean, rtol=1e-5, atol=0):
            found.append(f"the loss is {self.losses[0]}, but the tokens' losses average {self.mean}")
        return found if self.served.keys() - {"xla", "composite"} else [*found, "no kernel served any call"]

    def __str__(self):
        """Of the layers' gradients, it lists the worst of each kind."""
        worst = {re.sub(r"\.\d+\.", "", x.name): x for x in sorted(self.comparisons, key=lambda x: x.ratio)}
        rows = [
            (x.name, f"{x.ours:.2%}", f"{x.plain:.2%}", f"{x.ratio:.2f}")
            for x in self.comparisons
            if x in worst.values()
        ]
        calls = lambda ops: ", ".join(f"{count} {op}" for op, count in ops.items())
        return "\n".join(
            [
                *(f"Calls on {backend}: {calls(ops)}" for backend, ops in self.served.items()),
                "The loss is {:.5f}, against {:.5f} in plain JAX and {:.5f} in float32.".format(*self.losses),
                table(("Error of", "Kernels", "Plain JAX", "Ratio"), rows),
                *(f"FAILED: {fault}" for fault in self.faults),
            ]
        )


def compare(args):
    whole, tokenizer, _ = example.open_model(args.model, random=args.random)
    ours, plain = (with_layers(whole, cls, args.layers) for cls in (Ours, Plain))
    prompt = np.resize(tokenizer.encode(PROMPT).ids[-ROW_LENGTH:], ROW_LENGTH)
    documents = [tokenizer.encode(document).ids[:60] for document in DOCUMENTS]
    batch = jax.tree.map(lambda x: x[:1], text.pack(documents, ROW_LENGTH))
    where = jax.devices()[0].device_kind if local_gpu() else "the PTX executor, compiled for an H100"
    print(
        f"{len(ours.layers)} of {len(whole.layers)} layers of {one_line(args.model)}, on {where}", flush=True
    )

    narrow = lambda model: quantized(model, args.quantize) if args.quantize else model
    cache_dtype, serving = FORMATS["float8"] if args.float8_cache else None, [narrow(ours), narrow(plain)]
    served = collections.defaultdict(collections.Counter)
    watch = functools.partial(counting, served)
    with ps.assume_device(local_gpu() or "h100"), ps.backend(args.backend), on_gpu():
        logits, tokens = serve(serving[0], prompt, args.tokens, cache_dtype, watch=watch)
        continuation = tokenizer.decode([int(step[-1]) for step in tokens])
        print(f"{PROMPT[-24:]!r} goes on with {continuation!r}. Training.", flush=True)
        results = [(logits, *jax.device_get(watch(train)(ours, batch)))]
    for dtype, precision in ((jnp.bfloat16, None), (jnp.float32, "highest")):
        with jax.default_matmul_precision(precision):
            logits, _ = serve(serving[1].astype(dtype), prompt, args.tokens, cache_dtype, tokens)
            results.append((logits, *jax.device_get(train(plain.astype(dtype), batch))))

    logits, losses, by_token, gradients = zip(*results)
    steps = ["the prefill", *(f"decoding step {i + 1}" for i in range(args.tokens))]
    comparisons = [
        *(Comparison.of(f"logits of {name}", *each) for name, *each in zip(steps, *logits)),
        Comparison.of("loss of each token", *by_token),
        *gradient_comparisons(*gradients),
    ]
    mean = by_token[0][batch.labels != text.IGNORED].mean(dtype=np.float64)
    return Findings(comparisons, dict(served), [*map(float, losses)], mean)


def main(argv=None):
    try:
        findings = compare(parse(argv))
    except example.USER_ERRORS as error:
        sys.exit(f"error: {error}")
    print(findings)
    return 1 if findings.faults else 0


if __name__ == "__main__":
    checkout.collect_garbage_less_often()
    sys.exit(main())
