"""The path of every op call: shard_map, gradient, vmap, choice of kernel, launch."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType

from pallas_spec import settings, sharding
from pallas_spec.batching import batchable
from pallas_spec.gradient import with_gradient, without_gradient
from pallas_spec.launch import Launch, vary, varying_axes
from pallas_spec.notes import named_jit, reshaped
from pallas_spec.op import Op
from pallas_spec.static import Static
from pallas_spec.views import Operand, View, view

type Explicit = Mapping[str, Any] | None


def dispatch(op: Op, operands: Sequence[Operand | None], options: Mapping[str, Any], config: Explicit) -> Any:
    return _dispatch(op, Static((options, config)), *operands)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _dispatch(op: Op, static: Static[tuple[Mapping[str, Any], Explicit]], *operands: Operand | None) -> Any:
    options, config = static.value
    views = _views(operands)
    op.axes_for(options).check(op.name, views)
    local = functools.partial(_merged, op, functools.partial(_differentiable, op, config, settings.current()))
    if sharding.mesh_with(AxisType.Explicit, views) is None:
        return local(*views, **options)
    return sharding.per_shard(op, local, views, options, _result_shapes(op, views, options))


def _views(operands: Sequence[Operand | None]) -> tuple[View | None, ...]:
    return tuple(None if x is None else view(x) for x in operands)


def _result_shapes(op: Op, views: Sequence[View | None], options: Mapping[str, Any]) -> Any:
    whole = [x and view(jax.ShapeDtypeStruct(x.shape, x.dtype)) for x in views]
    reference = lambda *views, **options: op.reference(*(x and x.materialize() for x in views), **options)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.eval_shape(functools.partial(_merged, op, reference, **options), *whole)


def _merged(op: Op, call: Callable[..., Any], /, *operands: Operand | None, **options: Any) -> Any:
    """`call`, with the dimensions under each `*name` as one."""
    views, axes = _views(operands), op.axes_for(options)
    starred = axes.starred(views)

    def merge(x: View, names: Sequence[str]) -> View:
        extents = iter(x.shape)
        return reshaped(x, [math.prod(next(extents) for _ in starred.get(name, [1])) for name in names])

    def restore(x: Any, names: Sequence[str]) -> Any:
        return jnp.reshape(
            x, [n for name, extent in zip(names, x.shape) for n in starred.get(name, [extent])]
        )

    result = call(*(x and merge(x, names) for x, names in zip(views, axes.inputs)), **options)
    return axes.map_outputs(restore, result) if starred else result


def _differentiable(
    op: Op, config: Explicit, now: settings.Settings, /, *views: View | None, **options: Any
) -> Any:
    views = vary(views, varying_axes(views))
    if now.backend == "xla":
        return Launch.plan(op, views, options, config, now)(*views)
    return with_gradient(op, functools.partial(_batchable, op, config, now), views, options)


def _batchable(
    op: Op, config: Explicit, now: settings.Settings, /, *operands: Operand | None, **options: Any
) -> Any:
    plan = lambda *views: Launch.plan(op, views, options, config, now)

    def launch(*views: View | None) -> Any:
        whole = plan(*views)
        if whole.choice.kernel is None or sharding.mesh_with(AxisType.Auto, views) is None:
            return whole(*views)

        def on_shard(*shards: Operand | None, **options: Any) -> Any:
            return Launch.plan(op, _views(shards), options, config, now)(*_views(shards))

        results = _result_shapes(op, views, options)
        return named_jit(
            whole.name, lambda *views: sharding.partitioned(op, on_shard, views, options, results)
        )(*views)

    return without_gradient(op, batchable(op.axes_for(options), plan, launch))(*_views(operands))
