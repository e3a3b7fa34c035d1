"""The attention ops: forward, backward, and passes for a bias and sinks. `reference` lists the operands."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from pallas_spec.kernels.flash import backward, mosaic, reference, remainder, tiles, triton_seeds
from pallas_spec.kernels.paged import few_queries
from pallas_spec.op import Config, Context, Kernel, Op, Problem
from pallas_spec.triton_bridge import late
from pallas_spec.views import View, materialize, view

RESIDUAL_NAMES = ("attention_out", "attention_lse")  # Save these under remat to run the forward once.
# Gradients' errors are bounded over so many tokens of all heads. One row is too few: for a query with one
# key, plain JAX gets a dq of exactly 0 by cancellation.
TILE_TOKENS = 16
FEW_SCORES = 2**17  # Below this, XLA's passes over all the scores each take less time than a launch.

_Q, _K, _V, _OUT = "b _t n _h", "b _s n _h", "b _s n _v", "b _t n _v"
_SCORES, _LSE = "b n _t _s", "b n _parts _t"
_OPERANDS = f"{_Q}, {_K}, {_V}, {_SCORES}, {_SCORES}, b _bounds, b _t, b _s, n"
_GRADIENT_OPERANDS = f"{_OPERANDS}, {_OUT}, {_LSE}, b n _t"


def _forward(context: Context, *operands: Any) -> tuple[Any, Any]:
    needs_delta = any(context.wanted[i] for i in (0, 1, 3, 8))  # All gradients do but that of v.
    changes = {"keep_remainder": True} if needs_delta and operands[0].dtype.itemsize == 2 else {}
    out, lse, *words = context.launch(*operands, **changes)
    (out, words), lse = map(checkpoint_name, ((out, words), lse), RESIDUAL_NAMES)
    return (out, lse), (operands, out, words, lse)


def _backward(context: Context, residuals: Any, cotangent: Any) -> tuple[Any, ...]:
    (operands, out, words, lse), (dout, dlse) = residuals, cotangent
    dlse = dlse[:, :, -1]  # Of two parts, the first is only a shift.
    if words:
        delta = remainder.delta(out, words[0], dout).swapaxes(1, 2)
    else:
        delta = (out.astype(lse.dtype) * dout.astype(lse.dtype)).sum(axis=3).swapaxes(1, 2)
    if _needs_exact_delta(context, operands):
        delta += attention_delta(*operands, dout, lse, delta, **context.options).astype(delta.dtype)
    delta -= dlse
    given = (*operands, dout, lse, delta)
    dq = dk = dv = dbias = dsinks = None
    if any(context.wanted[:3]):
        dq, dk, dv = attention_backward(*given, **context.options)
    if context.wanted[3]:
        dbias = attention_bias_backward(*given, **context.options)
    if context.wanted[8]:
        share = operands[8].materialize().astype(lse.dtype)[None, :, None]
        for part in jnp.unstack(lse, axis=2):
            share -= part
        # A row whose sink takes everything has no output to differentiate, whatever its cotangent.
        terms = jnp.where(share == 0, dlse, -jnp.exp(share) * delta)
        dsinks = jnp.where(lse[:, :, 0] == -jnp.inf, 0, terms).sum(axis=(0, 2))
    return dq, dk, dv, dbias, None, None, None, None, dsinks


def _needs_exact_delta(context: Context, operands: Any) -> bool:
    """The weights' rounding is lost in a gradient of their own dtype, but not in a wider one or in a sum."""
    q, bias = operands[0], operands[3]
    if q.dtype.itemsize > 2:
        return False
    return context.wanted[8] or (context.wanted[3] and not (tiles.is_matrix(bias) and bias.dtype == q.dtype))


def _sample(problem: Problem, views: Any, rng: np.random.Generator) -> list[Any]:
    """Masks that are typical of the call's pattern, and statistics that belong to the operands."""
    q, k, v, bias, mask, bounds, q_ids, kv_ids, sinks, *gradient = views
    (batch, length), keys = q.shape[:2], k.shape[1]
    pattern = problem.options["pattern"].split("+")
    if mask is not None:
        mask = view(
            jnp.broadcast_to(jnp.tri(mask.shape[2], mask.shape[3], max(keys - length, 0), bool), mask.shape)
        )
    if bounds is not None:
        offset = max(keys - length, 0) if "offset" in pattern else 0
        reach = mosaic.TYPICAL_SPAN if "window" in pattern else length + keys
        row = [length, keys, offset - reach, offset + (0 if "causal" in pattern else reach)]
        row[2:] = problem.options["diagonals"] or row[2:]
        bounds = view(jnp.asarray([row] * batch, jnp.int32))
    if q_ids is not None:
        ids = np.cumsum(rng.random((batch, max(length, keys))) < 1 / mosaic.TYPICAL_SPAN, axis=1)
        q_ids, kv_ids = (view(jnp.asarray(ids[:, -n:], jnp.int32)) for n in (length, keys))
    operands = [q, k, v, bias, mask, bounds, q_ids, kv_ids, sinks]
    if not gradient:
        return operands
    dout, _, dlse = gradient
    out, lse = attention_forward(*operands, **problem.options)
    delta = jnp.einsum("btnv,btnv->bnt", out, dout.materialize(), preferred_element_type=lse.dtype)
    return [*operands, dout, view(lse), view(delta - dlse.materialize())]


