"""Leaves the choice between a kernel and the reference until the platform is known.

`lax.platform_dependent` would keep the kernel in an export for several platforms, which Pallas cannot lower.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir


def on_cuda_alone(kernel: Callable[..., Any], reference: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Runs `kernel(*operands)` in a program for CUDA only, and `reference(*operands)` in any other."""
    trace = lambda fn: jax.make_jaxpr(jax.jit(fn), return_shape=True)(*operands)
    (fast, got), (plain, wanted) = trace(kernel), trace(reference)
    types = lambda results: jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", results)
    if types(got) != types(wanted):
        raise TypeError(f"A kernel returns what its reference does, {types(wanted)}, but got {types(got)}.")
    results = _choose_p.bind(*jax.tree.leaves(operands), kernel=fast, reference=plain)
    return jax.tree.unflatten(jax.tree.structure(wanted), results)


def _lower(context: Any, *args: Any, kernel: core.ClosedJaxpr, reference: core.ClosedJaxpr) -> Any:
    platforms = tuple(context.platforms or context.module_context.platforms)
    return mlir.lower_fun(core.jaxpr_as_fun(kernel if platforms == ("cuda",) else reference))(context, *args)


def _run(*args: Any, **params: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(lambda *args: _choose_p.bind(*args, **params))(*args)


_choose_p = core.Primitive("kernel_on_cuda")
_choose_p.multiple_results = True
_choose_p.def_impl(_run)
_choose_p.def_effectful_abstract_eval(
    lambda *_, kernel, reference: (reference.out_avals, kernel.effects | reference.effects)
)
mlir.register_lowering(_choose_p, _lower)
