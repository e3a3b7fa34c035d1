"""What an op says about running across devices, beyond its `axes`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from pallas_spec.sizes import prime_factors

type Entry = tuple[Any, ...]  # The mesh axes that one dimension is split over, outermost first.


class Ring(NamedTuple):
    """The devices along some mesh axes, numbered as the parts of a dimension that those split."""

    axes: Entry
    mesh_order: Entry  # JAX permutes only over axes in the mesh's order.

    @classmethod
    def of(cls, axes: Entry, mesh: Any) -> "Ring":
        return cls(axes, tuple(a for a in mesh.axis_names if a in axes))

    def __str__(self) -> str:
        return ", ".join(map(str, self.axes))

    @property
    def size(self) -> int:
        return lax.axis_size(self.axes)

    @property
    def place(self) -> jax.Array:
        return lax.axis_index(self.axes)

    def permute(self, tree: Any, pairs: Iterable[tuple[int, int]]) -> Any:
        """Sends arrays from the first device of each pair to the second. Other devices get zeros."""
        numbers = np.arange(self.size).reshape([*map(lax.axis_size, self.mesh_order)])
        number = numbers.transpose([*map(self.mesh_order.index, self.axes)]).ravel().tolist()
        return lax.ppermute(tree, self.mesh_order, [(number[i], number[j]) for i, j in pairs])


class Passing(NamedTuple):
    """Lets a `_name` stay split, as the op passes its parts from device to device in place of a gather.

    Attributes:
      name: It stays split where its first operand is split over the very axes that split `along`.
      run: `run(launch, ring, *views, **options)` returns a device's results, as if `name` were whole.
      refusal: `refusal(devices, *views, **options)` says why these whole operands must be gathered, or None.
      options: Those that only `run` reads. They are no part of a launch's key.
    """

    name: str
    along: str
    run: Callable[..., Any]
    refusal: Callable[..., str | None]
    options: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Across:
    """An op's `across` function, with what the planner should know of it.

    Attributes:
      run: `run(launch, mesh_axes, *views, **options)`, or None to sum the results.
      names: `names(*views, **options)` renames dimensions for sharding alone. Renaming `_width` to `@width`
        lets `run` take parts of it, when the first operand that has it is split along it.
      addends: The operands that are used only after the sum. They are split as the summed result is.
      shardwise: Whether `backward` may run as a whole on each shard, with its gradients summed after it.
        `forward` may then save only its operands and results of `launch`, and must not compute on those.
      stepwise: Whether a shardwise `backward` takes a fourth argument, `on_shards(step, saved, cotangent)`,
        which runs `step(saved, cotangent)` on each shard for some of the gradients. Outside such steps it may
        do only elementwise work on results, which then comes before any gather.
      backward_names: For a shardwise backward, `names` as a function of what `forward` saved.
      results_first: Whether the results' names yield a mesh axis only to a contraction that is split already.
        That is XLA's rule for products, under which those that share an operand share its gather too.
      resident: The names along which no operand is gathered, even where that would move fewer bytes. Along
        its other names, such an operand is gathered only to give the mesh axis to another name.
      passing: Where it applies, it takes the place of `run`.
    """

    run: Callable[..., Any] | None = None
    names: Callable[..., Mapping[str, str]] = lambda *_, **__: {}
    addends: tuple[str, ...] = ()
    shardwise: bool = False
    stepwise: bool = False
    backward_names: Callable[[Any], Mapping[str, str]] = lambda _: {}
    results_first: bool = False
    resident: tuple[str, ...] = ()
    passing: Passing | None = None

    @classmethod
    def of(cls, across: Callable[..., Any] | None) -> "Across":
        return across if isinstance(across, Across) else cls(across)

    def __call__(self, launch: Callable[..., Any], mesh: "MeshAxes", *views: Any, **options: Any) -> Any:
        if self.run is not None:
            return self.run(launch, mesh, *views, **options)
        return mesh.totals(launch(*views, **options))


class Sum(NamedTuple):
    """How devices add up one result: over which mesh axes, and which of those then split a dimension."""

    over: Entry
    scattered: tuple[Entry, ...]


class MeshAxes(dict[str, Entry]):
    """Maps each split name to its mesh axes. The dimensions under a `*name` count as one."""

    def __init__(self, split: Mapping[str, Entry], sums: Sequence[Sum]) -> None:
        for name, over in split.items():
            stem = name.partition(".")[0]
            self[stem] = self.get(stem, ()) + over
        self.sums = sums

    def total(self, x: jax.Array, result: int = 0) -> jax.Array:
        """Adds up the devices' terms of a result. Where each needs only a part, that is a reduce-scatter."""
        over, scattered = self.sums[result]
        if not over:
            return x
        for d, axes in enumerate(scattered):
            x = _reduce_scatter(x, axes, d) if axes else x
        return lax.psum(x, tuple(a for a in over if a not in sum(scattered, ())))

    def totals(self, results: Any) -> Any:
        if not isinstance(results, tuple):
            return self.total(results)
        return tuple(None if x is None else self.total(x, i) for i, x in enumerate(results))

    def term_shape(self, shape: Sequence[int], result: int = 0) -> tuple[int, ...]:
        """Returns the shape of a device's term, given that of its part of the total."""
        counts = (math.prod(map(lax.axis_size, axes)) for axes in self.sums[result].scattered)
        return tuple(n * count for n, count in zip(shape, counts))


def _can_reduce_scatter() -> bool:
    """JAX cannot lower one while an axis is still explicit, as that which vmap maps over is."""
    return not jax.sharding.get_abstract_mesh().explicit_axes


def _reduce_scatter(x: jax.Array, axes: Entry, d: int) -> jax.Array:
    if _can_reduce_scatter():
        return lax.psum_scatter(x, axes, scatter_dimension=d, tiled=True)
    x = lax.pcast(x, tuple(a for a in axes if a not in jax.typeof(x).manual_axis_type.varying), to="varying")
    for axis in axes:
        stride = lax.axis_size(axis)
        for count in prime_factors(stride):
            stride //= count
            x = _swap_and_add(x, axis, d, count, stride)
    return x


def _swap_and_add(x: jax.Array, axis: Any, d: int, count: int, stride: int) -> jax.Array:
    """Reduce-scatters by permutes, within groups of `count` devices that are `stride` apart along `axis`."""
    size, place = x.shape[d] // count, lambda device, step: (device // stride + step) % count
    part = lambda step: lax.dynamic_slice_in_dim(x, place(lax.axis_index(axis), step) * size, size, d)
    pairs = lambda step: [
        (i, i + (place(i, step) - place(i, 0)) * stride) for i in range(lax.axis_size(axis))
    ]
    return sum((lax.ppermute(part(step), axis, pairs(step)) for step in range(1, count)), part(0))


def all_gather(x: jax.Array, axes: Entry, d: int) -> jax.Array:
    """Its gradient is `_reduce_scatter`."""
    if _can_reduce_scatter():
        return lax.all_gather(x, axes, axis=d, tiled=True)
    whole = jax.numpy.concatenate([x] * lax.axis_size(axes), d)  # Only its type is used.
    return jax.linear_transpose(functools.partial(_reduce_scatter, axes=axes, d=d), whole)(x)[0]
