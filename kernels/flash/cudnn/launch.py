"""cuDNN's attention between two guards, since it promises nothing for masked NaN or for empty rows.

The first zeroes what is not finite, and padding. The second gives NaN to the tokens that see a value that is
not finite, and zeros to those that see nothing. A call with no mask needs neither.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_spec.descriptors.view import View, materialize
from pallas_spec.kernels.flash import reference
from pallas_spec.kernels.flash.cudnn.binding import at_lowering
from pallas_spec.kernels.flash.masks import Mask
from pallas_spec.kernels.flash.operands import Operands
from pallas_spec.kernels.flash.products import finite_part
from pallas_spec.kernels.flash.reference import non_finite_rows
from pallas_spec.notes import after_kernel, copied
from pallas_spec.op import Config, Problem

_NOTE = "NaN for the tokens that see one and zeros for those that see nothing, around cuDNN"


def forward(problem: Problem, _: Config, *operands: View | None) -> tuple[Array]:
    x, options = Operands(*operands), problem.options
    mask, for_gradient = x.full_mask().on_host(options["diagonals"]), options.get("for_gradient")
    q, k, v = _cleaned(x.q, mask, for_gradient), *(_cleaned(y, mask.transposed()) for y in (x.k, x.v))

    def cudnn(q: Array, k: Array, v: Array, *bounds: Array) -> list[Array]:
        attend = functools.partial(_attend, options, bounds)
        # As the backward calls it, so that XLA makes the two calls one.
        return [jax.vjp(attend, q, k, v)[0] if for_gradient else attend(q, k, v)]

    def plain(q: Array, k: Array, v: Array, *bounds: Array) -> tuple[Array, ...]:
        return reference.forward(q, k, v, None, None, *bounds, **options)

    (out,) = at_lowering(cudnn, None if options["on_cudnn"] else plain, [q], q, k, v, *_bounds(x))
    if not mask.hides_anything:
        return (out,)
    bad = _bad_queries(x, mask, for_gradient)
    return (after_kernel(_NOTE, functools.partial(_restored, mask))(out, bad),)


def gradients(problem: Problem, _: Config, *operands: View | None) -> tuple[Array, ...]:
    """Returns dQ, dK and dV."""
    x = Operands(*operands)
    mask = x.full_mask().on_host(problem.options["diagonals"])
    q, dout = _cleaned(x.q, mask), _cleaned(x.dout, mask)
    k, v = (_cleaned(y, mask.transposed()) for y in (x.k, x.v))

    def cudnn(q: Array, k: Array, v: Array, dout: Array, *bounds: Array) -> Any:
        return jax.vjp(functools.partial(_attend, problem.options, bounds), q, k, v)[1](dout)

    if not mask.hides_anything:
        return tuple(at_lowering(cudnn, None, [q, k, v], q, k, v, dout))
    dq, dk, dv = at_lowering(cudnn, None, [q, k, v], q, k, v, dout, *_bounds(x))
    queries = _bad_queries(x, mask, True) | non_finite_rows(x.dout.materialize())
    keys = _sees(mask.transposed(), queries.reshape(len(q), -1, x.group, q.shape[1]).any(axis=2))

    def restore(dq: Array, dk: Array, dv: Array) -> tuple[Array, ...]:
        return _restored(mask, dq, queries), *(_restored(mask.transposed(), y, keys) for y in (dk, dv))

    return after_kernel(_NOTE, restore)(dq, dk, dv)


def _attend(options: Mapping[str, Any], bounds: tuple[Array, ...], q: Array, k: Array, v: Array) -> Array:
    masks: dict[str, Any] = {"is_causal": options["causal"]}
    if diagonals := options["diagonals"]:
        left = -diagonals[0]
        masks = {"is_causal": True, "local_window_size": (left, 0) if left < q.shape[1] - 1 else None}
    elif bounds:  # At least 1, so that cuDNN meets no row without keys.
        masks["query_seq_lengths"] = jnp.clip(bounds[0][:, 0], 1, q.shape[1])
        masks["key_value_seq_lengths"] = jnp.clip(bounds[0][:, 1], 1, k.shape[1])
    return jax.nn.dot_product_attention(q, k, v, scale=options["scale"], implementation="cudnn", **masks)


def _bounds(x: Operands) -> list[Any]:
    return [] if x.bounds is None else [materialize(x.bounds)]


def _cleaned(x: View, mask: Mask, needed: Any = True) -> Array:
    if needed and mask.hides_anything:
        return _live(mask, finite_part(copied(x, "cuDNN would let a masked NaN through").materialize()))
    return (x if x.is_whole else copied(x, "cuDNN takes whole arrays")).materialize()


def _bad_queries(x: Operands, mask: Mask, own: Any) -> Array:
    """Those that see a key or value that is not finite, or with `own` are such themselves: [B, N, T]."""
    bad = _sees(mask, non_finite_rows(x.k.materialize()) | non_finite_rows(x.v.materialize()))
    bad = jnp.repeat(bad, x.group, axis=1)
    return bad | non_finite_rows(x.q.materialize()) if own else bad


def _sees(mask: Mask, marked: Array) -> Array:
    """Whether each row sees a marked column: [B, heads, columns] to [B, heads, rows]."""
    before = jnp.cumulative_sum(marked, axis=2, dtype=jnp.int32, include_initial=True)
    lo, hi = (jnp.take_along_axis(before, y[:, None], 2, mode="clip") for y in mask.intervals()[:2])
    return lo < hi


def _live(mask: Mask, x: Array) -> Array:
    """Zeroes the tokens whose rows of the mask are empty."""
    lo, hi, _ = mask.intervals()
    return jnp.where((lo < hi)[..., None, None], x, 0)


def _restored(mask: Mask, x: Array, bad: Array) -> Array:
    return _live(mask, jnp.where(bad.swapaxes(1, 2)[..., None], jnp.nan, x))
