"""The call of `attention` for a match, with what keeps the original's results in rows that see no key."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_spec.descriptors.view import Operand, materialize
from pallas_spec.dtypes import wide
from pallas_spec.kernels.flash import attention
from pallas_spec.kernels.rewrite.masks import Mask, Roles
from pallas_spec.kernels.rewrite.match import Match, Value
from pallas_spec.kernels.rewrite.softmaxes import Bias, Logits, Weights
from pallas_spec.kernels.rewrite.terms import Dim, Term, extent, unsliced

CHUNKS = 8  # Of queries in the slower call. Whole, its bias would take more memory than plain JAX's scores.
UNDERFLOW = 110  # exp(-110) is zero in float32.
_ONE_WHERE = "Join the masks in one jnp.where, after the biases, with the fill -jnp.inf or finfo.min."


@dataclasses.dataclass
class AttentionCall:
    """A finite fill is a logit like any other, so hidden keys have weight where no other key outweighs them.

    In a row that sees nothing, that gives the mean of the values. Where a bias or a small fill could do it in
    other rows, a test at run time picks a slower call in which the hidden keys take part.
    """

    match: Match
    roles: Roles
    mask: Mask
    logits: Logits
    weights: Weights | None = None
    rows_tested: bool = False  # Whether the caller makes sure at run time that every query sees a key.

    def replacement(self, qkv: Sequence[Term], kv_heads: Dim, size: Dim, features: Dim, dtype: Any) -> Value:
        """Returns the function that gives [*batch, queries, heads, features]."""
        match, (batch, heads, queries, keys) = self.match, self.roles
        self.options, arrays = self.mask.arguments(match)
        match.details += [*self.options, *arrays]
        self.options |= {"scale": self.logits.scale, "soft_cap": self.logits.soft_cap}
        layouts = [queries, heads, size], [keys, kv_heads, size], [keys, kv_heads, features]
        # A view would keep all of a joint projection for the backward pass, so it takes three to be worth it.
        joint = len({unsliced(x, exact=True)[0].node for x in qkv}) == 1
        for name, x, dims in zip("qkv", qkv, layouts):
            arrays[name] = match.operand(x, [*batch, *dims], dtype, as_view=len(batch) == 1, sliced=joint)
        if self.logits.factor:
            arrays["q"] = self._scaled(arrays["q"], *self.logits.factor)
        if sinks := self.weights and self.weights.softmax.sinks:
            arrays["sinks"] = match.operand(sinks, [heads])
        gain = self._take_dropout(arrays, dtype)
        self._take_biases(arrays)
        self._take_fill(arrays)
        more = {
            "bias": self.logits.biases,
            "soft_cap": self.logits.soft_cap,
            "sinks": sinks,
            "grouped heads": extent(heads) > extent(kv_heads) > 1,
        }
        match.details += [name for name, given in more.items() if given]
        rows = [*batch, queries, heads, ()]
        factors = [
            match.operand(x, rows, broadcast=False) for x in (self.weights.factors if self.weights else ())
        ]

        def run() -> Array:
            values = {name: x() for name, x in arrays.items()}
            if len(batch) == 1:
                out = self._call(**values)
            else:
                each = lambda x: jnp.broadcast_to(x, (extent(batch[0]), *x.shape[1:]))
                out = jax.vmap(lambda values: self._call(**values))(jax.tree.map(each, values))
            return functools.reduce(operator.mul, (x() for x in factors), out if gain == 1 else out * gain)

        return run

    def _scaled(self, q: Value, factor: Term, op: str) -> Value:
        batch, heads, queries, _ = self.roles
        by = self.match.operand(factor, [*batch, queries, heads, ()], broadcast=False)
        apply = {"mul": operator.mul, "div": operator.truediv}[op]
        return lambda: apply((x := materialize(q())).astype(wide(x.dtype)), by()).astype(x.dtype)

    def _take_dropout(self, arrays: dict[str, Value], dtype: Any) -> float:
        """Returns the factor that remains to be applied to the output."""
        gain, (batch, heads, _, _) = self.weights.gain if self.weights else 1.0, self.roles
        for draw, key, rate in self.weights.dropouts if self.weights else ():
            self.match.require(0 <= rate < 1, f"its dropout rate is {rate}")
            self.match.inside.append(draw.node)
            self.match.details.append("dropout")
            self.options |= {"dropout_rate": rate, "broadcast_dropout": draw.lacks(batch[-1], heads)}
            arrays["dropout_key"] = self.match.operand(Term(key, draw.dims[: len(key.shape)]), batch[:-1])
            gain *= 1 - rate
        return 1.0 if math.isclose(gain, 1, rel_tol=float(jnp.finfo(dtype).eps)) else gain

    def _take_biases(self, arrays: dict[str, Value]) -> None:
        """The fill replaces an inner bias, and an outer one is added to it."""

        def total(biases: Sequence[Bias]) -> Value:
            parts = [(self.match.operand(x.term, self.roles.scores, broadcast=False), x) for x in biases]
            if len(parts) == 1 and biases[0].factor == 1:
                return parts[0][0]
            return lambda: sum(value().astype(wide(bias.dtype)) * bias.factor for value, bias in parts)

        is_outer = lambda bias: bias.depth < len(self.logits.wheres)
        for name, outer in (("inner", False), ("outer", True)):
            if biases := [bias for bias in self.logits.biases if is_outer(bias) == outer]:
                arrays[name] = total(biases)

    def _take_fill(self, arrays: dict[str, Value]) -> None:
        """Decides what an empty row gives, and what to test at run time."""
        match, wheres, biases = self.match, self.logits.wheres, self.logits.biases
        self.fill = max((where.fill for where in wheres), default=-math.inf)
        capped = self.logits.soft_cap is not None and 2 * self.logits.soft_cap + UNDERFLOW < -self.fill
        self.tests_scores = not (capped or all(where.hides for where in wheres))
        finite, may_be_empty = self.fill > -math.inf, not (self.rows_tested or self.mask.no_row_is_empty)
        tested = self.tests_scores or (finite and (bool(biases) or "sinks" in arrays))
        self.empty_row = None if not may_be_empty else "mean" if finite else "nan"
        if self.weights and (zeroed := {x.key for x in (*self.weights.zeroed, *self.weights.softmax.summed)}):
            hidden, all_zeroed = {x.key for x in self.mask.parts}, self.mask.is_among(self.weights.zeroed)
            match.require(
                zeroed <= hidden and not tested and (all_zeroed or not may_be_empty),
                "a mask follows the softmax",
                "Give the same mask to jax.nn.softmax as `where=`.",
            )
            self.empty_row = None
        if self.empty_row or tested:
            match.require(
                len({where.fill for where in wheres}) == 1, "its masks have different fills", _ONE_WHERE
            )
        if tested:
            match.require(
                all(bias.depth in (0, len(wheres)) for bias in biases),
                "a bias stands between its masks",
                _ONE_WHERE,
            )
            arrays["seen"] = self.mask.dense(match, self.mask.parts)
            match.details.append("a slower call where the fill could have weight")

    def _call(
        self,
        q: Operand,
        k: Operand,
        v: Operand,
        inner: Any = None,
        outer: Any = None,
        seen: Any = None,
        **arrays: Any,
    ) -> Array:
        fast = lambda: self._fast(q, k, v, inner, outer, **arrays)
        if seen is None:
            return fast()
        addends = (x for x in (inner, outer, arrays.get("sinks")) if x is not None)
        reach = sum(jnp.abs(lax.stop_gradient(x)).max().astype(jnp.float32) for x in addends)
        if self.tests_scores:
            reach += abs(self.logits.scale) * _largest_norm(q) * _largest_norm(k)
        sure = 2 * reach + UNDERFLOW < -self.fill if self.tests_scores else reach < -self.fill / 4
        rest = inner, outer, seen, arrays.get("sinks"), arrays.get("dropout_key")
        slow = jax.checkpoint(lambda: self._with_hidden_keys(q, k, v, *rest))
        return lax.cond(sure, fast, slow)

    def _fast(self, q: Operand, k: Operand, v: Operand, inner: Any, outer: Any, **arrays: Any) -> Array:
        call = functools.partial(attention, q, k, v, _sum(inner, outer), **arrays, **self.options)
        if self.empty_row is None:
            return call()
        out, lse = call(return_residual=True)
        empty, key = jnp.isneginf(lse)[..., None], arrays.get("dropout_key")
        if self.empty_row == "nan":
            return jnp.where(empty, jnp.nan, out)

        @jax.checkpoint
        def mean() -> Array:
            """Dropout or an outer bias weights it, which takes a call with scores of zero."""
            if key is None and outer is None:
                return materialize(v).mean(1, wide(v.dtype), keepdims=True).astype(v.dtype)
            bias = None if outer is None else outer.astype(wide(v.dtype)) + self.fill
            zeros = lambda x: jnp.zeros_like(materialize(x))
            return attention(zeros(q), zeros(k), v, bias, dropout_key=key, **self._unmasked_options)

        # Without the test, the mean would read all of a KV cache in every step.
        means = lax.cond(empty.any(), mean, lambda: jnp.zeros_like(mean()))
        grouped = lambda x: x.reshape(*x.shape[:2], v.shape[2], -1, x.shape[3])
        return jnp.where(grouped(empty), grouped(means), grouped(out)).reshape(out.shape)

    @property
    def _unmasked_options(self) -> dict[str, Any]:
        kept = ("scale", "soft_cap", "dropout_rate", "broadcast_dropout")
        return {name: x for name, x in self.options.items() if name in kept}

    def _with_hidden_keys(
        self,
        q: Operand,
        k: Operand,
        v: Operand,
        inner: Any,
        outer: Any,
        seen: Array,
        sinks: Any,
        dropout_key: Any,
    ) -> Array:
        """Each key has a twin with the score 0 and the fill as its bias. A query sees one of the two."""
        q, k, v, keys = materialize(q), materialize(k), materialize(v), k.shape[1]
        k, v = jnp.concatenate([k, jnp.zeros_like(k)], 1), jnp.concatenate([v, v], 1)
        fill, height = jnp.asarray(self.fill, wide(v.dtype)), -(-q.shape[1] // CHUNKS)
        options = self._unmasked_options | {"sinks": sinks}

        def twins(a: Any, b: Any) -> Array:
            shape = jnp.broadcast_shapes(jnp.shape(a), jnp.shape(b), (1, 1, 1, keys))
            return jnp.concatenate([jnp.broadcast_to(x, shape) for x in (a, b)], -1)

        @jax.checkpoint
        def chunk(start: Array) -> Array:
            rows = lambda x, d=2: x if x.shape[d] == 1 else lax.dynamic_slice_in_dim(x, start, height, d)
            added, after, visible = jax.tree.map(rows, (inner, outer, seen))
            bias = twins(_sum(added, after, jnp.zeros_like(fill)), _sum(fill, after))
            key = None if dropout_key is None else jax.random.fold_in(dropout_key, start)
            return attention(rows(q, 1), k, v, bias, twins(visible, ~visible), dropout_key=key, **options)

        # The last chunk is moved back to fit, and the rows that it repeats are dropped.
        *parts, last = lax.map(chunk, jnp.minimum(jnp.arange(0, q.shape[1], height), q.shape[1] - height))
        return jnp.concatenate([*parts, last[:, (len(parts) + 1) * height - q.shape[1] :]], 1)


def _sum(*parts: Any) -> Any:
    given = [x for x in parts if x is not None]
    return functools.reduce(operator.add, given) if given else None


def _largest_norm(x: Operand) -> Array:
    return jnp.linalg.norm(lax.stop_gradient(materialize(x)).astype(jnp.float32), axis=-1).max()