def _gradient_tile(problem: Problem) -> int:
    return TILE_TOKENS * math.prod(problem.operands[0].shape[2:])


def _op(name: str, axes: Any, **fields: Any) -> Op:
    return Op(
        name=name,
        axes=axes,
        bucketed=("b", "_t", "_s"),
        untuned=("diagonals", "causal", "keep_remainder"),
        sample=_sample,
        **fields,
    )


def _qkv_gradients(*operands: jax.Array | None, **options: Any) -> Any:
    return reference.gradients(*operands, **options)[:3]  # type: ignore[arg-type]


def _bias_gradient(*operands: jax.Array | None, **options: Any) -> Any:
    return reference.gradients(*operands, **options)[3]  # type: ignore[arg-type]


def _correction(row_sums: Callable[..., jax.Array], *operands: Any) -> jax.Array:
    """What `delta` lacks of sum(probs * dprobs). That is a rounding error, so bfloat16 holds enough of it."""
    *others, delta = operands
    lacking = row_sums(*others, view(jnp.zeros(delta.shape, delta.dtype))) - materialize(delta)
    return lacking.astype(jnp.bfloat16) if operands[0].dtype.itemsize == 2 else lacking


def _delta_reference(*operands: jax.Array | None, **options: Any) -> jax.Array:
    return _correction(lambda *xs: reference.gradients(*map(materialize, xs), **options)[4], *operands)


def _delta_kernel(kernel: Kernel, row_sums: Callable[..., jax.Array]) -> Kernel:
    def run(problem: Problem, config: Config, *operands: View | None) -> jax.Array:
        return _correction(functools.partial(row_sums, problem, config), *operands)

    return dataclasses.replace(kernel, run=run)


def _unless_tiny(*kernels: Kernel) -> tuple[Kernel, ...]:
    def slower(kernel: Kernel, problem: Problem) -> str | None:
        q, k = problem.operands[:2]
        if (scores := math.prod(q.shape[:3]) * k.shape[1]) < FEW_SCORES:
            return f"{scores} scores take less time to compute than to plan"
        return kernel.slower(problem)

    return tuple(dataclasses.replace(x, slower=functools.partial(slower, x)) for x in kernels)


attention_forward = _op(
    "attention",
    lambda keep_remainder=False, **_: f"{_OPERANDS} -> {_OUT}, {_LSE}" + ", b _t n _words" * keep_remainder,
    checked=lambda results: results[:2],  # The remainder is rounding noise, and differs between kernels.
    reference=reference.forward,
    kernels=(few_queries.KERNEL, *_unless_tiny(mosaic.FORWARD, triton_seeds.FORWARD)),
    forward=_forward,
    backward=_backward,
    causal=lambda causal, **_: {"_t": "_t", "_s": "_t"} if causal else {"_t": "_t"},
)
attention_backward = _op(
    "attention_backward",
    f"{_GRADIENT_OPERANDS} -> {_Q}, {_K}, {_V}",
    reference=_qkv_gradients,
    gradient_tile=_gradient_tile,
    kernels=_unless_tiny(mosaic.BACKWARD, triton_seeds.BACKWARD),
)
attention_bias_backward = _op(
    "attention_bias_backward",
    f"{_GRADIENT_OPERANDS} -> {_SCORES}",
    reference=_bias_gradient,
    gradient_tile=_gradient_tile,
    kernels=_unless_tiny(mosaic.BIAS_BACKWARD, triton_seeds.BIAS_BACKWARD),
)
attention_delta = _op(
    "attention_delta",
    f"{_GRADIENT_OPERANDS} -> b n _t",
    reference=_delta_reference,
    kernels=_unless_tiny(
        _delta_kernel(mosaic.BIAS_BACKWARD, backward.row_sums),
        _delta_kernel(triton_seeds.BACKWARD, late("pallas_spec.kernels.flash.triton_delta:row_sums")),
    ),
)
