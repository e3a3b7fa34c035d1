"""`attention`: checks its arguments and reduces its many ways of masking to the few that the ops take."""

import contextlib
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pallas_spec import settings
from pallas_spec.descriptors.view import Operand, View, materialize, view
from pallas_spec.dispatch.across import Ring
from pallas_spec.dispatch.either import may_hide_mesh
from pallas_spec.dispatch.entry import entry
from pallas_spec.dispatch.sharding import mesh_of, unsplit
from pallas_spec.dtypes import require_floats, require_integers, wide
from pallas_spec.kernels.common.tanh import SOFT_CAPS
from pallas_spec.kernels.flash import across, dropout
from pallas_spec.kernels.flash.cudnn.heuristics import refusal
from pallas_spec.kernels.flash.operands import Operands, Pattern, Scaling, scaled_sinks
from pallas_spec.kernels.flash.ops import attention_forward, forward_on_ring
from pallas_spec.notes import after_kernel, copied
from pallas_spec.sizes import narrowed

_FAR = 2**29  # Past any sequence, yet safe to add three times in int32.
_NO_WINDOW = 2 * _FAR  # A side that hides nothing at any offset.


def attention(
    query: Operand,
    key: Operand,
    value: Operand,
    bias: Operand | None = None,
    mask: Operand | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool | Array = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: Any = None,
    segment_ids: Operand | tuple[Operand, Operand] | None = None,
    q_offset: Any = None,
    soft_cap: float | None = None,
    sinks: Operand | None = None,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    broadcast_dropout: bool = False,
    return_residual: bool = False,
    deterministic: bool = False,
    implementation: str | None = None,
    axis_name: Hashable = None,
    config: Mapping[str, Any] | None = None,
) -> Any:
    """Scaled dot-product attention, as `jax.nn.dot_product_attention`, that skips what is masked.

    A query sees a key if every given mask allows it. One that sees none gives zeros, and zero gradients.

    Args:
      query: [B, T, N, H], or [T, N, H] with no batch in any argument.
      key: [B, S, K, H], where K divides N.
      value: [B, S, K, V].
      bias: Added to the logits, after the soft cap. Broadcasts to [B, N, T, S].
      mask: True where a query may see a key. Broadcasts to [B, N, T, S].
      scale: Multiplies the scores. The default is 1 / sqrt(H).
      is_causal: Query i sees keys up to `q_offset + i`.
      query_seq_lengths: [B]. Queries from there on see nothing.
      key_value_seq_lengths: [B]. Keys from there on are hidden.
      local_window_size: (left, right), or one number for both: the keys seen on each side of a query.
      segment_ids: Integers [B, T], or a pair ([B, T], [B, S]). A query sees keys with an equal id.
      q_offset: The position of the first query among the keys: one integer, or [B].
      soft_cap: Turns each scaled score x into `soft_cap * tanh(x / soft_cap)`.
      sinks: [N]. One more logit for each head, whose share of the softmax is dropped.
      dropout_rate: The chance that a weight is zeroed, after the softmax. The others are divided by
        `1 - dropout_rate`. The logsumexp is that without dropout.
      dropout_key: One PRNG key, typed or raw. It draws the same mask on every backend and mesh.
      broadcast_dropout: All heads and batch entries share one dropout mask.
      return_residual: Also return the logsumexp [B, T, N], which is float32 and differentiable.
      deterministic: Sum the gradients in a fixed order, which takes a second pass. Unlike Flax's
        parameter of this name, it leaves dropout on.
      implementation: As in `jax.nn`. "xla" forces that backend. "cudnn" asks for cuDNN, gradients
        included, in the calls that it takes.
      axis_name: Inside your own `shard_map`, the mesh axis or axes that the queries' and keys' tokens are
        split over. Arrays are then a device's part. Lengths and `q_offset` count in the whole sequence.
      config: Values for the forward kernel's config, in place of the tuned ones.

    Returns:
      [B, T, N, V] in the query's dtype, and the logsumexp if it is asked for.
    """
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(
            f'attention: `implementation` is None, "xla" or "cudnn", but got {implementation!r}.'
        )
    scale = materialize(scale)  # type: ignore[arg-type]
    if isinstance(scale, jax.core.Tracer):  # The kernels' own scale is a constant.
        require_floats("attention", query=query)
        require_shape("attention", "scale", scale, ())
        scaled = materialize(query).astype(wide(query.dtype)) * scale.astype(wide(query.dtype))
        query, scale = scaled.astype(query.dtype), 1.0
    causal = is_causal if isinstance(is_causal, jax.core.Tracer) else bool(is_causal) or None
    window, positions = _window(local_window_size), (query_seq_lengths, key_value_seq_lengths, q_offset)
    alone = all(x is None for x in (*positions, segment_ids, mask))
    operands: Any = (query, key, value, bias, mask, causal, *map(_clipped, positions), window)
    operands += (_ranked(segment_ids), sinks, dropout_key, _checks(window, (*positions, segment_ids)))
    with settings.backend("xla") if implementation == "xla" else contextlib.nullcontext():
        results = _attention(
            *operands,
            diagonals=_diagonals(causal, window) if alone else None,
            reach=_reach(query, causal, window, q_offset),
            causal=causal is True and q_offset is None,
            scale=scale,
            soft_cap=soft_cap,
            dropout_rate=dropout_rate,
            broadcast_dropout=broadcast_dropout,
            out_only=not return_residual,
            asks_for_cudnn=implementation == "cudnn",
            deterministic=deterministic,
            axis_name=tuple(axis_name) if isinstance(axis_name, list) else axis_name,
            config=config,
        )
    return results if return_residual else results[0]


