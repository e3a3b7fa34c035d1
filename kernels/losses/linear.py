"""`linear_cross_entropy`: the output projection and the loss together, a chunk of tokens at a time."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from pallas_spec import Composite, Config, Context, Op, Problem, View, settings, view
from pallas_spec.descriptors.view import materialize
from pallas_spec.kernels.losses.chunked import Projection
from pallas_spec.kernels.rows.problem import row_axes

NAME = "linear_cross_entropy"
GRADIENTS_NAME = "linear_cross_entropy_gradients"


def _weighted(losses: jax.Array, weights: jax.Array, summed: bool) -> jax.Array:
    terms = weights * jnp.where((weights == 0) & ~jnp.isfinite(losses), 0, losses)
    return terms.sum() if summed else terms


def _flat(x: Any, w: Any, labels: Any, weights: Any, numbers: Any) -> tuple[Any, Any, Any, Any, Any]:
    return x.reshape(labels.size, x.shape[-1]), w, labels.ravel(), weights.ravel(), numbers


def _losses(*operands: Any, summed: bool, leading: int, **options: Any) -> jax.Array:
    weights = operands[3]
    return _weighted(Projection(**options).losses(*_flat(*operands)).reshape(weights.shape), weights, summed)


def _gradients(*operands: Any, wanted: Sequence[bool], leading: int, **options: Any) -> Any:
    shape = operands[0].shape
    losses, dx, dw = Projection(**options).gradients(*_flat(*operands), wanted=wanted)
    return losses.reshape(shape[:-1]), None if dx is None else dx.reshape(shape), dw


def _reference(*operands: Any, summed: bool, **options: Any) -> jax.Array:
    """A sum's gradients are found with its value, so that no logits are computed twice."""
    plain = functools.partial(_losses, summed=summed, kernels=False, **options)
    if not summed:
        return plain(*operands)

    @settings.current().restored()
    def with_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        moving = [not isinstance(tangent, SymbolicZero) for tangent in tangents]
        losses, dx, dw = _gradients(*primals, wanted=moving[:2], kernels=False, **options)
        total, pairs = _weighted(losses, primals[3], True), zip((dx, dw, None, losses), tangents, moving)
        terms = (
            jnp.sum(g.astype(total.dtype) * t.astype(total.dtype)) for g, t, m in pairs if m and g is not None
        )
        return total, sum(terms)  # type: ignore[return-value]

    loss = jax.custom_jvp(lambda *operands: plain(*operands))
    loss.defjvp(with_tangent, symbolic_zeros=True)
    return loss(*operands)


def _kernel(fn: Callable[..., Any]) -> Composite:
    """`split` cuts each chunk further, so that the tuner can try logits that stay in the cache."""

    def run(problem: Problem, config: Config, x: View, w: View, *rest: View | None) -> Any:
        options = {**problem.options, "chunk_bytes": problem.options["chunk_bytes"] // config.split}
        return fn(x.materialize(), w, *map(materialize, rest), kernels=True, **options)

    return Composite(name="chunked", run=run, space=lambda _: {"split": (1, 4)})


def _with_gradients(context: Context, *operands: Any) -> tuple[Any, Any, Any]:
    options = {name: value for name, value in context.options.items() if name != "summed"}
    return GRADIENTS(*operands, wanted=(context.wanted.x, context.wanted.w), **options)


def _linear_forward(context: Context, *operands: Any) -> tuple[jax.Array, Any]:
    if not context.options["summed"]:
        return context.launch(*operands), operands
    saved = checkpoint_name(_with_gradients(context, *operands), GRADIENTS_NAME)
    return _weighted(saved[0], operands[3].materialize(), True), saved


def _linear_backward(context: Context, saved: Any, cotangent: jax.Array) -> Sequence[Any]:
    if context.options["summed"]:
        losses, *gradients = saved
        gradients = [None if g is None else g * cotangent for g in gradients]
    else:
        x, w, labels, weights, numbers = saved
        losses, *gradients = _with_gradients(
            context, x, w, labels, weights.materialize() * cotangent, numbers
        )
    return *gradients, None, losses * cotangent, None


def _linear_across(over: Callable[..., Any]) -> Callable[..., Any]:
    """`over(tokens, vocab, **options)` gives the mesh axes that each result is summed over."""

    def across(launch: Callable[..., Any], split: Mapping[str, Any], *views: Any, **options: Any) -> Any:
        tokens, vocab = split.get("rows", ()), split.get("vocab", ())
        terms = launch(*views, **{**options, "vocab_axes": options["vocab_axes"] + vocab})
        return jax.tree.map(lax.psum, terms, over(tokens, vocab, **options))

    return across


def _sample_linear(problem: Problem, views: Sequence[Any], rng: Any) -> Sequence[Any]:
    x, w, labels, *rest = views
    return x, w, view(jnp.asarray(rng.integers(0, w.shape[1], labels.shape), labels.dtype)), *rest


_OPERANDS = "x: ... _width, w: _width vocab, labels: ..., weights: ..., class_ids: vocab"

LOSS = Op(
    name=NAME,
    reference=_reference,
    axes=lambda summed, **options: row_axes(f"{_OPERANDS} -> {'' if summed else '...'}")(**options),
    bucketed=("rows",),
    untuned=("leading",),
    kernels=[_kernel(_losses)],
    forward=_linear_forward,
    backward=_linear_backward,
    across=_linear_across(lambda tokens, vocab, summed, **_: vocab + tokens * summed),
    sample=_sample_linear,
)
GRADIENTS = Op(
    name=f"{NAME}_with_gradients",
    reference=functools.partial(_gradients, kernels=False),
    axes=row_axes(f"{_OPERANDS} -> ..., ... _width, _width vocab"),
    bucketed=("rows",),
    untuned=("leading",),
    kernels=[_kernel(_gradients)],
    across=_linear_across(
        lambda tokens, vocab, wanted, **_: (
            vocab,
            vocab if wanted[0] else None,
            tokens if wanted[1] else None,
        )
    ),
    sample=_sample_linear,
)
