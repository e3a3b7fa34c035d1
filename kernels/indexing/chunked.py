"""`gather` and `scatter`: the ops on a flat array, their gradients and their public functions."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_spec import Op
from pallas_spec.cache_key import Static
from pallas_spec.descriptors.scatter import Chunks, ScatterDesc
from pallas_spec.descriptors.view import Operand, View, materialize, view
from pallas_spec.dispatch.entry import entry
from pallas_spec.dtypes import cast
from pallas_spec.kernels.indexing import reference
from pallas_spec.kernels.indexing.mosaic_sm80 import copy, heuristics
from pallas_spec.kernels.indexing.segments import live_lanes, survivors, write_runs
from pallas_spec.notes import reshaped
from pallas_spec.op import Config, Context, Kernel, Problem


def gather(
    desc: ScatterDesc,
    fill: float = 0,
    *,
    deterministic: bool = False,
    config: Mapping[str, Any] | None = None,
) -> Array:
    """Reads each lane's chunk: [*lanes, chunk_size].

    A chunk that does not lie wholly inside the array reads NaN, or the minimum for integers.

    Args:
      desc: The lanes.
      fill: What masked lanes read.
      deterministic: Sum the gradient in a fixed order on every backend. The kernel always does.
      config: Values for the kernel's config, in place of the tuned ones.
    """
    _require_lanes("gather", desc)
    return _gather(desc, fill=fill, deterministic=deterministic, config=config)


@entry("fill", "deterministic", "config")
def _gather(desc: ScatterDesc, *, fill: float, deterministic: bool, config: Any) -> Array:
    _require_representable(fill, desc.dtype)
    with _addressing(desc):
        lanes = desc.on_base()
        return gather_op(
            lanes.x,
            lanes.offsets,
            lanes.mask,
            chunk=lanes.chunk_size,
            stride=lanes.stride,
            fill=fill,
            deterministic=bool(deterministic),
            config=config,
        ).reshape(desc.shape)


def scatter(
    desc: ScatterDesc,
    values: Operand,
    mode: str = "set",
    *,
    deterministic: bool = False,
    config: Mapping[str, Any] | None = None,
) -> Array:
    """Writes each lane's chunk, and returns the updated array: for a view, its whole base.

    It works in place where the array is donated. A masked lane writes nothing, and nor does one whose
    chunk does not lie wholly inside the array.

    Args:
      desc: The lanes.
      values: [*lanes, chunk_size], in the array's dtype. Floats are cast to it.
      mode: With "set", the last lane that covers an element wins it. With "add", all are summed in
        float32 and rounded once.
      deterministic: Sum in a fixed order on every backend. The kernel always does.
      config: Values for the kernel's config, in place of the tuned ones.
    """
    _require_lanes("scatter", desc)
    return _scatter(desc, view(values), mode=mode, deterministic=deterministic, config=config)


@entry("mode", "deterministic", "config")
def _scatter(desc: ScatterDesc, values: View, *, mode: str, deterministic: bool, config: Any) -> Array:
    if mode not in ("set", "add"):
        raise ValueError(f'scatter: `mode` is "set" or "add", but got {mode!r}.')
    if values.shape != desc.shape:
        raise ValueError(
            f"scatter: `values` must have shape [*lanes, chunk_size] = {desc.shape}, but got {values.shape}. "
            f"Reshape or broadcast it."
        )
    if all(jnp.issubdtype(x.dtype, jnp.floating) for x in (values, desc)):
        values = cast(values, desc.dtype)
    if values.dtype != desc.dtype:
        raise TypeError(
            f"scatter: `values` must have the array's dtype {desc.dtype}, but got {values.dtype}. "
            f"Cast it with astype."
        )
    if mode == "add" and desc.dtype == jnp.bool_:
        raise TypeError('scatter: mode "add" needs numbers, but got bool. Cast the array and the values.')
    with _addressing(desc):
        lanes = desc.on_base()
        return scatter_op(
            lanes.x,
            lanes.offsets,
            lanes.mask,
            reshaped(values, lanes.shape),
            stride=lanes.stride,
            mode=mode,
            deterministic=bool(deterministic),
            config=config,
        )


def _addressing(desc: ScatterDesc) -> Any:
    """Offsets into the base of a view may need 64 bits."""
    return Chunks(0 if view(desc.x).is_whole else view(desc.x).base.size, 1, 1).arithmetic()


def _require_lanes(name: str, desc: Any) -> None:
    if not isinstance(desc, ScatterDesc):
        raise TypeError(
            f"{name} takes a ScatterDesc, but got {type(desc).__name__}. "
            f"Build one with ps.ScatterDesc(x, offsets, chunk_size)."
        )


def _require_representable(fill: Any, dtype: np.dtype) -> None:
    if not isinstance(fill, int | float | complex):
        raise TypeError(f"gather: `fill` must be one number, but got {fill!r}. For more, use jnp.where.")
    if jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype)
        if isinstance(fill, complex) or not (limits.min <= fill <= limits.max and fill == math.floor(fill)):
            raise ValueError(f"gather: `fill` must be a value of {dtype}, but got {fill}. Pass an integer.")


def _chunks(flat: Any, options: Mapping[str, Any], values: Any = None) -> Chunks:
    return Chunks(flat.size, options["chunk"] if values is None else values.shape[1], options["stride"])


def _work(problem: Problem) -> tuple[Chunks, int]:
    flat, offsets, _, *values = problem.operands
    return _chunks(flat, problem.options, *values), offsets.size


def _sample(problem: Problem, views: Any, rng: np.random.Generator) -> list[Any]:
    """Chunks that lie side by side, in random order and with repeats."""
    (chunks, count), (flat, offsets, mask, *values) = _work(problem), views
    step = -(-chunks.chunk // chunks.stride)
    last = min(chunks.count - 1, jnp.iinfo(offsets.dtype).max) // step
    offsets = jnp.asarray(rng.integers(0, last + 1, count) * step, offsets.dtype)
    return [flat, view(offsets), mask and view(jnp.ones(count, bool)), *values]


def _run_gather(problem: Problem, config: Config, *views: View | None) -> Array:
    flat, offsets, mask = map(materialize, views)
    return copy.gather(_work(problem)[0], flat, offsets, mask, problem.options["fill"], **config)


def _run_scatter(problem: Problem, config: Config, *views: View | None) -> Array:
    flat, offsets, mask, values = map(materialize, views)
    write = heuristics.writer(problem.options["mode"], config)
    return write_runs(write, flat, _work(problem)[0], offsets, mask, values)


def _forward(context: Context, flat: View, offsets: View, mask: View | None, *values: View) -> Any:
    """Keeps no data: that would cost a copy of an array that is updated in place."""
    chunks = Static(_chunks(flat, context.options, *values))
    return context.launch(flat, offsets, mask, *values), (chunks, offsets, mask)


def _gather_backward(context: Context, residuals: Any, cotangent: Array) -> tuple[Any, ...]:
    chunks, offsets, mask = residuals
    zeros = jnp.zeros(chunks.value.size, cotangent.dtype)
    options = {name: context.options[name] for name in ("stride", "deterministic")}
    return scatter_op(zeros, offsets, mask, cotangent, mode="add", **options), None, None


def _scatter_backward(context: Context, residuals: Any, cotangent: Array) -> tuple[Any, ...]:
    chunks, (offsets, mask) = residuals[0].value, map(materialize, residuals[1:])
    overwrites, dflat, dvalues = context.options["mode"] == "set", cotangent, None
    if context.wanted.values:
        live = live_lanes(chunks, offsets, mask)
        options = {"chunk": chunks.chunk, "stride": chunks.stride, "fill": 0, "deterministic": False}
        dvalues = gather_op(cotangent, offsets, live, **options)
        dvalues = jnp.where(survivors(chunks, offsets, mask), dvalues, 0) if overwrites else dvalues
    if context.wanted.x and overwrites:
        zeros = jnp.zeros((offsets.size, chunks.chunk), cotangent.dtype)
        dflat = scatter_op(cotangent, offsets, mask, zeros, **context.options)
    return dflat, None, None, dvalues


def _scatter_kernel(mode: str) -> Kernel:
    kernel = heuristics.kernel(_run_scatter, _work, adds=mode == "add")

    def unsupported(problem: Problem) -> str | None:
        return kernel.unsupported(problem) if problem.options["mode"] == mode else f"it is for mode={mode}"

    return dataclasses.replace(kernel, unsupported=unsupported)


gather_op = Op(
    name="gather",
    reference=reference.gather,
    axes="x: *_x, offsets: *lanes, mask: *lanes -> *lanes _chunk",
    kernels=(heuristics.kernel(_run_gather, _work),),
    bucketed=("lanes",),
    untuned=("fill",),
    forward=_forward,
    backward=_gather_backward,
    sample=_sample,
)
scatter_op = Op(
    name="scatter",
    reference=reference.scatter,
    axes="x: *_x, offsets: *_lanes, mask: *_lanes, values: *_lanes _chunk -> *_x",
    kernels=(_scatter_kernel("set"), _scatter_kernel("add")),
    bucketed=("_lanes",),
    forward=_forward,
    backward=_scatter_backward,
    sample=_sample,
)
