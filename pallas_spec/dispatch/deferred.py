"""A traced call that vmap, a gradient or a program for several devices may replace with another."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from pallas_spec import settings
from pallas_spec.tracing import substituted

# `batched(size, leaves, mapped, results)` is the vmap rule. Mapped leaves have the new dimension first.
type Batched = Callable[[int, Sequence[Any], Sequence[bool], Any], Any]
# `spread(jaxpr, results, *operands)` returns None, or the call's form for a program that XLA splits over
# several devices: `fn(devices, *operands)`. `devices` is None where XLA cannot call back into Python.
type Spread = Callable[..., Callable[..., Any] | None]
# `differentiated(moving)` returns None, or the function of the leaves to differentiate in those positions.
type Differentiated = Callable[[Sequence[int]], Callable[..., Any] | None]


def deferred(
    call: Callable[..., Any],
    operands: Sequence[Any],
    batched: Batched | None = None,
    spread: Spread | None = None,
    differentiated: Differentiated | None = None,
) -> Any:
    """Runs `call(*operands)`. A program for one device lowers to just that."""
    leaves, tree = jax.tree.flatten(tuple(operands))
    flat: Any = lambda *xs: call(*jax.tree.unflatten(tree, xs))
    jaxpr, results = jax.make_jaxpr(flat, (), None, True)(*leaves)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), results)

    form = spread and spread(jaxpr, shapes, *operands)
    on_devices = form and (lambda devices, *xs: jax.tree.leaves(form(devices, *jax.tree.unflatten(tree, xs))))
    rules = _Rules(
        batched and (lambda size, leaves, mapped: batched(size, leaves, mapped, shapes)),
        on_devices,
        lambda *xs: jax.tree.leaves(flat(*xs)),
        differentiated,
    )
    return jax.tree.unflatten(jax.tree.structure(results), _call_p.bind(*leaves, jaxpr=jaxpr, rules=rules))


def retraceable(call: Callable[..., Any], *leaves: Any) -> Any:
    """Runs `call(*leaves)`, and keeps it deferred under vmap, so that `_jvp` can trace it anew."""
    return deferred(call, leaves, mapping(retraceable, call))


def with_training_form(
    call: Callable[..., Any], training: Callable[..., Any], first: Sequence[Any], rest: Sequence[Any]
) -> Any:
    """Runs `call(*first, *rest)`. A gradient in any of `first` goes through the equal function `training`."""
    (leaves, tree), count = jax.tree.flatten((*first, *rest)), len(jax.tree.leaves(first))
    flat = lambda form: settings.current().restored()(lambda *xs: form(*jax.tree.unflatten(tree, xs)))

    def run(call: Callable[..., Any], training: Callable[..., Any], *leaves: Any) -> Any:
        chosen = lambda moving: training if any(i < count for i in moving) else None
        return deferred(call, leaves, mapping(run, call, training), differentiated=chosen)

    return run(flat(call), flat(training), *leaves)


def mapping(run: Callable[..., Any], *calls: Callable[..., Any]) -> Batched:
    """Returns the vmap rule of `run(*calls, *leaves)` that runs it again with each call mapped."""

    def rule(size: int, leaves: Sequence[Any], mapped: Sequence[bool], results: Any) -> Any:
        in_axes = tuple(0 if is_mapped else None for is_mapped in mapped)
        return run(*(jax.vmap(call, in_axes) for call in calls), *leaves)

    return rule


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Rules:
    batched: Callable[..., Any] | None
    on_devices: Callable[..., Any] | None
    call: Callable[..., Any]
    differentiated: Differentiated | None
    # The operands in which the jaxpr was first differentiated.
    moving: dict[core.ClosedJaxpr, list[int]] = dataclasses.field(default_factory=dict)


def _run(*leaves: Any, jaxpr: core.ClosedJaxpr, **_: Any) -> Any:
    return core.jaxpr_as_fun(jaxpr)(*leaves)


def _lower(context: Any, *args: Any, jaxpr: core.ClosedJaxpr, rules: _Rules) -> Any:
    """Only here is the number of devices known: `in_shardings=` leaves no trace in the operands' types."""
    module = context.module_context
    devices = module.axis_context.num_devices if isinstance(module.axis_context, mlir.ShardingContext) else 1
    if rules.on_devices is None or devices == 1:  # Under a shard_map, the call is on a shard already.
        return mlir.lower_fun(functools.partial(_run, jaxpr=jaxpr))(context, *args)
    if module.lowering_parameters.for_export or not jax.config.jax_use_shardy_partitioner:
        return mlir.lower_fun(functools.partial(rules.on_devices, None))(context, *args)
    # custom_partitioning asks for the devices, which JAX keeps from lowering unless it sees that primitive
    # in the trace. It needs only their number.
    counted = mlir.ShardingContext(devices, (jax.local_devices()[0],) * devices)
    context = context.replace(module_context=module.replace(axis_context=counted))
    return mlir.lower_fun(functools.partial(rules.on_devices, devices))(context, *args)


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: core.ClosedJaxpr, rules: _Rules
) -> tuple[Any, Any]:
    """Traces the call anew for each further set of moving operands.

    A traced custom_vjp keeps the residuals' structure of its latest forward only, and hands that to every
    backward. Shared between two sets, it would give one of them the other's gradients.
    """
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    run = core.jaxpr_as_fun(jaxpr) if rules.moving.setdefault(jaxpr, moving) == moving else rules.call
    run = (rules.differentiated and rules.differentiated(moving)) or run
    of_moving = lambda *values: jax.tree.leaves(run(*substituted(primals, moving, values)))
    return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


def _batch(
    leaves: Sequence[Any], dims: Sequence[int | None], *, jaxpr: core.ClosedJaxpr, rules: _Rules
) -> tuple[Any, Any]:
    if rules.batched is None:
        results = jax.vmap(functools.partial(_run, jaxpr=jaxpr), tuple(dims))(*leaves)
    else:
        leaves = [x if d is None else jax.numpy.moveaxis(x, d, 0) for x, d in zip(leaves, dims)]
        size = next(x.shape[0] for x, d in zip(leaves, dims) if d is not None)
        results = jax.tree.leaves(rules.batched(size, leaves, [d is not None for d in dims]))
    return results, [0] * len(results)


# jax's custom_vmap cannot be differentiated in reverse, so it would have to stand inside custom_vjp.
# There, grad(vmap(f)) would hold one weight gradient for each example before it sums them.
_call_p = core.Primitive("foldable_call")
_call_p.multiple_results = True
_call_p.def_impl(_run)
_call_p.def_effectful_abstract_eval(lambda *_, jaxpr, rules: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(_call_p, _lower)
ad.primitive_jvps[_call_p] = _jvp
batching.primitive_batchers[_call_p] = _batch
