"""One device's part of a planned call: its views, its launch, and the sums with the other devices."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_spec.descriptors.view import View, spans, view
from pallas_spec.dispatch.across import Across, Entry, MeshAxes, Sum
from pallas_spec.dispatch.plan import Array, Entries, ShardingPlan, as_tuple
from pallas_spec.notes import before_kernel


def run_shard(plan: ShardingPlan, wholes: Sequence[View | None], shards: Sequence[Any]) -> Any:
    """Runs the call on one device. `shards` are the views `wholes` with its part of each base."""
    call = plan.call
    local = [None if x is None else _localize(plan, i, x, shards[i]) for i, x in enumerate(wholes)]
    largest = next(x.size for x in local if x is not None)
    for i, operand in plan.operands.items():
        for d, groups, _ in _own_groups(plan, operand, plan.operand_entries(i)):
            local[i] = _select(local[i], d, groups, largest)

    run, across = call.run, call.across
    if across.passing and plan.ring:
        run, across = functools.partial(across.passing.run, run, plan.ring), Across()

    def launch(*views: Any, **options: Any) -> Any:
        return _map_results(plan, _among_groups, run(*views, **options))

    if not plan.needs_across:
        return launch(*local, **call.options)
    sums = [plan.sum(i) if i in plan.results else Sum((), ()) for i in range(len(call.axes.outputs))]
    results = across(launch, MeshAxes(plan.split, sums), *local, **call.options)
    return _map_results(plan, _own_part, results)


def _map_results(plan: ShardingPlan, fn: Any, results: Any) -> Any:
    mapped = [
        fn(plan, i, x) if i in plan.results and x is not None else x for i, x in enumerate(as_tuple(results))
    ]
    return tuple(mapped) if isinstance(results, tuple) else mapped[0]


def layer_of(x: View, shape: Sequence[int], entries: Entries) -> View:
    """Returns the same view, of a base without the leading dimensions that it takes one index of.

    A gather then moves only that layer of a stack. `shape` and `entries` are those of the whole base.
    """
    steps = (0, *x.strides, *(idx.stride for idx in x.traced))
    if len(shape) < 2 or entries[0] or not x.is_static or not x.size or min(steps) < 0:
        return x
    inner = math.prod(shape[1:])
    start, offset = divmod(x.offset, inner)
    reach = sum((n - 1) * stride for n, stride in zip(x.shape, x.strides))
    reach += sum((idx.extent - 1) * idx.stride for idx in x.traced if idx.stride != inner)
    if offset + reach >= inner:
        return x
    index = start + sum(idx.clamped for idx in x.traced if idx.stride == inner)
    # An index that has been applied stays for its bounds check.
    traced = tuple(dataclasses.replace(idx, stride=0) if idx.stride == inner else idx for idx in x.traced)
    base = lax.dynamic_index_in_dim(x.base, index, keepdims=False)
    return layer_of(View(base, x.shape, x.strides, offset, traced, inner), shape[1:], entries[1:])


def gather_layer(whole: View, shard: View, entries: Entries, over: Entries) -> tuple[View, View]:
    """Gathers the base of `layer_of` a shard over these mesh axes. Returns the new whole, and that shard."""
    shard = layer_of(shard, whole.base.shape, entries)
    base, dropped = shard.base, whole.base.ndim - shard.base.ndim
    for d, axes in enumerate(over[dropped:]):
        base = lax.all_gather(base, axes, axis=d, tiled=True) if axes else base
    whole_base = jax.ShapeDtypeStruct(whole.base.shape[dropped:], whole.dtype)
    return dataclasses.replace(shard, base=whole_base), dataclasses.replace(shard, base=base)


def _localize(plan: ShardingPlan, i: int, whole: View, shard: View) -> Any:
    shape = tuple(n // plan.count(entry) for n, entry in zip(whole.shape, plan.operand_entries(i)))
    if shard.base.shape == whole.base.shape:
        return dataclasses.replace(shard, shape=shape)
    if not whole.base.size:
        return view(shard.base.reshape(shape))
    layout = list(zip(spans(whole.base.shape), whole.base.shape, shard.base.shape))

    def shrink(step: int) -> int:  # Steps over a split dimension of the base get shorter.
        for span, total, part in layout:
            step = step // span * (span // total * part) + step % span
        return step

    traced = tuple(dataclasses.replace(idx, stride=shrink(idx.stride)) for idx in shard.traced)
    return View(shard.base, shape, tuple(map(shrink, whole.strides)), shrink(whole.offset), traced)


def shared_dims(plan: ShardingPlan, x: Array, entries: Entries) -> Iterator[tuple[int, Entry, int]]:
    """Finds the dimensions that have too few elements to be split as their name is, such as key heads.

    Yields each with the mesh axes that share it, and the number of elements that a device holds.
    """
    for d, (extent, name, entry) in enumerate(zip(x.shape, x.names, entries)):
        further, held = plan.split.get(name, ())[len(entry) :], extent // plan.count(entry)
        if held > 1 and plan.count(further) > 1:
            yield d, further, held


def _own_groups(plan: ShardingPlan, x: Array, entries: Entries) -> Iterator[tuple[int, jax.Array, int]]:
    """Yields each of `shared_dims` with the elements that this device needs, and the number that it holds."""
    for d, further, held in shared_dims(plan, x, entries):
        repeated = math.lcm(held, plan.count(further))
        each = repeated // plan.count(further)
        yield d, (lax.axis_index(further) * each + jnp.arange(each)) // (repeated // held), held


def _select(x: Any, d: int, groups: jax.Array, largest: int) -> View:
    """Takes `groups` along dimension `d`. A large operand such as a KV cache is indexed in place."""
    if groups.size == 1 and x.size > largest and x.is_static:
        return x[(slice(None),) * d + (groups[0], None)]
    reason = f"copy of a part of {x.dtype.name}{list(x.shape)}, because devices share its heads"
    take = lambda x, groups: jnp.take(x.materialize(), groups, d, mode="clip")
    return view(before_kernel(reason, take)(x, groups))


def _among_groups(plan: ShardingPlan, i: int, x: jax.Array) -> jax.Array:
    """Undoes `_select` for a result, with zeros for the groups of other devices."""
    for d, groups, held in _own_groups(plan, plan.results[i], plan.entries(plan.results[i])):
        zeros = jnp.zeros((*x.shape[:d], held, *x.shape[d + 1 :]), x.dtype)
        x = zeros.at[(slice(None),) * d + (groups,)].add(x)
    return x


def _own_part(plan: ShardingPlan, i: int, x: jax.Array) -> jax.Array:
    """Slices a total that an op's `across` has all-reduced, where a reduce-scatter was planned."""
    for d, (axes, entry) in enumerate(zip(plan.sum(i).scattered, plan.result_entries(i))):
        if x.shape[d] != (size := plan.results[i].shape[d] // plan.count(entry)):
            x = lax.dynamic_slice_in_dim(x, lax.axis_index(axes) * size, size, d)
    return x
