"""Runs an op on each device's shard, under explicit and under automatic sharding."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from pallas_spec.axes import Axes, Names, positional, splittable
from pallas_spec.descriptors.view import View, contiguous_strides, map_present, view
from pallas_spec.op import OpDefinition

type Mesh = jax.sharding.Mesh | jax.sharding.AbstractMesh
type Split = dict[str, tuple[Any, ...]]  # A dimension's name, and the mesh axes that it is split over.


def mesh_with(kind: AxisType, operands: Sequence[Any]) -> Any:
    """Returns the operands' mesh, if it has several devices along axes of this kind."""
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(operands)]
    mesh = next((m for m in (jax.sharding.get_abstract_mesh(), *meshes) if not m.empty), None)
    sizes = [n for n, t in zip(mesh.axis_sizes, mesh.axis_types) if t == kind] if mesh else []
    return mesh if sizes and (kind == AxisType.Explicit or math.prod(sizes) > 1) else None


def is_split(operands: Sequence[View | None]) -> bool:
    """Whether any operand is split over an explicit axis."""
    return any(any(jax.typeof(x).sharding.spec) for x in jax.tree.leaves(operands))


class ShardedCall(NamedTuple):
    """A call whose `run(*shards, **options)` goes on each device. `results` has the whole call's shapes."""

    op: OpDefinition
    run: Callable[..., Any]
    options: Mapping[str, Any]
    results: Any


