"""The attention ops: forward, backward, and the gradient of the bias. `reference` lists their operands."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from pallas_spec.kernels.flash import mosaic, reference, triton_seeds
from pallas_spec.kernels.paged import few_queries
from pallas_spec.op import Context, Op, Problem
from pallas_spec.views import View, view

RESIDUAL_NAMES = ("attention_out", "attention_lse")  # Save these under remat to run the forward once.
# Gradients' errors are bounded over so many tokens of all heads. One row is too few: for a query with one
# key, plain JAX gets a dq of exactly 0 by cancellation.
TILE_TOKENS = 16

_Q, _K, _V, _OUT = "b _t n _h", "b _s n _h", "b _s n _v", "b _t n _v"
_SCORES, _LSE = "b n _t _s", "b n _parts _t"
_OPERANDS = f"{_Q}, {_K}, {_V}, {_SCORES}, {_SCORES}, b _bounds, b _t, b _s, n"
_GRADIENT_OPERANDS = f"{_OPERANDS}, {_OUT}, {_LSE}, b n _t"


def _forward(context: Context, *operands: View | None) -> tuple[Any, Any]:
    out, lse = map(checkpoint_name, context.launch(*operands), RESIDUAL_NAMES)
    return (out, lse), (operands, out, lse)


def _backward(context: Context, residuals: Any, cotangent: Any) -> tuple[Any, ...]:
    (operands, out, lse), (dout, dlse) = residuals, cotangent
    dlse = dlse[:, :, -1]  # Of two parts, the first is only a shift.
    delta = (out.astype(lse.dtype) * dout.astype(lse.dtype)).sum(axis=3).swapaxes(1, 2) - dlse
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


def _op(name: str, axes: str, **fields: Any) -> Op:
    return Op(name=name, axes=axes, bucketed=("b", "_t", "_s"), sample=_sample, **fields)


def _qkv_gradients(*operands: jax.Array | None, **options: Any) -> Any:
    return reference.gradients(*operands, **options)[:3]  # type: ignore[arg-type]


def _bias_gradient(*operands: jax.Array | None, **options: Any) -> Any:
    return reference.gradients(*operands, **options)[3]  # type: ignore[arg-type]


attention_forward = _op(
    "attention",
    f"{_OPERANDS} -> {_OUT}, {_LSE}",
    reference=reference.forward,
    kernels=(few_queries.KERNEL, mosaic.FORWARD, triton_seeds.FORWARD),
    forward=_forward,
    backward=_backward,
)
attention_backward = _op(
    "attention_backward",
    f"{_GRADIENT_OPERANDS} -> {_Q}, {_K}, {_V}",
    reference=_qkv_gradients,
    gradient_tile=_gradient_tile,
    kernels=(mosaic.BACKWARD, triton_seeds.BACKWARD),
)
attention_bias_backward = _op(
    "attention_bias_backward",
    f"{_GRADIENT_OPERANDS} -> {_SCORES}",
    reference=_bias_gradient,
    gradient_tile=_gradient_tile,
    kernels=(mosaic.BIAS_BACKWARD, triton_seeds.BIAS_BACKWARD),
)
