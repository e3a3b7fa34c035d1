"""Norms and softmax of rows whose width is split over devices, which exchange a few numbers for each row.

No kernel can wait for another device between its passes, so XLA serves these calls.
"""

from collections.abc import Callable
from typing import Any

from pallas_spec.descriptors.view import materialize
from pallas_spec.dispatch.across import Across, MeshAxes
from pallas_spec.dispatch.fallback import served_by_xla
from pallas_spec.dispatch.launch import poisoned
from pallas_spec.dispatch.sharding import vary, varying_axes
from pallas_spec.kernels.rows import reference


def _split_width(name: str, formula: Callable[..., Any], **fixed: Any) -> Across:
    """`formula`, the op's reference, serves a split width. Whole rows go to the kernel."""

    def run(launch: Any, mesh: MeshAxes, *views: Any, **options: Any) -> Any:
        if "@width" not in mesh:
            return mesh.totals(launch(*views, **options))
        arrays = map(materialize, vary(views, varying_axes(views)))
        results = formula(*arrays, over=mesh["@width"], **options, **fixed)
        return mesh.totals(poisoned(served_by_xla(name, "devices share each row", results), views))

    return Across(run, names=lambda *_, **__: {"_width": "@width"})


def norm_across(centred: bool) -> Across:
    return _split_width("layer_norm" if centred else "rms_norm", reference.norm, centred=centred)


def norm_backward_across(centred: bool) -> Across:
    name = "layer_norm_backward" if centred else "rms_norm_backward"
    return _split_width(name, reference.norm_backward, centred=centred)


softmax_across = _split_width("softmax", reference.softmax)
softmax_backward_across = _split_width("softmax_backward", reference.softmax_backward)
