"""Triton kernels as the kernels of ops, through jax-triton, which is imported only when one is needed."""

import functools
import importlib
import os
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

from pallas_spec.descriptors.view import View
from pallas_spec.device import Device
from pallas_spec.op import Config, Kernel, Problem
from pallas_spec.triton_bridge.codegen import EntryPoint, Result

type Space = Mapping[str, Sequence[Any]]

GRID_LIMITS = (2**31 - 1, 65535, 65535)
LAUNCH_SPACE = {"num_warps": (2, 4, 8), "num_stages": (2, 3, 4)}
_CACHE_VARIABLE = "TRITON_CACHE_DIR"


def triton_call(
    kernel: Any,
    /,
    *args: Any,
    results: Any,
    grid: int | Sequence[int],
    device: Device,
    num_warps: int = 4,
    num_stages: int = 3,
    **kwargs: Any,
) -> Any:
    """Runs `kernel[grid](*args, **kwargs)`, and returns `results` with an array in place of each `Result`.

    Arrays, views, descriptors and Results arrive as `Tensor`s, with no copy. Python values arrive as
    constants, and arrays of shape () and run-time strides as scalars. Tuples, named or not, may hold any.
    """
    jax_triton = import_cleanly("jax_triton")
    import triton

    if not isinstance(kernel, triton.JITFunction):
        raise TypeError(
            f"The kernel must be a plain @triton.jit function, but got {kernel!r}. Under @triton.autotune or "
            f"@triton.heuristics, pass its `.fn`, and put the values to choose from in `space`."
        )
    grid = (grid,) if isinstance(grid, int) else tuple(grid)
    if len(grid) > len(GRID_LIMITS) or not all(0 < n <= most for n, most in zip(grid, GRID_LIMITS)):
        raise ValueError(
            f"A grid has up to three positive extents of at most {GRID_LIMITS}, but got {grid}. "
            f"Put the longest first, or merge them into one."
        )
    try:
        kernel.signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(
            f"{kernel.__name__} takes ({', '.join(kernel.arg_names)}), but got {len(args)} arguments and the "
            f"keywords {list(kwargs)}: {error}."
        ) from None
    written, tree = jax.tree.flatten(results)
    entry = EntryPoint(kernel, args, kwargs, written)
    arrays = jax_triton.triton_call(
        *entry.inputs,
        kernel=entry.function,
        name=kernel.__name__,
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in written],
        zeroed_outputs=tuple(i for i, x in enumerate(written) if x.zeroed),
        grid=grid,
        num_warps=num_warps,
        num_stages=num_stages,
        compute_capability=10 * device.capability[0] + device.capability[1],
    )
    return jax.tree.unflatten(tree, arrays)


def triton_kernel(
    kernel: Any,
    *,
    grid: Callable[..., int | Sequence[int]],
    arguments: Callable[..., Sequence[Any]] = lambda config, *views: views,
    space: Space | Callable[[Problem], Space] | None = None,
    zeroed: bool = False,
    **fields: Any,
) -> Kernel:
    """Wraps a `@triton.jit` function as a `Kernel`, whose results are shaped like the reference's.

    Args:
      kernel: Takes `arguments`, and then by name any of the op's options and of the config's fields.
      grid: `grid(config, *operands, *results)`, all of which are views or None.
      arguments: Called like `grid`. By default, each operand and each result arrives as a `Tensor`.
      space: The values of each config field in order, with the best guess in the middle. `num_warps` and
        `num_stages` are added unless they are there.
      zeroed: Whether the results start out as zeros, for a kernel that adds to them.
      **fields: Other fields of `Kernel`, such as `illegal` and `cost`.
    """

    def whole_space(problem: Problem) -> Space:
        given = space(problem) if callable(space) else space or {}
        return {**given, **{name: values for name, values in LAUNCH_SPACE.items() if name not in given}}

    def from_middle(problem: Problem, config: Config) -> float:
        distance = lambda name, values: abs(list(values).index(config[name]) - len(values) // 2)
        return 1e-12 * sum(distance(*field) for field in whole_space(problem).items())  # Only a rank.

    def run(problem: Problem, config: Config, *operands: View | None) -> Any:
        shapes = jax.eval_shape(problem.reference, *problem.operands)
        results = jax.tree.map(lambda x: Result(x.shape, x.dtype, zeroed), shapes)
        views = *operands, *(x.view for x in jax.tree.leaves(results))
        wanted = {*LAUNCH_SPACE, *getattr(kernel, "arg_names", ())}
        named = {name: x for name, x in {**problem.options, **config}.items() if name in wanted}
        launch = {"results": results, "grid": grid(config, *views), "device": problem.device}
        return triton_call(kernel, *arguments(config, *views), **launch, **named)

    return on_triton(**{"run": run, "space": whole_space, "cost": from_middle, **fields})


def on_triton(**fields: Any) -> Kernel:
    """Builds a `Kernel` whose `run` uses `triton_call`. Selection skips it where Triton is missing."""
    return Kernel(backend="triton", missing=missing, **fields)


@functools.cache
def missing() -> str | None:
    """Returns why Triton kernels cannot run here and what to install, or None if they can."""
    with ThreadPoolExecutor(1) as thread:  # Which is outside the caller's trace and mesh.
        error = thread.submit(_lower_a_kernel).exception()
    if error is None:
        return None
    absent = isinstance(error, ModuleNotFoundError) and error.name in ("jax_triton", "triton")
    detail = f"{type(error).__name__}: {str(error).strip().partition('\n')[0]}"
    fault = "is not installed" if absent else f"does not work with jax {jax.__version__} here ({detail})"
    return (
        f"jax-triton {fault}. Install it, with versions of jax and triton that match, by "
        f'`pip install ".[cuda,triton]"` in the checkout of pallas_spec'
    )


def _lower_a_kernel() -> None:
    """Lowers a trivial kernel. jax-triton uses private parts of jax and triton, so versions may clash.

    The trial runs none of our own code, whose faults must not pass for a bad installation.
    """
    jax_triton = import_cleanly("jax_triton")
    import triton
    import triton.language as tl

    def copy(x, out):  # type: ignore[no-untyped-def]
        tl.store(out, tl.load(x))

    x = jax.ShapeDtypeStruct((1,), jnp.float32)
    call = functools.partial(
        jax_triton.triton_call, kernel=triton.jit(copy), out_shape=x, grid=1, compute_capability=80
    )
    jax.jit(call).trace(x).lower(lowering_platforms=("cuda",))


def import_cleanly(module: str) -> Any:
    """Imports a module and restores TRITON_CACHE_DIR. jax-triton empties it, which breaks `torch.compile`."""
    before = os.environ.get(_CACHE_VARIABLE)
    try:
        return importlib.import_module(module)
    finally:
        os.environ.pop(_CACHE_VARIABLE, None)
        if before is not None:
            os.environ[_CACHE_VARIABLE] = before


def lazy(path: str) -> Callable[..., Any]:
    """Returns a function that imports "module:name" when it is first called, as that module needs Triton."""
    return lambda *args, **kwargs: pkgutil.resolve_name(path)(*args, **kwargs)
