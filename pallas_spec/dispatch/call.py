"""`Op`, and the wrappers that each call of one passes through. From the outermost to the innermost:

1. `_dispatch`: an inlined jit, so that each distinct call is traced once. It checks the operands' ranks.
2. `sharding.per_shard`: a shard_map over the explicit mesh axes, if there are any.
3. `batching.foldable`: the vmap rule outside the gradient, for grad(vmap(f)).
4. `autodiff.with_gradient`: a custom_vjp with the op's `forward` and `backward`.
5. `autodiff.without_gradient`: refuses any other derivative.
6. `batching.foldable`: the vmap rule inside the gradient, for vmap(grad(f)). In a program that XLA splits
   over Auto axes, it lowers through `partitioning.spread`.
7. `sharding.per_shard` for explicit axes that are still split.
8. `Axes.merging`: merges the dimensions under each `*name` into one. It comes before 4 as well, unless the
   op's gradient takes them apart.
9. `Launch`: a named jit around the kernel that `selection.choose` picks, or around the reference.

The xla backend skips 3 to 7, and an op with no `backward` skips 3 and 4.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import AxisType

from pallas_spec import settings
from pallas_spec.axes import Axes, splittable
from pallas_spec.cache_key import Static
from pallas_spec.descriptors.view import Operand, View, map_present, materialize, view
from pallas_spec.device import DEVICES
from pallas_spec.dispatch import sharding
from pallas_spec.dispatch.across import Across
from pallas_spec.dispatch.autodiff import with_gradient, without_gradient
from pallas_spec.dispatch.batching import foldable
from pallas_spec.dispatch.deferred import Spread, deferred
from pallas_spec.dispatch.entry import require_no_wraparound
from pallas_spec.dispatch.launch import Launch
from pallas_spec.dispatch.partitioning import NO_MESH, spread
from pallas_spec.dispatch.plan import Entries, ShardedCall, as_tuple, entries_of
from pallas_spec.dispatch.selection import Choice, choose
from pallas_spec.dispatch.sharding import vary, varying_axes
from pallas_spec.dispatch.shardwise import is_shardwise, with_shardwise_backward
from pallas_spec.op import OpDefinition, Problem
from pallas_spec.settings import Settings

type Explicit = Mapping[str, Any] | None

LOOP_BYTES = 2**23  # An example this large takes about as long to read as a kernel takes to launch.


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Op(OpDefinition):
    """An operation with kernels. `OpDefinition` lists its fields.

    Operands are arrays, views or None. The result is an array or a tuple of arrays and Nones.
    """

    def __call__(self, *operands: Operand | None, config: Explicit = None, **options: Any) -> Any:
        return self._call(operands, (options, config, None))

    def placed(self, shape: Sequence[int], out_sharding: Any) -> Callable[..., Any]:
        """Returns this op as a function whose results are reshaped to `shape`, and have that `out_sharding`.

        `shape` may differ from that of the op's result in dimensions of 1, and by merging its last ones.
        """
        wanted = sharding.requested_sharding(self.name, out_sharding, shape)
        entries = None
        if wanted is not None:
            entries = tuple(x for x, n in zip(entries_of(wanted.spec, len(shape)), shape) if n != 1)

        def call(*operands: Operand | None, config: Explicit = None, **options: Any) -> Any:
            result = jax.tree.map(
                lambda x: x.reshape(shape), self._call(operands, (options, config, entries))
            )
            return result if wanted is None else jax.sharding.reshard(result, wanted)

        return call

    def _call(self, operands: Sequence[Operand | None], static: Any) -> Any:
        require_no_wraparound(self.name, enumerate(operands))
        with settings.standard_promotion():
            return _dispatch(self, Static(static), *operands)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _dispatch(
    op: OpDefinition,
    static: Static[tuple[Mapping[str, Any], Explicit, Entries | None]],
    *operands: Operand | None,
) -> Any:
    options, config, entries = static.value
    views = map_present(view, operands)
    op.axes_for(options).check(op.name, views)
    wrappers = _Wrappers(op, config, settings.current())
    mesh = sharding.mesh_with(AxisType.Explicit, views)
    # JAX cannot differentiate one shard_map inside another.
    if mesh is None or mesh.manual_axes or not sharding.unmapped_axes(mesh):
        return wrappers.differentiable(*views, **options)
    return wrappers.per_shard(wrappers.differentiable, views, options, entries)


@dataclasses.dataclass(frozen=True)
class _Wrappers:
    """Wrappers 2 to 9 of one call."""

    op: OpDefinition
    config: Explicit
    settings: Settings

    def per_shard(
        self,
        run: Callable[..., Any],
        views: Sequence[View | None],
        options: Mapping[str, Any],
        entries: Entries | None = None,
    ) -> Any:
        whole = map_present(lambda x: view(jax.ShapeDtypeStruct(x.shape, x.dtype)), views)
        reference = lambda *views: self.op.reference(*map(materialize, views), **options)
        with jax.sharding.use_abstract_mesh(NO_MESH):
            results = jax.eval_shape(
                lambda *views: self.op.axes_for(options).merging(reference, views), *whole
            )
        wanted = None if entries is None else _matched(entries, as_tuple(results)[0].shape)
        return sharding.per_shard(self.sharded(run, views, options), views, results, wanted)

    def sharded(
        self, run: Callable[..., Any], views: Sequence[View | None], options: Mapping[str, Any]
    ) -> ShardedCall:
        across = Across.of(self.op.across)
        names = across.names(*views, **options)
        opened = frozenset(new for old, new in names.items() if not splittable(old))
        axes = self.op.axes_for(options).expanded(views).renamed(names)
        return ShardedCall(axes, run, options, across, opened)

    def differentiable(self, /, *operands: Operand | None, **options: Any) -> Any:
        varying, axes = varying_axes(operands), self.op.axes_for(options)

        def varied(x: View) -> View:
            """Varying the base of a part would sum all of the base's gradient between devices."""
            if not x.is_part or varying <= varying_axes(x.base):
                return vary(x, varying)
            return vary(x.copy(), varying) if self.settings.backend == "xla" else x

        views = map_present(varied, map_present(view, operands))
        if self.settings.backend == "xla":
            whole = functools.partial(self.on_device, **options)
            on_mesh = sharding.mesh_with(AxisType.Auto, views)
            return deferred(whole, views, spread=self.spread(options)) if on_mesh else whole(*views)
        if self.op.backward is None:
            return self.primal(*views, **options)
        op = with_shardwise_backward(self.op, self.settings) if is_shardwise(self.op) else self.op
        apart = op is not self.op or any(name.startswith("**") for names in axes.inputs for name in names)
        inner = lambda *views: with_gradient(op, self.primal, views, options, self.settings)
        call = inner if apart else lambda *views: axes.merging(inner, views)
        separately = lambda one, stacks: jax.vmap(lambda slices: call(*one(slices)))(stacks)
        return _foldable(axes, self.settings.restored()(call), separately, views)

    def primal(self, /, *operands: Operand | None, **options: Any) -> Any:
        axes = self.op.axes_for(options)

        def call(*views: View | None) -> Any:
            return _foldable(axes, whole, separately, views, self.spread(options))

        @self.settings.restored()
        def whole(*views: View | None) -> Any:
            if sharding.is_split(views):  # Over explicit axes that vmap or a caller's shard_map has left.
                return self.per_shard(self.on_device, views, options)
            return self.on_device(*views, **options)

        @self.settings.restored()
        def separately(one: Callable[..., Any], stacks: Sequence[Any]) -> Any:
            example = one([jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in stacks])
            example = axes.merged(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), example))
            reason = None if len(stacks[0]) else "an operand is empty"
            if reason is None and self.plan(example, options).choice.kernel is not None:
                small = sum(x.nbytes for x in example if x is not None) < LOOP_BYTES
                prefer_xla = small or sharding.mesh_with(AxisType.Auto, stacks)
                if self.settings.backend != "auto" or not prefer_xla:
                    return lax.map(lambda slices: call(*one(slices)), stacks)
                reason = "vmap would launch a kernel for each example"
            return jax.vmap(lambda slices: self.launch(one(slices), options, reason))(stacks)

        return without_gradient(self.op, call)(*map_present(view, operands))

    def spread(self, options: Mapping[str, Any]) -> Spread:
        @self.settings.restored()
        def plain(*views: View | None) -> Any:
            reason = "XLA would gather a kernel's operands" if self.settings.backend == "auto" else None
            return self.launch(views, options, reason)

        return spread(lambda *views: self.sharded(self.on_device, views, options), self.settings, plain)

    def on_device(self, /, *operands: Operand | None, **options: Any) -> Any:
        with self.settings.restored():
            views = vary(map_present(view, operands), varying_axes(operands))
            mesh, reason = sharding.mesh_with(AxisType.Auto, views), None
            if mesh is not None and mesh.manual_axes and self.settings.backend == "auto":
                reason = "under a shard_map over only some Auto axes, XLA would gather a kernel's operands"
            return self.launch(views, options, reason)

    def launch(
        self, views: Sequence[View | None], options: Mapping[str, Any], to_xla: str | None = None
    ) -> Any:
        """Launches what `plan` picks, or the reference if `to_xla` gives a reason to pass over a kernel."""

        def merged(*views: View | None) -> Any:
            launch = self.plan(views, options)
            if to_xla and launch.choice.kernel is not None:
                launch = Launch(launch.problem, Choice(None, to_xla))
            return launch(*views)

        return self.op.axes_for(options).merging(merged, views)

    def plan(self, views: Sequence[View | None], options: Mapping[str, Any]) -> Launch:
        if passing := Across.of(self.op.across).passing:
            options = {name: value for name, value in options.items() if name not in passing.options}
        problem = Problem.of(self.op, views, options, self.settings.device or DEVICES["h100"])
        choice = choose(problem, self.config, self.settings)
        return Launch(problem, choice, portable=self.settings.backend == "auto")


def _matched(entries: Entries, shape: Sequence[int]) -> Entries:
    """Gives an `out_sharding`'s entries to the dimensions of `shape` in order, passing over those of 1."""
    rest = iter(entries)
    return tuple(() if n == 1 else next(rest, ()) for n in shape)


def _foldable(axes: Axes, call: Callable[..., Any], separately: Any, views: Any, spread: Any = None) -> Any:
    """Calls `foldable`. A `*name` that stands for no dimension gets one of 1, for vmap to fold into."""
    empty = [name for name, extents in axes.starred(views).items() if not extents]
    fold = lambda *views: foldable(axes, call, separately, views, spread)
    return axes.expanded(views, but=empty).merging(fold, views) if empty else fold(*views)
