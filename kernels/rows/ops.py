"""The records of the row ops, and their gradients."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType

from pallas_spec import Context, Op, Problem, View, settings, view
from pallas_spec.descriptors.view import Operand, materialize
from pallas_spec.dispatch.remat import recomputed_from
from pallas_spec.dispatch.sharding import mesh_with
from pallas_spec.kernels.rows import across, reference
from pallas_spec.kernels.rows.mosaic_sm80 import norm, rope, softmax
from pallas_spec.kernels.rows.mosaic_sm80.problem import merge_rows
from pallas_spec.sizes import is_symbolic

RESIDUAL_NAMES = SUM_NAME, RESULT_NAME = "norm_sum", "softmax_result"

type Saved = Sequence[Operand | None]
type Gradients = Sequence[Array | None]


def leading_dims(*operands: Operand | None, trailing: int = 1) -> int:
    """Returns how many leading dimensions an op should see: one, unless merging them would cost something.

    That is a copy for a view such as `logits[:, :-1]`, and on an Auto mesh a gather of any that is split.
    """
    views = [view(x) for x in operands if x is not None]
    apart = any(merge_rows(x, trailing) is None for x in views if x.size) or mesh_with(AxisType.Auto, views)
    return max(views[0].ndim - trailing, 1) if apart else 1


def row_op(name: str, signature: str | Callable[..., str], untuned: Sequence[str] = (), **fields: Any) -> Op:
    """Makes an op whose `axes` are `signature`, with `...` for as many dimensions as its option `leading`."""

    def axes(leading: int, **options: object) -> str:
        rows = " ".join([*(f"rows.{d}" for d in range(leading - 1)), "rows"]) if leading > 1 else "**rows"
        return (signature if isinstance(signature, str) else signature(**options)).replace("...", rows)

    return Op(
        name=name, axes=axes, bucketed=("rows",), untuned=("leading", *untuned), lazy_reference=True, **fields
    )


def _norm_op(name: str, centred: bool) -> Op:
    gradient = row_op(
        f"{name}_backward",
        "x: ... _width, scale: _width, d_normed: ... _width, d_total: ... _width "
        "-> ... _width, _width, _width",
        untuned=("eps",),
        reference=functools.partial(reference.norm_backward, centred=centred),
        kernels=[norm.backward_kernel(centred=centred)],
        across=across.norm_backward_across(centred),
    )

    def forward(context: Context, *operands: View | None) -> tuple[reference.NormResults, Saved]:
        x, _, scale, offset = operands
        normed, total = context.launch(*operands)
        if total is not None:
            total = checkpoint_name(total, SUM_NAME)
            of_sum = lambda total, *parameters: context.launch(total, None, *parameters)[0]
            normed = recomputed_from(of_sum, normed, total, scale, offset)
        return (normed, total), (x if total is None else total, scale)

    def backward(context: Context, saved: Saved, cotangents: Gradients) -> Gradients:
        sums = tuple(f"d_{name}" for name in ("scale", "offset") if getattr(context.wanted, name))
        d_normed, d_total = cotangents
        d_total = None if context.unused[1] else d_total  # Zeros would be written and then read.
        dx, d_scale, d_offset = gradient(*saved, d_normed, d_total, sums=sums, **context.options)
        return dx, dx, d_scale, d_offset

    return row_op(
        name,
        "x: ... _width, residual: ... _width, scale: _width, offset: _width -> ... _width, ... _width",
        untuned=("eps",),
        reference=functools.partial(reference.norm, centred=centred),
        kernels=[norm.forward_kernel(centred=centred)],
        across=across.norm_across(centred),
        finite=lambda eps, **_: eps > 0,
        forward=forward,
        backward=backward,
    )


def _softmax_forward(context: Context, x: View) -> tuple[Array, Saved]:
    """Saves the result or the logits.

    The logits are for float16, whose probabilities lose their digits below 6e-5, and for calls that are
    left to XLA, which then shares passes between the result and its gradient.
    """
    y, now = checkpoint_name(context.launch(x), RESULT_NAME), settings.current()
    from_logits = x.dtype == jnp.float16
    if now.backend == "auto" and now.device and not is_symbolic(*x.shape) and x.size:
        from_logits |= softmax.is_unsuited(Problem.of(SOFTMAX, [x], context.options, now.device))
    return y, (x, None) if from_logits else (None, y)


def _softmax_backward(context: Context, saved: Saved, dy: Array) -> Gradients:
    x, y = saved
    return [SOFTMAX_BACKWARD(x if y is None else y, dy, from_logits=y is None, **context.options)]


def _sample_probabilities(problem: Problem, views: Sequence[View], rng: object) -> Sequence[View]:
    y, dy = views
    return views if problem.options["from_logits"] else (view(reference.softmax(y.materialize())), dy)


def _rope_forward(context: Context, x: View, positions: View, frequencies: View) -> tuple[Any, Saved]:
    learned = context.wanted.positions or context.wanted.frequencies
    return context.launch(x, positions, frequencies), (x if learned else None, positions, frequencies)


def _rope_backward(context: Context, saved: Any, dy: Any) -> Gradients:
    """Rotates back, by negated frequencies, so that one compiled kernel can serve both directions.

    XLA finds the gradients of learned frequencies or positions.
    """
    x, positions, frequencies = saved
    options, frequencies = dict(context.options), view(frequencies)
    backwards = dataclasses.replace(frequencies, base=-frequencies.base)
    if options.pop("kv_heads", None):
        forward, dx = ROPE_QKV, ROPE_QKV_BACKWARD(*dy, positions, backwards, **options)
    else:
        forward, dx = ROPE, ROPE(dy, positions, backwards, **options)
    if x is None:
        return dx, None, None
    of_factors = lambda *factors: forward.reference(materialize(x), *factors, **context.options)
    return dx, *jax.vjp(of_factors, materialize(positions), materialize(frequencies))[1](dy)


RMS_NORM = _norm_op("rms_norm", centred=False)
LAYER_NORM = _norm_op("layer_norm", centred=True)
SOFTMAX_BACKWARD = row_op(
    "softmax_backward",
    "y: ... _width, dy: ... _width -> ... _width",
    untuned=("from_logits",),
    reference=reference.softmax_backward,
    kernels=[softmax.BACKWARD],
    across=across.softmax_backward_across,
    sample=_sample_probabilities,
)
SOFTMAX = row_op(
    "softmax",
    "x: ... _width -> ... _width",
    reference=reference.softmax,
    kernels=[softmax.FORWARD],
    across=across.softmax_across,
    forward=_softmax_forward,
    backward=_softmax_backward,
)
ROPE = row_op(
    "rope",
    "x: ... heads _width, positions: ..., frequencies: _pairs -> ... heads _width",
    reference=reference.rope,
    kernels=[rope.KERNEL],
    forward=_rope_forward,
    backward=_rope_backward,
)
ROPE_QKV = row_op(
    "rope_qkv",
    "x: ... _fused _width, positions: ..., frequencies: _pairs "
    "-> ... _heads _width, ... _kv _width, ... _kv _width",
    reference=reference.rope_qkv,
    kernels=[rope.KERNEL],
    forward=_rope_forward,
    backward=_rope_backward,
)
ROPE_QKV_BACKWARD = row_op(
    "rope_qkv_backward",
    "dq: ... _heads _width, dk: ... _kv _width, dv: ... _kv _width, positions: ..., frequencies: _pairs "
    "-> ... _fused _width",
    reference=reference.rope_joined,
    kernels=[rope.KERNEL],
)
