"""A Pallas Mosaic GPU kernel as an op, with views, tuning, sharding, vmap and `explain`.

python examples/own_pallas_kernel.py
pallas-tune --target=examples/own_pallas_kernel.py:workloads
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_spec as ps
from pallas_spec.dtypes import wide
from pallas_spec.workload import normal

COLUMNS = 128


def lerp_reference(start: jax.Array, end: jax.Array, *, weight: float) -> jax.Array:
    origin = start.astype(wide(start.dtype))
    return (origin + weight * (end.astype(origin.dtype) - origin)).astype(start.dtype)


def describe(x: ps.View, config: ps.Config) -> ps.TensorDesc:
    """What lies past the view's end is computed, but never stored."""
    return ps.TensorDesc(x, (config.rows, COLUMNS), access="tma", masked=(0, 1))


def run(problem: ps.Problem, config: ps.Config, *given: ps.View) -> jax.Array:
    """Each thread block streams one band of rows through shared memory."""
    views = [
        ps.copied(x, "its rows are not contiguous") if describe(x, config).transposed else x for x in given
    ]
    descs = [describe(x, config).addressable() for x in views]
    bands, steps = descs[0].grid

    def step(_: Any, start: Any, end: Any, out: Any) -> None:
        out[...] = lerp_reference(start[...], end[...], **problem.options)

    def body(start: ps.TensorDesc, end: ps.TensorDesc, out: Any) -> None:
        band = lax.axis_index("band")
        index = lambda j: (band, j)
        plgpu.emit_pipeline(
            step,
            grid=(steps,),
            in_specs=[start.block_spec(index), end.block_spec(index)],
            out_specs=[plgpu.BlockSpec((config.rows, COLUMNS), index)],
            max_concurrent_steps=config.stages,
        )(start.ref, end.ref, out)

    out_type = jax.ShapeDtypeStruct(views[0].shape, views[0].dtype)
    return plgpu.kernel(body, out_type=out_type, grid=(bands,), grid_names=("band",))(*descs)


def unsupported(problem: ps.Problem) -> str | None:
    start = problem.operands[0]
    return (
        "the result's rows are no multiple of 16 bytes"
        if start.shape[1] * start.dtype.itemsize % 16
        else None
    )


def illegal(problem: ps.Problem, config: ps.Config) -> str | None:
    needed = 3 * config.stages * max(describe(x, config).block_bytes for x in problem.operands)
    return f"it needs {needed} bytes of shared memory" if needed >= problem.device.smem_bytes else None


lerp = ps.Op(
    name="lerp",
    reference=lerp_reference,
    axes="*rows width, *rows width -> *rows width",
    bucketed=["rows"],
    kernels=[
        ps.Kernel(
            backend="mosaic",
            run=run,
            space=lambda problem: {"rows": (16, 32, 64), "stages": (2, 4, 8)},
            illegal=illegal,
            unsupported=unsupported,
            architectures=(9, 10),  # Those with TMA.
        )
    ],
    backward=lambda context, views, g: (g * (1 - context.options["weight"]), g * context.options["weight"]),
)


def blend(checkpoints: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
    """Two entries of a stack, at run-time indices, reach the kernel with no copy."""
    return lerp(ps.view(checkpoints)[i], ps.view(checkpoints)[j], weight=0.25)


def workloads() -> ps.Workload:
    shape = (8192, 4096)
    return ps.Workload(
        name="lerp",
        fn=lambda start, end: lerp(start, end, weight=0.25),
        args=lambda: (normal(0, shape), normal(1, shape)),
        bytes=3 * 2 * shape[0] * shape[1],
    )


def main() -> None:
    args = normal(0, (3, 1024, 1024)), jnp.int32(2), jnp.int32(0)
    print("Here:", ps.explain(blend, *args), sep="\n")
    with ps.assume_device("h100"):
        print("On an H100:", ps.explain(blend, *args), sep="\n")
    expected = lerp_reference(*args[0].astype(jnp.float32)[::-2], weight=0.25)
    error = jnp.linalg.norm(jax.jit(blend)(*args) - expected) / jnp.linalg.norm(expected)
    print(f"It differs from float32 by {error:.2%}.")


if __name__ == "__main__":
    main()
