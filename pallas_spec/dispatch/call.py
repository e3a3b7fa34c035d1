"""`Op`, and the wrappers that each call of one passes through. From the outermost to the innermost:

1. `_dispatch`: an inlined jit, so that each distinct call is traced once. It checks the operands' ranks.
2. `sharding.per_shard`: a shard_map over the explicit mesh axes, if there are any.
3. `_merged`: merges the dimensions under each `*name` into one.
4. `batching.foldable`: the vmap rule outside the gradient, for grad(vmap(f)).
5. `autodiff.with_gradient`: a custom_vjp with the op's `forward` and `backward`.
6. `autodiff.without_gradient`: refuses any other derivative.
7. `batching.foldable`: the vmap rule inside the gradient, for vmap(grad(f)).
8. `sharding.per_shard` for explicit axes that are still split, or `sharding.partitioned` for Auto axes.
9. `Launch`: a named jit around the kernel that `selection.choose` picks, or around the reference.

The xla backend skips 4 to 8, and an op with no `backward` skips 4 and 5.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType

from pallas_spec import settings
from pallas_spec.cache_key import Static
from pallas_spec.descriptors.view import Operand, View, map_present, materialize, view
from pallas_spec.device import DEVICES
from pallas_spec.dispatch import sharding
from pallas_spec.dispatch.autodiff import with_gradient, without_gradient
from pallas_spec.dispatch.batching import foldable
from pallas_spec.dispatch.entry import require_no_wraparound
from pallas_spec.dispatch.launch import SHARDS, Launch, Shards
from pallas_spec.dispatch.selection import Choice, choose
from pallas_spec.dispatch.sharding import ShardedCall, vary, varying_axes
from pallas_spec.notes import named_jit, reshaped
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
        require_no_wraparound(self.name, enumerate(operands))
        with settings.standard_promotion():
            return _dispatch(self, Static((options, config)), *operands)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _dispatch(
    op: OpDefinition, static: Static[tuple[Mapping[str, Any], Explicit]], *operands: Operand | None
) -> Any:
    options, config = static.value
    views = map_present(view, operands)
    op.axes_for(options).check(op.name, views)
    local = functools.partial(_merged, op, _Wrappers(op, config, settings.current()).differentiable)
    mesh = sharding.mesh_with(AxisType.Explicit, views)
    if mesh is None or mesh.manual_axes:  # JAX cannot differentiate one shard_map inside another.
        return local(*views, **options)
    return sharding.per_shard(_sharded_call(op, local, views, options), views)


def _sharded_call(
    op: OpDefinition, run: Callable[..., Any], views: Sequence[View | None], options: Mapping[str, Any]
) -> ShardedCall:
    whole = map_present(lambda x: view(jax.ShapeDtypeStruct(x.shape, x.dtype)), views)
    reference = lambda *views, **options: op.reference(*map(materialize, views), **options)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        results = jax.eval_shape(functools.partial(_merged, op, reference, **options), *whole)
    return ShardedCall(op, run, options, results)


def _merged(op: OpDefinition, call: Callable[..., Any], /, *operands: Operand | None, **options: Any) -> Any:
    """Runs `call` with the dimensions under each `*name` merged into one, and splits them in the result."""
    views, axes = map_present(view, operands), op.axes_for(options)
    starred = axes.starred(views)

    def merge(x: View, names: Sequence[str]) -> View:
        extents = iter(x.shape)
        return reshaped(x, [math.prod(next(extents) for _ in starred.get(name, [1])) for name in names])

    def restore(x: jax.Array, names: Sequence[str]) -> jax.Array:
        return jnp.reshape(x, [n for name, size in zip(names, x.shape) for n in starred.get(name, [size])])

    result = call(*map_present(merge, views, axes.inputs), **options)
    return axes.map_outputs(restore, result) if starred else result


@dataclasses.dataclass(frozen=True)
class _Wrappers:
    """Wrappers 4 to 9 of one call."""

    op: OpDefinition
    config: Explicit
    settings: Settings

    def differentiable(self, /, *views: View | None, **options: Any) -> Any:
        views = vary(views, varying_axes(views))
        if self.settings.backend == "xla":
            return self.plan(views, options)(*views)
        call = lambda *views: with_gradient(self.op, self.primal, views, options, self.settings)
        if self.op.backward is None:
            return call(*views)
        separately = lambda one, stacks: jax.vmap(lambda slices: call(*one(slices)))(stacks)
        return foldable(self.op.axes_for(options), self.settings.restored()(call), separately, views)

    def primal(self, /, *operands: Operand | None, **options: Any) -> Any:
        def call(*views: View | None) -> Any:
            return foldable(self.op.axes_for(options), whole, separately, views)

        @self.settings.restored()
        def whole(*views: View | None) -> Any:
            return self.launch(views, options)

        @self.settings.restored()
        def separately(one: Callable[..., Any], stacks: Sequence[Any]) -> Any:
            example = one([jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in stacks])
            launch = self.plan(example, options)
            if not len(stacks[0]):
                launch = Launch(launch.problem, Choice(None, "an operand is empty"))
            elif launch.choice.kernel is not None:
                small = sum(x.nbytes for x in example if x is not None) < LOOP_BYTES
                prefer_xla = small or sharding.mesh_with(AxisType.Auto, stacks)
                if self.settings.backend != "auto" or not prefer_xla:
                    return lax.map(lambda slices: call(*one(slices)), stacks)
                launch = Launch(launch.problem, Choice(None, "vmap would launch a kernel for each example"))
            return jax.vmap(lambda slices: launch(*one(slices)))(stacks)

        return without_gradient(self.op, call)(*map_present(view, operands))

    def launch(self, views: Sequence[View | None], options: Mapping[str, Any]) -> Any:
        launches = Shards()

        @self.settings.restored()
        def on_shard(*shards: Operand | None, **options: Any) -> Any:
            views = vary(map_present(view, shards), varying_axes(shards))
            launch = self.plan(views, options)
            launches[launch] = None
            return launch(*views)

        if sharding.is_split(views):  # Over explicit axes that vmap or a caller's shard_map has left.
            return sharding.per_shard(_sharded_call(self.op, on_shard, views, options), views)
        whole, mesh = self.plan(views, options), sharding.mesh_with(AxisType.Auto, views)
        # References run on shards too: XLA's own partitioner gathers whatever one of them flattens.
        sized = all(x is None or (isinstance(x.size, int) and x.size) for x in views)
        if mesh is None or (whole.choice.kernel is None and (mesh.manual_axes or not sized)):
            return whole(*views)
        if mesh.manual_axes and self.settings.backend == "auto":
            reason = "under a shard_map over only some Auto axes, XLA would gather a kernel's operands"
            return Launch(whole.problem, Choice(None, reason))(*views)
        call = _sharded_call(self.op, on_shard, views, options)
        launches = SHARDS.setdefault(whole.problem, launches)
        return named_jit(whole.name, lambda *views: sharding.partitioned(call, views))(*views)

    def plan(self, views: Sequence[View | None], options: Mapping[str, Any]) -> Launch:
        problem = Problem.of(self.op, views, options, self.settings.device or DEVICES["h100"])
        choice = choose(problem, self.config, self.settings)
        return Launch(problem, choice, portable=self.settings.backend == "auto")
