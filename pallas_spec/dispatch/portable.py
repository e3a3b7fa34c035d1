"""Leaves the choice between a kernel and the reference until the platform is known.

`lax.platform_dependent` would keep the kernel in an export for several platforms, which Pallas cannot lower.
It would also trace the reference of every call, which a program for CUDA never needs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from pallas_spec import settings
from pallas_spec.dispatch.cpython import with_stack_room, without_collections
from pallas_spec.tracing import run_under_jit


def on_cuda_alone(
    kernel: Callable[..., Any], reference: Callable[..., Any], operands: Sequence[Any], *, lazy: bool
) -> Any:
    """Runs `kernel(*operands)` in a program for CUDA only, and `reference(*operands)` in any other.

    If `lazy`, the reference is traced, and its types checked, only when another platform needs it.
    """
    trace = lambda fn, operands: jax.make_jaxpr(jax.jit(fn), return_shape=True)(*operands)
    fast, got = trace(kernel, operands)
    types = jax.tree.map(jax.typeof, tuple(operands))  # The reference may outlive the operands' tracers.
    current, x64, mesh = settings.current(), jax.config.jax_enable_x64, jax.sharding.get_abstract_mesh()

    @functools.cache
    def plain() -> core.ClosedJaxpr:
        with current.restored(), jax.enable_x64(x64), jax.sharding.use_abstract_mesh(mesh):
            jaxpr, wanted = trace(reference, types)
        text = lambda results: jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", results)
        if text(got) != text(wanted):
            raise TypeError(f"A kernel returns what its reference does, {text(wanted)}, but got {text(got)}.")
        return jaxpr

    typed = fast if lazy else plain()
    results = _choose_p.bind(
        *jax.tree.leaves(operands),
        kernel=fast,
        reference=plain,
        results=tuple(typed.out_avals),
        side_effects=frozenset(fast.effects | typed.effects),
    )
    return jax.tree.unflatten(jax.tree.structure(got), results)


@with_stack_room
@without_collections
def _lower(context: Any, *args: Any, kernel: core.ClosedJaxpr, reference: Callable[[], Any], **_: Any) -> Any:
    platforms = tuple(context.platforms or context.module_context.platforms)
    jaxpr = kernel if platforms == ("cuda",) else reference()
    return mlir.lower_fun(core.jaxpr_as_fun(jaxpr))(context, *args)


_choose_p = core.Primitive("kernel_on_cuda")
_choose_p.multiple_results = True
run_under_jit(_choose_p)
_choose_p.def_effectful_abstract_eval(lambda *_, results, side_effects, **__: (results, side_effects))
mlir.register_lowering(_choose_p, _lower)