class ShardingPlan:
    """How one call is spread over a mesh."""

    def __init__(
        self, call: ShardedCall, axes: Axes, operands: Sequence[View | None], shardings: Any, mesh: Mesh
    ) -> None:
        """Splits each name as the operands' bases are split.

        Where two names want one mesh axis, the results' names win. So weights that are sharded over the
        batch's axis are gathered, and activations are not.
        """
        every = dict.fromkeys(name for names in (*axes.outputs, *axes.inputs) for name in names)
        requested: dict[str, list[tuple[Any, ...]]] = {name: [] for name in every}
        extents: dict[str, set[int]] = {name: set() for name in requested}
        for x, names, sharding in zip(operands, axes.inputs, shardings):
            if x is None:
                continue
            for name, extent in zip(names, x.shape):
                extents[name].add(extent)
            for dim, entry in zip(_view_dims(x), getattr(sharding, "spec", ())):
                if dim is not None and entry is not None:
                    requested[names[dim]].append(entry if isinstance(entry, tuple) else (entry,))
        self.call, self.axes, self.mesh = call, axes, mesh
        self.split: Split = {}
        for name in filter(splittable, requested):
            for mesh_axes in requested[name]:
                free = tuple(a for a in mesh_axes if not any(a in used for used in self.split.values()))
                count = math.prod(mesh.shape[a] for a in free)
                if free and all(n == 1 or n % count == 0 for n in extents[name]):
                    self.split[name] = free
                    break

    def _entries(self, shape: Sequence[int], names: Names) -> list[Any]:
        broadcasts = lambda n, name: n == 1 and self._count(name) > 1
        return [None if broadcasts(n, name) else self.split.get(name) for n, name in zip(shape, names)]

    def _count(self, name: str) -> int:
        return math.prod(self.mesh.shape[a] for a in self.split.get(name, ()))

    def base_spec(self, x: View, names: Names) -> PartitionSpec:
        entries = self._entries(x.shape, names)
        return PartitionSpec(*(None if dim is None else entries[dim] for dim in _view_dims(x)))

    def follows(self, x: View, names: Names) -> bool:
        """Whether splitting the base of `x` splits each of its dimensions as planned."""
        owners = dict(zip(_view_dims(x), x.base.shape))
        return all(
            entry is None or x.strides[d] == 0 or (d in owners and owners[d] % self._count(names[d]) == 0)
            for d, entry in enumerate(self._entries(x.shape, names))
        )

    def result_specs(self) -> Any:
        spec = lambda x, names: PartitionSpec(*self._entries(x.shape, names))
        return self.axes.map_outputs(spec, self.call.results)

    def run_shard(self, wholes: Sequence[View | None], shards: Sequence[Any]) -> Any:
        """Runs the call on one device. `shards` are the views `wholes` with its part of each base."""
        local = map_present(self._localize, wholes, shards, self.axes.inputs)
        op, run, options, results = self.call
        missing = self.axes.map_outputs(lambda x, names: self._summed(x.shape, names), results)
        if op.across and (jax.tree.leaves(missing) or any(map(positional, self.split))):
            by_name: Split = {}
            for name, mesh_axes in self.split.items():
                stem = name.lstrip("*").partition(".")[0]
                by_name[stem] = by_name.get(stem, ()) + mesh_axes
            return op.across(run, by_name, *local, **options)
        return jax.tree.map(lambda x, over: lax.psum(x, tuple(over)), run(*local, **options), missing)

    def _summed(self, shape: Sequence[int], names: Names) -> list[Any]:
        kept = [a for entry in self._entries(shape, names) for a in entry or ()]
        return [a for mesh_axes in self.split.values() for a in mesh_axes if a not in kept]

    def _localize(self, whole: View, shard: View, names: Names) -> View:
        shape = tuple(n if n == 1 else n // self._count(name) for n, name in zip(whole.shape, names))
        if shard.base.shape == whole.base.shape:
            return dataclasses.replace(shard, shape=shape)
        layout = list(zip(_spans(whole.base.shape), whole.base.shape, shard.base.shape))

        def shrink(step: int) -> int:  # Steps over a split dimension of the base get shorter.
            for span, total, part in layout:
                step = step // span * (span // total * part) + step % span
            return step

        traced = tuple(dataclasses.replace(idx, stride=shrink(idx.stride)) for idx in shard.traced)
        return View(shard.base, shape, tuple(map(shrink, whole.strides)), shrink(whole.offset), traced)


def _spans(shape: Sequence[int]) -> list[int]:
    return [n * stride for n, stride in zip(shape, contiguous_strides(shape))]


def _view_dims(x: View) -> list[int | None]:
    """Maps each dimension of the base to the view's dimension that is split evenly when that one is."""
    if x.is_whole and x.shape == x.base.shape:
        return list(range(x.ndim))
    sliced = x.base_slice
    if sliced is None:
        return [None] * x.base.ndim
    spans = _spans(sliced.storage)
    complete = {
        spans[axis]: d
        for d, axis in enumerate(sliced.axes[: x.ndim])
        if axis is not None and sliced.storage[axis] == x.shape[d] > 1
    }
    return [complete.get(span) if n > 1 else None for n, span in zip(x.base.shape, _spans(x.base.shape))]


def per_shard(call: ShardedCall, operands: Sequence[View | None]) -> Any:
    """Runs the call under shard_map, over the explicit axes of the operands' mesh."""
    mesh = mesh_with(AxisType.Explicit, operands)
    axes = call.op.axes_for(call.options).expanded(operands)
    shardings = map_present(lambda x: jax.typeof(x.base).sharding, operands)
    plan = ShardingPlan(call, axes, operands, shardings, mesh)

    def reshard(x: View, spec: PartitionSpec) -> View:
        return dataclasses.replace(x, base=jax.sharding.reshard(x.base, NamedSharding(mesh, spec)))

    def place(x: View, names: Names) -> View:
        if not plan.follows(x, names):
            x = view(reshard(x, PartitionSpec()).materialize())
        return reshard(x, plan.base_spec(x, names))

    placed = map_present(place, operands, axes.inputs)
    manual = mesh.explicit_axes if mesh.auto_axes or mesh.manual_axes else ()
    return jax.shard_map(
        lambda *shards: plan.run_shard(placed, shards),
        mesh=mesh,
        in_specs=jax.tree.map(lambda x: jax.typeof(x).sharding.spec, placed),
        out_specs=plan.result_specs(),
        axis_names=set(manual),  # Empty means all that vmap has left.
    )(*placed)


def partitioned(call: ShardedCall, operands: Sequence[View | None]) -> Any:
    """Runs the call on the shards that XLA settles on, which are known only when it compiles."""
    from jax.experimental.custom_partitioning import custom_partitioning  # Few programs need it.

    axes = call.op.axes_for(call.options)
    leaves, tree = jax.tree.flatten(map_present(_aligned, operands))
    wholes = jax.tree.unflatten(tree, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves])
    present = [(x, names) for x, names in zip(wholes, axes.inputs) if x is not None]

    def per_leaf[T](of_base: Callable[[View, Names], T], of_scalar: T) -> list[T]:
        scalars = lambda x: [of_scalar] * (len(jax.tree.leaves(x)) - 1)
        return [value for x, names in present for value in (of_base(x, names), *scalars(x))]

    def on_leaves(fn: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *leaves: tuple(jax.tree.leaves(fn(jax.tree.unflatten(tree, leaves))))

    def partition(mesh: Mesh, shapes: Sequence[jax.ShapeDtypeStruct], _: object) -> tuple[Any, ...]:
        shardings = map_present(lambda x: x.base.sharding, jax.tree.unflatten(tree, shapes))
        plan = ShardingPlan(call, axes, wholes, shardings, mesh)
        for x, names in present:
            if not plan.follows(x, names):
                plan.split = {name: over for name, over in plan.split.items() if name not in names}
        on_mesh = lambda specs: tuple(NamedSharding(mesh, spec) for spec in specs)
        inputs, outputs = per_leaf(plan.base_spec, PartitionSpec()), jax.tree.leaves(plan.result_specs())
        return mesh, on_leaves(functools.partial(plan.run_shard, wholes)), on_mesh(outputs), on_mesh(inputs)

    factors: dict[object, str] = {}

    def factor(name: str | None, extent: int) -> str:
        key = (name, extent) if name and splittable(name) else object()
        return factors.setdefault(key, f"f{len(factors)}")

    def base_factors(x: View, names: Names) -> str:
        return " ".join(map(factor, map_present(names.__getitem__, _view_dims(x)), x.base.shape))

    outputs = axes.map_outputs(lambda x, names: " ".join(map(factor, names, x.shape)), call.results)
    rule = f"{', '.join(per_leaf(base_factors, ''))} -> {', '.join(jax.tree.leaves(outputs))}"
    spread = custom_partitioning(on_leaves(lambda views: call.run(*views, **call.options)))
    spread.def_partition(partition, sharding_rule=rule)
    results, result_tree = jax.tree.flatten(call.results)
    return jax.tree.unflatten(result_tree, spread(*leaves)[: len(results)])


def _aligned(x: View) -> View:
    """Returns the same view, of a base that has a dimension for each of the view's."""
    sliced = x.base_slice
    if sliced is None or x.is_whole:
        return view(x.materialize())
    return dataclasses.replace(x, base=x.base.reshape(sliced.storage))


def varying_axes(tree: Any) -> frozenset[Any]:
    """Returns the mesh axes of an enclosing shard_map over which any leaf differs between devices."""
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(tree)))


def vary(tree: Any, axes: frozenset[Any]) -> Any:
    """Marks every leaf as differing over `axes`. The gradient of this is a sum over them."""

    def cast(x: Any) -> Any:
        missing = tuple(sorted(axes - varying_axes(x), key=str))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree) if axes else tree
