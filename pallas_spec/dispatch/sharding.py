"""Runs an op on each device's shard, under explicit and under automatic sharding."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from pallas_spec.axes import Axes, Names, positional, splittable
from pallas_spec.descriptors.view import View, contiguous_strides, view
from pallas_spec.op import OpDefinition

type Split = dict[str, tuple[Any, ...]]  # A dimension's name, and the mesh axes that it is split over.


def mesh_with(kind: AxisType, operands: Sequence[Any]) -> Any:
    """The operands' mesh, if it has several devices along axes of this kind."""
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(operands)]
    mesh = next((m for m in (jax.sharding.get_abstract_mesh(), *meshes) if not m.empty), None)
    sizes = [n for n, t in zip(mesh.axis_sizes, mesh.axis_types) if t == kind] if mesh else []
    return mesh if sizes and (kind == AxisType.Explicit or math.prod(sizes) > 1) else None


def is_split(operands: Sequence[View | None]) -> bool:
    """Whether any operand is split over an explicit axis."""
    return any(any(jax.typeof(x).sharding.spec) for x in jax.tree.leaves(operands))


@dataclasses.dataclass(frozen=True)
class Plan:
    """How one call is spread over a mesh. `results` are the shapes of the whole call's results."""

    op: OpDefinition
    axes: Axes
    options: Mapping[str, Any]
    results: Any
    mesh: Any
    split: Split

    @classmethod
    def resolve(
        cls,
        op: OpDefinition,
        axes: Axes,
        operands: Sequence[View | None],
        options: Mapping[str, Any],
        results: Any,
        shardings: Sequence[Any],
        mesh: Any,
    ) -> "Plan":
        """Splits each name as the operands' bases are split.

        Where two names want one mesh axis, the results' names win. So weights that are sharded over the
        batch's axis are gathered, and activations are not.
        """
        wishes: dict[str, list[tuple[Any, ...]]] = {n: [] for ns in (*axes.outputs, *axes.inputs) for n in ns}
        extents: dict[str, set[int]] = {name: set() for name in wishes}
        for x, names, sharding in zip(operands, axes.inputs, shardings):
            if x is None:
                continue
            for name, extent in zip(names, x.shape):
                extents[name].add(extent)
            for dim, entry in zip(_view_dims(x), getattr(sharding, "spec", ())):
                if dim is not None and entry is not None:
                    wishes[names[dim]].append(entry if isinstance(entry, tuple) else (entry,))
        split: Split = {}
        for name in filter(splittable, wishes):
            for wish in wishes[name]:
                free = tuple(a for a in wish if not any(a in used for used in split.values()))
                count = math.prod(mesh.shape[a] for a in free)
                if free and all(n == 1 or n % count == 0 for n in extents[name]):
                    split[name] = free
                    break
        return cls(op, axes, options, results, mesh, split)

    def _entries(self, shape: Sequence[int], names: Names) -> list[Any]:
        return [
            self.split.get(name) if n != 1 or self._count(name) == 1 else None
            for n, name in zip(shape, names)
        ]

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
        return self.axes.map_outputs(
            lambda x, names: PartitionSpec(*self._entries(x.shape, names)), self.results
        )

    def run_shard(
        self, launch: Callable[..., Any], wholes: Sequence[View | None], shards: Sequence[Any]
    ) -> Any:
        """`shards` are the views `wholes` with one device's part of each base."""
        local = [w and self._localize(w, s, names) for w, s, names in zip(wholes, shards, self.axes.inputs)]
        missing = self.axes.map_outputs(lambda x, names: self._summed(x.shape, names), self.results)
        if self.op.across and (jax.tree.leaves(missing) or any(map(positional, self.split))):
            by_name: Split = {}
            for name, mesh_axes in self.split.items():
                stem = name.lstrip("*").partition(".")[0]
                by_name[stem] = by_name.get(stem, ()) + mesh_axes
            return self.op.across(launch, by_name, *local, **self.options)
        return jax.tree.map(lambda x, over: lax.psum(x, tuple(over)), launch(*local, **self.options), missing)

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

        picks = tuple(dataclasses.replace(pick, stride=shrink(pick.stride)) for pick in shard.picks)
        return View(shard.base, shape, tuple(map(shrink, whole.strides)), shrink(whole.offset), picks)


def _spans(shape: Sequence[int]) -> list[int]:
    return [n * stride for n, stride in zip(shape, contiguous_strides(shape))]


def _view_dims(x: View) -> list[int | None]:
    """For each dimension of the base, the view's dimension that is cut in equal parts when that one is."""
    if x.is_whole and x.shape == x.base.shape:
        return list(range(x.ndim))
    window = x.window
    if window is None:
        return [None] * x.base.ndim
    spans = _spans(window.storage)
    complete = {
        spans[axis]: d
        for d, axis in enumerate(window.axes[: x.ndim])
        if axis is not None and window.storage[axis] == x.shape[d] > 1
    }
    return [complete.get(span) if n > 1 else None for n, span in zip(x.base.shape, _spans(x.base.shape))]