@entry(
    "diagonals",
    "reach",
    "causal",
    "scale",
    "soft_cap",
    "dropout_rate",
    "broadcast_dropout",
    "out_only",
    "asks_for_cudnn",
    "deterministic",
    "axis_name",
    "config",
)
def _attention(
    query: Operand,
    key: Operand,
    value: Operand,
    bias: Operand | None,
    mask: Operand | None,
    is_causal: Any,
    q_lengths: Any,
    kv_lengths: Any,
    q_offset: Any,
    window: Any,
    segment_ids: Any,
    sinks: Operand | None,
    dropout_key: Array | None,
    checks: Sequence[Array],
    *,
    diagonals: tuple[int, int] | None,
    reach: tuple[int, int] | None,
    causal: bool,
    scale: Any,
    soft_cap: float | None,
    dropout_rate: float,
    broadcast_dropout: bool,
    out_only: bool,
    asks_for_cudnn: bool,
    deterministic: bool,
    axis_name: Hashable,
    config: Mapping[str, Any] | None,
) -> tuple[Array, ...]:
    q, k, v = _heads(query, key, value)
    batch, length, heads, _ = q.shape
    scores = (batch, heads, length, k.shape[1])
    require_floats("attention", bias=bias)
    if mask is not None and view(mask).dtype != jnp.bool_:
        raise TypeError(
            f"attention: `mask` must be bool, but got {mask.dtype}. Pass `mask != 0`, or an additive mask "
            f"as `bias`."
        )

    options = logit_options("attention", q, k, scale, soft_cap, sinks)
    scaling = Scaling.of(options, bias is not None)
    options |= {
        "out_only": out_only,
        "deterministic": bool(deterministic),
        "pattern": Pattern(is_causal is not None, window is not None, q_offset is not None),
        "diagonals": diagonals,
        "reach": reach,
        "causal": causal,
    }
    seeds = _seeds(dropout_rate, dropout_key, q, broadcast_dropout)
    options["dropout_rate"] = None if seeds is None else float(dropout_rate)
    drops = dropout.Dropout.of(options | {"scaled_values": True})
    # The gradient of sinks would show the rounding of the values, so those calls find delta exactly.
    from_remainder = q.dtype.itemsize == 2 and sinks is None and settings.current().backend != "xla"
    if from_remainder and drops and drops.v_factor != 1:
        options["scaled_values"], v = True, view(_scaled_values(v, drops.v_factor))
    x = Operands(
        q,
        k,
        v,
        _broadcastable("bias", bias, scores),
        _broadcastable("mask", mask, scores),
        _bounds(batch, is_causal, q_lengths, kv_lengths, q_offset, window),
        *_segments(segment_ids, scores, axis_name),
        scaled_sinks(sinks, q, scaling),
        seeds,
    )
    if axis_name is not None:
        if settings.current().backend == "cudnn":
            raise ValueError("attention: cuDNN cannot join a ring's partial results. Leave out `axis_name`.")
        out, *lse = _over_axis(axis_name, x, config, **options, on_cudnn=False)
    else:
        on_cudnn = settings.current().backend == "cudnn" or (asks_for_cudnn and _cudnn_takes(x, options))
        with settings.backend("cudnn") if on_cudnn else contextlib.nullcontext():
            out, *lse = attention_forward(*x.inputs, **options, on_cudnn=on_cudnn, config=config)
    results = [out, *(scaling.logsumexp(x, sinks) for x in lse)]
    if checks:  # A factor, so that the gradients are NaN too.
        factor = jnp.where(jnp.stack(checks).all(), 1, jnp.nan)
        poison = after_kernel("NaN for a bad window or index", lambda *xs: [x * factor for x in xs])
        results = poison(*results)
    return tuple(x if query.ndim == 4 else x[0] for x in results)


