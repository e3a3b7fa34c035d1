"""The loop of `linear_cross_entropy` over chunks of tokens, for ops and for plain JAX alike."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_spec import View, view
from pallas_spec.descriptors.tensor import round_up
from pallas_spec.descriptors.view import Operand
from pallas_spec.dispatch.sharding import vary, varying_axes
from pallas_spec.dtypes import wide
from pallas_spec.kernels.losses.objective import MeshAxes, Objective, Statistics, token_losses
from pallas_spec.sizes import floor_power_of_two, is_symbolic

TOKEN_TILE = 128

type LossAndGradients = tuple[Array, Array | None, Array | None]  # Unweighted losses, dx and dw.


@dataclasses.dataclass(frozen=True)
class TokenChunks:
    """`count` chunks, each of `step` tokens from every one of `groups` equal parts of the tokens.

    Where XLA splits the tokens over devices, each device then has a part of every chunk.
    """

    tokens: int
    groups: int
    step: int
    count: int

    @classmethod
    def of(cls, tokens: int, limit: int) -> "TokenChunks":
        if is_symbolic(tokens) or tokens <= limit:
            return cls(tokens, 1, tokens, 1)
        tile = min(TOKEN_TILE, floor_power_of_two(limit))
        count = pl.cdiv(tokens, limit // tile * tile)
        groups = math.gcd(tokens, tile)
        return cls(tokens, groups, round_up(pl.cdiv(tokens, count), tile) // groups, count)

    def run[S, T](
        self, visit: Callable[..., tuple[S, T]], state: S, inputs: Sequence[Array], outputs: T
    ) -> tuple[S, T]:
        """Scans `visit(state, fresh, *chunk of inputs)`, which returns the state and its chunk of `outputs`.

        The last chunk is moved back to fit. It goes first, so that what it gives for the tokens that are
        not `fresh` is overwritten.
        """
        length = self.tokens // self.groups
        grouped = lambda x: x.reshape(self.groups, -1 if x.size else length, *x.shape[1:])
        merged = lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])
        inputs, outputs = jax.tree.map(grouped, (inputs, outputs))

        def step(carry: tuple[S, T], index: Array | int) -> tuple[tuple[S, T], None]:
            state, outputs = carry
            start = jnp.minimum(index * self.step, length - self.step)
            fresh = lax.broadcasted_iota(jnp.int32, (self.groups, self.step), 1) >= index * self.step - start
            chunk = jax.tree.map(lambda x: merged(lax.dynamic_slice_in_dim(x, start, self.step, 1)), inputs)
            state, parts = visit(state, merged(fresh), *chunk)
            put = lambda whole, part: lax.dynamic_update_slice_in_dim(whole, grouped(part), start, 1)
            return (state, jax.tree.map(put, outputs, parts)), None

        carry = vary((state, outputs), varying_axes(inputs))
        if self.count == 1:
            state, outputs = step(carry, 0)[0]
        else:
            body = jax.checkpoint(step, prevent_cse=False)  # Autodiff then finds each chunk's logits again.
            state, outputs = lax.scan(body, carry, jnp.arange(self.count), reverse=True)[0]
        return state, jax.tree.map(merged, outputs)


class Steps(NamedTuple):
    """What the loop calls: ops, which choose their own backends, or their plain-JAX forms."""

    matmul: Callable[..., Array]
    statistics: Callable[..., Sequence[Array]]
    gradient: Callable[..., Array]
    fused: Callable[..., Sequence[Array]]
    pad: Callable[[Operand, int], View]  # Gives `w` the columns that the matmuls of so many chunks need.
    bind: Callable[..., Callable[..., Array]]  # Fixes `w` as the first argument of a chunk's loss.
    differentiated: bool = False  # Whether JAX may differentiate the steps themselves.


def weighted(losses: Array, weights: Array) -> Array:
    """Returns `weights * losses`, where a weight of 0 also masks a loss that is not finite."""
    return weights * jnp.where((weights == 0) & ~jnp.isfinite(losses), 0, losses)


@dataclasses.dataclass(frozen=True)
class Projection:
    """One call of a linear op: its steps, then its operands, then its options.

    With a split vocabulary, `w` is one shard, and every result is its term of a sum over `vocab_axes`.
    """

    steps: Steps
    x: Array
    w: Operand
    labels: Array
    weights: Array
    class_ids: Array | None
    objective: Objective
    logits_dtype: str
    chunk_bytes: int  # A bound on the logits and their gradient.
    vocab_axes: MeshAxes
    leading: int
    summed: bool = False  # For `loss`.
    wanted: Sequence[bool] = (False, False)  # For `gradients`: those of `x` and of `w`.

    def loss(self) -> Array:
        """Returns each token's weighted loss, or if `summed` their sum."""
        w = self.steps.pad(self.w, self._chunks.count)

        def chunk_losses(w: Operand, x: Array, labels: Array, weights: Array) -> Array:
            _, labels, logits = self._project(x, w, labels, weights)
            return token_losses(self.objective, self._statistics(logits, labels), labels)

        visit = self.steps.bind(chunk_losses, w)
        losses = jnp.zeros(self.labels.size, wide(self.x.dtype))
        _, losses = self._chunks.run(lambda _, fresh, *x: (None, visit(*x)), None, self._tokens(), losses)
        terms = weighted(self._once(losses), self.weights)
        return terms.sum() if self.summed else terms

    def gradients(self) -> LossAndGradients:
        """Returns the losses, and the gradients of their weighted sum for `x` and, in float32, for `w`.

        They are found before the loss's own cotangent is known, so in float16 they take a loss scale here,
        and that of `x` is float32 too.
        """
        steps, (x, labels, weights), (wants_dx, wants_dw) = self.steps, self._tokens(), self.wanted
        w, scaled = steps.pad(self.w, self._chunks.count), x.dtype == jnp.float16
        dx_dtype = wide(x.dtype) if scaled else x.dtype
        if scaled:
            scale = self._loss_scale(weights)
            weights = weights * scale

        def step(dw: Array | None, fresh: Array, x: Array, labels: Array, weights: Array) -> Any:
            labels = jnp.where(fresh, labels, self.objective.ignore_index)
            x, labels, logits = self._project(x, w, labels, weights)
            options = {**self._row_options(logits), "dtype": x.dtype.name}
            if self.vocab_axes:  # The shards exchange statistics between the two passes over the logits.
                statistics = self._statistics(logits, labels)
                slopes = self.objective.slopes(vary(statistics, varying_axes(logits)), labels, weights)
                d_logits = steps.gradient(logits, labels, self.class_ids, *slopes, **options)
            else:
                d_logits, *sums = steps.fused(logits, labels, weights, **options)
                statistics = Statistics(*sums)
            dx = steps.matmul(d_logits, w.T, out_dtype=dx_dtype) if wants_dx else None
            dw = steps.matmul(view(x).T, d_logits, out_dtype=wide(w.dtype), residual=dw) if wants_dw else None
            return dw, (token_losses(self.objective, statistics, labels), dx)

        dw = jnp.zeros(w.shape, wide(w.dtype)) if wants_dw and self._chunks.count > 1 else None
        outputs = jnp.zeros(x.shape[0], wide(x.dtype)), jnp.zeros(x.shape, dx_dtype) if wants_dx else None
        dw, (losses, dx) = self._chunks.run(step, dw, (x, labels, weights), outputs)
        dw = None if dw is None else dw[:, : self.w.shape[1]]
        if scaled:
            dx, dw = jax.tree.map(lambda g: g / scale, (dx, dw))
        return self._once(losses), None if dx is None else dx.reshape(self.x.shape), dw

    @property
    def _chunks(self) -> TokenChunks:
        per_token = max(self.w.shape[1], 1) * (jnp.dtype(self.logits_dtype).itemsize + self.x.dtype.itemsize)
        return TokenChunks.of(self.labels.size, max(self.chunk_bytes // per_token, 1))

    def _tokens(self) -> tuple[Array, Array, Array]:
        return self.x.reshape(self.labels.size, self.x.shape[-1]), self.labels.ravel(), self.weights.ravel()

    def _project(self, x: Array, w: Operand, labels: Array, weights: Array) -> tuple[Array, Array, Array]:
        """Returns `x`, the labels and the logits.

        A token of weight 0 that is not finite is ignored. Those are zeroed, as in dw 0 * NaN would be NaN.
        The logits need none of that, so XLA can share one chunk's between the value and its gradient.
        """
        ignore = self.objective.ignore_index
        labels = jnp.where((weights == 0) & ~jnp.isfinite(x).all(1), ignore, labels)
        zeroed, dtype = (
            jnp.where(labels[:, None] == ignore, 0, x),
            jnp.promote_types(x.dtype, self.logits_dtype),
        )
        return (
            zeroed,
            labels,
            self.steps.matmul(zeroed if self.steps.differentiated else x, w, out_dtype=dtype),
        )

    def _row_options(self, logits: Array) -> dict[str, object]:
        return {"objective": self.objective, "padding": logits.shape[1] - self.w.shape[1], "leading": 1}

    def _statistics(self, logits: Array, labels: Array) -> Statistics:
        options = self._row_options(logits)
        local = Statistics(*self.steps.statistics(logits, labels, self.class_ids, **options))
        return local.across(self.vocab_axes, self.w.shape[1]) if self.vocab_axes else local

    def _once(self, losses: Array) -> Array:
        """Returns the losses in the tokens' shape. Of a split vocabulary, only the first shard keeps them."""
        if self.vocab_axes and self.class_ids is not None:
            losses = jnp.where(self.class_ids[:1].sum() == 0, losses, 0)
        return losses.reshape(self.labels.shape)

    def _loss_scale(self, weights: Array) -> Array:
        """Returns the power of two that lifts the logits' gradient as high as is safe in float16."""
        headroom = max(14 - math.ceil(math.log2(1 + 2 * self.objective.z_loss * 2**16)), 0)
        sizes = jnp.abs(lax.stop_gradient(weights))
        largest = sizes.max(initial=2.0**-100, where=jnp.isfinite(sizes))
        exponent = lax.bitcast_convert_type(largest, jnp.int32) & 0x7F800000
        return 2.0 ** (headroom - 1) / lax.bitcast_convert_type(exponent, jnp.float32)
