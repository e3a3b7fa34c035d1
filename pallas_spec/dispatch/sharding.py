"""Explicit and manual mesh axes, whose shardings are in the operands' types."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from pallas_spec import settings
from pallas_spec.descriptors.view import View, map_present
from pallas_spec.dispatch.across import Entry, all_gather
from pallas_spec.dispatch.plan import (
    Entries,
    ShardedCall,
    ShardingPlan,
    as_tuple,
    beyond,
    entries_of,
    spec_of,
    view_dims,
)
from pallas_spec.dispatch.shard import layer_of, run_shard, shared_dims
from pallas_spec.notes import GATHER, named_jit


def mesh_of(operands: Sequence[Any]) -> Any:
    """Returns the mesh that is in force or in the operands' types, or None."""
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(operands)]
    return next((m for m in (jax.sharding.get_abstract_mesh(), *meshes) if not m.empty), None)


def mesh_with(kind: AxisType, operands: Sequence[Any]) -> Any:
    """Returns the operands' mesh, if it has several devices along axes of this kind."""
    mesh = mesh_of(operands)
    sizes = [n for n, t in zip(mesh.axis_sizes, mesh.axis_types) if t == kind] if mesh else []
    return mesh if sizes and (kind == AxisType.Explicit or math.prod(sizes) > 1) else None


def unmapped_axes(mesh: Any) -> Entry:
    """Returns the explicit axes that no enclosing vmap maps over. A shard_map may name only those."""
    if mesh.manual_axes or not mesh.auto_axes:
        return mesh.explicit_axes
    taken: list[Any] = []  # A shard_map that names no axes takes all that it may.
    probe = lambda: taken.extend(jax.sharding.get_abstract_mesh().manual_axes)
    jax.make_jaxpr(jax.shard_map(probe, mesh=mesh, in_specs=(), out_specs=None))()
    return tuple(a for a in mesh.explicit_axes if a in taken)


def is_split(operands: Sequence[View | None]) -> bool:
    """Whether any operand is split over an explicit axis."""
    return any(any(jax.typeof(x).sharding.spec) for x in jax.tree.leaves(operands))


def unsplit[T](arrays: T) -> T:
    """Gathers a tree of arrays over explicit axes."""
    leaves = jax.tree.leaves(arrays)
    whole = lambda: NamedSharding(mesh_of(leaves), PartitionSpec())
    return jax.sharding.reshard(arrays, whole()) if is_split(leaves) else arrays


def sharded_like(x: jax.Array, other: Any) -> jax.Array:
    """Splits `x` over explicit axes as `other` is split."""
    wanted = jax.typeof(other).sharding
    return x if explicit_entries(x) == explicit_entries(other) else jax.sharding.reshard(x, wanted)


def explicit_entries(x: Any) -> Entries:
    """Returns the explicit mesh axes that each dimension of an array is split over."""
    return entries_of(jax.typeof(x).sharding.spec.partitions, x.ndim)


