"""The attention ops: forward, backward, and passes for a bias and sinks. `Operands` lists their operands."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from pallas_spec import Op, settings
from pallas_spec.descriptors.view import map_present, materialize, view
from pallas_spec.dispatch.across import Ring
from pallas_spec.dispatch.autodiff import with_gradient, without_gradient
from pallas_spec.kernels.common.cost import dot_precision
from pallas_spec.kernels.flash import partial, reference, ring_passes
from pallas_spec.kernels.flash.across import across
from pallas_spec.kernels.flash.cudnn import heuristics as cudnn
from pallas_spec.kernels.flash.mosaic_sm90 import few_queries, heuristics
from pallas_spec.kernels.flash.operands import TYPICAL_SPAN, Operands, is_matrix
from pallas_spec.kernels.flash.triton import heuristics as triton_heuristics
from pallas_spec.op import Context, Kernel, Problem
from pallas_spec.triton_bridge import lazy

RESIDUAL_NAMES = ("attention_out", "attention_lse")  # Save these under remat to run the forward once.
# Gradients' errors are bounded over so many tokens of all heads. One row is too few: for a query with one
# key, plain JAX gets a dq of exactly 0 by cancellation.
TILE_TOKENS = 16
FEW_SCORES = 2**17  # Below this, XLA's passes over all the scores each take less time than a launch.

_Q, _K, _V, _OUT = "b _t n _h", "b _s n _h", "b _s n _v", "b _t n _v"
_SCORES, _LSE = "b n _t _s", "b n _parts _t"
_WORDS, _ROWS = "b _t n _words", "b n _t"
_OPERANDS = (
    f"q: {_Q}, k: {_K}, v: {_V}, bias: {_SCORES}, mask: {_SCORES}, bounds: b _bounds, q_ids: b _t, "
    f"kv_ids: b _s, sinks: n, seeds: b n _seeds"
)
_GRADIENT_OPERANDS = (
    f"{_OPERANDS}, out: {_OUT}, lse: {_LSE}, remainder: {_WORDS}, remainder_scale: {_ROWS}, "
    f"dout: {_OUT}, dlse: {_ROWS}, correction: {_ROWS}"
)
_UNTUNED = ("scale", "diagonals", "causal", "scaled_values", "keep_remainder", "on_cudnn", "for_gradient")
# Their shapes follow from the others'.
_DERIVED = ("seeds", "out", "lse", "remainder", "remainder_scale", "dlse", "correction")


def _forward(context: Context, *operands: Any) -> tuple[Any, Any]:
    x, wanted = Operands(*operands), context.wanted
    if context.options["on_cudnn"]:  # Its backward has statistics of its own.
        return context.launch(*operands, for_gradient=True), x
    needs_delta = wanted.q or wanted.k or wanted.bias or wanted.sinks
    keep_remainder = needs_delta and x.q.dtype.itemsize == 2
    out, lse, *kept = context.launch(*operands, out_only=False, keep_remainder=bool(keep_remainder))
    (out, kept), lse = map(checkpoint_name, ((out, kept), lse), RESIDUAL_NAMES)
    return (out,) if context.options["out_only"] else (out, lse), Operands(*(*operands, out, lse, *kept))


def _backward(context: Context, x: Operands, cotangent: Any, ring: Ring | None = None) -> tuple[Any, ...]:
    def call(op: Op, on_ring: Callable[..., Any]) -> Any:
        return op(*x, **options) if ring is None else on_ring(op, ring, *x, **options)

    wanted, (dout, *dlse), options = context.wanted, cotangent, {**context.options, "out_only": False}
    x = x._replace(dout=dout, dlse=dlse[0][:, :, 1] if dlse else None)  # The first part is only a shift.
    if _needs_exact_delta(x, wanted):
        x = x._replace(correction=call(attention_delta, _correction_on_ring))
    dq = dk = dv = dbias = dsinks = None
    if wanted.q or wanted.k or wanted.v:
        dq, dk, dv = call(attention_backward, ring_passes.gradients)
    if wanted.bias and x.bias.shape[3] != 1:
        dbias = attention_bias_backward(*x, **options)
    elif wanted.bias:  # It shifts whole rows, so it takes what the sink leaves of the logsumexp's cotangent.
        rows = -x.less_dlse(_sink_gradient(x, options))
        rows = jnp.where(x.lse[:, :, 0] == -jnp.inf, 0, rows)
        dbias = reference.sum_to(rows[..., None], x.bias.shape)
    if wanted.sinks:
        dsinks = _sink_gradient(x, options).sum(axis=(0, 2)) * x.scaling(options).unit
    return dq, dk, dv, dbias, None, None, None, None, dsinks, None


def forward_on_ring(launch: Callable[..., Any], ring: Ring, *operands: Any, **options: Any) -> Any:
    """Is `attention_forward` on one device of a ring, whose gradient goes around the ring too."""
    op = dataclasses.replace(attention_forward, backward=functools.partial(_backward, ring=ring))

    def call(*operands: Any, **options: Any) -> Any:
        run = functools.partial(ring_passes.forward, launch, ring, **options)
        return without_gradient(op, run)(*operands)

    return with_gradient(op, call, map_present(view, operands), options, settings.current())


def _correction_on_ring(launch: Callable[..., Any], ring: Ring, *operands: Any, **options: Any) -> jax.Array:
    return _correction(ring_passes.exact_delta(launch, ring, *operands, **options), Operands(*operands))


def _sink_gradient(x: Operands, options: Mapping[str, Any]) -> jax.Array:
    """Of each row's sink logit: [B, N, T]."""
    top, rest = jnp.unstack(x.lse, axis=2)
    if x.sinks is None:
        return 0 * x.delta()  # NaN where the row or its cotangent is.
    log_share = (materialize(x.sinks)[None, :, None] - top) * x.scaling(options).unit - rest
    # A row whose sink takes everything has no output to differentiate, whatever its cotangent.
    empty = (log_share == 0) & ~x.out.any(axis=3).swapaxes(1, 2)
    delta = jnp.where(empty, x.less_dlse(jnp.zeros_like(top)), x.delta())
    return jnp.where(top == -jnp.inf, 0, -jnp.exp(log_share) * delta)


