"""Auto mesh axes: runs a call on the shards that XLA settles on, which are known only when it compiles."""

import dataclasses
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from pallas_spec.axes import Axes, Names, positional_name, splittable
from pallas_spec.caches import cached
from pallas_spec.descriptors.view import View, map_present, spans, view
from pallas_spec.dispatch.across import Entry
from pallas_spec.dispatch.deferred import Spread
from pallas_spec.dispatch.launch import SHARDS, Shards
from pallas_spec.dispatch.plan import (
    Entries,
    ShardedCall,
    ShardingPlan,
    as_tuple,
    entries_of,
    spec_of,
    view_dims,
)
from pallas_spec.dispatch.shard import gather_layer, layer_of, run_shard
from pallas_spec.dispatch.sharding import mesh_with
from pallas_spec.explanation import launches_in
from pallas_spec.notes import named_jit
from pallas_spec.settings import Settings
from pallas_spec.sizes import prime_factors
from pallas_spec.store import Store
from pallas_spec.tracing import params_text

NO_MESH = AbstractMesh((), ())


def spread(describe: Callable[..., ShardedCall], settings: Settings, plain: Callable[..., Any]) -> Spread:
    """Gives `deferred` the form of a call for several devices.

    `describe(*views)` is the call on shards, and `plain(*views)` one that XLA can split by itself.
    """

    def of_call(jaxpr: core.ClosedJaxpr, results: Any, *operands: View | None) -> Callable[..., Any] | None:
        if not all(x is None or (isinstance(x.size, int) and x.size) for x in operands):
            return None
        named = mesh_with(AxisType.Auto, operands)
        wholes = [
            (x.problem.op, SHARDS.setdefault(x.problem, Shards()))
            for x in (named and launches_in(jaxpr)) or ()
        ]

        def record(traced: core.ClosedJaxpr) -> None:
            """Pairs the launches of a shard with the whole call's, op by op, for the tuner.

            Where a shard has more of them, as on a ring, the op's last whole launch gets the rest.
            """
            waiting = list(wholes)
            for launch in launches_in(traced) if wholes else ():
                if places := [i for i, (op, _) in enumerate(waiting) if op is launch.problem.op]:
                    waiting[places[0]][1][launch] = None
                    if len(places) > 1:
                        del waiting[places[0]]

        def on_devices(devices: int | None, *views: View | None) -> Any:
            if devices is None:
                return plain(*views)
            split = lambda *views: _partitioned(
                describe(*views), views, results, devices, named, settings, record
            )
            return named_jit(f"on_shards_{_digest(jaxpr, settings)}", split)(*views)

        return on_devices

    return of_call


def _digest(jaxpr: core.ClosedJaxpr, settings: Settings) -> str:
    """Tells calls apart for the persistent compilation cache, which sees nothing of a shard's program."""
    program = params_text({"jaxpr": jaxpr})
    choices = settings.backend, settings.device, settings.precision, [*map(_store_digest, settings.stores)]
    return hashlib.sha256(f"{program} {choices}".encode()).hexdigest()[:32]


@cached(maxsize=8)
def _store_digest(store: Store) -> str:
    return hashlib.sha256(store.text().encode()).hexdigest()