def per_shard(
    call: ShardedCall, operands: Sequence[View | None], results: Any, wanted: Entries | None = None
) -> Any:
    """Runs the call under shard_map, over the explicit axes of the operands' mesh.

    `results` has the whole call's shapes, and `wanted` the sharding of the first.
    """
    mesh = mesh_with(AxisType.Explicit, operands)
    specs = map_present(lambda x: jax.typeof(x.base).sharding.spec, operands)
    asked = None if wanted is None else [spec_of(wanted)] * len(as_tuple(results))
    plan = ShardingPlan.of(call, mesh, operands, specs, results, asked)

    def by_result(fn: Any, values: Any) -> Any:
        mapped = [None if x is None else fn(i, x) for i, x in enumerate(as_tuple(values))]
        return tuple(mapped) if isinstance(values, tuple) else mapped[0]

    if _cannot_nest(mesh):
        placed_as = by_result(lambda i, _: spec_of(plan.results[i].entries), results)
        whole = functools.partial(call.run, **call.options)
        return jax.sharding.auto_axes(whole, axes=mesh.explicit_axes, out_sharding=placed_as)(*operands)
    reshard = lambda x, entries: jax.sharding.reshard(x, NamedSharding(mesh, spec_of(entries)))
    placed, gathers = list(operands), {}
    for i, x in enumerate(operands):
        if x is None:
            continue
        if x.is_part and _lost(plan, x.base, plan.base_entries(x, i)):
            x = layer_of(x, x.base.shape, explicit_entries(x.base))
            x = x.copy() if x.is_part and _uncut_entries(x) == explicit_entries(x.base) else x
        if plan.unfollowed(x, i):
            x = dataclasses.replace(x, base=_noted(plan, i, reshard, x.base, _uncut_entries(x))).copy()
        if not x.base.size:  # XLA's partitioner crashes on a shard_map with an empty gradient.
            x = dataclasses.replace(x, base=lax.stop_gradient(x.base))
        entries = plan.base_entries(x, i)
        gathers[i] = _gathered_inside(plan, explicit_entries(x.base), entries)
        outside = tuple(map(tuple.__add__, entries, gathers[i]))
        placed[i] = dataclasses.replace(x, base=_noted(plan, i, reshard, x.base, outside))

    def gathered(shard: View, i: int) -> View:
        # The gradient is then reduce-scattered first, and only its part is summed over the other axes.
        base = vary(shard.base, frozenset(sum(plan.split.values(), ()))) if any(gathers[i]) else shard.base
        for d, axes in enumerate(gathers[i]):
            if axes:
                gather = functools.partial(all_gather, axes=axes, d=d)
                base = named_jit(_note(plan, i, axes), gather)(base)
        # The xla backend has derivatives of any order, and no split would survive a flattened head.
        if settings.current().backend != "xla" and jax.sharding.get_abstract_mesh().are_all_axes_manual:
            base = _sharing_heads(plan, i, placed[i], base)
        return dataclasses.replace(shard, base=base)

    manual = unmapped_axes(mesh) if mesh.auto_axes or mesh.manual_axes else ()
    totals = jax.shard_map(
        lambda *shards: run_shard(plan, placed, map_present(gathered, shards, range(len(shards)))),
        mesh=mesh,
        in_specs=jax.tree.map(lambda x: jax.typeof(x).sharding.spec, tuple(placed)),
        out_specs=by_result(lambda i, _: spec_of(plan.result_entries(i)), results),
        axis_names=set(manual),  # Empty means all that vmap has left.
    )(*placed)
    as_wanted = lambda i, x: (
        x if plan.result_entries(i) == plan.results[i].entries else reshard(x, plan.results[i].entries)
    )
    return by_result(as_wanted, totals)


def _cannot_nest(mesh: Any) -> bool:
    """Beside an Auto axis, XLA aborts on nested shard_maps that take axes out of the mesh's order."""
    kinds = [kind for kind in mesh.axis_types if kind != AxisType.Auto]
    return bool(mesh.auto_axes) and (AxisType.Explicit, AxisType.Manual) in itertools.pairwise(kinds)


def on_own_examples(fn: Callable[..., Any], leaves: Sequence[jax.Array], mapped: Sequence[bool]) -> Any:
    """Runs `fn(*leaves)`, which maps over examples, in a shard_map if explicit axes split those.

    An op that a `backward` calls runs after vmap has ended. Outside any shard_map, it would gather them.
    """
    mesh, over = mesh_with(AxisType.Explicit, leaves), explicit_entries(leaves[mapped.index(True)])[0]
    if mesh is None or mesh.manual_axes or not over:
        return fn(*leaves)
    return jax.shard_map(
        lambda *shards: fn(*vary(shards, frozenset(over))),
        mesh=mesh,
        in_specs=tuple(PartitionSpec(over) if is_mapped else PartitionSpec() for is_mapped in mapped),
        out_specs=PartitionSpec(over),
        axis_names=set(over),
    )(*leaves)


def _sharing_heads(plan: ShardingPlan, i: int, whole: Any, base: jax.Array) -> jax.Array:
    """Prepares a shard of the base of operand `i`, of whose heads each device may read just one."""
    dims = view_dims(whole)
    for d, over, held in shared_dims(plan, plan.operands[i], plan.operand_entries(i)):
        one_each = plan.count(over) % held == 0 and d in dims and base.shape[dims.index(d)] == held
        if one_each and not varying_axes(base) & set(over):
            others = set(sum(plan.split.values(), ())) - varying_axes(base) - set(over)
            base = _vary_by_head(base, dims.index(d), over, tuple(sorted(others, key=str)))
    return base


