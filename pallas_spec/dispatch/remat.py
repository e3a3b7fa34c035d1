"""Lets the policies of `jax.checkpoint` decide on a kernel's result as on the JAX product that it replaces.

A policy sees one primitive at a time, and nothing inside a kernel. So the result passes through an identity,
for which the policy is asked about that product instead. Another identity offers a cheaper way to recompute.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive, primitives
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from pallas_spec import settings
from pallas_spec.dispatch.call import Op


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ProductOp(Op):
    """An op that replaces the one product in `like(*operands)`, a function of its first `inputs` operands.

    Its `forward` passes whatever the kernel returns through `saveable`.
    """

    like: Callable[..., jax.Array]
    inputs: int = 2

    def saveable(self, operands: Sequence[Any], results: Any) -> Any:
        return saved_like(self.like, operands[: self.inputs], results)

    def _call(self, operands: Sequence[Any], static: Any) -> Any:
        # Where no operand has a gradient, `forward` never runs. The xla backend shows its own products.
        results = super()._call(operands, static)
        hidden = self.backward is not None and settings.current().backend != "xla"
        return self.saveable(operands, results) if hidden else results


def saved_like(product: Callable[..., jax.Array], operands: Sequence[Any], results: Any) -> Any:
    """Returns `results`, which a policy now saves, offloads or recomputes as it would that product."""
    types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
    return jax.tree.map(lambda x: _saved_like_p.bind(x, product=product, operands=types), results)


def _split(policy: Callable[..., Any], unknown: Sequence[bool], staged: Sequence[bool], eqn: JaxprEqn) -> Any:
    """Splits the identity between the forward and the backward pass."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        traced = jax.make_jaxpr(eqn.params["product"])(*eqn.params["operands"])
    (dot,) = (x for x in traced.eqns if "dot_general" in x.primitive.name)
    verdict = policy(dot.primitive, *(x.aval for x in dot.invars), **dot.params)
    # JAX's rule for a jit carries out the verdict, of whichever kind it is.
    call = _jit_in_place_of(eqn, _decided_p.bind, eqn.invars)
    split = pe.partial_eval_jaxpr_custom_rules[primitives.jit_p]
    return split(lambda *_, **__: verdict, unknown, staged, call)


def recomputed_from(call: Callable[..., jax.Array], value: jax.Array, source: jax.Array, *rest: Any) -> Any:
    """Returns `value`. Where a policy saves `source` but not `value`, `call(source, *rest)` recomputes it."""
    leaves, tree = jax.tree.flatten((source, *rest))
    flat = settings.current().restored()(lambda *xs: call(*jax.tree.unflatten(tree, xs)))
    return _recomputed_p.bind(value, *leaves, call=flat)


def _split_recomputed(_: Any, unknown: Sequence[bool], staged: Sequence[bool], eqn: JaxprEqn) -> Any:
    """Returns the forward and the backward equation, the result's two flags, and what more is saved."""
    needed = [x for x, is_staged in zip(eqn.invars, staged) if not is_staged]
    if any(unknown):
        return None, eqn, [True], [True], needed
    if not staged[0]:
        return eqn, None, [False], [False], []
    if all(staged[1:2]):
        return eqn, eqn.replace(invars=eqn.invars[:1]), [False], [True], []
    return eqn, _jit_in_place_of(eqn, eqn.params["call"], eqn.invars[1:]), [False], [True], needed


def _jit_in_place_of(eqn: JaxprEqn, fn: Callable[..., Any], invars: list[Any]) -> JaxprEqn:
    with eqn.ctx.manager:
        (call,) = jax.make_jaxpr(jax.jit(fn))(*(x.aval for x in invars)).eqns
    return call.replace(invars=invars, outvars=eqn.outvars, source_info=eqn.source_info)


def _identity(name: str) -> Primitive:
    """Makes a primitive that returns its first operand."""
    primitive = Primitive(name)
    primitive.def_impl(lambda x, *_, **__: x)
    primitive.def_abstract_eval(lambda x, *_, **__: x)
    mlir.register_lowering(primitive, lambda _, x, *__, **___: [x])
    ad.primitive_jvps[primitive] = lambda xs, tangents, **params: (primitive.bind(*xs, **params), tangents[0])
    # Under vmap the product may gain a batch dimension. `forward` runs later, on the folded operands.
    batching.primitive_batchers[primitive] = lambda xs, dims, **_: (xs[0], dims[0])
    return primitive


_saved_like_p, _decided_p = _identity("saved_like"), _identity("saved_or_recomputed")
_recomputed_p = _identity("recomputed_from")
pe.partial_eval_jaxpr_custom_rules[_saved_like_p] = _split
pe.partial_eval_jaxpr_custom_rules[_recomputed_p] = _split_recomputed