def _partitioned(
    call: ShardedCall,
    operands: Sequence[View | None],
    results: Any,
    devices: int,
    named: AbstractMesh | None,
    settings: Settings,
    observe: Callable[[core.ClosedJaxpr], None],
) -> list[jax.Array]:
    """Returns the leaves of a call's results, in a program for several `devices`.

    `named` is their mesh, if tracing saw one. `observe` is shown the program of a shard.
    """
    from jax.experimental.custom_partitioning import custom_partitioning  # Few programs need it.

    leaves, tree = jax.tree.flatten(map_present(_aligned, operands))
    wholes = jax.tree.unflatten(tree, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves])
    present = [(i, x) for i, x in enumerate(wholes) if x is not None]
    factors = _Factors(call, wholes)

    def per_leaf(of_base: Callable[[View, int], Any], of_scalar: Any) -> list[Any]:
        scalars = lambda x: [of_scalar] * (len(jax.tree.leaves(x)) - 1)
        return [value for i, x in present for value in (of_base(x, i), *scalars(x))]

    def partition(_: object, given: Sequence[Any], wanted: Sequence[Any]) -> tuple[Any, ...]:
        # Where devices share key heads, sums run over a part of a mesh axis.
        mesh, specs = _decoded([*given, *wanted], devices, None if factors.grouped else named)
        bases: Any = map_present(lambda x: x.base, jax.tree.unflatten(tree, specs[: len(given)]))
        asked = jax.tree.unflatten(jax.tree.structure(as_tuple(results)), specs[len(given) :])
        with settings.restored():
            plan = ShardingPlan.of(call, mesh, wholes, bases, results, asked)
        for i, x in present:
            plan = plan.without(plan.unfollowed(x, i))

        # XLA would gather all of a stack for one layer, so such a base enters the shard as it is.
        further = {i: plan.further(x, i, bases[i]) for i, x in present if _is_layer(x)}
        layers = {i: over for i, over in further.items() if any(over)}

        def taken(x: View, i: int) -> Entries:
            entries = plan.base_entries(x, i)
            return tuple(map(tuple.__add__, entries, layers[i])) if i in layers else entries

        planned = [*per_leaf(taken, ()), *map(plan.result_entries, plan.results)]
        swaps = [_Swap.of(mesh, inner, entries_of(spec, len(inner))) for inner, spec in zip(planned, specs)]
        inputs, outputs = swaps[: len(given)], swaps[len(given) :]

        def run(*leaves: jax.Array) -> list[jax.Array]:
            views, shards = list(wholes), list(jax.tree.unflatten(tree, map(_Swap.inwards, inputs, leaves)))
            for i, over in layers.items():
                views[i], shards[i] = gather_layer(views[i], shards[i], taken(views[i], i), over)
            return [*map(_Swap.outwards, outputs, jax.tree.leaves(run_shard(plan, views, shards)))]

        def on_shard(*leaves: jax.Array) -> tuple[jax.Array, ...]:
            with jax.sharding.use_abstract_mesh(NO_MESH), settings.restored():
                traced = jax.make_jaxpr(run)(*leaves)
                observe(traced)
                return tuple(core.jaxpr_as_fun(traced)(*leaves))

        on_mesh = lambda swaps: tuple(NamedSharding(mesh, spec_of(x.entries)) for x in swaps)
        return mesh, on_shard, on_mesh(outputs), on_mesh(inputs)

    def base_factors(x: View, i: int) -> str:
        return factors.of(map_present(call.axes.inputs[i].__getitem__, view_dims(x)), x.base.shape)

    outputs = call.axes.map_outputs(lambda x, names: factors.of(names, x.shape), results)
    rule = f"{', '.join(per_leaf(base_factors, ''))} -> {', '.join(jax.tree.leaves(outputs))}"
    # With several devices, JAX reads only the types of this function's results.
    spread = custom_partitioning(
        lambda *_: tuple(jnp.empty(x.shape, x.dtype) for x in jax.tree.leaves(results))
    )
    spread.def_partition(partition, decode_shardings=False, sharding_rule=rule, **factors.sizes)
    return list(spread(*leaves))


class _Swap(NamedTuple):
    """An array's sharding outside a shard, and the all-to-all between that and the plan's, if there is one.

    To move mesh axes to another dimension of an array that other axes replicate, XLA would gather it.
    """

    entries: Entries
    axes: Entry = ()
    outer: int = 0  # The dimension that `axes` split outside the shard.
    inner: int = 0

    @classmethod
    def of(cls, mesh: AbstractMesh, planned: Entries, around: Entries) -> "_Swap":
        if math.prod(mesh.shape[a] for a in sum(planned, ())) < mesh.size:
            for outer, inner in itertools.permutations(range(len(planned)), 2):
                for kept in range(len(planned[inner])):
                    axes = planned[inner][kept:]
                    moved = {outer: planned[outer] + axes, inner: planned[inner][:kept]}
                    if around[outer][: len(moved[outer])] == moved[outer]:
                        return cls(tuple(moved.get(d, x) for d, x in enumerate(planned)), axes, outer, inner)
        return cls(planned)

    def inwards(self, x: jax.Array) -> jax.Array:
        return lax.all_to_all(x, self.axes, self.inner, self.outer, tiled=True) if self.axes else x

    def outwards(self, x: jax.Array) -> jax.Array:
        return lax.all_to_all(x, self.axes, self.outer, self.inner, tiled=True) if self.axes else x


def replicated(arrays: Any, devices: int, settings: Settings) -> Any:
    """Gathers arrays on every device. It is for a `Spread`, where no mesh is known to constrain them with."""
    leaves, tree = jax.tree.flatten(arrays)
    names = tuple(tuple(f"_{i}_{d}" for d in range(x.ndim)) for i, x in enumerate(leaves))
    axes = Axes(names, names, tuple(map(positional_name, range(len(leaves)))))
    call = ShardedCall(axes, lambda *views: tuple(x.materialize() for x in views), {})
    types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
    whole = _partitioned(call, [*map(view, leaves)], types, devices, None, settings, lambda _: None)
    return jax.tree.unflatten(tree, whole)


