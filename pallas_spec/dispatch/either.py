"""Two forms of one function: for one device, and for a program that XLA splits over several.

`in_shardings=` leaves no trace in the operands' types, so the choice waits until the program is lowered.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import partial_eval as pe

from pallas_spec import settings
from pallas_spec.descriptors.view import View, materialize, view
from pallas_spec.dispatch.autodiff import with_gradient
from pallas_spec.dispatch.deferred import deferred, mapping
from pallas_spec.dispatch.sharding import mesh_of
from pallas_spec.op import Context, OpDefinition
from pallas_spec.tracing import substituted

type Form = Callable[..., Any]


def may_hide_mesh(operands: Sequence[Any]) -> bool:
    """Whether these are traced with no mesh in sight, and may yet be split."""
    return any(isinstance(x, jax.core.Tracer) for x in operands) and mesh_of(operands) is None


def either(name: str, one: Form, several: Form, *arrays: Array) -> Any:
    """Returns `one(*arrays)`, or on several devices `several(*arrays)`. The gradient is that form's too.

    The gradient runs nothing twice only if it needs just the arrays, as that of a product does.
    """
    current = settings.current()

    def differentiable(one: Form, several: Form, *arrays: Array) -> Any:
        def backward(context: Context, saved: Sequence[View], cotangent: Array) -> Sequence[Any]:
            places = [i for i, is_wanted in enumerate(context.wanted) if is_wanted]
            pullbacks = (functools.partial(_pullback, form, places) for form in (one, several))
            gradients = chosen(*pullbacks, cotangent, *map(materialize, saved))
            return substituted([None] * len(saved), places, gradients)

        axes = ", ".join(f"*x{i}" for i in range(len(arrays))) + " -> *y"
        op = OpDefinition(name=name, reference=several, axes=axes, backward=backward)
        launch = lambda *views: chosen(one, several, *map(materialize, views))
        call = lambda *arrays: with_gradient(op, launch, list(map(view, arrays)), {}, current)
        return deferred(call, arrays, mapping(differentiable, one, several))

    return differentiable(_traced(one, arrays), _traced(several, arrays), *arrays)


def _traced(form: Form, arrays: Sequence[Array]) -> Form:
    """Traces `form` now, under the caller's settings, which are gone when it is lowered or differentiated."""
    run = core.jaxpr_as_fun(jax.make_jaxpr(form)(*arrays))
    return lambda *arrays: run(*arrays)[0]


def chosen(one: Form, several: Form, *arrays: Any) -> Any:
    """Is `either` with no gradient of its own."""
    on_devices = lambda _, *arrays: several(*arrays)
    return deferred(one, arrays, mapping(chosen, one, several), lambda *_: on_devices)


def _pullback(form: Form, places: Sequence[int], *operands: Array) -> list[Array]:
    """Takes the cotangent and the arrays, and returns the gradients of those at `places`."""

    def gradients(cotangent: Array, *arrays: Array) -> Any:
        of_wanted = lambda *wanted: form(*substituted(arrays, places, wanted))
        return jax.vjp(of_wanted, *(arrays[i] for i in places))[1](cotangent)

    traced = jax.make_jaxpr(gradients)(*operands)
    pruned, _ = pe.dce_jaxpr(traced.jaxpr, [True] * len(places), instantiate=True)  # Drops the forward call.
    return jax.core.eval_jaxpr(pruned, traced.consts, *operands)
