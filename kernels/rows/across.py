"""Norms and softmax of rows whose width is split over devices, which exchange a few numbers for each row.

No kernel can wait for another device between its passes, so XLA serves these calls.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_spec.descriptors.view import materialize
from pallas_spec.dispatch.across import Across, MeshAxes
from pallas_spec.dispatch.fallback import served_by_xla
from pallas_spec.dispatch.launch import poisoned
from pallas_spec.dispatch.sharding import vary, varying_axes
from pallas_spec.dtypes import wide


def _split_width(name: str, formula: Callable[..., Any]) -> Across:
    """`formula(over, *arrays, **options)` serves a split width. Whole rows go to the kernel."""

    def run(launch: Any, mesh: MeshAxes, *views: Any, **options: Any) -> Any:
        if "@width" not in mesh:
            return mesh.totals(launch(*views, **options))
        arrays = map(materialize, vary(views, varying_axes(views)))
        results = served_by_xla(name, "devices share each row", formula(mesh["@width"], *arrays, **options))
        return mesh.totals(poisoned(results, views))

    return Across(run, names=lambda *_, **__: {"_width": "@width"})


def _widened(x: Array) -> Array:
    return x.astype(wide(x.dtype))


def _sum(x: Array, over: Any) -> Array:
    return lax.psum(x.sum(-1, keepdims=True), over)


def _mean(x: Array, over: Any) -> Array:
    return _sum(x, over) / (x.shape[-1] * lax.axis_size(over))


def _standardized(x: Array, over: Any, centred: bool, eps: float) -> tuple[Array, Array]:
    """Returns the rows before their scale and offset, and the factor that normed them."""
    x = _widened(x)
    x = x - _mean(x, over) if centred else x
    factor = lax.rsqrt(_mean(jnp.square(x), over) + eps)
    return x * factor, factor


def norm_across(centred: bool) -> Across:
    def norm(over: Any, x: Array, residual: Any, scale: Any, offset: Any, *, eps: float, **_: Any) -> Any:
        total = x if residual is None else lax.optimization_barrier(x + residual)  # It is normed as rounded.
        y, _factor = _standardized(total, over, centred, eps)
        y = y if scale is None else y * scale.astype(y.dtype)
        y = y if offset is None else y + offset.astype(y.dtype)
        return y.astype(x.dtype), None if residual is None else total

    return _split_width("layer_norm" if centred else "rms_norm", norm)


def norm_backward_across(centred: bool) -> Across:
    def gradients(over: Any, x: Array, scale: Any, dy: Array, d_total: Any, **options: Any) -> Any:
        (y, factor), dy = _standardized(x, over, centred, options["eps"]), _widened(dy)
        scaled = dy if scale is None else dy * scale.astype(dy.dtype)
        dx = scaled - y * _mean(scaled * y, over)
        dx = (dx - _mean(scaled, over) if centred else dx) * factor
        sums = {"d_scale": dy * y, "d_offset": dy}
        return (
            (dx if d_total is None else dx + d_total).astype(x.dtype),
            *(t.sum(range(x.ndim - 1)) if name in options["sums"] else None for name, t in sums.items()),
        )

    return _split_width("layer_norm_backward" if centred else "rms_norm_backward", gradients)


def _probabilities(over: Any, x: Array) -> Array:
    x = _widened(x)
    terms = jnp.exp(x - lax.pmax(lax.stop_gradient(x).max(-1, keepdims=True), over))
    return terms / _sum(terms, over)


def _softmax_gradient(over: Any, y: Array, dy: Array, *, from_logits: bool = False, **_: Any) -> Array:
    p, dp = _probabilities(over, y) if from_logits else _widened(y), _widened(dy)
    return (p * (dp - _sum(p * dp, over))).astype(y.dtype)


softmax_across = _split_width("softmax", lambda over, x, **_: _probabilities(over, x).astype(x.dtype))
softmax_backward_across = _split_width("softmax_backward", _softmax_gradient)
