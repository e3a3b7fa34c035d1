"""An ordinary Triton kernel as an op, with views, tuning, sharding, vmap, a gradient and `explain`.

python examples/own_triton_kernel.py
pallas-tune --target=examples/own_triton_kernel.py:workloads
pallas-bench --target=examples/own_triton_kernel.py:workloads    # Beside a direct triton_call.
"""

from typing import Any

import jax
import jax.numpy as jnp
import jax_triton
import triton
import triton.language as tl

import pallas_spec as ps
from pallas_spec.dtypes import wide
from pallas_spec.workload import normal


@triton.jit
def swiglu_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    rows: int,
    width: int,
    gate_row: int,
    gate_step: int,
    up_row: int,
    up_step: int,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    i = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    j = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH))[None, :]
    inside = (i < rows) & (j < width)
    g = tl.load(gate + i * gate_row + j * gate_step, inside).to(tl.float32)
    u = tl.load(up + i * up_row + j * up_step, inside).to(tl.float32)
    tl.store(out + i * width + j, g * tl.sigmoid(g) * u, inside)


def reference(gate: jax.Array, up: jax.Array) -> jax.Array:
    return (jax.nn.silu(gate.astype(wide(gate.dtype))) * up).astype(gate.dtype)


def arguments(config: ps.Config, *views: ps.View) -> tuple[Any, ...]:
    gate, up, out = map(ps.triton_tensor, views)
    return gate.ptr, up.ptr, out.ptr, *out.shape, *gate.strides, *up.strides


swiglu = ps.Op(
    name="swiglu",
    reference=reference,
    axes="*rows width, *rows width -> *rows width",
    bucketed=["rows"],
    kernels=[
        ps.triton_kernel(
            swiglu_kernel,
            arguments=arguments,
            grid=lambda config, gate, up, out: ps.TensorDesc(out, (config.ROWS, config.WIDTH)).grid,
            space={"ROWS": (1, 2, 4, 8, 16), "WIDTH": (256, 512, 1024), "num_stages": (1,)},
        )
    ],
    backward=lambda context, views, g: jax.vjp(reference, *(x.materialize() for x in views))[1](g),
)


def direct(gate: jax.Array, up: jax.Array, compute_capability: int | None = None) -> jax.Array:
    """The same kernel through jax-triton alone, with the op's first seed. It takes only whole arrays."""
    rows, width = gate.shape
    return jax_triton.triton_call(
        gate,
        up,
        kernel=swiglu_kernel,
        out_shape=gate,
        grid=(triton.cdiv(rows, 4), triton.cdiv(width, 512)),
        compute_capability=compute_capability,
        **dict(rows=rows, width=width, gate_row=width, gate_step=1, up_row=width, up_step=1),
        **dict(ROWS=4, WIDTH=512, num_warps=4, num_stages=1),
    )


def workloads() -> ps.Workload:
    shape = (16384, 4096)
    return ps.Workload(
        name="swiglu",
        fn=swiglu,
        args=lambda: (normal(0, shape), normal(1, shape)),
        bytes=3 * 2 * shape[0] * shape[1],
        peers={"triton_call": direct},
        target="no slower than a direct triton_call",
    )


def layer(projected: jax.Array) -> jax.Array:
    """The halves of one projection reach the kernel as views, with no copy."""
    half = projected.shape[-1] // 2
    return swiglu(ps.view(projected)[..., :half], ps.view(projected)[..., half:])


def main() -> None:
    projected = normal(0, (4, 256, 2048))
    print("Here:", ps.explain(layer, projected), sep="\n")
    with ps.assume_device("a100"):
        print("On an A100:", ps.explain(layer, projected), sep="\n")
    expected = reference(*jnp.split(projected.astype(jnp.float32), 2, axis=-1))
    error = jnp.linalg.norm(jax.jit(layer)(projected) - expected) / jnp.linalg.norm(expected)
    print(f"It differs from float32 by {error:.2%}.")


if __name__ == "__main__":
    main()