def _vary_by_head(x: jax.Array, d: int, over: Entry, others: Entry) -> jax.Array:
    """Is `vary` over both sets of axes, where a run of devices along `over` reads one element along `d`.

    Only those devices sum its gradient. Then all gather the totals.
    """
    heads = x.shape[d]
    groups = np.arange(lax.axis_size(over)).reshape(heads, -1)
    each = groups.shape[1]

    def backward(_: None, dx: jax.Array) -> tuple[jax.Array]:
        own = lax.dynamic_index_in_dim(dx, lax.axis_index(over) // each, d, keepdims=False)
        flat = jnp.pad(own.ravel(), (0, -own.size % each))
        part = lax.psum(lax.psum_scatter(flat, over, axis_index_groups=groups.tolist(), tiled=True), others)
        totals = lax.all_gather(part, over, to="invarying").reshape(heads, flat.size)[:, : own.size]
        return (jnp.moveaxis(totals.reshape(heads, *own.shape), 0, d),)

    varied = jax.custom_vjp(lambda x: vary(x, frozenset(over + others)))
    varied.defvjp(lambda x: (varied(x), None), backward)
    return varied(x)


def _gathered_inside(plan: ShardingPlan, given: Entries, planned: Entries) -> Entries:
    """Returns the mesh axes to gather inside the shard_map, where the gradient is a reduce-scatter."""
    others = set(sum(plan.split.values(), ())) - set(sum(planned, ()))
    return tuple(axes if others.issuperset(axes) else () for axes in map(beyond, given, planned))


def _uncut_entries(x: View) -> Entries:
    """Returns the sharding of a view's base, without the dimensions that the view takes only a part of."""
    return tuple(() if d is None else entry for d, entry in zip(view_dims(x), explicit_entries(x.base)))


def _lost(plan: ShardingPlan, x: jax.Array, entries: Entries) -> list[Any]:
    """Returns the mesh axes over which resharding `x` to `entries` takes data from other devices."""
    pairs = zip(explicit_entries(x), entries)
    return [a for old, new in pairs for a in old if a not in new and plan.mesh.shape[a] > 1]


def _noted(plan: ShardingPlan, i: int, reshard: Any, x: jax.Array, entries: Entries) -> jax.Array:
    """Reshards the base of operand `i`. If that takes data from other devices, `explain` says so."""
    lost = _lost(plan, x, entries)
    return named_jit(_note(plan, i, lost), lambda x: reshard(x, entries))(x) if lost else reshard(x, entries)


def _note(plan: ShardingPlan, i: int, axes: Sequence[Any]) -> str:
    note = f"{GATHER}`{plan.call.axes.operand_names[i]}` is gathered over {', '.join(map(str, axes))}"
    return f"{note}, because {why}" if (why := plan.why_gathered(i)) else note


def requested_sharding(op: str, out_sharding: Any, shape: Sequence[int]) -> NamedSharding | None:
    """Checks a caller's `out_sharding` for a result of this shape, as `lax.dot_general` takes it."""
    if out_sharding is None:
        return None
    if not isinstance(out_sharding, PartitionSpec | NamedSharding):
        raise TypeError(
            f"{op}: `out_sharding` is a PartitionSpec or a NamedSharding, but got {out_sharding!r}."
        )
    if isinstance(out_sharding, NamedSharding):
        mesh, spec = out_sharding.mesh.abstract_mesh, out_sharding.spec
    else:
        mesh, spec = jax.sharding.get_abstract_mesh(), out_sharding
    entries = entries_of(spec.partitions, len(shape))
    if mesh.empty or not set(sum(entries, ())) <= set(mesh.explicit_axes) or spec.unreduced or spec.reduced:
        raise ValueError(
            f"{op}: `out_sharding` splits dimensions over the mesh's explicit axes, {mesh.explicit_axes}, "
            f"but got {spec}. Call it under jax.set_mesh, and for Auto axes use lax.with_sharding_constraint."
        )
    if len(entries) > len(shape) or any(
        n % math.prod(map(mesh.shape.get, e)) for n, e in zip(shape, entries)
    ):
        raise ValueError(
            f"{op}: `out_sharding` must split the result's shape {tuple(shape)} evenly, but got {spec} on "
            f"the mesh {dict(mesh.shape)}. Leave that dimension whole."
        )
    return NamedSharding(mesh, spec_of(entries))


def varying_axes(tree: Any) -> frozenset[Any]:
    """Returns the mesh axes of an enclosing shard_map over which any leaf differs between devices."""
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(tree)))


def vary(tree: Any, axes: frozenset[Any]) -> Any:
    """Marks every leaf as differing over `axes`. The gradient of this is a sum over them."""

    def cast(x: Any) -> Any:
        missing = tuple(sorted(axes - varying_axes(x), key=str))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree) if axes else tree


def unvary(tree: Any, axes: Entry | None = None) -> Any:
    """Undoes `vary` over `axes`, or over all, in the types alone. It has no gradient."""

    def cast(x: Any) -> Any:
        kept = frozenset() if axes is None else varying_axes(x) - set(axes)
        return x if kept == varying_axes(x) else _unvary_p.bind(x, kept=kept)

    return jax.tree.map(cast, tree)


def known_equal(tree: Any, axes: Entry) -> Any:
    """Marks values that the devices along `axes` have each found as the same on all, with no collective."""
    return unvary(lax.stop_gradient(tree), axes)


_unvary_p = Primitive("unvary")
_unvary_p.def_abstract_eval(
    lambda x, kept: x.update(manual_axis_type=x.manual_axis_type.update(varying=kept))
)
_unvary_p.def_impl(lambda x, kept: x)
batching.defvectorized(_unvary_p)
mlir.register_lowering(_unvary_p, lambda _, x, kept: [x])