def _over_axis(axis_name: Hashable, x: Operands, config: Mapping[str, Any] | None, **options: Any) -> Any:
    axes, mesh = axis_name if isinstance(axis_name, tuple) else (axis_name,), jax.sharding.get_abstract_mesh()
    if not axes or len(set(axes) & set(mesh.manual_axes)) != len(axes):
        raise ValueError(
            f"attention: `axis_name` names axes of an enclosing shard_map, here {mesh.manual_axes}, but got "
            f"{axis_name!r}. Outside a shard_map, leave it out: sharded tokens need no argument."
        )
    if across.has_all_keys(x):
        raise ValueError(
            f"attention: with `axis_name` there is no `bias`, and a `mask` is one row for all queries, "
            f"but got the shapes {x.bias and x.bias.shape} and {x.mask and x.mask.shape}. Gather the keys "
            f"with lax.all_gather instead, and pass `q_offset`."
        )
    run = across.gathering if across.ring_refusal(x) else forward_on_ring
    return run(functools.partial(attention_forward, config=config), Ring.of(axes, mesh), *x.inputs, **options)


def _scaled_values(v: View, factor: float) -> Array:
    """The gradient passes unchanged, as the op's own has the factor. Without it, float16 could overflow."""
    scaled = jax.custom_jvp(lambda v: (v.astype(jnp.float32) * factor).astype(v.dtype))
    scaled.defjvp(lambda primals, tangents: (scaled(*primals), *tangents))
    return scaled(copied(v, "dropout rescales the values").materialize())


def _cudnn_takes(x: Operands, options: Mapping[str, Any]) -> bool:
    """Whether it serves this call and its gradient. A backend that the caller has forced comes first."""
    now = settings.current()
    if now.backend != "auto" or now.device is None or now.device.capability[0] < 8:
        return False
    return options["out_only"] and not options["deterministic"] and not refusal(x, options, now.device)


def _heads(query: Operand, key: Operand, value: Operand) -> tuple[View, View, View]:
    require_floats("attention", query=query, key=key, value=value)
    if not query.dtype == key.dtype == value.dtype:
        raise TypeError(
            f"attention: query, key and value need one dtype, but got {query.dtype}, {key.dtype} and "
            f"{value.dtype}. Cast them with astype."
        )
    got = f"got query {query.shape}, key {key.shape} and value {value.shape}"
    if {query.ndim, key.ndim, value.ndim} - {3, 4}:
        raise ValueError(
            f"attention: operands are [batch, tokens, heads, size] or [tokens, heads, size], but {got}. "
            f"Merge further batch dimensions, or use vmap."
        )
    q, k, v = (view(x) if x.ndim == 4 else view(x)[None] for x in (query, key, value))
    if k.shape[:3] != v.shape[:3] or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        raise ValueError(
            f"attention: the shapes must be [B, T, N, H], [B, S, K, H] and [B, S, K, V], but {got}. "
            f"Pass a heads-first array as ps.view(x).transpose(0, 2, 1, 3)."
        )
    return q, k, v


def _broadcastable(name: str, x: Operand | None, scores: tuple[int, ...]) -> View | None:
    if x is None:
        return None
    if x.ndim > 4 or any(n not in (1, full) for n, full in zip(x.shape[::-1], scores[::-1])):
        raise ValueError(
            f"attention: `{name}` must broadcast to [batch, heads, queries, keys] = {scores}, but got "
            f"{x.shape}. Give it a dimension of 1 for each that it lacks."
        )
    x = view(x)[(None,) * (4 - x.ndim)]
    return x[tuple(slice(1) if isinstance(s, int) and s == 0 else slice(None) for s in x.strides)]


def _clipped(x: Any) -> Any:
    """Host integers as int32, which jit would wrap around or refuse if they were large."""
    x = max(min(x, _FAR), -_FAR) if type(x) is int else materialize(x)
    if x is None or any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x)):
        return x if x is None else jnp.asarray(x)
    x = np.asarray(x)
    return narrowed(x, -_FAR, _FAR) if x.dtype.kind in "iu" else x