def _needs_exact_delta(x: Operands, wanted: Operands) -> bool:
    """The weights' rounding is lost in a gradient of their own dtype, but not in a wider one or in a sum."""
    if x.q.dtype == jnp.float64 or dot_precision(x.q.dtype, settings.current().precision) == "ieee":
        return False
    if x.sinks is not None and x.seeds is not None:  # Dropout has not scaled the values.
        return True
    if wanted.bias and x.bias.shape[3] == 1:
        return x.sinks is not None
    return wanted.sinks or (wanted.bias and not (is_matrix(x.bias) and x.bias.dtype == x.q.dtype))


def _sample(problem: Problem, views: Any, rng: np.random.Generator) -> list[Any]:
    """Masks that are typical of the call's pattern, and forward results that belong to the operands."""
    x = Operands(*views)
    q, k, v, bias, mask, bounds, q_ids, kv_ids, sinks, seeds = x.inputs
    (batch, length), keys = q.shape[:2], k.shape[1]
    pattern = problem.options["pattern"]
    if mask is not None:
        causal = jnp.tri(mask.shape[2], mask.shape[3], max(keys - length, 0), bool)
        mask = view(jnp.broadcast_to(causal, mask.shape))
    if bounds is not None:
        offset = max(keys - length, 0) if pattern.offset else 0
        reach = TYPICAL_SPAN if pattern.window else length + keys
        row = [length, keys, offset - reach, offset + (0 if pattern.causal else reach)]
        row[2:] = problem.options["diagonals"] or row[2:]
        bounds = view(jnp.asarray([row] * batch, jnp.int32))
    if q_ids is not None:
        ids = np.cumsum(rng.random((batch, max(length, keys))) < 1 / TYPICAL_SPAN, axis=1)
        q_ids, kv_ids = (view(jnp.asarray(ids[:, -n:], jnp.int32)) for n in (length, keys))
    operands = [q, k, v, bias, mask, bounds, q_ids, kv_ids, sinks, seeds]
    if x.dout is None:
        return operands
    if x.lse is None:
        return list(Operands(*operands)._replace(dout=x.dout))
    results = attention_forward(*operands, **{**problem.options, "keep_remainder": x.remainder is not None})
    correction = None if x.correction is None else view(jnp.zeros(x.correction.shape, x.correction.dtype))
    given = Operands(*operands, *map(view, results))
    return list(given._replace(dout=x.dout, dlse=x.dlse, correction=correction))


def _gradient_tile(problem: Problem) -> int:
    return TILE_TOKENS * math.prod(problem.operands.q.shape[2:])


def _op(name: str, axes: Any, on_ring: Callable[..., Any] | None, **fields: Any) -> Op:
    return Op(
        name=name,
        lazy_reference=True,
        axes=axes,
        bucketed=("b", "_t", "_s"),
        untuned=(*_UNTUNED, "partial", *_DERIVED),
        switches=("soft_cap", "dropout_rate"),
        sample=_sample,
        across=across(on_ring),
        **fields,
    )


