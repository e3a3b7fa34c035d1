"""The attention kernel behind the signature that Flax's attention layers call."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from flax.nnx.nn import dtypes
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_spec import kernels
from pallas_spec.dispatch.fallback import served_by_xla
from pallas_spec.dtypes import FLOATS, wide
from pallas_spec.kernels.layers.dot import names_an_algorithm


def attention_fn(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    module: nnx.Module | linen.Module | None = None,
    *,
    is_causal: bool = False,
    rope: nnx.RoPE | None = None,
    input_positions: Array | None = None,
    promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Callable[..., Array] | None = None,
    qk_attn_weights_einsum: Callable[..., Array] | None = None,
    attn_weights_value_einsum: Callable[..., Array] | None = None,
) -> Array:
    """Attends, as the `attention_fn=` of `nnx.MultiHeadAttention` and `linen.MultiHeadDotProductAttention`.

    The parameters are those of Flax's `dot_product_attention`, in both its forms, and of
    `nnx.dot_product_attention_with_rope`. Each has to be named, as Linen passes only those that it finds.
    A query whose keys are all masked gives zeros, where Flax gives the mean of the masked values.
    Dropout runs inside the kernel, and a key draws another mask than Flax's.
    """
    query, key, value = promote_dtype((query, key, value), dtype=dtype)
    if isinstance(dropout_rate, jax.core.Tracer):
        raise TypeError("attention_fn: `dropout_rate` is compiled in, but got a traced one. Pass a number.")
    if not 0 <= dropout_rate <= 1:
        raise ValueError(f"attention_fn: `dropout_rate` is from 0 to 1, but got {dropout_rate}.")
    if dropout_rate and not deterministic and dropout_rng is None:
        raise ValueError(
            f"attention_fn: dropout needs a `dropout_rng`, but got none with dropout_rate={dropout_rate}. "
            f"Pass a key, or deterministic=True."
        )
    if (is_causal or rope) and mask is not None and query.shape[-3] == 1 < key.shape[-3]:
        raise ValueError(
            f"attention_fn: `is_causal` and `rope` need the query's place among the keys, but got one query "
            f"and a cache of {key.shape[-3]}, for which Flax passes none. When decoding, leave `is_causal` "
            f"to the cache's mask, and rotate keys before they are cached."
        )
    query, key = (_rotated(x, rope, input_positions) for x in (query, key))
    mask = None if mask is None else jnp.asarray(mask, bool)
    einsums: dict[str, Any] = {
        "einsum_dot_general": einsum_dot_general,
        "qk_attn_weights_einsum": qk_attn_weights_einsum,
        "attn_weights_value_einsum": attn_weights_value_einsum,
    }
    obstacles = {
        "the attention weights are to be sown": module is not None,
        "the layer has its own einsum": any(einsum is not None for einsum in einsums.values()),
        f"no kernel follows precision={precision}": names_an_algorithm(precision)
        or (precision is not None and query.dtype == jnp.float32),
        f"no kernel takes {query.dtype}": query.dtype not in FLOATS,
    }
    if not any(obstacles.values()):
        if bias is not None and (bias := jnp.asarray(bias)).dtype not in FLOATS:
            bias = bias.astype(jnp.float32)
        rate = 0.0 if deterministic else dropout_rate
        options: dict[str, Any] = {
            "is_causal": is_causal,
            "dropout_rate": rate,
            "broadcast_dropout": broadcast_dropout,
        }
        out = _attend(query, key, value, bias, mask, dropout_rng if rate else None, **options)
        return out.astype(wide(out.dtype)) if force_fp32_for_softmax else out

    if is_causal:
        causal = jnp.tri(query.shape[-3], key.shape[-3], dtype=bool)
        mask = causal if mask is None else mask & causal
    dropout = broadcast_dropout, dropout_rng, dropout_rate, deterministic
    common: Any = (bias, mask, *dropout, dtype, precision, module)
    if isinstance(module, nnx.Module):
        out = nnx.dot_product_attention(query, key, value, *common)
    else:  # Unlike NNX's, this form always heeds `precision`. It has no GQA.
        if (group := query.shape[-2] // key.shape[-2]) > 1:
            key, value = (_repeat_heads(x, group) for x in (key, value))
        own = {**einsums, "force_fp32_for_softmax": force_fp32_for_softmax}
        out = linen.dot_product_attention(query, key, value, *common, **own)
    if mask is not None:
        sighted = jnp.atleast_2d(jnp.atleast_1d(mask).any(-1))
        out = jnp.where(sighted.mT[..., None], out, 0)
    return served_by_xla("attention_fn", next(why for why, holds in obstacles.items() if holds), out)


def _repeat_heads(x: Array, group: int) -> Array:
    """Repeats each head. Unlike `jnp.repeat`, it keeps an explicit sharding of the heads."""
    *leading, heads, size = x.shape
    return jnp.broadcast_to(x[..., None, :], (*leading, heads, group, size)).reshape(*leading, -1, size)


def _rotated(x: Array, rope: nnx.RoPE | None, positions: Array | None) -> Array:
    has_tables = getattr(rope, "cached_sin", None) is not None and positions is None
    if type(rope) is nnx.RoPE and not has_tables:
        return kernels.rope(x, jnp.arange(x.shape[-3]) if positions is None else positions, theta=rope.theta)
    if rope is not None:
        rotated = jax.vmap(rope, (-2, None), -2)(x, positions).astype(x.dtype)
        why = "has tables of its own" if has_tables else "may rotate in its own way"
        return served_by_xla("rope", f"{type(rope).__name__} {why}", rotated)
    if positions is not None:
        raise ValueError(
            "attention_fn: `input_positions` are for rotary embeddings, but got no `rope`. "
            "Pass attention_fn=functools.partial(layers.attention_fn, rope=nnx.RoPE())."
        )
    return x


def _attend(query: Array, key: Array, value: Array, bias: Any, mask: Any, rng: Any, **options: Any) -> Array:
    """Calls the kernel, which takes one batch dimension. vmap folds any others into that."""
    if query.ndim <= 4:
        return kernels.attention(query, key, value, bias, mask, dropout_key=rng, **options)

    def split(x: Array | None) -> tuple[Array | None, int | None]:
        if x is None or x.ndim < query.ndim:
            return x, None
        return (x[0], None) if len(x) == 1 else (x, 0)

    (bias, bias_axis), (mask, mask_axis) = split(bias), split(mask)
    rng_axis = None
    if rng is not None and not options["broadcast_dropout"]:
        rng, rng_axis = jax.random.split(rng, len(query)), 0
    mapped = jax.vmap(lambda *args: _attend(*args, **options), (0, 0, 0, bias_axis, mask_axis, rng_axis))
    return mapped(query, key, value, bias, mask, rng)
