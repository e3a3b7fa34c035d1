"""Fine-tunes a Llama on a text file, if one is given, and then continues prompts."""

import argparse
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
from flax import nnx
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from safetensors import SafetensorError

from . import checkpoint
from .config import SHAPES
from .evaluate import mean_loss
from .generate import generate
from .model import Llama
from .plain import PlainLlama, implementation
from .quantize import FORMATS, quantized
from .text import batches, pack, read_documents
from .train import fine_tune

USER_ERRORS = (OSError, ValueError, SafetensorError)  # These get a message, and no traceback.


def at_least(low: Any, below: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not low <= (value := type(low)(text)) < below:
            raise argparse.ArgumentTypeError(f"must be {low} or more, and below {below}, but got {text}")
        return value

    return number


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m examples.llama", description=__doc__)
    add = parser.add_argument
    add("--model", default=next(iter(SHAPES)), help="a Hugging Face name or a folder (%(default)s)")
    add("--random", action="store_true", help="download nothing, and use random weights of the model's shape")
    add("--plain", action="store_true", help="plain JAX with cuDNN in place of the kernels")
    add("--dtype", choices=("bfloat16", "float32"), help="by default bfloat16 on a GPU and float32 on a CPU")
    add("--seed", type=at_least(0, 2**32), default=0)
    add = parser.add_argument_group("generation").add_argument
    add("--prompt", action="append", help="repeat it for a queue")
    add("--tokens", type=at_least(0), default=32, help="the most to generate (%(default)s)")
    add("--temperature", type=at_least(0.0), default=0.0, help="0, the default, is greedy")
    add("--batch", type=at_least(1), default=8, help="the most prompts that are served at once (%(default)s)")
    add("--chunk", type=at_least(1), default=256, help="tokens in a step that reads prompts (%(default)s)")
    add(
        "--quantize", type=str.lower, choices=FORMATS, help="the format of the weights, after any fine-tuning"
    )
    add("--float8-cache", action="store_true", help="keep keys and values in float8")
    add("--evaluate", type=Path, help="a UTF-8 file whose loss is printed, in rows of --length")
    add = parser.add_argument_group("fine-tuning").add_argument
    add("--text", type=Path, help="a UTF-8 file with a blank line between documents")
    add("--steps", type=at_least(1), default=20, help="(%(default)s)")
    add("--rows", type=at_least(1), default=2, help="for each device in each step (%(default)s)")
    add("--length", type=at_least(1), default=512, help="tokens in a row (%(default)s)")
    add("--learning-rate", type=at_least(0.0), default=1e-4, help="(%(default)s)")
    add("--remat", action="store_true", help="compute each block again in the backward pass, to save memory")
    add("--save", type=Path, help="a new or empty folder for the fine-tuned model")
    add = parser.add_argument_group("several processes").add_argument
    add("--coordinator", help="HOST:PORT of process 0")
    add("--processes", type=at_least(1))
    add("--process", type=at_least(0), help="this one's number")
    return parser.parse_args(argv)


class Bytes:
    """Stands in for the tokenizer beside random weights."""

    def encode(self, text: str) -> Any:
        return argparse.Namespace(ids=list(text.encode()))

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(map(str, ids))


def open_model(
    name: str, cls: type[Llama] = Llama, random: bool = False, seed: int = 0
) -> tuple[Llama, Any, Path | None]:
    """The model, its tokenizer and its folder, which random weights lack."""
    why = "--random was given"
    if not random:
        try:
            folder = checkpoint.find(name)
        except (LocalEntryNotFoundError, HfHubHTTPError):
            why = f"{name} is no folder, is not in the cache and cannot be downloaded"
        else:
            return checkpoint.load(folder, cls), checkpoint.tokenizer(folder), folder
    if name not in SHAPES:
        raise ValueError(f"{why}. Random weights come in the shapes of {' and '.join(SHAPES)}.")
    print(f"RANDOM WEIGHTS, because {why}. Text is read as bytes, and the output is meaningless token ids.")
    return cls(SHAPES[name], nnx.Rngs(seed)), Bytes(), None


def run(args: argparse.Namespace) -> None:
    if args.coordinator or args.processes or args.process:
        jax.distributed.initialize(
            args.coordinator, args.processes, args.process, cluster_detection_method="deactivate"
        )
    first = jax.process_index() == 0
    documents, held_out = (read_documents(x.expanduser()) if x else [] for x in (args.text, args.evaluate))
    if args.save and first:  # Checked now, not after hours of training.
        if not documents or any(args.save.expanduser().glob("*")):
            raise ValueError(f"--save needs --text, and a new or empty folder, but got {args.save}.")
        args.save.expanduser().mkdir(parents=True, exist_ok=True)
    model, tokenizer, folder = open_model(
        args.model, PlainLlama if args.plain else Llama, args.random, args.seed
    )
    if args.save and not folder:
        raise ValueError("Random weights are not worth saving. Leave out --save.")
    texts = args.prompt or ["The capital of France is"]
    prompts = [tokenizer.encode(text).ids for text in texts]
    if not all(prompts):
        raise ValueError("A prompt needs at least one token, but one is empty.")
    dtype = jax.numpy.dtype(args.dtype or ("bfloat16" if jax.default_backend() == "gpu" else "float32"))
    way = f"plain JAX with {implementation(dtype)} attention" if args.plain else "pallas_spec"
    print(f"{way} in {dtype} on {jax.device_count()} x {jax.devices()[0].device_kind}")

    if documents:
        ending = list(model.config.eos_token_ids[:1])
        packed = pack([tokenizer.encode(document).ids + ending for document in documents], args.length)
        print(f"{len(documents)} documents in {len(packed.tokens)} rows of {args.length} tokens")
        steps = itertools.islice(batches(packed, args.rows * jax.device_count(), args.seed), args.steps)
        model = fine_tune(model, steps, learning_rate=args.learning_rate, dtype=dtype, remat=args.remat)
    if args.save and folder and first:
        checkpoint.save(model, args.save.expanduser(), folder)
    if first and (args.tokens or held_out):
        model = jax.device_put(model.astype(dtype))
        model = quantized(model, args.quantize) if args.quantize else model
        cache_dtype = FORMATS["float8"] if args.float8_cache else dtype
        if held_out:
            tokens = tokenizer.encode("\n\n".join(held_out)).ids
            print(f"loss {mean_loss(model, tokens, args.length, cache_dtype):.4f} over {len(tokens)} tokens")
        if args.tokens:
            options = {name: vars(args)[name] for name in ("temperature", "seed", "batch", "chunk")}
            for text, tokens in zip(
                texts, generate(model, prompts, args.tokens, cache_dtype=cache_dtype, **options)
            ):
                print(f"{text!r} -> {tokenizer.decode(tokens)!r}")


def main(argv: Sequence[str] | None = None) -> None:
    try:
        run(parse(argv))
    except USER_ERRORS as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
