"""Serves a stream of prompts of varying length, with plain jit and with `specialize`."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_spec as ps

VOCABULARY, WIDTH = 1000, 64


def encode(weights: dict[str, jax.Array], tokens: jax.Array, tokens_length: Any = None) -> jax.Array:
    """The mean of a small network's outputs over the real tokens."""
    length = len(tokens) if tokens_length is None else tokens_length
    hidden = jax.nn.gelu(weights["table"][tokens] @ weights["dense"])
    return jnp.where(jnp.arange(len(tokens))[:, None] < length, hidden, 0).sum(0) / length


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=300)
    rng = np.random.default_rng(0)
    shapes = {"table": (VOCABULARY, WIDTH), "dense": (WIDTH, WIDTH)}
    weights = jax.device_put({name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()})
    lengths = rng.integers(1, 4097, parser.parse_args().requests)
    prompts = [rng.integers(VOCABULARY, size=n, dtype=np.int32) for n in lengths]

    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))

    def serve(name: str, fn: Callable[..., jax.Array]) -> tuple[np.ndarray, float]:
        events.clear()
        start = time.perf_counter()
        answers = np.stack([np.asarray(fn(weights, prompt)) for prompt in prompts])
        seconds = time.perf_counter() - start
        compilations = sum(event.endswith("backend_compile_duration") for event in events)
        print(f"{name:14}{compilations:5} compilations {seconds:8.2f} s")
        return answers, seconds

    print(f"{len(prompts)} requests on {jax.devices()[0].device_kind}")
    bucketed = ps.specialize(encode, buckets={"tokens": {0: "pow2"}})
    (want, slow), (got, fast) = serve("jax.jit", jax.jit(encode)), serve("ps.specialize", bucketed)
    print(f"{slow / fast:.0f} times less time; the answers differ by at most {np.abs(got - want).max():.0e}")
    print(bucketed.variants())


if __name__ == "__main__":
    main()
