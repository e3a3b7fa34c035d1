"""Example calls of the losses."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_spec import Suite, Workload, view
from pallas_spec.kernels.losses import cross_entropy, linear_cross_entropy, linear_log_probs
from pallas_spec.kernels.rows.cases import OF_COPY, VOCABULARY_SHAPES, case_name
from pallas_spec.triton_bridge import import_cleanly
from pallas_spec.workload import normal

EVERY_TERM: dict[str, Any] = {"label_smoothing": 0.1, "z_loss": 1e-3, "soft_cap": 5.0}
TEMPERATURE = 0.7


def random_labels(tokens: int, classes: int) -> jax.Array:
    return jax.random.randint(jax.random.key(7), (tokens,), 0, classes)


def _plain(logits: jax.Array, labels: jax.Array) -> jax.Array:
    logits = logits.astype(jnp.float32)
    return jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels[:, None], -1)[:, 0]


def _tokamax(x: jax.Array, w: jax.Array, labels: jax.Array) -> jax.Array:
    loss = import_cleanly("tokamax").linear_softmax_cross_entropy_loss
    return loss(x, labels, w, reduction="mean", implementation="chunked_xla").astype(jnp.float32)


def _cross_entropy(tokens: int, classes: int, dtype: DTypeLike = jnp.bfloat16) -> Workload:
    return Workload(
        name=case_name(tokens, classes, grad=True),
        fn=cross_entropy,
        args=lambda: (normal(0, (tokens, classes), dtype, 2.0), random_labels(tokens, classes)),
        grad=(0,),
        # The gradient waits for a cotangent that depends on the losses, so the logits are read twice.
        bytes=3 * tokens * classes * jnp.dtype(dtype).itemsize,
        peers={"xla": _plain},
        target=f"{OF_COPY}; 2x XLA",
    )


def _projection(tokens: int, width: int, classes: int, dtype: DTypeLike) -> tuple[jax.Array, ...]:
    x, w = normal(0, (tokens, width), dtype), normal(1, (width, classes), dtype, width**-0.5)
    return x, w, random_labels(tokens, classes)


def _linear(
    tokens: int, width: int, classes: int, dtype: DTypeLike = jnp.bfloat16, speed: str = "level with"
) -> Workload:
    return Workload(
        name=case_name(tokens, width, classes, grad=True),
        fn=linear_cross_entropy,
        args=lambda: _projection(tokens, width, classes, dtype),
        grad=(0, 1),
        flops=6 * tokens * width * classes,
        peers={"xla": lambda x, w, labels: _plain(x @ w, labels).mean(), "tokamax": _tokamax},
        forms={"float32 logits": functools.partial(linear_cross_entropy, logits_dtype=jnp.float32)},
        target=f"{speed} XLA; 2x Tokamax; temporary memory at most the float32 weight gradient plus 1.1 GB",
    )


def _plain_log_probs(x: jax.Array, w: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    log_p = jax.nn.log_softmax((x @ w).astype(jnp.float32) / TEMPERATURE)
    return jnp.take_along_axis(log_p, labels[:, None], -1)[:, 0], -(jnp.exp(log_p) * log_p).sum(-1)


def _log_probs(tokens: int, width: int, classes: int, dtype: DTypeLike = jnp.bfloat16) -> Workload:
    return Workload(
        name=case_name(tokens, width, classes, grad=True),
        fn=functools.partial(linear_log_probs, temperature=TEMPERATURE),
        args=lambda: _projection(tokens, width, classes, dtype),
        grad=(0, 1),
        flops=6 * tokens * width * classes,
        peers={"xla": _plain_log_probs},
        target="level with XLA; temporary memory at most the float32 weight gradient plus 1.1 GB",
    )


SUITES = [
    Suite(
        name="cross_entropy",
        dims="TOKENSxCLASSES",
        example=(2048, 32768),
        build=_cross_entropy,
        small=[
            _cross_entropy(3, 50257),
            Workload(
                name="every-term",
                fn=functools.partial(cross_entropy, **EVERY_TERM),
                args=lambda: (normal(0, (5, 200), scale=3.0), random_labels(5, 200).at[1].set(-100)),
                grad=(0,),
            ),
        ],
        board=[_cross_entropy(*shape) for shape in VOCABULARY_SHAPES],
    ),
    Suite(
        name="linear_cross_entropy",
        dims="TOKENSxWIDTHxCLASSES",
        example=(4096, 1024, 32768),
        build=_linear,
        small=[
            Workload(
                name="tied-odd-vocabulary-two-chunks",
                fn=lambda x, table, labels, weights: linear_cross_entropy(
                    x, view(table).T, labels, weights=weights, chunk_bytes=16 * 100 * 4, **EVERY_TERM
                ),
                args=lambda: (
                    normal(0, (24, 64)),
                    normal(1, (100, 64), scale=0.2),
                    random_labels(24, 100).at[9].set(-100),
                    jnp.abs(normal(2, (24,), jnp.float32)),
                ),
                grad=(0, 1, 3),
            )
        ],
        board=[_linear(16384, 576, 49152, speed="1.5x"), _linear(16384, 4096, 128256)],
    ),
    Suite(
        name="linear_log_probs",
        dims="TOKENSxWIDTHxCLASSES",
        example=(4096, 1024, 32768),
        build=_log_probs,
        small=[
            Workload(
                name="bias-cap-temperatures-two-chunks",
                fn=lambda x, w, labels, bias, heat: linear_log_probs(
                    x, w, labels, bias=bias, temperature=heat, soft_cap=5.0, chunk_bytes=16 * 100 * 4
                ),
                args=lambda: (
                    *_projection(24, 64, 100, jnp.bfloat16)[:2],
                    random_labels(24, 100).at[9].set(-100),
                    normal(2, (100,)),
                    0.5 + jnp.abs(normal(3, (24,), jnp.float32)),
                ),
                grad=(0, 1, 3),
            )
        ],
        board=[_log_probs(16384, 1536, 151936)],
    ),
]
