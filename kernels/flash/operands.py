"""The operands of the attention ops, and the units in which they hold logits.

B is the batch, T and S count queries and keys, N and K their heads, and H and V are head sizes.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_spec.descriptors.view import Operand, View, materialize
from pallas_spec.dtypes import wide
from pallas_spec.kernels.flash import dropout, remainder
from pallas_spec.kernels.flash.masks import Mask

LOG2E = math.log2(math.e)
# A fused multiply-add leaves in the top score's exponent the rounding of `top * gain`, which from here on
# could overflow. Such rows take a gain whose products are exact. Their logits are whole numbers apart anyway.
EXACT_BELOW = 2.0**24
MAX_HEAD_SIZE = 256
TYPICAL_SPAN = 512  # Of a window or a document, whose real size is known only at run time.
LEAST_UNIT = 1e-20  # A sink divided by less could overflow.


@dataclasses.dataclass(frozen=True)
class Pattern:
    """Which positional masks a call was given. The cost models and the tuner's samples go by it."""

    causal: bool
    window: bool
    offset: bool

    def __str__(self) -> str:
        return "+".join(name for name, given in vars(self).items() if given) or "plain"

    @property
    def triangular(self) -> bool:
        return self.causal and not self.offset


class Scaling(NamedTuple):
    """How a score becomes a logit: `unit * (factor * capped(score) + bias)`.

    Every backend works on the part in brackets, and applies `unit` inside the exponential, where it is free.
    Without a bias that part is the score itself, so the largest one cancels exactly however large it is.
    """

    scale: float
    soft_cap: float | None
    factor: float
    unit: float

    @classmethod
    def of(cls, options: Mapping[str, Any], has_bias: bool = False) -> "Scaling":
        scale, soft_cap = options["scale"], options["soft_cap"]
        whole = soft_cap or scale
        unit = 1.0 if has_bias or abs(whole) < LEAST_UNIT else abs(whole)
        return cls(scale, soft_cap, whole / unit, unit)

    def in_units(self, logits: Array) -> Array:
        """Converts logits, such as sinks. Those that were finite stay so."""
        largest = jnp.finfo(logits.dtype).max
        return jnp.where(jnp.isinf(logits), logits, jnp.clip(logits / self.unit, -largest, largest))

    def logsumexp(self, lse: Array, sinks: Operand | None) -> Array:
        """The two-part `lse` operand as one number for each query: [B, T, N]. `sinks` are the caller's."""
        top, rest = jnp.unstack(lse.swapaxes(1, 3), axis=2)
        if sinks is None:
            return top * self.unit + rest
        given = materialize(sinks).astype(lse.dtype)
        if any(jax.typeof(given).sharding.spec):  # Their explicit axis may split the batch here.
            sharding = jax.typeof(top).sharding
            given = jax.sharding.reshard(given, sharding.update(spec=jax.P(sharding.spec[2])))
        clipped = jnp.isinf(given / self.unit) & jnp.isfinite(given) & (top == self.in_units(given))
        return jnp.where(clipped, given, top * self.unit + rest)


class Operands(NamedTuple):
    """Views or arrays, in the ops' order. The forward op takes those up to `seeds`."""

    q: Any  # [B, T, N, H]
    k: Any  # [B, S, K, H]
    v: Any  # [B, S, K, V]
    bias: Any = None  # Broadcasts to [B, N, T, S], as does the mask.
    mask: Any = None
    bounds: Any = None  # [B, 4]. See `Mask` for this and the ids.
    q_ids: Any = None  # [B, T]
    kv_ids: Any = None  # [B, S]
    sinks: Any = None  # [N], in the units of `Scaling`.
    seeds: Any = None  # uint32 [B, N, 2], with the option `dropout_rate`. See `dropout`.
    out: Any = None  # [B, T, N, V]. This and the next three are the forward op's results.
    # [B, N, 2, T]: the largest logit in the units of `Scaling`, and the logsumexp less that logit. In one
    # float32, the second would be lost beside huge scores or a bias of -1e9.
    lse: Any = None
    remainder: Any = None  # int32 [B, T, N, words], for a 16-bit output.
    remainder_scale: Any = None  # [B, N, T]
    dout: Any = None
    dlse: Any = None  # [B, N, T], if the caller takes the logsumexp.
    correction: Any = None  # [B, N, T]: the result of `attention_delta`.

    @property
    def inputs(self) -> tuple[Any, ...]:
        """The forward op's operands."""
        return self[: self._fields.index("out")]

    @property
    def group(self) -> int:
        """The query heads for each key head, under GQA."""
        return self.q.shape[2] // self.k.shape[2]

    def full_mask(self) -> Mask:
        """All the masks together."""
        arrays = map(materialize, (self.bounds, self.q_ids, self.kv_ids, self.mask))
        return Mask(self.q.shape[0], self.q.shape[1], self.k.shape[1], *arrays)

    def at(self, query: Array | int, key: Array | int) -> "Operands":
        """With the bounds and dropout's seeds for a block whose first query and key have these positions."""
        bounds, seeds = map(materialize, (self.bounds, self.seeds))
        if bounds is not None:
            bounds += jnp.stack([-query, -key, query - key, query - key])
        return self._replace(
            bounds=bounds, seeds=None if seeds is None else dropout.from_position(seeds, query, key)
        )

    def scaling(self, options: Mapping[str, Any]) -> Scaling:
        return Scaling.of(options, self.bias is not None)

    def gradient_dtype(self, options: Mapping[str, Any]) -> Any:
        """That of dQ, dK and dV. Blocks' terms may cancel, so with `partial` they are not rounded."""
        return wide(self.q.dtype) if options.get("partial") else self.q.dtype

    def delta(self) -> Array:
        """sum(P * dP) over the keys, taken from the output, less the logsumexp's cotangent: [B, N, T]."""
        arrays = self.out, self.remainder, self.remainder_scale, self.dout
        delta = remainder.delta(*map(materialize, arrays))
        if self.correction is not None:
            delta += materialize(self.correction).astype(delta.dtype)
        return self.less_dlse(delta)

    def less_dlse(self, rows: Array) -> Array:
        return rows if self.dlse is None else rows - materialize(self.dlse)


def nearest_power_of_two(x: float) -> float:
    return 2.0 ** round(math.log2(x))


def is_matrix(bias: View | None) -> bool:
    return bias is not None and min(bias.shape[2:]) > 1


def scaled_sinks(sinks: Operand | None, q: Operand, scaling: Scaling) -> Array | None:
    """The ops' `sinks` operand."""
    return None if sinks is None else scaling.in_units(materialize(sinks).astype(wide(q.dtype)))
