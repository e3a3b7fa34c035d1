"""The loop of `linear_cross_entropy` over chunks of tokens, for kernels and for XLA alike."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_spec import Op, View, view
from pallas_spec.descriptors.tensor import round_up
from pallas_spec.descriptors.view import Operand, materialize
from pallas_spec.dispatch.sharding import vary, varying_axes
from pallas_spec.dtypes import wide
from pallas_spec.kernels.gemm import matmul
from pallas_spec.kernels.losses.objective import Objective, Statistics
from pallas_spec.kernels.losses.ops import FUSED, GRADIENT, STATISTICS
from pallas_spec.kernels.rows.mosaic_sm80.tiling import floor_power_of_two
from pallas_spec.notes import copied

TOKEN_TILE = 128
CLASS_TILE = 64  # The tensor cores' copies need rows that are a multiple of this.


@dataclasses.dataclass(frozen=True)
class Chunks:
    """`count` chunks, each of `step` tokens from every one of `groups` equal parts of the tokens.

    Where XLA splits the tokens over devices, each device then has a share of every chunk.
    """

    tokens: int
    groups: int
    step: int
    count: int

    @classmethod
    def of(cls, tokens: int, limit: int) -> "Chunks":
        if jax.export.is_symbolic_dim(tokens) or tokens <= limit:
            return cls(tokens, 1, tokens, 1)
        tile = min(TOKEN_TILE, floor_power_of_two(limit))
        count = pl.cdiv(tokens, limit // tile * tile)
        groups = math.gcd(tokens, tile)
        return cls(tokens, groups, round_up(pl.cdiv(tokens, count), tile) // groups, count)

    def run(
        self, visit: Callable[..., Any], state: Any, inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> Any:
        """`visit(state, fresh, *chunk of inputs)` returns the state and its chunk of each output.

        The last chunk is moved back to fit. It goes first, so that what it gives for the tokens that are
        not `fresh` is overwritten.
        """
        length = self.tokens // self.groups
        grouped = lambda x: x.reshape(self.groups, -1 if x.size else length, *x.shape[1:])
        merged = lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])
        inputs, outputs = jax.tree.map(grouped, (inputs, outputs))

        def step(carry: Any, index: Any) -> tuple[Any, None]:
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
            state, outputs = lax.scan(step, carry, jnp.arange(self.count), reverse=True)[0]
        return state, jax.tree.map(merged, outputs)


@jax.custom_jvp
def _through(w: jax.Array, wide_w: jax.Array) -> jax.Array:
    """`w`, whose gradient goes to its float32 copy, so that chunks add up there. The copy is never read."""
    return w


_through.defjvp(lambda primals, tangents: (_through(*primals), tangents[1].astype(primals[0].dtype)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Projection:
    """The loss of tokens [tokens, width] under one shard `w` of the weights.

    With a split vocabulary, every result is this shard's term of a sum over `vocab_axes`.

    Attributes:
      kernels: Whether the steps are ops, which choose their own backends, or plain JAX.
      chunk_bytes: A bound on the logits and their gradient.
    """

    kernels: bool
    objective: Objective
    logits_dtype: str
    chunk_bytes: int
    vocab_axes: tuple[Any, ...]

    def chunks(self, x: Operand, w: Operand) -> Chunks:
        per_token = max(w.shape[1], 1) * (jnp.dtype(self.logits_dtype).itemsize + x.dtype.itemsize)
        return Chunks.of(x.shape[0], max(self.chunk_bytes // per_token, 1))

    def _product(self, a: Operand, b: Operand, dtype: Any, residual: jax.Array | None = None) -> jax.Array:
        if self.kernels:
            return matmul(a, b, residual=residual, out_dtype=dtype)
        product = jnp.matmul(materialize(a), materialize(b), preferred_element_type=dtype)
        return product if residual is None else residual + product

    def _logits(self, x: jax.Array, w: Operand) -> jax.Array:
        return self._product(x, w, jnp.promote_types(x.dtype, self.logits_dtype))

    def _call(self, op: Op, *operands: Any, **options: Any) -> Any:
        return (op if self.kernels else op.reference)(
            *operands, objective=self.objective, leading=1, **options
        )

    def _padded(self, w: Operand) -> View:
        """One copy of the weights, in place of several of each chunk's logits."""
        if not self.kernels or w.shape[1] % CLASS_TILE == 0:
            return view(w)
        shape = (w.shape[0], round_up(w.shape[1], CLASS_TILE))
        return copied(w, f"the vocabulary is no multiple of {CLASS_TILE}", shape)

    def _visible(self, x: jax.Array, labels: jax.Array, weights: jax.Array) -> jax.Array:
        """A token that does not count still meets the weights' gradient, where 0 * NaN would be NaN."""
        ignored, weightless = labels == self.objective.ignore_index, weights == 0
        return jnp.where(ignored[:, None] | (weightless[:, None] & ~jnp.isfinite(x)), 0, x)

    def _statistics(self, logits: jax.Array, labels: jax.Array, numbers: Any, padding: int) -> Statistics:
        statistics = Statistics(*self._call(STATISTICS, logits, labels, numbers, padding=padding))
        return statistics.across(self.vocab_axes) if self.vocab_axes else statistics

    def _term(self, losses: jax.Array, numbers: Any) -> jax.Array:
        return jnp.where(numbers[:1].sum() == 0, losses, 0) if self.vocab_axes else losses

    def losses(
        self, x: jax.Array, w: Operand, labels: jax.Array, weights: jax.Array, numbers: Any
    ) -> jax.Array:
        """Of each token, before weighting. In plain JAX, its gradient finds each chunk's logits again."""
        padded = self._padded(w)

        def chunk_losses(w: Operand, x: jax.Array, labels: jax.Array, weights: jax.Array) -> jax.Array:
            logits = self._logits(self._visible(x, labels, weights), w)
            return self.objective.losses(self._statistics(logits, labels, numbers, padding), labels)

        padding = padded.shape[1] - w.shape[1]
        if self.kernels:
            visit = lambda *chunk: chunk_losses(padded, *chunk)
        else:
            narrow, wide_w = lax.stop_gradient(w), materialize(w).astype(wide(w.dtype))
            visit = jax.checkpoint(lambda *chunk: chunk_losses(_through(narrow, wide_w), *chunk))
        step = lambda _, fresh, *chunk: (None, [visit(*chunk)])
        _, [losses] = self.chunks(x, w).run(
            step, None, [x, labels, weights], [jnp.zeros(x.shape[0], wide(x.dtype))]
        )
        return self._term(losses, numbers)

    def gradients(
        self,
        x: jax.Array,
        w: Operand,
        labels: jax.Array,
        weights: jax.Array,
        numbers: Any,
        wanted: Sequence[bool],
    ) -> tuple[Any, Any, Any]:
        """`losses`, and the gradients of their weighted sum for `x` and, in float32, for `w`.

        They are found before the loss's own cotangent is known, so in float16 they take a loss scale here,
        and that of `x` is float32 too.
        """
        padded, scaled = self._padded(w), x.dtype == jnp.float16
        padding, dx_dtype = padded.shape[1] - w.shape[1], wide(x.dtype) if scaled else x.dtype
        if scaled:
            scale = self._loss_scale(weights)
            weights = weights * scale

        def step(dw: Any, fresh: jax.Array, x: jax.Array, labels: jax.Array, weights: jax.Array) -> Any:
            labels = jnp.where(fresh, labels, self.objective.ignore_index)
            x = self._visible(x, labels, weights)
            logits = self._logits(x, padded)
            options = {"padding": padding, "dtype": x.dtype.name}
            if self.vocab_axes:
                statistics = self._statistics(logits, labels, numbers, padding)
                slopes = self.objective.slopes(vary(statistics, varying_axes(logits)), labels, weights)
                gradient = self._call(GRADIENT, logits, labels, numbers, *slopes, **options)
            else:
                gradient, *sums = self._call(FUSED, logits, labels, weights, **options)
                statistics = Statistics(*sums)
            dx = self._product(gradient, padded.T, dx_dtype) if wanted[0] else None
            dw = self._product(view(x).T, gradient, wide(w.dtype), dw) if wanted[1] else None
            return dw, [self.objective.losses(statistics, labels), dx]

        chunks = self.chunks(x, w)
        dw = jnp.zeros(padded.shape, wide(w.dtype)) if wanted[1] and chunks.count > 1 else None
        outputs = [jnp.zeros(x.shape[0], wide(x.dtype)), jnp.zeros(x.shape, dx_dtype) if wanted[0] else None]
        dw, [losses, dx] = chunks.run(step, dw, [x, labels, weights], outputs)
        gradients = dx, None if dw is None else dw[:, : w.shape[1]]
        if scaled:
            gradients = jax.tree.map(lambda g: g / scale, gradients)
        return self._term(losses, numbers), *gradients

    def _loss_scale(self, weights: jax.Array) -> jax.Array:
        """The power of two that lifts the logits' gradient as high as is safe in float16."""
        headroom = max(14 - math.ceil(math.log2(1 + 2 * self.objective.z_loss * 2**16)), 0)
        sizes = jnp.abs(lax.stop_gradient(weights))
        largest = sizes.max(initial=2.0**-100, where=jnp.isfinite(sizes))
        exponent = lax.bitcast_convert_type(largest, jnp.int32) & 0x7F800000
        return 2.0 ** (headroom - 1) / lax.bitcast_convert_type(exponent, jnp.float32)