def per_shard(
    op: OpDefinition,
    launch: Callable[..., Any],
    operands: Sequence[View | None],
    options: Mapping[str, Any],
    results: Any,
) -> Any:
    """`launch` under shard_map, over the explicit axes of the operands' mesh."""
    mesh = mesh_with(AxisType.Explicit, operands)
    axes = op.axes_for(options).expanded(operands)
    sharding = lambda x: x and jax.typeof(x.base).sharding
    plan = Plan.resolve(op, axes, operands, options, results, [sharding(x) for x in operands], mesh)

    def place(x: View, names: Names) -> View:
        if not plan.follows(x, names):
            x = view(_gathered(x, mesh).materialize())
        base = jax.sharding.reshard(x.base, NamedSharding(mesh, plan.base_spec(x, names)))
        return dataclasses.replace(x, base=base)

    placed = [None if x is None else place(x, names) for x, names in zip(operands, axes.inputs)]
    return jax.shard_map(
        lambda *shards: plan.run_shard(launch, placed, shards),
        mesh=mesh,
        in_specs=jax.tree.map(lambda x: jax.typeof(x).sharding.spec, tuple(placed)),
        out_specs=plan.result_specs(),
        axis_names=set(
            mesh.explicit_axes if mesh.auto_axes or mesh.manual_axes else ()
        ),  # Empty means all that vmap has left.
    )(*placed)


def _gathered(x: View, mesh: Any) -> View:
    return dataclasses.replace(x, base=jax.sharding.reshard(x.base, NamedSharding(mesh, PartitionSpec())))


def partitioned(
    op: OpDefinition,
    launch: Callable[..., Any],
    operands: Sequence[View | None],
    options: Mapping[str, Any],
    results: Any,
) -> Any:
    """`launch` on the shards that XLA settles on, which are known only when it compiles."""
    from jax.experimental.custom_partitioning import custom_partitioning  # Few programs need it.

    axes = op.axes_for(options)
    leaves, tree = jax.tree.flatten(tuple(x and _aligned(x) for x in operands))
    wholes = jax.tree.unflatten(tree, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves])
    flat_results, result_tree = jax.tree.flatten(results)

    def per_leaf(of_base: Callable[[View, Names], Any], of_scalar: Any) -> list[Any]:
        present = [(x, names) for x, names in zip(wholes, axes.inputs) if x is not None]
        return [
            v
            for x, names in present
            for v in [of_base(x, names)] + [of_scalar] * (len(jax.tree.leaves(x)) - 1)
        ]

    def partition(mesh: Any, shapes: Sequence[Any], _: Any) -> tuple[Any, ...]:
        shardings = [x and x.base.sharding for x in jax.tree.unflatten(tree, shapes)]
        plan = Plan.resolve(op, axes, wholes, options, results, shardings, mesh)
        for x, names in zip(wholes, axes.inputs):
            if x is not None and not plan.follows(x, names):
                plan = dataclasses.replace(
                    plan, split={k: v for k, v in plan.split.items() if k not in names}
                )
        on_mesh = lambda specs: tuple(NamedSharding(mesh, spec) for spec in specs)
        run = lambda *leaves: tuple(
            jax.tree.leaves(plan.run_shard(launch, wholes, jax.tree.unflatten(tree, leaves)))
        )
        outputs = on_mesh(jax.tree.leaves(plan.result_specs()))
        return mesh, run, outputs, on_mesh(per_leaf(plan.base_spec, PartitionSpec()))

    factors: dict[Any, str] = {}

    def factor(name: str | None, extent: int) -> str:
        key = (name, extent) if name and splittable(name) else object()
        return factors.setdefault(key, f"f{len(factors)}")

    def base_factors(x: View, names: Names) -> str:
        return " ".join(
            factor(None if d is None else names[d], n) for d, n in zip(_view_dims(x), x.base.shape)
        )

    outputs = axes.map_outputs(lambda x, names: " ".join(map(factor, names, x.shape)), results)
    rule = f"{', '.join(per_leaf(base_factors, ''))} -> {', '.join(jax.tree.leaves(outputs))}"
    call = custom_partitioning(
        lambda *leaves: tuple(jax.tree.leaves(launch(*jax.tree.unflatten(tree, leaves), **options)))
    )
    call.def_partition(partition, sharding_rule=rule)
    return jax.tree.unflatten(result_tree, call(*leaves)[: len(flat_results)])


def _aligned(x: View) -> View:
    """The same view, of a base that has a dimension for each of its own."""
    window = x.window
    if window is None or x.is_whole:
        return view(x.materialize())
    return dataclasses.replace(x, base=x.base.reshape(window.storage))


def varying_axes(tree: Any) -> frozenset[Any]:
    """The mesh axes of an enclosing shard_map over which any leaf differs between devices."""
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(tree)))


def vary(tree: Any, axes: frozenset[Any]) -> Any:
    """Marks every leaf as differing over `axes`. The gradient of this is a sum over them."""

    def cast(x: Any) -> Any:
        missing = tuple(sorted(axes - varying_axes(x), key=str))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree) if axes else tree
