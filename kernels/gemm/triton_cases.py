"""A workload that shows what static strides gain over run-time ones."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

import pallas_spec as ps
from pallas_spec.kernels.gemm.dense import matmul
from pallas_spec.workload import normal


def strides(m: int, k: int, n: int) -> ps.Workload:
    """Both operands are parts of wider arrays. The forms all use Triton, and know less and less."""

    def parts(x: jax.Array, w: jax.Array) -> tuple[ps.View, ps.View]:
        return ps.view(x)[:, k:], ps.view(w)[:, n:]

    def knowing(static: Sequence[int]) -> Callable[..., Any]:
        specialized = ps.specialize(lambda a, b: matmul(a, b), strides={"a": static, "b": static})

        def form(x: jax.Array, w: jax.Array) -> jax.Array:
            with ps.backend("triton"):
                return specialized(*parts(x, w))

        return form

    return ps.Workload(
        name=f"strides-{m}x{k}x{n}",
        fn=lambda x, w: matmul(*parts(x, w)),
        args=lambda: (normal(0, (m, 2 * k)), normal(1, (k, 2 * n), scale=k**-0.5)),
        flops=2 * m * k * n,
        bytes=2 * (m * k + k * n + m * n),
        forms={
            "triton, static strides": knowing((0, 1)),
            "triton, run-time row strides": knowing((1,)),
            "triton, run-time strides": knowing(()),
        },
        target="level with cuBLAS, with no copy",
    )
