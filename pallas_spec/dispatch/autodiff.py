"""First-order reverse-mode gradients for ops, taken through views to their bases."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pallas_spec.cache_key import Static
from pallas_spec.descriptors.view import View, map_present, materialize
from pallas_spec.dispatch.sharding import sharded_like, vary, varying_axes
from pallas_spec.op import Context, OpDefinition
from pallas_spec.settings import Settings


def _refuse(*_: object, op: str) -> NoReturn:
    raise TypeError(
        f"{op} has first-order reverse-mode gradients only. For jvp, jacfwd or higher orders, "
        f'call it under `with ps.backend("xla"):`.'
    )


# Applied to tangents. Reverse mode transposes it away, so only forward mode ever evaluates it.
_reverse_only_p = Primitive("reverse_mode_only")
_reverse_only_p.def_impl(_refuse)
_reverse_only_p.def_abstract_eval(lambda x, op: x)
ad.deflinear2(_reverse_only_p, lambda cotangent, _, op: [cotangent])
batching.defvectorized(_reverse_only_p)
mlir.register_lowering(_reverse_only_p, _refuse)


def _reverse_only(op: OpDefinition, x: jax.Array) -> jax.Array:
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda xs, ts: (xs[0], _reverse_only_p.bind(ts[0], op=op.name)))
    return identity(x)


def _raise(*_: object, message: str) -> NoReturn:
    raise TypeError(message)


# A tangent that does not exist. It raises only if it is evaluated, or gets a cotangent.
_no_tangent_p = Primitive("no_tangent")
_no_tangent_p.def_impl(_raise)
_no_tangent_p.def_abstract_eval(lambda x, message: x)
ad.deflinear2(_no_tangent_p, _raise)
batching.defvectorized(_no_tangent_p)
mlir.register_lowering(_no_tangent_p, _raise)


def refusing_gradient(x: jax.Array, beside: jax.Array, message: str) -> jax.Array:
    """Returns `x`, whose derivative raises `message`. The scalar `beside` has the same inputs."""

    def jvp(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        return guarded(*primals), jnp.ones_like(primals[0]) * _no_tangent_p.bind(tangents[1], message=message)

    guarded = jax.custom_jvp(lambda x, _: x)
    guarded.defjvp(jvp)
    return guarded(x, beside)


def without_gradient(op: OpDefinition, launch: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `launch`, so that differentiating a kernel's body raises a clear error."""

    def refuse(*_: object) -> NoReturn:
        if op.backward is not None:
            _refuse(op=op.name)
        raise TypeError(
            f"{op.name} has no `backward`, so it cannot be differentiated. If it is your op, give it one. "
            f'Under `with ps.backend("xla"):`, JAX differentiates the references, to any order.'
        )

    guarded = jax.custom_jvp(launch)
    guarded.defjvp(refuse)
    return guarded


def with_gradient(
    op: OpDefinition,
    launch: Callable[..., Any],
    operands: Sequence[View | None],
    options: Mapping[str, Any],
    settings: Settings,
) -> Any:
    """Calls `launch(*operands, **options)` with the op's own `forward` and `backward` as its gradient."""
    if (backward := op.backward) is None:
        return launch(*operands, **options)
    leaves, tree = jax.tree.flatten(tuple(operands))
    counts = [len(jax.tree.leaves(x)) for x in operands]  # A view's first leaf is its base.
    bases = [sum(counts[:i]) if count else None for i, count in enumerate(counts)]
    dtypes = map_present(lambda x: x.dtype, operands)
    count, axes = len(leaves), varying_axes(leaves)
    shared = [tuple(sorted(axes - varying_axes(x), key=str)) for x in operands]  # Devices with the same one.

    def context(wanted: tuple[bool, ...]) -> Context:
        relaunch = functools.partial(launch, **options)
        return Context(options, op.axes_for(options).named(wanted), relaunch)

    @settings.restored()
    def fwd(*primals: CustomVJPPrimal) -> tuple[Any, Any]:
        views = jax.tree.unflatten(tree, [primal.value for primal in primals])
        wanted = tuple(
            i is not None and primals[i].perturbed and jnp.issubdtype(x.dtype, jnp.inexact)
            for i, x in zip(bases, views)
        )
        result, residuals = op.forward(context(wanted), *vary(views, axes))
        pullbacks = [_to_base(x) if is_wanted else None for x, is_wanted in zip(views, wanted)]
        return result, (Static(wanted), residuals, pullbacks)

    @settings.restored()
    def bwd(saved: Any, cotangent: Any) -> tuple[Any, ...]:
        wanted, residuals, pullbacks = saved
        unused = jax.tree.map(lambda x: isinstance(x, SymbolicZero), cotangent)
        known = dataclasses.replace(context(wanted.value), unused=unused)
        gradients = backward(known, residuals, jax.tree.map(_instantiate, cotangent))
        out = [None] * count
        for i, dtype, over, pullback, gradient in zip(
            bases, dtypes, shared, pullbacks, gradients, strict=True
        ):
            if i is not None and pullback is not None and gradient is not None:
                term = vary(materialize(gradient).astype(dtype), axes)
                out[i] = pullback(lax.psum(term, over) if over else term)
        return tuple(out)

    call = jax.custom_vjp(lambda *leaves: launch(*jax.tree.unflatten(tree, leaves), **options))
    call.defvjp(fwd, bwd, symbolic_zeros=True)
    return call(*(_reverse_only(op, x) if i in bases else x for i, x in enumerate(leaves)))


def _to_base(x: View) -> Callable[[jax.Array], jax.Array]:
    """Returns the function from a view's gradient, however it is sharded, to that of its base."""
    whole, pullback = jax.vjp(lambda base: dataclasses.replace(x, base=base).materialize(), x.base)
    like = jax.ShapeDtypeStruct(whole.shape, whole.dtype, sharding=jax.typeof(whole).sharding)
    return jax.tree_util.Partial(lambda pullback, term: pullback(sharded_like(term, like))[0], pullback)


def _instantiate(cotangent: jax.Array | SymbolicZero) -> jax.Array:
    return ad.zeros_like_aval(cotangent.aval) if isinstance(cotangent, SymbolicZero) else cotangent
