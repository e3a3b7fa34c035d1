"""The public function: traces its argument, and runs the plan for it."""

import collections
import functools
import site
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util

from pallas_spec.dispatch.cpython import without_collections
from pallas_spec.kernels.rewrite.evaluate import evaluate
from pallas_spec.kernels.rewrite.graph import Node
from pallas_spec.kernels.rewrite.plan import Plan
from pallas_spec.sites import Site, with_sites
from pallas_spec.tracing import substituted


def accelerate[**P, R](fn: Callable[P, R]) -> Callable[P, R]:
    """Returns `fn` with its attention, norms, gated MLPs, losses and embeddings on the kernels.

    It goes inside `grad` and `jit`, as in `jax.jit(jax.grad(accelerate(loss)))`. `ps.explain` lists each
    site, and says why it was replaced or not.

    Args:
      fn: A function that `jax.jit` could trace, or an NNX module. It may change the variables of the NNX
        modules among its arguments.
    """
    if not callable(fn):
        raise TypeError(f"accelerate takes a function, but got {type(fn).__name__}. Write accelerate(fn)(x).")

    @functools.wraps(fn, updated=())
    def accelerated(*args: P.args, **kwargs: P.kwargs) -> R:
        nnx = sys.modules.get("flax.nnx")  # Without it, no argument is one of its modules.
        if nnx is None:
            return _run(lambda: fn(*args, **kwargs))
        from pallas_spec.kernels.rewrite.nnx_state import with_state

        return with_state(_run, fn, args, kwargs)

    return accelerated


def _run[R](thunk: Callable[[], R]) -> R:
    """The arguments stay in the closure, so that Python values and known arrays stay what they are."""
    returned: Any = None

    def arrays() -> list[Any]:
        nonlocal returned
        leaves, tree = jax.tree.flatten(thunk())
        places = [i for i, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)]
        returned = tree, substituted(leaves, places, [None] * len(places)), places
        return [leaves[i] for i in places]

    results = _rewritten(jax.make_jaxpr(arrays)())
    tree, leaves, places = returned
    return jax.tree.unflatten(tree, substituted(leaves, places, results))


@without_collections
def _rewritten(jaxpr: Any) -> list[Any]:
    plan = Plan(jaxpr)
    uses = collections.Counter(plan.graph.outputs)  # Equal results are one node, but may each be donated.
    outputs = zip(plan.graph.outputs, evaluate(plan, None))
    results = [jnp.array(x) if uses[node] > 1 else jnp.asarray(x) for node, x in outputs]
    counts: collections.Counter[Site] = collections.Counter()
    for match, refusal, count in plan.sites():
        reason, edit = refusal or (", ".join(match.details), "")
        counts[Site(match.kind, _source_line(match.inside[0]), refusal is None, reason, edit)] += count
    sites = [x._replace(count=count) for x, count in counts.items()]
    return [with_sites(results[0], sites), *results[1:]] if results and sites else results


def _source_line(node: Node) -> str:
    """Returns the innermost line outside the installed packages, which is where a user can edit."""
    traceback = node.source.traceback
    for code, offset in zip(*traceback.raw_frames()) if traceback else ():
        if _is_users(code.co_filename):
            return f"{code.co_filename}:{traceback.code_addr2line(code, offset)}"
    return source_info_util.summarize(node.source)


@functools.cache
def _is_users(file: str) -> bool:
    installed = *site.getsitepackages(), site.getusersitepackages(), sys.base_prefix + "/lib"
    folders = *installed, str(Path(__file__).parent)
    return not any(Path(file).is_relative_to(folder) for folder in folders)
