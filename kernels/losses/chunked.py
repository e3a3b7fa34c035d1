"""The loop of the linear losses over chunks of tokens, for ops and for plain JAX alike."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_spec import View, view
from pallas_spec.descriptors.tensor import round_up
from pallas_spec.descriptors.view import Operand, materialize
from pallas_spec.dispatch.sharding import vary, varying_axes
from pallas_spec.dtypes import wide
from pallas_spec.kernels.losses.objective import (
    MeshAxes,
    Objective,
    Slopes,
    Statistics,
    token_extras,
    token_losses,
)
from pallas_spec.sizes import floor_power_of_two, is_symbolic

TOKEN_TILE = 128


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

    def run[T](
        self, visit: Callable[..., tuple[Any, T]], inputs: Any, outputs: T, sums: bool = False
    ) -> tuple[Any, T]:
        """Scans `visit(sums, fresh, *chunk of inputs)`, which returns the sums and its chunk of `outputs`.

        The first call gets None for the sums. If there are `sums`, it comes before the loop, so that they
        need not be filled with zeros.

        The last chunk is moved back to fit. It goes first, so that what it gives for the tokens that are
        not `fresh` is overwritten.
        """
        length = self.tokens // self.groups
        grouped = lambda x: x.reshape(self.groups, -1 if x.size else length, *x.shape[1:])
        merged = lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])
        inputs, outputs = jax.tree.map(grouped, (inputs, outputs))

        def step(carry: tuple[Any, T], index: Array | int) -> tuple[tuple[Any, T], None]:
            state, outputs = carry
            start = jnp.minimum(index * self.step, length - self.step)
            fresh = lax.broadcasted_iota(jnp.int32, (self.groups, self.step), 1) >= index * self.step - start
            chunk = jax.tree.map(lambda x: merged(lax.dynamic_slice_in_dim(x, start, self.step, 1)), inputs)
            state, parts = visit(state, merged(fresh), *chunk)
            put = lambda whole, part: lax.dynamic_update_slice_in_dim(whole, grouped(part), start, 1)
            return (state, jax.tree.map(put, outputs, parts)), None

        carry, left = (None, vary(outputs, varying_axes(inputs))), self.count
        if sums or left == 1:
            left -= 1
            carry = step(carry, left)[0]
        if left:
            body = jax.checkpoint(step, prevent_cse=False)  # Autodiff then finds each chunk's logits again.
            carry = lax.scan(body, carry, jnp.arange(left), reverse=True)[0]
        return carry[0], jax.tree.map(merged, carry[1])


class Steps(NamedTuple):
    """What the loop calls: ops, which choose their own backends, or their plain-JAX forms."""

    matmul: Callable[..., Array]
    statistics: Callable[..., Sequence[Array]]
    gradient: Callable[..., Array]
    fused: Callable[..., Sequence[Array]]
    pad: Callable[[Operand, int], View]  # Gives `w` the columns that the matmuls of so many chunks need.
    bind: Callable[
        ..., Callable[..., Any]
    ]  # Fixes `w` and the bias as the first arguments of a chunk's work.
    is_xla: bool = False  # Then JAX may differentiate the steps, and XLA may split them over devices.


class Tokens(NamedTuple):
    """The operands that have a row for each token."""

    x: Array
    labels: Array
    weights: Any
    scale: Any  # The reciprocal of the temperature, or None. A sum takes none.
    slopes: Slopes | None


def weighted(losses: Array, weights: Array) -> Array:
    """Returns `weights * losses`, where a weight of 0 also masks a loss that is not finite."""
    return weights * jnp.where((weights == 0) & ~jnp.isfinite(losses), 0, losses)


@dataclasses.dataclass(frozen=True)
class Projection:
    """One call of a linear op: its steps, then its operands, then its options.

    With a split vocabulary, `w` is one shard. A `summed` loss and the gradient of `x` are then its terms of
    a sum over `vocab_axes`, its `Statistics` are its own, and other values of a token are the same on all.
    """

    steps: Steps
    tokens: Tokens
    w: Operand
    class_ids: Array | None
    bias: Array | None
    objective: Objective
    logits_dtype: str
    chunk_bytes: int  # A bound on the logits and their gradient.
    vocab_axes: MeshAxes
    leading: int
    summed: bool = False  # For `results`.
    wanted: Sequence[bool] = ()  # For `gradients`: those of `x`, of `w` and, if there is one, of the bias.

    @classmethod
    def of(cls, steps: Steps, operands: Sequence[Any], options: Mapping[str, Any]) -> "Projection":
        """Takes the operands of either op, of which only `w` stays a view."""
        x, w, *rest = operands
        labels, weights, class_ids, bias, scale, *slopes = map(materialize, rest)
        given = Slopes(*slopes) if slopes and slopes[0] is not None else None
        return cls(
            steps, Tokens(materialize(x), labels, weights, scale, given), w, class_ids, bias, **options
        )

    def results(self) -> Sequence[Array | None]:
        """Returns each token's `Statistics`, or if `summed` the weighted loss and the `token_extras`."""

        def of_chunk(w: Operand, bias: Array | None, tokens: Tokens) -> Statistics:
            return self._statistics(*self._project(tokens, w, bias))

        visit = self.steps.bind(of_chunk, *self._padded())
        zeros = Statistics(**dict.fromkeys(self.objective.statistics, self._zeros()))
        _, statistics = self._chunks.run(lambda _, fresh, x: (None, visit(x)), [self._flat()], zeros)
        statistics, labels = self._unflat(statistics), self.tokens.labels
        if not self.summed:
            return tuple(statistics)
        statistics = statistics.across(self.vocab_axes, self.w.shape[1])
        losses, *extras = vary(self._values(statistics, labels), varying_axes(self.tokens))
        return self.total(losses), *extras

    def gradients(self) -> Sequence[Any]:
        """Returns the unweighted losses and the `token_extras`, then the gradients of `x`, `w` and the bias.

        Those are of the weighted sum. Given `slopes`, they are of the statistics, and the first are None.
        A sum's cotangent comes later, so in float16 they take a loss scale here, and are float32.
        """
        steps, tokens, objective = self.steps, self._flat(), self.objective
        (w, bias), (wants_dx, wants_dw, wants_bias, *_) = self._padded(), (*self.wanted, False)
        dtype, scaled = tokens.x.dtype, tokens.x.dtype == jnp.float16
        dx_dtype = wide(dtype) if scaled else dtype
        dw_dtype = dx_dtype if self._chunks.count == 1 else wide(dtype)
        if scaled:
            tokens, loss_scale = self._with_loss_scale(tokens)

        def step(sums: Any, fresh: Array, tokens: Tokens) -> Any:
            tokens = tokens._replace(labels=jnp.where(fresh, tokens.labels, objective.ignore_index))
            tokens, logits = self._project(tokens, w, bias)
            unrounded, statistics = self._gradient(tokens, logits)
            d_logits = unrounded.astype(dtype)
            dx = steps.matmul(d_logits, w.T, out_dtype=dx_dtype) if wants_dx else None
            dw, d_bias = sums or (None, None)
            if wants_dw:
                dw = steps.matmul(view(tokens.x).T, d_logits, out_dtype=dw_dtype, residual=dw)
            if wants_bias:
                d_bias = unrounded.sum(0, wide(dtype)) + (0 if d_bias is None else d_bias)
            values = [None] * 3 if statistics is None else self._values(statistics, tokens.labels)
            return (dw, d_bias) if wants_dw or wants_bias else None, [*values, dx]

        found = (tokens.slopes is None and x for x in (True, objective.logsumexp, objective.argmax))
        blank = jnp.zeros if steps.is_xla else lax.empty  # XLA could not split the latter over devices.
        outputs = [self._zeros() if x else None for x in found]
        outputs.append(blank(tokens.x.shape, dx_dtype) if wants_dx else None)
        sums, outputs = self._chunks.run(step, [tokens], outputs, sums=wants_dw or wants_bias)
        *values, dx = self._unflat(outputs)
        gradients = dx, *jax.tree.map(lambda g: g[..., : self.w.shape[1]], sums or (None, None))
        return *values, *(jax.tree.map(lambda g: g / loss_scale, gradients) if scaled else gradients)

    def total(self, losses: Array) -> Array:
        return self.once(weighted(losses, self.tokens.weights).sum())

    def once(self, values: Array) -> Array:
        """Makes what all shards of a vocabulary have found into terms of a sum: only the first keeps it."""
        if not self.vocab_axes or self.class_ids is None:
            return values
        return jnp.where(self.class_ids[:1].sum() == 0, values, 0)

    @property
    def _gradient_dtype(self) -> Any:
        """That of `x`, unless a wider bias sums the logits' gradient."""
        dtype, wants_bias = self.tokens.x.dtype, any(self.wanted[2:])
        return jnp.promote_types(dtype, self.bias.dtype) if wants_bias and self.bias is not None else dtype

    @property
    def _chunks(self) -> TokenChunks:
        dtype, logits = self.tokens.x.dtype, jnp.dtype(self.logits_dtype)
        # In `gradients`, XLA writes the gradient over the logits. JAX's own gradient of `results` takes more.
        in_place = self.steps.is_xla and logits == dtype and bool(self.summed or self.wanted)
        per_token = max(self.w.shape[1], 1) * (logits.itemsize + (0 if in_place else dtype.itemsize))
        per_token += 0 if self._gradient_dtype == dtype else self.w.shape[1] * self._gradient_dtype.itemsize
        return TokenChunks.of(self.tokens.labels.size, max(self.chunk_bytes // per_token, 1))

    def _flat(self) -> Tokens:
        labels = self.tokens.labels
        return jax.tree.map(lambda x: x.reshape(labels.size, *x.shape[labels.ndim :]), self.tokens)

    def _unflat[T](self, values: T) -> T:
        return jax.tree.map(lambda x: x.reshape((*self.tokens.labels.shape, *x.shape[1:])), values)

    def _zeros(self) -> Array:
        return jnp.zeros(self.tokens.labels.size, wide(self.tokens.x.dtype))

    def _padded(self) -> tuple[View, Array | None]:
        w = self.steps.pad(self.w, self._chunks.count)
        return w, None if self.bias is None else jnp.pad(self.bias, (0, w.shape[1] - self.w.shape[1]))

    def _project(self, tokens: Tokens, w: Operand, bias: Array | None) -> tuple[Tokens, Array]:
        """Returns the tokens and their logits.

        A token of weight 0 that is not finite is ignored. Those are zeroed, as in dw 0 * NaN would be NaN.
        A single chunk's logits do without that, so XLA can share them between the value and its gradient.
        """
        x, labels, ignore = tokens.x, tokens.labels, self.objective.ignore_index
        if tokens.weights is not None:
            labels = jnp.where((tokens.weights == 0) & ~jnp.isfinite(x).all(1), ignore, labels)
        tokens = tokens._replace(x=jnp.where(labels[:, None] == ignore, 0, x), labels=labels)
        x = tokens.x if self.steps.is_xla or self._chunks.count > 1 else x
        dtype = jnp.promote_types(x.dtype, self.logits_dtype)
        return tokens, self.steps.matmul(x, w, bias=bias, out_dtype=dtype)

    def _row_options(self, logits: Array) -> dict[str, object]:
        return {"objective": self.objective, "padding": logits.shape[1] - self.w.shape[1], "leading": 1}

    def _statistics(self, tokens: Tokens, logits: Array) -> Statistics:
        operands = logits, tokens.labels, self.class_ids, tokens.scale
        return Statistics(*self.steps.statistics(*operands, **self._row_options(logits)))

    def _gradient(self, tokens: Tokens, logits: Array) -> tuple[Array, Statistics | None]:
        """Returns that of the logits, and the whole vocabulary's statistics unless the slopes are given."""
        _, labels, weights, scale, slopes = tokens
        options, statistics = {**self._row_options(logits), "dtype": self._gradient_dtype.name}, None
        if slopes is None and not self.vocab_axes:
            d_logits, *sums = self.steps.fused(logits, labels, weights, **options)
            return d_logits, Statistics(*sums)
        if slopes is None:  # The shards exchange statistics between the two passes over the logits.
            statistics = self._statistics(tokens, logits).across(self.vocab_axes, self.w.shape[1])
            slopes = self.objective.slopes(vary(statistics, varying_axes(logits)), labels, weights)
        return self.steps.gradient(logits, labels, self.class_ids, *slopes, scale, **options), statistics

    def _values(self, statistics: Statistics, labels: Array) -> list[Any]:
        losses = token_losses(self.objective, statistics, labels)
        return [losses, *token_extras(self.objective, statistics, labels)]

    def _with_loss_scale(self, tokens: Tokens) -> tuple[Tokens, Array]:
        """Scales the gradient by the power of two that lifts it as high as is safe in float16."""
        headroom = max(14 - math.ceil(math.log2(1 + 2 * self.objective.z_loss * 2**16)), 0)
        factors = tokens.weights if tokens.slopes is None else tokens.slopes._replace(top=None)  # type: ignore[arg-type]
        sizes = sum(map(jnp.abs, jax.tree.leaves(lax.stop_gradient(factors))))
        sizes = sizes if tokens.scale is None else sizes * jnp.maximum(tokens.scale, 1)
        largest = jnp.max(sizes, initial=2.0**-100, where=jnp.isfinite(sizes))
        exponent = lax.bitcast_convert_type(largest, jnp.int32) & 0x7F800000
        loss_scale = 2.0 ** (headroom - 1) / lax.bitcast_convert_type(exponent, jnp.float32)
        factors = jax.tree.map(lambda x: x * loss_scale, factors)
        if tokens.slopes is None:
            return tokens._replace(weights=factors), loss_scale
        return tokens._replace(slopes=factors._replace(top=tokens.slopes.top)), loss_scale