def _window(size: Any) -> tuple[Any, ...] | None:
    if size is None:
        return None
    sides = tuple(size) if isinstance(size, Sequence) or np.ndim(size) else (size, size)
    if len(sides) != 2 or any(side is None or np.ndim(side) for side in sides):
        raise ValueError(
            f"attention: `local_window_size` is one integer or a pair (left, right), but got {size}. "
            f"For a side with no limit, pass the sequence's length."
        )
    sides = tuple(map(_clipped, sides))
    if any(not isinstance(side, jax.Array) and side < 0 for side in sides):
        raise ValueError(
            f"attention: the sides of `local_window_size` must be at least 0, but got {size}. For a side "
            f"with no limit, pass the sequence's length, and to move the window, pass `q_offset`."
        )
    return sides


def _checks(window: Any, integers: Any) -> list[Array]:
    """What must hold at run time: no side of the window is negative, and no view's index is out of range."""
    checks = [side >= 0 for side in window or () if isinstance(side, jax.Array)]
    leaves = jax.tree.leaves(integers, is_leaf=lambda x: isinstance(x, View))
    return checks + [idx.valid for x in leaves if isinstance(x, View) for idx in x.traced]


def _ranked(ids: Any) -> Any:
    """NumPy's 64-bit ids, such as hashes, as their ranks, which keep equality and fit 32 bits."""
    leaves = jax.tree.leaves(ids)
    if not leaves or not all(isinstance(x, np.ndarray) and x.dtype in (np.int64, np.uint64) for x in leaves):
        return ids
    ordered = np.unique(np.concatenate([x.ravel() for x in leaves]))
    return jax.tree.map(lambda x: np.searchsorted(ordered, x).astype(np.int32), ids)


def _diagonals(is_causal: Any, window: Any) -> tuple[int, int] | None:
    """The least and the greatest `key - query` that is seen, if there are limits and both are known."""
    given = [x for x in (is_causal, *(window or ())) if x is not None]
    if not given or any(isinstance(x, jax.Array) or np.result_type(x).kind not in "biu" for x in given):
        return None
    left, right = map(int, window or (_FAR, _FAR))
    return -left, min(right, 0) if is_causal else right


def _reach(query: Operand, is_causal: Any, window: Any, q_offset: Any) -> tuple[int, int] | None:
    """Like `_diagonals`, but other masks may hide more. It tells a ring which keys to fetch.

    It is compiled in, so it is left out where that could make an eager call with no ring compile again.
    """
    if (is_causal is not True and window is None) or not _may_be_on_ring(query, q_offset):
        return None
    offset = 0 if q_offset is None else _clipped(q_offset)
    known = not isinstance(offset, jax.Array) and np.size(offset) and np.result_type(offset).kind in "iu"
    sides = _diagonals(True if is_causal is True else None, window or (_NO_WINDOW, _NO_WINDOW))
    if not known or sides is None:
        return None
    return sides[0] + int(np.min(offset)), sides[1] + int(np.max(offset))


def _may_be_on_ring(query: Operand, q_offset: Any) -> bool:
    if isinstance(query, jax.Array) and not isinstance(query, jax.core.Tracer):
        return query.sharding.shard_shape(query.shape)[-3:-2] != query.shape[-3:-2]
    return mesh_of([query]) is not None or (q_offset is None and may_hide_mesh(jax.tree.leaves(query)))


def _bounds(batch: int, is_causal: Any, q_lengths: Any, kv_lengths: Any, q_offset: Any, window: Any) -> Any:
    def checked(name: str, x: Any, default: int, *shapes: tuple[int, ...]) -> Array:
        if x is None:
            return jnp.int32(default)
        require_integers("attention", **{name: x})
        require_shape("attention", name, x, *shapes)
        return narrowed(x, -_FAR, _FAR)

    lengths = [(batch,), ()] if batch == 1 else [(batch,)]
    q_limit = checked("query_seq_lengths", q_lengths, _FAR, *lengths)
    kv_limit = checked("key_value_seq_lengths", kv_lengths, _FAR, *lengths)
    offset = checked("q_offset", q_offset, 0, (), (batch,))
    left, right = (checked("local_window_size", side, _NO_WINDOW, ()) for side in window or (None, None))
    if is_causal is not None:
        require_shape("attention", "is_causal", is_causal, ())
        right = jnp.where(is_causal, jnp.minimum(right, 0), right)
    if all(x is None for x in (is_causal, q_lengths, kv_lengths, window)):
        return None
    columns = (q_limit, kv_limit, offset - left, offset + right)
    zeros = jnp.zeros(batch, jnp.int32) * sum(columns)  # So that all are split alike, under vmap too.
    return jnp.stack([x + zeros for x in columns], axis=1)


