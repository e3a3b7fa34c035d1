"""`softmax`, and the running sum of exponentials that the losses share."""

import operator
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from pallas_spec import Context, Op, View, entry, view
from pallas_spec.dtypes import require_floats, wide
from pallas_spec.kernels.rows.job import Job, leading_dims, row_axes
from pallas_spec.kernels.rows.skeleton import row_kernel
from pallas_spec.kernels.rows.sweeps import Piece, Rows
from pallas_spec.views import Operand

RESULT_NAME = "softmax_result"
LOWEST = float(jnp.finfo(jnp.float32).min)  # Finite, so that a piece that is all -inf gives 0 and not NaN.


@entry("axis", "config")
def softmax(x: Operand, axis: int = -1, *, config: Mapping[str, Any] | None = None) -> jax.Array:
    """`jax.nn.softmax` along one axis of an array or a view, in float32, rounded to the dtype of `x`."""
    require_floats("softmax", x=x)
    if not hasattr(axis, "__index__"):
        raise TypeError(f"softmax: `axis` is one integer, but got {axis!r}. Reshape to merge several axes.")
    if not -x.ndim <= axis < x.ndim:
        raise IndexError(f"softmax: `axis` names a dimension of shape {x.shape}, but got {axis}.")
    axis = operator.index(axis) % x.ndim
    moved = view(x).transpose(*(d for d in range(x.ndim) if d != axis), axis)
    return jnp.moveaxis(SOFTMAX(moved, leading=leading_dims(moved), config=config), -1, axis)


def add_exponentials(
    piece: Piece, values: jax.Array, highest: jax.Array, top: jax.Array, total: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Advances each row's maximum `top`, and its sum `total` of exp(value - top), over one piece.

    `highest` is the maximum of `values`, which the caller finds more cheaply before it widens them.
    """
    new_top = jnp.maximum(top, highest)
    return new_top, total * jnp.exp(top - new_top) + piece.sum(jnp.exp(values - piece.spread(new_top)))


def _reference(x: jax.Array, **_: Any) -> jax.Array:
    return jax.nn.softmax(x.astype(wide(x.dtype))).astype(x.dtype)


def _describe(x: View, **_: Any) -> Job:
    return Job(
        inputs={"x": x},
        outputs={"y": x.dtype},
        kept=("x",),
        live=0.6,
        work=13,
        approx_math=x.dtype.itemsize < 4,
    )


def _program(rows: Rows, **_: Any) -> None:
    highest = lambda piece: piece.max(piece.load("x"))
    if rows.cut.streamed:
        step = lambda state, piece: add_exponentials(piece, piece["x"], highest(piece), *state)
        top, total = rows.fold(step, (rows.full(LOWEST), rows.full(0)))
    else:  # With the maximum found first, both sweeps take the same exponentials, and those are made once.
        top = rows.fold(lambda top, piece: jnp.maximum(top, highest(piece)), rows.full(LOWEST))
        total = rows.fold(lambda total, piece: total + piece.sum(_exponentials(piece, top)), rows.full(0))
    share = 1 / total
    rows.write(lambda piece: {"y": _exponentials(piece, top) * piece.spread(share)})


def _exponentials(piece: Piece, top: jax.Array) -> jax.Array:
    return jnp.exp(piece["x"] - piece.spread(top))


def _gradient_reference(y: jax.Array, dy: jax.Array, **_: Any) -> jax.Array:
    p, slope = y.astype(wide(y.dtype)), dy.astype(wide(y.dtype))
    mean = (p * slope).sum(-1, keepdims=True) / p.sum(-1, keepdims=True)
    return (p * (slope - mean)).astype(y.dtype)


def _describe_gradient(y: View, dy: View, **_: Any) -> Job:
    return Job(inputs={"y": y, "dy": dy}, outputs={"dx": y.dtype}, kept=("y", "dy"), live=0.75, work=12)


def _gradient_program(rows: Rows, **_: Any) -> None:
    """The rounded probabilities do not sum to 1. Dividing by their sum keeps a peak's gradient accurate."""
    weighted, mass = rows.means(lambda piece: [piece["y"] * piece["dy"], piece["y"]], 2)
    mean = weighted / mass
    centred = lambda piece: piece["dy"] - piece.spread(mean)
    if rows.cut.job.outputs["dx"] != jnp.float32:
        rows.write(lambda piece: {"dx": piece["y"] * centred(piece)})
        return
    # At a peak dy cancels against the mean, whose rounding float32 would show. Another sweep measures it.
    error = rows.means(lambda piece: [piece["y"] * centred(piece)], 1)[0] / mass
    rows.write(lambda piece: {"dx": piece["y"] * (centred(piece) - piece.spread(error))})


def _forward(context: Context, x: View) -> tuple[jax.Array, jax.Array]:
    y = checkpoint_name(context.launch(x), RESULT_NAME)
    return y, y


SOFTMAX_BACKWARD = Op(
    name="softmax_backward",
    reference=_gradient_reference,
    axes=row_axes("y: ... _width, dy: ... _width -> ... _width"),
    bucketed=("rows",),
    untuned=("leading",),
    kernels=[row_kernel(_describe_gradient, _gradient_program, "dx")],
    sample=lambda problem, views, rng: (view(_reference(views[0].materialize())), views[1]),
)
SOFTMAX = Op(
    name="softmax",
    reference=_reference,
    axes=row_axes("x: ... _width -> ... _width"),
    bucketed=("rows",),
    untuned=("leading",),
    kernels=[row_kernel(_describe, _program, "y")],
    forward=_forward,
    backward=lambda context, y, dy: [SOFTMAX_BACKWARD(y, dy, **context.options)],
)