def _qkv_gradients(*operands: jax.Array | None, **options: Any) -> Any:
    return reference.gradients(*operands, **options)[:3]


def _bias_gradient(*operands: jax.Array | None, **options: Any) -> Any:
    return reference.gradients(*operands, **options)[3]


def _delta_reference(*operands: jax.Array | None, **options: Any) -> jax.Array:
    x = Operands(*operands)
    return _correction(reference.exact_delta(*x, **options), x)


def _correction(exact: jax.Array, x: Operands) -> jax.Array:
    """What delta lacks of the exact sum(P * dP). That is a rounding error, so bfloat16 holds enough of it."""
    correction = x.less_dlse(exact) - x.delta()
    return correction.astype(jnp.bfloat16) if x.q.dtype.itemsize == 2 else correction


def _delta_kernel(kernel: Kernel, row_sums: Any) -> Kernel:
    """With no delta subtracted, the row sums of dS are sum(P * dP)."""

    def run(problem: Problem, config: Any, *operands: Any) -> jax.Array:
        x = Operands(*operands)
        batch, length, heads, _ = x.q.shape
        sums = row_sums(problem, config, x, jnp.zeros((batch, heads, length), jnp.float32))
        return sums if problem.options.get("partial") else _correction(sums, x)

    return dataclasses.replace(kernel, run=run)


def _unless_tiny(*kernels: Kernel) -> tuple[Kernel, ...]:
    def slower(kernel: Kernel, problem: Problem) -> str | None:
        q, k = problem.operands.q, problem.operands.k
        if (scores := math.prod(q.shape[:3]) * k.shape[1]) < FEW_SCORES:
            return f"{scores} scores take less time to compute than to plan"
        if k.shape[1] == 1:
            return "one key leaves nothing to fuse"
        return kernel.slower(problem)

    return tuple(dataclasses.replace(x, slower=functools.partial(slower, x)) for x in kernels)


def _with_out_only(*kernels: Kernel) -> tuple[Kernel, ...]:
    def run(kernel: Kernel, problem: Problem, *args: Any) -> Any:
        results = kernel.run(problem, *args)
        return results[:1] if problem.options["out_only"] else results

    return tuple(dataclasses.replace(x, run=functools.partial(run, x)) for x in kernels)


def _forward_axes(out_only: bool, keep_remainder: bool = False, **_: Any) -> str:
    results = (_OUT, _LSE, _WORDS, _ROWS)[: 1 if out_only else 4 if keep_remainder else 2]
    return f"{_OPERANDS} -> {', '.join(results)}"


attention_forward = _op(
    "attention",
    _forward_axes,
    forward_on_ring,
    checked=lambda results: results[:2],  # The remainder is rounding noise, and differs between kernels.
    reference=partial.choosing(reference.forward, reference.forward),
    kernels=_with_out_only(
        few_queries.KERNEL, *_unless_tiny(heuristics.FORWARD, cudnn.FORWARD, triton_heuristics.FORWARD)
    ),
    essential=True,
    special_case={"out_only": True, "keep_remainder": False},
    forward=_forward,
    backward=_backward,
    causal=lambda causal, **_: {"_t": "_t", "_s": "_t"} if causal else {"_t": "_t"},
)
attention_backward = _op(
    "attention_backward",
    f"{_GRADIENT_OPERANDS} -> {_Q}, {_K}, {_V}",
    ring_passes.gradients,
    reference=partial.choosing(_qkv_gradients, partial.gradients),
    gradient_tile=_gradient_tile,
    kernels=(*_unless_tiny(heuristics.BACKWARD, triton_heuristics.BACKWARD), cudnn.BACKWARD),
    essential=True,
)
attention_bias_backward = _op(
    "attention_bias_backward",
    f"{_GRADIENT_OPERANDS} -> {_SCORES}",
    None,
    reference=_bias_gradient,
    gradient_tile=_gradient_tile,
    kernels=_unless_tiny(heuristics.BIAS_BACKWARD, triton_heuristics.BIAS_BACKWARD),
)
attention_delta = _op(
    "attention_delta",
    f"{_GRADIENT_OPERANDS} -> {_ROWS}",
    _correction_on_ring,
    reference=partial.choosing(_delta_reference, partial.exact_delta),
    kernels=_unless_tiny(
        _delta_kernel(heuristics.ROW_SUMS, heuristics.ROW_SUMS.run),
        _delta_kernel(triton_heuristics.BACKWARD, lazy("pallas_spec.kernels.flash.triton.launch:row_sums")),
    ),
)
