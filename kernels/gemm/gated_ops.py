"""The ops of the gated unit and of the MLP around it, and their gradients.

With `slopes`, the unit also returns gate and up, from which the backward finds its derivatives. The MLP hands
those to `DOWN`, whose backward turns its product `dy @ w_down.T` straight into their gradients.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_spec import Composite, Config, Context, Problem, View, settings, view
from pallas_spec.dispatch.selection import choose
from pallas_spec.dispatch.shardwise import Step, directly
from pallas_spec.kernels.gemm import reference
from pallas_spec.kernels.gemm.across import down_across, glu_across
from pallas_spec.kernels.gemm.mosaic_sm90.heuristics import mosaic_kernel
from pallas_spec.kernels.gemm.operands import any_quantized, is_transposed, unrounded
from pallas_spec.kernels.gemm.ops import MATMUL, Gradients, batched_op, gradient_of, summed_to
from pallas_spec.kernels.gemm.problem import Epilogue, Product

# Up to this width, multiplying again costs less than the 14 bytes an element that saving gate and up and
# passing over them would move: 4 * width flops, at about 220 flops to the byte on an H100.
RECOMPUTED_WIDTH = 768


def _glu_product(x: View, w_gate: View, w_up: View, dy: View | None, **options: Any) -> Product:
    """Describes both products as one pass over `x`, with the gate as their epilogue."""
    return Product(((x, w_gate, w_up),), reference.glu_epilogue(x.dtype, dy, fused=True, **options))


def _glu_input_product(d_gate: View, w_gate: View, d_up: View, w_up: View, **options: Any) -> Product:
    return Product(((d_gate, w_gate), (d_up, w_up)), Epilogue.plain(options["out_dtype"] or d_gate.dtype))


def _glu_weights_product(x: View, d_gate: View, d_up: View, **_: Any) -> Product:
    return Product(((x, d_gate, d_up),), Epilogue.plain(x.dtype, x.dtype))


def recomputes(x: View, w_gate: View, w_up: View, options: Mapping[str, Any]) -> bool:
    """Whether the backward multiplies again. That saves bytes only in a kernel, as XLA stores products."""
    current = settings.current()
    if x.shape[-1] > RECOMPUTED_WIDTH or current.device is None or any_quantized(x, w_gate, w_up):
        return False
    x = x.reshape(*x.shape[: w_gate.ndim - 2], math.prod(x.shape[w_gate.ndim - 2 : -1]), x.shape[-1])
    batch = jnp.broadcast_shapes(x.shape[:-2], w_gate.shape[:-2])
    dy = view(jax.ShapeDtypeStruct((*batch, x.shape[-2], w_gate.shape[-1]), x.dtype))
    problem = Problem.of(GATE_GRADIENTS, (x, w_gate, w_up, dy), options, current.device)
    return choose(problem, None, current).kernel is not None


def _glu_forward(context: Context, x: View, w_gate: View, w_up: View, _: None) -> Any:
    if context.options["slopes"] or recomputes(x, w_gate, w_up, context.options):
        return GATED.saveable((x, w_gate), context.launch(x, w_gate, w_up, None)), (x, w_gate, w_up, None)
    result, *products = GATED.saveable((x, w_gate), context.launch(x, w_gate, w_up, None, slopes=True))
    return result, (x, w_gate, w_up, products)


def _glu_backward(
    context: Context,
    saved: tuple[View, View, View, Sequence[Array] | None],
    dy: Any,
    on_shards: Step = directly,
) -> Gradients:
    *factors, products = saved
    if context.options["slopes"]:  # The caller has taken the first result's gradient into the others'.
        cotangents = dy[1:]
    elif products is not None:
        cotangents = reference.gate_gradients(dy, *products, hidden=False, **context.options)[:2]
    else:
        return _glu_products(context, factors, GATE_GRADIENTS(*factors, dy, **context.options), paired=True)
    return on_shards(functools.partial(_glu_products, context), factors, cotangents)


def _glu_products(
    context: Context, factors: Sequence[View], cotangents: Sequence[Array], paired: bool = False
) -> Gradients:
    """Takes both products' cotangents. If `paired`, one launch may give both weights' gradients."""
    (x, w_gate, w_up), (d_gate, d_up) = factors, map(view, cotangents)
    wanted, precision = context.wanted, context.options["precision"]
    terms = d_gate, w_gate.mT, d_up, w_up.mT
    dx = None
    if wanted.x and any_quantized(
        w_gate, w_up
    ):  # Their kernel takes one term, and adds the other as a residual.
        linear = {"activation": None, "slope": None, "precision": precision}
        first = MATMUL(*terms[:2], None, None, batch_dims=x.ndim - 3, out_dtype=unrounded(x), **linear)
        dx = summed_to(x, MATMUL, *terms[2:], None, view(first), **linear)
    elif wanted.x:
        dx = summed_to(x, INPUT_GRADIENT, *terms, precision=precision)
    like_products = w_gate.shape[:-2] == d_up.shape[:-2] and not any(map(is_transposed, (w_gate, w_up)))
    if paired and wanted.w_gate and wanted.w_up and like_products:
        # A narrow gradient has too few tiles for the SMs, so two at once need half the split-K factor.
        return dx, *WEIGHT_GRADIENTS(x.mT, d_gate, d_up, batch_dims=x.ndim - 3, precision=precision), None
    dw_gate = gradient_of(w_gate, x.mT, d_gate, precision) if wanted.w_gate else None
    dw_up = gradient_of(w_up, x.mT, d_up, precision) if wanted.w_up else None
    return dx, dw_gate, dw_up, None


_GLU_AXES = "x: ... *m _k, w_gate: ... _k n, w_up: ... _k n, dy: ... *m n -> ... *m n, ... *m n"
_glu_op = functools.partial(batched_op, reference=reference.glu, kernels=(mosaic_kernel(_glu_product),))
GATED = _glu_op(
    "gated_linear_unit",
    f"{_GLU_AXES}, ... *m n",
    describe=_glu_product,
    factors=3,
    forward=_glu_forward,
    backward=_glu_backward,
    across=glu_across(MATMUL),
)
GATE_GRADIENTS = _glu_op("gated_linear_unit_backward", _GLU_AXES)
INPUT_GRADIENT = batched_op(
    "gated_linear_unit_input_gradient",
    "d_gate: ... m k, w_gate: ... k n, d_up: ... m k, w_up: ... k n -> ... m n",
    reference=reference.glu_input_gradient,
    kernels=(mosaic_kernel(_glu_input_product),),
)
WEIGHT_GRADIENTS = batched_op(
    "gated_linear_unit_weight_gradients",
    "x: ... k m, d_gate: ... m n, d_up: ... m n -> ... k n, ... k n",
    reference=reference.glu_weight_gradients,
    kernels=(mosaic_kernel(_glu_weights_product),),
)


def _hidden_product(dy: View, w_down: View, gate: View, up: View, **options: Any) -> Product:
    return Product(((dy, w_down),), reference.gate_gradient_epilogue(gate, up, fused=True, **options))


_HIDDEN_AXES = "dy: ... m k, w_down: ... k n, gate: ... m n, up: ... m n -> ... m n, ... m n"
HIDDEN_GRADIENTS = batched_op(
    "gated_mlp_backward",
    lambda hidden, **_: f"{_HIDDEN_AXES}, ... m n" if hidden else _HIDDEN_AXES,
    reference=reference.hidden_gradients,
    kernels=(mosaic_kernel(_hidden_product),),
)


def _down(problem: Problem, config: Config, *operands: View | None) -> Array:
    return MATMUL(*operands[:4], **{name: x for name, x in problem.options.items() if name != "gating"})


def _down_forward(context: Context, *operands: View | None) -> Any:
    _, w_down, _, _, gate, up = operands
    return DOWN.saveable(operands, context.launch(*operands)), (w_down, gate, up)


def _down_backward(context: Context, saved: tuple[View, View, View], dy: Array) -> Gradients:
    """One kernel gives the gradients of gate and up, and the hidden state again for that of `w_down`."""
    (w_down, gate, up), options = saved, context.options
    rounded, shared = view(dy.astype(gate.dtype)), {x: options[x] for x in ("batch_dims", "precision")}
    d_gate, d_up, *hidden = HIDDEN_GRADIENTS(
        rounded, w_down.mT, gate, up, activation=options["gating"], hidden=context.wanted.b, **shared
    )
    dw = gradient_of(w_down, view(hidden[0]).mT, rounded, options["precision"]) if context.wanted.b else None
    return None, dw, None, dy, d_gate, d_up


# The matmul of a hidden state `a` that equals `gating(gate) * up`, differentiated in those and not in `a`.
DOWN = batched_op(
    "gated_mlp",
    "a: ... *m k, b: ... k n, bias: ... n, residual: ... *m n, gate: ... *m k, up: ... *m k -> ... *m n",
    reference=lambda *operands, **options: reference.matmul(*operands[:4], **options),
    kernels=(Composite(run=_down, poisons=True),),
    forward=_down_forward,
    backward=_down_backward,
    across=down_across,
)