def _ranks(ids: list[Array], axis_name: Hashable) -> list[Array]:
    """Ranks among the ids of all devices keep equality, and fit 32 bits."""
    ids = unsplit(ids)
    every = jnp.concatenate([x.ravel() for x in ids])
    every = every if axis_name is None else jax.lax.all_gather(every, axis_name, tiled=True)
    return [jnp.searchsorted(jnp.sort(every), x) for x in ids]


def _segments(ids: Any, scores: tuple[int, ...], axis_name: Hashable) -> tuple[Any, Any]:
    if ids is None:
        return None, None
    batch, _, length, keys = scores
    pair = tuple(ids) if isinstance(ids, tuple | list) else (ids, ids)
    if len(pair) != 2 or (length != keys and not isinstance(ids, tuple | list)):
        raise ValueError(
            f"attention: `segment_ids` is one array if queries and keys are equally many, and otherwise a "
            f"pair, but got {jax.tree.map(jnp.shape, ids)} for {length} queries and {keys} keys. "
            f"Pass (query_ids, key_ids)."
        )
    for x, count in zip(pair, (length, keys)):
        require_integers("attention", segment_ids=x)
        require_shape("attention", "segment_ids", x, (batch, count), (1, count), (count,))
    q_ids, kv_ids = map(materialize, pair)
    if max(q_ids.dtype.itemsize, kv_ids.dtype.itemsize) > 4:
        q_ids, kv_ids = _ranks([q_ids, kv_ids], axis_name)
    q_ids, kv_ids = (jnp.broadcast_to(x.astype(jnp.int32), (batch, x.shape[-1])) for x in (q_ids, kv_ids))
    return q_ids, kv_ids


def _seeds(rate: Any, key: Any, q: View, shared: bool) -> Array | None:
    if not isinstance(rate, int | float):
        raise TypeError(f"attention: `dropout_rate` must be one number, but got {rate!r}. For none, pass 0.")
    if not 0 <= rate <= 1:
        raise ValueError(
            f"attention: `dropout_rate` is from 0 to 1, but got {rate}. Pass the chance of dropping a weight."
        )
    if not rate:
        return None
    if key is None:
        raise ValueError(
            f"attention: dropout needs a `dropout_key`, but got none with dropout_rate={rate}. Pass a new "
            f"key in each step, or dropout_rate=0 to evaluate."
        )
    with contextlib.suppress(TypeError):  # If it is no raw key.
        key = jax.random.wrap_key_data(key)
    if not isinstance(key, jax.Array) or not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        raise TypeError(
            f"attention: `dropout_key` must be a PRNG key, but got {jax.tree.map(jax.typeof, key)}. Make "
            f"one with jax.random.key(seed)."
        )
    if key.ndim:
        raise ValueError(
            f"attention: `dropout_key` must be one key, but got keys of shape {key.shape}. One key gives "
            f"each batch entry its own mask. For a key for each, use vmap."
        )
    return dropout.seeds_of(key, q.shape[0], q.shape[2], shared)


def require_shape(op: str, name: str, x: Any, *shapes: tuple[int, ...]) -> None:
    if x.shape not in shapes:
        allowed = " or ".join(map(str, dict.fromkeys(shapes)))
        raise ValueError(f"{op}: `{name}` must have shape {allowed}, but got {x.shape}. Reshape it.")


def logit_options(
    op: str, q: View, k: View, scale: Any, soft_cap: float | None, sinks: Operand | None
) -> dict[str, Any]:
    """Checks heads and sinks of q and k [_, _, heads, size], and returns the op's `scale` and `soft_cap`."""
    if k.shape[2] == 0 or q.shape[2] % k.shape[2]:
        raise ValueError(
            f"{op}: the query heads must be a multiple of the key heads, but got {q.shape[2]} and "
            f"{k.shape[2]}. Heads are the last dimension but one."
        )
    if sinks is not None:
        require_floats(op, sinks=sinks)
        require_shape(op, "sinks", sinks, (q.shape[2],))
    if soft_cap is not None and not SOFT_CAPS[0] <= float(soft_cap) <= SOFT_CAPS[1]:
        raise ValueError(
            f"{op}: `soft_cap` must be positive and finite, within {SOFT_CAPS}, but got {soft_cap}. "
            f"For no cap, pass None."
        )
    if np.ndim(scale):
        raise ValueError(f"{op}: `scale` must be one number, but got {scale}. Scale the query instead.")
    return {
        "scale": 1 / math.sqrt(max(q.shape[3], 1)) if scale is None else float(scale),
        "soft_cap": soft_cap and float(soft_cap),
    }
