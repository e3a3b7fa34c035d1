"""The records of the mixture of experts and of its gradients, which are made of the ops in `products`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType

from pallas_spec import Composite, Context, Kernel, Op, Problem, View, settings
from pallas_spec.dispatch.either import chosen, may_hide_mesh
from pallas_spec.dispatch.sharding import is_split, mesh_with
from pallas_spec.kernels.experts.across import gradients_across, result_across
from pallas_spec.kernels.experts.mixture import Mixture, Operands, as_op, in_plain_jax
from pallas_spec.kernels.experts.products import ExpertsOp, with_samples
from pallas_spec.kernels.gemm.ops import uneven_sizes

RESIDUAL_NAMES = ("moe_products",)


def _mixture(run: Callable[..., Any], operands: Sequence[Any], options: Any) -> Mixture:
    return Mixture(run, Operands(*operands), options["activation"], options["precision"], options["share"])


def _result(run: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    return _mixture(run, operands, options).result(options["saves"])


def _gradients(run: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    *mixed, dy, gate, up = operands
    saved = (gate, up) if options["saves"] else ()
    return _mixture(run, mixed, options).gradients(dy, saved, Operands(*options["wanted"]))


def _by_devices(one: Callable[..., Any], several: Callable[..., Any], *operands: Any) -> Any:
    """Calls `several` in a program that XLA splits over devices, which only its lowering may show."""
    leaves, tree = jax.tree.flatten(operands)
    if not may_hide_mesh(leaves):
        return one(*operands)
    flat = lambda form: settings.current().restored()(lambda *xs: form(*jax.tree.unflatten(tree, xs)))
    return chosen(flat(one), flat(several), *leaves)


def _forward(context: Context, *views: Any) -> tuple[Array, Any]:
    """Saves gate and up, unless the backward's rows might not be these.

    The order of the rows depends on the shard, and on Auto axes XLA chooses the backward's shards anew.
    """
    x, w_gate, _, _, experts, *_ = operands = Operands(*views)
    split = is_split(views) or mesh_with(AxisType.Auto, views)
    if split or any(y is not None and y.size == 0 for y in views):
        return checkpoint_name(context.launch(*views), *RESIDUAL_NAMES), (operands, None, None)

    def unsaved(*views: View | None) -> tuple[Array, ...]:
        unread = jnp.full((experts.size, w_gate.shape[2]), jnp.nan, x.dtype)
        return context.launch(*views), unread, unread

    results = _by_devices(functools.partial(context.launch, saves=True), unsaved, *views)
    result, gate, up = checkpoint_name(results, *RESIDUAL_NAMES)
    return result, (operands, gate, up)


def _backward(context: Context, saved: Any, dy: Array) -> Sequence[Array | None]:
    def gradients(saves: bool, operands: Operands, dy: Array, *products: Array | None) -> Any:
        options = {**context.options, "saves": saves, "wanted": tuple(context.wanted)}
        return GRADIENTS(*operands, dy, *(products if saves else (None, None)), **options)

    operands, gate, up = saved
    from_saved, again = (functools.partial(gradients, saves) for saves in (True, False))
    return again(operands, dy) if gate is None else _by_devices(from_saved, again, operands, dy, gate, up)


def typical_experts(rng: np.random.Generator, shape: Sequence[int], count: int) -> np.ndarray:
    """Draws [tokens, k] of `count` experts, distinct for each token and as uneven as `uneven_sizes`."""
    popularity = np.log(uneven_sizes(rng, 2**20, count) + 1.0)
    order = np.argsort(-popularity - rng.gumbel(size=(shape[0], count)), axis=1)
    return order[:, np.arange(shape[1]) % count].astype(np.int32)


def _sample(problem: Problem, views: Sequence[View | None], rng: np.random.Generator) -> Sequence[View]:
    x = problem.operands
    return with_samples(problem, views, experts=typical_experts(rng, x.experts.shape, x.w_gate.shape[0]))


_DIMS = Operands(
    x="**tokens _width",
    experts="**tokens _k",
    weights="**tokens _k",
    w_gate="@experts _width hidden",
    w_up="@experts _width hidden",
    w_down="@experts hidden _out",
    b_gate="@experts hidden",
    b_up="@experts hidden",
    b_down="@experts _out",
)
_OPERANDS = ", ".join(f"{name}: {dims}" for name, dims in _DIMS._asdict().items())


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _MixtureOp(ExpertsOp):
    """It is no single product to `describe`. `on_ops(*operands, **options)` computes it from ops."""

    on_ops: Callable[..., Any]
    describe: Any = None

    def twin_kernels(self, *_: Kernel) -> Sequence[Kernel]:
        """The products inside take the quantized matrices as they are."""
        return (_composite(self.on_packed(self.on_ops)),)


def _composite(compute: Callable[..., Any]) -> Composite:
    run = lambda problem, config, *views: compute(*views, **problem.options)
    return Composite(name="grouped", run=run, poisons=True)


def _mixture_op(name: str, compute: Callable[..., Any], axes: Callable[[bool], str], **fields: Any) -> Op:
    def named(saves: bool, **_: Any) -> str:
        """Saved products are in the order of one device's rows, so a call with them is never split."""
        whole = axes(saves).replace("**", "**_").replace("@", "_").replace("hidden", "_hidden")
        return whole if saves else axes(saves)

    on_ops = functools.partial(compute, as_op)
    return _MixtureOp(
        name=name,
        axes=named,
        reference=functools.partial(compute, in_plain_jax),
        lazy_reference=True,
        kernels=(_composite(on_ops),),
        on_ops=on_ops,
        factors=4,
        sample=_sample,
        **fields,
    )


MOE = _mixture_op(
    "moe",
    _result,
    lambda saves: f"{_OPERANDS} -> **tokens _out" + ", _rows hidden" * 2 * saves,
    forward=_forward,
    backward=_backward,
    across=result_across,
)
GRADIENTS = _mixture_op(
    "moe_backward",
    _gradients,
    lambda _: f"{_OPERANDS}, dy: **tokens _out, gate: _rows hidden, up: _rows hidden -> {', '.join(_DIMS)}",
    across=gradients_across,
)
