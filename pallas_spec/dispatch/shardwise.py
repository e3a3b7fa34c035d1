"""Runs an op's whole backward on each shard under Auto axes, as shard_map does under explicit ones.

Its steps then see one device's rows merged, whichever dimensions are split, and each gradient is summed once,
in its own dtype.
"""

import dataclasses
from collections.abc import Sequence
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
        described, cotangents = op.axes_for(context.options), as_tuple(cotangent)
        operands = [*saved, *cotangents]
        inputs: tuple[Names, ...] = (*names, *described.outputs[: len(cotangents)])
        axes = Axes(inputs, described.inputs, tuple(map(positional_name, range(len(inputs)))))

        def merged(*views: View | None) -> tuple[Any, ...]:
            assert op.backward is not None
            values = [x if keep else materialize(x) for x, keep in zip(views, are_views)]
            dy = tuple(values[len(names) :]) if several else values[-1]
            gradients = op.backward(context, jax.tree.unflatten(tree, values[: len(names)]), dy)
            return tuple(
                materialize(g).astype(dtype) if is_wanted and g is not None else None
                for g, dtype, is_wanted in zip(gradients, dtypes, context.wanted, strict=True)
            )

        are_views, views = list(map(is_view, operands)), map_present(view, operands)
        several = isinstance(cotangent, tuple)
        run = settings.restored()(lambda *views: axes.merging(merged, views))
        expanded = axes.expanded(views)
        whole = {name: f"_{name}" for names in expanded.inputs for name in names if positional(name)}
        contracted = frozenset(sum(expanded.inputs, ())) - set(sum(expanded.inputs[len(names) :], ()))
        copies = {described.operand_names.index(name): contracted for name in across.addends}
        renamed = expanded.renamed({**whole, **across.backward_names(jax.tree.unflatten(tree, saved))})
        call = ShardedCall(renamed, run, {}, Across(results_first=across.results_first), copies=copies)
        return deferred(run, views, spread=spread(lambda *_: call, settings, run))

    return dataclasses.replace(op, forward=forward, backward=backward)