def _is_layer(x: View) -> bool:
    sliced = jax.eval_shape(lambda x: layer_of(x, x.base.shape, ((),) * x.base.ndim).base, x)
    return sliced.size < x.base.size


def _aligned(x: View) -> View:
    """Returns the same view, of a base that has a dimension for each of the view's.

    A base that has them already is left as it is, because XLA shares a gather only between uses of one array.
    """
    sliced = x.base_slice
    if sliced is None:
        return view(x.materialize())
    if {1, *spans(x.base.shape)} >= set(spans(sliced.storage)):
        return x
    return dataclasses.replace(x, base=x.base.reshape(sliced.storage))


class _Factors:
    """Names dimensions for Shardy, which propagates a sharding between those that share a factor.

    Query heads are the product of two factors: the key heads, and the heads of a group. So is a dimension
    of a view that merges several of its base's.
    """

    def __init__(self, call: ShardedCall, operands: Sequence[View | None]) -> None:
        self.names: dict[object, str] = {}
        self.sizes: dict[str, int] = {}
        self.passed = call.across.passing and call.across.passing.name
        extents: dict[str, set[int]] = {}
        for x, names in zip(operands, call.axes.inputs):
            if x is not None:
                outer = [(names[d], n) for d, n in zip(view_dims(x), x.base.shape) if d is not None]
                for name, n in (*zip(names, x.shape), *outer):
                    extents.setdefault(name, set()).update([n] * (n > 1))
        self.grouped = {name: min(ns) for name, ns in extents.items() if len(ns) > 1 and splittable(name)}

    def of(self, names: Sequence[str | None] | Names, shape: Sequence[int]) -> str:
        return " ".join(map(self._factor, names, shape))

    def _factor(self, name: str | None, extent: int) -> str:
        groups = self.grouped.get(name or "", extent)
        if extent > groups and extent % groups == 0:
            inner = self._named((name, "within", extent))
            self.sizes[inner] = extent // groups
            return f"({self._named((name, groups))} {inner})"
        return self._named((name, extent) if name and (splittable(name) or name == self.passed) else object())

    def _named(self, key: object) -> str:
        return self.names.setdefault(key, f"f{len(self.names)}")


def _decoded(
    arrays: Sequence[Any], devices: int, named: AbstractMesh | None
) -> tuple[AbstractMesh, list[Any]]:
    """Returns a mesh on which XLA's shardings of these arrays are PartitionSpecs, and those specs.

    XLA may use a part of a mesh axis, and a program may name no mesh. Axes of prime sizes describe both.
    """
    primes = (
        AbstractMesh(sizes, tuple(f"axis{i}" for i in range(len(sizes)))) for sizes in _factorings(devices)
    )
    known = [AbstractMesh(named.axis_sizes, named.axis_names)] if named and named.size == devices else []
    for mesh in itertools.chain(known, primes):
        specs = [_spec(x, mesh) for x in arrays]
        if None not in specs:
            break
    return mesh, [spec or PartitionSpec() for spec in specs]


def _factorings(n: int) -> Iterator[tuple[int, ...]]:
    """Yields the prime factors of `n` in every order."""
    if n == 1:
        yield ()
    for p in dict.fromkeys(prime_factors(n)):
        yield from ((p, *rest) for rest in _factorings(n // p))


def _spec(x: jax.ShapeDtypeStruct, mesh: AbstractMesh) -> PartitionSpec | None:
    """Reads off which dimension's tile each mesh axis steps through. Returns None if no spec fits."""
    tiling = x.sharding._to_xla_hlo_sharding(x.ndim)
    if tiling.is_replicated() or not tiling.is_tiled():
        return PartitionSpec()
    tiles = np.unravel_index(
        np.argsort(tiling.tile_assignment_devices()), tiling.tile_assignment_dimensions()
    )
    positions, entries = np.indices(mesh.axis_sizes).reshape(-1, mesh.size), []
    for tile in tiles[: x.ndim]:
        steps = [tile[np.argmax(position)] if position.any() else 0 for position in np.minimum(positions, 1)]
        if (np.dot(steps, positions) != tile).any():
            return None
        entries.append(tuple(mesh.axis_names[a] for a in np.argsort(steps)[::-1] if steps[a]))
    return spec_of(tuple(entries))
