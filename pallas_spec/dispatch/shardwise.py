"""Runs an op's whole backward on each shard under Auto axes, as shard_map does under explicit ones.

Its steps then see one device's rows merged, whichever dimensions are split, and each gradient is summed once,
in its own dtype.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from pallas_spec.axes import Axes, Names, positional, positional_name
from pallas_spec.cache_key import Static
from pallas_spec.descriptors.view import View, is_view, map_present, materialize, view
from pallas_spec.dispatch.across import Across
from pallas_spec.dispatch.deferred import deferred
from pallas_spec.dispatch.partitioning import spread
from pallas_spec.dispatch.plan import ShardedCall, as_tuple
from pallas_spec.op import Context, OpDefinition
from pallas_spec.settings import Settings

type Step = Callable[..., Sequence[Any]]  # From what was saved and a cotangent to each operand's gradient.


def directly(step: Step, saved: Any, cotangent: Any) -> Sequence[Any]:
    """Is a stepwise backward's `on_shards` where the whole of it runs on one device."""
    return step(saved, cotangent)


def is_shardwise(op: OpDefinition) -> bool:
    """Whether the op says so, or saves just its operands and has no rule of its own for a mesh."""
    plain = op.across is None and op.forward is OpDefinition.forward
    return op.backward is not None and (plain or Across.of(op.across).shardwise)


def with_shardwise_backward(op: OpDefinition, settings: Settings) -> OpDefinition:
    """Returns `op` with its `forward` and `backward` wrapped. The wrappers take `*names` unmerged."""
    across = Across.of(op.across)

    def forward(context: Context, *operands: View | None) -> tuple[Any, Any]:
        axes = op.axes_for(context.options)
        merged = axes.merged(operands, copy=False)
        position = {id(x): i for i, x in enumerate(merged)}
        apart = lambda x: operands[position[id(x)]] if id(x) in position else x
        launch = lambda *views, **options: context.launch(*map(apart, views), **options)
        result, saved = op.forward(dataclasses.replace(context, launch=launch), *merged)
        leaves, tree = jax.tree.flatten(saved, is_view)
        names = [axes.inputs[position[id(x)]] if id(x) in position else axes.outputs[0] for x in leaves]
        dtypes = map_present(lambda x: x.dtype, operands)
        return result, (Static((tree, tuple(names), dtypes)), list(map(apart, leaves)))

    def backward(context: Context, residuals: Any, cotangent: Any) -> Sequence[Any]:
        (tree, names, dtypes), saved = residuals[0].value, residuals[1]
        assert op.backward is not None
        whole: Any = functools.partial(op.backward, context)
        # With only operands and one cotangent, there is nothing to combine.
        stepwise = across.stepwise and (isinstance(cotangent, tuple) or not all(map(is_view, saved)))
        call = _Backward(op, settings, context, dtypes)
        return call.on_shards(whole, jax.tree.unflatten(tree, saved), cotangent, names, stepwise)

    return dataclasses.replace(op, forward=forward, backward=backward)


@dataclasses.dataclass(frozen=True)
class _Backward:
    """The backward of one call, whose operands have these `dtypes`."""

    op: OpDefinition
    settings: Settings
    context: Context
    dtypes: Sequence[Any]

    def on_shards(
        self, step: Step, saved: Any, cotangent: Any, names: Sequence[Names], stepwise: bool = False
    ) -> Sequence[Any]:
        """Runs `step(saved, cotangent)`. `names` are those of the leaves of `saved`."""
        across, described = Across.of(self.op.across), self.op.axes_for(self.context.options)
        leaves, tree = jax.tree.flatten(saved, is_view)
        operands, several = [*leaves, *as_tuple(cotangent)], isinstance(cotangent, tuple)
        inputs: tuple[Names, ...] = (*names, *described.outputs[: len(as_tuple(cotangent))])
        axes = Axes(inputs, described.inputs, tuple(map(positional_name, range(len(inputs)))))
        are_views, views = list(map(is_view, operands)), map_present(view, operands)

        def unpacked(views: Sequence[View | None]) -> tuple[Any, Any]:
            values = [x if keep else materialize(x) for x, keep in zip(views, are_views)]
            dy = tuple(values[len(names) :]) if several else values[-1]
            return jax.tree.unflatten(tree, values[: len(names)]), dy

        merged = lambda *views: self._cast(step(*unpacked(views)))
        run = self.settings.restored()(lambda *views: axes.merging(merged, views))
        if stepwise:
            on_devices = lambda _, *views: self._in_steps(step, *unpacked(views), names)
            return deferred(run, views, spread=lambda *_: on_devices)
        expanded = axes.expanded(views)
        whole = {name: f"_{name}" for names in expanded.inputs for name in names if positional(name)}
        contracted = frozenset(sum(expanded.inputs, ())) - set(sum(expanded.inputs[len(names) :], ()))
        copies = {described.operand_names.index(name): contracted for name in across.addends}
        renamed = expanded.renamed({**whole, **across.backward_names(saved)})
        stays = across.stepwise and not any(are_views)  # Such a step only sums the cotangent.
        planned = Across(results_first=across.results_first)
        call = ShardedCall(renamed, run, {}, planned, copies=copies, stays=stays)
        return deferred(run, views, spread=spread(lambda *_: call, self.settings, run))

    def _in_steps(self, backward: Step, saved: Any, cotangent: Any, names: Sequence[Names]) -> Sequence[Any]:
        known = dict(zip(map(id, jax.tree.leaves(saved, is_view)), names))
        names_of = lambda part: [known[id(x)] for x in jax.tree.leaves(part, is_view)]
        on_shards = lambda step, part, dy: self.on_shards(step, part, dy, names_of(part))
        with self.settings.restored():
            return self._cast(backward(saved, cotangent, on_shards))

    def _cast(self, gradients: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(
            materialize(g).astype(dtype) if is_wanted and g is not None else None
            for g, dtype, is_wanted in zip(gradients, self.dtypes, self.context.wanted, strict=True)
        )
